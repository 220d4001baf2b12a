"""Choose a vector whose components interact, and say how sure that is.

The problem is solved again on separate sections of the draws. Their spread gives the errors of
the action and of the shadow prices, and they give the search on all the draws its start.
"""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
from scipy import special

from pmdecide.decisions.checks import check_chains, check_mixing, check_tails
from pmdecide.decisions.objective import Goal
from pmdecide.decisions.probing import unit_of
from pmdecide.decisions.solution import Price, Solution, bounds_array, scored
from pmdecide.decisions.spaces import Box
from pmdecide.errors import ActionError, ConvergenceError
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.comparison import differences, margin
from pmdecide.numerics.descent import Cost, Slacks, independent, one_by_one
from pmdecide.numerics.region import Region
from pmdecide.numerics.target import Array
from pmdecide.numerics.vector_search import FEW, Search

MOST_LISTED = 20_000
FINE, COARSE = 1e-12, 1e-6


def _cost(goal: Goal, box: Box) -> Cost:
    def at(points: Array) -> Array:
        # Far along an open side, overflow is no fault of the loss.
        is_near = bool(
            (np.isfinite(box.region.upper - box.region.lower) | (np.abs(points) < 100)).all()
        )
        return goal.means(points, strict=is_near).sum(axis=0)

    if goal.units.size == 1:
        return Cost(at, one_by_one(at))
    unit = unit_of(box, goal.units)
    turn = np.empty(len(unit), int)
    turn[np.argsort(unit, kind="stable")] = np.arange(len(unit)) % (len(unit) // goal.units.size)

    def changes(point: Array, targets: Array) -> Array:
        """One component of every unit moves at once."""
        turns = np.arange(turn.max() + 1)[:, None]
        moved = np.where(turn == turns, targets[:, None], point).reshape(-1, len(point))
        means = goal.means(np.vstack([moved, point]), strict=False)
        with np.errstate(invalid="ignore"):
            rises = (means[:, :-1] - means[:, -1:]).reshape(len(means), len(targets), -1)
        return rises[unit, :, turn].T

    return Cost(at, changes)


def _sections(goal: Goal, size: int) -> list[Goal]:
    """Consecutive parts of the chains, each long enough to have an optimum like the whole's."""
    (chains, draws), criterion = goal.sample.shape, goal.parts[0].criterion
    telling = chains * draws * (1 - criterion.level if criterion else 1)
    count = int(np.clip(telling // 20, min(4, chains * draws), 12 if size <= FEW else 8))
    groups = min(chains, count)
    pieces = min(draws, max(1, round(count / groups)))
    cuts = [np.arange(k + 1) * n // k for n, k in [(chains, groups), (draws, pieces)]]
    rows = product(*([slice(*pair) for pair in pairwise(c)] for c in cuts))
    weights = goal.sample.weights
    return [goal.section(*row) for row in rows if weights is None or weights[row].any()]


def solve_vector(goal: Goal, box: Box, hints: Array, rng: np.random.Generator) -> Solution:
    region, sections = box.region, _sections(goal, box.region.size)
    centre = region.centre()
    seen = np.abs(np.vstack([hints, centre])).max(axis=0)
    width = region.upper - region.lower
    width = np.where(np.isfinite(width), width, np.where(seen > 0, 2 * seen, 1.0))
    whole = Search(_cost(goal, box), region, Slacks(region, width, rng), width, rng, centre)
    parts = [replace(whole, cost=_cost(section, box)) for section in sections]
    listed = _every_point(whole, goal)
    others = _search(whole, parts, hints) if listed is None else _enumerate(whole, parts, listed)
    if not np.isfinite(whole.value) or region.broken(whole.point):
        raise ActionError(
            "No feasible action with a finite loss was found. Check that the constraints "
            f"({', '.join(c.name for c in region.all_constraints) or 'none'}) can all hold within "
            "the bounds, or give a feasible baseline to start from."
        )
    point, ends = whole.point, np.array([part.point for part in parts])
    series = goal.series(
        np.vstack([point, ends, *others]), goal.sample.batches(32 * goal.units.size)
    )
    own = series[..., 0]
    widening, tail_check = check_tails(
        goal, point[None], own[..., None], np.zeros(own.shape[2], int)
    )
    gaps = differences(series.sum(axis=2, keepdims=True), own.sum(axis=2, keepdims=True))[:, :, 0]
    check_chains(
        _beyond_chance(gaps[..., 1 : 1 + len(ends)], region.size), lambda _: "another action"
    )
    optimism = _optimism(whole, parts) / own.shape[2]
    spread = _error(ends - point)
    is_close = average(gaps) <= margin(gaps, max(len(others), 1)) * error(gaps) + 1e-9 * abs(
        whole.value
    )
    is_far = [(np.abs(x - point) > 5 * spread + 1e-3 * whole.width).any() for x in others]
    reach = 4 * spread if not region.integer else np.floor(4 * spread)
    is_tied = bool((is_close[1 + len(ends) :] & np.array(is_far, bool)).any())
    return Solution(
        action=box.one(point),
        units=goal.units,
        **scored(own + optimism, widening[:, 0]),
        tied=goal.units.wrap(np.full(goal.units.size, is_tied)),
        optimum="local" if listed is None else "exact",
        method="Searches from several starts found nothing better, nor did moves from it."
        if listed is None
        else "Every feasible action was scored.",
        checks=[tail_check, check_mixing(own)],
        point=point,
        optimism=optimism,
        action_mcse=box.layout.wrap(spread),
        as_good=bounds_array(box.layout, region.clip(point - reach), region.clip(point + reach)),
        prices=_prices(whole, parts),
    )


def _error(deviations: Array) -> Array:
    """From the sections' deviations, widened so that 1.96 errors cover as Student's t does."""
    count = max(len(deviations), 2)
    student = -special.stdtrit(count - 1, 0.025) / 1.96
    return student * np.sqrt((deviations**2).sum(axis=0) / (count * (count - 1)))


def _beyond_chance(gaps: Array, size: int) -> Array:
    """An optimum of many components gains on its own draws by chance, which is added back."""
    within = error(gaps - gaps.mean(axis=1, keepdims=True)) * np.sqrt(len(gaps))
    return gaps + within * np.sqrt(size)


def _every_point(search: Search, goal: Goal) -> Array | None:
    """The feasible whole numbers, if there are few enough to score them all."""
    region, part = search.region, goal.parts[0]
    counts = region.upper - region.lower + 1
    if not region.integer or np.log(counts).sum() > np.log(50 * MOST_LISTED):
        return None
    points = np.indices(tuple(counts.astype(int))).reshape(region.size, -1).T + region.lower
    if region.total is not None:
        gap = region.total - points.sum(axis=1)
        points = points[gap == 0 if region.total_is_exact else gap >= 0]
    most = MOST_LISTED if part.caller.batched and search.slacks.is_linear else 2000
    if len(points) > most or len(points) * goal.sample.size * part.width > 3e8:
        return None
    return points[[search.slacks.allows(point) for point in points]]


def _enumerate(whole: Search, parts: list[Search], points: Array) -> list[Array]:
    if not len(points):
        return []
    values = whole.cost.at(points)
    best = points[np.argsort(values, kind="stable")[:200]]
    whole.point, whole.value = best[0], float(values.min())
    for part in parts:
        part.offer(list(best))
    return list(best[1:8])


def _search(whole: Search, parts: list[Search], hints: Array) -> list[Array]:
    """Leaves each search at its optimum, and returns the other local minima that were met."""
    is_small = whole.region.size <= FEW
    # Many components are explored on one section, which costs a fraction of the whole.
    scout = whole if is_small else parts[0]
    starts = [p for p in map(scout.feasible, [*hints, scout.point]) if p is not None]
    starts += scout.scattered(40 * whole.region.size if is_small and whole.slacks.is_linear else 16)
    starts = starts or _find_feasible(scout)
    if not starts:
        return []
    values = scout.cost.at(np.array(starts))
    found = []
    for start in _spread_out(np.array(starts), values, scout.width, 4 if is_small else 2):
        found.append(replace(scout, point=start, value=scout.cost(start)))
        found[-1].far_moves()
        found[-1].settle(COARSE, rescale=True)
    best = min(found, key=lambda search: whole.cost(search.point))
    if not is_small:
        best.settle(COARSE, rescale=True)
    whole.width, whole.units = best.width, best.units
    whole.offer([best.point, *starts[:1]])
    for _ in range(3):
        for part in parts:
            part.width, part.units = whole.width, whole.units
            part.offer([whole.point, *(search.point for search in found)])
            part.settle(COARSE)
        ends = [part.point for part in parts]
        whole.offer([whole.feasible(np.mean(ends, axis=0)), *ends])
        # A gain that is a sliver of what chance gives is not worth the search.
        chance, before = _optimism(whole, parts), whole.value
        whole.noise = chance * (1e-4 if is_small else 1e-3)
        _verify(whole)
        if not before - whole.value > len(parts) * chance + 1e-12 * abs(before):
            break
    whole.refuse_endless()
    return [search.point for search in found]


def _optimism(whole: Search, parts: list[Search]) -> float:
    """A section's optimum gains on its own draws what it loses on all, if chance is the cause.

    The whole gains from chance as many times less as it has more draws.
    """
    gains = np.array([part.cost(whole.point) - part.value for part in parts])
    with np.errstate(invalid="ignore"):
        both = gains + whole.cost.at(np.array([part.point for part in parts])) - whole.value
    return max(float(np.nan_to_num(both, posinf=0, neginf=0).mean()), 0.0) / max(len(parts) - 1, 1)


def _verify(search: Search) -> None:
    tolerance = FINE if search.region.size <= FEW else 1e-8
    if np.isfinite(search.value) and not search.polish(tolerance):
        raise ConvergenceError(
            "The search kept finding slightly better actions, so it cannot vouch for an optimum. "
            "Tighten the bounds, smooth the loss, or use per= if it is a sum over units."
        )


def _spread_out(points: Array, values: Array, width: Array, count: int) -> list[Array]:
    """The best points, but none beside a better one."""
    chosen: list[Array] = []
    for point in points[np.argsort(values, kind="stable")[: max(np.isfinite(values).sum(), 1)]]:
        if (
            all((np.abs(point - other) > 0.15 * width).any() for other in chosen)
            or len(point) > FEW
        ):
            chosen.append(point)
        if len(chosen) == count:
            break
    return chosen


def _find_feasible(search: Search) -> list[Array]:
    """Minimise by how much the constraints are broken."""
    region, slacks = search.region, search.slacks
    sizes = np.abs(slacks.slopes(search.point, np.ceil(search.width / 8))) @ search.width

    def excess(points: Array) -> Array:
        slack = np.stack([slacks(point) for point in points]) / np.where(sizes > 0, sizes, 1)
        return np.where(slacks.is_equality, np.abs(slack), -slack).clip(0).sum(axis=1)

    free: Region = replace(region, constraints=())
    cost = Cost(excess, one_by_one(excess))
    finder = replace(search, cost=cost, region=free, slacks=Slacks(free, search.width, search.rng))
    finder.offer([search.point, *finder.scattered(200)])
    finder.polish(FINE)
    return [point for point in [search.feasible(finder.point)] if point is not None]


def _prices(whole: Search, parts: list[Search]) -> list[Price]:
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
    values, errors = each[0], _error(each[1:] - each[1:].mean(axis=0))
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
