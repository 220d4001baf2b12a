"""The maximum of the marginal likelihood, with all of its normalising constants.

The mass of a prior that is not normalised is divided out: once, or at every point of the search if
it changes with the hyperparameters.

A Monte Carlo likelihood knows only ratios, so its value at the maximum comes from bridge sampling.
So does that of a model with label switching, or with other modes of the latent values.
"""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Self

import numpy as np
from scipy.special import stdtrit
from scipy.stats import qmc, t

from pmdecide.empirical.approximations import LaplaceLikelihood
from pmdecide.empirical.hyperparameters import Hyperparameters, check_proper
from pmdecide.empirical.joint import Joint
from pmdecide.empirical.likelihood import Evaluation, Likelihood
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood
from pmdecide.empirical.monte_carlo_search import WORST_ERROR
from pmdecide.empirical.quadrature import MAX_WIDTH
from pmdecide.empirical.solution import GivenDraws, Method, Solution, choose_method, solve
from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.evidence.marginal import terrain_of
from pmdecide.evidence.prior import log_prior_mass
from pmdecide.inference.budget import Budget, minor_share, remaining_share
from pmdecide.inference.integral import log_integral
from pmdecide.inference.laplace import Given
from pmdecide.inference.modes import Search
from pmdecide.inference.strata import integral_over_modes
from pmdecide.inference.targets import Pinned
from pmdecide.model.audit.audited import Audited
from pmdecide.model.audit.validity import refuse_impossible_data
from pmdecide.model.latent.conditioned import Conditioned
from pmdecide.model.symmetry.folding import Fitted, fitted, pulled_variable
from pmdecide.stats.mcse import mean_error
from pmdecide.stats.weights import log_mean
from pmdecide.streams import stream
from pmdecide.target import Advance, Array

# Of a prior's mass. Sobol's sequence is balanced at a power of two.
SOBOL_POINTS = 4096


@dataclass(frozen=True)
class LogMaximum:
    """The log maximum with all of its constants, its error, and notes on how they were found.

    If the solution's draws miss some modes, `of_all_modes` takes its place for drawing. Where that
    can't be done, `missed_share` is the part of the posterior that they leave out.
    """

    log_value: float
    mcse: float
    notes: tuple[str, ...] = ()
    of_all_modes: Solution | None = None
    missed_share: float = 0.0


@dataclass(frozen=True, eq=False)
class Maximum:
    """A solution of `joint`, whose value may take a bridge and so waits until it is asked for.

    `log_mass` of the prior is still to be divided out. `count` draws go into any bridge.
    """

    hyperparameters: Hyperparameters
    joint: Joint
    solution: Solution
    count: int
    seed: int
    target_mcse: float
    log_mass: float = 0.0
    mass_error: float = 0.0

    def log_maximum(self) -> LogMaximum:
        own = self._integrated(stream(self.seed, "height"))
        error = float(np.hypot(own.mcse, self.mass_error))
        return replace(own, log_value=own.log_value - self.log_mass, mcse=error)

    def _integrated(self, rng: np.random.Generator) -> LogMaximum:
        """By the bridge, unless the integral is exact and has no other modes to miss."""
        hyperparameters, joint, found = self.hyperparameters, self.joint, self.solution
        size, hyper = len(joint.start), found.optimum.hyper
        is_sampled = found.method == "Monte Carlo"
        if not is_sampled and not (found.method == "quadrature" and 1 < size <= MAX_WIDTH):
            return LogMaximum(found.log_value, found.value_error)
        chains = found.draw(self.count, rng)
        latent, free = chains.reshape(-1, size), hyperparameters.conditioned.free
        check_proper(hyperparameters, hyper, latent)
        points = hyperparameters.points(hyper, latent)
        fit = fitted(hyperparameters.audited, points.reshape(*chains.shape[:2], -1))
        whole = Pinned(fit.target, points[0], free) if fit.folds else Given(joint, hyper)
        draws = fit.points[..., free] if fit.folds else chains
        integrate = partial(
            log_integral, whole, draws, rng=rng, target_mcse=self.target_mcse, doubt=fit.doubt
        )
        terrain = terrain_of(hyperparameters.audited, fit).pinned(points[0], free)
        budget, is_exact = Budget(self.target_mcse), not is_sampled and not fit.folds
        if is_exact and not Search(whole, terrain, budget, rng).share_beyond(latent, None):
            return LogMaximum(found.log_value, found.value_error)
        modes = integral_over_modes(whole, integrate, draws, terrain, budget, rng)
        log_value = modes.whole.log_value
        if fit.folds:
            # The audited density lacks any mass that `joint` divides out.
            log_value += joint.log_density(hyper, latent[:1])[0]
            log_value -= hyperparameters.joint.log_density(hyper, latent[:1])[0]
        own = LogMaximum(float(log_value), modes.whole.mcse, (*fit.notes,))
        if not modes.is_missed:
            return own
        everywhere = Pinned(fit.target, points[0], free).filled(modes.whole.points)
        _check_same_slope(hyperparameters.audited, fit, everywhere)
        better = self._drawing_from(fit.restored(everywhere, rng, every=False)[..., free])
        note = "Given the estimates, the other variables have separate modes, and all are counted."
        missed = 0.0 if better else modes.missed_share
        return replace(own, notes=(*own.notes, note), of_all_modes=better, missed_share=missed)

    def _drawing_from(self, latent: Array) -> Solution | None:
        """If weights can carry these draws two standard errors along each direction.

        The draws of a guided solution may be asked for before the bridge, so they can't rest on it.
        """
        optimum = self.solution.optimum
        if self.solution.is_guided or optimum.approach:
            return None
        anchor = Evaluation(optimum.hyper, np.nan)
        given = MonteCarloLikelihood.from_draws(self.joint, None, anchor, latent)
        holds = np.isfinite([given.beside(given.anchor, 2 * move) for move in optimum.basis.T])
        return replace(self.solution, latent=GivenDraws(given)) if holds.all() else None


def _check_same_slope(audited: Audited, fit: Fitted, of_all_modes: Array) -> None:
    """The estimates come from the modes of `fit.points`, so the others must not move them."""
    slopes = [
        fit.target.value_and_gradient(points.reshape(-1, points.shape[2]))[1].reshape(points.shape)
        for points in (fit.points, of_all_modes)
    ]
    own, whole = (each.mean(axis=(0, 1)) for each in slopes)
    if name := pulled_variable(audited, whole - own, np.hypot(*map(mean_error, slopes))):
        raise ModelError(
            "Given the hyperparameters, the other variables have separate modes, whose shares "
            f"change with {name!r}, so it can't be estimated from one of them. Leave it to be "
            "integrated out, or make the model identifiable with an ordered or a tighter prior."
        )


def maximise(
    hyperparameters: Hyperparameters,
    start: Array | None,
    rng: np.random.Generator,
    *,
    draws: int,
    target_mcse: float,
    advance: Advance,
) -> Maximum:
    """`solve`, with the prior's mass divided out. If the prior is normalised, that is all it is."""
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
        shared = {each.name: getattr(joint, each.name) for each in fields(joint)}
        return cls(**shared, mass=mass, near=near)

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
