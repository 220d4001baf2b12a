"""Search one line for each unit, all at once, with or without a total that they share.

No step uses a derivative or a unit of measurement: a grid covers each line, and the gaps beside
its lowest points are split until nothing is left to gain.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.numerics.allocation import Allocation, allocate, at, filled, knapsack
from pmdecide.numerics.batch_means import average
from pmdecide.numerics.region import Region
from pmdecide.numerics.target import Array

Score = Callable[[Array, bool], Array]
"""From points (count, unit), and whether NaN is an error, to (chain, batch, unit, count)."""

PRECISION = 1e-9
FARTHEST = 1e30
KNAPSACK_STEPS = 3e8


class UnboundedError(Exception):
    """The score never rises as this coordinate moves in this direction."""

    def __init__(self, position: int, direction: int) -> None:
        self.position, self.direction = position, direction


class Lines:
    """Every point scored so far, sorted along each unit's line.

    Attributes
    ----------
    points, costs
        Shaped (unit, point).
    is_complete
        Whether every whole number within the bounds is among the points.
    """

    def __init__(self, score: Score, region: Region) -> None:
        self._score, self.region, self.is_complete = score, region, False
        self.points = self.costs = np.empty((region.size, 0))
        self._order = np.empty((region.size, 0), int)
        self._series: list[Array] = []

    def add(self, points: Array, strict: bool = True) -> Array:
        """Score points shaped (count, unit), and return their costs."""
        points = self.region.clip(points)
        points = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
        self._series.append(self._score(points, strict))
        costs, known = average(self._series[-1]), self._order.shape[1]
        numbers = np.broadcast_to(known + np.arange(len(points)), costs.shape)
        joined = [(self.points, points.T), (self.costs, costs), (self._order, numbers)]
        order = np.argsort(np.hstack(joined[0]), kind="stable")
        self.points, self.costs, self._order = (
            np.take_along_axis(np.hstack(pair), order, axis=1) for pair in joined
        )
        return costs

    def series(self) -> Array:
        return np.take_along_axis(np.concatenate(self._series, 3), self._order[None, None], 3)

    def allocation(self, costs: Array | None = None) -> Allocation:
        costs = self.costs if costs is None else costs
        return allocate(self.points, costs, self.region.total, self.region.total_is_exact)

    def position(self, point: Array) -> np.ndarray:
        return np.abs(self.points - point[:, None]).argmin(axis=1)

    def beside(self, position: np.ndarray, direction: int) -> np.ndarray:
        """The position of the next different point, or the same one at the end of the line."""
        here = at(self.points, position)[:, None]
        if direction < 0:
            found = (self.points < here).sum(axis=1) - 1
        else:
            found = (self.points <= here).sum(axis=1)
        return np.where((found < 0) | (found == self.points.shape[1]), position, found)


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
    found = _settle(lines)
    return found if found.is_exact or region.total is None else _bridge_gap(found, score, effort)


def _cover(lines: Lines, hints: Array, effort: int) -> None:
    """A grid where the line is bounded, and growing steps along an open side."""
    region = lines.region
    seen = region.clip(np.vstack([hints, region.centre()]))
    reach = np.maximum(np.ptp(seen, axis=0), np.abs(seen).max(axis=0))
    reach = np.where(reach > 0, reach, 1.0)
    low = np.where(np.isfinite(region.lower), region.lower, seen.min(axis=0) - reach)
    high = np.where(np.isfinite(region.upper), region.upper, seen.max(axis=0) + reach)
    shares = np.linspace(0, 1, effort)
    if effort > 64:
        shares = np.r_[shares, np.geomspace(1e-12, 1 / effort, 24)]
    lines.add(np.vstack([low + shares[:, None] * (high - low), high, seen]))
    for direction, bound, end in [(-1, region.lower, low), (1, region.upper, high)]:
        pending, step = np.isinf(bound), high - low
        while pending.any():
            far = end + direction * pending * step * 2.0 ** np.arange(-1, 5)[:, None]
            lines.add(far, strict=False)
            step, price = step * 64, float(lines.allocation().price)
            costs = lines.costs + price * lines.points
            last = costs[:, :3] if direction < 0 else costs[:, -3:]
            pending &= (last.min(axis=1) <= costs.min(axis=1)) & np.isfinite(costs.min(axis=1))
            beyond = step > (2.0**53 if region.integer else FARTHEST * reach)
            if len(endless := np.flatnonzero(pending & beyond | np.isneginf(costs).any(axis=1))):
                raise UnboundedError(int(endless[0]), direction)


def _refine(lines: Lines, splits: int, precision: float = PRECISION) -> None:
    shares = np.arange(1, splits)[:, None] / splits
    smallest = (1e-30 if splits > 2 else precision**2) * np.ptp(
        lines.points, axis=1
    ) + lines.region.integer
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
                rise = sum(
                    at(costs, lines.beside(centre, way)) - at(costs, centre) for way in (-1, 1)
                )
            wide = np.abs(there - here) > np.maximum(precision * np.abs(here), smallest)
            steep = rise > 1e-15 * np.abs(at(lines.costs, centre))
            is_open |= bool((wide & (steep | (turn < 3))).any())
        if not is_open:
            return
        lines.add(np.vstack(fresh))


def _other_dips(lines: Lines, costs: Array, most: int = 3) -> list[np.ndarray]:
    """The lowest local minima but the best, any of which may hide a deeper point."""
    best = costs.argmin(axis=1)
    padded = np.pad(costs, ((0, 0), (1, 1)), constant_values=np.inf)
    after = np.stack([np.searchsorted(row, row, side="right") for row in lines.points])
    is_dip = (costs < padded[:, :-2]) & (costs < np.take_along_axis(padded, after + 1, axis=1))
    is_dip &= lines.points != at(lines.points, best)[:, None]
    order = np.argsort(np.where(is_dip, costs, np.inf), axis=1)[:, :most].T
    return [np.where(at(is_dip, dip), dip, best) for dip in order if at(is_dip, dip).any()]


def _settle(lines: Lines) -> Found:
    """Meet the total. The result is exact if it costs no more than the convex hull promised."""
    region, found = lines.region, lines.allocation()
    point = at(lines.points, found.less)
    if region.total is not None and (found.less != found.more).any():
        point = filled(point, at(lines.points, found.more), region.total)
    if not region.integer or (found.less != found.more).any():
        # An optimum on a kink is often a round number, which the search can only approach.
        neat = np.array(
            [
                float(f"{x:.6g}")
                for x in np.where(np.abs(point) < 1e-15 * np.ptp(lines.points, axis=1), 0, point)
            ]
        )
        options = [point] + [neat] * (region.broken(neat) is None and not region.integer)
        lines.add(np.array(options))
        costs = [at(lines.costs, lines.position(option)).sum() for option in options]
        point = options[-1] if costs[-1] <= costs[0] else point
        found = lines.allocation()
    cost, price = at(lines.costs, lines.position(point)), float(found.price)
    tilted = lines.costs + price * (lines.points - point[:, None])
    with np.errstate(invalid="ignore"):
        gap = (cost - tilted.min(axis=1)).sum()
    return Found(lines, point, price, bool(gap <= 1e-12 * np.abs(cost).sum() < np.inf))


def _bridge_gap(found: Found, score: Score, effort: int) -> Found:
    """Some line is not convex where it matters: solve on a lattice, then search near that."""
    lines, region = found.lines, found.lines.region
    assert region.total is not None
    low, high = lines.points[:, 0], lines.points[:, -1]
    room = min(region.total - low.sum(), (high - low).sum())
    is_whole = lines.is_complete and region.size * room * (high - low).max() <= KNAPSACK_STEPS
    count = int(room if is_whole else min(2000, np.sqrt(KNAPSACK_STEPS / 4 / region.size)))
    step = 1.0 if is_whole else np.ceil(room / count) if region.integer else room / count
    count = int(room / step + 1e-9)
    lattice = low[:, None] + step * np.arange(min(count, int((high - low).max() / step + 1e-9)) + 1)
    with np.errstate(invalid="ignore"):
        rows = zip(
            lattice.clip(max=high[:, None] + step / 2), lines.points, lines.costs, strict=True
        )
        costs = np.stack([np.interp(*row, right=None) for row in rows])
    costs[np.isnan(costs) | (lattice > high[:, None] + 1e-9 * step)] = np.inf
    if (amounts := knapsack(costs, count, region.total_is_exact)) is None:
        return found
    point = region.spread(at(lattice, amounts))
    if not is_whole:
        near = replace(
            region, lower=region.clip(point - 2 * step), upper=region.clip(point + 2 * step)
        )
        nearby = Lines(score, near)
        _cover(nearby, point[None], min(effort, 9))
        _refine(nearby, 2)
        lines.add(np.vstack([point, closer := _settle(nearby).point]))
        point = min(
            [point, closer, found.point], key=lambda x: at(lines.costs, lines.position(x)).sum()
        )
    return Found(lines, point, _local_price(lines, point, found.price), bool(is_whole))


def _local_price(lines: Lines, point: Array, otherwise: float) -> float:
    """The most that any unit gains from a little more."""
    here = lines.position(point)
    above = lines.beside(here, 1)
    gaps = at(lines.points, above) - point
    gains = (at(lines.costs, here) - at(lines.costs, above))[gaps > 0] / gaps[gaps > 0]
    return float(gains.max()) if np.isfinite(gains).any() else otherwise
