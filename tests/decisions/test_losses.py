import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide import losses
from tests.decisions.common import (
    SAMPLES,
    SHAPE,
    assert_within_error,
    autoregressive,
    dataset,
    normal,
)

GAMMA = stats.gamma(3)
DRAWS = dataset(x=GAMMA.rvs(SHAPE, random_state=0))


@pytest.mark.parametrize(
    ("loss", "truth", "cap"),
    [
        (losses.squared("x"), 3, 0.04),
        (losses.squared("x", weight=lambda d: 1 / d["x"]), 2, 0.06),
        (losses.absolute("x"), GAMMA.median(), 0.05),
        (losses.absolute("x", weight="x"), stats.gamma(4).median(), 0.08),
        (losses.pinball("x", 0.9), GAMMA.ppf(0.9), 0.1),
        (losses.linex("x", 0.5), 6 * np.log(1.5), 0.04),
        (losses.zero_one("x", 1.0), 1 / np.tanh(0.5), 0.25),
        (losses.zero_one("x"), 2, 0.25),
        (losses.interval("x", 0.8), GAMMA.ppf([0.1, 0.9]), 0.1),
    ],
)
def test_bayes_estimators(loss, truth, cap):
    found = dec.decide(DRAWS, loss)
    assert_within_error(found.action, found.action_mcse, truth, cap)
    assert found.expected_loss == pytest.approx(loss(DRAWS, found.action).mean())
    assert found.evaluate(found.action).regret == 0


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        *(losses.power("x", p) for p in (0.5, 1, 1.2, 2, 4)),
        losses.pinball("x", 0.2, weight="x"),
        losses.linex("x", -0.2),
        losses.zero_one("x", 0.3),
    ],
)
def test_no_action_beats_the_exact_solution(loss, weighted):
    draws = DRAWS.isel(draw=slice(60))
    weights = 1 + draws["x"] * weighted
    found = dec.decide(draws, loss, weights=weights if weighted else None)
    others = xr.DataArray(np.r_[np.linspace(0, 8, 801), draws["x"].values.ravel()], dims="k")
    best, *rest = (loss(draws, a).weighted(weights).mean(SAMPLES) for a in (found.action, others))
    assert best <= rest[0].min() * (1 + 1e-12)
    assert found.expected_loss == pytest.approx(best)


@pytest.mark.parametrize(
    ("posterior", "mode"),
    [
        *((stats.lognorm(sigma), np.exp(-(sigma**2))) for sigma in (1.0, 1.5, 2.0)),
        (stats.norm(), 0),
        (stats.cauchy(), 0),
        (stats.expon(), 0),
        (stats.truncnorm(-0.5, np.inf), 0),
    ],
)
def test_the_error_of_a_mode_takes_in_the_bias_of_smoothing(posterior, mode):
    x = posterior.rvs((*SHAPE, 100), random_state=np.random.default_rng(0))
    found = dec.decide(dataset({"run": range(100)}, x=x), losses.zero_one("x"))
    misses = abs(found.action - mode)
    assert (misses < 2 * found.action_mcse).mean() >= 0.85
    assert (misses < 4 * found.action_mcse).mean() >= 0.95
    assert found.action_mcse.median() < 3 * np.sqrt((misses**2).mean())


def test_the_mode_of_a_density_is_never_hit():
    draws = {"x": np.random.default_rng(0).lognormal(6, 0.6, 4000)}
    found = dec.decide(draws, dec.losses.zero_one("x"))
    assert found.expected_loss == 1
    assert all(check.passed for check in found.checks)


def test_the_mode_of_counts():
    counts = dataset(x=np.random.default_rng(0).poisson(2.5, SHAPE))
    assert dec.decide(counts, losses.zero_one("x")).action == 2


@pytest.mark.parametrize(
    "loss",
    [losses.squared("x"), losses.absolute("x"), losses.power("x", 1.2), losses.linex("x", 0.3)],
)
@pytest.mark.parametrize("elements", [60, 3000])
def test_errors_allow_for_autocorrelation_in_every_element(loss, elements):
    x = autoregressive(np.random.default_rng(0), (4, 500, elements // 3, 3), 0.7)
    found = dec.decide(
        dataset({"i": range(elements // 3), "j": list("abc")}, x=x).transpose(), loss
    )
    scores = (found.action - getattr(loss, "asymmetry", 0) / -2) / found.action_mcse
    assert set(found.action.dims) == {"i", "j"}
    assert scores.std() == pytest.approx(1, abs=0.05 + 3 / np.sqrt(2 * elements))


@pytest.mark.parametrize("weighted", [False, True])
def test_windows_on_subsets_share_a_sort_and_hold_as_much_as_one_by_one(weighted):
    rng, loss = np.random.default_rng(0), losses.zero_one("x", 0.4)
    values, keep = rng.normal(size=(5, 200)).round(2), rng.random((3, 200)) < 0.5
    weights = rng.random(200) if weighted else None

    def missed(actions):
        return (
            loss.pointwise(values, actions[..., None])
            * keep[:, None]
            @ (weights if weighted else np.ones(200))
        )

    slow = np.array(
        [loss.minimise(values[..., k], None if weights is None else weights[..., k]) for k in keep]
    )
    together = loss.minimise(values[None], keep[:, None] * (1.0 if weights is None else weights))
    np.testing.assert_allclose(missed(together), missed(slow))


@pytest.mark.parametrize("baseline", [None, "accept"])
@pytest.mark.parametrize("chains", [1, 4])
def test_a_test_with_fixed_costs_agrees_with_the_same_loss_on_a_list(chains, baseline):
    x = autoregressive(np.random.default_rng(0), (chains, 400, 9), 0.5) + np.linspace(0, 1.5, 9)
    draws, loss = dataset({"i": range(9)}, x=x), losses.hypothesis(lambda d: d["x"] < 0, 3, 1)
    fast, slow = (
        dec.decide(draws, loss, a, baseline=baseline) for a in (None, ["accept", "reject"])
    )
    xr.testing.assert_allclose(fast.table[list(slow.table)], slow.table)
    for name in ("action", "expected_loss", "mcse", "tied"):
        xr.testing.assert_allclose(getattr(fast, name), getattr(slow, name))


def test_a_large_offset_costs_no_digits():
    found = dec.decide(normal(mean=1e9), losses.squared("x"))
    assert_within_error(found.expected_loss, found.mcse, 1, cap=0.03)


def test_a_ready_made_loss_takes_actions_and_criteria_too():
    draws = dataset({"i": [1, 2]}, x=np.random.default_rng(0).normal([1.2, 7.0], 1, (*SHAPE, 2)))
    assert dec.decide(draws, losses.squared("x"), dec.Integer(0, 5)).action.values.tolist() == [
        1,
        5,
    ]
    careful = dec.decide(DRAWS, losses.squared("x"), criterion=dec.cvar(0.9))
    assert careful.action > 3.5


@pytest.mark.parametrize(("cost", "verdict"), [(19, "reject"), (99, "accept")])
def test_a_test_rejects_below_the_cost_ratio(cost, verdict):
    test = losses.hypothesis(lambda d: d["x"] <= 0, false_rejection=cost, false_acceptance=1)
    found = dec.decide(normal(mean=2), test)
    assert (found.action, found.tied) == (verdict, ())


def test_tests_take_labelled_and_uncertain_costs():
    draws = dataset({"i": ["a", "b"]}, x=np.random.default_rng(0).normal(1, 1, (*SHAPE, 2)))
    costs = xr.DataArray([1.0, 50.0], {"i": ["b", "a"]})
    for cost in (costs, lambda d: costs * (1 + 0 * d["x"].sum("i"))):
        found = dec.decide(draws, losses.hypothesis(lambda d: d["x"] <= 0, cost))
        assert found.action.to_series().to_dict() == {"a": "accept", "b": "reject"}


def test_discoveries_are_the_most_that_keep_to_the_rate():
    means = np.random.default_rng(0).uniform(0, 3, 40)
    draws = dataset({"gene": range(40)}, x=np.random.default_rng(1).normal(means, 1, (*SHAPE, 40)))
    found = dec.decide(draws, losses.false_discovery(lambda d: d["x"] <= 0, 0.05))
    null, rejected = (draws["x"] <= 0).mean(SAMPLES), found.action == "reject"
    assert null[rejected].mean() <= 0.05 < np.mean([*null[rejected], null[~rejected].min()])
    assert null[rejected].max() <= null[~rejected].min()


def test_ranks_follow_expected_ranks_and_not_means():
    rng = np.random.default_rng(0)
    x = np.stack(
        [rng.normal(1, 0.1, SHAPE), 30.0 * (rng.random(SHAPE) < 0.1), rng.normal(2, 0.1, SHAPE)], -1
    )
    found = dec.decide(dataset({"i": list("abc")}, x=x), losses.rank("x", descending=True))
    assert found.action.values.tolist() == [2, 3, 1]
    assert not found.tied.any()


def test_an_estimate_keeps_a_baseline_only_where_it_is_as_good():
    draws = dataset({"i": [1, 2]}, x=np.random.default_rng(0).normal([0, 1], 1, (*SHAPE, 2)))
    found = dec.decide(draws, losses.squared("x"), baseline=0.0)
    assert found.tied.values.tolist() == [True, False]
    assert (found.action == 0).values.tolist() == [True, False]


@pytest.mark.parametrize("name", ["power", "pinball", "linex", "zero_one", "false_discovery"])
def test_an_argument_that_is_text_is_refused(name):
    with pytest.raises(dec.InputError, match="not '5%'"):
        getattr(dec.losses, name)("x", "5%")


def test_two_errors_of_a_quantile_reach_the_next_count_if_it_is_in_doubt():
    # The 0.9 quantile of a Bernoulli(0.102) is 1, and these draws have a few too many zeros.
    x = np.random.default_rng(0).permutation(np.arange(4000) < 395).reshape(4, -1)
    found = dec.decide(dataset(x=1.0 * x), losses.pinball("x", 0.9))
    assert (found.action, found.action_mcse) == (0, 0.5)


UNITS = xr.Dataset(
    {"x": (("unit", *SAMPLES), np.arange(18.0).reshape(3, 2, 3))}, {"unit": [*"abc"]}
)


@pytest.mark.parametrize("action", [[1, 2, 3], np.arange(1, 4), {"c": 3, "a": 1, "b": 2}])
def test_a_plain_action_is_one_for_each_element_wherever_the_draws_lie(action):
    x, labelled = UNITS["x"], xr.DataArray([1, 2, 3], {"unit": UNITS["unit"]})
    xr.testing.assert_equal(losses.squared("x")(UNITS, action), (x - labelled) ** 2)
    score = losses.interval("x", 0.5)(UNITS, (action, 20))
    expected = 20 - labelled + 4 * (labelled - x).clip(0)
    xr.testing.assert_equal(score.transpose(*x.dims), expected.transpose(*x.dims))


def test_a_test_takes_its_actions_and_costs_by_element():
    loss = losses.hypothesis(lambda d: d["x"] < 12, pd.Series({"c": 9, "b": 5, "a": 2}), [1, 1, 7])
    found = loss(UNITS, ["accept", "reject", "accept"])
    assert found.mean(SAMPLES).values.tolist() == [0, 5, 7]


@pytest.mark.parametrize(
    "loss",
    [
        losses.squared("x"),
        losses.rank("x"),
        losses.interval("x"),
        losses.hypothesis(lambda d: d["x"] < 1),
    ],
)
def test_an_action_of_the_wrong_length_is_refused(loss):
    with pytest.raises(dec.PmdecideError, match=r"shape of the action|is a pair"):
        loss(UNITS, np.zeros(4))


def test_a_weighted_estimate_is_not_called_the_mean_or_a_quantile():
    draws = {"x": np.random.default_rng(0).uniform(1, 2, 400)}
    for make, name in [
        (losses.squared, "mean"),
        (losses.absolute, "median"),
        (lambda x, **weight: losses.pinball(x, 0.9, **weight), "0.9 quantile"),
    ]:
        assert f"(the {name})" in str(dec.decide(draws, make("x")))
        assert f"(the weighted {name})" in str(dec.decide(draws, make("x", weight="x")))
