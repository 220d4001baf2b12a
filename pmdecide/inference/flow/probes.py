"""Find which coordinates interact, by moving some and seeing whose gradient changes."""

from collections.abc import Iterator
from math import isqrt

import numpy as np
from numpy.typing import NDArray

from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Indices, Target

FEWEST_POOLS = 64
ROUNDS = 5


def _changes(target: Target, base: Array, step: Array, pools: Indices) -> Iterator[Array]:
    """The change in the gradient as each pool is moved in turn. A label of -1 is in no pool."""
    reference, count = target.value_and_gradient(base[None])[1], pools.max() + 1
    for part in np.array_split(np.arange(count), 1 + count * len(base) // MEMORY_ELEMENTS):
        points = base[:, None] + step[:, None] * (pools[:, None] == part)
        yield np.nan_to_num((target.value_and_gradient(points.T)[1] - reference) * step)


def curvature_change(target: Target, base: Array, step: Array) -> Array:
    """By variable, how far its own conditional is from normal. Scales are furthest."""
    blocks = np.asarray(target.blocks)
    probed = np.concatenate([np.flatnonzero(blocks == b)[:4] for b in np.unique(blocks)])
    pools = np.full(len(base), -1)
    pools[probed] = np.arange(len(probed))
    up, down = (
        np.vstack([part[:, probed] for part in _changes(target, base, way, pools)]).diagonal()
        for way in (step, -step)
    )
    departure = np.abs(up - down) / (np.abs(up) + np.abs(down) + 1e-300)
    counts = np.maximum(np.bincount(blocks[probed]), 1)
    return np.round(np.bincount(blocks[probed], departure) / counts, 6)[blocks]


def find_neighbours(
    target: Target, base: Array, step: Array, most: int, rng: np.random.Generator
) -> dict[int, set[int] | None]:
    """The coordinates that each one interacts with, or None if they are more than `most`.

    Many coordinates are moved in pools. A neighbour is in a pool that is felt in every round, and
    in rounds of large enough pools hardly anything else is.
    """

    def felt(pools: Indices) -> NDArray[np.bool_]:
        changes = _changes(target, base, step, pools)
        return np.ascontiguousarray(np.vstack([np.abs(part) > 1e-9 for part in changes]).T)

    size = len(base)
    everything, count = np.arange(size), max(FEWEST_POOLS, isqrt(size) + 1, most + 20)
    found: dict[int, set[int] | None] = {}
    while ROUNDS * count < size:
        first = felt(everything % count)
        degree = first.sum(axis=1)
        if np.quantile(np.where(degree > most, 0, degree), 0.99) <= count / 8:
            second = felt(everything // count)
            others = [rng.integers(count, size=size) for _ in range(ROUNDS - 2)]
            rounds = [(pools, felt(pools)) for pools in others]
            for i in range(size):
                found[i] = None
                if degree[i] <= most:
                    near = np.add.outer(count * second[i].nonzero()[0], first[i].nonzero()[0])
                    near = near[near < size]
                    for pools, seen in rounds:
                        near = near[seen[i, pools[near]]]
                    found[i] = set(near.tolist()) - {i} if len(near) <= most else None
            break
        count *= 3
    else:
        for i, row in enumerate(felt(everything)):
            found[i] = set(row.nonzero()[0].tolist()) - {i} if row.sum() <= most else None
    for i, near_set in found.items():
        for j in near_set or ():
            if (theirs := found[j]) is not None:
                theirs.add(i)
    return found
