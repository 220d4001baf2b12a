"""Converge on a maximum, and say what kind it is: interior, on a boundary, flat or unbounded."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pmdecide.empirical.marginal.climb import FURTHEST_LOG, ascend, climb, with_axes
from pmdecide.empirical.marginal.joint import listed
from pmdecide.empirical.marginal.peak import Peak, Point
from pmdecide.empirical.marginal.ridge import Ending, walk
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.numerics.target import Array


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
        error, move = peak.errors[j], peak.ridge(j)
        reach = float(surface.reach(move, 1.0))
        falls = [peak.value - surface.value(peak.hyper + side * move / reach) for side in (1, -1)]
        is_log = surface.joint.logarithmic[j]
        if not is_regular or (is_log and error > 1) or not 0.15 < min(falls) * reach**2 < 2:
            inflation = error / with_axes(surface, peak, np.array([j])).basis[j, 0]
            doubts[int(j)] = error * is_log + min(inflation, 1e3) / 1e3
    return sorted(doubts, key=lambda j: -doubts[j])


def _is_smooth(surface: Surface, peak: Peak, j: int) -> bool:
    """At a kink, the curvature depends on the step that measured it."""
    move = peak.ridge(j)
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
    hyper = end.hyper
    if not surface.joint.logarithmic[j]:
        direction *= abs(edge.hyper[j] - path[0].hyper[j]) / 12
        # Steps that double go so far out that a profile would never get back to the slope.
        for steps in 2 ** np.arange(12, -1, -1):
            if surface.value(hyper - steps * direction) > end.value - surface.tolerance / 1e3:
                hyper = hyper - steps * direction
    return Peak(hyper, surface.value(hyper), axes.basis, {**peak.limits, j: direction})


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
        "data do not identify it and there is no one maximum. Redundant variables do that, and so "
        "do predictors that separate the outcomes. Leave it out of var_names, so that its prior "
        "settles it, or fix it in the model."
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
