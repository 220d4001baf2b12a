"""Bidirectional annealed importance sampling, for a proposal that overlaps its target too little.

The work done along a path stands in the bridge equation where log p - log q stood (Crooks 2000).
More temperatures bring the two distributions of work together, so time buys any precision.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pmdecide.batches import batches_of
from pmdecide.inference.bridge import Estimate, Pair, bridge_until_precise
from pmdecide.inference.budget import COSTLY_AIM, Budget
from pmdecide.inference.flow.averaged import flow_of
from pmdecide.inference.hmc import QUARTER_TURN, Ensemble
from pmdecide.target import Array

# Below this overlap, the plain bridge's error is doubtful, and further draws are a poor remedy.
THIN_OVERLAP = 0.25
# Many short trajectories do more than a few long ones.
STEPS_PER_TEMPERATURE = 8
# Enough to tune a step, and to forecast the temperatures within about a third.
PILOT_CHAINS, PILOT_PATHS = 48, 600


def anneal(estimate: Estimate, budget: Budget, rng: np.random.Generator) -> Estimate | None:
    """A `Remedy` for two cross-fitted pairs, with as many temperatures as the target needs."""
    if estimate.temperatures or estimate.overlap >= THIN_OVERLAP:
        return None
    pairs = estimate.pairs
    tuned = [
        _tuned(pair, other.points, rng) for pair, other in zip(pairs, pairs[::-1], strict=True)
    ]
    if not (annealed := _first_run(tuned, estimate, budget, rng)):
        return None
    return bridge_until_precise(annealed, budget, rng, [partial(_more_temperatures, tuned)])


def _tuned(pair: Pair, points: Array, rng: np.random.Generator) -> Ensemble:
    """Tuned on points that are not then annealed, so that the paths stay exact."""
    flow, pilots = flow_of(pair.proposal), points[rng.integers(len(points), size=PILOT_CHAINS)]
    chains = Ensemble.start(pair.target, flow, pilots, target_accept=0.65, max_steps=3)
    chains, _ = chains.warmup(rng, 10)
    steps = int(np.clip(np.round(0.7 * QUARTER_TURN / chains.step_size), 1, STEPS_PER_TEMPERATURE))
    return replace(chains, max_steps=steps)


def _affordable_temperatures(tuned: Sequence[Ensemble], plain: Estimate, budget: Budget) -> float:
    paths = 2 * sum(len(pair.points) for pair in plain.pairs)
    return budget.left / (paths * max(chains.max_steps for chains in tuned))


def _growth_needed(mcse: float, budget: Budget) -> float:
    """The variance falls in proportion to the temperatures. A pilot with no overlap says little."""
    return min((mcse / (COSTLY_AIM * budget.target_mcse)) ** 2, 1e3)


def _first_run(
    tuned: Sequence[Ensemble], plain: Estimate, budget: Budget, rng: np.random.Generator
) -> Estimate | None:
    """Pilots on a few paths find how many temperatures all of them will need."""
    paths = 2 * sum(len(pair.points) for pair in plain.pairs)
    stride = max(1, min(paths // PILOT_PATHS, plain.pairs[0].at_posterior.shape[1] // 8))
    left = partial(_affordable_temperatures, tuned, plain, budget)
    temperatures, growth = 2, np.inf
    while growth > 3 and 3 * temperatures / stride < left() / 8:
        temperatures *= 3
        pilot = _annealed(tuned, plain, temperatures, budget, rng, stride)
        growth = _growth_needed(pilot.bridge_mcse / np.sqrt(stride), budget)
    if left() < 2:
        return None
    temperatures = int(np.clip(np.ceil(temperatures * max(growth, 0.5)), 2, left()))
    return _annealed(tuned, plain, temperatures, budget, rng)


def _more_temperatures(
    tuned: Sequence[Ensemble], estimate: Estimate, budget: Budget, rng: np.random.Generator
) -> Estimate | None:
    if estimate.bridge_mcse <= budget.target_mcse:
        return None
    wanted = np.ceil(estimate.temperatures * _growth_needed(estimate.bridge_mcse, budget))
    temperatures = int(min(wanted, _affordable_temperatures(tuned, estimate, budget)))
    if temperatures < 1.5 * estimate.temperatures:
        return None
    return _annealed(tuned, estimate, temperatures, budget, rng)


def _annealed(
    tuned: Sequence[Ensemble],
    estimate: Estimate,
    temperatures: int,
    budget: Budget,
    rng: np.random.Generator,
    stride: int = 1,
) -> Estimate:
    """From a path down from every `stride`-th draw, and as many paths up from the proposal."""
    # Temperatures crowd near the proposal, whose stray draws are the furthest from the target.
    schedule, pairs = np.linspace(0, 1, temperatures + 1) ** 1.5, []
    for pair, chains in zip(estimate.pairs, tuned, strict=True):
        count, size = len(pair.at_posterior), chains.proposal.size
        draws = pair.points.reshape(count, -1, size)[:, ::stride].reshape(-1, size)
        normals = chains.proposal.to_normal(draws)[0]
        down = _work(chains, normals, schedule[::-1], budget, rng)
        up = _work(chains, rng.standard_normal(normals.shape), schedule, budget, rng)
        down = np.nan_to_num(down, neginf=np.inf).reshape(count, -1)
        pairs.append(replace(pair, at_posterior=down, at_proposal=up))
    return replace(estimate, pairs=tuple(pairs), temperatures=temperatures)


def _work(
    tuned: Ensemble, normals: Array, schedule: Array, budget: Budget, rng: np.random.Generator
) -> Array:
    """The work along a path from each of these points of the normal space."""
    gaps, found = np.abs(np.diff(schedule)), []
    for part in batches_of(len(normals), 4 * normals.shape[1]):
        chains = Ensemble.from_normals(
            tuned.target, tuned.proposal, normals[part], max_steps=tuned.max_steps
        )
        budget.spend(chains.evaluations, "annealing")
        work = gaps[0] * chains.state.log_ratio
        for temperature, gap in zip(schedule[1:-1], gaps[1:], strict=True):
            # The mismatch that limits the step counts for less near the proposal.
            step_size = tuned.step_size / temperature**0.25
            chains = replace(chains, temperature=temperature, step_size=step_size, evaluations=0)
            chains, _ = chains.step(rng)
            budget.spend(chains.evaluations, "annealing")
            work = work + gap * chains.state.log_ratio
        found.append(work)
    return np.concatenate(found)
