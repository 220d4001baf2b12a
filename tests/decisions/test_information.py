import numpy as np
import pytest
from scipy import integrate, stats

import pmdecide as dec
from pmdecide import value_of_information
from tests.decisions.common import SHAPE, assert_within_error, autoregressive, dataset, stock_cost

STUDIES = {1: 0.025127, 10: 0.072325, 100: 0.082118}


def variables(seed=0, rho=0.0):
    z = autoregressive(np.random.default_rng(seed), (*SHAPE, 4), rho)
    return dataset(p1=1 + z[..., 0], p2=2 * z[..., 1], u=z[..., 2], v=z[..., 3])


def launch(draws, gain=lambda d: d["p1"] - d["p2"], **options):
    return dec.decide(draws, utility=lambda d, a: a * gain(d), actions=[0, 1], **options)


def trial(d, size, rng):
    return rng.normal(d["p1"], size**-0.5)


def raw_trial(d, size, rng):
    return rng.normal(d["p1"].values[..., None], 1, (*d["p1"].shape, size))


def normal_gain(mean, sd):
    """The gain from learning a normal difference in utility."""
    return sd * stats.norm.pdf(mean / sd) - abs(mean) * stats.norm.cdf(-abs(mean) / sd)


def test_perfect_and_partial_information_match_their_closed_forms():
    decision = launch(variables())
    everything = value_of_information(decision)
    assert_within_error(everything.value, everything.mcse, 0.479811, cap=0.02)
    sets = {"first": "p1", "second": ["p2"], "both": ["p1", "p2"], "other": "u"}
    found = value_of_information(decision, sets)
    assert_within_error(found.value, found.mcse, [0.083315, 0.395593, 0.479811, 0], cap=0.02)
    assert value_of_information(decision, "p1").value == pytest.approx(found.value.values[0])


@pytest.mark.parametrize("experiment", [trial, raw_trial])
def test_sample_information_matches_its_closed_form(experiment):
    found = value_of_information(
        launch(variables()),
        experiment=experiment,
        sizes=[100, 1, 10],
        cost=lambda n: n / 500,
        random_seed=1,
    )
    assert_within_error(found.value, found.mcse, list(STUDIES.values()), cap=0.016)
    np.testing.assert_allclose(found.net_value, found.value - np.array([1, 10, 100]) / 500)
    assert found.best_size == 10


def test_a_study_that_costs_too_much_is_not_run():
    options = {"experiment": trial, "sizes": [10, 0, 5], "cost": [2, 0, 1], "random_seed": 1}
    found = value_of_information(launch(variables()), **options)
    assert (found.best_size, found.tied, found.cost.values.tolist()) == (0, (), [0, 1, 2])
    assert value_of_information(launch(variables()), **options).value.equals(found.value)


def test_raw_data_from_a_design_keep_what_their_mean_loses():
    def regression(d, size, rng):
        return rng.normal(d["p2"].values[..., None] * np.resize([-1, 1], size), 5)

    found = value_of_information(
        launch(variables()), experiment=regression, sizes=40, random_seed=1
    )
    assert_within_error(found.value, found.mcse, normal_gain(1, 4 / np.sqrt(4 + 25 / 40)), cap=0.02)


def test_variables_that_matter_only_together():
    decision = launch(
        variables(), lambda d: 0.3 + d["u"] * d["v"] + np.sin(2 * d["p1"] - 2) + d["p2"]
    )
    found = value_of_information(decision, {"u": "u", "uv": ["u", "v"], "wave": "p1"})
    together = integrate.quad(lambda u: 2 * stats.norm.pdf(u) * normal_gain(0.3, u), 0, 9)[0]
    z = stats.norm.ppf((np.arange(10**5) + 0.5) / 10**5)
    wave = np.maximum(-0.3 - np.sin(2 * z), 0).mean()
    assert_within_error(found.value, found.mcse, [0, together, wave], cap=0.035)


def test_many_variables_with_small_effects():
    x = np.random.default_rng(0).normal(size=(*SHAPE, 60))
    decision = launch(dataset({"i": range(60)}, x=x), lambda d: 2 + d["x"].sum("i"))
    found = value_of_information(decision, lambda d: d["x"].isel(i=slice(30)))
    assert_within_error(found.value, found.mcse, normal_gain(2, 30**0.5), cap=0.1)


@pytest.mark.parametrize("ready_made", [False, True])
def test_an_estimate_gains_the_variance_that_is_explained(ready_made):
    def total(d):
        return d["p1"] + d["p2"]

    arguments = (lambda d, a: (total(d) - a) ** 2, dec.Continuous(None, None))
    decision = dec.decide(variables(), *([dec.losses.squared(total)] if ready_made else arguments))
    for names, truth in [(None, 5), ("p2", 4), ("p1", 1)]:
        found = value_of_information(decision, names)
        assert_within_error(found.value, found.mcse, truth, cap=0.13)


@pytest.mark.parametrize("kind", [dec.Integer, dec.Continuous])
@pytest.mark.parametrize("total", [None, 90])
def test_knowing_demand_leaves_only_the_shortage(kind, total):
    demand = np.random.default_rng(0).poisson([20, 30, 40], (2, 300, 3))
    actions = kind(0, 80, max_total=total)
    decision = dec.decide(
        dataset({"store": list("abc")}, demand=demand), stock_cost, actions, per="store"
    )
    left = 3 * np.maximum(demand.sum(axis=2) - (total or np.inf), 0).mean()
    now = decision.evaluate(decision.action).expected_loss.sum().item()
    assert value_of_information(decision).value == pytest.approx(now - left, rel=0.01)


def test_weights_are_carried_over():
    draws = variables()
    found = value_of_information(launch(draws, weights=np.exp(-(draws["p1"] - 1) / 2)), "p1")
    assert_within_error(found.value, found.mcse, normal_gain(0.5, 1), cap=0.035)


def test_the_model_itself_may_simulate_the_study():
    import pymc as pm

    with pm.Model() as model:
        count = pm.Data("count", 1.0)
        pm.Normal("mean", pm.Normal("p1"), count**-0.5)
    study = dec.Predict("mean", data=lambda size: {"count": size})
    found = value_of_information(
        launch(variables()), experiment=study, sizes=[1, 10], model=model, random_seed=1
    )
    assert_within_error(found.value, found.mcse, [STUDIES[1], STUDIES[10]], cap=0.015)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "p3"}, "no variable 'p3'"),
        ({"var_names": []}, "empty"),
        ({"sizes": [1]}, "experiment"),
        ({"experiment": lambda d: d, "sizes": [1]}, "draws, size, rng"),
        ({"experiment": lambda d, n, rng: rng.normal(size=n), "sizes": [3]}, "each chain and draw"),
        ({"experiment": trial, "sizes": [1, 2], "cost": 3}, "lambda size"),
        ({"experiment": trial, "sizes": [-1]}, "sizes"),
        ({"experiment": raw_trial, "sizes": [10**5]}, "max_cells"),
    ],
)
def test_bad_requests_are_named(options, message):
    with pytest.raises(dec.PmdecideError, match=message):
        value_of_information(launch(variables()), **options)


def test_an_unbounded_gain_and_other_criteria_are_refused():
    with pytest.raises(dec.InputError, match="CVaR"):
        value_of_information(launch(variables(), criterion=dec.cvar(0.5)))
    bet = dec.decide(variables(), lambda d, a: d["p1"] * a**2 - a, dec.Continuous(0, None))
    with pytest.raises(dec.ActionError, match="unbounded"):
        value_of_information(bet)


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0.0, 0.8])
def test_errors_cover(rho):
    scores = []
    for seed in range(60):
        decision = launch(variables(seed, rho))
        partial = value_of_information(decision, {"1": "p1", "2": ["p2", "u", "v"]})
        study = value_of_information(decision, experiment=trial, sizes=[1, 10], random_seed=seed)
        scores.append([*(partial.value - [0.083315, 0.395593]) / partial.mcse])
        scores[-1] += [*(study.value - [STUDIES[1], STUDIES[10]]) / study.mcse]
    assert (np.abs(np.mean(scores, axis=0)) < 0.4).all()
    assert 0.92 <= (np.abs(scores) < 1.96).mean() <= 0.99


@pytest.mark.parametrize(("count", "lead"), [(2, 0.0), (2, 0.04), (30, 0.0)])
def test_values_are_not_low_where_actions_tie(count, lead):
    """Each action's utility is standard normal, and the first may lead by about an error."""
    leads = lead * (np.arange(count) == 0)
    largest = integrate.quad(
        lambda x: x * count * stats.norm.pdf(x) * stats.norm.cdf(x) ** (count - 1), -9, 9
    )[0]
    exact = normal_gain(lead, 2**0.5) if lead else largest
    scores = []
    for seed in range(60):
        x = np.random.default_rng(seed).normal(leads, 1, (4, 250, count))
        found = value_of_information(
            dec.decide(
                dataset({"arm": range(count)}, x=x),
                utility=lambda d, a: d["x"].sel(arm=a),
                actions=range(count),
            )
        )
        scores.append((found.value - exact) / found.mcse)
    # With no correction the mean is -0.7 for two actions, and -2 for thirty.
    assert abs(np.mean(scores)) < (0.45 if count == 2 else 0.8)
    assert np.mean(np.abs(scores) < 2) >= 0.9


def test_knowing_everything_allows_for_steps_between_the_points_of_the_grid():
    rng = np.random.default_rng(0)
    worth, rival = rng.normal(100, 5, 4000), rng.normal(80, 10, 4000)
    bid = dec.decide(
        {"worth": worth, "rival": rival},
        utility=lambda d, a: (d["worth"] - a) * (a > d["rival"]),
        actions=dec.Continuous(0, 150),
    )
    found = value_of_information(bid)
    on_these_draws = np.maximum(worth - rival, 0).mean() - bid.expected_utility
    assert abs(found.value - on_these_draws) < found.mcse < 0.2


@pytest.mark.parametrize("actions", [dec.Continuous(0, 150), list(range(40, 121))])
def test_knowing_a_rivals_bid_is_worth_bidding_just_above_it(actions):
    rng = np.random.default_rng(0)
    draws = {"worth": rng.normal(100, 5, 4000), "rival": rng.normal(80, 10, 4000)}
    bid = dec.decide(
        draws, utility=lambda d, a: (d["worth"] - a) * (a > d["rival"]), actions=actions
    )
    bids = np.arange(0, 100, 1 if isinstance(actions, list) else 0.001)
    wins = stats.norm.cdf(bids, 80, 10)
    truth = np.diff(wins) @ (100 - bids[1:]) - ((100 - bids) * wins).max()
    found = value_of_information(bid, "rival")
    assert abs(found.value - truth) < 4 * found.mcse < 1.2


@pytest.mark.parametrize("is_labelled", [False, True])
def test_a_result_may_be_text(is_labelled):
    draws, verdicts = variables(), np.array(["low", "unclear", "high"])

    def screen(d, size, rng):
        found = verdicts[np.digitize(d["p2"], [-1, 1])]
        return {"verdict": d["p2"].copy(data=found)} if is_labelled else found

    found = value_of_information(launch(draws), experiment=screen, sizes=1, random_seed=0)
    # Only "high" changes the action, which saves the mean of p2 - 1 where that is positive.
    exact = 2 * stats.norm.pdf(0.5) - stats.norm.sf(0.5)
    assert_within_error(found.value, found.mcse, exact, cap=0.03)
    assert [found.policy(verdict) for verdict in verdicts.tolist()] == [1, 1, 0]
    for unknown in ("High", 0):
        with pytest.raises(dec.InputError, match="gave only"):
            found.policy(unknown)


def test_a_result_of_many_texts_is_refused():
    with pytest.raises(dec.InputError, match="over 12 different texts"):
        value_of_information(
            launch(variables()), experiment=lambda d, n, rng: d["p1"].astype(str), sizes=1
        )
