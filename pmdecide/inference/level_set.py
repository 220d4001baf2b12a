"""A target on the level set of a smooth function, by the co-area formula.

The integral of p over ``|g| < h``, divided by the width, tends to that of ``p delta(g)``. A chart
moves each point along a curve, by the distance t at which g is zero, and the density is then
``p / |det dg/dt|``. That is exact if no curve meets the level set twice, and Newton's method finds
every meeting. Both are tested on points that were brought to the level set by another route.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr
from scipy.special import gammaln
from scipy.stats import iqr

from pmdecide.batches import batches_of
from pmdecide.caching import cached_property
from pmdecide.inference.targets import Wrapper
from pmdecide.target import Array, Indices, Mask, work_of

# In standard deviations: the step of a finite difference, and a last step of Newton's method,
# which leaves about its square.
STEP, LAST_STEP = 1e-4, 1e-5
# One equation gets few iterations, since a change of sign is then the quicker way to its root.
MAX_ITERATIONS, FEW_ITERATIONS = 30, 6
# A step is cut to this many times the way so far. If it leaves more than this share of the miss, it
# is tried at each of these lengths.
LONGEST_STEP, ENOUGH, LENGTHS = 100.0, 0.3, np.array([1, 0.5, 0.1, 0.01, 0.001, 3, 10])
# Where that fails on one equation, a change of sign is sought at these distances, and its bracket
# is cut into this many parts, so many times.
REACHES, PARTS, ROUNDS = np.sort(np.outer([-1, 1], 4.0 ** np.arange(-1, 10)), axis=None), 16, 2
# A row whose unit gradient is this near the span of the others' is a function of them.
REDUNDANT = 1e-5
# Differences below this share of the numbers that they are taken from are rounding.
ROUNDING = 1e-9
# So many choices of coordinates to solve for are tried, beside the directions that move them all.
MAX_AXES = 6


def spread_of(points: Array) -> Array:
    """A standard deviation that heavy tails do not inflate, or 1 where there is no spread."""
    spread = iqr(points, axis=0, scale="normal")
    return np.where(spread > 0, spread, 1.0)


@dataclass(frozen=True)
class Equations:
    """``function(points) = 0``, where it takes (points, size) to (points, equations).

    Attributes
    ----------
    columns, scale
        The coordinates that it depends on, and a standard deviation of each of those.
    work
        Of the function at one point.
    matrix
        Of a linear function, shaped (equations, columns). It saves all differences.
    held
        Coordinates that are never solved for, since an integral may leave them out.
    """

    function: Callable[[Array], Array]
    columns: Indices
    scale: Array
    work: int = 1
    matrix: Array | None = None
    held: tuple[int, ...] = ()

    @property
    def movable(self) -> Mask:
        """Which of the `columns` are not held."""
        return ~np.isin(self.columns, self.held)

    @property
    def is_linear(self) -> bool:
        return self.matrix is not None

    def at(self, points: Array, own: Array | None = None) -> Array:
        """`own` replaces the `columns`. It may have more axes after its first."""
        if own is None:
            return self.function(points)
        each, parts = int(np.prod(own.shape[1:-1])), []
        for rows in batches_of(len(points), each * points.shape[1]):
            moved = np.repeat(points[rows], each, axis=0)
            moved[:, self.columns] = own[rows].reshape(len(moved), -1)
            parts.append(self.function(moved))
        return np.concatenate(parts).reshape(*own.shape[:-1], -1)

    def slopes(self, points: Array, steps: tuple[float, float] = (-STEP, STEP)) -> Array:
        """For each standard deviation, shaped (points, equations, columns)."""
        if self.matrix is not None:
            return np.broadcast_to(self.matrix * self.scale, (len(points), *self.matrix.shape))
        own, parts = points[:, None, None, self.columns], []
        moves = np.multiply.outer(steps, np.diag(self.scale))
        for rows in batches_of(len(points), moves.size):
            parts.append(np.diff(self.at(points[rows], own[rows] + moves), axis=1)[:, 0])
        return np.concatenate(parts).mT / (steps[1] - steps[0])

    def independent(self, points: Array) -> Indices:
        """The rows that are neither constant nor functions of earlier ones, at typical points."""
        best: list[int] = []
        for slopes, values in zip(self.slopes(points), self.at(points), strict=True):
            rows, basis = list[int](), np.empty((0, len(self.columns)))
            for i, (row, value) in enumerate(zip(slopes, values, strict=True)):
                rest = row - (basis @ row) @ basis
                size = np.linalg.norm(rest)
                if size > REDUNDANT * np.linalg.norm(row) + ROUNDING * abs(value):
                    rows, basis = [*rows, i], np.vstack([basis, rest / size])
            if len(best := max(best, rows, key=len)) == min(slopes.shape):
                break
        return np.array(best, np.intp)

    def simplified(self, points: Array, rng: np.random.Generator) -> "Equations":
        """As a matrix, if the function is linear at these points and about its level set."""
        centre = np.median(points, axis=0)[None]
        matrix = self.slopes(centre, (-1.0, 1.0))[0] / self.scale
        offset = self.at(centre)[0] - matrix @ centre[0, self.columns]
        if not np.isfinite(offset).all():
            return self
        own = points[:, self.columns]
        near = own - (own @ matrix.T + offset) @ np.linalg.pinv(matrix).T
        tried = np.stack([own, near + self.scale * rng.standard_normal(own.shape)], axis=1)
        error = np.abs(self.at(points, tried) - tried @ matrix.T - offset)
        if not (error <= ROUNDING * (np.abs(tried) @ np.abs(matrix.T) + np.abs(offset))).all():
            return self
        function = _Linear(self.columns, matrix, offset)
        return replace(self, function=function, work=matrix.size, matrix=matrix)

    def projected(self, points: Array, spread: Array) -> Array:
        """On the level set by the shortest steps, in units of `spread`. NaN where they fail."""
        start, found = points[:, self.columns], np.array(points)
        if self.matrix is not None and spread.ndim == 1:
            units = spread[self.columns] * self.movable
            moves = _shortest((self.matrix * units)[None], self.at(points).T[None])[0].T
            found[:, self.columns] -= units * moves
            return found
        units = np.broadcast_to(spread[..., self.columns] * self.movable, start.shape)

        def residual(rows: Indices, moves: Array) -> Array:
            return self.at(points[rows], start[rows, None] + moves * units[rows, None])

        def linearised(rows: Indices, moves: Array) -> tuple[Array, Array]:
            moved = points[rows]
            moved[:, self.columns] += moves * units[rows]
            return self.at(moved), self.slopes(moved) * (units[rows, None] / self.scale)

        moves = _newton(residual, linearised, np.zeros(start.shape), MAX_ITERATIONS)
        found[:, self.columns] += units * moves
        return found

    def is_regular(self, points: Array) -> Mask:
        """Whether the slopes have full rank, and are the same on both sides and at two steps."""
        if self.is_linear:
            return np.ones(len(points), bool)
        ahead, behind = (self.slopes(points, steps) for steps in ((0, STEP), (-10 * STEP, 0)))
        ratio = _solved(ahead @ ahead.mT, ahead @ behind.mT)
        return (np.abs(np.linalg.eigvals(np.nan_to_num(ratio, posinf=0, neginf=0)) - 1) < 0.1).all(
            1
        )


@dataclass(frozen=True)
class _Linear:
    columns: Indices
    matrix: Array
    offset: Array

    def __call__(self, points: Array) -> Array:
        return points[:, self.columns] @ self.matrix.T + self.offset


def _solved(matrices: Array, right: Array) -> Array:
    """NaN where a matrix is singular."""
    is_regular = np.isfinite(np.linalg.slogdet(matrices)[1])[:, None, None]
    found = np.linalg.solve(np.where(is_regular, matrices, np.eye(matrices.shape[1])), right)
    return np.where(is_regular, found, np.nan)


def _shortest(matrices: Array, right: Array) -> Array:
    """Solutions of wide systems. The normal equations would square their condition number."""
    if matrices.shape[1] == matrices.shape[2]:
        return _solved(matrices, right)
    bases, triangles = np.linalg.qr(np.nan_to_num(matrices.mT))
    return bases @ _solved(triangles.mT, right)


def _newton(
    residual: Callable[[Indices, Array], Array],
    linearised: Callable[[Indices, Array], tuple[Array, Array]],
    start: Array,
    iterations: int,
) -> Array:
    """A root from each start, or NaN. `residual` takes unknowns shaped (rows, tries, size).

    A user's function costs by the call, so a line is searched only where a whole step falls short.
    """
    found, rows, unknown = np.full(start.shape, np.nan), np.arange(len(start)), start
    values, slopes = linearised(rows, unknown)
    for _ in range(iterations):
        # Each equation in its own units.
        units = np.linalg.norm(slopes, axis=2)
        slopes, misses = slopes / units[..., None], values / units
        step = -_shortest(slopes, misses[..., None])[..., 0]
        step[~values.any(axis=1)] = 0
        length = np.abs(step).max(axis=1)
        found[rows[length < LAST_STEP]] = (unknown + step)[length < LAST_STEP]
        if not (going := np.isfinite(length) & (length >= LAST_STEP)).any():
            break
        step *= np.minimum(1, LONGEST_STEP * (1 + np.abs(unknown).max(axis=1)) / length)[:, None]
        rows, unknown, step, units = rows[going], unknown[going], step[going], units[going]
        before = np.linalg.norm(misses[going], axis=1)
        values, slopes = linearised(rows, unknown + step)
        if (slow := ~(np.linalg.norm(values / units, axis=1) < ENOUGH * before)).any():
            tries = unknown[slow, None] + LENGTHS[:, None] * step[slow, None]
            after = residual(rows[slow], tries) / units[slow, None]
            left = np.nan_to_num(np.linalg.norm(after, axis=2), nan=np.inf)
            # Past a root, the function may fade away towards zero without reaching it again.
            is_past = (after * misses[going][slow, None]).sum(axis=2) < 0
            left[is_past & (LENGTHS > 1)] = np.inf
            step[slow] *= LENGTHS[left.argmin(axis=1), None]
            values[slow], slopes[slow] = linearised(rows[slow], (unknown + step)[slow])
            values[np.flatnonzero(slow)[left.min(axis=1) >= before[slow]]] = np.nan
        unknown = unknown + step
    return found


@dataclass(frozen=True)
class Chart:
    """A family of curves through the coordinates that the equations depend on.

    A point of the chart, a base, names a curve. Distances along it are shaped (..., equations).
    """

    equations: Equations

    @property
    def pivots(self) -> Indices:
        """The coordinates of a base that are held, since they only move it along its curve."""
        return np.empty(0, np.intp)

    def moved(self, own: Array, distance: Array) -> Array:
        raise NotImplementedError

    def guess(self, own: Array) -> Array:
        raise NotImplementedError

    def bases(self, points: Array, rng: np.random.Generator) -> Array:
        """For points of the level set, bases that lead to them."""
        raise NotImplementedError

    def log_volume(self, distance: Array) -> Array:
        """What the move itself adds to the log density."""
        return np.zeros(len(distance))

    def pulled_back(self, slope: Array, own: Array, distance: Array) -> tuple[Array, Array]:
        """From a gradient at the moved points, those in base and distance, with `log_volume`."""
        raise NotImplementedError

    def suited_to(self, points: Array) -> "Chart":
        return self

    def placed(self, bases: Array) -> tuple[Array, Array]:
        """The points of the level set and the distances to them, NaN where there are none."""
        columns, points = self.equations.columns, np.array(bases)
        distance = self._distance(bases)
        points[:, columns] = self.moved(bases[:, columns], distance)
        return points, distance

    def _distance(self, bases: Array) -> Array:
        own = bases[:, self.equations.columns]
        guess = self.guess(own)
        if self.equations.is_linear:
            return guess
        found = self._root(bases, guess)
        if guess.shape[1] == 1 and len(lost := np.flatnonzero(np.isnan(found[:, 0]))):
            near = self._bracketed(bases[lost], guess[lost])
            if (has_any := np.isfinite(near[:, 0])).any():
                found[lost[has_any]] = self._root(bases[lost[has_any]], near[has_any])
        return found

    def _along(self, bases: Array, distances: Array) -> Array:
        own = bases[:, None, self.equations.columns]
        return self.equations.at(bases, self.moved(own, distances))

    def _root(self, bases: Array, guess: Array) -> Array:
        count = guess.shape[1]
        steps = STEP * np.vstack([np.zeros(count), -np.eye(count), np.eye(count)])

        def linearised(rows: Indices, distance: Array) -> tuple[Array, Array]:
            values = self._along(bases[rows], distance[:, None] + steps)
            return values[:, 0], (values[:, count + 1 :] - values[:, 1 : count + 1]).mT / (2 * STEP)

        most = FEW_ITERATIONS if count == 1 else MAX_ITERATIONS
        return _newton(lambda rows, t: self._along(bases[rows], t), linearised, guess, most)

    def _bracketed(self, bases: Array, guess: Array) -> Array:
        """Next to a change of sign, where Newton's method was lost on a plateau."""
        rows, grid = np.arange(len(bases)), guess + REACHES
        found = np.full(guess.shape, np.nan)
        for _ in range(ROUNDS + 1):
            signs = np.sign(self._along(bases[rows], grid[..., None])[..., 0])
            changes = signs[:, :-1] * signs[:, 1:] <= 0
            first, has_any = changes.argmax(axis=1), changes.any(axis=1)
            low, high = (grid[np.arange(len(rows)), first + i][has_any] for i in (0, 1))
            if not len(rows := rows[has_any]):
                break
            found[rows, 0], grid = (low + high) / 2, np.linspace(low, high, PARTS + 1, axis=1)
        return found

    def slopes(self, bases: Array, own: Array, distance: Array) -> Array:
        """dg/dt at `own` and `distance`, which are shaped (points, tries, ...)."""
        steps = np.multiply.outer([-STEP, STEP], np.eye(distance.shape[-1]))
        moved = self.moved(own[:, :, None, None], distance[:, :, None, None] + steps)
        return np.diff(self.equations.at(bases, moved), axis=2)[:, :, 0].mT / (2 * STEP)

    def log_slope(self, bases: Array, distance: Array) -> Array:
        own = bases[:, None, self.equations.columns]
        return np.linalg.slogdet(self.slopes(bases, own, distance[:, None])[:, 0])[1]

    def bend(self, bases: Array) -> float:
        """How much the log slope typically changes along a curve. Infinite if it is lost."""
        distance = self.placed(bases)[1]
        changes = np.abs(self.log_slope(bases, distance + 1) - self.log_slope(bases, distance))
        return float(np.quantile(np.nan_to_num(changes, nan=np.inf), 0.9, method="lower"))

    def misses(self, witnesses: Array, rng: np.random.Generator) -> Mask:
        """Which points of the level set it does not reach."""
        columns = self.equations.columns
        apart = np.abs(self.placed(self.bases(witnesses, rng))[0] - witnesses)[:, columns]
        allowed = 100 * STEP * (self.equations.scale + np.abs(witnesses[:, columns]) / 100)
        return ~(apart < allowed).all(axis=1)


@dataclass(frozen=True)
class Shift(Chart):
    """Straight lines. They start on the plane that touches the level set at `centre`.

    Attributes
    ----------
    directions
        Shaped (equations, columns). At the columns that are `solved` for, they are diagonal.
    normals
        Shaped (columns, equations): they give the distance from that plane.
    """

    centre: Array
    solved: Indices
    directions: Array
    normals: Array

    @classmethod
    def along(cls, equations: Equations, centre: Array, slopes: Array, ways: Array) -> "Shift":
        """`slopes` at `centre` and the `ways` to move are in standard deviations."""
        solved = qr(ways, mode="r", pivoting=True)[1][: len(ways)]
        ways = np.linalg.solve(ways[:, solved], ways)
        normals = np.linalg.solve(slopes @ ways.T, slopes / equations.scale).T
        return cls(equations, centre[equations.columns], solved, ways * equations.scale, normals)

    @property
    def pivots(self) -> Indices:
        return self.equations.columns[self.solved]

    def moved(self, own: Array, distance: Array) -> Array:
        return own + distance @ self.directions

    def guess(self, own: Array) -> Array:
        return (self.centre - own) @ self.normals

    def bases(self, points: Array, rng: np.random.Generator) -> Array:
        bases, own = np.array(points), points[:, self.equations.columns]
        back = ((self.centre - own) / self.equations.scale)[:, self.solved]
        bases[:, self.equations.columns] = self.moved(own, back)
        return bases

    def log_volume(self, distance: Array) -> Array:
        return np.full(len(distance), np.log(self.equations.scale[self.solved]).sum())

    def log_slope(self, bases: Array, distance: Array) -> Array:
        if self.equations.is_linear:
            return np.full(len(bases), self._linear_log_slope)
        return super().log_slope(bases, distance)

    @cached_property
    def _linear_log_slope(self) -> float:
        assert self.equations.matrix is not None
        return float(np.linalg.slogdet(self.equations.matrix @ self.directions.T)[1])

    def pulled_back(self, slope: Array, own: Array, distance: Array) -> tuple[Array, Array]:
        return slope, slope @ self.directions.T


@dataclass(frozen=True)
class Stretch(Chart):
    """Rays from the origin, for one equation whose level set surrounds it, such as a norm's.

    No one coordinate can be held on a closed surface. So all are kept, and a base's squared radius,
    relative to the surface, gets a gamma density of this `shape`, which integrates to 1.
    """

    shape: float = 1.0

    @property
    def rate(self) -> float:
        """Of the log radius in the distance, which then has a spread of about 1."""
        return 0.5 / float(np.sqrt(self.shape))

    def moved(self, own: Array, distance: Array) -> Array:
        return own * np.exp(self.rate * distance * self.equations.movable)

    def guess(self, own: Array) -> Array:
        return np.zeros((len(own), 1))

    def bases(self, points: Array, rng: np.random.Generator) -> Array:
        bases, squares = np.array(points), rng.gamma(self.shape, 1 / self.shape, (len(points), 1))
        bases[:, self.equations.columns] *= np.where(self.equations.movable, np.sqrt(squares), 1)
        return bases

    def log_volume(self, distance: Array) -> Array:
        growth, shape = self.rate * distance[:, 0], self.shape
        constant = shape * np.log(shape) - gammaln(shape) + np.log(2 * self.rate)
        count = self.equations.movable.sum()
        return constant + (count - 2 * shape) * growth - shape * np.exp(-2 * growth)

    def pulled_back(self, slope: Array, own: Array, distance: Array) -> tuple[Array, Array]:
        slope, tilt = (
            self.moved(slope, distance),
            2 * self.shape * np.expm1(-2 * self.rate * distance),
        )
        outward = (slope * own + 1)[:, self.equations.movable].sum(axis=1, keepdims=True)
        return slope, self.rate * (outward + tilt)

    def suited_to(self, points: Array) -> "Chart":
        """As thick a shell as these draws make. The thickest leaves a round normal as it is."""
        own = points[:, self.equations.columns[self.equations.movable]]
        spread = spread_of(np.log(np.linalg.norm(own, axis=1)))
        return replace(self, shape=max(float(0.25 / spread**2), own.shape[1] / 2))


def charts(equations: Equations, centre: Array, rng: np.random.Generator) -> Iterator[Chart]:
    """Candidates, given a typical point of the level set. The simplest come first."""
    slopes = equations.slopes(centre[None])[0]
    slopes = slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
    (count, size), usable = slopes.shape, slopes * equations.movable
    weights, tried = np.ones(size), set()
    for _ in range(1 if equations.is_linear else MAX_AXES):
        axes = np.sort(qr(usable * weights, mode="r", pivoting=True)[1][:count])
        weights[rng.choice(axes)] /= 1000
        if (*axes,) not in tried and np.linalg.cond(usable[:, axes]) < 1 / REDUNDANT:
            tried.add((*axes,))
            yield Shift.along(equations, centre, slopes, np.eye(size)[axes])
    if equations.movable.sum() > count and not equations.is_linear:
        for ways in (usable, np.sign(usable.round(3)) / equations.scale):
            with suppress(np.linalg.LinAlgError):
                yield Shift.along(equations, centre, slopes, ways)
    if count == 1 and not equations.is_linear:
        yield Stretch(equations)


@dataclass(frozen=True)
class OnLevelSet(Wrapper):
    """`whole` times delta(g), as a density of a chart's bases. Its pivots have to be held."""

    chart: Chart

    @property
    def work(self) -> int:
        equations = self.chart.equations
        # A root takes about 20 evaluations, and a gradient some more for each column.
        evaluations = 1 if equations.is_linear else 20 + len(equations.columns)
        return work_of(self.whole) + evaluations * equations.work

    @np.errstate(all="ignore")
    def log_density(self, points: Array) -> Array:
        placed, distance = self.chart.placed(points)
        value = np.full(len(points), -np.inf)
        if len(rows := np.flatnonzero(np.isfinite(distance).all(axis=1))):
            log_slope = self.chart.log_slope(points[rows], distance[rows])
            weight = self._log_weight(distance[rows], log_slope)
            value[rows] = self.whole.log_density(placed[rows]) + weight
        return value

    def _log_weight(self, distance: Array, log_slope: Array) -> Array:
        weight = self.chart.log_volume(distance) - log_slope
        # So far out, the function is flat to within rounding.
        return np.where(np.isfinite(weight), weight, -np.inf)

    @np.errstate(all="ignore")
    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        chart, columns = self.chart, self.chart.equations.columns
        placed, distance = chart.placed(points)
        value, gradient = np.full(len(points), -np.inf), np.zeros(points.shape)
        if not len(rows := np.flatnonzero(np.isfinite(distance).all(axis=1))):
            return value, gradient
        bases, distance = points[rows], distance[rows]
        value[rows], gradient[rows] = self.whole.value_and_gradient(placed[rows])
        log_slope, following, tilt = self._implicit(bases, distance)
        value[rows] += self._log_weight(distance, log_slope)
        cells = np.ix_(rows, columns)
        in_base, in_distance = chart.pulled_back(gradient[cells], bases[:, columns], distance)
        gradient[cells] = in_base + (following @ in_distance[..., None])[..., 0] - tilt
        return value, gradient

    def _implicit(self, bases: Array, distance: Array) -> tuple[Array, Array, Array]:
        """log|det dg/dt|, and the slopes of the distance and of that in each column of the base."""
        chart, equations = self.chart, self.chart.equations
        if equations.is_linear and isinstance(chart, Shift):
            return chart.log_slope(bases, distance), -chart.normals, np.zeros(1)
        steps, own = STEP * equations.scale, bases[:, None, equations.columns]
        distance, beside = distance[:, None], own + np.diag(steps)
        turns = STEP * np.eye(distance.shape[2])
        ends = [chart.moved(own, distance + sign * turns) for sign in (-1, 1)]
        tried = np.hstack([*ends, chart.moved(own, distance), chart.moved(beside, distance)])
        cuts = np.cumsum([len(turns), len(turns), 1])
        behind, ahead, here, there = np.split(equations.at(bases, tried), cuts, axis=1)
        slopes = (ahead - behind).mT / (2 * STEP)
        moves, log_slope = -_solved(slopes, (there - here).mT).mT, np.linalg.slogdet(slopes)[1]
        changed = np.linalg.slogdet(chart.slopes(bases, beside, distance + moves))[1]
        tilt = np.nan_to_num((changed - log_slope[:, None]) / steps, posinf=0, neginf=0)
        return log_slope, moves / steps[:, None], tilt
