"""The shadow prices of the constraints on a vector, at its optimum."""

import numpy as np

from pmdecide.decisions.sections import section_error
from pmdecide.decisions.solution import Price
from pmdecide.numerics.descent import independent
from pmdecide.numerics.region import Region
from pmdecide.numerics.target import Array
from pmdecide.numerics.vector_search import Search


def shadow_prices(whole: Search, parts: list[Search]) -> list[Price]:
    region, slacks, point = whole.region, whole.slacks, whole.point
    if not len(slacks.owner):
        return []
    scale = np.ones(region.size) if whole.units is None else whole.units.scale
    slopes = slacks.slopes(point, scale if region.integer else 1e-7 * scale)
    reach = (
        np.abs(slopes).max(axis=1) * (1 - 1e-9) if region.integer else 1e-6 * np.abs(slopes) @ scale
    )
    binding = slacks.is_equality | (slacks(point) <= reach) & ~slacks.is_switch
    moves = _easing_moves(region, point, scale, slopes, binding)
    each = np.array([_multipliers(search, point, scale, moves) for search in [whole, *parts]])
    values, errors = each[0], section_error(each[1:] - each[1:].mean(axis=0))
    values = np.where(slacks.is_equality, values, values.clip(min=0))
    prices = []
    for row, owner in enumerate(slacks.owner):
        rows = np.flatnonzero(slacks.owner == owner)
        name = region.all_constraints[owner].name + f" [{row - rows[0]}]" * (len(rows) > 1)
        prices.append(Price(name, bool(binding[row]), float(values[row]), float(errors[row])))
    return prices


def _easing_moves(
    region: Region, point: Array, scale: Array, slopes: Array, binding: np.ndarray
) -> Array:
    """For each constraint, a move of the free components that changes only its slack, by one.

    A constraint that repeats an earlier one gets no move, and so no price.
    """
    free = (point > region.lower + 1e-7 * scale) & (point < region.upper - 1e-7 * scale)
    normals = slopes * scale * (free if free.any() else region.upper > region.lower)
    lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-300)
    rows = binding & independent(normals / lengths, binding)
    moves = np.zeros(slopes.shape)
    moves[rows] = np.linalg.pinv((normals / lengths)[rows]).T * scale / lengths[rows]
    return moves


def _multipliers(search: Search, point: Array, scale: Array, moves: Array) -> Array:
    """The slope of the cost along each move, from both sides where the bounds allow."""
    region = search.region
    if not moves.any():
        return np.zeros(len(moves))
    if region.integer:
        targets = region.clip(point + np.array([[1], [-1]]))
        rises = search.cost.changes(point, targets)
        return moves @ np.nan_to_num(
            (rises[0] - rises[1]) / np.ptp(targets, axis=0).clip(min=1), posinf=0, neginf=0
        )
    near = np.minimum(point - region.lower, region.upper - point)
    reach = np.where(near > 1e-7 * scale, np.minimum(scale, near), scale) / 500
    with np.errstate(all="ignore"):
        sizes = np.where(moves != 0, reach / np.abs(moves), np.inf).min(axis=1)
        steps = np.nan_to_num(sizes[:, None] * moves)
        ends = region.clip(point + np.stack([steps, -steps]))
        up, down = search.cost.at(ends.reshape(-1, region.size)).reshape(2, -1)
        travelled = sizes * ((ends[0] - ends[1]) * steps).sum(axis=1) / (steps**2).sum(axis=1)
        return np.nan_to_num((up - down) / travelled, posinf=0, neginf=0)
