"""Polynomials that stand in for an objective, on all the draws and on each section of them.

Where probing shows that its mean is linear or quadratic, or that each draw's loss is linear, the
user's function is not called again until the answer is checked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.decisions.criteria import Criterion
from pmdecide.decisions.limits import series_of
from pmdecide.decisions.objective import Objective
from pmdecide.optimize.polynomial import ROUNDING, Function, Polynomial, Probe, is_linear
from pmdecide.stats.comparison import without_rounding
from pmdecide.stats.mcse import average, error
from pmdecide.target import Array

Cut = tuple[slice, slice]
"""The chains and the draws of a section."""

ALL: Cut = (slice(None), slice(None))

PROBED_CELLS = 2e9
"""Values that the user's function may work on for a polynomial to be found: some ten seconds."""

MOST_CALLS = 5000
"""The same, for one that takes one action at a time."""

SCENARIO_CELLS = 2**25
"""Slopes of every draw's loss, which then take 256 MB."""

GRADIENTS = 15
"""What a search of real numbers spends. A quadratic must cost fewer calls to be worth finding."""


@dataclass(frozen=True, eq=False)
class Scenarios:
    """A criterion of losses that are linear in each draw. Its rows are (draw, unit), flat."""

    losses: Polynomial
    units: int
    weights: Array | None
    criterion: Criterion
    summed: Callable[[Array], Array]

    def __call__(self, points: Array) -> Array:
        losses = self.losses(points).T.reshape(-1, self.units, len(points))
        return self.summed(
            np.average(self.criterion.scores(losses, self.weights), 0, self.weights)
        ).T


@dataclass(frozen=True, eq=False)
class Surrogate:
    """`summed` takes the objective's units to rows, along the last axis but one."""

    objective: Objective
    cuts: Sequence[Cut]
    summed: Callable[[Array], Array]
    polynomial: Polynomial | None = None

    def probed(self, probe: Probe | None) -> "Surrogate":
        objective, size = self.objective, 0 if probe is None else len(probe.low)
        calls = PROBED_CELLS / (objective.sample.size * objective.width)
        if probe is None or size > (
            calls := calls if objective.caller.batched else min(calls, MOST_CALLS)
        ):
            return self
        if objective.criterion is not None:
            if objective.sample.size * self._units * size > SCENARIO_CELLS:
                return self
            found = probe.fit(self._draws)
            return replace(self, polynomial=found) if is_linear(found) else self
        sketch = None
        if (
            size**2 / 2 <= (np.inf if objective.caller.batched else MOST_CALLS)
            and objective.is_drawwise()
        ):
            # What makes components interact is often known, and so shows in any one draw.
            first = replace(objective, sample=replace(objective.sample, weights=None))
            sketch = self._called(first.section(slice(1), slice(1)))
        pairs = calls if probe.integer else min(calls, GRADIENTS * size)
        return replace(self, polynomial=probe.fit(self._means, pairs, sketch))

    def views(self, criterion: Criterion | None = None) -> list[Function]:
        """One function for each cut. A `criterion` takes the place of the objective's own."""
        objective, polynomial = self.objective, self.polynomial
        criterion = criterion or objective.criterion
        if polynomial is None:
            objective = replace(objective, criterion=criterion)
            return [
                self._called(objective if c == ALL else objective.section(*c)) for c in self.cuts
            ]
        if criterion is None:
            return list(
                map(polynomial.rows, np.split(np.arange(len(polynomial.level)), len(self.cuts)))
            )
        places = np.arange(len(polynomial.level)).reshape(*objective.sample.shape, -1)
        weights, views = objective.sample.weights, []
        for cut in self.cuts:
            own = None if weights is None else weights[cut].ravel() / weights[cut].mean()
            losses = polynomial.rows(places[cut].ravel())
            views.append(Scenarios(losses, self._units, own, criterion, self.summed))
        return list(views)

    def errors_at(self, point: Array) -> Array:
        """The Monte Carlo error of each row."""
        objective = self.objective
        series = series_of(objective, point[None], objective.sample.batches(self._units), False)
        series = self.summed(series)[..., 0]
        return without_rounding(error(series), average(series))

    def holds_at(self, point: Array) -> bool:
        """Whether the user's own function agrees with the polynomial there."""
        if self.polynomial is None:
            return True
        function = self._means if self.objective.criterion is None else self._draws
        return agrees(self.polynomial, function, point)

    @property
    def _is_total(self) -> bool:
        return self.objective.criterion is not None and self.objective.criterion.total

    @property
    def _units(self) -> int:
        return 1 if self._is_total else self.objective.units.size

    def _called(self, objective: Objective) -> Function:
        return lambda points: self.summed(objective.means(points, strict=False)).T

    def _draws(self, points: Array) -> Array:
        losses = self.objective.whole(points)
        return (losses.sum(axis=2) if self._is_total else losses).reshape(-1, len(points)).T

    def _means(self, points: Array) -> Array:
        """The rows of each cut in turn, from one pass over the draws."""
        sample = self.objective.sample
        shares = np.zeros((len(self.cuts), *sample.shape))
        for own, cut in zip(shares, self.cuts, strict=True):
            own[cut] = 1.0 if sample.weights is None else sample.weights[cut]
            own /= own.sum()
        means = np.zeros((len(self.cuts), self.objective.units.size, len(points)))
        with np.errstate(invalid="ignore", over="ignore"):
            for start, columns, tile in self.objective.losses(points):
                means[..., columns] += np.tensordot(
                    shares[..., start : start + tile.shape[1]], tile, 2
                )
            return self.summed(means).reshape(-1, len(points)).T


def agrees(polynomial: Polynomial, function: Function, point: Array) -> bool:
    """Up to rounding in the value, and in the point itself."""
    near = point * (1 + ROUNDING * np.vstack([np.zeros(len(point)), np.eye(len(point))]))
    ours, theirs = polynomial(near), function(point[None])[0]
    rounding = ROUNDING * np.abs(theirs) + np.abs(ours[1:] - ours[0]).sum(axis=0)
    return bool((np.abs(ours[0] - theirs) <= rounding + ROUNDING**1.5 * np.abs(theirs).max()).all())
