"""Profile likelihoods of the elements, computed here or on an executor."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtri

from pmdecide.empirical.estimates import INFINITY, Estimates
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.marginal.along import Along
from pmdecide.empirical.marginal.moved import Moved
from pmdecide.empirical.marginal.peak import Peak
from pmdecide.empirical.marginal.profile import Profile, profile
from pmdecide.empirical.marginal.solution import Solution
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.errors import InputError
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance, Array
from pmdecide.streams import fixed_stream

MAX_BY_DEFAULT = 12
PATH_DRAWS = 500
# For each range of values: a function that frees it, and its inverse.
LINKS: dict[tuple[float, float], tuple[Callable, Callable]] = {
    (0, 1): (logit, expit),
    (-1, 1): (np.arctanh, np.tanh),
    (0, np.inf): (np.log, np.exp),
    (-np.inf, np.inf): (np.positive, np.positive),
}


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
    peak, surface = solution.peak, solution.surface
    logarithmic, owners = surface.joint.logarithmic, estimates.coordinate_of
    if elements is None:
        is_cheap = solution.method != "sampled" and len(peak.hyper) <= MAX_BY_DEFAULT
        elements = range(len(estimates.value) * is_cheap)[: 2 * MAX_BY_DEFAULT]
    wanted = [
        e
        for e in np.flatnonzero(estimates.is_shown).tolist()
        if e in elements or estimates.at_boundary[e]
    ]
    widest = np.argsort(-peak.errors, kind="stable")
    scales = [j for j in widest if logarithmic[j]][:MAX_BY_DEFAULT]
    coordinates = sorted({*peak.limits, *scales, *(owners[e] for e in wanted if e in owners)})
    if isinstance(surface, Moved):
        surface = surface.thinned(PATH_DRAWS, seed)
    links = {e: _link(estimates, e) for e in wanted if e not in owners}
    mixed = [
        Along(
            surface,
            peak,
            partial(_freed, estimates.hyperparameters, e, free),
            free is not np.positive,
        )
        for e, (free, _) in links.items()
    ]
    jobs: list[tuple[Surface, Peak, int]] = [(surface, peak, int(j)) for j in coordinates]
    jobs += [(along, along.peak, along.j) for along in mixed]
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


def _profile(job: tuple[Surface, Peak, int]) -> Profile:
    with np.errstate(all="ignore"):
        return profile(*job)


def _link(estimates: Estimates, element: int) -> tuple[Callable, Callable]:
    """The element's range is told from its values at points far and wide."""
    hyper = estimates.peak.hyper
    far = 5 * (1 + np.abs(hyper)) * fixed_stream().standard_normal((200, len(hyper)))
    values = estimates.hyperparameters.elements(np.vstack([hyper, far]))[:, element]
    low, high = np.nanmin(values), np.nanmax(values)
    return next(link for (a, b), link in LINKS.items() if a - 1e-9 <= low and high <= b + 1e-9)


def _freed(hyperparameters: Hyperparameters, element: int, link: Callable, hypers: Array) -> Array:
    with np.errstate(all="ignore"):
        return link(hyperparameters.elements(hypers)[:, element])


def _bounded(inverse: Callable, j: int, hypers: Array) -> Array:
    return inverse(hypers[:, j])
