"""Missing values of a distribution that PyMC can't split give what the complete rows give."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmdecide as dec
from tests.evidence.common import as_draws
from tests.harness import assert_near

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
QUIET = {"random_seed": 1, "progressbar": False}


def test_an_atom_on_the_parent_of_a_partly_missing_vector():
    y, rng = np.array([[0.9, 1.4], [0.2, np.nan], [1.1, 0.6]]), np.random.default_rng(0)
    with pm.Model() as model:
        pm.MvNormal("y", pm.Normal("mu") * np.ones(2), np.eye(2), observed=y)
    posterior = stats.norm(np.nansum(y) / 6, 6**-0.5)
    mu = posterior.rvs((4, 500), rng)
    draws = as_draws(mu=mu, y_unobserved=rng.normal(mu[..., None]))
    found = dec.bayes_factor(draws, {"mu": 0}, model=model, **QUIET)
    assert_near(found.log_bf10, found.mcse, stats.norm.logpdf(0) - posterior.logpdf(0), cap=0.01)
    with pytest.raises(dec.ModelError, match="Leave the incomplete rows out"):
        found.sequential("y_dim_0")


def test_an_empirical_prior_under_mixed_noise_with_a_missing_value():
    def height(x):
        with pm.Model():
            effect = pm.Normal("effect", shape=len(x))
            pm.NormalMixture("x", [0.7, 0.3], effect[:, None] * np.ones(2), [1, 2], observed=x)
            return dec.empirical_prior("effect", family="point_normal").log_marginal_likelihood

    x = np.random.default_rng(0).normal(0, 3, 40)
    assert height(np.insert(x, 3, np.nan)) == pytest.approx(height(x), abs=1e-4)


def test_a_bayes_rule_under_mixed_noise_with_a_missing_value():
    with pm.Model() as model:
        means = pm.Normal("mu") * np.ones(2)
        pm.NormalMixture("y", [0.7, 0.3], means, [1, 2], observed=[0.9, np.nan, 1.6])
    rule = dec.rules.bayes(dec.losses.squared("mu"), model=model, **QUIET)
    mu, y = np.linspace(-8, 8, 1601), np.array([[0.5], [2.0]])
    likelihood = (0.7 * stats.norm.pdf(y, mu) + 0.3 * stats.norm.pdf(y, mu, 2)).prod(axis=0)
    exact = np.average(mu, weights=likelihood * stats.norm.pdf(mu))
    assert float(rule({"y_observed": y[:, 0]})) == pytest.approx(exact, abs=1e-3)
