"""Move draws to where a regression says they would be, had some quantities other values."""

import numpy as np

from pmdecide.numerics.target import Array


def drag(drivers: Array, draws: Array) -> Array:
    """Slopes shaped (drivers, size), for the coordinates that follow the drivers beyond doubt."""
    centred = drivers - drivers.mean(axis=0)
    if not np.isfinite(centred).all() or 10 * drivers.shape[1] > len(drivers):
        return np.zeros((drivers.shape[1], draws.shape[1]))
    slopes = np.linalg.lstsq(centred, draws - draws.mean(axis=0))[0]
    explained = (centred @ slopes).var(axis=0) / (draws.var(axis=0) + 1e-300)
    return slopes * (explained > 0.02 + 4 * drivers.shape[1] / len(drivers))


def regressed_to_zero(draws: Array, drivers: Array) -> Array:
    """A coordinate that is one of the drivers keeps its spread, and stays where it is."""
    if not (slopes := drag(drivers, draws)).any():
        return draws
    moved = draws - drivers @ slopes
    return np.where(moved.std(axis=0) > 1e-6 * draws.std(axis=0), moved, draws)
