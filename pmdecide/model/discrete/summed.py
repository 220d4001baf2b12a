"""A density of continuous variables, with the discrete ones summed out."""

from collections.abc import Collection, Mapping
from copy import copy
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pmdecide.caching import cached_property
from pmdecide.model.density import Density, or_by_differences
from pmdecide.model.discrete.states import StateSum, summands, weighted_gradient
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, rewritten
from pmdecide.model.space import Space, SpaceFunction
from pmdecide.model.variables import Layout, columns_of
from pmdecide.target import Array, Indices

# The default limit on one point's sum: a table of 16 MB.
MAX_DISCRETE_TERMS = 2_000_000


class SummedOut:
    """A `Target` on the continuous coordinates of `space`.

    Parameters
    ----------
    terms
        Tensors by name. A discrete variable is summed over if its own terms are among them.
    droppable
        Discrete variables whose probabilities add up to 1, so that unread ones need no sum.
    limit
        The most term elements that one point may cost.
    """

    # `or_by_differences` finds that out.
    _lacks_gradient = False

    def __init__(
        self,
        space: Space,
        terms: Mapping[str, list[Any]],
        droppable: Collection[str],
        backend: str | None,
        limit: int,
    ) -> None:
        discrete, shapes = space.discrete_names, space.layout.shapes
        self._space, self._layout = (
            space,
            Layout({n: shapes[n] for n in shapes if n not in discrete}),
        )
        self._columns = columns_of(space.layout, self._layout.shapes)
        self._terms, self._droppable, self._limit = terms, droppable, limit
        given, terms = terms, _without_unread(space, terms, droppable)
        self.dropped = [name for name in given if name not in terms]
        summed = [name for name in discrete if name in terms]
        parts = [part for group in terms.values() for term in group for part in summands(term)]
        inputs = {space.inputs[name] for name in summed}
        coupled = [part for part in parts if inputs & set(ancestors([part]))]
        self._others, self._backend = [p for p in parts if p not in coupled], backend
        self._rest = Density(space, terms=self._others, backend=backend)
        self._sum = StateSum(space, summed, coupled, terms, backend, limit) if summed else None

    def given(self, columns: Indices) -> "SummedOut":
        """With these discrete coordinates of the space not summed, but put after the others."""
        space, twin = self._space, copy(self)
        if read := {space.layout.name_of(column) for column in columns}.intersection(self.dropped):
            droppable = {*self._droppable} - read
            twin = SummedOut(space, self._terms, droppable, self._backend, self._limit)
        twin._columns = np.concatenate([self._columns, columns])
        twin._sum = twin._sum and twin._sum.given(columns)
        return twin

    @property
    def blocks(self) -> Indices:
        return self._layout.blocks

    @property
    def names(self) -> list[str]:
        return list(self._layout.shapes)

    @property
    def work(self) -> int:
        return self._rest.work + (self._sum.work if self._sum else 0)

    def _filled(self, points: Array) -> Array:
        full = np.tile(self._space.start, (len(points), 1))
        full[:, self._columns] = points
        return full

    def log_density(self, points: Array) -> Array:
        full = self._filled(points)
        return self._rest.log_density(full) + (self._sum.value(full) if self._sum else 0.0)

    def elements(self, points: Array) -> Array:
        """Columns that add up to `log_density`, each of which reads as little as it can."""
        full = self._filled(points)
        summed = [self._sum.elements(full)] if self._sum else []
        return np.hstack([*self._other_elements(full), *summed])

    @cached_property
    def _other_elements(self) -> SpaceFunction:
        return self._space.function([term.ravel() for term in self._others], self._backend)

    @or_by_differences
    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        full = self._filled(points)
        value, gradient = self._rest.value_and_gradient(full)
        more, slope = self._sum.value_and_gradient(full) if self._sum else (0.0, 0.0)
        gradient = gradient[:, self._columns]
        gradient[:, : self._layout.size] += slope
        return value + more, gradient

    def weighted_gradient(self, points: Array, weights: Array) -> Array:
        """That of the sum of `elements` times these weights, or NaN if PyTensor has none."""
        if self._lacks_gradient:
            return np.full(points.shape, np.nan)
        full, (function, width) = self._filled(points), self._other_gradient
        (gradient,) = function(*self._space.layout.split(full).values(), weights[:, :width])
        if self._sum is None:
            return gradient
        return gradient + self._sum.value_and_gradient(full, weights[:, width:])[1]

    @cached_property
    def _other_gradient(self) -> tuple[BatchedFunction, int]:
        """With the number of its weights."""
        width = sum(x.size for x in self._other_elements(self._space.start))
        terms = [term.astype("float64").ravel() for term in self._others]
        (flat,) = rewritten([pt.concatenate([pt.zeros(0), *terms])], BEFORE_GRADIENT)
        return weighted_gradient(self._space, flat, width, self._backend), width

    def draw(self, points: Array, rng: np.random.Generator) -> Array:
        """Points of the whole space, with all but the `dropped` variables drawn."""
        full = self._filled(points)
        return self._sum.draw(full, rng) if self._sum else full

    def cover(self, points: Array) -> None:
        """Make the sum exact at these points, or refuse if that takes more than the limit."""
        if self._sum:
            self._sum.learn_from(self._filled(points))
            self._sum.value(self._filled(points), strict=True)


def _without_unread(
    space: Space, terms: Mapping[str, list[Any]], droppable: Collection[str]
) -> dict[str, list[Any]]:
    kept = dict(terms)
    for name in reversed([name for name in terms if name in droppable]):
        others = [term for other, group in kept.items() if other != name for term in group]
        if space.inputs[name] not in set(ancestors(others)):
            del kept[name]
    return kept
