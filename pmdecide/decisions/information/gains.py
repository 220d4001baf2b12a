"""Value each thing that could be learnt, and weigh it against its cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pmdecide.decisions.calling import same_numbers
from pmdecide.decisions.checks import judge_tails
from pmdecide.decisions.information import experiments
from pmdecide.decisions.information.regression import Learnt, learn, learn_from_studies
from pmdecide.decisions.options import Options
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.solving import Solved
from pmdecide.display.content import Check, Estimate
from pmdecide.errors import InputError
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.comparison import margin
from pmdecide.numerics.target import Advance, Array

EVERYTHING = "everything"


@dataclass(frozen=True)
class Values:
    """A series of the gain from each question, and the error that the series does not show."""

    series: Array
    doubts: Array
    perfect: Estimate
    widening: float = 1.0
    checks: tuple[Check, ...] = ()
    statistics: tuple[str, ...] = ()

    def table(self, index: pd.Index) -> pd.DataFrame:
        value = average(self.series).clip(0, max(self.perfect.value, 0))
        mcse = np.hypot(error(self.series) * self.widening, self.doubts)
        return pd.DataFrame({"value": value, "mcse": mcse}, index)

    def best(self, net: pd.Series) -> tuple[Any, tuple[Any, ...]]:
        """The row of greatest net value, where deciding now is 0, and those that tie with it."""
        labels, values = [0, *net.index.tolist()], np.r_[0.0, net]
        series = np.concatenate([0 * self.series[..., :1], self.series], axis=-1)
        best, doubts = int(values.argmax()), np.r_[0.0, self.doubts]
        paired = error(series - series[..., [best]]) * self.widening
        errors = np.sqrt(paired**2 + doubts**2 + doubts[best] ** 2)
        close = np.flatnonzero(values[best] - values <= margin(series, len(net)) * errors)
        tied = tuple(dict.fromkeys(labels[i] for i in close))
        return labels[best], tied if len(tied) > 1 else ()


def value_each(
    solved: Solved,
    index: pd.Index,
    sets: Mapping[str, list[Any]],
    experiment: experiments.Experiment | None,
    designs: Sequence[Any],
    seed: int,
    max_cells: float,
    advance: Advance,
) -> Values:
    problem = solved.problem
    if problem.ready_made is not None and not sets and experiment is None:
        # Whoever knows everything has no ready-made loss left.
        total = solved.solution.total
        return Values(np.full((1, 100, 1), total.value), np.array([total.mcse]), total)
    options = Options.of(solved, max_cells)
    sample, everything = options.objective.sample, Learnt(*options.perfect())
    batches, gains = sample.batches(len(index)), everything.gains.reshape(*sample.shape, 1)
    (widening,), tails = judge_tails(gains, sample.weights, 1, lambda _: "gain from information")
    whole = batches.series(gains)[..., 0]
    mcse = np.hypot(error(whole) * widening, everything.doubt)
    perfect = Estimate(float(average(whole)), float(mcse), in_units=True)
    found = []
    for i, label in enumerate(index):
        advance(str(label), i / len(index))
        if experiment is not None:
            found.append(_from_study(options, problem, experiment, designs[i], seed))
        elif sets and not _determines_loss(options, sets[label]):
            what = f"What is learnt ({label})"
            found.append(
                learn(options, [experiments.known_values(problem.draws, sets[label], what)], what)
            )
        else:
            found.append(everything)
    series = batches.series(np.stack([f.gains.reshape(sample.shape) for f in found], axis=-1))
    # A gain that no draw shows may still be there, at about one draw's worth.
    doubts = [f.doubt + (f is not everything) * perfect.value / sample.size for f in found]
    checks = (tails,) * (not tails.passed)
    statistics = tuple(dict.fromkeys(name for f in found for name in f.statistics))
    return Values(series, np.array(doubts), perfect, widening, checks, statistics)


def read_sets(var_names: Any) -> dict[str, list[Any]]:
    """The sets of variables to learn, by their labels."""

    def sources(given: Any) -> list[Any]:
        return [given] if isinstance(given, str) or callable(given) else list(given)

    if not isinstance(var_names, Mapping):
        names = (x if isinstance(x, str) else "a function of the draws" for x in sources(var_names))
        var_names = {" and ".join(names): var_names}
    sets = {str(label): sources(given) for label, given in var_names.items()}
    if not sets or not all(sets.values()):
        raise InputError(
            "var_names is empty. Name a variable, or leave it out to learn everything."
        )
    return sets


def _from_study(
    options: Options, problem: Problem, experiment: experiments.Experiment, design: Any, seed: int
) -> Learnt:
    if isinstance(design, Real) and design == 0:
        return Learnt(np.zeros(options.objective.sample.size), 0.0)
    most = int(options.max_cells // 4 // options.table.size)
    studies = experiment.studies(problem.draws, design, seed, options.max_cells, most)
    return learn_from_studies(options, studies, experiments.result_of(design))


def _determines_loss(options: Options, sources: list[Any]) -> bool:
    """Whether holding these variables still leaves nothing that moves any action's loss."""
    goal = options.objective
    draws = goal.sample.first()
    names = [s for s in sources if isinstance(s, str) and s in draws]
    if goal.sample.streamed or len(names) < len(sources) or options.table.size > 2**24:
        return False
    first = draws[names].isel(chain=0, draw=0, drop=True, missing_dims="ignore")
    held = draws.assign({name: first[name].broadcast_like(draws[name]) for name in names})
    losses = goal.caller(held, options.points)
    return same_numbers(losses, np.broadcast_to(losses[:1], losses.shape))
