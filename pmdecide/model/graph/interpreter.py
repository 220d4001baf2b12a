"""A graph's shortcut where it has one, and the graph as written at every other point."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pmdecide.batches import even_batch_size, map_batches
from pmdecide.model.graph.arrays import verdict, with_batch
from pmdecide.model.graph.program import Example, Program, trace
from pmdecide.model.graph.reference import Tolerance
from pmdecide.model.graph.shortcut import shortcut

# A shortcut saves passes over long arrays, so a graph with none this long is not traced twice.
WORTH_A_SHORTCUT = 200


class Interpreter:
    """An `Evaluator`. `examples` holds one valid value of each input."""

    def __init__(
        self,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        examples: Sequence[Any],
        tolerance: Tolerance,
    ) -> None:
        seen: dict[Any, Example] = {}
        points, batched = [example[..., None] for example in examples], [True] * len(inputs)
        self._plain = self._usual = trace(inputs, outputs, points, batched, tolerance, seen)
        if self._plain.widest >= WORTH_A_SHORTCUT and not self._plain.measures_shapes:
            short = trace(inputs, shortcut(outputs, seen), points, batched, tolerance)
            if short.work < self._plain.work and _holds(short(*points)).all():
                self._usual = short
        self.work, self.widest = self._usual.work, self._plain.widest
        self._last: tuple[list[Any], Program] = [None] * len(inputs), self._usual

    def __call__(self, values: Sequence[Any], count: int) -> list[Any]:
        # The work on a shared value is done once.
        shared = [_batch_last(value) if len(value) == 1 else None for value in values]
        with np.errstate(all="ignore"):
            function, widest = self._given(shared, count)

        def run(part: slice) -> list[Any]:
            columns = [_batch_last(value if len(value) == 1 else value[part]) for value in values]
            with np.errstate(all="ignore"):
                results = function(*map(np.ascontiguousarray, columns))
            return [with_batch(result, part.stop - part.start) for result in results]

        parts = map_batches(run, count, even_batch_size(widest, count))
        return [_batch_first(np.concatenate(p, axis=-1)) for p in zip(*parts, strict=True)]

    def _given(self, shared: Sequence[Any], count: int) -> tuple[Callable[..., list[Any]], int]:
        """The function of all inputs, with the work on those that are not None done, and its width.

        Callers often keep the same hyperparameters for many calls, so the last are remembered.
        """
        kept, program = self._last
        pairs = zip(kept, shared, strict=True)
        if not all((count == 1 and old is None) or np.array_equal(old, new) for old, new in pairs):
            program = self._usual
            if count > 1 and any(value is not None for value in shared):
                copies = [None if value is None else value.copy() for value in shared]
                program = program.given(copies)
                self._last = copies, program
        return partial(
            self._run, program
        ), self.widest if program is self._usual else program.widest

    def _run(self, usual: Program, *values: Any) -> list[Any]:
        if self._usual is self._plain:
            return usual(*values)
        *results, _ = found = usual(*values)
        if (holds := _holds(found)).all():
            return results
        if not holds.any():
            return self._plain(*values)
        results = [with_batch(result, len(holds)).copy() for result in results]
        others = self._plain(*(x if x.shape[-1] == 1 else x[..., ~holds] for x in values))
        for result, other in zip(results, others, strict=True):
            result[..., ~holds] = other
        return results


# These run for every batch, where np.moveaxis would cost as much as a small graph does.
def _batch_last(array: Any) -> Any:
    return array.transpose(*range(1, array.ndim), 0)


def _batch_first(array: Any) -> Any:
    return array.transpose(-1, *range(array.ndim - 1))


def _holds(found: Sequence[Any]) -> Any:
    """At each point, whether the shortcut's guards passed and nothing in it overflowed."""
    *results, holds = found
    for result in results:
        holds = holds & verdict(np.logical_and, np.isfinite(result), tuple(range(result.ndim - 1)))
    return holds
