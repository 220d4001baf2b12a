"""Share a total among units whose costs are known at some points each.

Points are shaped (unit, point), sorted in each row, and costs (..., unit, point).
"""

from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.target import Array

BISECTIONS = 50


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


def knapsack(costs: Array, total: int, exact: bool) -> np.ndarray | None:
    """The whole numbers of least cost, convex or not, where `costs[unit, k]` is that of k."""
    least, taken = np.r_[0.0, np.full(total, np.inf)], np.zeros((len(costs), total + 1), int)
    for unit, own in enumerate(costs):
        previous, least = least, np.full(total + 1, np.inf)
        for amount in np.flatnonzero(np.isfinite(own[: total + 1])):
            offer = previous[: total + 1 - amount] + own[amount]
            better = offer < least[amount:]
            least[amount:][better], taken[unit, amount:][better] = offer[better], amount
    left = total if exact else int(least.argmin())
    if np.isinf(least[left]):
        return None
    amounts = np.zeros(len(costs), int)
    for unit in reversed(range(len(costs))):
        amounts[unit] = taken[unit, left]
        left -= amounts[unit]
    return amounts
