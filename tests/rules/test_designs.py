"""Ready-made rules follow a `pm.Data` that the grid varies."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pmdecide as dec
from tests.models.conjugate_families import binomial_design

QUIET = {"random_seed": 1, "progressbar": False}
SIZES = np.array([5, 10, 40])


def rejects(truth, action):
    return action == "reject"


def test_the_power_of_a_bayes_factor_over_sample_sizes():
    with pm.Model() as model:
        delta = pm.Deterministic("delta", pm.Bernoulli("H", 0.5) * pm.Normal("slab", 0, 0.5**0.5))
        pm.Normal("mean", delta, pm.Data("n", 60.0) ** -0.5, observed=0.0)
    loss = dec.losses.hypothesis(lambda d: d["delta"] == 0, false_rejection=10, false_acceptance=1)
    n = np.array([30.0, 60, 80])
    rule = dec.rules.bayes(loss, model=model, **QUIET)
    at = {"delta": 0.5, "n": n}
    power = dec.risk(rule, rejects, at=at, model=model, draws=1000, **QUIET)
    critical = np.sqrt((2 * np.log(10) + np.log1p(n / 2)) * (1 + 2 / n))
    exact = stats.norm.sf(critical - n**0.5 / 2) + stats.norm.cdf(-critical - n**0.5 / 2)
    assert (abs(power.value.squeeze() - exact) < 3.5 * power.mcse.squeeze()).all()


def test_a_bayes_rule_follows_the_sample_size_and_the_prior_and_leaves_the_model_alone():
    model, loss = binomial_design(), dec.losses.squared("p")
    rule = dec.rules.bayes(loss, model=model, **QUIET)
    pm.set_data({"heads": 50.0}, model=model)
    assert rule({"x": 4}) == pytest.approx(5 / 12, abs=1e-3)
    found = rule({"x": [4, 30, 4], "n": [5, 40, 10]})
    np.testing.assert_allclose(found, [5 / 7, 31 / 42, 5 / 12], atol=1e-3)
    assert rule({"x": 4, "heads": 3}) == pytest.approx(7 / 14, abs=1e-3)
    variance = rule.expected_loss({"x": 4, "n": 5})
    assert variance == pytest.approx(stats.beta(5, 2).var(), rel=1e-2)
    rules = {"given": rule, "wrapped": lambda data: rule(data)}
    risks = dec.risk(rules, loss, at={"p": 0.3, "n": SIZES}, model=model, **QUIET)
    exact = (SIZES * 0.21 + 0.4**2) / (SIZES + 2) ** 2
    np.testing.assert_allclose(risks.value, [exact, exact], rtol=5e-3)
    assert (model["n"].get_value(), model["heads"].get_value()) == (10, 50)


@pytest.mark.parametrize("own", [{}, {"n": 10}])
def test_a_neyman_pearson_test_keeps_its_size(own):
    model = binomial_design()
    test = dec.rules.neyman_pearson({"p": 0.5, **own}, {"p": 0.8, **own}, model=model, **QUIET)
    size = dec.risk(test, rejects, at={"p": 0.5, "n": SIZES}, model=model, **QUIET)
    np.testing.assert_allclose(size.value, 0.05, rtol=1e-6)


def test_a_minimax_rule_keeps_its_constant_risk():
    model, loss = binomial_design(), dec.losses.squared("p")
    rule = dec.minimax(loss, at={"p": np.linspace(0, 1, 51)}, model=model, **QUIET).rule
    risks = dec.risk(rule, loss, at={"p": 0.5, "n": [4, 10]}, model=model, **QUIET)
    np.testing.assert_allclose(risks.value.squeeze(), 0.25 / (1 + np.sqrt([4, 10])) ** 2, rtol=1e-2)


def test_a_rao_blackwell_rule_follows_the_design():
    with pm.Model() as model:
        p = pm.Beta("p", 1, 1)
        pm.Binomial("x", 4, p, observed=0)
        pm.Binomial("y", pm.Data("n", 4), p, observed=0)
    rule = dec.rules.rao_blackwell(
        lambda d: d["x"] / 4, lambda d: d["x"] + d["y"], model=model, **QUIET
    )
    risks = dec.risk(rule, dec.losses.squared("p"), at={"p": 0.3, "n": [2, 4, 12]}, model=model)
    np.testing.assert_allclose(risks.value.squeeze(), 0.21 / np.array([6, 8, 16]), rtol=1e-6)


def test_a_vector_of_data_is_followed_in_other_processes_too():
    with pm.Model(coords={"row": list("abc")}) as model:
        x = pm.Data("x", np.ones(3), dims="row")
        pm.Normal("y", pm.Normal("b") * x, 1, observed=np.zeros(3), dims="row")
    loss, designs = dec.losses.squared("b"), np.array([[1.0, 1, 1], [-3, 0, 2]])
    rule = dec.rules.bayes(loss, model=model, **QUIET)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        risks = dec.risk(
            rule, loss, at={"x": designs}, model=model, draws=2000, executor=executor, **QUIET
        )
    exact = 1 / (1 + (designs**2).sum(axis=1))
    assert (abs(risks.value.squeeze() - exact) < 3.5 * risks.mcse.squeeze()).all()


def test_too_many_designs_are_refused():
    model, loss = binomial_design(), dec.losses.squared("p")
    rule = dec.rules.bayes(loss, model=model, **QUIET)
    with pytest.raises(dec.LimitError, match="coarser grid"):
        dec.risk(rule, loss, at={"p": 0.5, "n": np.arange(1, 5000)}, model=model)


@pytest.mark.parametrize("sizes", [[10, 40], [40]])
def test_a_design_that_sets_the_number_of_observations_is_refused(sizes):
    with pm.Model() as model:
        shape = (pm.Data("n", 10).astype("int64"),)
        pm.Normal("y", pm.Normal("a"), 1, shape=shape, observed=np.zeros(10))
    loss, at = dec.losses.squared("a"), {"a": 0, "n": sizes}
    with pytest.raises(dec.ModelError, match="shape of 'y' changes"):
        dec.risk(lambda data: data["y"].mean("y_dim_0"), loss, at=at, model=model)


def test_a_design_that_was_set_after_the_rule_was_built_is_not_guessed_at():
    with pm.Model() as model:
        pm.Binomial("x", pm.Data("n", 10), pm.Beta("p", 2, 2), observed=0)
    loss = dec.losses.squared("p")
    rule = dec.rules.bayes(loss, model=model, random_seed=1)
    pm.set_data({"n": 5}, model=model)
    with pytest.raises(dec.InputError, match="'n' has been set since the rule was built"):
        dec.risk(rule, loss, at={"p": 0.3}, model=model)
    followed = dec.risk(rule, loss, at={"p": 0.3, "n": 5}, model=model)
    assert followed.value.item() == pytest.approx((5 * 0.21 + 0.8**2) / 81, rel=0.01)
