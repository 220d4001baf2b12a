"""The places in a model that could hold interchangeable components."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.model.layout import Layout
from pmdecide.model.priors.transforms import images_of
from pmdecide.numerics.target import Array, Indices

MAX_COMPONENTS = 32
_OPPOSITES = np.array([[1.0], [-1.0]])


@dataclass(frozen=True, eq=False)
class Slots:
    """Coordinates that hold a row of values for each component.

    Attributes
    ----------
    columns
        The coordinates, shaped (rows, values).
    extension
        Maps those rows to one row for each component, as a simplex has one more than it needs.
    moved
        The components that change places.
    is_sign
        Whether the two components are a variable and its negative.
    """

    names: tuple[str, ...]
    columns: Indices
    extension: Array
    moved: Indices
    is_sign: bool = False
    is_angle: bool = False

    def features(self, points: Array) -> Array:
        """Shaped (points, components, values). Relabelling only reorders the second axis."""
        values = self.extension[self.moved] @ points[:, self.columns]
        return np.dstack([np.cos(values), np.sin(values)]) if self.is_angle else values

    def matrices(self, orders: Indices) -> Array:
        """For each order of the components, the linear map of the rows that brings it about."""
        whole = np.tile(np.arange(len(self.extension)), (len(orders), 1))
        whole[:, self.moved] = self.moved[orders]
        return self._inverse @ self.extension[whole]

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.pinv(self.extension)


def relabelled(group: Sequence[Slots], points: Array, orders: Indices) -> Array:
    """Put component `orders[i, k]` of point i in place k. One order serves for all points."""
    points = points.copy()
    for slots in group:
        points[:, slots.columns] = slots.matrices(np.atleast_2d(orders)) @ points[:, slots.columns]
    return points


def pulled_back(group: Sequence[Slots], gradients: Array, orders: Indices) -> Array:
    """From gradients at the relabelled points to gradients at the points."""
    gradients = gradients.copy()
    for slots in reversed(group):
        matrices = slots.matrices(np.atleast_2d(orders)).swapaxes(1, 2)
        gradients[:, slots.columns] = matrices @ gradients[:, slots.columns]
    return gradients


def candidates(model: Any, layout: Layout, names: Sequence[str]) -> list[Slots]:
    """Axes and signs of the named variables, and sets of variables that are alike."""
    found: list[Slots] = []
    alike = defaultdict(list)
    for name in names:
        images = images_of(model.rvs_to_transforms[model[name]])
        columns = np.arange(layout.size)[layout.slices[name]].reshape(layout.shapes[name])
        if "ordered" in images or not columns.size:
            continue
        kind = images[0] if images else None
        found += _along_axes(name, columns, kind)
        if kind in (None, "unit", "interval") and not (images and kind is None):
            found.append(
                Slots((name,), columns.reshape(1, -1), _OPPOSITES, np.arange(2), not images)
            )
        family = (type(model[name].owner.op).__name__, columns.shape, kind)
        for stem in {"", re.sub(r"\d+|(?<=_)[^\W_]+$", "", name)}:
            alike[family, stem].append((name, columns.ravel()))
    sets = {tuple(dict(members)): (key[0], members) for key, members in alike.items()}
    for together, (family, members) in sets.items():
        if 2 <= (count := len(members)) <= MAX_COMPONENTS:
            rows, is_angle = np.stack([*dict(members).values()]), family[-1] == "circle"
            found.append(Slots(together, rows, np.eye(count), np.arange(count), False, is_angle))
    return found


def _along_axes(name: str, columns: Indices, kind: str | None) -> Iterator[Slots]:
    for axis, length in enumerate(columns.shape):
        if length > MAX_COMPONENTS:
            continue
        rows = np.moveaxis(columns, axis, 0).reshape(length, -1)
        extension = _extension(kind if axis == columns.ndim - 1 else None, length)
        every = np.arange(len(extension))
        # The first or last weight of a mixture may be that of a background, which stays.
        for moved in [every, every[1:], every[:-1]] if kind == "simplex" else [every]:
            if len(moved) > 1:
                yield Slots((name,), rows, extension, moved, is_angle=kind == "circle")


def _extension(kind: str | None, length: int) -> Array:
    """PyMC's way from free coordinates to centred log weights, or to values that sum to zero."""
    if kind == "simplex":
        return np.vstack([np.eye(length), -np.ones(length)])
    if kind == "zero sum":
        root = np.sqrt(length + 1)
        return np.vstack([np.eye(length) - 1 / (root + length + 1), -np.ones(length) / root])
    return np.eye(length)
