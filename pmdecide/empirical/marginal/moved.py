"""The marginal likelihood near one point, by importance sampling with draws that move.

Draws of the latent values keep their place in a guide's normal approximation while that follows
the hyperparameters. Their weights then reflect only what the guide misses, whether the model is
centred or not. Independent groups each have their own weights, in a row of their own.
"""

from typing import Self

import numpy as np
from scipy.special import logsumexp, softmax

from pmdecide.empirical.marginal.adjoint import moved_gradient, moved_scores
from pmdecide.empirical.marginal.apart import picked
from pmdecide.empirical.marginal.chains import LatentChains
from pmdecide.empirical.marginal.guide import Guide
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.laplace import Laplace
from pmdecide.empirical.marginal.surface import Integrated
from pmdecide.numerics.target import Array
from pmdecide.streams import stream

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
        self._apart = guide.apart if isinstance(guide, Laplace) else None
        self._seed: int | None = None
        self._anchor_at(anchor, draws)

    def _anchor_at(self, anchor: Array, draws: Array) -> None:
        state = np.array(draws.T, order="C")
        volume = self.guide.gaussian(anchor).inverse(state) if self.guide else 0.0
        self.anchor, self._normals, self.best = anchor, state.T, (0.0, anchor)
        self._heights = self._heights_at(anchor, draws, volume)
        self._cached = (b"", np.empty(0))

    def _heights_at(self, hyper: Array, points: Array, volume: float) -> Array:
        if self._apart is None:
            return self.joint.log_density(hyper, points)[None] + volume
        heights = self._apart.log_densities(hyper, points)
        return heights + volume / len(heights)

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
        twin, rows = self.fork(), slice(None, None, max(1, len(self._normals) // count))
        twin._normals = np.asfortranarray(self._normals[rows])
        twin._heights, twin._seed, twin._cached = self._heights[:, rows], seed, (b"", np.empty(0))
        return twin

    def extend(self, hyper: Array) -> bool:
        if self._seed is None or np.array_equal(hyper, self.anchor):
            return False
        old, ahead = self.fork(), self.log_weights(hyper)
        gaussian = self.guide.gaussian(hyper) if self.guide else None
        chains = LatentChains(self.joint, stream(self._seed, "latent chains"))
        draws = chains.draw(hyper, gaussian, len(self._normals), thin=False)
        self._anchor_at(hyper, draws.reshape(-1, draws.shape[2]))
        # Both samples meet half way, where neither's weights are extreme.
        self._offset += _log_mean(ahead / 2) - _log_mean(self.log_weights(old.anchor) / 2)
        self._seed += 1
        return True

    def log_weights(self, hyper: Array) -> Array:
        if self._cached[0] != hyper.tobytes():
            self._cached = hyper.tobytes(), self.moved(hyper, slice(None))[1]
        return self._cached[1]

    def efficiency(self, hyper: Array) -> float:
        """The share of the draws that the value is worth."""
        log_weights = self.log_weights(hyper)
        if not np.isfinite(log_weights.max(axis=1)).all():
            return 0.0
        variances = log_weights.shape[1] * (softmax(log_weights, axis=1) ** 2).sum(axis=1) - 1
        return float(1 / (1 + variances.sum()))

    def moved(self, hyper: Array, rows: slice | np.ndarray) -> tuple[Array, Array]:
        """Some of the draws at other hyperparameters, and their log weights."""
        points, volume = self._normals[rows], 0.0
        if self.guide:
            if (gaussian := self.guide.fit(hyper).gaussian) is None:
                return points, np.nan * self._heights[:, rows]
            points, volume = gaussian.points(points), gaussian.log_volume
        heights = self._heights_at(hyper, points, volume) - self._heights[:, rows]
        return points, np.where(heights < np.inf, heights, -np.inf)

    def value(self, hyper: Array) -> float:
        is_usable = self.efficiency(hyper) >= LEAST_EFFICIENCY
        value = self._offset + _log_mean(self.log_weights(hyper)) if is_usable else np.nan
        self.best = (value, hyper) if value > self.best[0] else self.best
        return value

    @property
    def _differentiable(self) -> Laplace | None:
        """The guide, if gradients through it cost less than differences in each hyperparameter."""
        is_cheaper = 1 + self.joint.slope_cost < len(self.anchor)
        return self.guide if is_cheaper and isinstance(self.guide, Laplace) else None

    def gradient(self, hyper: Array) -> Array | None:
        if (guide := self._differentiable) is None or np.isnan(self.value(hyper)):
            return None
        gaussian, weights = guide.gaussian(hyper), softmax(self.log_weights(hyper), axis=1)
        return moved_gradient(
            guide.solver, self.joint, hyper, gaussian, self._normals, weights, self._apart
        )

    def scores(self, basis: Array) -> Array:
        """Each draw's part in the slope at the anchor, shaped (draws, columns)."""
        anchor, steps = self.anchor, self.steps(basis)
        moves = (basis * steps).T
        if (guide := self._differentiable) is not None:
            found = moved_scores(self.joint, anchor, guide.gaussian, self._normals, moves) / steps
            if np.isfinite(found).all():
                return found
        with np.errstate(invalid="ignore"):
            rises = [self.log_weights(anchor + m) - self.log_weights(anchor - m) for m in moves]
            return np.sum(rises, axis=1).T / (2 * steps)

    def controlled_scores(self, basis: Array) -> Array:
        """With less noise: the gradient in the latent values has mean zero, and explains much."""
        scores = self.scores(basis)
        if not isinstance(self.guide, Laplace):
            return scores
        gaussian = self.guide.gaussian(self.anchor)
        gradients = self.joint.value_and_gradient(self.anchor, gaussian.points(self._normals))[1]
        # These are nearly uncorrelated. Each half of the draws sets the rates for the other.
        controls, parts = (
            np.array_split(gaussian.pulled(gradients.T).T, 2),
            np.array_split(scores, 2),
        )
        rates = [
            x.T @ (y - y.mean(axis=0)) / (x**2).sum(axis=0)[:, None]
            for x, y in zip(controls, parts, strict=True)
        ]
        rest = scores - np.vstack([controls[0] @ rates[1], controls[1] @ rates[0]])
        return rest if rest.var(axis=0).sum() < 0.8 * scores.var(axis=0).sum() else scores

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        return self.resampled(*self.moved(hyper, slice(None)), count, rng)

    def resampled(
        self, points: Array, log_weights: Array, count: int, rng: np.random.Generator
    ) -> Array:
        """Copies of a draw come together, so that they show as autocorrelation."""
        places = (np.arange(count) + rng.random((len(log_weights), 1))) / count
        rows = picked(softmax(log_weights, axis=1), places)
        if self._apart is None:
            return points[rows[0]]
        return np.take_along_axis(points, self._apart.by_value(rows).T, axis=0)


class Batchwise(Integrated):
    """Each value is from a new small batch of moved draws: noisy, but unbiased before the log."""

    def __init__(self, moved: Moved, count: int, rng: np.random.Generator) -> None:
        super().__init__(moved.joint)
        self._moved, self._count, self._rng = moved, count, rng
        self._last = (np.empty(0), np.empty(0))

    def value(self, hyper: Array) -> float:
        rows = self._rng.choice(self._count, min(BATCH, self._count), replace=False)
        self._last = self._moved.fork().moved(hyper, rows)
        return _log_mean(self._last[1])

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        """From the batch that gave the last value."""
        return self._moved.resampled(*self._last, count, rng)


def _log_mean(log_weights: Array) -> float:
    return float((logsumexp(log_weights, axis=1) - np.log(log_weights.shape[1])).sum())
