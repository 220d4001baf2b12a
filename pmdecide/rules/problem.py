"""A decision problem with listed states and outcomes, and a rule that is a table for it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.errors import LossError
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values
from pmdecide.numerics.least_favourable import Game, Solution
from pmdecide.numerics.target import Array
from pmdecide.rules.base import ModelRule
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.sample_space import SampleSpace


@dataclass(frozen=True)
class ListedProblem:
    """States of nature, outcomes and a loss."""

    states: Values
    space: SampleSpace
    best: BestActions
    regret: bool

    @cached_property
    def values(self) -> dict[str, Any]:
        return {name: value[:, None] for name, value in self.states.items()}

    @cached_property
    def floor(self) -> Array:
        """For regret, the least loss in each state."""
        count = len(self.space.probability)
        if not self.regret:
            return np.zeros(count)
        own = {name: value[None] for name, value in self.states.items()}
        sure = np.ones((1, count))
        return self.best.expected(own, sure, np.nan_to_num(self.best(own, sure)))

    def respond(self, prior: Array) -> Any:
        # A trace of every state gives an action for outcomes that the prior rules out.
        weights = (prior[:, None] + 1e-200) * self.space.probability + 1e-300
        return self.best(self.values, weights / weights.sum(axis=0))

    def losses(self, actions: Any) -> Array:
        losses = self.best.losses(self.values, actions) - self.floor[:, None]
        if self.best.scoring.is_random:
            raise LossError(
                "The loss draws random numbers, and minimax sums exactly. Return their mean."
            )
        losses = np.where(self.space.probability > 0, losses, 0.0)
        if not np.isfinite(losses).all():
            raise LossError(
                "The loss is infinite or NaN for some action and grid point, so a worst risk is "
                "undefined. Keep the grid and the actions away from where that happens."
            )
        return losses

    @property
    def game(self) -> Game:
        return Game(self.space.probability, self.respond, self.losses)


class TableRule(ModelRule):
    """Looks up each data set's outcome. A smooth rule on a line is interpolated between nodes."""

    def __init__(
        self, simulator: Simulator, problem: ListedProblem, solution: Solution, smooth: bool
    ) -> None:
        super().__init__(simulator, problem.best.coords)
        self._space = replace(problem.space, probability=problem.space.probability[:0])
        self._actions, self._chances = solution.actions, solution.chances
        self._interpolate = smooth and problem.space.edges is not None

    def choose(self, data: Values) -> tuple[Any, Any]:
        if not self._interpolate:
            outcomes = self._space.locate(data)
            return self._chances[:, outcomes], self._actions[:, outcomes]
        (nodes,), (x,) = (
            [v.ravel() for v in values.values()] for values in (self._space.data, data)
        )
        actions = np.apply_along_axis(lambda column: np.interp(x, nodes, column), 1, self._actions)
        return np.ones((1, len(x))), actions
