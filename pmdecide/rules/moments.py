"""Means of independent values that arrive in batches, with their Monte Carlo covariance.

Batches are pooled exactly, by the parallel update of means and scatter matrices, and only their
largest values are kept. Those give the tail index, for thousands of series at once.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmdecide.caching import cached_property
from pmdecide.stats import tails
from pmdecide.target import Array

INFINITE_VARIANCE = 0.5
"""The tail index from which the variance is infinite."""
HEAVY = (0.35, INFINITE_VARIANCE)
"""Over this range of tail indices, the sample variance comes to understate a mean's error."""
INDEX_MARGIN = 4
"""In Hill's standard errors. With this, two errors cover a power law's mean in 95% of runs."""


@dataclass(frozen=True)
class Moments:
    """Of values shaped (groups, series, count). `extremes` keeps the largest magnitudes."""

    count: int
    mean: Array
    scatter: Array
    extremes: Array
    kept: int

    @classmethod
    def of(cls, values: Array, total: int) -> "Moments":
        """One batch of what will be `total` values."""
        mean, kept = values.mean(axis=-1), tails.examined(total)
        centred = values - mean[..., None]
        return cls(values.shape[-1], mean, centred @ centred.mT, _largest(abs(values), kept), kept)

    def merged(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap[..., :, None] * gap[..., None, :] * self.count * other.count / count
        extremes = _largest(np.concatenate([self.extremes, other.extremes], axis=-1), self.kept)
        mean = self.mean + gap * other.count / count
        return Moments(count, mean, self.scatter + other.scatter + between, extremes, self.kept)

    @cached_property
    def _ordered(self) -> Array:
        return np.sort(self.extremes)

    @cached_property
    def _tail(self) -> Array:
        return self._ordered[..., -tails.tail_length(self.count) - 1 :]

    @cached_property
    def tail_index(self) -> Array:
        """The mean is infinite from 1 on, and the variance from 0.5."""
        return tails.index_of_largest(self._tail)

    def has_no_mean(self, among: int = 1) -> NDArray[np.bool_]:
        """Whether each series fails to show a mean, as one of `among` that are judged."""
        found = np.zeros(self.mean.shape, bool)
        if self._tail.shape[-1] <= tails.SHORTEST_TAIL:
            return found
        for at in map(tuple, np.argwhere(tails.hill_index(self._tail) > tails.PLAINLY_LIGHT)):
            found[at] = tails.support_of_largest(self._ordered[at], self.count, 1, among) < 0
        return found

    def covariance(self) -> Array:
        """Of the means. A heavy tail adds what it is likely to hold beyond the largest value."""
        # A sample whose mean is too low makes its tail look light too, so take the index high.
        length = tails.tail_length(self.count)
        index = (self.tail_index * (1 + INDEX_MARGIN / np.sqrt(max(length, 1)))).clip(0, 0.9)
        unseen = self._tail[..., 0] * length**index / self.count * index / (1 - index)
        spread = np.sqrt(np.einsum("...ii->...i", self.scatter))
        # What is unseen is taken to be as correlated as what was seen.
        share = np.interp(index, HEAVY, (0, 1)) * unseen / np.where(spread > 0, spread, np.inf)
        added = share[..., :, None] * share[..., None, :]
        return self.scatter * (1 / (self.count * (self.count - 1)) + added)


def _largest(values: Array, count: int) -> Array:
    cut = max(values.shape[-1] - count, 0)
    return np.partition(values, cut)[..., cut:].copy()
