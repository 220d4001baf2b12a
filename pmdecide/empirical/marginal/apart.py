"""A density that is a product over independent groups, each of which can be weighted by itself."""

from typing import Any

import numpy as np
from scipy import sparse

from pmdecide.empirical.marginal.groups import Groups
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Indices


class Apart:
    """`owners` gives the group of each element of the density. Rows of results are groups."""

    def __init__(self, joint: Joint, groups: Groups, owners: Indices) -> None:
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
