"""A layer that gives each of many coordinates a location, scale and shape, given its parents."""

from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.target import Array, Indices
from pmdecide.numerics.transport.shape import Shape
from pmdecide.numerics.transport.stack import PullBack

# The index levels off beyond about this many standard deviations, so that its powers stay bounded.
INDEX_RANGE = 3.0


@dataclass(frozen=True)
class Family:
    """Coordinates that are modelled together, none of them a parent of another.

    `shared` parents belong to all children, the hyperparameters first. `local` is shaped
    (slots, children) and holds each child's own parents, or -1.
    """

    children: Indices
    shared: Indices
    local: Indices


@dataclass(frozen=True)
class Term:
    """index**power * (a local parent, if any) * (a line in the first `width - 1` shared parents)."""

    power: int
    slot: int | None
    width: int


@dataclass(frozen=True)
class Parents:
    """The parents' values: `shared` under a row of ones, and `local` as (slots, children, points).

    `powers` are those of the index: for each child, the one mix of its parents that sets its
    scale. Shrinkage is a function of that scale, so most curvature is curvature in the index.
    """

    shared: Array
    local: Array
    powers: tuple[Array | float, ...]

    @classmethod
    def read(cls, family: Family, state: Array, index: Array | None = None) -> "Parents":
        shared = np.vstack([np.ones((1, state.shape[1])), state[family.shared]])
        local = np.where(family.local[..., None] >= 0, state[family.local], 0.0)
        if index is None:
            return cls(shared, local, (1.0,))
        line = index[:, : len(shared)] @ shared
        for weight, parent in zip(index.T[len(shared) :], local, strict=True):
            line += weight[:, None] * parent
        level = np.tanh(line / INDEX_RANGE)
        square = level * level
        return cls(shared, local, (1.0, level, square, square * level))

    def multiplier(self, term: Term) -> Array | float:
        if term.slot is None:
            return self.powers[term.power]
        return self.local[term.slot] * self.powers[term.power]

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
            total += parents.line(coefficients) * parents.multiplier(term)
        return total

    def add_gradient(self, parents: Parents, weight: Array, into: "_ParentGradient") -> None:
        for term, coefficients in self.terms.items():
            if term.width > 1:
                into.shared[: term.width] += coefficients.T @ (weight * parents.multiplier(term))
            if term.slot is None and not term.power:
                continue
            line = weight * parents.line(coefficients)
            if term.slot is not None:
                into.local[term.slot] += line * parents.powers[term.power]
                line *= parents.local[term.slot]
            if term.power:
                into.index += line * (term.power * parents.powers[term.power - 1])


@dataclass
class _ParentGradient:
    shared: Array
    local: Array
    index: Array


@dataclass(frozen=True)
class Conditional:
    """child = location(parents) + scale(parents) * shape(normal)."""

    family: Family
    index: Array
    location: Predictor
    log_scale: Predictor
    shape: Shape

    def forward(self, state: Array) -> tuple[Array, PullBack]:
        children = self.family.children
        parents = Parents.read(self.family, state, self.index)
        log_scale = self.log_scale(parents)
        scale = np.exp(log_scale)
        residual, slope, bend = self.shape.forward(state[children])
        residual *= scale
        state[children] = self.location(parents) + residual

        def pull_back(gradient: Array) -> None:
            own = gradient[children]
            gradient[children] = own * scale * slope + bend / slope
            self._pass_to_parents(parents, own, own * residual + 1, gradient)

        return (log_scale + np.log(slope)).sum(axis=0), pull_back

    def inverse(self, state: Array) -> Array:
        children = self.family.children
        parents = Parents.read(self.family, state, self.index)
        log_scale = self.log_scale(parents)
        residual = (state[children] - self.location(parents)) * np.exp(-log_scale)
        state[children], slope = self.shape.inverse(residual)
        return (log_scale + np.log(slope)).sum(axis=0)

    def _pass_to_parents(
        self, parents: Parents, by_location: Array, by_log_scale: Array, gradient: Array
    ) -> None:
        found = _ParentGradient(*map(np.zeros_like, (parents.shared, parents.local, by_location)))
        self.location.add_gradient(parents, by_location, found)
        self.log_scale.add_gradient(parents, by_log_scale, found)
        by_line = found.index * (1 - parents.powers[2]) / INDEX_RANGE
        width = len(parents.shared)
        gradient[self.family.shared] += (found.shared + self.index[:, :width].T @ by_line)[1:]
        for slot, rows in enumerate(self.family.local):
            change = found.local[slot] + self.index[:, width + slot, None] * by_line
            np.add.at(gradient, rows[rows >= 0], change[rows >= 0])
