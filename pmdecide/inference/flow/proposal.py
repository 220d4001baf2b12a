"""A proposal: a normalising flow, which pushes a standard normal through invertible layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pmdecide.batches import batch_size, map_batches
from pmdecide.target import Array, Target

PullBack = Callable[[Array], None]
# What a typical layer costs for each coordinate, in the terms of `work_of`.
LAYER_WORK = 15


class Layer(Protocol):
    """Both directions work in place, and give log |d output / d input| of `forward`.

    One that costs much more than most states its `work`, and the `width` of its largest array.
    """

    def forward(self, state: Array) -> tuple[Array | float, PullBack]:
        """Move towards the target's space.

        Also returns the function that turns, in place, the gradient of a log density on the
        output into that of the same distribution's log density on the input.
        """

    def inverse(self, state: Array) -> Array | float: ...


def log_normal(state: Array) -> Array:
    return -0.5 * (np.einsum("ij,ij->j", state, state) + len(state) * np.log(2 * np.pi))


@dataclass(frozen=True)
class Proposal:
    """A normalised density that can be drawn from. Points are shaped (points, size).

    `layers` run from the target's space towards the normal.
    """

    size: int
    layers: tuple[Layer, ...]
    family: str

    @property
    def work(self) -> int:
        """Of one point, in the terms of `work_of`."""
        return sum(getattr(layer, "work", LAYER_WORK * self.size) for layer in self.layers)

    @property
    def batch(self) -> int:
        return batch_size(max([self.size, *(getattr(layer, "width", 0) for layer in self.layers)]))

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Independent points, and the log density of each."""
        return self.from_normal(rng.standard_normal((self.size, count)).T)

    def log_density(self, points: Array) -> Array:
        return self.to_normal(points)[1]

    def from_normal(self, normals: Array) -> tuple[Array, Array]:
        """The image of each normal point, and the proposal's log density there."""

        def run(state: Array) -> Array:
            return log_normal(state) - sum(layer.forward(state)[0] for layer in self.layers[::-1])

        return self._in_batches(run, normals)

    def to_normal(self, points: Array) -> tuple[Array, Array]:
        """The inverse of `from_normal`, and the proposal's log density at each point."""

        def run(state: Array) -> Array:
            log_volume = sum(layer.inverse(state) for layer in self.layers)
            return log_normal(state) - log_volume

        return self._in_batches(run, points)

    def mismatch(self, target: Target, normals: Array) -> tuple[Array, Array, Array]:
        """For normals shaped (size, points): their images, log p - log q, and its gradient."""
        for_rows = getattr(target, "for_rows", lambda rows: target)

        def run(part: slice) -> tuple[Array, Array, Array]:
            state = normals[:, part].copy()
            with np.errstate(all="ignore"):
                log_ratio = -log_normal(state)
                steps = [layer.forward(state) for layer in self.layers[::-1]]
                value, gradient = for_rows(part).value_and_gradient(state.T)
                gradient = np.array(gradient.T, order="C")
                for log_volume, pull_back in steps[::-1]:
                    log_ratio += log_volume
                    pull_back(gradient)
                return state, log_ratio + value, gradient + normals[:, part]

        parts = map_batches(run, normals.shape[1], self.batch)
        points, log_ratio, gradient = (np.concatenate(p, axis=-1) for p in zip(*parts, strict=True))
        return points, log_ratio, gradient

    def _in_batches(self, step: Callable[[Array], Array], given: Array) -> tuple[Array, Array]:
        moved, log_density = np.empty((self.size, len(given))), np.empty(len(given))

        def run(part: slice) -> None:
            state = np.array(given[part].T, dtype=float, order="C")
            with np.errstate(all="ignore"):
                log_density[part] = step(state)
            moved[:, part] = state

        map_batches(run, len(given), self.batch)
        return moved.T, log_density
