"""Normal approximations of the latent values that follow the hyperparameters smoothly.

Laplace's approximation is the first choice, and is the marginal likelihood itself if the latent
values are normal. Where they have no useful mode, there are mean-field variational inference and a
transport that is learnt by regression. Only an exact one is ever reported: the others centre a
quadrature rule, or move the draws of a Monte Carlo likelihood.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import exprel

from pmdecide.caching import cached_property
from pmdecide.empirical.joint import IndependentGroups, Joint, JointDesign
from pmdecide.empirical.likelihood import Evaluation, Integral
from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI, Gaussian
from pmdecide.inference.laplace import GaussianFit, Laplace
from pmdecide.streams import fixed_stream
from pmdecide.target import SPARE_WORK, Array, Indices

# The antithetic pairs of normals on which the variational bound is estimated, and about how many
# steps maximise it from a warm start.
PAIRS, BOUND_STEPS = 16, 30
# The tolerance of a fit that need not be smooth in the hyperparameters. One of 1 or more would
# tell Laplace's method that the latent values are normal.
FOR_ONE_POINT = 0.5
# A regression transport has two coefficients for each latent value, and needs three draws for each.
DRAWS_PER_VALUE = 6
# A mixed model seldom has two maxima, and gets about a tenth of a second to look for another.
SEARCH_WORK = SPARE_WORK / 5
# About how many a fit takes far from the last one, if the latent values are not normal.
NEWTON_STEPS = 10
# Where every log is known this well, the likelihood is so nearly a parabola that a difference on
# one side will do, over this many standard errors.
WELL_DETERMINED, ONE_SIDED_STEP = 0.1, 0.005
# Of a first difference in a hyperparameter, relative to its size. It only shapes a step.
ROUGH_STEP = 1e-4
# The relative error of a log density that is a long sum.
ROUNDING = 1e-13


class Approximation(Integral):
    """Wherever its value is finite, its evaluation has a `gaussian`."""

    @abstractmethod
    def fit(self, hyper: Array, near: Gaussian | None) -> GaussianFit: ...

    def loosened(self, tolerance: float) -> Self:
        """One that may stop at this squared distance from the mode, in standard deviations."""
        return self

    @property
    def draws_to_relearn(self) -> int:
        return 0

    def relearnt(self, hyper: Array, draws: Array) -> Self:
        """From new draws at this point, if it is one that learns from draws."""
        return self

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        fit = self.fit(hyper, near.gaussian if near else None)
        return Evaluation(hyper, fit.value, fit.gaussian)

    def draw(self, here: Evaluation, count: int, rng: np.random.Generator) -> Array:
        """In antithetic pairs, which makes the mean exact."""
        assert here.gaussian is not None
        half = rng.standard_normal((len(self.joint.start), (count + 1) // 2, 1))
        normals = (half * [1, -1]).reshape(len(half), -1)[:, :count]
        return here.gaussian.points(normals.T)


@dataclass(frozen=True, eq=False)
class LaplaceLikelihood(Approximation):
    """It has `groups` if they are independent and the density shows the share of each."""

    solver: Laplace
    groups: IndependentGroups | None = None

    def fit(self, hyper: Array, near: Gaussian | None) -> GaussianFit:
        return self.solver.at(hyper, near)

    def loosened(self, tolerance: float) -> Self:
        tolerance = max(tolerance, self.solver.tolerance)
        return replace(self, solver=replace(self.solver, tolerance=tolerance))

    def gradient(self, here: Evaluation) -> Array | None:
        # Differences take two fits for each hyperparameter, of about two Newton steps each.
        is_dear = not self._design and self.joint.slope_cost > 4 * len(here.hyper)
        if is_dear or here.gaussian is None:
            return None
        return self.solver.gradient(here.hyper, here.gaussian)

    @property
    def work(self) -> float:
        """Of a fit from a warm start, if the latent values have a design. Otherwise it is 0."""
        if not (self._design and (elimination := self.solver.elimination)):
            return 0.0
        step = 2 * self.joint.work + self._design.predictors.work + elimination.work
        return step * (1 if self._design.predictors.is_normal else NEWTON_STEPS)

    @property
    def spare(self) -> float:
        return SEARCH_WORK / self.work if self.work else np.inf

    def curvature(self, here: Evaluation) -> Array | None:
        """Gauss-Newton's, which for a linear mixed model is about the average information."""
        if not self._design or (gaussian := here.gaussian) is None:
            return None
        steps = ROUGH_STEP * np.where(self.logarithmic, 1.0, 1 + np.abs(here.hyper))
        matrix = self._design.gauss_newton(here.hyper, gaussian, steps)
        # A log scale is felt as much again through the determinant.
        gains = np.where(self.logarithmic & self._design.predictors.scaling, np.sqrt(2), 1.0)
        matrix *= np.outer(gains, gains)
        if len(rest := np.flatnonzero(np.diag(matrix) == 0)):
            matrix[np.ix_(rest, rest)] = self._profiled_curvature(here.hyper, gaussian, rest, steps)
        if not np.isfinite(matrix).all():
            return None
        units = np.abs(np.diag(matrix)) ** 0.5 + 1e-100
        values, vectors = np.linalg.eigh(matrix / np.outer(units, units))
        return (vectors * np.abs(values)) @ vectors.T * np.outer(units, units)

    def _profiled_curvature(
        self, hyper: Array, gaussian: Gaussian, rest: Indices, steps: Array
    ) -> Array:
        """Of the joint density at its mode, for what is in no predictor, such as a dispersion."""
        moved = np.vstack([hyper, hyper + np.diag(steps)[rest]])
        points = np.tile(gaussian.mean, (len(moved), 1))
        slopes = self.joint.slopes(moved, points)[:, rest]
        gradients = self.joint.value_and_gradient(moved, points)[1]
        own = (slopes[0] - slopes[1:]) / steps[rest, None]
        pulled = gaussian.factor.pulled((gradients[1:] - gradients[0]).T / steps[rest])
        return (own + own.T) / 2 - pulled.T @ pulled

    def information(self, here: Evaluation, basis: Array) -> Array:
        """With a design, in a basis turned so that most moves leave a normal's precision alone."""
        if not self._design:
            return super().information(here, basis)
        scaling = self._design.predictors.scaling
        turn = np.linalg.qr(basis[scaling].T, mode="complete")[0]
        turned = basis @ turn
        turned[scaling, scaling.sum() :] = 0
        if self.reach(basis).max() > WELL_DETERMINED:
            return turn @ super().information(here, turned) @ turn.T
        return turn @ self.one_sided_information(here, turned, ONE_SIDED_STEP) @ turn.T

    @property
    def _design(self) -> JointDesign | None:
        return self.joint.design if self.solver.design else None

    def has_one_mode(self, here: Evaluation) -> bool:
        """Whether a design shows that. Without one, or with heavy tails, there may be more."""
        design, gaussian = self._design, here.gaussian
        return bool(design and gaussian and design.is_concave(here.hyper, gaussian))

    def is_exact(self, hyper: Array, gaussian: Gaussian) -> bool:
        """Whether the latent values are normal, judged near the mode and far from it."""
        normals = fixed_stream().standard_normal((12, len(gaussian.mean)))
        normals *= np.repeat([0.0, 1.0, 4.0, 30.0], 3)[:, None]
        squares = (normals**2).sum(axis=1) / 2
        log_ratios = self.joint.log_density(hyper, gaussian.points(normals)) + squares
        # At a start in the wrong units the density is so low that its last digits are whole nats.
        slack = 1e-4 + 1e-7 * squares + ROUNDING * abs(log_ratios[0])
        with np.errstate(invalid="ignore"):
            return bool((np.abs(log_ratios - log_ratios[0]) < slack).all())


class VariationalBound(Approximation):
    """The evidence lower bound of independent normals, on fixed draws so that it is smooth.

    It serves where a funnel or a kink leaves Laplace's approximation no mode.
    """

    tolerance = 2e-3

    @property
    def spare(self) -> float:
        return SPARE_WORK / (BOUND_STEPS * 2 * PAIRS * self.joint.work)

    @cached_property
    def _normals(self) -> Array:
        half = fixed_stream().standard_normal((PAIRS, len(self.joint.start)))
        return np.vstack([half, -half]) / np.sqrt((half**2).mean(axis=0))

    def gradient(self, here: Evaluation) -> Array | None:
        if here.gaussian is None:
            return None
        return self.joint.slopes(here.hyper, here.gaussian.points(self._normals)).mean(axis=0)

    @np.errstate(all="ignore")
    def fit(self, hyper: Array, near: Gaussian | None) -> GaussianFit:
        size = len(self.joint.start)
        starts = [(self.joint.start, np.full(size, scale)) for scale in (0.3, 1e-3)]
        if near is not None:
            starts.append((near.mean, near.conditional_scale))
        bounds = [self._bound(hyper, *start)[0] for start in starts]
        if not np.isfinite(max(bounds)):
            return GaussianFit(-np.inf)
        mean, scale = starts[np.argmax(bounds)]
        for _ in range(30):
            mean, scale, bound, is_done = self._improved(hyper, mean, scale)
            if is_done:
                entropy = size * (0.5 + LOG_ROOT_TWO_PI)
                return GaussianFit(bound + entropy, Gaussian.independent(mean, scale))
        return GaussianFit(np.nan)

    def _bound(self, hyper: Array, mean: Array, scale: Array) -> tuple[float, Array, Array]:
        """The bound, and its gradient in the mean and in the log scale."""
        values, gradients = self.joint.value_and_gradient(hyper, mean + scale * self._normals)
        bound = values.mean() + np.log(scale).sum()
        if not (np.isfinite(bound) and np.isfinite(gradients).all()):
            return -np.inf, np.zeros_like(mean), np.zeros_like(mean)
        return bound, gradients.mean(axis=0), scale * (gradients * self._normals).mean(axis=0) + 1

    def _improved(
        self, hyper: Array, mean: Array, scale: Array
    ) -> tuple[Array, Array, float, bool]:
        """One run in units of the current scales, which the next run updates."""
        origin = self._bound(hyper, mean, scale)[0]

        def moved(change: Array) -> tuple[Array, Array]:
            shift, stretch = np.split(change, 2)
            return mean + scale * shift, scale * np.exp(stretch)

        def loss(change: Array) -> tuple[float, Array]:
            bound, by_mean, by_scale = self._bound(hyper, *moved(change))
            return min(origin - bound, 1e3 + abs(origin)), -np.append(by_mean * scale, by_scale)

        options = {"maxiter": 60, "gtol": self.tolerance / 10, "ftol": 1e-13}
        found = minimize(
            loss, np.zeros(2 * len(mean)), jac=True, method="L-BFGS-B", options=options
        )
        is_rescaled = np.abs(found.x[len(mean) :]).max() > 1
        # At a kink the gradient never vanishes, and only the gain shows that the top is reached.
        is_top = np.abs(found.jac).max() < self.tolerance or -found.fun < self.tolerance / 10
        return *moved(found.x), origin - found.fun, bool(is_top and not is_rescaled)


@dataclass(frozen=True, eq=False)
class RegressionTransport(Approximation):
    """Each latent value shifts and stretches at constant rates. It has no value of its own.

    Their `rates` are those that leave the draws' scores the least variance, by least squares. In a
    funnel that moves the latent values exactly with their mean, as neither of the others does.
    """

    anchor: Array
    mean: Array
    scale: Array
    rates: Array

    @classmethod
    def from_draws(cls, joint: Joint, anchor: Array, draws: Array) -> Self:
        mean, scale = draws.mean(axis=0), draws.std(axis=0)
        gradients = joint.value_and_gradient(anchor, draws)[1]
        features = np.hstack([gradients * scale, gradients * (draws - mean)])
        scores = joint.slopes(anchor, draws)
        usable = np.isfinite(np.hstack([features, scores])).all(axis=1)
        features = np.column_stack([features, np.ones(len(draws))])[usable]
        return cls(joint, anchor, mean, scale, -np.linalg.lstsq(features, scores[usable])[0][:-1])

    @property
    def draws_to_relearn(self) -> int:
        return draws_to_regress(self.joint)

    def relearnt(self, hyper: Array, draws: Array) -> Self:
        """The rates hold only near the anchor."""
        flat = draws.reshape(-1, draws.shape[-1])
        is_enough = len(flat) >= self.draws_to_relearn
        return self.from_draws(self.joint, hyper, flat) if is_enough else self

    def fit(self, hyper: Array, near: Gaussian | None) -> GaussianFit:
        shift, stretch = np.split(self.rates @ (hyper - self.anchor), 2)
        # The shift is in units of a scale that changes on the way.
        mean = self.mean + self.scale * shift * exprel(stretch)
        return GaussianFit(0.0, Gaussian.independent(mean, self.scale * np.exp(stretch)))


def draws_to_regress(joint: Joint) -> int:
    return DRAWS_PER_VALUE * len(joint.start)
