"""Means, quantiles and windows of weighted draws.

The draws lie along the last axis. `weights` may be None, and otherwise broadcasts with `values`.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
from scipy import special

from pmdecide.target import Array

TRIED_AT_ONCE = 64
"""Draws whose losses against all the others are held together, which then fit the cache."""

BANDWIDTH = 1.3
"""Times draws ** (-1 / 7), in normal scores. A mode's bias is then small beside its noise."""

CAUTION = 1.5
"""Errors that are taken off a log density, lest the noise of a thinly drawn tail make its peak."""

SHARPEST = 8
"""A peak that bends this many times as much as a normal's holds a sixth of the draws or so."""

FEWEST_MARKS, MOST_MARKS = 6, 256
"""Quantiles between which a density is measured. They number the root of the draws."""


def mean(values: Array, weights: Array | None) -> Array:
    if weights is None:
        return values.mean(axis=-1)
    return np.einsum("...n,...n->...", values, weights) / weights.sum(axis=-1)


def _sorted_with_shares(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """The sorted draws, and the share of the weight up to and including each."""
    if weights is None:
        count = values.shape[-1]
        return np.sort(values), np.broadcast_to(np.arange(1, count + 1) / count, values.shape)
    weights = np.broadcast_to(weights, (*weights.shape[:-1], values.shape[-1]))
    shares = _taken(weights, np.argsort(values)).cumsum(axis=-1, dtype=float)
    shares /= shares[..., -1:].copy()
    return np.broadcast_to(np.sort(values), shares.shape), shares


def _taken(values: Array, positions: np.ndarray) -> Array:
    """As `take_along_axis`, but several times as fast where the other axes broadcast."""
    if values.ndim == positions.ndim > 1 and len(positions) == 1:  # One index serves them all.
        starts = np.arange(0, values[0].size, values.shape[-1]).reshape(*values.shape[1:-1], 1)
        return values.reshape(len(values), -1).take(starts + positions[0], axis=1)
    starts = np.arange(0, values.size, values.shape[-1]).reshape(*values.shape[:-1], 1)
    return values.take(starts + positions)


def _at(values: Array, position: np.ndarray) -> Array:
    return np.take_along_axis(values, np.asarray(position)[..., None], -1)[..., 0]


def quantile(values: Array, weights: Array | None, level: float) -> Array:
    """A minimiser of the pinball loss: where a whole interval is as good, its middle."""
    return quantiles(values, weights)(level)


def quantiles(values: Array, weights: Array | None) -> Callable[[Array | float], Array]:
    """Sort once, for any number of levels. Each row may have a level of its own."""
    ordered, shares = _sorted_with_shares(values, weights)
    count = ordered.shape[-1]

    def below(level: Array) -> np.ndarray:
        if weights is None:
            return np.ceil(level * count).astype(int) - 1
        return (shares < level[..., None]).sum(axis=-1)

    def at_level(level: Array | float) -> Array:
        levels = np.broadcast_to(level, ordered.shape[:-1])
        low, high = (below(levels + e).clip(0, count - 1) for e in (-1e-12, 1e-12))
        return _at(ordered, low) / 2 + _at(ordered, high) / 2

    return at_level


def quantile_with_error(
    values: Array, weights: Array | None, level: float, error: Callable[[np.ndarray], Array]
) -> tuple[Array, Array]:
    """The error of the share of draws below the quantile, carried over to the quantile."""
    at_level = quantiles(values, weights)
    found = at_level(level)
    share = error(values <= found[..., None])
    up, down = at_level(level + 2 * share) - found, found - at_level(level - 2 * share)
    # A count may step to one side only, and two errors must still reach that step.
    return found, np.maximum((up + down) / 4, np.abs(up - down) / 2)


def ranks(values: Array) -> Array:
    """From 1 along the last axis. Values that tie share their mean rank, and NaN spoils a row."""
    ordered = np.sort(values)
    if not (ordered[..., 1:] > ordered[..., :-1]).all():
        from scipy.stats import rankdata

        return rankdata(values, axis=-1)
    found = np.empty(values.shape)
    np.put_along_axis(found, values.argsort(), np.arange(1.0, values.shape[-1] + 1), axis=-1)
    return found


def power_pull(gaps: Array, exponent: float) -> Array:
    """The pull of values on an action, from their gaps to it, under a loss of |gap| ** exponent."""
    return np.copysign(np.abs(gaps) ** (exponent - 1), gaps)


def power_centre(values: Array, weights: Array | None, exponent: float) -> Array:
    """The minimiser of the mean of |value - a| ** exponent, for an exponent above 1."""
    shape = (centre := mean(values, weights)).shape
    count = values.shape[-1]
    values = np.broadcast_to(values, (*shape, count)).reshape(-1, count)
    if weights is not None:
        weights = np.broadcast_to(weights, (*shape, count)).reshape(-1, count)
    low, high = values.min(axis=-1), values.max(axis=-1)
    moved = scale = np.where(high > low, high - low, 1.0)
    found, rows = np.empty(len(values)), np.arange(len(values))
    centre = np.ravel(centre)
    for _ in range(100):
        gap = values[rows] - centre[:, None]
        gap *= 1 / scale[:, None]
        bend = np.maximum(np.abs(gap), 1e-14) ** (exponent - 2)
        if weights is not None:
            bend *= weights[rows]
        pull, found[rows] = np.einsum("rn,rn->r", gap, bend), centre
        low, high = np.where(pull >= 0, centre, low), np.where(pull <= 0, centre, high)
        step = scale * pull / ((exponent - 1) * bend.sum(axis=-1))
        if not (is_open := np.minimum(np.abs(step), high - low) > 1e-13 * scale).any():
            break
        # Newton's step while it stays in the bracket and shrinks; bisection otherwise.
        newton = (centre + step >= low) & (centre + step <= high) & (np.abs(step) < moved / 2)
        step = np.where(newton, step, (low + high) / 2 - centre)
        state = rows, centre + step, np.abs(step), low, high, scale
        rows, centre, moved, low, high, scale = (x[is_open] for x in state)
    return found.reshape(shape)


def concave_power_centre(values: Array, weights: Array | None, exponent: float) -> Array:
    """The same for an exponent below 1, where the minimum lies on one of the draws."""
    ordered, shares = _sorted_with_shares(values, weights)
    ordered, mass = (x.reshape(-1, x.shape[-1]) for x in (ordered, np.diff(shares, prepend=0.0)))
    # Sets of weights on the same draws are solved together.
    rows = np.arange(values.size // values.shape[-1]).reshape(values.shape[:-1])
    together = np.broadcast_to(rows, shares.shape[:-1]).argsort(axis=None).reshape(rows.size, -1)
    found = np.empty(len(mass))
    for own in together:
        found[own] = _best_draws(ordered[own[0]], mass[own], exponent)
    return np.where(np.isnan(mass[:, 0]), np.nan, found).reshape(shares.shape[:-1])


def _best_draws(ordered: Array, masses: Array, exponent: float) -> Array:
    """Branch and bound. Between two draws, the loss from all draws outside them is concave."""
    width = 1 << max(len(ordered) - 2, 0).bit_length()
    extra = width + 1 - len(ordered)
    ordered, masses = np.pad(ordered, (0, extra), "edge"), np.pad(masses, [(0, 0), (0, extra)])
    losses, starts, fresh = np.full(masses.shape, np.inf), np.array([0]), np.array([0, width])
    while len(fresh):
        for some in np.array_split(fresh, -(-len(fresh) // TRIED_AT_ONCE)):
            losses[:, some] = masses @ np.abs(ordered[:, None] - ordered[some]) ** exponent
        inside, ends = starts[:, None] + np.arange(1, width), np.stack([starts, starts + width])
        terms = np.abs(ordered[inside] - ordered[ends][..., None]) ** exponent
        bounds = (losses[:, ends] - np.einsum("ksi,esi->kes", masses[:, inside], terms)).min(axis=1)
        starts = starts[(bounds < losses.min(axis=1, keepdims=True)).any(axis=0) & (width > 1)]
        fresh = starts + (width := width // 2)
        starts = np.r_[starts, fresh]
    return ordered[losses.argmin(axis=1)]


def tilted_mean(values: Array, weights: Array | None, rate: float) -> Array:
    """log(mean(exp(rate * value))) / rate, without overflow, and accurate for a tiny rate."""
    scaled = rate * values
    if weights is not None:
        scaled = np.where(weights > 0, scaled, -np.inf)
    top = scaled.max(axis=-1, keepdims=True)
    excess = mean(np.expm1(scaled - top), weights)
    with np.errstate(divide="ignore"):
        far = np.log(mean(np.exp(scaled - top), weights))
        return (top[..., 0] + np.where(excess > -0.5, np.log1p(excess), far)) / rate


def likeliest_window(values: Array, weights: Array | None, half_width: float) -> Array:
    """The centre of the closed window of this half-width that holds the most weight."""
    ordered, count = np.sort(values), values.shape[-1]
    rows = ordered.reshape(-1, count)
    ends: Any = np.array([row.searchsorted(row + 2 * half_width, side="right") for row in rows])
    ends = ends.reshape(values.shape)
    if weights is None:
        held = ends - np.arange(count)
    else:
        weights = np.broadcast_to(weights, (*weights.shape[:-1], count))
        kind = np.min_scalar_type(count) if weights.dtype == bool else float
        totals = _taken(weights, np.argsort(values)).cumsum(axis=-1, dtype=kind)
        held = _taken(totals, ends - 1)
        held[..., 1:] -= totals[..., :-1]
    # Of the windows that are as good, the middle one. NaN makes them all so.
    most = held.max(axis=-1, keepdims=True)
    is_worse = held < (most * (1 - 1e-11) if held.dtype == float else most)
    row, start = np.divmod(np.flatnonzero(~is_worse), count)
    ties = np.bincount(row)
    first = start[ties.cumsum() - (ties + 1) // 2].reshape(held.shape[:-1])
    ordered, ends = np.broadcast_to(ordered, held.shape), np.broadcast_to(ends, held.shape)
    return (_at(ordered, first) + _at(ordered, _at(ends, first) - 1)) / 2


def mode(values: Array, weights: Array | None) -> Array:
    """The likeliest value of whole numbers or of draws with an atom, or else a density's peak."""
    return _modes(values, weights, [(1, CAUTION)])[0]


def smoothing_bias(values: Array, weights: Array | None, peak: Array) -> Array:
    """About how far the kernel, or caution, has moved a `peak` from the mode.

    The kernel's bias grows as the square of the bandwidth, so doubling that square adds as much
    again. A narrower kernel shows a peak that was smoothed away, and boldness one in a tail.
    """
    others = _modes(values, weights, [(np.sqrt(2), CAUTION), (1 / 2, CAUTION), (1, -CAUTION)])
    wider, narrower, bolder = np.abs(others - peak)
    return np.maximum(wider, np.maximum(narrower, bolder) / 2)


def _modes(values: Array, weights: Array | None, settings: Sequence[tuple[float, float]]) -> Array:
    """Along a first axis, the mode for each multiple of the bandwidth and its caution."""
    is_discrete = _has_atoms(values)
    if is_discrete.all():
        return np.stack([likeliest_window(values, weights, 0.0)] * len(settings))
    # The first axis is added so that one row, too, has an index.
    ordered, shares = (x[None] for x in _sorted_with_shares(values, weights))
    # Rows with about as many draws share their kernels.
    sizes = np.sqrt(2) ** np.round(2 * np.log2(_distinct_draws(values, shares)))
    peaks = np.full((len(settings), *sizes.shape), np.nan)
    for size in np.unique(sizes[np.isfinite(sizes)]):
        peaks[:, sizes == size] = _density_peaks(ordered, shares, sizes == size, size, settings)
    # A density has no mass at a point, so its peak must not score a hit on the draw that marks it.
    peaks = np.nextafter(peaks[:, 0], np.inf)
    if not is_discrete.any():
        return peaks
    return np.where(is_discrete, likeliest_window(values, weights, 0.0), peaks)


def _distinct_draws(values: Array, shares: Array) -> Array:
    """The effective number, in which a repeated draw counts as one heavier one."""
    is_last = np.diff(np.sort(values), append=np.inf) != 0
    if not is_last.all():
        shares = np.maximum.accumulate(shares * is_last, axis=-1)
    mass = shares[..., 1:] - shares[..., :-1]
    return 1 / (shares[..., 0] ** 2 + np.einsum("...n,...n->...", mass, mass))


def _has_atoms(values: Array) -> np.ndarray:
    """Whether values repeat more often than a sampler's rejections would explain."""
    ordered, count = np.sort(values), values.shape[-1]
    is_first = np.diff(ordered, prepend=np.nan) != 0
    distinct, places = is_first.sum(axis=-1), np.arange(count)
    longest = 1 + (places - np.maximum.accumulate(places * is_first, axis=-1)).max(axis=-1)
    is_lumpy = longest >= np.maximum(0.02 * count, 20 * count / distinct)
    return (distinct <= count / 20) | is_lumpy | (values == np.round(values)).all(axis=-1)


def _density_peaks(
    ordered: Array,
    shares: Array,
    chosen: np.ndarray,
    size: float,
    settings: Sequence[tuple[float, float]],
) -> Array:
    """The peaks of each chosen row's log density, smoothed along the normal scores of its draws.

    There a normal's is a parabola and so is any lognormal's, whose vertex no kernel moves.
    """
    levels, mass, _, grid = _marks(size)
    where = np.nonzero(chosen)
    each = [shares[row] for row in zip(*where, strict=True)]  # Views: copies take as long again.

    def quantiles_at(levels: Iterable[Array]) -> Array:
        places = [row.searchsorted(own) for row, own in zip(each, levels, strict=False)]
        return ordered[*where, np.transpose(places)]

    marks = quantiles_at(repeat(levels)).T
    widths = marks[:, 2:] - marks[:, :-2]
    # A sampler's rejections repeat a draw, which is no infinite density.
    least = np.where(widths > 0, widths, np.inf).min(axis=1, keepdims=True)
    heights = np.nan_to_num(np.log(mass) - np.log(np.maximum(widths, least)), neginf=0)

    def smoothed(rows: Any, bandwidth: float, caution: float) -> tuple[Array, np.ndarray]:
        kernel, errors = _kernel(size, bandwidth)
        curves = heights[rows] @ kernel
        return curves, (curves - caution * errors).argmax(axis=1)

    # A peak that bends more than that parabola is one of several, and needs a narrower kernel.
    widest = BANDWIDTH * size ** (-1 / 7)
    curves, top = smoothed(slice(None), widest, CAUTION)
    around = top[:, None] + np.array([-1, 0, 1]) * round(widest / (grid[1] - grid[0]))
    bend = _taken(curves, around.clip(0, len(grid) - 1)) @ [-1, 2, -1] / widest**2
    bend = np.sqrt(2) ** np.round(2 * np.log2(bend.clip(1, SHARPEST)))
    found = []
    for smoothing, caution in settings:
        for own in np.unique(bend):
            top[bend == own] = smoothed(bend == own, smoothing * widest / own, caution)[1]
        found.append(np.r_[levels[0], special.ndtr(grid[1:-1]), levels[-1]][top])
    return quantiles_at(np.transpose(found))


def _marks(size: float) -> tuple[Array, Array, Array, Array]:
    """Levels that crowd towards both ends, and a fine grid of normal scores.

    Between those come the mass and the score of each span from one level to the next but one.
    """
    count = int(np.clip(np.sqrt(size), FEWEST_MARKS, MOST_MARKS))
    levels = (np.sin(np.linspace(0, np.pi / 2, count + 1)) ** 2).clip(1e-300, 1 - 1e-12)
    scores = special.ndtri((levels[2:] + levels[:-2]) / 2)
    return levels, levels[2:] - levels[:-2], scores, np.linspace(scores[0], scores[-1], 8 * count)


@lru_cache(maxsize=32)
def _kernel(size: float, bandwidth: float) -> tuple[Array, Array]:
    """The weights of a local linear fit, shaped (span, grid), and the errors of a log density."""
    _, mass, scores, grid = _marks(size)
    gaps = scores[:, None] - grid
    weights = special.softmax(np.log(mass)[:, None] - (gaps / bandwidth) ** 2 / 2, axis=0)
    centre = (weights * gaps).sum(axis=0)
    variance = (weights * (gaps - centre) ** 2).sum(axis=0) + 1e-6  # One span may have it all.
    weights *= 1 - centre * (gaps - centre) / variance
    # Each draw lies in two spans.
    return weights, np.sqrt(2 * (1 / mass) @ weights**2 / size)
