"""Losses for accepting, rejecting, selecting and ranking."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.arguments import Numbers
from pmdecide.decisions.losses.base import Loss, Quantity, by_element, quantity, require
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import ActionError, InputError, LossError
from pmdecide.stats import location
from pmdecide.target import Array
from pmdecide.wording import listed


@dataclass(frozen=True, eq=False)
class Test(Loss):
    """A loss whose values say whether a null hypothesis holds, and whose action is to reject."""

    @property
    def subject(self) -> str:
        return "the null hypothesis"

    def values(self, draws: xr.Dataset) -> xr.DataArray:
        holds = quantity(draws, self.var_name)
        if holds.dtype != bool and not ((holds == 0) | (holds == 1)).all():
            raise LossError(
                "The null hypothesis must be true or false in each draw, as "
                f"lambda d: d['effect'] <= 0 is, but its values are of type {holds.dtype}."
            )
        return holds if holds.dtype == bool else holds.astype(bool)

    def encode(self, action: Any, values: xr.DataArray) -> Any:
        action = by_element(action, values, "the action")
        action = action if isinstance(action, xr.DataArray) else xr.DataArray(action)
        if action.dtype.kind in "biuf":
            return action.astype(float)
        if unknown := set(map(str, action.values.flat)) - {"accept", "reject"}:
            raise ActionError(f"A test's action is 'accept' or 'reject', not {listed(unknown)}.")
        return (action == "reject").astype(float)

    def decode(self, action: xr.DataArray) -> xr.DataArray:
        return action.copy(data=np.where(action.values > 0, "reject", "accept"))


def _is_cost(cost: Any) -> Any:
    return (np.asarray(cost) >= 0) & np.isfinite(cost)


@dataclass(frozen=True, eq=False, kw_only=True)
class Hypothesis(Test):
    false_rejection: Any
    false_acceptance: Any

    def __post_init__(self) -> None:
        for name in ("false_rejection", "false_acceptance"):
            cost = getattr(self, name)
            if not callable(cost) and not isinstance(cost, str):
                require(name, cost, _is_cost, "a finite cost, at least 0")

    @property
    def description(self) -> str:
        costs = [
            f"{cost:g}" if isinstance(cost, int | float) else "a varying amount"
            for cost in (self.false_rejection, self.false_acceptance)
        ]
        return "a cost of {} for a false rejection and {} for a false acceptance".format(*costs)

    def costs(self, draws: xr.Dataset) -> list[xr.DataArray]:
        """Of a false acceptance and of a false rejection."""
        return [self.weight_of(draws, x) for x in (self.false_acceptance, self.false_rejection)]

    def is_bounded(self, draws: xr.Dataset) -> bool:
        return not any(set(cost.dims) & set(SAMPLE_DIMS) for cost in self.costs(draws))

    def weights(self, draws: xr.Dataset) -> xr.DataArray:
        """The cost of being wrong in each draw."""
        holds = self.values(draws)
        miss, alarm = (self.checked_weights(cost, holds) for cost in self.costs(draws))
        return xr.where(holds, alarm, miss)

    def pointwise(self, values: Any, action: Any) -> Any:
        return values * action + (1 - values) * (1 - action)

    def minimise(self, values: Array, weights: Array | None) -> Array:
        with np.errstate(invalid="ignore"):
            return np.where(location.mean(values, weights) < 0.5, 1.0, 0.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class FalseDiscovery(Test):
    rate: float
    is_joint = True

    def __post_init__(self) -> None:
        require("rate", self.rate, lambda x: 0 < x < 1, "between 0 and 1")

    @property
    def description(self) -> str:
        return (
            f"the missed discoveries, at a posterior false discovery rate of at most {self.rate:g}"
        )

    def pointwise(self, values: Any, action: Any) -> Any:
        return (1 - values) * (1 - action)

    def minimise(self, values: Array, weights: Array | None) -> Array:
        null = location.mean(values, weights)
        ordered = np.sort(null)
        rates = ordered.cumsum(axis=-1) / np.arange(1, null.shape[-1] + 1)
        count = (rates <= self.rate * (1 + 1e-12)).sum(axis=-1, keepdims=True)
        cut = np.take_along_axis(ordered, (count - 1).clip(0), -1)
        # Of the elements that tie at the cut, the first ones are taken.
        room = count - (null < cut).sum(axis=-1, keepdims=True)
        return ((null < cut) | (null == cut) & ((null == cut).cumsum(axis=-1) <= room)) * 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Rank(Loss):
    dim: str | Sequence[str] | None
    descending: bool
    is_joint = True

    @property
    def description(self) -> str:
        return f"squared error in ranks, where 1 is the {'larg' if self.descending else 'small'}est"

    def joint_dims(self, values: xr.DataArray, sample_dims: Sequence[str]) -> list[Any]:
        others = [dim for dim in values.dims if dim not in sample_dims]
        dims = [self.dim] if isinstance(self.dim, str) else list(self.dim or others[-1:])
        if not dims or not set(dims) <= set(others):
            raise InputError(
                f"{self.subject} has dimensions {values.dims}, so it cannot be ranked along "
                f"{self.dim or 'any'!r}. Name a dimension of its elements with dim=."
            )
        return dims

    def values(self, draws: xr.Dataset) -> xr.DataArray:
        """The rank of each element within each draw."""
        values = quantity(draws, self.var_name)
        dims = self.joint_dims(values, SAMPLE_DIMS)
        values = values.transpose(..., *dims)
        flat = values.values.reshape(*values.shape[: -len(dims)], -1).astype(float, copy=False)
        ranks = location.ranks(-flat if self.descending else flat)
        return values.copy(data=ranks.reshape(values.shape))

    def pointwise(self, values: Any, action: Any) -> Any:
        return (values - action) ** 2

    def minimise(self, values: Array, weights: Array | None) -> Array:
        return np.add(location.mean(values, weights).argsort(kind="stable").argsort(), 1.0)

    def decode(self, action: xr.DataArray) -> xr.DataArray:
        return action.astype(int)


def hypothesis(
    null: Quantity,
    false_rejection: Numbers | Quantity = 1.0,
    false_acceptance: Numbers | Quantity = 1.0,
) -> Loss:
    """The two-by-two loss of a test. The action is ``"accept"`` or ``"reject"``.

    The null hypothesis is rejected when its posterior probability is below
    ``false_acceptance / (false_rejection + false_acceptance)``. Called as a loss, it also takes
    the probability of rejecting as the action.

    Parameters
    ----------
    null
        A function of the draws that is true where the null hypothesis holds, or the name of such
        a variable. Each element is a test of its own.
    false_rejection, false_acceptance
        The costs of rejecting a true null and of accepting a false one: numbers, labelled arrays,
        or functions of the draws if they are uncertain.
    """
    return Hypothesis(null, false_rejection=false_rejection, false_acceptance=false_acceptance)


def false_discovery(null: Quantity, rate: float = 0.05) -> Loss:
    """Reject as many null hypotheses as a limit on the posterior false discovery rate allows.

    The action is ``"accept"`` or ``"reject"`` for each element, and the loss counts the real
    effects that are missed.

    Parameters
    ----------
    null
        As in `hypothesis`.
    rate
        The largest expected share of the rejected hypotheses that are true.
    """
    return FalseDiscovery(null, rate=rate)


def rank(var_name: Quantity, dim: str | None = None, *, descending: bool = False) -> Loss:
    """Squared error in ranks. The best action ranks the elements by their expected rank.

    Parameters
    ----------
    var_name
        The name of a variable in the draws, or a function of the draws.
    dim
        The dimension to rank along; by default the last.
    descending
        Give rank 1 to the largest element instead of the smallest.
    """
    return Rank(var_name, dim=dim, descending=descending)
