"""Divide by a prior's mass, where that changes with the hyperparameters and has no closed form."""

import numpy as np
from scipy.special import stdtrit
from scipy.stats import qmc, t

from pmdecide.empirical.marginal.joint import Joint, Wrapper
from pmdecide.empirical.marginal.laplace import Laplace
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.inference.weights import log_mean
from pmdecide.numerics.target import Array

POINTS = 4096


class Weighted(Surface):
    """Importance sampling about the mode, on fixed quasi-random points so that it is smooth."""

    def __init__(self, laplace: Laplace, rng: np.random.Generator) -> None:
        super().__init__(laplace.joint)
        size = len(self.joint.start)
        freedom, uniform = 3 + size // 2, qmc.Sobol(size, rng=rng).random(POINTS)
        self._laplace, self._points = laplace, stdtrit(freedom, np.clip(uniform, 1e-12, 1 - 1e-12))
        self._heights = t.logpdf(self._points, freedom).sum(axis=1)

    def value(self, hyper: Array) -> float:
        if (gaussian := self._laplace.fit(hyper).gaussian) is None:
            return np.nan
        heights = self.joint.log_density(hyper, gaussian.points(self._points)) - self._heights
        heights = np.where(heights < np.inf, heights, -np.inf)
        return log_mean(heights) + gaussian.log_volume


class Normalised(Wrapper):
    """A `Joint` less the log mass, which counts as part of its first element."""

    def __init__(self, joint: Joint, mass: Surface) -> None:
        super().__init__(joint)
        self._mass, self._cached = mass, (b"", np.empty(0))

    def _log_mass(self, hyper: Array) -> Array:
        key, found = self._cached
        if key != hyper.tobytes():
            # A fresh copy each time, so that the value does not depend on the order of calls.
            found = np.array([self._mass.fork().value(row) for row in np.atleast_2d(hyper)])
            self._cached = hyper.tobytes(), found
        return np.where(np.isfinite(found), found, np.nan)

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self._joint.log_density(hyper, latent) - self._log_mass(hyper)

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        value, gradient = self._joint.value_and_gradient(hyper, latent)
        return value - self._log_mass(hyper), gradient

    def elements(self, hyper: Array, latent: Array) -> Array:
        elements = np.array(self._joint.elements(hyper, latent))
        elements[:, 0] -= self._log_mass(hyper)
        return elements

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        def slope(row: Array) -> Array:
            scale = 0.01 * np.where(self.logarithmic, 1.0, 0.01 + 0.1 * np.abs(row))
            return self._mass.fork().slope(row, np.diag(scale)) / scale

        share = 1.0 if weights is None else weights[:, :1]
        slopes = np.array([slope(row) for row in np.atleast_2d(hyper)])
        return self._joint.slopes(hyper, latent, weights) - share * slopes
