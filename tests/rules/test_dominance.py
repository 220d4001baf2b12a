"""Dominance among given rules, and their minimax mixture."""

import numpy as np
import pytest
import xarray as xr
from scipy import optimize

import pmdecide as dec
from tests.harness import assert_near
from tests.models.conjugate_families import binomial, normal
from tests.rules.common import assert_risk, data

SQUARED = dec.losses.squared("theta")


def with_risks(**curves):
    """Constant rules whose exact risks at p = 0 and 1 are given."""
    rules = {name: lambda d, name=name: name for name in curves}

    def loss(d, name):
        return curves[name][0] * (1 - d["p"]) + curves[name][1] * d["p"]

    return dec.risk(rules, loss, at={"p": [0.0, 1.0]}, model=binomial(1))


def test_dominance_by_a_rule_and_by_a_mixture():
    found = with_risks(a=(0, 4), b=(4, 0), middle=(2.5, 2.5), worse=(0, 5), twin=(4, 0)).dominance()
    assert found.dominated.values.tolist() == [False, False, True, True, False]
    assert found.dominated_by["worse"] == {"a": 1}
    weights = found.dominated_by["middle"]
    assert 0.375 - 1e-6 <= weights["a"] <= 0.625 + 1e-6
    assert sum(weights.values()) == pytest.approx(1)
    assert found.verdict("a") == "not dominated among these rules on this grid"
    assert "admissible" not in repr(found)
    with pytest.raises(dec.InputError, match="There is no rule 'Worse'"):
        found.verdict("Worse")


def test_a_minimax_mixture_can_be_called_on_a_dict():
    rules = {"x": lambda data: data["x"], "far": lambda data: data["x"] + 9}
    found = dec.risk(rules, dec.losses.squared("p"), at={"p": [0.2, 0.7]}, model=binomial(1))
    assert found.minimax().rule({"x": 1}) == 1


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_each_undominated_rule_is_bayes_for_its_prior_in_any_units(unit):
    curves = {"a": (0, 4), "b": (4, 0), "c": (1, 1.5), "on the edge": (0.5, 2.75)}
    result = with_risks(**{name: unit * np.array(curve) for name, curve in curves.items()})
    found = result.dominance()
    assert set(found.prior) == set(curves)
    for name, prior in found.prior.items():
        bayes_risks = (result.value * prior).sum("p")
        assert float(prior.sum()) == pytest.approx(1)
        assert bayes_risks.sel(rule=name) <= bayes_risks.min() + 1e-7 * unit


def test_a_bayes_rule_that_is_not_unique_can_be_dominated():
    """Both are Bayes for the prior on p = 0, under a convex loss."""
    rules = {"good": lambda d: d["x"], "careless": lambda d: d["x"] / 2}
    result = dec.risk(rules, dec.losses.squared("p"), at={"p": [0.0, 1.0]}, model=binomial(1))
    assert not result.value.sel(p=0).any()
    assert result.dominance().dominated_by == {"careless": {"good": 1}}


@pytest.mark.slow
def test_noise_alone_never_makes_a_rule_dominated():
    rules = {
        "up": lambda d: d["x"] + 0.3,
        "down": lambda d: d["x"] - 0.3,
        "coin": lambda d, rng: d["x"] + rng.choice([-0.3, 0.3], d.sizes["draw"]),
    }
    for seed in range(8):
        at = {"theta": np.linspace(-1, 1, 1 + 5 * seed)}
        result = dec.risk(rules, SQUARED, at=at, model=normal(), draws=500, random_seed=seed)
        assert not result.dominance().dominated.any()


def test_simulated_curves_that_cross_and_one_that_lies_above():
    rules = {f"{c} x": lambda d, c=c: c * d["x"] for c in (0.5, 1.0, 1.2)}
    at = {"theta": np.linspace(-3, 3, 25)}
    found = dec.risk(rules, SQUARED, at=at, model=normal(), random_seed=1).dominance()
    assert found.dominated_by == {"1.2 x": {"1.0 x": 1}}
    assert abs(found.prior["0.5 x"].idxmax()) < 1


def test_the_minimax_mixture_and_its_prior():
    result = with_risks(a=(0, 6), b=(3, 0), c=(2.5, 2.5)).minimax()
    np.testing.assert_allclose(result.weights, [1 / 3, 2 / 3, 0], atol=1e-9)
    np.testing.assert_allclose(result.prior, [2 / 3, 1 / 3])
    np.testing.assert_allclose([result.lower_bound, result.value, result.upper_bound], 2)
    taken = result.rule(data(x=np.zeros(9000)), rng=0)
    assert abs(float((taken == "a").mean()) - 1 / 3) < 4 * np.sqrt(2 / 9 / 9000)


def test_of_two_minimax_rules_the_dominated_one_is_not_chosen():
    for curves in ({"good": (3, 1), "bad": (3, 2)}, {"bad": (3, 2), "good": (3, 1)}):
        assert with_risks(**curves).minimax().weights.sel(rule="good") == 1


def test_minimax_regret_can_choose_another_rule():
    risks = with_risks(safe=(10, 9), bold=(11, 0))
    assert risks.minimax().weights.values.tolist() == [1, 0]
    regret = risks.minimax(regret=True)
    np.testing.assert_allclose(regret.weights, [0.1, 0.9])
    assert regret.value == pytest.approx(0.9)


def test_simulated_bounds_hold_and_the_mixture_is_a_rule():
    rules = {"zero": lambda d: xr.zeros_like(d["x"]), "shifted": lambda d: 1 + d["x"] / 2}
    theta = np.linspace(0, 2, 9)
    curves = np.array([theta**2, 0.25 + (1 - theta / 2) ** 2])
    truth = optimize.minimize_scalar(
        lambda w: ([w, 1 - w] @ curves).max(), bounds=(0, 1), method="bounded"
    ).fun
    options = {"at": {"theta": theta}, "model": normal()}
    result = dec.risk(rules, SQUARED, random_seed=2, **options).minimax()
    assert result.lower_bound < truth < result.upper_bound < result.lower_bound + 0.1
    assert_near(result.value, result.mcse, truth, cap=0.015)
    again = dec.risk(result.rule, SQUARED, random_seed=3, **options)
    assert_risk(again, result.weights.values @ curves, cap=0.02)
