"""Bayes rules against conjugate posteriors, and against quadrature where there is none."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from tests.models.conjugate_families import binomial, normal, normal_means, poisson
from tests.models.eight_schools import SCHOOLS_SIGMA, SCHOOLS_Y, schools_model
from tests.rules.common import assert_risk, data

COUNTS = np.array([0, 1, 4, 12])
GAMMA = stats.gamma(COUNTS + 3, scale=1 / 3)


@pytest.mark.parametrize(
    ("loss", "actions", "expected", "tolerance"),
    [
        (dec.losses.squared("rate"), None, GAMMA.mean(), 1e-4),
        (lambda d, a: (d["rate"] - a) ** 2, dec.Continuous(0, None), GAMMA.mean(), 1e-4),
        (dec.losses.squared("rate", weight=lambda d: 1 / d["rate"]), None, (COUNTS + 2) / 3, 1e-4),
        (dec.losses.absolute("rate"), None, GAMMA.median(), 0.02),
        (dec.losses.pinball("rate", 0.9), None, GAMMA.ppf(0.9), 0.02),
        (dec.losses.linex("rate", 1.0), None, (COUNTS + 3) * np.log(4 / 3), 1e-4),
        (dec.losses.interval("rate", 0.8), None, GAMMA.ppf([[0.1], [0.9]]).T, 0.02),
        (lambda d, a: (d["rate"] - a) ** 2, dec.Integer(0, 9), GAMMA.mean().round(), 0),
        (dec.losses.squared("rate"), dec.Continuous(0, 2), GAMMA.mean().clip(0, 2), 1e-4),
    ],
)
def test_the_bayes_estimators_of_a_poisson_rate(loss, actions, expected, tolerance):
    rule = dec.rules.bayes(loss, actions, model=poisson(), random_seed=1)
    np.testing.assert_allclose(rule(data(x=COUNTS)), expected, rtol=tolerance)


def test_the_likeliest_window():
    rule = dec.rules.bayes(dec.losses.zero_one("rate", 0.3), model=poisson(), random_seed=1)
    centres = np.vstack([rule(data(x=COUNTS)), np.linspace(np.zeros(4), 8, 8001)])
    held = GAMMA.cdf(centres + 0.3) - GAMMA.cdf(centres - 0.3)
    np.testing.assert_allclose(held[0], held.max(axis=0), rtol=0.005)


def test_it_has_the_least_bayes_risk_which_is_the_average_posterior_expected_loss():
    loss = dec.losses.squared("p")
    with binomial():
        bayes = dec.rules.bayes(loss, random_seed=2)
        others = {f"+{k}": lambda d, k=k: (d["x"] + k) / (10 + 2 * k) for k in (0, 0.5, 1.6, 3)}
        result = dec.bayes_risk({"Bayes": bayes, **others}, loss, random_seed=3)
    assert result.best == ("Bayes",)
    # Under a uniform prior every count is as likely as any other.
    average = float(bayes.expected_loss(data(x=np.arange(11))).mean())
    assert average == pytest.approx(0.013889, abs=1e-6)
    assert_risk(result, average, cap=1e-4, rule="Bayes")
    assert "Bayes: posterior" in repr(result)


def test_normal_means_have_the_posterior_variance_as_their_bayes_risk():
    loss, x = dec.losses.squared("theta"), np.array([[0.3, -2.0, 9.0], [1.0, 1.0, 0.0]])
    with normal_means(3, 2.0):
        rule = dec.rules.bayes(loss, random_seed=4)
        result = dec.bayes_risk(rule, loss, draws=2000, random_seed=5)
    np.testing.assert_allclose(rule({"x": x}), 0.8 * x, atol=0.02)
    assert_risk(result, 3 * 4 / 5, cap=0.05)


def test_data_far_out_in_the_prior_and_far_sharper_than_it():
    with pm.Model():
        pm.Normal("x", pm.Normal("theta", 0, 100), 0.001, observed=0.0)
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=6)
    x = np.array([-3.0, 250.0, 2000.0])
    np.testing.assert_allclose(rule(data(x=x)), x, atol=1e-5)


def test_a_test_rejects_below_the_ratio_of_its_costs():
    loss = dec.losses.hypothesis(lambda d: d["theta"] <= 0, false_rejection=19)
    rule = dec.rules.bayes(loss, model=normal(1000.0), random_seed=7)
    assert list(rule(data(x=[1.62, 1.67])).values) == ["accept", "reject"]


def test_named_actions_and_a_loss_that_takes_one_at_a_time():
    def loss(d, action):
        return 0.4 - d["p"] if action == "launch" else 0.0

    rule = dec.rules.bayes(loss, ["wait", "launch"], model=binomial(), random_seed=8)
    assert list(rule(data(x=[0, 3, 4, 10])).values) == ["wait", "wait", "launch", "launch"]


def test_a_posterior_with_two_modes():
    with pm.Model():
        pm.Normal("x", pm.Normal("theta", 0.3, 1) ** 2, 0.2, observed=0.0)
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=9)
    x, theta = np.array([0.0, 1.0, 3.0]), np.linspace(-6, 6, 20_001)[:, None]
    weights = stats.norm.pdf(theta, 0.3) * stats.norm.pdf(x, theta**2, 0.2)
    mean = (weights * theta).sum(0) / weights.sum(0)
    spread = np.sqrt((weights * (theta - mean) ** 2).sum(0) / weights.sum(0))
    np.testing.assert_array_less(abs(rule(data(x=x)) - mean), 0.06 * spread)


def test_a_spike_and_slab_prior():
    with pm.Model():
        theta = pm.Deterministic("theta", pm.Bernoulli("on", 0.5) * pm.Normal("slab", 0, 2))
        pm.Normal("x", theta, observed=0.0)
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=10)
    x = np.array([0.5, 2.0, 4.0])
    slab, spike = stats.norm.pdf(x, 0, np.sqrt(5)), stats.norm.pdf(x)
    np.testing.assert_allclose(rule(data(x=x)), slab / (slab + spike) * 0.8 * x, atol=0.05)


@pytest.mark.parametrize("centred", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_eight_schools(centred):
    y, sigma = SCHOOLS_Y, SCHOOLS_SIGMA
    with schools_model(centred):
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=11)
    mu, tau = np.linspace(-25, 30, 221)[:, None, None], np.linspace(0.05, 79.95, 800)[:, None]
    weights = stats.norm.pdf(y, mu, np.hypot(tau, sigma)).prod(-1, keepdims=True)
    weights = weights * stats.norm.pdf(mu, 0, 5) * stats.halfcauchy.pdf(tau, scale=5)
    means = (weights * (mu + (y - mu) * tau**2 / (tau**2 + sigma**2))).sum((0, 1)) / weights.sum()
    found = rule(xr.Dataset({"y": ("school", y[::-1])}, {"school": list("HGFEDCBA")}))
    np.testing.assert_allclose(found.sel(school=list("ABCDEFGH")), means, atol=0.1)
    # Schools this far apart leave nothing to pool, and a thin curved ridge for a posterior.
    np.testing.assert_allclose(rule({"y": 1e4 * y}), 1e4 * y, atol=0.5)
    assert rule.checks[0].passed


def test_a_mean_and_a_spread_that_the_data_pin_down():
    with pm.Model():
        pm.Normal("x", pm.Normal("theta", 0, 10), pm.HalfNormal("sd", 3), observed=np.zeros(50))
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=14)
    rng = np.random.default_rng(15)
    x = rng.normal(rng.normal(0, 10, (300, 1)), np.geomspace(1e-3, 0.3, 300)[:, None], (300, 50))
    np.testing.assert_array_less(abs(rule({"x": x}) - x.mean(1)), 0.05 * x.std(1) / np.sqrt(50))


def test_counts_so_large_that_newtons_first_steps_overshoot():
    with pm.Model():
        pm.Poisson("x", pm.math.exp(pm.Normal("theta", 0, 5)), observed=0)
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=16)
    x = np.geomspace(1e3, 1e9, 200).astype(int)
    np.testing.assert_array_less(abs(rule(data(x=x)) - np.log(x)), 0.05 / np.sqrt(x))


def test_a_discrete_prior_is_summed_exactly():
    with pm.Model():
        pm.Normal("x", pm.Poisson("theta", 6), observed=0.0)
        rule = dec.rules.bayes(dec.losses.squared("theta"), random_seed=17)
    x, theta = np.array([-2.0, 3.4, 15.0]), np.arange(60)[:, None]
    weights = stats.poisson.pmf(theta, 6) * stats.norm.pdf(x, theta)
    np.testing.assert_allclose(rule(data(x=x)), (weights * theta).sum(0) / weights.sum(0), 1e-6)
    assert "an exact sum" in rule.checks[0].detail


def test_its_own_check_catches_a_sampler_that_is_not_the_density():
    with pm.Model():
        pm.CustomDist(
            "x",
            pm.Normal("theta", 0, 3),
            logp=lambda x, theta: pm.logp(pm.Normal.dist(theta, 1), x),
            random=lambda theta, rng, size: rng.normal(theta, 2, size),
            observed=0.0,
        )
        with pytest.raises(dec.ConvergenceError, match="its own check"):
            dec.rules.bayes(dec.losses.squared("theta"), random_seed=12)


def test_impossible_data_are_refused():
    rule = dec.rules.bayes(dec.losses.squared("p"), model=binomial(), random_seed=13)
    with pytest.raises(dec.ConvergenceError, match="x = 11"):
        rule(data(x=[3, 11]))


def test_the_expected_loss_is_precise_where_the_action_is_clear():
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("iq", 100, 15), 10, observed=115.0)

    def loss(truth, action):
        return np.maximum((truth["iq"] - 110) * (1 if action == "average" else -1), 0)

    rule = dec.rules.bayes(loss, ["average", "high"], model=model, random_seed=1)
    x, sd = np.array([90.0, 115, 130]), (900 / 13) ** 0.5
    z = abs(100 + 9 / 13 * (x - 100) - 110) / sd
    exact = sd * (stats.norm.pdf(z) - z * stats.norm.sf(z))
    assert rule.expected_loss({"x": x}).values == pytest.approx(exact, rel=1e-3)
