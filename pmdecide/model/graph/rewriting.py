"""Rewriting, differentiating, inlining and copying graphs.

Without PyTensor's stabilising rewrites, densities and gradients turn to NaN in far tails.
"""

import gc
import sys
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile import SharedVariable, optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.scalar.basic import ScalarInnerGraphOp
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.rewriting.shape import ShapeFeature

from pmdecide.model.graph.elementwise import is_library, scalar_name


class _GraphLock:
    """Building graphs goes through global state in PyTensor and PyMC.

    While it is held, PyTensor records no stack for each new variable, which is a tenth of its work.
    The collector of cycles waits too: it would take graphs that are soon dropped for long-lived
    objects, and so keep scanning the whole heap, at a third of a second each time.
    """

    def __init__(self) -> None:
        self._lock, self._before = threading.RLock(), list[tuple[int, bool]]()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._before.append((pytensor.config.traceback__limit, gc.isenabled()))
        pytensor.config.traceback__limit = 0
        gc.disable()

    def __exit__(self, *_: object) -> None:
        pytensor.config.traceback__limit, was_collecting = self._before.pop()
        if was_collecting:
            gc.enable()
        self._lock.release()


GRAPH_LOCK = _GraphLock()

BEFORE_GRADIENT = ("canonicalize", "stabilize")
BEFORE_EVALUATION = (*BEFORE_GRADIENT, "specialize")
NARROW = {"int8": "int64", "int16": "int64", "float16": "float64", "float32": "float64"}


def rewritten(outputs: Sequence[Any], include: Sequence[str]) -> list[Any]:
    """An equivalent graph on the same inputs, in which a failed parameter check gives -inf."""
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False, copy_orphans=False)
    # A rewrite that fails is skipped. If the graph is at fault, its evaluation names the cause.
    flags = {"cxx": "", "on_opt_error": "ignore"}
    with GRAPH_LOCK, pytensor.config.change_flags(**flags):
        # This comes first, since tracking shapes would bring named dimensions back in.
        if any(hasattr(variable.type, "dims") for variable in graph.variables):
            rewrite_graph(graph, include=("lower_xtensor",))
        graph.attach_feature(ShapeFeature())
        # Asking for these before they are registered would break a later import of pymc.dims.
        if "pytensor.xtensor" in sys.modules:
            include = ("lower_xtensor", *include)
        dfs_rewriter(local_check_parameter_to_ninf_switch).rewrite(graph)
        _widen_arithmetic(graph)
        _rewriter(tuple(include), len(sys.modules)).rewrite(graph)
        dfs_rewriter(_log_one_minus_sigmoid).rewrite(graph)
    return list(graph.outputs)


def _widen_arithmetic(graph: Any) -> None:
    """Redo in 64 bits the elementwise arithmetic on `NARROW` types, wherever it leads to others.

    PyTensor types a number such as 25 or 0.5 as narrowly as it can, and would fold constants in
    that type. Then 25**2 is 113, and the log normaliser of Beta(3000., 97000.) is off by 0.09.
    """
    wide: dict[Any, Any] = {}
    for node in graph.toposort():
        op, output = node.op, node.outputs[0]
        is_plain = isinstance(op, DimShuffle | Elemwise) and scalar_name(op) and node.nout == 1
        if not is_plain or isinstance(getattr(op, "scalar_op", None), ScalarInnerGraphOp):
            continue
        inputs = [wide.get(x, x) for x in node.inputs]
        if output.dtype in NARROW:
            inputs = [x.astype(NARROW.get(x.dtype, x.dtype)) for x in inputs]
            wide[output] = op(*inputs).astype(NARROW[output.dtype])
        elif wide.keys() & node.inputs:
            graph.replace(output, op(*inputs).astype(output.dtype))


@lru_cache(maxsize=8)
def _rewriter(include: tuple[str, ...], modules: int) -> Any:
    """The query is most of the work for a small graph. A new module may register more rewrites."""
    return optdb.query(RewriteDatabaseQuery(include, exclude=("inplace", "fusion", "BlasOpt")))


def body_of(op: Any) -> tuple[list[Any], list[Any]]:
    """The inputs and outputs of an inner graph, which PyMC stabilises as it does the outer one."""
    if is_library(op) and type(op) not in (OpFromGraph, Scan):
        # These are stable as they are written, and a rewrite may turn the body into the whole.
        return op.inner_inputs, op.inner_outputs
    graph = op.fgraph.unfreeze() if hasattr(op.fgraph, "unfreeze") else op.fgraph
    return graph.inputs, rewritten(graph.outputs, BEFORE_EVALUATION)


@node_rewriter([pt.log1p])
def _log_one_minus_sigmoid(graph: Any, node: Any) -> list[Any] | None:
    """PyTensor 2 misses this form until after the gradient is taken, which is then NaN."""
    product = node.inputs[0].owner
    if not product or product.op != pt.mul or len(product.inputs) != 2:
        return None
    factor, chance = product.inputs
    negated = hasattr(factor, "data") and (factor.data == -1).all()
    if negated and chance.owner and chance.owner.op == pt.sigmoid:
        stable = -pt.softplus(chance.owner.inputs[0])
        return [stable] if stable.type == node.outputs[0].type else None
    return None


def gradients(total: Any, variables: Sequence[Any], **options: Any) -> list[Any]:
    """Raises NotImplementedError wherever PyTensor has no derivative, or fails to build it."""
    try:
        with GRAPH_LOCK:
            return list(pt.grad(total, list(variables), disconnected_inputs="ignore", **options))
    except Exception as error:
        raise NotImplementedError(f"PyTensor has no gradient: {error}") from error


def as_tensor(variable: Any) -> Any:
    """A plain tensor, for a variable of `pymc.dims` too."""
    return variable.values if hasattr(variable.type, "dims") else pt.as_tensor(variable)


def stand_in(variable: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A new input of known shape, and the same in a type that can replace `variable`."""
    tensor = pt.TensorType(variable.type.dtype, shape)(variable.name)
    if not hasattr(variable.type, "dims"):
        return tensor, tensor
    from pytensor.xtensor import as_xtensor

    return tensor, as_xtensor(tensor, dims=variable.type.dims)


def inlined(outputs: Sequence[Any], should_open: Callable[[Any], bool]) -> list[Any]:
    """With each node of `OpFromGraph` that `should_open` picks replaced by its inner graph."""
    while node := next(filter(should_open, toposort(outputs)), None):
        # PyTensor 3 freezes inner graphs, so they are rebuilt node by node and not cloned.
        outer = dict(zip(node.op.inner_inputs, node.inputs, strict=True))
        for step in toposort(node.op.inner_outputs):
            rebuilt = step.op.make_node(*(outer.get(v, v) for v in step.inputs))
            outer.update(zip(step.outputs, rebuilt.outputs, strict=True))
        inner = [outer.get(v, v) for v in node.op.inner_outputs]
        outputs = substituted(outputs, dict(zip(node.outputs, inner, strict=True)))
    return list(outputs)


def substituted(outputs: Sequence[Any], replacements: dict[Any, Any]) -> list[Any]:
    """The outputs with variables replaced; those that do not occur in them are passed over."""
    # PyTensor 2's `graph_replace` fails where one replaced variable is computed from another.
    known = {old: old.type.filter_variable(new) for old, new in replacements.items()}
    for node in toposort(outputs, blockers=list(known)):
        if any(variable in known for variable in node.inputs):
            copy = node.clone()
            copy.inputs = [known.get(variable, variable) for variable in node.inputs]
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                known.setdefault(old, new)
    return [known.get(output, output) for output in outputs]


def cloned(outputs: Sequence[Any], memo: dict[Any, Any]) -> list[Any]:
    """Copies of `outputs`, built on the replacements in `memo`, which gains every copy made.

    Stored values are copied too, so that neither graph can change the other's data or seeds.
    """
    for source in graph_inputs(outputs, blockers=memo):
        if source not in memo:
            memo[source] = detached(source)
    for node in toposort(outputs, blockers=list(memo)):
        copy = node.clone_with_new_inputs([memo[x] for x in node.inputs], strict=False)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            memo.setdefault(old, new)
    return [memo[output] for output in outputs]


def detached(source: Any) -> Any:
    """A copy of a graph's input that shares no memory with it."""
    if isinstance(source, SharedVariable):
        return deepcopy_shared_variable(source)
    if isinstance(source, Constant) and hasattr(source.data, "copy"):
        return type(source)(source.type, source.data.copy(), name=source.name)
    return source.clone()


def typed_like(variable: Any, value: Any) -> Any:
    """An array or tensor in the kind and dtype of `variable`, which may be of `pymc.dims`."""
    tensor = pt.as_tensor(value).astype(variable.type.dtype)
    if not hasattr(variable.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=variable.type.dims)
