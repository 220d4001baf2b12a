"""Means, quantiles and windows of weighted draws.

The draws lie along the last axis. `weights` may be None, and otherwise broadcasts with `values`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pmdecide.target import Array


def mean(values: Array, weights: Array | None) -> Array:
    if weights is None:
        return values.mean(axis=-1)
    return np.einsum("...n,...n->...", values, weights) / weights.sum(axis=-1)


def _sorted_with_shares(values: Array, weights: Array | None) -> tuple[Array, Array]:
    """The sorted draws, and the share of the weight up to and including each."""
    if weights is None:
        count = values.shape[-1]
        return np.sort(values), np.broadcast_to(np.arange(1, count + 1) / count, values.shape)
    shape = np.broadcast_shapes(values.shape, weights.shape)
    order = np.broadcast_to(np.argsort(values), shape)
    shares = np.take_along_axis(np.broadcast_to(weights, shape), order, -1).cumsum(axis=-1)
    return np.broadcast_to(np.sort(values), shape), shares / shares[..., -1:]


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
    return found, (at_level(level + 2 * share) - at_level(level - 2 * share)) / 4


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
    mass = np.diff(shares, prepend=0.0)
    result = np.empty(ordered.shape[:-1])
    for row in np.ndindex(result.shape):
        result[row] = _best_draw(ordered[row], mass[row], exponent)
    return result


def _best_draw(ordered: Array, mass: Array, exponent: float) -> float:
    """Branch and bound. Between two draws, the loss from all draws outside them is concave."""
    spans = np.array([[0, len(ordered) - 1]])
    best, least = ordered[0], np.inf
    while len(spans):
        spans, batch = spans[64:], spans[:64]
        terms = np.abs(ordered[batch][..., None] - ordered) ** exponent * mass
        ends = terms.sum(axis=-1)
        if ends.min() < least:
            best, least = ordered[batch.flat[ends.argmin()]], ends.min()
        index = np.arange(len(ordered))
        outside = (index <= batch[:, :1]) | (index >= batch[:, 1:])
        bound = (terms * outside[:, None]).sum(axis=-1).min(axis=-1)
        first, last = batch[(bound < least) & (np.diff(batch)[:, 0] > 1)].T
        middle = (first + last) // 2
        spans = np.concatenate([spans, np.c_[first, middle], np.c_[middle, last]])
    return float(best)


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
        held = (ends - np.arange(count)) / count
    else:
        shares = _sorted_with_shares(values, weights)[1]
        held = np.take_along_axis(shares, np.broadcast_to(ends - 1, shares.shape), -1)
        held[..., 1:] -= shares[..., :-1]
    # Of the windows that are as good, the middle one. NaN makes them all so.
    row, start = np.nonzero(~(held < held.max(axis=-1, keepdims=True) - 1e-12).reshape(-1, count))
    ties = np.bincount(row)
    first = start[ties.cumsum() - (ties + 1) // 2].reshape(held.shape[:-1])
    ordered, ends = np.broadcast_to(ordered, held.shape), np.broadcast_to(ends, held.shape)
    return (_at(ordered, first) + _at(ordered, _at(ends, first) - 1)) / 2


def mode(values: Array, weights: Array | None) -> Array:
    """The likeliest value of whole numbers or of draws with an atom, or else a density's peak."""
    ordered, shares = _sorted_with_shares(values, weights)
    result = np.empty(ordered.shape[:-1])
    for row in np.ndindex(result.shape):
        draws, mass = ordered[row], np.diff(shares[row], prepend=0.0)
        if has_atoms(draws):
            result[row] = likeliest_window(draws, mass, 0.0)
        else:
            result[row] = _density_peak(draws, mass)
    return result


def has_atoms(ordered: Array) -> bool:
    """Whether values repeat more often than a sampler's rejections would explain."""
    counts = np.unique_counts(ordered).counts
    few_values = len(counts) <= len(ordered) / 20
    lumpy = counts.max() >= max(0.02 * len(ordered), 20 * counts.mean())
    return bool(few_values or lumpy or (ordered == np.round(ordered)).all())


def _density_peak(ordered: Array, mass: Array) -> float:
    """The peak of a Gaussian kernel estimate, reflected at the ends so that it may lie on one."""
    from scipy.ndimage import gaussian_filter1d

    shares = mass.cumsum()
    low, first, middle, third, high = np.interp([0, 0.25, 0.5, 0.75, 1], shares, ordered)
    # The shortest quarter measures the width of the peak itself, even if there are several.
    ends = np.searchsorted(shares, shares[shares <= 0.75] + 0.25 - 1e-12)
    spread = (ordered[ends] - ordered[: len(ends)]).min(initial=third - first) / 0.637
    width = 0.8 * spread * (mass @ mass) ** (1 / 7)
    if not width > 0:
        return float(middle)
    low, high = max(low, first - 40 * spread), min(high, third + 40 * spread)
    bins = int(np.clip(12 * (high - low) / width, 64, 2**14))
    step, inside = (high - low) / bins, (ordered >= low) & (ordered <= high)
    places = np.minimum((ordered[inside] - low) / step, bins - 1).astype(int)
    density = gaussian_filter1d(np.bincount(places, mass[inside], bins), width / step)
    top = int(density.argmax())
    before, peak, after = density[[max(top - 1, 0), top, min(top + 1, bins - 1)]]
    shift = (after - before) / (2 * (2 * peak - before - after) or 1)  # A parabola's vertex.
    return float(low + step * (top + 0.5 + shift))
