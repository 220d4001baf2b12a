"""Sparse Cholesky factorisation by multiple elimination, and its reverse-mode derivative.

Values of low degree that do not touch one another are eliminated together, level after level, as in
multiple minimum degree. What is left is factored as a dense corner. All indices are worked out
once, so each level is a few calls of NumPy and SciPy however many values it holds. Nested groups
leave no corner, and crossed groups leave the smaller factors.

Running the levels backwards gives the derivative in each entry. For the log determinant that is
the selected inverse of Takahashi's equations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.linalg import blas, lapack

from pmdecide.batches import batches_of
from pmdecide.caching import cached_property
from pmdecide.inference.block_arrow import BlockArrow, positive_root
from pmdecide.inference.colouring import groups_of
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask

# A value that touches a larger share of those that are left is cheaper in the dense corner.
MAX_DEGREE = 0.1
# A level must take this many values, or else this share of those left, to be worth its calls.
WORTH_A_LEVEL, SHARE_WORTH_A_LEVEL = 64, 0.1
# Rounds of Luby's method. Later ones add little to an independent set.
ROUNDS = 3
# A product through an index takes about as long as this many of BLAS's.
BLAS_GAIN = 500
# Each is about 400 MB: the corner's order, and the indexed products or dense cells of one update.
MAX_CORNER, MAX_PRODUCTS = 7000, 50_000_000


def runs(starts: Indices, lengths: Indices) -> Indices:
    """Consecutive integers from each start, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


@dataclass(frozen=True, eq=False)
class _Level:
    """Columns of the factor that are eliminated together, and their `cells` in its storage.

    `rows` and `starts` lay the cells out by column, with the diagonal first. Cell k is multiplied
    by its `partners[products[k]:products[k + 1]]`, and each product is taken from a cell of
    `targets`.
    """

    columns: slice
    cells: slice
    rows: Indices
    starts: Indices
    products: Indices
    partners: Indices
    targets: Indices

    def spread_out(self, by_column: Array) -> Array:
        return np.repeat(by_column, np.diff(self.starts))


class Elimination:
    """The symbolic factorisation of a matrix whose lower triangle has entries at (rows, columns).

    The factor is stored flat: its sparse columns in the order of elimination, then the corner.

    Attributes
    ----------
    pattern
        The independent groups of the values, if there are small ones.
    work
        Of one factorisation, in elements that a pass of NumPy could have covered.
    """

    def __init__(self, rows: Indices, columns: Indices, blocks: Indices) -> None:
        """`blocks` tells the variables apart. Raises MemoryError if the factor is too large."""
        self.size = size = len(blocks)
        lower = sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size))
        touches = lower + lower.T + sparse.eye_array(size, dtype=bool, format="csr")
        self.pattern: BlockArrow = groups_of(touches)
        self.order, ends, structure = _ordered(touches, blocks)
        self.eliminated, self.stored = structure.shape[0], structure.nnz
        self.corner = size - self.eliminated
        self.cell_rows = structure.indices.astype(np.intp)
        self.cell_columns = np.repeat(np.arange(self.eliminated), np.diff(structure.indptr))
        self.diagonal = structure.indptr[:-1].astype(np.intp)
        self.coupled = np.flatnonzero(self.cell_rows >= self.eliminated)

        lengths = structure.indptr[1:][self.cell_columns] - np.arange(self.stored)
        lengths[self.diagonal] = 0
        into_corner, cells = lengths[self.coupled].sum(), self.eliminated * self.corner
        self.is_dense = bool(cells * self.corner < BLAS_GAIN * into_corner)
        self.is_dense |= into_corner > MAX_PRODUCTS
        if self.is_dense:
            lengths[self.coupled] = 0
        if self.corner > MAX_CORNER or max(lengths.sum(), cells * self.is_dense) > 2 * MAX_PRODUCTS:
            raise MemoryError
        self.levels = [self._level(structure, lengths, slice(*pair)) for pair in pairwise(ends)]
        position = np.argsort(self.order)
        one, other = position[rows], position[columns]
        self.places = self._places(np.maximum(one, other), np.minimum(one, other))
        dense = self.corner**2 * (self.corner + self.eliminated * self.is_dense)
        self.work = int(5 * (lengths.sum() + self.stored + self.corner**2) + 5 * dense / BLAS_GAIN)

    def _places(self, rows: Indices, columns: Indices) -> Indices:
        places = self.stored + (rows - self.eliminated) * self.corner + columns - self.eliminated
        if (is_sparse := columns < self.eliminated).any():
            keys = self.cell_columns * self.size + self.cell_rows
            places[is_sparse] = np.searchsorted(keys, (columns * self.size + rows)[is_sparse])
        return places

    def _level(self, structure: sparse.csr_array, lengths: Indices, columns: slice) -> _Level:
        starts = structure.indptr[columns.start : columns.stop + 1]
        cells = slice(starts[0], starts[-1])
        rows, lengths = self.cell_rows[cells], lengths[cells]
        partners = runs(np.arange(len(rows)), lengths)
        targets = self._places(rows[partners], np.repeat(rows, lengths))
        indices = rows - columns.start, starts - starts[0], np.r_[0, lengths.cumsum()]
        # SciPy would convert them on every call.
        narrow: list[Any] = [x.astype(np.int32) for x in (*indices, partners, targets)]
        return _Level(columns, cells, *narrow)

    def factor(self, entries: Array) -> "SparseFactor":
        """Negative curvature is turned round, and the factor is then not `regular`."""
        cells, regular = np.zeros(self.stored + self.corner**2), True
        cells[self.places] = entries
        corner = self.corner_of(cells)
        given = np.abs(np.r_[cells[self.diagonal], np.diagonal(corner)])
        for level in self.levels:
            own, first = cells[level.cells], level.starts[:-1]
            regular &= bool((own[first] > 0).all())
            own[first] = np.where(own[first] == 0, 1.0, np.abs(own[first]))
            own /= level.spread_out(np.sqrt(own[first]))
            if len(level.partners):
                layout = own.take(level.partners), level.targets, level.products
                cells -= sparse.csc_array(layout, (len(cells), len(own))) @ own
        if self.is_dense:
            blas.dsyrk(-1.0, self.coupling_of(cells).T, 1.0, corner.T, overwrite_c=True)
        if self.corner:
            root, failed = lapack.dpotrf(corner.T, clean=False)
            corner[:] = positive_root(corner + np.tril(corner, -1).T)[0] if failed else root.T
            regular &= not failed
        return SparseFactor(self, entries, cells, given, regular)

    def corner_of(self, cells: Array) -> Array:
        """A view of its lower triangle. The transpose is LAPACK's upper triangle."""
        return cells[self.stored :].reshape(self.corner, self.corner)

    @cached_property
    def coupling_places(self) -> Indices:
        rows = self.cell_rows[self.coupled] - self.eliminated
        return self.cell_columns[self.coupled] * self.corner + rows

    def coupling_of(self, cells: Array) -> Array:
        """The sparse columns' rows in the corner, transposed and dense."""
        coupling = np.zeros(self.eliminated * self.corner)
        coupling[self.coupling_places] = cells[self.coupled]
        return coupling.reshape(self.eliminated, self.corner)

    @classmethod
    def if_it_fits(cls, rows: Indices, columns: Indices, blocks: Indices) -> Self | None:
        try:
            return cls(rows, columns, blocks)
        except MemoryError:
            return None


@dataclass(frozen=True, eq=False)
class SparseFactor:
    """A `Factor` of the matrix with these `entries`, whose diagonal was `given`."""

    elimination: Elimination
    entries: Array
    cells: Array
    given: Array
    regular: bool

    @property
    def pattern(self) -> BlockArrow:
        return self.elimination.pattern

    @cached_property
    def diagonal(self) -> Array:
        return self._restored(1 / self._pivots)

    @cached_property
    def conditional_scale(self) -> Array:
        return self._restored(np.where(self.given > 0, self.given, 1.0) ** -0.5)

    def spread(self, normals: Array) -> Array:
        values = normals[self.elimination.order]
        self._solve_corner(values, transposed=True)
        for columns, transposed in list(self._transposed())[::-1]:
            own = values[columns].copy()
            values[columns] = 0
            own -= transposed @ values[columns.start :]
            values[columns] = own / self._pivots[columns, None]
        return self._restored(values)

    def pulled(self, gradient: Array) -> Array:
        values = gradient[self.elimination.order]
        for level, block in zip(self.elimination.levels, self._blocks, strict=True):
            own = values[level.columns] / self._pivots[level.columns, None]
            values[level.columns.start :] -= block @ own
            values[level.columns] = own
        self._solve_corner(values, transposed=False)
        return self._restored(values)

    def whitened(self, offsets: Array) -> Array:
        values = offsets[self.elimination.order]
        parts = [transposed @ values[columns.start :] for columns, transposed in self._transposed()]
        corner = self._corner.T @ values[self.elimination.eliminated :]
        return self._restored(np.vstack([*parts, corner]))

    @cached_property
    def volume_slopes(self) -> Array:
        """The gradient in the `entries` of minus half the log determinant."""
        plan, slopes = self.elimination, np.zeros(len(self.cells))
        slopes[plan.diagonal] = -1 / self.cells[plan.diagonal]
        if plan.corner:
            corner = plan.corner_of(slopes)
            np.negative(lapack.dpotri(self._corner.T)[0].T, out=corner)
            corner[np.diag_indices(plan.corner)] /= 2
        return self._backward(slopes)

    def spread_slopes(self, normals: Array, gradients: Array) -> Array:
        """The gradient in the `entries` of `(gradients * spread(normals)).sum()`."""
        plan, slopes = self.elimination, np.zeros(len(self.cells))
        offsets, pulled = self.spread(normals)[plan.order], self.pulled(gradients)[plan.order]
        for part in batches_of(plan.stored, normals.shape[1]):
            pair = offsets[plan.cell_rows[part]], pulled[plan.cell_columns[part]]
            slopes[part] = -np.einsum("ij,ij->i", *pair)
        if plan.corner:
            last, root = slice(plan.eliminated, None), self._corner
            inner = _lower_half(root.T @ np.tril(-offsets[last] @ pulled[last].T))
            both = lapack.dtrtrs(root.T, lapack.dtrtrs(root.T, inner + inner.T)[0].T)[0]
            plan.corner_of(slopes)[:] = _lower_half(both)
        return self._backward(slopes)

    def _backward(self, slopes: Array) -> Array:
        """From slopes in the sparse columns, and in the corner as it was before it was factored."""
        plan = self.elimination
        if plan.is_dense:
            corner = plan.corner_of(slopes)
            product = plan.coupling_of(self.cells) @ (corner + corner.T)
            slopes[plan.coupled] -= product.ravel()[plan.coupling_places]
        for level in plan.levels[::-1]:
            own, slope, first = self.cells[level.cells], slopes[level.cells], level.starts[:-1]
            if len(level.partners):
                layout = slopes.take(level.targets), level.partners, level.products
                felt = sparse.csr_array(layout, (len(own), len(own)))
                slope -= felt @ own + own @ felt
            slope /= level.spread_out(own[first])
            slope[first] -= np.add.reduceat(slope * own, first) / own[first] / 2
        return slopes[plan.places]

    @cached_property
    def _pivots(self) -> Array:
        return np.r_[self.cells[self.elimination.diagonal], np.diagonal(self._corner)]

    @property
    def _corner(self) -> Array:
        return self.elimination.corner_of(self.cells)

    @cached_property
    def _blocks(self) -> list[sparse.csc_array]:
        """Each level's columns, from its own first row down."""
        return [
            sparse.csc_array(
                (self.cells[level.cells], level.rows, level.starts),
                (self.elimination.size - level.columns.start, len(level.starts) - 1),
            )
            for level in self.elimination.levels
        ]

    def _transposed(self) -> Iterator[tuple[slice, sparse.csr_array]]:
        for level, block in zip(self.elimination.levels, self._blocks, strict=True):
            yield level.columns, block.T

    def _solve_corner(self, values: Array, *, transposed: bool) -> None:
        if self.elimination.corner:
            last = values[self.elimination.eliminated :]
            last[:] = lapack.dtrtrs(self._corner.T, last, trans=int(not transposed))[0]

    def _restored(self, values: Array) -> Array:
        restored = np.empty_like(values)
        restored[self.elimination.order] = values
        return restored


def _ordered(
    touches: sparse.csr_array, blocks: Indices
) -> tuple[Indices, list[int], sparse.csr_array]:
    """The order of elimination, where its levels end, and a row for each of the sparse columns."""
    size, rng = len(blocks), fixed_stream()
    left, chosen, rows, lengths = np.arange(size), list[Indices](), list[Indices](), list[Indices]()
    while len(left):
        is_taken = _independent(touches, blocks[left], rng)
        if is_taken.sum() < min(WORTH_A_LEVEL, SHARE_WORTH_A_LEVEL * len(left)):
            break
        taken, kept = touches[np.flatnonzero(is_taken)], np.flatnonzero(~is_taken)
        chosen.append(left[is_taken])
        rows.append(left[taken.indices])
        lengths.append(np.diff(taken.indptr))
        below, left = taken[:, kept], left[kept]
        touches = touches[kept][:, kept] + below.T.tocsr() @ below
    order, none = np.concatenate([*chosen, left]), np.empty(0, np.intp)
    indices = np.argsort(order)[np.concatenate([none, *rows])]
    starts = np.r_[0, np.concatenate([none, *lengths]).cumsum()]
    structure = sparse.csr_array(
        (np.ones(len(indices), bool), indices, starts), (size - len(left), size)
    )
    structure.sort_indices()
    return order, np.cumsum([0, *map(len, chosen)]).tolist(), structure


def _independent(touches: sparse.csr_array, blocks: Indices, rng: np.random.Generator) -> Mask:
    """Values of low degree, no two of which touch.

    Those of one variable come together. A few values of a crossed factor would otherwise hold back
    many of the other, for little gain.
    """
    size, degrees = len(blocks), np.diff(touches.indptr) - 1
    typical = np.bincount(blocks, degrees) / np.maximum(np.bincount(blocks), 1)
    rank = np.argsort(np.lexsort([rng.random(size), degrees, typical[blocks]]))
    is_open, is_taken = degrees <= MAX_DEGREE * size, np.zeros(size, bool)
    for _ in range(ROUNDS):
        if not is_open.any():
            break
        ranks = np.where(is_open, rank, size)[touches.indices]
        is_taken |= is_open & (np.minimum.reduceat(ranks, touches.indptr[:-1]) == rank)
        is_open &= ~(touches @ is_taken)
    return is_taken


def _lower_half(matrix: Array) -> Array:
    return np.tril(matrix) - np.diag(np.diagonal(matrix)) / 2
