"""A log marginal likelihood as a function of the hyperparameters, and its derivatives.

A likelihood never changes. All that an evaluation learns about the latent values is in the
`Evaluation` that it returns, which the caller passes on as the warm start of the next::

    here = likelihood.at(hyper)
    there = likelihood.at(hyper + basis @ likelihood.slope(here, basis), near=here)
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pmdecide.empirical.joint import Joint
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.stats.weights import log_sum
from pmdecide.target import Array, Indices, Mask

# In nats, for a likelihood with no noise. A smaller difference would be lost in rounding.
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Evaluation:
    """Any likelihood can start from one. Only its own can take derivatives or draw there.

    Attributes
    ----------
    value
        -inf where the data are impossible, and NaN where it could not be computed.
    gaussian
        The normal approximation of the latent values.
    shares
        Of each node or draw in its group's integral, shaped (groups, points).
    inner
        The same in the coordinates of another likelihood, from which this one is made.
    """

    hyper: Array
    value: float
    gaussian: Gaussian | None = None
    shares: Array | None = None
    inner: "Evaluation | None" = None

    def as_warm_start(self) -> "Evaluation":
        """Without the shares, which can be large."""
        return replace(self, shares=None, inner=self.inner and self.inner.as_warm_start())


@dataclass(frozen=True, eq=False)
class Likelihood(ABC):
    """Derivatives are along the columns of a `basis`, each about a standard error long."""

    joint: Joint

    @property
    def tolerance(self) -> float:
        """Values that differ by less than this count as equal."""
        return TOLERANCE

    @property
    def difference(self) -> float:
        """The step of a finite difference, in standard errors. Noisy values need a longer one."""
        return 0.02

    @property
    def logarithmic(self) -> Mask:
        return self.joint.logarithmic

    @property
    def spare(self) -> float:
        """The values that may be spent on looking for trouble, while there is no sign of any."""
        return np.inf

    @abstractmethod
    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation: ...

    def gradient(self, here: Evaluation) -> Array | None:
        """The exact gradient, if there is a way to it that is cheaper than differences."""
        return None

    def curvature(self, here: Evaluation) -> Array | None:
        """A cheap stand-in for the information, such as its mean. It is never indefinite."""
        return None

    def extended(self, here: Evaluation) -> Self | None:
        """The same likelihood, made computable further beyond this point, if it can be."""
        return None

    def finer_for(self, here: Evaluation) -> Self | None:
        """A more accurate form, if this one is too rough at a point that it was not chosen for."""
        return None

    def beside(self, here: Evaluation, move: Array) -> Array:
        """The values a move ahead of a point and a move behind it."""
        return np.array([self.at(here.hyper + side * move, here).value for side in (1, -1)])

    def slope(self, here: Evaluation, basis: Array) -> Array:
        if (gradient := self._finite_gradient(here)) is not None:
            return gradient @ basis
        steps = self.steps(basis)
        rises = [np.subtract(*self.beside(here, move)) for move in (basis * steps).T]
        return np.array(rises) / (2 * steps)

    def information(self, here: Evaluation, basis: Array) -> Array:
        """The observed information: minus the Hessian."""
        steps = self.steps(basis)
        moves = (basis * steps).T

        def slope_after(move: Array) -> Array:
            return self.slope(self.at(here.hyper + move, here), basis)

        def curvature(move: Array) -> float:
            return 2 * here.value - self.beside(here, move).sum()

        if self._finite_gradient(here) is not None:
            rows = [slope_after(-move) - slope_after(move) for move in moves]
            matrix = np.reshape(rows, (len(steps), len(steps))) / (2 * steps[:, None])
            return (matrix + matrix.T) / 2
        # Second differences lose twice the digits.
        moves, steps = 4 * moves, 4 * steps
        own = np.array([curvature(move) for move in moves])
        matrix = np.diag(own)
        for i, j in zip(*np.tril_indices(len(steps), -1), strict=True):
            matrix[i, j] = matrix[j, i] = (curvature(moves[i] + moves[j]) - own[i] - own[j]) / 2
        return matrix / np.outer(steps, steps)

    def one_sided_information(self, here: Evaluation, basis: Array, step: float) -> Array:
        """At half the cost, and with an error in proportion to the step."""
        ahead = [self.slope(self.at(here.hyper + move, here), basis) for move in step * basis.T]
        matrix = (self.slope(here, basis) - ahead) / step
        return (matrix + matrix.T) / 2

    def steps(self, basis: Array) -> Array:
        return self.difference / self.reach(basis, 1.0)

    def reach(self, moves: Array, least: float = 0.0) -> Array:
        """The largest change that each move makes in a logarithmic coordinate."""
        return np.abs(moves[self.logarithmic]).max(axis=0, initial=least)

    def _finite_gradient(self, here: Evaluation) -> Array | None:
        gradient = self.gradient(here)
        return gradient if gradient is not None and np.isfinite(gradient).all() else None


class Integral(Likelihood):
    """A likelihood that can also draw the latent values over which it integrates."""

    def for_one_point(self, rng: np.random.Generator) -> Self:
        """A cheaper form for one importance weight and its draws, which need not be smooth."""
        return self

    @abstractmethod
    def draw(self, here: Evaluation, count: int, rng: np.random.Generator) -> Array:
        """Draws shaped (count, size), in the order of a chain."""


class DirectLikelihood(Integral):
    """With no continuous latent value, the density is the likelihood itself."""

    difference = 0.002

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        return Evaluation(hyper, float(self.joint.log_density(hyper, np.empty((1, 0)))[0]))

    def gradient(self, here: Evaluation) -> Array:
        return self.joint.slopes(here.hyper, np.empty((1, 0)))[0]

    def draw(self, here: Evaluation, count: int, rng: np.random.Generator) -> Array:
        return np.empty((count, 0))


@np.errstate(all="ignore")
def log_sum_and_shares(log_weights: Array) -> tuple[float, Array]:
    """The log of the product of the rows' sums, and each weight's share of its row."""
    totals = log_sum(log_weights, axis=1, keepdims=True)
    return float(totals.sum()), np.exp(log_weights - totals)


def inverse_cdf(shares: Array, places: Array) -> Indices:
    """In each row, the columns at which the running total of `shares` reaches `places`."""
    rows, count = np.arange(len(shares))[:, None], shares.shape[1]
    found = np.searchsorted((shares.cumsum(axis=1) + rows).ravel(), places + rows)
    return np.clip(found - rows * count, 0, count - 1)
