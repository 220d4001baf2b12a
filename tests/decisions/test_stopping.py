import cloudpickle
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.decisions.information.policy import _steps
from pmdecide.decisions.information.reading import Span
from tests.decisions.common import SHAPE, dataset
from tests.decisions.sequential import EXACT, Binomial, LostRevenue, Normal
from tests.harness import assert_calibrated, assert_near

SHORT = Normal(0.3, 2, (1,) * 6, 0.03)
ARMS = Binomial(((3, 7), (3, 7)), (10,) * 5, 0.0008)


@pytest.fixture(scope="module")
def plan():
    return SHORT.plan()


@pytest.fixture(scope="module")
def arms():
    return ARMS.plan()


def assert_optimal(problem, plan, exact=None):
    exact = problem.exact() if exact is None else exact
    assert_near(plan.value, plan.mcse, exact, cap=0.25 * exact)


def test_the_value_and_the_policy_match_dynamic_programming(plan, arms):
    for problem, found in [(SHORT, plan), (ARMS, arms)]:
        assert_optimal(problem, found)
        assert problem.exact(found) >= 0.98 * problem.exact()
        assert found.action is dec.CONTINUE
        assert found.value > found.fixed_value.value > 0
    np.testing.assert_allclose(
        plan.table[["lower", "upper"]][1:-1], SHORT.solved()[1][1:], atol=0.06
    )


@pytest.mark.slow
@pytest.mark.parametrize("problem", EXACT.values(), ids=EXACT)
def test_longer_plans_earn_the_exact_gain(problem):
    assert_optimal(problem, plan := problem.plan())
    assert problem.exact(plan) >= 0.98 * problem.exact()


@pytest.mark.slow
@pytest.mark.parametrize("rho", [0, 0.8])
def test_the_error_is_honest_over_fresh_draws(rho):
    plans = [SHORT.plan(SHORT.decision(s, (4, 500), rho), random_seed=s) for s in range(150)]
    assert_calibrated([p.value for p in plans], [p.mcse for p in plans], SHORT.exact())


def test_following_the_policy_gives_the_stated_sizes_and_endings(plan):
    rng, sizes, endings = np.random.default_rng(5), [], []
    for theta in rng.normal(SHORT.mean, 1, 600):
        results = []
        while (action := plan.policy(results)) is dec.CONTINUE:
            results.append(rng.normal(theta, SHORT.noise))
        sizes.append(len(results))
        endings.append(action)
    assert_near(np.mean(sizes), stats.sem(sizes), plan.expected_size, cap=0.1)
    assert_near(np.mean(endings), stats.sem(endings), plan.endings["probability"][1], cap=0.03)
    assert plan.expected_cost.value == pytest.approx(0.03 * plan.expected_size)
    assert plan.table["prob_stop"].sum() == pytest.approx(1)


def test_each_fixed_size_has_its_closed_form(plan):
    n = plan.table["size"]
    sd = np.sqrt(n / (n + 4))
    exact = sd * stats.norm.pdf(0.3 / sd) - 0.3 * stats.norm.cdf(-0.3 / sd) - 0.03 * n
    assert_near(plan.table["fixed_value"], plan.table["fixed_mcse"], exact, cap=0.01)


def test_a_cost_may_depend_on_the_draws():
    problem = LostRevenue(0.3, 2, (1,) * 5, 0.04)
    assert_optimal(problem, plan := problem.plan())
    assert problem.exact(plan) >= 0.98 * problem.exact()


@pytest.mark.parametrize("kind", ["mean", "sum", "raw"])
def test_unequal_batches_are_weighted_by_what_they_tell(kind):
    problem = Normal(0.3, 3, (1, 2, 16), 0.004)

    def experiment(draws, size, rng):
        raw = rng.normal(draws["theta"].values[..., None], 3, (*draws["theta"].shape, size))
        return raw if kind == "raw" else getattr(raw, kind)(axis=-1)

    assert_optimal(problem, plan := problem.plan(experiment=experiment))
    raw = [np.array([4.0]), np.array([-2.0, 1]), np.linspace(-5, 4, 16)]
    lead = plan.policy.lead(raw if kind == "raw" else [getattr(x, kind)() for x in raw])
    assert lead == pytest.approx((0.3 + (4 - 1 - 8) / 9) / (1 + 19 / 9), abs=0.06)


def test_single_observations_tell_of_a_spread():
    draws = dataset(sd=np.random.default_rng(0).choice([1.0, 2.5], SHAPE))
    decision = dec.decide(draws, lambda d, a: 1.0 * (d["sd"] != a), [1.0, 2.5])
    options = {"sizes": [1] * 4, "cost": 0, "random_seed": 1}
    plan = dec.optimal_stopping(
        decision, experiment=lambda d, n, rng: rng.normal(0, d["sd"]), **options
    )
    cut = 8 * np.log(2.5) / (1 - 2.5**-2)
    exact = (stats.chi2.cdf(cut, 4) - stats.chi2.cdf(cut / 2.5**2, 4)) / 2
    assert_near(plan.value, plan.mcse, exact, cap=0.012)


def test_weights_and_a_loss_give_the_same_plan():
    theta = np.random.default_rng(2).normal(0, 1.3, SHAPE)
    weights = stats.norm.pdf(theta, 0.3) / stats.norm.pdf(theta, 0, 1.3)
    decision = dec.decide(
        dataset(theta=theta), lambda d, a: -a * d["theta"], [0, 1], weights=weights
    )
    assert_optimal(SHORT, plan := SHORT.plan(decision))
    assert SHORT.exact(plan) >= 0.98 * SHORT.exact()


def test_the_model_can_simulate_the_batches():
    import pymc as pm

    with pm.Model() as model:
        x = pm.Data("x", np.zeros(3))
        pm.Normal("y", pm.Normal("theta") + x, 4, observed=np.zeros(3), shape=x.shape)
    problem = Normal(0.3, 4, (4,) * 3, 0.005)
    predict = dec.Predict("y", data=lambda size: {"x": np.zeros(size)})
    assert_optimal(problem, plan := problem.plan(experiment=predict, model=model))
    assert plan.statistics[0] == "likelihood"
    assert cloudpickle.loads(cloudpickle.dumps(plan.policy))([np.full(4, -9.0)]) == 0
    assert plan.policy([{"y": np.full(4, -1.0)}]) is dec.CONTINUE


def test_the_size_may_be_the_length_of_a_dimension():
    import pymc as pm

    with pm.Model(coords={"obs": range(3)}) as model:
        pm.Normal("y", pm.Normal("theta"), 4, observed=np.zeros(3), dims="obs")
    problem, predict = Normal(0.3, 4, (8,), 0), dec.Predict("y", coords=lambda n: {"obs": range(n)})
    found = study(problem, experiment=predict, sizes=8, model=model)
    assert_near(found.value, found.mcse, problem.exact(), cap=0.01)
    assert found.statistics[0] == "likelihood"
    assert found.policy(pd.Series(-2.0, pd.date_range("2020", periods=8))) == 0


def test_units_each_get_an_action():
    draws = dataset(
        {"shop": ["a", "b"]}, theta=np.random.default_rng(0).normal(0.3, 1, (*SHAPE, 2))
    )
    decision = dec.decide(draws, utility=SHORT.utility, actions=[0, 1], per="shop")
    problem = Normal(0.3, 2, (1, 1), 0)
    plan = problem.plan(decision)
    assert_optimal(problem, plan, 2 * problem.exact())
    assert plan.policy([{"b": 3, "a": -3}] * 2).to_series().to_dict() == {"a": 0, "b": 1}
    assert "some unit" in str(plan)


@pytest.mark.parametrize(
    "changes", [{"cost": 1.0}, {"experiment": lambda d, size, rng: 0 * d["theta"]}]
)
def test_a_study_that_does_not_pay_is_not_started(changes):
    plan = SHORT.plan(sizes=[1, 1], **changes)
    assert (plan.value, plan.expected_size, plan.action, plan.policy([])) == (0, 0, 1, 1)
    assert plan.going_on.value < 0
    assert "Decide now. Choose 1." in str(plan)
    assert plan.plot().get_title()


def test_results_are_matched_by_label(arms):
    lead = arms.policy.lead([[1, 7]])
    assert lead == pytest.approx(0.3, abs=0.02)
    labelled = xr.DataArray([7, 1], {"arm": ["B", "A"]})
    for result in ({"B": 7, "A": 1}, pd.Series({"B": 7, "A": 1}), labelled):
        assert arms.policy.lead([result]) == lead
    assert arms.policy(pd.DataFrame({"B": [9, 9], "A": [0, 0]})) == 1


def test_a_table_of_results_may_lie_either_way(arms):
    days, lead = pd.DataFrame({"B": [7, 6], "A": [1, 3]}), arms.policy.lead([[1, 7], [3, 6]])
    unlabelled = xr.DataArray(days[["A", "B"]].to_numpy(), dims=["day", "arm"])
    for table in (days, xr.DataArray(days, dims=["day", "group"]), unlabelled):
        assert arms.policy.lead(table) == arms.policy.lead(table.T) == lead


@pytest.mark.parametrize("labels", [[2, 1], [1, 0]])
def test_whole_numbers_are_labels_too(labels):
    draws = ARMS.decision(shape=(2, 500)).draws.assign_coords(arm=labels)
    decision = dec.decide(draws, utility=lambda d, a: d["rate"].sel(arm=a), actions=labels)
    policy, (high, low) = ARMS.plan(decision, sizes=[10]).policy, labels
    result = {low: 9, high: 0}
    for results in ([result], [pd.Series(result)], pd.DataFrame([result])):
        assert policy(results) == low
    with pytest.raises(dec.InputError, match="match no dimension"):
        policy([{low - 1: 9, low: 0}])


def test_costs_are_matched_to_sizes_by_label():
    by_size = pd.Series({2: 0.002, 1: 0.001})
    for cost in (by_size, by_size.to_xarray(), pd.Series([0.001, 0.002], ["May", "June"])):
        found = SHORT.plan(SHORT.decision(shape=(2, 200)), sizes=[1, 2], cost=cost)
        assert found.expected_cost.value == pytest.approx(found.expected_size / 1000)


def test_an_experiment_without_noise_needs_one_batch():
    plan = SHORT.plan(experiment=lambda draws, size, rng: draws["theta"], sizes=[1, 1])
    perfect = stats.norm.pdf(0.3) - 0.3 * stats.norm.sf(0.3)
    assert_near(plan.value, plan.mcse, perfect - 0.03, cap=0.01)
    assert plan.expected_size == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([[1, 2, 3]], "shape"),
        ([[1, 2]] * 6, "ends after 5"),
        ([[0.1, 0.7]], "whole numbers"),
        ([[3.1, 3.6]], "whole numbers"),
        ([[1, -2]], "holds -2"),
        ([[4, 5], [8, 11], [13, 16]], "batch 2 holds 11.*no total"),
        ([[1, np.nan]], "holds nan"),
        ([[1, 7000]], "same units"),
        ([{"A": 1, "C": 2}], "labels"),
        ({"A": 1, "B": 2}, "must be a list"),
    ],
)
def test_results_that_the_experiment_could_not_give_are_refused(arms, results, message):
    with pytest.raises(dec.InputError, match=message):
        arms.policy(results)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"sizes": range(1, 10**9)}, dec.LimitError, "max_looks"),
        ({"max_work": 1000}, dec.LimitError, "max_work"),
        ({"max_cells": 1000}, dec.LimitError, "max_cells"),
        ({"sizes": 28}, dec.InputError, "size of each batch"),
        (
            {"experiment": lambda d, size, rng: np.random.default_rng(0).normal(d["theta"])},
            dec.InputError,
            "same random numbers in every call",
        ),
        ({"sizes": [1, 0]}, dec.InputError, "size 0"),
        ({"cost": [1, 2]}, dec.InputError, "each of the 6"),
        ({"cost": None}, dec.InputError, "each of the 6"),
        ({"cost": lambda size: np.ones(9)}, dec.InputError, r"cost\(draws, size\)"),
    ],
)
def test_bad_requests_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        SHORT.plan(**changes)


def test_actions_must_be_a_list():
    draws = SHORT.decision().draws
    with pytest.raises(dec.InputError, match="list of actions"):
        SHORT.plan(dec.decide(draws, lambda d, a: (d["theta"] - a) ** 2, dec.Continuous(-5, 5)))


def study(problem, decision=None, **options):
    options = {"experiment": problem.experiment, "random_seed": 1, **options}
    return dec.value_of_information(decision or problem.decision(), **options)


def test_after_a_study_the_threshold_and_the_chance_of_a_change_have_closed_forms():
    found, n = study(SHORT, sizes=[0, 2, 8], cost=lambda n: n / 1000), np.array([2, 8])
    exact = np.r_[0, stats.norm.cdf(-0.3 / np.sqrt(n / (n + 4)))]
    assert_near(found.prob_change, found.prob_change_mcse, exact, cap=0.02)
    assert (found.policy(-0.25), found.policy(-0.05), found.policy(-0.25, size=2)) == (0, 1, 1)
    assert found.policy(None, size=0) == 1
    assert found.rule.startswith("Choose 1 if the result exceeds -0.1")
    assert "Afterwards, choose 1" in str(found)
    with pytest.raises(dec.InputError, match="was not valued"):
        found.policy(0.0, size=3)


def written_threshold(found):
    return float(found.rule.split("exceeds ")[1].split(", ")[0])


def test_a_rule_keeps_its_digits_where_results_crowd():
    def p_value(draws, size, rng):
        return stats.norm.sf(rng.normal(draws["theta"] + 2, 2 / size**0.5) * size**0.5 / 2)

    found = study(SHORT, experiment=p_value, sizes=16)
    # A mean of -0.075 leaves the actions equal.
    assert stats.norm.isf(written_threshold(found)) / 2 - 2 == pytest.approx(-0.075, abs=0.1)


@pytest.mark.parametrize("size", [3, 7, 30, 300])
def test_a_rule_on_shares_parts_them_as_the_policy_does(size):
    def share(draws, size, rng):
        return rng.binomial(size, stats.norm.cdf(draws["theta"])) / size

    found, shares = study(SHORT, experiment=share, sizes=size), np.arange(size + 1) / size
    near = shares[np.argsort(np.abs(shares - 0.5))[:8]]
    assert [found.policy(x) for x in near] == list(near > written_threshold(found))


def test_a_rule_on_counts_is_exact():
    found = study(Binomial(((2, 3),), (), 0), sizes=10)
    assert found.rule == "Choose 1 if the result exceeds 5, and otherwise 0."
    assert (found.policy(5), found.policy(6)) == (0, 1)


def test_a_result_in_text_has_a_policy_and_no_threshold():
    def sign(draws, size, rng):
        return np.where(rng.normal(draws["theta"], 0.1) > 0, "positive", "negative")

    found = study(SHORT, experiment=sign, sizes=1)
    assert (found.policy("negative"), found.policy("positive"), found.rule) == (0, 1, None)


@pytest.mark.parametrize(
    ("runs", "actions", "counts"),
    [
        ([6000, 40, 1, 4000], [0, 1], [6001, 4040]),
        ([1000, 8000, 1000], [0, 1, 0], [1000, 8000, 1000]),
    ],
)
def test_a_stray_study_at_a_threshold_makes_no_range_of_its_own(runs, actions, counts):
    found = _steps(np.repeat(np.arange(len(runs)) % 2, runs))
    np.testing.assert_array_equal(found, [actions, counts])


def test_a_rule_names_the_values_that_it_compares():
    def by_name(draws, size, rng):
        return {arm: rng.binomial(size, draws["rate"].sel(arm=arm)) for arm in "BA"}

    problem = Binomial(((3, 7), (4.5, 5.5)), (), 0)
    assert study(problem, experiment=by_name, sizes=10).rule == (
        "Choose 0 if the result for 'A' minus the result for 'B' exceeds about 1, and otherwise 1."
    )


def test_a_policy_reads_raw_observations_and_gives_numbers():
    def raw(draws, size, rng):
        return rng.normal(draws["theta"].values[..., None], 2, (*draws["theta"].shape, size))

    draws = SHORT.decision(shape=(2, 500)).draws
    estimate = dec.decide(draws, dec.losses.squared("theta"))
    found = study(SHORT, estimate, experiment=raw, sizes=4)
    assert found.policy([0, 3, 1, 2]) == pytest.approx((0.3 + 1.5) / 2, abs=0.15)
    assert (found.prob_change, found.rule) == (None, None)
    with pytest.raises(dec.InputError, match="needs one decision and a study"):
        dec.value_of_information(estimate).policy(1.0)


@pytest.mark.parametrize(
    ("experiment", "possible", "impossible"),
    [
        (lambda d, n, rng: rng.binomial(n, d["p"]), 12, 13),
        (lambda d, n, rng: rng.binomial(n, d["p"]) / n, 1.0, 1.1),
        (lambda d, n, rng: rng.gamma(n, d["p"]), 0.0, -0.1),
        (lambda d, n, rng: 1 + rng.binomial(2, d["p"]), 3, 4),
        (lambda d, n, rng: 1 + rng.binomial(2, d["p"]), 1, 0),
    ],
    ids=["count", "share", "amount", "top rating", "bottom rating"],
)
def test_a_result_just_past_a_limit_is_refused(experiment, possible, impossible):
    draws = dataset(p=np.random.default_rng(0).beta(2, 3, (2, 500)))
    go = dec.decide(draws, utility=lambda d, a: a * (d["p"] - 0.4), actions=[0, 1])
    plan = dec.optimal_stopping(go, experiment=experiment, sizes=[12], cost=0, random_seed=0)
    study = dec.value_of_information(go, experiment=experiment, sizes=[12], random_seed=0)
    for policy in (lambda result: plan.policy([result]), study.policy):
        assert policy(possible) == (impossible > possible)
        with pytest.raises(dec.InputError, match=f"holds {impossible}"):
            policy(impossible)


def test_a_count_without_a_limit_may_pass_all_that_were_simulated():
    span = Span.of(1.0 * np.random.default_rng(0).poisson(0.3, (4000, 1)), 1000)
    assert span.checked(span.most + 1, "The result") == span.most + 1


@pytest.mark.filterwarnings("error")
def test_batches_of_one_trial_are_planned_without_overflow():
    draws = dataset(p=np.random.default_rng(0).beta(2, 6, (4, 1000)))
    go = dec.decide(draws, utility=lambda d, a: 1e6 * a * (d["p"] - 0.3), actions=[0, 1])
    plan = dec.optimal_stopping(
        go,
        experiment=lambda d, n, rng: rng.binomial(n, d["p"]),
        sizes=[1] * 40,
        cost=400,
        random_seed=0,
    )
    # By dynamic programming over the beta-binomial tree.
    assert_near(plan.value, plan.mcse, 26_787, cap=1500)


def test_a_loaded_plan_says_that_it_has_no_policy(arms, tmp_path):
    with pytest.raises(dec.InputError, match=r"has no policy.*pickle"):
        dec.load(arms.save(tmp_path / "plan.nc")).policy([[1, 2]])


@pytest.mark.parametrize(("mean", "sd", "result"), [(5, 1.1, -0.1), (0.5, 0.11, 1.02)])
def test_a_normal_result_may_pass_zero_or_one_though_no_simulation_did(mean, sd, result):
    span = Span.of(stats.norm(mean, sd).ppf(np.arange(0.5, 4000)[:, None] / 4000), 100)
    assert span.checked(result, "The result") == result


def test_other_units_are_refused_where_the_arms_differ_widely():
    grams = np.random.default_rng(0).normal([160, 250, 330], 25, (4000, 3))
    span = Span.of(grams, 10)
    span.checked([330, 250, 160], "The result")
    with pytest.raises(dec.InputError, match="same units"):
        span.checked([16, 25, 33], "The result")


def test_rounded_shares_need_not_sum_to_one():
    span = Span.of(np.random.default_rng(0).dirichlet([50, 50, 50], 4000), 10)
    span.checked([0.33, 0.33, 0.33], "The result")
