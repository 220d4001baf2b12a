"""Models whose discrete variables pymc-extras has already summed out."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pmdecide as dec
from tests.evidence.common import as_draws, assert_right, evidence, sampled
from tests.evidence.test_label_switching import SPREAD, data, log_evidence_of, one_labelling
from tests.harness import assert_near

extras = pytest.importorskip("pymc_extras")
N, QUIET = pm.Normal, {"random_seed": 1, "progressbar": False}


def test_mixture_labels():
    with pm.Model() as model:
        z = pm.Categorical("z", pm.Dirichlet("w", np.ones(3)), shape=len(data(3)))
        N("y", N("mu", 0, SPREAD, shape=3)[z], observed=data(3))
    w, mu = one_labelling([0, 0, 0])
    result = evidence(extras.marginalize(model, ["z"]), as_draws(w=w, mu=mu))
    assert_right(result, special.logsumexp(log_evidence_of([0, 0, 0])))


def test_a_switch_point_in_all_three_jobs():
    y, before = np.array([0.2, -0.5, 0.4, 1.8, 2.3, 1.1]), np.tri(6, dtype=bool)
    with pm.Model() as model:
        switch, jump = pm.DiscreteUniform("switch", 0, 5), N("jump", 0, 2)
        N("y", jump * (np.arange(6) > switch), observed=y)
    model, grid = extras.marginalize(model, ["switch"]), np.linspace(-12, 12, 24_001)
    likelihood = stats.norm.pdf(y, grid[:, None, None] * ~before).prod(axis=2).mean(axis=1)
    exact, draws = (
        np.log(np.trapezoid(likelihood * stats.norm.pdf(grid, 0, 2), grid)),
        sampled(model),
    )
    assert_right(evidence(model, draws), exact)
    test = dec.bayes_factor(draws, {"jump": 0}, model=model, **QUIET)
    assert_near(test.log_bf10, test.mcse, exact - stats.norm.logpdf(y).sum(), cap=0.01)
    fit = dec.empirical_bayes("jump", model=model, **QUIET)
    assert fit.log_marginal_likelihood == pytest.approx(np.log(likelihood.max()), abs=1e-4)


def test_a_free_variable_inside_the_sum_needs_the_original_model():
    with pm.Model() as model:
        z = pm.Bernoulli("z", 0.3)
        N("y", N("x", z, 1) + z, 1, observed=1.5)
    draws = sampled(model).drop_vars("z")
    with pytest.raises(dec.ModelError, match=r"'x' is inside a sum.*before marginalize"):
        evidence(extras.marginalize(model, ["z"]), draws)
    assert_right(evidence(model, draws), np.log(stats.norm.pdf(1.5, [0, 2], 2**0.5) @ [0.7, 0.3]))


def test_an_improper_prior_inside_the_sum_is_refused():
    with pm.Model() as model:
        N("y", pm.Flat("x") + pm.Bernoulli("z", 0.3), 1, observed=1.5)
    with pytest.raises(dec.ModelError, match="'x' is improper"):
        evidence(extras.marginalize(model, ["z"]))
