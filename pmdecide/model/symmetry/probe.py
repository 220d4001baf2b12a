"""A finite symmetry of a posterior, and the questions to its density that confirm one.

The data must be blind to a symmetry's moves. The priors of what moves may tell its images apart.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmdecide.caching import cached_property
from pmdecide.model.audit.audited import Audited
from pmdecide.model.audit.section import Section
from pmdecide.model.graph.rewriting import gradients
from pmdecide.model.space import SpaceFunction
from pmdecide.model.symmetry.components import Variable, candidates
from pmdecide.target import Array, Indices, Target

Cell = Callable[[Array], Indices]
"""For each point, the move that brings it into a region that holds one of each point's images."""

# Chains cross a dip in the log density that is shallower than this.
LEAST_BARRIER = 2.0
# Enough draws to place a cell about a mode.
FITTED_DRAWS = 200
# The draws at which densities, and gradients, are compared. A symmetry holds at every point, so a
# few show it.
_POINTS, _SLOPES = 8, 3
# As a share of its size at the draws, a slope below this is zero. Differences leave that much.
_FLAT = 1e-4
# Weights that don't quite add up to 1 keep this many times more.
_SILENT = 100


class Symmetry(ABC):
    """A group of moves that keep volume, and that the data don't notice. A move is a row.

    Attributes
    ----------
    names, columns
        The variables and the coordinates that move.
    identity
        The move that changes nothing.
    log_size
        The log of the number of moves.
    note, excess
        That all images count, and why they can't if they are too many and unequal.
    exact
        False if the variables' own priors tell the images apart.
    """

    names: list[str]
    columns: Indices
    identity: Indices
    log_size: float
    note: str
    excess: str
    exact = False

    @abstractmethod
    def moved(self, points: Array, moves: Indices) -> Array:
        """Each point after its own move. One move serves for all points."""

    @abstractmethod
    def pulled_back(self, points: Array, gradients: Array, moves: Indices) -> Array:
        """From gradients at the moved points to gradients at the points."""

    @abstractmethod
    def generators(self) -> Indices:
        """A few moves from which all can be made."""

    @abstractmethod
    def neighbours(self) -> Indices:
        """The smallest moves."""

    @abstractmethod
    def every(self) -> Indices | None:
        """All moves with the identity first, or None if they are too many."""

    @abstractmethod
    def random(self, count: int, rng: np.random.Generator) -> Indices: ...

    def scattered(self, points: Array, rng: np.random.Generator) -> Array:
        """Each point after a random move."""
        return self.moved(points, self.random(len(points), rng))

    @abstractmethod
    def cell(self, points: Array, later: Sequence["Symmetry"]) -> Cell:
        """A region about one mode of the draws, which the `later` symmetries map onto itself."""


class Movable:
    """Those that are integrated over and not held in order, but for lone positive numbers.

    Attributes
    ----------
    slots
        The places in them that could hold components.
    columns
        Their coordinates.
    """

    def __init__(self, audited: Audited) -> None:
        layout, model, found = audited.layout, audited.space.model, {}
        for name, columns in layout.split(np.arange(layout.size)[None]).items():
            images = audited.images(name)
            if name not in audited.pinned and "ordered" not in images and columns.size:
                image = (images[0] or "unknown") if images else "real"
                found[name] = Variable(columns[0, ...], image, type(model[name].owner.op).__name__)
        self.slots = candidates(found)
        slotted = {name for slots in self.slots for name in slots.names}
        self.variables = {n: v for n, v in found.items() if n in slotted or v.image != "positive"}
        self.columns, self._space = audited.columns(self.variables), audited.space
        self._terms = [audited.findings.terms[name][0].sum() for name in self.variables]

    @cached_property
    def values(self) -> SpaceFunction:
        return self._space.function(self._terms)

    @cached_property
    def slopes(self) -> SpaceFunction:
        """Of each term in its own variable, joined in the order of `columns`."""
        inputs = [self._space.inputs[name] for name in self.variables]
        joined = pt.concatenate([*map(_slope, self._terms, inputs)])
        return self._space.function([joined])


def _slope(term: Any, variable: Any) -> Any:
    try:
        return gradients(term, [variable])[0].ravel()
    except NotImplementedError:
        return pt.zeros(variable.type.shape).ravel()


def _own_slopes(audited: Audited, points: Array) -> Array:
    """The slopes of the movable variables' own priors, and zero in other coordinates."""
    movable, section, own = audited.built(Movable), audited.target, np.zeros(points.shape)
    if isinstance(section, Section):
        columns = section.free[movable.columns]
        if np.isin(columns, section.original.built(Movable).columns).all():
            slopes = _own_slopes(section.original, section.filled(points))
            own[:, movable.columns] = slopes[:, columns]
            return own
    own[:, movable.columns] = movable.slopes(audited.in_space(points))[0]
    return own


def thinned(points: Array, count: int) -> Array:
    return points[:: -(-len(points) // count)]


class Probe:
    """`target` about its `draws`, with or without the own priors of the variables in question."""

    def __init__(self, audited: Audited, target: Target, draws: Array) -> None:
        self.audited, self.target, self.draws = audited, target, draws
        self.points = thinned(draws, _POINTS)
        self._own = audited.built(Movable)
        self.variables, self.slots = self._own.variables, self._own.slots

    def names_of(self, columns: Indices) -> list[str]:
        return [self.target.names[block] for block in np.unique(self.target.blocks[columns])]

    def slopes(self, points: Array, *, tied: bool = False) -> Array:
        """The gradient without each variable's own prior. NaN where the density is zero.

        If `tied`, a coordinate that only its own prior reads keeps that, as a link to the others.
        """
        total, own = self._slopes(points)
        return total - own * (self.is_read | (not tied))

    def silent(self, slopes: Array) -> list[str]:
        """The variables that lose their slope here, as weights do where components coincide."""
        read = {n: v.columns[self.is_read[v.columns]] for n, v in self.variables.items()}
        return [
            name
            for name, columns in read.items()
            if len(columns) and np.abs(slopes[columns]).max() <= _SILENT * self.flat[columns].max()
        ]

    @cached_property
    def is_read(self) -> Any:
        total, own = self._at_draws
        return (np.abs(total - own) > 1e-9 * np.abs(own)).any(axis=0)

    @cached_property
    def flat(self) -> Array:
        """For each coordinate, the largest of `slopes` that counts as zero."""
        total, own = self._at_draws
        return _FLAT * np.abs(np.where(self.is_read, total - own, total)).mean(axis=0)

    @cached_property
    def _at_draws(self) -> tuple[Array, Array]:
        total, own = self._slopes(thinned(self.points, _SLOPES))
        return np.nan_to_num(total), np.nan_to_num(own)

    def _slopes(self, points: Array) -> tuple[Array, Array]:
        value, total = self.target.value_and_gradient(points)
        own = _own_slopes(self.audited, points)
        is_finite = np.isfinite(value)[:, None] & np.isfinite(total) & np.isfinite(own)
        return np.where(is_finite, total, np.nan), own

    @cached_property
    def _levels(self) -> tuple[Array, dict[str, Array]]:
        return self.target.log_density(self.points), self._priors(self.points)

    @property
    def tolerance(self) -> float:
        return 1e-6 + 1e-11 * float(np.abs(np.nan_to_num(self._levels[0], neginf=0)).max())

    def _priors(self, points: Array) -> dict[str, Array]:
        values = self._own.values(self.audited.in_space(points))
        return dict(zip(self.variables, values, strict=True))

    def changes(self, images: Array, names: Sequence[Collection[str]]) -> tuple[Array, Array]:
        """From the first few points to their images, which are shaped (moves, points, size).

        The change in all terms, and in all but the priors of the variables that each move names.
        """
        moves, count, size = images.shape
        flat, (level, own) = images.reshape(-1, size), self._levels
        with np.errstate(invalid="ignore"):
            whole = self.target.log_density(flat).reshape(moves, count) - level[:count]
            rest = whole.copy()
            for name, values in self._priors(flat).items():
                rows = np.array([name in each for each in names], bool)
                rest[rows] -= values.reshape(moves, count)[rows] - own[name][:count]
        return whole, rest

    def confirms(self, symmetry: Symmetry) -> bool:
        """Whether the data are blind to its moves. It is marked `exact` if the priors are too."""
        for count in (1, _POINTS):
            images = [symmetry.moved(self.points[:count], m[None]) for m in symmetry.generators()]
            whole, rest = self.changes(np.stack(images), [symmetry.names] * len(images))
            if not (np.abs(rest) < self.tolerance).all():
                return False
        symmetry.exact = bool((np.abs(whole) < self.tolerance).all())
        return True

    def has_barrier(self, images: Array, names: Collection[str]) -> bool:
        """Whether the fit typically falls midway between a draw and the farthest of its images."""
        rest = self.changes((self.points + images) / 2, [names] * len(images))[1]
        lowest = np.where(np.isnan(rest), -np.inf, rest).min(axis=0)
        return bool(np.median(lowest) < -LEAST_BARRIER)
