"""Solve a problem: a solver proposes an action, and `assess` judges it."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from pmdecide.decisions.actions import Box, Choices
from pmdecide.decisions.assess import Judge, Solution
from pmdecide.decisions.losses.selection import FalseDiscovery
from pmdecide.decisions.objective import Goal, Objective, WorstRegret
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.solvers import propose, propose_closed_form
from pmdecide.errors import InputError
from pmdecide.stats.comparison import picked
from pmdecide.stats.mcse import Batches, average
from pmdecide.target import Advance, Array


@dataclass(frozen=True, eq=False)
class Solved:
    """A problem with its solution. `goal` is None where a ready-made loss solved itself."""

    problem: Problem
    solution: Solution
    goal: Goal | None

    @property
    def judge(self) -> Judge:
        return Judge(self.problem, self.goal)


def solve(problem: Problem, advance: Advance) -> Solved:
    if (loss := problem.ready_made) is None:
        goal = _goal(problem, advance)
        return Solved(problem, Judge(problem, goal).assess(propose(problem, goal)), goal)
    if problem.outcomes is not None and problem.outcomes.depend_on_action:
        raise InputError(
            "The predictions depend on the action, so give the actions to choose from."
        )
    if (isinstance(loss, FalseDiscovery) or loss.part_dim) and problem.baseline is not None:
        raise InputError(
            "An interval or a false discovery rate takes no baseline. Leave it out, and compare "
            "with .evaluate()."
        )
    proposal = propose_closed_form(loss, problem.sample)
    return Solved(problem, Judge(problem, None).assess(proposal), None)


def _goal(problem: Problem, advance: Advance) -> Goal:
    stage = "scoring actions" if isinstance(problem.space, Choices) else "searching"
    parts = {
        name: replace(part, advance=lambda done: advance(stage, done))
        for name, part in problem.objectives(problem.space).items()
    }
    return _worst_regret(problem, parts) if len(parts) > 1 else next(iter(parts.values()))


def _worst_regret(problem: Problem, parts: dict[str, Objective]) -> WorstRegret:
    space, best = problem.space, {}
    for name, part in parts.items():
        point = propose(problem, part).point

        def series(batches: Batches, part: Objective = part, point: np.ndarray = point) -> Array:
            if isinstance(space, Box):
                return part.series(point[None], batches)[..., 0]
            wanted, place = np.unique(point, return_inverse=True)
            return picked(part.series(wanted[:, None], batches), place)

        best[name] = cache(series)
    batches = next(iter(parts.values())).sample.batches(problem.units.size)
    least = np.stack([average(series(batches)) for series in best.values()])
    is_pooled = isinstance(space, Box) and (
        space.region.is_coupled or space.region.size > problem.units.size
    )
    return WorstRegret(parts, best, least, is_pooled)
