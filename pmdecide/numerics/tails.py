"""How heavy the tail of some draws is, and what that does to the error of their mean."""

import numpy as np

from pmdecide.numerics.means import by_block, effective_size
from pmdecide.numerics.target import Array

SHORTEST_TAIL = 20


def median(values: Array) -> Array:
    """Along the last axis. On a few thousand values, a sort is far quicker than `np.median`."""
    ordered, count = np.sort(values), values.shape[-1]
    return ordered[..., (count - 1) // 2] / 2 + ordered[..., count // 2] / 2


def _tail_length(count: int) -> int:
    return int(min(count / 5, 3 * np.sqrt(count)))


def tail_index(values: Array) -> float:
    """The Pareto index of the distance from the median: the variance is infinite from 0.5 on.

    A generalised Pareto fit takes the gap between ordinary losses and those of a rare event for
    a heavy tail, so the spacings and the very largest values must both bear it out.
    """
    distances = np.abs(values.ravel() - median(values.ravel()))
    length = _tail_length(len(distances))
    # A sampler's rejections repeat values, and so does a loss with few outcomes.
    tail = np.unique(np.partition(distances, -length - 1)[-length - 1 :])
    tail = tail[tail > 0]
    if len(tail) <= SHORTEST_TAIL or not np.isfinite(tail[-1]):
        return 0.0
    top = tail[-max(len(tail) // 3, SHORTEST_TAIL) :]
    farthest = _pareto_shape(top[1:] - top[0]) + 3.5 / np.sqrt(len(top))
    return min(_pareto_shape(tail[1:] - tail[0]), 1.05 * float(hill_index(tail)), float(farthest))


def hill_index(ordered: Array) -> Array:
    """Hill's estimate, from the largest magnitudes in ascending order along the last axis.

    One wide gap, as below the losses of a rare event, is no heavy tail, so gaps are capped.
    """
    gaps = np.diff(np.log(ordered.clip(1e-300))) * np.arange(ordered.shape[-1] - 1, 0, -1)
    return np.minimum(gaps, 10 * median(gaps)[..., None]).mean(axis=-1)


def _pareto_shape(excess: Array) -> float:
    """The estimate of Zhang and Stephens (2009), from sorted excesses over a threshold."""
    excess, count = excess / excess[-1], len(excess)
    grid = np.arange(1, 31 + int(np.sqrt(count)))
    rates = 1 + (1 - np.sqrt(len(grid) / (grid - 0.5))) / (3 * excess[count // 4])
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    fit = count * (np.log(-rates / shapes) - shapes - 1)
    return float(np.log1p(-np.average(rates, weights=np.exp(fit - fit.max())) * excess).mean())


def widening(columns: Array, index: Array) -> Array:
    """The factor by which a standard error understates the error of a skewed or heavy-tailed mean.

    `columns` is shaped (chain, draw, column). Skew adds the second-order term in the Edgeworth
    expansion of a 95% interval.
    """
    with np.errstate(all="ignore"):
        unit = columns - columns.mean(axis=(0, 1))
        unit /= np.abs(unit).max(axis=(0, 1))
        squares = unit * unit
        skew = (squares * unit).mean(axis=(0, 1)) / squares.mean(axis=(0, 1)) ** 1.5
        of_mean = np.nan_to_num(skew**2 / effective_size(unit)).clip(max=1)
    # Only some columns are examined, so one that hardly needs it is left like the rest.
    is_skewed = (of_mean > 0.02) & (index > 0)
    return 1 + np.maximum(5 * (index - 0.45), 1.2 * of_mean * is_skewed)


def dominance(series: Array) -> Array:
    """The share of each column's variance that its most extreme batch holds: a cheap screen."""

    def shares(block: Array) -> Array:
        centred = block - block.mean(axis=(0, 1))
        largest = np.maximum(centred.max(axis=(0, 1)), -centred.min(axis=(0, 1)))
        return largest**2 / np.einsum("cbk,cbk->k", centred, centred)

    with np.errstate(all="ignore"):
        return np.nan_to_num(by_block(shares, series))
