"""A layer that gives latent values their Laplace approximation, given the hyperparameters.

At each point it takes the target's own curvature in the latent values, by differences of gradients,
and a Newton step from a regression's guess at their mode. It is therefore exact where they are
normal, as in any linear mixed model, centred or not, and it stays so where no draw has been. Unlike
`Laplace`, it serves thousands of values of the hyperparameters at once, and does not iterate to
convergence: any map is a valid proposal. Only the few points at which the guess is far out, in the
tails of the hyperparameters, take further steps.

The precision matrices of one model mostly span a space of few dimensions. A few products with
random vectors then reveal each of them, however many colours it has (empirical interpolation on a
reduced basis). `latent_choice` decides whether a target gets this layer, and fits it.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmdecide.caching import cached_property
from pmdecide.inference.block_arrow import BlockArrow
from pmdecide.inference.budget import GRADIENT_COST
from pmdecide.inference.flow.cholesky import ArrowFactors
from pmdecide.inference.flow.linear import Diagonal, Rotation, fit_diagonal
from pmdecide.inference.flow.proposal import PullBack
from pmdecide.target import Array, Indices, Mask, Target, work_of

# The differences that give second and third derivatives, in conditional standard deviations.
STEP = 3e-3
# Variances of log p - log q given the hyperparameters: below the first the latent values are
# normal, and above the second several tries at them repay their cost.
EXACT, ROUGH = 1e-3, 0.1
# From this many probes on, a chain's step costs more than a whole trajectory without the layer.
MANY_PROBES = 16
# The guess at the mode levels off beyond about this many standard deviations.
GUESS_RANGE = 3.0
# At any one point. Twice as many gained nothing in the tails.
MAX_NEWTON_STEPS = 4


@dataclass(frozen=True)
class Guess:
    """The mode of the latent values, as a regression on the hyperparameters and some products."""

    spread: Diagonal
    pairs: tuple[Indices, Indices]
    coefficients: Array

    @classmethod
    def fitted(cls, hyper: Array, modes: Array, ridge: float) -> "Guess":
        """From arrays shaped (hyperparameters, points) and (points, length)."""
        size, count = hyper.shape
        pairs = np.triu_indices(size)
        if 3 * len(pairs[0]) > count:
            pairs = np.arange(size), np.arange(size)
        guess = cls(fit_diagonal(hyper), (pairs[0], pairs[1]), np.empty(0))
        features = guess._features(hyper)
        penalty = np.r_[0, np.full(size, 1e-3), np.full(len(pairs[0]), ridge)] * count
        gram = features @ features.T + np.diag(penalty)
        return replace(guess, coefficients=np.linalg.solve(gram, features @ modes))

    def __call__(self, hyper: Array) -> Array:
        return self._features(hyper).T @ self.coefficients

    def pulled(self, hyper: Array, gradient: Array) -> Array:
        """A gradient in the modes, as one in the hyperparameters."""
        levels, by_feature = self._levels(hyper), self.coefficients[1:] @ gradient.T
        by_level, by_product = np.split(by_feature, [len(levels)])
        for one, other in (self.pairs, self.pairs[::-1]):
            by_level = by_level + np.eye(len(levels))[:, one] @ (by_product * levels[other])
        return by_level * (1 - (levels / GUESS_RANGE) ** 2) / self.spread.scale

    def _levels(self, hyper: Array) -> Array:
        return GUESS_RANGE * np.tanh((hyper - self.spread.shift) / self.spread.scale / GUESS_RANGE)

    def _features(self, hyper: Array) -> Array:
        levels = self._levels(hyper)
        products = levels[self.pairs[0]] * levels[self.pairs[1]]
        return np.vstack([np.ones(hyper.shape[1]), levels, products])


@dataclass(frozen=True)
class ReducedBasis:
    """A precision's products with `probes`, times `reading` and `matrices`, give its entries."""

    probes: Array
    reading: Array
    matrices: Array


@dataclass(frozen=True)
class Expansion:
    """The target to second order about `centre`, and the Newton step from there.

    Attributes
    ----------
    rows
        The points of the batch that it is of.
    gradients
        In all coordinates, at the centre and then a step along each probe.
    squared_step
        Its mean over the latent values, in units of their conditional variances.
    """

    rows: Indices
    centre: Array
    gradients: Array
    factors: ArrowFactors
    step: Array
    squared_step: Array

    @property
    def mode(self) -> Array:
        return self.centre + self.step

    def __getitem__(self, rows: Mask) -> "Expansion":
        return Expansion(*(values[rows] for values in vars(self).values()))

    def __setitem__(self, rows: Indices, other: "Expansion") -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            mine[rows] = theirs


@dataclass(frozen=True)
class LatentNormal:
    """latent = mode(hyper) + root of covariance(hyper) @ normals.

    Inside, latent values are in the order of `ArrowFactors` and in units of `scale`. `places` says
    where each is in that order, in which the rest is padding. If there is a `rotation`, it
    comes after this layer, and `target` is as it is seen through that. Every point takes
    `newton_steps`, and more while its `Expansion.squared_step` is above `settled`.
    """

    target: Target
    hyper: Indices
    latent: Indices
    pattern: BlockArrow
    scale: Array
    guess: Guess
    difference: float = STEP
    newton_steps: int = 1
    settled: float = np.inf
    basis: ReducedBasis | None = None
    rotation: Rotation | None = None
    misfit: float = np.inf

    @property
    def is_exact(self) -> bool:
        return self.misfit < EXACT

    @property
    def is_costly(self) -> bool:
        """Whether it is both rough and slow: its expansion should serve several tries."""
        return self.misfit > ROUGH and len(self.probes) >= MANY_PROBES and not self.rotation

    @cached_property
    def _order(self) -> Indices:
        return np.r_[self.pattern.members.T.ravel(), self.pattern.border]

    @cached_property
    def places(self) -> Indices:
        return np.argsort(self._order)[: len(self.latent)]

    @cached_property
    def _colours(self) -> Array:
        return self.packed(self.pattern.probes.T)

    @cached_property
    def _padding(self) -> Array:
        """The columns of a precision of 1 for the padding."""
        groups, width = self.pattern.members.shape
        places = np.flatnonzero(self._order == len(self.latent))
        columns = np.zeros(self._colours.shape)
        columns[places // max(groups, 1) % max(width, 1), places] = 1
        return columns

    @property
    def probes(self) -> Array:
        return self.basis.probes if self.basis else self._colours

    @property
    def width(self) -> int:
        """The largest array for one point, in the terms of a batch's size."""
        return self.pattern.colours * len(self._order) // 8

    @property
    def work(self) -> int:
        rank = len(self.basis.matrices) if self.basis else 0
        return self.newton_steps * expansion_work(self.target, self.pattern, len(self.probes), rank)

    def packed(self, values: Array) -> Array:
        """From (..., latent values) to (..., length)."""
        packed = np.zeros((*values.shape[:-1], len(self._order)))
        packed[..., self.places] = values
        return packed

    def forward(self, state: Array) -> tuple[Array, PullBack]:
        hyper, normals = state[self.hyper], self.packed(state[self.latent].T)
        expansions = self.expansions(hyper)
        self.place(state, last := expansions[-1])
        return self.log_volume(last), partial(self._pull_back, hyper, normals, expansions)

    def inverse(self, state: Array) -> Array:
        return self.inverse_with_pull_back(state)[0]

    def inverse_with_pull_back(self, state: Array) -> tuple[Array, PullBack]:
        """The pull-back is that of `forward` at the result, from the same expansions."""
        hyper = state[self.hyper]
        expansions = self.expansions(hyper)
        self.whiten(state, last := expansions[-1])
        normals = self.packed(state[self.latent].T)
        return self.log_volume(last), partial(self._pull_back, hyper, normals, expansions)

    def place(self, state: Array, expansion: Expansion) -> None:
        """From normals to latent values, in place."""
        values = expansion.mode + expansion.factors.spread(self.packed(state[self.latent].T))
        state[self.latent] = (values[:, self.places] * self.scale).T

    def whiten(self, state: Array, expansion: Expansion) -> None:
        """The inverse of `place`."""
        offsets = self.packed(state[self.latent].T / self.scale) - expansion.mode
        state[self.latent] = expansion.factors.whitened(offsets)[:, self.places].T

    def _pull_back(
        self, hyper: Array, normals: Array, expansions: list[Expansion], gradient: Array
    ) -> None:
        by_mode, last = self.packed(gradient[self.latent].T * self.scale), expansions[-1]
        gradient[self.latent] = last.factors.pulled(by_mode)[:, self.places].T
        for each in expansions[::-1]:
            rows, own_normals = each.rows, normals if each is last else None
            change = self._adjoint(hyper[:, rows], each, by_mode[rows], own_normals)
            gradient[np.ix_(self.hyper, rows)] += change[:, self.hyper].T
            by_mode[rows] += self.packed(change[:, self.latent] * self.scale)
        gradient[self.hyper] += self.guess.pulled(hyper, by_mode)

    def expansions(self, hyper: Array) -> list[Expansion]:
        """The last is of all points. Each earlier one is of those that took a step beyond it."""
        earlier, last = [], self._expansion(hyper, np.arange(hyper.shape[1]), self.guess(hyper))
        moving = last
        for taken in range(1, MAX_NEWTON_STEPS):
            is_due = taken < self.newton_steps
            before = moving[is_due | (moving.squared_step > self.settled)]
            if not len(before.rows):
                break
            after = self._expansion(hyper, before.rows, before.mode)
            # Far from the mode, Newton's method may lead further away.
            is_kept = is_due | (after.squared_step < before.squared_step)
            if not is_kept.any():
                break
            earlier.append(before[is_kept])
            last[before.rows[is_kept]] = moving = after[is_kept]
        return [*earlier, last]

    def _expansion(self, hyper: Array, rows: Indices, centre: Array) -> Expansion:
        gradients, slope, columns = self.products(hyper[:, rows], centre, self.probes)
        if self.basis:
            weights = columns.reshape(len(columns), -1) @ self.basis.reading
            columns = (weights @ self.basis.matrices).reshape(-1, *self._colours.shape)
        factors = self.factored(columns)
        whitened = factors.pulled(slope)
        step, squared_step = factors.spread(whitened), (whitened**2).mean(axis=1)
        return Expansion(rows, centre, gradients, factors, step, squared_step)

    def factored(self, columns: Array) -> ArrowFactors:
        if len(self._order) > len(self.latent):
            columns = columns + self._padding
        return ArrowFactors.of(columns, *self.pattern.members.shape[::-1])

    def products(self, hyper: Array, centre: Array, probes: Array) -> tuple[Array, Array, Array]:
        """The gradients of an `Expansion`, the one at its centre, and precision @ each probe."""
        moves = self.difference * np.vstack([np.zeros(probes.shape[1]), probes])
        gradients = self._gradients(hyper, centre[:, None] + moves)
        slopes = self.packed(gradients[..., self.latent] * self.scale)
        # Where the target is undefined, the layer leaves the guess with a unit scale.
        slopes[~np.isfinite(slopes.sum(axis=(1, 2)))] = 0
        return gradients, slopes[:, 0], (slopes[:, :1] - slopes[:, 1:]) / self.difference

    def points(self, hyper: Array, latent: Array) -> Array:
        """The target's points, from latent values shaped (points, several for each, length)."""
        points = np.empty((len(self.hyper) + len(self.latent), *latent.shape[:2]))
        points[self.hyper] = hyper[..., None]
        points[self.latent] = (latent[..., self.places] * self.scale).transpose(2, 0, 1)
        return points.reshape(len(points), -1).T

    def _gradients(self, hyper: Array, latent: Array) -> Array:
        gradients = self.target.value_and_gradient(self.points(hyper, latent))[1]
        return gradients.reshape(*latent.shape[:2], -1)

    def log_volume(self, expansion: Expansion) -> Array:
        return np.log(self.scale).sum() - expansion.factors.log_determinant

    def _adjoint(
        self, hyper: Array, expansion: Expansion, by_mode: Array, normals: Array | None
    ) -> Array:
        """The gradient, in all coordinates of the centre, that comes through one Newton step.

        The step is linear in some of the target's gradients, so this is a sum of differences.
        """
        factors, count = expansion.factors, len(by_mode)
        pulled = factors.pulled(by_mode)
        by_product = factors.derivative(pulled, expansion.step, normals)
        if self.basis:
            by_weight = by_product.reshape(count, -1) @ self.basis.matrices.T
            by_product = (by_weight @ self.basis.reading.T).reshape(count, *self.probes.shape)
        ways = np.concatenate([factors.spread(pulled)[:, None], by_product], axis=1)
        lengths = np.abs(ways).max(axis=2, keepdims=True) / self.difference + 1e-300
        ways /= lengths
        moves = np.concatenate(
            [ways, -ways[:, :1], ways[:, 1:] + self.difference * self.probes], axis=1
        )
        along, beside = np.split(self._gradients(hyper, expansion.centre[:, None] + moves), 2, 1)
        known = expansion.gradients
        mixed = along[:, 1:] - known[:, :1] - beside[:, 1:] + known[:, 1:]
        by_slope = (along[:, 0] - beside[:, 0]) * lengths[:, 0] / 2
        return by_slope + np.einsum("npk,np->nk", mixed, lengths[:, 1:, 0]) / self.difference


def value_work(target: Target) -> int:
    """Of one evaluation, with the passes that lay out its point."""
    return work_of(target) + 20 * len(target.blocks)


def expansion_work(target: Target, pattern: BlockArrow, probes: int, rank: int) -> int:
    """Of one expansion: its gradients, the passes over the entries, and the matrix products."""
    size, border = pattern.members.size + len(pattern.border), len(pattern.border)
    entries = pattern.colours * size
    gradient = int(GRADIENT_COST * value_work(target))
    return (probes + 1) * gradient + entries * (6 + rank // 8) + border**2 * size // 12 + 4000
