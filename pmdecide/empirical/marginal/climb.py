"""Go uphill on a surface that may be badly scaled, level in places and undefined in others."""

from collections.abc import Callable

import numpy as np

from pmdecide.empirical.marginal.peak import Point
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.numerics.target import Array, Indices

LONGEST_STEP = 2.0
FURTHEST_LOG = 200.0


def ascend(
    surface: Surface,
    hyper: Array,
    free: Indices,
    known: Callable[[Array], bool] = lambda hyper: False,
    basis: Array | None = None,
) -> Point:
    """Climb and rescale by turns, until that gains nothing or reaches a `known` place."""
    point = Point(hyper, surface.value(hyper), np.eye(len(hyper))[:, free])
    if basis is not None and not known(hyper):
        point = climb(surface, Point(hyper, point.value, basis), surface.tolerance, known, 10)
    for round_ in range(12):
        if not np.isfinite(point.value) or known(point.hyper):
            break
        higher = climb(surface, with_axes(surface, point, free), surface.tolerance / 100, known)
        if round_ and higher.value < point.value + surface.tolerance:
            return Point(higher.hyper, higher.value, point.basis)
        point = higher
    return point


def with_axes(surface: Surface, point: Point, free: Indices) -> Point:
    """The point with a basis along the axes, each scaled to the curvature there."""
    basis = np.eye(len(point.hyper))[:, free]
    for column, j in enumerate(free):
        guess = np.abs(point.basis[j]).max(initial=0.0) or 1.0
        basis[j, column] = _scale(surface, point, j, guess)
    return Point(point.hyper, point.value, basis)


def _scale(surface: Surface, point: Point, j: int, step: float) -> float:
    axis = np.eye(len(point.hyper))[j]
    longest = 0.5 if surface.joint.logarithmic[j] else 1e15
    step = min(step, longest)
    for _ in range(20):
        sides = [surface.value(point.hyper + side * step * axis) for side in (1, -1)]
        bend = abs(sum(sides) - 2 * point.value) / (1 + 1e-6 * abs(point.value))
        if not bend < 10:
            longest = step / 2
            step /= min(np.sqrt(bend), 30) if np.isfinite(bend) else 4
        elif bend < 0.01 and step < longest:
            step = min(step / np.sqrt(bend + 1e-4), longest)
        else:
            return step / np.sqrt(max(bend, 1e-5) * (1 + 1e-6 * abs(point.value)))
    return step


def climb(
    surface: Surface,
    start: Point,
    precision: float,
    known: Callable[[Array], bool] = lambda hyper: False,
    steps: int | None = None,
) -> Point:
    """BFGS, until the next step is expected to gain less than `precision`."""
    hyper, value, basis = start.hyper, start.value, start.basis
    if not basis.shape[1] or not np.isfinite(value):
        return start
    slope = surface.slope(hyper, basis)
    for _ in range(steps or 25 + 3 * len(slope)):
        if not precision < slope @ slope / 2 < np.inf:
            break
        length, reached = _line_search(surface, hyper, value, basis @ slope, float(slope @ slope))
        if not length:
            break
        hyper, value, step = hyper + length * basis @ slope, reached, length * slope
        if surface.reach(hyper) > FURTHEST_LOG or known(hyper):
            break
        new_slope = surface.slope(hyper, basis)
        change = slope - new_slope
        if step @ change > 1e-8 * (step @ step):
            # The BFGS update, applied to the basis so that the next Hessian is the identity again.
            unit = step / np.linalg.norm(step)
            update = np.eye(len(step)) + np.outer(
                step, unit / np.sqrt(step @ change) - change / (step @ change)
            )
            basis, new_slope = basis @ update, new_slope @ update
        slope = new_slope
    return Point(hyper, value, basis)


def _line_search(
    surface: Surface, hyper: Array, value: float, move: Array, slope: float
) -> tuple[float, float]:
    longest = LONGEST_STEP / float(surface.reach(move, 1e-3))
    length = min(1.0, longest)
    reached = surface.value(hyper + length * move)
    if reached > value + 0.6 * length * slope:
        while length < longest and reached > value + surface.tolerance:
            longer = min(2.5 * length, longest)
            if not (further := surface.value(hyper + longer * move)) > reached + surface.tolerance:
                break
            length, reached = longer, further
    for _ in range(25):
        if np.inf > reached >= value + 0.05 * length * slope:
            return length, reached
        if length * slope < surface.tolerance / 100:
            break
        length /= 4
        reached = surface.value(hyper + length * move)
    return 0.0, value
