"""Cholesky factors of many block-arrow precision matrices at once, with their reverse derivative.

Vectors are shaped (batch, length): the first place of every group, then the second and so on, and
then the border. A matrix is given by its products with the colours of its pattern, shaped
(batch, colours, length). Where one is not positive definite, its factor drops what makes it so.
The derivative is kept to the entries of the pattern.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from pmdecide.target import Array, Indices, Mask


@dataclass(frozen=True)
class ArrowFactors:
    """L, with L L' the precision. It has `roots` for the groups, then `coupling` and `corner`.

    The shapes after the batch are (width, width, groups), (border, width, groups) and
    (border, border).
    """

    roots: Array
    inverse_roots: Array
    coupling: Array
    corner: Array
    inverse_corner: Array

    @classmethod
    def of(cls, columns: Array, width: int, groups: int) -> "ArrowFactors":
        count, colours, _ = columns.shape
        grouped = columns[..., : width * groups].reshape(count, colours, width, groups)
        within, border = grouped[:, :width], columns[:, width:, width * groups :]
        roots, inverse_roots = _group_roots((within + within.swapaxes(1, 2)) / 2)
        coupling = np.einsum("nijg,nbjg->nbig", inverse_roots, grouped[:, width:])
        flat = _flat(coupling)
        schur = (border + border.swapaxes(1, 2)) / 2 - flat @ flat.swapaxes(1, 2)
        return cls(roots, inverse_roots, coupling, *_dense_roots(schur))

    def __getitem__(self, rows: Mask) -> "ArrowFactors":
        return ArrowFactors(*(values[rows] for values in vars(self).values()))

    def __setitem__(self, rows: Indices, other: "ArrowFactors") -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[rows] = theirs

    @property
    def log_determinant(self) -> Array:
        """Of L."""
        diagonals = np.einsum("niig->nig", self.roots), np.einsum("nii->ni", self.corner)
        return np.log(_joined(*diagonals)).sum(axis=1)

    def pulled(self, gradient: Array) -> Array:
        """L^-1 times a vector."""
        grouped, border = self._parts(gradient)
        grouped = np.einsum("nijg,njg->nig", self.inverse_roots, grouped)
        border = border - _times(_flat(self.coupling), _flat(grouped))
        return _joined(grouped, _times(self.inverse_corner, border))

    def spread(self, normals: Array) -> Array:
        """L'^-1 times a vector: from standard normals to offsets from the mean."""
        grouped, border = self._parts(normals)
        border = _times(self.inverse_corner.swapaxes(1, 2), border)
        grouped = grouped - self._from_border(border)
        return _joined(np.einsum("nijg,nig->njg", self.inverse_roots, grouped), border)

    def whitened(self, offsets: Array) -> Array:
        """The inverse of `spread`."""
        grouped, border = self._parts(offsets)
        grouped = np.einsum("nijg,nig->njg", self.roots, grouped) + self._from_border(border)
        return _joined(grouped, _times(self.corner.swapaxes(1, 2), border))

    def derivative(self, pulled: Array, step: Array, normals: Array | None) -> Array:
        """In the columns of the precision Q, of `gradient @ step`, where Q @ step is held fixed.

        With `normals`, it adds that of `gradient @ spread(normals) - log_determinant`. `pulled` is
        `pulled(gradient)`.
        """
        (solved, solved_border), (step, step_border) = map(self._parts, (self.spread(pulled), step))
        within = solved[:, :, None] * step[:, None]
        across = solved_border[..., None, None] * step[:, None]
        across += step_border[..., None, None] * solved[:, None]
        corner = solved_border[..., None] * step_border[:, None]
        if normals is not None:
            inverse, inverse_corner = self.inverse_roots, self.inverse_corner
            (pulled, pulled_border), (normals, normals_border) = map(self._parts, (pulled, normals))
            half = _lower_half(normals[:, :, None] * pulled[:, None])
            within += np.einsum("nkig,nkjg->nijg", inverse, _group_product(half, inverse))
            half = _lower_half((normals_border[..., None] * pulled_border[:, None])[..., None])
            own = inverse_corner.swapaxes(1, 2) @ half[..., 0] @ inverse_corner
            regression = _group_product(self.coupling, inverse)
            mixed = _times(inverse_corner.swapaxes(1, 2), normals_border)[..., None, None]
            mixed = mixed * np.einsum("nijg,nig->njg", inverse, pulled)[:, None]
            carried = ((own + own.swapaxes(1, 2)) @ _flat(regression)).reshape(mixed.shape)
            within += np.einsum("nbig,nbjg->nijg", regression, carried / 2 - mixed)
            across += mixed - carried
            corner += own
        width, inside = within.shape[1], _flat(within).shape[2]
        columns = np.zeros((len(within), width + corner.shape[1], inside + corner.shape[1]))
        columns[:, :width, :inside] = _flat(within + within.swapaxes(1, 2)) / -2
        columns[:, width:, :inside] = -_flat(across)
        columns[:, width:, inside:] = (corner + corner.swapaxes(1, 2)) / -2
        return columns

    def _parts(self, vectors: Array) -> tuple[Array, Array]:
        _, _, width, groups = self.roots.shape
        grouped, border = np.split(vectors, [width * groups], axis=1)
        return grouped.reshape(len(vectors), width, groups), border

    def _from_border(self, border: Array) -> Array:
        return (border[:, None] @ _flat(self.coupling)).reshape(len(border), *self.roots.shape[2:])


def _flat(grouped: Array) -> Array:
    return grouped.reshape(*grouped.shape[:-2], grouped.shape[-2] * grouped.shape[-1])


def _joined(grouped: Array, border: Array) -> Array:
    return np.hstack([_flat(grouped), border])


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def _group_product(left: Array, right: Array) -> Array:
    return np.einsum("nikg,nkjg->nijg", left, right)


def _lower_half(products: Array) -> Array:
    """Of each matrix plus the identity: the part below the diagonal, and half of the diagonal."""
    identity = np.eye(products.shape[1])[..., None]
    return (products + identity) * (np.tri(len(identity))[..., None] - identity / 2)


def _positive(diagonal: Array) -> Array:
    return np.where(diagonal == 0, 1.0, np.abs(diagonal))


def _group_roots(matrices: Array) -> tuple[Array, Array]:
    """Factors and their inverses, a column at a time for all groups together."""
    roots, inverses = np.zeros(matrices.shape), np.zeros(matrices.shape)
    for j in range(matrices.shape[1]):
        row = roots[:, j, :j]
        column = matrices[:, j:, j] - np.einsum("nikg,nkg->nig", roots[:, j:, :j], row)
        is_regular = column[:, 0] > 0
        pivot = np.sqrt(np.where(is_regular, column[:, 0], _positive(matrices[:, j, j])))
        roots[:, j:, j] = column * (is_regular / pivot)[:, None]
        roots[:, j, j], inverses[:, j, j] = pivot, 1 / pivot
        inverses[:, j, :j] = np.einsum("nkg,nkjg->njg", row, inverses[:, :j, :j]) / -pivot[:, None]
    return roots, inverses


def _dense_roots(matrices: Array) -> tuple[Array, Array]:
    """The same by LAPACK, one matrix at a time."""
    roots, inverses = np.empty(matrices.shape), np.empty(matrices.shape)
    for i, matrix in enumerate(matrices if matrices.size else ()):
        upper, has_failed = dpotrf(matrix.T)
        if has_failed:
            upper = np.diag(np.sqrt(_positive(matrix.diagonal())))
        roots[i], inverses[i] = upper.T, dtrtri(upper)[0].T
    return roots, inverses
