"""Solve the ready-made losses that accept, reject or rank, from the means of a few statistics."""

from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import Choices
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.losses.selection import FalseDiscovery, Hypothesis
from pmdecide.decisions.proposal import Equation, Proposal, Replicas
from pmdecide.decisions.sample import Sample, elements, on_elements
from pmdecide.decisions.solvers.estimates import refuse_undefined
from pmdecide.decisions.solvers.lists import chance_columns, table_of
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.stats.comparison import LinearScores, Scores
from pmdecide.stats.mcse import average, error, replicates
from pmdecide.target import Array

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


def propose_verdicts(loss: Hypothesis, sample: Sample) -> Proposal:
    units, first = elements(loss, sample), sample.few()
    null = _series(loss.values, sample, units)
    scores: Scores
    if not loss.is_bounded(first):
        each = [_series(partial(loss, action=a), sample, units) for a in VERDICTS.items]
        scores = Scores(np.moveaxis(np.stack(each), 0, -1))  # NumPy is slow along a short axis.
    else:
        miss, alarm = (units.flat(cost, "a cost").astype(float) for cost in loss.costs(first))
        scores = LinearScores(null, np.array([miss, 0 * miss]).T, np.array([-miss, alarm]).T)
    table, chance = table_of(scores, units), average(null)
    errors = scores.series_error if isinstance(scores, LinearScores) else error(null)
    columns = chance_columns(units, np.c_[chance, 1 - chance], np.c_[errors, errors])
    return Proposal(
        point=table.best,
        space=VERDICTS,
        optimum="exact",
        method=f"The loss is {loss.description}.",
        table=table,
        columns=columns | {"prob_null": units.array(chance), "prob_null_mcse": units.array(errors)},
    )


def propose_selection(loss: Loss, sample: Sample) -> Proposal:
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
    # A chain may differ about an element's statistic, as long as its verdict is the same.
    differs = (solved(series.mean(axis=1)) != action).any(axis=0)
    disputed = np.flatnonzero(differs | (len(series) == 1))
    if squares is None:
        name, losses = "prob_null", series * (action - 1)
        losses += 1 - action
        facts = {"false discovery rate": series @ action / max(action.sum(), 1)}
    else:
        name, losses, facts = "expected_rank", squares - 2 * action * series + action**2, {}
    return Proposal(
        point=action,
        space=None,
        optimum="exact",
        method=f"The loss is {loss.description}.",
        series=losses,
        equation=Equation(series[..., disputed] - mean[disputed], disputed),
        replicas=Replicas(again),
        columns={name: units.array(mean), f"{name}_mcse": units.array(errors)},
        facts=facts,
    )
