"""The value of information by regressing the losses on what would be learnt (Strong and Oakley)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pmdecide.decisions.checks import judge_tails
from pmdecide.decisions.information.studies import Experiment, Studies, known_values, result_of
from pmdecide.decisions.options import Options
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.solving import Solved
from pmdecide.decisions.tracing import same_numbers
from pmdecide.display.content import Check, Estimate
from pmdecide.errors import ConvergenceError, LossError
from pmdecide.stats.comparison import margin
from pmdecide.stats.mcse import average, effective_size, error
from pmdecide.stats.regression import fit_splines, misfit
from pmdecide.stats.summary_statistics import summarise
from pmdecide.target import Advance, Array

EVERYTHING = "everything"

FOLDS = 4
MOST_ROWS = 32_000
ROWS_PER_INPUT = 15
MOST_MISSED = 0.1
"""The share of a study's information that its summary may leave out, and the error then count."""


@dataclass(frozen=True)
class Learnt:
    """Each draw's gain, and the error that the regression adds to that of their mean."""

    gains: Array
    doubt: float
    statistics: tuple[str, ...] = ()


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
    experiment: Experiment | None,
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
    sample, everything = options.objective.sample, _against_true_best(options, *options.perfect())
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
            found.append(learn(options, [known_values(problem.draws, sets[label], what)], what))
        else:
            found.append(everything)
    series = batches.series(np.stack([f.gains.reshape(sample.shape) for f in found], axis=-1))
    # A gain that no draw shows may still be there, at about one draw's worth.
    doubts = [f.doubt + (f is not everything) * perfect.value / sample.size for f in found]
    checks = (tails,) * (not tails.passed)
    statistics = tuple(dict.fromkeys(name for f in found for name in f.statistics))
    return Values(series, np.array(doubts), perfect, widening, checks, statistics)


def _from_study(
    options: Options, problem: Problem, experiment: Experiment, design: Any, seed: int
) -> Learnt:
    if isinstance(design, Real) and design == 0:
        return Learnt(np.zeros(options.objective.sample.size), 0.0)
    most = int(options.max_cells // 4 // options.table.size)
    studies = experiment.studies(problem.draws, design, seed, options.max_cells, most)
    return learn_from_studies(options, studies, result_of(design))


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


def learn_from_studies(options: Options, studies: Studies, what: str) -> Learnt:
    sample = options.objective.sample
    regrets = _regrets(options).reshape(sample.size, -1)[:MOST_ROWS]
    room = sample.size // ROWS_PER_INPUT
    summary = summarise(studies.parts, studies.sufficient, regrets, room)
    if summary.missed > MOST_MISSED:
        raise _too_many(what, sum(part.values[0].size for part in studies.parts), sample.size)
    if not np.ptp(summary.columns, axis=0).any():
        return Learnt(np.zeros(sample.size), 0.0)
    learnt = learn(options, np.split(summary.columns, studies.runs), what)
    doubt = np.hypot(learnt.doubt, summary.missed * options.mean(learnt.gains))
    return Learnt(learnt.gains, float(doubt), summary.names)


def _too_many(what: str, inputs: int, draws: int) -> ConvergenceError:
    return ConvergenceError(
        f"{what} has {inputs:,} values, too many to regress on with {draws:,} draws. "
        "Give a function that summarises them, or use more draws."
    )


def learn(options: Options, signals: Sequence[Array], what: str) -> Learnt:
    """`signals` holds one or more simulations of what would be seen, each (sample, input).

    The gain of acting on the fit is too high on the draws that made the fit, and too low on
    others. The truth lies between, and their distance says how good the fit is.
    """
    sample = options.objective.sample
    regrets = _regrets(options)
    if (inputs := signals[0].shape[1]) * ROWS_PER_INPUT > sample.size:
        raise _too_many(what, inputs, sample.size)
    repeats = _repeats(regrets.reshape(*sample.shape, -1), signals)
    fold = np.arange(sample.size) * FOLDS // sample.size
    everything = _fitted(options, regrets, signals, np.ones(sample.size, bool), None, repeats)
    seen = _gains(options, everything, regrets)
    unseen = np.empty_like(seen)
    for k in range(FOLDS):
        fitted = _fitted(options, regrets, signals, fold != k, fold == k, repeats)
        unseen[fold == k] = _gains(options, fitted, regrets[fold == k])
    gap = float(options.mean(seen - unseen))
    # The folds fit on fewer draws, so they fall short by more than the whole overshoots.
    gains = seen - (seen - unseen) * (FOLDS - 1) / (2 * FOLDS - 1)
    doubt = np.hypot(gap / 3, _unfitted(options, signals[0], everything[0], regrets))
    return _against_true_best(options, gains, doubt)


def _against_true_best(options: Options, gains: Array, doubt: float) -> Learnt:
    """Among close actions, today's choice is the one that these draws flatter.

    No estimate of a maximum is unbiased at a tie, so half of the correction counts as error.
    """
    return Learnt(gains + options.optimism, float(np.hypot(doubt, options.optimism / 2)))


def _regrets(options: Options) -> Array:
    """An action that some draws rule out gets a penalty in them that no gain makes up for."""
    regrets, weights = options.table - options.current[..., None], options.objective.sample.weights
    if weights is not None:
        regrets[weights.ravel() == 0] = 0
    if np.isfinite(regrets).all():
        return regrets
    always = np.isinf(regrets).all(axis=0)
    if np.isnan(regrets).any() or (np.isinf(regrets).any(axis=0) & ~always).any():
        raise LossError(
            "Some action has an infinite loss in only some draws, and a regression cannot learn "
            "when it is safe. Use a finite penalty."
        )
    regrets[:, always] = 1 + np.abs(regrets[:, ~always]).max()
    return regrets


def _repeats(regrets: Array, signals: Sequence[Array]) -> float:
    """How many rows tell as much as an independent one: draws are correlated, and used again."""
    widest = regrets[..., np.argsort(regrets[:, :50].std(axis=(0, 1)))[-3:]]
    time = max(widest[..., 0].size / effective_size(widest).min(), 1.0)
    if len(signals) == 1:
        return float(time)
    first, second = (s - s.mean(axis=0) for s in signals[:2])
    shared = ((first * second).sum(axis=0) / (first**2).sum(axis=0).clip(min=1e-300)).max()
    return float(1 + np.clip(shared, 0, 1) * (len(signals) * time - 1))


def _fitted(
    options: Options,
    regrets: Array,
    signals: Sequence[Array],
    train: np.ndarray,
    test: np.ndarray | None,
    repeats: float,
) -> list[Array]:
    """For each simulation, the expected regrets given the signals of the test rows."""
    rows = np.flatnonzero(train)
    step = -(-len(rows) * len(signals) // MOST_ROWS)
    rows, weights = rows[::step], options.objective.sample.weights
    inputs = np.vstack([signal[rows] for signal in signals])
    weights = None if weights is None else np.tile(weights.ravel()[rows], len(signals))
    fits = [
        fit_splines(inputs, np.tile(own[rows], (len(signals), 1)), weights, max(repeats / step, 1))
        for own in np.moveaxis(regrets, 1, 0)
    ]
    shown = [signal if test is None else signal[test] for signal in signals]
    return [np.stack([fit(signal) for fit in fits], axis=1) for signal in shown]


def _gains(options: Options, fitted: list[Array], regrets: Array) -> Array:
    return -np.mean([options.choice(f).mixed(regrets).sum(axis=1) for f in fitted], axis=0)


def _unfitted(options: Options, signal: Array, fitted: Array, regrets: Array) -> float:
    """What the pattern that is left in the residuals, if there is one, might be worth."""
    residuals = regrets - fitted
    flat = residuals.reshape(len(signal), -1)
    flat = flat[:, np.linspace(0, flat.shape[1] - 1, min(flat.shape[1], 64)).astype(int)]
    spread = signal.std(axis=0).clip(min=1e-300)
    if signal.shape[1] > 12 or not (share := misfit(signal / spread, flat)):
        return 0.0
    richer = fitted + np.sqrt(share) * residuals
    gain = (options.choice(fitted).mixed(richer) - options.choice(richer).mixed(richer)).sum(axis=1)
    return float(options.mean(gain))
