"""Nodes on slices along one scale parameter, for the funnels and ridges of hierarchical models."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pmdecide.model.variables import Values, take
from pmdecide.numerics.many_posteriors import Frames, log_reference
from pmdecide.numerics.sliced_posteriors import (
    FINE,
    Slices,
    find_slices,
    fit_slices,
    recut,
    sliced_nodes,
)
from pmdecide.numerics.target import Array, Indices
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.joint import Joint
from pmdecide.rules.posteriors import (
    MIN_EFFECTIVE,
    SPACE_NODES,
    BayesActions,
    chunks,
    normalised,
    solve_on_nodes,
)


@dataclass(frozen=True)
class Nested:
    """`axis` is the coordinate of the variable `outer`, given which the rest is near normal."""

    joint: Joint
    best: BestActions
    tolerance: float
    outer: str
    axis: int

    @property
    def name(self) -> str:
        return f"importance sampling on slices along {self.outer}"

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]:
        joint = self.joint
        for part in chunks(rows, FINE * joint.size**3 // 8 + FINE * joint.pool.size):
            slices = find_slices(joint.given(take(data, part)), len(part), self.axis, joint.pool)
            pending = slices.is_resolved
            for level, count in enumerate(SPACE_NODES[1:]):
                part, slices = part[pending], slices[pending]
                if level == 1 and len(part):
                    slices = recut(joint.given(take(data, part)), self.axis, slices, 2 * FINE)
                pending = np.ones(len(part), bool)
                for some in chunks(np.arange(len(part)), count * joint.width):
                    if (solved := self._round(data, part[some], slices[some], count)) is not None:
                        pending &= ~np.isin(part, solved.rows)
                        yield solved

    def _round(
        self, data: Values, rows: Indices, slices: Slices, count: int
    ) -> BayesActions | None:
        points, log_volume = sliced_nodes(slices, self.axis, count)
        values, log_joint = self.joint.evaluate(points, take(data, rows))
        effective = normalised(log_joint + log_volume)[1]
        fits = np.flatnonzero(effective >= np.clip(count / 16, MIN_EFFECTIVE, 1000))
        if not len(fits):
            return None
        log_weights = (log_joint + log_volume)[:, fits]
        values = self.joint.for_loss(take(values, np.s_[:, fits]), log_weights)
        solved = solve_on_nodes(self.best, rows[fits], values, log_weights)
        return solved.where(solved.good(self.tolerance, effective[fits], count == SPACE_NODES[-1]))

    def misfit(self, data: Values, truth: Array) -> Array:
        """How far the log posterior at each truth is above the normal fitted to its slice."""
        return self._at_truth(data, truth)[0]

    def missed(self, data: Values, truth: Array) -> float:
        """The share of data sets whose true parameters lie where their slice would not look."""
        misfit, frames = self._at_truth(data, truth)
        z = frames.standardise(np.delete(truth, self.axis, axis=1))
        log_normal = -((z**2).sum(axis=1) + z.shape[1] * np.log(2 * np.pi)) / 2
        centre = np.insert(frames.centre, self.axis, truth[:, self.axis], axis=1)
        surprise = misfit + log_normal - log_reference(z)
        return self.joint.missed(data, truth, centre, surprise) / len(truth)

    def _at_truth(self, data: Values, truth: Array) -> tuple[Array, Frames]:
        log_joint = self.joint.given(data)
        found = fit_slices(log_joint, self.axis, truth[:, [self.axis]], self.joint.pool)
        frames = found.frames[:, 0]
        heights = log_joint(truth[None], np.arange(len(truth)))[0]
        peaks = found.log_mass[:, 0] - frames.log_volume
        return frames.misfit(np.delete(truth, self.axis, axis=1), heights, peaks), frames
