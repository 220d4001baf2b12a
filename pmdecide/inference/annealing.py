"""Anneal between a proposal and the target in both directions, where they overlap too little.

The work done along a path stands in the bridge equation where log p - log q stood (Crooks 2000).
More temperatures bring the two distributions of work together, so time buys any precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pmdecide.inference.bridge import bridge
from pmdecide.inference.crossfit import Half, combined_error
from pmdecide.inference.flow.stack import Proposal
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Target

MAX_STEPS = 8
PILOT_CHAINS = 48
PILOT_MOVES = 10
PILOT_PATHS = 600

Work = list[tuple[Array, Array]]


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


def anneal(
    halves: Sequence[Half],
    rng: np.random.Generator,
    aim: float,
    evaluations: int,
    tick: Callable[[int], None],
) -> Work | None:
    """The work down and up for each half, or None if `evaluations` allow no run of all paths."""
    annealers = [
        Annealer.tuned(half.target, half.proposal, other.points, rng)
        for half, other in zip(halves, halves[::-1], strict=True)
    ]
    starts = [half.proposal.to_normal(half.points)[0] for half in halves]
    paths = 2 * sum(map(len, starts))
    left = evaluations / (paths * max(annealer.count for annealer in annealers))

    def run(temperatures: int, stride: int) -> tuple[Work, float]:
        found = []
        for half, annealer, start in zip(halves, annealers, starts, strict=True):
            start = start.reshape(half.chains, -1, start.shape[1])[:, ::stride]
            start = start.reshape(-1, start.shape[2])
            fresh = rng.standard_normal(start.shape)
            down = annealer.work(start, temperatures, rng, upward=False, tick=tick)
            up = annealer.work(fresh, temperatures, rng, upward=True, tick=tick)
            found.append((np.nan_to_num(down, neginf=np.inf).reshape(half.chains, -1), up))
        return found, combined_error([bridge(*pair) for pair in found])

    # Pilots on a few paths find how many temperatures all of them will need.
    stride = max(1, min(paths // PILOT_PATHS, halves[0].at_posterior.shape[1] // 8))
    temperatures, growth = 2, np.inf
    while growth > 3 and 3 * temperatures / stride < left / 8:
        temperatures *= 3
        left -= temperatures / stride
        growth = min((run(temperatures, stride)[1] / (0.8 * aim)) ** 2 / stride, 1e3)
    best, error = None, np.inf
    while left >= 2 and error > aim:
        wanted = int(np.clip(np.ceil(temperatures * max(growth, 0.5)), 2, left))
        if best and wanted < 1.5 * temperatures:
            break
        temperatures, left = wanted, left - wanted
        best, error = run(temperatures, 1)
        growth = float(np.clip((error / (0.8 * aim)) ** 2, 1.5, 1e3))
    return best
