"""Choose the elements to profile, and profile them, here or on an executor."""

from collections.abc import Collection, Iterable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np

from pmdecide.display.progress import Advance
from pmdecide.empirical.estimates import Estimates
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.errors import InputError
from pmdecide.numerics.marginal.moved import Moved
from pmdecide.numerics.marginal.profile import Peak, Profile, profile
from pmdecide.numerics.marginal.solution import Solution
from pmdecide.numerics.marginal.surface import Surface
from pmdecide.numerics.parallel import map_jobs

MAX_BY_DEFAULT = 12
PATH_DRAWS = 500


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
        chosen += (
            range(layout.size)[layout.slices[name]]
            if name in layout.shapes
            else [elements.index(name)]
        )
    return chosen


def profiles_of(
    estimates: Estimates,
    solution: Solution,
    elements: Collection[int] | None,
    seed: int,
    executor: Executor | None,
    advance: Advance,
) -> dict[int, Profile]:
    """By coordinate. Scales and boundaries are always among them: the intervals need those."""
    peak, logarithmic = solution.peak, solution.surface.joint.logarithmic
    errors = np.linalg.norm(peak.basis, axis=1)
    skewed = [j for j in np.argsort(-errors, kind="stable") if logarithmic[j] and j in peak.free]
    wanted = {*peak.limits, *skewed[:MAX_BY_DEFAULT]}
    if elements is not None:
        wanted |= {estimates.coordinate_of[e] for e in elements if e in estimates.coordinate_of}
    elif solution.method != "sampled" and len(errors) <= MAX_BY_DEFAULT:
        wanted = set(range(len(errors)))
    found, coordinates = {}, sorted(map(int, wanted))
    for result in map_jobs(partial(_profile, solution.surface, peak, seed), coordinates, executor):
        found[result.j] = result
        advance("profiling", 0.65 + 0.15 * len(found) / len(coordinates))
    return found


def _profile(surface: Surface, peak: Peak, seed: int, j: int) -> Profile:
    if isinstance(surface, Moved):
        surface = surface.thinned(PATH_DRAWS, seed + 1000 * j)
    return profile(surface, peak, j)
