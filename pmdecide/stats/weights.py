"""The sum and the ESS of importance weights, and resampling by them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pmdecide.target import Array, Indices


def log_sum(log_weights: ArrayLike, axis: int | None = None, *, keepdims: bool = False) -> Any:
    """SciPy's `logsumexp` is slower, and after nutpie it spends a second importing JAX."""
    values = np.asarray(log_weights, float)
    peak = values.max(axis=axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0.0)
    with np.errstate(divide="ignore", over="ignore"):
        total = peak + np.log(np.exp(values - peak).sum(axis=axis, keepdims=True))
    return total if keepdims else total.squeeze(axis)[()]


def log_mean(log_weights: Array, axis: int | None = None) -> Any:
    log_means = log_sum(log_weights, axis) - np.log(np.size(log_weights, axis))
    return float(log_means) if axis is None else log_means


def effective_draws(weights: Array) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def systematic_rows(cumulative: Array, count: int, rng: np.random.Generator) -> Indices:
    """Rows in order, each in proportion to its share up to rounding. `cumulative` ends at 1."""
    rows = np.searchsorted(cumulative, (np.arange(count) + rng.random()) / count)
    return np.minimum(rows, len(cumulative) - 1)
