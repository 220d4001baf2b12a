"""The integral of a truncated target, whose region is known only by a yes-or-no test.

`search` finds the region, however far out it lies. Chains then sample inside it, and the
bridge integrates. Proposals are fitted to gradients, which a wall falsifies: they no longer
average zero. So the wall is given a stand-in, a quadratic potential whose force restores that
balance. It only steers. The draws and the integral are those of the truncated target itself.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pmdecide.errors import ConvergenceError
from pmdecide.hypotheses.family import pooled
from pmdecide.hypotheses.regions.search import MAX_DIRECTIONS, Inside, find_points
from pmdecide.inference.bridge import (
    Estimate,
    Pair,
    bridge_until_precise,
    first_estimate,
    longer_chains,
)
from pmdecide.inference.budget import MAX_EVALUATIONS, Budget
from pmdecide.inference.flow.fitting import LAPLACE, Draws, fit_to_draws
from pmdecide.inference.flow.latent_choice import FUNNEL_RANGE
from pmdecide.inference.flow.proposal import Proposal, log_normal
from pmdecide.inference.flow.structure import Structure, structure_at
from pmdecide.inference.hmc import Ensemble
from pmdecide.inference.integral import Integral, log_integral
from pmdecide.inference.sampler import DRAWS, LINEAR_LAG, without_stragglers
from pmdecide.inference.targets import Wrapper
from pmdecide.stats.mcse import drift
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask, Target, work_of

# Enough chains for a sign test to see them drift, and of a length that makes about 4,000 draws.
CHAINS, LENGTH = 128, 32
# A far region is reached slowly, so the warm-up may take many rounds.
MAX_ROUNDS = 60
# Before each trajectory come up to this many Gibbs steps, each over a row of this many points.
MAX_LINES, ROW = 4, 6
# Annealing gains little against a wall, so the first estimate gets no room for it.
FIRST_EVALUATIONS = 90_000
# Along a curved wall a chain needs this many moves to forget its place.
THINNING = 2
# A round of warm-up has this many moves, and ends it if it is the second in a row without drift.
ROUND = 8
# Draws inside a region are dear, so the error may pass its target by this factor.
SLACK = 1.4
# A latent value this many conditional standard deviations out is no place for a chain to start.
FARTHEST_NORMAL = 6.0


@dataclass(frozen=True)
class _Cushioned(Wrapper):
    """The whole target times the walls' stand-in, which is quadratic in `features`."""

    walls: Indices
    centre: Array
    directions: Array
    push: Array
    stiffness: Array

    @classmethod
    def fitted(cls, whole: Target, walls: Indices, points: Array) -> "_Cushioned":
        own = points[:, walls]
        centre, spread = own.mean(axis=0), own.std(axis=0) + 1e-300
        unit = (own - centre) / spread
        slopes = np.nan_to_num(whole.value_and_gradient(points)[1][:, walls]) * spread
        if len(walls) <= MAX_DIRECTIONS:
            axes = np.linalg.svd(unit, full_matrices=False)[2].T
        else:
            axes = slopes.mean(axis=0)[:, None] / (np.linalg.norm(slopes.mean(axis=0)) + 1e-300)
        widths = (unit @ axes).std(axis=0) + 1e-12
        features, forces = unit @ axes / widths, slopes @ axes * widths
        balance = forces.T @ features / len(points)
        stiffness = (balance + balance.T) / 2 + np.eye(len(widths))
        directions = axes / widths / spread[:, None]
        return cls(whole, walls, centre, directions, -forces.mean(axis=0), stiffness)

    def cushion(self, points: Array) -> tuple[Array, Array]:
        """The log of the stand-in, and its gradient in the walls' coordinates."""
        features = (points[:, self.walls] - self.centre) @ self.directions
        pull = features @ self.stiffness
        value = (features * (self.push - pull / 2)).sum(axis=1)
        return value, (self.push - pull) @ self.directions.T

    def log_density(self, points: Array) -> Array:
        return self.whole.log_density(points) + self.cushion(points)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.whole.value_and_gradient(points)
        extra, force = self.cushion(points)
        gradient = np.array(gradient)
        gradient[:, self.walls] += force
        return value + extra, gradient


@dataclass(frozen=True)
class _Truncated(Wrapper):
    """A target that is zero outside a region. Its gradient includes the push of the walls."""

    smooth: _Cushioned
    inside: Inside

    def log_density(self, points: Array) -> Array:
        values, is_inside = np.full(len(points), -np.inf), self.inside(points)
        if is_inside.any():
            values[is_inside] = self.whole.log_density(points[is_inside])
        return values

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.smooth.value_and_gradient(points)
        value = value - self.smooth.cushion(points)[0]
        return np.where(self.inside(points), value, -np.inf), gradient

    def log_factor(self, points: Array) -> Array:
        """What turns the cushioned target into this one."""
        return np.where(self.inside(points), -self.smooth.cushion(points)[0], -np.inf)

    def line_moves(self, earlier: Array, chains: Ensemble, rng: np.random.Generator) -> Ensemble:
        """Gibbs steps over short rows of points, which no tail or corner can trap.

        A row follows one coordinate, or the difference between two `earlier` draws.
        """
        walls, points, count = self.smooth.walls, chains.points, chains.count
        for _ in range(lines := min(len(walls), MAX_LINES)):
            first, second = earlier[rng.integers(len(earlier), size=(2, count))]
            steps = np.zeros_like(first)
            steps[:, walls] = (first - second)[:, walls]
            single = rng.choice(walls, (count, 1)) == np.arange(steps.shape[1])
            steps *= single | (rng.random((count, 1)) < 0.4)
            shorter = np.where(rng.random(count) < 0.3, 1.0, np.exp(rng.uniform(-3, 0, count)))
            offsets = (np.arange(ROW) - rng.integers(ROW, size=(count, 1))) * shorter[:, None]
            row = points[:, None] + offsets[..., None] * steps[:, None]
            scores = np.nan_to_num(self.log_density(row.reshape(count * ROW, -1)), nan=-np.inf)
            scores = scores.reshape(count, ROW) + rng.gumbel(size=(count, ROW))
            points = row[np.arange(count), scores.argmax(axis=1)]
        return replace(chains, evaluations=chains.evaluations + lines * count * ROW).restarted(
            points
        )


@dataclass(frozen=True)
class _Sampler:
    """Hamiltonian moves on the cushioned target, whose Metropolis test puts the walls back."""

    target: Target
    inside: Inside
    walls: Indices
    structure: Structure

    def fitted(self, draws: Array, start: Array, step_size: Array | float = 0.8) -> Ensemble:
        """Chains at `start`, with the cushion and the proposal fitted to `draws`."""
        draws = draws.reshape(-1, draws.shape[-1])
        smooth = _Cushioned.fitted(self.target, self.walls, draws)
        truncated = _Truncated(self.target, smooth, self.inside)
        return Ensemble.start(
            smooth,
            fit_to_draws(Draws.at(smooth, draws), self.structure),
            start,
            step_size=step_size,
            target_accept=0.7,
            log_factor=truncated.log_factor,
            moves=(partial(truncated.line_moves, draws),),
        )

    def refitted(self, chains: Ensemble, draws: Array) -> Ensemble:
        return self.fitted(draws, chains.points, chains.step_size)

    def truncated(self, chains: Ensemble) -> _Truncated:
        assert isinstance(chains.target, _Cushioned)
        return _Truncated(self.target, chains.target, self.inside)

    def warmed_up(self, start: Array, rng: np.random.Generator) -> Ensemble:
        rows = rng.permutation(max(len(start), CHAINS))[:CHAINS] % len(start)
        chains, calm = self.fitted(start[:DRAWS], start[rows]), 0
        for _ in range(MAX_ROUNDS):
            chains, trace = chains.warmup(rng, ROUND)
            calm = 0 if self._is_drifting(trace.points) else calm + 1
            seen = trace.points[:, ROUND // 2 :]
            if calm:
                # Only now: while they drift, those behind may be bound for a part of their own.
                uncushioned = replace(chains, target=self.target)
                chains, seen = without_stragglers(uncushioned, trace, LINEAR_LAG, rng)
            chains = self.refitted(chains, seen)
            if calm == 2:
                return chains
        raise ConvergenceError("Chains inside it were still drifting at the end of their warm-up.")

    def _is_drifting(self, points: Array) -> bool:
        """Whether more chains went one way than chance allows: in density, in place or outwards."""
        ends, walls = points[:, [0, -1]], self.walls
        log_densities = self.target.log_density(ends.reshape(-1, ends.shape[2])).reshape(-1, 2, 1)
        distances = np.abs(ends[..., walls] - np.median(points[..., walls], axis=(0, 1)))
        monitored = np.concatenate([log_densities, ends, distances], axis=2)
        z_score, by_chance = drift(np.sign(monitored[:, 1] - monitored[:, 0]))
        return z_score > 0.5 + by_chance


@dataclass(frozen=True)
class _NonCentred(Wrapper):
    """`whole`, with its latent values as the normals that `flow` makes them from."""

    flow: Proposal

    @property
    def work(self) -> int:
        return work_of(self.whole) + self.flow.work

    def placed(self, states: Array) -> Array:
        return self.flow.from_normal(states)[0]

    def log_density(self, points: Array) -> Array:
        placed, log_q = self.flow.from_normal(points)
        return self.whole.log_density(placed) - log_q + log_normal(points.T)

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        _, log_ratio, gradient = self.flow.mismatch(self.whole, points.T)
        return log_ratio + log_normal(points.T), gradient.T - points


@dataclass(frozen=True)
class _ScalarsTied(Wrapper):
    """`whole`, with its scalars as one variable, which makes hyperparameters of them all.

    As a latent value in a neck, a hierarchy's mean would have a precision that is lost in rounding.
    """

    @property
    def blocks(self) -> Indices:
        blocks = np.asarray(self.whole.blocks)
        is_scalar = np.bincount(blocks)[blocks] == 1
        return np.where(is_scalar & ~is_scalar.all(), blocks[is_scalar.argmax()], blocks)

    def log_density(self, points: Array) -> Array:
        return self.whole.log_density(points)

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        return self.whole.value_and_gradient(points)


@np.errstate(all="ignore")
def truncated_integral(
    target: Target,
    inside: Inside,
    start: Array,
    walls: Indices,
    draws: Array,
    rng: np.random.Generator,
    **limits: Any,
) -> Integral:
    """The integral over the region, from some points inside it and `draws` of the whole.

    Chains can't go down a funnel's neck, so they sample a funnel in non-centred coordinates.
    """
    tied, own = _ScalarsTied(target), fixed_stream()
    layer = structure_at(tied, draws, own).with_latent(tied, draws, own).latent
    if not layer or np.ptp(layer.inverse(draws.T.copy())) < FUNNEL_RANGE * len(layer.latent):
        return _against_walls(target, inside, start, walls, rng, **limits)
    layers = (layer.rotation, layer) if layer.rotation else (layer,)
    smooth = _NonCentred(target, Proposal(draws.shape[1], layers, LAPLACE))

    def holds(states: Array) -> Mask:
        return inside(smooth.placed(states))

    start, draws = (smooth.flow.to_normal(points)[0] for points in (start, draws))
    # A search that knew of no neck left the latent values too wide for it, so it is made again.
    known = start[np.abs(start[:, layer.latent]).max(axis=1) < FARTHEST_NORMAL]
    every = np.arange(draws.shape[1])
    closer, walls = find_points(smooth, holds, draws, every, rng, known)
    start = closer if len(closer) else start
    found = _against_walls(smooth, holds, start, walls, rng, **limits)
    points = smooth.placed(pooled(found.points)).reshape(found.points.shape)
    proposal = replace(found.proposal, layers=(*layers, *found.proposal.layers))
    return replace(found, points=points, proposal=proposal)


def _against_walls(
    target: Target,
    inside: Inside,
    start: Array,
    walls: Indices,
    rng: np.random.Generator,
    *,
    target_mcse: float,
    max_evaluations: int = MAX_EVALUATIONS,
) -> Integral:
    structure = structure_at(_Cushioned.fitted(target, walls, start), start, rng)
    sampler = _Sampler(target, inside, walls, structure)
    chains, trace = sampler.warmed_up(start, rng).sample(rng, LENGTH, thin=THINNING)
    found = log_integral(
        sampler.truncated(chains),
        trace.joined,
        rng=rng,
        target_mcse=target_mcse,
        max_evaluations=min(max_evaluations, FIRST_EVALUATIONS),
    )
    if found.mcse <= SLACK * target_mcse:
        return found
    budget = Budget(SLACK * target_mcse, max_evaluations)
    longer = _longer_bridge(sampler, sampler.refitted(chains, found.points), budget, rng)
    if longer.mcse > found.mcse:
        return found
    met_target = longer.mcse <= target_mcse
    return replace(found, log_value=longer.log_value, mcse=longer.mcse, met_target=met_target)


def _longer_bridge(
    sampler: _Sampler, chains: Ensemble, budget: Budget, rng: np.random.Generator
) -> Estimate:
    """Corners and separate parts overlap any proposal thinly, which more draws make up for."""

    def further_draws() -> Array:
        nonlocal chains
        before, (chains, trace) = chains.evaluations, chains.sample(rng, LENGTH)
        budget.spend(chains.evaluations - before, "sampling")
        return trace.points

    pair = Pair.of(sampler.truncated(chains), chains.proposal, further_draws())
    estimate = first_estimate([pair], budget, rng)
    return bridge_until_precise(estimate, budget, rng, [longer_chains(further_draws)])
