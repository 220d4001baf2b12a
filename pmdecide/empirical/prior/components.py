"""The components of a mixture prior, and what a likelihood must offer to be mixed over them.

Every continuous component is made of pieces whose log density is a quadratic on an interval. So
one integral serves normal, Laplace and uniform components, whole or cut to a variable's range.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import erf

from pmdecide.target import Array, Indices

Kind = Literal["point", "normal", "laplace", "uniform"]


@dataclass(frozen=True)
class Piece:
    """exp(log_height - slope t - precision t² / 2), t = value - origin, from `lower` to `upper`."""

    origin: float
    lower: float
    upper: float
    log_height: float
    slope: float = 0.0
    precision: float = 0.0

    def log_density(self, values: Array) -> Array:
        """As if it had no ends."""
        t = values - self.origin
        return self.log_height - t * (self.slope + self.precision / 2 * t)

    def sides(self) -> list["Piece"]:
        """Cut at the origin, so that each part has one sign."""
        if not self.lower < self.origin < self.upper:
            return [self]
        return [replace(self, upper=self.origin), replace(self, lower=self.origin)]


@dataclass(frozen=True)
class Component:
    """A distribution on the range from `lower` to `upper`, outside which its density is cut off."""

    kind: Kind
    location: float
    scale: float
    lower: float
    upper: float

    @classmethod
    def point(cls, at: float) -> "Component":
        return cls("point", at, 0.0, at, at)

    @property
    def pieces(self) -> list[Piece]:
        """None for a point."""
        at, lower, upper = self.location, self.lower, self.upper
        if self.kind == "point":
            return []
        if self.kind == "uniform":
            return [Piece(at, lower, upper, -np.log(upper - lower))]
        reach = np.array([at - lower, upper - at]) / self.scale
        if self.kind == "normal":
            mass = self.scale * np.sqrt(np.pi / 2) * erf(reach / np.sqrt(2)).sum()
            return [Piece(at, lower, upper, -np.log(mass), precision=self.scale**-2)]
        height, rate = -np.log(-self.scale * np.expm1(-reach).sum()), 1 / self.scale
        both = Piece(at, lower, at, height, -rate), Piece(at, at, upper, height, rate)
        return [piece for piece in both if piece.lower < piece.upper]

    def density(self, values: Array) -> Array:
        """Of the continuous part."""
        found = np.zeros(len(values))
        for piece in self.pieces:
            inside = (piece.lower <= values) & (values <= piece.upper)
            found[inside] = np.exp(piece.log_density(values[inside]))
        return found


@dataclass(frozen=True)
class Mixture:
    """A prior. Effects are null where they equal `mode`, and have the sign of their side of it."""

    mode: float
    components: tuple[Component, ...]
    weights: Array

    @property
    def spike(self) -> float:
        """The probability of being exactly null."""
        return float(self.weights @ [c == Component.point(self.mode) for c in self.components])

    @property
    def atoms(self) -> list[tuple[float, float]]:
        """Each point, and its weight."""
        pairs = zip(self.components, self.weights, strict=True)
        return [(c.location, weight) for c, weight in pairs if c.kind == "point"]

    @property
    def pieces(self) -> list[Piece]:
        """Each of one sign, with its component's weight in its height."""
        return [
            replace(side, log_height=side.log_height + np.log(weight))
            for component, weight in zip(self.components, self.weights, strict=True)
            for piece in component.pieces
            for side in piece.sides()
        ]

    def density(self, values: Array) -> Array:
        return self.weights @ np.array([c.density(values) for c in self.components])


class Integrals(ABC):
    """The integrals of each distinct likelihood against a piece."""

    @abstractmethod
    def log_mass(self, piece: Piece) -> Array:
        """The log of the integral."""

    @abstractmethod
    def moments(self, piece: Piece) -> tuple[Array, Array, Array]:
        """The same, and the mean and variance of the normalised product."""

    @abstractmethod
    def quantiles(self, piece: Piece, rows: Indices, levels: Array) -> Array:
        """For ascending `rows`, values that follow the product if `levels` are uniform."""

    def error(self, prior: Mixture, log_marginal: Array) -> float:
        """An upper estimate of the largest relative error in an element's marginal likelihood."""
        return 0.0


@dataclass(frozen=True, kw_only=True)
class Likelihoods(ABC):
    """The distinct likelihoods among the elements, each in a row of its own.

    Attributes
    ----------
    rows, counts
        The row of each element, and how many elements each row stands for.
    lower, upper
        The range of the variable.
    raw
        Where each is highest. It is infinite if it levels off, and NaN if it is flat.
    peak
        The same, but finite: where it has levelled off, or any value if it is flat.
    centre, width
        Where it starts to fall, and about how fast: for a normal likelihood, the estimate and its
        standard error. Both are NaN if it is flat.
    """

    rows: Indices
    counts: Array
    lower: float
    upper: float
    raw: Array
    peak: Array
    centre: Array
    width: Array

    @abstractmethod
    def at(self, value: float) -> Array:
        """Each log likelihood."""

    @abstractmethod
    def integrals(
        self, mode: float, narrowest: float, widest: float, slab: Component | None = None
    ) -> Integrals:
        """For components about `mode` with scales in this range, and above all for `slab`."""
