"""Follow the ridge of a surface: move one coordinate, and maximise over the others."""

from typing import Literal

import numpy as np

from pmdecide.empirical.marginal.climb import climb, with_axes
from pmdecide.empirical.marginal.peak import Peak, Point
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.numerics.target import Array, Indices

Ending = Literal["falls", "level", "lost", "rises"]
STRIDE = 0.8


def walk(
    surface: Surface,
    start: Peak,
    j: int,
    step: float,
    *,
    until: float,
    precision: float,
    patient: bool = False,
) -> tuple[list[Point], Ending]:
    """Points along the ridge, until the signed root of the deviance reaches `until`.

    A `patient` walk does not take a level stretch for the end.
    """
    is_log = surface.joint.logarithmic[j]
    others = start.free[start.free != j]
    tangent, point = _conditioned(surface, start, j, others)
    points, top, root, levels, first = (
        list[Point](),
        start.value,
        0.0,
        0,
        min(abs(step), 1.0) if is_log else abs(step),
    )
    change = np.inf
    unit = 1.0 if is_log else abs(start.limits[j][j]) if j in start.limits else np.inf
    longest = abs(step) * 2.0**13 if np.isinf(unit) else unit
    for _ in range(70 if np.isfinite(unit) else 30):
        # The ends of intervals are read off between these points, so they come closer there.
        allowed = min(longest, unit / 2) if 0.7 < root < 2.6 and not levels else longest
        step = float(np.clip(step, -allowed, allowed))
        # As the ridge levels off, the climbs must get more precise for that to show.
        needed = np.clip(change / 100, surface.tolerance / 100, precision)
        new = _step(surface, point, step * tangent, j, start, needed)
        fallen = np.sqrt(2 * max(top - new.value, 0)) if np.isfinite(new.value) else np.inf
        if np.isnan(new.value) and surface.extend(point.hyper):
            continue
        if fallen - root > 2 * STRIDE:
            longest = abs(step) / 2 if np.isinf(fallen) else longest
            if longest < 0.02 * max(abs(point.hyper[j] - start.hyper[j]), first):
                return points, "lost"
            step *= max(STRIDE / (fallen - root), 0.25)
            continue
        share = abs(step) if is_log else 1.0
        change = abs(new.value - point.value)
        levels = levels + 1 if change < share * surface.tolerance / 5 else 0
        tangent, point, top = (new.hyper - point.hyper) / step, new, max(top, new.value)
        points.append(point)
        if fallen >= until:
            return points, "falls"
        if (levels >= 2 and not patient) or (levels >= 15 and np.isinf(unit)):
            return points, "level"
        step *= np.clip(STRIDE / max(fallen - root, 1e-9), 0.5, 2)
        root = fallen
    return points, "level" if levels else "rises" if points and root == 0 else "lost"


def _conditioned(surface: Surface, start: Peak, j: int, others: Indices) -> tuple[Array, Point]:
    """The ridge's direction, and the start with a basis that leaves this coordinate alone."""
    if j in start.limits:
        return start.limits[j] / start.limits[j][j], start
    row = start.basis[j]
    basis = start.basis @ np.linalg.qr(row[:, None], mode="complete")[0][:, 1:]
    basis[j] = 0
    point = Point(start.hyper, start.value, basis)
    if surface.reach(basis).max(initial=0.0) > 3:
        point = with_axes(surface, point, others)
    return start.basis @ row / (row @ row), point


def _step(
    surface: Surface, last: Point, move: Array, j: int, peak: Peak, precision: float
) -> Point:
    hyper = last.hyper + move
    value = surface.value(hyper)
    if not value > last.value - 3:
        alone = np.where(np.arange(len(move)) == j, hyper, last.hyper)
        if not value >= (plain := surface.value(alone)):
            hyper, value = alone, plain
    point = climb(surface, Point(hyper, value, last.basis), precision)
    for k, direction in peak.limits.items():
        # Away from the maximum, what was on a boundary may come off it.
        if k != j and np.isfinite(point.value) and not (point.basis[k].any() or direction[j]):
            point = _released(surface, point, k, direction, precision)
    return point


def _released(surface: Surface, point: Point, k: int, outward: Array, precision: float) -> Point:
    best, hyper = point, point.hyper
    for _ in range(20):
        hyper = hyper - outward
        if not (value := surface.value(hyper)) > best.value - surface.tolerance:
            break
        best = Point(hyper, value, point.basis) if value > best.value else best
    if best.value < point.value + surface.tolerance:
        return point
    free = np.union1d(np.flatnonzero(point.basis.any(axis=1)), [k])
    return climb(surface, with_axes(surface, best, free), precision)
