"""A guide for latent values that have no useful mode, as in a funnel or at a kink."""

import numpy as np
from scipy.optimize import minimize

from pmdecide.empirical.marginal.guide import Guide
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI, Gaussian
from pmdecide.inference.laplace import GaussianFit
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

PAIRS = 16


class Variational(Guide):
    """The shift and scale of each latent value that maximise a lower bound, on fixed normals."""

    tolerance = 2e-3

    def __init__(self, joint: Joint) -> None:
        super().__init__(joint)
        half = fixed_stream().standard_normal((PAIRS, len(joint.start)))
        self._normals = np.vstack([half, -half]) / np.sqrt((half**2).mean(axis=0))

    def gradient(self, hyper: Array) -> Array | None:
        if (gaussian := self.fit(hyper).gaussian) is None:
            return None
        return self.joint.slopes(hyper, gaussian.points(self._normals)).mean(axis=0)

    def _fit(self, hyper: Array) -> GaussianFit:
        size = len(self.joint.start)
        starts = [(self.joint.start, np.full(size, scale)) for scale in (0.3, 1e-3)]
        if self.last is not None:
            starts.append((self.last.mean, self.last.conditional_scale))
        heights = [self._bound(hyper, *start)[0] for start in starts]
        if not np.isfinite(max(heights)):
            return GaussianFit(-np.inf)
        mean, scale = starts[np.argmax(heights)]
        for _ in range(30):
            mean, scale, height, steepest = self._improved(hyper, mean, scale)
            if steepest < 2e-3:
                entropy = size * (0.5 + LOG_ROOT_TWO_PI)
                return GaussianFit(height + entropy, Gaussian.independent(mean, scale))
        return GaussianFit(np.nan)

    def _bound(self, hyper: Array, mean: Array, scale: Array) -> tuple[float, Array, Array]:
        """The bound, and its gradient in the mean and in the log scale."""
        values, gradients = self.joint.value_and_gradient(hyper, mean + scale * self._normals)
        height = values.mean() + np.log(scale).sum()
        if not (np.isfinite(height) and np.isfinite(gradients).all()):
            return -np.inf, np.zeros_like(mean), np.zeros_like(mean)
        return height, gradients.mean(axis=0), scale * (gradients * self._normals).mean(axis=0) + 1

    def _improved(
        self, hyper: Array, mean: Array, scale: Array
    ) -> tuple[Array, Array, float, float]:
        """One run in units of the current scales, which the next run updates."""
        origin = self._bound(hyper, mean, scale)[0]

        def moved(change: Array) -> tuple[Array, Array]:
            shift, stretch = np.split(change, 2)
            return mean + scale * shift, scale * np.exp(stretch)

        def loss(change: Array) -> tuple[float, Array]:
            height, by_mean, by_scale = self._bound(hyper, *moved(change))
            return min(origin - height, 1e3 + abs(origin)), -np.append(by_mean * scale, by_scale)

        options = {"maxiter": 60, "gtol": 2e-4, "ftol": 1e-13}
        found = minimize(
            loss, np.zeros(2 * len(mean)), jac=True, method="L-BFGS-B", options=options
        )
        changed = np.abs(found.x[len(mean) :]).max() > 1
        return *moved(found.x), origin - found.fun, np.inf if changed else np.abs(found.jac).max()
