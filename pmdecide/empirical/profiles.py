"""Profile likelihoods of the elements, and the intervals that are read off them.

Each is a profile path, interpolated in the signed root of the deviance. An element that is no
coordinate of the optimiser, such as a correlation or one weight of a simplex, is first made one by
reparameterising. Profiles are independent jobs, which an executor may compute.
"""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.interpolate import PchipInterpolator, make_interp_spline
from scipy.special import expit, logit, ndtri

from pmdecide.batches import map_jobs
from pmdecide.caching import cached_property
from pmdecide.empirical.ascent import STRIDE, Ending, Optimum, profile_path
from pmdecide.empirical.estimates import INFINITY, Estimates
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood
from pmdecide.empirical.solution import Solution
from pmdecide.errors import InputError
from pmdecide.streams import fixed_stream
from pmdecide.target import Advance, Array, Mask

# The cost of all profiles grows with the square of their number.
MAX_BY_DEFAULT = 12
# A profile needs less precision than the estimate, so its Monte Carlo likelihood has few draws.
PATH_DRAWS = 500
# The signed root to which a profile goes: beyond the 3.3 of the highest level that is allowed.
FURTHEST_ROOT = 3.8
# The points of a profile's curve between each two of its path.
SUBDIVISIONS = 16
# For each range of values: a function that frees it, and its inverse.
LINKS: dict[tuple[float, float], tuple[Callable, Callable]] = {
    (0, 1): (logit, expit),
    (-1, 1): (np.arctanh, np.tanh),
    (0, np.inf): (np.log, np.exp),
    (-np.inf, np.inf): (np.positive, np.positive),
}


@dataclass(frozen=True)
class Profile:
    """Points on a profile path, in order of coordinate `j`, and the fall of the likelihood at each.

    `endings` says why it stops, below and above. A side that is "level" stays so for ever.
    """

    j: int
    hypers: Array
    falls: Array
    centre: float
    endings: tuple[Ending, Ending]

    @property
    def positions(self) -> Array:
        return self.hypers[:, self.j]

    @property
    def roots(self) -> Array:
        """The signed root of the deviance, which is standard normal in large samples."""
        return np.sign(self.positions - self.centre) * np.sqrt(2 * np.maximum(self.falls, 0))

    @cached_property
    def curve(self) -> tuple[Array, Array]:
        """The same path on a fine grid: its points, and the signed root at each."""
        if len(self.falls) < 2:
            return self.hypers, self.roots
        knots = np.arange(len(self.falls))
        grid = np.interp(
            np.linspace(0, knots[-1], SUBDIVISIONS * knots[-1] + 1), knots, self.positions
        )
        quintic = partial(make_interp_spline, k=min(5, knots[-1]))
        spline = quintic if (np.diff(self.roots) > -0.05).all() else PchipInterpolator
        hypers = PchipInterpolator(self.positions, self.hypers)(grid)
        return hypers, spline(self.positions, self.roots)(grid)

    def end(self, root: float) -> Array | None:
        """The outermost point at which the signed root has this value, if it gets there."""
        hypers, roots = (values[:: 1 if root > 0 else -1] for values in self.curve)
        last = np.flatnonzero(roots / root < 1)[-1]
        if last == len(roots) - 1:
            return None
        share = (root - roots[last]) / (roots[last + 1] - roots[last])
        return hypers[last] + share * (hypers[last + 1] - hypers[last])


@np.errstate(all="ignore")
def profile(likelihood: Likelihood, optimum: Optimum, j: int) -> Profile:
    optimum = optimum.on(likelihood).led_by(j)
    outward = np.sign(optimum.limits[j][j]) if j in optimum.limits else 0
    step = abs(optimum.limits[j][j]) if outward else STRIDE * optimum.errors[j]
    precision = 5 * likelihood.tolerance
    path = partial(profile_path, until=FURTHEST_ROOT, precision=precision, patient=outward != 0)
    (below, lower), (above, upper) = (
        ([], "level") if side == outward else path(likelihood, optimum, j, side * step)
        for side in (-1, 1)
    )
    points = [*below[::-1], optimum, *above]
    falls = optimum.value - np.array([point.value for point in points])
    hypers = np.array([point.hyper for point in points])
    return Profile(j, hypers, falls, optimum.hyper[j], (lower, upper))


@dataclass(frozen=True, eq=False)
class Reparameterised(Likelihood):
    """The `original` likelihood, with a function of the hyperparameters as its coordinate `j`.

    `function` maps rows of hyperparameters to numbers that have no bounds. It is brought to any
    value by moving along `direction`, from where `j` is at its `centre`.
    """

    original: Likelihood
    function: Callable[[Array], Array]
    is_log: bool
    j: int
    direction: Array
    centre: float
    units: Array

    @property
    def tolerance(self) -> float:
        return self.original.tolerance

    @property
    def difference(self) -> float:
        return self.original.difference

    @property
    def logarithmic(self) -> Mask:
        return np.where(self._is_j, self.is_log, self.original.logarithmic)

    @property
    def _is_j(self) -> Mask:
        return np.arange(len(self.units)) == self.j

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        start = near.inner if near else None
        if (own := self._inverse(hyper, start.hyper[self.j] if start else self.centre)) is None:
            return Evaluation(hyper, -np.inf)
        inner = self.original.at(own, start)
        return Evaluation(hyper, inner.value, inner=inner)

    def gradient(self, here: Evaluation) -> Array | None:
        if here.inner is None or (gradient := self.original.gradient(here.inner)) is None:
            return None
        slopes = _value_and_slopes(self.function, here.inner.hyper, self.units)[1]
        rate = gradient @ self.direction / (slopes @ self.direction)
        return np.where(self._is_j, rate, gradient - rate * slopes)

    def extended(self, here: Evaluation) -> Self | None:
        further = self.original.extended(here.inner) if here.inner else None
        return replace(self, original=further) if further else None

    def _inverse(self, hyper: Array, guess: float) -> Array | None:
        """Newton's method for the point at which the function has the value in place `j`."""
        base, unit = np.where(self._is_j, self.centre, hyper), self.units[self.j]
        shift = guess - self.centre
        for _ in range(25):
            shifts = np.outer([shift, shift + 1e-6 * unit], self.direction)
            here, ahead = self.function(base + shifts)
            step = float(np.clip(1e-6 * (hyper[self.j] - here) / (ahead - here), -2, 2))
            shift += step * unit
            if abs(step) < 1e-5:
                return base + shift * self.direction
        return None


def _reparameterised(
    likelihood: Likelihood, optimum: Optimum, function: Callable[[Array], Array], is_log: bool
) -> tuple[Likelihood, Optimum, int]:
    """The arguments of `profile` for a function. It replaces the coordinate that moves it most."""
    units = optimum.units(likelihood.logarithmic)
    value, slopes = _value_and_slopes(function, optimum.hyper, units)
    moving = [k for k, outward in optimum.limits.items() if abs(slopes @ outward) > 0.1]
    direction = optimum.limits[moving[0]] if moving else optimum.basis @ (slopes @ optimum.basis)
    j = moving[0] if moving else int(np.argmax(np.abs(direction * slopes)))
    direction, is_j = direction / direction[j], np.arange(len(units)) == j

    jacobian = np.eye(len(units)) - np.outer(direction, is_j)
    jacobian[j] = slopes
    limits = {k: jacobian @ outward for k, outward in optimum.limits.items()}
    for k, outward in limits.items():
        outward[j] = np.sign(outward[j]) * (k == j)
    basis = jacobian @ optimum.basis
    basis[list(limits)] = 0
    here = Evaluation(np.where(is_j, value, optimum.hyper), optimum.value, inner=optimum.here)
    changed = Reparameterised(
        likelihood.joint, likelihood, function, is_log, j, direction, optimum.hyper[j], units
    )
    return changed, Optimum(here, basis, limits), j


def _value_and_slopes(
    function: Callable[[Array], Array], hyper: Array, units: Array
) -> tuple[float, Array]:
    moves = 1e-4 * np.diag(units)
    values = function(np.vstack([hyper, hyper + moves, hyper - moves]))
    return values[0], np.subtract(*np.split(values[1:], 2)) / (2e-4 * units)


@dataclass(frozen=True)
class ElementProfile:
    """`value_at` gives the element's value at rows of the profile's coordinates."""

    profile: Profile
    value_at: Callable[[Array], Array]
    boundary: float | None

    def curve(self, top: float) -> pd.DataFrame:
        hypers, roots = self.profile.curve
        values = self.value_at(hypers)
        if self.boundary is not None and np.isfinite(self.boundary):
            values, roots = np.append(values, self.boundary), np.append(roots, 0.0)
        columns = {"value": values, "log_marginal_likelihood": top - roots**2 / 2}
        return pd.DataFrame(columns).sort_values("value", ignore_index=True)

    def interval(self, level: float) -> tuple[float, float]:
        cut, (hypers, roots) = ndtri((1 + level) / 2), self.profile.curve
        ends = [self._end(side, cut) for side in (-1, 1)]
        inside = self.value_at(hypers)[np.abs(roots) <= cut]
        rises, falls = (np.count_nonzero(side * np.diff(inside) > 0) for side in (1, -1))
        # One step the other way is an angle that wraps round. More mean that the value turns back.
        if min(rises, falls) > 1:
            return float(np.min([*inside, *ends])), float(np.max([*inside, *ends]))
        return (ends[0], ends[1]) if rises >= falls else (ends[1], ends[0])

    def _end(self, side: int, root: float) -> float:
        """If the profile levels off short of it, the end of the element's range."""
        if (hyper := self.profile.end(side * root)) is not None:
            return float(self.value_at(hyper[None])[0])
        if self.profile.endings[side > 0] != "level":
            return np.nan
        way = side * (np.arange(self.profile.hypers.shape[1]) == self.profile.j)
        with np.errstate(over="ignore"):
            far, further = self.value_at(self.profile.hypers[0] + np.outer([INFINITY, 1e300], way))
        return float(far if far == further else np.copysign(np.inf, further - far))


def requested(hyperparameters: Hyperparameters, names: Any) -> list[int] | None:
    """The elements that `profile=` asks for, or None if it leaves the choice to us."""
    layout, elements = hyperparameters.layout, hyperparameters.element_names
    if names is None or isinstance(names, bool):
        return None if names is None else list(range(layout.size * names))
    chosen: list[int] = []
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        if name not in (*layout.shapes, *elements):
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
    seed: int,
    executor: Executor | None,
    advance: Advance,
) -> tuple[dict[int, Profile], dict[int, ElementProfile]]:
    """By coordinate, and by element with the bounded ones first.

    Scales and boundaries are always among them, since the draws with uncertainty need those.
    """
    optimum, likelihood = solution.optimum, solution.likelihood
    optimum = replace(optimum, here=optimum.here.as_warm_start())
    logarithmic, owners = likelihood.logarithmic, estimates.coordinate_of
    if elements is None:
        is_cheap = solution.method != "Monte Carlo" and len(optimum.hyper) <= MAX_BY_DEFAULT
        elements = range(len(estimates.value) * is_cheap)[: 2 * MAX_BY_DEFAULT]
    wanted = [
        e
        for e in np.flatnonzero(estimates.is_shown).tolist()
        if e in elements or estimates.at_boundary[e]
    ]
    widest = np.argsort(-optimum.errors, kind="stable")
    scales = [j for j in widest if logarithmic[j]][:MAX_BY_DEFAULT]
    coordinates = sorted({*optimum.limits, *scales, *(owners[e] for e in wanted if e in owners)})
    if isinstance(likelihood, MonteCarloLikelihood):
        likelihood = replace(likelihood.thinned(PATH_DRAWS), seed=seed)
    links = {e: _link(estimates, e) for e in wanted if e not in owners}
    jobs: list[tuple[Likelihood, Optimum, int]] = [
        (likelihood, optimum, int(j)) for j in coordinates
    ]
    for e, (free, _) in links.items():
        function = partial(_freed, estimates.hyperparameters, e, free)
        jobs.append(_reparameterised(likelihood, optimum, function, is_log=free is not np.positive))
    found = []
    for result in map_jobs(_profile, jobs, executor):
        found.append(result)
        advance("profiling", 0.65 + 0.15 * len(found) / len(jobs))

    def described(e: int, each: Profile, value_at: Callable[[Array], Array]) -> ElementProfile:
        return ElementProfile(
            each, value_at, estimates.value[e] if estimates.at_boundary[e] else None
        )

    by_coordinate, by_element = dict(zip(map(int, coordinates), found, strict=False)), {}
    for e in sorted(owners, key=lambda e: not logarithmic[owners[e]]):
        if owners[e] in by_coordinate and estimates.is_shown[e]:
            value_at = partial(_freed, estimates.hyperparameters, e, np.positive)
            by_element[e] = described(e, by_coordinate[owners[e]], value_at)
    for (e, (_, bound)), each in zip(links.items(), found[len(coordinates) :], strict=True):
        by_element[e] = described(e, each, partial(_bounded, bound, each.j))
    return by_coordinate, by_element


def _profile(job: tuple[Likelihood, Optimum, int]) -> Profile:
    return profile(*job)


def _link(estimates: Estimates, element: int) -> tuple[Callable, Callable]:
    """The element's range is told from its values at points far and wide."""
    hyper = estimates.optimum.hyper
    far = 5 * (1 + np.abs(hyper)) * fixed_stream().standard_normal((200, len(hyper)))
    values = estimates.hyperparameters.elements(np.vstack([hyper, far]))[:, element]
    low, high = np.nanmin(values), np.nanmax(values)
    return next(link for (a, b), link in LINKS.items() if a - 1e-9 <= low and high <= b + 1e-9)


def _freed(hyperparameters: Hyperparameters, element: int, link: Callable, hypers: Array) -> Array:
    with np.errstate(all="ignore"):
        return link(hyperparameters.elements(hypers)[:, element])


def _bounded(inverse: Callable, j: int, hypers: Array) -> Array:
    return inverse(hypers[:, j])
