"""The one judge: score a proposed action on the draws, and derive all that is reported of it.

In order: the action's score and its tails; its rivals, which give the ties, the range that is as
good and the check of the chains; the baseline, which is kept unless the proposal is clearly better;
and the optimiser's curse, or how much choosing on these draws flatters it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from pmdecide.decisions.assessment import checks, feasibility
from pmdecide.decisions.assessment.scorer import Scorer, as_ready_made_takes_it
from pmdecide.decisions.assessment.standing import Standing, standing_of
from pmdecide.decisions.formulation.calling import unit_of
from pmdecide.decisions.inputs.actions import Box, Choices
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.solvers.proposal import Price, Proposal
from pmdecide.display.content import Check, Estimate
from pmdecide.stats.comparison import (
    ROUNDING,
    Scores,
    differences,
    margin,
    picked,
    without_rounding,
)
from pmdecide.stats.mcse import average, error
from pmdecide.stats.tails import MAX_TAIL_INDEX, weights_index
from pmdecide.stats.weights import effective_draws
from pmdecide.target import Array

FEW_EFFECTIVE_DRAWS = 100
"""With weights that leave fewer, an error is itself too rough to go by."""

MATERIAL_BIAS = 0.5
"""In standard errors. A smaller bias leaves 92% coverage, and is less than its estimate's noise."""

LARGEST_BIAS = 3
"""In standard errors: about what the best of a thousand equal actions gains by chance."""

BANDWIDTH = 0.3
"""In standard errors. A fourth-order kernel this wide is within 1% of a normal density at 2."""

FEWEST_NEAR = 10
"""Units within an error of the margin over the baseline, whose density is worth estimating."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    """Losses, in which less is better.

    Attributes
    ----------
    value, mcse
        The returned action's score for each unit, and its error.
    point
        The best point of a box, or each unit's returned position in a list.
    is_corrected
        Whether selection bias was taken out of the value and the gain.
    table
        The variables "expected_loss", "mcse" and others, for each action that is worth showing.
    """

    action: Any
    units: Layout
    value: Array
    mcse: Array
    total: Estimate
    tied: Any
    optimum: Literal["exact", "local"]
    method: str
    checks: Sequence[Check]
    point: np.ndarray
    is_corrected: bool
    table: xr.Dataset
    action_mcse: Any
    as_good: xr.DataArray | None
    prices: Sequence[Price]
    bound: float | None
    gap: float | None
    gain: Estimate | None
    kept_baseline: bool
    facts: Mapping[str, Estimate]


def assess(scorer: Scorer, proposal: Proposal) -> Solution:
    space, units = proposal.space, scorer.units
    standing = standing_of(scorer, proposal)
    theirs, kept, luck = _weigh_baseline(scorer, proposal, standing)
    point, action = _returned(scorer, proposal, kept)
    is_other = kept & _differs_from_baseline(scorer, proposal, standing, theirs)
    if is_other.any():
        standing = _with_baseline(scorer, proposal, standing, theirs, kept)
    series, widening = standing.series, standing.widening
    errors = _error(series)
    overall = _norm(errors * widening) / (_norm(errors) or 1) or 1.0
    levels = _levels(scorer, proposal, standing, action if kept.any() else None)
    mcse, gain = _unit_errors(series, widening, levels.drift, standing.jump), None
    # Stein's estimate of the luck has an error of its own, which is its norm.
    jump = float(np.hypot(_norm(standing.jump), _norm(luck)))
    drift = levels.drift.sum(axis=2)
    total = _summed(series, overall, drift, jump)
    optimism = float((standing.optimism * ~kept).sum() + luck.sum())
    # Only its sum is known well. A unit that keeps the baseline or has a clear winner has none.
    # Nor has one whose loss is known, however much its constraints leave in doubt.
    shares = errors * widening * ~kept * (standing.tied | (luck > 0) if standing.comparison else 1)
    bias, overstated = _shared_out(_material(optimism, total.mcse), shares), 0.0
    if scorer.problem.baseline is not None:
        gaps = differences(theirs[..., None], series)[..., 0]
        gain = _summed(gaps, overall, -drift, jump) if gaps.any() else Estimate(0.0, 0.0, True)
        most = min(LARGEST_BIAS * np.sqrt(point.size) * gain.mcse, gain.value)
        overstated = _material(min(optimism, most), gain.mcse) * bool(shares.any())
        gain = replace(gain, value=gain.value - overstated)
    tied = standing.tied | is_other
    return Solution(
        action=action,
        units=units,
        value=average(series) + bias,
        mcse=mcse,
        total=replace(total, value=total.value + float(bias.sum())),
        tied=_tied_items(space, standing) if _is_one_item(space, units) else units.wrap(tied),
        optimum=proposal.optimum,
        method=proposal.method,
        checks=[
            standing.tails,
            *levels.checks,
            checks.check_mixing(series),
            *_check_weights(scorer.problem.weights),
            *(
                []
                if scorer.goal is None
                else checks.check_combining(scorer.goal, proposal.point, mcse)
            ),
        ],
        point=point,
        is_corrected=bool(bias.any() or overstated),
        table=standing.table.assign(proposal.columns),
        action_mcse=None if standing.spread is None else scorer.labelled(space, standing.spread),
        as_good=_as_good(space, standing.ends),
        prices=levels.prices,
        bound=proposal.bound,
        gap=None if proposal.bound is None else _gap(total.value, proposal.bound),
        gain=gain,
        kept_baseline=bool((kept & tied).any()),
        facts={k: Estimate(float(average(s)), float(error(s))) for k, s in proposal.facts.items()},
    )


def evaluate(scorer: Scorer, action: Any, solution: Solution) -> tuple[Array, Array, Array, Array]:
    """For each unit: an action's score and error, and its regret and the error of that."""
    theirs, ours = scorer.series(action), scorer.series(solution.action)
    gaps = differences(theirs[..., None], ours)[..., 0]
    is_same = ~gaps.any(axis=(0, 1))
    return (
        np.where(is_same, solution.value, average(theirs)),
        np.where(is_same, solution.mcse, _error(theirs)),
        average(gaps),
        np.where(is_same, 0.0, np.maximum(error(gaps), scorer.switching_error(solution.point))),
    )


def _levels(
    scorer: Scorer, proposal: Proposal, standing: Standing, baseline: Any
) -> feasibility.Levels:
    """The constraints at the proposal, or at the action with the `baseline` that is kept."""
    space, point, table = proposal.space, proposal.point, proposal.table
    prices = [
        replace(price, mcse=float(spread))
        for price, spread in zip(proposal.prices, standing.price_errors, strict=False)
    ]
    if scorer.limits and baseline is not None:
        point = scorer.point_of(space, baseline)
    is_smooth = isinstance(space, Box) or (table is not None and table.is_joint)
    batches = replace(scorer.batches, count=standing.series.shape[1])
    return feasibility.levels_at(
        scorer.limits, prices, point, standing.doubtful, scorer.units.dims, batches, is_smooth
    )


def _check_weights(weights: Array | None) -> list[Check]:
    if weights is None:
        return []
    size = effective_draws(weights)
    detail, index = f"as good as {size:,.0f} equal ones", weights_index(weights)
    if index > 0.5:
        detail += f", but heavy-tailed (Pareto index {index:.2f}), so the errors were widened"
    return [Check("Weights", size >= FEW_EFFECTIVE_DRAWS and index < MAX_TAIL_INDEX, detail)]


def _gap(total: float, bound: float) -> float:
    return total - bound if total - bound > ROUNDING * abs(total) else 0.0


def _norm(values: Array | float) -> float:
    """Without squares, which would overflow for losses past 1e154."""
    return float(np.hypot.reduce(np.ravel(values), initial=0.0))


def _error(series: Array) -> Array:
    return without_rounding(error(series), average(series))


def _summed(series: Array, widening: float, drift: Array, jump: float) -> Estimate:
    """The error holds for the action's own value, and for that of the true optimum."""
    total = series.sum(axis=2)
    mcse = max(np.hypot(_error(total) * widening, jump), _error(total + drift) * widening)
    return Estimate(float(average(total)), float(mcse), in_units=True)


def _unit_errors(series: Array, widening: Array, drift: Array, jump: Array | float) -> Array:
    """The same for each unit. What many units share shows only in their total."""
    errors = np.hypot(_error(series) * widening, jump)
    drift = drift.sum(axis=2, keepdims=True) if series.shape[2] == 1 else drift[..., :-1]
    return np.maximum(errors, _error(series + drift) * widening) if drift.any() else errors


def _is_one_item(space: Any, units: Layout) -> bool:
    return isinstance(space, Choices) and not units.dims


def _tied_items(choices: Any, standing: Standing) -> tuple[Any, ...]:
    return tuple(choices.items[i] for i in np.flatnonzero(standing.table["tied"]))


def _as_good(space: Any, ends: Array | None) -> xr.DataArray | None:
    if ends is None:
        return None
    return space.layout.array(ends, ("bound",)).assign_coords(bound=["lower", "upper"])


def _weigh_baseline(
    scorer: Scorer, proposal: Proposal, standing: Standing
) -> tuple[Array, np.ndarray, Array]:
    """The baseline's series, the units that keep it as it is as good, and the others' luck."""
    baseline, space, ours = scorer.problem.baseline, proposal.space, standing.series
    if baseline is None:
        return ours, np.zeros(scorer.units.size, bool), np.zeros(1)
    is_joint = _is_joint(scorer, proposal)
    if isinstance(space, Choices) and proposal.table and standing.comparison and not is_joint:
        positions = scorer.baseline_positions(space)
        is_close, sureness, errors = (
            picked(getattr(standing.comparison, name), positions)
            for name in ("is_close", "sureness", "error")
        )
        luck = _luck_of_leaving(sureness, errors, is_close)
        return (
            (proposal.table.losses or proposal.table.scores).picked(positions),
            is_close,
            luck,
        )
    if isinstance(space, Choices) and proposal.table and not scorer.problem.judges_total:
        theirs = (proposal.table.losses or proposal.table.scores).picked(
            scorer.baseline_positions(space)
        )
    else:
        theirs = scorer.series(baseline, "The baseline", ours.shape[1])
    pair, widening = np.stack([ours, theirs], axis=-1), standing.widening[:, None]
    limit = margin(pair, 1)
    if is_joint:
        pair, widening = pair.sum(axis=2, keepdims=True), widening.max(keepdims=True)
    best, floor = np.zeros(pair.shape[2], int), scorer.switching_error(proposal.point)
    comparison = Scores(pair).compared(best, limit, widening, floor=floor)
    sureness, by_chance = comparison.sureness[:, 1], 0.0
    if is_joint and (paired := comparison.error[0, 1]):
        # Chance alone puts the true optimum this many errors behind the draws' own.
        by_chance = np.clip(standing.optimism.sum() / paired, 0, np.sqrt(proposal.point.size)) / 2
    is_close = (sureness <= by_chance + max(limit, by_chance)) & _is_feasible(
        scorer, proposal, baseline
    )
    luck = _luck_of_leaving(sureness, comparison.error[:, 1], is_close)
    return theirs, np.broadcast_to(is_close, scorer.units.size), luck


def _is_feasible(scorer: Scorer, proposal: Proposal, action: Any) -> np.ndarray:
    """Whether an action keeps to the constraints: for each unit, if each has its own."""
    if not scorer.limits:
        return np.ones(1, bool)
    point = scorer.point_of(proposal.space, action)
    size = 1 if _is_joint(scorer, proposal) else scorer.units.size
    rooms = [
        limit.room(average(limit.series(point[None], scorer.batches))) for limit in scorer.limits
    ]
    return np.all([(room.reshape(size, -1) >= 0).all(axis=1) for room in rooms], axis=0)


def _is_joint(scorer: Scorer, proposal: Proposal) -> bool:
    """Whether a unit can't keep its baseline unless all do."""
    space, table = proposal.space, proposal.table
    if table.is_joint if table is not None else scorer.limits or scorer.problem.judges_total:
        return True
    if isinstance(space, Box):
        region = space.region
        return region.size > 1 and (region.is_coupled or region.size > scorer.units.size)
    return scorer.problem.ready_made is not None and scorer.problem.ready_made.is_joint


def _returned(scorer: Scorer, proposal: Proposal, kept: np.ndarray) -> tuple[np.ndarray, Any]:
    """The point of a `Solution`, and the action, which is the baseline where that is kept."""
    space, point, units = proposal.space, proposal.point, scorer.units
    if isinstance(space, Choices):
        point = np.where(kept, scorer.baseline_positions(space), point) if kept.any() else point
        return point, units.array(space.values[point]) if units.dims else space.items[point[0]]
    if isinstance(space, Box):
        if not kept.any():
            return point, space.one(point)
        baseline = space.point(scorer.problem.baseline, "The baseline")
        return point, space.one(np.where(kept[unit_of(space, units)], baseline, point))
    loss = scorer.problem.ready_made
    assert loss is not None
    action = scorer.labelled(None, point)
    if loss.is_joint:
        action = loss.decode(units.array(point))
        action = action if units.dims else action.item()
    if kept.any():
        baseline = as_ready_made_takes_it(scorer.problem.baseline, units)
        action = action.where(~units.array(kept), baseline) if units.dims else baseline
    return point, action


def _differs_from_baseline(
    scorer: Scorer, proposal: Proposal, standing: Standing, theirs: Array
) -> np.ndarray:
    space = proposal.space
    if isinstance(space, Box) and scorer.problem.baseline is not None:
        differs = space.point(scorer.problem.baseline, "The baseline") != proposal.point
        return np.bincount(unit_of(space, scorer.units), differs) > 0
    if theirs is standing.series:
        return np.zeros(scorer.units.size, bool)
    return differences(theirs[..., None], standing.series).any(axis=(0, 1, 3))


def _with_baseline(
    scorer: Scorer, proposal: Proposal, standing: Standing, theirs: Array, kept: np.ndarray
) -> Standing:
    """The standing of the action that is returned, where that is partly the baseline."""
    standing = replace(standing, series=np.where(kept, theirs, standing.series))
    point, action = _returned(scorer, proposal, kept)
    if standing.comparison is not None:
        return replace(standing, widening=picked(standing.comparison.widening, point))
    if not isinstance(space := proposal.space, Box):
        return standing
    assert standing.ends is not None
    point = space.point(action, "The baseline")
    widening, tails = scorer.check_tails(point, standing.series)
    ends = np.stack([np.minimum(standing.ends[0], point), np.maximum(standing.ends[1], point)])
    return replace(standing, widening=widening, tails=tails, ends=ends)


def _luck_of_leaving(sureness: Array, errors: Array, kept: np.ndarray) -> Array:
    """What each unit adds to the gain by chance of those that clear the margin over the baseline.

    By Stein's lemma that is the sum of their errors times the density of their z-scores there.
    """
    distance = np.abs(sureness - sureness[kept].max(initial=0)).clip(max=6 * BANDWIDTH) / BANDWIDTH
    if kept.all() or not kept.any() or (distance * BANDWIDTH < 1).sum() < FEWEST_NEAR:
        return np.zeros(len(kept))
    density = (distance < 5) * np.exp(-(distance**2) / 2) / (BANDWIDTH * np.sqrt(2 * np.pi))
    return np.nan_to_num(errors, posinf=0) * density * (3 - distance**2) / 2


def _material(optimism: float, mcse: float) -> float:
    return optimism if optimism > MATERIAL_BIAS * mcse else 0.0


def _shared_out(bias: float, errors: Array) -> Array:
    """A bias of the total, in proportion to the units' errors."""
    return (
        errors * min(bias / errors.sum(), LARGEST_BIAS)
        if bias and errors.any()
        else np.zeros(len(errors))
    )
