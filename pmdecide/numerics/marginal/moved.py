"""The marginal likelihood near one point, by importance sampling with draws that move.

Draws of the latent values keep their place in a guide's normal approximation while that follows
the hyperparameters. Their weights then reflect only what the guide misses, whether the model is
centred or not.
"""

from typing import Self

import numpy as np
from scipy.special import softmax

from pmdecide.numerics.marginal.adjoint import moved_gradient
from pmdecide.numerics.marginal.chains import LatentChains
from pmdecide.numerics.marginal.joint import Joint
from pmdecide.numerics.marginal.laplace import Guide, Laplace
from pmdecide.numerics.marginal.surface import Integrated
from pmdecide.numerics.target import Array
from pmdecide.numerics.weights import log_mean, systematic_rows

LEAST_EFFICIENCY = 0.12
BATCH = 64


class Moved(Integrated):
    """From draws shaped (points, size) at `anchor`, where the value is zero.

    With no guide the draws stay where they are. Where their weights degenerate, the value is NaN.

    Attributes
    ----------
    best
        The highest value that has been asked for, and where.
    """

    tolerance = 5e-4
    difference = 0.04

    def __init__(self, joint: Joint, guide: Guide | None, anchor: Array, draws: Array) -> None:
        super().__init__(joint)
        self.guide, self._offset = guide, 0.0
        self._seed: int | None = None
        self._anchor_at(anchor, draws)

    def _anchor_at(self, anchor: Array, draws: Array) -> None:
        state = np.array(draws.T, order="C")
        volume = self.guide.gaussian(anchor).inverse(state) if self.guide else 0.0
        self.anchor, self._normals, self.best = anchor, state.T, (0.0, anchor)
        self._heights = self.joint.log_density(anchor, draws) + volume
        self._cached = (b"", np.empty(0))

    def fork(self) -> Self:
        twin = super().fork()
        twin.guide = self.guide and self.guide.fork()
        return twin

    def hasty(self) -> Self:
        twin = self.fork()
        twin.guide = self.guide and self.guide.loosened(0.05 * min(len(self.joint.start), 100))
        return twin

    def thinned(self, count: int, seed: int | None = None) -> Self:
        """With about `count` of the draws. Given a seed, it may draw afresh to `extend` itself."""
        twin, rows = self.fork(), slice(None, None, max(1, len(self._heights) // count))
        twin._normals = np.asfortranarray(self._normals[rows])
        twin._heights, twin._seed, twin._cached = self._heights[rows], seed, (b"", np.empty(0))
        return twin

    def extend(self, hyper: Array) -> bool:
        if self._seed is None or np.array_equal(hyper, self.anchor):
            return False
        old, ahead = self.fork(), self.log_weights(hyper)
        gaussian = self.guide.gaussian(hyper) if self.guide else None
        chains = LatentChains(self.joint, np.random.default_rng(self._seed))
        draws = chains.draw(hyper, gaussian, len(ahead))
        self._anchor_at(hyper, draws.reshape(-1, draws.shape[2]))
        # Both samples meet half way, where neither's weights are extreme.
        self._offset += log_mean(ahead / 2) - log_mean(self.log_weights(old.anchor) / 2)
        self._seed += 1
        return True

    def log_weights(self, hyper: Array) -> Array:
        if self._cached[0] != hyper.tobytes():
            self._cached = hyper.tobytes(), self.moved(hyper, slice(None))[1]
        return self._cached[1]

    def moved(self, hyper: Array, rows: slice | np.ndarray) -> tuple[Array, Array]:
        """Some of the draws at other hyperparameters, and their log weights."""
        points, volume = self._normals[rows], 0.0
        if self.guide:
            if (gaussian := self.guide.fit(hyper).gaussian) is None:
                return points, np.full(len(points), np.nan)
            points, volume = gaussian.points(points), gaussian.log_volume
        heights = self.joint.log_density(hyper, points) + volume - self._heights[rows]
        return points, np.where(heights < np.inf, heights, -np.inf)

    def value(self, hyper: Array) -> float:
        log_weights = self.log_weights(hyper)
        is_usable = efficiency(log_weights) >= LEAST_EFFICIENCY
        value = self._offset + log_mean(log_weights) if is_usable else np.nan
        self.best = (value, hyper) if value > self.best[0] else self.best
        return value

    def gradient(self, hyper: Array) -> Array | None:
        if (guide := self._differentiable) is None or np.isnan(self.value(hyper)):
            return None
        weights = softmax(self.log_weights(hyper))
        return moved_gradient(self.joint, hyper, guide.gaussian(hyper), self._normals, weights)

    @property
    def _differentiable(self) -> Laplace | None:
        """The guide, if gradients through it cost less than differences in each hyperparameter."""
        is_cheaper = 1 + self.joint.slope_cost < len(self.anchor)
        return self.guide if is_cheaper and isinstance(self.guide, Laplace) else None

    def scores(self, basis: Array) -> Array:
        """Each draw's part in the slope at the anchor, shaped (draws, columns)."""
        if (guide := self._differentiable) is not None:
            found = self._scores_by_gradients(guide, basis)
            if np.isfinite(found).all():
                return found
        steps, found = self.steps(basis), np.empty((len(self._heights), basis.shape[1]))
        with np.errstate(invalid="ignore"):
            for k, move in enumerate((basis * steps).T):
                found[:, k] = self.log_weights(self.anchor + move) - self.log_weights(
                    self.anchor - move
                )
        return found / (2 * steps)

    def _scores_by_gradients(self, guide: Laplace, basis: Array) -> Array:
        """Any velocity of the draws leaves the mean as it is, so a one-sided difference will do."""
        here, steps = guide.gaussian(self.anchor), self.steps(basis)
        points = here.points(self._normals)
        gradients = self.joint.value_and_gradient(self.anchor, points)[1]
        found = self.joint.slopes(self.anchor, points) @ basis
        for k, move in enumerate((basis * steps).T):
            there = guide.gaussian(self.anchor + move)
            rises = np.einsum("ij,ij->i", gradients, there.points(self._normals) - points)
            found[:, k] += (rises + (there.diagonal / here.diagonal - 1).sum()) / steps[k]
        return found

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        points, log_weights = self.moved(hyper, slice(None))
        return _resampled(points, log_weights, count, rng)


class Batchwise(Integrated):
    """Each value is from a new small batch of moved draws: noisy, but unbiased before the log."""

    def __init__(self, moved: Moved, count: int, rng: np.random.Generator) -> None:
        super().__init__(moved.joint)
        self._moved, self._count, self._rng = moved, count, rng
        self._last = (np.empty(0), np.empty(0))

    def value(self, hyper: Array) -> float:
        rows = self._rng.choice(self._count, min(BATCH, self._count), replace=False)
        self._last = self._moved.fork().moved(hyper, rows)
        return log_mean(self._last[1])

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        """From the batch that gave the last value."""
        return _resampled(*self._last, count, rng)


def efficiency(log_weights: Array) -> float:
    if not np.isfinite(log_weights.max()):
        return 0.0
    return float(1 / (softmax(log_weights) ** 2).sum() / len(log_weights))


def _resampled(points: Array, log_weights: Array, count: int, rng: np.random.Generator) -> Array:
    """Copies of a draw come together, so that they show as autocorrelation."""
    return points[systematic_rows(softmax(log_weights).cumsum(), count, rng)]
