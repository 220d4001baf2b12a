"""Long chains cut down to the means of consecutive batches, which keep their Monte Carlo error.

A series is shaped (chain, batch, ...). Its mean is the estimate, and sums and differences of
series give the errors of sums and differences of estimates.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import special

from pmdecide.caching import cached_property
from pmdecide.numerics.means import by_block, mean_error
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

SERIES_CELLS = 2**18
FEWEST_BATCHES = 32
CACHED_CELLS = 2**18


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
                    sums[:, batch] += _sum(part)
                    continue
                # Piece by piece, so that the second sum finds the values in the cache.
                width = max(1, CACHED_CELLS // part.shape[1])
                for chain, first in product(range(self.chains), range(0, part.shape[2], width)):
                    own, at = part[chain, :, first : first + width], slice(first, first + width)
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


def _sum(part: np.ndarray) -> np.ndarray:
    if part.dtype == bool and part.shape[1] < 2**16:
        return part.view(np.uint8).sum(axis=1, dtype=np.uint16)
    if part.dtype == float and part[0].flags.c_contiguous:
        rows = part.reshape(*part.shape[:2], -1)
        return (np.ones(part.shape[1]) @ rows).reshape(len(part), *part.shape[2:])
    return np.einsum("cd...->c...", part, dtype=float)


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


def section_error(deviations: Array) -> Array:
    """From the sections' deviations, widened so that 1.96 errors cover as Student's t does."""
    count = max(len(deviations), 2)
    student = -special.stdtrit(count - 1, 0.025) / 1.96
    return student * np.sqrt((deviations**2).sum(axis=0) / (count * (count - 1)))
