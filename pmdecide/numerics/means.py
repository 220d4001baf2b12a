"""Monte Carlo errors of means, and convergence checks, for arrays shaped (chain, draw, ...).

The estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), which ArviZ
also uses, computed for many columns at once.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from pmdecide.numerics.target import Array

_BLOCK_CELLS = 2**18
_SHORTEST_CHAIN = 10
_MANY_CHAINS = 32


def effective_size(values: Array) -> Array:
    """The number of independent draws that would estimate the mean as well."""
    return by_block(lambda block: _effective_size(_standardised(block)[0]), values)


def mean_error(values: Array) -> Array:
    """The standard error of the mean over chains and draws, allowing for autocorrelation."""
    return by_block(_mean_error, values)


def split_rhat(values: Array) -> Array:
    """Rank-normalised split R-hat. One chain is judged by its two halves; a constant gives 1."""
    return by_block(_split_rhat, values)


def drift(signs: Array) -> tuple[float, float]:
    """The largest sign-test score of any column, and about what chance would make it.

    `signs` is shaped (chain, column), and says which way each chain went.
    """
    scores = np.abs(signs.sum(axis=0)) / np.sqrt(np.abs(signs).sum(axis=0) + 1)
    return float(scores.max()), float(np.sqrt(2 * np.log(2 * len(scores))))


def by_block(statistic: Callable[[Array], Array], values: Array) -> Array:
    """A statistic of each column, found for as many at a time as fit the cache."""
    values = np.asarray(values)
    columns = values.reshape(*values.shape[:2], -1)
    width = max(1, _BLOCK_CELLS // (values.shape[0] * values.shape[1]))
    result = np.empty(columns.shape[2])
    with np.errstate(invalid="ignore", divide="ignore"):
        for start in range(0, len(result), width):
            result[start : start + width] = statistic(columns[..., start : start + width])
    return result.reshape(values.shape[2:])


def _standardised(block: Array) -> tuple[Array, Array]:
    """Centred and of unit range, so that squares neither overflow nor vanish."""
    unit = np.subtract(block, block[0, 0], dtype=float, order="C")
    scale = np.maximum(unit.max(axis=(0, 1)), -unit.min(axis=(0, 1)))
    unit -= unit.mean(axis=(0, 1))
    unit /= np.where(scale > 0, scale, 1.0)
    return unit, scale


def _variance(centred: Array) -> Array:
    count = centred.shape[0] * centred.shape[1]
    return np.einsum("cdk,cdk->k", centred, centred) / (count - 1)


def _mean_error(block: Array) -> Array:
    unit, scale = _standardised(block)
    return np.abs(scale) * np.sqrt(_variance(unit) / _effective_size(unit))


def _effective_size(unit: Array) -> Array:
    chains, length, _ = unit.shape
    variance = _variance(unit)
    size = np.full_like(variance, chains * length)
    if length >= _SHORTEST_CHAIN:
        size = _geyer_size(_halves(unit))
    if chains >= _MANY_CHAINS or (length < _SHORTEST_CHAIN and chains > 1):
        # Short chains cut the autocorrelations off, but many of them show the error directly.
        size = np.minimum(size, chains * variance / unit.mean(axis=1).var(axis=0, ddof=1))
    return np.where(variance == 0, chains * length, size)


def _halves(values: Array) -> Array:
    half = values.shape[1] // 2
    return np.concatenate([values[:, :half], values[:, -half:]])


def _geyer_size(halves: Array) -> Array:
    """Most columns' autocorrelations die within a few lags, so longer ones are found on demand."""
    chains, length, width = halves.shape
    means = halves.mean(axis=1, keepdims=True)
    centred, between = halves - means, means[:, 0].var(axis=0, ddof=1)
    time, pending = np.empty(width), np.arange(width)
    every_lag = 2 * ((length - 1) // 2)
    for lags in sorted({min(6, every_lag), min(16, every_lag), every_lag}):
        covariance = _autocovariance(centred, lags)
        within = covariance[0] * length / (length - 1)
        correlation = 1 - (within - covariance) / (covariance[0] + between[pending])
        correlation[0] = 1
        time[pending], ended = _autocorrelation_time(correlation)
        pending, centred = pending[~ended], centred[..., ~ended]
        if not len(pending):
            break
    return chains * length / np.maximum(time, 1 / np.log10(chains * length))


def _autocovariance(centred: Array, lags: int) -> Array:
    chains, length, _ = centred.shape
    if lags <= 16:
        pairs = ((centred[:, lag:], centred[:, : length - lag]) for lag in range(lags))
        return np.stack([np.einsum("cdk,cdk->k", *pair) for pair in pairs]) / (chains * length)
    padded = fft.next_fast_len(2 * length, real=True)
    spectrum = fft.rfft(centred, padded, axis=1)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=0)
    return fft.irfft(power, padded, axis=0)[:lags] / length


def _autocorrelation_time(correlation: Array) -> tuple[Array, NDArray[np.bool_]]:
    """Geyer's initial monotone sequence, and whether it ended within these lags."""
    pairs = correlation[::2] + correlation[1::2]
    positive = np.logical_and.accumulate(pairs > 0, axis=0)
    last = np.minimum(positive.sum(axis=0), len(pairs) - 1)
    counted = np.arange(len(pairs))[:, None] < last
    total = np.sum(np.minimum.accumulate(pairs, axis=0), axis=0, where=counted)
    next_even = correlation[2 * last, np.arange(len(last))]
    return 2 * total - 1 + np.maximum(next_even, 0), ~positive[-1]


def _split_rhat(block: Array) -> Array:
    halves = _halves(block.astype(float))
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    rhat = np.fmax(_rank_rhat(halves), _rank_rhat(folded))
    return np.where(np.ptp(halves, axis=(0, 1)) == 0, 1.0, rhat)


def _rank_rhat(halves: Array) -> Array:
    from scipy.stats import rankdata  # Slow to import, and `decide` does not need it.

    chains, length, width = halves.shape
    ranks = rankdata(halves.reshape(-1, width), axis=0)
    scores = special.ndtri((ranks - 3 / 8) / (chains * length + 1 / 4)).reshape(halves.shape)
    between = scores.mean(axis=1).var(axis=0, ddof=1)
    return np.sqrt(between / scores.var(axis=1, ddof=1).mean(axis=0) + 1 - 1 / length)
