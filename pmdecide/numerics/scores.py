"""The scores of each unit's options, as series, and what a comparison needs to know of them."""

from dataclasses import dataclass

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.comparison import ROUNDING, differences, picked
from pmdecide.numerics.target import Array


@dataclass(frozen=True, eq=False)
class Scores:
    """`series` is shaped (chain, batch, unit, option), and most results (unit, option)."""

    series: Array

    def means(self, where: tuple[slice, ...] = ()) -> Array:
        """Over all chains and batches, or some."""
        return average(self.series[where])

    def errors(self) -> Array:
        return error(self.series)

    def against(self, reference: np.ndarray) -> tuple[Array, Array]:
        """The mean of each option less its unit's reference, and the error of that."""
        gaps = differences(self.series, picked(self.series, reference))
        return average(gaps), error(gaps)

    def picked(self, choice: np.ndarray, batches: slice = slice(None)) -> Array:
        """The series of one option for each unit."""
        return picked(self.series[:, batches], choice)

    def gaps(self, unit: np.ndarray, option: np.ndarray, reference: np.ndarray) -> Array:
        """The series of some units' options, each less its reference."""
        own, other = (self.series[:, :, unit, at] for at in (option, reference))
        return differences(own[..., None], other)[..., 0]

    def held_out(self) -> Array:
        """The best option's series, with each half of the draws scoring the other's choice."""
        if not (half := self.series.shape[1] // 2):
            return self.picked(self.means().argmin(axis=-1))
        parts = slice(half), slice(half, None)
        choices = [self.means((slice(None), part)).argmin(axis=-1) for part in reversed(parts)]
        return np.hstack([self.picked(*pair) for pair in zip(choices, parts, strict=True)])


@dataclass(frozen=True, eq=False)
class LinearScores(Scores):
    """Scores of ``offset + slope * series``, for one series a unit, whose error serves them all."""

    offset: Array
    slope: Array

    @cached_property
    def series_error(self) -> Array:
        return error(self.series)

    def means(self, where: tuple[slice, ...] = ()) -> Array:
        return self.offset + self.slope * average(self.series[where])[:, None]

    def errors(self) -> Array:
        return np.abs(self.slope) * self.series_error[:, None]

    def against(self, reference: np.ndarray) -> tuple[Array, Array]:
        means = self.means()
        gaps, slopes = (x - picked(x, reference)[:, None] for x in (means, self.slope))
        gaps[np.abs(gaps) <= ROUNDING * np.abs(means)] = 0
        return gaps, np.abs(slopes) * self.series_error[:, None]

    def picked(self, choice: np.ndarray, batches: slice = slice(None)) -> Array:
        found = picked(self.slope, choice) * self.series[:, batches]
        found += picked(self.offset, choice)
        return found

    def gaps(self, unit: np.ndarray, option: np.ndarray, reference: np.ndarray) -> Array:
        found = self.series.take(unit, axis=2)
        found *= self.slope[unit, option] - self.slope[unit, reference]
        found += self.offset[unit, option] - self.offset[unit, reference]
        return found
