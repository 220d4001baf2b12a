"""Fixed changes of coordinates, for shapes that regressions on the draws do not learn.

Each is used only where it makes the draws more like a normal's.
"""

from dataclasses import dataclass
from math import isqrt

import numpy as np

from pmdecide.inference.flow.linear import robust_location_and_scale
from pmdecide.inference.flow.proposal import Layer, PullBack
from pmdecide.target import Array, Indices

# The gain in the mean log density of the best normal, in nats, for which a change is made. For
# `Sinh` it asks for heavier tails than those of a t with 3 degrees of freedom.
LEAST_GAIN, LEAST_GAIN_IN_TAILS = 0.02, 0.3
# A longer vector of a triangular length is far more likely to be something else.
MAX_ORDER = 6
# A heavy tail has draws beyond this many standard deviations of the bulk. Many such rows are the
# mouth of a funnel, which their scale explains.
FAR, MAX_HEAVY = 10.0, 12


@dataclass(frozen=True)
class PartialCorrelations:
    """A packed Cholesky factor with a log diagonal, from log scales and partial correlations.

    As PyMC samples it, each row is a funnel: the entries shrink with the one on the diagonal. The
    log of a row's length and the inverse tanh of its canonical partial correlations are independent
    under an LKJ prior. `pairs` holds each entry below the diagonal, with
    the diagonal one of its row.
    """

    pairs: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, rows: Indices, order: int) -> "PartialCorrelations":
        lines = np.split(rows, np.cumsum(np.arange(1, order)))
        return cls(tuple((entry, line[-1]) for line in lines for entry in line[:-1]))

    def forward(self, state: Array) -> tuple[Array, PullBack]:
        log_volume, steps = np.zeros(state.shape[1]), []
        for entry, diagonal in self.pairs:
            length, angle = np.exp(state[diagonal]), state[entry].copy()
            log_volume += state[diagonal]
            state[entry] = length * np.tanh(angle)
            state[diagonal] -= _log_cosh(angle)
            steps.append((entry, diagonal, length, np.tanh(angle)))

        def pull_back(gradient: Array) -> None:
            for entry, diagonal, length, correlation in steps[::-1]:
                by_entry = gradient[entry] * length
                gradient[entry] = by_entry * (1 - correlation**2) - gradient[diagonal] * correlation
                gradient[diagonal] += by_entry * correlation + 1

        return log_volume, pull_back

    def inverse(self, state: Array) -> Array:
        log_volume = np.zeros(state.shape[1])
        for entry, diagonal in self.pairs[::-1]:
            state[entry] = np.arcsinh(state[entry] * np.exp(-state[diagonal]))
            state[diagonal] += _log_cosh(state[entry])
            log_volume += state[diagonal]
        return log_volume


@dataclass(frozen=True)
class Sinh:
    """Tails that fall as a power, from ones that fall exponentially, as in Johnson's SU family."""

    row: int
    centre: float
    scale: float

    def forward(self, state: Array) -> tuple[Array, PullBack]:
        given = state[self.row].copy()
        state[self.row] = self.centre + self.scale * np.sinh(given)

        def pull_back(gradient: Array) -> None:
            gradient[self.row] = gradient[self.row] * self.scale * np.cosh(given) + np.tanh(given)

        return np.log(self.scale) + _log_cosh(given), pull_back

    def inverse(self, state: Array) -> Array:
        state[self.row] = np.arcsinh((state[self.row] - self.centre) / self.scale)
        return np.log(self.scale) + _log_cosh(state[self.row])


def _log_cosh(values: Array) -> Array:
    return np.logaddexp(values, -values) - np.log(2)


def cholesky_factors(
    state: Array, gradient: Array | None, rows: Indices, blocks: Indices
) -> list[tuple[Indices, PartialCorrelations]]:
    """The variables among the rows whose size and draws are those of one, each with its layer.

    A strong correlation hides its funnel from the draws' covariance, but not from the gradients'.
    """
    found = []
    for block in np.unique(blocks[rows]):
        own = np.flatnonzero(blocks == block)
        order = isqrt(2 * len(own))
        is_triangle = 1 < order <= MAX_ORDER and order * (order + 1) == 2 * len(own)
        if is_triangle and np.isin(own, rows).all():
            layer = PartialCorrelations.of(np.arange(len(own)), order)
            slopes = None if gradient is None else gradient[own]
            if _gain(layer, state[own], slopes) > LEAST_GAIN:
                found.append((own, PartialCorrelations.of(own, order)))
    return found


def fit_tails(state: Array, rows: Indices) -> list[Layer]:
    """For those rows whose draws have very heavy tails."""
    layers: list[Layer] = []
    medians, scales = robust_location_and_scale(values := state[rows])
    is_far = (np.abs(values - medians) > FAR * scales).any(axis=1)
    if is_far.sum() > MAX_HEAVY:
        return []
    for row, (median,), (scale,) in zip(rows[is_far], medians[is_far], scales[is_far], strict=True):
        # A tail on one side alone is best straightened about the end of the other.
        ends = np.quantile(state[row], [0.01, 0.99])
        shapes = [(median, scale), *((end, abs(median - end) / 3) for end in ends)]
        gains = [_gain(Sinh(0, *shape), state[[row]]) for shape in shapes]
        if max(gains) > LEAST_GAIN_IN_TAILS:
            layers.append(Sinh(row, *shapes[int(np.argmax(gains))]))
    return layers


@np.errstate(all="ignore")
def _gain(layer: Layer, state: Array, gradient: Array | None = None) -> float:
    """For the best normal: that of the draws' covariance, or that of the gradients'."""
    moved = state.copy()
    log_volume = np.mean(layer.inverse(moved))
    gain = _log_spread(state) - _log_spread(moved) - log_volume
    if gradient is not None:
        layer.forward(moved)[1](pulled := gradient.copy())
        gain = np.fmax(gain, _log_spread(gradient) - _log_spread(pulled) + log_volume)
    return float(np.nan_to_num(gain, nan=-np.inf, posinf=-np.inf))


def _log_spread(rows: Array) -> float:
    return float(np.linalg.slogdet(np.atleast_2d(np.cov(rows)))[1] / 2)
