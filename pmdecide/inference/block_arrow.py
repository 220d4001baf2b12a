"""A normal distribution with a block-arrow precision: block diagonal, with a dense border.

That is the shape of a hierarchical model, whose groups of random effects are independent given what
they share. Its Cholesky factor has the same shape, so every operation is linear in the groups. All
groups are padded to one width, and are factored in one call. A precision with a sparse border is
factored by `elimination` instead, and gives the same `Gaussian`.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.linalg.lapack import dtrtrs

from pmdecide.caching import cached_property
from pmdecide.inference.flow.proposal import PullBack
from pmdecide.target import Array, Indices

LOG_ROOT_TWO_PI = 0.5 * np.log(2 * np.pi)


@dataclass(frozen=True, eq=False)
class BlockArrow:
    """Where a precision matrix may be non-zero: within each group, and in the border's rows.

    `members` is shaped (groups, width), and a short group is padded with `size`.
    """

    size: int
    members: Indices
    border: Indices

    @property
    def colours(self) -> int:
        """How many directions reveal the whole Hessian."""
        return self.members.shape[1] + len(self.border)

    @cached_property
    def probes(self) -> Array:
        """Those directions, as columns: one place in every group, or one value of the border."""
        width, probes = self.members.shape[1], np.zeros((self.size + 1, self.colours))
        probes[self.members, np.arange(width)] = 1
        probes[self.border, np.arange(width, self.colours)] = 1
        return probes[:-1]

    def gather(self, values: Array, padding: float = 0.0) -> Array:
        """From (size, ...) to (groups, width, ...)."""
        return np.concatenate([values, np.full((1, *values.shape[1:]), padding)])[self.members]

    def scatter(self, grouped: Array, border: Array | float = 0.0) -> Array:
        values = np.empty((self.size + 1, *grouped.shape[2:]))
        values[self.members], values[self.border] = grouped, border
        return values[:-1]

    def same_as(self, other: "BlockArrow") -> bool:
        return np.array_equal(self.members, other.members)


class Factor(Protocol):
    """The Cholesky factor L of a precision, in some order. Arrays are shaped (size, points)."""

    @property
    def pattern(self) -> BlockArrow: ...

    @property
    def regular(self) -> bool:
        """False if the curvature had to be made positive first."""

    @property
    def diagonal(self) -> Array:
        """Of `spread`, which is triangular."""

    @property
    def conditional_scale(self) -> Array:
        """Each coordinate's standard deviation, given all the others."""

    def spread(self, normals: Array) -> Array:
        """Offsets from the mean: the inverse of L' times the normals."""

    def pulled(self, gradient: Array) -> Array:
        """The transpose of `spread`: a gradient in terms of the normals."""

    def whitened(self, offsets: Array) -> Array:
        """The inverse of `spread`."""


@dataclass(frozen=True)
class Gaussian:
    """A `Layer` from standard normals. Its arrays of points are shaped (size, points)."""

    mean: Array
    factor: Factor

    @classmethod
    def independent(cls, mean: Array, scale: Array) -> "Gaussian":
        pattern = BlockArrow(len(mean), np.arange(len(mean))[:, None], np.empty(0, np.intp))
        roots, coupling = 1 / scale[:, None, None], np.empty((len(mean), 0))
        return cls(mean, ArrowFactor(pattern, roots, coupling, np.eye(0)))

    def about(self, mean: Array) -> "Gaussian":
        return replace(self, mean=mean)

    @property
    def conditional_scale(self) -> Array:
        return self.factor.conditional_scale

    @cached_property
    def log_volume(self) -> float:
        return float(np.log(self.factor.diagonal).sum())

    def points(self, normals: Array) -> Array:
        """From and to arrays shaped (points, size)."""
        return self.factor.spread(normals.T).T + self.mean

    def forward(self, state: Array) -> tuple[float, PullBack]:
        state[:] = self.factor.spread(state) + self.mean[:, None]

        def pull_back(gradient: Array) -> None:
            gradient[:] = self.factor.pulled(gradient)

        return self.log_volume, pull_back

    def inverse(self, state: Array) -> float:
        state[:] = self.factor.whitened(state - self.mean[:, None])
        return self.log_volume


@dataclass(frozen=True)
class ArrowFactor:
    """A `Factor` with `roots` for the groups, then `coupling` and `corner` in the border's rows."""

    pattern: BlockArrow
    roots: Array
    coupling: Array
    corner: Array
    regular: bool = True

    @classmethod
    def of(cls, pattern: BlockArrow, within: Array, across: Array, border: Array) -> "ArrowFactor":
        """Shapes: (groups, width, width), (groups, width, border) and (border, border)."""
        roots, regular = positive_root(within)
        coupling = (_inverted(roots) @ across).reshape(pattern.members.size, len(border))
        corner, also_regular = positive_root(border - coupling.T @ coupling)
        return cls(pattern, roots, coupling, corner, regular and also_regular)

    @cached_property
    def diagonal(self) -> Array:
        within = np.diagonal(self.roots, axis1=1, axis2=2)
        return 1 / self.pattern.scatter(within, np.diagonal(self.corner))

    @cached_property
    def conditional_scale(self) -> Array:
        border = (self.coupling**2).sum(axis=0) + (self.corner**2).sum(axis=1)
        return self.pattern.scatter((self.roots**2).sum(axis=2), border) ** -0.5

    @cached_property
    def _inverse_roots(self) -> Array:
        return _inverted(self.roots)

    def spread(self, normals: Array) -> Array:
        grouped, border = self.pattern.gather(normals), normals[self.pattern.border]
        if len(border):
            border = dtrtrs(self.corner.T, border)[0]
            grouped -= (self.coupling @ border).reshape(grouped.shape)
        return self.pattern.scatter(_times(self._inverse_roots.swapaxes(1, 2), grouped), border)

    def pulled(self, gradient: Array) -> Array:
        grouped = _times(self._inverse_roots, self.pattern.gather(gradient))
        border = gradient[self.pattern.border]
        if len(border):
            border = border - self.coupling.T @ grouped.reshape(-1, gradient.shape[1])
            border = dtrtrs(self.corner.T, border, trans=1)[0]
        return self.pattern.scatter(grouped, border)

    def whitened(self, offsets: Array) -> Array:
        border = offsets[self.pattern.border]
        grouped = _times(self.roots.swapaxes(1, 2), self.pattern.gather(offsets))
        grouped += (self.coupling @ border).reshape(grouped.shape)
        return self.pattern.scatter(grouped, self.corner.T @ border)


def _times(matrices: Array, columns: Array) -> Array:
    return matrices * columns if matrices.shape[1] == 1 else matrices @ columns


def _inverted(roots: Array) -> Array:
    return 1 / roots if roots.shape[1] <= 1 else np.linalg.inv(roots)


def positive_root(matrices: Array) -> tuple[Array, bool]:
    """Cholesky factors, after turning any negative curvature round."""
    matrices = (matrices + matrices.swapaxes(-1, -2)) / 2
    if matrices.shape[-1] == 1:
        return np.sqrt(np.where(matrices == 0, 1.0, np.abs(matrices))), bool((matrices > 0).all())
    try:
        return np.linalg.cholesky(matrices), True
    except np.linalg.LinAlgError:
        scale = np.sqrt(np.abs(np.diagonal(matrices, axis1=-2, axis2=-1)))[..., None]
        scale[scale == 0] = 1
        values, vectors = np.linalg.eigh(matrices / scale / scale.swapaxes(-1, -2))
        values = np.maximum(np.abs(values), 1e-8 * np.abs(values).max(initial=1.0))
        mended = (vectors * values[..., None, :]) @ vectors.swapaxes(-1, -2)
        return scale * np.linalg.cholesky(mended), False
