"""Anneal between a proposal and the target in both directions, where they overlap too little.

The work done along a path stands in the bridge equation where log p - log q stood (Crooks 2000).
More temperatures bring the two distributions of work together, so time buys any precision.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.numerics.target import Array, Target
from pmdecide.numerics.transport.stack import Proposal

MAX_STEPS = 8
PILOT_CHAINS = 48
PILOT_MOVES = 10


@dataclass(frozen=True)
class Annealer:
    """Moves of `count` steps, whose size at the target is `step`."""

    target: Target
    proposal: Proposal
    step: float

    @classmethod
    def tuned(
        cls, target: Target, proposal: Proposal, points: Array, rng: np.random.Generator
    ) -> "Annealer":
        """Tuned on points that are not then annealed, so that the paths stay exact."""
        normals = proposal.to_normal(points[rng.integers(len(points), size=PILOT_CHAINS)])[0].T
        chains, step = Chains.at(target, proposal, normals), 0.5
        for _ in range(PILOT_MOVES):
            steps = jittered(step, PILOT_CHAINS, rng)
            chains, acceptance = move(target, proposal, chains, rng, step=steps, count=3)
            step = float(adapted(step, acceptance.mean() + 0.15, rate=1.5))
        return cls(target, proposal, step)

    @property
    def count(self) -> int:
        return int(np.clip(np.round(0.7 * QUARTER_TURN / self.step), 1, MAX_STEPS))

    def cost(self, temperatures: int) -> int:
        """Gradient evaluations for one path."""
        return 1 + (temperatures - 1) * self.count

    def work(
        self,
        normals: Array,
        temperatures: int,
        rng: np.random.Generator,
        *,
        upward: bool,
        tick: Callable[[int], None],
    ) -> Array:
        """The work along a path from each of these points, shaped (points, size)."""
        # Temperatures crowd near the proposal, whose stray draws are the furthest from the target.
        heats = np.linspace(0, 1, temperatures + 1) ** 1.5
        heats = heats if upward else heats[::-1]
        parts = np.array_split(normals, 1 + 4 * normals.size // MEMORY_ELEMENTS)
        return np.concatenate([self._paths(part.T, heats, rng, tick) for part in parts])

    def _paths(
        self, normals: Array, heats: Array, rng: np.random.Generator, tick: Callable[[int], None]
    ) -> Array:
        chains = Chains.at(self.target, self.proposal, normals)
        gaps, size = np.abs(np.diff(heats)), normals.shape[1]
        work = gaps[0] * chains.log_ratio
        tick(size)
        for heat, gap in zip(heats[1:-1], gaps[1:], strict=True):
            step = jittered(min(self.step / heat**0.25, QUARTER_TURN / self.count), size, rng)
            chains, _ = move(
                self.target, self.proposal, chains, rng, step=step, count=self.count, heat=heat
            )
            work = work + gap * chains.log_ratio
            tick(size * self.count)
        return work
