"""Maximum marginal likelihood under a prior that may not be normalised.

Its mass is divided out: once, or at every point of the search if that mass changes with the
hyperparameters.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import stdtrit
from scipy.stats import qmc, t

from pmdecide.empirical.approximations import LaplaceLikelihood
from pmdecide.empirical.height import Maximum
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.improper import check_proper
from pmdecide.empirical.joint import Joint
from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.empirical.monte_carlo_search import WORST_ERROR
from pmdecide.empirical.solution import Method, choose_method, solve
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.evidence.prior import log_prior_mass
from pmdecide.inference.budget import minor_share, remaining_share
from pmdecide.inference.weights import log_mean
from pmdecide.model.conditioned import Conditioned
from pmdecide.model.impossible import refuse_impossible_data
from pmdecide.target import Advance, Array

# Of a prior's mass. Sobol's sequence is balanced at a power of two.
SOBOL_POINTS = 4096


def maximise(
    hyperparameters: Hyperparameters,
    start: Array | None,
    rng: np.random.Generator,
    *,
    draws: int,
    target_mcse: float,
    advance: Advance,
) -> Maximum:
    audited, starts = hyperparameters.audited, hyperparameters.starts(start)
    check_proper(hyperparameters, starts[0], hyperparameters.joint.start[None])

    def solved(joint: Joint, mass_error: float) -> Maximum:
        try:
            found = solve(joint, starts, rng, draws=draws, target_mcse=target_mcse, advance=advance)
        except ConvergenceError:
            refuse_impossible_data(audited.space, audited.findings.terms)
            raise
        allowed = remaining_share(target_mcse, mass_error)
        return Maximum(hyperparameters, joint, found, draws, int(rng.integers(2**31)), allowed)

    if not audited.mass_depends_on:
        mass = log_prior_mass(audited, rng, minor_share(target_mcse))
        maximum = solved(hyperparameters.joint, mass.mcse)
        return replace(maximum, log_mass=mass.log_value, mass_error=mass.mcse)

    prior, hyper, near = _prior(hyperparameters), starts[0], None
    basis = np.diag(np.where(prior.logarithmic, 1.0, 0.1 + 0.1 * np.abs(hyper)))
    for _ in range(2):
        if (method := choose_method(prior, hyper, basis, near)) is None:
            raise _unknown_mass(hyperparameters)
        first, second = _masses(method, rng)
        joint = Normalised.of(hyperparameters.joint, first, method.start)
        solution = (maximum := solved(joint, minor_share(target_mcse))).solution
        # A second estimate of the mass shows how much the first one's error matters.
        hyper, basis = solution.inside.hyper, solution.optimum.basis
        near, check = first.at(hyper, method.start), second.at(hyper, method.start)
        shift, gap = second.slope(check, basis) - first.slope(near, basis), check.value - near.value
        if np.abs([*shift, gap]).max() < target_mcse:
            break
        starts = [hyper]
    if not np.abs([*shift, gap]).max() < WORST_ERROR:
        raise _unknown_mass(hyperparameters)
    errors = np.column_stack([solution.errors, basis @ shift])
    return replace(maximum, solution=replace(solution, errors=errors), mass_error=abs(gap))


@dataclass(frozen=True, eq=False)
class ImportanceLikelihood(Likelihood):
    """Importance sampling from a Student t about the mode, on fixed points so that it is smooth."""

    laplace: LaplaceLikelihood
    points: Array
    log_proposal: Array

    @classmethod
    def about(cls, laplace: LaplaceLikelihood, rng: np.random.Generator) -> Self:
        size = len(laplace.joint.start)
        freedom, uniform = 3 + size // 2, qmc.Sobol(size, rng=rng).random(SOBOL_POINTS)
        points = stdtrit(freedom, np.clip(uniform, 1e-12, 1 - 1e-12))
        return cls(laplace.joint, laplace, points, t.logpdf(points, freedom).sum(axis=1))

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        if (gaussian := self.laplace.at(hyper, near).gaussian) is None:
            return Evaluation(hyper, np.nan)
        ratios = self.joint.log_density(hyper, gaussian.points(self.points)) - self.log_proposal
        ratios = np.where(ratios < np.inf, ratios, -np.inf)
        return Evaluation(hyper, log_mean(ratios) + gaussian.log_volume, gaussian)


@dataclass(frozen=True)
class Normalised(Joint):
    """A `Joint` less the log of its prior's mass, which counts as part of its first element.

    Every mass starts from `near`, so it is a function of the hyperparameters alone. The last one is
    kept in `memo`, since one fit asks for it many times.
    """

    mass: Likelihood
    near: Evaluation | None
    memo: dict[bytes, list[Evaluation]] = field(default_factory=dict)

    @classmethod
    def of(cls, joint: Joint, mass: Likelihood, near: Evaluation | None) -> Self:
        return cls(joint.whole, joint.ranges, joint.logarithmic, joint.labels, mass, near)

    def log_density(self, hyper: Array, latent: Array) -> Array:
        return super().log_density(hyper, latent) - self._log_mass(hyper)

    def value_and_gradient(self, hyper: Array, latent: Array) -> tuple[Array, Array]:
        value, gradient = super().value_and_gradient(hyper, latent)
        return value - self._log_mass(hyper), gradient

    def elements(self, hyper: Array, latent: Array) -> Array:
        elements = np.array(super().elements(hyper, latent))
        elements[:, 0] -= self._log_mass(hyper)
        return elements

    def slopes(self, hyper: Array, latent: Array, weights: Array | None = None) -> Array:
        def slope(here: Evaluation) -> Array:
            scale = 0.01 * np.where(self.logarithmic, 1.0, 0.01 + 0.1 * np.abs(here.hyper))
            return self.mass.slope(here, np.diag(scale)) / scale

        share = 1.0 if weights is None else weights[:, :1]
        slopes = np.array([slope(here) for here in self._masses(hyper)])
        return super().slopes(hyper, latent, weights) - share * slopes

    def _log_mass(self, hyper: Array) -> Array:
        values = np.array([here.value for here in self._masses(hyper)])
        return np.where(np.isfinite(values), values, np.nan)

    def _masses(self, hyper: Array) -> list[Evaluation]:
        if (found := self.memo.get(hyper.tobytes())) is None:
            found = [self.mass.at(row, self.near) for row in np.atleast_2d(hyper)]
            self.memo.clear()
            self.memo[hyper.tobytes()] = found
        return found


def _prior(hyperparameters: Hyperparameters) -> Joint:
    """The density whose integral is the part of the prior's mass that has no closed form."""
    audited, names = hyperparameters.audited, hyperparameters.audited.findings.weighted
    target = audited.prior_of([*names, *audited.findings.potentials])
    smooth = [name for name in names if name not in audited.discrete]
    prior = Conditioned(target, audited.layout, hyperparameters.names, audited.start[0], smooth)
    return replace(hyperparameters.joint, whole=prior)


def _masses(method: Method, rng: np.random.Generator) -> tuple[Likelihood, Likelihood]:
    """Two estimates, whose difference shows the error of the first."""
    if method.exact:
        return method.exact, method.finer or method.exact
    assert method.laplace is not None
    first, second = (ImportanceLikelihood.about(method.laplace, rng) for _ in range(2))
    return first, second


def _unknown_mass(hyperparameters: Hyperparameters) -> ModelError:
    audited = hyperparameters.audited
    return ModelError(
        f"The prior of {', '.join(map(repr, audited.findings.weighted))} is not normalised, and "
        f"its mass changes with {', '.join(map(repr, sorted(audited.mass_depends_on)))} in a way "
        "that could not be computed precisely. State the restriction in the distribution, for "
        "example with pm.Truncated or pm.ZeroSumNormal."
    )
