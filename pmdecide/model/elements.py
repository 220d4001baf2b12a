"""Read values that a user gives for whole variables, or for labelled elements of them."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.errors import InputError
from pmdecide.model.variables import Labels
from pmdecide.wording import listed


def element_names(name: str, labels: Labels) -> list[str]:
    """``beta[age]``, ``beta[dose]`` and so on, in the order of `ravel`."""
    axes = [labels.coords[dim] for dim in labels.dims[name]]
    if not axes:
        return [name]
    return [f"{name}[{', '.join(map(str, cell))}]" for cell in product(*axes)]


def shape_of(name: str, labels: Labels) -> tuple[int, ...]:
    return tuple(len(labels.coords[dim]) for dim in labels.dims[name])


def read_values(values: Mapping[str, Any], labels: Labels) -> dict[str, np.ma.MaskedArray]:
    """An array of each variable's shape, masked where no value was given.

    A value is a number, an array, a mapping or Series from labels to numbers, or a DataArray that
    covers some of the labels. A name may also be that of one element, such as ``beta[age]``.
    """
    arrays: dict[str, np.ma.MaskedArray] = {}
    for key, given in values.items():
        name = key if key in labels.dims else variable_of(key, labels)
        shape = shape_of(name, labels)
        array = arrays.setdefault(name, np.ma.masked_all(shape))
        if key == name:
            cells = _cells(name, given, labels)
        else:
            cells = iter([(_element_index(key, name, labels, shape), given)])
        for index, value in cells:
            array[index] = _numbers(key, value, np.empty(shape)[index].shape)
        if not array.count():
            raise InputError(f"No element of '{name}' was given a value. Name at least one.")
    return arrays


def variable_of(key: Any, labels: Labels) -> str:
    """The variable that an element's name, such as ``beta[age]``, belongs to."""
    if not isinstance(key, str):
        raise InputError(f"{key} is a {type(key).__name__}. Give its name, as in '{key}'.")
    for name in sorted(labels.dims, key=len, reverse=True):
        if key.startswith(f"{name}[") and key.endswith("]"):
            return name
    raise InputError(f"The model has no free variable {key!r}. Choose from {list(labels.dims)}.")


def _element_index(key: str, name: str, labels: Labels, shape: tuple[int, ...]) -> Any:
    names = element_names(name, labels)
    spaceless = [each.replace(", ", ",") for each in names]
    if key.replace(", ", ",") not in spaceless:
        raise InputError(f"'{name}' has no element {key!r}. Choose from {listed(names, 12)}.")
    return np.unravel_index(spaceless.index(key.replace(", ", ",")), shape)


def _cells(name: str, given: Any, labels: Labels) -> Iterator[tuple[Any, Any]]:
    dims = labels.dims[name]
    if isinstance(given, xr.DataArray):
        yield _labelled_block(name, given, labels)
    elif isinstance(given, Mapping | pd.Series):
        for label, value in given.items():
            cell = label if isinstance(label, tuple) and len(dims) > 1 else (label,)
            if len(cell) > len(dims):
                raise InputError(
                    f"'{name}' has dimensions {dims}, so {label!r} labels nothing in it. "
                    "Give a plain number to fix all of it."
                )
            pairs = zip(dims, cell, strict=False)
            yield tuple(_position(name, dim, each, labels) for dim, each in pairs), value
    else:
        yield ..., given


def _labelled_block(name: str, given: xr.DataArray, labels: Labels) -> tuple[Any, Any]:
    dims = labels.dims[name]
    if foreign := [dim for dim in given.dims if dim not in dims]:
        raise InputError(f"'{name}' has dimensions {dims}, but its value has {foreign}.")
    given = given.expand_dims([dim for dim in dims if dim not in given.dims]).transpose(*dims)
    positions = [
        [_position(name, dim, label, labels) for label in given[dim].values]
        if dim in given.coords
        else range(len(labels.coords[dim]))
        for dim in dims
    ]
    return np.ix_(*positions), given.values


def _position(name: str, dim: str, label: Any, labels: Labels) -> int:
    index = pd.Index(labels.coords[dim], tupleize_cols=False)
    position = index.get_loc(label) if label in index else None
    if not isinstance(position, int | np.integer):
        raise InputError(
            f"{label!r} is not the label of one element of '{name}' along '{dim}'. "
            f"Choose from {listed(index.tolist(), 12)}."
        )
    return int(position)


def _numbers(key: str, value: Any, shape: tuple[int, ...]) -> np.ma.MaskedArray:
    try:
        array = np.ma.asarray(value, dtype=float)
        data = np.broadcast_to(array.filled(0.0), shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The value for '{key}' must be a number, an array that broadcasts to {shape}, or a "
            f"mapping from labels to numbers. It is {value!r}."
        ) from error
    if np.isnan(data).any():
        raise InputError(
            f"The value for '{key}' holds NaN. To leave some elements out, give the others by "
            "label, as in {'beta': {'age': 0}}."
        )
    return np.ma.array(data, mask=np.broadcast_to(np.ma.getmaskarray(array), shape), copy=True)
