"""Decide again at each value of one parameter of the loss, and find where the decision flips."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.criteria import cvar
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.parameters import keywords
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.solving import Solved, solve
from pmdecide.decisions.spaces import ACTION
from pmdecide.decisions.sweep import Sweep
from pmdecide.decisions.tabulating import is_list, numbers, score_key, score_name, table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.target import Array

MOST_FLIPS = 12


def sweep(
    solved: Solved, given: Mapping[str, Iterable[float]], seed: int | None, progressbar: bool
) -> Sweep:
    name, values = _read(given)
    at = _varied(solved.problem, name)
    with progress(f"Sweeping {name}", progressbar) as advance:
        results = []
        for i, value in enumerate(values):
            advance(f"{value:g}", i / len(values))
            results.append(solve(at(value), lambda *_: None))
        flips = _flips(at, values, results) if is_list(solved) else []
    index = pd.Index(values, name=name)
    decisions = xr.concat([numbers(result) for result in results], index)
    tables = (
        xr.concat([table(r) for r in results], index)
        if ACTION in solved.solution.table.dims
        else xr.Dataset()
    )
    failed = [check for r in results for check in r.solution.checks if not check.passed]
    return Sweep(
        name=name,
        action=decisions["action"],
        flips=pd.DataFrame(flips, columns=["value", "mcse", "before", "after"]),
        acceptability=tables.get("prob_best") if is_list(solved) else None,
        decisions=decisions,
        table=tables,
        score=(score_key(solved), score_name(solved)),
        checks=tuple(
            {check.name: check for check in [*results[0].solution.checks, *failed]}.values()
        ),
        random_seed=seed,
    )


def _read(given: Mapping[str, Iterable[float]]) -> tuple[str, list[float]]:
    if len(given) != 1:
        raise InputError("Give one parameter and its values, as in sweep(cost=[1, 2, 5]).")
    ((name, values),) = given.items()
    array = np.asarray(list(values) if isinstance(values, Iterable) else values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iuf" or np.isnan(array).any():
        raise InputError(f"The values of {name!r} must be a list of numbers, not {values!r}.")
    return name, np.unique(array).tolist()


def _varied(problem: Problem, name: str) -> Callable[[float], Problem]:
    def arguments(owner: Any) -> list[str]:
        return [field.name for field in fields(owner) if field.name not in ("var_name", "dim")]

    losses = problem.candidates
    ready = {key: arguments(f) for key, f in losses.items() if isinstance(f, Loss)}
    known = [*problem.parameters, *(k for f in losses.values() for k in keywords(f))]
    if name in known:
        return lambda value: problem.changed(parameters={**problem.parameters, name: value})
    if any(name in names for names in ready.values()):
        return lambda value: problem.changed(
            candidates={
                key: replace(f, **{name: value}) if name in ready.get(key, ()) else f  # type: ignore[type-var]
                for key, f in losses.items()
            }
        )
    if problem.criterion is not None and name == "level":
        return lambda value: problem.changed(criterion=cvar(value))
    known += [argument for names in ready.values() for argument in names]
    raise InputError(
        f"The {problem.noun} has no parameter {name!r}; it has {known or 'none'}. Give it a "
        f"keyword, as in def {problem.noun}(draws, action, {name}=1.0)."
    )


def _leader(solved: Solved) -> int:
    return int(solved.solution.table["regret"].values.argmin())


def _gap(solved: Solved, items: Any, before: int, after: int) -> Array:
    """The series of one item's score less another's."""
    if (goal := solved.goal) is None:
        batches = solved.problem.sample.batches(1)
        both = np.stack([solved.series(items[i], batches) for i in (before, after)], axis=-1)
    else:
        both = goal.series(np.array([[before], [after]]), goal.sample.batches(1))
    return both[..., 0, 1] - both[..., 0, 0]


def _flips(
    at: Callable[[float], Problem], values: list[float], results: list[Solved]
) -> list[tuple[Any, ...]]:
    """Where two values have different best actions, find the crossing. A third may lead there."""
    found: list[tuple[Any, ...]] = []
    spans = list(pairwise(zip(values, results, strict=True)))
    spans = [(low, high) for low, high in spans if _leader(low[1]) != _leader(high[1])]
    items = results[0].problem.space.items if results[0].goal else ["accept", "reject"]  # type: ignore[union-attr]
    for _ in range(40 * MOST_FLIPS):
        if not spans or len(found) == MOST_FLIPS:
            break
        (low, left), (high, right) = spans.pop(0)
        before, after = _leader(left), _leader(right)
        ends = [np.diff(r.solution.table["loss"].values[[before, after]])[0] for r in (left, right)]
        share = ends[0] / (ends[0] - ends[1]) if np.isfinite(ends).all() else 0.5
        value = float(low + np.clip(share, 0.02, 0.98) * (high - low))
        middle = solve(at(value), lambda *_: None)
        gap = _gap(middle, items, before, after)
        slope = (ends[1] - ends[0]) / (high - low)
        is_close = abs(average(gap)) <= max(0.02 * error(gap), 1e-9 * abs(ends[0] - ends[1]))
        is_narrow = high - low <= 1e-7 * max(abs(low), abs(high))
        if is_narrow or (is_close and np.isfinite(slope) and _leader(middle) in (before, after)):
            mcse = float(error(gap) / abs(slope)) if np.isfinite(slope) else 0.0
            found.append((value, mcse, items[before], items[after]))
            continue
        halves = [((low, left), (value, middle)), ((value, middle), (high, right))]
        spans[:0] = [(a, b) for a, b in halves if _leader(a[1]) != _leader(b[1])]
    return found
