"""Hill climbing from many points at once: resilient propagation, and then limited-memory BFGS.

Rprop (Riedmiller and Braun 1993) reads only the signs of the gradient, so it comes in quickly from
far out, where a density falls exponentially. L-BFGS (Nocedal 1980) then follows ridges. Ours makes
one evaluation in each iteration, so that a point whose step fails holds up no other.

A climb ends at a given height, since the summit of a hierarchical model lies far from its mass.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pmdecide.target import Array, Mask, Target

# Each step is one gradient for every start, so these bound the cost of a search for modes.
RPROP_STEPS, BFGS_STEPS = 20, 60
# Faster than the usual 1.2, so that those few steps cover ten thousand times the first.
GROWTH, SHRINKAGE = 1.6, 0.4
# The pairs of steps that L-BFGS keeps, within the usual range of 3 to 20.
MEMORY = 8
# A climb has converged when so many steps in a row promise less than this, on the log scale. The
# first steps along a ridge promise little too, until they have shown its curvature.
LEAST_GAIN, PATIENCE = 1e-5, 2


@dataclass(frozen=True)
class Climbers:
    """Points shaped (points, size), with the log density and its gradient. Updated in place."""

    points: Array
    heights: Array
    gradients: Array

    @classmethod
    def at(cls, target: Target, points: Array) -> "Climbers":
        heights, gradients = target.value_and_gradient(points)
        is_usable = np.isfinite(heights) & np.isfinite(gradients).all(axis=1)
        gradients = np.where(is_usable[:, None], gradients, 0.0)
        return cls(points.copy(), np.where(is_usable, heights, -np.inf), gradients)

    def __getitem__(self, rows: Mask) -> "Climbers":
        return Climbers(self.points[rows], self.heights[rows], self.gradients[rows])

    def __setitem__(self, rows: np.ndarray, other: "Climbers") -> None:
        self.points[rows], self.heights[rows] = other.points, other.heights
        self.gradients[rows] = other.gradients


@np.errstate(all="ignore")
def climb(target: Target, starts: Array, draws: Array, height: float) -> Array:
    """Where climbs end: at a summit, at `height`, or out of steps. Impossible starts are dropped.

    `draws`, shaped (points, size), give the scale of the first steps.
    """
    climbers = Climbers.at(target, starts)
    climbers = climbers[np.isfinite(climbers.heights)]
    _rprop(target, climbers, draws.std(axis=0), height)
    _bfgs(target, climbers, _covariance_of(draws), height)
    return climbers.points


def _rprop(target: Target, climbers: Climbers, scale: Array, height: float) -> None:
    steps, signs = np.tile(scale, (len(climbers.points), 1)), np.sign(climbers.gradients)
    for _ in range(RPROP_STEPS):
        if not len(rows := np.flatnonzero(climbers.heights < height)):
            return
        tried = Climbers.at(target, climbers.points[rows] + steps[rows] * signs[rows])
        is_possible = np.isfinite(tried.heights)
        climbers[rows[is_possible]] = tried[is_possible]
        is_onward = np.sign(tried.gradients) * signs[rows] > 0
        steps[rows] *= np.where(is_onward, GROWTH, SHRINKAGE)
        signs = np.sign(climbers.gradients)


def _covariance_of(draws: Array) -> Callable[[Array], Array]:
    """Multiplies rows by the draws' covariance, or by its diagonal if they are too few for that."""
    variance = draws.var(axis=0)
    if 4 * draws.shape[1] > len(draws):
        return lambda rows: rows * variance
    covariance = np.atleast_2d(np.cov(draws, rowvar=False)) + np.diag(1e-8 * variance)
    return lambda rows: rows @ covariance


def _dot(one: Array, other: Array) -> Array:
    return np.einsum("ij,ij->i", one, other)[:, None]


def _bfgs(
    target: Target, climbers: Climbers, covariance: Callable[[Array], Array], height: float
) -> None:
    rows = np.flatnonzero(climbers.heights < height)
    slopes = climbers.gradients[rows]
    # The first step is one standard deviation long.
    scale = 1 / np.sqrt(1 + _dot(slopes, covariance(slopes)))
    length, idle = np.ones_like(scale), np.zeros(len(rows), int)
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=MEMORY)
    for _ in range(BFGS_STEPS):
        if not len(rows):
            return
        slopes = climbers.gradients[rows]
        step = length * _direction(slopes, history, scale, covariance)
        tried = Climbers.at(target, climbers.points[rows] + step)
        is_higher = tried.heights > climbers.heights[rows]
        climbers[rows[is_higher]] = tried[is_higher]

        change = slopes - tried.gradients
        curvature, promise = _dot(step, change), _dot(step, slopes)
        is_concave = is_higher[:, None] & (curvature > 1e-3 * promise)
        history.append((step, change, np.where(is_concave, 1 / curvature, 0.0)))
        scale = np.where(is_concave, curvature / _dot(change, covariance(change)), scale)
        idle = np.where(promise[:, 0] > LEAST_GAIN, 0, idle + 1)
        regained = np.where(is_concave, np.minimum(4 * length, 1), 3 * length)
        length = np.where(is_higher[:, None], regained, length / 5)

        if not (going := (idle < PATIENCE) & (climbers.heights[rows] < height)).all():
            rows, scale, length, idle = rows[going], scale[going], length[going], idle[going]
            history = deque(((s[going], y[going], w[going]) for s, y, w in history), MEMORY)


def _direction(
    slopes: Array,
    history: deque[tuple[Array, Array, Array]],
    scale: Array,
    covariance: Callable[[Array], Array],
) -> Array:
    """The two-loop recursion. A pair with a weight of zero has no effect."""
    direction, shares = slopes.copy(), []
    for step, change, weight in reversed(history):
        shares.append(weight * _dot(step, direction))
        direction -= shares[-1] * change
    direction = scale * covariance(direction)
    for step, change, weight in history:
        direction += (shares.pop() - weight * _dot(change, direction)) * step
    return direction
