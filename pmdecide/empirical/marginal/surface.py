"""A log marginal likelihood as a function of the hyperparameters, and its derivatives."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Self

import numpy as np

from pmdecide.empirical.marginal.joint import Joint
from pmdecide.numerics.target import Array


class Surface(ABC):
    """Derivatives are along the columns of a `basis`, each about a standard error long.

    Attributes
    ----------
    tolerance
        Values that differ by less than this count as equal.
    """

    tolerance = 1e-4
    difference = 0.02

    def __init__(self, joint: Joint) -> None:
        self.joint = joint

    @abstractmethod
    def value(self, hyper: Array) -> float:
        """-inf where the data are impossible, and NaN where it could not be computed."""

    def gradient(self, hyper: Array) -> Array | None:
        """The exact gradient, if there is a way to it that is cheaper than differences."""
        return None

    def fork(self) -> Self:
        """A copy whose warm starts do not affect this one's."""
        return copy(self)

    def extend(self, hyper: Array) -> bool:
        """Try to make values beyond this point computable, and say whether anything changed."""
        return False

    def slope(self, hyper: Array, basis: Array) -> Array:
        if (gradient := self._finite_gradient(hyper)) is not None:
            return gradient @ basis
        steps = self.steps(basis)
        rises = [self.value(hyper + move) - self.value(hyper - move) for move in (basis * steps).T]
        return np.array(rises) / (2 * steps)

    def information(self, hyper: Array, basis: Array) -> Array:
        """Minus the Hessian."""
        steps = self.steps(basis)
        moves = (basis * steps).T
        if self._finite_gradient(hyper) is not None:
            rows = [self.slope(hyper - m, basis) - self.slope(hyper + m, basis) for m in moves]
            matrix = np.reshape(rows, (len(steps), len(steps))) / (2 * steps[:, None])
            return (matrix + matrix.T) / 2
        moves, steps, centre = 4 * moves, 4 * steps, self.value(hyper)

        def bend(move: Array) -> float:
            return 2 * centre - self.value(hyper + move) - self.value(hyper - move)

        own = np.array([bend(move) for move in moves])
        matrix = np.diag(own)
        for i, j in zip(*np.tril_indices(len(steps), -1), strict=True):
            matrix[i, j] = matrix[j, i] = (bend(moves[i] + moves[j]) - own[i] - own[j]) / 2
        return matrix / np.outer(steps, steps)

    def steps(self, basis: Array) -> Array:
        return self.difference / self.reach(basis, 1.0)

    def reach(self, moves: Array, least: float = 0.0) -> Array:
        """The largest change that each move makes in a logarithmic coordinate."""
        return np.abs(moves[self.joint.logarithmic]).max(axis=0, initial=least)

    def _finite_gradient(self, hyper: Array) -> Array | None:
        gradient = self.gradient(hyper)
        return gradient if gradient is not None and np.isfinite(gradient).all() else None


class Integrated(Surface):
    """A surface that can also draw the latent values."""

    def hasty(self) -> Self:
        """A copy for drawing, which may be quicker at the price of a little noise in its values."""
        return self.fork()

    @abstractmethod
    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        """Draws shaped (count, size), in the order of a chain."""


class Direct(Integrated):
    """With no continuous latent value, the density is the likelihood itself."""

    difference = 0.002

    def value(self, hyper: Array) -> float:
        return float(self.joint.log_density(hyper, np.empty((1, 0)))[0])

    def gradient(self, hyper: Array) -> Array:
        return self.joint.slopes(hyper, np.empty((1, 0)))[0]

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        return np.empty((count, 0))
