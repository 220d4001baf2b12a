"""The shadow prices of a vector's constraints: Lagrange multipliers, by finite differences."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmdecide.decisions.criteria import Quantile
from pmdecide.decisions.limits import Limit
from pmdecide.decisions.solvers.views import Views
from pmdecide.optimize.constrained import independent
from pmdecide.optimize.programmes import SLIVER, Programme
from pmdecide.optimize.vector_search import FEW, Search
from pmdecide.target import Array

STEP = 100
"""A change this many times that on the other side of a point is no slope, nor even a kink."""


def shadow_prices(
    views: Views,
    limits: Sequence[Limit],
    searches: list[Search],
    extremes: list[Search],
    known: Array | None,
) -> tuple[np.ndarray, Array]:
    """Whether each row binds, and its price in each search, unless a programme has made it `known`.

    `searches` has one for each cut of the draws, and the `extremes` are on all of them.
    """
    cuts = [*range(len(searches)), *[0] * len(extremes)]
    searches, upper, has_limits = [*searches, *extremes], views.box.stated_upper, bool(limits)
    whole = searches[0]
    region, slacks, point = whole.region, whole.slacks, whole.point
    if not len(slacks.owner):
        return np.zeros(0, bool), np.zeros((len(searches), 0))
    scale, binding = whole.scale, whole.binding()
    whole_slopes = slacks.slopes(point, scale if region.integer else 1e-7 * scale)

    def prices(search: Search) -> Array:
        """A section stays at the whole's optimum, unless it has constraints of its own."""
        own = search if has_limits else replace(search, point=point)
        is_free = (own.point > region.lower + 1e-7 * scale) & (own.point < upper - 1e-7 * scale)
        if region.integer or not is_free.any():
            return _prices_of_steps(own, scale if region.integer else scale / 500)
        slopes = own.slacks.slopes(own.point, 1e-7 * scale) if has_limits else whole_slopes
        held = binding | own.binding() if has_limits else binding
        moves = _easing_moves(slopes, scale * is_free, held, slacks.is_equality)
        return _multipliers(own, scale, moves)

    each = np.array([prices(search) for search in searches]) if known is None else known
    if region.integer and known is None:
        is_unpriced = binding & ~slacks.is_equality & (each[0] <= 0)
        is_unpriced[: int(region.total is not None)] = False  # No search leaves the total.
        for row in np.flatnonzero(is_unpriced)[:FEW]:
            each[0, row] = _price_by_easing(whole, row, whole.strides()[row])
    each[0] = np.where(slacks.is_equality, each[0], each[0].clip(min=0) * binding)
    return binding, each * _rates(views, limits, searches, cuts)


def _rates(views: Views, limits: Sequence[Limit], searches: list[Search], cuts: list[int]) -> Array:
    """How far each slack moves for one more unit of its bound. For a chance that is a sparsity."""
    rates = np.ones((len(searches), len(searches[0].slacks.owner)))
    end = rates.shape[1]
    for limit, surrogate in zip(limits[::-1], views.surrogates[::-1], strict=False):
        rows, criterion = slice(end - limit.rows.size, end), surrogate.objective.criterion
        if isinstance(criterion, Quantile) and not limit.is_known:
            ends = criterion.window(surrogate.objective.sample.size)
            low, high = (surrogate.views(Quantile(level)) for level in ends)
            for own, k, search in zip(rates, cuts, searches, strict=True):
                rise = high[k](search.point[None]) - low[k](search.point[None])
                own[rows] = rise[0] / (ends[1] - ends[0])[:, 0]
        end = rows.start
    return rates


def _easing_moves(
    slopes: Array, scale: Array, binding: np.ndarray, is_equality: np.ndarray
) -> Array:
    """For each constraint, a move of the free components that changes only its slack, by one.

    Only they have a `scale`. A constraint that repeats an earlier one gets no move, or price.
    """
    normals = slopes * scale
    lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-300)
    normals = normals / lengths
    rows = binding & independent(normals, binding)
    moves = np.zeros(slopes.shape)
    moves[rows] = np.linalg.pinv(normals[rows]).T * scale / lengths[rows]
    # Two bounds that face each other make an equality, and its price may belong to either.
    faces = np.isclose(normals @ normals.T, -1) & np.outer(binding & ~rows, rows & ~is_equality)
    second, first = np.nonzero(faces)
    moves[second] = -moves[first] * lengths[first] / lengths[second]
    return moves


def _prices_of_steps(search: Search, steps: Array) -> Array:
    """For whole numbers, or a corner: the duals of a linear programme over single steps."""
    point, slacks = search.point, search.slacks
    targets = search.region.clip(point + np.outer([1, -1], steps))
    rises, shifts = search.cost.changes(point, targets), slacks.changes(point, targets)
    usable = (targets != point) & np.isfinite(rises) & np.isfinite(shifts).all(axis=2)
    if not usable.any():
        return np.zeros(len(slacks.owner))
    rises, shifts = rises[usable], shifts[usable].T
    # With a little more room, the prices are those of one more unit and not of one less.
    room = np.where(slacks.is_equality, 0, slacks(point).clip(0, 1e300))
    room += SLIVER * np.abs(shifts).max(axis=1)
    ones = np.ones(len(rises))
    programme = Programme(rises, -shifts, room, 0 * ones, ones, ones < 0, slacks.is_equality)
    found = programme.solved()
    return np.zeros(len(room)) if found is None else found.prices * ~slacks.is_switch


def _price_by_easing(search: Search, row: int, room: float) -> float:
    """Where no single step gains from more room, several steps together still may."""
    eased = search.eased(room * (np.arange(len(search.slacks.owner)) == row))
    eased.value = search.value
    return eased.tabu() / room if room else 0.0


def _multipliers(search: Search, scale: Array, moves: Array) -> Array:
    """The slope of the cost along each move, from both sides where the bounds allow."""
    region, point = search.region, search.point
    if not moves.any():
        return np.zeros(len(moves))
    near = np.minimum(point - region.lower, region.upper - point)
    reach = np.where(near > 1e-7 * scale, np.minimum(scale, near), scale) / 500
    with np.errstate(all="ignore"):
        sizes = np.where(moves != 0, reach / np.abs(moves), np.inf).min(axis=1)
        steps = np.nan_to_num(sizes[:, None] * moves)
        ends = region.clip(point + np.stack([steps, -steps]))
        up, down = search.cost.at(ends.reshape(-1, region.size)).reshape(2, -1)
        travelled = sizes * ((ends[0] - ends[1]) * steps).sum(axis=1) / (steps**2).sum(axis=1)
        rise, fall = up - (here := search.cost(point)), here - down
        # Where one side crosses a step in the cost, the slope is that of the other.
        small, large = np.where(np.abs(rise) < np.abs(fall), [rise, fall], [fall, rise])
        is_step = (np.abs(large) > STEP * np.abs(small)) & (small != 0)
        change = np.where(is_step, 2 * small, up - down)
        return np.nan_to_num(change / travelled, posinf=0, neginf=0)
