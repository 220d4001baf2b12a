"""Losses about whether the truth falls in a window."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.losses.base import Loss, Quantity, require
from pmdecide.numerics import location
from pmdecide.numerics.target import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroOne(Loss):
    half_width: float

    def __post_init__(self) -> None:
        require(0 <= self.half_width < np.inf, "half_width", self.half_width, "at least 0")

    @property
    def description(self) -> str:
        if not self.half_width:
            return "zero-one loss (the mode)"
        return f"a loss of 1 for missing by more than {self.half_width:g}"

    def pointwise(self, values: Any, action: Any) -> Any:
        return (abs(values - action) > self.half_width * (1 + 1e-12)) * 1.0

    def minimise(self, values: Array, weights: Array | None) -> Array:
        if self.half_width:
            return location.likeliest_window(values, weights, self.half_width)
        return location.mode(values, weights)

    def minimise_subsets(self, values: Array, weights: Array | None, keep: np.ndarray) -> Array:
        if not self.half_width:
            return super().minimise_subsets(values, weights, keep)
        # As weights, the subsets share one sort.
        return self.minimise(values[None], keep[:, None] * (1.0 if weights is None else weights))


@dataclass(frozen=True, eq=False, kw_only=True)
class Interval(Loss):
    prob: float
    part_dim = "bound"

    def __post_init__(self) -> None:
        require(0 < self.prob < 1, "prob", self.prob, "between 0 and 1")

    @property
    def description(self) -> str:
        return f"the interval score (the central {100 * self.prob:g}% interval)"

    def pointwise(self, values: Any, action: Any) -> Any:
        lower, upper = action
        miss = np.maximum(np.maximum(lower - values, values - upper), 0)
        return upper - lower + 2 / (1 - self.prob) * miss

    def minimise(self, values: Array, weights: Array | None) -> Array:
        tail = (1 - self.prob) / 2
        return np.stack([location.quantile(values, weights, level) for level in (tail, 1 - tail)])

    def assess(
        self, values: Array, weights: Array | None, error: Callable[[np.ndarray], Array]
    ) -> tuple[Array, Array | None]:
        tail = (1 - self.prob) / 2
        ends = [location.quantile_with_error(values, weights, p, error) for p in (tail, 1 - tail)]
        return np.stack([end for end, _ in ends]), np.stack([spread for _, spread in ends])

    def encode(self, action: Any) -> Any:
        if not isinstance(action, xr.DataArray):
            return action
        if "bound" in action.indexes:
            action = action.sel(bound=["lower", "upper"])
        return [action.isel(bound=part, drop=True) for part in (0, 1)]

    def decode(self, action: xr.DataArray) -> xr.DataArray:
        return action.assign_coords(bound=["lower", "upper"])


def zero_one(var_name: Quantity, half_width: float = 0.0) -> Loss:
    """A loss of 1 if abs(θ - a) > half_width. The best action centres the likeliest window.

    Parameters
    ----------
    var_name
        The name of θ in the draws, or a function of the draws that returns it.
    half_width
        At 0 the action is the mode: the likeliest value of a discrete variable or of one with an
        atom, and otherwise the peak of a kernel estimate of the density.
    """
    return ZeroOne(var_name, half_width=half_width)


def interval(var_name: Quantity, prob: float = 0.95) -> Loss:
    """An interval's width, plus ``2 / (1 - prob)`` times the distance by which it misses θ.

    The best action is the central credible interval, along a dimension ``bound`` with the labels
    ``"lower"`` and ``"upper"``.

    Parameters
    ----------
    var_name
        The name of θ in the draws, or a function of the draws that returns it.
    prob
        The posterior probability of the best interval.
    """
    return Interval(var_name, prob=prob)
