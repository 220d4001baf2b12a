"""The normal approximation of latent values given hyperparameters: Laplace's approximation.

Newton's method finds the mode, and the precision is minus the Hessian there. It is exact where the
latent values are normal. Unlike in TMB or INLA, the density needs no second derivatives. Its
Hessian is a difference of gradients along the colours of a block-arrow pattern, unless it has a
`Design`, which takes those differences in its linear predictors and gives the sparse entries.

    pattern = find_pattern(Given(density, hyper), point, step)
    laplace = Laplace(density, pattern)
    fit = laplace.at(hyper)
    next_fit = laplace.at(next_hyper, near=fit.gaussian)

Gradients in the hyperparameters are by the adjoint method, in place of two fits for each. The third
derivatives that it needs are second differences of gradients, along the same colours.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from scipy import sparse

from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI, ArrowFactor, BlockArrow, Gaussian
from pmdecide.inference.elimination import Elimination, SparseFactor
from pmdecide.inference.targets import Wrapper
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, work_of

# The differences that give second and third derivatives, in standard deviations either side.
HESSIAN_STEP, ADJOINT_STEP = 0.01, 0.02
# Of Newton's method. A fit that needs more is taken to have failed.
MAX_ITERATIONS = 60
# Steps with an old Hessian: about as many as a design's new one costs, and the most in a row.
FEW_CHORDS, MAX_CHORDS = 4, 20
# With a tolerance of 1 or more the density is a normal, whose differences are exact over any step.
# A step as long as the values themselves then keeps the digits of a weak curvature beside a strong.
NORMAL = 1.0
# Above this tolerance the fit need not be smooth, so a one-sided difference gives the Hessian.
LOOSE = 1e-3
# Values that contradict their gradients by more than this, in nats, are mostly rounding.
MAX_ROUNDING = 2e-5
# So is a determinant whose pivots are this many times smaller than the entries that they come from.
MAX_CANCELLATION = 1e10
# A warm start with this squared distance from the mode in each value may be worse than a cold one.
FAR = 100
# In conditional standard deviations, how far a design's Hessian may be from a gradient's change.
MAX_MISFIT = 1e-3


class ConditionalDensity(Protocol):
    """log p(data, latent | hyper). `latent` is shaped (points, size).

    `hyper` is one vector for all the points, or has a row for each. `blocks` and `names` are as for
    a `Target`, of the latent values.
    """

    @property
    def start(self) -> Array:
        """One point of the latent values."""

    @property
    def blocks(self) -> Indices: ...

    @property
    def names(self) -> Sequence[str]: ...

    def log_density(self, hyper: Array, latent: Array) -> Array: ...

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        """The gradient is in the latent values."""

    def slopes(self, hyper: Array, latent: Array) -> Array:
        """At each point, the gradient in the hyperparameters, or NaN if there is none to be had."""


class Design(Protocol):
    """A density's precision, as the entries of its lower triangle at `rows` and `columns`.

    Each call is for one point. `scale` is about the conditional standard deviation of each value.
    """

    @property
    def rows(self) -> Indices: ...

    @property
    def columns(self) -> Indices: ...

    def precision(self, hyper: Array, latent: Array, scale: Array) -> Array: ...

    def pull_back(
        self, hyper: Array, latent: Array, scale: Array, slopes: Array
    ) -> tuple[Array, Array]:
        """From slopes in the entries to those in the hyperparameters and in the latent values."""


@dataclass(frozen=True)
class Given(Wrapper):
    """The `Target` of the latent values at one value of the hyperparameters."""

    whole: ConditionalDensity  # type: ignore[assignment]
    hyper: Array

    def log_density(self, points: Array) -> Array:
        return self.whole.log_density(self.hyper, points)

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        return self.whole.value_and_gradient(self.hyper, points)


@dataclass(frozen=True)
class GaussianFit:
    """`value` approximates the log of the integral over the latent values.

    It is -inf where the data are impossible and NaN where the fit failed. Then `gaussian` is None.
    """

    value: float
    gaussian: Gaussian | None = None


@dataclass(frozen=True)
class _Expansion:
    """The density about one point. `rounding` is how far the values contradict the gradients."""

    value: float
    gradient: Array
    gaussian: Gaussian | None = None
    rounding: float = np.inf


@dataclass(frozen=True, eq=False)
class Laplace:
    """`tolerance` is the squared distance from the mode, in standard deviations, that will do."""

    density: ConditionalDensity
    pattern: BlockArrow
    tolerance: float = 1e-10
    design: Design | None = None
    elimination: Elimination | None = None

    @classmethod
    def with_design(
        cls, density: ConditionalDensity, design: Design, elimination: Elimination
    ) -> Self:
        return cls(density, elimination.pattern, design=design, elimination=elimination)

    @np.errstate(all="ignore")
    def design_holds(self, hyper: Array, point: Array, scale: Array) -> bool:
        """Whether its Hessian here foretells the change of the gradient in a random direction."""
        assert self.design is not None
        places = self.design.rows, self.design.columns
        lower = sparse.coo_array((self.design.precision(hyper, point, scale), places))
        diagonal = lower.diagonal()
        scale = np.where(diagonal != 0, np.abs(diagonal) ** -0.5, scale)
        move = HESSIAN_STEP / 10 * scale * fixed_stream().uniform(0.5, 1, len(point))
        behind, ahead = self.density.value_and_gradient(hyper, point + np.outer([-1, 1], move))[1]
        misfit = lower @ move + move @ lower - diagonal * move - (behind - ahead) / 2
        return bool((np.abs(misfit * scale) < MAX_MISFIT * HESSIAN_STEP / 10).all())

    @np.errstate(all="ignore")
    def at(self, hyper: Array, near: Gaussian | None = None) -> GaussianFit:
        """Newton's method, with a warm start from `near` if that is given."""
        target, start = Given(self.density, hyper), self.density.start
        point, scale = start, np.ones(len(start))
        if near is not None:
            point, scale = self._chord_steps(target, near, near.mean), near.conditional_scale
        gaussian = near
        # Sums over many values are allowed more error.
        slack = max(1, len(start) / 100)
        for iteration in range(MAX_ITERATIONS):
            local = self._expand(target, point, scale, gaussian)
            value, gaussian = local.value, local.gaussian
            step, decrement = _newton(gaussian, local.gradient) if gaussian else (point, np.inf)
            is_far = not iteration and near is not None and not decrement < FAR * len(point)
            if is_far and target.log_density(start[None])[0] > np.fmax(value, -np.inf):
                point = start
                continue
            if gaussian is None:
                if not np.isfinite(value) or scale.max() < 1e-9:
                    return GaussianFit(-np.inf if value == -np.inf else np.nan)
                scale = scale / 100
                continue
            misjudged = np.abs(np.log(gaussian.conditional_scale / scale)).max()
            scale = np.clip(gaussian.conditional_scale, scale / 1e4, scale * 1e4)
            if (HESSIAN_STEP * scale < 1e-11 * np.abs(point)).any():
                break
            if decrement < self.tolerance * slack:
                if misjudged > (3 if self.tolerance >= LOOSE or self.design else 0.5):
                    continue
                cancelled = ((gaussian.factor.diagonal / gaussian.conditional_scale) ** 2).sum()
                rounding = max(local.rounding / MAX_ROUNDING, cancelled / MAX_CANCELLATION)
                if not gaussian.factor.regular or not rounding < slack:
                    break
                value = value + decrement / 2 + gaussian.log_volume + len(point) * LOG_ROOT_TWO_PI
                return GaussianFit(value, gaussian.about(point + step))
            is_short = self.tolerance >= NORMAL or np.abs(step / scale).max() < 0.3
            is_safe = (is_short and gaussian.factor.regular and iteration < 10) or decrement < 1e-4
            length = 1.0 if is_safe else _line_search(target, point, step, value, decrement)
            if not length:
                break
            point = self._chord_steps(target, gaussian, point + length * step)
        return GaussianFit(np.nan)

    def gradient(self, hyper: Array, gaussian: Gaussian) -> Array:
        """Of the fit's `value`, in the hyperparameters. `gaussian` is the fit at `hyper`."""
        if isinstance(factor := gaussian.factor, SparseFactor):
            by_hyper, by_mode = self._through_entries(hyper, gaussian, factor.volume_slopes)
            return by_hyper + self._adjoint(hyper, gaussian, by_mode, at_mode=1.0)
        probes = self.pattern.probes
        weights, still = np.full(probes.shape[1], 0.5), np.zeros(len(probes))
        return self._adjoint(hyper, gaussian, still, (probes, weights), at_mode=1.0)

    def pull_back(
        self, hyper: Array, gaussian: Gaussian, normals: Array, gradients: Array
    ) -> Array:
        """The gradient in the hyperparameters of `(gradients * points).sum() + log_volume`.

        The points are `gaussian.points(normals)`, and move with the fit. Both arrays are shaped
        (points, size).
        """
        if isinstance(factor := gaussian.factor, SparseFactor):
            slopes = factor.volume_slopes + factor.spread_slopes(normals.T, gradients.T)
            by_hyper, by_mode = self._through_entries(hyper, gaussian, slopes)
            return by_hyper + self._adjoint(hyper, gaussian, by_mode + gradients.sum(axis=0))
        pattern, width = self.pattern, self.pattern.members.shape[1]
        pulled = gaussian.factor.pulled(gradients.T)
        # How the result changes with each row of the precision's Cholesky factor.
        within = pattern.gather(pulled) @ pattern.gather(normals.T).swapaxes(1, 2) + np.eye(width)
        border = pulled @ normals[:, pattern.border]
        border[pattern.border] = _upper_half(border[pattern.border] + np.eye(len(pattern.border)))
        rows = np.hstack([pattern.scatter(_upper_half(within)), border])
        probes = np.hstack([pattern.probes + rows, pattern.probes - rows])
        signs = np.repeat([0.25, -0.25], pattern.colours)
        return self._adjoint(hyper, gaussian, gradients.sum(axis=0), (probes, signs))

    def _expand(
        self, target: Given, point: Array, scale: Array, last: Gaussian | None
    ) -> _Expansion:
        if self.design is None or self.elimination is None:
            return self._by_colours(target, point, scale)
        (value,), (gradient,) = target.value_and_gradient(point[None])
        entries = self.design.precision(target.hyper, point, scale)
        if not (np.isfinite(value) and np.isfinite(gradient).all() and np.isfinite(entries).all()):
            return _Expansion(value, gradient)
        # A normal's precision changes neither with the point nor with the fixed effects.
        factor = last.factor if last else None
        if not (isinstance(factor, SparseFactor) and np.array_equal(factor.entries, entries)):
            factor = self.elimination.factor(entries)
        return _Expansion(value, gradient, Gaussian(point, factor), 0.0)

    def _by_colours(self, target: Given, point: Array, scale: Array) -> _Expansion:
        pattern, width = self.pattern, self.pattern.members.shape[1]
        is_loose = self.tolerance >= LOOSE
        step = (
            np.maximum(scale, np.abs(point)) if self.tolerance >= NORMAL else HESSIAN_STEP * scale
        )
        step = (point + step) - point
        moves = pattern.probes.T * step
        points = point + np.vstack([0 * step, moves, *([] if is_loose else [-moves])])
        values, gradients = target.value_and_gradient(points)
        if not (np.isfinite(values).all() and np.isfinite(gradients).all() and step.all()):
            return _Expansion(values[0], gradients[0])
        if is_loose:
            change = (gradients[0] - gradients[1:]).T
            misfit = 2 * (values[1:] - values[0]) - ((gradients[0] + gradients[1:]) * moves).sum(1)
        else:
            change = -np.subtract(*np.split(gradients[1:], 2)).T / 2
            misfit = values[1:].reshape(2, -1).sum(0) - 2 * values[0] + (change.T * moves).sum(1)
        within = pattern.gather(change[:, :width]) / pattern.gather(step, 1.0)[:, None, :]
        within += np.eye(width) * (pattern.members == pattern.size)[..., None]
        across = change[:, width:] / step[pattern.border]
        factor = ArrowFactor.of(pattern, within, pattern.gather(across), across[pattern.border])
        rounding = np.abs(misfit).max() - 1e-14 * np.abs(values).max()
        return _Expansion(values[0], gradients[0], Gaussian(point, factor), rounding)

    def _chord_steps(self, target: Given, stale: Gaussian, point: Array) -> Array:
        """Steps with an old Hessian, which are far cheaper than a new one when it is large."""
        best, least, highest = point, np.inf, -np.inf
        most = 0 if self.elimination else min(self.pattern.colours // 8, MAX_CHORDS)
        if self.elimination and self.tolerance < NORMAL:
            most = min(FEW_CHORDS + self.elimination.work // work_of(target), MAX_CHORDS)
        for _ in range(most):
            (value,), (gradient,) = target.value_and_gradient(point[None])
            step, decrement = _newton(stale, gradient)
            # Far out in a heavy tail the gradient is small too.
            if not (decrement < least / 2 and value > highest - MAX_ROUNDING):
                break
            best, least, highest, point = point, decrement, value, point + step
            if decrement < 10 * self.tolerance:
                return point
        return best

    def _through_entries(
        self, hyper: Array, gaussian: Gaussian, slopes: Array
    ) -> tuple[Array, Array]:
        assert self.design is not None
        return self.design.pull_back(hyper, gaussian.mean, gaussian.conditional_scale, slopes)

    def _adjoint(
        self,
        hyper: Array,
        gaussian: Gaussian,
        by_mode: Array,
        curvatures: tuple[Array, Array] | None = None,
        at_mode: float = 0.0,
    ) -> Array:
        """The gradient of `by_mode @ mode`, and of `at_mode` times the log density at the mode.

        `curvatures` adds second derivatives along some columns of normals, each with a weight.
        """
        moves, weights = [np.zeros((1, len(by_mode)))], np.zeros(1)
        if curvatures:
            probes, shares = curvatures
            along = ADJOINT_STEP * gaussian.factor.spread(probes).T
            moves += [along, -along]
            weights = np.r_[-2 * shares.sum(), shares, shares] / ADJOINT_STEP**2
            points = gaussian.mean + np.vstack(moves)
            by_mode = by_mode + weights @ self.density.value_and_gradient(hyper, points)[1]
        weights[0] += at_mode
        if by_mode.any():
            # The mode moves by the covariance times the mixed second derivatives.
            pulled = gaussian.factor.pulled(by_mode[:, None])
            length = np.linalg.norm(pulled) + 1e-100
            shift = ADJOINT_STEP * gaussian.factor.spread(pulled / length).T
            moves += [shift, -shift]
            weights = np.r_[weights, np.array([1, -1]) * length / (2 * ADJOINT_STEP)]
        return weights @ self.density.slopes(hyper, gaussian.mean + np.vstack(moves))


def _newton(gaussian: Gaussian, gradient: Array) -> tuple[Array, float]:
    """The step, and the Newton decrement: its squared length in standard deviations."""
    pulled = gaussian.factor.pulled(gradient[:, None])
    return gaussian.factor.spread(pulled)[:, 0], float((pulled**2).sum())


def _line_search(target: Given, point: Array, step: Array, value: float, slope: float) -> float:
    """A length that meets Armijo's condition, or 0. It grows while the density keeps rising."""

    def log_density(length: float) -> float:
        return target.log_density((point + length * step)[None])[0]

    length, reached = 1.0, log_density(1.0)
    if reached > value + 0.6 * slope:
        while length < 1e3 and (further := log_density(2 * length)) > reached:
            length, reached = 2 * length, further
        return length
    for _ in range(40):
        if reached >= value + 0.1 * length * slope:
            return length
        length /= 3
        reached = log_density(length)
    return 0.0


def _upper_half(matrices: Array) -> Array:
    return np.triu(matrices) * (1 - np.eye(matrices.shape[-1]) / 2)
