"""Keep the baseline, for each unit or for all together, unless the proposal is clearly better."""

from dataclasses import replace
from typing import Any

import numpy as np

from pmdecide.decisions.actions import Box, Choices
from pmdecide.decisions.calling import unit_of
from pmdecide.decisions.proposal import (
    Proposal,
)
from pmdecide.decisions.scoring import Scorer, as_ready_made_takes_it
from pmdecide.decisions.selection_bias import luck_of_leaving
from pmdecide.decisions.standing import Standing
from pmdecide.stats.comparison import (
    Scores,
    differences,
    margin,
    picked,
)
from pmdecide.stats.mcse import average
from pmdecide.target import Array


def weigh_baseline(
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
        luck = luck_of_leaving(sureness, errors, is_close)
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
    luck = luck_of_leaving(sureness, comparison.error[:, 1], is_close)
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


def returned(scorer: Scorer, proposal: Proposal, kept: np.ndarray) -> tuple[np.ndarray, Any]:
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


def differs_from_baseline(
    scorer: Scorer, proposal: Proposal, standing: Standing, theirs: Array
) -> np.ndarray:
    space = proposal.space
    if isinstance(space, Box) and scorer.problem.baseline is not None:
        differs = space.point(scorer.problem.baseline, "The baseline") != proposal.point
        return np.bincount(unit_of(space, scorer.units), differs) > 0
    if theirs is standing.series:
        return np.zeros(scorer.units.size, bool)
    return differences(theirs[..., None], standing.series).any(axis=(0, 1, 3))


def with_baseline(
    scorer: Scorer, proposal: Proposal, standing: Standing, theirs: Array, kept: np.ndarray
) -> Standing:
    """The standing of the action that is returned, where that is partly the baseline."""
    standing = replace(standing, series=np.where(kept, theirs, standing.series))
    point, action = returned(scorer, proposal, kept)
    if standing.comparison is not None:
        return replace(standing, widening=picked(standing.comparison.widening, point))
    if not isinstance(space := proposal.space, Box):
        return standing
    assert standing.ends is not None
    point = space.point(action, "The baseline")
    widening, tails = scorer.check_tails(point, standing.series)
    ends = np.stack([np.minimum(standing.ends[0], point), np.maximum(standing.ends[1], point)])
    return replace(standing, widening=widening, tails=tails, ends=ends)
