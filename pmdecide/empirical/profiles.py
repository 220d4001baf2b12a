"""Profile likelihoods of the elements, and the intervals that are read off them.

A profile is followed by predictor and corrector. As in lme4, its steps are about even in the signed
root of the deviance, in which it is interpolated. Unlike there, a spring pulls the element along,
so it may be any function of the hyperparameters, and a light barrier lets the others reach and
leave their boundaries on the way. Profiles are independent jobs, which an executor may compute.
"""

from collections.abc import Callable, Collection
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator, make_interp_spline
from scipy.special import expit, logit, ndtri

from pmdecide.arguments import is_many
from pmdecide.batches import map_jobs
from pmdecide.caching import cached_property
from pmdecide.empirical.barrier import (
    Function,
    Penalised,
    held_inside,
    likeliest_across,
    profile_step,
    unpenalised,
    value_and_slopes,
)
from pmdecide.empirical.bfgs import LONGEST_STEP, Optimum, Point, profile_direction
from pmdecide.empirical.estimates import INFINITIES, Estimates, extremes
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.joint import limited
from pmdecide.empirical.likelihood import Likelihood
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood
from pmdecide.empirical.solution import Solution
from pmdecide.errors import InputError
from pmdecide.streams import fixed_stream
from pmdecide.target import Advance, Array

# The cost of all profiles grows with the square of their number.
MAX_BY_DEFAULT = 12
# A profile needs less precision than the estimate, so its Monte Carlo likelihood has few draws.
PATH_DRAWS = 500
# In the signed root: a step, and how far a profile goes: beyond the 3.3 of a level of 0.999.
STRIDE, FURTHEST_ROOT = 0.8, 3.8
# In the signed root: a point this near an interval's end leaves interpolation little to get wrong.
NEAR_THE_CUT = 0.03
# A parabola takes five. The rest are for plateaus, which are crossed a unit of the log at a time.
MAX_STEPS = 70
# The points of a profile's curve between each two of its path.
SUBDIVISIONS = 16
# For each range of values: a function that frees it, and its inverse.
LINKS: dict[tuple[float, float], tuple[Callable, Callable]] = {
    (0, 1): (logit, expit),
    (-1, 1): (np.arctanh, np.tanh),
    (0, np.inf): (np.log, np.exp),
    (-np.inf, np.inf): (np.positive, np.positive),
}

Ending = Literal["falls", "level", "stalls", "lost"]
"""Why a path stops. One that is level stays so for ever, and one that stalls can go no further."""


@dataclass(frozen=True)
class Profile:
    """Points on a profile in order of their `positions`, and the fall of the likelihood at each.

    `endings` says why it stops, below and above.
    """

    positions: Array
    hypers: Array
    falls: Array
    centre: float
    endings: tuple[Ending, Ending]

    @cached_property
    def curve(self) -> tuple[Array, Array]:
        """Positions on a fine grid, and the signed root of the deviance at each."""
        roots = np.sign(self.positions - self.centre) * np.sqrt(2 * np.maximum(self.falls, 0))
        if len(roots) < 2:
            return self.positions, roots
        knots = np.arange(len(roots))
        grid = np.interp(
            np.linspace(0, knots[-1], SUBDIVISIONS * knots[-1] + 1), knots, self.positions
        )
        monotone = PchipInterpolator(self.positions, roots)(grid)
        quintic = make_interp_spline(self.positions, roots, k=min(5, knots[-1]))(grid)
        # The quintic is the more exact, but it rings where the profile has a corner.
        return grid, quintic if np.abs(quintic - monotone).max() < 0.03 else monotone

    def end(self, root: float) -> float | None:
        """The outermost position at which the signed root has this value, if it gets there."""
        positions, roots = (values[:: 1 if root > 0 else -1] for values in self.curve)
        last = np.flatnonzero(roots / root < 1)[-1]
        if last == len(roots) - 1:
            return None
        share = (root - roots[last]) / (roots[last + 1] - roots[last])
        return float(positions[last] + share * (positions[last + 1] - positions[last]))


@dataclass(frozen=True)
class ProfileJob:
    """`function` has no bounds. If it is on a boundary, `outward` is the sign of the way there.

    `cut` is the signed root at which its interval ends.
    """

    likelihood: Likelihood
    optimum: Optimum
    function: Function
    is_log: bool
    outward: int
    name: str
    cut: float
    max_evaluations: float


@np.errstate(all="ignore")
def profile(job: ProfileJob) -> Profile:
    with limited(f"profiling {job.name}", job.max_evaluations):
        optimum, function = job.optimum.on(job.likelihood), job.function
        penalised, start = held_inside(job.likelihood, optimum)
        top = unpenalised(start.here).value
        if job.outward:
            # The barrier costs a little at each boundary, and only this one counts as a fall.
            top += (optimum.value + optimum.shortfall - top) / len(optimum.limits)
        (below, lower), (above, upper) = (
            ([], "level")
            if side == job.outward
            else _Tracer(job, penalised, top).trace(start, side)
            for side in (-1, 1)
        )
    points = [(optimum.hyper, 0.0)] if job.outward else []
    points += [(start.hyper, top - unpenalised(start.here).value)]
    points += [(knot.point.hyper, knot.fall) for knot in below + above]
    hypers, falls = (np.array(column) for column in zip(*points, strict=True))
    positions = function(hypers)
    order = np.unique(positions, return_index=True)[1]
    return Profile(positions[order], hypers[order], falls[order], positions[0], (lower, upper))


@dataclass(frozen=True)
class _Knot:
    """A point of a profile, with the likelihood's fall from the top and its slope there."""

    point: Point
    position: float
    fall: float
    slope: float

    @property
    def root(self) -> float:
        return float(np.sqrt(2 * max(self.fall, 0)))


class _Tracer:
    """Traces one side of a profile. On the way, draws may be renewed or a rule refined."""

    def __init__(self, job: ProfileJob, penalised: Penalised, top: float) -> None:
        self.job, self.penalised, self.top = job, penalised, top
        self.tolerance = job.likelihood.tolerance
        # To come off a boundary, a coordinate must feel the barrier's push.
        self.precision = self.tolerance * (1 if job.optimum.limits else 5)

    def knot(self, point: Point, slope: float = 0.0) -> _Knot:
        value = unpenalised(point.here).value if np.isfinite(point.value) else -np.inf
        position = self.job.function(point.hyper[None])[0]
        return _Knot(
            Point(point.here.as_warm_start(), point.basis), position, self.top - value, slope
        )

    def trace(self, start: Point, side: int) -> tuple[list[_Knot], Ending]:
        job, barrier, last = self.job, self.penalised.barrier, self.knot(start)
        slopes = value_and_slopes(job.function, start.hyper, barrier.scales)[1]
        tangent = profile_direction(start.basis, slopes)
        error = float(slopes @ tangent)
        tangent = tangent / error
        unit = 1.0 if job.is_log else 1 / float(barrier.reach(tangent)) if job.outward else np.inf
        step = min(STRIDE * error, unit)
        step = first = step / float(self.penalised.reach(step * tangent / LONGEST_STEP, 1.0))
        knots, longest, change, level_steps, short_steps = list[_Knot](), unit, 0.0, 0, 0
        for _ in range(MAX_STEPS):
            new = self._next(last, side * (step := min(step, longest)), tangent)
            if (gain := new.root - last.root) > 2 * STRIDE:
                longest = step / 2 if np.isinf(gain) else longest
                step *= max(STRIDE / gain, 0.25)
                if step < 0.002 * first or longest < 0.05 * first:
                    break
                continue
            if not side * (new.position - last.position) > 0.1 * step:
                # At a corner, the slope that the spring allowed for is no longer the profile's.
                if (short_steps := short_steps + 1) > 2:
                    return knots, "stalls"
                last, step = replace(last, slope=new.slope), step / 2
                continue
            # On the way in from a boundary the changes are small too, but they grow.
            slight = min(5 * self.tolerance, change + self.precision)
            slight = max(slight, barrier.weight * min(new.fall, 1)) * (step / unit or 1.0)
            change, short_steps = abs(new.fall - last.fall), 0
            level_steps = level_steps + 1 if change < slight else 0
            knots += [*self._about_the_cut(last, new), new]
            if new.root >= FURTHEST_ROOT or level_steps >= 2:
                return knots, "level" if level_steps else "falls"
            step *= float(np.clip(STRIDE / max(gain, 1e-9), 0.5, 2))
            last, tangent = new, _secant(last, new)
        # Rounding ends many a path that has all but levelled off.
        return knots, "level" if knots and change < 100 * self.tolerance else "lost"

    def _about_the_cut(self, below: _Knot, above: _Knot) -> list[_Knot]:
        """By false position. Where something reaches a boundary, interpolation is not enough."""
        knots, cut = list[_Knot](), self.job.cut
        if isinstance(self.job.likelihood, MonteCarloLikelihood):
            # Going back takes new draws, and its noise is more than interpolation gets wrong.
            return knots
        while below.root + NEAR_THE_CUT < cut < above.root - NEAR_THE_CUT and len(knots) < 3:
            width, share = (
                above.position - below.position,
                (cut - below.root) / (above.root - below.root),
            )
            guess = replace(below, slope=below.slope + share * (above.slope - below.slope))
            new = self._next(guess, share * width, _secant(below, above))
            if not (
                np.isfinite(new.fall) and 0.01 < (new.position - below.position) / width < 0.99
            ):
                break
            knots.append(new)
            below, above = (new, above) if new.root < cut else (below, new)
        return knots

    def _next(self, last: _Knot, step: float, tangent: Array) -> _Knot:
        move = step * tangent / self.penalised.reach(step * tangent / LONGEST_STEP, 1.0)
        given = self.penalised, last.point, self.job.function
        pull = partial(profile_step, *given, slope=last.slope, precision=self.precision)
        new, slope = pull(move, step)
        # What is idle at the top may be best at any value, and not only at the nearest peak.
        is_near_cut = abs(self.knot(new).root - self.job.cut) < 2 * STRIDE
        for j in self.job.optimum.idle if is_near_cut else ():
            best = likeliest_across(self.penalised, self.penalised.barrier, new.here, j)
            if best.value > new.value + NEAR_THE_CUT:
                new, slope = pull(best.hyper - last.point.hyper, step)
        original, further = self.penalised.original, None
        if np.isnan(new.value):
            further = original.extended(unpenalised(last.point.here))
        elif last.root < self.job.cut:
            further = original.finer_for(unpenalised(new.here))
        if further:
            self.penalised = replace(self.penalised, original=further)
            return self._next(last, step, tangent)
        return self.knot(new, slope)


def _secant(one: _Knot, other: _Knot) -> Array:
    return (other.point.hyper - one.point.hyper) / (other.position - one.position)


@dataclass(frozen=True)
class ElementProfile:
    """`value_at` gives the element's values at the profile's positions."""

    profile: Profile
    value_at: Callable[[Array], Array]
    boundary: float | None

    def curve(self, top: float) -> pd.DataFrame:
        positions, roots = self.profile.curve
        values = self.value_at(positions)
        if self.boundary is not None and np.isfinite(self.boundary):
            values, roots = np.append(values, self.boundary), np.append(roots, 0.0)
        columns = {"value": values, "log_marginal_likelihood": top - roots**2 / 2}
        return pd.DataFrame(columns).sort_values("value", ignore_index=True)

    @np.errstate(all="ignore")
    def interval(self, level: float) -> tuple[float, float]:
        cut, (positions, roots) = ndtri((1 + level) / 2), self.profile.curve
        ends = [self._end(side, cut) for side in (-1, 1)]
        inside = positions[np.abs(roots) <= cut]
        changes = np.diff(self.value_at(inside))
        rises, falls = (np.count_nonzero(side * changes > 0) for side in (1, -1))
        if turns := min(rises, falls):
            reached = extremes(self.value_at, inside)
            # One step the other way is a pole, or else an angle that wraps round.
            if turns > 1 or np.isinf(reached).any():
                return float(np.min([*reached, *ends])), float(np.max([*reached, *ends]))
        return (ends[0], ends[1]) if rises >= falls else (ends[1], ends[0])

    @np.errstate(all="ignore")
    def _end(self, side: int, root: float) -> float:
        """If the profile levels off short of it, the end of the element's range."""
        position, ending = self.profile.end(side * root), self.profile.endings[side > 0]
        last = self.profile.positions[-(side > 0)]
        if position is not None or ending == "stalls":
            return float(self.value_at(np.array([last if position is None else position]))[0])
        if ending != "level":
            return np.nan
        values = self.value_at(last + side * np.r_[0, INFINITIES[0] / 2, INFINITIES])
        near, far, further = np.r_[values[:3], values[3:][~np.isnan(values[3:])]][-3:]
        if abs(further - far) > abs(far - near):
            return float(np.copysign(np.inf, further - far))
        return float(further * (abs(further) > 1e-15 * abs(values[0])))


def requested(hyperparameters: Hyperparameters, names: Any) -> list[int] | None:
    """The elements that `profile=` asks for, or None if it leaves the choice to us."""
    layout, elements = hyperparameters.layout, hyperparameters.element_names
    if names is None or isinstance(names, bool):
        return None if names is None else list(range(layout.size * names))
    chosen: list[int] = []
    for name in names if is_many(names) else [names]:
        if not isinstance(name, str) or name not in (*layout.shapes, *elements):
            raise InputError(
                f"profile names {name!r}. Pass True, False or some of {list(layout.shapes)}."
            )
        is_whole = name in layout.shapes
        chosen += range(layout.size)[layout.slices[name]] if is_whole else [elements.index(name)]
    return chosen


def profiles_of(
    estimates: Estimates,
    solution: Solution,
    elements: Collection[int] | None,
    level: float,
    seed: int,
    executor: Executor | None,
    advance: Advance,
) -> tuple[dict[int, Profile], dict[int, ElementProfile]]:
    """By coordinate of the chart, and by element with the bounded ones first.

    Scales and boundaries are always among them, since the draws with uncertainty need those.
    """
    optimum, likelihood, chart = solution.optimum, solution.likelihood, estimates.chart
    optimum = replace(optimum, here=optimum.here.as_warm_start())
    hyperparameters, owners = estimates.hyperparameters, estimates.coordinate_of
    logarithmic = likelihood.logarithmic
    if elements is None:
        is_cheap = solution.method != "Monte Carlo" and len(optimum.hyper) <= MAX_BY_DEFAULT
        elements = np.flatnonzero(estimates.is_shown & is_cheap)[: 2 * MAX_BY_DEFAULT].tolist()
    wanted = [
        e
        for e in np.flatnonzero(estimates.is_shown).tolist()
        if e in elements or estimates.at_boundary[e] or estimates.is_tied[e] or estimates.is_idle[e]
    ]
    widest = np.argsort(-np.linalg.norm(chart @ optimum.basis, axis=1), kind="stable").tolist()
    scales = [j for j in widest if logarithmic[j]][:MAX_BY_DEFAULT]
    coordinates = sorted({*optimum.limits, *scales, *(owners[e] for e in wanted if e in owners)})
    if isinstance(likelihood, MonteCarloLikelihood):
        likelihood = replace(likelihood.thinned(PATH_DRAWS), seed=seed)

    cut, limit = ndtri((1 + level) / 2), hyperparameters.max_evaluations
    job = partial(ProfileJob, likelihood, optimum, cut=cut, max_evaluations=limit)
    outward = np.sign(chart @ estimates.outward).astype(int)
    listed, names = likelihood.joint.listed, hyperparameters.element_names
    jobs = [
        job(partial(_along, chart[j]), logarithmic[j], outward[j], listed([j])) for j in coordinates
    ]
    links = {e: _link(estimates, e) for e in wanted if e not in owners}
    for e, (free, _) in links.items():
        function = partial(_freed, hyperparameters, e, free)
        jobs.append(job(function, free is not np.positive, estimates.sides[e], repr(names[e])))
    found = []
    for result in map_jobs(profile, jobs, executor):
        found.append(result)
        advance("profiling", 0.65 + 0.15 * len(found) / len(jobs))

    def described(e: int, each: Profile, value_at: Callable[[Array], Array]) -> ElementProfile:
        return ElementProfile(
            each, value_at, estimates.value[e] if estimates.at_boundary[e] else None
        )

    by_coordinate, by_element = dict(zip(coordinates, found, strict=False)), {}
    for e in sorted(owners, key=lambda e: not logarithmic[owners[e]]):
        if (j := owners[e]) in by_coordinate and estimates.is_shown[e]:
            axis = np.linalg.inv(chart)[:, j]
            origin = optimum.hyper - axis * (chart[j] @ optimum.hyper)
            value_at = partial(_on_axis, hyperparameters, e, origin, axis)
            by_element[e] = described(e, by_coordinate[j], value_at)
    for (e, (_, bound)), each in zip(links.items(), found[len(coordinates) :], strict=True):
        by_element[e] = described(e, each, bound)
    return by_coordinate, by_element


def _link(estimates: Estimates, element: int) -> tuple[Callable, Callable]:
    """The element's range is told from its values at points far and wide."""
    hyper = estimates.optimum.hyper
    far = 5 * (1 + np.abs(hyper)) * fixed_stream().standard_normal((200, len(hyper)))
    values = estimates.hyperparameters.elements(np.vstack([hyper, far]))[:, element]
    low, high = np.nanmin(values), np.nanmax(values)
    return next(link for (a, b), link in LINKS.items() if a - 1e-9 <= low and high <= b + 1e-9)


def _along(row: Array, hypers: Array) -> Array:
    return hypers @ row


def _freed(hyperparameters: Hyperparameters, element: int, link: Callable, hypers: Array) -> Array:
    with np.errstate(all="ignore"):
        return link(hyperparameters.elements(hypers)[:, element])


def _on_axis(
    hyperparameters: Hyperparameters, element: int, origin: Array, axis: Array, positions: Array
) -> Array:
    return _freed(hyperparameters, element, np.positive, origin + np.outer(positions, axis))
