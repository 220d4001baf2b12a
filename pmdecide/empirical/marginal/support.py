"""Give logs or logits to hyperparameters that have a range but came without a transform."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from pmdecide.empirical.marginal.joint import Joint, Mask, Wrapper
from pmdecide.numerics.target import Array

JUST = 1e-5


@dataclass(frozen=True)
class Ranges:
    """Each coordinate is unbounded, bounded below, or bounded on both sides."""

    lower: Array
    upper: Array

    @classmethod
    def probed(cls, joint: Joint, hyper: Array, candidates: Mask) -> "Ranges":
        """Scales, probabilities and correlations are told by where the density ends."""

        def allows(j: int, value: float) -> bool:
            moved = np.where(np.arange(len(hyper)) == j, value, hyper)
            return bool(np.isfinite(joint.log_density(moved, joint.start[None])[0]))

        def ends_at(j: int, edge: float, outward: int) -> bool:
            return not allows(j, edge + outward * JUST) and allows(j, edge - outward * 0.1)

        lower, upper = np.full(len(hyper), -np.inf), np.full(len(hyper), np.inf)
        for j in np.flatnonzero(candidates).tolist():
            lower[j] = next((edge for edge in (0.0, -1.0) if ends_at(j, edge, -1)), -np.inf)
            upper[j] = 1.0 if np.isfinite(lower[j]) and ends_at(j, 1.0, 1) else np.inf
        return cls(lower, upper)

    @property
    def bounded(self) -> Mask:
        return np.isfinite(self.lower)

    def inside(self, free: Array) -> Array:
        with np.errstate(all="ignore"):
            above = np.where(self._closed, self._width * expit(free), np.exp(free))
            return np.where(self.bounded, self.lower + above, free)

    def slopes(self, free: Array) -> Array:
        with np.errstate(all="ignore"):
            slopes = np.where(self._closed, self._width * expit(free) * expit(-free), np.exp(free))
        return np.where(self.bounded, slopes, 1.0)

    def freed(self, inside: Array) -> Array:
        """The inverse of `inside`. A value out of range goes to the middle."""
        with np.errstate(all="ignore"):
            above = inside - self.lower
            free = np.where(self._closed, logit(above / self._width), np.log(above))
        return np.where(self.bounded, np.where(np.isfinite(free), free, 0.0), inside)

    @property
    def _closed(self) -> Mask:
        return np.isfinite(self.upper)

    @property
    def _width(self) -> Array:
        return self.upper - self.lower


class Within(Wrapper):
    """A `Joint` whose hyperparameters can't leave their ranges."""

    def __init__(self, joint: Joint, ranges: Ranges) -> None:
        super().__init__(joint)
        self._ranges, self.logarithmic = ranges, joint.logarithmic | ranges.bounded

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self._joint.log_density(self._ranges.inside(hyper), latent)

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        return self._joint.value_and_gradient(self._ranges.inside(hyper), latent)

    def elements(self, hyper: Array, latent: Array) -> Array:
        return self._joint.elements(self._ranges.inside(hyper), latent)

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        slopes = self._joint.slopes(self._ranges.inside(hyper), latent, weights)
        return slopes * self._ranges.slopes(hyper)
