"""Means of independent values that arrive in batches, with their Monte Carlo covariance.

Batches are pooled exactly, and only their largest values are kept. Those give the tail index, by
Hill's estimator, for thousands of series at once. `stats.tails.tail_index` allows for a chain's
repeats, but needs all the values of one series and understates the heaviest tails.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pmdecide.caching import cached_property
from pmdecide.stats import tails
from pmdecide.stats.tails import SHORTEST_TAIL, hill_index
from pmdecide.target import Array

INFINITE_VARIANCE = 0.5
"""The tail index from which the variance is infinite."""
HEAVY = (0.35, INFINITE_VARIANCE)
"""Over this range of tail indices, the sample variance comes to understate a mean's error."""


def _tail_length(count: int) -> int:
    return int(min(count / 20, 2 * np.sqrt(count)))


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
        return self._ordered[..., -_tail_length(self.count) - 1 :]

    @cached_property
    def _estimates(self) -> tuple[Array, Array, Array]:
        """Hill's estimate of the tail index, a noisier one that no shift changes, and its error."""
        if self._tail.shape[-1] <= SHORTEST_TAIL:
            return (np.zeros_like(self.mean),) * 3
        return hill_index(self._tail), *_growth_of_gaps(self._tail[..., ::-1])

    @property
    def tail_index(self) -> Array:
        """The mean is infinite from 1 on, and the variance from 0.5.

        Hill's estimate is precise for a power law, but takes a light tail that starts near zero
        for a heavy one. So it stands only where the other estimate allows it.
        """
        hill, other, error = self._estimates
        return np.where(hill <= other + 4 * error, hill, other.clip(0))

    def has_no_mean(self, among: int = 1) -> NDArray[np.bool_]:
        """Whether each series fails to show a mean, as one of `among` that are judged."""
        found = np.zeros(self.mean.shape, bool)
        for at in map(tuple, np.argwhere(self._estimates[0] > tails.PLAINLY_LIGHT)):
            found[at] = tails.support_of_largest(self._ordered[at], self.count, 1, among) < 0
        return found

    def covariance(self) -> Array:
        """Of the means. A heavy tail adds what it is likely to hold beyond the largest value."""
        # A sample whose mean is too low makes its tail look light too, so take the index high.
        length = _tail_length(self.count)
        index = (self.tail_index * (1 + 2 / np.sqrt(max(length, 1)))).clip(max=0.9)
        unseen = self._tail[..., 0] * length**index / self.count * index / (1 - index)
        spread = np.sqrt(np.einsum("...ii->...i", self.scatter))
        # What is unseen is taken to be as correlated as what was seen.
        share = np.interp(index, HEAVY, (0, 1)) * unseen / np.where(spread > 0, spread, np.inf)
        added = share[..., :, None] * share[..., None, :]
        return self.scatter * (1 / (self.count * (self.count - 1)) + added)


def _growth_of_gaps(descending: Array) -> tuple[Array, Array]:
    """The i-th gap times i falls as i ** -index. This gives that slope, and its error."""
    ranks = np.arange(1, descending.shape[-1])
    gaps = -np.diff(descending) * ranks
    used = gaps > 0
    x = np.log(ranks) * used
    x = (x - x.sum(axis=-1, keepdims=True) / used.sum(axis=-1, keepdims=True).clip(1)) * used
    information = (x**2).sum(axis=-1).clip(1e-9)
    slope = -(x * np.log(np.where(used, gaps, 1.0))).sum(axis=-1) / information
    return slope, np.pi / np.sqrt(6 * information)


def _largest(values: Array, count: int) -> Array:
    cut = max(values.shape[-1] - count, 0)
    return np.partition(values, cut)[..., cut:].copy()
