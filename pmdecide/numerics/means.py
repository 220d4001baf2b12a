"""Monte Carlo errors of means, and convergence checks, for arrays shaped (chain, draw, ...)."""

import numpy as np
from arviz_stats.base import array_stats
from numpy.typing import NDArray

Array = NDArray[np.float64]


def _standardised(values: Array) -> tuple[Array, Array]:
    """arviz-stats takes a series of tiny scale for a constant, so give it unit scale."""
    centred = values - values.mean(axis=(0, 1), dtype=float)
    scale = np.abs(centred).max(axis=(0, 1))
    return centred / np.where(scale > 0, scale, 1.0), scale


def effective_size(values: Array) -> Array:
    """The number of independent draws that would estimate the mean as well."""
    unit, _ = _standardised(values)
    return np.asarray(array_stats.ess(unit, chain_axis=0, draw_axis=1, method="mean"))


def mean_error(values: Array) -> Array:
    """The standard error of the mean over chains and draws, allowing for autocorrelation."""
    unit, scale = _standardised(values)
    return scale * unit.std(axis=(0, 1), ddof=1) / np.sqrt(effective_size(values))


def split_rhat(values: Array) -> Array:
    """Rank-normalised split R-hat. One chain is judged by its two halves; a constant gives 1."""
    unit, scale = _standardised(values)
    if len(unit) == 1:
        half = unit.shape[1] // 2
        unit = np.stack([unit[0, :half], unit[0, half : 2 * half]])
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.where(scale > 0, array_stats.rhat(unit, chain_axis=0, draw_axis=1), 1.0)
