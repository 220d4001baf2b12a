"""A region of discrete variables, as a density of the continuous ones.

The sum over the discrete states is restricted to those inside the region. What is left is an
ordinary integral, however rare the region is, and it has walls only where no state is inside.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import numpy as np
from scipy.special import softmax

from pmdecide.batches import batches_of, fitting, spaced
from pmdecide.caching import cached_property
from pmdecide.hypotheses.conditions import TRIAL_DRAWS, Condition
from pmdecide.inference.sparsity import find_sparsity
from pmdecide.inference.targets import Wrapper
from pmdecide.model.audit.audited import Audited
from pmdecide.model.discrete.states import bounds
from pmdecide.model.discrete.summed import SummedOut
from pmdecide.model.variables import columns_of
from pmdecide.stats.weights import log_sum
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask, work_of

Holds = Callable[[Array], Mask]
"""Tells which points of the whole space, discrete variables included, lie in the region."""

# The most states that a region is asked about.
MAX_STATES = 20_000
# The work of one restricted sum, at which an integral takes about half a minute.
MAX_WORK = 1_000_000
# A region that also reads continuous variables is asked about every state at every point.
ASKING_WORK = 200
# A window is tried at this many draws.
PROBES = 16
# The outer half of a count's window may hold this share of a region, and less lies beyond.
MAX_OUTER_SHARE = 1e-3


@dataclass(frozen=True)
class WithinStates(Wrapper):
    """The sum of `whole` over those states of some discrete elements at which the region holds.

    Where none does, it is the sum over all of them, so that the density goes on beyond a wall.

    Attributes
    ----------
    columns
        Those elements, as coordinates of the whole space.
    low, counts, is_open
        For each, its first state, its number of states, and whether it has more than those.
    is_mixed
        Whether the region reads continuous variables too.
    """

    whole: SummedOut
    audited: Audited
    region: Holds
    columns: Indices
    low: Array
    counts: Indices
    is_open: Mask
    is_mixed: bool

    @classmethod
    def of(
        cls, region: Condition, holds: Holds, summed: SummedOut, drawn: Array
    ) -> "WithinStates | None":
        """None if the states are too many. `drawn` are draws of the whole space."""
        audited, names = region.audited, region.inputs
        discrete = [name for name in audited.discrete if name in names]
        every = columns_of(audited.space.layout, audited.discrete)
        own = np.isin(every, columns_of(audited.space.layout, discrete))
        columns, (low, high) = every[own], (x[own] for x in bounds(audited.space, audited.discrete))
        is_open, seen = np.isinf(high), drawn[:, columns].max(axis=0)
        counts = np.where(is_open, 2 * (seen - low + 1), high - low + 1).astype(np.intp)
        kept = np.arange(len(columns))
        if len(columns) > 1:
            kept = _used(region, drawn, columns, low, counts)
        if not len(kept) or prod(counts[kept].tolist()) > MAX_STATES:
            return None
        whole, is_mixed = summed.given(columns[kept]), len(names) > len(discrete)
        first = cls(
            whole, audited, holds, columns[kept], low[kept], counts[kept], is_open[kept], is_mixed
        )
        return first._reaching(spaced(drawn, PROBES))

    def _reaching(self, drawn: Array) -> "WithinStates | None":
        """With windows that reach each part of the region, though no draw may have."""
        points, windows = self.audited.from_space(drawn), [self]
        while self.is_open.any() and prod(windows[-1]._doubled.tolist()) <= MAX_STATES:
            windows.append(replace(self, counts=windows[-1]._doubled))
        is_met = [each._verdicts(points, each._outer).any() for each in windows]
        starts = [i for i in range(1, len(windows)) if is_met[i] and not is_met[i - 1]]
        found = windows[max(starts, default=0)]
        is_beyond = self.is_open.any() and not self.is_mixed and not len(found._states)
        return None if is_beyond or found.work > MAX_WORK else found

    @property
    def _doubled(self) -> Indices:
        return np.where(self.is_open, 2 * self.counts, self.counts)

    def widened(self) -> "WithinStates | None":
        """With twice the window for each count, or None if that has too many states."""
        if prod(self._doubled.tolist()) > MAX_STATES:
            return None
        wider = replace(self, counts=self._doubled)
        return wider if wider.work <= MAX_WORK else None

    @cached_property
    def _box(self) -> Array:
        return self.low + np.indices(self.counts.tolist()).reshape(len(self.counts), -1).T

    def _is_outer(self, states: Array) -> Mask:
        return (self.is_open & (2 * (states - self.low) >= self.counts)).any(axis=1)

    @property
    def _outer(self) -> Array:
        return self._box[self._is_outer(self._box)]

    @cached_property
    def _states(self) -> Array:
        """Those that may be inside."""
        if self.is_mixed:
            return self._box
        return self._box[self._verdicts(self.audited.start, self._box)[0]]

    @property
    def work(self) -> int:
        return len(self._states) * (work_of(self.whole) + ASKING_WORK * self.is_mixed)

    def _batches(self, points: Array, states: Array) -> list[slice]:
        return batches_of(len(points), len(states) * self.audited.space.layout.size)

    def _verdicts(self, points: Array, states: Array) -> Mask:
        """Shaped (points, states)."""
        verdicts = np.zeros((len(points), len(states)), bool)
        for rows in self._batches(points, states) if len(states) else ():
            full = np.repeat(self.audited.in_space(points[rows]), len(states), axis=0)
            full[:, self.columns] = np.tile(states, (len(points[rows]), 1))
            verdicts[rows] = self.region(full).reshape(-1, len(states))
        return verdicts

    def holds(self, points: Array) -> Mask:
        """Whether any state is inside."""
        if not self.is_mixed:
            return np.full(len(points), len(self._states) > 0)
        batches = self._batches(points, self._states)
        found = [self._verdicts(points[rows], self._states).any(axis=1) for rows in batches]
        return np.concatenate([np.zeros(0, bool), *found])

    def _pairs(self, points: Array) -> Iterator[tuple[slice, Mask, Array]]:
        """For batches of the points: the states to sum at each, and each pair as a point."""
        for rows in self._batches(points, self._states):
            summed = np.ones((len(points[rows]), len(self._states)), bool)
            if self.is_mixed:
                summed = self._verdicts(points[rows], self._states)
                summed |= ~summed.any(axis=1, keepdims=True)
            point, state = np.nonzero(summed)
            yield rows, summed, np.hstack([points[rows][point], self._states[state]])

    def _heights(self, points: Array) -> Iterator[tuple[slice, Array]]:
        for rows, summed, pairs in self._pairs(points):
            yield rows, _spread(self.whole.log_density(pairs), summed)

    def log_density(self, points: Array) -> Array:
        value = np.empty(len(points))
        for rows, heights in self._heights(points):
            value[rows] = log_sum(heights, axis=1)
        return value

    @np.errstate(invalid="ignore")
    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = np.empty(len(points)), np.zeros(points.shape)
        for rows, summed, pairs in self._pairs(points):
            height, slope = self.whole.value_and_gradient(pairs)
            heights = _spread(height, summed)
            value[rows] = log_sum(heights, axis=1)
            weights = softmax(heights, axis=1)[summed][:, None]
            weighted = np.where(weights > 0, weights * slope[:, : points.shape[1]], 0.0)
            gradient[rows] = np.add.reduceat(weighted, np.cumsum(summed.sum(1)) - summed.sum(1))
        return value, gradient

    def is_cut_short(self, points: Array) -> bool:
        """Whether, at these draws of it, the region has mass towards the end of a window."""
        outer = self._is_outer(self._states)
        if not outer.any():
            return False
        shares = [softmax(heights, axis=1) @ outer for _, heights in self._heights(points)]
        return bool(np.concatenate(shares).mean() > MAX_OUTER_SHARE)

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        """Points of the whole space, with the discrete variables drawn inside the region."""
        chosen = np.empty(len(points), np.intp)
        for rows, heights in self._heights(points):
            chosen[rows] = (heights + rng.gumbel(size=heights.shape)).argmax(axis=1)
        drawn = self.whole.draw(np.hstack([points, self._states[chosen]]), rng)
        return self.audited.ancestral.draw(self.whole.dropped, drawn, len(drawn), rng)[0]


def _spread(heights: Array, summed: Mask) -> Array:
    """Shaped (points, states). A state that can't be evaluated is impossible."""
    table = np.full(summed.shape, -np.inf)
    table[summed] = np.where(np.isnan(heights), -np.inf, heights)
    return table


def _used(
    region: Condition, drawn: Array, columns: Indices, low: Array, counts: Indices
) -> Indices:
    """The positions among `columns` of the elements that a region uses, or all if in doubt."""
    rng, every = fixed_stream(), np.arange(len(columns))
    points = drawn[rng.integers(len(drawn), size=min(MAX_STATES, fitting(drawn.shape[1])))]
    points[::2, columns] = low + rng.integers(counts, size=(len(points[::2]), len(columns)))

    def needs(states: Array, among: Mask) -> Mask:
        hidden = np.zeros((len(among), states.shape[1]), bool)
        hidden[:, columns] = among
        return region.needs(states, hidden)[:, None]

    most = int(np.log2(MAX_STATES))
    used = find_sparsity(partial(needs, points[:TRIAL_DRAWS]), len(columns), most).inputs_of(0)
    # One element may choose which other is used, so many more states confirm that these suffice.
    return every if needs(points, ~np.isin(every, used)[None]).any() else np.array(used, np.intp)
