"""Draw from a target that is cut down to a region, and present it to the bridge as a smooth one.

Proposals are fitted to gradients, which a wall falsifies: they no longer average zero. So the wall
is given a stand-in, a quadratic potential whose force restores that balance. It only steers. The
draws and the integral are those of the truncated target itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmdecide.errors import ConvergenceError
from pmdecide.hypotheses.reach import Inside
from pmdecide.inference.bridge import Bridge, bridge
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.structure import structure_at
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.inference.integral import MAX_EVALUATIONS, Integral, log_integral
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.inference.targets import Wrapper
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.means import drift, effective_size
from pmdecide.numerics.target import Array, Indices, Target

CHAINS = 128
MAX_DIRECTIONS = 24
MAX_ROUNDS = 60
MAX_STEPS = 16
MAX_LINES = 4
ROW = 6
FIRST_EVALUATIONS = 90_000
# About how many evaluations one draw takes.
DRAW_COST = 40
# Draws inside a region are dear, so the error may pass its target by this factor.
SLACK = 1.4
# Long moves cross between the parts of a region, and short ones stay within narrow walls.
TURNS = (1.0, 0.5, 1.0, 0.2)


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
        heights, is_inside = np.full(len(points), -np.inf), self.inside(points)
        if is_inside.any():
            heights[is_inside] = self.whole.log_density(points[is_inside])
        return heights

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.smooth.value_and_gradient(points)
        value = value - self.smooth.cushion(points)[0]
        return np.where(self.inside(points), value, -np.inf), gradient


def truncated_integral(
    target: Target,
    inside: Inside,
    start: Array,
    walls: Indices,
    rng: np.random.Generator,
    *,
    target_mcse: float,
    max_evaluations: int = MAX_EVALUATIONS,
) -> Integral:
    """The integral of the target over the region, from some points inside it."""
    run = _warmed_up(target, inside, start, walls, rng)
    points = run.collect(32)
    efficiency = effective_size(points[..., walls[:MAX_DIRECTIONS]]).min() / points[..., 0].size
    if efficiency < 0.2:
        run.refit(points)
        points = run.collect(32, thinning=int(min(6, np.ceil(0.3 / efficiency))))
    truncated, points = _Truncated(run.target, run.smooth, inside), _end_to_end(points)
    # Annealing gains little against a wall, so the first estimate gets no room for it.
    first = min(max_evaluations, FIRST_EVALUATIONS)
    found = log_integral(truncated, points, rng=rng, target_mcse=target_mcse, max_evaluations=first)
    if found.mcse <= SLACK * target_mcse:
        return found
    run.refit(found.points)
    longer = _longer_bridge(run, SLACK * target_mcse, max_evaluations // 2)
    if longer.mcse > found.mcse:
        return found
    met_target = longer.mcse <= target_mcse
    return replace(found, log_value=longer.log_value, mcse=longer.mcse, met_target=met_target)


def _longer_bridge(run: "_Run", target_mcse: float, most: int) -> Bridge:
    """Corners and separate parts overlap any proposal thinly, which more draws make up for."""
    truncated, proposal = _Truncated(run.target, run.smooth, run.inside), run.proposal
    count = min(20_000, MEMORY_ELEMENTS // proposal.size)
    at_posterior, at_proposal = np.empty((CHAINS, 0)), np.empty(0)
    needs_draws = needs_proposals = True
    while needs_draws or needs_proposals:
        if needs_draws:
            flat = run.collect(32).reshape(-1, proposal.size)
            ratios = truncated.log_density(flat) - proposal.log_density(flat)
            at_posterior = np.hstack([at_posterior, ratios.reshape(CHAINS, -1)])
        for _ in range(needs_proposals * (2 + len(at_proposal) // count // 2)):
            points, log_q = proposal.draw(run.rng, count)
            ratios = np.nan_to_num(truncated.log_density(points) - log_q, nan=-np.inf)
            at_proposal = np.append(at_proposal, ratios)
        found = bridge(at_posterior, at_proposal)
        enough = target_mcse**2 / 2 if found.mcse > target_mcse else np.inf
        needs_draws = found.posterior_variance > enough and at_posterior.size * DRAW_COST < most
        needs_proposals = found.proposal_variance > enough and len(at_proposal) < most
    return found


def _end_to_end(points: Array) -> Array:
    return points.reshape(CHAINS_RETURNED, -1, points.shape[2])


def _warmed_up(
    target: Target, inside: Inside, start: Array, walls: Indices, rng: np.random.Generator
) -> "_Run":
    run = _Run(target, inside, walls, rng, start)
    calm = 0
    for _ in range(MAX_ROUNDS):
        points = run.collect(8, adapt=True)
        calm = 0 if _is_drifting(target, points, walls) else calm + 1
        run.refit(points[:, 0 if calm else 4 :])
        if calm == 2:
            return run
    raise ConvergenceError("Chains inside it were still drifting at the end of their warm-up.")


def _is_drifting(target: Target, points: Array, walls: Indices) -> bool:
    """Whether more chains went one way than chance allows: in density, in place or outwards."""
    ends = points[:, [0, -1]]
    heights = target.log_density(ends.reshape(-1, ends.shape[2])).reshape(-1, 2, 1)
    distances = np.abs(ends[..., walls] - np.median(points[..., walls], axis=(0, 1)))
    rose = np.sign(np.diff(np.concatenate([heights, ends, distances], axis=2), axis=1)[:, 0])
    surprise, chance = drift(rose)
    return surprise > 0.5 + chance


class _Run:
    """Hamiltonian moves on the cushioned target, then a second test that puts the walls back."""

    def __init__(
        self, target: Target, inside: Inside, walls: Indices, rng: np.random.Generator, start: Array
    ) -> None:
        self.target, self.inside, self.walls, self.rng = target, inside, walls, rng
        self.points = start[rng.permutation(max(len(start), CHAINS))[:CHAINS] % len(start)]
        self.step = 0.8
        self.structure = structure_at(_Cushioned.fitted(target, walls, start), start, rng)
        self.refit(start[None, :4000])

    def refit(self, points: Array) -> None:
        points = self.earlier = points.reshape(-1, points.shape[2])
        self.smooth = _Cushioned.fitted(self.target, self.walls, points)
        draws = Draws(points, *self.smooth.value_and_gradient(points))
        self.proposal = fit_to_draws(draws, self.structure)

    def collect(self, count: int, *, thinning: int = 1, adapt: bool = False) -> Array:
        """Draws shaped (chain, draw, size)."""
        points = np.empty((CHAINS, count, self.proposal.size))
        for i in range(count * thinning):
            self._move(QUARTER_TURN * TURNS[i % len(TURNS)], adapt)
            for _ in range(min(len(self.walls), MAX_LINES)):
                self._move_along_lines()
            points[:, i // thinning] = self.points
        return points

    def _move_along_lines(self) -> None:
        """A Gibbs step over a short row of points, which no tail or corner can trap.

        A row follows one coordinate, or the difference between two earlier draws.
        """
        rng, rows = self.rng, np.arange(CHAINS)
        first, second = self.earlier[rng.integers(len(self.earlier), size=(2, CHAINS))]
        steps = np.zeros_like(first)
        steps[:, self.walls] = (first - second)[:, self.walls]
        single = self.walls[rng.integers(len(self.walls), size=(CHAINS, 1))] == np.arange(
            steps.shape[1]
        )
        steps *= single | (rng.random((CHAINS, 1)) < 0.4)
        shorter = np.where(rng.random(CHAINS) < 0.3, 1.0, np.exp(rng.uniform(-3, 0, CHAINS)))
        offsets = (np.arange(ROW) - rng.integers(ROW, size=(CHAINS, 1))) * shorter[:, None]
        row = self.points[:, None] + offsets[..., None] * steps[:, None]
        truncated = _Truncated(self.target, self.smooth, self.inside)
        heights = truncated.log_density(row.reshape(CHAINS * ROW, -1))
        scores = np.nan_to_num(heights, nan=-np.inf).reshape(CHAINS, ROW) + rng.gumbel(
            size=(CHAINS, ROW)
        )
        self.points = row[rows, scores.argmax(axis=1)]

    def _move(self, turn: float, adapt: bool) -> None:
        chains = Chains.at(self.smooth, self.proposal, self.proposal.to_normal(self.points)[0].T)
        count = int(min(np.ceil(turn / self.step), MAX_STEPS))
        step = jittered(min(self.step, turn / count), CHAINS, self.rng)
        moved, acceptance = move(
            self.smooth, self.proposal, chains, self.rng, step=step, count=count
        )
        if adapt and (turn >= self.step or acceptance.mean() < 0.8):
            self.step = float(adapted(self.step, acceptance.mean() + 0.1, rate=1.5))
        tried = moved.points.T
        gain = self.smooth.cushion(self.points)[0] - self.smooth.cushion(tried)[0]
        kept = self.inside(tried) & (gain > -self.rng.exponential(size=CHAINS))
        self.points = np.where(kept[:, None], tried, self.points)
