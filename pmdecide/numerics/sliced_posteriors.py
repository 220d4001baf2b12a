"""Weighted nodes for many posteriors that are near normal only once one coordinate is given.

In a hierarchical model that coordinate is a scale. It gets a grid of its own for each data set,
and each slice gets a centre and a scale for the other coordinates, as in nested Laplace
approximations. Importance weights correct what is left.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pmdecide.numerics.many_posteriors import Frames, LogJoint, climb, find_frames, standard_nodes
from pmdecide.numerics.target import Array, Indices

COARSE, FINE = 9, 24
MAX_ROUNDS = 8
DEPTH = 9.0
"""Slices whose log mass is this far below the largest are left out."""


@dataclass(frozen=True)
class Slices:
    """Arrays shaped (data sets, slices, ...). `log_mass` is Laplace's, up to a constant."""

    at: Array
    frames: Frames
    log_mass: Array

    def __getitem__(self, rows: Any) -> "Slices":
        return Slices(self.at[rows], self.frames[rows], self.log_mass[rows])

    @property
    def is_resolved(self) -> Any:
        """Whether the mass is spread over several slices, and dies out before either end."""
        depth = self.log_mass.max(axis=1, keepdims=True) - self.log_mass
        return (depth[:, [0, -1]].min(axis=1) > DEPTH - 2) & ((depth < 3).sum(axis=1) >= 5)


def fit_slices(log_joint: LogJoint, axis: int, at: Array, start: Slices | Array) -> Slices:
    """Each slice climbs from the nearest of earlier slices, or from the best of some points."""
    count, number = at.shape
    flat = at.ravel()

    def sliced(points: Array, rows: Indices) -> Array:
        return log_joint(np.insert(points, axis, flat[rows], axis=-1), rows // number)

    if isinstance(start, Slices):
        nearest = abs(at[:, :, None] - start.at[:, None]).argmin(axis=2).ravel()
        frames = climb(sliced, start.frames[np.repeat(np.arange(count), number), nearest])
    else:
        frames = find_frames(sliced, at.size, np.delete(start, axis, axis=1))
    log_mass = sliced(frames.centre[None], np.arange(at.size))[0] + frames.log_volume
    centre, scale = (x.reshape(*at.shape, *x.shape[1:]) for x in (frames.centre, frames.scale))
    return Slices(at, Frames(centre, scale), log_mass.reshape(at.shape).clip(-1e300))


def find_slices(log_joint: LogJoint, count: int, axis: int, pool: Array) -> Slices:
    """Start from the range of `pool`, then close in on the mass, or reach further for it."""
    span = np.linspace(pool[:, axis].min(), pool[:, axis].max(), COARSE)
    found = recut(
        log_joint, axis, fit_slices(log_joint, axis, np.tile(span, (count, 1)), pool), FINE
    )
    for _ in range(MAX_ROUNDS):
        if not len(rows := np.flatnonzero(~found.is_resolved)):
            break
        again = recut(partial(_of_rows, log_joint, rows), axis, found[rows], FINE)
        found.at[rows], found.log_mass[rows] = again.at, again.log_mass
        found.frames.centre[rows], found.frames.scale[rows] = (
            again.frames.centre,
            again.frames.scale,
        )
    return found


def _of_rows(log_joint: LogJoint, rows: Indices, points: Array, some: Indices) -> Array:
    return log_joint(points, rows[some])


def recut(log_joint: LogJoint, axis: int, slices: Slices, number: int) -> Slices:
    """An even grid from just below to just above the slices that hold mass."""
    at, last = slices.at, slices.at.shape[1] - 1
    held = slices.log_mass > slices.log_mass.max(axis=1, keepdims=True) - DEPTH
    low, high, rows = held.argmax(axis=1), last - held[:, ::-1].argmax(axis=1), np.arange(len(at))
    step = at[:, 1] - at[:, 0]
    below = at[rows, low] - step * np.where(low > 0, 1, last / 2)
    above = at[rows, high] + step * np.where(high < last, 1, last / 2)
    return fit_slices(log_joint, axis, np.linspace(below, above, number, axis=1), slices)


def sliced_nodes(slices: Slices, axis: int, count: int) -> tuple[Array, Array]:
    """Points shaped (nodes, data sets, size), and the log of the volume that each stands for.

    Slices get nodes by their mass. Even nodes lie on even slices and odd on odd, so that the two
    halves also differ by the error of the grid.
    """
    (sets, number), size = slices.at.shape, slices.frames.centre.shape[-1]
    nodes, log_volume = standard_nodes(size, count, quadrature=False)
    points, log_volumes = np.empty((count, sets, size + 1)), np.empty((count, sets))
    # A node and its mirror image share a slice.
    places = np.tile((np.arange(count // 4) + 0.5) / (count // 4), 2)
    for half in (0, 1):
        own = slices.log_mass[:, half::2]
        shares = np.exp(0.8 * (own - own.max(axis=1, keepdims=True))).cumsum(axis=1)
        chosen = half + 2 * (places[:, None, None] > shares / shares[:, -1:]).sum(axis=2)
        for index in range(half, number, 2):
            node, row = np.nonzero(chosen == index)
            frames, z = slices.frames[:, index], nodes[half::2][node]
            inner = frames.centre[row] + np.einsum("nij,nj->ni", frames.scale[row], z)
            points[half::2][node, row] = np.insert(inner, axis, slices.at[row, index], axis=1)
            crowding = np.log(np.bincount(row, minlength=sets)[row])
            log_volumes[half::2][node, row] = frames.log_volume[row] - crowding
    return points, log_volumes + log_volume[:, None]
