"""The scores of each unit's options, as series, and what a comparison needs to know of them."""

from dataclasses import dataclass

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.comparison import ROUNDING, differences, likelihood_score, picked
from pmdecide.numerics.target import Array

LOPSIDED = 4
"""Where the worst loss is this many times the best gain, a t-score may understate the evidence."""


@dataclass(frozen=True, eq=False)
class Comparison:
    """Options against each unit's best. `sureness` is the z-score by which one is worse."""

    regret: Array
    error: Array
    sureness: Array
    is_close: np.ndarray
    widening: Array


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

    def picked(self, choice: np.ndarray) -> Array:
        """The series of one option for each unit."""
        return picked(self.series, choice)

    def gaps(self, unit: np.ndarray, option: np.ndarray, reference: np.ndarray) -> Array:
        """The series of some units' options, each less its reference."""
        own, other = (self.series[:, :, unit, at] for at in (option, reference))
        return differences(own[..., None], other)[..., 0]

    def compared(
        self,
        best: np.ndarray,
        limit: float,
        widening: Array,
        own: Array | None = None,
        floor: Array | float = 0.0,
    ) -> Comparison:
        """Each option against its unit's `best`, whose series is `own` if these are only gaps.

        `widening` is what the tails ask of each option's error, and `floor` a unit's least error.
        """
        regret, paired = self.against(best)
        widening = np.broadcast_to(widening, regret.shape)
        of_best = picked(widening, best)
        errors = paired * np.maximum(widening, of_best[:, None])
        errors = np.maximum(errors, np.reshape(floor, (-1, 1)) * (regret != 0))
        with np.errstate(invalid="ignore", divide="ignore"):
            sureness = np.where(regret <= 0, 0.0, np.nan_to_num(regret / errors, nan=np.inf))
            is_doubtful = (regret > paired / 2) & (sureness < 2 * limit)
        unit, option = np.nonzero(is_doubtful & (np.reshape(floor, (-1, 1)) == 0))
        gaps = self.gaps(unit, option, best[unit])
        is_lopsided = gaps.max(axis=(0, 1)) > -LOPSIDED * gaps.min(axis=(0, 1))
        if is_lopsided.any():
            unit, option = unit[is_lopsided], option[is_lopsided]
            ordinary = (self.picked(best) if own is None else own)[..., unit].std(axis=(0, 1))
            found = likelihood_score(gaps[..., is_lopsided], ordinary) / of_best[unit]
            sureness[unit, option] = np.maximum(sureness[unit, option], found)
        return Comparison(regret, errors, sureness, sureness <= limit, widening)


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

    def picked(self, choice: np.ndarray) -> Array:
        found = picked(self.slope, choice) * self.series
        found += picked(self.offset, choice)
        return found

    def gaps(self, unit: np.ndarray, option: np.ndarray, reference: np.ndarray) -> Array:
        found = self.series.take(unit, axis=2)
        found *= self.slope[unit, option] - self.slope[unit, reference]
        found += self.offset[unit, option] - self.offset[unit, reference]
        return found
