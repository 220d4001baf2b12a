"""A density that is a product over independent groups, each of which can be weighted by itself."""

from typing import Any

import numpy as np
from scipy import sparse

from pmdecide.empirical.marginal.joint import Joint
from pmdecide.inference.block_arrow import BlockArrow
from pmdecide.inference.colouring import changed
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Indices


class Apart:
    """`owners` gives the group of each element of the density. Rows of results are groups."""

    def __init__(self, joint: Joint, groups: BlockArrow, owners: Indices) -> None:
        self._joint, self._groups, self._owners = joint, groups, owners
        count = len(owners)
        self._sum = sparse.csr_array(
            (np.ones(count), (owners, np.arange(count))), (len(groups.members), count)
        )

    def batches(self, count: int) -> list[slice]:
        """Of points, so few that all their elements fit in memory."""
        size = max(1, MEMORY_ELEMENTS // len(self._owners))
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    def log_densities(self, hyper: Array, points: Array) -> Array:
        parts = self.batches(len(points))
        return np.hstack([self._sum @ self._joint.elements(hyper, points[p]).T for p in parts])

    def slope(self, hyper: Array, points: Array, weights: Array) -> Array:
        """The gradient in the hyperparameters of the weighted sum of `log_densities`."""
        slopes = [
            self._joint.slopes(hyper, points[part], weights[:, part][self._owners].T)
            for part in self.batches(len(points))
        ]
        return np.vstack(slopes).sum(axis=0)

    def by_value(self, by_group: Any) -> Any:
        """From a row for each group to a row for each latent value."""
        return self._groups.scatter(by_group[:, None]).astype(by_group.dtype, copy=False)


def picked(shares: Array, places: Array) -> Indices:
    """In each row, the columns at which the running total of `shares` reaches `places`."""
    rows, count = np.arange(len(shares))[:, None], shares.shape[1]
    found = np.searchsorted((shares.cumsum(axis=1) + rows).ravel(), places + rows)
    return np.clip(found - rows * count, 0, count - 1)


def owners_of_elements(
    joint: Joint, groups: BlockArrow, hyper: Array, point: Array, step: Array
) -> Indices | None:
    """The one group that each element of the density depends on, or None if any has several."""
    count = len(groups.members)
    bits = (np.arange(count) >> np.arange(max(1, (count - 1).bit_length()))[:, None]) & 1
    moved = groups.scatter(np.vstack([bits, 1 - bits]).T[:, None, :].astype(float)).T
    elements = joint.elements(hyper, np.vstack([point, point + moved * step]))
    ones, zeros = np.split(changed(elements, 1e-14), 2)
    if (ones & zeros).any() or not np.isfinite(elements).all():
        return None
    return (ones << np.arange(len(bits))[:, None]).sum(axis=0)
