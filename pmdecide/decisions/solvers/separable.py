"""Choose each unit's action under constraints that are its own, or that add up over the units.

One action is the case of one unit. Column generation finds the optimum. It is found again on
resampled tables, which gives the replicas and the errors of the prices. The judge is handed each
loss with the unit's share of the constraints priced in: the terms of the Lagrangian.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import ACTION, Box, Choices, Space
from pmdecide.decisions.criteria import Quantile
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.limits import Limit
from pmdecide.decisions.objective import Goal, Objective
from pmdecide.decisions.proposal import FEW_UNITS, REPLICAS, Price, Proposal, Replicas, Table
from pmdecide.decisions.solvers.columns import (
    Rows,
    Tables,
    best_of_many,
    best_real,
    best_whole,
    cover,
    functions_of,
    is_convex_within,
    is_of_total,
    refine,
)
from pmdecide.decisions.solvers.lines import grid_size
from pmdecide.decisions.solvers.lists import chances_of_being_best
from pmdecide.optimize.allocation import at
from pmdecide.optimize.constrained import Region
from pmdecide.optimize.knapsack import Assigned, Knapsack, Risk
from pmdecide.optimize.lines import MARGIN, PRECISION
from pmdecide.optimize.programmes import SLIVER
from pmdecide.stats.comparison import Scores, picked
from pmdecide.stats.mcse import Batches, average, error, replicates
from pmdecide.target import Array

REPLICA_NODES = 50
"""Of branch and bound for each replica, which needs no proof."""

LADDER = np.array([0.25, 0.5, 0.75, 1, 1.3, 1.6, 2, 2.5, 3, 4, 5, 7])
"""Distances from the solution, in its errors, at which replicas find points to choose from."""


@dataclass(frozen=True, eq=False)
class _Resampled:
    """The solutions on resampled draws. All but `points` begin with the draws as they are.

    Attributes
    ----------
    prices
        Of the rows that the units share.
    costs, levels
        The mean losses and each limit's levels, at the points that were scored.
    """

    points: Array
    prices: Array
    costs: Array
    levels: list[Array]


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
        cover(tables, hints, effort)
        relaxed = refine(tables)
        found = best_of_many(tables, relaxed) if region.integer else best_real(tables)
    functions = functions_of(goal, tables)
    found = best_whole(tables, functions) if is_complete else found
    point = tables.mixed(found.shares)
    series, levels = _series(goal, tables, functions, point)
    if not is_complete:
        moves = _replicas(tables, series, levels, point, found.prices, REPLICAS // 6).points - point
        tables.add(
            point + np.r_[LADDER, -LADDER][:, None] * np.sqrt((moves**2).mean(axis=0)), False
        )
        series, levels = _series(goal, tables, functions, point)
    replicas = _replicas(tables, series, levels, point, found.prices, REPLICAS)
    is_convex = is_complete or is_convex_within(tables)
    found = replace(found, is_proved=bool(found.is_proved and is_convex))
    if isinstance(space, Box) and not any(isinstance(function, Risk) for function in functions):
        # The relaxation's prices are slopes of the convex hulls, which end where the total does.
        is_cut_short = ((point == region.upper) & (point < space.stated_upper)).any()
        if len(found.prices) and (is_cut_short or not (is_convex or region.integer)):
            with suppress(Exception):  # The functions need not be defined beyond the total.
                prices = _marginal_prices(tables, space, np.vstack([point, replicas.points]))
                replicas = replace(replicas, prices=prices)
    return _proposal(goal, space, tables, found, point, series, levels, replicas)


def _each(goal: Goal) -> Goal:
    return replace(goal.parts[0], criterion=None) if is_of_total(goal) else goal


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


def _replicas(
    tables: Tables, losses: Array, levels: list[Array], point: Array, prices: Array, count: int
) -> _Resampled:
    best = tables.position(point)
    noisy = [
        _resampled(level, best, rows.is_own)
        for rows, level in zip(tables.rows, levels, strict=True)
    ]
    costs = _resampled(losses, best, True)
    found = [
        _again(tables, costs[k], [n[k] for n in noisy], point, prices) for k in range(1 + count)
    ]
    points, each = (np.array(column) for column in zip(*found, strict=True))
    # What a quicker method makes of the draws themselves is no error of theirs.
    points = np.where(points == points[0], point, points)[1:]
    return _Resampled(points, np.vstack([prices, each[1:]]), costs, noisy)


def _marginal_prices(tables: Tables, box: Box, points: Array) -> Array:
    """The duals of a linear programme over a small step of each unit, down or up.

    The first of the `points` is the solution, and each other is priced on its own resampled draws.
    """
    region, middle = replace(tables.region, upper=box.stated_upper), np.ones(points.shape[1], int)
    step = max(lines.marginal_step(points[0]) for lines in (tables.losses, *tables.levels))
    steps = step * np.array([[-1], [0], [1]])
    around = region.clip(points[:, None] + steps).reshape(-1, region.size)
    scores = [lines.score(around, False) for lines in (tables.losses, *tables.levels)]
    are_own, found = [True, *(rows.is_own for rows in tables.rows)], list[Array]()
    for k in range(len(points)):
        costs, *levels = (
            _resampled(series[..., 3 * k : 3 * k + 3], middle, is_own)[k]
            for series, is_own in zip(scores, are_own, strict=True)
        )
        uses = tables.shared(levels, costs.shape)
        if not k:  # What binds, and what holds a unit back, is the same for every replica.
            is_allowed = tables.within_own_rows(levels)
            room = (tables.bounds - uses[..., 1].sum(axis=1)).clip(min=0)
        is_usable = is_allowed & np.isfinite(costs) & np.isfinite(uses).all(axis=0)
        rises = np.where(is_usable, costs - costs[:, [1]], np.inf)
        uses = np.where(is_usable, uses - uses[..., [1]], 0)
        relaxed = Knapsack(rises, uses, room + SLIVER * np.abs(uses).max(axis=(1, 2))).relaxed()
        found.append(found[0] if relaxed is None else relaxed.prices)
    return np.array(found)


def _resampled(series: Array, best: np.ndarray, is_own: bool) -> Array:
    """The means, and then copies with as much noise as the error at `best` says that they have."""
    mean = average(series)
    with np.errstate(invalid="ignore", divide="ignore"):
        noise = np.nan_to_num(replicates(series, REPLICAS) - mean)
        own, seen = (picked(x, best) for x in (series, noise))
        if not is_own:
            own, seen = own.sum(axis=-1, keepdims=True), seen.sum(axis=-1, keepdims=True)
        scale = np.nan_to_num(error(own) / np.sqrt((seen**2).mean(axis=0)), nan=1, posinf=1)
    noise *= np.where(
        np.ptp(series, axis=(0, 1)) > 1e-14 * np.abs(mean), scale.clip(0.5, 2)[..., None], 0
    )
    return np.concatenate([mean[None], mean + noise])


def _again(
    tables: Tables,
    costs: Array,
    levels: list[Array],
    point: Array,
    prices: Array,
    is_relaxed: bool = False,
) -> tuple[Array, Array]:
    knapsack, best = tables.knapsack(costs, levels), tables.position(point)
    if len(prices) and len(point) <= FEW_UNITS:
        found = knapsack.relaxed(prices)
        if found is not None and tables.region.integer and not is_relaxed:
            found = knapsack.solved(found, REPLICA_NODES)
        if found is not None:
            return tables.mixed(found.shares), found.prices
    prices = knapsack.bisected(prices, steps=20)
    net = knapsack.net(prices)
    if not tables.region.integer:
        # No point that was scored meets an equality on other draws, but the nearest stands for it.
        net = np.where(np.isinf(net).all(axis=1, keepdims=True), tables.excess(levels), net)
    # Among equals the proposal wins, as it does where noise leaves a unit no option.
    stays = at(net, best) <= net.min(axis=1)
    return np.where(stays, point, at(tables.points, net.argmin(axis=1))), prices


def _proposal(
    goal: Goal,
    space: Space,
    tables: Tables,
    found: Assigned,
    point: Array,
    losses: Array,
    levels: list[Array],
    replicas: _Resampled,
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
            binding, each = _own_prices(tables, i, level, noisy_net, replicas.levels[i], best)
        else:
            own = slice(place, place := place + len(rows.bounds))
            each = replicas.prices[:, own]
            spent = picked(average(level), best)
            is_full = spent.sum(axis=1) >= rows.bounds - 10 * PRECISION * np.abs(spent).sum(axis=1)
            each, binding = each * _sparsity(rows, point), (each[0] > 0) | is_full
        prices += [
            Price(*own) for own in zip(limit.names, binding.tolist(), each[0].tolist(), strict=True)
        ]
        replicated.append(each[1:])
    is_joint = bool(len(found.prices)) or is_of_total(goal)
    grid = np.broadcast_to(np.arange(shape[1]), shape) if tables.is_listed else tables.points

    def choose(copies: Array) -> Replicas:
        """On a line that is straight at its price, only the shared bounds hold a unit in place."""
        if tables.is_listed or not len(found.prices):
            return Replicas(at(grid, copies.argmin(axis=-1)))
        plain, ours = copies - average(np.nan_to_num(charges)), [average(x) for x in levels]
        again = [_again(tables, x, ours, point, found.prices, is_relaxed=True) for x in plain]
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


def _sparsity(rows: Rows, point: Array) -> Array | float:
    """For a chance on a total, how far the quantile of its margin moves for a unit of chance."""
    if rows.terms.criterion is None:
        return 1.0
    margin = rows.limit.margin
    assert margin is not None
    assert isinstance(margin.criterion, Quantile)
    low, high = margin.criterion.window(margin.sample.size)
    ends = [replace(margin, criterion=Quantile(end)).means(point[None]) for end in (low, high)]
    return ((ends[1] - ends[0]) / (high - low))[:, 0]


def _own_prices(
    tables: Tables, which: int, series: Array, costs: Array, levels: Array, best: np.ndarray
) -> tuple[np.ndarray, Array]:
    """Whether each row keeps a unit from a better option, and its prices on each set of means.

    A price is the gain from one option to another, over the rise in the level. For a list those are
    the chosen one and the most rewarding one beyond the bound. For numbers they lie on either side,
    far enough out for the draws to show the slope.
    """
    rows, points, limit = tables.rows[which], tables.points, tables.rows[which].limit
    shape = levels[0].shape
    others = tables.allowed(tables.means, [i for i in range(len(tables.rows)) if i != which])
    is_broken = levels[0] > rows.bounds[..., None]
    with np.errstate(invalid="ignore", divide="ignore"):
        gains = at(costs[0], best)[:, None] - costs[0]
        rises = levels[0] - picked(levels[0], best)[..., None]
        is_denied = is_broken & (gains > 0)
        reach = error(picked(series, best))[..., None]
        near = np.broadcast_to(best, shape[:2])
        if tables.is_listed or (tables.region.integer and limit.is_known):
            is_alone = is_denied & others & (is_broken.sum(axis=0) == 1)
            far = np.where(is_alone, gains / np.maximum(rises, reach), -1).argmax(axis=2)
            far = np.where(is_alone.any(axis=2), far, near)
        else:
            if limit.is_chance:
                low, high = Quantile(np.abs(rows.bounds).clip(0, 1)).window(
                    limit.objective.sample.size
                )
                reach = ((high - low) / 2)[..., None]
            here = at(points, best)[:, None]
            distance = np.abs(points - here)
            beside = [tables.losses.beside(best, way) for way in (-1, 1)]
            size = np.clip(np.abs(here), MARGIN * np.ptp(points), np.ptp(points))
            step = size * (MARGIN if tables.region.integer else tables.losses.margin())
            # A rough loss may be least just short of the edge.
            is_at_edge = picked(is_broken, beside[0]) | picked(is_broken, beside[1])
            is_at_edge |= (is_broken & (distance < step)).any(axis=2)
            is_denied = is_denied & is_at_edge[..., None]
            is_clear = np.isfinite(gains) & (distance >= step)
            far, inner = (
                np.where(
                    side.any(axis=2), np.where(side, distance, np.inf).argmin(axis=2), fallback
                )
                for side, fallback in [
                    (
                        is_clear & is_broken & (rises >= reach),
                        np.where(is_denied, rises, -1).argmax(axis=2),
                    ),
                    (is_clear & (rises <= -reach) & (rises < 0), near),
                ]
            )
            near, reach = inner, 0 * reach
        binding = is_denied.any(axis=2)
        costs = np.broadcast_to(costs[:, None], levels.shape)
        gain, rise = (
            at(x, np.broadcast_to(far, levels.shape[:3]))
            - at(x, np.broadcast_to(near, levels.shape[:3]))
            for x in (costs, levels)
        )
        rise = np.maximum(rise, np.maximum(reach[..., 0], rise[0] / 4))
        each = np.nan_to_num(-gain / rise, posinf=0, neginf=0)
    if not binding.all():
        each = np.where(binding, each, _prices_if_binding(costs, levels, rows.bounds, others))
    each[0] = each[0].clip(min=0)
    return binding.T.ravel(), each.swapaxes(1, 2).reshape(len(each), -1)


def _prices_if_binding(costs: Array, levels: Array, bounds: Array, others: np.ndarray) -> Array:
    """Of rows that do not bind: on resampled means, the rate to a better option that they deny."""
    holds = levels <= bounds[..., None]
    best = np.where(holds & others, costs, np.inf).argmin(axis=-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        rates = (at(costs, best)[..., None] - costs) / (levels - at(levels, best)[..., None])
    rates = np.where(others & ~holds & (rates > 0), rates, 0).max(axis=-1)
    rates[0] = 0
    return np.nan_to_num(rates, posinf=0)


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
