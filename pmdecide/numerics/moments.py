"""Means, covariances and tails of independent values that arrive in batches."""

from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.target import Array

HEAVY = 0.4
"""From about this tail index on, the sample variance understates the error of a mean."""


def tail_length(count: int) -> int:
    return int(min(count / 20, 2 * np.sqrt(count)))


@dataclass(frozen=True)
class Moments:
    """Of values shaped (groups, series, count). `extremes` keeps the largest magnitudes."""

    count: int
    mean: Array
    scatter: Array
    extremes: Array
    tail: int

    @classmethod
    def of(cls, values: Array, tail: int) -> "Moments":
        mean = values.mean(axis=-1)
        centred = values - mean[..., None]
        return cls(values.shape[-1], mean, centred @ centred.mT, _largest(abs(values), tail), tail)

    def merged(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap[..., :, None] * gap[..., None, :] * self.count * other.count / count
        extremes = _largest(np.concatenate([self.extremes, other.extremes], axis=-1), self.tail)
        mean = self.mean + gap * other.count / count
        return Moments(count, mean, self.scatter + other.scatter + between, extremes, self.tail)

    def tail_index(self, share: int = 1) -> Array:
        """Hill's estimate: the mean is infinite from 1 on, and the variance from 0.5.

        One wide gap, as between ordinary losses and those of a rare event, is not a heavy tail,
        so each spacing is capped at a multiple of their median. `share` divides the tail's length.
        """
        if (length := self.tail // share) < 25:
            return np.zeros_like(self.mean)
        logs = np.log(np.sort(self.extremes)[..., ::-1][..., : length + 1].clip(1e-300))
        spacings = -np.diff(logs) * np.arange(1, length + 1)
        return np.minimum(spacings, 10 * np.median(spacings, axis=-1, keepdims=True)).mean(axis=-1)

    def has_no_mean(self) -> Array:
        """Judged so that an index of 2/3, James-Stein's for three means, is safely let through."""
        return self.tail_index() > max(0.9, 2 / 3 * (1 + 5 / np.sqrt(max(self.tail, 1))))

    def covariance(self) -> Array:
        """Of the means. A heavy tail adds what it is likely to hold beyond the largest value."""
        index = self.tail_index().clip(max=0.9)
        unseen = self.extremes.min(axis=-1) * self.tail**index / self.count * index / (1 - index)
        added = np.where(index > HEAVY, unseen**2, 0.0)[..., None] * np.eye(index.shape[-1])
        return self.scatter / (self.count * (self.count - 1)) + added


def _largest(values: Array, tail: int) -> Array:
    cut = max(values.shape[-1] - tail - 1, 0)
    return np.partition(values, cut)[..., cut:].copy()
