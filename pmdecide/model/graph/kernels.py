"""For each kind of node, a function that evaluates it on a whole batch.

A builder is given the node, an example of each input and which inputs vary over the batch. It
returns None where it has no fast form, and the node is then run point by point.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.sparse
import pytensor.tensor as pt
from numpy.lib.stride_tricks import sliding_window_view
from pytensor.compile.ops import TypeCastingOp
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, elemwise, extra_ops, math, subtensor
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.signal.conv import Convolve1d
from scipy import sparse, special

from pmdecide.model.graph import arrays
from pmdecide.model.graph.elementwise import is_library, numpy_form, working_dtype
from pmdecide.model.graph.reference import IfElse, Operation, Tolerance, is_array

Kernel = Callable[..., Any]

# A reduction over fewer elements than this is left to NumPy.
_MANY = 64


class CannotInterpretError(Exception):
    """The graph has a loop, a shape or a value that a batch can't hold. PyTensor takes it over."""


@dataclass(frozen=True)
class Site:
    """A node as the builder of its kernel sees it."""

    node: Any
    examples: Sequence[Any]
    batched: Sequence[bool]
    tolerance: Tolerance

    @property
    def op(self) -> Any:
        return self.node.op

    def constants(self, start: int) -> list[Any]:
        """The inputs from `start` on, without their batch axis."""
        pairs = zip(self.node.inputs[start:], self.examples[start:], strict=True)
        return [value[..., 0][()] if is_array(variable) else value for variable, value in pairs]


class PointByPoint:
    """The operation's own implementation, in a loop.

    Only here can a shape depend on a value, so each result must have the shape of the example's.
    """

    def __init__(self, site: Site) -> None:
        if any(site.batched) and not all(map(is_array, site.node.outputs)):
            raise CannotInterpretError
        self._node, self._tolerance = site.node, site.tolerance
        self._operation = Operation(site.node)
        self._shapes: list[tuple[int, ...]] = []

    def _at(self, values: Sequence[Any], point: int) -> list[Any]:
        inputs = [
            _of_point(variable, value, point % value.shape[-1]) if is_array(variable) else value
            for variable, value in zip(self._node.inputs, values, strict=True)
        ]
        try:
            results = self._operation(*inputs)
        except Exception as error:
            if not (self._shapes and self._tolerance.forgives(self._node, error)):
                raise
            return [np.full(shape, np.nan) for shape in self._shapes]
        shapes = [getattr(result, "shape", ()) for result in results]
        self._shapes = self._shapes or shapes
        if shapes != self._shapes:
            raise CannotInterpretError
        return results

    def __call__(self, *values: Any) -> Any:
        pairs = zip(self._node.inputs, values, strict=True)
        batch = max((value.shape[-1] for var, value in pairs if is_array(var)), default=1)
        columns = zip(*(self._at(values, point) for point in range(batch)), strict=True)
        outputs = [
            np.stack(column, axis=-1).astype(working_dtype(v)) if is_array(v) else column[0]
            for v, column in zip(self._node.outputs, columns, strict=True)
        ]
        return outputs if len(outputs) > 1 else outputs[0]


def _of_point(variable: Any, value: Any, point: int) -> Any:
    one = value[..., point].copy()
    return one[()] if isinstance(variable.type, ps.ScalarType) else one


def _elementwise(site: Site) -> Kernel | None:
    function = numpy_form(getattr(site.op, "scalar_op", site.op))
    if function is None:
        if any(site.batched):
            raise CannotInterpretError
        return None
    if len(site.node.outputs) > 1:
        return function
    dtype = working_dtype(site.node.outputs[0])
    kinds = {working_dtype(variable).kind for variable in site.node.inputs}
    if dtype.kind != "b" and function is not np.where and kinds <= {*"biu"}:
        # NumPy would add booleans as `or`, and take the log of an int8 in half precision.
        return lambda *values: function(*(v.astype(dtype) for v in values)).astype(dtype)
    return lambda *values: function(*values).astype(dtype, copy=False)


def _axes(site: Site) -> tuple[int, ...]:
    ndim = site.node.inputs[0].type.ndim
    axes = range(ndim) if site.op.axis is None else np.atleast_1d(site.op.axis)
    return tuple(int(axis) % ndim for axis in axes)


_REDUCERS: dict[type, np.ufunc] = {
    ps.Add: np.add,
    ps.Mul: np.multiply,
    ps.AND: np.bitwise_and,
    ps.OR: np.bitwise_or,
    ps.Maximum: np.maximum,
    ps.Minimum: np.minimum,
}


def _reduce(site: Site) -> Kernel | None:
    ufunc = _REDUCERS.get(type(site.op.scalar_op))
    axes, dtype = _axes(site), working_dtype(site.node.outputs[0])
    if ufunc is None:
        return None
    if site.examples[0].size >= _MANY and site.examples[0].dtype == dtype:
        if ufunc is np.add and dtype.kind == "f":
            return lambda x: arrays.total(x, axes)
        if ufunc in (np.bitwise_and, np.bitwise_or) and dtype.kind == "b":
            logical = np.logical_and if ufunc is np.bitwise_and else np.logical_or
            return lambda x: arrays.verdict(logical, x, axes)
    return lambda x: ufunc.reduce(x, axis=axes, dtype=dtype)


def _shuffle(site: Site) -> Kernel:
    kept = [axis for axis in site.op.new_order if axis != "x"]
    shape = site.examples[0].shape
    order = [*kept, *(axis for axis in range(len(shape)) if axis not in kept)]
    new_shape = [1 if axis == "x" else shape[axis] for axis in site.op.new_order]
    return lambda x: x.transpose(order).reshape(*new_shape, x.shape[-1])


def _rearranged(site: Site) -> Any:
    """Where each output element comes from, found by running the operation on positions."""
    positions = arrays.positions_in(site.examples[0]).astype(float)
    return Operation(site.node)(positions, *site.constants(1))


def _rearrange(site: Site) -> Kernel | None:
    if any(site.batched[1:]) or not site.batched[0]:
        return None
    takers = [arrays.gather(np.asarray(p).astype(np.intp)) for p in _rearranged(site)]
    return takers[0] if len(takers) == 1 else lambda x, *_: [take(x) for take in takers]


def _reshape(site: Site) -> Kernel | None:
    if any(site.batched[1:]) or not site.batched[0]:
        return None
    shape = _rearranged(site)[0].shape
    return lambda x, *_: x.reshape(*shape, x.shape[-1])


def _allocate(site: Site) -> Kernel | None:
    if any(site.batched[1:]):
        return None
    shape = [int(length) for length in site.constants(1)]
    return lambda x, *_: np.broadcast_to(x, (*shape, x.shape[-1]))


def _indexes_leading_axes(site: Site, start: int) -> bool:
    indices = arrays.index_tuple(site.op, site.examples[start:])
    return all(isinstance(index, np.ndarray) and index.dtype.kind in "iu" for index in indices)


def _read(site: Site) -> Kernel | None:
    if any(site.batched[1:]):
        return arrays.gather_pointwise if _indexes_leading_axes(site, 1) else None
    index = arrays.index_tuple(site.op, site.constants(1))
    if all(isinstance(entry, slice) or np.ndim(entry) == 0 for entry in index):
        return lambda x, *_: x[index]
    return arrays.gather(arrays.positions_in(site.examples[0])[index])


def _write(site: Site) -> Kernel | None:
    overwrite = site.op.set_instead_of_inc
    if getattr(site.op, "ignore_duplicates", False) and not overwrite:
        return None
    if any(site.batched[2:]):
        return arrays.add_pointwise if _indexes_leading_axes(site, 2) and not overwrite else None
    positions = arrays.positions_in(site.examples[0])
    index = arrays.index_tuple(site.op, site.constants(2))
    return arrays.scatter(np.asarray(positions[index]), positions.size, overwrite)


def _same_batch(values: Sequence[Any]) -> list[Any]:
    batch = max(value.shape[-1] for value in values)
    return [arrays.with_batch(value, batch) for value in values]


def _join(site: Site) -> Kernel | None:
    # PyTensor 2 passes the axis as the first input.
    skip = 0 if hasattr(site.op, "axis") else 1
    if any(site.batched[:skip]):
        return None
    axis = int(site.examples[0][0] if skip else site.op.axis) % site.node.outputs[0].type.ndim
    return lambda *values: np.concatenate(_same_batch(values[skip:]), axis=axis)


def _make_vector(site: Site) -> Kernel | None:
    return (lambda *values: np.array(_same_batch(values))) if site.examples else None


def _cumulative(site: Site) -> Kernel:
    ufunc = np.add if site.op.mode == "add" else np.multiply
    if site.op.axis is None:
        return lambda x: arrays.accumulated(ufunc, x.reshape(-1, x.shape[-1]), 0)
    return lambda x: arrays.accumulated(ufunc, x, _axes(site)[0])


def _convolve(site: Site) -> Kernel | None:
    if site.batched[2]:
        return None
    is_full, dtype = bool(site.constants(2)[0]), working_dtype(site.node.outputs[0])

    def run(first: Any, second: Any, _: Any) -> Any:
        short, long = sorted((np.ascontiguousarray(x, dtype) for x in (first, second)), key=len)
        if is_full:
            long = np.pad(long, [(len(short) - 1,) * 2, (0, 0)])
        return np.einsum("obk,kb->ob", sliding_window_view(long, len(short), axis=0), short[::-1])

    return run


def _dot(site: Site) -> Kernel:
    shape = (*site.examples[0].shape[:-2], *site.examples[1].shape[1:-1])

    def run(left: Any, right: Any) -> Any:
        left = left[None] if left.ndim == 2 else left
        product = arrays.matmul(left, right[:, None] if right.ndim == 2 else right)
        return product.reshape(*shape, product.shape[-1])

    return run


def _cholesky(site: Site) -> Kernel:
    return lambda x: arrays.cholesky(x, site.op.lower)


def _solve(site: Site) -> Kernel:
    op, solve = site.op, arrays.solve_triangular
    is_triangular = isinstance(op, _SOLVE_TRIANGULAR)

    def run(matrix: Any, right: Any) -> Any:
        columns = right[:, None] if op.b_ndim == 1 else right
        if is_triangular:
            solution = solve(matrix, columns, op.lower, op.unit_diagonal)
        else:
            factor = matrix if op.lower else matrix.swapaxes(0, 1)
            solution = solve(factor.swapaxes(0, 1), solve(factor, columns, True), False)
        return solution[:, 0] if op.b_ndim == 1 else solution

    return run


def _check(site: Site) -> Kernel | None:
    if not any(site.batched[1:]):
        Operation(site.node)(np.zeros(()), *site.constants(1))
        return lambda x, *_: x
    is_forgiven = site.tolerance.forgives(site.node, AssertionError())

    def run(x: Any, *conditions: Any) -> Any:
        holds = np.all(_same_batch(conditions), axis=0)
        if holds.all():
            return arrays.with_batch(x, max(len(holds), x.shape[-1]))
        if not is_forgiven:
            raise CannotInterpretError
        return np.where(holds, x, np.nan)

    return run


def _branch(site: Site) -> Kernel | None:
    count = len(site.node.outputs)
    shapes = [example.shape[:-1] for example in site.examples[1:]]
    if shapes[:count] != shapes[count:]:
        return None

    def run(test: Any, *branches: Any) -> Any:
        results = [np.where(test, branches[i], branches[count + i]) for i in range(count)]
        return results if count > 1 else results[0]

    return run


def _sparse_dot(site: Site) -> Kernel | None:
    """A constant sparse matrix times a dense vector or matrix, on either side."""
    left, right = map(sparse.issparse, site.examples)
    if left == right or not is_array(site.node.outputs[0]):
        return None

    def product(matrix: Any, dense: Any) -> Any:
        return (matrix @ dense.reshape(len(dense), -1)).reshape(matrix.shape[0], *dense.shape[1:])

    if left:
        return product
    return lambda dense, matrix: product(matrix.T, dense.swapaxes(0, -2)).swapaxes(0, -2)


def _softmax_gradient(site: Site) -> Kernel:
    axes = _axes(site)
    return lambda g, softmax: softmax * (g - (g * softmax).sum(axis=axes, keepdims=True))


def _unchanged(site: Site) -> Kernel:
    return lambda x, *_: x


def _class_behind(result: Any) -> type:
    """The classes of linear algebra move between modules across versions."""
    return type(result.owner.op.core_op)


def _classes(module: Any, *names: str) -> list[type]:
    """Those that this version has."""
    return [vars(module)[name] for name in names if name in vars(module)]


_MATRIX = pt.dmatrix()
_SOLVE_TRIANGULAR = _class_behind(pt.linalg.solve_triangular(_MATRIX, _MATRIX))
_READS = _classes(subtensor, "Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")
_WRITES = _classes(subtensor, "IncSubtensor", "AdvancedIncSubtensor", "AdvancedIncSubtensor1")

BUILDERS: dict[type, Callable[[Site], Kernel | None]] = {
    elemwise.Elemwise: _elementwise,
    ps.ScalarOp: _elementwise,
    elemwise.CAReduce: _reduce,
    arrays.FusedTotal: lambda site: site.op.kernel,
    elemwise.DimShuffle: _shuffle,
    Reshape: _reshape,
    basic.Alloc: _allocate,
    basic.Join: _join,
    basic.MakeVector: _make_vector,
    extra_ops.CumOp: _cumulative,
    Convolve1d: _convolve,
    math.Dot: _dot,
    pytensor.sparse.math.Dot: _sparse_dot,
    pytensor.sparse.math.StructuredDot: _sparse_dot,
    _class_behind(pt.linalg.cholesky(_MATRIX)): _cholesky,
    _SOLVE_TRIANGULAR: _solve,
    _class_behind(pt.linalg.cho_solve((_MATRIX, True), _MATRIX)): _solve,
    CheckAndRaise: _check,
    IfElse: _branch,
    pt.special.Softmax: lambda site: lambda x: special.softmax(x, axis=_axes(site)),
    pt.special.LogSoftmax: lambda site: lambda x: special.log_softmax(x, axis=_axes(site)),
    **dict.fromkeys(_classes(pt.special, "SoftmaxGrad"), _softmax_gradient),
    **dict.fromkeys([basic.ExtractDiag, extra_ops.Repeat, basic.Split], _rearrange),
    **dict.fromkeys(_READS, _read),
    **dict.fromkeys(_WRITES, _write),
    **dict.fromkeys(
        [TypeCastingOp, SpecifyShape, basic.ScalarFromTensor, basic.TensorFromScalar],
        _unchanged,
    ),
}


def builder_of(op: Any) -> Callable[[Site], Kernel | None] | None:
    """Only a library's own subclasses are known to compute what their parents do."""
    classes = type(op).__mro__ if is_library(op) else [type(op)]
    return next((BUILDERS[cls] for cls in classes if cls in BUILDERS), None)
