"""Latent values in small independent groups, and a border that they all may touch."""

from dataclasses import dataclass

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.numerics.target import Array, Indices


@dataclass(frozen=True, eq=False)
class Groups:
    """`members` is shaped (groups, width), and a short group is padded with `size`."""

    size: int
    members: Indices
    border: Indices

    @property
    def colours(self) -> int:
        """How many directions reveal the whole Hessian."""
        return self.members.shape[1] + len(self.border)

    @cached_property
    def probes(self) -> Array:
        """Those directions, as columns: one place in every group, or one value of the border."""
        width, probes = self.members.shape[1], np.zeros((self.size + 1, self.colours))
        probes[self.members, np.arange(width)] = 1
        probes[self.border, np.arange(width, self.colours)] = 1
        return probes[:-1]

    def gather(self, values: Array, padding: float = 0.0) -> Array:
        """From (size, ...) to (groups, width, ...)."""
        return np.concatenate([values, np.full((1, *values.shape[1:]), padding)])[self.members]

    def scatter(self, grouped: Array, border: Array | float = 0.0) -> Array:
        values = np.empty((self.size + 1, *grouped.shape[2:]))
        values[self.members], values[self.border] = grouped, border
        return values[:-1]

    def same_as(self, other: "Groups") -> bool:
        return np.array_equal(self.members, other.members)
