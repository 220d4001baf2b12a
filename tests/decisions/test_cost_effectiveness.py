import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import pmdecide as dec
from pmdecide.decisions.cost_effectiveness import EFFICIENT, cost_effectiveness, dominance
from tests.decisions.common import assert_within_error

MEANS = {
    "none": (0, 0),
    "advice": (40, 0.1),
    "patch": (100, 0.5),
    "both": (400, 1),
    "x": (500, 0.9),
}


def samples(seed=0, count=4000):
    rng, columns = np.random.default_rng(seed), {}
    for name, (cost, effect) in MEANS.items():
        columns[f"cost {name}"] = rng.normal(cost, 10, count)
        columns[f"effect {name}"] = rng.normal(effect, 0.2, count)
    return pd.DataFrame(columns)


def analysis(table, actions=tuple(MEANS), willingness_to_pay=(0, 300, 600, 900), **options):
    options = {
        "cost": lambda d, a: d[f"cost {a}"],
        "effect": lambda d, a: d[f"effect {a}"],
    } | options
    return cost_effectiveness(
        table, actions=actions, willingness_to_pay=willingness_to_pay, **options
    )


def test_plain_and_extended_dominance_in_any_order():
    found = analysis(samples(), ["x", "both", "none", "patch", "advice"])
    table = found.summary()
    assert list(table.index) == list(MEANS)
    assert list(table["status"].str[:3]) == ["eff", "ext", "eff", "eff", "dom"]
    assert list(table["comparator"]) == ["", "none", "none", "patch", "both"]
    efficient = table.loc[["patch", "both"]]
    assert_within_error(efficient["icer"], efficient["icer_mcse"], [200, 600], 6)
    assert found.icer.sel(action=["none", "advice", "x"]).isnull().all()
    assert "advice is extendedly dominated" in " ".join(repr(found).split())
    assert not found.table["too_close"].any()


def test_the_efficient_actions_are_those_that_are_best_at_some_price():
    rng, prices = np.random.default_rng(0), np.r_[0, np.geomspace(1e-4, 1e4, 20_000)]
    for _ in range(100):
        costs, effects = rng.normal(size=(2, 7))
        best = set((prices[:, None] * effects - costs).argmax(axis=1))
        assert set(np.flatnonzero(dominance(costs, effects)[0] == EFFICIENT)) == best


def test_the_curves_of_two_normal_actions():
    found = analysis(samples(), ["none", "patch"], prices := np.array([100, 200, 400]))
    mean, sd = 0.5 * prices - 100, np.sqrt(2 * (0.04 * prices**2 + 100))
    patch, z = found.curves.sel(action="patch"), np.abs(mean) / sd
    chances = stats.norm.cdf(mean / sd)
    assert_within_error(patch["acceptability"], patch["acceptability_mcse"], chances, 0.01)
    evpi = sd * (stats.norm.pdf(z) - z * stats.norm.sf(z))
    assert_within_error(found.evpi, patch["evpi_mcse"], evpi, 0.7)
    assert found.best.values[[0, 2]].tolist() == ["none", "patch"]
    assert found.frontier[0] == pytest.approx(1 - patch["acceptability"][0].item())


def test_it_agrees_with_the_decisions_that_it_stands_for():
    table = samples()
    found = analysis(table, weights=np.exp(table["effect both"]), baseline="none")
    table[:] = 0.0
    decision, there = found.at(900), found.curves.sel(willingness_to_pay=900)
    assert decision.action == there["best"]
    np.testing.assert_allclose(decision.table["prob_best"], there["acceptability"])
    np.testing.assert_allclose(decision.table["cost"], found.table["cost"])
    assert dec.value_of_information(decision).value == pytest.approx(there["evpi"].item(), rel=1e-3)
    np.testing.assert_allclose(found.sweep.acceptability, found.acceptability)


def test_noise_in_cost_and_effect_is_independent_and_parameters_reach_both():
    rng = np.random.default_rng(0)
    found = analysis(
        samples(),
        [0, 1],
        cost=lambda d, a, price: a * (price + rng.normal(size=d["cost x"].shape) + 0 * d["cost x"]),
        effect=lambda d, a: a * (1 + rng.normal(size=d["cost x"].shape) + 0 * d["cost x"]),
        parameters={"price": 50},
    )
    own = found.outcomes.sel(action=1)
    assert abs(np.corrcoef(own["cost"], own["effect"])[0, 1]) < 0.05
    assert_within_error(found.icer[1], found.table["icer_mcse"][1], 50, 1)


def test_a_status_within_monte_carlo_error_says_so():
    table = samples()
    table["effect x"] += table["effect both"].mean() - table["effect x"].mean()
    assert analysis(table).table["too_close"].values.tolist() == [False] * 4 + [True]


def test_chemotherapy_as_the_r_package_voi_has_it(shared_csv):
    columns = {"cost": lambda d, a: d[f"c_{a}"], "effect": lambda d, a: d[f"e_{a}"]}
    found = analysis(shared_csv("chemotherapy.csv"), ["SoC", "Novel"], 20_000, **columns)
    assert found.icer.sel(action="Novel") == pytest.approx(19_744, abs=0.5)
    assert found.evpi.item() == pytest.approx(368.6, abs=0.05)
    one = dec.value_of_information(found.at(20_000), "p_side_effects_t2")
    assert_within_error(one.value, one.mcse, 262.1, 7)


def test_smoking_cessation_as_the_r_package_bcea_has_it(shared_csv):
    columns = {"cost": lambda d, a: d[f"c{a}"], "effect": lambda d, a: d[f"e{a}"]}
    found = analysis(shared_csv("smoking.csv"), range(4), 250, **columns)
    np.testing.assert_allclose(found.icer, [np.nan, 158.66, np.nan, 224.67], atol=0.005)
    assert found.table["status"][2] == "extendedly dominated"


@pytest.mark.parametrize("kind", [None, "plane", "acceptability", "evpi"])
@pytest.mark.parametrize("prices", [300, [0, 300, 900]])
def test_figures_and_export(kind, prices, tmp_path):
    found = analysis(samples(count=200), ["none", "patch"], prices)
    assert found.plot(Figure().subplots(), kind=kind).lines
    found.to_datatree().to_netcdf(tmp_path / "found.nc", engine="h5netcdf")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"willingness_to_pay": [-1, 5]}, "at least zero"),
        ({"willingness_to_pay": []}, "finite numbers"),
        ({"willingness_to_pay": range(20_000)}, "20,000 values, and the limit is 10,000"),
        ({"willingness_to_pay": range(100), "max_cells": 10_000}, "at 100 prices .* max_cells"),
        ({"actions": dec.Continuous(0, 1)}, "needs a list"),
        ({"actions": ["none", "none"]}, "each action once"),
        ({"cost": "cost"}, "cost must be a function"),
        ({"effect": lambda d: 1}, "effect is called with"),
        ({"cost": lambda d, a: np.inf if a == "x" else 1.0}, "cost of action 'x' is not finite"),
    ],
)
def test_refusals(options, said):
    with pytest.raises(dec.PmdecideError, match=said):
        analysis(samples(count=200), **options)


def test_a_cost_without_a_mean_is_refused_though_the_effect_hides_it():
    rng = np.random.default_rng(0)
    with pytest.raises(dec.LossError, match=r"cost alone.*does not exist"):
        dec.cost_effectiveness(
            {"cost": 1000 + rng.standard_cauchy(4000), "effect": rng.normal(1, 0.5, 4000)},
            cost=lambda d, a: a * d["cost"],
            effect=lambda d, a: a * d["effect"],
            actions=[0, 1],
            willingness_to_pay=30_000,
        )


@pytest.mark.parametrize("parameters", [{}, {"price": 50}])
def test_a_keyword_of_the_cost_can_be_swept(parameters):
    def cost(d, a, price=50):
        return d[f"cost {a}"] + price * (a == "patch")

    table = samples()
    found = analysis(table, ["none", "patch"], cost=cost, parameters=parameters).at(600)
    assert "willingness_to_pay = 600" in repr(found)
    swept, means = found.sweep(price=[0, 400]), table.mean()
    gain = 600 * (means["effect patch"] - means["effect none"])
    gain -= means["cost patch"] - means["cost none"]
    assert swept.flips["value"].item() == pytest.approx(gain, abs=0.1)
    assert swept.frontier["cost"][0] == pytest.approx(means["cost patch"])


def test_the_decision_at_one_price_meets_the_noise_that_made_the_curves():
    rng = np.random.default_rng(0)
    found = analysis(samples(), cost=lambda d, a: d[f"cost {a}"] + rng.normal(0, 99, (1, 4000)))
    benefit = found.curves["net_benefit"].sel(willingness_to_pay=300)
    np.testing.assert_allclose(found.at(300).table["expected_utility"], benefit)


def test_more_draws_would_not_part_two_actions_that_are_the_same():
    table = samples().eval("x = `cost none`").eval("y = `effect none`")
    table = table.rename(columns={"x": "cost copy", "y": "effect copy"})
    assert not analysis(table, ["none", "copy", "patch"]).table["too_close"].any()


@pytest.mark.parametrize("kind", ["acceptability", "evpi"])
def test_the_willingness_to_pay_has_units(kind):
    ax = analysis(samples(count=200)).plot(Figure().subplots(), kind=kind, units="£")
    assert ax.get_xlabel() == "Willingness to pay (£)"


def test_a_decision_and_its_studies_name_their_price():
    decision = analysis(samples(count=400)).at(20_000)
    assert "\nAt a willingness to pay of 20,000, choose both." in repr(decision)
    assert "At a willingness to pay of £20,000, choose" in repr(dec.report(decision, units="£"))
    plan = dec.optimal_stopping(
        decision,
        experiment=lambda d, size, rng: rng.normal(d["effect both"], 1),
        sizes=[1],
        cost=1,
        random_seed=1,
    )
    for study in (dec.value_of_information(decision), plan):
        assert "With willingness_to_pay = 20,000." in repr(study)
