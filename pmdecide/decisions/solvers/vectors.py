"""Choose a vector whose components interact: by HiGHS if it can, and else by local search.

The problem is solved again on separate sections of the draws, and with its uncertain bounds
shifted. From those answers `assess` takes the errors. Shadow prices are Lagrange multipliers, by
finite differences.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pmdecide.decisions.formulation.limits import (
    DOUBT,
    Limit,
    first_conflict,
    infeasible,
    shortfall,
)
from pmdecide.decisions.formulation.objective import Goal, Objective
from pmdecide.decisions.inputs.actions import Box
from pmdecide.decisions.inputs.criteria import CVaR, Quantile
from pmdecide.decisions.solvers.chebyshev import Emulator, emulated
from pmdecide.decisions.solvers.multistart import (
    least_broken,
    multistart,
    refuse_blind_edges,
    settle_section,
)
from pmdecide.decisions.solvers.proposal import Price, Proposal, Replicas, Rivals
from pmdecide.decisions.solvers.surrogates import Scenarios, Views
from pmdecide.errors import ActionError, ConvergenceError, InfeasibleError
from pmdecide.optimize.constrained import Slacks, independent
from pmdecide.optimize.lines import UnboundedError
from pmdecide.optimize.polynomial import Polynomial, Probe, is_linear
from pmdecide.optimize.programmes import SLIVER, Optimum, Programme, least_cvar, with_products
from pmdecide.optimize.vector_search import FEW, MOST_PAIRS, Search
from pmdecide.stats.mcse import average, section_error
from pmdecide.target import Array

MOST_LISTED = 20_000
"""Whole-number actions that are all scored, which up to here takes about as long as a search."""


MOST_NEIGHBOURS = 48
"""Rivals of whole numbers are each scored on all the draws, so they are limited to these."""

LENGTHS = np.array([1, 2, 3, 3.6, 4.5])
"""Of the moves to a few components' rivals, in errors. A smooth loss can be told apart at 4."""

STRIDES = np.array([1 / 16, 1 / 4, 1])
"""Of a component's range. Moves this long cross a plateau, on which no section's optimum moves."""

CALL_CELLS = 200_000
"""The overhead of one call of a loss through xarray, as values that it could have worked on."""

PATIENCE = 100
"""Steps of a tabu search without a gain, for a loss that costs nothing. Sections get a tenth."""

TABU_CELLS = 3e8
"""What those steps may cost otherwise, in values that the loss works on."""


SEARCHED = "Searches from several starts found nothing better, nor did moves from it."

STEP = 100
"""A change this many times that on the other side of a point is no slope, nor even a kink."""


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
    emulators = [x for x in (quick, *(own.objective for own in means)) if isinstance(x, Emulator)]
    # A polynomial may have lost a slight curvature to rounding, and with it the optimum.
    with suppress(*[UnboundedError] * (views.losses is not None)):
        found = _proposal(views, means, hints, probe)
        is_true = views.hold_at(found.point) and not views.hide_a_fall(found.point, probe)
        if is_true and all(own.holds_at(found.point) for own in emulators):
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
    optimum, others, prices, bound = _by_programme(views, 0, whole), [], None, None
    if optimum is not None:
        whole.offer([whole.feasible(optimum.point[: region.size])])
        bound = optimum.bound
    is_programme = optimum is not None and optimum.is_proved and np.isfinite(whole.value)
    if is_exact := bool(is_programme):
        method = "Probing found it to be a linear or mixed-integer programme, which HiGHS solved."
        prices = _sections_by_programme(views, searches)
    elif is_exact := (listed := _every_point(whole, views)) is not None:
        method, others = "Every feasible action was scored.", _enumerate(whole, parts, listed)
    else:
        starts = np.vstack([hints, whole.point])
        method, others = SEARCHED, multistart(whole, parts, starts, bool(limits))
    if not is_exact and np.isfinite(whole.value):
        refuse_blind_edges(whole)
        whole.onto_bounds()
        whole.meet_exactly()
        if not np.isfinite(whole.value):  # It lost its way, where there is hardly any room.
            whole.offer([point for point in others if not whole.region.broken(point)])
        for part in parts:
            part.onto_bounds()
            part.meet_exactly(attempts=1)
        if is_exact := _is_convex(views, whole):
            method = "Probing found it to be a convex quadratic programme, which has one optimum."
    if not np.isfinite(whole.value) or whole.region.broken(whole.point):
        raise _conflict(whole, limits)
    ends = np.array([part.point for part in parts])
    shifted = _with_shifted_bounds(views, limits, whole, is_programme)
    if prices is not None:
        prices = np.vstack([prices, *(prices[0] if own is None else own for _, own in shifted)])
    extremes = [search for search, _ in shifted]
    binding, prices = _shadow_prices(views, limits, searches, extremes, prices)
    names = [name for own in region.all_constraints for name in own.row_names(whole.point)]
    names += [name for limit in limits for name in limit.names]
    return Proposal(
        point=whole.point,
        space=box,
        optimum="exact" if is_exact else "local",
        method=method,
        rivals=_rivals(whole, ends - whole.point, np.reshape(others, (-1, region.size))),
        replicas=Replicas(ends, prices[1 : len(searches)], are_sections=True),
        extremes=Replicas(
            np.reshape([search.point for search in extremes], (-1, region.size)),
            prices[len(searches) :],
        ),
        prices=[
            Price(*own) for own in zip(names, binding.tolist(), prices[0].tolist(), strict=True)
        ],
        bound=None if bound is None else min(bound, whole.value),
    )


def _with_shifted_bounds(
    views: Views, limits: Sequence[Limit], whole: Search, is_programme: bool
) -> list[tuple[Search, Array | None]]:
    """The problem with its uncertain bounds tightened, and eased, as far as they are in doubt.

    Beside a corner most sections end on that corner, and so hide how far the optimum may move.
    A programme comes with its prices.
    """
    if whole.region.integer or not limits:
        return []
    own = np.concatenate([x.errors_at(whole.point) for x in views.surrogates[-len(limits) :]])
    errors = np.r_[np.zeros(len(whole.slacks.owner) - len(own)), own]
    in_doubt = (errors > 0) & (whole.slacks(whole.point) <= DOUBT * errors)
    found = []
    for way in (-1, 1) if in_doubt.any() else ():
        # Several bounds are seldom all far off at once.
        search = whole.eased(way * DOUBT * errors * in_doubt / np.sqrt(in_doubt.sum()))
        if optimum := _by_programme(views, 0, search) if is_programme else None:
            search.point = optimum.point
        else:
            settle_section(search, whole, [])
        found.append((search, optimum.prices if optimum else None))
    return found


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
        found = None if is_searched else _by_programme(views, k, search)
        if k and found is not None:
            search.point, search.value = found.point, search.cost(found.point)
        elif k:
            settle_section(search, whole, [])
        if whole.region.integer and not is_searched:
            found = _by_programme(views, k, search, relaxed=True)
        prices.append(found.prices if found else prices[0] if k else None)
    return None if prices[0] is None else np.array(prices)


def _rivals(search: Search, moves: Array, others: Array) -> Rivals:
    """`moves` lead to the sections' optima. `others` are the ends of other searches."""
    point, size, spread = search.point, search.region.size, section_error(moves)
    dust = search.found_to()
    # Each of a few components moves, and the others follow as they do from section to section.
    squares = (moves**2).sum(axis=0).clip(min=1e-300)
    directions = moves.T @ moves * (spread / squares)[:, None] if size <= FEW else moves[:0]
    steps = np.multiply.outer(np.r_[LENGTHS, -LENGTHS], directions[directions.any(axis=1)])
    axes = np.diag(search.width)[slice(None) if size <= FEW else search.flat_along(STRIDES[0])]
    steps = np.concatenate([steps, np.multiply.outer(np.r_[STRIDES, -STRIDES], axes)], axis=None)
    targets = np.unique(search.region.clip(point + steps.reshape(-1, size)), axis=0)
    nearby = np.reshape([p for p in map(search.feasible, targets) if p is not None], (-1, size))
    if search.region.integer:
        beside = search.neighbours(point)
        if len(beside):
            # The best that are feasible, and those better ones that are likeliest to be so.
            beside = beside[(values := search.cost.at(beside)).argsort()]
            beside, values = beside[: 8 * MOST_NEIGHBOURS], np.sort(values)[: 8 * MOST_NEIGHBOURS]
            is_allowed = search.slacks.allow(beside)
            beyond = beside[~is_allowed & (values < search.value)][-MOST_NEIGHBOURS:]
            beside = np.vstack([beside[is_allowed][:MOST_NEIGHBOURS], beyond])
        return Rivals(np.unique(np.vstack([nearby, beside]), axis=0), others, dust)
    if not len(others):
        return Rivals(nearby, others, dust)
    # Searches that ended in the same valley, near its floor, found no other optimum.
    distance = np.abs(others - point) - 1e-3 * search.width
    is_far, is_apart = ((distance > errors * spread).any(axis=1) for errors in (5, 2))
    has_ridge = search.cost.at((others + point) / 2) > search.cost.at(others)
    return Rivals(nearby, others[is_far | has_ridge & is_apart], dust)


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


def _programme(views: Views, k: int, search: Search) -> tuple[Programme, Array, Array] | None:
    """The constraints, with no cost yet. Its variables are moves from an origin, in some units."""
    region, slacks = search.region, search.slacks
    loss = None if views.losses is None else views.losses[k]
    if isinstance(loss, Scenarios) and isinstance(loss.criterion, CVaR) and loss.units == 1:
        loss = loss.losses
    if not isinstance(loss, Polynomial) or not slacks.is_linear:
        return None
    if loss.bend is not None and not (region.integer and (region.upper - region.lower).max() <= 1):
        return None
    origin, scale = loss.origin, np.where(search.scale > 0, search.scale, 1.0)
    slopes, room = slacks.slopes(origin, scale) * scale, slacks(origin)
    base = Programme(
        np.zeros(region.size),
        -slopes,
        room,
        (region.lower - origin) / scale,
        (views.box.stated_upper - origin) / scale,
        np.full(region.size, region.integer),
        slacks.is_equality,
    )
    return base, origin, scale


def _by_programme(views: Views, k: int, search: Search, relaxed: bool = False) -> Optimum | None:
    """None if the problem is no programme that HiGHS takes, or if that finds no optimum."""
    if (stated := _programme(views, k, search)) is None:
        return None
    assert views.losses is not None
    (base, origin, scale), loss = stated, views.losses[k]
    base = base.relaxed() if relaxed else base
    if isinstance(loss, Scenarios):
        count = len(loss.losses.level)
        shares = (np.ones(count) if loss.weights is None else loss.weights) / count
        slopes, start = loss.losses.slope.T * scale, (search.point - origin) / scale
        found = least_cvar(base, loss.losses.level, slopes, shares, loss.criterion.level, start)
    else:
        assert isinstance(loss, Polynomial)
        programme: Programme | None = replace(base, cost=loss.slope[:, 0] * scale)
        if loss.bend is not None and programme is not None:
            programme = with_products(programme, loss)
        found = None if programme is None else programme.solved()
        found = found and replace(found, bound=found.bound + loss.level[0])
    if found is None:
        return None
    prices = found.prices[: len(search.slacks.owner)]
    point = search.region.clip(origin + scale * found.point[: len(origin)])
    return Optimum(point, prices, found.bound, found.is_proved)


def _conflict(search: Search, limits: Sequence[Limit]) -> ActionError:
    """Which constraints conflict, and by how much. The total is part of the action set."""
    constraints, found = search.region.constraints, {}

    def closest(last: int, others: list[int]) -> Array:
        if (last, *others) not in found:
            region = replace(search.region, constraints=[constraints[i] for i in others])
            found[last, *others] = least_broken(search, 50, region, [constraints[last]])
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
            not constraint.at(least_broken(free, 50, free.region, [constraint])[None]).min()
            <= constraint.at(point[None]).min()
        ):
            names.insert(0, search.region.all_constraints[0].name)
    return infeasible(constraint.name, names, words)


def _shadow_prices(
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
