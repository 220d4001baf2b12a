"""Risks depend on the data that might have been seen. Posteriors and decisions do not."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmdecide as dec
from tests.harness import assert_near
from tests.rules.common import assert_risk

LOSS = dec.losses.hypothesis(lambda d: d["p"] <= 0.5, false_rejection=19)


def coin(design):
    """Nine heads and three tails, from twelve tosses or from tossing until the third tail."""
    with pm.Model() as model:
        p = pm.Beta("p", 1, 1)
        if design == "fixed":
            pm.Binomial("heads", 12, p, observed=9)
        else:
            pm.NegativeBinomial("heads", n=3, p=1 - p, observed=9)
    return model


def draws_of(name, distribution):
    values = distribution.rvs((4, 1000), random_state=np.random.default_rng(1))
    return xr.Dataset({name: (("chain", "draw"), values)})


@pytest.mark.parametrize(("design", "p_value"), [("fixed", 0.07300), ("stopped", 0.03271)])
def test_two_stopping_rules_give_two_p_values_but_one_posterior_factor_and_decision(
    design, p_value
):
    posterior = stats.beta(10, 4)
    draws = draws_of("p", posterior)
    with coin(design):
        tail = dec.risk(lambda d: d["heads"] >= 9, lambda d, a: a, at={"p": 0.5})
        mean = dec.rules.bayes(dec.losses.squared("p"), random_seed=2)
        test = dec.rules.bayes(LOSS, random_seed=2)
        # This also checks that the draws are from this model's own posterior.
        factor = dec.bayes_factor(draws, {"p": 0.5}, random_seed=3)
    assert tail.value.item() == pytest.approx(p_value, abs=5e-6)
    assert mean({"heads": 9}).item() == pytest.approx(posterior.mean(), rel=1e-4)
    assert mean.expected_loss({"heads": 9}).item() == pytest.approx(posterior.var(), rel=1e-3)
    assert_near(factor.log_bf10, factor.mcse, special.betaln(10, 4) + 12 * np.log(2), cap=0.01)
    assert posterior.cdf(0.5) < 1 / 20
    assert test({"heads": 9}) == "reject"
    assert factor.decide(false_rejection=1, false_acceptance=1).action == "reject"


def instruments(chosen_by_coin):
    """The precise instrument was used, and read 2."""
    with pm.Model() as model:
        rough = pm.Bernoulli("rough", 0.5, observed=0) if chosen_by_coin else 0
        pm.Normal("x", pm.Normal("theta", 0, 3), 1 + 9 * rough, observed=2.0)
    return model


def test_an_interval_that_ignores_the_instrument_covers_only_on_average():
    rules = {
        "unconditional": lambda d: d["x"] + 16.45 * xr.DataArray([-1, 1], dims="end"),
        "conditional": lambda d: (
            d["x"] + 1.96 * (1 + 9 * d["rough"]) * xr.DataArray([-1, 1], dims="end")
        ),
    }

    def covers(d, a):
        return (a.min("end") < d["theta"]) & (d["theta"] < a.max("end"))

    coverage = dec.risk(
        rules, covers, at={"theta": 0}, draws=200_000, model=instruments(True), random_seed=4
    )
    assert_risk(coverage, 0.95, cap=5e-4)


@pytest.mark.parametrize("chosen_by_coin", [True, False])
def test_only_the_instrument_that_was_used_matters(chosen_by_coin):
    posterior, seen = stats.norm(1.8, np.sqrt(0.9)), {"x": 2.0, "rough": 0}
    draws, loss = draws_of("theta", posterior), dec.losses.squared("theta")
    with instruments(chosen_by_coin):
        rule = dec.rules.bayes(loss, random_seed=5)
        factor = dec.bayes_factor(draws, {"theta": 0}, random_seed=6)
    assert rule(seen).item() == pytest.approx(1.8, rel=1e-4)
    assert rule.expected_loss(seen).item() == pytest.approx(0.9, rel=1e-3)
    exact = stats.norm.logpdf(2, 0, np.sqrt(10)) - stats.norm.logpdf(2)
    # PyMC holds some constants in single precision.
    assert_near(factor.log_bf10, factor.mcse, exact, cap=0.01, known_to=1e-6)
    assert abs(dec.decide(draws, loss).action - rule(seen)) < 4 * posterior.std() / np.sqrt(4000)
    if chosen_by_coin:
        assert rule(seen | {"rough": 1}).item() == pytest.approx(2 * 9 / 109, rel=1e-4)
