"""Find the highest maximum of a surface, and say what kind it is: interior, boundary or none."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.numerics.marginal.climb import FURTHEST_LOG, Point, ascend, climb, with_axes
from pmdecide.numerics.marginal.joint import listed
from pmdecide.numerics.marginal.profile import Ending, Peak, walk
from pmdecide.numerics.marginal.surface import Surface
from pmdecide.numerics.target import Array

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
    rng = np.random.default_rng(0)
    best, is_known = first, partial(_is_near, surface, found=found)
    for _ in range(6):
        widths = np.linalg.norm(best.basis, axis=1)
        widths = np.where(surface.joint.logarithmic, 1.5, 3 * widths)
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


def settle(surface: Surface, hyper: Array, basis: Array | None = None) -> Peak:
    """Converge from near a maximum, and follow each weakly determined coordinate to its end."""
    everything = np.arange(len(hyper))
    point = Point(hyper, surface.value(hyper), np.eye(len(hyper)) if basis is None else basis)
    point = with_axes(surface, point, everything) if basis is None else point
    peak, cleared = Peak(point.hyper, point.value, point.basis), set[int]()
    for _ in range(12 + 3 * len(hyper)):
        if surface.reach(peak.hyper) > FURTHEST_LOG:
            raise _unbounded(
                surface, int(np.argmax(np.abs(peak.hyper) * surface.joint.logarithmic))
            )
        peak, is_regular = _curved(surface, peak)
        weak = [j for j in _weak(surface, peak, is_regular) if j not in cleared]
        if not weak and is_regular and all(_is_smooth(surface, peak, j) for j in cleared):
            return _polished(surface, peak)
        if not weak:
            break
        followed = _follow(surface, peak, weak[0])
        if followed is None:
            cleared.add(weak[0])
        else:
            peak, cleared = followed, set()
    raise _unconverged(surface, peak.free)


def _curved(surface: Surface, peak: Peak) -> tuple[Peak, bool]:
    """The peak with its basis made a root of the covariance, and whether the curvature allows."""
    is_regular = not len(peak.free)
    for _ in range(4 if len(peak.free) else 0):
        information = surface.information(peak.hyper, peak.basis)
        if not np.isfinite(information).all():
            return peak, False
        values, vectors = np.linalg.eigh(information)
        basis = peak.basis @ (vectors / np.sqrt(np.maximum(np.abs(values), 1e-4)))
        moved = climb(surface, Point(peak.hyper, peak.value, basis), surface.tolerance / 10)
        stayed = moved.value < peak.value + 5 * surface.tolerance
        peak = Peak(moved.hyper, moved.value, basis if stayed else moved.basis, peak.limits)
        is_regular = stayed and values[0] > 0.02
        if is_regular or (stayed and (values[0] < 1e-4 or surface.reach(basis).max() > 10)):
            break
    return peak, bool(is_regular)


def _weak(surface: Surface, peak: Peak, is_regular: bool) -> list[int]:
    """Coordinates whose ridge does not fall as the curvature says, the worst first."""
    doubts = {}
    for j in peak.free:
        error = np.linalg.norm(peak.basis[j])
        move = peak.basis @ peak.basis[j] / error
        reach = float(surface.reach(move, 1.0))
        falls = [peak.value - surface.value(peak.hyper + side * move / reach) for side in (1, -1)]
        is_log = surface.joint.logarithmic[j]
        if not is_regular or (is_log and error > 1) or not 0.15 < min(falls) * reach**2 < 2:
            inflation = error / with_axes(surface, peak, np.array([j])).basis[j, 0]
            doubts[int(j)] = error * is_log + min(inflation, 1e3) / 1e3
    return sorted(doubts, key=lambda j: -doubts[j])


def _is_smooth(surface: Surface, peak: Peak, j: int) -> bool:
    """At a kink, the curvature depends on the step that measured it."""
    move = peak.basis @ peak.basis[j] / np.linalg.norm(peak.basis[j])
    length = 0.2 / surface.reach(move, 1.0)
    bend = 2 * peak.value - sum(surface.value(peak.hyper + s * length * move) for s in (1, -1))
    return bool(abs(bend - length**2) < 0.3 * length**2 + surface.tolerance / 5)


def _follow(surface: Surface, peak: Peak, j: int) -> Peak | None:
    """A higher point or a boundary, or None if the ridge falls away on both sides."""
    is_log = surface.joint.logarithmic[j]
    held = peak.limits
    first = 1.0 if is_log else min(abs(with_axes(surface, peak, np.array([j])).basis[j, 0]), 1e6)
    inward = -1 if peak.hyper[j] > 0 else 1

    def go(side: int, patient: bool) -> tuple[list[Point], Ending]:
        precision = surface.tolerance / 100
        return walk(surface, peak, j, side * first, until=0.7, precision=precision, patient=patient)

    walks = {side: go(side, False) for side in (inward, -inward)}
    for side in walks:
        if all(ending != "falls" for _, ending in walks.values()) and walks[side][1] == "level":
            walks[side] = go(side, True)
    best = max([peak, *walks[1][0], *walks[-1][0]], key=lambda point: point.value)
    endings = {ending for _, ending in walks.values()}
    for side, (points, ending) in walks.items():
        is_top = not points or points[-1].value > best.value - surface.tolerance
        beyond = (points or [peak])[-1].hyper + side * (np.arange(len(peak.hyper)) == j)
        is_cut_off = is_log and ending == "lost" and np.isnan(surface.value(beyond))
        if is_top and (ending == "rises" or (is_cut_off and abs(beyond[j]) > 12)):
            raise _unbounded(surface, j)
        if ending == "level" and is_top:
            if "falls" not in endings and best.value < peak.value + surface.tolerance:
                raise _flat(surface, peak, j, points[-1].hyper - peak.hyper)
            if "falls" in endings:
                return _on_boundary(surface, peak, j, [*walks[-side][0][::-1], peak, *points])
    if best.value > peak.value + surface.tolerance:
        moved = ascend(surface, best.hyper, np.arange(len(peak.hyper)) if not held else peak.free)
        return Peak(moved.hyper, moved.value, moved.basis, held)
    if any(
        e != "falls" and (not p or p[-1].value > peak.value - surface.tolerance)
        for p, e in walks.values()
    ):
        raise _unconverged(surface, [j])
    return None


def _on_boundary(surface: Surface, peak: Peak, j: int, path: list[Point]) -> Peak:
    """`path` runs up the ridge and out along its level end. Stop before rounding takes over."""
    top = max(point.value for point in path)
    level = next(i for i, point in enumerate(path) if point.value > top - surface.tolerance)
    edge, before, end = (
        path[i] for i in (level, *np.minimum([level + 1, level + 2], len(path) - 1))
    )
    before = path[-2] if before is end else before
    direction = (end.hyper - before.hyper) / abs(end.hyper[j] - before.hyper[j])
    free = peak.free[peak.free != j]
    axes = with_axes(surface, end, free)
    scales = np.where(surface.joint.logarithmic, 1.0, np.abs(axes.basis).max(axis=1, initial=0.0))
    direction[(np.abs(direction) < 0.05 * scales) & (np.arange(len(scales)) != j)] = 0
    # On a flat ridge that merely ends at a boundary, the others move while the value does not.
    straight = end.hyper + direction * (edge.hyper[j] - end.hyper[j]) / direction[j]
    if surface.value(straight) < top - 200 * surface.tolerance:
        raise _flat(surface, peak, j, edge.hyper - straight)
    if not surface.joint.logarithmic[j]:
        direction *= abs(edge.hyper[j] - path[0].hyper[j]) / 12
    return Peak(end.hyper, end.value, axes.basis, {**peak.limits, j: direction})


def refined(surface: Surface, peak: Peak) -> Peak:
    """The same maximum, on a more accurate surface."""
    return _polished(surface, _curved(surface, replace(peak, value=surface.value(peak.hyper)))[0])


def _polished(surface: Surface, peak: Peak) -> Peak:
    """Newton steps, too short for the values to judge."""
    hyper = peak.hyper
    for _ in range(4):
        slope = surface.slope(hyper, peak.basis)
        if not np.linalg.norm(slope) < 0.1:
            raise _unconverged(surface, peak.free)
        hyper = hyper + peak.basis @ slope
        if slope @ slope < surface.tolerance / 100 or surface.tolerance > 1e-4:
            break
    return replace(peak, hyper=hyper, value=surface.value(hyper))


def _flat(surface: Surface, peak: Peak, j: int, move: Array) -> ModelError:
    scales = np.abs(with_axes(surface, peak, peak.free).basis).max(axis=1)
    partners = [k for k in peak.free if k != j and abs(move[k]) > 0.1 * min(scales[k], 1e6)]
    given = (
        f"With {listed(surface.joint, list(peak.limits))} on a boundary, the"
        if peak.limits
        else "The"
    )
    along = f", if {listed(surface.joint, partners)} moves with it" if partners else ""
    return ModelError(
        f"{given} marginal likelihood is flat in {listed(surface.joint, [j])}{along}, so the "
        "data do not identify it and there is no one maximum. Leave it out of var_names, so that "
        "its prior settles it, or fix it in the model."
    )


def _unbounded(surface: Surface, j: int) -> ModelError:
    return ModelError(
        f"The marginal likelihood is unbounded: it keeps rising as {listed(surface.joint, [j])} "
        "goes to the end of its range, as when a scale can shrink about data that are fitted "
        "exactly. Leave that variable out of var_names, or bound it in the model."
    )


def _unconverged(surface: Surface, coordinates: Iterable[int]) -> ConvergenceError:
    return ConvergenceError(
        f"No smooth maximum was found in {listed(surface.joint, coordinates)}. The marginal "
        "likelihood has a kink there, or is still rising where it can no longer be computed. State "
        "any bound in the variable's distribution, or leave the variable out of var_names."
    )
