"""Weighted nodes for the posteriors of many data sets at once.

Each posterior gets a centre and a scale by Newton's method, and the same standard nodes are
moved there: a grid in one dimension, and Student-t quasi-random points in more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import special, stats

from pmdecide.numerics.target import Array, Indices

LogJoint = Callable[[Array, Indices], Array]
"""From points shaped (nodes, rows, size), and the rows' data sets, to values (nodes, rows)."""

NEWTON_STEPS, PATIENCE = 50, 8
STENCIL = 0.5
NEWTON_LENGTHS, DAMPED_LENGTHS = np.array([0, 0.2, 1, 4]), np.array([0.1, 1, 5])


@dataclass(frozen=True)
class Frames:
    """For each data set, the map `centre + scale @ z` from standard nodes to parameters."""

    centre: Array
    scale: Array

    def __getitem__(self, rows: Any) -> "Frames":
        return Frames(self.centre[rows], self.scale[rows])

    @property
    def log_volume(self) -> Array:
        return np.linalg.slogdet(self.scale)[1]

    def place(self, nodes: Array) -> Array:
        moved = nodes @ self.scale.reshape(-1, nodes.shape[1]).T
        return self.centre + moved.reshape(len(nodes), *self.centre.shape)

    def standardise(self, points: Array) -> Array:
        """The inverse of `place`, for one point a data set."""
        # In the neck of a funnel the scale is singular.
        return np.einsum("rij,rj->ri", np.linalg.pinv(self.scale), points - self.centre)

    def misfit(self, points: Array, heights: Array, peaks: Array) -> Array:
        """Log densities at one point a data set, less those of normals with the same peaks."""
        return heights - peaks + (self.standardise(points) ** 2).sum(axis=1) / 2

    def matched(self, nodes: Array, weights: Array) -> "Frames":
        """Move towards the weighted moments, as far as the effective number of nodes supports."""
        size = nodes.shape[1]
        mean = weights.T @ nodes
        spread = np.stack([(weights * nodes[:, [i]]).T @ nodes for i in range(size)], axis=1)
        spread -= mean[:, :, None] * mean[:, None, :]
        trust = (1 / (1 + 2 * size * (weights**2).sum(axis=0)))[:, None, None]
        factor = np.linalg.cholesky(trust * spread + (1 - trust) * np.eye(size))
        return Frames(self.centre + (self.scale @ mean[..., None])[..., 0], self.scale @ factor)


def find_frames(log_joint: LogJoint, count: int, pool: Array) -> Frames:
    """Climb from the best point of `pool`."""
    size = pool.shape[1]
    starts = log_joint(np.broadcast_to(pool[:, None], (len(pool), count, size)), np.arange(count))
    spread = np.subtract(*np.quantile(pool, [0.75, 0.25], axis=0))
    scale = np.tile(np.diag(0.1 * np.clip(spread, 1e-8, None)), (count, 1, 1))
    return climb(log_joint, Frames(pool[starts.argmax(axis=0)], scale))


def climb(log_joint: LogJoint, start: Frames) -> Frames:
    """Newton's method, with derivatives by differences at the current scale."""
    centre, scale = start.centre.copy(), start.scale.copy()
    (count, size), rows = centre.shape, np.arange(len(centre))
    idle = np.zeros(count)
    for _ in range(NEWTON_STEPS):
        frames = Frames(centre[rows], scale[rows])
        slope, bend, usable = _differences(log_joint(frames.place(_stencil(size)), rows), size)
        curvature, axes = np.linalg.eigh(-bend)
        curvature = np.clip(abs(curvature), 1 / 16, 1e8)
        slope, turned = np.einsum("ri,rij->rj", slope, axes), frames.scale @ axes
        # Where the curvature nearly vanishes Newton overshoots, so a short step is tried too.
        newton, damped = (
            np.einsum("rij,rj->ri", turned, slope / (curvature + damping))
            for damping in (0, abs(slope).max(axis=1, keepdims=True))
        )
        moves = [
            np.multiply.outer(NEWTON_LENGTHS, newton),
            np.multiply.outer(DAMPED_LENGTHS, damped),
        ]
        tried = frames.centre + np.concatenate(moves)
        values = log_joint(tried, rows)
        centre[rows] = tried[values.argmax(axis=0), np.arange(len(rows))]
        with np.errstate(invalid="ignore", over="ignore"):
            gain, promised = values.max(axis=0) - values[0], (slope**2 / curvature).sum(axis=1) / 2
            idle[rows] = np.where(gain < 0.05, idle[rows] + 1, 0)
        misled = (idle[rows] > 0) & (promised > 2)
        curvature[misled] = curvature[misled].clip(4)
        # The symmetric root keeps the nodes' orientation, so that actions vary smoothly with data.
        scale[rows] = turned / np.sqrt(curvature)[:, None, :] @ axes.mT
        settled = (idle[rows] > 0) & usable & (abs(np.log(curvature)) < 1).all(axis=1)
        # At a kink or an edge of the support the curvature never settles.
        rows = rows[~settled & (idle[rows] < PATIENCE) & np.isfinite(values[0])]
        if not len(rows):
            break
    return Frames(centre, scale)


def _stencil(size: int) -> Array:
    first, second = np.triu_indices(size, 1)
    unit = np.eye(size)
    steps = np.vstack([unit, unit[first] + unit[second]])
    return STENCIL * np.vstack([np.zeros(size), steps, -steps])


def _differences(values: Array, size: int) -> tuple[Array, Array, Any]:
    """The gradient and Hessian. Where the stencil leaves the support, they say to shrink it."""
    usable = np.isfinite(values).all(axis=0)
    values = np.where(usable, values, 0.0).clip(-1e150)
    ahead, behind = np.split(values[1:] - values[0], 2)
    second = ((ahead + behind) / STENCIL**2).T
    i, j = np.triu_indices(size, 1)
    bend = np.zeros((values.shape[1], size, size))
    bend[:, i, j] = bend[:, j, i] = (second[:, size:] - second[:, i] - second[:, j]) / 2
    bend[:, range(size), range(size)] = np.where(usable[:, None], second[:, :size], -16.0)
    return (ahead - behind)[:size].T / (2 * STENCIL), bend, usable


def log_reference(nodes: Array) -> Array:
    """The Student-t density that standard nodes are judged against."""
    size = nodes.shape[1]
    return stats.multivariate_t(np.zeros(size), df=_freedom(size)).logpdf(nodes).reshape(-1)


def _freedom(size: int) -> int:
    return size + 4


@lru_cache(maxsize=16)
def standard_nodes(size: int, count: int, *, quadrature: bool) -> tuple[Array, Array]:
    """Nodes and the log of the volume that each stands for. Even and odd ones each form a rule."""
    if quadrature:
        steps, spacing = np.linspace(-1, 1, count, retstep=True)
        reach = 0.75 * np.log2(count) - 0.25
        volume = 1.5 * np.cosh(reach * steps) * reach * spacing
        return 1.5 * np.sinh(reach * steps)[:, None], np.log(volume)
    nodes = np.empty((count, size))
    for half in (0, 1):
        cube = stats.qmc.Sobol(size + 1, rng=half).random(count // 4)
        radius = np.sqrt(_freedom(size) / stats.chi2.ppf(cube[:, :1], _freedom(size)))
        points = radius * special.ndtri(cube[:, 1:])
        nodes[half::2] = np.vstack([points, -points])
    return nodes, -log_reference(nodes) - np.log(count)
