"""A loss and an action set, applied to many data sets that each have an action of their own.

The loss sees parameter values along `chain` and data sets along `draw`, so any loss that `decide`
takes works unchanged.
"""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.calling import Caller as LossCaller
from pmdecide.decisions.calling import same_numbers
from pmdecide.decisions.labels import Layout, refuse_dropped_labels
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.losses.selection import Test
from pmdecide.decisions.spaces import Box, Choices, action_space
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import InputError, LossError
from pmdecide.model.variables import Labels, Values
from pmdecide.numerics.target import Array

UNNAMED = re.compile(r".*_dim_\d+")


class Scoring:
    """Parameter values are shaped (values, data sets or 1, ...), and actions (data sets, ...).

    Attributes
    ----------
    space
        The action set, if one was given.
    layout
        The labels of one action, where the loss or the action set says what they are.
    """

    def __init__(self, loss: Any, actions: Any, labels: Labels, example: Values) -> None:
        if not callable(loss):
            raise InputError(f"loss must be a function loss(draws, action), not {loss!r}.")
        self.loss, self.labels = loss, labels
        self.layout: Layout | None = None
        if isinstance(loss, Loss):
            values = loss.values(self.dataset(example, 1))
            own = Layout.of(values, [dim for dim in values.dims if dim not in SAMPLE_DIMS])
            parts = xr.Dataset(coords={loss.part_dim: ["lower", "upper"]} if loss.part_dim else {})
            self.layout = Layout({**own.indexes, **parts.indexes})
        self.space = None if actions is None else action_space(actions, self.layout)
        if isinstance(self.space, Box):
            self.layout = self.space.layout
        # None until a call with differing actions shows whether the loss takes them together.
        self._batched: bool | None = True if isinstance(loss, Loss) else None

    def dataset(self, values: Values, count: int) -> xr.Dataset:
        points = max(map(len, values.values()), default=1)
        return self.labels.dataset(values, {"chain": points, "draw": count})

    def checked(self, action: xr.DataArray, values: Values) -> xr.DataArray:
        """A rule's actions with the labels that the loss expects, if they are in the action set."""
        expected = (
            self.layout.dims if self.layout else {d for n in values for d in self.labels.dims[n]}
        )
        action = action.squeeze(
            [d for d in action.dims[1:] if d not in expected and action.sizes[d] == 1], drop=True
        )
        if self.layout is None:
            action = self._as_the_loss_takes_it(action, values)
        else:
            action = self._on_layout(action, self.layout)
        if (outside := self._outside(action)).any():
            raise LossError(f"{action.values[outside][0]!s} is not in the action set")
        return action

    def _on_layout(self, action: xr.DataArray, layout: Layout) -> xr.DataArray:
        sizes = dict(zip(layout.dims, layout.shape, strict=True))
        action = next(_renamed(action, sizes))
        found = {dim: action.sizes[dim] for dim in action.dims[1:]}
        part = getattr(self.loss, "part_dim", None)
        if not found.items() <= sizes.items() or (part and part not in found):
            raise LossError(
                f"each action has the shape {found or 'of a scalar'}, and the loss expects "
                f"{sizes or 'a scalar'}. Reduce over the data's dimensions, or rename them"
            )
        action = layout.ordered(action, "the action", LossError)
        variable = action.variable.set_dims({"draw": len(action), **sizes})
        return xr.DataArray(variable, layout.coords)

    def _as_the_loss_takes_it(self, action: xr.DataArray, values: Values) -> xr.DataArray:
        """With no dims in the model, `x_dim_0` of the data stands for `theta_dim_0`."""
        dims = dict.fromkeys(dim for name in values for dim in self.labels.dims[name])
        *tries, last = _renamed(action, {dim: len(self.labels.coords[dim]) for dim in dims})
        for renamed in tries:
            try:
                self._one_by_one(self.dataset(_corner(values), 1), renamed[:1])
            except (ValueError, KeyError):
                continue
            return renamed
        return last

    def _outside(self, action: xr.DataArray) -> Any:
        space, flat = self.space, action.values.reshape(len(action), -1)
        numeric = flat.dtype.kind in "biuf"
        if isinstance(space, Box):
            if not numeric:
                return np.ones(len(flat), bool)
            inside = np.isclose(flat, space.region.clip(flat.astype(float)), 1e-9, 1e-12).all(
                axis=1
            )
            if space.region.is_coupled:
                distinct, which = np.unique(flat.astype(float), axis=0, return_inverse=True)
                inside &= space.region.allows(distinct)[which]
            return ~inside
        if isinstance(space, Choices):
            outside = np.zeros(len(flat), bool)
            elements = action.stack(each=action.dims, create_index=False) if self.layout else action
            for rows in _groups(elements):
                try:
                    space.position(_single(elements[rows[0]]), "")
                except ValueError:
                    outside[rows // (len(elements) // len(action))] = True
                    break
            return outside
        if isinstance(self.loss, Test) and numeric:
            return ((flat < 0) | (flat > 1)).any(axis=1)
        return np.zeros(len(flat), bool)

    def table(self, values: Values, action: xr.DataArray) -> Array:
        """The losses, shaped (values, data sets). A ready-made loss is summed over its elements."""
        draws = self.dataset(values, len(action))
        if self._batched:
            return self._together(draws, action)
        if self._batched is None and action.dtype != object:
            rows = np.unique(
                [
                    0,
                    len(action) // 2,
                    np.argmax(_flat(action) != _flat(action)[0]) // _flat(action).shape[1],
                ]
            )
            few = draws.isel(chain=slice(3), draw=rows)
            refuse_dropped_labels(lambda: self._one_by_one(few, action[rows]), draws.indexes)
            alone = self._one_by_one(few, action[rows])
            try:
                together = self._together(draws, action)
            except Exception:  # Any failure means that the loss wants one action at a time.
                together = None
            agree = together is not None and same_numbers(alone, together[:3, rows])
            if not agree or len(_groups(action[rows])) > 1:
                self._batched = agree
            if agree:
                return together
        return self._one_by_one(draws, action)

    def _together(self, draws: xr.Dataset, action: xr.DataArray) -> Array:
        with np.errstate(all="ignore"):
            result = xr.DataArray(self.loss(draws, action)).variable
        others = [dim for dim in result.dims if dim not in SAMPLE_DIMS]
        if others:
            result = (
                result.sum(others, skipna=False)
                if isinstance(self.loss, Loss)
                else result.squeeze(others)
            )
        return np.asarray(result.set_dims({d: draws.sizes[d] for d in SAMPLE_DIMS}).values, float)

    def _one_by_one(self, draws: xr.Dataset, action: xr.DataArray) -> Array:
        table = np.empty((draws.sizes["chain"], len(action)))
        for rows in _groups(action):
            caller = LossCaller(self.loss, Choices([_single(action[rows[0]])]))
            losses = caller(draws.isel(draw=rows), np.zeros((1, 1)))
            table[:, rows] = losses.reshape(-1, len(rows))
        return table


def _corner(values: Values) -> dict[str, Any]:
    return {name: value[:1, :1] for name, value in values.items()}


def _flat(action: xr.DataArray) -> Any:
    return action.values.reshape(len(action), -1)


def _single(action: xr.DataArray) -> Any:
    return action if action.ndim else action.item()


def _groups(action: xr.DataArray) -> list[Any]:
    """The rows that share each distinct action."""
    flat = _flat(action)
    if flat.dtype == object:
        flat = np.vectorize(lambda item: str(item) if np.isscalar(item) else str(id(item)))(flat)
    one_column = flat.shape[1] == 1
    which = np.unique(
        flat[:, 0] if one_column else flat, axis=None if one_column else 0, return_inverse=True
    )[1]
    return np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])


def _renamed(action: xr.DataArray, sizes: dict[Any, int]) -> Iterator[xr.DataArray]:
    """The action with stray dimensions renamed in order after those of their lengths, if either
    name is only a default; then the action as it is."""
    stray = [dim for dim in action.dims[1:] if dim not in sizes]
    free = [dim for dim in sizes if dim not in action.dims]
    for start in range(len(free) if stray else 0):
        names, left = {}, free[start:]
        for old in stray:
            fits = (d for d in left if sizes[d] == action.sizes[old])
            new = next((d for d in fits if any(UNNAMED.fullmatch(str(n)) for n in (old, d))), None)
            if new is not None:
                names[old] = new
                left.remove(new)
        if names:
            yield action.drop_vars(list(names), errors="ignore").rename(names)
    yield action
