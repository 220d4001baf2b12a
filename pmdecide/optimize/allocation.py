"""Share a total among units whose costs are known at some points each.

Points are shaped (unit, point), sorted in each row, and costs (..., unit, point).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmdecide.optimize.constrained import Region
from pmdecide.stats.comparison import ROUNDING, picked
from pmdecide.stats.mcse import average
from pmdecide.target import Array

BISECTIONS = 50
"""On a logarithmic scale, which gives a price to a dozen digits."""

MOST_PARTNERS = 16
"""Units among which the cheapest is found to make up for another's move."""

CORRIDOR = 3
"""Steps to either side of a point, and the factor by which the step then shrinks."""


@dataclass(frozen=True)
class Allocation:
    """Each unit takes its cheapest point at a `price` for every unit of the total.

    Just below that price the units take the positions `more`, and just above it `less`. `share`
    is how far from `less` towards `more` the total is met.
    """

    price: Array
    less: np.ndarray
    more: np.ndarray
    share: Array

    def mixed(self, values: Array) -> Array:
        """Points or costs, interpolated to where the total is met."""
        less, more = at(values, self.less), at(values, self.more)
        with np.errstate(invalid="ignore"):
            return np.where(less == more, less, less + self.share[..., None] * (more - less))


def at(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    if values.ndim == 2 and positions.shape[-1:] == values.shape[:1]:  # Far quicker.
        return values[np.arange(len(values)), positions]
    values = np.broadcast_to(values, (*positions.shape, values.shape[-1]))
    return np.take_along_axis(values, positions[..., None], axis=-1)[..., 0]


def allocate(
    points: Array, costs: Array, total: float | None, exact: bool, steps: int = BISECTIONS
) -> Allocation:
    """The least cost on the convex hull of each unit's points, by bisection on the price."""
    free, none = costs.argmin(axis=-1), np.zeros(costs.shape[:-2])
    if total is None:
        return Allocation(none, free, free, none)
    spent = at(points, free).sum(axis=-1)
    if (slack := (spent == total) if exact else (spent <= total)).all():
        return Allocation(none, free, free, none)
    with np.errstate(invalid="ignore", divide="ignore"):
        # Small costs and small moves are not lost beside large ones.
        costs, moves = costs - at(costs, free)[..., None], points - at(points, free)[..., None]
        slopes = np.abs(np.diff(costs) / np.diff(points))
    slopes = slopes[np.isfinite(slopes) & (slopes > 0)]
    steepest, gentlest = (2 * slopes.max(), slopes.min()) if slopes.size else (1.0, 1.0)
    floor, sign = max(1e-6 * gentlest, 1e-30 * steepest), np.where(spent > total, 1.0, -1.0)

    tilted = np.empty(costs.shape)

    def choice(level: Array) -> np.ndarray:
        np.multiply((sign * floor * np.sinh(level))[..., None, None], moves, out=tilted)
        return np.add(tilted, costs, out=tilted).argmin(axis=-1)

    near, far = none, none + np.arcsinh(steepest / floor)
    for _ in range(steps):
        middle = (near + far) / 2
        enough = sign * (at(points, choice(middle)).sum(axis=-1) - total) <= 0
        near, far = np.where(enough, near, middle), np.where(enough, middle, far)
    ends = [np.where(slack[..., None], free, choice(level)) for level in (near, far)]
    less, more = (np.where(sign[..., None] > 0, *pair) for pair in (ends[::-1], ends))
    low, high = (at(points, side).sum(axis=-1) for side in (less, more))
    share = ((total - low) / np.where(high > low, high - low, np.inf)).clip(0, 1)
    return Allocation(np.where(slack, 0.0, sign * floor * np.sinh(far)), less, more, share)


def filled(less: Array, more: Array, total: float) -> Array:
    """From `less` towards `more`, one unit after another, until the total is met."""
    room = more - less
    return less + np.clip(total - less.sum() - (room.cumsum() - room), 0, room)


def interpolated(points: Array, costs: Array, wanted: Array) -> Array:
    """The costs at points shaped (..., unit, count). Beyond a unit's points they are infinite."""
    below, above, share = _between(points, wanted)
    costs = np.broadcast_to(costs, (*wanted.shape[:-1], costs.shape[-1]))
    low, high = (np.take_along_axis(costs, side, -1) for side in (below, above))
    return _mixed(low, high, share)


def _between(points: Array, wanted: Array) -> tuple[np.ndarray, np.ndarray, Array]:
    """The positions on either side, and the share of the way. That is NaN beyond the ends."""
    rows = [row.searchsorted(wanted[..., unit, :]) for unit, row in enumerate(points)]
    above = np.stack(rows, axis=-2).clip(max=points.shape[1] - 1)
    below, units = (above - 1).clip(0), np.arange(len(points))[:, None]
    low, high = points[units, below], points[units, above]
    with np.errstate(invalid="ignore", divide="ignore"):
        share = np.where(wanted == high, 1.0, (wanted - low) / (high - low))
    return below, above, np.where((share >= 0) & (share <= 1), share, np.nan)


def _mixed(low: Array, high: Array, share: Array) -> Array:
    with np.errstate(invalid="ignore"):
        found = np.where(share == 1, high, low + share * (high - low))
    return np.where(np.isnan(found), np.inf, found)


def exchanges(
    points: Array, series: Array, best: np.ndarray, region: Region, freedom: Array
) -> Array:
    """What it costs in all to move a unit from its `best` to each point, as a series.

    The total is kept by whichever other unit does that most cheaply, among those of most `freedom`.
    """
    assert region.total is not None
    own, here = picked(series, best), at(points, best)
    moves, slack = points - here[:, None], max(region.total - here.sum(), 0.0)
    is_allowed = moves == 0 if region.total_is_exact else moves <= slack
    made_up = np.where(moves > 0, np.minimum(slack - moves, 0), -moves)
    partners = np.argsort(-freedom, kind="stable")[:MOST_PARTNERS]
    exact = here[partners, None] + made_up.ravel()
    # Rounding must not put a partner that gives all it has beyond its bound.
    near = np.clip(exact, points[partners, :1], points[partners, -1:])
    targets = np.where(np.abs(near - exact) <= ROUNDING * np.abs(here).max(), near, exact)
    rises = interpolated(points[partners], average(series)[partners], targets)
    rises = (rises - average(own)[partners, None]).reshape(-1, *points.shape)
    rises[np.arange(len(partners)), partners] = np.inf
    cheapest = rises.argmin(axis=0)
    is_alone = is_allowed & (rises.min(axis=0) >= 0) | (moves == 0)
    below, above, share = (
        np.take_along_axis(found.reshape(rises.shape), cheapest[None], 0)[0]
        for found in _between(points[partners], targets)
    )
    partner, share = partners[cheapest], np.where(np.isinf(rises.min(axis=0)), np.nan, share)
    theirs = _mixed(series[:, :, partner, below], series[:, :, partner, above], share)
    gaps = series - own[..., None] + np.where(is_alone, 0.0, theirs - own[:, :, partner])
    size = np.abs(own).max(axis=(0, 1))
    rounding = ROUNDING * (size[:, None] + np.where(is_alone, 0.0, size[partner]))
    gaps[:, :, np.abs(gaps).max(axis=(0, 1)) <= rounding] = 0
    return gaps


def knapsack(
    costs: Array, total: np.ndarray | int, exact: bool, least: int = 0, band: int = 0
) -> np.ndarray:
    """The whole amounts of least cost, convex or not, by dynamic programming.

    `costs[problem, unit, k]` is that of the amount ``least + k``. If amounts may be negative, their
    running sums stay within `band` of zero. A problem without a solution gets any amounts.
    """
    problems, units, count = costs.shape
    size, rows = 2 * band + 1 if band else int(np.max(total)) + 1, np.arange(problems)
    lowest, taken = np.full((problems, size), np.inf), np.zeros((units, problems, size), np.int16)
    lowest[:, band] = 0
    amounts = sorted((k for k in range(least, least + count) if abs(k) < size), key=abs)
    for unit in range(units):
        previous, lowest = lowest, np.full((problems, size), np.inf)
        for amount in amounts:
            before = slice(max(-amount, 0), size - max(amount, 0))
            after = slice(max(amount, 0), size - max(-amount, 0))
            offer = previous[:, before] + costs[:, unit, amount - least, None]
            is_better = offer < lowest[:, after]
            np.copyto(lowest[:, after], offer, where=is_better)
            np.copyto(taken[unit, :, after], amount, where=is_better)
    excess = np.arange(size) - band - np.reshape(total, (-1, 1))
    ends = np.where(excess == 0 if exact else excess <= 0, lowest, np.inf)
    left = np.where(ends[:, band] <= ends.min(axis=1), band, ends.argmin(axis=1))
    found = np.zeros((problems, units), int)
    for unit in reversed(range(units)):
        found[:, unit] = taken[unit, rows, left]
        left -= found[:, unit]
    return found


def on_lattice(points: Array, costs: Array, region: Region, count: int) -> tuple[Array, float]:
    """The best split of the total in about `count` equal steps, and the size of a step."""
    assert region.total is not None
    low, high = points[:, 0], points[:, -1]
    room = min(region.total - low.sum(), (high - low).sum())
    step = max(np.ceil(room / count), 1.0) if region.integer else room / count or 1.0
    count = int(room / step + 1e-9)
    lattice = low[:, None] + step * np.arange(min(count, int((high - low).max() / step + 1e-9)) + 1)
    lattice = np.where(
        lattice < high[:, None] + 1e-9 * step, lattice.clip(max=high[:, None]), lattice
    )
    on_it = interpolated(points, costs, np.broadcast_to(lattice, (len(costs), *lattice.shape)))
    amounts = knapsack(on_it, count, region.total_is_exact)
    return np.array([region.spread(point) for point in at(lattice, amounts)]), step


def in_corridors(
    cost: Callable[[Array], Array], start: Array, step: float, region: Region, smallest: float
) -> Array:
    """Improve splits shaped (problem, unit), by dynamic programming in narrowing corridors.

    `cost` takes points shaped (problem, unit, count). Unlike a price, this also finds an optimum
    at which one unit's cost is concave.
    """
    assert region.total is not None
    point, band = start, int(CORRIDOR * (4 + np.sqrt(region.size)))
    for _ in range(100):
        around = point[..., None] + step * np.arange(-CORRIDOR, CORRIDOR + 1)
        costs = cost(around)
        with np.errstate(invalid="ignore"):
            rises = np.nan_to_num(costs - costs[..., [CORRIDOR]], nan=0, posinf=np.inf)
        room = np.floor((region.total - point.sum(axis=1)) / step).clip(0, band)
        total = 0 if region.total_is_exact else room
        moves = knapsack(rises.clip(min=-1e300), total, region.total_is_exact, -CORRIDOR, band)
        point = at(around, moves + CORRIDOR)
        if (np.abs(moves) < CORRIDOR).all():
            if step <= smallest:
                break
            step = np.ceil(step / CORRIDOR) if region.integer else step / CORRIDOR
    return point
