"""Choose a vector whose components interact: by HiGHS if it can, and else by local search.

The problem is solved again on separate sections of the draws. Those answers give the search on
all the draws its start, and are the replicas from which `assess` takes the errors.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pmdecide.decisions.actions import Box
from pmdecide.decisions.criteria import Quantile
from pmdecide.decisions.emulator import Emulator, emulated
from pmdecide.decisions.limits import Limit, first_conflict, infeasible, shortfall
from pmdecide.decisions.objective import Goal, Objective
from pmdecide.decisions.proposal import Price, Proposal, Replicas, Rivals
from pmdecide.decisions.solvers.programmes import by_programme
from pmdecide.decisions.solvers.views import Views
from pmdecide.errors import ActionError, ConvergenceError, InfeasibleError
from pmdecide.optimize.constrained import Constraint, Cost, Region, Slacks, independent, one_by_one
from pmdecide.optimize.lines import UnboundedError
from pmdecide.optimize.polynomial import Polynomial, Probe, is_linear
from pmdecide.optimize.programmes import Programme
from pmdecide.optimize.vector_search import FEW, MOST_PAIRS, Search
from pmdecide.stats.mcse import average, section_error
from pmdecide.target import Array

MOST_LISTED = 20_000
"""Whole-number actions that are all scored, which up to here takes about as long as a search."""

FINE, COARSE = 1e-12, 1e-6
"""Tolerances of a descent: for the answer, and for starts and sections, which only guide it."""

TRIALS, FEWEST_ALLOWED = 400, 0.01
"""Random moves, and the share that a constraint of True or False must allow to have an inside."""

MOST_DIRECTIONS, MOST_NEIGHBOURS = 100, 48
"""Rivals of a vector are each scored on all the draws, so they are limited to these."""

CALL_CELLS = 200_000
"""The overhead of one call of a loss through xarray, as values that it could have worked on."""

PATIENCE = 100
"""Steps of a tabu search without a gain, for a loss that costs nothing. Sections get a tenth."""

TABU_CELLS = 3e8
"""What those steps may cost otherwise, in values that the loss works on."""

STEP = 100
"""A change this many times that on the other side of a point is no slope, nor even a kink."""

SEARCHED = "Searches from several starts found nothing better, nor did moves from it."


def propose_vector(
    goal: Goal, box: Box, limits: Sequence[Limit], hints: Array, probe: Probe
) -> Proposal:
    """What stands in for the user's functions is dropped unless it matches them at the answer."""
    quick = _emulated(goal) if isinstance(goal, Objective) else goal
    means = [
        own if own.is_chance else replace(own, objective=_emulated(own.objective)) for own in limits
    ]
    views = Views.of(quick, box, means, probe)
    proofs, is_small = views.proofs(), box.region.integer and box.region.size <= FEW
    # A constraint that can't be followed is far slower to call than its polynomial.
    is_kept = False not in proofs and (views.losses is None or proofs[0]) and not is_small
    if not all(proofs) and not is_kept:
        # Polynomials that may hold only where they were probed still give a search its start.
        if views.losses is not None:
            with suppress(ActionError, ConvergenceError, UnboundedError):
                hints = np.vstack([_proposal(views, means, hints, probe).point, hints])
        views, proofs = Views.of(quick, box, means, None), []
    found = _proposal(views, means, hints, probe)
    emulators = [x for x in (quick, *(own.objective for own in means)) if isinstance(x, Emulator)]
    if views.hold_at(found.point) and all(own.holds_at(found.point) for own in emulators):
        return found if all(proofs) else found.unproved()
    return _proposal(Views.of(goal, box, limits, None), limits, hints, probe)


def _emulated(objective: Objective) -> Objective:
    return (objective.is_simulated and emulated(objective)) or objective


def _proposal(views: Views, limits: Sequence[Limit], hints: Array, probe: Probe) -> Proposal:
    box, region, width = views.box, views.box.region, probe.high - probe.low
    whole, *parts = searches = [
        Search(views.cost(k), own, Slacks(own, width), width, probe.rng, region.centre())
        for k, own in enumerate(views.regions)
    ]
    whole.patience = _patience(views)
    for part in parts:
        part.patience = whole.patience // 10
    optimum, others, prices, bound = by_programme(views, 0, whole), [], None, None
    if optimum is not None:
        whole.offer([whole.feasible(optimum.point[: region.size])])
        bound = optimum.bound
    if is_exact := optimum is not None and optimum.is_proved and np.isfinite(whole.value):
        method = "Probing found it to be a linear or mixed-integer programme, which HiGHS solved."
        prices = _sections_by_programme(views, searches)
    elif is_exact := (listed := _every_point(whole, views)) is not None:
        method, others = "Every feasible action was scored.", _enumerate(whole, parts, listed)
    else:
        starts = np.vstack([hints, whole.point])
        method, others = SEARCHED, _search(whole, parts, starts, bool(limits))
    if not is_exact and np.isfinite(whole.value):
        _refuse_blind_edges(whole)
        whole.onto_bounds()
        whole.meet_exactly()
        if not np.isfinite(whole.value):  # It lost its way, where there is hardly any room.
            whole.offer([point for point in others if not whole.region.broken(point)])
        for part in parts:
            part.meet_exactly(attempts=1)
        if is_exact := _is_convex(views, whole):
            method = "Probing found it to be a convex quadratic programme, which has one optimum."
    if not np.isfinite(whole.value) or whole.region.broken(whole.point):
        raise _refusal(whole, limits)
    ends = np.array([part.point for part in parts])
    binding, prices = _shadow_prices(searches, box.stated_upper, bool(limits), prices)
    prices = prices * _rates(views, limits, searches)
    names = zip(_names(whole, limits), binding.tolist(), prices[0].tolist(), strict=True)
    return Proposal(
        point=whole.point,
        space=box,
        optimum="exact" if is_exact else "local",
        method=method,
        rivals=_rivals(whole, ends - whole.point, np.reshape(others, (-1, region.size))),
        replicas=Replicas(ends, prices[1:], are_sections=True),
        prices=[Price(*own) for own in names],
        bound=None if bound is None else min(bound, whole.value),
    )


def _patience(views: Views) -> int:
    part, size = views.goal.parts[0], views.box.region.size
    if views.losses is not None and isinstance(views.losses[0], Polynomial):
        return min(PATIENCE, 4 * size)
    cells = max(part.sample.size * part.width, 0 if part.caller.batched else CALL_CELLS)
    return int(min(PATIENCE, size, TABU_CELLS / (cells * min(size**2 / 2, MOST_PAIRS))))


def _is_convex(views: Views, search: Search) -> bool:
    loss = None if views.losses is None else views.losses[0]
    is_quadratic = isinstance(loss, Polynomial) and loss.is_convex
    return is_quadratic and search.slacks.is_linear and not search.region.integer


def _sections_by_programme(views: Views, searches: list[Search]) -> Array | None:
    """Solves each section, and returns the prices of all if they are those of a programme."""
    assert views.losses is not None
    whole, loss = searches[0], views.losses[0]
    # A tabu search from the whole's optimum is far quicker than a proof, and does for a replica.
    is_searched = whole.region.integer and not is_linear(loss)
    prices: list[Array | None] = []
    for k, search in enumerate(searches):
        search.point = whole.point
        found = None if is_searched else by_programme(views, k, search)
        if k and found is not None:
            search.point, search.value = found.point, search.cost(found.point)
        elif k:
            _settle_section(search, whole, [])
        if whole.region.integer and not is_searched:
            found = by_programme(views, k, search, relaxed=True)
        prices.append(found.prices if found else prices[0] if k else None)
    return None if prices[0] is None else np.array(prices)


def _settle_section(part: Search, whole: Search, others: list[Array]) -> None:
    """A section's own constraints may allow nothing, and then it comes as close as it can."""
    part.width, part.units = whole.width, whole.units
    part.offer([part.feasible(point) for point in (whole.point, *others)])
    if not np.isfinite(part.value):
        part.point = _least_broken(replace(part, point=whole.point), scattered=0)
        part.offer([part.feasible(part.point)])
    if np.isfinite(part.value):
        with suppress(UnboundedError):  # A section may be so by chance, and widens the error.
            part.settle(COARSE)


def _names(search: Search, limits: Sequence[Limit]) -> list[str]:
    """Of each row."""
    constraints, counts = search.region.all_constraints, np.bincount(search.slacks.owner).tolist()
    stated = zip(constraints[: len(constraints) - len(limits)], counts, strict=False)
    names = [c.name + f" [{row}]" * (count > 1) for c, count in stated for row in range(count)]
    return names + [name for limit in limits for name in limit.names]


def _rates(views: Views, limits: Sequence[Limit], searches: list[Search]) -> Array:
    """How far each slack moves for one more unit of its bound. For a chance that is a sparsity."""
    rates = np.ones((len(searches), len(searches[0].slacks.owner)))
    end = rates.shape[1]
    for limit, surrogate in zip(limits[::-1], views.surrogates[::-1], strict=False):
        rows, criterion = slice(end - limit.rows.size, end), surrogate.objective.criterion
        if isinstance(criterion, Quantile) and not limit.is_known:
            ends = criterion.window(surrogate.objective.sample.size)
            low, high = (surrogate.views(Quantile(level)) for level in ends)
            for k, search in enumerate(searches):
                rise = high[k](search.point[None]) - low[k](search.point[None])
                rates[k, rows] = rise[0] / (ends[1] - ends[0])[:, 0]
        end = rows.start
    return rates


def _refusal(search: Search, limits: Sequence[Limit]) -> ActionError:
    """Which constraints conflict, and by how much. The total is part of the action set."""
    constraints, found = search.region.constraints, {}

    def closest(last: int, others: list[int]) -> Array:
        if (last, *others) not in found:
            region = replace(search.region, constraints=[constraints[i] for i in others])
            found[last, *others] = _least_broken(search, 50, region, [constraints[last]])
        return found[last, *others]

    def fails(last: int, others: list[int]) -> bool:
        region = replace(search.region, constraints=[constraints[i] for i in (*others, last)])
        near = closest(last, others)
        points = near, Slacks(region, search.width).restored(near, search.width)
        return all(point is None or region.broken(point) for point in points)

    last, others = first_conflict(len(constraints), fails) if constraints else (0, [])
    if not constraints or not fails(last, others):
        return InfeasibleError(
            "No feasible action with a finite loss was found. Widen the bounds, use a finite "
            "penalty, or give a feasible baseline to start from."
        )
    constraint, point = constraints[last], closest(last, others)
    if (which := last - len(constraints) + len(limits)) >= 0:
        limit = limits[which]
        words = limit.shortfall(
            average(limit.series(point[None], limit.objective.sample.batches(limit.rows.size)))[
                :, 0
            ]
        )
    elif (slack := constraint.slack(point)).dtype == bool:
        words = f"{constraint.name!r} was never found to be True"
    else:
        worst = slack[(np.abs(slack) if constraint.equality else -slack).argmax()]
        words = shortfall(constraint.name, "level", worst, 0.0, np.sign(worst))
    names = [constraints[i].name for i in others]
    if search.region.total is not None:
        free = replace(
            search,
            region=replace(search.region, total=None, constraints=[constraints[i] for i in others]),
        )
        if (
            not constraint.at(_least_broken(free, 50, free.region, [constraint])[None]).min()
            <= constraint.at(point[None]).min()
        ):
            names.insert(0, search.region.all_constraints[0].name)
    return infeasible(constraint.name, names, words)


def _rivals(search: Search, moves: Array, others: Array) -> Rivals:
    """`moves` lead to the sections' optima. `others` are the ends of other searches."""
    point, size, spread = search.point, search.region.size, section_error(moves)
    if size <= FEW:
        # Each component moves, and the others follow as they do from section to section.
        squares = (moves**2).sum(axis=0).clip(min=1e-300)
        directions, lengths = moves.T @ moves * (spread / squares)[:, None], [1, 2, 3, 3.6, 4.5]
    else:
        groups = np.arange(size) % MOST_DIRECTIONS == np.arange(min(size, MOST_DIRECTIONS))[:, None]
        directions, lengths = groups * spread / np.sqrt(groups.sum(axis=1))[:, None], [3]
    steps = np.multiply.outer(np.r_[lengths, np.negative(lengths)], directions[directions.any(1)])
    found = [p for p in map(search.feasible, point + steps.reshape(-1, size)) if p is not None]
    nearby = np.reshape(found, (-1, size))
    if search.region.integer:
        beside = search.neighbours(point)
        if len(beside):
            # The best that are feasible, and those better ones that are likeliest to be so.
            beside = beside[(values := search.cost.at(beside)).argsort()]
            beside, values = beside[: 8 * MOST_NEIGHBOURS], np.sort(values)[: 8 * MOST_NEIGHBOURS]
            is_allowed = search.slacks.allow(beside)
            beyond = beside[~is_allowed & (values < search.value)][-MOST_NEIGHBOURS:]
            beside = np.vstack([beside[is_allowed][:MOST_NEIGHBOURS], beyond])
        return Rivals(np.unique(np.vstack([nearby, beside]), axis=0), others)
    if not len(others):
        return Rivals(nearby, others)
    # Searches that ended in the same valley, near its floor, found no other optimum.
    distance = np.abs(others - point) - 1e-3 * search.width
    is_far, is_apart = ((distance > errors * spread).any(axis=1) for errors in (5, 2))
    has_ridge = search.cost.at((others + point) / 2) > search.cost.at(others)
    return Rivals(nearby, others[is_far | has_ridge & is_apart])


def _every_point(search: Search, views: Views) -> Array | None:
    """The feasible whole numbers, if there are few enough to score them all."""
    region, part = search.region, views.goal.parts[0]
    counts = region.upper - region.lower + 1
    if not region.integer or np.log(counts).sum() > np.log(50 * MOST_LISTED):
        return None
    points = np.indices(tuple(counts.astype(int))).reshape(region.size, -1).T + region.lower
    if region.total is not None:
        gap = region.total - points.sum(axis=1)
        points = points[gap == 0 if region.total_is_exact else gap >= 0]
    is_quick = part.caller.batched or views.losses is not None
    most = MOST_LISTED if is_quick and all(c.many for c in region.constraints) else 2000
    if len(points) > most or len(points) * part.sample.size * part.width > 3e8:
        return None
    return points


def _enumerate(whole: Search, parts: list[Search], points: Array) -> list[Array]:
    is_allowed = whole.slacks.allow(points)
    if not is_allowed.any():
        return []
    values = np.full(len(points), np.inf)
    values[is_allowed] = whole.cost.at(points[is_allowed])
    best = points[np.argsort(values, kind="stable")[: min(200, is_allowed.sum())]]
    whole.point, whole.value = best[0], float(values.min())
    for part in parts:
        # Its own constraints may allow what the whole's just do not.
        near = np.vstack([best, whole.neighbours(whole.point)])
        part.point = whole.point
        part.offer(list(near[part.slacks.allow(near)]))
    return list(best[1:MOST_NEIGHBOURS])


def _search(whole: Search, parts: list[Search], hints: Array, has_limits: bool) -> list[Array]:
    """Leaves each search at its optimum, and returns the other local minima that were met."""
    is_small = whole.region.size <= FEW
    # Many components are explored on one section, which costs a fraction of the whole.
    scout = whole if is_small else replace(parts[0], region=whole.region, slacks=whole.slacks)
    starts = [p for p in map(scout.feasible, [*hints, scout.point]) if p is not None]
    tries = 40 * whole.region.size if is_small and whole.slacks.is_linear else 16
    scattered = scout.scattered(tries)
    starts = starts + scattered or _feasible_corners(scout)
    if not starts:
        # What a smoothed constraint just rules out, the real one may just allow.
        nearest, slacks = _least_broken(scout, 200), scout.slacks
        slacks.shift += (slacks.unsmoothed(nearest) - slacks(nearest)).clip(0) * slacks.is_smoothed
        if (start := scout.feasible(nearest)) is None:
            return []
        starts = [start]
    if len(scattered) < 0.9 * tries:
        _refuse_creases(scout, starts[-1])
    starts += _all_on_one(scout) if is_small else []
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
            _settle_section(part, whole, [search.point for search in found])
        ends = [part.point for part in parts]
        whole.offer([whole.feasible(point) for point in (np.mean(ends, axis=0), *ends)])
        # A gain that is a sliver of what chance gives is not worth the search.
        chance, before = _optimism(whole, parts), whole.value
        if has_limits and not whole.region.integer:
            chance += np.nan_to_num(whole.cost.at(np.array(ends)).std() / np.sqrt(len(ends)))
        whole.noise = chance * (1e-4 if is_small else 1e-3)
        _verify(whole)
        if not before - whole.value > len(parts) * chance + 1e-12 * abs(before):
            break
    whole.refuse_endless()
    return [search.point for search in found] + starts[:1] * bool(whole.slacks.is_smoothed.any())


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


def _all_on_one(search: Search) -> list[Array]:
    """Each component alone at its most. Fixed costs favour these, and no random point is one."""
    lower, upper = search.region.lower, search.region.upper
    if not np.isfinite(upper - lower).all():
        return []
    points = map(search.feasible, lower + np.diag(upper - lower))
    return [point for point in points if point is not None]


def _feasible_corners(search: Search) -> list[Array]:
    """A tight budget allows little but the least of everything, and True or False shows no way."""
    corners = [x for x in (search.region.lower, search.region.upper) if np.isfinite(x).all()]
    return [point for point in map(search.feasible, corners) if point is not None]


def _least_broken(
    search: Search, scattered: int, within: Region | None = None, which: Sequence[Constraint] = ()
) -> Array:
    """The point that breaks some constraints least, by default all, `within` a region of others."""
    region = replace(search.region, total=None, constraints=which or search.region.constraints)
    slacks, within = Slacks(region, search.width), within or replace(search.region, constraints=())
    sizes = (
        np.abs(
            slacks.slopes(
                search.point, np.ceil(search.width / 8) if region.integer else search.width / 8
            )
        )
        @ search.width
    )

    def excess(points: Array) -> Array:
        slack = slacks.at(points) / np.where(sizes > 0, sizes, 1)
        return np.linalg.norm(np.where(slacks.is_equality, slack, -slack.clip(max=0)), axis=1)

    own = Slacks(within, search.width)
    finder = Search(
        Cost(excess, one_by_one(excess)),
        within,
        own,
        search.width,
        search.rng,
        search.point,
        patience=search.patience // 10,
    )
    finder.offer(
        [finder.feasible(search.point), *finder.scattered(scattered), *_feasible_corners(finder)]
    )
    if not np.isfinite(finder.value) and within.constraints:
        finder.offer([finder.feasible(_least_broken(finder, scattered))])
    if 0 < finder.value < np.inf:
        with suppress(UnboundedError):
            finder.far_moves()
            finder.settle(FINE, rescale=True)
    return finder.point


def _shadow_prices(
    searches: list[Search], upper: Array, has_limits: bool, known: Array | None
) -> tuple[np.ndarray, Array]:
    """Whether each row binds, and its price on each cut, unless those are `known`."""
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
        return _multipliers(own, scale, _easing_moves(slopes, scale * is_free, held))

    each = np.array([prices(search) for search in searches]) if known is None else known
    if region.integer and known is None:
        is_unpriced = binding & ~slacks.is_equality & (each[0] <= 0)
        is_unpriced[: int(region.total is not None)] = False  # No search leaves the total.
        for row in np.flatnonzero(is_unpriced)[:FEW]:
            each[0, row] = _price_by_easing(whole, row, np.abs(whole_slopes[row]).max())
    each[0] = np.where(slacks.is_equality, each[0], each[0].clip(min=0) * binding)
    return binding, each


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
    room += 1e-4 * np.abs(shifts).max(axis=1)
    ones = np.ones(len(rises))
    programme = Programme(rises, -shifts, room, 0 * ones, ones, ones < 0, slacks.is_equality)
    found = programme.solved()
    return np.zeros(len(room)) if found is None else found.prices * ~slacks.is_switch


def _price_by_easing(search: Search, row: int, room: float) -> float:
    """Where no single step gains from more room, several steps together still may."""
    eased = replace(search, slacks=Slacks(search.region, search.width))
    eased.slacks.shift[row] = room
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
