"""NumPy forms of PyTensor's scalar operations."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph.traversal import toposort
from pytensor.scalar.loop import ScalarLoop
from scipy import special


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0.0) + np.log1p(np.exp(-np.abs(x)))


def _smallest_first(ufunc: np.ufunc, *values: Any) -> Any:
    if len(values) == 2:
        return ufunc(*values)
    # Two whole numbers could overflow, and two booleans would be added as `or`.
    dtype = np.result_type(*values)
    return reduce(partial(ufunc, dtype=dtype), sorted(values, key=np.size))


def _clip(x: Any, low: Any, high: Any) -> Any:
    """Where the bounds cross, PyTensor takes the lower one and NumPy the upper."""
    return np.where(x < low, low, np.where(x > high, high, x))


def _log1mexp(x: Any) -> Any:
    return np.where(x < np.log(0.5), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


# Those that name no ufunc, or name a slow one.
_BY_CLASS: dict[type, Callable[..., Any]] = {
    ps.Add: partial(_smallest_first, np.add),
    ps.Mul: partial(_smallest_first, np.multiply),
    ps.Cast: np.asarray,
    ps.Identity: np.asarray,
    ps.Clip: _clip,
    ps.Second: lambda like, value: np.broadcast_to(value, np.broadcast(like, value).shape),
    ps.Reciprocal: lambda x: 1.0 / x,
    ps.Sigmoid: lambda x: 1.0 / (1.0 + np.exp(-x)),
    ps.Softplus: _softplus,
    ps.Log1mexp: _log1mexp,
    ps.math.TriGamma: lambda x: special.zeta(2.0, x),
}


def numpy_form(scalar_op: Any) -> Callable[..., Any] | None:
    """The function on arrays, or None if the operation exists for scalars only."""
    if (function := _BY_CLASS.get(type(scalar_op))) is not None:
        return function
    if type(scalar_op) is ps.Composite:
        body = _inner_graph(scalar_op)
        if body is None or scalar_op.nout > 1:
            return body
        return lambda *values: body(*values)[0]
    if type(scalar_op) is ScalarLoop:
        step = _inner_graph(scalar_op)
        return step and partial(_loop, scalar_op, step)
    spec = getattr(scalar_op, "nfunc_spec", None)
    if spec is None:
        return None
    module, _, name = spec[0].rpartition(".")
    return getattr(special if module.endswith("special") else np, name, None)


def _inner_graph(scalar_op: Any) -> Callable[..., list[Any]] | None:
    """Small powers, for one, are rewritten into a graph of scalar operations."""
    steps = [(node, numpy_form(node.op)) for node in toposort(scalar_op.outputs)]
    if not all(function for _, function in steps):
        return None
    used = [*scalar_op.outputs, *(v for node, _ in steps for v in node.inputs)]
    constants = {v: np.asarray(v.data, working_dtype(v)) for v in used if hasattr(v, "data")}

    def run(*values: Any) -> list[Any]:
        known = constants | dict(zip(scalar_op.inputs, values, strict=True))
        for node, function in steps:
            results = function(*(known[v] for v in node.inputs))  # type: ignore[misc]
            for v, x in zip(node.outputs, results if node.nout > 1 else [results], strict=True):
                known[v] = np.asarray(x, working_dtype(v))
        return [known[v] for v in scalar_op.outputs]

    return run


def _loop(scalar_op: Any, body: Callable[..., list[Any]], *values: Any) -> Any:
    """A series, as in the gradient of a gamma or beta CDF. Elements leave it as they converge."""
    shape = np.broadcast_shapes(*map(np.shape, values))
    most, *state = (np.broadcast_to(value, shape).ravel() for value in values)
    carried = scalar_op.nout - scalar_op.is_while
    results = [*(x.copy() for x in state[:carried]), np.zeros(len(most), bool)][: scalar_op.nout]
    # A NaN would never converge.
    running = np.flatnonzero((most > 0) & ~np.isnan(state).any(axis=0))
    state, step = [x[running] for x in state], 0
    while len(running):
        step += 1
        updates = [np.broadcast_to(x, running.shape) for x in body(*state)]
        state[:carried] = updates[:carried]
        done = (most[running] <= step) | np.isnan(updates[0]) | (scalar_op.is_while and updates[-1])
        if done.any():
            for result, update in zip(results, updates, strict=True):
                result[running[done]] = update[done]
            running, state = running[~done], [x[~done] for x in state]
    shaped = [result.reshape(shape) for result in results]
    return shaped if len(shaped) > 1 else shaped[0]


def is_library(op: Any) -> bool:
    """Whether its class is PyTensor's or PyMC's. Anyone else's may have any name or parent."""
    return type(op).__module__.partition(".")[0] in ("pytensor", "pymc")


def scalar_name(op: Any) -> str:
    """The class of a library's operation, or of the scalar one that it maps or reduces with."""
    scalar_op = getattr(op, "scalar_op", op)
    return type(scalar_op).__name__ if is_library(op) and is_library(scalar_op) else ""


def working_dtype(variable: Any) -> np.dtype[Any]:
    """Floats are doubles whatever the graph says: an evidence sums many rounding errors."""
    dtype = np.dtype(variable.type.dtype)
    return np.dtype(float) if dtype.kind == "f" else dtype
