"""Sweeps of bounds and of two inputs, and the value of information along a sweep."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from scipy.optimize import LinearConstraint

import pmdecide as dec
from pmdecide.decisions.sweep import worst_checks
from tests.decisions.common import dataset, normal
from tests.decisions.test_information import normal_gain, trial, variables
from tests.harness import assert_near

CHANNELS = {"channel": ["tv", "web"]}
RETURNS = dataset(CHANNELS, b=np.random.default_rng(0).normal([3, 4], 0.5, (4, 100, 2)))
MEANS = RETURNS["b"].mean(["chain", "draw"]).values


def spending(actions, **options):
    def sales(d, spend, power=0.5):
        return (d["b"] * spend**power).sum("channel")

    return dec.decide(RETURNS, utility=sales, actions=actions, **options)


def shows(result):
    assert str(result)
    assert result._repr_html_()
    assert len(result.summary())
    assert result.to_datatree()
    for kind in [{"kind": "action"}, {"kind": "frontier"}] if hasattr(result, "flips") else [{}]:
        assert result.plot(**kind).has_data()
    plt.close("all")
    assert str(pickle.loads(pickle.dumps(result))) == str(result)


BUDGETS = {
    "total": lambda: spending(dec.Continuous(0, None, coords=CHANNELS, total=9), baseline=4.5),
    "cap": lambda: spending(
        dec.Continuous(0, 50, coords=CHANNELS, constraints={"cap": LinearConstraint([1, 1], ub=9)})
    ),
    "budget": lambda: spending(
        dec.Continuous(0, 50, coords=CHANNELS),
        subject_to={"budget": dec.expected(lambda d, a: a.sum("channel"), at_most=9)},
    ),
}


@pytest.mark.parametrize("name", BUDGETS)
def test_a_budget_curve_and_its_shadow_prices_match_their_closed_form(name):
    found = BUDGETS[name]().sweep(**{name: [16, -1, 4]})
    frontier, size = found.frontier.sel({name: [4, 16]}), np.hypot(*MEANS)
    np.testing.assert_allclose(frontier["expected_utility"], [2 * size, 4 * size], rtol=1e-3)
    np.testing.assert_allclose(frontier["shadow_price"][:, 0], [size / 4, size / 8], rtol=0.02)
    np.testing.assert_allclose(found.action.sel({name: 4}), 4 * MEANS**2 / size**2, rtol=0.01)
    assert found.frontier["feasible"].values.tolist() == [False, True, True]
    assert found.action.sel({name: -1}).isnull().all()
    assert "At 1 of the 3 values no action is feasible" in " ".join(str(found).split())
    outcomes = (RETURNS["b"] * found.action.sel({name: 4}) ** 0.5).sum("channel")
    ends = [frontier[f"outcome_{side}"][0] for side in ("lower", "upper")]
    np.testing.assert_allclose(ends, np.quantile(outcomes, [0.025, 0.975]), rtol=0.01)
    shows(found)


def test_a_sweep_shows_the_risk_that_it_found_whatever_the_loss_reads_later():
    x, shift = np.random.default_rng(0).normal(1, 1, 1000), [0.0]

    def profit(draws, launch, fee=0.0, scale=1.0):
        return launch * (scale * draws["x"] - fee + shift[0])

    launch = dec.decide({"x": x}, utility=profit, actions=[0, 1], baseline=0)
    found, pairs = launch.sweep(fee=[0, 0.5, 2]), launch.sweep(fee=[0, 0.5], scale=[1, 2])
    shift[0] = 100.0
    chances = [(x > 0).mean(), (x > 0.5).mean(), 0]
    np.testing.assert_allclose(found.frontier["prob_gain"], chances)
    np.testing.assert_allclose(pairs.frontier["prob_gain"].sel(scale=1), chances[:2])
    for each in (found, pairs):
        assert f"{chances[1]:.2f}" in str(each)
        uppers = [curve.upper[0] for curve in each.chart("frontier").curves]
        assert min(uppers) == pytest.approx(np.quantile(x, 0.975), rel=0.01)


def test_a_bound_and_a_parameter_vary_together():
    found = BUDGETS["total"]().sweep(power=[0.25, 0.5], total=[-1, 4, 16])
    assert found.action.dims == ("power", "total", "channel")
    for power in (0.25, 0.5):
        size = (MEANS ** (1 / (1 - power))).sum() ** (1 - power)
        values = found.frontier["expected_utility"].sel(power=power)
        np.testing.assert_allclose(values, [np.nan, size * 4**power, size * 16**power], rtol=1e-3)
    shows(found)


def test_a_swept_constraint_keeps_the_baseline_where_that_is_feasible():
    cap = {"cap": LinearConstraint([1, 1], ub=9)}
    plan = spending(dec.Continuous(0, 50, coords=CHANNELS, constraints=cap), baseline=2)
    chances = plan.sweep(cap=[3, 9]).frontier["prob_gain"]
    np.testing.assert_array_equal(chances, [np.nan, plan.prob_gain])


@pytest.mark.parametrize("last", [12, 19])
def test_a_sweep_says_when_it_leaves_flips_out(last):
    found = dec.decide(normal(), lambda d, a, k=0: (d["x"] + k - a) ** 2, range(20))
    swept = found.sweep(k=[0, last])
    assert len(swept.flips) == 12
    assert ("only the first 12" in str(swept)) == (last > 12)


def test_two_parameters_give_the_line_where_the_decision_flips():
    draws = normal(mean=2.0)
    (name,) = draws

    def profit(d, go, price=1.0, cost=1.0):
        return go * (price * d[name] - cost)

    found = dec.decide(draws, utility=profit, actions=[0, 1]).sweep(price=[0.1, 1, 4], cost=[1, 3])
    assert found.action.values.tolist() == [[0, 0], [1, 0], [1, 1]]
    assert found.flips["cost"].tolist() == [1, 3]
    np.testing.assert_allclose(found.flips["value"], np.r_[1, 3] / draws[name].mean().item(), 1e-3)
    assert found.acceptability.dims == ("price", "cost", "action")
    shows(found)


@pytest.mark.parametrize("side", ["at_most", "at_least"])
def test_a_guardrail_flips_a_list_where_it_meets_each_level(side):
    draws, sign = normal(), 1 if side == "at_most" else -1
    (name,) = draws
    guardrail = dec.expected(lambda d, a: sign * (a + d[name]), **{side: sign * 2.5})
    decision = dec.decide(
        draws, utility=lambda d, a: a + d[name], actions=[1, 2, 3], subject_to={"risk": guardrail}
    )
    found = decision.sweep(risk=sign * np.array([0, 1.5, 9]))
    flips = found.flips[::sign]
    np.testing.assert_allclose(sign * flips["value"], np.r_[2, 3] + draws[name].mean().item())
    np.testing.assert_allclose(flips["mcse"], draws[name].size ** -0.5, rtol=0.2)
    assert flips["after" if sign > 0 else "before"].tolist() == [2, 3]
    shows(found)
    with pytest.raises(dec.InputError, match="not defined under subject_to"):
        dec.value_of_information(found)


def test_an_efficient_frontier_and_a_budget_over_units_match_their_closed_forms():
    def risk(d, share):
        return (share * (d["b"] - d["b"].mean(["chain", "draw"])).sel(channel="web")) ** 2

    floor = dec.expected(lambda d, share: share * d["b"].sel(channel="web"), at_least=1)
    least = dec.decide(RETURNS, risk, dec.Continuous(0, 1), subject_to={"return": floor})
    found = least.sweep(**{"return": [1, 2, 5]})
    shares = np.array([1, 2, np.nan]) / MEANS[1]
    variance = RETURNS["b"].sel(channel="web").var().item()
    np.testing.assert_allclose(found.frontier["expected_loss"], shares**2 * variance, rtol=1e-3)
    shows(found)

    budget = {"budget": dec.expected(lambda d, a: a + 0 * d["b"], at_most=1)}
    offers = dec.decide(
        RETURNS, utility=lambda d, a: a * d["b"], actions=[0, 1], per="channel", subject_to=budget
    )
    found = offers.sweep(budget=[0, 1, 2])
    assert found.action.values.tolist() == [[0, 0], [0, 1], [1, 1]]
    np.testing.assert_allclose(
        found.frontier["expected_utility"], [0, offers.total.value, MEANS.sum()]
    )
    shows(found)


def test_what_cannot_be_swept_is_refused():
    decision = BUDGETS["total"]()
    with pytest.raises(dec.InputError, match="The decision has 'power' and 'total'"):
        decision.sweep(budget=[1, 2])
    with pytest.raises(dec.InputError, match="one or two inputs"):
        decision.sweep(a=[1], b=[1], c=[1])
    with pytest.raises(dec.ActionError, match="No action is feasible"):
        decision.sweep(total=[-2, -1])
    with pytest.raises(dec.LimitError, match="40,000 decisions"):
        decision.sweep(total=range(200), power=range(200))
    stated = dec.Continuous(0, 50, coords=CHANNELS, constraints={"cap": lambda a: 9 - a.sum()})
    with pytest.raises(dec.InputError, match="no single bound"):
        spending(stated).sweep(cap=[4, 9])


def adoption():
    def benefit(d, a, price=1.0, cost=0.0):
        return a * (price * d["p1"] - d["p2"] - cost)

    return dec.decide(variables(), utility=benefit, actions=[0, 1])


def test_information_is_valued_at_each_value_of_a_sweep():
    prices = np.array([0.5, 1, 3])
    swept = adoption().sweep(price=prices)
    everything = dec.value_of_information(swept)
    assert everything.value.dims == ("price",)
    exact = normal_gain(prices, np.hypot(prices, 2))
    assert_near(everything.value.values, everything.mcse.values, exact, cap=0.03)
    parts = dec.value_of_information(swept, {"first": "p1", "second": "p2"})
    exact = np.c_[normal_gain(prices, prices), normal_gain(prices, 2)]
    assert_near(parts.value.values, parts.mcse.values, exact, cap=0.03)
    xr.testing.assert_allclose(parts.perfect.value, everything.value)
    shows(everything)
    shows(parts)


def test_a_population_multiplies_the_value_and_not_the_cost():
    study = {"experiment": trial, "sizes": [1, 10], "cost": [5, 20], "random_seed": 1}
    one = dec.value_of_information(adoption(), **study)
    many = dec.value_of_information(adoption(), population=1000, **study)
    xr.testing.assert_allclose(many.net_value, 1000 * one.value - one.cost)
    xr.testing.assert_allclose(many.mcse, 1000 * one.mcse)
    assert (one.best_size, many.best_size) == (0, 10)
    assert "1,000 times" in str(many)
    swept = adoption().sweep(price=[1], cost=[0, 50])
    curve = dec.value_of_information(swept, population=1000, **study)
    np.testing.assert_allclose(curve.net_value.sel(price=1, cost=0), many.net_value)
    assert curve.best_size.values.tolist() == [[10, 0]]
    shows(curve)
    with pytest.raises(dec.InputError, match="population is 0"):
        dec.value_of_information(adoption(), population=0)


def test_a_sweep_of_the_level_does_not_name_the_first_one():
    x = np.random.default_rng(0).normal(size=400)
    found = dec.decide({"x": x}, lambda d, a: a * d["x"], [0, 1], criterion=dec.cvar(0.9))
    assert "10%" not in str(found.sweep(level=[0.5, 0.8]))


def test_the_verdict_of_a_map_accounts_for_every_case():
    def miss(d, a, first=0, second=0):
        return (a - first - second) ** 2 + d["x"]

    swept = dec.decide(normal(), miss, range(6)).sweep(first=[0, 1, 2], second=[0, 3])
    assert "and others in 3 of the 6 cases" in " ".join(str(swept).split())


def test_a_check_that_is_clear_at_the_first_value_does_not_speak_for_the_rest():
    cap = dec.expected(lambda d, a: a + d["x"], at_most=1)
    found = dec.decide(
        normal(), lambda d, a: d["x"] - a, dec.Continuous(0, 5), subject_to={"cap": cap}
    ).sweep(cap=[1, 9])
    clear, close = (found.solved[i].solution.checks for i in (1, 0))
    assert worst_checks([clear, close]) == worst_checks([close, clear]) != tuple(clear)


def test_a_refusal_names_the_case_that_caused_it():
    draws = {"x": np.random.default_rng(0).normal(100, 20, 400)}
    stock = dec.decide(
        draws,
        utility=lambda d, a, cost=1: 4 * np.minimum(a, d["x"]) - cost * a,
        actions=dec.Continuous(0, None),
    )
    with pytest.raises(dec.ActionError, match="At cost = -1: The optimum is unbounded"):
        stock.sweep(cost=[1, -1])


def test_one_number_is_swept_as_a_list_of_one():
    decision = dec.decide(normal(mean=1), lambda d, a, cost=0: a * (d["x"] - cost), [0, 1])
    xr.testing.assert_identical(
        decision.sweep(cost=3).decisions, decision.sweep(cost=[3]).decisions
    )
    assert decision.sweep(cost=np.float64(3)).action.item() == 1
