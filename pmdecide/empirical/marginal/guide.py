"""Normal approximations to the latent values, which follow the hyperparameters smoothly."""

from abc import abstractmethod
from typing import Self

import numpy as np

from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.surface import Integrated
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.laplace import GaussianFit
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream


class Guide(Integrated):
    """Each fit starts from the last one that succeeded."""

    def __init__(self, joint: Joint) -> None:
        super().__init__(joint)
        self.last: Gaussian | None = None
        self._cached: tuple[bytes, GaussianFit] = (b"", GaussianFit(np.nan))

    @abstractmethod
    def _fit(self, hyper: Array) -> GaussianFit: ...

    def loosened(self, converged: float) -> Self:
        """A copy that may stop at this squared distance from the mode, in standard deviations."""
        return self.fork()

    def fit(self, hyper: Array) -> GaussianFit:
        if self._cached[0] != hyper.tobytes():
            with np.errstate(all="ignore"):
                self._cached = hyper.tobytes(), self._fit(hyper)
            self.last = self._cached[1].gaussian or self.last
        return self._cached[1]

    def gaussian(self, hyper: Array) -> Gaussian:
        """The fit at a point whose value is known to be finite."""
        gaussian = self.fit(hyper).gaussian or self.last
        assert gaussian is not None
        return gaussian

    def value(self, hyper: Array) -> float:
        return self.fit(hyper).value

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        """In opposite pairs, which makes the mean exact."""
        half = rng.standard_normal((len(self.joint.start), (count + 1) // 2, 1))
        normals = (half * [1, -1]).reshape(len(half), -1)[:, :count]
        return self.gaussian(hyper).points(normals.T)

    def is_exact(self, hyper: Array) -> bool:
        """Whether the latent values are normal, judged near the mode and far from it."""
        gaussian = self.gaussian(hyper)
        normals = fixed_stream().standard_normal((12, len(gaussian.mean)))
        normals *= np.repeat([0.0, 1.0, 4.0, 30.0], 3)[:, None]
        squares = (normals**2).sum(axis=1) / 2
        heights = self.joint.log_density(hyper, gaussian.points(normals)) + squares
        with np.errstate(invalid="ignore"):
            return bool((np.abs(heights - heights[0]) < 1e-4 + 1e-7 * squares).all())
