"""Draw from a target with many Hamiltonian chains, preconditioned by a proposal fitted to them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from pmdecide.errors import ConvergenceError
from pmdecide.numerics.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.numerics.means import effective_size
from pmdecide.numerics.proposal import Draws, fit_to_draws, structure_at
from pmdecide.numerics.target import Array, Target
from pmdecide.numerics.transport.linear import Diagonal, fit_diagonal
from pmdecide.numerics.transport.stack import Proposal
from pmdecide.numerics.transport.structure import Structure

CHAINS_RETURNED = 4
MAX_STEPS = 48
MAX_ROUNDS = 30
MAX_THINNING = 8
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
    advance: Callable[[str, float], None] | None = None,
    keep_modes: bool = False,
) -> Sample:
    """Sample from one starting point, or from the draws of a nearby distribution.

    Chains that lag far behind in warm-up are restarted beside the others, unless `keep_modes`
    says that they may be in modes of their own.
    """
    size, length = start.shape[1], -(-draws // CHAINS_RETURNED)
    if not size:
        return Sample(np.empty((CHAINS_RETURNED, length, 0)), Proposal(0, (), "none"))
    report = advance or (lambda stage, done: None)
    run = _Run(target, start, rng, count=128 if size <= 200 else 64)
    run.warm_up(report, keep_modes)
    kept = max(12, -(-draws // run.count))
    thinning = 1
    while True:
        report("sampling", 0.7)
        points = run.collect(kept, thinning).points.reshape(run.count, kept, size)
        efficiency = _efficiency(points)
        if efficiency.min() >= LEAST_EFFICIENCY:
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
        run.refit(run.collect(kept, 1))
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

    def __init__(self, target: Target, start: Array, rng: np.random.Generator, count: int) -> None:
        self.target, self.rng, self.count = target, rng, count
        self.evaluations = 0
        self.structure: Structure | None = None
        self.step: Array | float = np.full(count, 0.5)
        points = _starting_points(target, start, rng, count)
        gradient = np.nan_to_num(target.value_and_gradient(points)[1])
        spread = fit_diagonal(points.T)
        steepness = np.median(np.abs(gradient - np.median(gradient, axis=0)), axis=0)[:, None]
        scale = np.sqrt(spread.scale / np.maximum(1.5 * steepness, 1e-6 / spread.scale))
        self._use(Proposal(start.shape[1], (Diagonal(spread.shift, scale),), "diagonal"), points)

    def _use(self, proposal: Proposal, points: Array) -> None:
        self.proposal = proposal
        self.chains = Chains.at(self.target, proposal, proposal.to_normal(points)[0].T)

    def warm_up(self, report: Callable[[str, float], None], keep_modes: bool) -> None:
        """Linear fits until the chains stop drifting, then rich ones until they stop again."""
        rich_fits = 0
        for round_ in range(MAX_ROUNDS):
            report("warming up", 0.6 * round_ / (round_ + 4))
            draws = self.collect(12 if rich_fits else 6, 1, adapt=True)
            drift = self._drift(draws)
            if not keep_modes and not rich_fits:
                draws = self._restart_stragglers(draws)
            if rich_fits >= 2 and drift < 1:
                break
            if self.structure is None and round_ and (drift < 2 or round_ >= MAX_ROUNDS // 2):
                self.structure = structure_at(self.target, self.chains.points.T, self.rng)
                self.step = float(np.median(self.step))
                draws = self.collect(8, 1, adapt=True)
            rich_fits += self.structure is not None
            self.refit(draws)

    def _drift(self, draws: Draws) -> float:
        """The largest shift over a round, in units of what chance would give."""
        series = np.column_stack([draws.points, draws.log_density])
        series = series.reshape(self.count, -1, series.shape[1])
        rose = np.sign(series[:, -1] - series[:, 0])
        surprise = np.abs(rose.sum(axis=0)) / np.sqrt(np.abs(rose).sum(axis=0) + 1)
        return float(surprise.max() / (1 + np.sqrt(2 * np.log(2 * len(surprise)))))

    def _restart_stragglers(self, draws: Draws) -> Draws:
        level = np.median(draws.log_density.reshape(self.count, -1), axis=1)
        middle, high = np.quantile(level, [0.6, 0.9])
        behind = ~(level > middle - 4 * (high - middle) - 10)
        if not behind.any() or behind.all():
            return draws
        source = np.arange(self.count)
        source[behind] = self.rng.choice(source[~behind], behind.sum())
        self.chains = Chains(*(values[..., source] for values in vars(self.chains).values()))
        self.step = self.step[source] if isinstance(self.step, np.ndarray) else self.step
        return draws[np.flatnonzero(np.repeat(~behind, len(draws.points) // self.count))]

    def refit(self, draws: Draws) -> None:
        gradients = self.target.value_and_gradient(draws.points)[1]
        self.evaluations += len(gradients)
        proposal = fit_to_draws(Draws(draws.points, draws.log_density, gradients), self.structure)
        self._use(proposal, self.chains.points.T)

    def collect(self, moves: int, thinning: int, *, adapt: bool = False) -> Draws:
        """Draws grouped by chain. Their gradients are not filled in."""
        points = np.empty((self.count, moves, self.proposal.size))
        for i in range(moves * thinning):
            self._move(adapt)
            points[:, i // thinning] = self.chains.points.T
        flat = points.reshape(-1, self.proposal.size)
        return Draws(flat, self.target.log_density(flat), flat)

    def _move(self, adapt: bool) -> None:
        typical = float(np.median(self.step))
        count = int(min(np.ceil(QUARTER_TURN / typical), MAX_STEPS if self.structure else 12))
        step = jittered(np.minimum(self.step, QUARTER_TURN / count), self.count, self.rng)
        self.chains, acceptance = move(
            self.target, self.proposal, self.chains, self.rng, step=step, count=count
        )
        self.evaluations += count * self.count
        if adapt and self.structure is None:
            self.step = adapted(self.step, acceptance, rate=2.0)
        elif adapt:
            self.step = float(adapted(self.step, acceptance.mean(), rate=1.5))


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
