"""How a proposal stands among its rivals: multiple comparisons with the best, and replicas.

They give the ties, the range that is as good and the check of the chains, and with `spread` the
action's error.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise

import numpy as np
import xarray as xr

from pmdecide.decisions.assessment import checks, feasibility
from pmdecide.decisions.assessment.scorer import Scorer
from pmdecide.decisions.assessment.spread import (
    INWARD,
    JUMP_REACH,
    REACH,
    SECTION_DUST,
    action_error,
    against_optimality,
    errors_of_prices,
    feasible_reach,
    in_doubt,
    jump_sizes,
    least_error,
    may_fill,
    reach_of_better_plans,
    resampled_means,
    resolution_along,
    slope_score,
)
from pmdecide.decisions.formulation.calling import unit_of
from pmdecide.decisions.formulation.limits import DOUBT
from pmdecide.decisions.inputs.actions import ACTION, Box, Choices
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.solvers.proposal import (
    FEW_UNITS,
    Proposal,
    Replicas,
    Rivals,
    Table,
)
from pmdecide.display.content import Check
from pmdecide.optimize.allocation import at, exchanges, interpolated
from pmdecide.optimize.constrained import Region
from pmdecide.optimize.lines import found_to
from pmdecide.optimize.vector_search import FEW
from pmdecide.stats.comparison import (
    Comparison,
    Scores,
    differences,
    margin,
    picked,
    range_within,
    without_rounding,
)
from pmdecide.stats.mcse import average, error
from pmdecide.target import Array

ROUNDED_BREACH = 1e-3
"""In standard errors. A search that follows a bound may pass it by this much."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Standing:
    """How a proposal stands among its rivals.

    Attributes
    ----------
    series, widening
        Its score, and the factor by which its tails widen each unit's error.
    optimism
        By how much each unit's score on the draws that chose it flatters it.
    tied
        For each unit, whether another distinct action is as good.
    spread, ends
        For each component, its error, and the least and the greatest value that is as good.
    comparison
        For a list, how each action compares with it.
    jump, doubtful
        What each unit's score may be off by, since other actions may be the best feasible one for
        all that the draws show, and those actions as points.
    """

    series: Array
    widening: Array
    tails: Check
    tied: np.ndarray
    optimism: Array = field(default_factory=lambda: np.zeros(1))
    spread: Array | None = None
    ends: Array | None = None
    price_errors: Array = field(default_factory=lambda: np.zeros(0))
    comparison: Comparison | None = None
    jump: Array | float = 0.0
    doubtful: Sequence[np.ndarray] = ()
    table: xr.Dataset = field(default_factory=xr.Dataset)


def standing_of(scorer: Scorer, proposal: Proposal) -> Standing:
    space, table = proposal.space, proposal.table
    if isinstance(space, Choices) and table is not None:
        return _with_doubts(scorer, proposal, _among_items(scorer, space, table))
    if not isinstance(space, Box) or scorer.goal is None:
        return _by_equation(scorer, proposal)
    # Whatever a search believes of its point, the point is scored afresh.
    series = scorer.goal.series(proposal.point[None], scorer.batches)[..., 0]
    widening, tails = scorer.check_tails(proposal.point, series)
    alone = Standing(
        series=series, widening=widening, tails=tails, tied=np.zeros(len(widening), bool)
    )
    if table is not None:
        found = _along_lines(scorer, space, proposal, table, alone)
        return _by_unit(scorer, space, _with_doubts(scorer, proposal, found))
    assert proposal.rivals is not None
    assert proposal.replicas is not None
    return _among_vectors(scorer, space, proposal, proposal.rivals, proposal.replicas, alone)


def _among_items(scorer: Scorer, choices: Choices, table: Table) -> Standing:
    scores, best, units = table.scores, table.best, scorer.units
    if scorer.goal is None or table.losses is not None:
        widening, tails = scorer.check_tails(best, scores.picked(best))
        widening = np.broadcast_to(widening[:, None], table.points.shape)
    else:
        widening, tails = checks.check_tails(scorer.goal, choices.points, scores.series, best)
    losses = table.losses or scores
    means = losses.means()
    limit = margin(scores.series, np.isfinite(scores.means()).sum(axis=1).max() - 1)
    comparison = scores.compared(best, limit, widening)

    def prefers(unit: int, option: int) -> str:
        names = (choices.label(np.array([item])) for item in (option, best[unit]))
        return "{!r} to {!r}".format(*names) + units.where(unit)

    checks.refuse_other_preferences(_unless_forced(table), best, prefers)
    is_tie = comparison.is_close.sum(axis=1) > 1
    columns = {
        "expected_loss": means,
        "mcse": without_rounding(losses.errors(), means) * widening,
        "regret": comparison.regret.clip(min=0),
        "regret_mcse": comparison.error,
        "tied": comparison.is_close & is_tie[:, None],
    }
    if scorer.problem.baseline is not None:
        rises, errors = losses.against(scorer.baseline_positions(choices))
        columns["gain"] = np.nan_to_num(-rises, posinf=np.inf, neginf=-np.inf)
        columns["gain_mcse"] = errors * widening
    # A steady action that edges out a noisy one owes little of its own score to luck.
    paired = np.where(comparison.is_close, comparison.error, 0).max(axis=1)
    own = np.sqrt(2) * error(scores.picked(best))
    share = np.divide(own, paired, out=np.ones_like(own), where=own < paired) ** 2
    return Standing(
        series=scores.picked(best),
        widening=picked(widening, best),
        tails=tails,
        tied=is_tie,
        optimism=_cross_fitted_optimism(table, share=1.0) * share,
        comparison=comparison,
        table=_dataset(units, ACTION, columns).assign_coords({ACTION: choices.index}),
    )


def _along_lines(
    scorer: Scorer, box: Box, proposal: Proposal, table: Table, alone: Standing
) -> Standing:
    region, point, points, best = box.region, proposal.point, table.points, table.best
    series, own = table.scores.series, table.scores.picked(best)
    gaps = differences(series, own)
    limit, floor = margin(series, 1), scorer.switching_error(point)
    scores, widening = Scores(gaps), alone.widening[unit_of(box, scorer.units), None]
    comparison = scores.compared(best, limit, widening, own, floor)
    copies = resampled_means(scorer, table, gaps, comparison)
    replicas = proposal.replicas or table.choose(copies)
    level = np.abs(average(own))
    if table.is_joint or region.total is not None:
        level[:] = level.sum()
    resolution = resolution_along(points, point, gaps, level)
    dust = found_to(point, points, comparison.regret, level)
    spread = action_error(replicas, point, resolution, dust)
    curve = {"tried": points, "expected_loss": (table.losses or table.scores).means()}
    curve |= {"regret": comparison.regret, "regret_mcse": comparison.error}
    if table.is_joint:
        scores = _unless_forced(table)
    elif region.total is not None:
        scores = Scores(exchanges(points, series, best, region, spread))
        comparison = scores.compared(best, limit, widening, own, floor)

    def prefers(unit: int, option: int) -> str:
        return f"{points[unit, option]:.4g} to {point[unit]:.4g}{box.layout.where(unit)}"

    checks.refuse_other_preferences(scores, best, prefers)
    ratio = comparison.sureness / limit
    ends = _as_good_along(table, region, point, ratio, resolution, spread)
    least = np.zeros(len(point))
    if not table.is_joint:
        evidence = against_optimality(table, region, scores, comparison, spread)
        # A plateau that owes nothing to the draws is no error.
        is_noisy = (spread > 0) | ((evidence <= REACH) & (comparison.error > 0)).any(axis=1)
        least = least_error(points, point, evidence) * is_noisy
    if table.is_joint or region.total is not None:
        least = np.maximum(least, jump_sizes(table, average(gaps), copies) / JUMP_REACH)
    return replace(
        alone,
        tied=ends[1] > ends[0]
        if region.integer
        else _has_other_optima(points, ratio, best, spread) & (not table.is_joint),
        optimism=_cross_fitted_optimism(table, share=1.0 if region.integer else 2 / 3),
        spread=np.where(least > np.maximum(resolution, dust), np.maximum(spread, least), spread),
        ends=ends,
        price_errors=errors_of_prices(replicas, proposal.prices),
        table=_dataset(box.layout, box.layout.free_name("point"), curve),
    )


def _as_good_along(
    table: Table, region: Region, point: Array, ratio: Array, resolution: Array, spread: Array
) -> Array:
    """The ends of each unit's range in which the `ratio` of the regret to its margin is below 1."""
    ends = range_within(table.points, ratio)
    low, high = (np.where(np.abs(end - point) > resolution, end, point) for end in ends)
    if table.is_joint:
        # At its price a unit may not care where it is, but what the units share holds it there.
        near, far = (np.outer([-k, k], spread) + point for k in (DOUBT, 2 * DOUBT))
        low, high = np.clip(low, far[0], near[0]), np.clip(high, near[1], far[1])
        low, high = low.clip(min=region.lower), high.clip(max=region.upper)
    if region.integer:
        low, high = np.ceil(low - 1e-9) + 0.0, np.floor(high + 1e-9)
    return np.stack([low, high])


def _among_vectors(
    scorer: Scorer,
    box: Box,
    proposal: Proposal,
    rivals: Rivals,
    replicas: Replicas,
    alone: Standing,
) -> Standing:
    assert scorer.goal is not None
    point, count, is_whole = proposal.point, len(replicas.points), box.region.integer
    points = np.vstack([point, replicas.points, rivals.optima, rivals.nearby])
    batches = scorer.sample.batches(scorer.units.size * len(points))
    series = scorer.goal.series(points, batches, strict=False).sum(axis=2, keepdims=True)
    losses, breach = average(series)[0], feasibility.breaches(scorer.limits, points, batches)
    breach = np.where(box.region.allows(points) if is_whole else True, breach, np.inf)
    # A section has constraints of its own, so its optimum is compared at their prices.
    priced = average(
        feasibility.charges(scorer.limits, proposal.prices, points[: 1 + count], batches)
    )
    regrets = losses[1 : 1 + count] + priced[1:] - losses[0] - priced[0]
    is_rival = (breach <= (0 if is_whole else ROUNDED_BREACH)) | (points == point).all(axis=1)
    scores = Scores(np.where(is_rival, series, np.inf))
    best, limit = np.zeros(1, int), margin(scores.series, 1)
    floor = scorer.switching_error(point)
    comparison = scores.compared(best, limit, alone.widening.max(keepdims=True), floor=floor)
    checks.refuse_other_preferences(scores, best, lambda *_: "another action", box.region.size)
    is_close, moves = comparison.is_close[0], points - point
    among = in_doubt(losses[None], breach[None])[0] & is_whole
    optima = slice(None) if box.region.integer else slice(1 + count, 1 + count + len(rivals.optima))
    is_tied = (moves[optima][(is_close | among)[optima]] != 0).any(axis=0)
    # A section's optimum loses on all the draws as many times more as there are sections.
    optimism = 2 * np.median(regrets) / max(count - 1, 1)
    spread = action_error(replicas, point, 0.0, rivals.dust)
    evidence = np.where(is_rival, comparison.evidence[0], np.inf)
    if (is_far := (evidence <= REACH) & (np.abs(moves) > DOUBT * spread).any(axis=1)).any():
        steps = np.trunc(INWARD * moves[is_far]) if is_whole else INWARD * moves[is_far]
        inner = scorer.goal.series(point + steps, batches, strict=False).sum(axis=2)
        slope = slope_score(series[:, :, 0, is_far] - inner, INWARD, alone.widening.max())
        evidence[is_far] = np.maximum(evidence[is_far], slope * steps.any(axis=1))
    # A plateau is an error only along a component whose effect is seen to depend on the draws.
    is_telling = (np.count_nonzero(moves, axis=1) == 1) | (evidence <= REACH)
    is_noisy = (spread > 0) | moves[is_telling & (comparison.error[0] > 0)].any(axis=0)
    least = least_error(points.T, point, evidence[None])
    spread = np.maximum(spread, least * (is_noisy & (least > SECTION_DUST * rivals.dust)))
    if is_whole:
        spread = np.maximum(spread, feasible_reach(points.T, point, losses[None], breach[None]))
    price_errors, extremes = errors_of_prices(replicas, proposal.prices), proposal.extremes
    if extremes is not None and extremes.prices is not None and len(extremes.points):
        prices, both = np.array([price.value for price in proposal.prices]), np.ones(1, bool)
        spread = np.maximum(spread, feasibility.reach(extremes.points.T, point, both))
        price_errors = np.maximum(price_errors, feasibility.reach(extremes.prices.T, prices, both))
    as_good = points[is_close | among]
    # No rivals were scored beyond an uncertain bound, nor along each of many components.
    is_unsure = not is_whole and not all(limit.is_known for limit in scorer.limits)
    if is_unsure or box.region.size > FEW:
        as_good = np.vstack([as_good, box.region.clip(point + np.outer([-1, 1], DOUBT * spread))])
    return replace(
        alone,
        tied=np.bincount(unit_of(box, scorer.units), is_tied) > 0,
        optimism=np.full(scorer.units.size, np.nan_to_num(optimism, posinf=0) / scorer.units.size),
        spread=spread,
        ends=np.stack([as_good.min(axis=0), as_good.max(axis=0)]),
        jump=np.full(
            scorer.units.size,
            feasibility.reach(losses, losses[0], among) / np.sqrt(scorer.units.size),
        ),
        doubtful=points[among],
        price_errors=price_errors,
    )


def _by_equation(scorer: Scorer, proposal: Proposal) -> Standing:
    equation, series, loss = proposal.equation, proposal.series, scorer.problem.ready_made
    assert equation is not None
    assert series is not None
    assert loss is not None
    widening, tails = scorer.check_tails(proposal.point, series)
    other = "verdict on" if loss.is_joint else "value of"
    checks.refuse_dissent(
        equation.pulls,
        lambda i: f"another {other} {loss.subject}{scorer.units.where(equation.units[i])}",
        compared=scorer.units.size,
        either_way=True,
    )
    spread, tied = equation.action_error, np.zeros(scorer.units.size, bool)
    if spread is not None:
        by_weights = checks.widening_by_weights(scorer.sample.weights)
        spread = spread * (widening if equation.feels_tail else by_weights)
    if proposal.replicas is not None:
        tied = (proposal.replicas.points != proposal.point).mean(axis=0) > 0.03
    return Standing(series=series, widening=widening, tails=tails, tied=tied, spread=spread)


def _with_doubts(scorer: Scorer, proposal: Proposal, standing: Standing) -> Standing:
    """Take in the options that may be the best feasible one, for all that the draws show."""
    table, replicas = proposal.table, proposal.replicas
    assert table is not None
    if table.losses is None or table.breach is None or replicas is None:
        return standing
    points, losses, best = table.points, table.losses.means(), table.best
    standing = replace(standing, price_errors=errors_of_prices(replicas, proposal.prices))
    is_whole = not isinstance(proposal.space, Box) or proposal.space.region.integer
    if table.is_joint:
        if not is_whole:
            return standing
        if standing.spread is not None:
            spread = np.maximum(standing.spread, reach_of_better_plans(scorer, proposal))
            standing = replace(standing, spread=spread)
        if len(points) > FEW_UNITS:
            # Their plans take long to score, and hardly differ in value. So every replica contends.
            is_moved = (replicas.points != proposal.point).any(axis=0)
            if standing.spread is not None:
                least = may_fill(table, is_moved) / JUMP_REACH
                standing = replace(standing, spread=standing.spread.clip(least))
            return replace(standing, tied=standing.tied | is_moved)
        plans = np.unique(replicas.points, axis=0).astype(proposal.point.dtype)
        places = np.abs(points - plans[..., None]).argmin(axis=2)
        totals = np.r_[picked(losses, best).sum(), at(losses, places).sum(axis=1)]
        plans = np.vstack([proposal.point, plans])
        among = feasibility.contenders(
            totals[None], feasibility.breaches(scorer.limits, plans, scorer.batches)[None]
        )[0]
        jump = feasibility.reach(totals, totals[0], among) / np.sqrt(len(points))
        is_moved = (plans[among] != proposal.point).any(axis=0)
        return replace(
            standing,
            jump=np.full(len(points), jump),
            tied=standing.tied | is_moved,
            doubtful=plans[among],
        )
    among = in_doubt(losses, table.breach)
    own = at(points, best)
    ends = [
        np.where(among, points, own[:, None]).min(axis=1),
        np.where(among, points, own[:, None]).max(axis=1),
    ]
    if is_whole:
        # The best of them and the worst show which constraints are in doubt.
        extremes = (np.where(among, way * losses, np.inf).argmin(axis=1) for way in (1, -1))
        standing = replace(
            standing,
            jump=feasibility.reach(losses, picked(losses, best), among),
            tied=standing.tied | (ends[1] > ends[0]),
            doubtful=[np.where(among.any(axis=1), at(points, x), own) for x in extremes],
        )
    if standing.ends is None or standing.spread is None:
        is_tied = (among & (ends[1] > ends[0])[:, None]).reshape(standing.table["tied"].shape)
        return replace(standing, table=standing.table.assign(tied=standing.table["tied"] | is_tied))
    spread = standing.spread
    if is_whole:
        spread = np.maximum(spread, feasible_reach(points, own, losses, table.breach))
    return replace(
        standing,
        spread=spread,
        ends=np.stack(
            [np.minimum(standing.ends[0], ends[0]), np.maximum(standing.ends[1], ends[1])]
        ),
    )


def _by_unit(scorer: Scorer, box: Box, standing: Standing) -> Standing:
    """The standing of the units, from that of the components that their loss was a sum of."""
    if box.region.size == scorer.units.size:
        return standing
    unit, size = unit_of(box, scorer.units), box.region.size
    return replace(
        standing,
        tied=np.bincount(unit, standing.tied) > 0,
        optimism=np.bincount(unit, np.broadcast_to(standing.optimism, size)),
        jump=np.sqrt(np.bincount(unit, np.broadcast_to(standing.jump, size) ** 2)),
        table=xr.Dataset(),
    )


def _unless_forced(table: Table) -> Scores:
    """The scores, but for options that would be better if only the units did not share a bound."""
    if not table.is_joint:
        return table.scores
    means = table.scores.means()
    return Scores(np.where(means < picked(means, table.best)[:, None], np.inf, table.scores.series))


def _has_other_optima(points: Array, ratio: Array, best: np.ndarray, spread: Array) -> np.ndarray:
    """Whether a line has a plateau, or as good a point beyond a ridge."""
    point = at(points, best)[:, None]
    distance = np.abs(points - point)
    rounding = 1e-5 * np.maximum(np.abs(point), np.ptp(points, axis=1, keepdims=True))
    has_plateau = ((ratio < 0.1) & (distance > 8 * spread[:, None] + rounding)).any(axis=1)
    has_ridge = np.zeros(len(points), bool)
    for side in (points < point, points > point):
        reach = np.where(side & (ratio <= 1), distance, 0).max(axis=1, keepdims=True)
        is_between = side & (distance > reach / 10 + rounding) & (distance < 0.9 * reach)
        has_ridge |= (is_between & (ratio > 3)).any(axis=1)
    return has_plateau | has_ridge


def _dataset(layout: Layout, dim: str, columns: Mapping[str, np.ndarray]) -> xr.Dataset:
    dims = (*layout.dims, dim)
    variables = {name: (dims, v.reshape(*layout.shape, -1)) for name, v in columns.items()}
    return xr.Dataset(variables, layout.coords)


def _cross_fitted_optimism(table: Table, share: float) -> Array:
    """How much worse each half of the draws finds the other half's choice than the proposal.

    Half the draws choose twice as badly, which `share` takes back where the loss is smooth.
    """
    scores, count = table.scores, table.scores.series.shape[1]
    if count < 4:
        return np.zeros(1)
    edges = np.arange(5) * count // 4
    quarters = np.stack([scores.means(np.s_[:, start:stop]) for start, stop in pairwise(edges)])
    # Every way to pair the quarters. Read backwards, each half gives its complement.
    halves = np.stack([(first + second) / 2 for first, second in combinations(quarters, 2)])
    chosen = table.choose(halves[::-1]).points
    if chosen.dtype.kind == "i":
        theirs = at(halves, chosen)
    else:
        theirs = interpolated(table.points, halves, chosen[..., None])[..., 0]
    excess = (theirs - picked(halves, table.best)).mean(axis=0)
    return share * np.nan_to_num(excess, posinf=0)
