"""Draws of the latent values given the hyperparameters, for Monte Carlo maximum likelihood."""

from copy import copy
from typing import Self

import numpy as np

from pmdecide.empirical.joint import Joint
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.flow.fitting import Draws, fit_to_draws
from pmdecide.inference.flow.proposal import Layer, Proposal
from pmdecide.inference.hmc import QUARTER_TURN, Ensemble
from pmdecide.inference.laplace import Given
from pmdecide.inference.sampler import sample
from pmdecide.stats.mcse import effective_size
from pmdecide.target import Array, Indices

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
# So small a share of a variable's elements may mix slowly for their tails alone.
SLOW_SHARE = 0.2
# Chains have forgotten their start once each holds this many effective draws of the slowest value.
SETTLED_DRAWS = 3


class LatentChains:
    """Draws of the latent values at one value of the hyperparameters after another.

    Hamiltonian chains keep their place in the units of a normal approximation, which needs almost
    no warm-up. Where a few values mix slowly, as in skewed groups, they are thinned. Where many do,
    a linear map is learnt from the draws, for the correlations that the approximation misses. If
    that does not help, the general sampler takes over for good.

    Attributes
    ----------
    normals, step_size, warmup
        How the next chains start.
    correction
        The layers of that map, from the approximation's units to the chains' `normals`.
    efficiency
        The least ESS of the last chains for each trajectory, or 0 once they are given up.
    points
        Where the general sampler starts if there is no approximation.
    """

    def __init__(self, joint: Joint, rng: np.random.Generator) -> None:
        self.joint, self.rng = joint, rng
        count = FEW_CHAINS if joint.work > LARGE_WORK else CHAINS
        self.normals = 0.5 * rng.standard_normal((count, len(joint.start)))
        self.step_size, self.warmup = 0.5, FIRST_WARMUP
        self.efficiency, self.points = 1.0, joint.start[None]
        self.correction: tuple[Layer, ...] = ()
        self._watched = np.argsort(np.bincount(joint.blocks)[joint.blocks])[:WATCHED]

    def forked(self, rng: np.random.Generator) -> Self:
        """From where these chains are now, which are left as they are."""
        twin = copy(self)
        twin.rng = rng
        return twin

    def draw(
        self, hyper: Array, gaussian: Gaussian | None, count: int, *, thin: bool = True
    ) -> Array:
        """At least `count` draws, shaped (chain, draw, size). A mean is cheaper without `thin`."""
        target, thinning, may_learn = Given(self.joint, hyper), 0, True
        while gaussian is not None and self.efficiency:
            thinning = max(thinning + 1, int(np.ceil(thin * MIN_EFFICIENCY / self.efficiency)))
            points, per_draw = self._continued(target, gaussian, count, thinning)
            self.efficiency = _trusted(per_draw / thinning, target.blocks[self._watched], gaussian)
            if self.efficiency and (not thin or per_draw.min() > MIN_EFFICIENCY):
                return points
            if may_learn and not self.efficiency and per_draw.all():
                self._learn(target, gaussian, points)
                thinning, may_learn = 0, False
        start = self.points if gaussian is None else self._places(gaussian)
        points = sample(target, start, self.rng, draws=count).points
        self.points = points.reshape(-1, points.shape[2])[:: max(1, count // 256)]
        return points

    def settled(self, hyper: Array, gaussian: Gaussian | None, count: int) -> Array:
        """As `draw`, where no later batch at this point will make up for a short warm-up.

        Slow chains have yet to reach the tails, so each run is the warm-up of one twice as long.
        """
        points = self.draw(hyper, gaussian, count, thin=False)
        first = length = points.shape[0] * points.shape[1]
        while gaussian and 0 < self.efficiency * length < SETTLED_DRAWS * len(self.normals):
            length *= 2
            points = self.draw(hyper, gaussian, length, thin=False)
        return points[:, :: length // first]

    def _proposal(self, gaussian: Gaussian) -> Proposal:
        return Proposal(len(gaussian.mean), (gaussian, *self.correction), "normal")

    def _places(self, gaussian: Gaussian) -> Array:
        return self._proposal(gaussian).from_normal(self.normals)[0]

    def _learn(self, target: Given, gaussian: Gaussian, points: Array) -> None:
        """In the approximation's units, so that the map follows the hyperparameters as it does."""
        flat, places = points.reshape(-1, points.shape[2]), self._places(gaussian)
        values, gradients = target.value_and_gradient(flat)
        in_units = gaussian.factor.whitened((flat - gaussian.mean).T).T
        seen = Draws(in_units, values, gaussian.factor.pulled(gradients.T).T)
        self.correction = fit_to_draws(seen, None).layers
        self.normals, self.efficiency = self._proposal(gaussian).to_normal(places)[0], 1.0

    def _continued(
        self, target: Given, gaussian: Gaussian, count: int, thinning: int
    ) -> tuple[Array, Array]:
        """Draws, and the share of them that is effective for each watched value and its spread."""
        tuning = {"max_steps": MAX_LEAPFROGS, "target_accept": ACCEPTANCE}
        chains = Ensemble.from_normals(
            target, self._proposal(gaussian), self.normals, step_size=self.step_size, **tuning
        )
        chains, _ = chains.warmup(self.rng, self.warmup)
        length = max(-(-count // chains.count), SHORTEST_CHAIN)
        chains, trace = chains.sample(self.rng, length, thin=thinning)
        self.normals, self.step_size = chains.normals, float(chains.step_size)
        self.warmup = LATER_WARMUP

        watched = trace.points[..., self._watched]
        distances = np.abs(watched - watched.mean(axis=(0, 1)))
        ess = np.minimum(effective_size(watched), effective_size(distances))
        is_moving = (
            trace.acceptance.min() > 0.1 and self.step_size > QUARTER_TURN / MAX_LEAPFROGS / 2
        )
        return trace.joined, ess / (chains.count * length) * is_moving


def _trusted(efficiencies: Array, blocks: Indices, gaussian: Gaussian) -> float:
    """The least of the efficiencies, or 0 if it may be low for an unseen funnel.

    That is ruled out where the worst of many tails explains it: in separate groups, or if most
    elements of each variable mix well.
    """
    pattern, least = gaussian.factor.pattern, float(efficiencies.min())
    usual = min(
        np.quantile(efficiencies[blocks == block], SLOW_SHARE, method="lower")
        for block in np.unique(blocks)
    )
    are_separate = not len(pattern.border) and min(pattern.members.shape) > 1
    is_explained = are_separate or usual > MIN_EFFICIENCY
    return least if is_explained and least * MAX_THINNING > MIN_EFFICIENCY else 0.0
