"""Draws of the latent values given the hyperparameters, for Monte Carlo maximum likelihood."""

from copy import copy
from typing import Self

import numpy as np

from pmdecide.empirical.joint import Joint
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.hmc import QUARTER_TURN, Ensemble
from pmdecide.inference.laplace import Given
from pmdecide.inference.sampler import sample
from pmdecide.stats.mcse import effective_size
from pmdecide.target import Array

# Weights or chains whose ESS is a smaller share of the draws than this are not trusted.
MIN_EFFICIENCY = 0.12
# The chains that run at once, and the fewest draws of each that show how well they mix.
CHAINS, SHORTEST_CHAIN = 64, 12
# The moves of warm-up at the first value of the hyperparameters, and at each later one.
FIRST_WARMUP, LATER_WARMUP = 24, 6
# Above the usual 0.8, since a draw costs more to score than a step does, and a repeat adds nothing.
ACCEPTANCE = 0.9
# Fewer chains need less warm-up in all, and are as quick for each point at this much work.
FEW_CHAINS, LARGE_WORK = 16, 30_000
# Chains that need more steps for a trajectory, or more trajectories for a draw, are given up.
MAX_LEAPFROGS, MAX_THINNING = 12, 4
# The ESS is of this many coordinates, from the smallest variables, which mix worst.
WATCHED = 300


class LatentChains:
    """Draws of the latent values at one value of the hyperparameters after another.

    Hamiltonian chains keep their place in the units of a normal approximation, which needs almost
    no warm-up. Where they mix slowly, as in skewed groups, they are thinned. Where they mix badly,
    the general sampler takes over for good.

    Attributes
    ----------
    normals, step_size, warmup
        How the next chains start.
    efficiency
        The ESS of the last chains for each trajectory.
    points
        Where the general sampler starts if there is no approximation.
    """

    def __init__(self, joint: Joint, rng: np.random.Generator) -> None:
        self.joint, self.rng = joint, rng
        count = FEW_CHAINS if joint.work > LARGE_WORK else CHAINS
        self.normals = 0.5 * rng.standard_normal((count, len(joint.start)))
        self.step_size, self.warmup = 0.5, FIRST_WARMUP
        self.efficiency, self.points = 1.0, joint.start[None]

    def forked(self, rng: np.random.Generator) -> Self:
        """From where these chains are now, which are left as they are."""
        twin = copy(self)
        twin.rng = rng
        return twin

    def draw(
        self, hyper: Array, gaussian: Gaussian | None, count: int, *, thin: bool = True
    ) -> Array:
        """At least `count` draws, shaped (chain, draw, size). A mean is cheaper without `thin`."""
        target, thinning = Given(self.joint, hyper), 0
        most = MAX_THINNING if gaussian and _has_separate_groups(gaussian) else 1
        while gaussian is not None and self.efficiency * most > MIN_EFFICIENCY:
            thinning = max(thinning + 1, int(np.ceil(thin * MIN_EFFICIENCY / self.efficiency)))
            points, per_draw = self._continued(target, gaussian, count, thinning)
            self.efficiency = per_draw / thinning
            if per_draw > MIN_EFFICIENCY / (1 if thin else most):
                return points
        start = self.points if gaussian is None else gaussian.points(self.normals)
        points = sample(target, start, self.rng, draws=count).points
        self.points = points.reshape(-1, points.shape[2])[:: max(1, count // 256)]
        return points

    def _continued(
        self, target: Given, gaussian: Gaussian, count: int, thinning: int
    ) -> tuple[Array, float]:
        """Draws, and the least ESS of any coordinate or its spread, as a share of their number."""
        proposal = Proposal(len(gaussian.mean), (gaussian,), "normal")
        tuning = {"max_steps": MAX_LEAPFROGS, "target_accept": ACCEPTANCE}
        chains = Ensemble.from_normals(
            target, proposal, self.normals, step_size=self.step_size, **tuning
        )
        chains, _ = chains.warmup(self.rng, self.warmup)
        length = max(-(-count // chains.count), SHORTEST_CHAIN)
        chains, trace = chains.sample(self.rng, length, thin=thinning)
        self.normals, self.step_size = chains.normals, float(chains.step_size)
        self.warmup = LATER_WARMUP

        smallest_first = np.argsort(np.bincount(target.blocks)[target.blocks])
        watched = trace.points[..., smallest_first[:WATCHED]]
        distances = np.abs(watched - watched.mean(axis=(0, 1)))
        ess = min(effective_size(watched).min(), effective_size(distances).min())
        is_moving = (
            trace.acceptance.min() > 0.1 and self.step_size > QUARTER_TURN / MAX_LEAPFROGS / 2
        )
        return trace.joined, float(ess / (chains.count * length) * is_moving)


def _has_separate_groups(gaussian: Gaussian) -> bool:
    """Then the worst of many tails explains slow mixing. Elsewhere it may mean an unseen funnel."""
    pattern = gaussian.factor.pattern
    return not len(pattern.border) and min(pattern.members.shape) > 1
