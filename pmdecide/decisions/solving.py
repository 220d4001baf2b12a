"""Solve a problem: a solver proposes an action, and `assess` judges it.

The action minimises the mean loss on the draws, which is the sample average approximation. Errors
come from batch means. A loss that combines draws, as one that reads their variance does, hides its
error from those, and is solved again with each section of the draws given to it alone.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmdecide.caching import Memo
from pmdecide.decisions.assessment.assess import Solution, assess
from pmdecide.decisions.assessment.checks import COMBINED
from pmdecide.decisions.assessment.feasibility import levels_at
from pmdecide.decisions.assessment.scorer import Scorer
from pmdecide.decisions.formulation.limits import Limit, limits_of
from pmdecide.decisions.formulation.objective import Goal, Objective, WorstRegret
from pmdecide.decisions.formulation.problem import Problem
from pmdecide.decisions.inputs.actions import ACTION, Box, Choices
from pmdecide.decisions.losses.selection import FalseDiscovery
from pmdecide.decisions.solvers import propose, propose_closed_form
from pmdecide.decisions.solvers.proposal import Proposal
from pmdecide.errors import InputError, PmdecideError
from pmdecide.stats.comparison import picked
from pmdecide.stats.mcse import Batches, average
from pmdecide.target import Advance, Array

RESULT_NAMES = {ACTION, "bound", "tied", "mcse", "expected_loss"}
"""The dimensions and columns of every result."""


@dataclass(frozen=True, eq=False)
class Solved:
    """A problem with its solution. `goal` is None where a ready-made loss solved itself."""

    problem: Problem
    solution: Solution
    goal: Goal | None
    limits: Sequence[Limit] = ()

    @property
    def scorer(self) -> Scorer:
        return Scorer(self.problem, self.goal, self.limits)


def solve(problem: Problem, advance: Advance) -> Solved:
    _check_dimensions(problem)
    if (loss := problem.ready_made) is None:
        solved = _searched(
            problem.changed(is_sectioned=False) if problem.is_sectioned else problem, advance
        )
        if _leaves_error_out(solved):
            with suppress(PmdecideError):  # The loss need not work on a few draws.
                sectioned = _searched(problem.changed(is_sectioned=True), advance)
                return solved if _leaves_error_out(sectioned) else sectioned
        return solved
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
    return Solved(problem, assess(Scorer(problem, None), proposal), None)


def _check_dimensions(problem: Problem) -> None:
    """A Dataset can't have a dimension and a column of one name."""
    dims, names = set(problem.units.dims), set(RESULT_NAMES)
    if problem.ready_made is None:
        names |= {"tried", "regret", f"expected_{problem.noun}"}
        dims.update(problem.space.layout.dims if isinstance(problem.space, Box) else ())
    if problem.baseline is not None:
        names |= {"baseline", "gain", "prob_gain"}
    if len(problem.candidates) > 1:
        names.add("candidate")
    if taken := sorted(dims & names):
        raise InputError(
            f"The dimension {taken[0]!r} also names a dimension or a column of the result. Rename "
            f"it wherever it is given, as in draws.rename({taken[0]}='item')."
        )


def _searched(problem: Problem, advance: Advance) -> Solved:
    limits = limits_of(problem, problem.subject_to)
    goal = _goal(problem, limits, advance)
    solution = assess(Scorer(problem, goal, limits), propose(problem, goal, limits))
    return Solved(problem, solution, goal, limits)


def _leaves_error_out(solved: Solved) -> bool:
    return any(check.name == COMBINED and not check.passed for check in solved.solution.checks)


def _goal(problem: Problem, limits: Sequence[Limit], advance: Advance) -> Goal:
    stage = "scoring actions" if isinstance(problem.space, Choices) else "searching"
    parts = {
        name: replace(part, advance=lambda done: advance(stage, done))
        for name, part in problem.objectives(problem.space).items()
    }
    return _worst_regret(problem, parts, limits) if len(parts) > 1 else next(iter(parts.values()))


def _least_loss(
    problem: Problem, part: Objective, limits: Sequence[Limit], optimum: Proposal, batches: Batches
) -> Array:
    """Of one candidate, as a series. It moves with the level of each constraint that binds it."""
    point = optimum.point
    if isinstance(problem.space, Box):
        series = part.series(point[None], batches)[..., 0]
    else:
        wanted, place = np.unique(point, return_inverse=True)
        series = picked(part.series(wanted[:, None], batches), place)
    drift = levels_at(limits, optimum.prices, point, [], problem.units.dims, batches, True).drift
    own, shared = drift[..., :-1], drift[..., -1:]
    return series + (own if own.size else 0) + shared / series.shape[2]


def _worst_regret(
    problem: Problem, parts: dict[str, Objective], limits: Sequence[Limit]
) -> WorstRegret:
    """Minimax regret over candidate losses, for which each is first minimised by itself."""
    space = problem.space
    best = {
        name: Memo(partial(_least_loss, problem, part, limits, propose(problem, part, limits)))
        for name, part in parts.items()
    }
    batches = next(iter(parts.values())).sample.batches(problem.units.size)
    least = np.stack([average(series(batches)) for series in best.values()])
    is_pooled = isinstance(space, Box) and (
        space.region.is_coupled
        or space.region.size > problem.units.size
        or problem.judges_total
        or any(limit.rows.dims != problem.units.dims for limit in limits)
    )
    return WorstRegret(parts, best, least, is_pooled)
