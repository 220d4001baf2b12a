"""Compare options whose scores are series shaped (chain, batch, unit, option). Less is better."""

import numpy as np
from scipy import special

from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.target import Array

LEVEL = 0.025
"""The chance that the truly best option is declared worse than some other."""

FALSE_ALARM = 1e-4
ROUNDING = 1e-13


def picked(values: np.ndarray, choice: np.ndarray) -> np.ndarray:
    """Each unit's chosen option, from an array shaped (..., unit, option)."""
    if values.shape[-1] <= 2:
        return np.where(choice == 0, values[..., 0], values[..., -1])
    return values[..., np.arange(values.shape[-2]), choice]


def margin(series: Array, rivals: int) -> float:
    """How many standard errors tell an option from the best of `rivals` others (Bonferroni)."""
    freedom = max(series.shape[0] * series.shape[1] - 1, 1)
    return float(-special.stdtrit(freedom, LEVEL / max(rivals, 1)))


def differences(series: Array, reference: Array) -> Array:
    """Each option less each unit's reference, with nothing left of mere rounding."""
    with np.errstate(invalid="ignore"):
        gaps = np.subtract(series, reference[..., None], out=np.empty_like(series))
        rounding = ROUNDING * np.nan_to_num(np.abs(reference).max(axis=(0, 1)), posinf=0)[:, None]
        is_rounding = (gaps.max(axis=(0, 1)) <= rounding) & (gaps.min(axis=(0, 1)) >= -rounding)
    if (is_rounding := is_rounding & (average(gaps) != 0)).any():
        gaps[:, :, is_rounding] = 0
    return gaps


def halves(series: Array) -> tuple[slice, ...] | None:
    """Where the first and the second half of every chain lie."""
    half = series.shape[1] // 2
    return (slice(half), slice(half, None)) if half else None


def dissent(gaps: Array, compared: int = 1, either_way: bool = False) -> tuple[Array, np.ndarray]:
    """How surely some chain finds a column's mean negative, and which. Past 1 is beyond chance.

    Each chain is judged by the variation within chains only. One chain is judged by its halves.
    """
    if len(gaps) == 1:
        half = gaps.shape[1] // 2
        gaps = gaps[0, : 2 * half].reshape(2, half, *gaps.shape[2:])
    chains, count = gaps.shape[:2]
    if count < 4 or not gaps.size:
        return np.zeros(gaps.shape[2:]), np.zeros(gaps.shape[2:], int)
    with np.errstate(all="ignore"):
        means = gaps.mean(axis=1, keepdims=True)
        within = error(gaps - means) * np.sqrt(chains * count / (count - 1))
        tests = chains * max(compared, within.size)
        limit = -special.stdtrit(min(chains * (count - 1), 60), FALSE_ALARM / tests)
        furthest = np.abs(means[:, 0]).max(axis=0) if either_way else -means[:, 0].min(axis=0)
        doubt = furthest / (limit * within + 1e-9 * np.ptp(means[:, 0], axis=0))
    return np.where(means[:, 0].max(axis=0) > 0, np.nan_to_num(doubt), 0), (
        -np.abs(means) if either_way else means
    )[:, 0].argmin(0)
