"""Sums and integrals over the outcomes of a family of distributions."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from pmdecide.numerics.target import Array

LogDensities = Callable[[Any], Array]
"""From outcomes shaped (outcomes, size) to log densities shaped (distributions, outcomes)."""

MISSING_MASS = 1e-10
NEGLIGIBLE = 1e-40
CELL_ERROR, CELL_MASS = 1e-9, 0.01
_GAUSS = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)


def list_outcomes(log_mass: LogDensities, seen: Any, limit: int) -> tuple[Any, Array] | None:
    """The integer vectors that hold all the mass, with their probabilities, if they are few.

    The box about the `seen` outcomes grows until it is complete, and on for as long as it is small
    and still gains: a very rare outcome can carry a very large loss.
    """
    low, high = seen.min(axis=0).astype(np.int64), seen.max(axis=0).astype(np.int64)
    found, previous = None, 0
    while (count := prod(int(n) for n in high - low + 1)) <= limit:
        if found is not None and count > min(limit, 10_000):
            break
        outcomes = np.indices(tuple(high - low + 1)).reshape(len(low), -1).T + low
        probability = np.exp(log_mass(outcomes))
        possible = probability.max(axis=0) > NEGLIGIBLE
        total = probability.sum(axis=1, keepdims=True)
        # PyMC's constants may be in single precision, so a total can also be complete yet not 1.
        closed = possible.sum() == previous and abs(total - 1).max() < 1e-6
        if closed or abs(total - 1).max() < MISSING_MASS:
            found = outcomes[possible], probability[:, possible] / total
        if possible.sum() == previous:
            break
        previous, pad = int(possible.sum()), np.maximum((high - low) // 2, 1)
        low, high = np.where(low >= 0, np.maximum(low - pad, 0), low - pad), high + pad
    return found


def cell_nodes(edges: Array) -> tuple[Array, Array]:
    """The two Gauss nodes of each cell, in order, and their weights."""
    widths = np.diff(edges)
    return (edges[:-1, None] + widths[:, None] * _GAUSS).ravel(), np.repeat(widths / 2, 2)


def halved(edges: Array) -> Array:
    """The edges of the half cells, each of which holds one Gauss node."""
    return np.sort(np.concatenate([edges, (edges[:-1] + edges[1:]) / 2]))


def line_cells(log_density: LogDensities, seen: Array, limit: int) -> Array | None:
    """Edges of cells on which two Gauss nodes integrate each density, unless that takes too many.

    A cell is split while it holds much mass, or Simpson's rule, which sees its ends, disagrees.
    """
    inner = np.unique(np.quantile(seen, np.linspace(0, 1, 201)))
    if len(inner) < 2:
        return None
    reach = np.median(np.diff(inner)) * np.cumsum(1.5 ** np.arange(90))
    edges = np.unique(np.concatenate([inner[0] - reach, inner, inner[-1] + reach]))
    left, right = edges[:-1], edges[1:]
    done: list[tuple[Array, Array]] = []
    for _ in range(200):
        shares = np.array([0, 0.5, 1, *_GAUSS])
        points = left + shares[:, None] * (right - left)
        if len(left) + sum(len(cells[0]) for cells in done) > limit:
            return None
        density = np.exp(log_density(points.reshape(-1, 1))).reshape(-1, *points.shape)
        mass = density[:, 3:].mean(axis=1) * (right - left)
        simpson = np.array([1, 4, 1]) / 6 @ density[:, :3] * (right - left)
        good = (abs(simpson - mass) <= CELL_ERROR) & (mass <= CELL_MASS)
        split = ~good.all(axis=0) & (right - left > 1e-13 * np.maximum(abs(left), abs(right)))
        kept = ~split & (mass.max(axis=0) > 1e-30)
        done.append((left[kept], right[kept]))
        if not split.any():
            break
        middle = points[1, split]
        left, right = np.append(left[split], middle), np.append(middle, right[split])
    return np.unique(np.concatenate([np.concatenate(cells) for cells in done]))
