"""Go uphill on a likelihood by BFGS, and follow its profile path in one coordinate.

The likelihood may be badly scaled, level in places and undefined in others. So, unlike SciPy's,
this BFGS works in a basis of standard errors, which also sets the steps of finite differences. It
limits its steps in logarithmic coordinates, and backs away from NaN.

A profile path moves one coordinate and maximises over the others, by predictor and corrector. As in
lme4, its steps are about even in the signed root of the deviance.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.target import Array, Indices, Mask

# In a logarithmic coordinate: the longest step of a line search, and where exp nears overflow.
LONGEST_STEP, FURTHEST_LOG = 2.0, 200.0
# A step must gain this share of what its slope promises (Armijo), and grows if it gains that share.
SUFFICIENT_GAIN, AMPLE_GAIN = 0.05, 0.6
# The step of a profile path, in the signed root of the deviance.
STRIDE = 0.8
# Intervals of the usual levels end between these roots, so a path takes shorter steps there.
INTERVAL_ROOTS = (0.7, 2.6)

Ending = Literal["falls", "level", "lost", "rises"]
Known = Callable[[Evaluation], bool]
"""Whether an ascent has come to a maximum that was found before."""


@dataclass(frozen=True)
class Point:
    """`basis` spans the free coordinates, and `basis @ basis.T` approximates their covariance."""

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

    def units(self, logarithmic: Mask) -> Array:
        """A move in each coordinate that matters, without being huge."""
        return np.where(logarithmic | (self.errors == 0), 1.0, self.errors)

    def on(self, likelihood: Likelihood) -> Self:
        """The same point of another likelihood."""
        return replace(self, here=likelihood.at(self.hyper, self.here))


@dataclass(frozen=True)
class Optimum(Point):
    """A maximum. A coordinate in `limits` is on a boundary, which its direction there leads to.

    `hyper` is so far along those directions that going further changes nothing. A direction's
    length is about that over which the value's distance from its limit shrinks by a factor e.
    """

    limits: Mapping[int, Array] = field(default_factory=dict)

    @property
    def free(self) -> Indices:
        return np.setdiff1d(np.arange(len(self.hyper)), list(self.limits))

    def ridge(self, j: int) -> Array:
        """The move of one standard error in a free coordinate, with the others following."""
        return self.basis @ self.basis[j] / self.errors[j]

    def led_by(self, j: int) -> "Optimum":
        """If `j` goes to a boundary with another coordinate, the same with their roles swapped.

        Otherwise the other would be held far out, and `j` could not come back from the boundary.
        """
        leader = next((k for k, outward in self.limits.items() if outward[j]), None)
        if leader is None or j in self.limits:
            return self
        outward = self.limits[leader]
        basis = self.basis - np.outer(outward / outward[j], self.basis[j])
        limits = {j if k == leader else k: direction for k, direction in self.limits.items()}
        return Optimum(self.here, basis, limits)


def ascend(
    likelihood: Likelihood,
    start: Evaluation,
    free: Indices | None = None,
    known: Known = lambda here: False,
    basis: Array | None = None,
) -> Point:
    """BFGS and rescaling by turns, until that gains nothing. By default all coordinates move."""
    identity, tolerance = np.eye(len(start.hyper)), likelihood.tolerance
    point = Point(start, identity if free is None else identity[:, free])
    if basis is not None and not known(start):
        point = bfgs(likelihood, Point(start, basis), tolerance, known, steps=10)
    for round_ in range(12):
        if not np.isfinite(point.value) or known(point.here):
            break
        higher = bfgs(likelihood, with_axes(likelihood, point, free), tolerance / 100, known)
        if round_ and higher.value < point.value + tolerance:
            return Point(higher.here, point.basis)
        point = higher
    return point


def with_axes(likelihood: Likelihood, point: Point, free: Indices | None = None) -> Point:
    """The point with a basis along the `free` axes, or all, each scaled to the curvature there."""
    scales = np.zeros(len(point.hyper))
    free = np.arange(len(scales)) if free is None else free
    scales[free] = [axis_scale(likelihood, point, j) for j in free]
    return Point(point.here, np.diag(scales)[:, free])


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
    slope = likelihood.slope(here, basis)
    for _ in range(steps or 25 + 3 * len(slope)):
        if not precision < slope @ slope / 2 < np.inf:
            break
        length, here = _line_search(likelihood, here, basis @ slope, float(slope @ slope))
        if not length or likelihood.reach(here.hyper) > FURTHEST_LOG or known(here):
            break
        step, new_slope = length * slope, likelihood.slope(here, basis)
        change = slope - new_slope
        if step @ change > 1e-8 * (step @ step):
            # The update is applied to the basis, so that the next Hessian is the identity again.
            unit = step / np.linalg.norm(step)
            update = np.eye(len(step)) + np.outer(
                step, unit / np.sqrt(step @ change) - change / (step @ change)
            )
            basis, new_slope = basis @ update, new_slope @ update
        slope = new_slope
    return Point(here, basis)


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
        length /= 4
        reached = likelihood.at(start.hyper + length * move, start)
    return 0.0, start


def profile_path(
    likelihood: Likelihood,
    start: Optimum,
    j: int,
    step: float,
    *,
    until: float,
    precision: float,
    patient: bool = False,
) -> tuple[list[Point], Ending]:
    """Points on one side of the start, until the signed root of the deviance reaches `until`.

    A `patient` path does not take a level stretch for the end. The points serve as warm starts.
    """
    is_log, tolerance = likelihood.logarithmic[j], likelihood.tolerance
    tangent, point = _conditioned(start, j)
    points: list[Point] = []
    top, root, change, level_steps = start.value, 0.0, np.inf, 0
    first = min(abs(step), 1.0) if is_log else abs(step)
    unit = 1.0 if is_log else abs(start.limits[j][j]) if j in start.limits else np.inf
    longest = abs(step) * 2.0**13 if np.isinf(unit) else unit
    for _ in range(70 if np.isfinite(unit) else 30):
        is_read_off = INTERVAL_ROOTS[0] < root < INTERVAL_ROOTS[1] and not level_steps
        allowed = min(longest, unit / 2) if is_read_off else longest
        step = float(np.clip(step, -allowed, allowed))
        # As the path levels off, the corrections must get more precise for that to show.
        needed = np.clip(change / 100, tolerance / 100, precision)
        new = _corrected(likelihood, point, step * tangent, j, start.limits, needed)
        if np.isnan(new.value) and (extended := likelihood.extended(point.here)):
            likelihood = extended
            continue
        fallen = np.sqrt(2 * max(top - new.value, 0)) if np.isfinite(new.value) else np.inf
        if fallen - root > 2 * STRIDE:
            longest = abs(step) / 2 if np.isinf(fallen) else longest
            if longest < 0.02 * max(abs(point.hyper[j] - start.hyper[j]), first):
                return points, "lost"
            step *= max(STRIDE / (fallen - root), 0.25)
            continue
        change = abs(new.value - point.value)
        is_level = change < (abs(step) if is_log else 1.0) * tolerance / 5
        level_steps = level_steps + 1 if is_level else 0
        tangent, top = (new.hyper - point.hyper) / step, max(top, new.value)
        points.append(point := Point(new.here.as_warm_start(), new.basis))
        if fallen >= until:
            return points, "falls"
        if (level_steps >= 2 and not patient) or (level_steps >= 15 and np.isinf(unit)):
            return points, "level"
        step *= np.clip(STRIDE / max(fallen - root, 1e-9), 0.5, 2)
        root = fallen
    return points, "level" if level_steps else "rises" if points and root == 0 else "lost"


def _conditioned(start: Optimum, j: int) -> tuple[Array, Point]:
    """The path's direction, and the start with a basis that leaves this coordinate alone."""
    if j in start.limits:
        return start.limits[j] / start.limits[j][j], start
    row = start.basis[j]
    basis = start.basis @ np.linalg.qr(row[:, None], mode="complete")[0][:, 1:]
    basis[j] = 0
    return start.basis @ row / (row @ row), Point(start.here, basis)


def _corrected(
    likelihood: Likelihood,
    last: Point,
    move: Array,
    j: int,
    limits: Mapping[int, Array],
    precision: float,
) -> Point:
    """The maximum over the other coordinates, after the predicted `move`."""
    here = likelihood.at(last.hyper + move, last.here)
    point = bfgs(likelihood, Point(here, last.basis), precision)
    for k, outward in limits.items():
        if k != j and np.isfinite(point.value) and not (point.basis[k].any() or outward[j]):
            point = _released(likelihood, point, k, outward, precision)
    return point


def _released(
    likelihood: Likelihood, point: Point, k: int, outward: Array, precision: float
) -> Point:
    """Away from the maximum, what was on a boundary may come off it."""
    best = here = point.here
    for _ in range(20):
        here = likelihood.at(here.hyper - outward, here)
        if not here.value > best.value - likelihood.tolerance:
            break
        best = here if here.value > best.value else best
    if best.value < point.value + likelihood.tolerance:
        return point
    free = np.union1d(np.flatnonzero(point.basis.any(axis=1)), [k])
    return bfgs(likelihood, with_axes(likelihood, Point(best, point.basis), free), precision)
