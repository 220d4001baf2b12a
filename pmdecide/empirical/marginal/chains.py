"""Draw the latent values at one value of the hyperparameters after another."""

import numpy as np

from pmdecide.empirical.marginal.joint import Joint
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.flow.stack import Proposal
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.inference.laplace import Given
from pmdecide.inference.sampler import CHAINS_RETURNED, sample
from pmdecide.numerics.means import effective_size
from pmdecide.numerics.target import Array

COUNT = 64
SHORTEST_STEP = QUARTER_TURN / 12
LEAST_EFFICIENCY = 0.12
WATCHED = 300
MOST_MOVES = 4


class LatentChains:
    """Hamiltonian chains that keep their place, in the units of a normal approximation.

    That needs almost no warm-up. Where it mixes slowly, as in skewed groups, the chains make more
    moves for each draw. Where it mixes badly, the general sampler takes over for good.
    """

    def __init__(self, joint: Joint, rng: np.random.Generator) -> None:
        self.joint, self.rng = joint, rng
        self._normals = 0.5 * rng.standard_normal((len(joint.start), COUNT))
        self._points, self._step, self._warm_up = joint.start[None], 0.5, 24
        self._efficiency = 1.0

    def draw(
        self, hyper: Array, gaussian: Gaussian | None, count: int, *, thin: bool = True
    ) -> Array:
        """At least `count` draws, shaped (chain, draw, size). A mean is cheaper without `thin`."""
        target, moves = Given(self.joint, hyper), 0
        most = MOST_MOVES if gaussian and _has_separate_groups(gaussian) else 1
        while gaussian is not None and self._efficiency * most > LEAST_EFFICIENCY:
            moves = max(moves + 1, int(np.ceil(thin * LEAST_EFFICIENCY / self._efficiency)))
            points, efficiency = self._by_own_chains(target, gaussian, count, moves)
            self._efficiency = efficiency / moves
            if efficiency > LEAST_EFFICIENCY / (1 if thin else most):
                return points.reshape(CHAINS_RETURNED, -1, points.shape[2])
        start = self._points if gaussian is None else gaussian.points(self._normals.T)
        points = sample(target, start, self.rng, draws=count).points
        self._points = points.reshape(-1, points.shape[2])[:: max(1, count // 256)]
        return points

    def _by_own_chains(
        self, target: Given, gaussian: Gaussian, count: int, moves: int
    ) -> tuple[Array, float]:
        """Draws, and the least that any coordinate is worth as a share of their number."""
        size = len(gaussian.mean)
        proposal = Proposal(size, (gaussian,), "normal")
        chains = Chains.at(target, proposal, self._normals)
        points = np.empty((COUNT, max(-(-count // COUNT), 12), size))
        moved = np.zeros(COUNT)
        for i in range(-self._warm_up, points.shape[1]):
            steps = int(np.ceil(QUARTER_TURN / max(self._step, SHORTEST_STEP)))
            for _ in range(moves if i >= 0 else 1):
                step = jittered(min(self._step, QUARTER_TURN / steps), COUNT, self.rng)
                chains, acceptance = move(
                    target, proposal, chains, self.rng, step=step, count=steps
                )
            if i < 0:
                self._step = float(adapted(self._step, acceptance.mean(), rate=1.5))
            else:
                points[:, i], moved = chains.points.T, moved + acceptance / points.shape[1]
        self._normals, self._warm_up = chains.normals, 6
        watched = points[..., np.argsort(np.bincount(target.blocks)[target.blocks])[:WATCHED]]
        distances = np.abs(watched - watched.mean(axis=(0, 1)))
        worth = min(effective_size(watched).min(), effective_size(distances).min())
        is_moving = moved.min() > 0.1 and self._step > SHORTEST_STEP / 2
        return points, float(worth / points[..., 0].size * is_moving)


def _has_separate_groups(gaussian: Gaussian) -> bool:
    """Then the worst of many tails explains slow mixing. Elsewhere it may mean an unseen funnel."""
    return not len(gaussian.pattern.border) and min(gaussian.pattern.members.shape) > 1
