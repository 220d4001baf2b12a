"""The likelihoods' values and gradients, against slow twins."""

import numpy as np
import pymc as pm
import pytest

from pmdecide.empirical.approximations import LaplaceLikelihood
from pmdecide.empirical.chains import LatentChains
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.joint import IndependentGroups
from pmdecide.empirical.monte_carlo import MonteCarloLikelihood
from pmdecide.empirical.normalising import ImportanceLikelihood
from pmdecide.empirical.quadrature import QuadratureLikelihood, Rule
from pmdecide.empirical.solution import choose_method
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.colouring import find_pattern
from pmdecide.inference.laplace import Given, Laplace
from pmdecide.model.audit.audited import audit
from pmdecide.stats.mcse import mean_error
from tests.harness import assert_near
from tests.models.block_arrows import counts_in_groups

HYPER = np.array([0.3, 0.8, -0.1])


def likelihoods(widest, border):
    """Laplace's, Monte Carlo's and, where it applies, that by quadrature."""
    rng = np.random.default_rng(widest)
    joint = counts_in_groups(rng, widest, border)
    probe = joint.start, np.ones(len(joint.start))
    pattern = find_pattern(Given(joint, HYPER), *probe)
    assert len(pattern.border) == border
    groups = IndependentGroups.probed(joint, pattern, HYPER, *probe)
    assert (groups is None) == (border > 0)
    laplace = LaplaceLikelihood(joint, Laplace(joint, pattern, tolerance=1e-18), groups)
    anchor = laplace.at(HYPER + 0.05)
    sampled = MonteCarloLikelihood.from_draws(joint, laplace, anchor, laplace.draw(anchor, 31, rng))
    if widest > 1:
        return laplace, sampled
    return laplace, sampled, QuadratureLikelihood(joint, laplace, groups, Rule.at_level(3, 1))


@pytest.mark.parametrize("width", [1, 2, 3])
def test_rules_integrate_a_shifted_normal(width):
    rule = Rule.at_level(2, width)
    log_densities = -((rule.nodes - 0.4) ** 2).sum(axis=1) / 2 - width * np.log(2 * np.pi) / 2
    assert np.exp(log_densities + rule.log_weights).sum() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("widest", "border"), [(1, 0), (4, 0), (3, 3)])
def test_gradients_are_those_of_the_values(widest, border):
    for likelihood in likelihoods(widest, border):
        here = likelihood.at(HYPER)
        rises = np.array([np.subtract(*likelihood.beside(here, m)) for m in 1e-3 * np.eye(3)])
        np.testing.assert_allclose(likelihood.gradient(here), rises / 2e-3, atol=2e-3)


@pytest.mark.parametrize(("widest", "border"), [(1, 0), (4, 0), (3, 3)])
def test_scores_by_gradients_are_those_by_differences(widest, border, monkeypatch):
    monkeypatch.setattr(MonteCarloLikelihood, "difference", 1e-3)
    sampled = likelihoods(widest, border)[1]
    by_gradients = sampled.scores(0.1 * np.eye(3))
    sampled.joint.slope_cost = np.inf
    np.testing.assert_allclose(by_gradients, sampled.scores(0.1 * np.eye(3)), atol=1e-3)


def test_the_control_variate_cuts_the_noise_and_keeps_the_mean():
    laplace, _, quadrature = likelihoods(1, 0)
    here = quadrature.at(HYPER)
    draws = quadrature.draw(here, 4000, np.random.default_rng(0))
    sampled = MonteCarloLikelihood.from_draws(laplace.joint, laplace, laplace.at(HYPER), draws)
    basis = 0.1 * np.eye(3)
    plain = sampled.scores(basis)
    scores = sampled.controlled(plain, basis)
    assert scores.var(axis=0).sum() < 0.8 * plain.var(axis=0).sum()
    exact = quadrature.slope(here, basis)
    assert_near(scores.mean(axis=0), mean_error(scores[None]), exact, cap=0.002)


def test_steps_with_an_old_hessian_do_not_run_out_into_a_heavy_tail():
    """Stochastic volatility, whose start is far too wide for the data."""
    rng = np.random.default_rng(0)
    y = 0.01 * np.exp(rng.normal(0, 0.05, 250).cumsum()) * rng.standard_t(6, 250)
    with pm.Model() as model:
        moves = pm.Exponential("step", 10) * pm.Normal("z", shape=250)
        scale = pm.math.exp(pm.Normal("first", 0, 100) + moves.cumsum())
        pm.StudentT("y", nu=pm.Exponential("nu", 0.1), sigma=scale, observed=y)
    hyperparameters = Hyperparameters(audit(model, without={"step"}), ["step"], None)
    joint, (hyper,) = hyperparameters.joint, hyperparameters.starts(None)
    with np.errstate(all="ignore"):
        mode = choose_method(joint, hyper).start.gaussian.mean
    assert np.abs(joint.value_and_gradient(hyper, mode[None])[1]).max() < 1e-3


def test_the_cheap_likelihood_of_one_point_holds_for_many_latent_values():
    """Otherwise each draw of the hyperparameters pays for all the draws, or gets no weight."""
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        level = pm.Normal("level", 1, pm.HalfNormal("scale"), shape=40)
        pm.Poisson("y", pm.math.exp(level), observed=rng.poisson(np.exp(rng.normal(1, 1, 40))))
    joint = Hyperparameters(audit(model, without={"scale"}), ["scale"], None).joint
    method, hyper = choose_method(joint, np.zeros(1)), np.array([0.4])
    exact = QuadratureLikelihood(joint, method.laplace, method.laplace.groups, Rule.at_level(4, 1))
    anchor = exact.at(np.zeros(1))
    draws = exact.draw(anchor, 1000, rng)
    sampled = MonteCarloLikelihood.from_draws(joint, method.laplace, method.start, draws)
    values = [sampled.for_one_point(rng).at(hyper).value for _ in range(20)]
    assert np.mean(values) == pytest.approx(exact.at(hyper).value - anchor.value, abs=0.1)


def test_importance_sampling_agrees_with_quadrature():
    laplace, _, quadrature = likelihoods(1, 0)
    sampled = ImportanceLikelihood.about(laplace, np.random.default_rng(0))
    assert sampled.at(HYPER).value == pytest.approx(quadrature.at(HYPER).value, abs=0.01)


def test_a_value_does_not_depend_on_earlier_calls():
    for likelihood in likelihoods(1, 0):
        first = likelihood.at(HYPER)
        likelihood.gradient(likelihood.at(HYPER + 0.1, first))
        assert likelihood.at(HYPER).value == first.value


def test_groups_have_their_own_slopes_with_discrete_variables_summed_out():
    with pm.Model() as model:
        share, scale = pm.Beta("share", 1, 1), pm.HalfNormal("scale")
        first = pm.Bernoulli("first", share, shape=3)
        second = pm.Bernoulli("second", share * (0.5 + first / 2))
        pm.Normal("y", second * pm.Normal("z", 0, scale, shape=3), scale, observed=[0.2, 3, -1])
    names, rng = ["share", "scale"], np.random.default_rng(0)
    joint = Hyperparameters(audit(model, without=set(names)), names, None).joint
    hyper, latent = rng.normal(size=2), rng.normal(size=(5, 3))
    weights = rng.random(joint.elements(hyper, latent).shape)
    moves = 1e-5 * np.eye(2)
    rises = [joint.elements(hyper + m, latent) - joint.elements(hyper - m, latent) for m in moves]
    expected = (weights * rises).sum(axis=2).T / 2e-5
    np.testing.assert_allclose(joint.slopes(hyper, latent, weights), expected, rtol=1e-6)


def test_chains_learn_a_correlation_that_their_approximation_misses(monkeypatch):
    monkeypatch.setattr("pmdecide.empirical.chains.sample", None)
    with pm.Model() as model:
        x = pm.Normal("x", 0, pm.HalfNormal("scale"), shape=30)
        pm.Normal("y", x - x.mean(), 0.2, observed=np.zeros(30))
    joint = Hyperparameters(audit(model, without={"scale"}), ["scale"], None).joint
    independent = Gaussian.independent(np.zeros(30), np.full(30, 26**-0.5))
    chains = LatentChains(joint, np.random.default_rng(0))
    squares = chains.draw(np.zeros(1), independent, 4000).mean(axis=2) ** 2
    assert chains.correction
    assert_near(squares.mean(), mean_error(squares), 1 / 30, cap=0.003)
