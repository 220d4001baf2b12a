"""Where a model could hold exchangeable components, and how coordinates stand for them.

A slot is such a place: an axis of some variables, or several variables of one kind. A chart maps
its coordinates, such as a simplex's or stick-breaking ones, to a value for each component. Arrays
are shaped (points, rows, values).
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from scipy.special import expit, log_expit

from pmdecide.caching import cached_property
from pmdecide.target import Array, Indices

# A linear chart is a square matrix of this size at most.
_LONGEST_CHART = 200


class Chart:
    """Each row of coordinates is a component."""

    def components(self, rows: Array) -> Array:
        return rows

    def rows(self, components: Array) -> Array:
        return components

    def slopes_in_components(self, rows: Array, slopes: Array) -> Array:
        return slopes

    def slopes_in_rows(self, rows: Array, slopes: Array) -> Array:
        return slopes


@dataclass(frozen=True, eq=False)
class Linear(Chart):
    """The components are `extension` times the rows. If there is one more, they add up to zero."""

    extension: Array

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.pinv(self.extension)

    def components(self, rows: Array) -> Array:
        return self.extension @ rows

    def rows(self, components: Array) -> Array:
        return self._inverse @ components

    def slopes_in_components(self, rows: Array, slopes: Array) -> Array:
        return self._inverse.T @ slopes

    def slopes_in_rows(self, rows: Array, slopes: Array) -> Array:
        return self.extension.T @ slopes


class Sticks(Chart):
    """The log odds of the breaks in a stick. The components are the log lengths of its pieces.

    From these to the logs of the ratios to the last piece, the Jacobian is triangular with a unit
    diagonal. So reordering the pieces keeps volume.
    """

    def components(self, rows: Array) -> Array:
        return _padded(log_expit(rows), 0, 1) + _padded(log_expit(-rows).cumsum(axis=1), 1, 0)

    def rows(self, components: Array) -> Array:
        return components[:, :-1] - np.logaddexp.accumulate(components[:, :0:-1], axis=1)[:, ::-1]

    def slopes_in_components(self, rows: Array, slopes: Array) -> Array:
        left = log_expit(-rows).cumsum(axis=1)
        earlier = _padded((slopes * np.exp(-left)).cumsum(axis=1), 1, 0)
        return _padded(slopes, 0, 1) - np.exp(self.components(rows)) * earlier

    def slopes_in_rows(self, rows: Array, slopes: Array) -> Array:
        later = slopes[:, :0:-1].cumsum(axis=1)[:, ::-1]
        return slopes[:, :-1] * expit(-rows) - expit(rows) * later


PLAIN, STICKS = Chart(), Sticks()
SIGN = Linear(np.array([[1.0], [-1.0]]))
"""A variable and its negative, as the log odds of two weights are."""


def simplex(length: int) -> Linear:
    """PyMC's way from free coordinates to centred log weights."""
    return Linear(np.vstack([np.eye(length), -np.ones(length)]))


def zero_sum(length: int) -> Linear:
    """PyMC's way from free coordinates to values that sum to zero."""
    root = np.sqrt(length + 1)
    return Linear(np.vstack([np.eye(length) - 1 / (root + length + 1), -np.ones(length) / root]))


@cache
def contrasts(length: int, reference: int) -> Linear:
    """The inputs of a softmax, one of which is held at zero."""
    padded = np.insert(np.eye(length), reference, 0.0, axis=0)
    return Linear(padded - padded.mean(axis=0))


def _padded(rows: Array, before: int, after: int) -> Array:
    return np.pad(rows, [(0, 0), (before, after), (0, 0)])


@dataclass(frozen=True)
class Variable:
    """Its coordinates in its own shape, the set that they are mapped onto, and its distribution."""

    columns: Indices
    image: str
    family: str


@dataclass(frozen=True, eq=False)
class Slots:
    """Coordinates that hold a row of values for each component.

    Attributes
    ----------
    axis
        The axis of the variables that the rows lie along, or a word if there is none.
    columns
        The coordinates, shaped (rows, ...).
    moved
        The components that change places.
    is_guess
        Whether the chart is one of several that the user may have written by hand.
    """

    names: tuple[str, ...]
    axis: int | str
    columns: Indices
    chart: Chart
    moved: Indices
    is_angle: bool = False
    is_guess: bool = False

    @property
    def count(self) -> int:
        return len(self.moved)

    @property
    def place(self) -> tuple[tuple[str, ...], int | str]:
        return self.names, self.axis

    @property
    def table(self) -> Indices:
        """The coordinates, shaped (rows, values)."""
        return self.columns.reshape(len(self.columns), -1)

    def features(self, points: Array) -> Array:
        """Shaped (points, components, values). Relabelling only reorders the second axis."""
        values = self.chart.components(points[:, self.table])[:, self.moved]
        return np.dstack([np.cos(values), np.sin(values)]) if self.is_angle else values

    def slopes(self, points: Array, gradients: Array) -> Array:
        """The gradients in the features."""
        rows, slopes = points[:, self.table], gradients[:, self.table]
        return self.chart.slopes_in_components(rows, slopes)[:, self.moved]

    def relabel(self, points: Array, orders: Indices) -> None:
        """Put component `orders[i, k]` of point i in place k."""
        components = self.chart.components(points[:, self.table])
        points[:, self.table] = self.chart.rows(self._reordered(components, orders))

    def pull_back(self, before: Array, after: Array, gradients: Array, orders: Indices) -> None:
        """From gradients after `relabel` to gradients before it."""
        slopes = self.chart.slopes_in_components(after[:, self.table], gradients[:, self.table])
        slopes = self._reordered(slopes, np.argsort(orders, axis=1))
        gradients[:, self.table] = self.chart.slopes_in_rows(before[:, self.table], slopes)

    def equalise(self, points: Array) -> None:
        """Make the components coincide, so that relabelling changes nothing."""
        components = self.chart.components(points[:, self.table])
        components[:, self.moved] = components[:, self.moved].mean(axis=1, keepdims=True)
        points[:, self.table] = self.chart.rows(components)

    def part(self, length: int, index: int) -> "Slots":
        """One entry along the first of the other axes that has this length."""
        axis = self.columns.shape.index(length, 1)
        return replace(self, columns=np.moveaxis(self.columns, axis, 0)[index])

    def _reordered(self, components: Array, orders: Indices) -> Array:
        components[:, self.moved] = np.take_along_axis(components, self.moved[orders, None], axis=1)
        return components


def candidates(variables: Mapping[str, Variable]) -> list[Slots]:
    """The signs and axes of each variable, and sets of variables that are alike."""
    found: list[Slots] = []
    alike: dict[Any, dict[str, Indices]] = defaultdict(dict)
    for name, variable in variables.items():
        if variable.image in ("real", "unit", "interval"):
            found.append(Slots((name,), "sign", variable.columns[None], SIGN, np.arange(2)))
        for axis in range(variable.columns.ndim):
            found += (slots for slots in _along(name, variable, axis) if slots.count > 1)
        family = variable.family, variable.columns.shape, variable.image
        for stem in ("", re.sub(r"\d+|(?<=_)[^\W_]+$", "", name)):
            alike[family, stem][name] = variable.columns
    for names, members in {tuple(each): each for each in alike.values() if len(each) > 1}.items():
        rows, is_angle = np.stack([*members.values()]), variables[names[0]].image == "circle"
        found.append(Slots(names, "names", rows, PLAIN, np.arange(len(rows)), is_angle))
    return found


def _along(name: str, variable: Variable, axis: int) -> Iterator[Slots]:
    rows, image = np.moveaxis(variable.columns, axis, 0), variable.image
    length, every = len(rows), np.arange(len(rows) + 1)
    plain = Slots((name,), axis, rows, PLAIN, every[:-1], is_angle=image == "circle")
    if axis < rows.ndim - 1 or image not in ("simplex", "zero sum"):
        yield plain
    elif length <= _LONGEST_CHART and image == "zero sum":
        yield replace(plain, chart=zero_sum(length), moved=every)
    elif length <= _LONGEST_CHART:
        # The first or last weights of a mixture may be those of backgrounds, which stay.
        spans = every, every[1:], every[:-1], every[2:], every[1:-1], every[:-2]
        chart = simplex(length)
        yield from (replace(plain, chart=chart, moved=span) for span in spans)
    if not 1 < length <= _LONGEST_CHART or image not in ("real", "unit", "interval"):
        return
    # What is left of the stick is the last weight, or is dropped. Or the last break is not read.
    guess = replace(plain, chart=STICKS, is_guess=True)
    yield from (replace(guess, moved=every), guess, replace(guess, columns=rows[:-1]))
    for reference in (0, length) if image == "real" else ():
        yield replace(guess, chart=contrasts(length, reference), moved=every)
