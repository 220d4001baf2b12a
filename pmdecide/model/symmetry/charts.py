"""Ways in which coordinates can stand for components. Arrays are shaped (points, rows, values)."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import expit, log_expit

from pmdecide.caching import cached_property
from pmdecide.numerics.target import Array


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


def offsets(length: int) -> Linear:
    """The first component, and the others' distances from it."""
    return Linear(np.c_[np.ones(length), np.eye(length)[:, 1:]])


def _padded(rows: Array, before: int, after: int) -> Array:
    return np.pad(rows, [(0, 0), (before, after), (0, 0)])
