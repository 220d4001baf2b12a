"""How far an action and its prices may be from the true optimum's.

Replicas give the error. It is widened to reach the distant or barely infeasible points that the
draws can't rule out, which replicas seldom visit.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from pmdecide.decisions.assessment import feasibility
from pmdecide.decisions.assessment.scorer import Scorer
from pmdecide.decisions.formulation.limits import DOUBT
from pmdecide.decisions.formulation.objective import WorstRegret
from pmdecide.decisions.inputs.actions import Box
from pmdecide.decisions.solvers.proposal import (
    FEW_UNITS,
    REPLICAS,
    Price,
    Proposal,
    Replicas,
    Table,
)
from pmdecide.optimize.allocation import at
from pmdecide.optimize.constrained import WIDE, Region
from pmdecide.optimize.lines import PRECISION
from pmdecide.stats.comparison import ROUNDING, Comparison, Scores, picked
from pmdecide.stats.mcse import average, error, replicates, section_error
from pmdecide.target import Array

CONTENDING = 6
"""A point that is worse by more errors than this never wins on resampled draws."""

REACH = 4
"""In errors: an action that the draws can't rule out by this many lies within as many."""

INWARD = 0.75
"""The share of the way to a rival at which it is tested for being an optimum itself."""

MAGNIFIED = 1.7
"""The largest of 24 normal deviates is about 2.2, which this brings to about `REACH`."""

JUMP_REACH = 3.5
"""In errors. Less than `REACH`, since the far end of a jump has an error of its own."""

MOST_PLANS = 96
"""Neighbours of a plan whose shared constraints are scored, each on all the draws."""

SECTION_DUST = 100
"""A search of vectors stops this much further from its optimum than one along a line."""


def least_error(points: Array, point: Array, evidence: Array) -> Array:
    """The error that takes in every point that may be the true optimum, by its z-score against.

    Replicas seldom reach another optimum, or leave the near end of a flat stretch. So a point that
    is just as good lies within two errors, and one that is barely in doubt within `REACH`. Beside a
    smooth optimum that holds already.
    """
    errors = np.interp(evidence, [0, REACH], [DOUBT, REACH])
    return np.where(evidence <= REACH, np.abs(points - point[:, None]) / errors, 0).max(axis=1)


def slope_score(gaps: Array, share: Array | float, widening: Array | float) -> Array:
    """The z-score of the slope at some rivals, from their `gaps` to points a `share` of the way.

    At the true optimum there is none. In a parabola the slope between them is that much less.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        scores = average(gaps) / (error(gaps) * widening) * 2 / (1 + share)
    return np.nan_to_num(scores)


def against_optimality(
    table: Table, region: Region, scores: Scores, comparison: Comparison, spread: Array
) -> Array:
    """The z-score against each point's being the optimum: of its regret, or else of its slope."""
    moves = table.points - at(table.points, table.best)[:, None]
    evidence = comparison.evidence
    if region.total is not None:
        # Exchanges with different partners show no slope. In a parabola its score is twice this.
        return 2 * evidence
    unit, option = np.nonzero((evidence <= REACH) & (np.abs(moves) > DOUBT * spread[:, None]))
    # The scored point that is next to that share of the way, on the side of the proposal.
    inner = np.array([row.searchsorted(INWARD * row) for row in moves]) - (moves > 0)
    inner = inner[unit, option]
    share = moves[unit, inner] / moves[unit, option]
    slope = slope_score(scores.gaps(unit, option, inner), share, comparison.widening[unit, option])
    evidence[unit, option] = np.maximum(evidence[unit, option], slope * (share > 0))
    return evidence


def jump_sizes(table: Table, means: Array, copies: Array) -> Array:
    """How far each unit may jump to another plan, in which the others make up for it.

    Opposite noise moves a smooth optimum opposite ways, so what does not cancel is a jump.
    """
    with np.errstate(invalid="ignore"):
        noise = MAGNIFIED * np.nan_to_num(copies[: REPLICAS // 2] - means, posinf=0, neginf=0)
    plans = table.choose(means + np.concatenate([0 * noise[:1], noise, -noise])).points
    return np.abs(np.add(*np.split(plans[1:] - plans[0], 2))).max(axis=0)


def resampled_means(scorer: Scorer, table: Table, gaps: Array, comparison: Comparison) -> Array:
    """Copies of the mean losses, with as much noise as their errors say they have."""
    if isinstance(scorer.goal, WorstRegret):
        batches = replace(scorer.batches, count=gaps.shape[1])
        return scorer.goal.resampled(table.points, table.best, batches, REPLICAS)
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


def feasible_reach(points: Array, own: Array, losses: Array, breach: Array) -> Array:
    """The error of whole numbers that takes in the points which may be the best feasible ones."""
    # A whole number that is wrong at all is so by one, however seldom that happens.
    may_move = in_doubt(losses, breach * DOUBT / REACH) & (points != own[:, None])
    reach = feasibility.reach(points, own, in_doubt(losses, breach))
    return np.maximum(reach, may_move.any(axis=1) / JUMP_REACH)


def reach_of_better_plans(scorer: Scorer, proposal: Proposal) -> Array:
    """The same for units that share a constraint, from steps of one or two of them."""
    table, box, point = proposal.table, proposal.space, proposal.point
    assert table is not None
    assert table.losses is not None
    assert isinstance(box, Box)
    # Only those move for whom a step is the closest call at the prices.
    net, is_step = table.scores.means(), np.abs(table.points - point[:, None]) == 1
    rises = np.where(is_step, net - picked(net, table.best)[:, None], np.inf).min(axis=1)
    moving = np.sort(rises.argsort()[:FEW_UNITS])
    steps = np.vstack([np.zeros(len(moving)), np.eye(len(moving)), -np.eye(len(moving))])
    first, second = np.triu_indices(len(steps), 1)
    ends = point[moving] + steps[first] + steps[second]
    ends = np.unique(ends.clip(box.region.lower[moving], box.region.upper[moving]), axis=0)
    losses = table.losses.means()[moving]
    places = np.abs(table.points[moving] - ends[..., None]).argmin(axis=2)
    gains = (picked(losses, table.best[moving]) - at(losses, places)).sum(axis=1)
    plans = np.tile(point, ((gains > 0).sum(), 1))
    plans[:, moving], gains = ends[gains > 0], gains[gains > 0]
    # Those that gain least are the likeliest to be feasible.
    better = np.flatnonzero(box.region.allows(plans))
    better = better[gains[better].argsort()[:MOST_PLANS]]
    plans = np.vstack([point, plans[better]])
    breach = feasibility.breaches(scorer.limits, plans, scorer.batches)
    return feasible_reach(plans.T, point, -np.r_[0, gains[better]][None], breach[None])


def may_fill(table: Table, is_moved: np.ndarray) -> np.ndarray:
    """The units that other draws may move, given those that some replica has.

    Which of them fills the last of a bound is a matter of chance. So any may, whose step costs no
    more at the prices than one that was taken.
    """
    net = table.scores.means()
    is_other = table.points != at(table.points, table.best)[:, None]
    rises = np.where(is_other, net - picked(net, table.best)[:, None], np.inf).min(axis=1)
    return is_moved | (rises <= rises[is_moved & np.isfinite(rises)].max(initial=-np.inf))


def in_doubt(losses: Array, breach: Array) -> np.ndarray:
    """The contenders, for those units whose constraints are not simply known."""
    among = feasibility.contenders(losses, breach)
    return among & np.isfinite(np.where(among, breach, -np.inf).max(axis=1, keepdims=True))


def resolution_along(points: Array, point: Array, gaps: Array, level: Array) -> Array:
    """How far each unit must move before more than rounding shows in a loss of that `level`."""
    distance = np.abs(points - point[:, None])
    is_slight = np.abs(gaps).max(axis=(0, 1)) <= 1e3 * ROUNDING * level[:, None]
    span = np.minimum(np.ptp(points, axis=1), WIDE * np.where(point, np.abs(point), 1))
    is_near = distance <= PRECISION * span[:, None]
    return np.where(is_slight & is_near, distance, 0).max(axis=1)


def action_error(replicas: Replicas, point: Array, resolution: Array | float, dust: Array) -> Array:
    moves = replicas.points - point
    spread = section_error(moves) if replicas.are_sections else np.sqrt((moves**2).mean(axis=0))
    dust = (SECTION_DUST if replicas.are_sections else 1) * dust
    return np.where(spread > np.maximum(resolution, dust), spread, 0.0)


def errors_of_prices(replicas: Replicas, own: Sequence[Price]) -> Array:
    """A constraint that only just fails to bind may have the price that it has where it does."""
    prices = replicas.prices
    assert prices is not None
    if not own:
        return np.zeros(0)
    centred, count = prices - prices.mean(axis=0), (prices > 0).sum(axis=0)
    errors = section_error(centred) if replicas.are_sections else prices.std(axis=0)
    # What is two errors off for all the draws is fewer for a section.
    doubt = DOUBT / (np.sqrt(len(prices)) if replicas.are_sections else 1)
    may_bind = count >= len(prices) * special.ndtr(-doubt)
    jump = may_bind * prices.clip(min=0).sum(axis=0) / count.clip(min=1) / DOUBT
    return np.where([price.binding for price in own], errors, jump)
