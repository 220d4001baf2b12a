"""The one judge: score a proposed action on the draws, and derive all that is reported of it.

In order: the action's score and its tails; its rivals, which give the ties, the range that is as
good and the check of the chains; the baseline; and how much choosing on these draws flatters it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from pmdecide.decisions import checks, feasibility
from pmdecide.decisions.actions import Box, Choices
from pmdecide.decisions.baseline import (
    differs_from_baseline,
    returned,
    weigh_baseline,
    with_baseline,
)
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.proposal import (
    Price,
    Proposal,
)
from pmdecide.decisions.scoring import Scorer
from pmdecide.decisions.selection_bias import (
    LARGEST_BIAS,
    material,
    shared_out,
)
from pmdecide.decisions.standing import Standing, standing_of
from pmdecide.display.content import Check, Estimate
from pmdecide.inference.weights import effective_draws
from pmdecide.stats.comparison import (
    ROUNDING,
    differences,
    without_rounding,
)
from pmdecide.stats.mcse import average, error
from pmdecide.target import Array

FEW_EFFECTIVE_DRAWS = 100
"""With weights that leave fewer, an error is itself too rough to go by."""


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
        The variables "loss" and "mcse" and others, for each action that is worth showing.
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


@dataclass(frozen=True, eq=False)
class Judge(Scorer):
    def evaluate(self, action: Any, solution: Solution) -> tuple[Array, Array, Array, Array]:
        """For each unit: an action's score and error, and its regret and the error of that."""
        theirs, ours = self.series(action), self.series(solution.action)
        gaps = differences(theirs[..., None], ours)[..., 0]
        is_same = ~gaps.any(axis=(0, 1))
        return (
            np.where(is_same, solution.value, average(theirs)),
            np.where(is_same, solution.mcse, _error(theirs)),
            average(gaps),
            np.where(is_same, 0.0, np.maximum(error(gaps), self.switching_error(solution.point))),
        )

    def assess(self, proposal: Proposal) -> Solution:
        space, units = proposal.space, self.units
        standing = standing_of(self, proposal)
        theirs, kept, luck = weigh_baseline(self, proposal, standing)
        point, action = returned(self, proposal, kept)
        is_other = kept & differs_from_baseline(self, proposal, standing, theirs)
        if is_other.any():
            standing = with_baseline(self, proposal, standing, theirs, kept)
        series, widening = standing.series, standing.widening
        errors = _error(series)
        overall = float(np.linalg.norm(errors * widening) / (np.linalg.norm(errors) or 1) or 1)
        levels = self._levels(proposal, standing, action if kept.any() else None)
        mcse, gain = _unit_errors(series, widening, levels.drift, standing.jump), None
        # Stein's estimate of the luck has an error of its own, which is its norm.
        jump = float(np.hypot(np.linalg.norm(standing.jump), np.linalg.norm(luck)))
        drift = levels.drift.sum(axis=2)
        total = _summed(series, overall, drift, jump)
        optimism = float((standing.optimism * ~kept).sum() + luck.sum())
        # Only its sum is known well. A unit that keeps the baseline or has a clear winner has none.
        # Nor has one whose loss is known, however much its constraints leave in doubt.
        shares = (
            errors * widening * ~kept * (standing.tied | (luck > 0) if standing.comparison else 1)
        )
        bias, overstated = shared_out(material(optimism, total.mcse), shares), 0.0
        if self.problem.baseline is not None:
            gaps = differences(theirs[..., None], series)[..., 0]
            gain = _summed(gaps, overall, -drift, jump) if gaps.any() else Estimate(0.0, 0.0, True)
            most = min(LARGEST_BIAS * np.sqrt(point.size) * gain.mcse, gain.value)
            overstated = material(min(optimism, most), gain.mcse) * bool(shares.any())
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
                *self._check_weights(),
                *(
                    []
                    if self.goal is None
                    else checks.check_combining(self.goal, proposal.point, mcse)
                ),
            ],
            point=point,
            is_corrected=bool(bias.any() or overstated),
            table=standing.table.assign(proposal.columns),
            action_mcse=None if standing.spread is None else self.labelled(space, standing.spread),
            as_good=_as_good(space, standing.ends),
            prices=levels.prices,
            bound=proposal.bound,
            gap=None if proposal.bound is None else _gap(total.value, proposal.bound),
            gain=gain,
            kept_baseline=bool((kept & tied).any()),
            facts={
                k: Estimate(float(average(s)), float(error(s))) for k, s in proposal.facts.items()
            },
        )

    def _levels(self, proposal: Proposal, standing: Standing, baseline: Any) -> feasibility.Levels:
        """The constraints at the proposal, or at the action with the `baseline` that is kept."""
        space, point, table = proposal.space, proposal.point, proposal.table
        prices = [
            replace(price, mcse=float(spread))
            for price, spread in zip(proposal.prices, standing.price_errors, strict=False)
        ]
        if self.limits and baseline is not None:
            point = self.point_of(space, baseline)
        is_smooth = isinstance(space, Box) or (table is not None and table.is_joint)
        batches = replace(self.batches, count=standing.series.shape[1])
        return feasibility.levels_at(
            self.limits, prices, point, standing.doubtful, self.units.dims, batches, is_smooth
        )

    def _check_weights(self) -> list[Check]:
        if self.problem.weights is None:
            return []
        size = effective_draws(self.problem.weights)
        return [Check("Weights", size >= FEW_EFFECTIVE_DRAWS, f"as good as {size:,.0f} equal ones")]


def _gap(total: float, bound: float) -> float:
    return total - bound if total - bound > ROUNDING * abs(total) else 0.0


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
