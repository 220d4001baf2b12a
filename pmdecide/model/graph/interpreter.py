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
        self._last: tuple[list[Any], Program] | None = None

    def given(self, shared: Sequence[Any]) -> tuple[Callable[..., list[Any]], int]:
        """The function of all inputs, with the work on those that are not None done, and its width.

        Callers often keep the same hyperparameters for many calls, so the last are remembered.
        """
        if all(value is None for value in shared):
            return partial(self._run, self._usual), self.widest
        last = self._last
        if not last or not all(map(np.array_equal, last[0], shared)):
            copies = [None if value is None else value.copy() for value in shared]
            self._last = last = copies, self._usual.given(copies)
        return partial(self._run, last[1]), last[1].widest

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
