"""A graph through one of PyTensor's compilers: C or Numba point by point, or JAX on a batch."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pytensor
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor import subtensor
from pytensor.tensor.shape import Shape, Shape_i

from pmdecide.batches import even_batch_size, map_batches
from pmdecide.model.graph.checking import Evaluator
from pmdecide.model.graph.rewriting import GRAPH_LOCK

MODES = {"numba": "NUMBA", "c": "CVM", "jax": "JAX"}
_JAX_DISPATCH = "pytensor.link.jax.dispatch"


def compiled(
    inputs: Sequence[Any], outputs: Sequence[Any], backend: str | None, widest: int
) -> Evaluator:
    """With any other `backend` than those in `MODES`, by PyTensor's default compiler."""
    shared = [v for v in graph_inputs(outputs) if hasattr(v, "get_value")]
    build = partial(
        pytensor.function,
        list(inputs),
        list(outputs),
        givens={v: v.type.make_constant(v.get_value()) for v in shared},
        mode=MODES.get(backend or ""),
        on_unused_input="ignore",
        allow_input_downcast=True,
    )
    if backend != "jax":
        with GRAPH_LOCK:
            return partial(_point_by_point, build())
    import jax

    with _jax_in_double_precision():
        return partial(_mapped, jax.jit(jax.vmap(build().vm.jit_fn)), widest)


def raises_where_it_must(
    backend: str | None, inputs: Sequence[Any], outputs: Sequence[Any]
) -> bool:
    """JAX clamps an index that is out of range, so it can't take one that varies."""
    if backend != "jax":
        return True
    varying = set(inputs)
    for node in toposort(outputs):
        if not isinstance(node.op, Shape | Shape_i) and varying.intersection(node.inputs):
            varying.update(node.outputs)
            is_indexing = type(node.op).__module__ == subtensor.__name__
            if is_indexing and any(v in varying and "int" in v.type.dtype for v in node.inputs[1:]):
                return False
    return True


def _point_by_point(function: Any, values: Sequence[Any], count: int) -> list[Any]:
    # A compiled function keeps its work space between calls, so threads must take turns.
    with GRAPH_LOCK:
        rows = ([value[i % len(value)] for value in values] for i in range(count))
        points = [[np.array(result) for result in function(*row)] for row in rows]
    return [np.stack(column) for column in zip(*points, strict=True)]


def _mapped(function: Any, widest: int, values: Sequence[Any], count: int) -> list[Any]:
    def run(part: slice) -> list[Any]:
        # JAX compiles anew for each length of batch, so lengths are rounded up to a power of two.
        length = part.stop - part.start
        rows = part.start + np.minimum(np.arange(1 << (length - 1).bit_length()), length - 1)
        results = function(*(value[rows % len(value)] for value in values))
        return [np.asarray(result)[:length] for result in results]

    with _jax_in_double_precision():
        parts = map_batches(run, count, even_batch_size(widest, count), threads=False)
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


@contextmanager
def _jax_in_double_precision() -> Iterator[None]:
    """Importing PyTensor's JAX backend sets JAX's precision for the process, so that is undone.

    The import is forgotten too. The user's own JAX sampler relies on it to set the precision.
    """
    import jax

    with GRAPH_LOCK:
        was_imported, before = _JAX_DISPATCH in sys.modules, jax.config.jax_enable_x64
        jax.config.update("jax_enable_x64", True)
        try:
            yield
        finally:
            jax.config.update("jax_enable_x64", before)
            if not was_imported:
                for name in [name for name in sys.modules if name.startswith(_JAX_DISPATCH)]:
                    del sys.modules[name]
                vars(sys.modules["pytensor.link.jax"]).pop("dispatch", None)
