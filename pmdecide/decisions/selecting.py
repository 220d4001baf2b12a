"""Solve the ready-made losses that accept, reject or rank, from the means of a few statistics."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import Choices
from pmdecide.decisions.checks import check_chains, judge_tails, suspects
from pmdecide.decisions.estimation import elements, on_elements, refuse_undefined
from pmdecide.decisions.finite import choose, with_chances
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.losses.base import Loss, quantity
from pmdecide.decisions.losses.selection import FalseDiscovery, Hypothesis
from pmdecide.decisions.sample import Sample
from pmdecide.decisions.solution import Solution, scored
from pmdecide.display.content import Check, Estimate
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.numerics.batch_means import average, error, replicates
from pmdecide.numerics.scores import LinearScores, Scores
from pmdecide.numerics.target import Array

VERDICTS = Choices(["accept", "reject"])


def _series(
    statistic: Callable[[xr.Dataset], xr.DataArray],
    sample: Sample,
    units: Layout,
    squared: bool = False,
) -> Array:
    """With `squared`, the series of the statistic and of its square, along a first axis."""
    batches = sample.batches(2 * units.size)
    sums, squares = batches.zeros(units.size), batches.zeros(units.size) if squared else None
    for start, block in sample.blocks():
        batches.add(sums, on_elements(statistic(block), block, units), start, squares)
    found = batches.finish(sums)
    return found if squares is None else np.stack([found, batches.finish(squares)])


def solve_test(loss: Hypothesis, sample: Sample, baseline: Any) -> Solution:
    units, first = elements(loss, sample), sample.few()
    null = _series(loss.values, sample, units)
    costs = [quantity(first, cost) for cost in (loss.false_acceptance, loss.false_rejection)]
    is_uncertain = any(set(cost.dims) & set(SAMPLE_DIMS) for cost in costs)
    scores: Scores
    if is_uncertain:
        each = [_series(partial(loss, action=a), sample, units) for a in VERDICTS.items]
        scores = Scores(np.moveaxis(np.stack(each), 0, -1))  # NumPy is slow along a short axis.
    else:
        miss, alarm = (units.flat(cost, "a cost").astype(float) for cost in costs)
        scores = LinearScores(null, np.array([miss, 0 * miss]).T, np.array([-miss, alarm]).T)

    def tails(_: np.ndarray) -> tuple[Array, Check]:
        widening = np.ones((units.size, 2))
        if not is_uncertain:
            return widening, Check("Tails", True, "the loss is bounded")
        which = suspects(scores.series.sum(axis=3))
        drawn = [on_elements(loss.weights(d), d, units)[..., which] for _, d in sample.blocks()]
        found, check = judge_tails(
            np.hstack(drawn), sample.weights, units.size, lambda i: f"cost{units.where(which[i])}"
        )
        widening[which] = found[:, None]
        return widening, check

    position = None if baseline is None else VERDICTS.position(baseline, "The baseline")
    solution = choose(scores, VERDICTS, units, position, tails)
    chance = average(null)
    errors = scores.series_error if isinstance(scores, LinearScores) else error(null)
    solution = with_chances(solution, np.c_[chance, 1 - chance], np.c_[errors, errors])
    chances = solution.table.sel(action="accept", drop=True)
    table = solution.table.assign(
        prob_null=chances.prob_best, prob_null_mcse=chances.prob_best_mcse
    )
    return replace(solution, table=table, method=f"The loss is {loss.description}.")


def solve_joint(loss: Loss, sample: Sample) -> Solution:
    """Ranks, or discoveries under a limit on their false share."""
    units = elements(loss, sample)
    is_rank = not isinstance(loss, FalseDiscovery)
    series = _series(loss.values, sample, units, squared=is_rank)
    series, squares = series if is_rank else (series, None)
    mean, errors = average(series), error(series)
    refuse_undefined(mean, loss, units)
    joint = loss.joint_dims(loss.values(sample.few()), SAMPLE_DIMS)

    def solved(means: Array) -> Array:
        """The actions for each row of means."""
        array = units.array(means, ("copy",)).transpose(..., *joint)
        flat = array.values.reshape(*array.shape[: array.ndim - len(joint)], -1, 1)
        found = array.copy(data=loss.minimise(flat, None).reshape(array.shape))
        return found.transpose("copy", *units.dims).values.reshape(len(means), -1)

    action = solved(mean[None])[0]
    again = solved(replicates(series, 40 if units.size <= 10_000 else 8))
    _check_chains(loss, units, series, solved(series.mean(axis=1)) != action)
    if squares is None:
        name, losses = "prob_null", series * (action - 1)
        losses += 1 - action
        rate = series @ action / max(action.sum(), 1)
        facts = {"false discovery rate": Estimate(float(average(rate)), float(error(rate)))}
    else:
        name, losses, facts = "expected_rank", squares - 2 * action * series + action**2, {}
    decoded = loss.decode(units.array(action))
    return Solution(
        action=decoded if units.dims else decoded.item(),
        units=units,
        **scored(losses),
        tied=units.wrap((again != action).mean(axis=0) > 0.03),
        optimum="exact",
        method=f"The loss is {loss.description}.",
        checks=[Check("Chains", True, "they agree about the decision")],
        table=xr.Dataset({name: units.array(mean), f"{name}_mcse": units.array(errors)}),
        facts=facts,
    )


def _check_chains(loss: Loss, units: Layout, series: Array, differs: np.ndarray) -> None:
    """A chain may differ about an element's statistic, as long as its verdict is the same."""
    disputed = np.flatnonzero(differs.any(axis=0) | (len(series) == 1))
    centred = series[..., disputed] - average(series)[disputed]
    check_chains(
        centred,
        lambda i: f"another verdict on {loss.subject}{units.where(disputed[i])}",
        compared=units.size,
        either_way=True,
    )
