"""Choose a vector whose components interact, by local search from several starts.

The problem is solved again on separate sections of the draws. Those answers give the search on
all the draws its start, and are the replicas from which `assess` takes the errors.
"""

from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from pmdecide.decisions.actions import Box
from pmdecide.decisions.calling import unit_of
from pmdecide.decisions.objective import Goal
from pmdecide.decisions.proposal import Price, Proposal, Replicas, Rivals
from pmdecide.errors import ActionError, ConvergenceError
from pmdecide.optimize.constrained import Cost, Region, Slacks, independent, one_by_one
from pmdecide.optimize.lines import UnboundedError
from pmdecide.optimize.vector_search import FEW, Search
from pmdecide.stats.mcse import section_error
from pmdecide.target import Array

MOST_LISTED = 20_000
FINE, COARSE = 1e-12, 1e-6
TRIALS, FEWEST_ALLOWED = 400, 0.01
MOST_DIRECTIONS = 100
MOST_NEIGHBOURS = 48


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


def propose_vector(goal: Goal, box: Box, hints: Array, rng: np.random.Generator) -> Proposal:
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
    if listed is None:
        _refuse_blind_edges(whole)
        whole.onto_bounds()
    ends = np.array([part.point for part in parts])
    prices, replicated = _shadow_prices(whole, parts, box.stated_upper)
    return Proposal(
        point=whole.point,
        space=box,
        optimum="local" if listed is None else "exact",
        method="Searches from several starts found nothing better, nor did moves from it."
        if listed is None
        else "Every feasible action was scored.",
        rivals=_rivals(whole, ends - whole.point, np.reshape(others, (-1, region.size))),
        replicas=Replicas(ends, replicated, are_sections=True),
        prices=prices,
    )


def _rivals(search: Search, moves: Array, others: Array) -> Rivals:
    """`moves` lead to the sections' optima. `others` are the ends of other searches."""
    point, size, spread = search.point, search.region.size, section_error(moves)
    if size <= FEW:
        # Each component moves, and the others follow as they do from section to section.
        squares = (moves**2).sum(axis=0).clip(min=1e-300)
        directions, lengths = moves.T @ moves * (spread / squares)[:, None], [1, 2, 3, 3.6, 4.5]
    else:
        groups = np.arange(size) % MOST_DIRECTIONS == np.arange(min(size, MOST_DIRECTIONS))[:, None]
        directions, lengths = groups * spread / np.sqrt(groups.sum(axis=1))[:, None], [2, 3.4]
    steps = np.multiply.outer(np.r_[lengths, np.negative(lengths)], directions[directions.any(1)])
    found = [p for p in map(search.feasible, point + steps.reshape(-1, size)) if p is not None]
    nearby = np.reshape(found, (-1, size))
    if search.region.integer:
        beside = np.reshape(search.neighbours(), (-1, size))
        beside = (
            beside[search.cost.at(beside).argsort()[:MOST_NEIGHBOURS]] if len(beside) else beside
        )
        return Rivals(np.unique(np.vstack([nearby, beside]), axis=0), others)
    if not len(others):
        return Rivals(nearby, others)
    # Searches that ended in the same valley, near its floor, found no other optimum.
    distance = np.abs(others - point) - 1e-3 * search.width
    is_far, is_apart = ((distance > errors * spread).any(axis=1) for errors in (5, 2))
    has_ridge = search.cost.at((others + point) / 2) > search.cost.at(others)
    return Rivals(nearby, others[is_far | has_ridge & is_apart])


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
    return list(best[1:MOST_NEIGHBOURS])


def _search(whole: Search, parts: list[Search], hints: Array) -> list[Array]:
    """Leaves each search at its optimum, and returns the other local minima that were met."""
    is_small = whole.region.size <= FEW
    # Many components are explored on one section, which costs a fraction of the whole.
    scout = whole if is_small else parts[0]
    starts = [p for p in map(scout.feasible, [*hints, scout.point]) if p is not None]
    tries = 40 * whole.region.size if is_small and whole.slacks.is_linear else 16
    scattered = scout.scattered(tries)
    starts = starts + scattered or _find_feasible(scout) or _feasible_corners(scout)
    if not starts:
        return []
    if len(scattered) < 0.9 * tries:
        _refuse_creases(scout, starts[-1])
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
            with suppress(UnboundedError):  # A section may be so by chance, and widens the error.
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


def _shadow_prices(whole: Search, parts: list[Search], upper: Array) -> tuple[list[Price], Array]:
    """Each constraint's price, and its prices on the sections. `upper` is as stated."""
    region, slacks, point = whole.region, whole.slacks, whole.point
    if not len(slacks.owner):
        return [], np.zeros((len(parts), 0))
    scale = np.ones(region.size) if whole.units is None else whole.units.scale
    slopes = slacks.slopes(point, scale if region.integer else 1e-7 * scale)
    reach = (
        np.abs(slopes).max(axis=1) * (1 - 1e-9) if region.integer else 1e-6 * np.abs(slopes) @ scale
    )
    binding = slacks.is_equality | (slacks(point) <= reach) & ~slacks.is_switch
    can_fall, can_rise = point > region.lower + 1e-7 * scale, point < upper - 1e-7 * scale
    if (free := can_fall & can_rise).any():
        moves = _easing_moves(slopes, scale * free, binding)
    else:
        moves = _moves_from_corner(whole, slopes, scale, binding, can_rise * 1.0 - can_fall)
    each = np.array([_multipliers(search, point, scale, moves) for search in [whole, *parts]])
    values = np.where(slacks.is_equality, each[0], each[0].clip(min=0))
    prices = []
    for row, owner in enumerate(slacks.owner):
        rows = np.flatnonzero(slacks.owner == owner)
        name = region.all_constraints[owner].name + f" [{row - rows[0]}]" * (len(rows) > 1)
        prices.append(Price(name, bool(binding[row]), float(values[row])))
    return prices, each[1:]


def _easing_moves(slopes: Array, scale: Array, binding: np.ndarray) -> Array:
    """For each constraint, a move of the free components that changes only its slack, by one.

    Only they have a `scale`. A constraint that repeats an earlier one gets no move, or price.
    """
    normals = slopes * scale
    lengths = np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-300)
    rows = binding & independent(normals / lengths, binding)
    moves = np.zeros(slopes.shape)
    moves[rows] = np.linalg.pinv((normals / lengths)[rows]).T * scale / lengths[rows]
    return moves


def _moves_from_corner(
    search: Search, slopes: Array, scale: Array, binding: np.ndarray, ways: Array
) -> Array:
    """The same where each component is on a bound: the one that makes most of more slack moves."""
    point, moves = search.point, np.zeros(slopes.shape)
    targets = search.region.clip(point + ways * (1 if search.region.integer else scale / 500))
    rises, shifts = search.cost.changes(point, targets[None])[0], slopes * (targets - point)
    is_blocked = np.where(search.slacks.is_equality[:, None], shifts != 0, shifts < 0)
    for row in np.flatnonzero(binding):
        others = binding & (np.arange(len(binding)) != row)
        able = np.flatnonzero((shifts[row] < 0) & ~is_blocked[others].any(axis=0))
        if len(able):
            best = able[(rises[able] / shifts[row, able]).argmax()]
            moves[row, best] = 1 / slopes[row, best]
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


def _refuse_creases(search: Search, point: Array) -> None:
    """A constraint that only touches zero, as a range or a norm does, has no slope along that."""
    region, slacks = search.region, search.slacks
    if region.integer or slacks.is_linear:
        return
    steps = np.outer([1, -1], 1e-4 * search.width)
    up, down = slacks.changes(point, region.clip(point + steps))
    is_broken = slacks.is_equality | (slacks(point) + up < 0)
    is_crease = (((up * down > 0) & is_broken).sum(axis=0) >= 2) & (up * down >= 0).all(axis=0)
    if len(rows := np.flatnonzero(is_crease & ~slacks.is_switch)):
        raise ActionError(
            f"{region.all_constraints[slacks.owner[rows[0]]].name!r} holds only along a crease, "
            "where it touches zero without crossing it, so the search can't follow it. Return "
            "signed differences, one for each equality: np.diff(a) in place of a.max() - a.min()."
        )


def _refuse_blind_edges(search: Search) -> None:
    """A constraint that is only True or False has no slope by which to follow its edge.

    Random moves follow it in a few continuous dimensions, if it has an inside.
    """
    region, point = search.region, search.point
    steps = np.ones(region.size) if region.integer else 0.01 * search.width
    for constraint in region.constraints:
        if constraint.slack(point).dtype != bool:
            continue
        beside = region.clip(point + np.vstack([np.diag(steps), -np.diag(steps)]))
        if all(constraint.slack(each).all() for each in beside):
            continue
        if region.size <= (1 if region.integer else FEW):
            # Under heavy tails one component often leads, which reaches the inside from a corner.
            around = region.clip(point + steps * search.rng.standard_cauchy((TRIALS, region.size)))
            allowed = [constraint.slack(each) for each in around if (each != point).any()]
            if np.mean(allowed, axis=0).min() >= FEWEST_ALLOWED:
                continue
        raise ActionError(
            f"{constraint.name!r} binds and says only True or False, so the search can't follow "
            "its edge to the optimum. Return the room that is left: budget - a.sum() in place of "
            "a.sum() <= budget. For an equality, use total= or {'type': 'eq', 'fun': ...}."
        )
