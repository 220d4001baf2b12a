"""The actions that a rule returns, one for each `draw`: their labels, and the set they are in."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import Choices, Space
from pmdecide.decisions.labels import Layout
from pmdecide.errors import LossError

DEFAULT_NAME = re.compile(r".*_dim_\d+")


def namings(action: xr.DataArray, sizes: dict[Any, int]) -> Iterator[xr.DataArray]:
    """The action with stray dimensions named after those of their lengths, and last as it is.

    Two names that the user chose are never taken for each other.
    """
    stray = [dim for dim in action.dims[1:] if dim not in sizes]
    action = action.squeeze([dim for dim in stray if action.sizes[dim] == 1], drop=True)
    free = [dim for dim in sizes if dim not in action.dims]
    for start in range(len(free)):
        names, left = {}, free[start:]
        for old in (dim for dim in action.dims if dim in stray):
            fits = [dim for dim in left if sizes[dim] == action.sizes[old]]
            fits = [dim for dim in fits if any(DEFAULT_NAME.fullmatch(str(n)) for n in (old, dim))]
            if fits:
                names[old] = left.pop(left.index(fits[0]))
        if names:
            yield action.drop_vars(list(names), errors="ignore").rename(names)
    yield action


def on_layout(action: xr.DataArray, layout: Layout, required: str | None) -> xr.DataArray:
    """In the layout's order. One action may serve all the elements, but not both bounds."""
    sizes = dict(zip(layout.dims, layout.shape, strict=True))
    action = next(namings(action, sizes))
    found = {dim: action.sizes[dim] for dim in action.dims[1:]}
    if not found.items() <= sizes.items() or (required and required not in found):
        raise LossError(
            f"each action has the shape {found or 'of a scalar'}, and the loss expects "
            f"{sizes or 'a scalar'}. Reduce over the data's dimensions, or rename them"
        )
    variable = layout.ordered(action, "the action", LossError).variable
    return xr.DataArray(variable.set_dims({"draw": len(action), **sizes}), layout.coords)


def refuse_outside(action: xr.DataArray, space: Space, each_element: bool) -> None:
    if isinstance(space, Choices):
        elements = xr.DataArray(action.values.ravel()) if each_element else action
        for one, _ in distinct(elements):
            space.position(one, "The action")
        return
    if action.dtype.kind not in "biuf":
        raise LossError(f"the action {action.values.flat[0]!s} is not a number, as the set's are")
    flat = action.values.reshape(len(action), -1).astype(float)
    suspect = ~np.isclose(flat, space.region.clip(flat), rtol=1e-9, atol=1e-12).all(axis=1)
    for point in np.unique(flat[suspect | space.region.is_coupled], axis=0):
        space.point(point.reshape(space.layout.shape), "The action")


def distinct(action: xr.DataArray) -> Iterator[tuple[Any, Any]]:
    """Each different action, as `decide` would hand it to a loss, with the rows that take it."""
    keys = action.values.reshape(len(action), -1)
    if keys.dtype == object:
        keys = np.vectorize(lambda item: repr(item) if np.isscalar(item) else str(id(item)))(keys)
    keys, axis = (keys[:, 0], None) if keys.shape[1] == 1 else (keys, 0)
    which = np.unique(keys, axis=axis, return_inverse=True)[1]
    for rows in np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1]):
        yield (action[rows[0]] if action.ndim > 1 else action.values[rows[:1]].item()), rows
