"""Risks against closed forms, by summation and by simulation."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from tests.models.conjugate_families import binomial, normal, normal_means, normal_sample, poisson
from tests.rules.common import assert_risk

P = np.linspace(0, 1, 11)
PROPORTIONS = {
    "x/n": lambda d: d["x"] / 10,
    "minimax": lambda d: (d["x"] + np.sqrt(10) / 2) / (10 + np.sqrt(10)),
    "Laplace": lambda d: (d["x"] + 1) / 12,
}
SQUARED_P, SQUARED = dec.losses.squared("p"), dec.losses.squared("theta")


@pytest.mark.parametrize("loss", [SQUARED_P, lambda d, a: (d["p"] - a) ** 2])
def test_binomial_risks_are_summed_exactly(loss):
    result = dec.risk(PROPORTIONS, loss, at={"p": P}, model=binomial())
    assert result.value.dims == ("rule", "p")
    np.testing.assert_allclose(result.value.sel(rule="x/n"), P * (1 - P) / 10, atol=1e-12)
    np.testing.assert_allclose(result.value.sel(rule="minimax"), 0.014430, atol=5e-7)
    assert float(result.value.sel(rule="x/n").max()) == pytest.approx(0.025)
    assert not result.mcse.any()


def test_simulation_agrees_with_the_sum():
    options = {"at": {"p": P}, "model": binomial()}
    exact = dec.risk(PROPORTIONS, SQUARED_P, **options)
    simulated = dec.risk(PROPORTIONS, SQUARED_P, method="simulate", random_seed=1, **options)
    assert_risk(simulated, exact.value.values, cap=4e-4)


def test_an_unbounded_count_is_summed_too():
    rates = np.array([0.01, 3, 400])
    result = dec.risk(
        lambda d: d["x"], dec.losses.squared("rate"), at={"rate": rates}, model=poisson()
    )
    np.testing.assert_allclose(result.value[0], rates, rtol=1e-8)
    assert not result.mcse.any()


def test_bayes_risks_under_a_uniform_prior():
    result = dec.bayes_risk(PROPORTIONS, SQUARED_P, model=binomial(), random_seed=2)
    assert_risk(result, [0.016667, 0.014430, 0.013889], cap=1e-4)
    assert result.best == ("Laplace",)


def test_errors_of_risks_and_of_their_differences_are_calibrated():
    rules = {"x": lambda d: d["x"], "0.9 x": lambda d: 0.9 * d["x"]}
    theta = np.linspace(-2, 2, 400)
    result = dec.risk(
        rules, SQUARED, at={"theta": theta}, model=normal(), draws=2000, random_seed=3
    )
    gap = result.difference("0.9 x", "x")
    for z in (
        (result.value.sel(rule="x") - 1) / result.mcse.sel(rule="x"),
        (gap["value"] - (0.81 + 0.01 * theta**2 - 1)) / gap["mcse"],
    ):
        assert abs(z.mean()) < 4 / np.sqrt(400)
        assert abs(z.std() - 1) < 4 / np.sqrt(800)
    # The same data for both rules is what makes their difference sharper than either.
    assert (gap["mcse"] < result.mcse.min("rule")).all()
    paired = np.sqrt((2 * 0.19**2 + (0.18 * theta) ** 2) / 2000)
    assert float((gap["mcse"] / paired).median()) == pytest.approx(1, abs=0.03)


def test_size_and_power_of_a_t_test_on_a_crossed_grid():
    with pm.Model(coords={"obs": range(8)}) as model:
        pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sd"), observed=np.zeros(8), dims="obs")

    def t_test(d):
        return d["y"].mean("obs") / d["y"].std("obs", ddof=1) * np.sqrt(8) > stats.t.isf(0.05, 7)

    mu, sd = np.array([0, 0.5, 1]), np.array([1.0, 2.0])
    power = dec.risk(t_test, lambda d, a: a, at={"mu": mu, "sd": sd}, model=model, random_seed=4)
    assert power.value.dims == ("rule", "mu", "sd")
    expected = stats.nct.sf(stats.t.isf(0.05, 7), 7, np.sqrt(8) * mu[:, None] / sd)
    assert_risk(power, expected, cap=0.006)


def test_the_coverage_of_the_wald_interval_is_exact():
    def wald(d):
        share = d["x"] / 10
        side = xr.DataArray([-1.96, 1.96], {"end": ["low", "high"]})
        return share + side * np.sqrt(share * (1 - share) / 10)

    def covers(d, a):
        return (a.sel(end="low") <= d["p"]) & (d["p"] <= a.sel(end="high"))

    p, share = np.array([[0.05], [0.3], [0.5]]), np.arange(11) / 10
    inside = abs(share - p) <= 1.96 * np.sqrt(share * (1 - share) / 10)
    coverage = dec.risk(wald, covers, at={"p": p[:, 0]}, model=binomial())
    np.testing.assert_allclose(
        coverage.value[0], (stats.binom.pmf(np.arange(11), 10, p) * inside).sum(axis=1)
    )


def test_a_rule_sees_the_design_that_the_grid_varies():
    with pm.Model() as model:
        pm.Binomial("x", pm.Data("n", 10), pm.Beta("p", 1, 1), observed=0)
    n, p = np.array([5, 20, 80]), np.array([0.2, 0.5])
    expected = p * (1 - p) / n[:, None]
    options = {"at": {"n": n, "p": p}, "model": model, "random_seed": 5}
    exact = dec.risk(lambda d: d["x"] / d["n"], SQUARED_P, **options)
    np.testing.assert_allclose(exact.value[0], expected)
    assert not exact.mcse.any()
    simulated = dec.risk(lambda d: d["x"] / d["n"], SQUARED_P, method="simulate", **options)
    assert_risk(simulated, expected, cap=1e-3)
    assert model["n"].get_value() == 10


def test_a_rule_never_sees_the_parameters():
    with pytest.raises(dec.LossError, match=r"'oracle' failed with KeyError"):
        dec.risk({"oracle": lambda d: d["p"]}, SQUARED_P, at={"p": P}, model=binomial())


def test_what_the_grid_leaves_out_is_drawn_from_its_prior_given_what_it_fixes():
    with pm.Model(coords={"unit": list("abc")}) as model:
        theta = pm.Normal("theta", 0, pm.HalfCauchy("tau", 1), dims="unit")
        pm.Normal("x", theta, 1, observed=np.zeros(3), dims="unit")
    tau = np.array([0.5, 2.0])
    result = dec.risk(lambda d: d["x"] / 2, SQUARED, at={"tau": tau}, model=model, random_seed=6)
    assert_risk(result, 3 * (1 + tau**2) / 4, cap=0.04)
    assert "Drawn from the prior: theta" in result.content().assumptions[0]


def test_a_deterministic_can_be_fixed_and_can_be_estimated():
    with pm.Model() as model:
        p = pm.Deterministic("p", pm.math.sigmoid(pm.Normal("logit")))
        pm.Binomial("x", 10, p, observed=0)
    for at in ({"p": [0.5]}, {"logit": [0.0]}):
        result = dec.risk(PROPORTIONS["x/n"], SQUARED_P, at=at, model=model)
        assert result.value.item() == pytest.approx(0.025)


def test_vectors_on_the_grid_are_matched_by_label():
    theta = pd.DataFrame({"u2": [3.0, 0.0], "u0": [1.0, 0.0], "u1": [2.0, 5.0]}, ["one", "two"])
    labelled = xr.DataArray(theta, dims=("case", "unit"))

    def first_unit(d, a):
        return d["theta"].sel(unit="u0") + 10 * d["theta"].sel(unit="u1") + a

    for grid in (theta, labelled, labelled.T, theta[["u0", "u1", "u2"]].to_numpy()):
        result = dec.risk(
            lambda d: 0.0, first_unit, at={"theta": grid}, model=normal_means(3), draws=100
        )
        np.testing.assert_allclose(result.value[0], [21, 50])


def test_actions_are_matched_by_label():
    rules = {"x": lambda d: d["x"], "reversed": lambda d: d["x"].isel(unit=[2, 1, 0]).T}
    result = dec.risk(rules, SQUARED, at={"theta": [0, 5, 9]}, model=normal_means(3), draws=100)
    assert result.value[0] == result.value[1]


def test_a_model_without_dims_needs_no_renaming():
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("theta", shape=4), observed=np.zeros(4))
    rules = {"labelled": lambda d: d["x"], "numpy": lambda d: d["x"].values}
    for loss in (SQUARED, lambda d, a: ((d["theta"] - a) ** 2).sum("theta_dim_0")):
        result = dec.risk(rules, loss, at={"theta": np.arange(4)}, model=model, random_seed=7)
        assert_risk(result, 4, cap=0.03)


def test_a_randomised_rule_and_a_loss_that_takes_one_action_at_a_time():
    def loss(d, action):
        return 1 - d["p"] if action == "treat" else d["p"]

    def matching(d, rng):
        return xr.where(rng.random(d.sizes["draw"]) < d["x"] / 10, "treat", "wait")

    options = {"at": {"p": P}, "actions": ["treat", "wait"], "model": binomial(), "draws": 4000}
    result = dec.risk(matching, loss, random_seed=8, **options)
    assert_risk(result, 2 * P * (1 - P), cap=0.005)


def test_leaving_out_one_of_n_values_costs_risk():
    rules = {"all": lambda d: d["x"].mean("obs"), "four": lambda d: d["x"][:, :4].mean("obs")}
    result = dec.risk(rules, SQUARED, at={"theta": [0, 3]}, model=normal_sample(), random_seed=9)
    assert_risk(result, [[1 / 5], [1 / 4]], cap=0.004)
    assert result.dominance().dominated_by == {"four": {"all": 1.0}}


def test_the_seed_repeats_a_result_and_other_rules_do_not_change_it():
    rules = {"x": lambda d: d["x"], "half": lambda d: d["x"] / 2}
    with normal():
        first = dec.risk(rules, SQUARED, at={"theta": [0, 1]}, draws=500)
        again = dec.risk(
            {"half": rules["half"]},
            SQUARED,
            at={"theta": [0, 1]},
            draws=500,
            random_seed=first.random_seed,
        )
    np.testing.assert_allclose(again.value[0], first.value[1], rtol=1e-13)


def test_a_light_tail_that_starts_at_zero_is_not_taken_for_a_heavy_one():
    edge = np.linspace(1.9, 2.6, 60)
    result = dec.risk(
        lambda d: d["x"],
        lambda d, a: np.maximum(a, 0),
        at={"theta": -edge},
        model=normal(),
        random_seed=10,
    )
    assert_risk(result, stats.norm.pdf(edge) - edge * stats.norm.sf(edge), cap=0.002)


def test_a_constant_vector_as_long_as_the_list_of_outcomes():
    with pm.Model(coords={"face": list("abc")}) as model:
        pm.Categorical("x", pm.Dirichlet("p", [1, 1, 1], dims="face"), observed=0)
    guess = np.array([0.5, 0.3, 0.2])
    result = dec.risk(lambda d: guess, SQUARED_P, at={"p": guess}, model=model)
    assert result.value.item() == 0


def test_the_number_of_a_row_is_not_shown_as_the_value_of_a_vector():
    with pm.Model(coords={"arm": ["a", "b"]}) as model:
        pm.Binomial("x", 4, pm.Beta("p", 1, 1, dims="arm"), observed=[0, 0], dims="arm")
    grid = {"p": pd.DataFrame({"b": [0.5, 0.0], "a": [0.4, 1.0]})}
    found = dec.risk(lambda data: data["x"] / 4, dec.losses.squared("p"), at=grid, model=model)
    assert "100% at p = [0.4, 0.5]" in " ".join(repr(found.minimax()).split())
