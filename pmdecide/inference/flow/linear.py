"""Linear layers, fitted to draws and gradients together.

For a normal target the draws' covariance and the inverse of the gradients' covariance err in
opposite directions, and their geometric mean is exact (Seyboldt, Carlson and Carpenter, as used
in nutpie).
"""

from dataclasses import dataclass

import numpy as np

from pmdecide.inference.flow.proposal import PullBack
from pmdecide.target import Array, Indices

# The directions of a low-rank layer. Each takes about 8 draws to fit.
MAX_RANK = 48


@dataclass(frozen=True)
class Diagonal:
    """A shift and a scale for each coordinate, both shaped (size, 1)."""

    shift: Array
    scale: Array

    def forward(self, state: Array) -> tuple[float, PullBack]:
        state *= self.scale
        state += self.shift

        def pull_back(gradient: Array) -> None:
            gradient *= self.scale

        return float(np.log(self.scale).sum()), pull_back

    def inverse(self, state: Array) -> float:
        state -= self.shift
        state /= self.scale
        return float(np.log(self.scale).sum())


@dataclass(frozen=True)
class Stretch:
    """Stretch some coordinates along orthonormal `directions`, then shift them."""

    rows: Indices
    shift: Array
    directions: Array
    factors: Array

    def _stretched(self, values: Array, factors: Array) -> Array:
        return values + self.directions @ ((factors[:, None] - 1) * (self.directions.T @ values))

    def forward(self, state: Array) -> tuple[float, PullBack]:
        state[self.rows] = self._stretched(state[self.rows], self.factors) + self.shift

        def pull_back(gradient: Array) -> None:
            gradient[self.rows] = self._stretched(gradient[self.rows], self.factors)

        return float(np.log(self.factors).sum()), pull_back

    def inverse(self, state: Array) -> float:
        state[self.rows] = self._stretched(state[self.rows] - self.shift, 1 / self.factors)
        return float(np.log(self.factors).sum())


@dataclass(frozen=True)
class Rotation:
    """Turn some coordinates, so that the next layer sees the columns of `axes` as its own."""

    rows: Indices
    axes: Array

    def forward(self, state: Array) -> tuple[float, PullBack]:
        state[self.rows] = self.axes @ state[self.rows]

        def pull_back(gradient: Array) -> None:
            self.inverse(gradient)

        return 0.0, pull_back

    def inverse(self, state: Array) -> float:
        state[self.rows] = self.axes.T @ state[self.rows]
        return 0.0


def robust_location_and_scale(values: Array) -> tuple[Array, Array]:
    """For each row, the median and a standard deviation that heavy tails do not inflate."""
    low, middle, high = np.quantile(values, [0.159, 0.5, 0.841], axis=-1, keepdims=True)
    return middle, np.where(high > low, (high - low) / 2, 1.0)


def fit_diagonal(state: Array) -> Diagonal:
    return Diagonal(*robust_location_and_scale(state[:, :: max(1, state.shape[1] // 400)]))


def fit_stretch(rows: Indices, state: Array, gradient: Array) -> Stretch:
    """The whole covariance. It needs more points than rows."""
    values, slopes = state[rows], gradient[rows]
    variances, directions = _geometric_mean(values, slopes)
    covariance = (directions * variances) @ directions.T
    # The mean gradient is zero under the target, which makes it a control variate for the mean.
    shift = values.mean(axis=1, keepdims=True) + covariance @ slopes.mean(axis=1, keepdims=True)
    return Stretch(rows, shift, directions, np.sqrt(variances))


def fit_low_rank(rows: Indices, state: Array, gradient: Array) -> Stretch:
    """Only the directions in which coordinates that are nearly standard normal depart from it."""
    values, slopes = state[rows], gradient[rows]
    misfit = values + slopes
    count = values.shape[1]
    basis = misfit[:, :: max(1, count // MAX_RANK)][:, : min(MAX_RANK, count // 8)]
    for _ in range(2):
        basis = np.linalg.qr(misfit @ (misfit.T @ basis))[0]
    inner = fit_stretch(np.arange(basis.shape[1]), basis.T @ values, basis.T @ slopes)
    return Stretch(rows, basis @ inner.shift, basis @ inner.directions, inner.factors)


def _geometric_mean(values: Array, slopes: Array) -> tuple[Array, Array]:
    """Eigenvalues and vectors of the S that solves S cov(slopes) S = cov(values)."""
    jitter = 1e-10 * np.eye(len(values))
    root = np.linalg.cholesky(np.atleast_2d(np.cov(values)) + jitter)
    squares, axes = np.linalg.eigh(np.atleast_2d(np.cov(root.T @ slopes)))
    # A direction in which the density is flat has no gradient; the draws alone give its scale.
    # With few draws for each row, chance alone makes some of these small.
    flat = 1e-3 * (1 - len(values) / values.shape[1]) ** 10
    squares = np.where(squares > max(flat, 1e-12), squares, 1.0)
    factor = root @ (axes * squares**-0.25)
    variances, directions = np.linalg.eigh(factor @ factor.T)
    return np.maximum(variances, 1e-14), directions
