"""One-dimensional shapes: skew, heavy tails and shoulders.

The slope of a log density (its score) is fitted as a broken line, by least squares on the
target's gradients. Integrating it gives the distribution, and so the map from a standard normal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri_exp

from pmdecide.target import Array, Indices

_POSITIVE_KNOTS = np.array([0.5, 1, 1.5, 2, 3, 4, 6, 10, 20, 50, 200])
KNOTS = np.concatenate([-_POSITIVE_KNOTS[::-1], [0.0], _POSITIVE_KNOTS])
_WIDTHS = np.diff(KNOTS)
# All knots are multiples of a half, so a table finds a value's segment with no search.
_SEGMENT_OF_HALF_STEP = np.searchsorted(KNOTS, np.arange(-200, 200, 0.5), side="right") - 1
_BENDS = np.diff(np.diff(np.eye(len(KNOTS)), axis=0) / _WIDTHS[:, None], axis=0)
_ROUGHNESS = _BENDS.T @ _BENDS
_NEAR = np.interp(np.arange(0, len(KNOTS) - 0.99, 1 / 8), np.arange(len(KNOTS)), KNOTS)
# The grid goes on past the last knot, where the tail is a power law.
_FAR = KNOTS[-1] * 1.5 ** np.arange(1, 16)
_GRID = np.concatenate([-_FAR[::-1], _NEAR, _FAR])
_ON_GRID = np.array([np.interp(_GRID, KNOTS, row) for row in np.eye(len(KNOTS))])
# Far out, it is the score times the value that is interpolated. A power law keeps that constant.
_ON_GRID *= np.maximum(np.abs(KNOTS), 6)[:, None] / np.maximum(np.abs(_GRID), 6)

# The strides of a binary search among `NORMAL_KNOTS`, whose number follows from them.
_BISECTION = (16, 8, 4, 2, 1)
NORMAL_KNOTS, NORMAL_STEP = np.linspace(-4.8, 4.8, sum(_BISECTION) + 2, retstep=True)

# The expected change in the score's slope from one segment to the next.
TYPICAL_BEND = 0.15
# From one knot to the next, a power law's slope falls by a fifth or more, and a normal's rises by
# up to a half.
FLATTENING, STEEPENING = 5.0, 2.0
# About the variance that one draw adds to score matching.
MATCHING_NOISE = 8.0
# Where a defensive shape has twice a normal's slope. Far less would spoil the bulk's fit.
DEFENDED = 2.9


def _locate(values: Array) -> tuple[Indices, Array]:
    """Each value's place in a flat table of scores by row, and how far it is towards the next."""
    clipped = np.fmax(np.fmin(values, KNOTS[-1] - 1e-9), KNOTS[0])
    segment = _SEGMENT_OF_HALF_STEP[(2 * clipped + len(_SEGMENT_OF_HALF_STEP) / 2).astype(np.intp)]
    right = (clipped - KNOTS[segment]) / _WIDTHS[segment]
    return segment + len(KNOTS) * np.arange(len(values))[:, None], right


def _interpolated(score: Array, cell: Indices, right: Array) -> Array:
    left = score.take(cell)
    return left + right * (score.take(cell + 1) - left)


def score_at(score: Array, values: Array) -> Array:
    return _interpolated(score, *_locate(values))


def fit_score(
    values: Array, slopes: Array, noise: Array, lightest: float = 0.0
) -> tuple[Array, Array]:
    """Each row's score at `KNOTS`, and at its own values.

    `noise` is the squared error of each slope. Where it is large, the fit leans on plain score
    matching, which uses the draws alone.
    """
    rows, count = len(values), len(KNOTS)
    cell, right = _locate(values)

    def total(weights: Array | None) -> Array:
        flat = None if weights is None else weights.ravel()
        sums = np.bincount(cell.ravel(), flat, rows * count).astype(float, copy=False)
        return sums.reshape(rows, count)[:, :-1]

    def by_knot(whole: Array, upper: Array) -> Array:
        """Sums over segments, shared between the knots at their two ends."""
        shared = np.zeros((rows, count))
        shared[:, :-1] = whole - upper
        shared[:, 1:] += upper
        return shared

    members, first, second = total(None), total(right), total(right * right)
    typical, near = noise.mean(axis=1, keepdims=True), total(noise)
    local = (by_knot(near, near / 2) + typical) / (by_knot(members, members / 2) + 1)
    trust = 1 / (1 + local / MATCHING_NOISE + (local / MATCHING_NOISE) ** 2)
    moments = trust * by_knot(total(slopes), total(slopes * right))
    moments -= (1 - trust) * by_knot(0 * members, members / _WIDTHS)
    gram = np.zeros((rows, count, count))
    left, next_ = np.arange(count - 1), np.arange(1, count)
    gram[:, left, left] = members - 2 * first + second
    gram[:, next_, next_] += second
    gram[:, left, next_] = gram[:, next_, left] = first - second
    variance = typical / (1 + typical / MATCHING_NOISE) + 1e-3
    gram += variance[..., None] / TYPICAL_BEND**2 * _ROUGHNESS + 1e-12 * np.eye(count)
    score = np.linalg.solve(gram, moments[..., None])[..., 0]
    ends = np.clip([values.min(axis=1), values.max(axis=1)], -199, 199)[..., None]
    score = _with_tails(score, ends[0], ends[1], lightest)
    return score, _interpolated(score, cell, right)


def _with_tails(score: Array, lowest: Array, highest: Array, lightest: float) -> Array:
    """No heavier than a Cauchy's. Past the draws, the slope goes on as a power of the distance.

    That power is -1 if the draws tend to a power law, and at most `lightest`, where 0 gives an
    exponential tail and 1 a normal one.
    """
    first, last = np.searchsorted(KNOTS, lowest) - 1, np.searchsorted(KNOTS, highest)
    seen = np.clip(np.arange(len(KNOTS)), np.maximum(first, 0), last)
    side, distance = np.sign(KNOTS).astype(int), np.maximum(np.abs(KNOTS), 1)
    steepness, inner = (
        -side * np.take_along_axis(score, knots.clip(0, len(KNOTS) - 1), axis=1)
        for knots in (seen, seen - side)
    )
    rise = steepness / np.maximum(inner, 1e-9) - 1
    power = np.clip(np.where(rise < 0, FLATTENING, STEEPENING) * rise, -1, lightest)
    beyond = (side != 0) & ((lowest > KNOTS) | (highest < KNOTS))
    steepness *= np.maximum(distance / distance[seen], 1) ** (beyond * power)
    extreme = np.maximum(np.where(side < 0, -lowest, highest), 1)
    past = np.minimum(0.7, 1.8 / extreme * (distance / extreme) ** np.minimum(power, 0))
    least = np.where(beyond, past, np.where(distance >= 4, 1.8 / distance, -np.inf))
    return np.where(side == 0, score, -side * np.clip(steepness, least, 1e4))


@dataclass(frozen=True)
class Shape:
    """For each row, an increasing quadratic spline with knots `NORMAL_KNOTS` and linear ends."""

    values: Array
    slopes: Array

    @classmethod
    def from_score(cls, score: Array) -> "Shape":
        on_grid, steps = score @ _ON_GRID, np.diff(_GRID)
        rises = (on_grid[:, 1:] + on_grid[:, :-1]) / 2 * steps
        log_density = np.pad(np.cumsum(rises, axis=1), ((0, 0), (1, 0)))
        drop = np.maximum(np.abs(rises), 1e-9)
        cells = np.maximum(log_density[:, 1:], log_density[:, :-1])
        cells += np.log(-np.expm1(-drop) / drop * steps)
        tails = log_density[:, [0, -1]] - np.log(np.abs(on_grid[:, [0, -1]]))
        below = np.logaddexp.accumulate(np.hstack([tails[:, :1], cells]), axis=1)
        above = np.logaddexp.accumulate(np.hstack([cells, tails[:, 1:]])[:, ::-1], axis=1)[:, ::-1]
        total = np.logaddexp(below, above)
        normal = ndtri_exp(np.minimum(below, above) - total) * np.where(below < above, 1, -1)
        log_slope = -0.5 * (normal**2 + np.log(2 * np.pi)) - (log_density - total)
        slopes = np.exp(
            [np.interp(NORMAL_KNOTS, *row) for row in zip(normal, log_slope, strict=True)]
        )
        return cls._from_slopes(slopes, np.array([[np.interp(0, row, _GRID)] for row in normal]))

    @classmethod
    def defensive(cls, rows: int) -> "Shape":
        """Nearly the identity within 2 standard deviations, and much wider beyond 3."""
        slopes = np.tile(1 + (NORMAL_KNOTS / DEFENDED) ** 6, (rows, 1))
        return cls._from_slopes(slopes, np.zeros((rows, 1)))

    @classmethod
    def _from_slopes(cls, slopes: Array, median: Array) -> "Shape":
        rises = (slopes[:, 1:] + slopes[:, :-1]) / 2 * NORMAL_STEP
        values = np.pad(np.cumsum(rises, axis=1), ((0, 0), (1, 0)))
        return cls(values - values[:, [len(NORMAL_KNOTS) // 2]] + median, slopes)

    def _segments(self, knot: Indices) -> tuple[Array, Array, Array]:
        cell = knot + len(NORMAL_KNOTS) * np.arange(len(knot))[:, None]
        slope = self.slopes.take(cell)
        return self.values.take(cell), slope, (self.slopes.take(cell + 1) - slope) / NORMAL_STEP

    def forward(self, normal: Array) -> tuple[Array, Array, Array]:
        """The values, with their first and second derivatives."""
        inside = np.fmax(np.fmin(normal, NORMAL_KNOTS[-1] - 1e-12), NORMAL_KNOTS[0])
        knot = ((inside - NORMAL_KNOTS[0]) / NORMAL_STEP).astype(np.intp)
        start, slope, curvature = self._segments(knot)
        offset = inside - NORMAL_KNOTS.take(knot)
        rise = curvature * offset
        start += offset * (slope + 0.5 * rise)
        slope += rise
        return start + slope * (normal - inside), slope, curvature

    def inverse(self, values: Array) -> tuple[Array, Array]:
        """The normal values, and the first derivative of `forward` at them."""
        first = len(NORMAL_KNOTS) * np.arange(len(values))[:, None]
        cell = np.broadcast_to(first, values.shape).copy()
        for stride in _BISECTION:
            cell += stride * (self.values.take(cell + stride) <= values)
        knot = cell - first
        start, slope, curvature = self._segments(knot)
        inside = np.clip(values, self.values[:, :1], self.values[:, -1:])
        here = np.sqrt(slope**2 + 2 * curvature * (inside - start))
        normal = NORMAL_KNOTS.take(knot) + 2 * (inside - start) / (slope + here)
        return normal + (values - inside) / here, here
