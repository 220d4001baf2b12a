"""What `risk` and `bayes_risk` share: check the rules, then sum or simulate their losses."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.display.content import Check
from pmdecide.errors import ConvergenceError, InputError, LossError, ModelError
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import take
from pmdecide.numerics.target import Advance
from pmdecide.rules import averaging, sample_space
from pmdecide.rules.base import AnyRule, checks_of
from pmdecide.rules.calling import RuleCaller, trial_rows
from pmdecide.rules.rows import Rows
from pmdecide.rules.scoring import Scoring
from pmdecide.rules.table import RiskTable
from pmdecide.streams import fixed_stream
from pmdecide.wording import listed


def named_rules(rules: Any) -> dict[Any, AnyRule]:
    rules = {"rule": rules} if callable(rules) else rules
    if not isinstance(rules, Mapping) or not rules:
        raise InputError("rules must map names to functions, as {'mean': lambda data: ...} does.")
    if wrong := [name for name, rule in rules.items() if not callable(rule)]:
        raise InputError(f"The rule {listed(wrong)} is not a function of the observed data.")
    return dict(rules)


def _refuse_other_shapes(simulator: Simulator, grid: Rows) -> None:
    """A batch of data sets has one shape, so a `pm.Data` that sets it would be ignored."""
    for name in simulator.design:
        totals = grid.values[name].reshape(len(grid), -1).sum(axis=1)
        for row in {totals.argmin(), totals.argmax()}:
            drawn = simulator.draw(grid.take([row]), 1, fixed_stream(), simulator.observed)
            if other := [n for n, x in drawn.items() if x.shape[1:] != simulator.examples[n].shape]:
                raise ModelError(
                    f"The shape of {other[0]!r} changes at {grid.describe(row)}, and all data sets "
                    "must have one shape. Observe a summary whose distribution depends on "
                    f"{name!r}, such as a mean or a count, or build a model for each size."
                )


@dataclass(frozen=True)
class Comparison:
    """Rules that have been vetted on a few data sets, ready to be compared on a grid."""

    simulator: Simulator
    grid: Rows
    scoring: Scoring
    callers: tuple[RuleCaller, ...]

    @classmethod
    def of(
        cls, rules: Mapping[Any, AnyRule], loss: Any, actions: Any, simulator: Simulator, grid: Rows
    ) -> "Comparison":
        simulator.check_transforms(grid.values)
        _refuse_other_shapes(simulator, grid)
        rows = np.linspace(0, len(grid) - 1, trial_rows(simulator.width)).astype(int)
        names, rng = [*simulator.parameters, *simulator.observed], fixed_stream()
        trial = simulator.draw(grid.take(rows), len(rows), rng, names)
        example = {name: trial[name][None, :1] for name in simulator.parameters}
        scoring = Scoring(loss, actions, simulator.labels, example)
        data = {name: trial[name] for name in simulator.visible}
        callers = tuple(
            RuleCaller(name, rule, simulator.labels, simulator.design).vetted(data)
            for name, rule in rules.items()
        )
        return cls(simulator, grid, scoring, callers)

    def _table(self, value: Any, covariance: Any, method: str) -> RiskTable:
        return RiskTable(tuple(c.name for c in self.callers), self.grid, value, covariance, method)

    @property
    def checks(self) -> tuple[Check, ...]:
        designs = {name: self.grid.values[name] for name in self.simulator.design}
        return checks_of({caller.name: caller.rule for caller in self.callers}, designs)

    def exact(self, backend: str | None) -> RiskTable | str:
        """The risks by summation, or else why they can't be summed."""
        simulator, grid = self.simulator, self.grid
        if not sample_space.is_discrete(simulator):
            return "the data are continuous"
        if loose := sample_space.unfixed(simulator):
            return f"at= does not fix {loose}"
        try:
            space = sample_space.finite_space(
                simulator, Likelihood(simulator, backend), grid.values
            )
        except ModelError as error:
            return str(error)
        if space is None:
            return "the data have too many outcomes"
        states = simulator.settled(grid.values, len(grid))
        value = np.empty((len(self.callers), len(grid)))
        for points, own in space.by_design({name: grid.values[name] for name in simulator.design}):
            try:
                if random := [caller.name for caller in self.callers if caller.is_random(own.data)]:
                    return f"the rule {listed(random)} draws random numbers"
                value[:, points] = averaging.summed(
                    self.callers, self.scoring, take(states, points), own
                )
            except LossError as error:
                if len(states) < len(simulator.parameters) and error.__cause__ is not None:
                    return "the loss reads a variable that at= does not fix"
                raise
            except (InputError, ConvergenceError) as error:
                # A sum asks about outcomes far rarer than any that a rule was built to meet.
                return str(error).rstrip(".")
        if self.scoring.is_random:
            return "the loss draws random numbers"
        covariance = np.broadcast_to(0.0, (len(grid), len(value), len(value)))
        return self._table(value, covariance, f"Summed exactly over {len(space):,} outcomes.")

    def simulated(
        self, draws: int, seed: int, executor: Executor | None, advance: Advance
    ) -> tuple[RiskTable, tuple[Check, ...]]:
        job = averaging.Simulation(
            self.simulator, self.scoring, self.callers, self.grid, draws, seed
        )
        parts, done = [], 0
        for moments in job.run(executor, advance):
            for point, rule in np.argwhere(moments.has_no_mean(len(self.grid)))[:1]:
                raise averaging.no_expectation(self.callers[rule], self.grid.describe(done + point))
            parts.append((moments.mean, moments.covariance(), moments.tail_index))
            done += len(moments.mean)
        mean, covariance, tails = (np.concatenate(part) for part in zip(*parts, strict=True))
        each = " at each point" if len(self.grid) > 1 else ""
        method = f"From {draws:,} simulated data sets{each}, the same for every rule."
        if loose := sample_space.unfixed(self.simulator):
            method += f" Drawn from the prior: {', '.join(loose)}."
        return self._table(mean.T, covariance, method), (self._tail_check(tails.max(axis=0)),)

    def _tail_check(self, tails: Any) -> Check:
        heavy = [
            caller.name for caller, tail in zip(self.callers, tails, strict=True) if tail > 0.5
        ]
        if not heavy:
            return Check("tails", True, f"the losses' tail index is at most {tails.max():.2f}")
        return Check(
            "tails",
            False,
            f"the loss of {listed(heavy)} has a tail index of up to {tails.max():.2f}, past 0.5, "
            "so its errors are widened and shrink slowly",
        )
