"""An audited model as a density of its latent values, given the variables that are pinned."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmdecide.caching import cached_property
from pmdecide.errors import ModelError
from pmdecide.model.audited import Audited
from pmdecide.model.graph.function import BatchedFunction
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, gradients, rewritten
from pmdecide.model.layout import Layout
from pmdecide.numerics.target import Array, work_of


class Conditioned:
    """A `ConditionalDensity` made from a whole `Target`, which serves any model.

    `held` and `free` are the places of the hyperparameters and of the latent values in its points,
    and `outer` and `inner` are their layouts.
    """

    def __init__(
        self,
        whole: Any,
        layout: Layout,
        pinned: Sequence[str],
        start: Array,
        integrated: Sequence[str],
    ) -> None:
        self._whole, self._layout, self._point = whole, layout, start
        self.outer, self.inner = (
            Layout({n: layout.shapes[n] for n in names}) for names in (pinned, integrated)
        )
        positions = layout.split(np.arange(layout.size)[None])
        self.held, self.free = (
            part.join(positions)[0].astype(np.intp) for part in (self.outer, self.inner)
        )
        self.start, self.blocks = start[self.free], self.inner.blocks
        self.names: Sequence[str] = list(integrated)

    @property
    def slope_cost(self) -> float:
        """About how many times dearer a point is in `slopes` than in `value_and_gradient`."""
        return 1.0

    @property
    def work(self) -> int:
        return work_of(self._whole)

    def filled(self, hyper: Array, latent: Array) -> Array:
        """Points in the audited model's coordinates."""
        points = np.empty((len(latent), len(self._point)), order="F")
        points[:] = self._point
        points[:, self.held], points[:, self.free] = hyper, latent
        return points

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self._whole.log_density(self.filled(hyper, latent))

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        value, gradient = self._whole.value_and_gradient(self.filled(hyper, latent))
        return value, gradient[:, self.free]

    def elements(self, hyper: Array, latent: Array) -> Array:
        """The terms that add up to the log density, shaped (points, elements)."""
        if hasattr(self._whole, "elements"):
            return self._whole.elements(self.filled(hyper, latent))
        return self.log_density(hyper, latent)[:, None]

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        """At each point, the gradient in the hyperparameters of the weighted elements' sum."""
        if weights is not None and weights.shape[1] > 1:
            return np.full((len(latent), self.outer.size), np.nan)
        slopes = self._whole.value_and_gradient(self.filled(hyper, latent))[1][:, self.held]
        return slopes if weights is None else slopes * weights


class Elementwise(Conditioned):
    """One made from the terms of the density, which shows how groups contribute to it.

    What depends on the hyperparameters alone, such as a Cholesky factor, is computed only once for
    all points, and is not differentiated for the latent values' sake.
    """

    def __init__(self, graphs: "_Graphs", *arguments: Any) -> None:
        super().__init__(*arguments)
        self._graphs, self._power = graphs, np.ones(1)

    @property
    def slope_cost(self) -> float:
        """A Gaussian process has a whole covariance matrix to differentiate for each point."""
        function = self._graphs.slopes
        return max(1.0, function.widest / self._graphs.ends[-1]) if function else np.inf

    @property
    def work(self) -> int:
        return self._graphs.value.work

    def _values(self, hyper: Array, latent: Array) -> list[Array]:
        values = self.outer.split(np.atleast_2d(hyper)) | self.inner.split(latent)
        return [values[name] for name in self._layout.shapes]

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return self._graphs.value(*self._values(hyper, latent), self._power, count=len(latent))[0]

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        value, gradient = self._graphs.gradient(
            *self._values(hyper, latent), self._power, count=len(latent)
        )
        return value, gradient

    def elements(self, hyper: Array, latent: Array) -> Array:
        return self._graphs.elements(*self._values(hyper, latent), count=len(latent))[0]

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        if (function := self._graphs.slopes) is None:
            return np.full((len(latent), self.outer.size), np.nan)
        weights = np.ones((1, self._graphs.ends[-1])) if weights is None else weights
        parts = np.split(weights, self._graphs.ends[:-1], axis=1)
        return function(*self._values(hyper, latent), *parts, count=len(latent))[0]

    def with_likelihood_power(self, power: float) -> "Elementwise":
        """The prior times a power of the likelihood."""
        twin = copy(self)
        twin._power = np.array([power])
        return twin


class _Graphs:
    """The functions behind `Elementwise`, each built when it is first needed."""

    def __init__(
        self,
        audited: Audited,
        pinned: Sequence[str],
        integrated: Sequence[str],
        backend: str | None,
    ) -> None:
        space, findings, self._backend = audited.space, audited.findings, backend
        self._inputs: Mapping[str, Any] = space.inputs
        self._pinned, self._integrated = pinned, integrated
        self._examples = [value[0] for value in space.layout.split(space.start).values()]
        named = [(name, term) for name, terms in findings.terms.items() for term in terms]
        self._terms = rewritten([term.astype("float64") for _, term in named], BEFORE_GRADIENT)
        self._power = pt.dscalar("power")
        self._total = pt.add(
            pt.zeros((), "float64"),
            *(
                term.sum() if name in findings.prior_terms else term.sum() * self._power
                for (name, _), term in zip(named, self._terms, strict=True)
            ),
        )

    def _function(self, outputs: list[Any], more: Mapping[Any, Any]) -> BatchedFunction:
        inputs, examples = [*self._inputs.values(), *more], [*self._examples, *more.values()]
        return BatchedFunction(inputs, outputs, examples, self._backend, tolerant=True)

    def _gradient(self, total: Any, names: Sequence[str]) -> Any:
        slopes = gradients(total, [self._inputs[name] for name in names])
        return pt.concatenate([pt.zeros(0), *(slope.ravel() for slope in slopes)])

    @cached_property
    def value(self) -> BatchedFunction:
        return self._function([self._total], {self._power: 1.0})

    @cached_property
    def gradient(self) -> BatchedFunction:
        outputs = [self._total, self._gradient(self._total, self._integrated)]
        return self._function(outputs, {self._power: 1.0})

    @cached_property
    def elements(self) -> BatchedFunction:
        return self._function([pt.concatenate([term.ravel() for term in self._terms])], {})

    @cached_property
    def ends(self) -> Any:
        sizes = self._function([term.size for term in self._terms], {})
        return np.cumsum(sizes(*(example[None] for example in self._examples)))

    @cached_property
    def slopes(self) -> BatchedFunction | None:
        """None if PyTensor has no derivative in some hyperparameter."""
        weights = {
            pt.tensor(shape=(int(n),), dtype="float64"): np.ones(n)
            for n in np.diff(self.ends, prepend=0)
        }
        total = pt.add(
            *((w * term.ravel()).sum() for w, term in zip(weights, self._terms, strict=True)), 0.0
        )
        try:
            return self._function([self._gradient(total, self._pinned)], weights)
        except NotImplementedError:
            return None


def conditioned(audited: Audited, pinned: Sequence[str], backend: str | None) -> Conditioned:
    """The hyperparameters are the coordinates of `pinned`, in that order."""
    integrated = [name for name in audited.layout.shapes if name not in pinned]
    arguments = (audited.layout, pinned, audited.start[0], integrated)
    if not (audited.discrete or audited.findings.circular):
        graphs = _Graphs(audited, pinned, integrated, backend)
        # The whole target takes differences where a black box has no gradient.
        with suppress(NotImplementedError, ModelError):
            joint = Elementwise(graphs, None, *arguments)
            if integrated:
                joint.value_and_gradient(audited.start[0, joint.held], joint.start[None])
            return joint
    return Conditioned(audited.target, *arguments)
