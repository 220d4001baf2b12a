"""PyTensor's own evaluation of a graph, one point at a time: the authority on what it means.

Each node runs the Python implementation of its operation, as in PyTensor's "py" linker.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pytensor
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.link.c.op import COp
from pytensor.tensor.elemwise import Elemwise

from pmdecide.errors import ModelError
from pmdecide.model.graph.elementwise import is_library, numpy_form, working_dtype
from pmdecide.model.graph.rewriting import GRAPH_LOCK, body_of
from pmdecide.model.graph.work import CALL_WORK, is_black_box, work_of_call
from pmdecide.wording import listed

# The class moved to another module in PyTensor 3.4.
IfElse = type(pytensor.ifelse(pt.bscalar(), pt.dscalar(), pt.dscalar()).owner.op)
# An operation's own code may keep state between calls, as ODE solvers do.
_PERFORMING = threading.RLock()
# Where PyTensor loops over elements in Python, it is asked about this many and the extremes.
_SAMPLED_ELEMENTS = 12


def is_array(variable: Any) -> bool:
    """Whether its value gets a batch axis: sparse matrices, slices and generators do not."""
    kind = variable.type
    has_dims = hasattr(kind, "dims") and hasattr(kind, "dtype")
    return type(kind) is pt.TensorType or isinstance(kind, ps.ScalarType) or has_dims


def stored_value(variable: Any) -> Any:
    return variable.data if isinstance(variable, Constant) else variable.get_value()


@dataclass(frozen=True)
class Tolerance:
    """Which errors make one point's result NaN, and do not stop the call.

    A density is probed far from its mass, where a solver may give up. A state of a discrete
    variable that is no valid index or length is a fault of the model.
    """

    of_errors: bool = False
    has_discrete_inputs: bool = False

    def forgives(self, node: Any, error: Exception) -> bool:
        is_float = all(is_array(v) and working_dtype(v).kind == "f" for v in node.outputs)
        if not is_float or isinstance(error, NotImplementedError | MemoryError):
            return False
        counts = any(is_array(v) and working_dtype(v).kind in "iu" for v in node.inputs)
        is_fault = self.has_discrete_inputs and counts and not is_black_box(node.op)
        return isinstance(error, np.linalg.LinAlgError) or (self.of_errors and not is_fault)


class Operation:
    """One node as a function of one point's values."""

    def __init__(self, node: Any) -> None:
        self._node, self._impl = node, "py"
        self._thunk: Any = None
        self._is_guest = is_black_box(node.op) or bool(node.op.destroy_map)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_thunk": None}

    def __call__(self, *values: Any) -> list[Any]:
        try:
            return self._run(values)
        except (NotImplementedError, MethodNotDefined):
            if not (self._impl and isinstance(self._node.op, COp)):
                raise
            self._impl, self._thunk = "", None
            return self._run(values)

    def _run(self, values: Sequence[Any]) -> list[Any]:
        self._thunk = self._thunk or self._make_thunk()
        thunk, inputs, outputs, computed = self._thunk
        # A black box may write to its inputs, and return the same buffer every time.
        detached = copy if self._is_guest else lambda value: value
        with _PERFORMING:
            try:
                for cell, value in zip(inputs, values, strict=True):
                    cell[0] = detached(value)
                for flag in computed:
                    flag[0] = False
                thunk()
                return [detached(cell[0]) for cell in outputs]
            finally:
                for cell in (*inputs, *outputs):
                    cell[0] = None

    def _make_thunk(self) -> tuple[Any, ...]:
        """On a copy of the node, since PyTensor leaves what it prepares on the one it is given."""
        op, inputs = self._node.op, self._node.inputs
        node = Apply(op, inputs, [variable.type() for variable in self._node.outputs])
        storage: dict[Any, list[Any]] = {v: [None] for v in (*inputs, *node.outputs)}
        computed = {v: [v in inputs] for v in storage}
        if isinstance(getattr(op, "core_op", op), HasInnerGraph):
            # A few runs in Python take far less time than compiling the body would.
            with GRAPH_LOCK, pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
                node.op = _unshared(op)
                thunk = node.op.make_thunk(node, storage, computed, [], impl="py")
        else:
            thunk = op.make_thunk(node, storage, computed, [], self._impl or None)
        cells = ([storage[v] for v in group] for group in (node.inputs, node.outputs))
        return thunk, *cells, [computed[v] for v in node.outputs]


def _unshared(op: Any) -> Any:
    """PyTensor 2 optimises an inner graph in place. PyTensor 3 runs it as it is given."""
    if hasattr(op, "clone_with_inner_graph"):
        return op.clone_with_inner_graph(FunctionGraph(*body_of(op)))
    return op.clone() if isinstance(op, HasInnerGraph) else copy(op)


@dataclass(frozen=True)
class _Failure:
    """Stands for the value of a node that raised. It matters unless an `ifelse` passes it over."""

    node: Any
    error: Exception


@dataclass
class _Step:
    """A node, with the slots that it reads, writes and is the last to read, and its last shapes."""

    node: Any
    run: Callable[..., list[Any]]
    reads: list[int]
    writes: list[int]
    last_uses: list[int]
    shapes: list[tuple[int, ...]] | None = None


class Reference:
    """`outputs` as a function of one value of each of `inputs`.

    Attributes
    ----------
    work
        What the last point cost.
    precision
        The rounding error of the graph's coarsest arithmetic.
    """

    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any], tolerance: Tolerance) -> None:
        self._inputs, self._outputs, self._tolerance = list(inputs), list(outputs), tolerance
        nodes = list(toposort(outputs, blockers=inputs))
        # Values go by number, since PyTensor 3 may swap a node's constants when it is unpickled.
        variables = [*inputs, *(v for n in nodes for v in (*n.inputs, *n.outputs)), *outputs]
        slots = {variable: i for i, variable in enumerate(dict.fromkeys(variables))}
        self._stored = [None if v.owner or v in inputs else stored_value(v) for v in slots]
        self._results = [slots[v] for v in outputs]
        last_reader = {v: node for node in nodes for v in node.inputs if v not in outputs}
        self._steps = [
            _Step(
                node,
                self._implementation(node),
                [slots[v] for v in node.inputs],
                [slots[v] for v in node.outputs],
                [slots[v] for v in node.inputs if last_reader.get(v) is node],
            )
            for node in nodes
        ]
        self.work = len(nodes) * CALL_WORK
        # A switch between constants is typed as single precision, and is exact.
        rounding = (n for n in nodes if getattr(n.op, "scalar_op", None) != ps.switch)
        rounded = filter(is_array, [*inputs, *(v for node in rounding for v in node.outputs)])
        is_single = {"float16", "float32", "complex64"} & {v.type.dtype for v in rounded}
        self.precision = float(np.finfo(np.float32 if is_single else float).eps)

    def __call__(self, *values: Any) -> list[Any]:
        """An error that PyTensor raises becomes a refusal that names what it was computing from."""
        pairs = zip(self._inputs, values, strict=True)
        with np.errstate(all="ignore"):
            results = self._evaluate(*(np.asarray(x, v.type.dtype) for v, x in pairs))
        for result in results:
            if isinstance(result, _Failure):
                if isinstance(result.error, NotImplementedError | MemoryError):
                    raise result.error
                raise _refusal(result) from result.error
        pairs = zip(self._outputs, results, strict=True)
        return [np.asarray(x, working_dtype(v)) if is_array(v) else x for v, x in pairs]

    def rehearse(self, *values: Any) -> None:
        """Learn what a point costs, and the shapes that a forgiven error must fill with NaN."""
        if any(step.shapes is None for step in self._steps):
            with suppress(ModelError, NotImplementedError):
                self(*values)

    def _evaluate(self, *values: Any) -> list[Any]:
        known, work = [*values, *self._stored[len(values) :]], 0
        for step in self._steps:
            arguments = [known[slot] for slot in step.reads]
            results = self._attempt(step, arguments)
            work += work_of_call(step.node.op, [*arguments, *results])
            for slot in step.last_uses:
                known[slot] = None
            for slot, result in zip(step.writes, results, strict=True):
                known[slot] = result
        self.work = work
        return [known[slot] for slot in self._results]

    def _attempt(self, step: _Step, arguments: list[Any]) -> list[Any]:
        node, count = step.node, len(step.writes)
        if isinstance(node.op, IfElse) and not isinstance(arguments[0], _Failure):
            return arguments[1 : 1 + count] if arguments[0] else arguments[1 + count :]
        if failure := next((x for x in arguments if isinstance(x, _Failure)), None):
            return [failure] * count
        try:
            results = step.run(*arguments)
        except Exception as error:
            if step.shapes is None or not self._tolerance.forgives(node, error):
                return [_Failure(node, error)] * count
            return [np.full(shape, np.nan) for shape in step.shapes]
        step.shapes = [getattr(result, "shape", ()) for result in results]
        return results

    def _implementation(self, node: Any) -> Callable[..., list[Any]]:
        op = node.op
        if isinstance(op, OpFromGraph) and type(op).perform is OpFromGraph.perform:
            return Reference(*body_of(op), self._tolerance)._evaluate
        if type(op) is not Elemwise or not is_library(op.scalar_op):
            return Operation(node)
        if op.scalar_op in (ps.add, ps.mul) and len(node.inputs) > 2:
            return _variadic(node)
        return Operation(node) if getattr(op.scalar_op, "nfunc_spec", None) else _sampled(node)


def _variadic(node: Any) -> Callable[..., list[Any]]:
    """In the result's type. Two at a time, whole numbers would overflow and booleans saturate."""
    ufunc, dtype = np.add if node.op.scalar_op == ps.add else np.multiply, node.outputs[0].dtype
    return lambda *values: [np.asarray(reduce(ufunc, (np.asarray(x, dtype) for x in values)))]


def _sampled(node: Any) -> Callable[..., list[Any]]:
    """A long array takes our NumPy form, if PyTensor confirms it on some of the elements."""
    own, form = Operation(node), numpy_form(node.op.scalar_op)

    def run(*values: Any) -> list[Any]:
        shape, size = (common := np.broadcast(*values)).shape, common.size
        if form is None or size <= 2 * _SAMPLED_ELEMENTS:
            return own(*values)
        found = form(
            *(x.astype(working_dtype(v)) for v, x in zip(node.inputs, values, strict=True))
        )
        pairs = zip(node.outputs, found if len(node.outputs) > 1 else [found], strict=True)
        results = [np.asarray(result, v.type.dtype) for v, result in pairs]
        spread = [np.broadcast_to(x, shape) for x in values]
        extremes = [pick(x) for x in spread for pick in (np.argmin, np.argmax)]
        flat = np.unique([*extremes, *np.linspace(0, size - 1, _SAMPLED_ELEMENTS).astype(int)])
        at = np.unravel_index(flat, shape)
        expected = own(*(np.array(x[at], ndmin=x.ndim) for x in spread))
        pairs = zip(results, expected, strict=True)
        agrees = all(np.allclose(x[at], y.ravel(), 1e-6, 0, equal_nan=True) for x, y in pairs)
        return results if agrees else own(*values)

    return run


def _refusal(failure: _Failure) -> ModelError:
    names = dict.fromkeys(v.name for v in ancestors(failure.node.inputs) if v.name)
    reads = f" of {listed(list(names))}" if names else ""
    cause = str(failure.error).partition("\n")[0].rstrip(".")
    return ModelError(
        f"The model's {failure.node.op}{reads} raises {type(failure.error).__name__} in "
        f"PyTensor: {cause}. Keep what it reads within the range that it allows."
    )
