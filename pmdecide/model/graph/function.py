"""The face of this package: a graph as a function of arrays whose first axis is the batch."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytensor

from pmdecide.errors import InputError
from pmdecide.model.graph.elementwise import working_dtype
from pmdecide.model.graph.indexing import with_batch
from pmdecide.model.graph.interpreter import Interpreter
from pmdecide.model.graph.kernels import NeedsCompilerError
from pmdecide.model.graph.rewriting import BEFORE_EVALUATION, GRAPH_LOCK, rewritten
from pmdecide.model.graph.tracing import trace
from pmdecide.model.graph.work import BLACK_BOX_WORK
from pmdecide.numerics.batches import even_batch_size, map_batches

BACKENDS = (None, "numpy", "numba", "c", "jax")
_MODES = {"numba": "NUMBA", "c": "CVM", "jax": "JAX"}


class BatchedFunction:
    """Evaluates `outputs` at many values of `inputs`, in bounded memory and on all cores.

    Parameters
    ----------
    inputs, outputs
        Tensor variables. Shared variables among the other inputs are read once, here.
    examples
        One valid value of each input. It fixes the shapes.
    backend
        None or "numpy" interprets the graph, unless it has a loop that needs PyTensor's default
        compiler. "numba", "c" and "jax" compile it.

    Attributes
    ----------
    work
        About how many array elements are passed over for one point.
    """

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        examples: Sequence[Any],
        backend: str | None = None,
    ) -> None:
        check_backend(backend)
        self._dtypes = [working_dtype(variable) for variable in inputs]
        outputs = rewritten(outputs, BEFORE_EVALUATION)
        points = [np.asarray(x, t)[..., None] for x, t in zip(examples, self._dtypes, strict=True)]
        self._interpreter = None
        self.widest, self.work = max((point.size for point in points), default=1), BLACK_BOX_WORK
        # Every backend needs the sizes that this finds, to bound its memory and its work.
        with suppress(NeedsCompilerError), np.errstate(all="ignore"), GRAPH_LOCK:
            self._interpreter = Interpreter(inputs, outputs, points)
            self.widest, self.work = self._interpreter.widest, self._interpreter.work
        if backend in _MODES or not self._interpreter:
            self._interpreter, self._compiled = None, _compiled(inputs, outputs, backend)

    def __call__(self, *values: Any, count: int | None = None) -> list[Any]:
        """Each value is shaped (points, ...), or (1, ...) to be shared. So is each result."""
        count = max(len(value) for value in values) if count is None else count
        if self._interpreter:
            # The work on a shared value is done once. Compiled code needs the value repeated.
            shared = [
                np.asarray(_batch_last(value), dtype) if len(value) == 1 else None
                for value, dtype in zip(values, self._dtypes, strict=True)
            ]
            with np.errstate(all="ignore"):
                function, widest = self._interpreter.given(shared, count)
        else:
            values = tuple(np.broadcast_to(value, (count, *value.shape[1:])) for value in values)
            function, widest = self._compiled, self.widest

        def run(part: slice) -> list[Any]:
            columns = [
                np.ascontiguousarray(_batch_last(value if len(value) == 1 else value[part]), dtype)
                for value, dtype in zip(values, self._dtypes, strict=True)
            ]
            with np.errstate(all="ignore"):
                return [with_batch(r, part.stop - part.start) for r in function(*columns)]

        size = even_batch_size(widest, count)
        parts = map_batches(run, count, size, threads=bool(self._interpreter))
        return [_batch_first(np.concatenate(p, axis=-1)) for p in zip(*parts, strict=True)]


# These run for every batch, where np.moveaxis would cost as much as a small graph does.
def _batch_last(array: Any) -> Any:
    return array.transpose(*range(1, array.ndim), 0)


def _batch_first(array: Any) -> Any:
    return array.transpose(-1, *range(array.ndim - 1))


def check_backend(backend: str | None) -> None:
    if backend not in BACKENDS:
        raise InputError(f"backend={backend!r} is unknown. Use one of {BACKENDS}.")


def _compiled(
    inputs: Sequence[Any], outputs: Sequence[Any], backend: str | None
) -> Callable[..., list[Any]]:
    with GRAPH_LOCK:
        frozen = {v: v.type.make_constant(v.get_value()) for v in _shared_inputs(outputs)}
        function = pytensor.function(
            list(inputs),
            list(outputs),
            givens=frozen,
            mode=_MODES.get(backend or ""),
            on_unused_input="ignore",
            allow_input_downcast=True,
        )
    if backend == "jax":
        import jax

        return partial(_padded, jax.jit(jax.vmap(function.vm.jit_fn, in_axes=-1, out_axes=-1)))
    return partial(_point_by_point, function)


def _padded(mapped: Any, *values: Any) -> list[Any]:
    """JAX compiles anew for each length of batch, so lengths are rounded up to a power of two."""
    count = values[0].shape[-1]
    rows = np.minimum(np.arange(1 << (count - 1).bit_length()), count - 1)
    return [np.asarray(result)[..., :count] for result in mapped(*(x[..., rows] for x in values))]


def _point_by_point(function: Any, *values: Any) -> list[Any]:
    count = values[0].shape[-1] if values else 1
    # A compiled function keeps its work space between calls, so threads must take turns.
    with GRAPH_LOCK:
        points = [function(*(value[..., i] for value in values)) for i in range(count)]
    return [np.stack(column, axis=-1) for column in zip(*points, strict=True)]


def _shared_inputs(outputs: Sequence[Any]) -> list[Any]:
    inputs = pytensor.graph.traversal.graph_inputs(outputs)
    return [variable for variable in inputs if hasattr(variable, "get_value")]


def evaluate(outputs: Sequence[Any]) -> list[Any]:
    """The values of a graph that has no inputs but constants and shared variables."""
    with np.errstate(all="ignore"), GRAPH_LOCK:
        program = trace([], rewritten(outputs, ["canonicalize"]), [], [])
    return [np.array(result[..., 0]) for result in program()]
