"""Indexing, linear algebra and reductions on arrays whose last axis is the batch.

A matrix that can't be factored gives NaN for its point alone.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.tensor.subtensor import indices_from_subtensor
from scipy import sparse
from scipy.linalg import lapack

# Up to this order, a loop over rows that covers the whole batch beats one LAPACK call a point.
SMALL_ORDER = 12
# Each halves the logs that are taken, and brings the products nearer to overflow.
_FOLDS = 3
# Past this length, a call for each slice of an array beats NumPy's own running total.
_LONG_SLICE = 128


def index_tuple(op: Any, values: Sequence[Any]) -> tuple[Any, ...]:
    """The NumPy index that an indexing operation makes of its inputs."""
    return indices_from_subtensor(values, op.idx_list) if hasattr(op, "idx_list") else (*values,)


def positions_in(array: Any) -> Any:
    """The flat position of each element of one point's array."""
    return np.arange(array[..., 0].size).reshape(array.shape[:-1])


def with_batch(array: Any, batch: int) -> Any:
    """Repeated, if it is shared by the points."""
    return array if array.shape[-1] == batch else np.broadcast_to(array, (*array.shape[:-1], batch))


def _rows(array: Any) -> Any:
    return array.reshape(-1, array.shape[-1])


def gather(positions: Any) -> Callable[..., Any]:
    """Take the elements at these flat positions from every point."""
    return lambda array, *_: _rows(array).take(positions, axis=0)


def scatter(positions: Any, size: int, overwrite: bool) -> Callable[..., Any]:
    """Write or add an update at these flat positions; repeated positions add up."""
    flat = positions.ravel()
    repeated = not overwrite and len(np.unique(flat)) < len(flat)
    if repeated:
        adder = sparse.csr_array(
            (np.ones(len(flat)), (flat, np.arange(len(flat)))), shape=(size, len(flat))
        )

    def write(array: Any, update: Any, *_: Any) -> Any:
        batch = max(array.shape[-1], update.shape[-1])
        if update.shape != (*positions.shape, batch):
            update = np.broadcast_to(update, (*positions.shape, batch))
        update = _rows(update)
        if repeated:
            total = (adder @ update).reshape(*array.shape[:-1], batch) + array
            return total.astype(array.dtype, copy=False)
        result = with_batch(array, batch).copy()
        _rows(result)[flat] = update if overwrite else _rows(result)[flat] + update
        return result

    return write


def pointwise_positions(shape: tuple[int, ...], indices: Sequence[Any]) -> Any:
    """Flat positions, batch included, when each point has its own indices on the leading axes."""
    lengths = shape[: len(indices)]
    forwards = [
        np.where(i < 0, np.add(i, n, dtype=np.intp), i)
        for i, n in zip(indices, lengths, strict=True)
    ]
    leading = np.ravel_multi_index(forwards, lengths)
    trailing = shape[len(indices) : -1]
    stride = int(np.prod(trailing))
    leading = leading.reshape(*leading.shape[:-1], *(1,) * len(trailing), leading.shape[-1])
    within = np.arange(stride).reshape(*trailing, 1)
    return (leading * stride + within) * shape[-1] + np.arange(shape[-1])


def gather_pointwise(array: Any, *indices: Any) -> Any:
    return array.ravel()[pointwise_positions(array.shape, indices)]


def add_pointwise(array: Any, update: Any, *indices: Any) -> Any:
    shape = (*array.shape[:-1], max(given.shape[-1] for given in (array, update, *indices)))
    positions = pointwise_positions(shape, indices)
    weights = np.broadcast_to(update, positions.shape).ravel()
    total = np.bincount(positions.ravel(), weights, int(np.prod(shape))).reshape(shape) + array
    return total.astype(array.dtype, copy=False)


def _batch_first(array: Any) -> Any:
    return np.ascontiguousarray(np.moveaxis(array, -1, 0))


def matmul(left: Any, right: Any) -> Any:
    """(i, k, batch) times (k, j, batch); either batch may have length 1."""
    if left.shape[-1] == 1:
        product = left[..., 0] @ right.reshape(len(right), right.shape[1] * right.shape[2])
        return product.reshape(len(left), *right.shape[1:])
    if right.shape[-1] == 1:
        return matmul(right.swapaxes(0, 1), left.swapaxes(0, 1)).swapaxes(0, 1)
    if min(left.shape[0], left.shape[1], right.shape[1]) <= 4:
        return np.einsum("ikb,kjb->ijb", left, right)
    return np.moveaxis(_batch_first(left) @ _batch_first(right), 0, -1)


def cholesky(matrix: Any, lower: bool) -> Any:
    """The factor of each (n, n) matrix."""
    if not lower:
        return cholesky(matrix.swapaxes(0, 1), True).swapaxes(0, 1)
    if len(matrix) > SMALL_ORDER:
        factors = _batch_first(matrix).astype(float)
        for factor in factors:
            upper, failed = lapack.dpotrf(factor.T, lower=False)
            factor[:] = np.nan if failed else upper.T
        return np.moveaxis(factors, 0, -1)
    factor = np.zeros(matrix.shape)
    for j in range(len(matrix)):
        column = matrix[j:, j] - (factor[j:, :j] * factor[j, :j]).sum(axis=1)
        factor[j:, j] = column / np.sqrt(column[0])
    return np.where(np.isnan(factor).any(axis=(0, 1)), np.nan, factor)


def solve_triangular(matrix: Any, right: Any, lower: bool, unit_diagonal: bool = False) -> Any:
    """Solve (n, n, batch) against (n, k, batch); either batch may have length 1."""

    def solve_one(one_matrix: Any, columns: Any) -> Any:
        solution, failed = lapack.dtrtrs(one_matrix, columns, lower=lower, unitdiag=unit_diagonal)
        return np.full_like(solution, np.nan) if failed else solution

    if matrix.shape[-1] == 1:
        return solve_one(matrix[..., 0], right.reshape(len(right), -1)).reshape(right.shape)
    right = np.broadcast_to(right, (*right.shape[:2], matrix.shape[-1]))
    if len(matrix) > SMALL_ORDER:
        solutions = map(solve_one, _batch_first(matrix), _batch_first(right))
        return np.moveaxis(np.array(list(solutions)), 0, -1)
    solution = right.astype(float)
    for i in range(len(matrix)) if lower else reversed(range(len(matrix))):
        if not unit_diagonal:
            solution[i] /= matrix[i, i]
        rest = slice(i + 1, None) if lower else slice(i)
        solution[rest] -= matrix[rest, i, None] * solution[i]
    return solution


def total(values: Any, axes: tuple[int, ...]) -> Any:
    """`sum` is slow when the axis that it keeps is the last one, and short."""
    every = range(values.ndim)
    return np.einsum(values, every, [axis for axis in every if axis not in axes])


def accumulated(ufunc: np.ufunc, values: Any, axis: int) -> Any:
    """`cumsum` or `cumprod`, which are slow along any axis but the last."""
    if values.dtype.kind != "f" or values.size <= _LONG_SLICE * values.shape[axis]:
        return ufunc.accumulate(values, axis=axis)
    result = values.copy()
    for before, here in pairwise(np.moveaxis(result, axis, 0)):
        ufunc(before, here, out=here)
    return result


def verdict(ufunc: np.ufunc, flags: Any, axes: tuple[int, ...]) -> Any:
    """`all` or `any`. A whole batch usually passes a check, which one quick pass shows."""
    if ufunc.reduce(flags, axis=None) == ufunc.identity:
        shape = [length for axis, length in enumerate(flags.shape) if axis not in axes]
        return np.full(shape, ufunc.identity, bool)
    return ufunc.reduce(flags, axis=axes)


def total_of_product(left: Any, right: Any) -> Any:
    if left.shape[:-1] != right.shape[:-1]:
        return total(left * right, tuple(range(left.ndim - 1)))
    left, right = (side.reshape(-1, side.shape[-1]) for side in (left, right))
    if left.shape[1] == 1 or right.shape[1] == 1:
        return (left.T @ right).ravel()
    return np.einsum("ij,ij->j", left, right)


def total_of_log1p(values: Any) -> Any:
    """Takes an eighth of the logs, as log1p(a) + log1p(b) = log1p(a + b + ab). It may overflow."""
    values, odd = values.reshape(-1, values.shape[-1]), 0.0
    # Near -1, the fold would lose digits.
    for _ in range(_FOLDS if values.min() >= 0 else 0):
        half = len(values) // 2
        odd = odd + np.log1p(values[2 * half :]).sum(axis=0)
        first, second = values[:half], values[half : 2 * half]
        values = first * second
        values += first
        values += second
    return total(np.log1p(values), (0,)) + odd


class FusedTotal(Op):
    """One of the totals above, as a node that only the interpreter runs."""

    __props__ = ("kernel",)

    def __init__(self, kernel: Callable[..., Any]) -> None:
        self.kernel = kernel

    def make_node(self, *inputs: Any) -> Apply[Any]:
        return Apply(self, list(inputs), [pt.dscalar()])

    def perform(self, node: Any, inputs: Any, output_storage: Any) -> None:
        output_storage[0][0] = self.kernel(*(value[..., None] for value in inputs))[0]
