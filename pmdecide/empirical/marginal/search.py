"""Look for the highest maximum of a surface, from several starts and along each axis."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pmdecide.empirical.marginal.climb import ascend, with_axes
from pmdecide.empirical.marginal.joint import listed
from pmdecide.empirical.marginal.maximum import settle
from pmdecide.empirical.marginal.peak import Peak, Point
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.errors import ConvergenceError
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

RESTARTS = 4
MAX_SCANNED = 12
# A scan for other maxima gives up once the surface has fallen by this much.
DEEPEST_VALLEY = 60.0


def highest(surface: Surface, starts: Sequence[Array]) -> Point:
    """The end of a climb from the best of the starts."""
    values = np.nan_to_num([surface.value(start) for start in starts], nan=-np.inf, neginf=-np.inf)
    if not np.isfinite(values.max()):
        raise ConvergenceError(
            f"The marginal likelihood can't be computed at any starting value of "
            f"{listed(surface.joint)}. Check that the data are possible under "
            "the model and that all else in it has a proper posterior, or pass idata= or give "
            "these variables an initval."
        )
    return ascend(surface, starts[int(values.argmax())], np.arange(len(starts[0])))


def search(surface: Surface, first: Point, starts: Sequence[Array]) -> tuple[Peak, list[Point]]:
    """The highest maximum, and the other maxima that scans and restarts about it lead to."""
    everything, found = np.arange(len(first.hyper)), [first]
    rng = fixed_stream()
    best, is_known = first, partial(_is_near, surface, found=found)
    for _ in range(6):
        widths = np.where(surface.joint.logarithmic, 1.5, 3 * best.errors)
        jumps = widths * rng.standard_normal((RESTARTS // 2, len(widths)))
        tops = _scan(surface, with_axes(surface, best, everything))
        for start in [*tops, *starts, *(best.hyper + np.vstack([jumps, -jumps]))]:
            end = ascend(surface, start, everything, is_known, best.basis)
            if np.isfinite(end.value) and not is_known(end.hyper):
                found.append(end)
        higher, starts = max(found, key=lambda point: point.value), ()
        if higher.value < best.value + surface.tolerance:
            break
        best = higher
    peak = settle(surface, best.hyper)
    others: list[Point] = []
    for point in sorted(found, key=lambda point: -point.value):
        if all(_is_apart(surface, point, other) for other in [peak, *others]):
            others.append(point)
    return peak, [point for point in others if _is_stationary(surface, point)]


def _is_near(surface: Surface, hyper: Array, found: Sequence[Point]) -> bool:
    """Whether a climb has come to where a known maximum's curvature explains the surface."""
    for point in found:
        distance = np.linalg.norm(np.linalg.lstsq(point.basis, hyper - point.hyper)[0])
        if distance < 3:
            fall, expected = point.value - surface.value(hyper), distance**2 / 2
            if fall > -surface.tolerance and (distance < 0.7 or 0.6 < fall / expected < 1.6):
                return True
    return False


def _is_apart(surface: Surface, one: Point, other: Point) -> bool:
    """Whether a valley lies between them."""
    between = (one.hyper + share * (other.hyper - one.hyper) for share in (0.5, 0.25, 0.75, 0.1))
    floor = min(one.value, other.value) - 0.01
    return any(surface.value(hyper) < floor for hyper in between)


def _is_stationary(surface: Surface, point: Point) -> bool:
    slope = surface.slope(point.hyper, point.basis)
    return bool(slope @ slope < 100 * surface.tolerance)


def _scan(surface: Surface, point: Point) -> list[Array]:
    """Look along the axes for places where the surface rises again."""
    logarithmic, tops = surface.joint.logarithmic, []
    for j in np.argsort(~logarithmic, kind="stable")[:MAX_SCANNED]:
        scale = min(point.basis[j, j], 0.5) if logarithmic[j] else point.basis[j, j]
        for side in (-1, 1):
            hyper, step, levels = point.hyper, 2 * scale, 0
            last, top = point.value, None
            for _ in range(30 if logarithmic[j] else 16):
                hyper = hyper + side * step * np.eye(len(hyper))[j]
                value = surface.value(hyper)
                if not value > point.value - DEEPEST_VALLEY:
                    break
                levels = levels + 1 if abs(value - last) < surface.tolerance / 5 else 0
                if value > last + surface.tolerance / 5:
                    top = hyper
                elif levels >= 2 or (top is not None and not levels):
                    break
                last, step = value, min(1.5 * step, 1.0) if logarithmic[j] else 1.5 * step
            tops += [] if top is None else [top]
    return tops
