"""Whether a regression has left a pattern in its residuals."""

import numpy as np
from scipy.spatial import KDTree

from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

NEIGHBOUR_ROWS = 20_000


def misfit(unit: Array, residuals: Array) -> float:
    """The correlation of neighbours' residuals, if it is beyond chance."""
    unit, residuals = unit[:NEIGHBOUR_ROWS], residuals[:NEIGHBOUR_ROWS]
    # Ties would all get one and the same neighbour.
    unit = unit + 1e-9 * fixed_stream().standard_normal(unit.shape)
    neighbours = KDTree(unit).query(unit, k=2, eps=1.0)[1][:, 1]
    products = (residuals * residuals[neighbours]).sum(axis=1)
    # Rows that are close in a chain are alike whatever the fit.
    products = products[np.abs(neighbours - np.arange(len(unit))) > min(50, len(unit) // 50)]
    if not len(products) or products.mean() <= 6 * products.std() / np.sqrt(len(products)):
        return 0.0
    return float(products.mean() / (residuals**2).sum(axis=1).mean())
