"""Reductions over the many elements of each point, in fewer and faster passes than NumPy's own."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

_FOLDS = 3


def total(values: Any, axes: tuple[int, ...]) -> Any:
    """`sum` is slow when the axis that it keeps is the last one, and short."""
    every = range(values.ndim)
    return np.einsum(values, every, [axis for axis in every if axis not in axes])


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
