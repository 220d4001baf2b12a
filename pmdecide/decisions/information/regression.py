"""What is gained by acting on a regression of the losses on something that could be learnt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmdecide.decisions.information.experiments import Studies
from pmdecide.decisions.information.summaries import summarise
from pmdecide.decisions.options import Options
from pmdecide.errors import ConvergenceError, LossError
from pmdecide.numerics.means import effective_size
from pmdecide.numerics.misfit import misfit
from pmdecide.numerics.splines import fit_splines
from pmdecide.numerics.target import Array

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


def learn_from_studies(options: Options, studies: Studies, what: str) -> Learnt:
    sample = options.objective.sample
    regrets = _regrets(options).reshape(sample.size, -1)[:MOST_ROWS]
    room = sample.size // ROWS_PER_INPUT
    summary = summarise(studies.parts, studies.growing, studies.sufficient, regrets, room)
    if summary.missed > MOST_MISSED:
        raise _too_many(what, sum(part[0].size for part in studies.parts), sample.size)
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
    return Learnt(
        gains, float(np.hypot(gap / 3, _unfitted(options, signals[0], everything[0], regrets)))
    )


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
