"""For each kind of node, a function that evaluates it on a whole batch.

A builder is given the node, an example of each input and which inputs vary over the batch. It
returns None where it has no fast form, and the node is then run point by point.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.scalar import ScalarType
from scipy import special

from pmdecide.model.graph import indexing, linear_algebra, sums
from pmdecide.model.graph.elementwise import numpy_form, scalar_name, working_dtype

Kernel = Callable[..., Any]

# A reduction over fewer elements than this is left to NumPy.
_MANY = 64

# An operation's own code may keep state between calls, as ODE solvers do.
_PERFORMING = threading.RLock()


class NeedsCompilerError(Exception):
    """The graph has a loop or a value that NumPy would evaluate too slowly, or not at all."""


@dataclass(frozen=True)
class Site:
    """A node as the builder of its kernel sees it."""

    node: Any
    examples: Sequence[Any]
    batched: Sequence[bool]

    @property
    def op(self) -> Any:
        return self.node.op

    def constants(self, start: int) -> list[Any]:
        """The inputs from `start` on, without their batch axis."""
        pairs = zip(self.node.inputs[start:], self.examples[start:], strict=True)
        return [value[..., 0][()] if is_array(variable) else value for variable, value in pairs]


def is_array(variable: Any) -> bool:
    """Whether its value gets a batch axis: sparse matrices, slices and generators do not."""
    return type(variable.type) is pt.TensorType or isinstance(variable.type, ScalarType)


def _perform(node: Any, values: Sequence[Any]) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    with _PERFORMING:
        node.op.perform(node, list(values), storage)
    return [cell[0] for cell in storage]


class PointByPoint:
    """The operation's own Python implementation, in a loop."""

    def __init__(self, site: Site) -> None:
        if any(site.batched) and not all(map(is_array, site.node.outputs)):
            raise NeedsCompilerError
        self._node, self._examples = site.node, site.examples

    def _at(self, values: Sequence[Any], point: int) -> list[Any]:
        inputs = [
            value[..., point % value.shape[-1]].copy() if is_array(variable) else value
            for variable, value in zip(self._node.inputs, values, strict=True)
        ]
        return _perform(self._node, inputs)

    def _attempt(self, values: Sequence[Any], point: int) -> list[Any]:
        """A singular matrix spoils its own point, not the batch."""
        try:
            return self._at(values, point)
        except np.linalg.LinAlgError:
            return [np.full(np.shape(result), np.nan) for result in self._at(self._examples, 0)]

    def __call__(self, *values: Any) -> Any:
        pairs = zip(self._node.inputs, values, strict=True)
        batch = max((value.shape[-1] for var, value in pairs if is_array(var)), default=1)
        columns = zip(*(self._attempt(values, point) for point in range(batch)), strict=True)
        outputs = [
            np.stack(column, axis=-1) if is_array(variable) else column[0]
            for variable, column in zip(self._node.outputs, columns, strict=True)
        ]
        return outputs if len(outputs) > 1 else outputs[0]


def _elementwise(site: Site) -> Kernel | None:
    function = numpy_form(getattr(site.op, "scalar_op", site.op))
    if function is None:
        if any(site.batched):
            raise NeedsCompilerError
        return None
    if len(site.node.outputs) > 1:
        return function
    dtype = working_dtype(site.node.outputs[0])
    kinds = {working_dtype(variable).kind for variable in site.node.inputs}
    if dtype.kind != "b" and function is not np.where and "f" not in kinds:
        # NumPy would add booleans as `or`, and take the log of an int8 in half precision.
        return lambda *values: function(*(v.astype(dtype) for v in values)).astype(dtype)
    return lambda *values: function(*values).astype(dtype, copy=False)


def _axes(site: Site) -> tuple[int, ...]:
    ndim = site.node.inputs[0].type.ndim
    axes = range(ndim) if site.op.axis is None else np.atleast_1d(site.op.axis)
    return tuple(int(axis) % ndim for axis in axes)


def _reduce(site: Site) -> Kernel:
    name = scalar_name(site.op).lower().removeprefix("scalar")
    ufunc = {
        "add": np.add,
        "mul": np.multiply,
        "and": np.bitwise_and,
        "or": np.bitwise_or,
        "maximum": np.maximum,
        "minimum": np.minimum,
    }.get(name)
    axes, dtype = _axes(site), working_dtype(site.node.outputs[0])
    if ufunc is None:
        return PointByPoint(site)
    if site.examples[0].size >= _MANY and site.examples[0].dtype == dtype:
        if ufunc is np.add and dtype.kind == "f":
            return lambda x: sums.total(x, axes)
        if name in ("and", "or") and dtype.kind == "b":
            return lambda x: sums.verdict(
                np.logical_and if name == "and" else np.logical_or, x, axes
            )
    return lambda x: ufunc.reduce(x, axis=axes, dtype=dtype)


def _shuffle(site: Site) -> Kernel:
    kept = [axis for axis in site.op.new_order if axis != "x"]
    shape = site.examples[0].shape
    order = [*kept, *(axis for axis in range(len(shape)) if axis not in kept)]
    new_shape = [1 if axis == "x" else shape[axis] for axis in site.op.new_order]
    return lambda x: x.transpose(order).reshape(*new_shape, x.shape[-1])


def _rearranged(site: Site) -> Any:
    """Where each output element comes from, found by running the operation on positions."""
    positions = indexing.positions_in(site.examples[0]).astype(float)
    return _perform(site.node, [positions, *site.constants(1)])


def _rearrange(site: Site) -> Kernel | None:
    if any(site.batched[1:]) or not site.batched[0]:
        return None
    takers = [indexing.gather(np.asarray(p).astype(np.intp)) for p in _rearranged(site)]
    return takers[0] if len(takers) == 1 else lambda x, *_: [take(x) for take in takers]


def _reshape(site: Site) -> Kernel | None:
    if any(site.batched[1:]) or not site.batched[0]:
        return None
    shape = _rearranged(site)[0].shape
    return lambda x, *_: x.reshape(*shape, x.shape[-1])


def _allocate(site: Site) -> Kernel:
    shape = [int(length) for length in site.constants(1)]
    return lambda x, *_: np.broadcast_to(x, (*shape, x.shape[-1]))


def _indexes_leading_axes(site: Site, start: int) -> bool:
    indices = indexing.index_tuple(site.op, site.examples[start:])
    return all(isinstance(index, np.ndarray) and index.dtype.kind in "iu" for index in indices)


def _read(site: Site) -> Kernel | None:
    if any(site.batched[1:]):
        return indexing.gather_pointwise if _indexes_leading_axes(site, 1) else None
    index = indexing.index_tuple(site.op, site.constants(1))
    if all(isinstance(entry, slice) or np.ndim(entry) == 0 for entry in index):
        return lambda x, *_: x[index]
    return indexing.gather(indexing.positions_in(site.examples[0])[index])


def _write(site: Site) -> Kernel | None:
    overwrite = site.op.set_instead_of_inc
    if getattr(site.op, "ignore_duplicates", False) and not overwrite:
        return None
    if any(site.batched[2:]):
        return indexing.add_pointwise if _indexes_leading_axes(site, 2) and not overwrite else None
    positions = indexing.positions_in(site.examples[0])
    index = indexing.index_tuple(site.op, site.constants(2))
    return indexing.scatter(np.asarray(positions[index]), positions.size, overwrite)


def _same_batch(arrays: Sequence[Any]) -> list[Any]:
    batch = max(array.shape[-1] for array in arrays)
    return [indexing.with_batch(array, batch) for array in arrays]


def _join(site: Site) -> Kernel:
    # PyTensor 2 passes the axis as the first input.
    skip = 0 if hasattr(site.op, "axis") else 1
    axis = int(site.examples[0][0] if skip else site.op.axis) % site.node.outputs[0].type.ndim
    return lambda *values: np.concatenate(_same_batch(values[skip:]), axis=axis)


def _make_vector(site: Site) -> Kernel | None:
    return (lambda *values: np.array(_same_batch(values))) if site.examples else None


def _cumulative(site: Site) -> Kernel:
    accumulate = np.cumsum if site.op.mode == "add" else np.cumprod
    if site.op.axis is None:
        return lambda x: accumulate(x.reshape(-1, x.shape[-1]), axis=0)
    return lambda x: accumulate(x, axis=_axes(site)[0])


def _dot(site: Site) -> Kernel:
    shape = (*site.examples[0].shape[:-2], *site.examples[1].shape[1:-1])

    def run(left: Any, right: Any) -> Any:
        left = left[None] if left.ndim == 2 else left
        product = linear_algebra.matmul(left, right[:, None] if right.ndim == 2 else right)
        return product.reshape(*shape, product.shape[-1])

    return run


def _solve(site: Site) -> Kernel:
    op, solve = site.op, linear_algebra.solve_triangular

    def run(matrix: Any, right: Any) -> Any:
        columns = right[:, None] if op.b_ndim == 1 else right
        if type(op).__name__ == "SolveTriangular":
            solution = solve(matrix, columns, op.lower, op.unit_diagonal)
        else:
            factor = matrix if op.lower else matrix.swapaxes(0, 1)
            solution = solve(factor.swapaxes(0, 1), solve(factor, columns, True), False)
        return solution[:, 0] if op.b_ndim == 1 else solution

    return run


def _check(site: Site) -> Kernel | None:
    """A failed check spoils its own point, not the batch."""
    if not any(site.batched[1:]):
        _perform(site.node, [np.zeros(()), *site.constants(1)])
        return lambda x, *_: x
    if working_dtype(site.node.outputs[0]).kind != "f":
        return None
    return lambda x, *conditions: np.where(np.all(_same_batch(conditions), axis=0), x, np.nan)


def _softmax_gradient(site: Site) -> Kernel:
    axes = _axes(site)
    return lambda g, softmax: softmax * (g - (g * softmax).sum(axis=axes, keepdims=True))


def _unchanged(site: Site) -> Kernel:
    return lambda x, *_: x


# By the name of a class of the operation: the classes move between modules across versions.
BUILDERS: dict[str, Callable[[Site], Kernel | None]] = {
    "Elemwise": _elementwise,
    "ScalarOp": _elementwise,
    "CAReduce": _reduce,
    "FusedTotal": lambda site: site.op.kernel,
    "DimShuffle": _shuffle,
    "Reshape": _reshape,
    "Alloc": _allocate,
    "Join": _join,
    "MakeVector": _make_vector,
    "CumOp": _cumulative,
    "Dot": _dot,
    "Cholesky": lambda site: lambda x: linear_algebra.cholesky(x, site.op.lower),
    "CheckAndRaise": _check,
    "Softmax": lambda site: lambda x: special.softmax(x, axis=_axes(site)),
    "LogSoftmax": lambda site: lambda x: special.log_softmax(x, axis=_axes(site)),
    "SoftmaxGrad": _softmax_gradient,
    **dict.fromkeys(["SolveTriangular", "CholeskySolve"], _solve),
    **dict.fromkeys(["ExtractDiag", "Repeat", "Split"], _rearrange),
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1"], _read),
    **dict.fromkeys(["IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1"], _write),
    **dict.fromkeys(
        ["TypeCastingOp", "ViewOp", "SpecifyShape", "ScalarFromTensor", "TensorFromScalar"],
        _unchanged,
    ),
}
