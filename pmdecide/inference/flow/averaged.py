"""A flow whose costly Laplace approximation serves several tries at the latent values.

The tries are the images of one draw under a group of symmetries of the latent values' normals. One
is kept, with a chance in proportion to its ratio p / q. What is kept has the density p divided by
the mean of those ratios, so a bridge sees only that mean, which varies far less than one ratio.
With the change of sign alone, this is the Warp-III bridge (Meng and Schilling 2002).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from pmdecide.batches import map_batches
from pmdecide.caching import cached_property
from pmdecide.inference.bridge import Distribution
from pmdecide.inference.flow.conditional import Conditional
from pmdecide.inference.flow.latent import Expansion, LatentNormal
from pmdecide.inference.flow.proposal import Layer, Proposal, log_normal
from pmdecide.stats.weights import log_mean
from pmdecide.target import Array, Indices, work_of

# The normals are rotated through this many places, each with both signs. The tries then cost about
# half as much as the expansion that they share.
SHIFTS = 8
# All tries share their normals' length. Its later digits are uniform, and choose the one to keep.
DIGITS = 1e4


@dataclass(frozen=True)
class Averaged:
    """A normalised density that can be drawn from. `flow` begins with a `LatentNormal`."""

    flow: Proposal

    @property
    def size(self) -> int:
        return self.flow.size

    @property
    def work(self) -> int:
        return self.flow.work + 2 * SHIFTS * (work_of(self._laplace.target) + self._laplace.width)

    @property
    def _laplace(self) -> LatentNormal:
        layer = self.flow.layers[0]
        assert isinstance(layer, LatentNormal)
        return layer

    @cached_property
    def _later_layers(self) -> tuple[tuple[Layer, ...], tuple[Layer, ...]]:
        """Those up to the last that moves latent values, and those of the hyperparameters alone."""
        later, count = self.flow.layers[1:], 0
        for i, layer in enumerate(later):
            if isinstance(layer, Conditional) and layer.family.children[0] in self._laplace.latent:
                count = i + 1
        return later[:count], later[count:]

    @cached_property
    def _shifts(self) -> list[Indices]:
        """Rows of the latent values. The few that do not fill a cycle stay where they are."""
        latent = self._laplace.latent
        step = len(latent) // SHIFTS
        cycled, kept = np.split(latent, [step * SHIFTS])
        return [np.r_[np.roll(cycled, i * step), kept] for i in range(SHIFTS)]

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Independent points, and the log density of each."""
        return self.from_normal(rng.standard_normal((self.size, count)).T)

    def from_normal(self, normals: Array) -> tuple[Array, Array]:
        """The try that is kept for each normal point, and the log density there."""
        inner, outer = self._later_layers

        @np.errstate(all="ignore")
        def run(part: slice) -> Array:
            state = np.array(normals[part].T, order="C")
            chance = (DIGITS * (state**2).sum(axis=0)) % 1
            log_q = log_normal(state) - sum(layer.forward(state)[0] for layer in outer[::-1])
            placed = state.copy()
            for layer in inner[::-1]:
                layer.forward(placed)
            expansion = self._laplace.expansions(placed[self._laplace.hyper])[-1]
            points, log_p, log_ratio = self._tries(state, expansion, log_q)
            edges = np.cumsum(softmax(log_ratio, axis=1), axis=1)
            chosen = np.arange(len(points)), (edges > chance[:, None]).argmax(axis=1)
            return np.column_stack([points[chosen], log_p[chosen] - log_mean(log_ratio, axis=1)])

        found = np.vstack(map_batches(run, len(normals), self.flow.batch))
        return found[:, :-1], found[:, -1]

    def log_density(self, points: Array) -> Array:
        inner, outer = self._later_layers

        @np.errstate(all="ignore")
        def run(part: slice) -> Array:
            state = np.array(points[part].T, dtype=float, order="C")
            expansion = self._laplace.expansions(state[self._laplace.hyper])[-1]
            self._laplace.whiten(state, expansion)
            for layer in inner:
                layer.inverse(state)
            normals = state.copy()
            log_volume = sum(layer.inverse(normals) for layer in outer)
            _, log_p, log_ratio = self._tries(state, expansion, log_normal(normals) - log_volume)
            log_q = log_p[:, 0] - log_mean(log_ratio, axis=1)
            # A point at which the flow fails is one that it never draws.
            return np.where(log_ratio[:, 0] > -np.inf, log_q, -np.inf)

        return np.concatenate(map_batches(run, len(points), self.flow.batch))

    def _tries(
        self, state: Array, expansion: Expansion, log_q: Array
    ) -> tuple[Array, Array, Array]:
        """Points shaped (points, tries, size), with log p and log p - log q at each.

        `state` has been through the outer layers, and `log_q` is its density there, which is the
        same for every try. The first try is `state` itself.
        """
        laplace, tries, log_volumes = self._laplace, [], []
        for rows in self._shifts:
            for sign in (1, -1):
                tried = state.copy()
                tried[laplace.latent] = sign * state[rows]
                log_volume = sum(layer.forward(tried)[0] for layer in self._later_layers[0][::-1])
                laplace.place(tried, expansion)
                tries.append(tried.T)
                log_volumes.append(log_volume + laplace.log_volume(expansion))
        points = np.stack(tries, axis=1)
        log_p = laplace.target.log_density(points.reshape(-1, self.size)).reshape(points.shape[:2])
        log_ratio = log_p + np.transpose(log_volumes) - log_q[:, None]
        return points, log_p, np.where(log_ratio < np.inf, log_ratio, -np.inf)


def with_tries(flow: Proposal) -> Proposal | Averaged:
    """What is drawn from where no gradient is needed: by a bridge, or by chains that coast."""
    first = flow.layers[0] if flow.layers else None
    return Averaged(flow) if isinstance(first, LatentNormal) and first.is_costly else flow


def flow_of(proposal: Distribution) -> Proposal:
    """The invertible map of a bridge's proposal, which chains need."""
    flow = proposal.flow if isinstance(proposal, Averaged) else proposal
    assert isinstance(flow, Proposal)
    return flow
