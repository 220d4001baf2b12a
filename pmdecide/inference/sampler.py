"""Draw from a target with many Hamiltonian chains, preconditioned by a proposal fitted to them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from pmdecide.errors import ConvergenceError
from pmdecide.inference.flow.linear import Diagonal, fit_diagonal
from pmdecide.inference.flow.stack import Proposal
from pmdecide.inference.flow.structure import Structure
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, jump, move
from pmdecide.inference.proposal import Draws, fit_to_draws, structure_at
from pmdecide.numerics.means import drift, effective_size
from pmdecide.numerics.target import Advance, Array, Target

CHAINS_RETURNED = 4
MAX_STEPS = 32
MAX_ROUNDS = 30
MAX_THINNING = 8
# The share of a round of warm-up that may lie beyond the reach of the round before.
MAX_GROWTH = 0.015
MAX_RICH_FITS = 8
# A chain is stuck where the proposal is this much too low, on the log scale.
STUCK = 8.0
# Every coordinate must be worth at least this share of the draws.
LEAST_EFFICIENCY = 0.1


@dataclass(frozen=True)
class Sample:
    """Draws shaped (chain, draw, size), and the proposal that preconditioned them.

    Each chain is many short, independent ones laid end to end.
    """

    points: Array
    proposal: Proposal
    evaluations: int = 0


def sample(
    target: Target,
    start: Array,
    rng: np.random.Generator,
    *,
    draws: int = 4000,
    advance: Advance | None = None,
    settled: bool = False,
    max_evaluations: float = np.inf,
) -> Sample:
    """Sample from one starting point, or from the draws of a nearby distribution.

    Chains that lag far behind in warm-up are restarted beside the others, unless `settled` says
    that `start` holds draws of this very target, which may be in modes of their own.
    """
    size, length = start.shape[1], -(-draws // CHAINS_RETURNED)
    if not size:
        return Sample(np.empty((CHAINS_RETURNED, length, 0)), Proposal(0, (), "none"))
    report = advance or (lambda stage, done: None)
    run = _Run(target, start, rng, count=128 if size <= 200 else 64, limit=max_evaluations)
    if settled and np.ptp(start, axis=0).all():
        run.start_rich(start[:: max(1, len(start) // 3000)])
    run.warm_up(report, restart=not settled)
    kept = max(12, -(-draws // run.count))
    thinning = 1
    while True:
        report("sampling", 0.7)
        points = run.collect(kept, thinning).reshape(run.count, kept, size)
        efficiency = _efficiency(points)
        if efficiency.min() >= LEAST_EFFICIENCY * min(1, np.sqrt(4000 / draws)):
            break
        if thinning >= MAX_THINNING:
            name = target.names[target.blocks[efficiency.argmin()]]
            raise ConvergenceError(
                f"Chains disagree about {name!r}, even after further sampling: its draws are worth "
                f"{efficiency.min():.1%} of their number, and {LEAST_EFFICIENCY:.0%} is needed. "
                "The posterior may have separate modes, or be improper. Make the model "
                "identifiable, for example with an ordered or a tighter prior, and sample again."
            )
        thinning *= 2
        run.refit(points[:, :: 1 + kept // 48].reshape(-1, size))
        run.collect(4, 1, adapt=True)
    joined = points.reshape(CHAINS_RETURNED, -1, size)[:, :length]
    return Sample(joined, run.proposal, run.evaluations)


def _efficiency(points: Array) -> Array:
    """Effective draws per draw, on ranks so that heavy tails do not disturb it."""
    count = points.shape[0] * points.shape[1]
    ranks = rankdata(points.reshape(count, -1), axis=0).reshape(points.shape)
    return effective_size(ndtri(ranks / (count + 1))) / count


class _Run:
    """The chains, with the proposal and the step that are being tuned to them."""

    def __init__(
        self, target: Target, start: Array, rng: np.random.Generator, count: int, limit: float
    ) -> None:
        self.target, self.rng, self.count, self.limit = target, rng, count, limit
        self.evaluations = 0
        self.structure: Structure | None = None
        self.step: Array | float = np.full(count, 0.5)
        self._reach = start[0], start[0]
        self._plain: Proposal | None = None
        self._plain_step = 0.2
        points = _starting_points(target, start, rng, count)
        gradient = np.nan_to_num(target.value_and_gradient(points)[1])
        spread = fit_diagonal(points.T)
        steepness = np.median(np.abs(gradient - np.median(gradient, axis=0)), axis=0)[:, None]
        scale = np.sqrt(spread.scale / np.maximum(1.5 * steepness, 1e-6 / spread.scale))
        self._use(Proposal(start.shape[1], (Diagonal(spread.shift, scale),), "diagonal"), points)

    def _use(self, proposal: Proposal, points: Array) -> None:
        self.proposal = proposal
        self.chains = Chains.at(self.target, proposal, proposal.to_normal(points)[0].T)

    def start_rich(self, points: Array) -> None:
        self.structure = structure_at(self.target, points, self.rng)
        self.step = min(float(np.median(self.step)), 1.0)
        self.refit(points)

    def warm_up(self, report: Advance, restart: bool) -> None:
        """Linear fits until the chains stop drifting, then rich ones until they stop spreading."""
        for round_ in range(0 if self.structure else MAX_ROUNDS):
            report("warming up", 0.3 * round_ / (round_ + 4))
            points = self.collect(6, 1, adapt=True)
            settled = round_ and self._drift(points) < 2
            if restart:
                points = self._restart_stragglers(points)
            if settled or round_ == MAX_ROUNDS - 1:
                self.start_rich(np.vstack([points, self.collect(6, 1, adapt=True)]))
                break
            self.refit(points)
        earlier: list[Array] = []
        for round_ in range(MAX_RICH_FITS):
            report("warming up", 0.3 + 0.3 * round_ / (round_ + 2))
            points = self.collect(10, 1, adapt=True)
            drifting = self._drift(points) >= 1
            steady = not drifting and self._growth(points) < MAX_GROWTH
            if restart:
                points = self._restart_stragglers(points)
            if steady and (self._is_close or len(earlier) >= 2):
                break
            earlier = [points] if drifting else [*earlier[-2:], points]
            self.refit(np.vstack(earlier))

    def _drift(self, points: Array) -> float:
        """The largest shift over a round, in units of what chance would give."""
        ends = points.reshape(self.count, -1, points.shape[1])[:, [0, -1]].swapaxes(0, 1)
        first, last = (np.column_stack([end, self.target.log_density(end)]) for end in ends)
        largest, chance = drift(np.sign(last - first))
        return largest / (1 + chance)

    def _growth(self, points: Array) -> float:
        """The most that a hyperparameter has strayed beyond what the proposal was fitted to."""
        assert self.structure is not None
        low, high = self._reach
        return float(
            ((points < low) | (points > high))[:, self.structure.watched].mean(axis=0).max()
        )

    def _restart_stragglers(self, points: Array) -> Array:
        level = np.median(self.target.log_density(points).reshape(self.count, -1), axis=1)
        middle, high = np.quantile(level, [0.6, 0.9])
        # Once chains mix well, their levels agree closely, and a small lag marks a trap.
        behind = ~(level > middle - 4 * (high - middle) - (2 if self.structure else 10))
        if not behind.any() or behind.all():
            return points
        source = np.arange(self.count)
        source[behind] = self.rng.choice(source[~behind], behind.sum())
        self.chains = Chains(*(values[..., source] for values in vars(self.chains).values()))
        self.step = self.step[source] if isinstance(self.step, np.ndarray) else self.step
        return points[np.repeat(~behind, len(points) // self.count)]

    def refit(self, points: Array) -> None:
        self.evaluations += len(points)
        self._reach = points.min(axis=0), points.max(axis=0)
        draws = Draws(points, *self.target.value_and_gradient(points))
        self._use(fit_to_draws(draws, self.structure), self.chains.points.T)
        ratio = self.chains.log_ratio
        if self.structure and (self._plain or ratio.max() > np.median(ratio) + STUCK):
            self._plain = fit_to_draws(draws, None)

    @property
    def _is_close(self) -> bool:
        low, high = np.quantile(np.maximum(self.chains.log_ratio, -1e30), [0.05, 0.95])
        return bool(high - low < 2)

    def collect(self, moves: int, thinning: int, *, adapt: bool = False) -> Array:
        """Points grouped by chain."""
        points = np.empty((self.count, moves, self.proposal.size))
        for i in range(moves * thinning):
            if self._plain and i % 3 == 0:
                self._move_plainly(self._plain, adapt)
            self._move(adapt)
            points[:, i // thinning] = self.chains.points.T
        return points.reshape(-1, self.proposal.size)

    def _move_plainly(self, plain: Proposal, adapt: bool) -> None:
        """A move in linear coordinates, which frees chains where the rich proposal is far off."""
        count = int(min(np.ceil(QUARTER_TURN / self._plain_step), MAX_STEPS // 2))
        chains = Chains.at(self.target, plain, plain.to_normal(self.chains.points.T)[0].T)
        step = jittered(self._plain_step, self.count, self.rng)
        chains, acceptance = move(self.target, plain, chains, self.rng, step=step, count=count)
        self._use(self.proposal, chains.points.T)
        self.evaluations += (count + 2) * self.count
        if adapt:
            self._plain_step = float(adapted(self._plain_step, acceptance.mean(), rate=2.0))

    def _move(self, adapt: bool) -> None:
        typical = float(np.median(self.step))
        count = int(min(np.ceil(0.8 * QUARTER_TURN / typical), MAX_STEPS if self.structure else 12))
        step = jittered(np.minimum(self.step, QUARTER_TURN / count), self.count, self.rng)
        if self.structure:
            self.chains = jump(self.target, self.proposal, self.chains, self.rng)
        self.chains, acceptance = move(
            self.target, self.proposal, self.chains, self.rng, step=step, count=count
        )
        self.evaluations += (count + 1) * self.count
        if self.evaluations > self.limit:
            raise ConvergenceError(
                "Further sampling reached the limit on work. Raise max_evaluations, or "
                "reparameterise the model and sample it again."
            )
        if adapt and self.structure is None:
            self.step = adapted(self.step, acceptance, rate=2.0)
        elif adapt:
            # Jumps serve the few chains in stiff places, so those do not set the step.
            self.step = float(adapted(self.step, acceptance.mean() + 0.12, rate=2.0))


def _starting_points(target: Target, start: Array, rng: np.random.Generator, count: int) -> Array:
    """Distinct points of finite density: the given ones, or else a cloud about them."""
    chosen = start[rng.permutation(len(start))[: 4 * count]]
    usable = chosen[np.isfinite(target.log_density(chosen))]
    if len(usable) >= count // 4 and np.ptp(usable, axis=0).all():
        return usable[np.arange(count) % len(usable)]
    centres = usable if len(usable) else chosen
    for radius in (1.0, 0.1, 1e-3, 1e-6, 10.0):
        cloud = centres[rng.integers(len(centres), size=4 * count)]
        cloud = cloud + rng.uniform(-radius, radius, cloud.shape)
        cloud = cloud[np.isfinite(target.log_density(cloud))]
        if len(cloud) >= count // 4:
            return cloud[np.arange(count) % len(cloud)]
    raise ConvergenceError(
        "The model has zero density at its starting point and all around it. Check that the data "
        "are possible under this model, or give its variables an initval."
    )
