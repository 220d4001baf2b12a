"""The one judge: score a proposed action on the draws, and derive all that is reported of it.

In order: the action's score and its tails; its rivals, which give the ties, the range that is as
good and the check of the chains; the baseline; and how much choosing on these draws flatters it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, pairwise
from typing import Any, Literal

import numpy as np
import xarray as xr
from scipy import special

from pmdecide.decisions import checks, feasibility
from pmdecide.decisions.actions import ACTION, Box, Choices
from pmdecide.decisions.calling import unit_of
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.limits import Limit
from pmdecide.decisions.objective import Goal, WorstRegret
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.proposal import (
    FEW_UNITS,
    REPLICAS,
    Price,
    Proposal,
    Replicas,
    Rivals,
    Table,
)
from pmdecide.decisions.sample import Sample
from pmdecide.decisions.weights import effective_draws
from pmdecide.display.content import Check, Estimate
from pmdecide.optimize.allocation import at, exchanges, interpolated
from pmdecide.optimize.lines import PRECISION
from pmdecide.stats.comparison import (
    ROUNDING,
    Comparison,
    Scores,
    differences,
    margin,
    picked,
    range_within,
    without_rounding,
)
from pmdecide.stats.mcse import Batches, average, error, replicates, section_error
from pmdecide.target import Array
from pmdecide.wording import plain

FEW_EFFECTIVE_DRAWS = 100

CONTENDING = 6
"""A point that is worse by more errors than this never wins on resampled draws."""

MATERIAL_BIAS = 0.5
"""In standard errors. A smaller bias leaves 92% coverage, and is less than its estimate's noise."""

LARGEST_BIAS = 3
"""In standard errors: about what the best of a thousand equal actions gains by chance."""

ROUNDED_BREACH = 1e-3
"""In standard errors. A search that follows a bound may pass it by this much."""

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
    gain: Estimate | None
    kept_baseline: bool
    facts: Mapping[str, Estimate]


@dataclass(frozen=True, eq=False, kw_only=True)
class _Standing:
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


@dataclass(frozen=True, eq=False)
class Judge:
    """`goal` is None where a ready-made loss solved itself."""

    problem: Problem
    goal: Goal | None
    limits: Sequence[Limit] = ()

    @property
    def sample(self) -> Sample:
        return self.problem.sample if self.goal is None else self.goal.sample

    @property
    def units(self) -> Layout:
        return self.problem.units if self.goal is None else self.goal.units

    @property
    def batches(self) -> Batches:
        return self.sample.batches(self.units.size)

    def series(self, action: Any, what: str = "The action", count: int = 0) -> Array:
        """Any action's score, shaped (chain, batch, unit), with `count` batches if given."""
        goal, units = self.goal, self.problem.units
        batches = replace(self.batches, count=count) if count else self.batches
        if goal is not None and isinstance(goal.space, Box):
            return goal.series(goal.space.point(action, what)[None], batches)[..., 0]
        if goal is None:
            items, positions = [as_ready_made_takes_it(action, units)], np.zeros(units.size, int)
        else:
            items, positions = distinct(action, units)
        choices = Choices(items)
        parts = self.problem.objectives(choices)
        (listed, *_) = parts.values()
        goal = replace(goal, candidates=parts) if isinstance(goal, WorstRegret) else listed
        if self.problem.judges_total:
            return goal.series(positions[None], batches)[..., 0]
        return picked(goal.series(choices.points, batches), positions)

    def evaluate(self, action: Any, solution: Solution) -> tuple[Array, Array, Array, Array]:
        """For each unit: an action's score and error, and its regret and the error of that."""
        theirs, ours = self.series(action), self.series(solution.action)
        gaps = differences(theirs[..., None], ours)[..., 0]
        is_same = ~gaps.any(axis=(0, 1))
        return (
            np.where(is_same, solution.value, average(theirs)),
            np.where(is_same, solution.mcse, _error(theirs)),
            average(gaps),
            np.where(is_same, 0.0, np.maximum(error(gaps), self._switching_error(solution.point))),
        )

    def assess(self, proposal: Proposal) -> Solution:
        space, units = proposal.space, self.units
        standing = self._standing(proposal)
        theirs, kept, luck = self._weigh_baseline(proposal, standing)
        point, action = self._returned(proposal, kept)
        is_other = kept & self._differs_from_baseline(proposal, standing, theirs)
        if is_other.any():
            standing = self._with_baseline(proposal, standing, theirs, kept)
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
        shares = mcse * ~kept * (standing.tied | (luck > 0) if standing.comparison else 1)
        bias, overstated = _shared_out(_material(optimism, total.mcse), shares), 0.0
        if self.problem.baseline is not None:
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
            action_mcse=None if standing.spread is None else self._wrap(space, standing.spread),
            as_good=_as_good(space, standing.ends),
            prices=levels.prices,
            bound=proposal.bound,
            gain=gain,
            kept_baseline=bool((kept & tied).any()),
            facts={
                k: Estimate(float(average(s)), float(error(s))) for k, s in proposal.facts.items()
            },
        )

    def _levels(self, proposal: Proposal, standing: _Standing, baseline: Any) -> feasibility.Levels:
        """The constraints at the proposal, or at the action with the `baseline` that is kept."""
        space, point, table = proposal.space, proposal.point, proposal.table
        prices = [
            replace(price, mcse=float(spread))
            for price, spread in zip(proposal.prices, standing.price_errors, strict=False)
        ]
        if self.limits and baseline is not None:
            point = self._point(space, baseline)
        is_smooth = isinstance(space, Box) or (table is not None and table.is_joint)
        batches = replace(self.batches, count=standing.series.shape[1])
        return feasibility.levels_at(
            self.limits, prices, point, standing.doubtful, self.units.dims, batches, is_smooth
        )

    def _standing(self, proposal: Proposal) -> _Standing:
        space, table = proposal.space, proposal.table
        if isinstance(space, Choices) and table is not None:
            return self._with_doubts(proposal, self._among_items(space, table))
        if not isinstance(space, Box) or self.goal is None:
            return self._by_equation(proposal)
        # Whatever a search believes of its point, the point is scored afresh.
        series = self.goal.series(proposal.point[None], self.batches)[..., 0]
        widening, tails = self._check_tails(proposal.point, series)
        alone = _Standing(
            series=series, widening=widening, tails=tails, tied=np.zeros(len(widening), bool)
        )
        if table is not None:
            found = self._along_lines(space, proposal, table, alone)
            return self._by_unit(space, self._with_doubts(proposal, found))
        assert proposal.rivals is not None
        assert proposal.replicas is not None
        return self._among_vectors(space, proposal, proposal.rivals, proposal.replicas, alone)

    def _with_doubts(self, proposal: Proposal, standing: _Standing) -> _Standing:
        """Take in the options that may be the best feasible one, for all that the draws show."""
        table, replicas = proposal.table, proposal.replicas
        assert table is not None
        if table.losses is None or table.breach is None or replicas is None:
            return standing
        points, losses, best = table.points, table.losses.means(), table.best
        standing = replace(standing, price_errors=_price_errors(replicas, proposal.prices))
        is_whole = not isinstance(proposal.space, Box) or proposal.space.region.integer
        if table.is_joint:
            if not is_whole or len(points) > FEW_UNITS:
                return standing
            plans = np.unique(replicas.points, axis=0).astype(proposal.point.dtype)
            places = np.abs(points - plans[..., None]).argmin(axis=2)
            totals = np.r_[picked(losses, best).sum(), at(losses, places).sum(axis=1)]
            plans = np.vstack([proposal.point, plans])
            among = feasibility.contenders(
                totals[None], feasibility.breaches(self.limits, plans, self.batches)[None]
            )[0]
            jump = feasibility.reach(totals, totals[0], among) / np.sqrt(len(points))
            is_moved = (plans[among] != proposal.point).any(axis=0)
            return replace(
                standing,
                jump=np.full(len(points), jump),
                tied=standing.tied | is_moved,
                doubtful=plans[among],
            )
        among = feasibility.contenders(losses, table.breach)
        among &= np.isfinite(np.where(among, table.breach, -np.inf).max(axis=1, keepdims=True))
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
            return replace(
                standing, table=standing.table.assign(tied=standing.table["tied"] | is_tied)
            )
        spread = np.maximum(standing.spread, feasibility.reach(points, own, among) * is_whole)
        return replace(
            standing,
            spread=spread,
            ends=np.stack(
                [np.minimum(standing.ends[0], ends[0]), np.maximum(standing.ends[1], ends[1])]
            ),
        )

    def _by_unit(self, box: Box, standing: _Standing) -> _Standing:
        """The standing of the units, from that of the components that their loss was a sum of."""
        if box.region.size == self.units.size:
            return standing
        unit, size = unit_of(box, self.units), box.region.size
        return replace(
            standing,
            tied=np.bincount(unit, standing.tied) > 0,
            optimism=np.bincount(unit, np.broadcast_to(standing.optimism, size)),
            jump=np.sqrt(np.bincount(unit, np.broadcast_to(standing.jump, size) ** 2)),
            table=xr.Dataset(),
        )

    def _among_items(self, choices: Choices, table: Table) -> _Standing:
        scores, best, units = table.scores, table.best, self.units
        if self.goal is None or table.losses is not None:
            widening, tails = self._check_tails(best, scores.picked(best))
            widening = np.broadcast_to(widening[:, None], table.points.shape)
        else:
            widening, tails = checks.check_tails(self.goal, choices.points, scores.series, best)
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
            "loss": means,
            "mcse": without_rounding(losses.errors(), means) * widening,
            "regret": comparison.regret.clip(min=0),
            "regret_mcse": comparison.error,
            "tied": comparison.is_close & is_tie[:, None],
        }
        if self.problem.baseline is not None:
            rises, errors = losses.against(self.baseline_positions(choices))
            columns["gain"] = np.nan_to_num(-rises, posinf=np.inf, neginf=-np.inf)
            columns["gain_mcse"] = errors * widening
        # A steady action that edges out a noisy one owes little of its own score to luck.
        paired = np.where(comparison.is_close, comparison.error, 0).max(axis=1)
        own = np.sqrt(2) * error(scores.picked(best))
        share = np.divide(own, paired, out=np.ones_like(own), where=own < paired) ** 2
        return _Standing(
            series=scores.picked(best),
            widening=picked(widening, best),
            tails=tails,
            tied=is_tie,
            optimism=_cross_fitted_optimism(table, share=1.0) * share,
            comparison=comparison,
            table=_dataset(units, ACTION, columns).assign_coords({ACTION: choices.index}),
        )

    def _along_lines(
        self, box: Box, proposal: Proposal, table: Table, alone: _Standing
    ) -> _Standing:
        region, point, points, best = box.region, proposal.point, table.points, table.best
        series, own = table.scores.series, table.scores.picked(best)
        gaps = differences(series, own)
        limit, floor = margin(series, 1), self._switching_error(point)
        scores, widening = Scores(gaps), alone.widening[unit_of(box, self.units), None]
        comparison = scores.compared(best, limit, widening, own, floor)
        replicas = proposal.replicas or table.choose(self._resampled(table, gaps, comparison))
        resolution = _resolution(points, point, gaps, own)
        spread = _action_error(replicas, point, resolution)
        curve = {"tried": points, "loss": (table.losses or table.scores).means()}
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
        ends = range_within(points, ratio)
        low, high = (np.where(np.abs(end - point) > resolution, end, point) for end in ends)
        if table.is_joint:
            # At its price a unit may not care where it is, but what the units share holds it there.
            near, far = (
                np.outer([-k, k], spread) + point
                for k in (feasibility.DOUBT, 2 * feasibility.DOUBT)
            )
            low, high = np.clip(low, far[0], near[0]), np.clip(high, near[1], far[1])
            low, high = low.clip(min=region.lower), high.clip(max=region.upper)
        if region.integer:
            low, high = np.ceil(low - 1e-9) + 0.0, np.floor(high + 1e-9)
        return replace(
            alone,
            tied=high > low
            if region.integer
            else _has_other_optima(points, ratio, best, spread) & (not table.is_joint),
            optimism=_cross_fitted_optimism(table, share=1.0 if region.integer else 2 / 3),
            spread=spread,
            ends=np.stack([low, high]),
            price_errors=_price_errors(replicas, proposal.prices),
            table=_dataset(box.layout, "point", curve),
        )

    def _resampled(self, table: Table, gaps: Array, comparison: Comparison) -> Array:
        """Copies of the mean losses, with as much noise as their errors say they have."""
        if isinstance(self.goal, WorstRegret):
            # The optimum often lies where two regrets cross, and moves with the noise in both.
            batches = replace(self.batches, count=gaps.shape[1])
            each = self.goal.each_series(table.points.T, batches, strict=False)
            return np.stack([replicates(candidate, REPLICAS) for candidate in each]).max(axis=0)
        mean, errors = comparison.regret, comparison.error
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            noise = np.nan_to_num(replicates(gaps, REPLICAS) - mean)
            ratio = errors / np.sqrt((noise**2).mean(axis=0))
            ratio[comparison.sureness > CONTENDING] = np.nan
            scale = np.ma.median(np.ma.masked_invalid(ratio), axis=1).filled(1.0)
            # A few ruinous draws give a point a huge error, but no such chance of being the best.
            share = np.nan_to_num(mean / errors / comparison.sureness, nan=1).clip(0, 1)
            noisy = mean + noise * scale[:, None] * np.where(mean > 0, share, 1)
        is_proposed = table.points == at(table.points, table.best)[:, None]
        return noisy + np.where(is_proposed, 0, 1e-300)  # Among equals, the proposal wins.

    def _among_vectors(
        self, box: Box, proposal: Proposal, rivals: Rivals, replicas: Replicas, alone: _Standing
    ) -> _Standing:
        assert self.goal is not None
        point, count, is_whole = proposal.point, len(replicas.points), box.region.integer
        points = np.vstack([point, replicas.points, rivals.optima, rivals.nearby])
        batches = self.sample.batches(self.units.size * len(points))
        series = self.goal.series(points, batches, strict=False).sum(axis=2, keepdims=True)
        losses, breach = average(series)[0], feasibility.breaches(self.limits, points, batches)
        breach = np.where(box.region.allows(points) if is_whole else True, breach, np.inf)
        # A section has constraints of its own, so its optimum is compared at their prices.
        priced = average(
            feasibility.charges(self.limits, proposal.prices, points[: 1 + count], batches)
        )
        regrets = losses[1 : 1 + count] + priced[1:] - losses[0] - priced[0]
        is_rival = (breach <= (0 if is_whole else ROUNDED_BREACH)) | (points == point).all(axis=1)
        scores = Scores(np.where(is_rival, series, np.inf))
        best, limit = np.zeros(1, int), margin(scores.series, 1)
        floor = self._switching_error(point)
        comparison = scores.compared(best, limit, alone.widening.max(keepdims=True), floor=floor)
        checks.refuse_other_preferences(scores, best, lambda *_: "another action", box.region.size)
        is_close, moves = comparison.is_close[0], points - point
        among = feasibility.contenders(losses[None], breach[None])[0]
        among &= is_whole & np.isfinite(breach[among].max(initial=-np.inf))
        # Sections understate a jump to another optimum, which fresh draws make with this chance.
        chance = special.ndtr(-comparison.sureness[0]) * (comparison.error[0] > 0)
        jumps = np.sqrt(chance[is_close, None]) * np.abs(moves[is_close])
        optima = (
            slice(None) if box.region.integer else slice(1 + count, 1 + count + len(rivals.optima))
        )
        is_tied = (moves[optima][(is_close | among)[optima]] != 0).any(axis=0)
        # A section's optimum loses on all the draws as many times more as there are sections.
        optimism = 2 * np.median(regrets) / max(count - 1, 1)
        spread = np.maximum(_action_error(replicas, point, 0.0), jumps.max(axis=0))
        spread = np.maximum(spread, feasibility.reach(points.T, point, among))
        as_good = points[is_close | among]
        if not is_whole and not all(limit.is_known for limit in self.limits):
            as_good = np.vstack(
                [as_good, box.region.clip(point + np.outer([-1, 1], feasibility.DOUBT * spread))]
            )
        return replace(
            alone,
            tied=np.bincount(unit_of(box, self.units), is_tied) > 0,
            optimism=np.full(self.units.size, np.nan_to_num(optimism, posinf=0) / self.units.size),
            spread=spread,
            ends=np.stack([as_good.min(axis=0), as_good.max(axis=0)]),
            jump=np.full(
                self.units.size,
                feasibility.reach(losses, losses[0], among) / np.sqrt(self.units.size),
            ),
            doubtful=points[among],
            price_errors=_price_errors(replicas, proposal.prices),
        )

    def _by_equation(self, proposal: Proposal) -> _Standing:
        equation, series, loss = proposal.equation, proposal.series, self.problem.ready_made
        assert equation is not None
        assert series is not None
        assert loss is not None
        widening, tails = self._check_tails(proposal.point, series)
        other = "verdict on" if loss.is_joint else "value of"
        checks.refuse_dissent(
            equation.pulls,
            lambda i: f"another {other} {loss.subject}{self.units.where(equation.units[i])}",
            compared=self.units.size,
            either_way=True,
        )
        spread, tied = equation.action_error, np.zeros(self.units.size, bool)
        if spread is not None and equation.feels_tail:
            spread = spread * widening
        if proposal.replicas is not None:
            tied = (proposal.replicas.points != proposal.point).mean(axis=0) > 0.03
        return _Standing(series=series, widening=widening, tails=tails, tied=tied, spread=spread)

    def _check_tails(self, point: np.ndarray, series: Array) -> tuple[Array, Check]:
        if self.goal is None:
            loss = self.problem.ready_made
            assert loss is not None
            return checks.check_ready_made_tails(loss, self.sample, self.units, point, series)
        first = np.zeros(self.units.size, int)
        widening, tails = checks.check_tails(self.goal, point[None], series[..., None], first)
        return widening[:, 0], tails

    def _switching_error(self, point: np.ndarray) -> Array | float:
        goal = self.goal
        if isinstance(goal, WorstRegret) and isinstance(goal.space, Box):
            return goal.switching_error(point, self.batches)
        return 0.0

    def _check_weights(self) -> list[Check]:
        if self.problem.weights is None:
            return []
        size = effective_draws(self.problem.weights)
        return [Check("Weights", size >= FEW_EFFECTIVE_DRAWS, f"as good as {size:,.0f} equal ones")]

    def _weigh_baseline(
        self, proposal: Proposal, standing: _Standing
    ) -> tuple[Array, np.ndarray, Array]:
        """The baseline's series, the units that keep it as it is as good, and the others' luck."""
        baseline, space, ours = self.problem.baseline, proposal.space, standing.series
        if baseline is None:
            return ours, np.zeros(self.units.size, bool), np.zeros(1)
        is_joint = self._is_joint(proposal)
        if isinstance(space, Choices) and proposal.table and standing.comparison and not is_joint:
            positions = self.baseline_positions(space)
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
        if isinstance(space, Choices) and proposal.table and not self.problem.judges_total:
            theirs = (proposal.table.losses or proposal.table.scores).picked(
                self.baseline_positions(space)
            )
        else:
            theirs = self.series(baseline, "The baseline", ours.shape[1])
        pair, widening = np.stack([ours, theirs], axis=-1), standing.widening[:, None]
        limit = margin(pair, 1)
        if is_joint:
            pair, widening = pair.sum(axis=2, keepdims=True), widening.max(keepdims=True)
        best, floor = np.zeros(pair.shape[2], int), self._switching_error(proposal.point)
        comparison = Scores(pair).compared(best, limit, widening, floor=floor)
        sureness, by_chance = comparison.sureness[:, 1], 0.0
        if is_joint and (paired := comparison.error[0, 1]):
            # Chance alone puts the true optimum this many errors behind the draws' own.
            by_chance = (
                np.clip(standing.optimism.sum() / paired, 0, np.sqrt(proposal.point.size)) / 2
            )
        is_close = (sureness <= by_chance + max(limit, by_chance)) & self._is_feasible(
            proposal, baseline
        )
        luck = _luck_of_leaving(sureness, comparison.error[:, 1], is_close)
        return theirs, np.broadcast_to(is_close, self.units.size), luck

    def _is_feasible(self, proposal: Proposal, action: Any) -> np.ndarray:
        """Whether an action keeps to the constraints: for each unit, if each has its own."""
        if not self.limits:
            return np.ones(1, bool)
        point = self._point(proposal.space, action)
        size = 1 if self._is_joint(proposal) else self.units.size
        rooms = [
            limit.room(average(limit.series(point[None], self.batches))) for limit in self.limits
        ]
        return np.all([(room.reshape(size, -1) >= 0).all(axis=1) for room in rooms], axis=0)

    def _is_joint(self, proposal: Proposal) -> bool:
        """Whether a unit can't keep its baseline unless all do."""
        space, table = proposal.space, proposal.table
        if table.is_joint if table is not None else self.limits or self.problem.judges_total:
            return True
        if isinstance(space, Box):
            region = space.region
            return region.size > 1 and (region.is_coupled or region.size > self.units.size)
        return self.problem.ready_made is not None and self.problem.ready_made.is_joint

    def baseline_positions(self, choices: Choices) -> np.ndarray:
        return self._point(choices, self.problem.baseline)

    def _point(self, space: Any, action: Any) -> np.ndarray:
        """Of the baseline, or of an action that keeps it for some units."""
        if isinstance(space, Box):
            return space.point(action, "The baseline")
        items, positions = distinct(action, self.units)
        if self.goal is None:  # A test also takes whether to reject.
            items = [space.items[int(item)] if item in (0, 1) else item for item in items]
        return np.array([space.position(item, "The baseline") for item in items])[positions]

    def _returned(self, proposal: Proposal, kept: np.ndarray) -> tuple[np.ndarray, Any]:
        """The point of a `Solution`, and the action, which is the baseline where that is kept."""
        space, point, units = proposal.space, proposal.point, self.units
        if isinstance(space, Choices):
            point = np.where(kept, self.baseline_positions(space), point) if kept.any() else point
            return point, units.array(space.values[point]) if units.dims else space.items[point[0]]
        if isinstance(space, Box):
            if not kept.any():
                return point, space.one(point)
            baseline = space.point(self.problem.baseline, "The baseline")
            return point, space.one(np.where(kept[unit_of(space, units)], baseline, point))
        loss = self.problem.ready_made
        assert loss is not None
        action = self._wrap(None, point)
        if loss.is_joint:
            action = loss.decode(units.array(point))
            action = action if units.dims else action.item()
        if kept.any():
            baseline = as_ready_made_takes_it(self.problem.baseline, units)
            action = action.where(~units.array(kept), baseline) if units.dims else baseline
        return point, action

    def _differs_from_baseline(
        self, proposal: Proposal, standing: _Standing, theirs: Array
    ) -> np.ndarray:
        space = proposal.space
        if isinstance(space, Box) and self.problem.baseline is not None:
            differs = space.point(self.problem.baseline, "The baseline") != proposal.point
            return np.bincount(unit_of(space, self.units), differs) > 0
        if theirs is standing.series:
            return np.zeros(self.units.size, bool)
        return differences(theirs[..., None], standing.series).any(axis=(0, 1, 3))

    def _with_baseline(
        self, proposal: Proposal, standing: _Standing, theirs: Array, kept: np.ndarray
    ) -> _Standing:
        """The standing of the action that is returned, where that is partly the baseline."""
        standing = replace(standing, series=np.where(kept, theirs, standing.series))
        point, action = self._returned(proposal, kept)
        if standing.comparison is not None:
            return replace(standing, widening=picked(standing.comparison.widening, point))
        if not isinstance(space := proposal.space, Box):
            return standing
        assert standing.ends is not None
        point = space.point(action, "The baseline")
        widening, tails = self._check_tails(point, standing.series)
        ends = np.stack([np.minimum(standing.ends[0], point), np.maximum(standing.ends[1], point)])
        return replace(standing, widening=widening, tails=tails, ends=ends)

    def _wrap(self, space: Any, flat: Array) -> Any:
        """Numbers with the labels of the action."""
        loss = self.problem.ready_made
        if loss is not None and loss.part_dim:
            parts = self.units.array(flat, (loss.part_dim,))
            return loss.decode(parts.transpose(..., loss.part_dim))
        return (space.layout if isinstance(space, Box) else self.units).wrap(flat)


def as_ready_made_takes_it(action: Any, units: Layout) -> Any:
    if isinstance(action, xr.DataArray):
        return units.ordered(action, "the action")
    return units.wrap(units.flat(action, "the action")) if units.dims else action


def distinct(action: Any, units: Layout) -> tuple[list[Any], np.ndarray]:
    """The items of a list that the units take, and each unit's position among them."""
    if not units.dims or not (isinstance(action, xr.DataArray | dict) or hasattr(action, "iloc")):
        return [plain(action)], np.zeros(units.size, int)
    places: dict[Any, int] = {}
    positions = [places.setdefault(plain(a), len(places)) for a in units.flat(action, "the action")]
    return list(places), np.array(positions)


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


def _unless_forced(table: Table) -> Scores:
    """The scores, but for options that would be better if only the units did not share a bound."""
    if not table.is_joint:
        return table.scores
    means = table.scores.means()
    return Scores(np.where(means < picked(means, table.best)[:, None], np.inf, table.scores.series))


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


def _resolution(points: Array, point: Array, gaps: Array, own: Array) -> Array:
    """How far each unit must move before more than rounding shows in the loss."""
    distance = np.abs(points - point[:, None])
    is_slight = np.abs(gaps).max(axis=(0, 1)) <= 1e3 * ROUNDING * np.abs(average(own)).sum()
    is_near = distance <= PRECISION * np.ptp(points, axis=1, keepdims=True)
    return np.where(is_slight & is_near, distance, 0).max(axis=1)


def _action_error(replicas: Replicas, point: Array, resolution: Array | float) -> Array:
    moves = replicas.points - point
    spread = section_error(moves) if replicas.are_sections else np.sqrt((moves**2).mean(axis=0))
    # A search of vectors stops further from its optimum than one along a line.
    dust = (100 if replicas.are_sections else 1) * PRECISION * np.abs(point)
    return np.where(spread > np.maximum(resolution, dust), spread, 0.0)


def _price_errors(replicas: Replicas, own: Sequence[Price]) -> Array:
    """A constraint that only just fails to bind may have the price that it has where it does."""
    prices = replicas.prices
    assert prices is not None
    if not own:
        return np.zeros(0)
    centred, count = prices - prices.mean(axis=0), (prices > 0).sum(axis=0)
    errors = section_error(centred) if replicas.are_sections else prices.std(axis=0)
    # What is two errors off for all the draws is fewer for a section.
    doubt = feasibility.DOUBT / (np.sqrt(len(prices)) if replicas.are_sections else 1)
    may_bind = count >= len(prices) * special.ndtr(-doubt)
    jump = may_bind * prices.clip(min=0).sum(axis=0) / count.clip(min=1) / feasibility.DOUBT
    return np.where([price.binding for price in own], errors, jump)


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


def _is_one_item(space: Any, units: Layout) -> bool:
    return isinstance(space, Choices) and not units.dims


def _tied_items(choices: Any, standing: _Standing) -> tuple[Any, ...]:
    return tuple(choices.items[i] for i in np.flatnonzero(standing.table["tied"]))


def _as_good(space: Any, ends: Array | None) -> xr.DataArray | None:
    if ends is None:
        return None
    return space.layout.array(ends, ("bound",)).assign_coords(bound=["lower", "upper"])


def _dataset(layout: Layout, dim: str, columns: Mapping[str, np.ndarray]) -> xr.Dataset:
    dims = (*layout.dims, dim)
    variables = {name: (dims, v.reshape(*layout.shape, -1)) for name, v in columns.items()}
    return xr.Dataset(variables, layout.coords)
