"""The marginal likelihood near one point, by importance sampling (Geyer and Thompson 1992).

The usual estimate keeps its draws of the latent values fixed. Ours keep their place in a normal
approximation while that follows the hyperparameters. Their weights then reflect only what the
approximation misses, whether the model is centred or not. Independent groups each have their own
row of weights.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.empirical.approximations import (
    FOR_ONE_POINT,
    Approximation,
    LaplaceLikelihood,
)
from pmdecide.empirical.chains import MIN_EFFICIENCY, LatentChains
from pmdecide.empirical.joint import IndependentGroups, Joint
from pmdecide.empirical.likelihood import (
    Evaluation,
    Integral,
    inverse_cdf,
    log_sum_and_shares,
)
from pmdecide.errors import ConvergenceError
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.streams import fixed_stream, stream
from pmdecide.target import Array, Indices

# The draws behind one importance weight of the hyperparameters.
DRAWS_FOR_ONE_POINT = 64
# The antithetic pairs that set a control variate. Their noise adds back about a tenth of its gain.
CONTROL_PAIRS = 16


@dataclass(frozen=True, eq=False)
class MonteCarloLikelihood(Integral):
    """Importance-sampling estimate of log p(y | hyper) - log p(y | anchor) + anchor.value.

    Attributes
    ----------
    transport
        The approximation that moves the draws. With none, they stay where they are.
    normals, log_densities
        The draws in its standard units, and their log densities in those at the anchor.
    min_efficiency
        Where the weights are less efficient than this, the value is NaN.
    seed
        If there is one, the likelihood may draw afresh to be `extended`.
    chains
        Those that drew its last extension, from which the next one goes on.
    """

    transport: Approximation | None
    anchor: Evaluation
    normals: Array
    log_densities: Array
    min_efficiency: float = MIN_EFFICIENCY
    seed: int | None = None
    chains: LatentChains | None = None

    tolerance = 5e-4
    difference = 0.04

    @classmethod
    def from_draws(
        cls, joint: Joint, transport: Approximation | None, fit: Evaluation, draws: Array
    ) -> Self:
        """From the transport's `fit` at one point, and draws there shaped (..., size)."""
        draws, gaussian = draws.reshape(-1, draws.shape[-1]), fit.gaussian
        transport, state = transport if gaussian else None, np.array(draws.T, order="C")
        log_volume = gaussian.inverse(state) if gaussian else 0.0
        log_densities = _log_densities(joint, _groups_of(transport), fit.hyper, draws, log_volume)
        anchor = Evaluation(fit.hyper, 0.0, gaussian, _equal_shares(log_densities))
        return cls(joint, transport, anchor, state.T, log_densities)

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        gaussian, log_weights = self._transported(hyper, near or self.anchor)
        log_mean, shares = _averaged(log_weights)
        here = Evaluation(hyper, self.anchor.value + log_mean, gaussian, shares)
        return here if efficiency(here) >= self.min_efficiency else replace(here, value=np.nan)

    def gradient(self, here: Evaluation) -> Array | None:
        laplace, groups = self._differentiable, _groups_of(self.transport)
        hyper, gaussian, shares = here.hyper, here.gaussian, here.shares
        if laplace is None or gaussian is None or shares is None or np.isnan(here.value):
            return None
        points = gaussian.points(self.normals)
        gradients = self.joint.value_and_gradient(hyper, points)[1]
        gradients = gradients * (groups.by_value(shares) if groups else shares).T
        by_moving = laplace.solver.pull_back(hyper, gaussian, self.normals, gradients)
        if groups:
            return groups.slope(hyper, points, shares) + by_moving
        return shares[0] @ self.joint.slopes(hyper, points) + by_moving

    def draw(self, here: Evaluation, count: int, rng: np.random.Generator) -> Array:
        """By systematic resampling. Copies of a draw come together, and show as autocorrelation."""
        assert here.shares is not None
        points = here.gaussian.points(self.normals) if here.gaussian else self.normals
        rows = inverse_cdf(
            here.shares, (np.arange(count) + rng.random((len(here.shares), 1))) / count
        )
        if groups := _groups_of(self.transport):
            return np.take_along_axis(points, groups.by_value(rows).T, axis=0)
        return points[rows[0]]

    def thinned(self, count: int) -> Self:
        """With about `count` of the draws."""
        return self._subset(slice(None, None, max(1, len(self.normals) // count)))

    def for_one_point(self, rng: np.random.Generator) -> Self:
        """A new small batch of the draws: noisy, but unbiased before the log."""
        count = len(self.normals)
        batch = self._subset(rng.choice(count, min(DRAWS_FOR_ONE_POINT, count), replace=False))
        transport = self.transport and self.transport.loosened(FOR_ONE_POINT)
        return replace(batch, transport=transport, min_efficiency=0.0)

    def extended(self, here: Evaluation) -> Self | None:
        """Anchored at new draws, and joined to the old ones by a geometric bridge.

        None if no chains mix there.
        """
        if self.seed is None or np.array_equal(here.hyper, self.anchor.hyper):
            return None
        rng = stream(self.seed, "latent chains")
        chains = self.chains.forked(rng) if self.chains else LatentChains(self.joint, rng)
        count = max(len(self.normals), self.transport.draws_to_relearn if self.transport else 0)
        try:
            draws = chains.settled(here.hyper, here.gaussian, count)
        except ConvergenceError:
            return None
        fresh = self.from_draws(self.joint, self.transport, here, draws)
        ahead = _averaged(self.log_weights(here.hyper, here) / 2)[0]
        back = _averaged(fresh.log_weights(self.anchor.hyper, self.anchor) / 2)[0]
        # The bridge needs the same transport both ways, so a better one comes only after it.
        transport = self.transport and self.transport.relearnt(here.hyper, draws)
        if transport and transport is not self.transport:
            fresh = self.from_draws(self.joint, transport, transport.at(here.hyper), draws)
        anchor = replace(fresh.anchor, value=self.anchor.value + ahead - back)
        return replace(fresh, anchor=anchor, seed=self.seed + 1, chains=chains)

    def log_weights(self, hyper: Array, near: Evaluation | None = None) -> Array:
        return self._transported(hyper, near or self.anchor)[1]

    def scores(self, basis: Array) -> Array:
        """Each draw's part in the slope at the anchor, shaped (draws, columns)."""
        anchor, steps = self.anchor.hyper, self.steps(basis)
        moves = (basis * steps).T
        if laplace := self._differentiable:
            gains = self._first_order_gains(laplace, moves)
            if np.isfinite(gains).all():
                return gains / steps
        with np.errstate(invalid="ignore"):
            rises = [self.log_weights(anchor + m) - self.log_weights(anchor - m) for m in moves]
            return np.sum(rises, axis=1).T / (2 * steps)

    def controlled(self, scores: Array, basis: Array) -> Array:
        """With the gradient in the normals, whose mean is zero, as a control variate.

        By Stein's lemma, its best coefficients are the mean gradient of a score. A few points show
        that, where a regression would need more draws than there are latent values.
        """
        laplace, hyper, here = self.transport, self.anchor.hyper, self.anchor.gaussian
        if here is None or not isinstance(laplace, LaplaceLikelihood):
            return scores
        half = fixed_stream().standard_normal((CONTROL_PAIRS, len(here.mean)))

        def mean_gradient(move: Array) -> Array:
            there = laplace.fit(hyper + move, here).gaussian or here
            points = there.points(np.vstack([half, -half]))
            gradients = self.joint.value_and_gradient(hyper + move, points)[1]
            return there.factor.pulled(gradients.mean(axis=0)[:, None])

        steps = self.steps(basis)
        ahead = np.hstack([mean_gradient(move) for move in (basis * steps).T])
        rates = (ahead - mean_gradient(np.zeros(len(hyper)))) / steps
        rest = scores + self._at_anchor[1] @ here.factor.spread(rates)
        return np.where(rest.var(axis=0) < scores.var(axis=0), rest, scores)

    @property
    def _differentiable(self) -> LaplaceLikelihood | None:
        """The transport, if gradients through it cost less than differences."""
        is_cheaper = 1 + self.joint.slope_cost < len(self.anchor.hyper)
        transport = self.transport
        return transport if is_cheaper and isinstance(transport, LaplaceLikelihood) else None

    @cached_property
    def _at_anchor(self) -> tuple[Array, Array]:
        """The draws, and the gradient in the latent values at each."""
        assert self.anchor.gaussian is not None
        points = self.anchor.gaussian.points(self.normals)
        return points, self.joint.value_and_gradient(self.anchor.hyper, points)[1]

    def _first_order_gains(self, laplace: LaplaceLikelihood, moves: Array) -> Array:
        """Any velocity of the draws leaves their mean gain as it is, so one side will do."""
        hyper, here = self.anchor.hyper, self.anchor.gaussian
        assert here is not None
        points, gradients = self._at_anchor
        gains = self.joint.slopes(hyper, points) @ moves.T
        for k, step in enumerate(moves):
            there = laplace.fit(hyper + step, here).gaussian or here
            gains[:, k] += np.einsum("ij,ij->i", gradients, there.points(self.normals) - points)
            gains[:, k] += (there.factor.diagonal / here.factor.diagonal - 1).sum()
        return gains

    def _transported(self, hyper: Array, near: Evaluation) -> tuple[Gaussian | None, Array]:
        """The transport's fit at other hyperparameters, and the draws' log weights there."""
        gaussian, points, log_volume = None, self.normals, 0.0
        if self.transport:
            if (gaussian := self.transport.at(hyper, near).gaussian) is None:
                return None, np.full_like(self.log_densities, np.nan)
            points, log_volume = gaussian.points(points), gaussian.log_volume
        there = _log_densities(self.joint, _groups_of(self.transport), hyper, points, log_volume)
        log_weights = there - self.log_densities
        return gaussian, np.where(log_weights < np.inf, log_weights, -np.inf)

    def _subset(self, rows: slice | Indices) -> Self:
        normals, log_densities = np.asfortranarray(self.normals[rows]), self.log_densities[:, rows]
        anchor = replace(self.anchor, shares=_equal_shares(log_densities))
        return replace(self, anchor=anchor, normals=normals, log_densities=log_densities)


def efficiency(here: Evaluation) -> float:
    """The ESS of a Monte Carlo value, as a share of the draws. The groups' variances add up."""
    assert here.shares is not None
    variances = here.shares.shape[1] * (here.shares**2).sum(axis=1) - 1
    return float(np.nan_to_num(1 / (1 + variances.sum())))


def _groups_of(transport: Approximation | None) -> IndependentGroups | None:
    return transport.groups if isinstance(transport, LaplaceLikelihood) else None


def _log_densities(
    joint: Joint, groups: IndependentGroups | None, hyper: Array, points: Array, log_volume: float
) -> Array:
    rows = groups.log_densities(hyper, points) if groups else joint.log_density(hyper, points)[None]
    return rows + log_volume / len(rows)


def _averaged(log_weights: Array) -> tuple[float, Array]:
    """As `log_sum_and_shares`, with the rows' means."""
    (groups, count), (log_sum, shares) = log_weights.shape, log_sum_and_shares(log_weights)
    return log_sum - groups * np.log(count), shares


def _equal_shares(like: Array) -> Array:
    return np.broadcast_to(1 / like.shape[1], like.shape)
