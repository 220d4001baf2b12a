"""Match values to labelled elements by label, never by position."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import is_label
from pmdecide.caching import cached_property
from pmdecide.errors import InputError, PmdecideError
from pmdecide.wording import listed


@dataclass(frozen=True, eq=False)
class Layout:
    """The dimensions and labels of an array that is handled flat. With none, it is a scalar."""

    indexes: Mapping[str, pd.Index]

    @classmethod
    def of(cls, source: xr.Dataset | xr.DataArray, dims: Iterable[Any]) -> "Layout":
        return cls({dim: source.get_index(dim) for dim in dims})

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.indexes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(index) for index in self.indexes.values())

    @property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def coords(self) -> xr.Coordinates:
        return xr.Dataset(coords={dim: (dim, index) for dim, index in self.indexes.items()}).coords

    def free_name(self, name: str) -> str:
        """For a column or a dimension of ours, which gives way to a dimension of the user's."""
        return self.free_name(f"{name}_") if name in self.dims else name

    def array(self, flat: Any, leading: tuple[str, ...] = ()) -> xr.DataArray:
        """Label the last axis of `flat`."""
        values = np.asarray(flat)
        values = values.reshape(values.shape[: len(leading)] + self.shape)
        return xr.DataArray(values, dims=leading + self.dims, coords=self.coords)

    def wrap(self, flat: Any) -> Any:
        """A DataArray, or a Python scalar if there are no dimensions."""
        return self.array(flat) if self.dims else np.asarray(flat).item()

    def label(self, position: int) -> str:
        where = np.unravel_index(position, self.shape)
        return ", ".join(str(ix[i]) for ix, i in zip(self.indexes.values(), where, strict=True))

    def names(self, name: str) -> list[str]:
        """One for each element, as in "budget [north]"."""
        if not self.dims:
            return [name]
        return [f"{name} [{', '.join(map(str, row))}]" for row in product(*self.indexes.values())]

    def where(self, position: int) -> str:
        """Words that name an element in a message, with a space before them."""
        return f" for {', '.join(self.dims)} {self.label(position)!r}" if self.dims else ""

    def ordered(self, values: Any, what: str, error: type[PmdecideError] = InputError) -> Any:
        """A DataArray or Dataset with our labels in our order, along the dimensions it shares."""
        for dim, index in self.indexes.items():
            if dim not in values.dims:
                continue
            theirs = values.get_index(dim)
            if theirs.equals(index) or (dim not in values.indexes and len(theirs) == len(index)):
                continue
            if len(theirs) != len(index) or not among(index, theirs).all():
                raise error(
                    f"The labels of {dim!r} in {what} do not match: "
                    f"{_difference(index, theirs)}. Use the same labels in both."
                )
            values = values.isel({dim: theirs.get_indexer(index)})
        return values

    def flat(self, values: Any, what: str) -> np.ndarray:
        """One value for each element, from a scalar, DataArray, Series, dict or list."""
        if isinstance(values, Mapping):
            if not all(map(is_label, values)):
                raise InputError(f"The keys of {what} must be labels of the action.")
            values = pd.Series(values)
        if isinstance(values, pd.Series) and len(self.dims) == 1:
            values = xr.DataArray(values.to_numpy(), coords=[(self.dims[0], values.index)])
        if isinstance(values, xr.DataArray):
            if extra := set(values.dims) - set(self.dims):
                raise InputError(
                    f"There is a dimension {listed(extra)} in {what} that the action does not "
                    "have. Remove it, or add it to the action's coords."
                )
            sizes = dict(zip(self.dims, self.shape, strict=True))
            values = self.ordered(values, what).variable.set_dims(sizes).values
        if np.shape(values) not in ((), self.shape):
            raise InputError(
                f"The shape of {what} is {np.shape(values)}, but that of the action is "
                f"{self.shape}. Give one value, or one for each label in coords."
            )
        return np.broadcast_to(values, self.shape).ravel()


def numbered(labels: Sequence[Any]) -> list[Any]:
    """A label that several share is followed by each one's place in the list."""
    counts = Counter(labels)
    return [name if counts[name] == 1 else f"{name} #{i}" for i, name in enumerate(labels, 1)]


def among(labels: pd.Index, others: pd.Index) -> np.ndarray:
    """As `isin`, which for text that Arrow holds fails on others of mixed types."""
    is_text = isinstance(labels.dtype, pd.StringDtype) and others.dtype == object
    return (labels.astype(object) if is_text else labels).isin(others)


def _difference(ours: pd.Index, theirs: pd.Index) -> str:
    missing, extra = ours[~among(ours, theirs)], theirs[~among(theirs, ours)]
    parts = [f"{listed(missing)} missing"] * bool(len(missing))
    parts += [f"{listed(extra)} not expected"] * bool(len(extra))
    return "; ".join(parts) or "some are repeated"
