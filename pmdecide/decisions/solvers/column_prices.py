"""The shadow prices of column generation, and its optimum found again on resampled tables."""

from dataclasses import dataclass, replace

import numpy as np

from pmdecide.decisions.formulation.objective import Goal, WorstRegret
from pmdecide.decisions.inputs.actions import Box
from pmdecide.decisions.inputs.criteria import Quantile
from pmdecide.decisions.solvers.columns import Rows, Tables
from pmdecide.decisions.solvers.proposal import FEW_UNITS, REPLICAS
from pmdecide.optimize.allocation import at
from pmdecide.optimize.knapsack import Knapsack, switched
from pmdecide.optimize.lines import MARGIN
from pmdecide.optimize.programmes import SLIVER
from pmdecide.stats.comparison import picked
from pmdecide.stats.mcse import average, error, noise_scale, replicates
from pmdecide.target import Array

REPLICA_NODES = 50
"""Of branch and bound for each replica, which needs no proof."""


@dataclass(frozen=True, eq=False)
class Resampled:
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


def replicas_of(
    goal: Goal,
    tables: Tables,
    losses: Array,
    levels: list[Array],
    point: Array,
    prices: Array,
    count: int,
) -> Resampled:
    best = tables.position(point)
    noisy = [
        _resampled(level, best, rows.is_own)
        for rows, level in zip(tables.rows, levels, strict=True)
    ]
    costs = _resampled(losses, best, True)
    if isinstance(goal, WorstRegret) and not tables.is_listed:
        # The losses are of the worst candidate at each point, and on other draws another may be.
        batches = replace(goal.sample.batches(1), count=losses.shape[1])
        worst = goal.resampled(tables.points, best, batches, REPLICAS)
        costs[1:] = np.where(np.isfinite(costs[0]), worst, np.inf)
    found = [
        solved_again(tables, costs[k], [n[k] for n in noisy], point, prices)
        for k in range(1 + count)
    ]
    points, each = (np.array(column) for column in zip(*found, strict=True))
    # What a quicker method makes of the draws themselves is no error of theirs.
    points = np.where(points == points[0], point, points)[1:]
    return Resampled(points, np.vstack([prices, each[1:]]), costs, noisy)


def marginal_prices(tables: Tables, box: Box, points: Array) -> Array:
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
    with np.errstate(invalid="ignore"):
        noise = np.nan_to_num(replicates(series, REPLICAS) - mean)
        own, seen = (picked(x, best) for x in (series, noise))
        if not is_own:
            own, seen = own.sum(axis=-1, keepdims=True), seen.sum(axis=-1, keepdims=True)
    scale = noise_scale(own, seen)[..., None]
    noise *= np.where(np.ptp(series, axis=(0, 1)) > 1e-14 * np.abs(mean), scale, 0)
    return np.concatenate([mean[None], mean + noise])


def solved_again(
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


def sparsity_of(rows: Rows, point: Array) -> Array | float:
    """For a chance on a total, how far the quantile of its margin moves for a unit of chance."""
    if rows.terms.criterion is None:
        return 1.0
    margin = rows.limit.margin
    assert margin is not None
    assert isinstance(margin.criterion, Quantile)
    low, high = margin.criterion.window(margin.sample.size)
    ends = [replace(margin, criterion=Quantile(end)).means(point[None]) for end in (low, high)]
    return ((ends[1] - ends[0]) / (high - low))[:, 0]


def own_prices(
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
