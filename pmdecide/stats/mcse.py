"""Monte Carlo standard errors of means, by autocorrelation or by batch means, and R-hat.

The estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021). R-hat is
ArviZ's. The effective sample size is needed for thousands of columns at once, so it is our own.

Draws are shaped (chain, draw, ...). Long chains can be cut down to the means of consecutive
batches, a series shaped (chain, batch, ...), which keeps their error. Its mean is the estimate, and
sums and differences of series give the errors of sums and differences of estimates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from pmdecide.batches import CACHE_ELEMENTS, batches_of
from pmdecide.caching import cached_property
from pmdecide.streams import fixed_stream
from pmdecide.target import Array

# A shorter chain shows no autocorrelation, and this many chains show the error by their spread.
_SHORTEST_CHAIN, _MANY_CHAINS = 10, 32
# Draws are cut down to batch means where a series would hold more numbers than this.
SERIES_CELLS = 2**18
# With fewer batches in all, an error is itself uncertain by over an eighth.
FEWEST_BATCHES = 32


def effective_size(values: Array) -> Array:
    """The number of independent draws that would estimate the mean as well."""
    return by_block(lambda block: _effective_size(_standardised(block)[0]), values)


def mean_error(values: Array) -> Array:
    """The standard error of the mean over chains and draws, allowing for autocorrelation."""
    return by_block(_mean_error, values)


def split_rhat(values: Array) -> Array:
    """Rank-normalised split R-hat. One chain is judged by its two halves; a constant gives 1."""
    from arviz_stats.base import array_stats  # Slow to import, and `decide` does not need it.

    chains = values if len(values) > 1 else _halves(values)
    with np.errstate(invalid="ignore", divide="ignore"):
        rhat = array_stats.rhat(chains, chain_axis=0, draw_axis=1)
    return np.where(np.ptp(values, axis=(0, 1)) == 0, 1.0, rhat)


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
    result = np.empty(columns.shape[2])
    with np.errstate(invalid="ignore", divide="ignore"):
        for part in batches_of(len(result), values.shape[0] * values.shape[1], CACHE_ELEMENTS):
            result[part] = statistic(columns[..., part])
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


@dataclass(frozen=True, eq=False)
class Batches:
    """`count` batches in each chain. `weights` is shaped (chain, draw) and has a mean of one."""

    chains: int
    draws: int
    count: int
    weights: Array | None = None

    @classmethod
    def of(cls, chains: int, draws: int, width: int, weights: Array | None = None) -> "Batches":
        """As many batches as `width` columns leave room for."""
        room = SERIES_CELLS // (chains * max(width, 1))
        fewest = FEWEST_BATCHES * (2 if width <= 2**14 else 1)
        count = draws if room >= draws else max(min(room, 128), -(-fewest // chains), 2)
        return cls(chains, draws, min(count, draws), weights)

    @cached_property
    def edges(self) -> np.ndarray:
        return np.arange(self.count + 1) * self.draws // self.count

    def zeros(self, *shape: int) -> Array:
        return np.zeros((self.chains, self.count, *shape))

    def add(
        self, sums: Array, values: np.ndarray, start: int = 0, squares: Array | None = None
    ) -> None:
        """Add values shaped (chain, draw, ...), which begin at draw `start`.

        With `squares`, the values are shaped (chain, draw, column), and those are added too.
        """
        stop = start + values.shape[1]
        if squares is not None and (self.weights is not None or self.count == self.draws):
            self.add(squares, np.square(values, dtype=float), start)
            squares = None
        values = weighted(values, None if self.weights is None else self.weights[:, start:stop])
        if self.count == self.draws:
            sums[:, start:stop] += values
            return
        ends = self.edges.clip(start, stop) - start
        with np.errstate(invalid="ignore", over="ignore"):
            for batch in np.flatnonzero(np.diff(ends)):
                part = values[:, ends[batch] : ends[batch + 1]]
                if squares is None:
                    sums[:, batch] += np.einsum("cd...->c...", part, dtype=float)
                    continue
                # Piece by piece, so that the second sum finds the values in the cache.
                pieces = batches_of(part.shape[2], part.shape[1], CACHE_ELEMENTS)
                for chain, at in product(range(self.chains), pieces):
                    own = part[chain, :, at]
                    sums[chain, batch, at] += np.ones(len(own)) @ own
                    squares[chain, batch, at] += np.einsum("dk,dk->k", own, own, dtype=float)

    def finish(self, sums: Array) -> Array:
        """Turn sums into a series, in place. An infinite mean fills its whole column."""
        sizes = np.diff(self.edges)[None]
        if self.weights is not None:
            sizes = np.add.reduceat(self.weights, self.edges[:-1], axis=1)
        length = self.draws / self.count
        with np.errstate(invalid="ignore", over="ignore"):
            sums /= length
            mean = sums.mean(axis=(0, 1))
            if (sizes != length).any():
                sums += np.multiply.outer(1 - sizes / length, mean)
        if not np.isfinite(mean).all():
            np.copyto(sums, mean, where=~np.isfinite(mean))
        return sums

    def series(self, values: np.ndarray) -> Array:
        sums = self.zeros(*values.shape[2:])
        self.add(sums, values)
        return self.finish(sums)


def weighted(values: np.ndarray, weights: Array | None) -> np.ndarray:
    """Values times the weights of their leading axes. A draw of no weight counts for nothing."""
    if weights is None:
        return values
    weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim))
    return weights * (values if weights.all() else np.where(weights > 0, values, 0.0))


def average(series: Array) -> Array:
    return series.mean(axis=(0, 1))


def error(series: Array) -> Array:
    """The standard error of a series' mean; zero where that mean is infinite."""
    is_short = series.size > SERIES_CELLS and series.shape[1] <= 32
    with np.errstate(all="ignore"):
        found = by_block(_one_lag_error, series) if is_short else mean_error(series)
    return np.nan_to_num(found, nan=0.0, posinf=np.inf)


def _one_lag_error(series: Array) -> Array:
    """Batches this long are nearly independent, so one lag describes what is left."""
    chains, count = series.shape[:2]
    centred = series - average(series)
    squares = np.einsum("cbk,cbk->k", centred, centred)
    lagged = np.einsum("cbk,cbk->k", centred[:, 1:], centred[:, :-1])
    correlation = (lagged / squares * count / max(count - 1, 1)).clip(0, 0.9)
    variance = squares / (chains * count - 1) * (1 + correlation) / (1 - correlation)
    return np.sqrt(variance / (chains * count))


def replicates(series: Array, count: int) -> Array:
    """Means that scatter about the series' own as its own does about the truth.

    They are shaped (count, ...), and come from a fixed set of random signs on long blocks.
    """
    chains, length = series.shape[:2]
    blocks = Batches(chains, length, min(length, -(-FEWEST_BATCHES // chains)))
    mean = average(series)
    with np.errstate(invalid="ignore"):
        centred = np.nan_to_num(blocks.series(series) - mean).reshape(chains * blocks.count, -1)
    signs = fixed_stream().choice([-1.0, 1.0], (count, len(centred)))
    shifts = signs @ centred / np.sqrt(len(centred) * max(len(centred) - 1, 1))
    return mean + shifts.reshape(count, *mean.shape)


def noise_scale(series: Array, noise: Array) -> Array:
    """What brings the `noise` of a series' replicates to its error, which is known more precisely.

    Their few blocks and signs are off by about a sixth. Beyond a factor of 2 it is rounding.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        ratio = error(series) / np.sqrt((noise**2).mean(axis=0))
    return np.nan_to_num(ratio, nan=1, posinf=1).clip(0.5, 2)


def section_error(deviations: Array) -> Array:
    """From the sections' deviations, widened so that 1.96 errors cover as Student's t does."""
    count = max(len(deviations), 2)
    student = -special.stdtrit(count - 1, 0.025) / 1.96
    return student * np.sqrt((deviations**2).sum(axis=0) / (count * (count - 1)))
