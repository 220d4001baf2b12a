"""What every ready-made loss can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import check_arguments, is_number, is_numbers
from pmdecide.decisions.inputs.guards import explained
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.inputs.sample import Sample, not_numbers
from pmdecide.draws import SAMPLE_DIMS, Guarded
from pmdecide.errors import ActionError, InputError, LossError
from pmdecide.target import Array
from pmdecide.wording import listed

Quantity = str | Callable[[xr.Dataset], xr.DataArray]
"""The name of a variable, or a function of the draws."""


def quantity(draws: xr.Dataset, source: Any) -> xr.DataArray:
    """The values of a name, of a function of the draws, or of a constant."""
    if isinstance(source, str):
        if source not in draws.variables:
            raise InputError(
                f"There is no variable {source!r} in the draws, which hold {listed(draws, 12)}."
            )
        return _real(draws[source], repr(source))
    if callable(source):
        check_arguments(source, "function of the draws", "draws")
    with explained("loss", draws):
        values = Guarded(source)(draws) if callable(source) else source
    if not isinstance(values, xr.DataArray) and not (is_number(values) and np.ndim(values) == 0):
        raise InputError(
            f"A ready-made loss needs labelled values, but got a {type(values).__name__}. Use "
            "xarray operations on the draws, which keep their dimensions."
        )
    values = values if isinstance(values, xr.DataArray) else xr.DataArray(values)
    return _real(values, "The function's result")


def _real(values: xr.DataArray, subject: str) -> xr.DataArray:
    if values.dtype.kind in "biuf":
        return values
    if values.dtype.kind in "OU":
        with suppress(TypeError, ValueError):
            return values.astype(float)
    raise not_numbers(subject, values)


def by_element(given: Any, values: xr.DataArray, what: str) -> Any:
    """A list, an array, a Series or a dict with the labels of `values`. Anything else as it is."""
    layout = Layout.of(values, [dim for dim in values.dims if dim not in SAMPLE_DIMS])
    if isinstance(given, Mapping | pd.Series):
        return layout.array(layout.flat(given, what))
    if not isinstance(given, list | tuple | range | np.ndarray | pd.Index):
        return given
    with suppress(ValueError):
        return layout.array(np.broadcast_to(given, layout.shape).ravel())
    with suppress(ValueError):
        return xr.DataArray(np.broadcast_to(given, values.shape), values.coords, values.dims)
    raise InputError(
        f"The shape of {what} does not fit elements of shape {layout.shape}. Give one value, or "
        "one for each element."
    )


def require(name: str, value: Any, holds: Callable[[Any], Any], needs: str) -> None:
    """Refuse an argument of a loss."""
    if np.asarray(value).dtype.kind not in "biuf" or not np.all(holds(value)):
        raise InputError(f"{name} must be {needs}, not {value!r}.")


@dataclass(frozen=True, eq=False)
class Loss(ABC):
    """A loss with an exact solution. Call it as ``loss(draws, action)``, or pass it to `decide`."""

    var_name: Quantity
    weight: Any = None

    part_dim: ClassVar[str | None] = None
    """The dimension of an action that has several parts for each element."""

    is_joint: ClassVar[bool] = False
    """Whether `minimise` decides all the elements on its last axis but one together."""

    @abstractmethod
    def pointwise(self, values: Any, action: Any) -> Any:
        """The unweighted loss, for NumPy or xarray arrays. An action's parts come first."""

    def terms(self, values: Array, action: Array) -> list[Array]:
        """What must have a mean for the loss to have one. The draws are on the first two axes."""
        return [self.pointwise(values, action)]

    @abstractmethod
    def minimise(self, values: Array, weights: Array | None) -> Array:
        """The best actions. The draws are on the last axis, and the other axes broadcast.

        The weights may be True or False, for a subset of the draws.
        """

    def assess(
        self, values: Array, weights: Array | None, error: Callable[[np.ndarray], Array]
    ) -> tuple[Array, Array] | None:
        """The best actions and their Monte Carlo errors, if the loss has a formula for those.

        `error` takes a value for each draw, whose weighted mean is zero at the best action, and
        returns the error of that mean.
        """
        return None

    def bias(self, values: Array, weights: Array | None, action: Array) -> Array | float:
        """What of the best actions' error is the same on any subset of the draws."""
        return 0.0

    @property
    @abstractmethod
    def description(self) -> str:
        """The loss and its solution, in words."""

    @property
    def article(self) -> str:
        """What comes before the name of the solution, since a weight moves it."""
        return "the" if self.weight is None else "the weighted"

    @property
    def subject(self) -> str:
        return self.var_name if isinstance(self.var_name, str) else "the quantity"

    def values(self, draws: xr.Dataset) -> xr.DataArray:
        """What the loss is about."""
        return quantity(draws, self.var_name)

    def weights(self, draws: xr.Dataset) -> xr.DataArray | None:
        """The weight w(θ) on each draw's loss."""
        if self.weight is None:
            return None
        return self.checked_weights(self.weight_of(draws, self.weight), self.values(draws))

    def weight_of(self, draws: xr.Dataset, source: Any) -> xr.DataArray:
        """A weight or a cost: a name, a function of the draws, or known values."""
        if is_numbers(source):
            source = by_element(source, self.values(draws), "the weight or cost")
        return quantity(draws, source)

    def checked_weights(self, weights: xr.DataArray, values: xr.DataArray) -> xr.DataArray:
        if not ((weights >= 0) & (weights < np.inf)).all():
            raise LossError(
                f"The weight or cost in the loss for {self.subject} is negative, infinite or NaN "
                "in some draws. It must be a finite number, at least zero."
            )
        return Layout.of(values, values.dims).ordered(weights, "the weight or cost", LossError)

    def is_bounded(self, draws: xr.Dataset) -> bool:
        """Whether the loss has no tail to examine, whatever the draws."""
        return self.is_joint

    def joint_dims(self, values: xr.DataArray, sample_dims: Sequence[str]) -> list[Any]:
        """The dimensions along which elements are decided together, not one by one."""
        return [dim for dim in values.dims if dim not in sample_dims] if self.is_joint else []

    def encode(self, action: Any, values: xr.DataArray) -> Any:
        """An action as users write it, in the form that `pointwise` takes."""
        action = by_element(action, values, "the action")
        # By its type first, since an action that is being traced has no values.
        kind = getattr(getattr(action, "dtype", None), "kind", "O")
        if kind not in "biuf" and not is_numbers(action):
            raise ActionError(f"The action for {self.subject} must be numbers, not {action!r}.")
        return action

    def decode(self, action: xr.DataArray) -> xr.DataArray:
        """What `minimise` found, as users write it."""
        return action

    def __call__(self, draws: xr.Dataset, action: Any) -> xr.DataArray:
        if not isinstance(draws, xr.Dataset):
            raise InputError(f"draws is a {type(draws).__name__}. Pass the posterior, a Dataset.")
        values = self.values(draws).astype(float, copy=False)
        loss = self.pointwise(values, self.encode(action, values))
        weights = self.weights(draws)
        return loss if weights is None else loss * weights

    def solve(
        self,
        draws: xr.Dataset,
        weights: xr.DataArray | None = None,
        sample_dims: Sequence[str] = SAMPLE_DIMS,
    ) -> xr.DataArray:
        """The action of least expected loss, for each element.

        Parameters
        ----------
        draws
            Any Dataset with the dimensions `sample_dims`.
        weights
            Weights on the draws, of any scale. Their other dimensions are kept in the result, so
            that many reweighted problems are solved at once.
        sample_dims
            The dimensions to average over.
        """
        if (own := self.weights(draws)) is not None:
            weights = own if weights is None else own * weights
        values = self.values(draws)
        arrays = [values] if weights is None else [values, weights]
        joint = self.joint_dims(values, sample_dims)
        sizes = {**{d: values.sizes[d] for d in joint}, **{d: draws.sizes[d] for d in sample_dims}}
        arrays = [
            a.expand_dims({d: n for d, n in sizes.items() if d not in a.dims}) for a in arrays
        ]
        together = [values.sizes[dim] for dim in joint]
        core = (prod(together),) * self.is_joint + (prod(sizes.values()) // prod(together),)

        def minimise(*given: np.ndarray) -> np.ndarray:
            flat = [np.asarray(a, float).reshape(a.shape[: -len(sizes)] + core) for a in given]
            action = self.minimise(flat[0], flat[1] if flat[1:] else None)
            if self.is_joint:
                return action.reshape(*action.shape[:-1], *together)
            return np.moveaxis(action, 0, -1) if self.part_dim else action

        action = xr.apply_ufunc(
            minimise,
            *arrays,
            input_core_dims=[list(sizes)] * len(arrays),
            output_core_dims=[[self.part_dim] if self.part_dim else joint],
        )
        return self.decode(action)


def elements(loss: Loss, sample: Sample) -> Layout:
    """The labels of what the loss is about."""
    values = loss.values(sample.few())
    if not values.size:
        raise LossError(f"The loss is about {loss.subject}, which has no elements. Give it some.")
    if not set(SAMPLE_DIMS) <= set(values.dims):
        raise LossError(
            f"The loss is about {loss.subject}, which has dimensions {values.dims}: it is "
            "constant or already averaged. It needs a value for each chain and draw."
        )
    return Layout.of(values, [dim for dim in values.dims if dim not in SAMPLE_DIMS])


def on_elements(values: xr.DataArray, draws: xr.Dataset, units: Layout) -> np.ndarray:
    """Shaped (chain, draw, element), with no copy where none is needed."""
    sizes = {dim: draws.sizes[dim] for dim in SAMPLE_DIMS}
    sizes.update(zip(units.dims, units.shape, strict=True))
    if extra := set(values.dims) - set(sizes):
        raise LossError(
            f"A weight or cost has the dimension {extra.pop()!r}, which the loss's subject lacks. "
            "Select or sum over it."
        )
    flat = values.variable.set_dims(sizes).values
    return flat.reshape(*flat.shape[:2], -1)
