"""The highest maximum of a likelihood, and its kind: interior, on a boundary, flat or unbounded.

The search is a multistart, from the peaks of a scan along each axis and from random points. A scan
covers the whole range, and is refined wherever it shows ripples. The best top is taken as it is if
it is a parabola's. Any other is settled by the central path of a `barrier`.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from pmdecide.empirical.barrier import (
    LOG_RANGE,
    Barrier,
    central_path,
    centred_barrier,
    flat_move,
    held_inside,
    holding_idle,
    is_parabola,
    likeliest_across,
    limit_of,
    running,
    unpenalised,
)
from pmdecide.empirical.bfgs import (
    FLAT,
    FURTHEST_LOG,
    SAFE_STEP,
    Coverage,
    Optimum,
    Point,
    ascend,
    basis_holding,
    bfgs,
    newton_steps,
    profile_direction,
    with_covariance,
    with_diagonal_basis,
)
from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.errors import ConvergenceError, ModelError, PmdecideError
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Mask

# Of one round. Once several maxima are known, there are FINER times the restarts and the points.
RESTARTS, MAX_SCANNED, MAX_PEAKS, FINER = 4, 12, 6, 3
# Another round follows only a higher or a second maximum, so more of them mean countless ripples.
MAX_ROUNDS = 6
# The spread of the restarts: a factor of 4.5 in a scale, and in standard errors in a location.
LOG_JUMP, JUMP = 1.5, 3.0
# About how many evaluations a scan or a restart takes.
USUAL_COST = 25
# Of a scan: on each side at first, and in all once it is refined.
MAX_SCAN_STEPS, MAX_SCAN_POINTS = 40, 1000
# In nats: a scan with no end gives up after falling this far. A shallower dip parts no two maxima.
DEEPEST_VALLEY, SHALLOWEST_VALLEY = 1000.0, 0.01
# In tolerances: rounding near a boundary can make one top seem this much higher than another.
SLIGHT = 5
# In a basis of supposed standard errors, a smaller curvature is measured again in a better one.
REGULAR = 0.02
# A ridge is long if it is this many times its width. Five rounds follow one of up to 10 ** 9 times.
LONG_RIDGE, RIDGE_ROUNDS = 30.0, 5
# The range of a smooth top's curvature as a share of its own, over so many standard errors.
SMOOTH, SMOOTH_STEPS = (0.7, 2.0), (0.2, 0.05)
# In tolerances, the first weights of the barrier: the usual one, and one that keeps near the top
# in case that slid to a lower maximum.
USUAL_WEIGHT, LIGHT_WEIGHT = 500.0, 50.0
# In a log. The first of these that changes a smooth value at all changes only its last digits.
NUDGES = (1e-9, 1e-7, 1e-5, 1e-3)
# A log that is this far out and still rising has no end. Twice as far, only rounding stops it.
FAR_OUT = 12.0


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
    optimum, others, refusal = survey(likelihood, first, starts)
    if refusal:
        raise refusal
    return optimum, others


def survey(
    likelihood: Likelihood, first: Point, starts: Sequence[Array] = ()
) -> tuple[Optimum, list[Point], PmdecideError | None]:
    """As `search`, with any refusal of the highest top. One that is refused may still guide."""
    best, found, rng = first, [first], fixed_stream()
    optimum, refusal = _tried(likelihood, best)
    for _ in range(MAX_ROUNDS):
        had_several, height = len(found) > 1, optimum.value + optimum.shortfall
        tops, coverage = _explore(likelihood, optimum, found, starts, rng, bool(refusal))
        highest, found, starts = max([best, *tops], key=lambda top: top.value), found + tops, ()
        if highest.value > max(height, best.value) + SLIGHT * likelihood.tolerance:
            optimum, refusal = _tried(likelihood, best := highest)
        elif had_several or not tops:
            break
    else:
        coverage = "unfinished"
    others = [
        point
        for point in sorted(found, key=lambda point: -point.value)
        if point is not best
        and _has_valley_between(likelihood, point, optimum)
        and _is_stationary(likelihood, point)
    ]
    return replace(optimum, coverage=coverage), others, refusal


def _tried(likelihood: Likelihood, top: Point) -> tuple[Optimum, PmdecideError | None]:
    """A refusal waits, since it may be of a top that is not the highest."""
    try:
        return settle(likelihood, top.here, top.basis), None
    except (ConvergenceError, ModelError) as refusal:
        if likelihood.reach(top.hyper) > 2 * FAR_OUT:
            raise
        return Optimum(top.here, with_diagonal_basis(likelihood, top).basis), refusal


def _explore(
    likelihood: Likelihood,
    optimum: Optimum,
    found: Sequence[Point],
    starts: Sequence[Array],
    rng: np.random.Generator,
    is_refused: bool,
) -> tuple[list[Point], Coverage]:
    """New tops, from as many scans and then restarts as can be spared. Bounded axes go first.

    A boundary is always scanned: it is a maximum whenever the most precise groups agree.
    """
    logarithmic, fineness = likelihood.logarithmic, FINER if len(found) > 1 else 1
    spare = np.inf if len(found) > 1 else max(likelihood.spare / USUAL_COST, len(optimum.limits))
    if spare < 1:
        return [], "brief"
    penalised, base = held_inside(likelihood, optimum)
    is_inside = ~np.isin(np.arange(len(logarithmic)), list(optimum.limits))
    axes = np.lexsort([~logarithmic, is_inside])[: int(min(MAX_SCANNED, spare))]
    here, errors = unpenalised(base.here), base.conditional_errors
    scans = [_scan(likelihood, here, j, errors[j], fineness, is_refused) for j in axes]
    hypers = [peak for peaks, _ in scans for peak in peaks]
    coverage: Coverage = "whole" if all(is_done for _, is_done in scans) else "unfinished"
    # Restarts look off the axes, and a single axis has been scanned whole.
    restarts = RESTARTS if len(logarithmic) > 1 else 0
    if spare >= len(axes) + restarts:
        normals = rng.standard_normal((fineness * restarts // 2, len(logarithmic)))
        # Locations keep their correlation, since a long ridge has no likelihood beside it.
        along = normals @ base.basis.T / base.errors * penalised.barrier.scales
        jumps = np.where(logarithmic, LOG_JUMP * normals, JUMP * fineness * along)
        hypers += [*starts, *(base.hyper + np.vstack([jumps, -jumps]))]
    elif coverage == "whole":
        coverage = "brief"

    known = [base, *(Point(penalised.scored(top.here), top.basis) for top in found[1:])]
    is_known, tops = partial(_is_near, likelihood, found=known), list[Point]()
    for hyper in hypers:
        end = ascend(penalised, penalised.at(hyper, base.here), is_known, base.basis)
        if not np.isfinite(end.value) or is_known(end.here):
            continue
        if _is_rounding(likelihood, top := Point(unpenalised(end.here), end.basis)):
            continue
        known.append(end)
        if top.value > optimum.value + SLIGHT * likelihood.tolerance or all(
            _has_valley_between(likelihood, top, other) for other in [optimum, *found, *tops]
        ):
            tops.append(ascend(likelihood, top.here))
    return tops, coverage


def _scan(
    likelihood: Likelihood, top: Evaluation, j: int, error: float, fineness: int, is_refused: bool
) -> tuple[list[Array], bool]:
    """The highest other peaks along an axis, and whether all of its ripples were resolved.

    A top that is refused may be only a plateau on which the search began, so that is crossed.
    """
    axis, is_log = np.eye(len(top.hyper))[j], likelihood.logarithmic[j]
    heights, is_angle = {0.0: top.value}, likelihood.joint.angles[j]
    for side in (-1, 1):
        end = LOG_RANGE + max(-side * top.hyper[j], 0) if is_log else error * 2**16
        end = np.pi if is_angle else end
        longest = 1 / fineness if is_log or is_angle else np.inf
        last, distance, step, level_steps = top, 0.0, min(2 * error, longest), 0
        for _ in range(MAX_SCAN_STEPS * fineness):
            if is_refused and abs(last.value - top.value) < SHALLOWEST_VALLEY:
                end, level_steps = max(end, distance + LOG_RANGE * is_log), 0
            if distance > end or level_steps >= 2 * fineness:
                break
            distance += step
            here = likelihood.at(top.hyper + side * distance * axis, last)
            if not here.value > (-np.inf if is_log else top.value - DEEPEST_VALLEY):
                break
            is_level = abs(here.value - last.value) < 2 * SLIGHT * likelihood.tolerance / fineness
            heights[side * distance], level_steps = here.value, (level_steps + 1) * is_level
            last, step = here, min(2 ** (1 / fineness) * step, longest)
    while True:
        places, values = np.array(sorted(heights.items())).T
        is_peak, is_turn = _turning_points(values, SLIGHT * likelihood.tolerance)
        # A ripple is resolved once it has several points on each slope.
        is_rough = np.convolve(is_turn, np.ones(6))[3:-3] > 1
        is_rough &= np.diff(places) > min(error, 1) / 2
        if not is_rough.any() or len(places) >= MAX_SCAN_POINTS:
            break
        # Higher maxima are likelier near this one, so the points are densest here.
        widths = is_rough * np.diff(np.arctan(places) if is_log else np.arcsinh(places / error))
        last = top
        for place in (places[:-1] + np.diff(places) / 2)[widths > widths.max() / 2]:
            here = likelihood.at(top.hyper + place * axis, last)
            last = here if np.isfinite(here.value) else last
            heights[place] = last.value if last is here else values.min()
    highest = np.argsort(-values)
    peaks = places[highest][(is_peak & (places != 0))[highest]][:MAX_PEAKS]
    return list(top.hyper + np.outer(peaks, axis)), not is_rough.any()


def _turning_points(values: Array, slight: float) -> tuple[Mask, Mask]:
    """The peaks, either end among them, and the inner points at which the values turn round."""
    changes = np.diff(np.r_[-np.inf, values, -np.inf])
    places = np.flatnonzero(np.abs(changes) > slight)
    signs = np.sign(changes[places])
    turns = np.zeros(len(values))
    turns[places[:-1]] = np.diff(signs)
    is_inner = np.isin(np.arange(len(values)), places[1:-2])
    # On a level top, the highest point stands for the peak.
    is_peak = np.zeros(len(values), bool)
    for start, stop in pairwise(places):
        is_peak[start + np.argmax(values[start:stop])] = turns[start] < 0
    return is_peak, (turns != 0) & is_inner


def _is_near(likelihood: Likelihood, here: Evaluation, found: Sequence[Point]) -> bool:
    """Whether an ascent has come to where a known maximum's curvature explains the value."""
    for point in found:
        offset = here.hyper - point.hyper
        offset -= likelihood.joint.angles * 2 * np.pi * np.round(offset / (2 * np.pi))
        distance = np.linalg.norm(np.linalg.lstsq(point.basis, offset)[0])
        fall, expected = point.value - here.value, distance**2 / 2
        if distance < 3 and abs(fall - expected) < SHALLOWEST_VALLEY + expected / 2:
            return True
    return False


def _is_rounding(likelihood: Likelihood, top: Point) -> bool:
    """Far out, rounding makes tops of its own. Their value changes by jumps, or not at all."""
    for move in np.outer(NUDGES, likelihood.logarithmic):
        if (changes := likelihood.beside(top.here, move) - top.value).any():
            return not (np.abs(changes) < likelihood.tolerance).all()
    return bool(likelihood.logarithmic.any())


def _has_valley_between(likelihood: Likelihood, one: Point, other: Point) -> bool:
    """A dip on the straight way counts only if no ridge leads round it."""
    floor, way = min(one.value, other.value) - SHALLOWEST_VALLEY, other.hyper - one.hyper
    units = one.units(likelihood.logarithmic)
    for share in (0.5, 0.25, 0.75, 0.1):
        if (here := likelihood.at(one.hyper + share * way, one.here)).value < floor:
            across = Point(
                here,
                basis_holding(
                    with_diagonal_basis(likelihood, Point(here, one.basis)).basis, way / units**2
                ),
            )
            if (
                not bfgs(likelihood, across, likelihood.tolerance, lambda x: x.value > floor).value
                > floor
            ):
                return True
    return False


def _is_stationary(likelihood: Likelihood, point: Point) -> bool:
    slope = likelihood.slope(point.here, point.basis)
    return bool(slope @ slope < 100 * likelihood.tolerance)


def settle(likelihood: Likelihood, start: Evaluation, basis: Array) -> Optimum:
    """Converge from near a maximum, which may be on a boundary.

    A boundary may hold for only some values of what it makes idle. The likelihood just inside it
    shows which, and a climb from the best of them finds any higher maximum there.
    """
    optimum = _settled(likelihood, start, basis)
    if not (optimum.approach and optimum.idle):
        return optimum
    here = likelihood.at(optimum.hyper + optimum.approach.inside, optimum.here)
    for j in optimum.idle:
        here = likeliest_across(likelihood, optimum.approach.barrier, here, j)
    top = ascend(likelihood, here)
    if top.value > optimum.value + SLIGHT * likelihood.tolerance:
        return _settled(likelihood, top.here, top.basis)
    return optimum


def _settled(likelihood: Likelihood, start: Evaluation, basis: Array) -> Optimum:
    if likelihood.reach(start.hyper) > FURTHEST_LOG or not np.isfinite(start.value):
        raise _no_maximum(likelihood, start)
    top, is_regular = _converged(likelihood, Point(start, basis))
    if not is_regular and (further := _along_a_long_ridge(likelihood, top)):
        top, is_regular = _converged(likelihood, further)
    if (found := centred_barrier(likelihood, top)) is None:
        if not is_regular:
            raise _no_maximum(likelihood, top.here)
        return _interior(likelihood, top)
    (barrier, centre), tolerance = found, likelihood.tolerance
    floor, refusal = top.value - SLIGHT * tolerance, None
    for point, weight in ((centre, USUAL_WEIGHT), (top, LIGHT_WEIGHT)):
        if not (stages := central_path(likelihood, barrier, point, weight)):
            continue
        last, runs = stages[-1][1], running(stages).any()
        optimum = limit_of(stages, tolerance) if runs else Optimum(last.here, last.basis)
        optimum = holding_idle(likelihood, optimum)
        if flat := flat_move(likelihood, barrier, last, optimum):
            if last.value > top.value + SLIGHT * tolerance:
                # The path has led to a higher top, for which this barrier is centred on a plateau.
                return _settled(likelihood, last.here, last.basis)
            refusal = _flat(likelihood, barrier, optimum, *flat)
            # A path that has slid to a lower plateau says nothing of the top.
            if last.value > floor:
                break
        elif runs and optimum.value + 1.5 * optimum.shortfall > floor:
            return optimum
        elif not runs:
            end, is_regular = _converged(likelihood, bfgs(likelihood, last, tolerance / 100))
            if is_regular and end.value > floor and _is_smooth(likelihood, end):
                return _interior(likelihood, end)
    raise refusal or _no_maximum(likelihood, top.here)


def _along_a_long_ridge(likelihood: Likelihood, top: Point) -> Point | None:
    """The top, if what seems flat is a parabola, as it is for the slopes of a year and its square.

    Each measurement lengthens the basis along such a ridge at most a hundredfold.
    """
    is_linear, errors = ~likelihood.logarithmic, top.conditional_errors
    if not (top.errors > LONG_RIDGE * errors)[is_linear].any():
        return None
    point = Point(top.here, np.diag(errors)[:, is_linear])
    for _ in range(RIDGE_ROUNDS):
        point, least = with_covariance(likelihood, point)
        point = bfgs(likelihood, point, likelihood.tolerance)
        if least > REGULAR:
            break
    else:
        return None
    if not all(is_parabola(likelihood, point, move) for move in point.basis.T):
        return None
    basis = np.hstack([point.basis, with_diagonal_basis(likelihood, point).basis[:, ~is_linear]])
    return bfgs(likelihood, Point(point.here, basis), likelihood.tolerance)


def refined(likelihood: Likelihood, optimum: Optimum) -> Optimum:
    """The same maximum, on a more accurate likelihood."""
    end = _interior(likelihood, _converged(likelihood, optimum.on(likelihood))[0])
    return replace(optimum, here=end.here, basis=end.basis)


def _converged(likelihood: Likelihood, point: Point) -> tuple[Point, bool]:
    """The top with a root of the covariance as its basis, and whether that is regular."""
    for _ in range(4):
        measured, least = with_covariance(likelihood, point)
        point = bfgs(likelihood, measured, likelihood.tolerance)
        if point.value < measured.value + 5 * likelihood.tolerance:
            point = Point(point.here, measured.basis)
            if not FLAT < least < REGULAR or likelihood.reach(point.basis).max() > 10:
                return point, least > REGULAR
    return point, False


def _interior(likelihood: Likelihood, top: Point) -> Optimum:
    end, left = newton_steps(likelihood, top, likelihood.tolerance / 100)
    if not left < SAFE_STEP:
        raise _no_maximum(likelihood, top.here)
    return Optimum(end.here, end.basis)


def _is_smooth(likelihood: Likelihood, top: Point) -> bool:
    """At a kink, a longer step shows less curvature. Beside a plateau it may show some more.

    So it does on a ridge that bends, where a shorter step decides.
    """
    for axis in np.eye(len(top.hyper)):
        move = profile_direction(top.basis, axis)
        for length in np.divide(SMOOTH_STEPS, likelihood.reach(move, 1.0)):
            curvature = 2 * top.value - likelihood.beside(top.here, length * move).sum()
            slack = np.array([-1, 1]) * likelihood.tolerance / 5
            least, most = np.multiply(SMOOTH, length**2) + slack
            if not most < curvature < np.inf:
                break
        if not least < curvature < most:
            return False
    return True


def _flat(
    likelihood: Likelihood, barrier: Barrier, optimum: Optimum, j: int, move: Array
) -> ModelError:
    listed, scales = likelihood.joint.listed, with_diagonal_basis(likelihood, optimum).errors
    moves = np.abs(barrier.chart @ move) > 0.01 * np.minimum(scales, barrier.scales)
    partners = [k for k in np.flatnonzero(moves).tolist() if k != j]
    given = f"With {listed(optimum.limits)} on a boundary, the" if optimum.limits else "The"
    along = f", together with {listed(partners)}" if partners else ""
    return ModelError(
        f"{given} marginal likelihood is flat in {listed([j])}{along}, so the "
        "data do not identify it and there is no one maximum. Redundant variables do that, and so "
        "do predictors that separate the outcomes. Leave it out of var_names, so that its prior "
        "settles it, or fix it in the model. If a variable matters only in a narrow range, as the "
        "place of a peak does, give it an initval there."
    )


def _no_maximum(likelihood: Likelihood, top: Evaluation) -> ModelError | ConvergenceError:
    listed, distances = likelihood.joint.listed, np.abs(top.hyper) * likelihood.logarithmic
    j = int(np.argmax(distances))
    beyond = top.hyper + np.sign(top.hyper) * (np.arange(len(distances)) == j)
    if distances[j] > 2 * FAR_OUT or (
        distances[j] > FAR_OUT and not likelihood.at(beyond, top).value < top.value + 0.1
    ):
        return ModelError(
            f"The marginal likelihood is unbounded: it keeps rising as {listed([j])} "
            "goes to the end of its range, as when a scale can shrink about data that are fitted "
            "exactly. Leave that variable out of var_names, or bound it in the model."
        )
    return ConvergenceError(
        f"No smooth maximum was found in {listed()}. The marginal "
        "likelihood has a kink there, or is still rising where it can no longer be computed. State "
        "any bound in the variable's distribution, or leave the variable out of var_names."
    )
