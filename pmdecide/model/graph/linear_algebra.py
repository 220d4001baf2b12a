"""Matrix operations on a batch. A matrix that can't be factored gives NaN for its point alone."""

from typing import Any

import numpy as np
from scipy.linalg import lapack

# Up to this order, a loop over rows that covers the whole batch beats one LAPACK call a point.
SMALL_ORDER = 12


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
