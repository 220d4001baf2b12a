"""How heavy a tail is, what that does to the error of a mean, and whether the mean exists.

The tail index is that of a generalised Pareto fit, as in Pareto-smoothed importance sampling, but
never much above Hill's (1975).

A power law of index 1 or more has no mean. It is fitted to the largest quarter of the draws, the
largest eighth and so on, and so are tails that have one: a lighter power law, a lognormal and a
power of an exponential.
The constants were set by simulation, which `python -m benchmarks.decisions tails` repeats.
"""

import numpy as np
from scipy import special

from pmdecide.stats.mcse import by_block, effective_size
from pmdecide.stats.weights import log_mean
from pmdecide.target import Array

# Above this Pareto index, a mean converges too slowly to use (Vehtari et al. 2024).
MAX_TAIL_INDEX = 0.7
# Fewer distinct values than this say nothing of a tail.
SHORTEST_TAIL = 20
# A fitted index may exceed Hill's by this factor, and that of the farthest values by this many
# times their error.
HILL_MARGIN, FAR_MARGIN = 1.05, 3.5

# The lengths of the tails that are fitted, and of those that may follow another law than the rest.
LONGEST_TAIL, SHORTEST_FIT, FAR_TAIL = 4096, 30, 400
# The heaviest power law that stands for "has a mean", and the index below which no fit is needed.
LIGHTER_INDEX, PLAINLY_LIGHT = 0.7, 0.57
# The powers of an exponential that are tried, and by how many of its means it may be shifted first.
POWERS, LARGEST_SHIFT = (2, 3, 4), 1.5
# Akaike's, for the parameter that this fits beyond those of the other tails.
SHIFT_PENALTY = 1.0
# The most draws that it is fitted to. More would let it pass a lopsided loss of a Cauchy.
POWERS_SHARE = 1 / 8
SURE = 2.0
"""Support below this is too little to vouch for a mean. Below 0, it is too little to give one."""

WEIGHTS_MARGIN = 0.25
"""Two errors of a fitted index: the draws that miss the largest weights also fit a lighter tail."""

VERY_LARGEST, VERY_LARGEST_MARGIN = 12, 3
"""Hill's estimate from this many weights is seldom too low by more than this factor."""


def median(values: Array) -> Array:
    """Along the last axis. On a few thousand values, a sort is far quicker than `np.median`."""
    ordered, count = np.sort(values), values.shape[-1]
    return ordered[..., (count - 1) // 2] / 2 + ordered[..., count // 2] / 2


def tail_length(count: int) -> int:
    """As in Pareto-smoothed importance sampling (Vehtari et al. 2024)."""
    return int(min(count / 5, 3 * np.sqrt(count)))


def tail_index(values: Array) -> float:
    """The Pareto index of the distance from the median: the variance is infinite from 0.5 on."""
    distances = np.abs(values.ravel() - median(values.ravel()))
    if not np.isfinite(distances).all():
        return 0.0
    length = tail_length(len(distances)) + 1
    is_large = (distances >= np.partition(distances, -length)[-length]) & (distances > 0)
    # A sampler's rejections repeat a draw, which counts once. The ties of counts are real.
    tail = np.sort(distances[is_large & (np.diff(distances, prepend=-1) != 0)])
    return float(index_of_largest(_without_ties(tail, length)))


def weights_index(weights: Array) -> float:
    """The Pareto index that weights may have. Bounded ones level off, however uneven they are."""
    largest = _without_ties(np.sort(weights[weights > 0]), tail_length(weights.size) + 1)
    if len(largest) <= SHORTEST_TAIL:
        return 0.0
    fitted = index_of_largest(largest) + WEIGHTS_MARGIN
    farthest = VERY_LARGEST_MARGIN * hill_index(np.unique(largest)[-VERY_LARGEST - 1 :])
    return float(min(hill_index(largest), farthest, fitted))


def index_of_largest(ordered: Array) -> Array:
    """The same from the largest magnitudes, in ascending order along the last axis.

    A generalised Pareto fit takes the gap between ordinary losses and those of a rare event for
    a heavy tail, so the spacings and the very largest values must both bear it out.
    """
    length = ordered.shape[-1]
    if length <= SHORTEST_TAIL:
        return np.zeros(ordered.shape[:-1])
    top = ordered[..., -max(length // 3, SHORTEST_TAIL) :]
    farthest = _pareto_shape(top) + FAR_MARGIN / np.sqrt(top.shape[-1])
    return np.fmin(np.fmin(_pareto_shape(ordered), farthest), HILL_MARGIN * hill_index(ordered))


def hill_index(ordered: Array) -> Array:
    """Hill's estimate, from the largest magnitudes in ascending order along the last axis.

    One wide gap, as below the losses of a rare event, is no heavy tail, so gaps are capped.
    """
    gaps = np.diff(np.log(ordered.clip(1e-300))) * np.arange(ordered.shape[-1] - 1, 0, -1)
    return np.minimum(gaps, 10 * median(gaps)[..., None]).mean(axis=-1)


def _pareto_shape(ordered: Array) -> Array:
    """The estimate of Zhang and Stephens (2009), from the excesses over the first value."""
    with np.errstate(all="ignore"):
        excess = ordered[..., 1:] - ordered[..., :1]
        excess, count = excess / excess[..., -1:], excess.shape[-1]
        grid = np.arange(1, 31 + int(np.sqrt(count)))
        rates = 1 + (1 - np.sqrt(len(grid) / (grid - 0.5))) / (3 * excess[..., [count // 4]])
        shapes = np.log1p(-rates[..., None] * excess[..., None, :]).mean(axis=-1)
        weights = special.softmax(count * (np.log(-rates / shapes) - shapes), axis=-1)
        return np.log1p(-(rates * weights).sum(axis=-1, keepdims=True) * excess).mean(axis=-1)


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
    return np.maximum(widening_by_index(index), 1 + 1.2 * of_mean * is_skewed)


def widening_by_index(index: Array | float) -> Array:
    return 1 + np.maximum(5 * (index - 0.45), 0)


def dominance(series: Array) -> Array:
    """The share of each column's variance that its most extreme batch holds: a cheap screen."""

    def shares(block: Array) -> Array:
        centred = block - block.mean(axis=(0, 1))
        largest = np.maximum(centred.max(axis=(0, 1)), -centred.min(axis=(0, 1)))
        return largest**2 / np.einsum("cbk,cbk->k", centred, centred)

    with np.errstate(all="ignore"):
        return np.nan_to_num(by_block(shares, series))


def examined(count: int) -> int:
    """How many of the largest values `support_of_largest` looks at."""
    return min(count // 4, LONGEST_TAIL) + 1


def support(values: Array, among: int = 1) -> float:
    """The support for a mean of values shaped (chain, draw), the worst of `among` columns."""
    if examined(values.size) <= SHORTEST_TAIL:
        return np.inf
    ordered = np.sort(values, axis=None)
    deciles = ordered[values.size // 20 :: max(values.size // 10, 1)]
    densest = int(np.diff(deciles).argmin())
    distances = np.abs(values - deciles[densest : densest + 2].mean())
    magnitudes = np.sort(distances, axis=None)
    is_large = distances > magnitudes[-values.size // 8]
    slowness = max(values.size / float(effective_size(1.0 * is_large)), 1.0)
    found = support_of_largest(magnitudes, values.size, slowness, among)
    if found < 0 and any(_is_lognormal(side, slowness) for side in (ordered, -ordered[::-1])):
        return 0.0
    return found


def support_of_largest(ordered: Array, count: int, slowness: float = 1, among: int = 1) -> float:
    """The same from the sorted largest of `count` magnitudes, `slowness` of which count as one.

    It is a log likelihood ratio, less a margin that grows with the draws.
    """
    largest = _without_ties(ordered[ordered > 0], examined(count))
    if not len(largest) or not np.isfinite(largest[-1]):
        return np.inf
    longest = len(largest) - 1
    lengths = longest >> np.arange(max(longest // SHORTEST_FIT, 1).bit_length())
    # Far values can follow a power law that the nearer ones hide.
    is_far, is_light = lengths <= FAR_TAIL, False
    may_hide = not is_far.all()
    for length in lengths[::-1]:
        index = max(float(hill_index(largest[-length - 1 :])), 1e-3)
        may_hide &= index > 0.8 or length > FAR_TAIL
        is_light |= index < PLAINLY_LIGHT and length * (index - 1 - np.log(index)) > 5 * slowness
        if is_light and not may_hide:
            return np.inf
    ratios = np.array([_log_ratio(largest[-length - 1 :], count) for length in lengths])
    ratios /= np.sqrt(slowness)
    # Some length fits a kink or a gap badly, so the best ones count most.
    pooled = log_mean(0.4 * ratios) / 0.4
    # A short tail can show little, so little is asked of it.
    margin = min(0.8 * np.log(longest / 25 / np.sqrt(slowness)), 2 * np.log(longest / 100))
    found = np.inf if is_light else pooled - margin
    if may_hide and ratios[is_far].max() < 1:
        found = min(found, ratios[is_far].max() - 1)
    return float(found + 0.5 * np.log(among))


def _without_ties(ordered: Array, length: int) -> Array:
    """The largest values, with ties spread over the gap below. Empty if few of them differ."""
    if len(np.unique(ordered[-length:])) <= SHORTEST_TAIL:
        return ordered[:0]
    ends = np.flatnonzero(np.diff(ordered, append=np.inf))
    return np.interp(
        np.arange(max(len(ordered) - length, ends[0]), len(ordered)), ends, ordered[ends]
    )


def _widest_lognormal(count: int) -> float:
    """The mean of a wider one lies in values that this many draws don't reach."""
    return -0.65 * special.ndtri(1 / count)


def _is_lognormal(ordered: Array, slowness: float) -> bool:
    """Whether all the draws are, but for a shift. The tail alone is slower to show that."""
    below, above = np.abs(ordered[[0, -1]] - ordered[len(ordered) // 2])
    if not 0 < 2 * below < above or len(ordered) < 400 * slowness:
        return False
    # This shift puts the extremes of the logs at equal distances from their median.
    logs = np.log(ordered - ordered[0] + below**2 / (above - below))
    scores, noise = (logs - logs.mean()) / logs.std(), np.sqrt(slowness / len(ordered))
    return bool(
        logs.std() < 1.05 * _widest_lognormal(len(ordered))
        and abs(np.mean(scores**3)) < min(8 * noise, 0.2)
        and abs(np.mean(scores**4) - 3) < min(16 * noise, 0.4)
    )


def _log_ratio(tail: Array, count: int) -> float:
    """Of the best tail that has a mean to the best that has none, for the excess over `tail[0]`.

    At the right rate, log(1 + rate * excess) is exponential for a power law, and the excess of a
    normal for a lognormal. For a power of an exponential, a root of 1 + rate * excess is 1 plus an
    exponential. So only the rate needs a grid.
    """
    excess = (tail[1:] - tail[0]) / (tail[len(tail) // 2] - tail[0])
    rates = np.geomspace(0.02, 30, 64)
    logs = np.log1p(rates[:, None] * excess)
    mean, square = logs.mean(axis=1), np.einsum("rk,rk->r", logs, logs) / len(excess)
    jacobian, share = np.log(rates) - mean, len(excess) / count

    def power_law(index: Array) -> float:
        return (jacobian - np.log(index) - mean / index).max()

    def power_of_exponential(power: int) -> float:
        roots = np.expm1(logs / power).mean(axis=1)
        start = (1 / roots).clip(-np.log(share) - LARGEST_SHIFT, -np.log(share))
        fit = (jacobian + np.log(start / power) + mean / power - start * roots).max()
        return fit - SHIFT_PENALTY / len(excess)

    start, widest = -special.ndtri(share), _widest_lognormal(count)
    sigma = ((start * mean + np.sqrt((start * mean) ** 2 + 4 * square)) / 2).clip(max=widest)
    scores = start**2 + 2 * start * mean / sigma + square / sigma**2
    lognormal = (jacobian - np.log(sigma * share * np.sqrt(2 * np.pi)) - scores / 2).max()
    lighter = power_law(mean.clip(max=LIGHTER_INDEX))
    powers = POWERS if share <= POWERS_SHARE else ()
    with_mean = max(lognormal, lighter, *map(power_of_exponential, powers))
    return len(excess) * (with_mean - power_law(mean.clip(1)))
