"""A model's named variables: their shapes, labels and parents, and their places in one vector."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
import xarray as xr
from pytensor.graph.traversal import ancestors

from pmdecide.caching import cached_property
from pmdecide.model.graph.rewriting import as_tensor, stand_in, substituted
from pmdecide.target import Indices

Values = Mapping[str, Any]
"""For each name an array shaped (rows, ...), or (1, ...) to be shared by all rows."""


@dataclass(frozen=True)
class Layout:
    """The shape of each array for one point, in the order in which they are joined."""

    shapes: Mapping[str, tuple[int, ...]]

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = list(accumulate(map(prod, self.shapes.values())))
        return dict(zip(self.shapes, map(slice, [0, *ends], ends), strict=False))

    @property
    def size(self) -> int:
        return sum(map(prod, self.shapes.values()))

    @property
    def blocks(self) -> Any:
        """For each coordinate, the position of the array that it belongs to."""
        return np.repeat(np.arange(len(self.shapes)), list(map(prod, self.shapes.values())))

    def name_of(self, coordinate: int) -> str:
        return list(self.shapes)[self.blocks[coordinate]]

    def split(self, points: Any) -> dict[str, Any]:
        """From (points, size) to (points, *shape) for each name."""
        return {
            name: points[:, part].reshape(len(points), *self.shapes[name])
            for name, part in self.slices.items()
        }

    def join(self, arrays: Mapping[str, Any]) -> Any:
        """The inverse of `split`. An array with one point is shared; extra names are ignored."""
        count = max((len(array) for array in arrays.values()), default=1)
        points = np.empty((count, self.size), order="F")
        for name, part in self.slices.items():
            points[:, part] = arrays[name].reshape(len(arrays[name]), part.stop - part.start)
        return points


def take(values: Values, rows: Any) -> dict[str, Any]:
    return {name: value[rows] for name, value in values.items()}


def with_rows(values: Values, count: int) -> dict[str, Any]:
    """With `count` rows for every name, even one whose value all rows share."""
    return {name: np.broadcast_to(x, (count, *x.shape[1:])) for name, x in values.items()}


@dataclass(frozen=True)
class Labels:
    """The dimensions of each variable, named as ArviZ names them, and their coordinates."""

    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, Any]

    @classmethod
    def of(cls, model: Any, examples: Mapping[str, Any]) -> "Labels":
        dims, coords = {}, {}
        for name, example in examples.items():
            given = model.named_vars_to_dims.get(name) or [None] * example.ndim
            dims[name] = tuple(dim or f"{name}_dim_{i}" for i, dim in enumerate(given))
            for dim, length in zip(dims[name], example.shape, strict=True):
                labels = model.coords.get(dim)
                coords[dim] = np.arange(length) if labels is None else _index(labels)
        return cls(dims, coords)

    def dataset(self, values: Values, leading: Mapping[str, int]) -> xr.Dataset:
        """Label arrays whose first axes broadcast to the sizes in `leading`."""
        arrays, sizes = {}, tuple(leading.values())
        for name, value in values.items():
            own = self.dims[name]
            shape = (*sizes, *value.shape[value.ndim - len(own) :])
            arrays[name] = ((*leading, *own), np.broadcast_to(value, shape))
        used = {dim for name in values for dim in self.dims[name]}
        return xr.Dataset(arrays, self._indexed.drop_vars(set(self.coords) - used).coords)

    @cached_property
    def _indexed(self) -> xr.Dataset:
        """Built once, since indexes that are one object are quick to align."""
        return xr.Dataset(coords=self.coords)


def _index(labels: Sequence[Any]) -> Any:
    if len(labels) and isinstance(labels[0], tuple):
        return np.fromiter(labels, dtype=object)
    return np.asarray(labels)


def lost_in(dtype: Any, values: Any) -> Any:
    """The values that a type of whole numbers would round or wrap round. PyMC's have 32 bits."""
    values = np.ravel(values)
    with np.errstate(invalid="ignore"):
        return values[(values.astype(dtype) != values) & (np.dtype(dtype).kind != "f")]


def columns_of(layout: Layout, names: Collection[str]) -> Indices:
    """The coordinates of those of these variables that the layout holds, in its own order."""
    return np.flatnonzero(np.array([name in names for name in layout.shapes], bool)[layout.blocks])


def parents(variable: Any, named: Collection[Any]) -> list[Any]:
    """The nearest of the `named` variables that `variable` is computed from."""
    inputs = variable.owner.inputs if variable.owner else []
    return [v for v in ancestors(inputs, blockers=named) if v in named]


def on_stand_ins(
    outputs: Sequence[Any], variables: Iterable[Any], examples: Mapping[str, Any]
) -> tuple[list[Any], list[Any]]:
    """New inputs in the place of named variables, and the outputs as tensors of those."""
    pairs = {v: stand_in(v, examples[v.name].shape) for v in variables}
    replaced = substituted(outputs, {v: typed for v, (_, typed) in pairs.items()})
    return [tensor for tensor, _ in pairs.values()], [as_tensor(v) for v in replaced]
