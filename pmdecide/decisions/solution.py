"""What a solver found, before it is put in the user's terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import xarray as xr

from pmdecide.decisions.labels import Layout
from pmdecide.display.content import Check, Estimate
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.target import Array


@dataclass(frozen=True)
class Price:
    """A constraint at the optimum, and what one more unit of slack in it would gain."""

    name: str
    binding: bool
    value: float = 0.0
    mcse: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Solution:
    """Losses, in which less is better.

    Attributes
    ----------
    value, mcse
        The chosen action's score for each unit, free of selection bias, and its error.
    point
        The chosen point of a box, or each unit's position in a list.
    optimism
        By how much each unit's score on the draws that chose the action flatters it.
    table
        The variables "loss" and "mcse" and others, for each action that is worth showing.
    """

    action: Any
    units: Layout
    value: Array
    mcse: Array
    total: Estimate
    tied: Any
    optimum: Literal["exact", "local"]
    method: str
    checks: Sequence[Check]
    point: np.ndarray | None = None
    optimism: Array | float = 0.0
    table: xr.Dataset = field(default_factory=xr.Dataset)
    action_mcse: Any = None
    as_good: xr.DataArray | None = None
    prices: Sequence[Price] = ()
    gain: Estimate | None = None
    kept_baseline: bool = False
    facts: Mapping[str, Estimate] = field(default_factory=dict)


def estimate(series: Array, widening: Any = 1.0) -> Estimate:
    """The sum over units of a series shaped (chain, batch, unit)."""
    total = series.sum(axis=2)
    return Estimate(float(average(total)), float(error(total) * widening), in_units=True)


def scored(series: Array, widening: Any = 1.0) -> dict[str, Any]:
    """The fields of a `Solution` that come from the series of the chosen action."""
    errors = error(series)
    overall = np.linalg.norm(errors * widening) / (np.linalg.norm(errors) or 1) or 1
    return {"value": average(series), "mcse": errors * widening, "total": estimate(series, overall)}


def bounds_array(layout: Layout, lower: Array, upper: Array) -> xr.DataArray:
    both = layout.array(np.stack([lower, upper]), ("bound",))
    return both.assign_coords(bound=["lower", "upper"])
