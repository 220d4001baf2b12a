"""Refuse a decision whose expected loss does not exist, or about which the chains disagree."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.batches import spaced
from pmdecide.decisions.formulation.calling import BEYOND_CHANCE
from pmdecide.decisions.formulation.objective import MOST_COLUMNS, Goal, Objective, Sectioned
from pmdecide.decisions.inputs.actions import Choices
from pmdecide.decisions.inputs.criteria import CVaR, Quantile
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.inputs.sample import Sample
from pmdecide.decisions.losses.base import Loss, on_elements
from pmdecide.decisions.losses.selection import Hypothesis
from pmdecide.display.content import Check
from pmdecide.errors import DrawsError, LossError
from pmdecide.stats import tails
from pmdecide.stats.comparison import Scores, differences, dissent
from pmdecide.stats.mcse import average, error, weighted
from pmdecide.target import Array

COMBINED = "Combined draws"
LIGHT_TAILS = "light enough for the errors to hold"

LONE_DRAW = 0.75
"""The share of the variance in one draw, past which the others say nothing of the error."""

SECTION_BIAS = 4
"""In errors. A smooth statistic is biased by about one on the sections, and a threshold by many."""


def suspects(series: Array, first: np.ndarray | None = None) -> np.ndarray:
    """The flat positions of the columns whose tails deserve a look, starting with `first`."""
    share = tails.dominance(series).ravel()
    if first is not None:
        share[first] += 1
    most = np.arange(share.size) if share.size <= MOST_COLUMNS else share.argpartition(-12)[-12:]
    return most[np.lexsort([most, -share[most]])]


def widening_by_weights(weights: Array | None) -> float:
    """The least for any loss, which may be largest just where the draws lack the large weights."""
    index = 0.0 if weights is None else tails.weights_index(weights)
    if index >= 1:
        raise LossError(
            "No mean can be found under these weights: a few draws with very large weights settle "
            "it, and more draws would bring larger ones. Sample from the weighted distribution "
            "itself, or from one that is nearer to it."
        )
    return float(tails.widening_by_index(index))


def judge_tails(
    columns: Array, weights: Array | None, among: int, name: Callable[[int], str]
) -> tuple[Array, Check]:
    """From losses shaped (chain, draw, column), the factor that widens each column's error."""
    least = widening_by_weights(weights)
    with np.errstate(invalid="ignore"):
        centred = columns - tails.median(columns.reshape(-1, columns.shape[2]).T)
        columns = weighted(centred, weights)
    index = np.array([tails.tail_index(columns[..., i]) for i in range(columns.shape[2])])
    support = np.array([tails.support(own, among) for own in np.moveaxis(columns, 2, 0)])
    if support[worst := int(support.argmin())] < 0:
        if weights is not None and tails.support(centred[..., worst], among) >= 0:
            raise LossError(
                f"The expected {name(worst)} does not exist under these weights, or these draws "
                "can't show that it does: a few draws with very large weights settle it. Sample "
                "from the weighted distribution itself, or from one that is nearer to it."
            )
        raise LossError(
            f"The expected {name(worst)} does not exist, or these draws can't show that it does: "
            "its largest values fit a tail that has no mean, such as a Cauchy's. Use a loss that "
            "is bounded or grows more slowly, or a prior with lighter tails. If the loss is only "
            "skewed, more draws will show that."
        )
    # Draws that leave the mean in doubt may well make its tail look lighter than it is.
    index = np.where(support < tails.SURE, index.clip(tails.MAX_TAIL_INDEX), index)
    top = index.max()
    detail, passed = LIGHT_TAILS, bool(top < tails.MAX_TAIL_INDEX)
    if top > 0.5:
        detail = f"heavy (Pareto index {top:.2f}), so the errors were widened"
    elif among == 1 and (shares := tails.dominance(columns)).max() > LONE_DRAW:
        passed = False
        detail = (
            f"the expected {name(int(shares.argmax()))} turns on a single draw, so its error is "
            "unsure and it may not exist; take more draws"
        )
    if support[worst] < tails.SURE:
        detail = f"too heavy for these draws to be sure that the expected {name(worst)} exists"
    return tails.widening(columns, index).clip(least), Check("Tails", passed, detail)


def check_tails(
    goal: Goal, points: np.ndarray, series: Array, chosen: np.ndarray
) -> tuple[Array, Check]:
    """The widening of each (unit, point) of a series. Each unit's chosen point comes first."""
    factors, checks = np.full(series.shape[2:], widening_by_weights(goal.sample.weights)), []
    if isinstance(goal.parts[0].criterion, Quantile):
        return factors, Check("Tails", True, "a quantile does not depend on them")
    count, units = series.shape[3], np.arange(series.shape[2])
    unit, column = np.divmod(suspects(series, units * count + chosen), count)
    for part in goal.parts:
        is_plain = part is goal and part.sample.weights is None and part.criterion is None
        if is_plain and series.shape[:2] == part.sample.shape:
            values = series[:, :, unit, column]  # It still holds every draw.
        else:
            values = _columns(part, points, unit, column, pooled=part.units.size != len(units))

        def name(i: int, part: Objective = part) -> str:
            action = part.space.label(points[column[i]])
            return f"{part.caller.noun} of action {action!r}{goal.units.where(unit[i])}"

        found, check = judge_tails(values, part.sample.weights, len(units), name)
        factors[unit, column] = np.maximum(factors[unit, column], found)
        checks.append(check)
    return factors, min(checks, key=lambda check: check.passed)


def _columns(
    part: Objective, points: np.ndarray, unit: np.ndarray, column: np.ndarray, pooled: bool
) -> Array:
    if part.criterion is not None:
        # The same tail, and enough of it to judge.
        part = replace(part, criterion=CVaR(min(part.criterion.level, 0.7), part.criterion.total))
    wanted, place = np.unique(column, return_inverse=True)
    values = np.empty((*part.sample.shape, len(unit)))
    for start, shown, tile in part.scores(points[wanted]):
        tile = tile.sum(axis=2, keepdims=True) if pooled else tile
        here = np.flatnonzero((place >= shown.start) & (place < shown.stop))
        rows = slice(start, start + tile.shape[1])
        values[:, rows, here] = tile[:, :, unit[here], place[here] - shown.start]
    return values


def check_ready_made_tails(
    loss: Loss, sample: Sample, units: Layout, point: np.ndarray, series: Array
) -> tuple[Array, Check]:
    """The widening of each element's error. A test is judged by its costs."""
    widening = np.full(units.size, widening_by_weights(sample.weights))
    if loss.is_bounded(sample.few()):
        return widening, Check("Tails", True, "the loss is bounded")
    which, is_test = suspects(series), isinstance(loss, Hypothesis)
    positions = zip(units.dims, np.unravel_index(which, units.shape or (1,)), strict=False)
    where = {dim: xr.Variable("element", own) for dim, own in positions}
    few, columns = Layout({"element": pd.RangeIndex(len(which))}), []
    for _, block in sample.blocks():
        values, *weights = (
            on_elements(a.isel(where, missing_dims="ignore"), block, few)
            for a in (loss.values(block), loss.weights(block))
            if a is not None
        )
        terms = [1.0] if is_test else loss.terms(values, point[..., which])
        columns.append(np.dstack([term * weights[0] if weights else term for term in terms]))
    what = "cost" if is_test else f"loss of estimating {loss.subject}"
    owner = np.resize(which, columns[0].shape[2])
    found, check = judge_tails(
        np.hstack(columns), sample.weights, units.size, lambda i: what + units.where(owner[i])
    )
    np.maximum.at(widening, owner, found)
    return widening, check


def refuse_other_preferences(
    scores: Scores, best: np.ndarray, prefers: Callable[[int, int], str], fitted: int = 0
) -> None:
    """Set the best option of each chain, or of each half of one, against each unit's `best`.

    Options with this many components `fitted` to some of the draws gain on those by chance.
    """
    chains, count = scores.series.shape[:2]
    parts: list[Any] = [np.s_[chain : chain + 1, :] for chain in range(chains)]
    if chains == 1:
        parts = [np.s_[:, : count // 2], np.s_[:, count // 2 :]]
    each = np.stack([scores.means(part) for part in parts])
    is_preferred = np.zeros(each.shape[1:], bool)
    is_preferred[np.arange(len(best)), each.argmin(axis=2)] = True
    is_preferred[np.arange(len(best)), best] = False
    unit, option = np.nonzero(is_preferred)
    gaps = scores.gaps(unit, option, best[unit])
    if fitted and gaps.size:
        gaps += error(gaps - gaps.mean(axis=1, keepdims=True)) * np.sqrt(chains * fitted)
    refuse_dissent(gaps, lambda i: prefers(unit[i], option[i]), each[0].size - len(best))


def refuse_dissent(
    gaps: Array, prefers: Callable[[int], str], compared: int = 1, either_way: bool = False
) -> None:
    """`gaps` holds, for each flat column, the loss of some other action less the chosen one's."""
    doubt, chain = (np.ravel(found) for found in dissent(gaps, compared, either_way))
    if doubt.size and doubt[worst := int(doubt.argmax())] > 1:
        who = f"the chain at position {chain[worst]}"
        if len(gaps) == 1:
            who = f"the {('first', 'second')[chain[worst]]} half of the chain"
        raise DrawsError(
            f"The chains disagree about the decision: {who} prefers {prefers(worst)}, by far more "
            "than its own Monte Carlo error. The sampler has not converged, or the posterior has "
            "several modes. Sample for longer, or reparameterise the model."
        )


def check_combining(goal: Goal, point: np.ndarray, mcse: Array) -> list[Check]:
    """The errors take a statistic of all the draws, within a loss, as known. Does that matter?"""
    if isinstance(goal.sample, Sectioned):
        detail = (
            "the loss uses a statistic of all the draws, so the errors come from sections of them"
        )
        return [Check(COMBINED, all(_is_smooth(part, point) for part in goal.parts), detail)]
    for part in goal.parts:
        if part.sample.streamed or part.is_drawwise():
            continue
        part, unit = replace(part, criterion=None), spaced(np.arange(part.units.size), MOST_COLUMNS)
        points, column = point[None], 0 * unit
        if isinstance(part.space, Choices):
            points, column = part.space.points, point[unit]
        own = _columns(part, points, unit, column, pooled=False)
        errors = np.broadcast_to(mcse, part.units.size)[unit]
        for kept, other in _halves(part):
            with np.errstate(invalid="ignore"):
                moved = _columns(other, points, unit, column, pooled=False)
                shifts = (moved - own)[:, kept].reshape(-1, len(unit))
                # Noise that the loss draws for itself may change too, but not all one way.
                chance = BEYOND_CHANCE * np.nan_to_num(shifts.std(axis=0)) / len(shifts) ** 0.5
                least = np.maximum(errors, chance) + 1e-6 * np.abs(own.mean(axis=(0, 1)))
            if (np.abs(shifts.mean(axis=0)) > least).any():
                detail = (
                    f"the {part.caller.noun} uses a statistic of all the draws, whose own error "
                    "the errors leave out; state a limit on a chance or a mean in subject_to=, "
                    "with dec.chance or dec.expected"
                )
                return [Check(COMBINED, False, detail)]
    return []


def _is_smooth(part: Objective, point: np.ndarray) -> bool:
    """Whether sections of the draws agree on average with the whole, as their errors assume."""
    apart = part.sections(point[None], part.sample.batches(0))
    with np.errstate(invalid="ignore"):
        bias = average(apart) - part.means(point[None])
    return bool(
        (np.abs(bias) <= SECTION_BIAS * error(apart) + 1e-12 * np.abs(average(apart))).all()
        and np.isfinite(bias).all()
    )


def _halves(part: Objective) -> Iterator[tuple[np.ndarray, Objective]]:
    """Half of each chain, kept in its place and copied over the other half, in several ways."""
    draws, count = part.sample.draws, part.sample.shape[1]
    for runs in (2, 4, 8) if count >= 8 else ():
        is_even = np.arange(count) * runs // count % 2 == 0
        for kept in (is_even, ~is_even):
            source = np.arange(count)
            source[~kept] = np.resize(source[kept], (~kept).sum())
            copied = draws.isel(draw=source).assign_coords(draw=draws["draw"])
            yield kept, replace(part, sample=replace(part.sample, draws=copied))


def check_mixing(series: Array) -> Check:
    """Chains may agree about the action and still differ about its loss."""
    series = series[..., :: -(-series.shape[-1] // 2000)]  # Some units stand for very many.
    centred = differences(series[..., None], series.mean(axis=(0, 1), keepdims=True))[..., 0]
    if dissent(centred, either_way=True)[0].max() > 1:
        detail = "they agree about the action but not about its loss; sample for longer"
        return Check("Chains", False, detail)
    return Check("Chains", True, "they agree about the decision")
