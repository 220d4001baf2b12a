"""What folding needs to know of a finite symmetry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from pmdecide.numerics.target import Array, Indices

Cell = Callable[[Array], Indices]
"""For each point, the move that brings it into a region that holds one of each point's images."""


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
    is_near
        True if the data tell them apart too, though only a little.
    """

    names: list[str]
    columns: Indices
    identity: Indices
    log_size: float
    note: str
    excess: str
    exact = False
    is_near = False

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

    @abstractmethod
    def cell(self, points: Array, later: Sequence["Symmetry"]) -> Cell:
        """A region about one mode of the draws, which the `later` symmetries map onto itself."""
