"""Atoms and spikes on less common kinds of variable."""

import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

import pmdecide as dec
from pmdecide.draws import posterior
from tests.hypotheses import common
from tests.hypotheses.common import assert_log_bf10, factor, fit
from tests.models.eight_schools import (
    schools_model,
)
from tests.models.normal_mean import normal_log_bf10

pytestmark = pytest.mark.slow
Y = np.array([1.5, -0.3, 2.2, -2.0])


def joint_log_bf10(covariance):
    return (
        stats.multivariate_normal(cov=np.eye(4) + covariance).logpdf(Y) - stats.norm.logpdf(Y).sum()
    )


def test_a_simplex():
    counts = np.array([12, 5, 3])
    fitted = fit(lambda: pm.Multinomial("y", 20, pm.Dirichlet("p", np.ones(3)), observed=counts))
    exact = -np.log(special.comb(22, 2)) - stats.multinomial.logpmf(counts, 20, [1 / 3] * 3)
    assert_log_bf10(factor(fitted, {"p": 1 / 3}), exact)
    with pytest.raises(dec.InputError, match="add up to exactly 1"):
        factor(fitted, {"p": 0.5})
    marginal = stats.beta.logpdf(0.5, 1, 2) - stats.beta.logpdf(0.5, 13, 10)
    assert_log_bf10(factor(fitted, {"p[0]": 0.5}), marginal)


def test_effects_that_sum_to_zero():
    fitted = fit(lambda: pm.Normal("y", pm.ZeroSumNormal("m", shape=4), observed=Y))
    assert_log_bf10(factor(fitted, {"m": 0}), joint_log_bf10(np.eye(4) - 1 / 4))


def test_a_missing_value():
    fitted = fit(lambda: pm.Normal("y", pm.Normal("m"), observed=np.append(Y, np.nan)))
    result = factor(fitted, {"m": 0})
    assert_log_bf10(result, joint_log_bf10(np.ones((4, 4))))
    assert posterior(result.idata)["y"].shape == (4, 1000, 5)


def test_named_dimensions():
    import pymc.dims as pmd

    def build():
        pmd.Normal("y", pmd.Normal("m", 0, 1, dims="g"), 1, observed=pmd.as_xtensor(Y, dims=("g",)))

    model, draws = fit(build, coords={"g": list("abcd")})
    log_bf10 = normal_log_bf10(Y)
    assert_log_bf10(factor((model, draws), {"m": {"c": 0}}), log_bf10[2])
    result = dec.spike_and_slab(draws, "m", model=model, **common.QUIET)
    assert (
        abs(result.inclusion["m"] - special.expit(log_bf10)) <= 4 * result.mcse["m"] + 1e-6
    ).all()


def test_spikes_inside_a_transformed_support_of_two_dimensions():
    heads = np.array([[5, 9], [14, 18]])
    model, draws = fit(
        lambda: pm.Binomial("y", 20, pm.Beta("p", 1, 1, shape=(2, 2)), observed=heads)
    )
    result = dec.spike_and_slab(draws, "p", spike=0.5, model=model, **common.QUIET)
    exact = special.expit(-np.log(21) - stats.binom.logpmf(heads, 20, 0.5))
    assert (abs(result.inclusion["p"] - exact) <= 4 * result.mcse["p"]).all()
    assert (posterior(result.idata)["p"] == 0.5).any()


def test_draws_of_pymc_go_in_and_arviz_reads_what_comes_out():
    import arviz

    with schools_model(centred=False):
        idata = pm.sample(chains=2, cores=1, target_accept=0.9, **common.QUIET)
        result = dec.bayes_factor(idata, {"tau": 0}, **common.QUIET)
        predicted = pm.sample_posterior_predictive(result.idata, **common.QUIET)
    assert_log_bf10(result, -np.log(1.59538))
    assert arviz.summary(result.idata, var_names=["theta"])["r_hat"].astype(float).max() < 1.02
    assert np.isfinite(predicted["posterior_predictive"]["y"]).all()
