"""The face of this package: a graph as a function of arrays whose first axis is the batch."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors, graph_inputs

from pmdecide.caching import cached_property
from pmdecide.errors import InputError, ModelError
from pmdecide.model.graph.checking import Checked, Evaluator
from pmdecide.model.graph.compiled import MODES, compiled, raises_where_it_must
from pmdecide.model.graph.elementwise import working_dtype
from pmdecide.model.graph.interpreter import Interpreter
from pmdecide.model.graph.reference import Reference, Tolerance
from pmdecide.model.graph.rewriting import BEFORE_EVALUATION, GRAPH_LOCK, rewritten
from pmdecide.model.graph.work import BLACK_BOX_WORK, CALL_WORK

BACKENDS = (None, "numpy", *MODES)
# A compiler takes a few seconds, so it is called once Python would have taken as long.
COMPILING_WORK = 100_000 * CALL_WORK


class ShapeError(ModelError):
    """An array has other shapes at some points than at others."""


class BatchedFunction:
    """Evaluates `outputs` at many values of `inputs`, in bounded memory and on all cores.

    The first of these that can answer does:

    1. our interpreter, or the compiler that `backend` names, checked against (3) as it runs;
    2. PyTensor's default compiler, which PyMC uses: where those two differ, or the work repays it;
    3. PyTensor's Python implementation, which also names the cause of an error.

    Parameters
    ----------
    inputs, outputs
        Tensor variables. Shared variables among the other inputs are read once, here.
    examples
        One valid value of each input. It fixes their shapes.
    backend
        None or "numpy" interprets the graph. "numba", "c" and "jax" compile it.
    tolerant
        Whether an operation that raises gives NaN at that point, and not a `ModelError`.
    rewrite
        False for a graph that has been through `rewritten` already, or is to be run as it is.

    Attributes
    ----------
    widest, work
        The size of the largest array for one point, and about how many elements are passed over.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        examples: Sequence[Any],
        backend: str | None = None,
        *,
        tolerant: bool = False,
        rewrite: bool = True,
    ) -> None:
        check_backend(backend)
        self._inputs = inputs
        self._outputs = rewritten(outputs, BEFORE_EVALUATION) if rewrite else list(outputs)
        self._dtypes = [working_dtype(variable) for variable in inputs]
        examples = [np.asarray(x, dtype) for x, dtype in zip(examples, self._dtypes, strict=True)]
        self._shapes = [example.shape for example in examples]
        tolerance = Tolerance(tolerant, any(dtype.kind in "iu" for dtype in self._dtypes))
        self._reference, self._spent = Reference(inputs, self._outputs, tolerance), 0
        self.widest, self.work = max((x.size for x in examples), default=1), BLACK_BOX_WORK
        fast: Any = None
        # Whatever stops the interpreter, PyTensor either answers or names the fault.
        with suppress(Exception), np.errstate(all="ignore"), GRAPH_LOCK:
            fast = Interpreter(inputs, self._outputs, examples, tolerance)
            # Every backend needs these sizes, to bound its memory and its work.
            self.widest, self.work = fast.widest, fast.work
        if backend in MODES and raises_where_it_must(backend, inputs, self._outputs):
            fast = compiled(inputs, self._outputs, backend, self.widest)
        self._fast = fast and Checked(fast, self._reference, self.work).probed(examples)
        if not fast or tolerant:
            self._reference.rehearse(*examples)

    def __call__(self, *values: Any, count: int | None = None) -> list[Any]:
        """Each value is shaped (points, ...), or (1, ...) to be shared. So is each result."""
        count = max(len(value) for value in values) if count is None else count
        values = tuple(np.asarray(x, t) for x, t in zip(values, self._dtypes, strict=True))
        check_shapes(self._inputs, self._shapes, values)
        if not self._outputs:
            return []
        if self._fast and (results := self._fast(values, count)):
            return results
        self._spent += count * self._reference.work
        is_disputed = self._fast and not self._fast.is_trusted
        if (is_disputed or self._spent > COMPILING_WORK) and self._compiled:
            with suppress(Exception):
                return self._compiled(values, count)
        points = [self._reference(*(x[i % len(x)] for x in values)) for i in range(count)]
        return list(map(stacked, self._outputs, zip(*points, strict=True)))

    @cached_property
    def _compiled(self) -> Evaluator | None:
        """None if the compiler lacks some operation of the graph."""
        with suppress(Exception):
            return compiled(self._inputs, self._outputs, None, self.widest)
        return None


def check_shapes(
    variables: Sequence[Any], shapes: Sequence[tuple[int, ...]], values: Sequence[Any]
) -> None:
    for variable, shape, value in zip(variables, shapes, values, strict=True):
        if value.shape[1:] != shape:
            raise _changing_shape(variable, [shape, value.shape[1:]])


def stacked(variable: Any, rows: Sequence[Any]) -> Any:
    if len(shapes := sorted({np.shape(row) for row in rows})) > 1:
        raise _changing_shape(variable, shapes)
    return np.array(rows)


def _changing_shape(variable: Any, shapes: Sequence[tuple[int, ...]]) -> ShapeError:
    name = repr(variable.name) if variable.name else "A variable"
    return ShapeError(
        f"{name} has the shape {shapes[0]} at some values and {shapes[1]} at others. Keep the "
        "length of each named variable fixed: sum it, or pad it with zeros."
    )


def check_backend(backend: str | None) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend={backend!r} is unknown. Use one of {BACKENDS}.")


def evaluate(outputs: Sequence[Any]) -> list[Any]:
    """The values of a graph that has no inputs but constants and shared variables."""
    results = Reference([], rewritten(outputs, ["canonicalize"]), Tolerance())()
    return [np.array(result) for result in results]


def overflows(output: Any) -> bool:
    """Whether arithmetic on small whole constants wraps round, in the graph as it is written."""
    narrow = [
        v
        for v in ancestors([output])
        if getattr(v.type, "dtype", None) in ("int8", "int16")
        and all(isinstance(source, Constant) for source in graph_inputs([v]))
    ]
    written = Reference([], narrow, Tolerance())()
    return not all(map(np.array_equal, written, evaluate([v.astype("int64") for v in narrow])))
