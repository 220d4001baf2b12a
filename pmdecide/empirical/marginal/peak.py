"""Points of a surface with the curvature there, and maxima that may be on a boundary."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pmdecide.empirical.marginal.joint import Mask
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.numerics.target import Array, Indices


@dataclass(frozen=True)
class Point:
    """`basis` spans the free coordinates, and `basis @ basis.T` approximates their covariance."""

    hyper: Array
    value: float
    basis: Array

    @property
    def errors(self) -> Array:
        """The standard error of each coordinate, which is zero if it is not free."""
        return np.linalg.norm(self.basis, axis=1)

    def units(self, logarithmic: Mask) -> Array:
        """A move in each coordinate that matters, without being huge."""
        return np.where(logarithmic | (self.errors == 0), 1.0, self.errors)


@dataclass(frozen=True)
class Peak(Point):
    """A maximum. A coordinate in `limits` is on a boundary, which its direction there leads to.

    `hyper` is so far along those directions that going further changes nothing. A direction's
    length is about that over which the surface's distance from its limit shrinks by a factor e.
    """

    limits: Mapping[int, Array] = field(default_factory=dict)

    @property
    def free(self) -> Indices:
        return np.setdiff1d(np.arange(len(self.hyper)), list(self.limits))

    def ridge(self, j: int) -> Array:
        """The move of one standard error in a free coordinate, with the others following."""
        return self.basis @ self.basis[j] / self.errors[j]


def off_boundary(surface: Surface, peak: Peak) -> Array:
    """On a boundary every model looks normal, so methods are judged a little way inside."""
    hyper = peak.hyper
    for outward in peak.limits.values():
        level = surface.value(hyper)
        for _ in range(40):
            if not surface.value(hyper - outward / 2) > level - 2:
                break
            hyper = hyper - outward / 2
    return hyper
