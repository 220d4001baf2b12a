"""The values of `pm.Data` at which an answer is to be repeated."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.errors import InputError, LimitError
from pmdecide.model.audited import Audited
from pmdecide.model.elements import read_values
from pmdecide.model.variables import Labels, parents
from pmdecide.numerics.target import Array

Setting = dict[str, Array]
"""A value for each varied `pm.Data`, in its own shape."""


@dataclass(frozen=True)
class Grid:
    """Every combination of the values. `current` is what the model holds now.

    An axis is labelled by its values if each is one number, and otherwise by their positions.
    """

    current: Setting
    values: dict[str, list[Array]]
    integers: frozenset[str]

    @classmethod
    def read(cls, full: Audited, given: Any, max_points: int) -> "Grid":
        if not isinstance(given, Mapping) or not given:
            raise InputError(
                f"values is {given!r}. Pass a dict from the name of a pm.Data to the values to "
                "try, such as {'width': np.geomspace(0.1, 100, 20)}."
            )
        current = {name: _held_by(full, name) for name in given}
        for name, own in given.items():
            is_list = hasattr(own, "__len__") and getattr(own, "ndim", 1) > 0
            if isinstance(own, str | Mapping) or not is_list or not len(own):
                raise InputError(f"The values for {name!r} are {own!r}. Pass a list or an array.")
        if (count := prod(map(len, given.values()))) > max_points:
            raise LimitError(
                f"The values make {count:,} combinations, and max_points is {max_points:,}. Try "
                "fewer values, or raise max_points."
            )
        labels = Labels.of(full.model, current)
        values = {name: [_read(name, x, labels) for x in given[name]] for name in given}
        integers = (name for name in given if not full.model[name].type.dtype.startswith("float"))
        return cls(current, values, frozenset(integers))

    @property
    def settings(self) -> list[Setting]:
        return [
            dict(zip(self.values, each, strict=True)) for each in product(*self.values.values())
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.values.values()))

    def is_numeric(self, name: str) -> bool:
        return all(np.ptp(value) == 0 for value in self.values[name])

    def is_whole(self, name: str) -> bool:
        """Whether the model holds it as integers, and no value needs more."""
        return name in self.integers and not any((x % 1).any() for x in self.values[name])

    def axis(self, name: str) -> Any:
        values = self.values[name]
        return (
            np.array([x.flat[0] for x in values])
            if self.is_numeric(name)
            else np.arange(len(values))
        )

    def is_logarithmic(self, name: str) -> bool:
        axis = self.axis(name)
        return bool(self.is_numeric(name) and axis.min() > 0 and axis.max() >= 10 * axis.min())

    def distance(self, one: Setting, other: Setting) -> float:
        """In units of each axis's range."""
        total = 0.0
        for name, values in self.values.items():
            everything = np.array([one[name], other[name], *values])
            everything = np.log(everything) if everything.min() > 0 else everything
            total += np.abs(everything[0] - everything[1]).max() / (np.ptp(everything[2:]) or 1.0)
        return total

    def stacked(self, rows: list[xr.Dataset]) -> xr.Dataset:
        """One Dataset for each setting, as one Dataset over the grid."""
        for name in reversed(self.values):
            index = pd.Index(self.axis(name), name=name)
            groups = [rows[start : start + len(index)] for start in range(0, len(rows), len(index))]
            rows = [xr.concat(group, index, join="exact") for group in groups]
        return rows[0]


def _held_by(full: Audited, name: Any) -> Array:
    model, data = full.model, full.space.data
    names = [variable.name for variable in model.data_vars]
    if name not in names:
        raise InputError(
            f"The model has no pm.Data {name!r}; it has {names}. Write the prior's parameter as "
            f"pm.Data({name!r}, value) and sample again."
        )
    observations = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    if any(model[name] is x or parents(x, [model[name]]) for x in observations):
        raise InputError(
            f"{name!r} holds the observed data. Vary a parameter of the prior instead."
        )
    if name not in data:
        raise InputError(
            f"No prior or likelihood of the model reads {name!r}, so the posterior can't depend on "
            "it. Name a pm.Data that a prior uses."
        )
    return np.array(data[name], dtype=float)


def _read(name: str, value: Any, labels: Labels) -> Array:
    array = read_values({name: value}, labels)[name]
    if np.ma.is_masked(array) or not np.isfinite(array.data).all():
        raise InputError(
            f"A value for {name!r} is {value!r}. Give a finite number for each element."
        )
    return np.array(array.data)


def describe(setting: Setting) -> str:
    return ", ".join(
        f"{name} = {value.flat[0]:.3g}"
        if np.ptp(value) == 0
        else f"{name} = {np.round(value, 3).tolist()}"
        for name, value in setting.items()
    )
