"""A model's log density and its gradient, in the sampler's coordinates, for batches of points."""

from collections.abc import Collection, Sequence
from typing import Any

import pytensor.tensor as pt

from pmdecide.caching import cached_property
from pmdecide.model.graph.function import check_backend
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, gradients, rewritten
from pmdecide.model.space import Space, SpaceFunction
from pmdecide.numerics.target import Array, Indices


class Density:
    """The sum of a model's log density terms, as a `Target`.

    Parameters
    ----------
    space
        The coordinates.
    without
        Names of terms to leave out. A free variable loses its prior and Jacobian and stays a
        coordinate.
    terms
        Tensors to add up in place of the model's own terms.
    """

    def __init__(
        self,
        space: Space,
        *,
        without: Collection[str] = (),
        terms: Sequence[Any] | None = None,
        backend: str | None = None,
    ) -> None:
        check_backend(backend)
        self.space, self._backend = space, backend
        if terms is None:
            terms = [term for name, term in space.log_terms.items() if name not in without]
        total = pt.add(pt.zeros((), "float64"), *(term.sum() for term in terms))
        (self._total,) = rewritten([total], BEFORE_GRADIENT)

    @property
    def blocks(self) -> Indices:
        return self.space.layout.blocks

    @property
    def names(self) -> list[str]:
        return list(self.space.layout.shapes)

    @property
    def work(self) -> int:
        return self._value.work

    def log_density(self, points: Array) -> Array:
        return self._value(points)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        """The gradient in a discrete variable is zero."""
        value, gradient = self._value_and_gradient(points)
        return value, gradient

    @cached_property
    def _value(self) -> SpaceFunction:
        return self.space.function([self._total], self._backend)

    @cached_property
    def _value_and_gradient(self) -> SpaceFunction:
        inputs = self.space.inputs
        discrete = self.space.discrete_names
        smooth = [name for name in inputs if name not in discrete]
        slopes = gradients(self._total, [inputs[name] for name in smooth])
        by_name = dict(zip(smooth, slopes, strict=True))
        parts = [by_name.get(name, pt.zeros(x.type.shape)).ravel() for name, x in inputs.items()]
        return self.space.function([self._total, pt.concatenate(parts)], self._backend)
