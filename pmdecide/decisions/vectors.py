"""Choose a vector whose components interact, and say how sure that is.

The problem is solved again on separate sections of the draws. Their spread gives the errors of
the action and of the shadow prices, and they give the search on all the draws its start.
"""

from dataclasses import replace

import numpy as np

from pmdecide.decisions.actions import Box
from pmdecide.decisions.calling import unit_of
from pmdecide.decisions.checks import check_chains, check_mixing, check_tails
from pmdecide.decisions.objective import Goal
from pmdecide.decisions.prices import shadow_prices
from pmdecide.decisions.sections import section_error, sections_of
from pmdecide.decisions.solution import Solution, bounds_array, scored
from pmdecide.decisions.switches import refuse_blind_edges
from pmdecide.errors import ActionError, ConvergenceError
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.comparison import differences, margin
from pmdecide.numerics.descent import Cost, Slacks, one_by_one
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


def solve_vector(goal: Goal, box: Box, hints: Array, rng: np.random.Generator) -> Solution:
    region, sections = box.region, sections_of(goal, box.region.size)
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
    if listed is None:
        refuse_blind_edges(whole)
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
    spread = section_error(ends - point)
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
        prices=shadow_prices(whole, parts),
    )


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
    starts = starts or _find_feasible(scout) or _feasible_corners(scout)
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


def _feasible_corners(search: Search) -> list[Array]:
    """A tight budget allows little but the least of everything, and True or False shows no way."""
    corners = [x for x in (search.region.lower, search.region.upper) if np.isfinite(x).all()]
    return [point for point in map(search.feasible, corners) if point is not None]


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
