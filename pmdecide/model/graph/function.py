"""The face of this package: a graph as a function of arrays whose first axis is the batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor

from pmdecide.errors import InputError
from pmdecide.model.graph.elementwise import working_dtype
from pmdecide.model.graph.kernels import NeedsCompilerError
from pmdecide.model.graph.program import Program
from pmdecide.model.graph.rewriting import BEFORE_EVALUATION, GRAPH_LOCK, rewritten
from pmdecide.numerics.batches import batch_size, map_batches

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
        self._threads = backend not in _MODES
        try:
            with np.errstate(all="ignore"), GRAPH_LOCK:
                program = Program(inputs, outputs, points, [True] * len(inputs))
            self._run: Callable[..., list[Any]] = program
            self.widest = program.widest
        except NeedsCompilerError:
            self._threads, self.widest = False, max((point.size for point in points), default=1)
        if not self._threads:
            self._run = _compiled(inputs, outputs, backend)

    def __call__(self, *values: Any, count: int | None = None) -> list[Any]:
        """Each value is shaped (points, ...), or (1, ...) to be shared. So is each result."""
        count = max(len(value) for value in values) if count is None else count

        # The interpreter does the work on a shared value once. Compiled code needs it repeated.
        if not self._threads:
            values = tuple(np.broadcast_to(value, (count, *value.shape[1:])) for value in values)

        def run(part: slice) -> list[Any]:
            size = part.stop - part.start
            columns = [
                np.ascontiguousarray(
                    np.moveaxis(value if len(value) == 1 else value[part], 0, -1), dtype=dtype
                )
                for value, dtype in zip(values, self._dtypes, strict=True)
            ]
            with np.errstate(all="ignore"):
                results = self._run(*columns)
            return [np.broadcast_to(r, (*r.shape[:-1], size)) for r in results]

        parts = map_batches(run, count, batch_size(self.widest), threads=self._threads)
        return [np.moveaxis(np.concatenate(p, axis=-1), -1, 0) for p in zip(*parts, strict=True)]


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

        mapped = jax.jit(jax.vmap(function.vm.jit_fn, in_axes=-1, out_axes=-1))
        return lambda *values: [np.asarray(result) for result in mapped(*values)]
    return partial(_point_by_point, function)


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
        program = Program([], rewritten(outputs, ["canonicalize"]), [], [])
    return [np.array(result[..., 0]) for result in program()]
