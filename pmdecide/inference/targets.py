"""Targets that are made from another: with its density changed, or some coordinates held fixed."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmdecide.target import Array, Indices, Target, work_of


@dataclass(frozen=True)
class Wrapper:
    """The base of a target that changes the density of `whole`, and keeps its labels."""

    whole: Target

    @property
    def blocks(self) -> Indices:
        return self.whole.blocks

    @property
    def names(self) -> Sequence[str]:
        return self.whole.names

    @property
    def work(self) -> int:
        return work_of(self.whole)


@dataclass(frozen=True)
class Pinned(Wrapper):
    """`whole` as a function of the `free` coordinates, with the others as they are in `point`."""

    point: Array
    free: Indices

    @property
    def blocks(self) -> Indices:
        return self.whole.blocks[self.free]

    def filled(self, points: Array) -> Array:
        """The points in the coordinates of `whole`. They may have any leading axes."""
        # Flows and graphs both keep each coordinate's values together, which saves two transposes.
        full = np.empty((*points.shape[:-1], len(self.point)), order="F")
        full[...] = self.point
        full[..., self.free] = points
        return full

    def log_density(self, points: Array) -> Array:
        return self.whole.log_density(self.filled(points))

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.whole.value_and_gradient(self.filled(points))
        return value, gradient[:, self.free]
