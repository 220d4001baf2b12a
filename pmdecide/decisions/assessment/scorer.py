"""Score any action that a user or a solver names, on the draws of a problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.assessment import checks
from pmdecide.decisions.formulation.limits import Limit
from pmdecide.decisions.formulation.objective import Goal, WorstRegret
from pmdecide.decisions.formulation.problem import Problem
from pmdecide.decisions.inputs.actions import Box, Choices
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.inputs.sample import Sample
from pmdecide.display.content import Check
from pmdecide.stats.comparison import picked
from pmdecide.stats.mcse import Batches
from pmdecide.target import Array
from pmdecide.wording import plain


@dataclass(frozen=True, eq=False)
class Scorer:
    """`goal` is None where a ready-made loss solved itself."""

    problem: Problem
    goal: Goal | None
    limits: Sequence[Limit] = ()

    @property
    def sample(self) -> Sample:
        return self.problem.sample if self.goal is None else self.goal.sample

    @property
    def units(self) -> Layout:
        return self.problem.units if self.goal is None else self.goal.units

    @property
    def batches(self) -> Batches:
        return self.sample.batches(self.units.size)

    def series(self, action: Any, what: str = "The action", count: int = 0) -> Array:
        """Any action's score, shaped (chain, batch, unit), with `count` batches if given."""
        goal, units = self.goal, self.problem.units
        batches = replace(self.batches, count=count) if count else self.batches
        if goal is not None and isinstance(goal.space, Box):
            return goal.series(goal.space.point(action, what)[None], batches)[..., 0]
        if goal is None:
            items, positions = [as_ready_made_takes_it(action, units)], np.zeros(units.size, int)
        else:
            items, positions = distinct(action, units)
        choices = Choices(items)
        parts = self.problem.objectives(choices)
        (listed, *_) = parts.values()
        goal = replace(goal, candidates=parts) if isinstance(goal, WorstRegret) else listed
        if self.problem.judges_total:
            return goal.series(positions[None], batches)[..., 0]
        return picked(goal.series(choices.points, batches), positions)

    def check_tails(self, point: np.ndarray, series: Array) -> tuple[Array, Check]:
        if self.goal is None:
            loss = self.problem.ready_made
            assert loss is not None
            return checks.check_ready_made_tails(loss, self.sample, self.units, point, series)
        first = np.zeros(self.units.size, int)
        widening, tails = checks.check_tails(self.goal, point[None], series[..., None], first)
        return widening[:, 0], tails

    def switching_error(self, point: np.ndarray) -> Array | float:
        goal = self.goal
        if isinstance(goal, WorstRegret) and isinstance(goal.space, Box):
            return goal.switching_error(point, self.batches)
        return 0.0

    def baseline_positions(self, choices: Choices) -> np.ndarray:
        return self.point_of(choices, self.problem.baseline)

    def point_of(self, space: Any, action: Any) -> np.ndarray:
        """Of the baseline, or of an action that keeps it for some units."""
        if isinstance(space, Box):
            return space.point(action, "The baseline")
        items, positions = distinct(action, self.units)
        if self.goal is None:  # A test also takes whether to reject.
            items = [space.items[int(item)] if item in (0, 1) else item for item in items]
        return np.array([space.position(item, "The baseline") for item in items])[positions]

    def labelled(self, space: Any, flat: Array) -> Any:
        """Numbers with the labels of the action."""
        loss = self.problem.ready_made
        if loss is not None and loss.part_dim:
            parts = self.units.array(flat, (loss.part_dim,))
            return loss.decode(parts.transpose(..., loss.part_dim))
        return (space.layout if isinstance(space, Box) else self.units).wrap(flat)


def as_ready_made_takes_it(action: Any, units: Layout) -> Any:
    if isinstance(action, xr.DataArray):
        return units.ordered(action, "the action")
    return units.wrap(units.flat(action, "the action")) if units.dims else action


def distinct(action: Any, units: Layout) -> tuple[list[Any], np.ndarray]:
    """The items of a list that the units take, and each unit's position among them."""
    if not units.dims or not (isinstance(action, xr.DataArray | dict) or hasattr(action, "iloc")):
        return [plain(action)], np.zeros(units.size, int)
    places: dict[Any, int] = {}
    positions = [places.setdefault(plain(a), len(places)) for a in units.flat(action, "the action")]
    return list(places), np.array(positions)
