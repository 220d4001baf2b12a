"""Column generation: each unit's action, under constraints that are its own or add up over units.

The options that have been scored make a multiple-choice knapsack. A list is complete at once.
Numbers begin on a grid, whose gaps are split beside the solution of the knapsack's relaxation.
One action is the case of one unit.

The optimum is found again on resampled tables, which gives the replicas and the errors of the
prices. The judge is handed each loss with the unit's share of the constraints priced in: the terms
of the Lagrangian.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import xarray as xr

from pmdecide.decisions.formulation.limits import Limit, first_conflict, infeasible
from pmdecide.decisions.formulation.objective import Goal, Objective
from pmdecide.decisions.inputs.actions import ACTION, Box, Choices, Space
from pmdecide.decisions.inputs.criteria import CVaR
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.solvers.column_prices import (
    Resampled,
    marginal_prices,
    own_prices,
    replicas_of,
    solved_again,
    sparsity_of,
)
from pmdecide.decisions.solvers.columns import Rows, Tables
from pmdecide.decisions.solvers.lines import grid_size
from pmdecide.decisions.solvers.lists import chances_of_being_best, table_of
from pmdecide.decisions.solvers.proposal import (
    REPLICAS,
    Price,
    Proposal,
    Replicas,
    Table,
)
from pmdecide.errors import ActionError, ConvergenceError
from pmdecide.optimize.allocation import at
from pmdecide.optimize.constrained import DUST, WIDE, Region
from pmdecide.optimize.knapsack import Assigned, Knapsack, Risk, assign, values_at
from pmdecide.optimize.lines import (
    FARTHEST,
    LARGEST_WHOLE,
    PRECISION,
    Lines,
    UnboundedError,
    found_to,
    is_robbed,
)
from pmdecide.stats.comparison import ROUNDING, Scores, picked
from pmdecide.stats.mcse import Batches, average
from pmdecide.target import Array

BESIDE = 4
"""Whole numbers on either side of a relaxed solution, among which rounding finds its trades."""

MOST_TURNS = 60
"""Each narrows a gap threefold, which passes the precision of floats."""

HOPELESS_TURNS = 8
"""By then the gaps are under a thousandth of the grid's, and units that share a bound give up."""

TWIN = 1e-2
"""A gap this much narrower than the next was not made by splitting it."""

LADDER = np.array([0.25, 0.5, 0.75, 1, 1.3, 1.6, 2, 2.5, 3, 4, 5, 7])
"""Distances from the solution, in its errors, at which replicas find points to choose from."""


def propose_separable(
    goal: Goal, space: Space, units: Layout, rows: Sequence[Rows], hints: Array
) -> Proposal:
    """`goal` has a loss for each of the `units`."""
    if isinstance(space, Box):
        region, effort = replace(space.region, total=None, constraints=()), grid_size(goal)
    else:
        count = np.full(units.size, len(space.items))
        region, effort = Region(0.0 * count, count - 1.0, integer=True), int(count[0])
    span = (region.upper - region.lower).max()
    is_complete = region.integer and span < 8 * effort
    width = units.size * (int(span) + 1 if is_complete else effort + 100)
    tables = Tables(_each(goal), rows, region, goal.sample.batches(width))
    if is_complete:
        tables.add(region.lower + np.arange(span + 1)[:, None])
    else:
        _cover(tables, hints, effort)
        relaxed = _refine(tables)
        found = _best_of_many(tables, relaxed) if region.integer else _best_real(tables)
    functions = _functions_of(goal, tables)
    found = _best_whole(tables, functions) if is_complete else found
    point = tables.mixed(found.shares)
    series, levels = _series(goal, tables, functions, point)
    if not is_complete:
        pilot = replicas_of(goal, tables, series, levels, point, found.prices, REPLICAS // 6)
        moves = pilot.points - point
        tables.add(
            point + np.r_[LADDER, -LADDER][:, None] * np.sqrt((moves**2).mean(axis=0)), False
        )
        series, levels = _series(goal, tables, functions, point)
    replicas = replicas_of(goal, tables, series, levels, point, found.prices, REPLICAS)
    is_convex = is_complete or _is_convex_within(tables)
    found = replace(found, is_proved=bool(found.is_proved and is_convex))
    if isinstance(space, Box) and not any(isinstance(function, Risk) for function in functions):
        # The relaxation's prices are slopes of the convex hulls, which end where the total does.
        is_cut_short = ((point == region.upper) & (point < space.stated_upper)).any()
        if len(found.prices) and (is_cut_short or not (is_convex or region.integer)):
            with suppress(Exception):  # The functions need not be defined beyond the total.
                prices = marginal_prices(tables, space, np.vstack([point, replicas.points]))
                replicas = replace(replicas, prices=prices)
    return _proposal(goal, space, tables, found, point, series, levels, replicas)


def _is_of_total(goal: Goal) -> bool:
    criterion = goal.parts[0].criterion
    return criterion is not None and criterion.total and goal.units.size > 1


def _cover(tables: Tables, hints: Array, effort: int) -> None:
    """A grid where a line is bounded, and growing steps along an open side."""
    region = tables.region
    seen = region.clip(np.vstack([hints, region.centre()]))
    low, high = region.finite_around(seen)
    tables.add(np.vstack([np.linspace(low, high, effort), seen]))
    for way, bound, end in [(-1, region.lower, low), (1, region.upper, high)]:
        if np.isinf(bound).any():
            steps = way * np.isinf(bound) * (high - low) * 4.0 ** np.arange(-1, 9)[:, None]
            tables.add(end + steps, strict=False)


def _refine(tables: Tables) -> Assigned | None:
    """Split the gaps beside the solution, or if there is none, beside what comes closest."""
    lines, region, prices, values = tables.losses, tables.region, None, [np.inf] * 3
    splits = 9 if region.size == 1 else 3
    farthest = LARGEST_WHOLE if region.integer else FARTHEST * np.ptp(lines.points, axis=1)
    smallest = PRECISION**2 * np.minimum(np.ptp(lines.points, axis=1), WIDE) + region.integer
    for turn in range(MOST_TURNS):
        found = tables.knapsack(lines.costs, tables.means).relaxed(prices)
        if found is not None:
            prices, values = found.prices, [*values, found.bound]
        shares = (found or _closest(tables, _functions_of(tables.goal, tables), False)[2]).shares
        first, last = (shares > 0).argmax(axis=1), -1 - (shares[:, ::-1] > 0).argmax(axis=1)
        centres = [first, last % shares.shape[1]]
        fresh, is_open, is_endless = [], False, False
        for k, way in np.ndindex(splits - 1, 2):
            centre, way = centres[k % 2], 2 * way - 1
            centre = _past_twins(lines, centre, way)
            here, there = (at(lines.points, x) for x in (centre, lines.beside(centre, way)))
            is_end = (there == here) & np.isinf(region.lower if way < 0 else region.upper)
            is_end &= at(shares, centre) > 1 / 2  # A unit that mixes in a little is not out there.
            if len(endless := np.flatnonzero(is_end & (np.abs(here) > farthest))) and found:
                raise UnboundedError(int(endless[0]), way)
            # A bound that holds is approached quickly, since only a narrow dip could beat it.
            share = ((k + 1) / splits) ** np.where(lines.beside(centre, -way) == centre, 8, 1)
            outward = way * np.maximum(np.abs(here), 1) * 16.0 ** (k + 1)
            fresh.append(here + np.where(is_end, outward, share * (there - here)))
            is_endless |= bool((is_end & (np.abs(here) <= farthest)).any())
            cost = at(lines.costs, centre)
            with np.errstate(invalid="ignore"):
                close = found_to(here, lines.points, lines.costs - cost[:, None], np.abs(cost))
            is_open |= (np.abs(there - here) > np.maximum(close, smallest)).any()
        # Prices settle no closer than HiGHS finds them, so then it is the gain that tells.
        has_settled = found is not None and found.prices.any() and len(values) > 7
        has_settled = has_settled and values[-4] - values[-1] <= PRECISION / 10 * abs(values[-1])
        is_hopeless = found is None and region.size > 1 and turn >= HOPELESS_TURNS
        if not is_endless and (has_settled or is_hopeless or not is_open):
            return found
        tables.add(np.array(fresh), strict=not is_endless)
    return tables.knapsack(lines.costs, tables.means).relaxed(prices)


def _past_twins(lines: Lines, centre: np.ndarray, way: int) -> np.ndarray:
    """Next to a point may lie twins that rounding hides, and behind those a wide gap."""
    is_level = np.isclose(lines.costs, at(lines.costs, centre)[:, None], ROUNDING / 10, 0)
    twin = np.where(is_level, way * lines.points, -np.inf).argmax(axis=1)
    here, there, beyond = (at(lines.points, x) for x in (centre, twin, lines.beside(twin, way)))
    is_twin = (there != here) & (np.abs(there - here) < TWIN * np.abs(beyond - there))
    return np.where(is_twin & (not lines.region.integer), twin, centre)


def _functions_of(goal: Goal, tables: Tables) -> list[Array | Risk]:
    """The cost and each shared row, as `assign` takes them."""
    allowed = tables.allowed(tables.means)
    finite = tables.allowed(tables.means, among=())

    def risks(terms: Objective, rows: Rows | None) -> list[Risk]:
        criterion, weights = terms.criterion, terms.sample.weights
        assert criterion is not None
        weights = None if weights is None else weights.ravel()
        table = terms.whole(tables.given(tables.points.T))
        table = table.reshape(terms.sample.size, *table.shape[2:])
        table = table[:, None] if rows is None else rows.arranged(table)
        each = [replace(criterion, level=level) for level in np.ravel(criterion.level)]
        return [
            Risk(
                np.where(finite, table[:, row], 0.0),
                lambda x, c=c: np.average(c.scores(x[:, None], weights)[:, 0], 0, weights),  # type: ignore[misc]
                lambda x, c=c: c.pull(x, weights),  # type: ignore[misc]
                isinstance(c, CVaR),
            )
            for row, c in enumerate(each)
        ]

    found: list[Array | Risk] = [np.where(allowed, tables.losses.costs, 0.0)]
    if _is_of_total(goal):
        found = [*risks(goal.parts[0], None)]
    for rows, level in zip(tables.rows, tables.means, strict=True):
        if not rows.is_own:
            is_risk = rows.terms.criterion is not None
            found += risks(rows.terms, rows) if is_risk else list(np.where(finite, level, 0.0))
    return found


def _best_whole(tables: Tables, functions: list[Array | Risk]) -> Assigned:
    found = assign(functions, tables.bounds, tables.allowed(tables.means))
    if found is None:
        raise _refusal(tables, functions)
    return found


def _best_of_many(tables: Tables, relaxed: Assigned | None) -> Assigned:
    """Of whole numbers that are too many to score. Those beside the relaxation are added.

    At the prices, a point that was not scored costs no less than both ends of its gap.
    """
    if relaxed is None or not len(relaxed.prices):
        return _best_whole(tables, _functions_of(tables.goal, tables))
    centre = tables.mixed(relaxed.shares)
    tables.add(centre + np.arange(-BESIDE, BESIDE + 1)[:, None])
    knapsack = tables.knapsack(tables.losses.costs, tables.means)
    relaxed = knapsack.relaxed(relaxed.prices) or relaxed
    found = _whole(knapsack) or _best_whole(tables, _functions_of(tables.goal, tables))
    # Beside far points, a step of one is lost in HiGHS's tolerance.
    is_beside = np.abs(tables.points - centre[:, None]) <= BESIDE
    near = _whole(replace(knapsack, costs=np.where(is_beside, knapsack.costs, np.inf)))
    best = min(found, near or found, key=lambda own: at(knapsack.costs, own.choice).sum())
    net, is_gap = knapsack.net(relaxed.prices), np.diff(tables.points) > 1
    for i in range(1, net.shape[1]):  # A point that is repeated was priced once.
        net[:, i] = np.where(
            tables.points[:, i] == tables.points[:, i - 1], net[:, i - 1], net[:, i]
        )
    ends = np.minimum(net[:, :-1], net[:, 1:]) - net.min(axis=1, keepdims=True)
    bound = min(found.bound, relaxed.bound + ends[is_gap].min(initial=np.inf))
    gap = at(knapsack.costs, best.choice).sum() - bound
    return Assigned(best.shares, relaxed.prices, bound, gap <= PRECISION / 100 * abs(bound))


def _whole(knapsack: Knapsack) -> Assigned | None:
    return None if (relaxed := knapsack.relaxed()) is None else knapsack.solved(relaxed)


def _best_real(tables: Tables) -> Assigned:
    """Where units mix their options, the point between those is scored, and must hold up."""
    knapsack = tables.knapsack(tables.losses.costs, tables.means)
    if (relaxed := knapsack.relaxed()) is None:
        raise _refusal(tables, _functions_of(tables.goal, tables))
    points = [_kept(tables, relaxed)]
    rounding = (
        PRECISION * np.abs(tables.losses.costs[:, : relaxed.shares.shape[1]]).min(axis=1).sum()
    )
    rounding = max(rounding, 10 * PRECISION * abs(relaxed.bound))
    is_proved = _cost(tables, points[0]) <= relaxed.bound + rounding
    if not is_proved:
        # Some line is not convex where it matters: choose among the points, then search near that.
        step = np.diff(tables.points).max(axis=1)
        knapsack = tables.knapsack(tables.losses.costs, tables.means)
        signs = [rows.limit.name for rows in tables.rows if not rows.is_own for _ in rows.bounds]
        is_equality = np.array([signs.count(name) > 1 for name in signs], bool)
        room = np.abs(np.diff(knapsack.uses)).mean(axis=(1, 2)) * is_equality
        knapsack = replace(knapsack, bounds=knapsack.bounds + room)
        if (start := knapsack.relaxed()) and (whole := knapsack.solved(start)):
            centre = tables.mixed(whole.shares)
            points.append(centre)
            for reach in (1, 1 / 8):
                tables.window = centre + np.outer([-reach, reach], step)
                tables.add(tables.window)
                if near := _refine(tables):
                    relaxed = replace(relaxed, prices=near.prices)
                    points.append(centre := _kept(tables, near))
            tables.window = np.stack([tables.region.lower, tables.region.upper])
    point = min(points, key=lambda point: _cost(tables, point))
    # Points just short of a bound were scored, and rounding makes them as good as the bound itself.
    span = np.minimum(np.ptp(tables.points, axis=1), np.abs(point).max())
    on_bounds = tables.region.onto_bounds(point, DUST[1] * span)
    if (on_bounds != point).any():
        tables.add(on_bounds[None])
        uses = tables.shared(tables.means, tables.points.shape)
        with np.errstate(invalid="ignore"):
            net = tables.losses.costs + np.tensordot(relaxed.prices, uses, 1)
            before, after = (at(net, tables.position(x)) for x in (point, on_bounds))
            rise = after - before - PRECISION * np.abs(before)
        is_fair = not is_robbed(point, on_bounds, rise).any()
        if is_fair and _cost(tables, on_bounds) <= _cost(tables, point) + rounding:
            point = on_bounds
    if _cost(tables, point) == np.inf:
        raise ConvergenceError(
            "The constraints can be met by mixing actions, but no single action was found that "
            "meets them. Loosen a bound, or give a list of actions."
        )
    shares = (np.arange(tables.points.shape[1]) == tables.position(point)[:, None]) * 1.0
    return Assigned(shares, relaxed.prices, relaxed.bound, is_proved)


def _kept(tables: Tables, found: Assigned) -> Array:
    """The mixed point. If a step or a bend in a level makes it break a bound, that is drawn in."""
    inside = np.zeros(len(found.prices))
    for _ in range(8):
        tables.add((point := tables.mixed(found.shares))[None])
        knapsack = tables.knapsack(tables.losses.costs, tables.means)
        excess = _excess(tables, point)
        if (excess <= 0).all():
            break
        inside = 2 * (inside + excess.clip(min=0))
        again = replace(knapsack, bounds=knapsack.bounds - inside).relaxed(found.prices)
        if again is None:
            break
        found = again
    return point


def _excess(tables: Tables, point: Array) -> Array:
    uses = picked(tables.shared(tables.means, tables.points.shape), tables.position(point))
    return uses.sum(axis=1) - tables.bounds - PRECISION / 100 * np.abs(uses).sum(axis=1)


def _cost(tables: Tables, point: Array) -> float:
    """Of a point that was scored. It is infinite unless the point is feasible."""
    position = tables.position(point)
    holds = at(tables.allowed(tables.means), position).all() and (_excess(tables, point) <= 0).all()
    return float(at(tables.losses.costs, position).sum()) if holds else np.inf


def _is_convex_within(tables: Tables) -> bool:
    """Whether the losses are, on one stretch of allowed points, and the shared levels too."""
    allowed = tables.allowed(tables.means)
    is_known = tables.allowed(tables.means, among=())
    stretches = [
        np.diff(own[known] * 1, prepend=0).clip(0).sum()
        for own, known in zip(allowed, is_known, strict=True)
    ]
    shared = [
        lines for rows, lines in zip(tables.rows, tables.levels, strict=True) if not rows.is_own
    ]
    return max(stretches) == 1 and all(lines.is_convex() for lines in (tables.losses, *shared))


def _closest(
    tables: Tables, functions: list[Array | Risk], is_whole: bool
) -> tuple[tuple[int, int | None], list[int], Assigned]:
    """The limit and row that can't hold, the limits that prevent it, and what comes closest."""
    means, bounds = tables.means, tables.bounds
    if not (finite := tables.allowed(means, among=())).any(axis=1).all():
        table_of(Scores(np.where(finite, 0.0, np.inf)[None, None]), tables.goal.units)
    own: list[tuple[int, int | None]] = [(i, None) for i, r in enumerate(tables.rows) if r.is_own]
    items = own + [
        (i, row) for i, r in enumerate(tables.rows) if not r.is_own for row in range(len(r.bounds))
    ]

    def closest(item: int, others: list[int]) -> tuple[Assigned | None, bool]:
        allowed = tables.allowed(means, [items[i][0] for i in others if i < len(own)])
        if item < len(own):
            limit = items[item][0]
            excess = (means[limit] - tables.rows[limit].bounds[..., None]).max(axis=0)
            found = assign([np.nan_to_num(excess)], bounds[:0], allowed)
            return found, found is None or at(excess, found.choice).max() > 0
        rows = np.array([item, *(i for i in others if i >= len(own))]) - len(own)
        chosen = [functions[1 + row] for row in rows]
        if is_whole:
            found = assign(chosen, bounds[rows[1:]], allowed)
        else:
            uses = np.array(chosen)
            found = Knapsack(
                np.where(allowed, uses[0], np.inf), uses[1:], bounds[rows[1:]]
            ).relaxed()
        return found, found is None or values_at(chosen[:1], found.shares)[0] > bounds[rows[0]]

    last, others = first_conflict(len(items), lambda *given: closest(*given)[1])
    found = closest(last, others)[0]
    assert found is not None
    return items[last], [items[i][0] for i in others], found


def _refusal(tables: Tables, functions: list[Array | Risk]) -> ActionError:
    (last, row), others, found = _closest(tables, functions, tables.region.integer)
    limit, point = tables.rows[last].limit, tables.mixed(found.shares)
    point = point.astype(int) if tables.is_listed else point
    levels = average(limit.series(point[None], tables.batches))[:, 0]
    names = [tables.rows[i].limit.name for i in others]
    return infeasible(limit.name, names, limit.shortfall(levels, row))


def _each(goal: Goal) -> Goal:
    return replace(goal.parts[0], criterion=None) if _is_of_total(goal) else goal


def _series(
    goal: Goal, tables: Tables, functions: list[Array | Risk], point: Array
) -> tuple[Array, list[Array]]:
    """The losses and each limit's levels. Those of a risk say what one unit's switch does to it."""
    best, losses, levels = tables.position(point), tables.losses.series(), []
    rows = iter(functions[1:])
    if isinstance(risk := functions[0], Risk):
        finite = np.isfinite(tables.losses.costs)
        losses = np.where(finite, _switches(goal.parts[0], 0, risk, best, tables.batches), np.inf)
    for own, lines in zip(tables.rows, tables.levels, strict=True):
        shared = [] if own.is_own else [next(rows) for _ in own.bounds]
        risks = [(row, f) for row, f in enumerate(shared) if isinstance(f, Risk)]
        each = [_switches(own.terms, row, f, best, tables.batches) for row, f in risks]
        levels.append(np.stack(each, axis=2) if each else lines.series())
    return losses, levels


def _switches(terms: Objective, row: int, risk: Risk, best: np.ndarray, batches: Batches) -> Array:
    assert terms.criterion is not None
    criterion = replace(terms.criterion, level=np.ravel(terms.criterion.level)[row], total=True)
    weights = None if batches.weights is None else batches.weights.ravel()

    def series(losses: Array) -> Array:
        scores = criterion.scores(losses, weights)
        return batches.series(scores.reshape(*terms.sample.shape, *scores.shape[1:]))

    own = picked(risk.table, best)
    others, shares = own.sum(axis=1, keepdims=True) - own, series(own[..., None])
    each = [series((others + option)[:, None])[:, :, 0] for option in np.moveaxis(risk.table, 2, 0)]
    return shares + np.stack(each, axis=3) - shares.sum(axis=2, keepdims=True)


def _proposal(
    goal: Goal,
    space: Space,
    tables: Tables,
    found: Assigned,
    point: Array,
    losses: Array,
    levels: list[Array],
    replicas: Resampled,
) -> Proposal:
    best, shape = tables.position(point), tables.points.shape
    uses = tables.shared([np.moveaxis(level, 2, 0) for level in levels], losses.shape)
    with np.errstate(invalid="ignore"):
        charges = np.tensordot(found.prices, uses, 1)
        net = np.nan_to_num(
            losses + charges - picked(charges, best)[..., None], nan=np.inf, posinf=np.inf
        )
    means = tables.means
    allowed = tables.allowed(means)[np.arange(shape[0])[:, None], _first_of_repeats(tables.points)]
    noisy_net = replicas.costs + average(np.nan_to_num(charges))
    prices, replicated, breach, place = [], [], np.full(shape, -np.inf), 0
    for i, (rows, level) in enumerate(zip(tables.rows, levels, strict=True)):
        limit = rows.limit
        if rows.is_own:
            flat = limit.sign * level.swapaxes(2, 3).reshape(*level.shape[:2], -1, shape[1])
            breach = np.maximum(
                breach, limit.breach(flat).reshape(shape[0], -1, shape[1]).max(axis=1)
            )
            binding, each = own_prices(tables, i, level, noisy_net, replicas.levels[i], best)
        else:
            own = slice(place, place := place + len(rows.bounds))
            each = replicas.prices[:, own]
            spent = picked(average(level), best)
            is_full = spent.sum(axis=1) >= rows.bounds - 10 * PRECISION * np.abs(spent).sum(axis=1)
            each, binding = each * sparsity_of(rows, point), (each[0] > 0) | is_full
        prices += [
            Price(*own) for own in zip(limit.names, binding.tolist(), each[0].tolist(), strict=True)
        ]
        replicated.append(each[1:])
    is_joint = bool(len(found.prices)) or _is_of_total(goal)
    grid = np.broadcast_to(np.arange(shape[1]), shape) if tables.is_listed else tables.points

    def choose(copies: Array) -> Replicas:
        """On a line that is straight at its price, only the shared bounds hold a unit in place."""
        if tables.is_listed or not len(found.prices):
            return Replicas(at(grid, copies.argmin(axis=-1)))
        plain, ours = copies - average(np.nan_to_num(charges)), [average(x) for x in levels]
        again = [solved_again(tables, x, ours, point, found.prices, is_relaxed=True) for x in plain]
        return Replicas(np.array([own for own, _ in again]))

    table = Table(
        grid,
        Scores(np.where(allowed, net, np.inf)),
        best,
        choose,
        Scores(losses),
        np.where(np.isfinite(average(losses)), breach, np.inf),
        is_joint,
    )
    columns = {}
    if isinstance(space, Choices):
        columns = _columns(goal, space, tables, allowed, levels, is_joint)
    value = float(picked(average(losses), best).sum())
    return Proposal(
        point=best if tables.is_listed else point,
        space=space,
        optimum="exact" if found.is_proved else "local",
        method=_method(tables, found, value, is_joint),
        table=table,
        replicas=Replicas(replicas.points, np.hstack([np.empty((REPLICAS, 0)), *replicated])),
        prices=prices,
        bound=min(found.bound, value) if is_joint and np.isfinite(found.bound) else None,
        columns=columns,
    )


def _first_of_repeats(points: Array) -> np.ndarray:
    is_first = np.diff(points, prepend=-np.inf) > 0
    return np.maximum.accumulate(is_first * np.arange(points.shape[1]), axis=1)


def _method(tables: Tables, found: Assigned, value: float, is_joint: bool) -> str:
    scored = f"{tables.points.shape[1]:,} points were searched"
    if tables.is_listed:
        scored = "Every action was scored on the same draws"
    if not is_joint:
        return f"{scored}, and it is the best that keeps to the constraints."
    if found.is_proved:
        return f"{scored} for each unit, and HiGHS found the best way to combine them."
    if not np.isfinite(found.bound):
        return f"{scored} for each unit, and no switch of one or two units does better."
    gap = max(value - found.bound, 0.0)
    share = f" ({100 * gap / abs(value):.2g}%)" if value else ""
    return f"{scored} for each unit. No way to combine them is better by over {gap:.2g}{share}."


def _columns(
    goal: Goal,
    choices: Choices,
    tables: Tables,
    allowed: np.ndarray,
    levels: list[Array],
    is_joint: bool,
) -> dict[str, xr.DataArray]:
    """For a list: which actions are feasible, how often each is best, and alone, their levels."""
    units = goal.units
    columns = {
        "feasible": xr.DataArray(allowed.reshape(*units.shape, -1), dims=(*units.dims, ACTION))
    }
    if isinstance(goal, Objective) and not is_joint:
        columns |= chances_of_being_best(goal, choices, allowed)
    if not units.dims:
        each = {
            rows.limit.name: (rows.limit, level)
            for rows, level in zip(tables.rows, levels, strict=True)
        }
        names = {"constraint": [name for limit, _ in each.values() for name in limit.names]}
        for key, statistic in [("level", lambda _, s: average(s)), ("level_mcse", Limit.errors)]:
            found = [
                statistic(limit, limit.sign * level[:, :, :, 0]) for limit, level in each.values()
            ]
            columns[key] = xr.DataArray(np.vstack(found).T + 0.0, names, (ACTION, "constraint"))
    return columns
