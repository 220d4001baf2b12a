"""Average the rules' losses over data sets: by an exact sum, or by simulation in batches."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.errors import LossError, PmdecideError
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.moments import Moments
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance, Array
from pmdecide.rules.calling import RuleCaller
from pmdecide.rules.rows import Rows, describe
from pmdecide.rules.sample_space import SampleSpace
from pmdecide.rules.scoring import Scoring
from pmdecide.streams import fixed_stream, stream

BATCH_VALUES, BATCH_ROWS = 2**22, 2**18
"""NumPy gives arrays of 4 MB or more huge pages. Smaller ones spend much of their time on page
faults, most of all in a Dask worker, whose allocator hands back all that is freed."""


def losses_of(
    caller: RuleCaller,
    scoring: Scoring,
    choices: Sequence[Any],
    values: Values,
    possible: Any = True,
) -> Array:
    """A rule's loss averaged over its choices, shaped (parameter values, data sets)."""
    total = 0.0
    for chance, action in choices:
        try:
            losses = scoring.table(values, scoring.checked(action, values))
        except (PmdecideError, TypeError, ValueError, AttributeError, IndexError) as error:
            # Some remedies of `decide` have no place here.
            cause = re.sub(r", or (pass per|add the variable with predict)=.*|\.$", "", str(error))
            raise caller.refusal(f"cannot be scored: {cause}") from error
        total = total + chance * np.where(possible & (chance > 0), losses, 0.0)
    if not np.isfinite(total).all():
        point, row = np.argwhere(~np.isfinite(total))[0]
        where = {n: v[point % v.shape[0], row % v.shape[1]] for n, v in list(values.items())[:4]}
        raise caller.refusal(
            f"has a loss of {np.asarray(total)[point, row]} at {describe(where)}, for the action "
            f"{choices[0][1].values[row]!s}, so its risk is infinite or undefined. Bound the loss, "
            "or keep the rule away from that action"
        )
    return np.asarray(total)


def summed(
    callers: Sequence[RuleCaller], scoring: Scoring, states: Values, space: SampleSpace
) -> Array:
    """Exact risks, shaped (rules, states)."""
    count = len(space.probability)
    risks, beyond = np.zeros((2, len(callers), count))
    peaks = space.probability.max(axis=0)
    rim = peaks <= min(1e-9, 1e3 * peaks.min())
    width = sum(value[0].size for value in states.values())
    step = max(1, BATCH_VALUES // (len(space) * max(width, 1)))
    for index, caller in enumerate(callers):
        choices = caller(space.data, fixed_stream())
        for start in range(0, count, step):
            part = slice(start, start + step)
            values = take(states, (part, None))
            chances = space.probability[part]
            shares = chances * losses_of(caller, scoring, choices, values, chances > 0)
            risks[index, part], beyond[index, part] = shares.sum(1), abs(shares[:, rim]).sum(1)
        if beyond[index].max() > 1e-4 * abs(risks[index]).max() > 1e-12:
            raise no_expectation(caller, describe(take(states, beyond[index].argmax())))
    return risks


def _with_rows(value: Array, count: int) -> Array:
    return np.broadcast_to(value, (count, *value.shape[1:]))


def no_expectation(caller: RuleCaller, where: str) -> LossError:
    return caller.refusal(
        f"seems to have an infinite risk{' at ' * bool(where)}{where}: ever rarer data give ever "
        "larger losses, and their average does not settle. Use a bounded loss, or temper the rule"
    )


@dataclass(frozen=True)
class Simulation:
    """Cuts the work into batches that depend on the seed alone, whoever runs them."""

    simulator: Simulator
    scoring: Scoring
    callers: Sequence[RuleCaller]
    grid: Rows
    draws: int
    seed: int

    def batches(self) -> Iterator[tuple[int, int, int, int]]:
        """The first and last point of each, how many data sets each has had, and how many more."""
        most = int(
            np.clip(BATCH_VALUES // (self.simulator.width + len(self.callers)), 1, BATCH_ROWS)
        )
        step = max(1, most // self.draws)
        for first in range(0, len(self.grid), step):
            for done in range(0, self.draws, most):
                yield first, min(first + step, len(self.grid)), done, min(most, self.draws - done)

    def __call__(self, batch: tuple[int, int, int, int]) -> Moments:
        first, last, done, count = batch
        simulator, rows = self.simulator, np.repeat(np.arange(first, last), count)
        for_data, for_rules = ((self.seed, use, first, done) for use in ("data sets", "rules"))
        names = [*simulator.parameters, *simulator.observed]
        fixed = self.grid.take(rows if last - first > 1 else rows[:1])
        drawn = simulator.draw(fixed, len(rows), stream(*for_data), names)
        data = {name: _with_rows(drawn[name], len(rows)) for name in simulator.visible}
        values = {name: drawn[name][None] for name in simulator.parameters}
        # Randomised rules, too, all get the same random numbers.
        losses = [
            losses_of(caller, self.scoring, caller(data, stream(*for_rules)), values)
            for caller in self.callers
        ]
        by_point = np.reshape(losses, (len(losses), last - first, count)).swapaxes(0, 1)
        return Moments.of(by_point, self.draws)

    def run(self, executor: Executor | None, advance: Advance) -> Iterator[Moments]:
        """The moments of all the data sets, for a few points at a time."""
        total, finished = None, 0
        for moments in map_jobs(self, self.batches(), executor):
            total = moments if total is None else total.merged(moments)
            finished += moments.count * len(moments.mean)
            advance("simulating", finished / (self.draws * len(self.grid)))
            if total.count == self.draws:
                yield total
                total = None
