"""Read a model's free variables from labelled draws, whatever their order and precision."""

from typing import Any

import pandas as pd
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import DrawsError
from pmdecide.model.variables import Labels
from pmdecide.wording import listed


def by_label(array: xr.DataArray, dims: tuple[str, ...], labels: Labels) -> Any:
    """One variable's draws, shaped (chains * draws, ...) in the order of the model's labels."""
    name = array.name
    if not set(SAMPLE_DIMS) <= set(array.dims):
        raise DrawsError(f"{name!r} has no 'chain' and 'draw' dimensions. Pass its draws.")
    array = _with_dims(array, dims, labels)
    for dim in dims:
        array = array.isel({dim: _positions(array, dim, labels.coords[dim])})
    values = array.transpose(*SAMPLE_DIMS, *dims).to_numpy()
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _with_dims(array: xr.DataArray, dims: tuple[str, ...], labels: Labels) -> xr.DataArray:
    """Dimensions that the model does not name are matched in order. Length 1 may be squeezed."""
    absent = [dim for dim in dims if dim not in array.dims]
    foreign = [str(dim) for dim in array.dims if dim not in (*SAMPLE_DIMS, *dims)]
    if all("_dim_" in dim for dim in foreign):
        foreign.sort(key=lambda dim: dim.rpartition("_dim_")[2].zfill(3))
    if len(foreign) == len(absent):
        renamed = array.drop_vars(absent, errors="ignore")
        return renamed.rename(dict(zip(foreign, absent, strict=True)))
    single = [dim for dim in absent if len(labels.coords[dim]) == 1]
    if not foreign and single == absent:
        return array.drop_vars(absent, errors="ignore").expand_dims(absent)
    raise DrawsError(
        f"The draws of {array.name!r} have dimensions {array.dims}, but the model gives it {dims}. "
        "Pass the draws of this model, with every element of each variable."
    )


def _positions(array: xr.DataArray, dim: str, wanted: Any) -> Any:
    """Where each of the model's labels is among those of the draws."""
    if array.sizes[dim] != len(wanted):
        raise DrawsError(
            f"The draws of {array.name!r} have {array.sizes[dim]} values along {dim!r}, but the "
            f"model has {len(wanted)}. Pass the draws of this model, with every element of each "
            "variable, and undo any pm.set_data since sampling."
        )
    if dim not in array.indexes:
        return slice(None)
    found, expected = array.indexes[dim], pd.Index(list(wanted), tupleize_cols=False)
    # Files may hold labels as text, and draws made with no coordinates hold their positions.
    for candidate, known in [
        (pd.Index(list(found), tupleize_cols=False), expected),
        (found.map(_text), expected.map(_text)),
        (found, pd.RangeIndex(len(expected))),
    ]:
        if candidate.equals(known):
            return slice(None)
        if candidate.is_unique and known.is_unique and known.isin(candidate).all():
            return candidate.get_indexer(known)
    if not expected.is_unique:
        raise DrawsError(
            f"The labels along {dim!r} repeat, and the draws of {array.name!r} do not have them in "
            "the model's order. Pass the draws as they were sampled."
        )
    if expected.equals(pd.RangeIndex(len(expected))):
        return slice(None)
    raise DrawsError(
        f"The draws of {array.name!r} have the labels {listed(found.tolist())} along {dim!r}, "
        f"but the model has {listed(expected.tolist())}. Pass the draws of this model."
    )


def _text(label: Any) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)
