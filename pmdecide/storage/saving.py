"""Write a result: the tree of `to_datatree()`, and beside it all else that is plain data."""

import inspect
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.caching import cached_property
from pmdecide.errors import InputError, PmdecideError
from pmdecide.files import as_path, replacing
from pmdecide.storage.encoding import Encoder, NotDataError

FORMAT = 2
"""Format 1 is the tree of `to_datatree()` alone, which has no such attribute."""
FORMAT_ATTRIBUTE, GROUP, DESCRIPTION = "pmdecide_format", "pmdecide_result", "description"
# What the user passed in is theirs to keep, and may be far larger than the result.
INPUTS = {"draws", "model"}

FILTERS = {"fletcher32": True, "zlib": True, "complevel": 1}
"""A checksum, and the quickest compression, which takes out most of the zeros of a spike."""

OTHER_FORMATS = {
    **dict.fromkeys([".html", ".htm", ".md", ".tex"], "report(result).save(path)"),
    **dict.fromkeys([".png", ".pdf", ".svg"], "result.plot().figure.savefig(path)"),
    **dict.fromkeys([".csv", ".xlsx", ".json", ".parquet"], "the DataFrame of result.summary()"),
    **dict.fromkeys([".pkl", ".pickle"], "pickle.dump"),
}
"""Suffixes under which NetCDF would be a surprise, and what writes each."""


def save(result: Any, path: str | os.PathLike[str]) -> Path:
    tree, encoder = result.to_datatree(), Encoder()
    description = json.dumps(_description(result, encoder)).encode()
    arrays = encoder.arrays() | {DESCRIPTION: np.frombuffer(description, np.uint8)}
    tree.attrs[FORMAT_ATTRIBUTE] = FORMAT
    tree[GROUP] = xr.Dataset({name: (f"{name}_item", array) for name, array in arrays.items()})
    return write(tree, path)


def write(tree: xr.DataTree, path: str | os.PathLike[str]) -> Path:
    path = as_path(path)
    if (suffix := path.suffix.lower()) in OTHER_FORMATS:
        raise InputError(
            f"A result is saved as NetCDF, for load(), so name the file {path.stem + '.nc'!r}. "
            f"For a {suffix} file, use {OTHER_FORMATS[suffix]}."
        )
    encoding = {
        node.path: {name: FILTERS for name, x in node.data_vars.items() if _takes_filters(x)}
        for node in tree.subtree
    }
    with replacing(path) as partial:
        tree.to_netcdf(partial, engine="h5netcdf", encoding=encoding)
    return path


def _takes_filters(array: xr.DataArray) -> bool:
    return bool(array.ndim and array.size) and array.dtype.kind in "biuf"


def _description(result: Any, encoder: Encoder) -> dict[str, Any]:
    """An attribute that is refused today is refused in the same words once it is loaded."""
    values, refusals = {}, {}
    for name in _attributes(result):
        try:
            values[name] = encoder(getattr(result, name))
        except NotDataError:
            continue
        except PmdecideError as error:
            refusals[name] = [type(error).__name__, str(error)]
    shown = {name: encoder(getattr(result, name)()) for name in ("content", "chart", "summary")}
    return {"kind": type(result).__name__, "values": values, "refusals": refusals, **shown}


def _attributes(result: Any) -> list[str]:
    """Its fields, and its public properties."""
    computed = inspect.getmembers(
        type(result), lambda member: isinstance(member, property | cached_property)
    )
    public = [name for name, _ in computed if not name.startswith("_")]
    names = [*(field.name for field in fields(result)), *public]
    return [name for name in dict.fromkeys(names) if name not in INPUTS]
