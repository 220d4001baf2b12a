"""The set of points that a search may choose from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.target import Array

TOLERANCE = 1e-9
DUST = (1e-6, 1e-9, 1e-12)
"""Shares of its range by which a search may fall short of a bound, in the order to try them."""


@dataclass(frozen=True)
class Constraint:
    """Slacks that must be at least zero, or exactly zero. Booleans say allowed or not."""

    name: str
    slack: Callable[[Array], np.ndarray]
    equality: bool = False


@dataclass(frozen=True, eq=False)
class Region:
    """A box, with an optional limit on the sum of the coordinates and other constraints."""

    lower: Array
    upper: Array
    integer: bool = False
    total: float | None = None
    total_is_exact: bool = False
    constraints: Sequence[Constraint] = ()

    @property
    def size(self) -> int:
        return len(self.lower)

    @property
    def is_coupled(self) -> bool:
        return self.total is not None or bool(self.constraints)

    @property
    def all_constraints(self) -> list[Constraint]:
        """The constraints, with the total first."""
        if (total := self.total) is None:
            return list(self.constraints)
        name = "total" if self.total_is_exact else "max_total"
        on_sum = Constraint(name, lambda x: np.array([total - x.sum()]), self.total_is_exact)
        return [on_sum, *self.constraints]

    def clip(self, points: Array) -> Array:
        return np.clip(np.round(points) if self.integer else points, self.lower, self.upper)

    def broken(self, point: Array) -> str | None:
        """The name of a bound or constraint that `point` breaks by more than rounding."""
        if not np.allclose(point, self.clip(point), rtol=1e-12, atol=0):
            return "the bounds or whole numbers" if self.integer else "the bounds"
        for constraint in self.all_constraints:
            slack = constraint.slack(point)
            if slack.dtype == bool:
                if not slack.all():
                    return constraint.name
                continue
            excess = np.abs(slack) if constraint.equality else -slack
            if (excess > 0).any() and (excess > self._rounding(constraint, point, slack)).any():
                return constraint.name
        return None

    def _rounding(self, constraint: Constraint, point: Array, slack: Array) -> Array:
        """How far the slack moves when the point moves by the tolerance, whatever its units."""
        if self.integer:
            return np.full(len(slack), 1e-12 * np.abs(point).sum())
        signs = np.where(np.arange(self.size) % 2, 1, -1)
        step = TOLERANCE * np.abs(point).max()
        nearby = (self.clip(point + step * way) for way in (1, -1, signs, -signs))
        return np.max([np.abs(constraint.slack(near) - slack) for near in nearby], axis=0)

    def allows(self, points: Array) -> np.ndarray:
        return np.array([self.broken(point) is None for point in points], dtype=bool)

    def spread(self, point: Array) -> Array:
        """The nearest point to `point` that keeps to the bounds and the total."""
        point = self.clip(point)
        if self.total is None or (not self.total_is_exact and point.sum() <= self.total):
            return point
        for _ in range(self.size + 1):
            gap = self.total - point.sum()
            free = np.flatnonzero(point < self.upper if gap > 0 else point > self.lower)
            if not gap or not len(free):
                break
            share = np.full(len(free), gap / len(free))
            if self.integer:
                share = np.diff(np.round(np.linspace(0, gap, len(free) + 1)))
            point[free] += share
            point = self.clip(point)
        return point

    def onto_bounds(self, point: Array, reach: Array) -> Array:
        """Coordinates within `reach` of a bound go on it. The freest one keeps a total met."""
        moved = np.where(point - self.lower <= reach, self.lower, point)
        moved = np.where(
            self.upper - moved <= np.minimum(reach, moved - self.lower), self.upper, moved
        )
        room = np.minimum(moved - self.lower, self.upper - moved)
        if self.total is not None and (
            self.total_is_exact or self.total - point.sum() <= reach.max()
        ):
            moved[room.argmax()] += (self.total - moved.sum()) * (room.max() > 0)
        return point if self.integer else self.clip(moved)

    def centre(self) -> Array:
        """A point well inside the bounds that keeps to the total."""
        with np.errstate(invalid="ignore"):
            middle = (self.lower + self.upper) / 2
        inside = np.clip(0.0, self.lower + 1, self.upper - 1)
        return self.spread(np.where(np.isfinite(middle), middle, inside))
