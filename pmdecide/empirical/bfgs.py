"""Go uphill on a likelihood, by BFGS and then by Newton's method.

The likelihood may be badly scaled, level in places and undefined in others. So, unlike SciPy's,
this BFGS works in a basis of standard errors, which also sets the steps of finite differences. It
limits its steps in logarithmic coordinates, and backs away from NaN. Far from the top it takes
scoring steps, if the likelihood has a cheap stand-in for its information.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.target import Array, Mask

if TYPE_CHECKING:
    from pmdecide.empirical.barrier import Approach

# In a logarithmic coordinate: the longest step of a line search, and where exp nears overflow.
LONGEST_STEP, FURTHEST_LOG = 2.0, 200.0
# A step must gain this share of what its slope promises (Armijo), and grows if it gains that share.
SUFFICIENT_GAIN, AMPLE_GAIN = 0.05, 0.6
# In nats. A run of BFGS that gains more may have left behind the scales that it started with.
SMALL_GAIN = 2.0
# In squared standard errors from the top. Nearer, BFGS corrects what a stand-in has wrong.
SCORING_RANGE = 0.1
# A step that fails is cut to this share.
BACKTRACK = 0.25
# A stand-in can miss most of a curvature, as it does off the diagonal of a nearly singular Cholesky
# factor. Once a step has overshot, it must keep this share of the curvature that BFGS has learnt.
AFTER_OVERSHOOT = 0.25
# In a basis of supposed standard errors, a smaller curvature than this is taken for none.
FLAT = 1e-4
# In squared standard errors: a Newton step this short needs no check by the values.
SAFE_STEP = 0.01

Known = Callable[[Evaluation], bool]
"""Whether an ascent has come to a maximum that was found before."""
Coverage = Literal["whole", "brief", "unfinished", "none"]
"""Of the search for other maxima. It is brief on a costly likelihood that shows no sign of any."""


@dataclass(frozen=True)
class Point:
    """`basis` spans the free directions, and `basis @ basis.T` approximates their covariance."""

    here: Evaluation
    basis: Array

    @property
    def hyper(self) -> Array:
        return self.here.hyper

    @property
    def value(self) -> float:
        return self.here.value

    @property
    def errors(self) -> Array:
        """The standard error of each coordinate, which is zero if it is not free."""
        return np.linalg.norm(self.basis, axis=1)

    @property
    def conditional_errors(self) -> Array:
        """The standard error of each coordinate given the others, if all are free."""
        scaled = self.basis / self.errors[:, None]
        return self.errors / np.linalg.norm(np.linalg.pinv(scaled), axis=0)

    def units(self, logarithmic: Mask) -> Array:
        """A move in each coordinate that matters, without being huge."""
        return np.where(logarithmic | (self.errors == 0), 1.0, self.errors)

    def on(self, likelihood: Likelihood) -> Self:
        """The same point of another likelihood."""
        return replace(self, here=likelihood.at(self.hyper, self.here))


@dataclass(frozen=True)
class Optimum(Point):
    """A maximum. On a boundary, `hyper` is just short of it, and `approach` says by how much."""

    approach: "Approach | None" = None
    coverage: Coverage = field(default="whole", kw_only=True)

    @property
    def limits(self) -> Mapping[int, Array]:
        """The direction of each boundary, by the coordinate that leads to it."""
        return self.approach.directions if self.approach else {}

    @property
    def idle(self) -> tuple[int, ...]:
        """The coordinates that its boundaries make idle. They are not among the free ones."""
        return self.approach.idle if self.approach else ()

    @property
    def shortfall(self) -> float:
        """How far `value` is below its limit on the boundary."""
        return self.approach.shortfall if self.approach else 0.0


def profile_direction(basis: Array, slopes: Array) -> Array:
    """The move of one standard error in the function with these slopes, the rest following."""
    along = slopes @ basis
    return basis @ along / np.linalg.norm(along)


def basis_holding(basis: Array, slopes: Array) -> Array:
    """A basis of the moves that leave the function with these slopes as it is."""
    rest = basis @ np.linalg.qr((slopes @ basis)[:, None], mode="complete")[0][:, 1:]
    return np.where(np.abs(rest) > 1e-13 * np.linalg.norm(basis, axis=1)[:, None], rest, 0.0)


def ascend(
    likelihood: Likelihood,
    start: Evaluation,
    known: Known = lambda here: False,
    basis: Array | None = None,
) -> Point:
    """Rescaling and BFGS by turns, until that gains little. A `basis` is tried first."""
    point, precision = Point(start, np.eye(len(start.hyper))), likelihood.tolerance / 10
    if basis is not None and not known(start):
        point = bfgs(likelihood, Point(start, basis), likelihood.tolerance, known, steps=10)
    for round_ in range(12):
        if not np.isfinite(point.value) or known(point.here):
            break
        higher = bfgs(likelihood, with_diagonal_basis(likelihood, point), precision, known)
        if round_ and higher.value < point.value + likelihood.tolerance:
            return Point(higher.here, point.basis)
        gain, point = higher.value - point.value, higher
        if gain < SMALL_GAIN or likelihood.reach(point.hyper) > FURTHEST_LOG:
            break
    return point


def with_diagonal_basis(likelihood: Likelihood, point: Point) -> Point:
    """The point with a basis along the axes, each scaled to the curvature there."""
    curvature = likelihood.curvature(point.here)
    given = np.zeros(len(point.hyper)) if curvature is None else np.diag(curvature)
    given = given + FLAT * likelihood.logarithmic * (given > 0)
    scales = [x**-0.5 if x > 0 else axis_scale(likelihood, point, j) for j, x in enumerate(given)]
    return Point(point.here, np.diag(scales))


def axis_scale(likelihood: Likelihood, point: Point, j: int) -> float:
    """A coordinate's standard error given the others, from a step that shows the curvature."""
    axis, rounding = np.eye(len(point.hyper))[j], 1 + 1e-6 * abs(point.value)
    longest = 0.5 if likelihood.logarithmic[j] else 1e15
    step = min(np.abs(point.basis[j]).max(initial=0.0) or 1.0, longest)
    for _ in range(20):
        sides = likelihood.beside(point.here, step * axis)
        curvature = abs(sides.sum() - 2 * point.value) / rounding
        if not curvature < 10:
            longest = step / 2
            step /= min(np.sqrt(curvature), 30) if np.isfinite(curvature) else 4
        elif curvature < 0.01 and step < longest:
            step = min(step / np.sqrt(curvature + 1e-4), longest)
        else:
            return step / np.sqrt(max(curvature, 1e-5) * rounding)
    return step


def bfgs(
    likelihood: Likelihood,
    start: Point,
    precision: float,
    known: Known = lambda here: False,
    steps: int | None = None,
) -> Point:
    """Until the next step is expected to gain less than `precision`."""
    here, basis = start.here, start.basis
    if not basis.shape[1] or not np.isfinite(here.value):
        return start
    slope, least = likelihood.slope(here, basis), FLAT
    for _ in range(steps or 25 + 3 * len(slope)):
        if SCORING_RANGE < slope @ slope < np.inf:
            scored = _scored(likelihood, here, basis, slope, least)
            # A stand-in that is blind to a long ridge must not end the ascent.
            basis, slope = scored if scored[1] @ scored[1] / 2 > precision else (basis, slope)
        if not precision < slope @ slope / 2 < np.inf:
            break
        length, here = _line_search(likelihood, here, basis @ slope, float(slope @ slope))
        if not length or likelihood.reach(here.hyper) > FURTHEST_LOG or known(here):
            break
        least = AFTER_OVERSHOOT if length <= BACKTRACK else least
        step, new_slope = length * slope, likelihood.slope(here, basis)
        change = slope - new_slope
        if 1e-8 * (step @ step) < step @ change < np.inf:
            # The update is applied to the basis, so that the next Hessian is the identity again.
            unit = step / np.linalg.norm(step)
            update = np.eye(len(step)) + np.outer(
                step, unit / np.sqrt(step @ change) - change / (step @ change)
            )
            basis, new_slope = basis @ update, new_slope @ update
        slope = new_slope
    return Point(here, basis)


def _scored(
    likelihood: Likelihood, here: Evaluation, basis: Array, slope: Array, least: float
) -> tuple[Array, Array]:
    """The basis and the slope for a scoring step, with no curvature in `basis` below `least`."""
    if (curvature := likelihood.curvature(here)) is None:
        return basis, slope
    # Near a boundary the expected curvature in a log vanishes faster than the slope does.
    damping = np.abs(np.linalg.lstsq(basis.T, slope)[0]) * likelihood.logarithmic / LONGEST_STEP
    values, vectors = np.linalg.eigh(basis.T @ (curvature + np.diag(damping)) @ basis)
    update = vectors / np.sqrt(np.maximum(values, least))
    return basis @ update, slope @ update


def _line_search(
    likelihood: Likelihood, start: Evaluation, move: Array, slope: float
) -> tuple[float, Evaluation]:
    tolerance, longest = likelihood.tolerance, LONGEST_STEP / float(likelihood.reach(move, 1e-3))
    length = min(1.0, longest)
    reached = likelihood.at(start.hyper + length * move, start)
    if reached.value > start.value + AMPLE_GAIN * length * slope:
        while length < longest and reached.value > start.value + tolerance:
            longer = min(2.5 * length, longest)
            further = likelihood.at(start.hyper + longer * move, reached)
            if not further.value > reached.value + tolerance:
                break
            length, reached = longer, further
    for _ in range(25):
        if np.inf > reached.value >= start.value + SUFFICIENT_GAIN * length * slope:
            return length, reached
        if length * slope < tolerance / 100:
            break
        length *= BACKTRACK
        reached = likelihood.at(start.hyper + length * move, start)
    return 0.0, start


def with_covariance(likelihood: Likelihood, point: Point) -> tuple[Point, float]:
    """The point with a root of the inverse observed information as its basis.

    Also the least curvature in the old basis, which is 1 if that was right. It is NaN if the
    information can't be computed, and the basis is then left alone.
    """
    if not point.basis.shape[1]:
        return point, 1.0
    information = likelihood.information(point.here, point.basis)
    if not np.isfinite(information).all():
        return point, np.nan
    values, vectors = np.linalg.eigh(information)
    basis = point.basis @ (vectors / np.sqrt(np.maximum(np.abs(values), FLAT)))
    return Point(point.here, basis), float(values[0])


def newton_steps(likelihood: Likelihood, point: Point, precision: float) -> tuple[Point, float]:
    """Newton steps that are too short for the values to judge, and the last one's squared length.

    They stop once one is shorter than `precision`, or no shorter than the one before.
    """
    here, best, least = point.here, point.here, np.inf
    for _ in range(5):
        slope = likelihood.slope(here, point.basis)
        if not slope @ slope < least:
            break
        best, least, move = here, float(slope @ slope), point.basis @ slope
        if least > SAFE_STEP or likelihood.reach(move) > LONGEST_STEP:
            break
        if not np.isfinite((here := likelihood.at(here.hyper + move, here)).value):
            break
        if least < precision:
            return Point(here, point.basis), least
    return Point(best, point.basis), least
