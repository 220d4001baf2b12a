"""Whether draws follow a density, from the density alone.

Under the true posterior the gradient has mean zero, and its covariance with the draws is minus the
identity. Half of the draws suggest the move that breaks this most. If the gradients of the other
half leave any doubt, they test it in a form that also holds where the density has walls or jumps:
a Metropolis step is accepted as often as its reverse.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.means import mean_error
from pmdecide.numerics.target import Array, Target, affordable

FEWEST_DRAWS, MAX_DRAWS = 1000, 4000
MAX_VALUES = 8_000_000
MAX_DENSE = 300
# A move changes the log density by about this much, and no coordinate by more standard deviations.
STEP = 0.7
# Gradients clear a move if it gains less than this many standard errors, and has no heavy tail.
CLEAR, MAX_KURTOSIS = 2.0, 30.0


@dataclass(frozen=True)
class Imbalance:
    """The worst move found: its size in standard errors, and the coordinate that it moves most."""

    surprise: float
    coordinate: int


def imbalance(target: Target, draws: Array) -> Imbalance:
    """From draws shaped (chain, draw, size)."""
    most = affordable(target, FEWEST_DRAWS, MAX_DRAWS)
    thinning = max(-(-draws[..., 0].size // most), -(-draws.size // MAX_VALUES))
    draws = draws[:, :: max(1, min(thinning, draws.shape[1] // 32))]
    chains, length, size = draws.shape
    flat = draws.reshape(-1, size)
    centre, scale = np.median(flat, axis=0), flat.std(axis=0) + 1e-300
    value, gradient = target.value_and_gradient(flat)
    unit, slope = (flat - centre) / scale, np.nan_to_num(gradient * scale, posinf=0, neginf=0)
    first = np.arange(len(flat)) % length < length // 2
    found = [Imbalance(0.0, 0)]
    for fit, held in ((first, ~first), (~first, first)):
        for shift, stretch in _moves(unit[fit], slope[fit]):
            if _is_clear(_gain(unit[held], slope[held], shift, stretch).reshape(chains, -1)):
                continue
            accepted = []
            for moved, log_jacobian in _both_ways(unit[held], shift, stretch):
                change = target.log_density(centre + scale * moved) + log_jacobian - value[held]
                accepted.append(np.exp(np.minimum(np.nan_to_num(change, nan=-np.inf), 0)))
            excess = (accepted[0] - accepted[1]).reshape(chains, -1)
            between = excess.mean(axis=1).std() / np.sqrt(max(chains - 1, 1))
            error = max(float(np.nan_to_num(mean_error(excess))), between, 1 / excess.size)
            reach = np.abs(shift) + np.abs(stretch).reshape(size, -1).sum(axis=1)
            found.append(Imbalance(excess.mean() / error, int(reach.argmax())))
    return max(found, key=lambda each: each.surprise)


def _gain(unit: Array, slope: Array, shift: Array, stretch: Array) -> Array:
    """What a move adds to the log density and its Jacobian, to first order. Its mean is zero."""
    if stretch.ndim == 1:
        return slope @ shift + (slope * unit + 1) @ stretch
    return np.sum(slope * (unit @ stretch.T), axis=1)


def _is_clear(gain: Array) -> bool:
    with np.errstate(all="ignore"):
        kurtosis = np.mean((gain - gain.mean()) ** 4) / gain.var() ** 2
        return bool(kurtosis < MAX_KURTOSIS and gain.mean() < CLEAR * mean_error(gain))


def _strongest(mean: Array, square: Array, count: int) -> Array:
    """A direction from the entries of a mean that stand out from its noise."""
    noise = np.sqrt(np.maximum(square - mean**2, 1e-12) / count)
    z = mean / noise
    least = min(np.sqrt(2 * np.log(z.size)), np.abs(z).max() / 2)
    return np.sign(z) * np.maximum(np.abs(z) - least, 0) / noise


def _moves(unit: Array, slope: Array) -> Iterator[tuple[Array, Array]]:
    """Shifts, and stretches that are either a diagonal or a matrix."""
    count, size = unit.shape
    shift = _strongest(slope.mean(axis=0), (slope**2).mean(axis=0), count)
    yield _step(shift, slope @ shift) * shift, np.zeros(size)
    spread = slope * unit + 1
    stretch = _strongest(spread.mean(axis=0), (spread**2).mean(axis=0), count)
    yield np.zeros(size), _step(2 * stretch, spread @ stretch) * stretch
    if 1 < size <= MAX_DENSE:
        cross = 1 - np.eye(size)
        square = (slope**2).T @ unit**2 / count
        shear = _strongest(cross * (slope.T @ unit) / count, square, count)
        change = _gain(unit, slope, np.zeros(size), shear)
        yield np.zeros(size), _step(np.abs(shear).sum(axis=1), change) * shear


def _step(distance: Array, change: Array) -> float:
    return float(STEP / max(np.abs(distance).max(), np.sqrt(np.mean(change**2)), 1e-300))


def _both_ways(unit: Array, shift: Array, stretch: Array) -> Iterator[tuple[Array, float]]:
    """The points after the move and after its inverse, with the log Jacobian of each."""
    if stretch.ndim == 1:
        for sign in (1, -1):
            yield unit * np.exp(sign * stretch) + sign * shift, float(sign * stretch.sum())
    else:
        matrix = np.eye(len(stretch)) + stretch
        log_jacobian = float(np.linalg.slogdet(matrix)[1])
        yield unit @ matrix.T, log_jacobian
        yield np.linalg.solve(matrix, unit.T).T, -log_jacobian
