"""A result's numbers as a DataTree that NetCDF can hold."""

import re
from collections.abc import Hashable, Iterable, Mapping
from importlib.metadata import version
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.display.content import Check, Content
from pmdecide.display.labels import printable
from pmdecide.display.layout import sentence


def to_datatree(
    datasets: Mapping[str, xr.Dataset], content: Content, random_seed: int | None
) -> xr.DataTree:
    """A copy of each dataset in a group of its own, and the checks in one more.

    The title, the conclusion, the version and the seed are attributes of the root.
    """
    groups = list(datasets.items())
    if content.checks:
        groups.append(("checks", _checks(content.checks)))
    names = _distinct(_legal_name(name) for name, _ in groups)
    about = {
        "title": content.title,
        "conclusion": "".join(map(str, sentence(content.conclusion))),
        "pmdecide_version": version("pmdecide"),
        "random_seed": random_seed,
    }
    children = {name: _storable(group) for name, (_, group) in zip(names, groups, strict=True)}
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=_attributes(about)), **children})


def _checks(checks: Iterable[Check]) -> xr.Dataset:
    distinct = list(dict.fromkeys(checks))
    return xr.Dataset(
        {
            "passed": ("check", [bool(check.passed) for check in distinct]),
            "detail": ("check", [printable(check.detail) for check in distinct]),
        },
        coords={"check": _distinct(printable(check.name) for check in distinct)},
    )


def _storable(dataset: xr.Dataset) -> xr.Dataset:
    """Rebuilt from plain arrays, which also drops MultiIndexes and other files' encodings."""
    # Names that are already legal go first, so that they are never the ones to change.
    originals = sorted(
        dict.fromkeys([*dataset.variables, *dataset.dims]), key=lambda n: _legal_name(n) != n
    )
    names = dict(zip(originals, _distinct(map(_legal_name, originals)), strict=True))

    def convert(name: Hashable) -> xr.Variable:
        variable = dataset.variables[name]
        renamed = {} if names[name] == name else {"original_name": str(name)}
        dims = [names[dim] for dim in variable.dims]
        return xr.Variable(dims, _array(variable.to_numpy()), _attributes(variable.attrs | renamed))

    return xr.Dataset(
        {names[name]: convert(name) for name in dataset.data_vars},
        {names[name]: convert(name) for name in dataset.coords},
        _attributes(dataset.attrs),
    )


def _legal_name(name: Hashable) -> str:
    """NetCDF names hold no slash, end in no space, and start with no ASCII punctuation."""
    legal = printable(name).replace("/", "_").strip()
    return legal if re.match(r"\w|[^\x00-\x7f]", legal) else f"_{legal}"


def _distinct(names: Iterable[str]) -> list[str]:
    taken: dict[str, None] = {}
    for name in names:
        candidate, copy = name, 1
        while candidate in taken:
            copy += 1
            candidate = f"{name}_{copy}"
        taken[candidate] = None
    return list(taken)


def _array(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and values.dtype != np.float32:
        return values.astype(float)
    if values.dtype.kind in "biufmM":
        return values.copy()
    items = values.ravel().tolist()
    return _plain(items).reshape(values.shape)


def _plain(items: list[Any]) -> np.ndarray:
    """Numbers stay numbers, with NaN for None. Anything else becomes text."""
    present = [item for item in items if item is not None and item is not pd.NA]
    if present and all(isinstance(item, Real | np.bool_) for item in present):
        numbers = np.array([np.nan if item is None or item is pd.NA else item for item in items])
        if numbers.dtype != object:
            return numbers
    texts = [_text(item) for item in items]
    if len(set(texts)) < len({repr(_native(item)) for item in items}):
        texts = [_text(repr(_native(item))) for item in items]
    return np.array(texts, dtype=str)


def _native(item: Any) -> Any:
    """NumPy scalars would print as np.int64(1) inside a tuple."""
    if isinstance(item, tuple):
        return tuple(map(_native, item))
    return item.item() if isinstance(item, np.number | np.bool_ | np.str_) else item


def _text(item: Any) -> str:
    text = str(_native(item)).replace("\x00", r"\x00")
    return text.encode(errors="backslashreplace").decode()


def _attributes(attributes: Mapping[Any, Any]) -> dict[str, Any]:
    """An attribute that is None is left out, and a boolean becomes 0 or 1."""
    return {_legal_name(k): _attribute(v) for k, v in attributes.items() if v is not None}


def _attribute(value: Any) -> Any:
    is_list = isinstance(value, list | tuple) or np.ndim(value) > 0
    array = _plain(list(value) if is_list else [value])
    if array.dtype == bool:
        array = array.astype(int)
    return array.tolist() if is_list else array.item()
