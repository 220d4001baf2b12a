"""Pick the solver that suits a problem, and weigh any action against its solution."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import Box, Choices, Space
from pmdecide.decisions.estimation import solve_estimate
from pmdecide.decisions.finite import solve_finite
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.losses.selection import FalseDiscovery, Hypothesis
from pmdecide.decisions.objective import Goal, Objective, WorstRegret
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.selecting import solve_joint, solve_test
from pmdecide.decisions.separable import grid_size, solve_separable
from pmdecide.decisions.solution import Solution, estimate, scored
from pmdecide.decisions.vectors import solve_vector
from pmdecide.display.content import Check
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import ActionError, InputError
from pmdecide.numerics.batch_means import Batches, average, error
from pmdecide.numerics.comparison import differences, margin, picked
from pmdecide.numerics.lines import UnboundedError
from pmdecide.numerics.target import Advance, Array
from pmdecide.streams import fixed_stream
from pmdecide.wording import plain

FEW_EFFECTIVE_DRAWS = 100


@dataclass(frozen=True, eq=False)
class Solved:
    """A problem with its solution. `goal` is None where a ready-made loss solved itself."""

    problem: Problem
    solution: Solution
    goal: Goal | None

    def series(self, action: Any, batches: Batches, what: str = "The action") -> Array:
        """Any action's score, shaped (chain, batch, unit)."""
        goal, units = self.goal, self.problem.units
        if goal is not None and isinstance(goal.space, Box):
            return goal.series(goal.space.point(action, what)[None], batches)[..., 0]
        if goal is None:
            items, positions = [_as_ready_made_takes_it(action, units)], np.zeros(units.size, int)
        else:
            items, positions = _distinct(action, units)
        choices = Choices(items)
        parts = self.problem.objectives(choices)
        (listed, *_) = parts.values()
        goal = replace(goal, candidates=parts) if isinstance(goal, WorstRegret) else listed
        return picked(goal.series(choices.points, batches), positions)

    def against(self, action: Any, what: str = "The action") -> tuple[Array, Array]:
        """The series of an action, and of that less the chosen one's."""
        sample = self.problem.sample if self.goal is None else self.goal.sample
        batches = sample.batches(self.solution.units.size)
        theirs, ours = (
            self.series(action, batches, what),
            self.series(self.solution.action, batches),
        )
        return theirs, differences(theirs[..., None], ours)[..., 0]


def _as_ready_made_takes_it(action: Any, units: Layout) -> Any:
    if isinstance(action, xr.DataArray):
        return units.ordered(action, "the action")
    return units.wrap(units.flat(action, "the action")) if units.dims else action


def _distinct(action: Any, units: Layout) -> tuple[list[Any], np.ndarray]:
    """The items of a list that the units take, and each unit's position among them."""
    if not units.dims or not (isinstance(action, xr.DataArray | dict) or hasattr(action, "iloc")):
        return [plain(action)], np.zeros(units.size, int)
    places: dict[Any, int] = {}
    positions = [places.setdefault(plain(a), len(places)) for a in units.flat(action, "the action")]
    return list(places), np.array(positions)


def solve(problem: Problem, advance: Advance) -> Solved:
    if (loss := problem.ready_made) is not None:
        solved = Solved(problem, _solve_ready_made(problem, loss), None)
    else:
        space = problem.space
        stage = "scoring actions" if isinstance(space, Choices) else "searching"
        parts = {
            name: replace(part, advance=lambda done: advance(stage, done))
            for name, part in problem.objectives(space).items()
        }
        goal = _worst_regret(problem, parts) if len(parts) > 1 else next(iter(parts.values()))
        solved = Solved(problem, _minimise(problem, goal, space, problem.baseline), goal)
    if problem.baseline is not None and solved.solution.gain is None:
        solved = replace(solved, solution=_weigh_baseline(solved))
    if problem.weights is not None:
        size = float(problem.weights.sum() ** 2 / (problem.weights**2).sum())
        check = Check("Weights", size >= FEW_EFFECTIVE_DRAWS, f"as good as {size:,.0f} equal ones")
        solved = replace(
            solved, solution=replace(solved.solution, checks=[*solved.solution.checks, check])
        )
    return solved


def _solve_ready_made(problem: Problem, loss: Loss) -> Solution:
    if problem.outcomes is not None and problem.outcomes.depend_on_action:
        raise InputError(
            "The predictions depend on the action, so give the actions to choose from."
        )
    if isinstance(loss, Hypothesis):
        baseline = problem.baseline if isinstance(problem.baseline, str) else None
        return solve_test(loss, problem.sample, baseline)
    if (isinstance(loss, FalseDiscovery) or loss.part_dim) and problem.baseline is not None:
        raise InputError(
            "An interval or a false discovery rate takes no baseline. Leave it out, and compare "
            "with .evaluate()."
        )
    return (solve_joint if loss.is_joint else solve_estimate)(loss, problem.sample)


def _minimise(problem: Problem, goal: Goal, space: Space, baseline: Any = None) -> Solution:
    if isinstance(space, Choices):
        is_one = baseline is not None and len(_distinct(baseline, goal.units)[0]) == 1
        item = _distinct(baseline, goal.units)[0][0] if is_one else None
        return solve_finite(goal, space, space.position(item, "The baseline") if is_one else None)
    region, hints = space.region, _hints(goal.parts[0], space)
    if baseline is not None:
        hints = np.vstack([space.point(baseline, "The baseline"), hints])
    try:
        if region.size == goal.units.size and not region.constraints:
            problem.check_size(grid_size(goal))
            return solve_separable(goal, space, hints)
        problem.check_size(2 * region.size // problem.units.size)
        return solve_vector(goal, space, hints, fixed_stream())
    except UnboundedError as endless:
        way, side = ("grows", "an upper") if endless.direction > 0 else ("falls", "a lower")
        raise ActionError(
            f"The optimum is unbounded: the expected {problem.noun} never gets worse as the "
            f"action{space.layout.where(endless.position)} {way}. Give it {side} bound, or check "
            f"the sign of the {problem.noun}."
        ) from None


def _hints(objective: Objective, box: Box) -> Array:
    """Typical values of the variables that are shaped like the action, where it often lies."""
    draws, found = objective.sample.first(), [np.empty((0, box.region.size))]
    draws = draws.isel(draw=slice(None, None, max(1, draws.sizes["draw"] // 50)))
    dims = (*SAMPLE_DIMS, *box.layout.dims)
    alike = [v for v in draws.values() if set(v.dims) == set(dims) and v.dtype.kind in "iuf"]
    for values in alike[:4]:
        with suppress(InputError):
            values = box.layout.ordered(values, "the draws").transpose(*dims).values
            levels = [0.5] if box.layout.dims else [0.02, 0.25, 0.5, 0.75, 0.98]
            found.append(np.quantile(values.reshape(-1, box.region.size), levels, axis=0))
    hints = np.vstack(found)
    return box.region.clip(hints[np.isfinite(hints).all(axis=1)])


def _worst_regret(problem: Problem, parts: dict[str, Objective]) -> WorstRegret:
    space, best = problem.space, {}
    for name, part in parts.items():
        point = _minimise(problem, part, space).point
        assert point is not None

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


def _weigh_baseline(solved: Solved) -> Solution:
    """Keep the baseline where the draws cannot tell it from the best, for each unit if it may."""
    problem, solution = solved.problem, solved.solution
    theirs, gaps = solved.against(problem.baseline, "The baseline")
    space = None if solved.goal is None else solved.goal.space
    is_joint = problem.ready_made is not None and problem.ready_made.is_joint
    is_joint |= isinstance(space, Box) and space.region.is_coupled and space.region.size > 1
    fair = gaps - solution.optimism
    judged = fair.sum(axis=2, keepdims=True) if is_joint else gaps
    kept = np.broadcast_to(average(judged) <= margin(gaps, 1) * error(judged), gaps.shape[2:])
    solution = replace(solution, gain=estimate(np.where(kept, 0.0, fair)))
    if not kept.any():
        return solution
    units, baseline, where = solution.units, problem.baseline, solution.units.array(kept)
    if isinstance(space, Box):
        baseline = space.one(space.point(baseline, "The baseline"))
    else:
        baseline = _as_ready_made_takes_it(baseline, units)
    mixed = scored(np.where(kept, theirs, theirs - fair))
    is_tied = where | (solution.tied if isinstance(solution.tied, xr.DataArray) else False)
    return replace(
        solution,
        **mixed,
        action=solution.action.where(~where, baseline) if units.dims else baseline,
        tied=is_tied if units.dims else True,
        kept_baseline=True,
    )
