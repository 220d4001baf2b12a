"""Descend to a local minimum within a feasible region, in units that the problem itself sets.

SLSQP stops at once, and reports success, when the loss or the action is in small or large units.
So each coordinate is scaled by its curvature, and each constraint by its slope.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from pmdecide.optimize.polynomial import Function, Polynomial, is_linear
from pmdecide.target import Array

TOLERANCE = 1e-9
"""The share of its size by which a point may miss a constraint, as one that was typed does."""

RESTORING_STEPS = 24
"""Broyden's method takes a handful where it converges at all."""

WIDE = 1e4
"""Times the size of an action. A bound further off stands for none, and says nothing of scale."""

EPSILON = float(np.finfo(float).eps)

FOCUS = 100
"""Times the spread of the sections' optima. A coarse descent in such units still sees it."""

ZOOM, MOST_ZOOMS = 100.0, 10
"""Each look for that spread is at most this much closer than the last. In all they span a float."""

DUST = (1e-6, 1e-9, 1e-12)
"""Shares of its range by which a search may fall short of a bound, in the order to try them."""


@dataclass(frozen=True)
class Constraint:
    """Slacks that must be at least zero, or exactly zero. Booleans say allowed or not.

    Attributes
    ----------
    many
        What a search uses in place of `slack`: a function of many points, perhaps a polynomial.
    is_smoothed
        Whether that only comes near it.
    is_stepped
        Whether it is flat between jumps, as a cost of whole packs is, and so has no slope.
    stated
        The user's own function of the labelled action, unless it was a matrix.
    names
        Of its rows at a point, if it may have several.
    """

    name: str
    slack: Callable[[Array], np.ndarray]
    equality: bool = False
    many: Function | None = None
    is_smoothed: bool = False
    is_stepped: bool = False
    stated: Callable[..., object] | None = None
    names: Callable[[Array], Sequence[str]] | None = None

    def row_names(self, point: Array) -> Sequence[str]:
        return [self.name] if self.names is None else self.names(point)

    def at(self, points: Array) -> Array:
        """Shaped (count, row). True and False are a half above and below zero."""
        if self.many is not None:
            return self.many(points)
        found = np.array([self.slack(point) for point in points])
        return found - 0.5 if found.dtype == bool else found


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
        room = Polynomial(np.zeros(self.size), np.array([total]), -np.ones((self.size, 1)))
        on_sum = Constraint(name, lambda x: np.array([total - x.sum()]), self.total_is_exact, room)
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

    def finite_around(self, seen: Array) -> tuple[Array, Array]:
        """The bounds, with each open side closed well beyond some points."""
        reach = np.maximum(np.ptp(seen, axis=0), np.abs(seen).max(axis=0))
        reach = np.where(reach > 0, reach, 1.0)
        low = np.where(np.isfinite(self.lower), self.lower, seen.min(axis=0) - reach)
        return low, np.where(np.isfinite(self.upper), self.upper, seen.max(axis=0) + reach)

    def extent(self, size: Array | float) -> Array:
        """Each range, as far as it matters to actions of this size, or of size 1 if larger."""
        return np.minimum(self.upper - self.lower, WIDE * np.maximum(size, 1.0))

    def centre(self) -> Array:
        """A point well inside the bounds that keeps to the total."""
        with np.errstate(invalid="ignore"):
            middle = (self.lower + self.upper) / 2
        inside = np.clip(0.0, self.lower + 1, self.upper - 1)
        return self.spread(np.where(np.isfinite(middle), middle, inside))


@dataclass(frozen=True)
class Cost:
    """A function of points shaped (count, size).

    `changes(point, targets)` says how it changes when each coordinate alone moves to its target,
    for targets shaped (count, size). That may be much cheaper than one point for each.
    """

    at: Callable[[Array], Array]
    changes: Callable[[Array, Array], Array]

    def __call__(self, point: Array) -> float:
        return float(self.at(point[None])[0])


def one_by_one(at: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    """`changes` for a function about whose structure nothing is known."""

    def changes(point: Array, targets: Array) -> Array:
        rows, columns = np.nonzero(targets != point)
        points = np.tile(point, (len(rows) + 1, 1))
        points[np.arange(len(rows)), columns] = targets[rows, columns]
        values = at(points)
        found = np.zeros((*targets.shape, *values.shape[1:]))
        with np.errstate(invalid="ignore"):
            found[rows, columns] = values[:-1] - values[-1]
        return found

    return changes


class Slacks:
    """All the constraints as one vector. `shift` is added, to ease them or mend a smoothing."""

    def __init__(self, region: Region, width: Array) -> None:
        self._region, self._constraints = region, region.all_constraints
        origin, constraints = region.centre(), self._constraints
        first = [c.slack(origin) for c in constraints]
        self.owner = np.repeat(np.arange(len(first)), [len(s) for s in first])
        self.is_equality = np.array([constraints[i].equality for i in self.owner], bool)
        self.is_switch = np.array([first[i].dtype == bool for i in self.owner], bool)
        self.is_smoothed = np.array([constraints[i].is_smoothed for i in self.owner], bool)
        self.is_stepped = np.array([constraints[i].is_stepped for i in self.owner], bool)
        self.has_slope = ~self.is_switch & ~self.is_stepped
        self.shift = np.zeros(len(self.owner))
        self.is_linear = all(is_linear(c.many) for c in constraints)
        self._recent_at = origin
        if self.is_linear:
            slopes = [c.many.slope for c in constraints]  # type: ignore[union-attr]
            self._recent = np.hstack([np.empty((region.size, 0)), *slopes]).T
        self.slopes(origin, np.maximum(np.round(width / 8), 1) if region.integer else width / 8)

    def at(self, points: Array) -> Array:
        """Shaped (count, constraint)."""
        each = [c.at(points) for c in self._constraints]
        return np.concatenate([np.empty((len(points), 0)), *each], axis=1) + self.shift

    def __call__(self, point: Array) -> Array:
        return self.at(point[None])[0]

    def unsmoothed(self, point: Array) -> Array:
        return np.concatenate([[], *(c.slack(point) for c in self._constraints)])

    def changes(self, point: Array, targets: Array) -> Array:
        """Shaped (count, size, constraint)."""
        if self.is_linear:
            return (targets - point)[..., None] * self._recent.T
        return one_by_one(self.at)(point, targets)

    def slopes(self, point: Array, steps: Array) -> Array:
        """Shaped (constraint, size)."""
        if not self.is_linear:
            targets = inward(self._region, point, steps)
            moved = np.where(targets != point, targets - point, 1.0)
            self._recent = (self.changes(point, targets[None])[0] / moved[:, None]).T
            self._recent_at = point
        return self._recent

    def allow(self, points: Array) -> np.ndarray:
        return self._hold(self.at(points), points) if len(points) else np.zeros(0, bool)

    def _hold(self, slack: Array, points: Array) -> np.ndarray:
        rounding = 1e-12 * np.abs(points) @ np.nan_to_num(np.abs(self._recent), posinf=0).T
        rounding = np.where(self.is_switch, 0, rounding)
        return (np.where(self.is_equality, np.abs(slack), -slack) <= rounding).all(axis=-1)

    def restored(self, point: Array, scale: Array, held: np.ndarray | None = None) -> Array | None:
        """A feasible point near `point`, by Broyden's method on the broken constraints.

        Those that are `held` are brought to zero from either side.
        """
        region, is_equality = (
            self._region,
            self.is_equality if held is None else self.is_equality | held,
        )
        point, held, before, stalls = region.clip(point), is_equality.copy(), np.inf, 0
        slack, slopes = self(point), self._recent
        for turn in range(RESTORING_STEPS):
            if self._hold(np.where(is_equality, -np.abs(slack), slack), point):
                return point
            held |= slack < 0
            if region.integer or not np.isfinite(slack).all() or (held & ~self.has_slope).any():
                break
            size = np.abs(slack[held]).max()
            if (stalls := stalls + (size > 0.9 * before)) > 2:
                break
            if size > before / 3 or (not turn and self._is_far(point)):
                slopes = self.slopes(point, 1e-7 * np.where(scale > 0, scale, scale.max()))
            if (moved := _projected(region, point, slopes[held], -slack[held], scale)) is None:
                break
            step, last, slack, point, before = moved - point, slack, self(moved), moved, size
            along = step / np.where(scale > 0, scale, 1.0) ** 2
            if not self.is_linear and step @ along > 0 and np.isfinite(slack).all():
                slopes = slopes + np.outer(slack - last - slopes @ step, along / (step @ along))
        return None

    def _is_far(self, point: Array) -> bool:
        return bool(np.abs(point - self._recent_at).max() > 0.01 * np.abs(point).max())


def _projected(
    region: Region, point: Array, slopes: Array, wanted: Array, scale: Array
) -> Array | None:
    """The least move that changes linear functions as `wanted`. A coordinate stops at its bound."""
    lengths = np.linalg.norm(slopes * scale, axis=1)
    if not np.isfinite(lengths).all() or not lengths.all():
        return None
    moved = point
    while scale.any():
        left = (wanted - slopes @ (moved - point)) / lengths
        aim = (
            moved + scale * np.linalg.lstsq(slopes * scale / lengths[:, None], left, rcond=1e-10)[0]
        )
        if ((clipped := region.clip(aim)) == aim).all():
            return aim
        moved, scale = np.where(clipped == aim, moved, clipped), scale * (clipped == aim)
    return moved


def inward(region: Region, point: Array, steps: Array) -> Array:
    """Each coordinate a step up, or down where there is more room for it."""
    up, down = region.clip(point + steps), region.clip(point - steps)
    return np.where(up - point >= 0.99 * (point - down), up, down)


def quadratic(cost: Cost, region: Region, point: Array, steps: Array) -> tuple[Array, Array]:
    """Each coordinate's slope and curvature, from two points that keep to the bounds."""
    steps = np.minimum(steps, (region.upper - region.lower) / 4)
    first = inward(region, point, steps) - point
    second = np.where(region.clip(point - first) == point - first, -first, 2 * first)
    rises = cost.changes(point, point + np.stack([first, second]))
    with np.errstate(all="ignore"):
        bend = 2 * (rises[0] / first - rises[1] / second) / (first - second)
        slope = rises[0] / first - bend * first / 2
    return np.nan_to_num(slope, posinf=0, neginf=0), np.nan_to_num(bend, posinf=0, neginf=0)


def focus_of(sections: Sequence[Cost], region: Region, point: Array, width: Array) -> Array:
    """The distance in each coordinate beyond which it is moot which section's cost is taken.

    It owes nothing to the bounds or the origin. It is infinite where the sections never differ.
    """
    steps, focus = width / 32, np.full(region.size, np.inf)
    rounding = FOCUS * EPSILON * abs(sections[0](point))
    for _ in range(MOST_ZOOMS):
        slopes, bends = np.stack([quadratic(own, region, point, steps) for own in sections], 1)
        bend = np.abs(bends.mean(axis=0))
        with np.errstate(all="ignore"):
            reach = FOCUS * slopes.std(axis=0) / bend
        is_seen = bend * steps**2 > rounding
        focus = np.where(is_seen & (reach >= steps), reach, focus)
        steps = np.where(is_seen & (reach < steps), np.maximum(reach / 8, steps / ZOOM), 0)
        if not steps.any():
            break
    return focus


@dataclass(frozen=True)
class Units:
    """A move of `scale` in any one coordinate changes the cost by about `level`.

    `finest` is the share of that which the lightest coordinate changes within its focus, up to 1.
    """

    scale: Array
    level: float
    finest: float

    @classmethod
    def at(
        cls, cost: Cost, region: Region, point: Array, width: Array, focus: Array | float = np.inf
    ) -> "Units":
        near = np.minimum(point - region.lower, region.upper - point)
        reach = np.clip(np.where(near > 0, near, np.inf), 1e-4 * width, width / 4)
        reach = np.minimum(reach, focus)
        slope, bend = quadratic(cost, region, point, reach / 8)
        bend = np.maximum(np.abs(bend), 0.05 * np.abs(slope) / width.clip(min=1e-300))
        typical = bend[bend > 0] * reach[bend > 0] ** 2
        level = float(np.median(typical)) if len(typical) else 1.0
        with np.errstate(divide="ignore", invalid="ignore"):
            finest = np.min(bend * focus**2 / level, where=bend > 0, initial=1.0)
            return cls(np.minimum(np.sqrt(level / bend), 10 * width), level, float(finest))


def descend(
    cost: Cost,
    slacks: Slacks,
    region: Region,
    start: Array,
    units: Units,
    tolerance: float,
    is_enough: Callable[[float, float], bool],
) -> Array | None:
    """Where SLSQP ends, made feasible. The caller judges whether that is any better.

    `is_enough` is told the gain of the last step and of all steps, and may end the descent.
    """
    free = region.upper > region.lower
    scale, base = units.scale[free], cost(start)
    # A shorter step would be lost in the rounding of a cost that is mostly a constant.
    least = np.sqrt(EPSILON * abs(base) / units.level) if np.isfinite(base) else 0.0
    share = np.clip(max(np.sqrt(tolerance) / 100, least), 1e-7, 1e-3)
    steps = np.maximum(share * units.scale, 1e-13 * np.abs(start))

    def placed(z: Array) -> Array:
        point = start.copy()
        point[free] += scale * z
        return region.clip(point)

    latest: dict[bytes, float] = {}
    path: list[tuple[Array, float]] = []

    def value(z: Array) -> float:
        if z.tobytes() not in latest:
            latest.clear()
            latest[z.tobytes()] = float(
                np.nan_to_num((cost(placed(z)) - base) / units.level, nan=1e12, posinf=1e12)
            )
        return latest[z.tobytes()]

    def gradient(z: Array) -> Array:
        path.append((z.copy(), value(z) * units.level))
        if len(path) > 2 and is_enough(abs(path[-1][1] - path[-2][1]), -path[-1][1]):
            raise _Enough
        point = placed(z)
        targets = inward(region, point, steps)
        rises = cost.changes(point, targets[None])[0][free] / (targets - point)[free]
        return np.nan_to_num(rises * scale / units.level, posinf=0, neginf=0).clip(-1e8, 1e8)

    slopes = slacks.slopes(start, steps)[:, free] * scale
    lengths = np.linalg.norm(slopes, axis=1)
    lengths = np.where(lengths > 0, lengths, np.abs(slacks(start)).clip(min=1e-300))
    usable = independent(slopes / lengths[:, None], slacks.is_equality) & slacks.has_slope
    constraints = [
        {
            "type": kind,
            "fun": lambda z, rows=rows: (slacks(placed(z)) / lengths)[rows],
            "jac": lambda z, rows=rows: (
                slacks.slopes(placed(z), steps)[:, free] * scale / lengths[:, None]
            )[rows],
        }
        for kind, rows in [
            ("eq", usable & slacks.is_equality),
            ("ineq", usable & ~slacks.is_equality),
        ]
        if rows.any()
    ]
    if not free.any() or not np.isfinite(base):
        return slacks.restored(start, units.scale)
    bounds = [(bound - start)[free] / scale for bound in (region.lower, region.upper)]
    try:
        with np.errstate(all="ignore"):
            end = minimize(
                value,
                np.zeros(len(scale)),
                jac=gradient,
                method="SLSQP",
                bounds=list(zip(*bounds, strict=True)),
                constraints=constraints,
                options={"ftol": tolerance, "maxiter": 60 + 2 * len(scale)},
            ).x
    except _Enough:
        end = path[-1][0]
    return slacks.restored(placed(np.nan_to_num(end)), units.scale)


class _Enough(Exception):
    """Ends a descent from within SLSQP."""


def independent(slopes: Array, among: np.ndarray) -> np.ndarray:
    """Every row but those of `among` that repeat the ones before them."""
    keep = np.ones(len(slopes), bool)
    for row in np.flatnonzero(among):
        rows = (among & keep)[: row + 1]
        keep[row] = (
            np.linalg.matrix_rank(np.nan_to_num(slopes[: row + 1][rows]), 1e-6) == rows.sum()
        )
    return keep
