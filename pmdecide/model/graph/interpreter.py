"""A graph's shortcut where it has one, and the graph as written at every other point."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pmdecide.model.graph.indexing import with_batch
from pmdecide.model.graph.program import Program
from pmdecide.model.graph.shortcut import shortcut
from pmdecide.model.graph.sums import verdict
from pmdecide.model.graph.tracing import Example, trace

WORTH_A_SHORTCUT = 200


class Interpreter:
    """`points` holds one valid value of each input, as a batch."""

    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any], points: Sequence[Any]
    ) -> None:
        seen: dict[Any, Example] = {}
        batched = [True] * len(inputs)
        self._plain = self._usual = trace(inputs, outputs, points, batched, seen)
        if self._plain.widest >= WORTH_A_SHORTCUT:
            short = trace(inputs, shortcut(outputs, seen), points, batched)
            if short.work < self._plain.work and _holds(short(*points)).all():
                self._usual = short
        self.work, self.widest = self._usual.work, self._plain.widest
        self._last: tuple[list[Any], Program] = [None] * len(inputs), self._usual

    def given(self, shared: Sequence[Any], count: int) -> tuple[Callable[..., list[Any]], int]:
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


def _holds(found: Sequence[Any]) -> Any:
    """At each point, whether the shortcut's guards passed and nothing in it overflowed."""
    *results, holds = found
    for result in results:
        holds = holds & verdict(np.logical_and, np.isfinite(result), tuple(range(result.ndim - 1)))
    return holds
