"""Laplace's approximation, from a curvature that is found by differences of gradients."""

from typing import Self

import numpy as np

from pmdecide.empirical.marginal.adjoint import laplace_gradient
from pmdecide.empirical.marginal.apart import Apart
from pmdecide.empirical.marginal.gaussian import Gaussian
from pmdecide.empirical.marginal.groups import Groups
from pmdecide.empirical.marginal.guide import LOG_ROOT_TWO_PI, Fit, Guide
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.numerics.target import Array

# The Hessian is a difference of gradients, this many standard deviations either side.
STEP = 0.01
MAX_ITERATIONS = 60
CONVERGED = 1e-10
ROUNDING = 2e-5


class Laplace(Guide):
    """Newton's method to the mode, and the curvature there. Exact for normal latent values.

    It has an `apart` if the groups are independent and the density shows the share of each.
    """

    def __init__(
        self, joint: Joint, groups: Groups, apart: Apart | None = None, converged: float = CONVERGED
    ) -> None:
        super().__init__(joint)
        self.groups, self.apart, self._converged = groups, apart, converged

    def loosened(self, converged: float) -> Self:
        twin = self.fork()
        twin._converged = max(converged, self._converged)
        return twin

    @property
    def _is_loose(self) -> bool:
        """Then a one-sided difference is good enough for the curvature."""
        return self._converged >= 1e-3

    def gradient(self, hyper: Array) -> Array | None:
        if self.joint.slope_cost > 4 * len(hyper) or not (gaussian := self.fit(hyper).gaussian):
            return None
        return laplace_gradient(self.joint, hyper, gaussian)

    def _fit(self, hyper: Array) -> Fit:
        point, scale = self.joint.start, np.ones(len(self.joint.start))
        if self.last is not None:
            point = self._polished(hyper, self.last, self.last.mean)
            scale = self.last.conditional_scale
        for iteration in range(MAX_ITERATIONS):
            value, gradient, gaussian, rounding = self._expand(hyper, point, STEP * scale)
            step, decrement = _newton(gaussian, gradient) if gaussian else (point, np.inf)
            is_far = not iteration and self.last is not None and not decrement < 100 * len(point)
            if is_far and self._start_height(hyper) > np.fmax(value, -np.inf):
                point = self.joint.start
                continue
            if gaussian is None:
                if not np.isfinite(value) or scale.max() < 1e-9:
                    return Fit(-np.inf if value == -np.inf else np.nan)
                scale = scale / 100
                continue
            misjudged = np.abs(np.log(gaussian.conditional_scale / scale)).max()
            scale = np.clip(gaussian.conditional_scale, scale / 1e4, scale * 1e4)
            if (STEP * scale < 1e-11 * np.abs(point)).any():
                break
            if decrement < self._converged * max(1, len(point) / 100):
                if misjudged > (3 if self._is_loose else 0.5):
                    continue
                if not gaussian.regular or not rounding < ROUNDING * max(1, len(point) / 100):
                    break
                height = value + decrement / 2 + gaussian.log_volume + len(point) * LOG_ROOT_TWO_PI
                return Fit(height, gaussian.about(point + step))
            is_short = gaussian.regular and iteration < 10 and np.abs(step / scale).max() < 0.3
            length = (
                1.0
                if is_short or decrement < 1e-4
                else self._length(hyper, point, step, value, decrement)
            )
            if not length:
                break
            point = self._polished(hyper, gaussian, point + length * step)
        return Fit(np.nan)

    def _start_height(self, hyper: Array) -> float:
        return self.joint.log_density(hyper, self.joint.start[None])[0]

    def _expand(
        self, hyper: Array, point: Array, step: Array
    ) -> tuple[float, Array, Gaussian | None, float]:
        """The value, gradient and curvature, and how far the values contradict the gradients."""
        groups, width = self.groups, self.groups.members.shape[1]
        step = (point + step) - point
        moves = groups.probes.T * step
        points = point + np.vstack([0 * step, moves, *([] if self._is_loose else [-moves])])
        values, gradients = self.joint.value_and_gradient(hyper, points)
        if not (np.isfinite(values).all() and np.isfinite(gradients).all() and step.all()):
            return values[0], gradients[0], None, np.inf
        if self._is_loose:
            change = (gradients[0] - gradients[1:]).T
            bends = 2 * (values[1:] - values[0]) - ((gradients[0] + gradients[1:]) * moves).sum(1)
        else:
            change = -np.subtract(*np.split(gradients[1:], 2)).T / 2
            bends = values[1:].reshape(2, -1).sum(0) - 2 * values[0] + (change.T * moves).sum(1)
        within = groups.gather(change[:, :width]) / groups.gather(step, 1.0)[:, None, :]
        within += np.eye(width) * (groups.members == groups.size)[..., None]
        across = change[:, width:] / step[groups.border]
        gaussian = Gaussian.from_precision(
            groups, point, within, groups.gather(across), across[groups.border]
        )
        return values[0], gradients[0], gaussian, np.abs(bends).max() - 1e-14 * abs(values[0])

    def _length(self, hyper: Array, point: Array, step: Array, value: float, slope: float) -> float:
        def height(length: float) -> float:
            return self.joint.log_density(hyper, (point + length * step)[None])[0]

        length, reached = 1.0, height(1.0)
        if reached > value + 0.6 * slope:
            while length < 1e3 and (further := height(2 * length)) > reached:
                length, reached = 2 * length, further
            return length
        for _ in range(40):
            if reached >= value + 0.1 * length * slope:
                return length
            length /= 3
            reached = height(length)
        return 0.0

    def _polished(self, hyper: Array, stale: Gaussian, point: Array) -> Array:
        """Steps with an old curvature, which are far cheaper than a new one when it is large."""
        best, least = point, np.inf
        for _ in range(min(self.groups.colours // 8, 20)):
            gradient = self.joint.value_and_gradient(hyper, point[None])[1][0]
            step, decrement = _newton(stale, gradient)
            if not decrement < least / 2:
                break
            best, least, point = point, decrement, point + step
            if decrement < 10 * self._converged:
                return point
        return best


def _newton(gaussian: Gaussian, gradient: Array) -> tuple[Array, float]:
    pulled = gaussian.pulled(gradient[:, None])
    return gaussian.spread(pulled)[:, 0], float((pulled**2).sum())
