"""The normal approximation of latent values given hyperparameters: Laplace's approximation.

Newton's method finds the mode, and the precision is minus the Hessian there. Unlike in TMB or INLA,
the Hessian is a difference of gradients along the colours of a block-arrow pattern, so the density
needs no second derivatives. It is exact where the latent values are normal.

    pattern = find_pattern(Given(density, hyper), point, step)
    laplace = Laplace(density, pattern)
    fit = laplace.at(hyper)
    next_fit = laplace.at(next_hyper, near=fit.gaussian)

Gradients in the hyperparameters are by the adjoint method, in place of two fits for each. The third
derivatives that it needs are second differences of gradients, along the same colours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI, BlockArrow, Gaussian
from pmdecide.inference.targets import Wrapper
from pmdecide.target import Array, Indices

# The differences that give second and third derivatives, in standard deviations either side.
HESSIAN_STEP, ADJOINT_STEP = 0.01, 0.02
MAX_ITERATIONS = 60
# With a tolerance of 1 or more the density is a normal, whose differences are exact over any step.
# A step as long as the values themselves then keeps the digits of a weak curvature beside a strong.
NORMAL = 1.0
# Above this tolerance the fit need not be smooth, so a one-sided difference gives the Hessian.
LOOSE = 1e-3
# Values that contradict their gradients by more than this, in nats, are mostly rounding.
MAX_ROUNDING = 2e-5
# A warm start with this squared distance from the mode in each value may be worse than a cold one.
FAR = 100


class ConditionalDensity(Protocol):
    """log p(data, latent | hyper). `latent` is shaped (points, size).

    `hyper` is one vector for all the points, or has a row for each. `blocks` and `names` are as for
    a `Target`, of the latent values.
    """

    @property
    def start(self) -> Array:
        """One point of the latent values."""

    @property
    def blocks(self) -> Indices: ...

    @property
    def names(self) -> Sequence[str]: ...

    def log_density(self, hyper: Array, latent: Array) -> Array: ...

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        """The gradient is in the latent values."""

    def slopes(self, hyper: Array, latent: Array) -> Array:
        """At each point, the gradient in the hyperparameters, or NaN if there is none to be had."""


@dataclass(frozen=True)
class Given(Wrapper):
    """The `Target` of the latent values at one value of the hyperparameters."""

    whole: ConditionalDensity  # type: ignore[assignment]
    hyper: Array

    def log_density(self, points: Array) -> Array:
        return self.whole.log_density(self.hyper, points)

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        return self.whole.value_and_gradient(self.hyper, points)


@dataclass(frozen=True)
class GaussianFit:
    """`value` approximates the log of the integral over the latent values.

    It is -inf where the data are impossible and NaN where the fit failed. Then `gaussian` is None.
    """

    value: float
    gaussian: Gaussian | None = None


@dataclass(frozen=True)
class _Expansion:
    """The density about one point. `rounding` is how far the values contradict the gradients."""

    value: float
    gradient: Array
    gaussian: Gaussian | None = None
    rounding: float = np.inf


@dataclass(frozen=True, eq=False)
class Laplace:
    """`tolerance` is the squared distance from the mode, in standard deviations, that will do."""

    density: ConditionalDensity
    pattern: BlockArrow
    tolerance: float = 1e-10

    @np.errstate(all="ignore")
    def at(self, hyper: Array, near: Gaussian | None = None) -> GaussianFit:
        """Newton's method, with a warm start from `near` if that is given."""
        target, start = Given(self.density, hyper), self.density.start
        point, scale = start, np.ones(len(start))
        if near is not None:
            point, scale = self._chord_steps(target, near, near.mean), near.conditional_scale
        # Sums over many values are allowed more error.
        slack = max(1, len(start) / 100)
        for iteration in range(MAX_ITERATIONS):
            local = self._expand(target, point, scale)
            value, gaussian = local.value, local.gaussian
            step, decrement = _newton(gaussian, local.gradient) if gaussian else (point, np.inf)
            is_far = not iteration and near is not None and not decrement < FAR * len(point)
            if is_far and target.log_density(start[None])[0] > np.fmax(value, -np.inf):
                point = start
                continue
            if gaussian is None:
                if not np.isfinite(value) or scale.max() < 1e-9:
                    return GaussianFit(-np.inf if value == -np.inf else np.nan)
                scale = scale / 100
                continue
            misjudged = np.abs(np.log(gaussian.conditional_scale / scale)).max()
            scale = np.clip(gaussian.conditional_scale, scale / 1e4, scale * 1e4)
            if (HESSIAN_STEP * scale < 1e-11 * np.abs(point)).any():
                break
            if decrement < self.tolerance * slack:
                if misjudged > (3 if self.tolerance >= LOOSE else 0.5):
                    continue
                if not gaussian.regular or not local.rounding < MAX_ROUNDING * slack:
                    break
                value = value + decrement / 2 + gaussian.log_volume + len(point) * LOG_ROOT_TWO_PI
                return GaussianFit(value, gaussian.about(point + step))
            is_short = gaussian.regular and iteration < 10 and np.abs(step / scale).max() < 0.3
            is_safe = is_short or decrement < 1e-4
            length = 1.0 if is_safe else _line_search(target, point, step, value, decrement)
            if not length:
                break
            point = self._chord_steps(target, gaussian, point + length * step)
        return GaussianFit(np.nan)

    def gradient(self, hyper: Array, gaussian: Gaussian) -> Array:
        """Of the fit's `value`, in the hyperparameters. `gaussian` is the fit at `hyper`."""
        probes = self.pattern.probes
        weights, still = np.full(probes.shape[1], 0.5), np.zeros(len(probes))
        return self._adjoint(hyper, gaussian, probes, weights, still, at_mode=1.0)

    def pull_back(
        self, hyper: Array, gaussian: Gaussian, normals: Array, gradients: Array
    ) -> Array:
        """The gradient in the hyperparameters of `(gradients * points).sum() + log_volume`.

        The points are `gaussian.points(normals)`, and move with the fit. Both arrays are shaped
        (points, size).
        """
        pattern, width = self.pattern, self.pattern.members.shape[1]
        pulled = gaussian.pulled(gradients.T)
        # How the result changes with each row of the precision's Cholesky factor.
        within = pattern.gather(pulled) @ pattern.gather(normals.T).swapaxes(1, 2) + np.eye(width)
        border = pulled @ normals[:, pattern.border]
        border[pattern.border] = _upper_half(border[pattern.border] + np.eye(len(pattern.border)))
        rows = np.hstack([pattern.scatter(_upper_half(within)), border])
        probes = np.hstack([pattern.probes + rows, pattern.probes - rows])
        signs = np.repeat([0.25, -0.25], pattern.colours)
        return self._adjoint(hyper, gaussian, probes, signs, gradients.sum(axis=0))

    def _expand(self, target: Given, point: Array, scale: Array) -> _Expansion:
        pattern, width = self.pattern, self.pattern.members.shape[1]
        is_loose = self.tolerance >= LOOSE
        step = (
            np.maximum(scale, np.abs(point)) if self.tolerance >= NORMAL else HESSIAN_STEP * scale
        )
        step = (point + step) - point
        moves = pattern.probes.T * step
        points = point + np.vstack([0 * step, moves, *([] if is_loose else [-moves])])
        values, gradients = target.value_and_gradient(points)
        if not (np.isfinite(values).all() and np.isfinite(gradients).all() and step.all()):
            return _Expansion(values[0], gradients[0])
        if is_loose:
            change = (gradients[0] - gradients[1:]).T
            misfit = 2 * (values[1:] - values[0]) - ((gradients[0] + gradients[1:]) * moves).sum(1)
        else:
            change = -np.subtract(*np.split(gradients[1:], 2)).T / 2
            misfit = values[1:].reshape(2, -1).sum(0) - 2 * values[0] + (change.T * moves).sum(1)
        within = pattern.gather(change[:, :width]) / pattern.gather(step, 1.0)[:, None, :]
        within += np.eye(width) * (pattern.members == pattern.size)[..., None]
        across = change[:, width:] / step[pattern.border]
        gaussian = Gaussian.from_precision(
            pattern, point, within, pattern.gather(across), across[pattern.border]
        )
        rounding = np.abs(misfit).max() - 1e-14 * np.abs(values).max()
        return _Expansion(values[0], gradients[0], gaussian, rounding)

    def _chord_steps(self, target: Given, stale: Gaussian, point: Array) -> Array:
        """Steps with an old Hessian, which are far cheaper than a new one when it is large."""
        best, least = point, np.inf
        for _ in range(min(self.pattern.colours // 8, 20)):
            step, decrement = _newton(stale, target.value_and_gradient(point[None])[1][0])
            if not decrement < least / 2:
                break
            best, least, point = point, decrement, point + step
            if decrement < 10 * self.tolerance:
                return point
        return best

    def _adjoint(
        self,
        hyper: Array,
        gaussian: Gaussian,
        probes: Array,
        weights: Array,
        by_mode: Array,
        at_mode: float = 0.0,
    ) -> Array:
        """The gradient of a weighted sum of second derivatives along `probes`, of `by_mode @ mode`,
        and of `at_mode` times the log density at the mode. The probes are columns of normals."""
        moves = ADJOINT_STEP * gaussian.spread(probes).T
        points = gaussian.mean + np.vstack([moves, -moves, np.zeros(len(probes))])
        weights = np.r_[weights, weights, -2 * weights.sum()] / ADJOINT_STEP**2
        by_mode = by_mode + weights @ self.density.value_and_gradient(hyper, points)[1]
        # The mode moves by the covariance times the mixed second derivatives.
        pulled = gaussian.pulled(by_mode[:, None])
        length = np.linalg.norm(pulled) + 1e-100
        shift = ADJOINT_STEP * gaussian.spread(pulled / length).T
        points = np.vstack([points, gaussian.mean + shift, gaussian.mean - shift])
        either_side = np.array([1, -1]) * length / (2 * ADJOINT_STEP)
        weights = np.r_[weights[:-1], weights[-1] + at_mode, either_side]
        return weights @ self.density.slopes(hyper, points)


def _newton(gaussian: Gaussian, gradient: Array) -> tuple[Array, float]:
    """The step, and the Newton decrement: its squared length in standard deviations."""
    pulled = gaussian.pulled(gradient[:, None])
    return gaussian.spread(pulled)[:, 0], float((pulled**2).sum())


def _line_search(target: Given, point: Array, step: Array, value: float, slope: float) -> float:
    """A length that meets Armijo's condition, or 0. It grows while the density keeps rising."""

    def log_density(length: float) -> float:
        return target.log_density((point + length * step)[None])[0]

    length, reached = 1.0, log_density(1.0)
    if reached > value + 0.6 * slope:
        while length < 1e3 and (further := log_density(2 * length)) > reached:
            length, reached = 2 * length, further
        return length
    for _ in range(40):
        if reached >= value + 0.1 * length * slope:
            return length
        length /= 3
        reached = log_density(length)
    return 0.0


def _upper_half(matrices: Array) -> Array:
    return np.triu(matrices) * (1 - np.eye(matrices.shape[-1]) / 2)
