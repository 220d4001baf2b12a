"""The prior over sub-models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import betaln, logit

from pmdecide.numerics.target import Array

Included = Any
"""Booleans shaped (sub-models, elements)."""


@dataclass(frozen=True)
class InclusionPrior:
    """`log_odds` is each element's own. A sub-model adds `tilt` by element and `by_size`."""

    log_odds: Array
    tilt: Array
    by_size: Array

    @classmethod
    def independent(cls, probabilities: Array) -> "InclusionPrior":
        by_size = np.full(len(probabilities) + 1, np.log1p(-probabilities).sum())
        return cls(logit(probabilities), logit(probabilities), by_size)

    @classmethod
    def beta_binomial(cls, count: int, a: float, b: float) -> "InclusionPrior":
        sizes = np.arange(count + 1)
        by_size = betaln(a + sizes, b + count - sizes) - betaln(a, b)
        return cls(np.full(count, np.log(a / b)), np.zeros(count), by_size)

    def log_probability(self, included: Included) -> Array:
        return included @ self.tilt + self.by_size[included.sum(axis=-1)]


def every_submodel(count: int) -> Included:
    return (np.arange(2**count)[:, None] >> np.arange(count)) % 2 == 1
