"""Draw from any target, by Hamiltonian chains whose preconditioner is refitted to them.

This is adaptive transport-map MCMC. Warm-up fits linear maps until the chains stop drifting, and
then a normalising flow until they stop spreading. With the flow, each trajectory comes with an
independence move. Many short chains take the place of a few long ones.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri
from scipy.stats import rankdata

from pmdecide.errors import ConvergenceError
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.linear import Diagonal, fit_diagonal
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.structure import Structure, structure_at
from pmdecide.inference.hmc import CHAINS_RETURNED, Ensemble, Trace, independence_move
from pmdecide.stats.mcse import drift, effective_size
from pmdecide.target import Advance, Array, Target

# As many as four chains of PyMC give by default.
DRAWS = 4000
# Limits on rounds. Chains that have not settled by then face the check on their ESS.
MAX_LINEAR_FITS, MAX_FLOW_FITS = 30, 8
# Chains that are still too slow at this thinning are refused, which bounds their cost.
MAX_THINNING = 8
# The share of a round of warm-up that may lie beyond the reach of the round before.
MAX_GROWTH = 0.015
# A chain lags if its log density is this far below the others', beyond their own spread. Under a
# flow chains mix well and their levels agree closely, so a small lag marks a trap.
LINEAR_LAG, FLOW_LAG = 10.0, 2.0
# A chain is stuck where the proposal is this much too low, on the log scale.
STUCK = 8.0
# The ESS of every coordinate must be at least this share of the draws.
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
    draws: int = DRAWS,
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
    chains = replace(_first_chains(target, start, rng), max_evaluations=max_evaluations)
    if settled and np.ptp(start, axis=0).all():
        seen = start[:: max(1, len(start) // 3000)]
    else:
        chains, seen = _linear_warmup(chains, rng, report, restart=not settled)
    structure = structure_at(target, seen, rng)
    chains = _flow_warmup(chains, seen, structure, rng, report, restart=not settled)
    report("sampling", 0.7)
    chains, trace = _mixed_draws(chains, structure, draws, rng)
    return Sample(trace.joined[:, :length], chains.proposal, chains.evaluations)


def _first_chains(target: Target, start: Array, rng: np.random.Generator) -> Ensemble:
    """Each with a step of its own, since they may start where the curvature differs widely."""
    count = 128 if start.shape[1] <= 200 else 64
    points = _starting_points(target, start, rng, count)
    gradient = np.nan_to_num(target.value_and_gradient(points)[1])
    spread = fit_diagonal(points.T)
    steepness = np.median(np.abs(gradient - np.median(gradient, axis=0)), axis=0)[:, None]
    scale = np.sqrt(spread.scale / np.maximum(1.5 * steepness, 1e-6 / spread.scale))
    proposal = Proposal(start.shape[1], (Diagonal(spread.shift, scale),), "diagonal")
    return Ensemble.start(target, proposal, points, step_size=np.full(count, 0.5), max_steps=12)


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


def _linear_warmup(
    chains: Ensemble, rng: np.random.Generator, report: Advance, *, restart: bool
) -> tuple[Ensemble, Array]:
    """Linear fits until the chains stop drifting. Also returns their latest draws."""
    for round_ in range(MAX_LINEAR_FITS):
        report("warming up", 0.3 * round_ / (round_ + 4))
        chains, trace = chains.warmup(rng, 6)
        has_arrived = round_ and _drift(chains.target, trace) < 2
        chains, seen = (
            without_stragglers(chains, trace, LINEAR_LAG, rng) if restart else (chains, trace.flat)
        )
        if has_arrived:
            break
        chains = _refitted(chains, seen, None, rng)
    chains, trace = chains.warmup(rng, 6)
    return chains, np.vstack([seen, trace.flat])


def _flow_warmup(
    chains: Ensemble,
    seen: Array,
    structure: Structure,
    rng: np.random.Generator,
    report: Advance,
    *,
    restart: bool,
) -> Ensemble:
    """Fits of the flow, at first to `seen`, until the chains neither drift nor spread."""
    step_size = min(float(np.median(chains.step_size)), 1.0)
    # Independence moves serve the few chains in stiff places, so those need not set the step.
    chains = replace(
        chains, step_size=step_size, target_accept=0.68, max_steps=32, moves=(independence_move,)
    )
    chains = _refitted(chains, seen, structure, rng)
    earlier: list[Array] = []
    for round_ in range(MAX_FLOW_FITS):
        report("warming up", 0.3 + 0.3 * round_ / (round_ + 2))
        chains, trace = chains.warmup(rng, 10)
        is_drifting = _drift(chains.target, trace) >= 1
        is_beyond = (trace.flat < seen.min(axis=0)) | (trace.flat > seen.max(axis=0))
        is_spreading = is_beyond[:, structure.watched].mean(axis=0).max() >= MAX_GROWTH
        chains, new = (
            without_stragglers(chains, trace, FLOW_LAG, rng) if restart else (chains, trace.flat)
        )
        if not (is_drifting or is_spreading) and (_fits_closely(chains) or len(earlier) >= 2):
            break
        earlier = [new] if is_drifting else [*earlier[-2:], new]
        seen = np.vstack(earlier)
        chains = _refitted(chains, seen, structure, rng)
    return chains


def _mixed_draws(
    chains: Ensemble, structure: Structure, draws: int, rng: np.random.Generator
) -> tuple[Ensemble, Trace]:
    """Draws that are thinned for as long as the ESS of any coordinate is too low."""
    length, thin = max(12, -(-draws // chains.count)), 1
    while True:
        chains, trace = chains.sample(rng, length, thin=thin)
        efficiency = _bulk_efficiency(trace)
        if efficiency.min() >= LEAST_EFFICIENCY * min(1, np.sqrt(DRAWS / draws)):
            return chains, trace
        if thin >= MAX_THINNING:
            name = chains.target.names[chains.target.blocks[efficiency.argmin()]]
            raise ConvergenceError(
                f"Chains disagree about {name!r}, even after further sampling: its draws are worth "
                f"{efficiency.min():.1%} of their number, and {LEAST_EFFICIENCY:.0%} is needed. "
                "The posterior may have separate modes, or be improper. Make the model "
                "identifiable, for example with an ordered or a tighter prior, and sample again."
            )
        thin *= 2
        seen = np.vstack(list(trace.points[:, :: 1 + length // 48]))
        chains, _ = _refitted(chains, seen, structure, rng).warmup(rng, 4)


def _refitted(
    chains: Ensemble, points: Array, structure: Structure | None, rng: np.random.Generator
) -> Ensemble:
    """With a proposal fitted to the points, and linear moves too once a flow has trapped one."""
    draws = Draws.at(chains.target, points)
    chains = chains.restarted(proposal=fit_to_draws(draws, structure))
    chains = replace(chains, evaluations=chains.evaluations + len(points))
    earlier = [move.step_size for move in chains.moves if isinstance(move, _LinearMove)]
    log_ratio = chains.state.log_ratio
    if not structure or not (earlier or log_ratio.max() > np.median(log_ratio) + STUCK):
        return chains
    linear = _LinearMove(fit_to_draws(draws, None), earlier[0] if earlier else 0.2)
    tuned, _ = linear.chains_at(chains).warmup(rng, 3)
    moves = replace(linear, step_size=tuned.step_size), independence_move
    return replace(_returned(chains, tuned), moves=moves)


@dataclass(frozen=True)
class _LinearMove:
    """At every third step, a trajectory under a linear map: it frees chains that a flow traps."""

    proposal: Proposal
    step_size: Array | float

    def chains_at(self, chains: Ensemble) -> Ensemble:
        return Ensemble.start(chains.target, self.proposal, chains.points, step_size=self.step_size)

    def __call__(self, chains: Ensemble, rng: np.random.Generator) -> Ensemble:
        if chains.iteration % 3:
            return chains
        return _returned(chains, self.chains_at(chains).step(rng)[0])


def _returned(chains: Ensemble, detour: Ensemble) -> Ensemble:
    """The chains where another ensemble has taken them, with its work counted."""
    evaluations = chains.evaluations + detour.evaluations
    return replace(chains, evaluations=evaluations).restarted(detour.points)


def without_stragglers(
    chains: Ensemble, trace: Trace, lag: float, rng: np.random.Generator
) -> tuple[Ensemble, Array]:
    """Restart beside the others those whose log density lags. Also returns the others' draws."""
    level = np.median(chains.target.log_density(trace.flat).reshape(chains.count, -1), axis=1)
    middle, high = np.quantile(level, [0.6, 0.9])
    is_behind = ~(level > middle - 4 * (high - middle) - lag)
    if not is_behind.any() or is_behind.all():
        return chains, trace.flat
    source = np.arange(chains.count)
    source[is_behind] = rng.choice(source[~is_behind], is_behind.sum())
    return chains.take(source), np.vstack(list(trace.points[~is_behind]))


def _drift(target: Target, trace: Trace) -> float:
    """The largest shift over a round, in units of what chance would give."""
    ends = trace.points[:, 0], trace.points[:, -1]
    first, last = (np.column_stack([end, target.log_density(end)]) for end in ends)
    largest, chance = drift(np.sign(last - first))
    return largest / (1 + chance)


def _fits_closely(chains: Ensemble) -> bool:
    low, high = np.quantile(np.maximum(chains.state.log_ratio, -1e30), [0.05, 0.95])
    return bool(high - low < 2)


def _bulk_efficiency(trace: Trace) -> Array:
    """ESS per draw, on ranks so that heavy tails do not disturb it."""
    count = len(trace.flat)
    ranks = rankdata(trace.flat, axis=0).reshape(trace.points.shape)
    return effective_size(ndtri(ranks / (count + 1))) / count
