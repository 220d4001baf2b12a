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
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.formulation.limits import Limit, first_conflict, infeasible, series_of
from pmdecide.decisions.formulation.objective import Goal, Objective
from pmdecide.decisions.inputs.actions import ACTION, Box, Choices, Space
from pmdecide.decisions.inputs.criteria import CVaR, Quantile
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.solvers.lines import grid_size
from pmdecide.decisions.solvers.lists import chances_of_being_best, table_of
from pmdecide.decisions.solvers.proposal import (
    FEW_UNITS,
    REPLICAS,
    Price,
    Proposal,
    Replicas,
    Table,
)
from pmdecide.errors import ActionError, ConvergenceError
from pmdecide.optimize.allocation import at
from pmdecide.optimize.constrained import DUST, Region
from pmdecide.optimize.knapsack import Assigned, Knapsack, Risk, assign, switched, values_at
from pmdecide.optimize.lines import (
    FARTHEST,
    LARGEST_WHOLE,
    MARGIN,
    PRECISION,
    Lines,
    UnboundedError,
    found_to,
)
from pmdecide.optimize.programmes import SLIVER
from pmdecide.stats.comparison import Scores, picked
from pmdecide.stats.mcse import Batches, average, error, replicates
from pmdecide.target import Array

BESIDE = 4
"""Whole numbers on either side of a relaxed solution, among which rounding finds its trades."""

MOST_TURNS = 60
"""Each narrows a gap threefold, which passes the precision of floats."""

HOPELESS_TURNS = 8
"""By then the gaps are under a thousandth of the grid's, and units that share a bound give up."""

REPLICA_NODES = 50
"""Of branch and bound for each replica, which needs no proof."""

LADDER = np.array([0.25, 0.5, 0.75, 1, 1.3, 1.6, 2, 2.5, 3, 4, 5, 7])
"""Distances from the solution, in its errors, at which replicas find points to choose from."""


@dataclass(frozen=True, eq=False)
class Rows:
    """A limit by `terms` for each unit, which has its own rows or adds to rows that all share.

    If the terms have a criterion, they are of an event's margin, and it is that of their total.
    """

    limit: Limit
    terms: Objective
    units: Layout

    @property
    def is_own(self) -> bool:
        return self.terms.criterion is None and self.limit.rows.size == self.terms.units.size

    @property
    def bounds(self) -> Array:
        """Shaped (row, unit) if they are the units' own, and (row,) otherwise."""
        limit = self.limit
        bounds = limit.room(np.zeros((limit.rows.size, 1)))[:, 0]
        if self.terms.criterion is not None:
            return np.zeros(len(bounds))
        return bounds.reshape(self.units.size, -1).T if self.is_own else bounds

    def arranged(self, values: Array) -> Array:
        """From (..., term, point) to (..., row, unit, point), in which less is better."""
        values = values.reshape(*values.shape[:-2], self.units.size, -1, values.shape[-1])
        values = values * self.limit.sign if self.terms.criterion is None else values
        if self.is_own or values.shape[-2] == self.limit.rows.size:
            return values.swapaxes(-2, -3)
        rows = self.limit.rows
        row = self.terms.units.flat(rows.array(np.arange(rows.size)), "rows").reshape(
            values.shape[-3:-1]
        )
        found = np.zeros((*values.shape[:-3], rows.size, self.units.size, values.shape[-1]))
        found[..., row, np.arange(self.units.size)[:, None], :] = values
        return found


class Tables:
    """The losses and the levels at every point that has been scored, as `Lines` in step."""

    def __init__(self, goal: Goal, rows: Sequence[Rows], region: Region, batches: Batches) -> None:
        self.goal, self.rows, self.region, self.batches = goal, rows, region, batches
        self.is_listed = isinstance(goal.space, Choices)
        self.losses = Lines(lambda x, strict: goal.series(self.given(x), batches, strict), region)
        self.levels = [self._lines(own) for own in rows]
        self.window = np.stack([region.lower, region.upper])

    def _lines(self, rows: Rows) -> Lines:
        terms = replace(rows.terms, criterion=None)
        return Lines(
            lambda x, strict: rows.arranged(series_of(terms, self.given(x), self.batches, strict)),
            self.region,
        )

    def given(self, points: Array) -> np.ndarray:
        """A list is scored with the same item for all units."""
        return points[:, :1].astype(int) if self.is_listed else points

    @property
    def points(self) -> Array:
        return self.losses.points

    def add(self, points: Array, strict: bool = True) -> None:
        for lines in (self.losses, *self.levels):
            lines.add(points, strict)

    def allowed(self, levels: Sequence[Array], among: Sequence[int] | None = None) -> np.ndarray:
        """The options that keep to each unit's own rows. A point that is repeated counts once."""
        points = self.points
        allowed = np.isfinite(self.losses.costs) & (np.diff(points, prepend=-np.inf) > 0)
        allowed &= (points >= self.window[0, :, None]) & (points <= self.window[1, :, None])
        return allowed & self.within_own_rows(levels, among)

    def within_own_rows(self, levels: Sequence[Array], among: Sequence[int] | None = None) -> Any:
        """Where the levels are finite, and keep to each unit's own limits, or `among` those."""
        allowed: Any = True
        for i, (rows, level) in enumerate(zip(self.rows, levels, strict=True)):
            allowed = allowed & np.isfinite(level).all(axis=0)
            if rows.is_own and (among is None or i in among):
                allowed = allowed & (level <= rows.bounds[..., None]).all(axis=0)
        return allowed

    def excess(self, levels: Sequence[Array]) -> Array:
        """By how much each option breaks the worst of its unit's own rows, for that row's size."""
        found = np.where(self.allowed(levels, among=()), 0.0, np.inf)
        for rows, level in zip(self.rows, levels, strict=True):
            if rows.is_own:
                bounds = rows.bounds[..., None]
                shares = (level - bounds) / np.where(bounds, np.abs(bounds), 1)
                found = np.fmax(found, shares.max(axis=0))
        return found

    @property
    def means(self) -> list[Array]:
        return [lines.costs for lines in self.levels]

    def shared(self, values: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """Those rows of each limit's values that the units share, along one axis."""
        own = [v for rows, v in zip(self.rows, values, strict=True) if not rows.is_own]
        return np.concatenate([np.empty((0, *shape)), *own])

    @property
    def bounds(self) -> Array:
        return self.shared([rows.bounds for rows in self.rows], ())

    def knapsack(self, costs: Array, levels: Sequence[Array]) -> Knapsack:
        allowed = self.allowed(levels)
        uses = np.where(allowed, self.shared(levels, costs.shape), 0.0)
        if len(uses) and not self.is_listed:
            allowed = allowed & self._within_reach(uses, allowed)
        return Knapsack(np.where(allowed, costs, np.inf), uses * allowed, self.bounds)

    def _within_reach(self, uses: Array, allowed: np.ndarray) -> np.ndarray:
        """The points that a unit could afford if the others spent their least, and the next ones.

        A sliver of a point far beyond is as good on a straight line, and is lost in rounding.
        """
        points, least = self.points, np.where(allowed, uses, np.inf).min(axis=2, keepdims=True)
        with np.errstate(invalid="ignore"):
            room = self.bounds[:, None, None] - least.sum(axis=1, keepdims=True)
            is_affordable = allowed & (uses - least <= room).all(axis=0)
        is_within = np.ones(points.shape, bool)
        for along in (points, -points):
            last = np.where(is_affordable, along, -np.inf).max(axis=1, keepdims=True)
            beyond = np.where(allowed & (along > last), along, np.inf).min(axis=1, keepdims=True)
            is_within &= along <= beyond
        return is_within | ~is_affordable.any(axis=1, keepdims=True)

    def mixed(self, shares: Array) -> Array:
        return self.region.clip((shares * self.points).sum(axis=1))

    def position(self, point: Array) -> np.ndarray:
        return self.losses.position(point)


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
        _cover(tables, hints, effort)
        relaxed = _refine(tables)
        found = _best_of_many(tables, relaxed) if region.integer else _best_real(tables)
    functions = _functions_of(goal, tables)
    found = _best_whole(tables, functions) if is_complete else found
    point = tables.mixed(found.shares)
    series, levels = _series(goal, tables, functions, point)
    if not is_complete:
        moves = _replicas(tables, series, levels, point, found.prices, REPLICAS // 6).points - point
        tables.add(
            point + np.r_[LADDER, -LADDER][:, None] * np.sqrt((moves**2).mean(axis=0)), False
        )
        series, levels = _series(goal, tables, functions, point)
    replicas = _replicas(tables, series, levels, point, found.prices, REPLICAS)
    is_convex = is_complete or _is_convex_within(tables)
    found = replace(found, is_proved=bool(found.is_proved and is_convex))
    if isinstance(space, Box) and not any(isinstance(function, Risk) for function in functions):
        # The relaxation's prices are slopes of the convex hulls, which end where the total does.
        is_cut_short = ((point == region.upper) & (point < space.stated_upper)).any()
        if len(found.prices) and (is_cut_short or not (is_convex or region.integer)):
            with suppress(Exception):  # The functions need not be defined beyond the total.
                prices = _marginal_prices(tables, space, np.vstack([point, replicas.points]))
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
    smallest = PRECISION**2 * np.ptp(lines.points, axis=1) + region.integer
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
            cost, next_cost = (at(lines.costs, x) for x in (centre, lines.beside(centre, way)))
            with np.errstate(invalid="ignore"):
                close = found_to(here, lines.points, np.abs(next_cost - cost), np.abs(cost))
            is_open |= (np.abs(there - here) > np.maximum(close, smallest)).any()
        # Prices settle no closer than HiGHS finds them, so then it is the gain that tells.
        has_settled = found is not None and found.prices.any() and len(values) > 7
        has_settled = has_settled and values[-4] - values[-1] <= PRECISION / 10 * abs(values[-1])
        is_hopeless = found is None and region.size > 1 and turn >= HOPELESS_TURNS
        if not is_endless and (has_settled or is_hopeless or not is_open):
            return found
        tables.add(np.array(fresh), strict=not is_endless)
    return tables.knapsack(lines.costs, tables.means).relaxed(prices)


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
        point = on_bounds if _cost(tables, on_bounds) <= _cost(tables, point) + rounding else point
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
    choice = np.where(stays, best, net.argmin(axis=1))
    if len(prices) and tables.region.integer and not is_relaxed:
        # The options that fill the last of a bound are not those that its price would choose.
        filled = switched([knapsack.costs, *knapsack.uses], knapsack.bounds, net, choice)
        choice = choice if filled is None else filled
    return np.where(choice == best, point, at(tables.points, choice)), prices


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
    is_joint = bool(len(found.prices)) or _is_of_total(goal)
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
