"""A layer of a triangular transport map: each child's location, scale and shape, given its parents.

It is a coupling layer whose conditioner is a regression on the few parents that the target's
sparsity names, in place of a neural network on all other coordinates.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.inference.flow.proposal import PullBack
from pmdecide.inference.flow.shape import Shape
from pmdecide.target import Array, Indices

# In place of a power of the level: the log cosh and the sech of the index.
HINGE, BUMP = -1, -2
# A level flattens beyond about this many standard deviations.
LEVEL_RANGE = 3.0


@dataclass(frozen=True)
class Family:
    """Coordinates that are modelled together, none of them a parent of another.

    `shared` parents belong to all children, the hyperparameters first. `local` is shaped
    (slots, children) and holds each child's own parents, or -1. Beyond its `limits`, shaped
    (2, shared, 1), a shared parent has no further effect. If `paired`, the products of the shared
    parents' levels follow them as further parents.
    """

    children: Indices
    shared: Indices
    local: Indices
    limits: Array | None = None
    paired: bool = False

    def __getitem__(self, part: slice) -> "Family":
        return replace(self, children=self.children[part], local=self.local[:, part])

    @property
    def parents(self) -> int:
        return len(self.shared) + len(self.local)

    def lines(self, power: int = 0) -> list["Term"]:
        """The terms of a straight line in all parents, times a power of the level."""
        slots = range(len(self.local))
        return [Term(power, None, len(self.shared) + 1), *(Term(power, slot, 1) for slot in slots)]


@dataclass(frozen=True)
class Term:
    """level**power * (a local parent, if any) * (a line in `width - 1` of the shared parents)."""

    power: int
    slot: int | None
    width: int


@dataclass(frozen=True)
class Parents:
    """The parents' values: `shared` under a row of ones, and `local` as (slots, children, points).

    A child's index is the one mix of its parents that sets its scale, and its level is the tanh of
    that. Shrinkage is a function of the scale, so most curvature is curvature in the level.
    """

    shared: Array
    local: Array
    index: Array | None

    @classmethod
    def read(cls, family: Family, state: Array, weights: Array | None = None) -> "Parents":
        shared = np.vstack([np.ones((1, state.shape[1])), state[family.shared]])
        if family.limits is not None:
            np.clip(shared[1:], *family.limits, out=shared[1:])
        if family.paired:
            first, second = np.triu_indices(len(family.shared))
            levels = np.tanh(shared[1:] / LEVEL_RANGE)
            shared = np.vstack([shared, levels[first] * levels[second]])
        local = np.where(family.local[..., None] >= 0, state[family.local], 0.0)
        if weights is None:
            return cls(shared, local, None)
        width = len(family.shared) + 1
        index = weights[:, :width] @ shared[:width]
        for weight, parent in zip(weights.T[width:], local, strict=True):
            index += weight[:, None] * parent
        return cls(shared, local, index)

    @cached_property
    def _powers(self) -> dict[int, Array | float]:
        return {0: 1.0} if self.index is None else {0: 1.0, 1: np.tanh(self.index)}

    def power(self, power: int) -> Array | float:
        if power not in self._powers:
            assert self.index is not None
            if power == HINGE:
                self._powers[power] = np.abs(self.index) - np.log1p(np.abs(self.power(1)))
            elif power == BUMP:
                self._powers[power] = np.exp(-self.power(HINGE))
            else:
                self._powers[power] = self.power(power - 1) * self.power(1)
        return self._powers[power]

    def multiplier(self, term: Term) -> Array | float:
        if term.slot is None:
            return self.power(term.power)
        return self.local[term.slot] * self.power(term.power)

    def line(self, coefficients: Array) -> Array:
        width = coefficients.shape[1]
        return coefficients if width == 1 else coefficients @ self.shared[:width]


@dataclass(frozen=True)
class Predictor:
    """A sum of terms, with coefficients shaped (children, width) for each."""

    terms: dict[Term, Array]

    def __call__(self, parents: Parents) -> Array:
        total = np.zeros(parents.local.shape[1:])
        for term, coefficients in self.terms.items():
            line = parents.line(coefficients)
            total += (
                line * parents.multiplier(term) if term.power or term.slot is not None else line
            )
        return total

    def add_gradient(self, parents: Parents, weight: Array, into: "_ParentGradient") -> None:
        for term, coefficients in self.terms.items():
            if term.width > 1:
                into.shared[: term.width] += coefficients.T @ (weight * parents.multiplier(term))
            if term.slot is None and not term.power:
                continue
            line = weight * parents.line(coefficients)
            if term.slot is not None:
                into.local[term.slot] += line * parents.power(term.power)
                line *= parents.local[term.slot]
            if term.power == HINGE:
                into.index += line * parents.power(1)
            elif term.power == BUMP:
                into.index -= line * parents.power(1) * parents.power(BUMP)
            elif term.power:
                into.level += line * (term.power * parents.power(term.power - 1))


@dataclass
class _ParentGradient:
    shared: Array
    local: Array
    level: Array
    index: Array


@dataclass(frozen=True)
class Conditional:
    """child = location(parents) + scale(parents) * shape(normal)."""

    family: Family
    index: Array | None
    location: Predictor
    log_scale: Predictor
    shape: Shape | None

    def forward(self, state: Array) -> tuple[Array, PullBack]:
        children = self.family.children
        parents = Parents.read(self.family, state, self.index)
        log_scale = self.log_scale(parents)
        scale, residual = np.exp(log_scale), state[children]
        slope: Array | float = 1.0
        curvature: Array | float = 0.0
        if self.shape:
            residual, slope, curvature = self.shape.forward(residual)
            log_scale += np.log(slope)
        residual *= scale
        state[children] = self.location(parents) + residual

        def pull_back(gradient: Array) -> None:
            own = gradient[children]
            gradient[children] = own * scale * slope + curvature / slope
            self._pass_to_parents(parents, own, own * residual + 1, gradient)

        return log_scale.sum(axis=0), pull_back

    def inverse(self, state: Array) -> Array:
        children = self.family.children
        parents = Parents.read(self.family, state, self.index)
        log_scale = self.log_scale(parents)
        residual = (state[children] - self.location(parents)) * np.exp(-log_scale)
        if self.shape:
            residual, slope = self.shape.inverse(residual)
            log_scale += np.log(slope)
        state[children] = residual
        return log_scale.sum(axis=0)

    def _pass_to_parents(
        self, parents: Parents, by_location: Array, by_log_scale: Array, gradient: Array
    ) -> None:
        shapes = parents.shared, parents.local, by_location, by_location
        found = _ParentGradient(*map(np.zeros_like, shapes))
        self.location.add_gradient(parents, by_location, found)
        self.log_scale.add_gradient(parents, by_log_scale, found)
        width = len(self.family.shared) + 1
        if self.index is not None:
            by_index = found.index + found.level * (1 - parents.power(2))
            found.shared[:width] += self.index[:, :width].T @ by_index
            found.local += self.index.T[width:, :, None] * by_index
        values, change = parents.shared[1:width], found.shared[1:width]
        if self.family.paired:
            levels = np.tanh(values / LEVEL_RANGE)
            by_pair = np.zeros((len(values), *values.shape))
            by_pair[np.triu_indices(len(values))] = found.shared[width:]
            by_level = ((by_pair + by_pair.swapaxes(0, 1)) * levels).sum(axis=1)
            change += by_level * (1 - levels**2) / LEVEL_RANGE
        if (limits := self.family.limits) is not None:
            change *= (limits[0] < values) & (values < limits[1])
        gradient[self.family.shared] += change
        for rows, change in zip(self.family.local, found.local, strict=True):
            np.add.at(gradient, rows[rows >= 0], change[rows >= 0])


def joined(family: Family, fits: list[Conditional]) -> Conditional:
    """One layer from those fitted, with the same terms, to consecutive children."""

    def stacked(predictors: list[Predictor]) -> Predictor:
        terms = predictors[0].terms
        return Predictor({t: np.vstack([p.terms[t] for p in predictors]) for t in terms})

    indices = [fit.index for fit in fits if fit.index is not None]
    shapes = [(fit.shape.values, fit.shape.slopes) for fit in fits if fit.shape]
    return Conditional(
        family,
        np.vstack(indices) if indices else None,
        stacked([fit.location for fit in fits]),
        stacked([fit.log_scale for fit in fits]),
        Shape(*map(np.vstack, zip(*shapes, strict=True))) if shapes else None,
    )
