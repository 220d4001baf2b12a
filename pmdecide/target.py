"""What the algorithms know of a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
Advance = Callable[[str, float], None]
"""Takes the name of the current stage, and the share of the whole job that is done."""

# About half a second of one core.
SPARE_WORK = 5e8


class Target(Protocol):
    """An unnormalised density on real vectors. Points are shaped (points, size)."""

    @property
    def blocks(self) -> Indices:
        """A label for each coordinate. The elements of one variable share a label."""

    @property
    def names(self) -> Sequence[str]:
        """The name of each label's variable, for messages."""

    def log_density(self, points: Array) -> Array:
        """-inf outside the support. NaN means that the point could not be evaluated."""

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]: ...


is_scouting = ContextVar("is_scouting", default=False)


@contextmanager
def scouting() -> Iterator[None]:
    """For evaluations that only steer a search, at points so wild that rounding may swamp them.

    Two right evaluators disagree there, so a target makes no checks of its own arithmetic.
    """
    token = is_scouting.set(True)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        is_scouting.reset(token)


def work_of(target: Target) -> int:
    """The array elements that one evaluation passes over, if the target states its `work`.

    Unlike a clock, this gives the same result on every run.
    """
    return max(getattr(target, "work", 1), 1)


def affordable(target: Target, fewest: int, most: int) -> int:
    """How many evaluations to spend on precision that was not asked for."""
    return int(np.clip(SPARE_WORK / work_of(target), fewest, most))
