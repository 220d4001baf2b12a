"""The highest maximum of a likelihood, and its kind: interior, on a boundary, flat or unbounded.

The search is a multistart, with scans along each axis. The observed information then shows which
coordinates are weakly determined. The profile path of each of those tells a boundary, where the
likelihood levels off on one side, from a flat ridge or a rise without limit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pmdecide.empirical.ascent import (
    FURTHEST_LOG,
    Ending,
    Optimum,
    Point,
    ascend,
    axis_scale,
    bfgs,
    profile_path,
    with_axes,
)
from pmdecide.empirical.likelihood import TOLERANCE, Evaluation, Likelihood
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.streams import fixed_stream
from pmdecide.target import Array

# Each restart and each scanned axis costs about as much as the first ascent.
RESTARTS, MAX_SCANNED = 4, 12
# In nats: a scan gives up after falling this far, and a shallower dip parts no two maxima.
DEEPEST_VALLEY, SHALLOWEST_VALLEY = 60.0, 0.01
# In a basis of supposed standard errors, the information of a regular and of a flat direction.
REGULAR, FLAT = 0.02, 1e-4
# A profile that falls by this many standard errors does not lead to a boundary.
CLEAR_FALL = 0.7
# Methods are judged where the likelihood is this many nats below its limit on a boundary.
INSIDE = 2.0


def first_ascent(
    likelihood: Likelihood, starts: Sequence[Array], near: Evaluation | None = None
) -> Point:
    """From the best of the starts."""
    tried = [likelihood.at(start, near) for start in starts]
    if not (usable := [here for here in tried if np.isfinite(here.value)]):
        raise ConvergenceError(
            f"The marginal likelihood can't be computed at any starting value of "
            f"{likelihood.joint.listed()}. Check that the data are possible under "
            "the model and that all else in it has a proper posterior, or pass idata= or give "
            "these variables an initval."
        )
    return ascend(likelihood, max(usable, key=lambda here: here.value))


def search(
    likelihood: Likelihood, first: Point, starts: Sequence[Array] = ()
) -> tuple[Optimum, list[Point]]:
    """The highest maximum, and the other maxima that scans and restarts about it lead to."""
    best, found, rng = first, [first], fixed_stream()
    is_known = partial(_is_near, found=found, tolerance=likelihood.tolerance)
    for _ in range(6):
        widths = np.where(likelihood.logarithmic, 1.5, 3 * best.errors)
        jumps = widths * rng.standard_normal((RESTARTS // 2, len(widths)))
        restarts = [*starts, *(best.hyper + np.vstack([jumps, -jumps]))]
        tops = _scan(likelihood, with_axes(likelihood, best))
        for start in [*tops, *(likelihood.at(hyper, best.here) for hyper in restarts)]:
            end = ascend(likelihood, start, known=is_known, basis=best.basis)
            if np.isfinite(end.value) and not is_known(end.here):
                found.append(end)
        higher, starts = max(found, key=lambda point: point.value), ()
        if higher.value < best.value + likelihood.tolerance:
            break
        best = higher
    optimum = settle(likelihood, best.here)
    others: list[Point] = []
    for point in sorted(found, key=lambda point: -point.value):
        if all(_has_valley_between(likelihood, point, other) for other in [optimum, *others]):
            others.append(point)
    return optimum, [point for point in others if _is_stationary(likelihood, point)]


def _is_near(here: Evaluation, found: Sequence[Point], tolerance: float) -> bool:
    """Whether an ascent has come to where a known maximum's curvature explains the value."""
    for point in found:
        distance = np.linalg.norm(np.linalg.lstsq(point.basis, here.hyper - point.hyper)[0])
        fall, expected = point.value - here.value, distance**2 / 2
        if distance < 3 and fall > -tolerance and (distance < 0.7 or 0.6 < fall / expected < 1.6):
            return True
    return False


def _has_valley_between(likelihood: Likelihood, one: Point, other: Point) -> bool:
    between = (one.hyper + share * (other.hyper - one.hyper) for share in (0.5, 0.25, 0.75, 0.1))
    floor = min(one.value, other.value) - SHALLOWEST_VALLEY
    return any(likelihood.at(hyper, one.here).value < floor for hyper in between)


def _is_stationary(likelihood: Likelihood, point: Point) -> bool:
    slope = likelihood.slope(point.here, point.basis)
    return bool(slope @ slope < 100 * likelihood.tolerance)


def _scan(likelihood: Likelihood, point: Point) -> list[Evaluation]:
    """Look along the axes for places where the likelihood rises again."""
    logarithmic, slight, tops = likelihood.logarithmic, likelihood.tolerance / 5, []
    for j in np.argsort(~logarithmic, kind="stable")[:MAX_SCANNED]:
        axis = np.eye(len(logarithmic))[j]
        longest = 1.0 if logarithmic[j] else np.inf
        for side in (-1, 1):
            last, top = point.here, None
            step, level_steps = min(2 * point.basis[j, j], longest), 0
            for _ in range(30 if logarithmic[j] else 16):
                here = likelihood.at(last.hyper + side * step * axis, last)
                if not here.value > point.value - DEEPEST_VALLEY:
                    break
                level_steps = level_steps + 1 if abs(here.value - last.value) < slight else 0
                if here.value > last.value + slight:
                    top = here
                elif level_steps >= 2 or (top is not None and not level_steps):
                    break
                last, step = here, min(1.5 * step, longest)
            tops += [] if top is None else [top]
    return tops


def settle(likelihood: Likelihood, start: Evaluation, basis: Array | None = None) -> Optimum:
    """Converge from near a maximum, and follow each weakly determined coordinate to its end."""
    size = len(start.hyper)
    if basis is None:
        basis = with_axes(likelihood, Point(start, np.eye(size))).basis
    optimum, cleared = Optimum(start, basis), set[int]()
    for _ in range(12 + 3 * size):
        if likelihood.reach(optimum.hyper) > FURTHEST_LOG:
            furthest = np.argmax(np.abs(optimum.hyper) * likelihood.logarithmic)
            raise _unbounded(likelihood, int(furthest))
        optimum, is_regular = _with_covariance(likelihood, optimum)
        weak = [j for j in _weak(likelihood, optimum, is_regular) if j not in cleared]
        if not weak and is_regular and all(_is_smooth(likelihood, optimum, j) for j in cleared):
            return _polished(likelihood, optimum)
        if not weak:
            break
        followed = _follow(likelihood, optimum, weak[0])
        if followed is None:
            cleared.add(weak[0])
        else:
            optimum, cleared = followed, set()
    raise _unconverged(likelihood, optimum.free)


def refined(likelihood: Likelihood, optimum: Optimum) -> Optimum:
    """The same maximum, on a more accurate likelihood."""
    return _polished(likelihood, _with_covariance(likelihood, optimum.on(likelihood))[0])


def off_boundary(likelihood: Likelihood, optimum: Optimum) -> Evaluation:
    """On a boundary every model looks normal, so methods are judged a little way inside."""
    here = optimum.on(likelihood).here if optimum.limits else optimum.here
    for outward in optimum.limits.values():
        floor = here.value - INSIDE
        for _ in range(40):
            if not (inside := likelihood.at(here.hyper - outward / 2, here)).value > floor:
                break
            here = inside
    return here


def _with_covariance(likelihood: Likelihood, optimum: Optimum) -> tuple[Optimum, bool]:
    """The optimum with its basis made a root of the covariance, and whether that is regular."""
    is_regular, tolerance = not len(optimum.free), likelihood.tolerance
    for _ in range(4 if len(optimum.free) else 0):
        information = likelihood.information(optimum.here, optimum.basis)
        if not np.isfinite(information).all():
            return optimum, False
        values, vectors = np.linalg.eigh(information)
        basis = optimum.basis @ (vectors / np.sqrt(np.maximum(np.abs(values), FLAT)))
        moved = bfgs(likelihood, Point(optimum.here, basis), tolerance / 10)
        stayed = moved.value < optimum.value + 5 * tolerance
        optimum = Optimum(moved.here, basis if stayed else moved.basis, optimum.limits)
        is_regular = stayed and values[0] > REGULAR
        if is_regular or (stayed and (values[0] < FLAT or likelihood.reach(basis).max() > 10)):
            break
    return optimum, bool(is_regular)


def _weak(likelihood: Likelihood, optimum: Optimum, is_regular: bool) -> list[int]:
    """Coordinates whose ridge does not fall as the curvature says, the worst first."""
    doubts = {}
    for j in optimum.free:
        error, move, is_log = optimum.errors[j], optimum.ridge(j), likelihood.logarithmic[j]
        reach = float(likelihood.reach(move, 1.0))
        # A parabola would fall by a half.
        fall = min(optimum.value - likelihood.beside(optimum.here, move / reach)) * reach**2
        if not is_regular or (is_log and error > 1) or not 0.15 < fall < 2:
            inflation = error / axis_scale(likelihood, optimum, j)
            doubts[int(j)] = error * is_log + min(inflation, 1e3) / 1e3
    return sorted(doubts, key=lambda j: -doubts[j])


def _is_smooth(likelihood: Likelihood, optimum: Optimum, j: int) -> bool:
    """At a kink, the curvature depends on the step that measured it."""
    move = optimum.ridge(j)
    length = 0.2 / likelihood.reach(move, 1.0)
    curvature = 2 * optimum.value - likelihood.beside(optimum.here, length * move).sum()
    return bool(abs(curvature - length**2) < 0.3 * length**2 + likelihood.tolerance / 5)


def _follow(likelihood: Likelihood, optimum: Optimum, j: int) -> Optimum | None:
    """A higher point or a boundary, or None if the profile falls away on both sides."""
    is_log, tolerance = likelihood.logarithmic[j], likelihood.tolerance
    first = 1.0 if is_log else min(axis_scale(likelihood, optimum, j), 1e6)
    inward = -1 if optimum.hyper[j] > 0 else 1

    def go(side: int, patient: bool) -> tuple[list[Point], Ending]:
        path = partial(profile_path, until=CLEAR_FALL, precision=tolerance / 100, patient=patient)
        return path(likelihood, optimum, j, side * first)

    paths = {side: go(side, False) for side in (inward, -inward)}
    for side in paths:
        if all(ending != "falls" for _, ending in paths.values()) and paths[side][1] == "level":
            paths[side] = go(side, True)
    best = max([optimum, *paths[1][0], *paths[-1][0]], key=lambda point: point.value)
    endings = {ending for _, ending in paths.values()}
    for side, (points, ending) in paths.items():
        last = (points or [optimum])[-1]
        if points and not last.value > best.value - tolerance:
            continue
        beyond = last.hyper + side * (np.arange(len(last.hyper)) == j)
        # A rise that only rounding stops, so far out on a log scale, has no end.
        is_cut_off = is_log and ending == "lost" and abs(beyond[j]) > 12
        if ending == "rises" or (is_cut_off and np.isnan(likelihood.at(beyond, last.here).value)):
            raise _unbounded(likelihood, j)
        if ending == "level" and "falls" in endings:
            return _on_boundary(likelihood, optimum, j, [*paths[-side][0][::-1], optimum, *points])
        if ending == "level" and best.value < optimum.value + tolerance:
            raise _flat(likelihood, optimum, j, last.hyper - optimum.hyper)
    if best.value > optimum.value + tolerance:
        moved = ascend(likelihood, best.on(likelihood).here, optimum.free)
        return Optimum(moved.here, moved.basis, optimum.limits)
    for points, ending in paths.values():
        if ending != "falls" and (not points or points[-1].value > optimum.value - tolerance):
            raise _unconverged(likelihood, [j])
    return None


def _on_boundary(likelihood: Likelihood, optimum: Optimum, j: int, path: list[Point]) -> Optimum:
    """`path` runs up the profile and out along its level end. Stop before rounding takes over."""
    top, tolerance = max(point.value for point in path), likelihood.tolerance
    level = next(i for i, point in enumerate(path) if point.value > top - tolerance)
    last = min(level + 2, len(path) - 1)
    edge, before, end = path[level], path[last - 1], path[last]
    direction = (end.hyper - before.hyper) / abs(end.hyper[j] - before.hyper[j])
    axes = with_axes(likelihood, end, optimum.free[optimum.free != j])
    scales = np.where(likelihood.logarithmic, 1.0, axes.errors)
    direction[(np.abs(direction) < 0.05 * scales) & (np.arange(len(scales)) != j)] = 0
    # On a flat ridge that merely ends at a boundary, the others move while the value does not.
    straight = end.hyper + direction * (edge.hyper[j] - end.hyper[j]) / direction[j]
    if likelihood.at(straight, edge.here).value < top - 200 * tolerance:
        raise _flat(likelihood, optimum, j, edge.hyper - straight)
    here = end.on(likelihood).here
    if not likelihood.logarithmic[j]:
        direction *= abs(edge.hyper[j] - path[0].hyper[j]) / 12
        # Steps that double go so far out that a profile would never get back to the slope.
        for steps in 2 ** np.arange(12, -1, -1):
            nearer = likelihood.at(here.hyper - steps * direction, here)
            here = nearer if nearer.value > end.value - tolerance / 1e3 else here
    return Optimum(here, axes.basis, {**optimum.limits, j: direction})


def _polished(likelihood: Likelihood, optimum: Optimum) -> Optimum:
    """Newton steps, too short for the values to judge. A noisy likelihood gets only one."""
    here = optimum.here
    for _ in range(4 if likelihood.tolerance <= TOLERANCE else 1):
        slope = likelihood.slope(here, optimum.basis)
        if not np.linalg.norm(slope) < 0.1:
            raise _unconverged(likelihood, optimum.free)
        here = likelihood.at(here.hyper + optimum.basis @ slope, here)
        if slope @ slope < likelihood.tolerance / 100:
            break
    return replace(optimum, here=here)


def _flat(likelihood: Likelihood, optimum: Optimum, j: int, move: Array) -> ModelError:
    listed, scales = likelihood.joint.listed, with_axes(likelihood, optimum, optimum.free).errors
    partners = [k for k in optimum.free if k != j and abs(move[k]) > 0.1 * min(scales[k], 1e6)]
    given = f"With {listed(optimum.limits)} on a boundary, the" if optimum.limits else "The"
    along = f", if {listed(partners)} moves with it" if partners else ""
    return ModelError(
        f"{given} marginal likelihood is flat in {listed([j])}{along}, so the "
        "data do not identify it and there is no one maximum. Redundant variables do that, and so "
        "do predictors that separate the outcomes. Leave it out of var_names, so that its prior "
        "settles it, or fix it in the model."
    )


def _unbounded(likelihood: Likelihood, j: int) -> ModelError:
    return ModelError(
        f"The marginal likelihood is unbounded: it keeps rising as {likelihood.joint.listed([j])} "
        "goes to the end of its range, as when a scale can shrink about data that are fitted "
        "exactly. Leave that variable out of var_names, or bound it in the model."
    )


def _unconverged(likelihood: Likelihood, coordinates: Iterable[int]) -> ConvergenceError:
    return ConvergenceError(
        f"No smooth maximum was found in {likelihood.joint.listed(coordinates)}. The marginal "
        "likelihood has a kink there, or is still rising where it can no longer be computed. State "
        "any bound in the variable's distribution, or leave the variable out of var_names."
    )
