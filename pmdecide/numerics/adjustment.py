"""Regression adjustment: move draws to where they would be, had some covariates other values.

This is the linear adjustment of approximate Bayesian computation. Here it only makes starting
points, so a slope that the draws leave in doubt is set to zero.
"""

import numpy as np

from pmdecide.numerics.target import Array

FEWEST_DRAWS_A_COVARIATE = 10
# A slope counts if its R² passes four times what chance gives by this much.
LEAST_EXPLAINED = 0.02


def clear_slopes(covariates: Array, draws: Array) -> Array:
    """Shaped (covariates, size), for the coordinates that follow the covariates beyond doubt."""
    count, width = covariates.shape
    centred = covariates - covariates.mean(axis=0)
    if not np.isfinite(centred).all() or FEWEST_DRAWS_A_COVARIATE * width > count:
        return np.zeros((width, draws.shape[1]))
    slopes = np.linalg.lstsq(centred, draws - draws.mean(axis=0))[0]
    explained = (centred @ slopes).var(axis=0) / (draws.var(axis=0) + 1e-300)
    return slopes * (explained > LEAST_EXPLAINED + 4 * width / count)


def adjusted_to_zero(draws: Array, covariates: Array) -> Array:
    """A coordinate that is one of the covariates keeps its spread, and stays where it is."""
    if not (slopes := clear_slopes(covariates, draws)).any():
        return draws
    moved = draws - covariates @ slopes
    return np.where(moved.std(axis=0) > 1e-6 * draws.std(axis=0), moved, draws)
