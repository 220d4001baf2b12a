"""What empirical Bayes knows of a model: a density of latent values, given hyperparameters."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from pmdecide import wording
from pmdecide.numerics.target import Array, Indices, Mask


class Joint(Protocol):
    """log p(data, latent | hyper). `latent` is shaped (points, size).

    `hyper` is one vector for all the points, or has a row for each.

    Attributes
    ----------
    start
        One point of the latent values.
    logarithmic
        The hyperparameters that have no units, such as logs, so that a step of 1 is a large one.
    blocks, names
        As for a `Target`, of the latent values.
    labels
        The name of each hyperparameter, for messages.
    slope_cost
        About how many times dearer a point is in `slopes` than in `value_and_gradient`.
    work
        As for a `Target`.
    """

    start: Array
    logarithmic: Mask
    blocks: Indices
    names: Sequence[str]
    labels: Sequence[str]

    @property
    def slope_cost(self) -> float: ...

    @property
    def work(self) -> int: ...

    def log_density(self, hyper: Array, latent: Array) -> Array: ...

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        """The gradient is in the latent values."""

    def elements(self, hyper: Array, latent: Array) -> Array:
        """The terms that add up to the log density, shaped (points, elements)."""

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        """At each point, the gradient in the hyperparameters of the weighted elements' sum.

        It is NaN if there is no such gradient to be had."""


def listed(joint: Joint, coordinates: Iterable[int] | None = None) -> str:
    """The names of some hyperparameters, or of all, for a message."""
    chosen = joint.labels if coordinates is None else [joint.labels[j] for j in coordinates]
    return wording.listed(dict.fromkeys(chosen))


class Wrapper:
    """The attributes of a `Joint` that is made from another."""

    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        self.start, self.blocks, self.names = joint.start, joint.blocks, joint.names
        self.labels, self.logarithmic = joint.labels, joint.logarithmic

    @property
    def slope_cost(self) -> float:
        return self._joint.slope_cost

    @property
    def work(self) -> int:
        return self._joint.work
