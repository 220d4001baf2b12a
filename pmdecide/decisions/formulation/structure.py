"""Look inside a user's function: for the terms of a sum, and for the margin of an event.

A loss that is summed over components can be solved as if it had been given with ``per=``. An event
such as ``demand > stock`` has no slope, but its margin, ``demand - stock``, has. Both are read off
the xarray calls that the function makes, and then tested, so a function that hides them loses only
speed or a solver, never a right answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.formulation.calling import crossings
from pmdecide.decisions.formulation.dependence import Dependence, dependence_of
from pmdecide.decisions.formulation.objective import Objective
from pmdecide.decisions.inputs.actions import ACTION, Box
from pmdecide.decisions.inputs.guards import Call, recorded
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import PmdecideError
from pmdecide.target import Array

Traced = Callable[[xr.Dataset, Any], tuple[Any, Sequence[Call]]]
"""A function of the draws and an action that also returns its calls of xarray."""

COMPARISONS = {"__gt__": (1, -1), "__ge__": (1, 1), "__lt__": (-1, -1), "__le__": (-1, 1)}
"""The sign of the left side in the margin, and that of the margin where the two sides are equal."""

LOGIC = ("__and__", "__or__", "__invert__", "any", "all")
SUMMING_CALLS = ("reduce", "dot")
WATCHED = (xr.dot, *(getattr(xr.DataArray, name) for name in (*COMPARISONS, *LOGIC, "reduce")))

HAIR = 1e-9
"""The size of a margin whose two sides are equal, in its standard deviations."""

ADDITIVE = 1e-9
"""The share of the largest term by which rounding may make one term depend on another's action."""

PROBED_DRAWS = 16
"""Structure shows in any draw, so a few do for a trial."""


class Opaque(PmdecideError):
    """The function does not show the structure that was looked for."""


def traced(objective: Objective) -> Traced:
    return lambda draws, action: recorded(lambda: objective.caller.loss(draws, action), WATCHED)


def margin_of(event: Traced, sign: float) -> Traced:
    """A number that is above zero where the event happens, or with `sign` -1 where it does not."""
    scales: dict[int, float] = {}

    def margin(draws: xr.Dataset, action: Any) -> tuple[Any, Sequence[Call]]:
        happens, calls = event(draws, action)
        known: dict[int, xr.DataArray] = {}
        compared = [call for call in calls if call.name in COMPARISONS]
        for i, call in enumerate(compared):
            (way, tie), (left, right) = COMPARISONS[call.name], call.operands
            if isinstance(call.result, xr.DataArray) and left.dtype.kind in "biuf":
                gap = way * (left.astype(float, copy=False) - right)
                if i not in scales:  # Comparisons in different units must weigh alike.
                    size = np.nan_to_num(gap.values, posinf=0, neginf=0)
                    scales[i] = float(size.std() or np.abs(size).max() or 1)
                known[id(call.result)] = gap / scales[i] + tie * HAIR
        for call in calls:
            if call.name in LOGIC and any(id(x) in known for x in call.operands):
                known[id(call.result)] = _combined(call, known)
        if id(happens) not in known:
            raise Opaque("The event is no comparison.")
        return sign * known[id(happens)], calls

    return margin


def _combined(call: Call, known: dict[int, xr.DataArray]) -> Any:
    first, *rest = (
        known[id(x)] if id(x) in known else xr.where(x, 1.0, -1.0) for x in call.operands
    )
    if rest:
        return xr.apply_ufunc(
            np.minimum if call.name == "__and__" else np.maximum, first, *rest, join="inner"
        )
    if call.name == "__invert__":
        return -first
    lost = [dim for dim in first.dims if dim not in call.result.dims]
    return (first.min if call.name == "all" else first.max)(lost, skipna=False)


def with_function(objective: Objective, function: Traced, units: Layout) -> Objective:
    """The objective of a function that is derived from its own."""
    caller = replace(objective.caller, loss=lambda *given: function(*given)[0], units=units)
    return replace(objective, caller=caller, width=max(objective.width, units.size))


def terms_of(
    objective: Objective, function: Traced, components: Layout, points: Array
) -> Objective | None:
    """The function as one term for each component, if each depends only on its own action.

    The terms are what the function sums, times the factors that best explain its values at
    `points`. What they leave of it is shared among them, so they always add up to its value.
    """
    draws, dims = trial_draws(objective), components.dims
    kept = {*SAMPLE_DIMS, ACTION, *dims, *objective.units.dims}
    lost = [dim for dim in dims if dim not in objective.units.dims]

    def parts(draws: xr.Dataset, action: Any) -> tuple[xr.DataArray, list[xr.DataArray]]:
        value, calls = function(draws, action)
        sums = [call for call in calls if call.name in SUMMING_CALLS]
        found = [_summand(call, dims, kept) for call in sums]
        return xr.DataArray(value), [term for term in found if term is not None]

    def terms(draws: xr.Dataset, action: Any) -> tuple[Any, Sequence[Call]]:
        value, summands = parts(draws, action)
        if len(summands) != len(factors):
            raise Opaque("The function sums other things for other actions.")
        each: Any = sum(factor * term for factor, term in zip(factors, summands, strict=True))
        return each + (value - each.sum(lost, skipna=False)) / prod(each.sizes[d] for d in lost), ()

    try:
        with np.errstate(all="ignore"):
            seen = [parts(draws, objective.space.one(points[0]))]
            if not seen[0][1]:
                return None
            seen += [parts(draws, objective.space.one(point)) for point in points[1:]]
            factors = _factors(seen, lost)
        units = Layout({**components.indexes, **objective.units.indexes})
        found = with_function(objective, terms, units)
        return found if is_separable(found, components.size, points) else None
    except Exception:  # The function need not be defined at points that break a constraint.
        return None


def _summand(call: Call, dims: tuple[str, ...], kept: set[str]) -> xr.DataArray | None:
    """What a call reduces over the components, summed over any other dimensions."""
    had = {dim for operand in call.operands for dim in operand.dims}
    if not had >= set(dims) or set(call.result.dims) >= set(dims):
        return None
    if any(operand.dtype.kind not in "biuf" for operand in call.operands):
        return None
    operands = [operand.astype(float, copy=False) for operand in call.operands]
    others = [dim for dim in had if dim not in kept]
    return xr.dot(*operands, dim=others) if others or len(operands) > 1 else operands[0]


def _factors(seen: list[tuple[xr.DataArray, list[xr.DataArray]]], dims: list[str]) -> Array:
    """By least squares, on how the value and the sums change from point to point."""
    flat = [x for value, terms in seen for x in (value, *(t.sum(dims) for t in terms))]
    table = np.array([x.values.ravel() for x in xr.broadcast(*flat)], float)
    table = table.reshape(len(seen), len(seen[0][1]) + 1, -1)
    value, *sums = np.moveaxis(table - table[0], 1, 0).reshape(table.shape[1], -1)
    sizes = np.abs(sums).max(axis=1).clip(min=np.finfo(float).tiny)
    if not np.isfinite(table).all():
        raise Opaque("The function is not finite.")
    return np.linalg.lstsq(np.transpose(sums) / sizes, value)[0] / sizes


def is_separable(objective: Objective, size: int, points: Array) -> bool:
    """Whether each of `size` components has the same values, whatever the others do."""
    draws = trial_draws(objective)
    crossed, wanted = crossings(objective.caller, draws, points, np.arange(size))
    first = np.nan_to_num(np.abs(objective.caller(draws, points[:1])), posinf=0).max()
    with np.errstate(invalid="ignore"):
        size_of_terms = np.nan_to_num(np.abs(wanted), posinf=0).max(axis=(0, 1, 2))
        size_of_terms = np.maximum(size_of_terms, first)
        is_same = (crossed == wanted) | (np.abs(crossed - wanted) <= ADDITIVE * size_of_terms)
    return bool(is_same.all())


def dependence(objective: Objective, box: Box) -> Dependence | None:
    """How its function depends on the action. A prediction can't be followed."""
    if objective.is_simulated:
        return None
    return dependence_of(partial(objective.caller.loss, trial_draws(objective)), box)


def trial_draws(objective: Objective) -> xr.Dataset:
    draws = objective.sample.first()
    step = max(1, draws.sizes["draw"] * draws.sizes["chain"] // PROBED_DRAWS)
    return draws.isel(draw=slice(None, None, step)) if objective.is_drawwise() else draws
