"""The maximum of an audited model's marginal likelihood, with its prior's mass divided out."""

from dataclasses import replace

import numpy as np

from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.log_value import with_log_value
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.mass import Normalised, Weighted
from pmdecide.empirical.marginal.methods import Method, choose
from pmdecide.empirical.marginal.peak import off_boundary
from pmdecide.empirical.marginal.sampled import WORST_ERROR
from pmdecide.empirical.marginal.solution import Solution, solve
from pmdecide.empirical.marginal.support import Within
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.errors import ModelError
from pmdecide.evidence.prior import log_prior_mass
from pmdecide.model.conditioned import Conditioned
from pmdecide.numerics.target import Advance, Array


def maximise(
    hyperparameters: Hyperparameters,
    start: Array | None,
    rng: np.random.Generator,
    *,
    draws: int,
    target_mcse: float,
    advance: Advance,
) -> Solution:
    """The solution's `log_value` has all constants."""
    audited, starts = hyperparameters.audited, hyperparameters.starts(start)

    def solved(joint: Joint) -> Solution:
        found = solve(joint, starts, rng, draws=draws, target_mcse=target_mcse, advance=advance)
        advance("integrating", 0.62)
        return with_log_value(hyperparameters, joint, found, rng, 0.9 * target_mcse)

    if not audited.mass_depends_on:
        mass, solution = (
            log_prior_mass(audited, rng, 0.4 * target_mcse),
            solved(hyperparameters.joint),
        )
        error = float(np.hypot(solution.value_error, mass.mcse))
        return replace(solution, log_value=solution.log_value - mass.log_value, value_error=error)

    prior, method, hyper = _prior(hyperparameters), None, starts[0]
    basis = np.diag(np.where(prior.logarithmic, 1.0, 0.1 + 0.1 * np.abs(hyper)))
    for _ in range(2):
        method = choose(prior, hyper, basis, method)
        first, second = _masses(hyperparameters, method, rng)
        solution = solved(Normalised(hyperparameters.joint, first))
        # A second estimate of the mass shows how much the first one's error matters.
        hyper, basis = off_boundary(solution.surface, solution.peak), solution.peak.basis
        shift = second.slope(hyper, basis) - first.slope(hyper, basis)
        gap = second.value(hyper) - first.value(hyper)
        if np.abs([*shift, gap]).max() < target_mcse:
            break
        starts = [hyper]
    if not np.abs([*shift, gap]).max() < WORST_ERROR:
        raise _unknown_mass(hyperparameters)
    errors = np.column_stack([solution.errors, basis @ shift])
    return replace(solution, errors=errors, value_error=float(np.hypot(solution.value_error, gap)))


def _prior(hyperparameters: Hyperparameters) -> Joint:
    """The density whose integral is the part of the prior's mass that has no closed form."""
    audited, names = hyperparameters.audited, hyperparameters.audited.findings.weighted
    target = audited.prior_of([*names, *audited.findings.potentials])
    smooth = [name for name in names if name not in audited.discrete]
    prior = Conditioned(target, audited.layout, hyperparameters.names, audited.start[0], smooth)
    prior.logarithmic = hyperparameters.conditioned.logarithmic
    return Within(prior, hyperparameters.ranges)


def _masses(
    hyperparameters: Hyperparameters, method: Method | None, rng: np.random.Generator
) -> tuple[Surface, Surface]:
    if method and method.exact:
        return method.exact, method.finer or method.exact
    if method and method.laplace:
        return Weighted(method.laplace, rng), Weighted(method.laplace, rng)
    raise _unknown_mass(hyperparameters)


def _unknown_mass(hyperparameters: Hyperparameters) -> ModelError:
    audited = hyperparameters.audited
    return ModelError(
        f"The prior of {', '.join(map(repr, audited.findings.weighted))} is not normalised, and "
        f"its mass changes with {', '.join(map(repr, sorted(audited.mass_depends_on)))} in a way "
        "that could not be computed precisely. State the restriction in the distribution, for "
        "example with pm.Truncated or pm.ZeroSumNormal."
    )
