"""Nodes about each data set's own posterior mode, in the sampler's unconstrained space."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from pmdecide.model.density import Density
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.many_posteriors import Frames, find_frames, log_reference, standard_nodes
from pmdecide.numerics.target import Array, Indices
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.posteriors import MIN_EFFECTIVE, Solved, chunks, normalised, solve_on_nodes

LINE_NODES = (48, 192, 768, 3072, 12_288)
SPACE_NODES = (256, 1024, 4096, 16_384, 65_536)
SURPRISE = np.log(100)


@dataclass(frozen=True)
class _Found:
    """Solved rows, with the frames that solved them and the log of their marginal likelihoods."""

    solved: Solved
    frames: Frames
    log_mass: Array


@dataclass(frozen=True)
class Local:
    """`names` are the variables that the loss reads, and `pool` holds points to start from."""

    simulator: Simulator
    likelihood: Likelihood
    prior: Density
    best: BestActions
    names: Sequence[str]
    pool: Array
    tolerance: float

    @property
    def size(self) -> int:
        return self.pool.shape[1]

    @property
    def name(self) -> str:
        kind = "quadrature" if self.size == 1 else "quasi-random importance sampling"
        return f"{kind} about each mode"

    def solve(self, data: Values, rows: Indices) -> Iterator[Solved]:
        return (found.solved for found in self._adapt(data, rows))

    def missed(self, data: Values, truth: Array) -> float:
        """The share of data sets whose true parameters lie where their nodes did not look.

        The truth is one exact draw from its data set's posterior, so it exposes a missed mode.
        """
        missed = 0
        for found in self._adapt(data, np.arange(len(truth))):
            rows = found.solved.rows
            height = self._evaluate(truth[rows][None], take(data, rows))[1][0] - found.log_mass
            reference = log_reference(found.frames.standardise(truth[rows]))
            missed += np.sum(height - reference > SURPRISE)
        return missed / len(truth)

    def _adapt(self, data: Values, rows: Indices) -> Iterator[_Found]:
        counts = LINE_NODES if self.size == 1 else SPACE_NODES
        width = max(self.size, sum(self.simulator.examples[name].size for name in self.names))
        for part in chunks(rows, self.size * max(len(self.pool), self.size**2)):
            frames, pending = self._frames(take(data, part), len(part)), np.arange(len(part))
            for count in counts:
                done = [part[:0]]
                for some in chunks(pending, count * width):
                    found, moved = self._round(data, part[some], frames[some], count, counts[-1])
                    frames.centre[some], frames.scale[some] = moved.centre, moved.scale
                    if found is not None and len(found.solved.rows):
                        done.append(found.solved.rows)
                        yield found
                pending = pending[~np.isin(part[pending], np.concatenate(done))]

    def _frames(self, data: Values, count: int) -> Frames:
        return find_frames(lambda x, rows: self._evaluate(x, take(data, rows))[1], count, self.pool)

    def _round(
        self, data: Values, rows: Indices, frames: Frames, count: int, most: int
    ) -> tuple[_Found | None, Frames]:
        """What `count` nodes solve, and frames that fit better in case more are needed."""
        nodes, log_volume = standard_nodes(self.size, count)
        values, log_joint = self._evaluate(frames.place(nodes), take(data, rows))
        log_weights = log_joint + log_volume[:, None]
        weights, effective = normalised(log_weights)
        if self.size == 1:
            fits = np.flatnonzero((effective >= 6) & (weights[0] + weights[-1] < 1e-6))
        else:
            fits = np.flatnonzero(effective >= np.clip(count / 8, MIN_EFFECTIVE, 1000))
        found = None
        if len(fits):
            log_weights = log_weights[:, fits]
            values = self._for_loss(take(values, np.s_[:, fits]), log_weights)
            solved = solve_on_nodes(self.best, rows[fits], values, log_weights)
            good = solved.good(self.tolerance, effective[fits], count == most)
            log_mass = logsumexp(log_weights[:, good], axis=0)
            found = _Found(solved.where(good), frames[fits[good]], log_mass)
        return found, frames.matched(nodes, weights)

    def _evaluate(self, points: Array, data: Values) -> tuple[dict[str, Any], Array]:
        """The parameters and log joint density at points shaped (nodes, data sets, size)."""
        flat, shape = points.reshape(-1, self.size), points.shape[:2]
        values = self.simulator.space.constrain(flat)
        values = {name: value.reshape(*shape, *value.shape[1:]) for name, value in values.items()}
        log_prior = self.prior.log_density(flat).reshape(shape)
        with np.errstate(invalid="ignore"):
            total = log_prior + self.likelihood.table(values, data)
        return values, np.where(np.isfinite(total), total, -np.inf)

    def _for_loss(self, values: Values, log_weights: Array) -> dict[str, Any]:
        """Nodes of no weight may hold NaN or overflow, so they become copies of the best one."""
        shape, top = log_weights.shape, log_weights.argmax(axis=0)
        nodes, rows = np.nonzero(log_weights < log_weights.max(axis=0) - 700)
        for value in values.values():
            value[nodes, rows] = value[top[rows], rows]
        flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}
        drawn = self.simulator.draw(flat, log_weights.size, np.random.default_rng(0), self.names)
        return {
            name: value.reshape(*(shape if len(value) > 1 else (1, 1)), *value.shape[1:])
            for name, value in drawn.items()
        }
