"""The mean and the ESS of importance weights, and resampling by them."""

import numpy as np
from scipy.special import logsumexp

from pmdecide.target import Array, Indices


def log_mean(log_weights: Array) -> float:
    return float(logsumexp(log_weights) - np.log(log_weights.size))


def effective_draws(weights: Array) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def systematic_rows(cumulative: Array, count: int, rng: np.random.Generator) -> Indices:
    """Rows in order, each in proportion to its share up to rounding. `cumulative` ends at 1."""
    rows = np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count)
    return np.minimum(rows, len(cumulative) - 1)
