"""Losses for point and interval estimates, with their Bayes actions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.arguments import is_many
from pmdecide.decisions.losses.base import Loss, Quantity, require
from pmdecide.errors import ActionError
from pmdecide.stats import location
from pmdecide.target import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Power(Loss):
    exponent: float

    def __post_init__(self) -> None:
        require("exponent", self.exponent, lambda x: 0 < x < np.inf, "a positive number")

    @property
    def description(self) -> str:
        the = self.article
        named = {1: f"absolute error ({the} median)", 2: f"squared error ({the} mean)"}
        return named.get(self.exponent, f"error to the power {self.exponent:g}")  # type: ignore[call-overload]

    def pointwise(self, values: Any, action: Any) -> Any:
        error = values - action
        if self.exponent != 2:
            return abs(error) ** self.exponent
        error *= error
        return error

    def minimise(self, values: Array, weights: Array | None) -> Array:
        if self.exponent == 2:
            return location.mean(values, weights)
        if self.exponent == 1:
            return location.quantile(values, weights, 0.5)
        solver = location.power_centre if self.exponent > 1 else location.concave_power_centre
        return solver(values, weights, self.exponent)

    def assess(
        self, values: Array, weights: Array | None, error: Callable[[np.ndarray], Array]
    ) -> tuple[Array, Array] | None:
        if self.exponent == 1:
            return location.quantile_with_error(values, weights, 0.5, error)
        if self.exponent < 1:
            return None
        action = self.minimise(values, weights)
        gaps = values - action[..., None]
        scale = np.abs(gaps).max(axis=-1).clip(min=1e-300)
        gaps /= scale[..., None]
        if self.exponent >= 1.5:
            bend = np.maximum(np.abs(gaps), 1e-6) ** (self.exponent - 2)
            slope = (self.exponent - 1) * location.mean(bend, weights)
            return action, scale * error(gaps * bend) / slope
        # Here the curvature at one point has no variance, so it is taken across a few errors.
        pull = error(location.power_pull(gaps, self.exponent))
        reach = (4 * pull * location.mean(np.abs(gaps), weights) ** (2 - self.exponent)).clip(1e-12)
        below, above = (
            location.mean(
                location.power_pull(gaps + way * reach[..., None], self.exponent), weights
            )
            for way in (1, -1)
        )
        return action, scale * pull * 2 * reach / (below - above)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pinball(Loss):
    quantile: float

    def __post_init__(self) -> None:
        require("quantile", self.quantile, lambda x: 0 < x < 1, "between 0 and 1")

    @property
    def description(self) -> str:
        return f"pinball loss ({self.article} {self.quantile:g} quantile)"

    def pointwise(self, values: Any, action: Any) -> Any:
        error = values - action
        return np.maximum(self.quantile * error, (self.quantile - 1) * error)

    def minimise(self, values: Array, weights: Array | None) -> Array:
        return location.quantile(values, weights, self.quantile)

    def assess(
        self, values: Array, weights: Array | None, error: Callable[[np.ndarray], Array]
    ) -> tuple[Array, Array] | None:
        return location.quantile_with_error(values, weights, self.quantile, error)


@dataclass(frozen=True, eq=False, kw_only=True)
class Linex(Loss):
    asymmetry: float

    def __post_init__(self) -> None:
        require("asymmetry", self.asymmetry, lambda x: 0 < abs(x) < np.inf, "finite and not 0")

    @property
    def description(self) -> str:
        return f"LINEX loss with asymmetry {self.asymmetry:g}"

    def pointwise(self, values: Any, action: Any) -> Any:
        scaled = self.asymmetry * (action - values)
        return np.expm1(scaled) - scaled

    def terms(self, values: Array, action: Array) -> list[Array]:
        # The best action puts the exponential's mean at 1, so the line hides all but its very top.
        scaled = self.asymmetry * (action - values)
        return [scaled, np.exp(scaled)]

    def minimise(self, values: Array, weights: Array | None) -> Array:
        return location.tilted_mean(values, weights, -self.asymmetry)

    def assess(
        self, values: Array, weights: Array | None, error: Callable[[np.ndarray], Array]
    ) -> tuple[Array, Array] | None:
        action = self.minimise(values, weights)
        pull = np.expm1(self.asymmetry * (action[..., None] - values))
        return action, error(pull) / abs(self.asymmetry)


def squared(var_name: Quantity, *, weight: Any = None) -> Loss:
    """The loss w(θ) (θ - a)². The best action is the posterior mean, or E[wθ] / E[w].

    Parameters
    ----------
    var_name
        The name of θ in the draws, or a function of the draws that returns it.
    weight
        w(θ): a function of the draws, the name of a variable, or a constant.
    """
    return Power(var_name, weight, exponent=2)


def absolute(var_name: Quantity, *, weight: Any = None) -> Loss:
    """The loss w(θ) abs(θ - a). The best action is the (weighted) posterior median.

    Parameters
    ----------
    var_name, weight
        As in `squared`.
    """
    return Power(var_name, weight, exponent=1)


def power(var_name: Quantity, exponent: float, *, weight: Any = None) -> Loss:
    """The loss w(θ) abs(θ - a) ** exponent.

    Parameters
    ----------
    var_name, weight
        As in `squared`.
    exponent
        Any positive number. Below 1 the loss is not convex, and the minimum is still global.
    """
    return Power(var_name, weight, exponent=exponent)


def pinball(var_name: Quantity, quantile: float, *, weight: Any = None) -> Loss:
    """A cost of `quantile` for each unit too low, and of ``1 - quantile`` for each too high.

    Parameters
    ----------
    var_name, weight
        As in `squared`.
    quantile
        The posterior quantile that is the best action. For costs `under` and `over` it is
        ``under / (under + over)``.
    """
    return Pinball(var_name, weight, quantile=quantile)


def linex(var_name: Quantity, asymmetry: float, *, weight: Any = None) -> Loss:
    """The loss exp(c (a - θ)) - c (a - θ) - 1. The best action is -log(E[exp(-c θ)]) / c.

    Parameters
    ----------
    var_name, weight
        As in `squared`.
    asymmetry
        c. If it is positive, too high costs exponentially and too low about linearly.
    """
    return Linex(var_name, weight, asymmetry=asymmetry)


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroOne(Loss):
    half_width: float

    def __post_init__(self) -> None:
        require("half_width", self.half_width, lambda x: 0 <= x < np.inf, "at least 0")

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

    def bias(self, values: Array, weights: Array | None, action: Array) -> Array | float:
        return 0.0 if self.half_width else location.smoothing_bias(values, weights, action)


@dataclass(frozen=True, eq=False, kw_only=True)
class Interval(Loss):
    prob: float
    part_dim = "bound"

    def __post_init__(self) -> None:
        require("prob", self.prob, lambda x: 0 < x < 1, "between 0 and 1")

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
    ) -> tuple[Array, Array] | None:
        tail = (1 - self.prob) / 2
        ends = [location.quantile_with_error(values, weights, p, error) for p in (tail, 1 - tail)]
        return np.stack([end for end, _ in ends]), np.stack([spread for _, spread in ends])

    def encode(self, action: Any, values: xr.DataArray) -> Any:
        if isinstance(action, xr.DataArray) and action.sizes.get("bound") == 2:
            if "bound" in action.indexes:
                action = action.sel(bound=["lower", "upper"])
            return [action.isel(bound=part, drop=True) for part in (0, 1)]
        is_list = is_many(action) and not isinstance(action, Mapping | xr.DataArray)
        if not is_list or len(ends := list(action)) != 2:
            raise ActionError(
                "An interval is a pair, its lower end and its upper, or a DataArray that has "
                "them along 'bound'."
            )
        return [Loss.encode(self, end, values) for end in ends]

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
