"""Search one line for each unit, all at once, with or without a total that they share.

No step uses a derivative or a unit of measurement: a grid covers each line, and the gaps beside
its lowest points are split until nothing is left to gain.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
from scipy.optimize import minimize_scalar

from pmdecide.optimize.allocation import (
    CORRIDOR,
    Allocation,
    allocate,
    at,
    filled,
    in_corridors,
    interpolated,
    on_lattice,
)
from pmdecide.optimize.constrained import DUST, WIDE, Region
from pmdecide.stats.comparison import ROUNDING, picked
from pmdecide.stats.mcse import average
from pmdecide.target import Array

Score = Callable[[Array, bool], Array]
"""From points (count, unit), and whether NaN is an error, to (chain, batch, ..., unit, count)."""

PRECISION = 1e-9
"""The share of its size to which an action is found. Rounding hides any gain from more."""

FLOAT_STEP = 1e-15
"""A few times the relative gap between neighbouring floats."""

NARROW = 100
"""Beside an ordinary kink, a cost rises by less than this many times the share that is moved."""

FARTHEST = 1e30
"""Times the first grid's range. A line that still falls there is taken to be unbounded."""

RUNG_DECADES = 2.0
"""Between points that climb to a distant bound. A few splits then even out the gaps beside one."""

RUNGS = np.array([0.7, 1.3, 2, 3])
"""Distances from an optimum, in its errors, at which those of other draws find points to take."""

LARGEST_WHOLE = 2.0**53
"""Beyond it, floats skip whole numbers."""

KNAPSACK_STEPS = 3e8
"""Of dynamic programming: about a second."""

FINEST_LATTICE = 2000
"""Steps of a total, which tell one valley from another. Corridors then find its floor."""

MARGIN = 1e-5
"""The share of a typical amount over which a marginal gain is taken."""

ROUGH_MARGIN, MOST_BENDS = 0.02, 12
"""The same for a line that bends to and fro more often than this, as a mean of counts or of events
does. Its slope shows only across many of its small steps."""


class UnboundedError(Exception):
    """The score never rises as this coordinate moves in this direction."""

    def __init__(self, position: int, direction: int) -> None:
        self.position, self.direction = position, direction


class Lines:
    """Every point scored so far, sorted along each unit's line.

    Attributes
    ----------
    points, costs
        Shaped (unit, point). The costs have any further axes of the scores before those.
    is_complete
        Whether every whole number within the bounds is among the points.
    """

    def __init__(self, score: Score, region: Region) -> None:
        self.score, self.region, self.is_complete = score, region, False
        self.points = self.costs = np.empty((region.size, 0))
        self._order = np.empty((region.size, 0), int)
        self._series: list[Array] = []

    def add(self, points: Array, strict: bool = True) -> Array:
        """Score points shaped (count, unit), and return their costs."""
        points = self.region.clip(points)
        points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
        self._series.append(self.score(points, strict))
        costs, known = average(self._series[-1]), self._order.shape[1]
        numbers = np.broadcast_to(known + np.arange(len(points)), points.T.shape)
        joined = [(self.points, points.T), (self._order, numbers)]
        order = np.argsort(np.hstack(joined[0]), kind="stable")
        self.points, self._order = (_ordered(np.hstack(pair), order) for pair in joined)
        self.costs = _ordered(np.concatenate([self.costs, costs], -1) if known else costs, order)
        return costs

    def series(self) -> Array:
        return _ordered(np.concatenate(self._series, axis=-1), self._order)

    def allocation(self) -> Allocation:
        return allocate(self.points, self.costs, self.region.total, self.region.total_is_exact)

    def position(self, point: Array) -> np.ndarray:
        return np.abs(self.points - point[:, None]).argmin(axis=1)

    def cost(self, point: Array) -> Array:
        """Each unit's cost at a point that was scored."""
        return at(self.costs, self.position(point))

    def is_convex(self) -> bool:
        """Whether no point lies above the chord of its neighbours, beyond rounding."""
        return not any(has_hole or (bends < 0).any() for bends, has_hole in self._bends())

    def _bends(self) -> Iterator[tuple[Array, bool]]:
        """For each line, the signs of its curvature, and whether points between are ruled out."""
        rows = self.costs.reshape(-1, self.points.shape[1])
        for x, f in zip(cycle(self.points), rows):
            x, first = np.unique(x, return_index=True)
            finite = np.flatnonzero(np.isfinite(f[first]))
            x, f = x[finite], f[first][finite]
            below = f[:-2] + (f[2:] - f[:-2]) * (x[1:-1] - x[:-2]) / (x[2:] - x[:-2]) - f[1:-1]
            is_clear = np.abs(below) > 1e-11 * (np.abs(f[1:-1]) + np.median(np.abs(f)))
            yield np.sign(below[is_clear]), bool((np.diff(finite) > 1).any())

    def margin(self) -> float:
        """The share of an amount over which a slope is taken."""
        is_rough = any(np.diff(bends).astype(bool).sum() > MOST_BENDS for bends, _ in self._bends())
        return ROUGH_MARGIN if is_rough else MARGIN

    def marginal_step(self, point: Array) -> float:
        """The "little more" over which a marginal gain is taken."""
        if self.region.integer:
            return 1.0
        amounts = np.minimum(np.abs(point), np.ptp(self.points, axis=1))
        return self.margin() * (amounts.mean() or 1.0)

    def beside(self, position: np.ndarray, direction: int) -> np.ndarray:
        """The position of the next different point, or the same one at the end of the line."""
        here = at(self.points, position)[:, None]
        if direction < 0:
            found = (self.points < here).sum(axis=1) - 1
        else:
            found = (self.points <= here).sum(axis=1)
        return np.where((found < 0) | (found == self.points.shape[1]), position, found)


def _ordered(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    return values[..., np.arange(len(order))[:, None], order]


@dataclass(frozen=True)
class Found:
    """`is_exact` says that no other point can be better, if the lines are as they were seen."""

    lines: Lines
    point: Array
    price: float
    is_exact: bool


def search(
    score: Score, region: Region, hints: Array, effort: int, precision: float = PRECISION
) -> Found:
    """Minimise. `hints` are points worth trying, and `effort` is the size of the first grid."""
    lines = Lines(score, region)
    span = (region.upper - region.lower).max()
    if region.integer and span < 8 * effort:
        lines.add(region.lower + np.arange(span + 1)[:, None])
        lines.is_complete = True
    else:
        _cover(lines, hints, effort)
        _refine(lines, 8 if effort > 64 else 2, precision)
        if effort <= 64:
            _fill_in(lines)
    found = _at_a_price(lines)
    if not found.is_exact and region.total is not None:
        found = _bridge_gap(found, effort, precision)
    if not region.integer:
        found = replace(found, point=_tidied(lines, found.point, found.price))
    if region.total is None or (not region.integer and lines.is_convex()):
        return found
    # The price that met the total is the slope of a convex hull, and not that of the lines.
    if not lines.is_complete:
        lines.add(found.point[None] + lines.marginal_step(found.point))
    return replace(found, price=float(_marginal_gain(lines, lines.costs, found.point)))


def least_of_smooth(loss: Callable[[float], float], grid: Array, tolerance: float = 1e-5) -> float:
    """Of one smooth line: a scan, and Brent's method between the best point's neighbours."""
    best = int(np.argmin([loss(point) for point in grid]))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": tolerance})
    return float(found.fun)


def solve_again(found: Found, costs: Array, is_convex: bool) -> tuple[Array, Array]:
    """The best points and their prices, for other costs shaped (problem, unit, point)."""
    points, region = found.lines.points, found.lines.region
    if region.total is None or is_convex:
        again = allocate(points, costs, region.total, region.total_is_exact, steps=30)
        return again.mixed(points), again.price

    def cost(wanted: Array) -> Array:
        return interpolated(points, np.tile(costs, (len(wanted) // len(costs), 1, 1)), wanted)

    count = int(np.sqrt(KNAPSACK_STEPS / 30 / (len(costs) * region.size)).clip(8, 200))
    far, step = on_lattice(points, costs, region, count)
    starts = np.vstack([np.broadcast_to(found.point, far.shape), far])
    smallest = 1 if region.integer else min(1e-4 * step, 1e-5 * np.abs(found.point).mean() or step)
    ends = in_corridors(cost, starts, step, region, smallest)
    near, far = np.split(cost(ends[..., None]).sum(axis=(1, 2)), 2)
    best = np.where((near <= far)[:, None], *np.split(ends, 2))
    return best, _marginal_gain(found.lines, costs, best)


def _cover(lines: Lines, hints: Array, effort: int) -> None:
    """A grid where the line is bounded, and growing steps along an open side."""
    region = lines.region
    seen = region.clip(np.vstack([hints, region.centre()]))
    low, high = region.finite_around(seen)
    shares = np.linspace(0, 1, effort)
    if effort > 64:
        shares = np.r_[shares, np.geomspace(1e-12, 1 / effort, 24)]
    lines.add(np.vstack([low + shares[:, None] * (high - low), high, seen]))
    origin = region.clip(np.zeros(region.size))
    if (high - low > region.extent(np.abs(np.vstack([hints, origin])).max(axis=0))).any():
        # An even grid between generous bounds passes over every action of an ordinary size.
        powers = np.arange(0, np.log10(np.abs([low, high]).max()), RUNG_DECADES)
        lines.add((origin + np.r_[10**powers, -(10**powers)][:, None]).clip(low, high))
    for direction, bound, end in [(-1, region.lower, low), (1, region.upper, high)]:
        pending, step = np.isinf(bound), high - low
        while pending.any():
            far = end + direction * pending * step * 2.0 ** np.arange(-1, 5)[:, None]
            lines.add(far, strict=False)
            step, price = step * 64, float(lines.allocation().price)
            costs = lines.costs + price * lines.points
            last = costs[:, :3] if direction < 0 else costs[:, -3:]
            pending &= (last.min(axis=1) <= costs.min(axis=1)) & np.isfinite(costs.min(axis=1))
            if region.total is not None:
                pending &= ~_is_out_of_reach(lines, 0 if direction < 0 else -1)
            beyond = step > (LARGEST_WHOLE if region.integer else FARTHEST * (high - low))
            if len(endless := np.flatnonzero(pending & beyond | np.isneginf(costs).any(axis=1))):
                raise UnboundedError(int(endless[0]), direction)


def _is_out_of_reach(lines: Lines, end: int) -> np.ndarray:
    """Whether a line's end costs more than a feasible point, with all the others at their least.

    A price can't show that for a cost that grows ever more slowly.
    """
    least, region = lines.costs.min(axis=1), lines.region
    is_open = np.isinf([region.lower, region.upper]).T
    if (is_open & (lines.costs[:, [0, -1]] <= least[:, None])).any():
        return np.zeros(region.size, bool)
    with np.errstate(invalid="ignore"):
        return lines.costs[:, end] - least > (lines.cost(region.centre()) - least).sum()


def _refine(lines: Lines, splits: int, precision: float = PRECISION) -> None:
    shares = np.arange(1, splits)[:, None] / splits
    # Only an optimum at zero needs this, since any other is found to a share of its size.
    span = np.minimum(np.ptp(lines.points, axis=1), WIDE)
    smallest = (1e-30 if splits > 2 else precision**2) * span + lines.region.integer
    for turn in range(200):
        found = lines.allocation()
        costs = lines.costs + float(found.price) * (
            lines.points - at(lines.points, found.less)[:, None]
        )
        centres = [(found.less, -1), (found.less, 1)]
        if (jumps := found.more > lines.beside(found.less, 1)).any():
            centres += [(np.where(jumps, found.more, found.less), way) for way in (-1, 1)]
        if turn < 12 // np.log2(splits):
            centres += [(dip, way) for dip in _other_dips(lines, costs) for way in (-1, 1)]
        fresh, is_open = [], False
        for centre, direction in centres:
            beside = lines.beside(centre, direction)
            here, there = at(lines.points, centre), at(lines.points, beside)
            # A bound that holds is approached quickly, since only a narrow dip could beat it.
            on_bound = lines.beside(centre, -direction) == centre
            fresh.append(here + np.where(on_bound, shares**3, shares) * (there - here))
            with np.errstate(invalid="ignore"):
                left, right = (at(costs, lines.beside(centre, way)) for way in (-1, 1))
                rise = (left - at(costs, centre)) + (right - at(costs, centre))
                rises = costs - at(costs, centre)[:, None]
            level = np.abs(at(lines.costs, centre))
            close = found_to(here, lines.points, rises, level, precision)
            wide = np.abs(there - here) > np.maximum(close, smallest)
            steep = rise > FLOAT_STEP * level
            is_open |= bool((wide & (steep | (turn < 3))).any())
        if not is_open:
            return
        lines.add(np.vstack(fresh))


def _fill_in(lines: Lines) -> None:
    """Halving leaves wide gaps beside a point that lay near the optimum by luck.

    In a parabola, a point that is worse by z errors lies 2 z errors of the optimum away from it.
    """
    found, series = lines.allocation(), lines.series()
    here = at(lines.points, found.less)
    moves = lines.points - here[:, None]
    with np.errstate(all="ignore"):
        series -= picked(series, found.less)[..., None]
        errors = series.std(axis=(0, 1)) / np.sqrt(series.shape[0] * series.shape[1])
        scores = (average(series) + found.price * moves) / errors
        is_worse = scores > RUNGS[-1] / 2
        spreads = np.where(is_worse, np.abs(moves) / (2 * scores), 0)
    spread = at(spreads, np.where(is_worse, np.abs(moves), np.inf).argmin(axis=1))
    rungs = here + np.r_[RUNGS, -RUNGS][:, None] * spread
    lines.add(rungs.clip(lines.points[:, 0], lines.points[:, -1]), strict=False)


def found_to(
    point: Array, points: Array, rises: Array, level: Array, precision: float = PRECISION
) -> Array:
    """The distance to which each unit's action is found, given the cost's `rises` at its points.

    A line or a valley that lies far from zero, as one of dates does, is narrow for its size.
    """
    is_near = np.abs(points - point[:, None]) <= precision * np.abs(point[:, None])
    rise = np.abs(rises).max(axis=1, where=is_near & np.isfinite(rises), initial=0)
    is_narrow = rise > NARROW * precision * level
    size = np.minimum(np.abs(point), np.ptp(points, axis=1))
    return np.maximum(np.where(is_narrow, precision**2, precision) * size, FLOAT_STEP * abs(point))


def _other_dips(lines: Lines, costs: Array, most: int = 3) -> list[np.ndarray]:
    """The lowest local minima but the best, any of which may hide a deeper point."""
    best = costs.argmin(axis=1)
    padded = np.pad(costs, ((0, 0), (1, 1)), constant_values=np.inf)
    after = np.stack([np.searchsorted(row, row, side="right") for row in lines.points])
    is_dip = (costs < padded[:, :-2]) & (costs < np.take_along_axis(padded, after + 1, axis=1))
    is_dip &= lines.points != at(lines.points, best)[:, None]
    order = np.argsort(np.where(is_dip, costs, np.inf), axis=1)[:, :most].T
    return [np.where(at(is_dip, dip), dip, best) for dip in order if at(is_dip, dip).any()]


def _at_a_price(lines: Lines) -> Found:
    """Meet the total. The result is exact if it costs no more than the convex hull promised."""
    region, found = lines.region, lines.allocation()
    point = at(lines.points, found.less)
    if region.total is not None and (found.less != found.more).any():
        point = region.clip(filled(point, at(lines.points, found.more), region.total))
        lines.add(point[None])
    cost, price = lines.cost(point), float(found.price)
    tilted = lines.costs + price * (lines.points - point[:, None])
    with np.errstate(invalid="ignore"):
        gap = (cost - tilted.min(axis=1)).sum()
    is_exact = gap <= 1e-11 * np.abs(cost).sum() < np.inf and not region.broken(point)
    return Found(lines, point, price, bool(is_exact))


def _bridge_gap(found: Found, effort: int, precision: float) -> Found:
    """Some line is not convex where it matters: solve on a lattice, then search near that."""
    lines, region = found.lines, found.lines.region
    assert region.total is not None
    low, high = lines.points[:, 0], lines.points[:, -1]
    room = min(region.total - low.sum(), (high - low).sum())
    is_whole = lines.is_complete and region.size * room * (high - low).max() <= KNAPSACK_STEPS
    count = room if is_whole else min(FINEST_LATTICE, np.sqrt(KNAPSACK_STEPS / 4 / region.size))
    point, step = on_lattice(lines.points, lines.costs[None], region, max(int(count), 1))

    def cost(wanted: Array) -> Array:
        if not lines.is_complete:
            lines.add(wanted[0].T)
        return interpolated(lines.points, lines.costs, wanted)

    if not is_whole:
        starts = np.stack([point[0], found.point, _round_split(lines, room, effort)])
        cost(starts.T[None])
        totals = [np.inf if region.broken(x) else lines.cost(x).sum() for x in starts]
        point = starts[[np.argmin(totals)]]
        smallest = 1 if region.integer else precision * (np.abs(point).mean() or step)
        point = in_corridors(cost, point, step, region, smallest)
        # Between the widest corridor and the grid lies a gap, which `solve_again` would not cross.
        rungs = step * np.geomspace(CORRIDOR + 1, 20 * CORRIDOR, 8)
        cost(point[..., None] + np.r_[rungs, -rungs])
    return replace(found, point=point[0], is_exact=bool(is_whole))


def _round_split(lines: Lines, room: float, effort: int) -> Array:
    """The best split into round amounts. Steps lie there, and may use up the total exactly.

    Every amount is scored, since interpolation blurs a step.
    """
    region, size = lines.region, (max(room, 0) or 1.0) / effort
    digits = -int(np.floor(np.log10(size)))
    step = min(x for x in np.array([1, 2, 5, 10]) / 10.0**digits if x >= size)
    count = max(round(room / step), 1)
    lines.add(np.round(lines.points[:, 0] + step * np.arange(count + 1)[:, None], digits + 3))
    point = on_lattice(lines.points, lines.costs[None], region, count)[0][0]
    return region.clip(np.round(point, digits + 9))


def _marginal_gain(lines: Lines, costs: Array, point: Array) -> Array:
    """The most that any unit gains from a little more, for each unit of it."""
    step = lines.marginal_step(point)
    here, more = np.moveaxis(interpolated(lines.points, costs, point[..., None] + [0, step]), -1, 0)
    with np.errstate(invalid="ignore"):
        return np.nan_to_num((here - more).max(axis=-1) / step, posinf=0, neginf=0)


def _tidied(lines: Lines, point: Array, price: float) -> Array:
    """An optimum on a bound, or on a kink at a round number, is one that a search only nears."""
    region, span = lines.region, np.ptp(lines.points, axis=1)
    rounded = [float(f"{x:.6g}") for x in np.where(np.abs(point) < 1e-15 * span, 0, point)]
    options = [region.onto_bounds(point, reach * span) for reach in DUST[::-1]]
    options = [x for x in (region.clip(np.array(rounded)), *options) if not region.broken(x)]
    if not any((option != point).any() for option in options):
        return point
    lines.add(np.array(options))
    cost, tidied = lines.cost(point), point
    for option in options:
        with np.errstate(invalid="ignore"):
            excess = lines.cost(option) - cost - ROUNDING / 10 * np.abs(cost)
        is_better = (excess <= 0) & (option != point)
        if region.total is not None:
            is_fair = not is_robbed(point, option, excess + price * (option - point)).any()
            is_better = excess.sum() <= 0 and (option != point).any() and is_fair
        tidied = np.where(is_better, option, tidied)
    return tidied


def is_robbed(point: Array, tidied: Array, rise: Array) -> np.ndarray:
    """Whether tidying takes more than dust from a unit, whose cost at the prices has this `rise`.

    In a total, all that a small unit has may be lost in the rounding of a large one.
    """
    return (np.abs(tidied - point) > DUST[0] * np.abs(tidied)) & (rise > 0)
