from dataclasses import dataclass

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.decisions.formulation import objective
from pmdecide.stats.mcse import mean_error
from tests.decisions.common import (
    SAMPLES,
    SHAPE,
    assert_within_error,
    autoregressive,
    dataset,
    normal,
    squared,
    stock_cost,
    stores,
)


def arms(means, seed=0, rho=0.0):
    noise = autoregressive(np.random.default_rng(seed), (*SHAPE, len(means)), rho)
    return dataset({"arm": np.arange(len(means))}, cost=noise + means)


def arm_cost(d, a):
    return d["cost"].sel(arm=a)


def test_the_table_agrees_with_the_obvious_computation():
    draws = arms([0.0, 0.3, 1.0], rho=0.5)
    cost, found = draws["cost"].values, dec.decide(draws, arm_cost, [0, 1, 2])
    assert (found.action, found.tied, found.optimum) == (0, (), "exact")
    table = found.table
    np.testing.assert_allclose(table["expected_loss"], cost.mean(axis=(0, 1)))
    np.testing.assert_allclose(table["mcse"], mean_error(cost))
    np.testing.assert_allclose(table["regret_mcse"], mean_error(cost - cost[..., :1]))
    np.testing.assert_allclose(table["prob_best"], np.bincount(cost.argmin(2).ravel()) / 4000)
    assert found.expected_loss == pytest.approx(cost[..., 0].mean())
    assert found.evaluate(1).regret == pytest.approx((cost[..., 1] - cost[..., 0]).mean())


@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_tiles_and_batches_change_no_mean(monkeypatch, rounded, weighted):
    draws, actions = normal(shape=(3, 333)), np.linspace(-2, 2, 401)
    weights = np.random.default_rng(1).random((3, 333)) if weighted else np.ones((3, 333))
    losses = np.abs(draws["x"].values[..., None] - actions).round(1 if rounded else 15)
    monkeypatch.setattr(objective, "TILE_CELLS", 2**15)
    found = dec.decide(
        draws,
        lambda d, a: abs(d["x"] - a).round(1 if rounded else 15),
        actions,
        weights=weights if weighted else None,
    )
    wins = losses == losses.min(axis=2, keepdims=True)
    for name, values in [("expected_loss", losses), ("prob_best", wins / wins.sum(2)[..., None])]:
        expected = np.einsum("cd,cda->a", weights / weights.sum(), values)
        np.testing.assert_allclose(found.table[name], expected, atol=1e-12)


def test_a_utility_is_minus_a_loss():
    draws = arms([0.0, 0.3])
    found = dec.decide(draws, utility=arm_cost, actions=[0, 1])
    assert found.action == 1
    assert found.expected_utility == -found.expected_loss == found.total.value
    assert_within_error(found.expected_utility, found.mcse, 0.3, cap=0.02)


@dataclass
class Plan:
    level: float


@pytest.mark.parametrize(
    ("actions", "number"),
    [
        (["0", "1", "2"], lambda a: 0.0 if a == "0" else float(a)),
        ([(0, 0), (0, 1), (1, 1)], sum),
        ([Plan(0), Plan(1), Plan(2)], lambda a: a.level),
        ([None, 1, "2"], lambda a: float(a or 0)),
        ([np.zeros(2), np.array([0.5, 0.5]), np.ones(2)], np.sum),
        ([0.0, 1.0, 2.0], lambda a: max(a, 0)),
        (range(3), np.sum),
    ],
)
def test_any_object_is_an_action(actions, number):
    found = dec.decide(
        normal(mean=1), lambda d, a: squared(d, number(a)), actions, baseline=actions[0]
    )
    assert found.action is actions[1]
    assert found.evaluate(actions[2]).regret == pytest.approx(1, abs=0.15)
    assert "Choose" in repr(found)
    assert "decision" in found.to_datatree().children


def test_doing_nothing_may_cost_a_constant():
    found = dec.decide(normal(mean=1), lambda d, a: d["x"] if a == "act" else 0, ["act", "wait"])
    assert (found.action, found.expected_loss, found.mcse) == ("wait", 0, 0)


def test_a_tie_keeps_the_baseline():
    found = dec.decide(arms([0.0, 0.001, 0.5]), arm_cost, [0, 1, 2], baseline=1)
    assert (found.action, found.tied, found.gain.value) == (1, (0, 1), 0)
    assert dec.decide(arms([0.0, 0.001, 0.5]), arm_cost, [0, 1, 2], baseline=2).action != 2


def test_pairing_separates_actions_whose_own_errors_overlap():
    found = dec.decide(normal(sd=100), lambda d, a: d["x"] + a, [0.0, 0.001])
    assert (found.action, found.tied) == (0, ())


def test_actions_that_differ_only_by_rounding_are_tied():
    found = dec.decide(normal(mean=9), lambda d, a: d["x"] * a / a, [0.1, 0.3, 0.7], baseline=0.7)
    assert (found.action, len(found.tied)) == (0.7, 3)


def test_the_winner_among_equals_is_not_flattered():
    runs = [
        dec.decide(arms(np.zeros(50), s), arm_cost, range(50), baseline=None) for s in range(16)
    ]
    scores = np.array([run.expected_loss / run.mcse for run in runs])
    assert abs(scores.mean()) < 4 / np.sqrt(len(runs))  # The plain minimum gives -2.25.
    assert np.mean([len(run.tied) for run in runs]) > 45


def test_each_unit_gets_its_own_action():
    draws = stores()
    found = dec.decide(draws, stock_cost, [25, 45, 65], per="store", baseline=25)
    assert found.action.to_series().to_dict() == {"s0": 25, "s1": 45, "s2": 65}
    expected = stock_cost(draws, found.action).mean(SAMPLES)
    xr.testing.assert_allclose(found.expected_loss, expected)
    other = found.evaluate({"s2": 25, "s1": 45, "s0": 65})
    assert (other.regret > 0).values.tolist() == [True, False, True]


def test_an_infinite_loss_rules_its_action_out():
    def loss(d, a):
        return xr.where(d["x"] * a > 3, np.inf, -a)

    found = dec.decide(normal(), loss, [0.1, 0.5, 5.0])
    assert (found.action, found.tied) == (0.5, ())
    assert found.table["expected_loss"].sel(action=5.0) == np.inf
    assert "ruled out" in repr(found)


def test_cvar_is_right_when_losses_tie():
    ruin = np.tile(np.arange(50) == 0, 80).reshape(SHAPE)
    found = dec.decide(
        dataset(ruin=ruin),
        lambda d, a: 100.0 * d["ruin"] if a == "risk" else 30,
        ["risk", "insure"],
        criterion=dec.cvar(0.95),
    )
    assert found.action == "insure"
    assert found.evaluate("risk").expected_loss == pytest.approx(40)


def test_cvar_of_a_normal_utility():
    found = dec.decide(normal(), utility=lambda d, a: d["x"], actions=[0], criterion=dec.cvar(0.9))
    assert_within_error(found.expected_utility, found.mcse, -stats.norm.pdf(1.28155) / 0.1, 0.04)


def test_candidate_losses_give_the_least_worst_regret():
    losses = {
        "low": lambda d, a: squared(d, a + 1),
        "high": lambda d, a: 100 + 4 * squared(d, a - 2),
    }
    found = dec.decide(normal(), losses, [-1, 0, 1, 2])
    assert found.action == 1
    assert_within_error(found.table["expected_loss"], found.table["mcse"], [36, 16, 4, 9], 0.5)
    assert_within_error(dec.decide(normal(), losses, dec.Continuous(-9, 9)).action, 0.016, 1, 1)


@pytest.mark.parametrize(
    "price", [stats.uniform(0, 4), [1, 3], {0: 0.5, 4: 0.5}, stats.Normal(mu=2)]
)
def test_uncertain_parameters_are_averaged_over(price):
    def loss(d, a, price):
        return (price - a) ** 2

    found = dec.decide(
        normal(), loss, dec.Continuous(0, 9), parameters={"price": price}, random_seed=1
    )
    assert_within_error(found.action, found.action_mcse, 2, cap=0.05)
    assert found.repeat().action == found.action


def test_weights_move_the_posterior_and_its_errors():
    draws = normal()
    found = dec.decide(draws, squared, [0.0, 0.5, 1.0])
    tilted = found.repeat(weights=np.exp(draws["x"]).isel(draw=slice(None)).T)
    assert (found.action, tilted.action) == (0, 1)
    assert_within_error(tilted.expected_loss, tilted.mcse, 1, cap=0.2)
    assert tilted.mcse == pytest.approx((6 * np.e / 4000) ** 0.5, rel=0.5)
    assert found.repeat(normal(mean=0.5)).action == 0.5


def test_the_order_of_the_draws_does_not_matter_and_they_are_not_changed():
    draws = arms([0.0, 0.02], rho=0.9).assign_coords(chain=range(4), draw=range(1000))
    before, clean = draws.copy(deep=True), dec.decide(draws, arm_cost, [0, 1]).summary()
    order = np.random.default_rng(0).permutation(1000)
    tree = xr.DataTree.from_dict({"posterior": draws})
    for other in [
        draws.isel(draw=order, arm=[1, 0]).transpose(),
        draws.stack(sample=SAMPLES),
        tree,
    ]:
        assert dec.decide(other, arm_cost, [0, 1]).summary().equals(clean)
    assert draws.identical(before)


def test_stored_predictions_are_among_the_draws():
    groups = {"posterior": normal(), "posterior_predictive": normal(mean=5).rename(x="y")}
    assert (
        dec.decide(xr.DataTree.from_dict(groups), lambda d, a: (d["y"] - a) ** 2, [0, 5]).action
        == 5
    )


def test_a_sweep_finds_each_flip_and_the_acceptability():
    def benefit(d, a, willingness=1.0):
        return a * willingness * d["x"] - a**2

    draws = normal(mean=2)
    found = dec.decide(draws, utility=benefit, actions=[0, 1, 2]).sweep(willingness=[0.1, 2, 3])
    assert found.action.values.tolist() == [0, 2, 2]
    assert found.flips[["before", "after"]].values.tolist() == [[0, 1], [1, 2]]
    assert_within_error(found.flips["value"], found.flips["mcse"], [0.5, 1.5], cap=0.02)
    assert found.acceptability.sel(willingness=2, action=2) == pytest.approx(
        (draws["x"] > 1.5).mean()
    )


def test_a_sweep_over_the_cost_ratio_of_a_test():
    test = dec.losses.hypothesis(lambda d: d["x"] < 0)
    found = dec.decide(normal(mean=1), test).sweep(false_rejection=np.geomspace(1, 100, 5))
    odds = stats.norm.cdf(1) / stats.norm.cdf(-1)
    assert_within_error(found.flips["value"], found.flips["mcse"], odds, cap=0.3)


@pytest.mark.parametrize("rho", [0.0, 0.9])
@pytest.mark.parametrize("count", [800, 5000])
def test_intervals_for_differences_cover(rho, count):
    """Every arm is an independent trial of the interval. Wide tables use fewer batches."""
    noise = autoregressive(np.random.default_rng(0), (4, 500, count), rho)
    draws = dataset({"arm": range(count)}, cost=noise * (np.arange(count) > 0) + np.arange(count))
    table = dec.decide(draws, arm_cost, range(count)).table.isel(action=slice(1, None))
    covered = abs(table["regret"] - table["action"]) <= 1.96 * table["regret_mcse"]
    assert 0.92 <= covered.mean() <= 0.98


def test_a_baseline_that_is_ruled_out_is_left():
    found = dec.decide(normal(), lambda d, a: d["x"] + a, [0.0, np.inf], baseline=np.inf)
    assert (found.action, found.gain.value, found.table["gain"][0]) == (0, np.inf, np.inf)


@pytest.mark.parametrize("weighted", [False, True])
def test_tiles_of_a_few_actions_give_what_one_tile_does(weighted, monkeypatch):
    draws, options = stores(shape=(4, 100)), {"per": "store", "baseline": 40}
    options["weights"] = np.random.default_rng(0).random((4, 100)) if weighted else None
    whole = dec.decide(draws, stock_cost, range(0, 400, 2), **options)
    monkeypatch.setattr("pmdecide.decisions.formulation.objective.TILE_CELLS", 50_000)
    split = dec.decide(draws, stock_cost, range(0, 400, 2), **options)
    xr.testing.assert_allclose(split.table, whole.table)


def test_a_loss_that_seeds_its_own_noise_is_given_all_the_draws(monkeypatch):
    def loss(d, a):
        return (d["x"] + np.random.default_rng(1).normal(size=d["x"].shape) - a) ** 2

    monkeypatch.setattr("pmdecide.decisions.formulation.objective.TILE_CELLS", 50_000)
    draws, grid = normal(), np.linspace(-1, 1, 200)
    expected = loss(draws, xr.DataArray(grid, dims="action")).mean(("chain", "draw"))
    np.testing.assert_allclose(dec.decide(draws, loss, grid).table["expected_loss"], expected)


@pytest.mark.parametrize(
    ("baseline", "verdict", "title"),
    [(0, "Choose <lambda> #2.", "Choose"), (1, "Keep the baseline, <lambda> #2.", "Keep")],
)
def test_actions_that_print_alike_are_told_apart(baseline, verdict, title):
    policies = [lambda x: x + 3, lambda x: x + 1]
    found = dec.decide(
        normal(),
        lambda d, policy: (policy(d["x"]) - d["x"]) ** 2,
        policies,
        baseline=policies[baseline],
    )
    assert found.action is policies[1]
    assert verdict in str(found)
    assert found.chart().title == f"{title} <lambda> #2"
    losses = found.summary()["expected_loss"].to_dict()
    assert losses == pytest.approx({"<lambda> #1": 9, "<lambda> #2": 1})


@pytest.mark.parametrize("actions", [[0, 1, 2], dec.Continuous(0, 3)])
@pytest.mark.parametrize("name", ["lead", "loss", "gain"])
def test_units_may_be_named_like_a_column_that_gives_way_or_is_absent(name, actions, tmp_path):
    x = np.random.default_rng(0).normal([0, 1, 2], 1, (4, 100, 3))
    found, plain = (
        dec.decide(
            dataset({dim: list("abc")}, x=x), lambda d, a: (d["x"] - a) ** 2, actions, per=dim
        )
        for dim in (name, "site")
    )
    np.testing.assert_array_equal(found.summary(), plain.summary())
    np.testing.assert_array_equal(
        *(own.outcomes(by_unit=True).to_dataarray() for own in (found, plain))
    )
    found.save(tmp_path / "found.nc")
    assert str(dec.load(tmp_path / "found.nc")) == str(found)
    assert name in found.to_datatree()["decision"].dims
    assert dec.report(found).to_html()


def test_units_named_like_a_column_that_the_result_has_are_refused():
    draws = dataset({"gain": list("ab")}, x=np.random.default_rng(0).normal(size=(4, 100, 2)))
    with pytest.raises(dec.InputError, match="also names a dimension or a column"):
        dec.decide(draws, lambda d, a: a * d["x"], [0, 1], per="gain", baseline=0)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_loss_whose_square_would_overflow_keeps_its_errors():
    draws = dataset(x=np.random.default_rng(0).normal(size=(4, 250)))
    plain, vast = (
        dec.decide(draws, lambda d, a, k=k: k * (d["x"] - a) ** 2, [0, 1]) for k in (1, 1e170)
    )
    assert vast.total.mcse == pytest.approx(1e170 * plain.total.mcse)
