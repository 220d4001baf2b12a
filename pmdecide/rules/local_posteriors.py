"""Nodes about each data set's own posterior mode, in the sampler's unconstrained space."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp

from pmdecide.model.variables import Values, take
from pmdecide.numerics.many_posteriors import Frames, find_frames, log_reference, standard_nodes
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

LINE_NODES = (48, 192, 768, 3072, 12_288)


@dataclass(frozen=True)
class _Found:
    """Solved rows, with the frames that solved them and the log of their marginal likelihoods."""

    solved: BayesActions
    frames: Frames
    log_mass: Array


@dataclass(frozen=True)
class Local:
    """For posteriors with one mode, and not far from normal unless they have one dimension."""

    joint: Joint
    best: BestActions
    tolerance: float

    @property
    def name(self) -> str:
        kind = "quadrature" if self.joint.size == 1 else "quasi-random importance sampling"
        return f"{kind} about each mode"

    def solve(self, data: Values, rows: Indices) -> Iterator[BayesActions]:
        return (found.solved for found in self._adapt(data, rows))

    def misfit(self, data: Values, truth: Array) -> Array:
        """How far the log posterior at each truth is above its normal approximation."""
        log_joint, rows = self.joint.given(data), np.arange(len(truth))
        frames = find_frames(log_joint, len(truth), self.joint.pool)
        return frames.misfit(truth, *log_joint(np.stack([truth, frames.centre]), rows))

    def missed(self, data: Values, truth: Array) -> float:
        """The share of data sets whose true parameters lie where their nodes did not look."""
        missed = 0.0
        for found in replace(self, tolerance=np.inf)._adapt(data, np.arange(len(truth))):
            rows = found.solved.rows
            height = self.joint.given(data)(truth[rows][None], rows)[0] - found.log_mass
            surprise = height - log_reference(found.frames.standardise(truth[rows]))
            missed += self.joint.missed(
                take(data, rows), truth[rows], found.frames.centre, surprise
            )
        return missed / len(truth)

    def _adapt(self, data: Values, rows: Indices) -> Iterator[_Found]:
        joint = self.joint
        counts = LINE_NODES if joint.size == 1 else SPACE_NODES
        for part in chunks(rows, joint.size * max(len(joint.pool), joint.size**2)):
            frames = find_frames(joint.given(take(data, part)), len(part), joint.pool)
            pending = np.arange(len(part))
            for count in counts:
                done = [part[:0]]
                for some in chunks(pending, count * joint.width):
                    found, moved = self._round(data, part[some], frames[some], count, counts[-1])
                    frames.centre[some], frames.scale[some] = moved.centre, moved.scale
                    if found is not None and len(found.solved.rows):
                        done.append(found.solved.rows)
                        yield found
                pending = pending[~np.isin(part[pending], np.concatenate(done))]

    def _round(
        self, data: Values, rows: Indices, frames: Frames, count: int, most: int
    ) -> tuple[_Found | None, Frames]:
        """What `count` nodes solve, and frames that fit better in case more are needed."""
        on_line = self.joint.size == 1
        nodes, log_volume = standard_nodes(self.joint.size, count, quadrature=on_line)
        values, log_joint = self.joint.evaluate(frames.place(nodes), take(data, rows))
        log_weights = log_joint + log_volume[:, None]
        weights, effective = normalised(log_weights)
        if on_line:
            fits = np.flatnonzero((effective >= 6) & (weights[0] + weights[-1] < 1e-6))
        else:
            fits = np.flatnonzero(effective >= np.clip(count / 8, MIN_EFFECTIVE, 1000))
        found = None
        if len(fits):
            log_weights = log_weights[:, fits]
            values = self.joint.for_loss(take(values, np.s_[:, fits]), log_weights)
            solved = solve_on_nodes(self.best, rows[fits], values, log_weights)
            if on_line:
                # Half of a grid errs by four times as much, not twice as half of a sample does.
                good = solved.good(4 * self.tolerance, np.inf, count == most)
            else:
                good = solved.good(self.tolerance, effective[fits], count == most)
            log_mass = logsumexp(log_weights[:, good], axis=0)
            found = _Found(solved.where(good), frames[fits[good]], log_mass)
        return found, frames.matched(nodes, weights)
