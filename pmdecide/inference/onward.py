"""More draws of a target, from many chains that carry on where earlier draws left off."""

from collections.abc import Iterator

import numpy as np

from pmdecide.inference.flow.stack import Proposal
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Target

MAX_CHAINS = 4000
MAX_STEPS = 16
TUNING_CHAINS, TUNING_MOVES = 128, 8


def onward(
    target: Target, proposal: Proposal, draws: Array, rng: np.random.Generator
) -> Iterator[tuple[Array, int]]:
    """Endless batches shaped (chains, size), each with the evaluations that it took.

    The chains keep the order of `draws`, which are shaped (chain, draw, size).
    """
    flat = draws.reshape(-1, draws.shape[2])
    count = min(len(flat), MAX_CHAINS, max(TUNING_CHAINS, MEMORY_ELEMENTS // flat.shape[1]))
    normals = proposal.to_normal(flat[np.arange(count) * len(flat) // count])[0].T

    def moved(chains: Chains, longest: float) -> tuple[Chains, float, int]:
        steps = int(min(np.ceil(QUARTER_TURN / longest - 0.2), MAX_STEPS))
        step = jittered(min(longest, QUARTER_TURN / steps), len(chains.log_ratio), rng)
        chains, acceptance = move(target, proposal, chains, rng, step=step, count=steps)
        return chains, float(acceptance.mean()), steps

    pilots, longest = Chains.at(target, proposal, normals[:, :: -(-count // TUNING_CHAINS)]), 1.0
    for _ in range(TUNING_MOVES):
        pilots, acceptance, _ = moved(pilots, longest)
        longest = float(adapted(longest, acceptance, rate=1.5))
    chains = Chains.at(target, proposal, normals)
    while True:
        chains, _, steps = moved(chains, longest)
        yield chains.points.T, steps * count
