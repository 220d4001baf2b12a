"""What a decision minimises, as a function of points, evaluated tile by tile in bounded memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.batches import MEMORY_ELEMENTS, batches_of
from pmdecide.decisions.formulation.calling import Caller
from pmdecide.decisions.inputs.actions import Space
from pmdecide.decisions.inputs.criteria import Criterion
from pmdecide.decisions.inputs.guards import skips_nan
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.inputs.sample import Sample
from pmdecide.errors import LossError
from pmdecide.stats.comparison import differences, margin, picked
from pmdecide.stats.mcse import Batches, average, error, noise_scale, replicates, weighted
from pmdecide.target import Array

TILE_CELLS = MEMORY_ELEMENTS
"""Values that one call of the loss may work on, which bounds the memory that it takes."""

SECTIONS = 48
"""They tell an error to about a tenth, and each still has some tens of draws."""

Watcher = Callable[[int, slice, Array], None]
"""Is shown each tile of losses, with its first draw and its points."""

MOST_COLUMNS = 32
"""These checks go back to every draw of a column, so of more than this only some are examined."""


class Sectioned(Sample):
    """For a loss that combines draws, whose errors come from giving it each batch by itself."""

    def batches(self, width: int) -> Batches:
        chains, draws = self.shape
        return Batches(chains, draws, min(max(-(-SECTIONS // chains), 2), draws), self.weights)


@dataclass(frozen=True, eq=False)
class Objective:
    """One loss on one sample. Results are shaped (..., unit, point), and less is better.

    Attributes
    ----------
    width
        About how many values the loss works on for one draw and one point.
    is_drawwise
        Finds out whether the loss may be given some of the draws without the others.
    rows
        The chains and draws to keep, for a loss that has to be given all of them.
    """

    sample: Sample
    caller: Caller
    sign: float = 1.0
    criterion: Criterion | None = None
    width: int = 1
    is_drawwise: Callable[[], bool] = lambda: True
    is_simulated: bool = False
    rows: tuple[slice, slice] = (slice(None), slice(None))
    advance: Callable[[float], None] = lambda _: None

    @property
    def space(self) -> Space:
        return self.caller.space

    @property
    def units(self) -> Layout:
        return self.caller.units

    @property
    def parts(self) -> list["Objective"]:
        return [self]

    def section(self, chain: slice, draw: slice) -> "Objective":
        """The same on some of the draws. Only its `means` are of use."""
        if self.is_drawwise() or isinstance(self.sample, Sectioned):
            return replace(self, sample=self.sample.part(chain, draw))
        return replace(self, rows=(chain, draw))

    def losses(self, points: np.ndarray) -> Iterator[tuple[int, slice, Array]]:
        """Tiles shaped (chain, draw, unit, point), each with its first draw and its points."""
        chains, draws = self.sample.shape
        for start, block in self.sample.blocks():
            length = block.sizes["draw"]
            for columns in batches_of(len(points), chains * length * self.width, TILE_CELLS):
                tile = self._called(block, points[columns])
                tile = tile.reshape(chains, length, *tile.shape[1:])[self.rows]
                yield start, columns, tile if self.sign > 0 else -tile
                self.advance((start + length * columns.stop / len(points)) / draws)

    def _called(self, draws: xr.Dataset, points: np.ndarray) -> Array:
        """A point whose loss makes NaN and then skips it in a sum is NaN throughout."""
        invalid: list[Any] = []
        tile = replace(self.caller, on_invalid=lambda *_: invalid.append(1))(draws, points)
        if not invalid or not skips_nan(lambda: self.caller(draws, points)):
            return tile
        return np.where([self._skips(draws, point) for point in points], np.nan, tile)

    def _skips(self, draws: xr.Dataset, point: np.ndarray) -> bool:
        invalid: list[Any] = []
        caller = replace(self.caller, on_invalid=lambda *_: invalid.append(1))
        return skips_nan(lambda: caller(draws, point[None])) and bool(invalid)

    def scores(
        self, points: np.ndarray, watch: Watcher | None = None
    ) -> Iterator[tuple[int, slice, Array]]:
        """Tiles whose weighted mean is the criterion."""
        if self.criterion is not None and self.sample.streamed:
            # A quantile needs all the draws of a column at once.
            groups = batches_of(len(points), self.sample.size * self.units.size, 8 * TILE_CELLS)
            tiles = ((0, group, self.whole(points[group])) for group in groups)
        else:
            tiles = self.losses(points)  # type: ignore[assignment]
        for start, columns, tile in tiles:
            if watch:
                watch(start, columns, tile)
            if self.criterion is not None:
                weights = None if self._weights is None else self._weights.ravel()
                flat = tile.reshape(-1, *tile.shape[2:])
                tile = self.criterion.scores(flat, weights).reshape(tile.shape)
            yield start, columns, tile

    def whole(self, points: np.ndarray) -> Array:
        """Every draw's loss, shaped (chain, draw, unit, point)."""
        table = np.empty((*self._shape, self.units.size, len(points)))
        for start, columns, tile in self.losses(points):
            table[:, start : start + tile.shape[1], :, columns] = tile
        return table

    @property
    def _shape(self) -> tuple[int, ...]:
        """Of the chains and draws that are kept."""
        return np.broadcast_to(0, self.sample.shape)[self.rows].shape

    @property
    def _weights(self) -> Array | None:
        weights = self.sample.weights
        return None if weights is None else weights[self.rows] / weights[self.rows].mean()

    def means(self, points: np.ndarray, strict: bool = True) -> Array:
        sums, weights = np.zeros((self.units.size, len(points))), self._weights
        for start, columns, tile in self.scores(points):
            own = None if weights is None else weights[:, start : start + tile.shape[1]]
            with np.errstate(invalid="ignore", over="ignore"):
                sums[:, columns] += np.einsum("cdup->up", weighted(tile, own))
        return self._defined(sums / prod(self._shape), points, strict)

    def series(
        self,
        points: np.ndarray,
        batches: Batches,
        strict: bool = True,
        watch: Watcher | None = None,
    ) -> Array:
        """Shaped (chain, batch, unit, point). Unless `strict`, a NaN rules its point out."""
        sums = batches.zeros(self.units.size, len(points))
        for start, columns, tile in self.scores(points, watch):
            batches.add(sums[..., columns], tile, start)
        series = self._defined(batches.finish(sums), points, strict)
        if not isinstance(self.sample, Sectioned):
            return series
        with np.errstate(invalid="ignore"):
            apart = self.sections(points, batches)
            apart += average(series) - average(apart)
        return np.where(np.isfinite(apart).all(axis=(0, 1)), apart, series)

    def sections(self, points: np.ndarray, batches: Batches) -> Array:
        """A series for which the loss is given each batch by itself."""
        sums, weights = batches.zeros(self.units.size, len(points)), self.sample.weights
        for chain, batch in np.ndindex(batches.chains, batches.count):
            cut = np.s_[chain : chain + 1, batches.edges[batch] : batches.edges[batch + 1]]
            size = (np.ones(self.sample.shape) if weights is None else weights)[cut].sum()
            if size:
                part = replace(self, sample=self.sample.part(*cut))
                sums[chain, batch] = size * part.means(points, strict=False)
        return batches.finish(sums)

    def _defined(self, values: Array, points: np.ndarray, strict: bool) -> Array:
        """A sum is NaN or minus infinity if any term is, so only the sums need be looked at."""
        means = values if values.ndim == 2 else values[0, 0]
        if (means > -np.inf).all():
            return values
        if not strict:
            return np.where(np.isnan(values), np.inf, values)
        unit, column = np.argwhere(~(means > -np.inf))[0]
        action = f"The {self.caller.noun} of action {self.space.label(points[column])!r}"
        if any(self._skips(block, points[column]) for _, block in self.sample.blocks()):
            raise LossError(
                f"{action} is NaN for some elements, which xarray's sum or mean would skip. Make "
                "it defined there, or say what is meant with .where(condition, 0)."
            )
        own = np.hstack([tile[:, :, unit, 0] for *_, tile in self.losses(points[[column]])])
        fault, count = "NaN", np.isnan(own).sum()
        if not count:
            fault, count = "-inf" if self.sign > 0 else "inf", np.isneginf(own).sum()
        raise LossError(
            f"{action}{self.units.where(unit)} is {fault} in {count:,} of {own.size:,} draws. "
            "Make it defined there, or leave that action out. To rule an action out, return "
            f"{'inf' if self.sign > 0 else '-inf'}."
        )


@dataclass(frozen=True, eq=False)
class WorstRegret:
    """The largest regret under several candidate losses. It stands in for an `Objective`.

    Attributes
    ----------
    best
        For each candidate, the series of its own best action, shaped (chain, batch, unit).
    is_pooled
        Whether the units share a constraint, so that only the regret of their sum has a meaning.
    """

    candidates: Mapping[str, Objective]
    best: Mapping[str, Callable[[Batches], Array]]
    least: Array
    is_pooled: bool

    @property
    def parts(self) -> list[Objective]:
        return list(self.candidates.values())

    @property
    def sample(self) -> Sample:
        return self.parts[0].sample

    @property
    def space(self) -> Space:
        return self.parts[0].space

    @property
    def units(self) -> Layout:
        return Layout({}) if self.is_pooled else self.parts[0].units

    def section(self, chain: slice, draw: slice) -> "WorstRegret":
        parts = {name: part.section(chain, draw) for name, part in self.candidates.items()}
        draws = self.sample.batches(0)
        draws = replace(draws, count=draws.draws)
        least = np.stack([average(best(draws)[chain, draw]) for best in self.best.values()])
        return replace(self, candidates=parts, least=least)

    def regrets(self, points: np.ndarray, strict: bool = True) -> Array:
        """Shaped (candidate, unit, point)."""
        each = np.stack([part.means(points, strict) for part in self.parts]) - self.least[..., None]
        return each.sum(axis=1, keepdims=True) if self.is_pooled else each

    def means(self, points: np.ndarray, strict: bool = True) -> Array:
        return self.regrets(points, strict).max(axis=0)

    def each_series(self, points: np.ndarray, batches: Batches, strict: bool = True) -> Array:
        """Shaped (candidate, chain, batch, unit, point)."""
        pairs = zip(self.parts, self.best.values(), strict=True)
        each = np.stack(
            [p.series(points, batches, strict) - b(batches)[..., None] for p, b in pairs]
        )
        return each.sum(axis=3, keepdims=True) if self.is_pooled else each

    def resampled(self, points: Array, best: np.ndarray, batches: Batches, count: int) -> Array:
        """Copies of the worst regret at `points`, which are shaped (unit, option).

        The optimum, which is each unit's option `best`, often lies where two regrets cross. It then
        moves with the noise in their difference.
        """
        each = np.moveaxis(self.each_series(points.T, batches, strict=False), 0, 2)
        mean = average(each)
        order, units = picked(mean, best).argsort(axis=0)[-2:], np.arange(len(best))
        with np.errstate(invalid="ignore"):
            noise = np.nan_to_num(replicates(each, count) - mean)
            lead, seen = (
                x[..., order[1], units, best] - x[..., order[0], units, best] for x in (each, noise)
            )
        return (mean + noise * noise_scale(lead, seen)[:, None]).max(axis=1)

    def switching_error(self, point: np.ndarray, batches: Batches) -> Array:
        """For each unit, the error that comes of not knowing which regret is the worst at a point.

        A paired difference under one candidate does not show it.
        """
        each = np.moveaxis(self.each_series(point[None], batches)[..., 0], 0, -1)
        leads = differences(each, picked(each, average(each).argmax(axis=1)))
        errors = error(leads)
        return np.where(-average(leads) <= margin(each, 1) * errors, errors, 0).max(axis=1)

    def series(
        self,
        points: np.ndarray,
        batches: Batches,
        strict: bool = True,
        watch: Watcher | None = None,
    ) -> Array:
        each = self.each_series(points, batches, strict)
        worst = each.mean(axis=(1, 2), keepdims=True).argmax(axis=0, keepdims=True)
        return np.take_along_axis(each, worst, axis=0)[0]


Goal = Objective | WorstRegret
