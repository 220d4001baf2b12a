"""A surface in which a function of the hyperparameters takes the place of one coordinate.

That is how a correlation, or one weight of a simplex, gets a profile of its own.
"""

from collections.abc import Callable
from copy import copy
from typing import Self

import numpy as np

from pmdecide.empirical.marginal.peak import Peak
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.numerics.target import Array


class Along(Surface):
    """`function` maps rows of hyperparameters to numbers that have no bounds.

    It is brought to any value by moving in one fixed direction, in which `j` moves most.
    """

    def __init__(
        self, surface: Surface, peak: Peak, function: Callable[[Array], Array], is_log: bool
    ) -> None:
        super().__init__(copy(surface.joint))
        self.tolerance, self.difference = surface.tolerance, surface.difference
        self._surface, self._function, self._centre = surface, function, peak.hyper
        self._units = peak.units(surface.joint.logarithmic)
        height, slopes = self._expand(peak.hyper)
        moving = [j for j, outward in peak.limits.items() if abs(slopes @ outward) > 0.1]
        way = peak.limits[moving[0]] if moving else peak.basis @ (slopes @ peak.basis)
        self.j = moving[0] if moving else int(np.argmax(np.abs(way * slopes)))
        self._way = way / way[self.j]
        self.joint.logarithmic = np.where(self._is_j, is_log, surface.joint.logarithmic)

        change = np.eye(len(way)) - np.outer(self._way, self._is_j)
        change[self.j] = slopes
        limits = {j: change @ outward for j, outward in peak.limits.items()}
        for j, outward in limits.items():
            outward[self.j] = np.sign(outward[self.j]) * (j == self.j)
        basis = change @ peak.basis
        basis[list(limits)] = 0
        self.peak = Peak(np.where(self._is_j, height, peak.hyper), peak.value, basis, limits)
        self._shift = 0.0

    @property
    def _is_j(self) -> Array:
        return np.arange(len(self._centre)) == self.j

    def fork(self) -> Self:
        twin = super().fork()
        twin._surface = self._surface.fork()
        return twin

    def extend(self, hyper: Array) -> bool:
        return (own := self._original(hyper)) is not None and self._surface.extend(own)

    def value(self, hyper: Array) -> float:
        return -np.inf if (own := self._original(hyper)) is None else self._surface.value(own)

    def gradient(self, hyper: Array) -> Array | None:
        own = self._original(hyper)
        if own is None or (gradient := self._surface.gradient(own)) is None:
            return None
        slopes = self._expand(own)[1]
        rate = gradient @ self._way / (slopes @ self._way)
        return np.where(self._is_j, rate, gradient - rate * slopes)

    def _expand(self, hyper: Array) -> tuple[float, Array]:
        moves = 1e-4 * np.diag(self._units)
        heights = self._function(np.vstack([hyper, hyper + moves, hyper - moves]))
        return heights[0], np.subtract(*np.split(heights[1:], 2)) / (2e-4 * self._units)

    def _original(self, hyper: Array) -> Array | None:
        """Newton's method for the point at which the function has the value in place `j`."""
        base, unit = np.where(self._is_j, self._centre, hyper), self._units[self.j]
        shift = self._shift
        for _ in range(25):
            with np.errstate(all="ignore"):
                here, ahead = self._function(
                    base + np.outer([shift, shift + 1e-6 * unit], self._way)
                )
                step = float(np.clip(1e-6 * (hyper[self.j] - here) / (ahead - here), -2, 2))
            shift += step * unit
            if abs(step) < 1e-5:
                self._shift = shift
                return base + shift * self._way
        return None
