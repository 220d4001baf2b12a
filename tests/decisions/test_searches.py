from itertools import product

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import optimize, stats

import pmdecide as dec
from tests.decisions.common import (
    SAMPLES,
    assert_within_error,
    dataset,
    normal,
    squared,
    stock_cost,
    stores,
)

FEW = normal(shape=(2, 40))
PAIR = {"part": ["a", "b"]}


def labelled(*values):
    return xr.DataArray(list(values), {"part": list("abcdefghijklmnop")[: len(values)]})


def certain(function):
    """A loss of the action alone."""
    return lambda d, a: function(a) + 0 * d["x"]


def test_an_interval_gives_the_action_its_error_and_a_flat_range():
    draws = normal(mean=3)
    found = dec.decide(draws, squared, dec.Continuous(-10, 10))
    assert found.action == pytest.approx(draws["x"].values.mean(), abs=1e-6)
    assert found.action_mcse == pytest.approx(4000**-0.5, rel=0.3)
    reach = 2 * 1.96 * 4000**-0.5
    np.testing.assert_allclose(found.as_good - found.action, [-reach, reach], rtol=0.1)
    assert (found.optimum, found.tied) == ("exact", False)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("bounds", [(None, None), (0, None), (-1e12, 1e12)])
def test_the_scale_of_the_action_does_not_matter(scale, bounds):
    found = dec.decide(FEW, lambda d, a: squared(d, a / scale - 7), dec.Continuous(*bounds))
    assert found.action / scale == pytest.approx(7 + FEW["x"].values.mean(), rel=1e-6)


@pytest.mark.parametrize(
    ("function", "best"),
    [
        (lambda a: abs(a - 3.3), 3.3),
        (lambda a: np.minimum((a + 5) ** 2, 300 * (a - 7.03) ** 2 - 0.01), 7.03),
        (lambda a: -a + 100 * (a > 4), 4),
        (lambda a: a**2 / 20 - np.cos(5 * (a - 1)), (1 - 0.4 * np.pi) * 25 / 25.1),
        (lambda a: xr.where(a < 2, np.inf, a), 2),
        (lambda a: a, -10),
    ],
)
def test_kinks_steps_and_local_minima(function, best):
    found = dec.decide(FEW, certain(function), dec.Continuous(-10, 10))
    assert found.action == pytest.approx(best, abs=1e-5)


def test_a_rounded_action_is_found_with_its_whole_step():
    found = dec.decide(FEW, certain(lambda a: (np.round(a) - 7) ** 2), dec.Continuous(0, 10))
    assert round(found.action) == 7
    assert found.tied
    np.testing.assert_allclose(found.as_good, [6.5, 7.5], atol=0.05)


def test_two_equal_minima_are_a_tie():
    found = dec.decide(normal(), lambda d, a: (a**2 - 4) ** 2 + a * d["x"], dec.Continuous(-3, 3))
    assert found.tied
    assert found.as_good[0] < -1.9 < 1.9 < found.as_good[1]


@pytest.mark.parametrize("upper", [100, 10**9, None])
def test_whole_numbers(upper):
    draws = stores((40,)).squeeze("store", drop=True)
    found = dec.decide(draws, stock_cost, dec.Integer(0, upper))
    assert found.action == np.quantile(draws["demand"], 0.75, method="inverted_cdf")
    assert type(found.action) is int


def test_a_baseline_that_is_as_good_is_kept():
    kept = dec.decide(normal(), squared, dec.Continuous(-1, 1), baseline=0.01)
    left = dec.decide(normal(), squared, dec.Continuous(-1, 1), baseline=0.5)
    assert (kept.action, kept.tied, left.tied) == (0.01, True, False)
    assert_within_error(left.gain.value, left.gain.mcse, 0.25, cap=0.02)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize("per", [None, "part"])
def test_an_allocation_does_not_depend_on_units(scale, per):
    def loss(d, a):
        parts = -scale * labelled(1, 3) * np.sqrt(a) + 0 * d["x"]
        return parts if per else parts.sum("part")

    found = dec.decide(FEW, loss, dec.Continuous(0, None, coords=PAIR, total=1e6), per=per)
    np.testing.assert_allclose(found.action, [1e5, 9e5], rtol=1e-5)
    price = found.constraints.loc["total", "shadow_price"]
    assert price == pytest.approx(scale / (2 * np.sqrt(1e5)), rel=1e-3)


@pytest.mark.parametrize("per", [None, "part"])
def test_a_component_fixed_at_zero_under_a_square_root(per):
    def loss(d, a):
        parts = -labelled(1, 3, 5) * np.sqrt(a) + 0 * d["x"]
        return parts if per else parts.sum("part")

    found = dec.decide(FEW, loss, dec.Continuous(0, labelled(10, 10, 0), total=10), per=per)
    np.testing.assert_allclose(found.action, [1, 9, 0], atol=1e-4)


@pytest.mark.parametrize("kind", ["eq", "ineq"])
def test_a_constraint_given_twice(kind):
    twice = [{"type": kind, "fun": lambda a, k=k: k * (10 - a.sum())} for k in (1, 1e6)]
    actions = dec.Continuous(0, 10, coords=PAIR, constraints=twice)
    found = dec.decide(FEW, certain(lambda a: -(labelled(1, 3) * np.sqrt(a)).sum("part")), actions)
    np.testing.assert_allclose(found.action, [1, 9], atol=1e-4)
    assert found.constraints["binding"].all()
    np.testing.assert_allclose(found.constraints["shadow_price"], [0.5, 0], atol=1e-3)


@pytest.mark.slow
def test_a_curved_constraint_binds_and_a_slack_one_does_not():
    limits = {"disc": lambda a: 25 - (a**2).sum(), "cap": lambda a: 100 - a.sum()}
    actions = dec.Continuous(None, None, coords=PAIR, constraints=limits)
    found = dec.decide(FEW, certain(lambda a: -(labelled(3, 4) * a).sum("part")), actions)
    np.testing.assert_allclose(found.action, [3, 4], atol=1e-4)
    assert found.constraints["binding"].to_dict() == {"disc": True, "cap": False}
    np.testing.assert_allclose(found.constraints["shadow_price"], [0.5, 0], atol=1e-4)


def parts(a):
    return [a.isel(part=i, drop=True) for i in range(a.sizes["part"])]


@pytest.mark.parametrize(
    ("function", "best", "within"),
    [
        pytest.param(
            lambda x, y: 10 * abs(x - 2 * y) + abs(x + y - 3), (2, 1), 1e-4, marks=pytest.mark.slow
        ),
        (lambda x, y: (np.round(x) - 3) ** 2 + (np.round(y) + 2) ** 2, (3, -2), 0.5),
        (lambda x, y: sum((t - 1) ** 2 - 10 * np.cos(6 * (t - 1)) for t in (x, y)), (1, 1), 1e-4),
        pytest.param(
            lambda x, y: 100 * (y - x**2) ** 2 + (1 - x) ** 2, (1, 1), 1e-3, marks=pytest.mark.slow
        ),
        pytest.param(
            lambda x, y: -x - y + 100 * (x > 1) + 100 * (y > 2),
            (1, 2),
            1e-4,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_vectors_with_ridges_steps_and_local_minima(function, best, within):
    actions = dec.Continuous(-5, 5, coords=PAIR)
    found = dec.decide(FEW, certain(lambda a: function(*parts(a))), actions)
    np.testing.assert_allclose(found.action, best, atol=within)
    assert found.optimum == "local"


def test_a_portfolio_matches_its_closed_form_within_its_errors():
    means, cov = np.array([0.3, 0.2, 0.1]), np.array([[1, 0.6, 0], [0.6, 1, 0.3], [0, 0.3, 1]])
    returns = np.random.default_rng(0).multivariate_normal(means, cov, (4, 1000))

    def utility(d, a):
        gain = (d["r"] * a).sum("part")
        return gain - gain**2 / 2

    coords = {"part": list("abc")}
    actions = dec.Continuous(None, None, coords=coords, total=1)
    found = dec.decide(dataset(coords, r=returns), utility=utility, actions=actions)
    system = np.block([[cov + np.outer(means, means), np.ones((3, 1))], [np.ones(3), 0]])
    *best, price = np.linalg.solve(system, [*means, 1])
    assert_within_error(found.action, found.action_mcse, best, cap=0.04)
    assert_within_error(*found.constraints.loc["total", ["shadow_price", "mcse"]], price, cap=0.03)


@pytest.mark.slow
def test_a_cvar_portfolio_matches_the_linear_programme():
    returns = np.random.default_rng(0).normal([0.1, 0.2, 0.3], [0.5, 1, 2], (2, 200, 3))
    coords = {"part": list("abc")}
    found = dec.decide(
        dataset(coords, r=returns),
        lambda d, a: -(d["r"] * a).sum("part"),
        dec.Continuous(0, 1, coords=coords, total=1),
        criterion=dec.cvar(0.8),
    )
    exact = optimize.linprog(
        np.r_[np.zeros(3), 1, np.full(400, 1 / 80)],
        np.hstack([-returns.reshape(400, 3), -np.ones((400, 1)), -np.eye(400)]),
        np.zeros(400),
        [np.r_[np.ones(3), np.zeros(401)]],
        [1],
        [(0, 1)] * 3 + [(None, None)] + [(0, None)] * 400,
    )
    assert found.evaluate(found.action).expected_loss == pytest.approx(exact.fun, rel=1e-5)


@pytest.mark.parametrize(
    "limit", [{"total": 17}, {"max_total": 17}, {"max_total": 36}, {"total": 30}]
)
@pytest.mark.parametrize("setup", [0, 6])
def test_a_shared_total_of_whole_numbers_is_exact_convex_or_not(limit, setup):
    draws = stores((3, 6, 9), shape=(2, 100))

    def loss(d, a):
        return stock_cost(d, a) + setup * (a > 0) + setup * (a > 4)

    found = dec.decide(draws, loss, dec.Integer(0, 12, **limit), per="store")
    table = loss(draws, xr.DataArray(np.arange(13), dims="k")).mean(SAMPLES).values
    ((kind, total),) = limit.items()
    plans = [
        p
        for p in product(range(13), repeat=3)
        if sum(p) == total or (kind != "total" and sum(p) < total)
    ]
    least = min(table[range(3), plan].sum() for plan in plans)
    assert tuple(found.action.values) in plans
    assert table[range(3), found.action].sum() == pytest.approx(least)
    assert found.optimum == "exact"


@pytest.mark.parametrize("kind", [dec.Continuous, dec.Integer])
@pytest.mark.parametrize("per", [None, "part"])
@pytest.mark.parametrize(("upper", "price"), [(None, 5), (10, 2)])
def test_the_shadow_price_where_one_unit_takes_the_total(kind, per, upper, price):
    def utility(d, a):
        returns = labelled(5, 2, 1) * a + 0 * d["x"]
        return returns if per else returns.sum("part")

    actions = kind(0, upper, coords=labelled(5, 2, 1).coords, total=10)
    found = dec.decide(FEW, utility=utility, actions=actions, per=per)
    assert found.action.values.tolist() == [10, 0, 0]
    assert found.constraints.loc["total", "shadow_price"] == pytest.approx(price)


def test_the_shadow_price_is_the_gain_from_one_more():
    def solved(total):
        return dec.decide(stores(), stock_cost, dec.Integer(0, 120, max_total=total), per="store")

    tight, looser, free = solved(110), solved(111), solved(300)
    gain = (
        tight.evaluate(tight.action).expected_loss - looser.evaluate(looser.action).expected_loss
    ).sum()
    assert tight.constraints.loc["max_total", "shadow_price"] == pytest.approx(
        float(gain), rel=1e-6
    )
    assert free.constraints.loc["max_total"].tolist() == [False, 0, 0]


def test_s_shaped_returns_are_not_spread_thin():
    def utility(d, a):
        return labelled(1, 1.1, 1.2) * a**4 / (a**4 + 5**4) + 0 * d["x"]

    actions = dec.Continuous(0, 9, coords={"part": list("abc")}, total=9)
    found = dec.decide(FEW, utility=utility, actions=actions, per="part")
    np.testing.assert_allclose(found.action, [0, 0, 9], atol=1e-3)


@pytest.mark.parametrize("kind", [dec.Integer, dec.Continuous])
@pytest.mark.slow
def test_a_summed_loss_finds_what_per_does(kind):
    draws = stores(np.linspace(10, 50, 14), shape=(2, 100))
    actions = kind(0, 80, coords={"store": draws["store"]}, max_total=380)
    apart = dec.decide(draws, stock_cost, actions, per="store")
    together = dec.decide(draws, lambda d, a: stock_cost(d, a).sum("store"), actions)
    assert together.evaluate(apart.action).regret == pytest.approx(0, abs=0.02)


def test_a_budget_on_whole_numbers_solves_the_knapsack():
    rng = np.random.default_rng(0)
    coords = {"part": np.arange(25)}
    value, price = (xr.DataArray(rng.uniform(1, 9, 25), coords) for _ in range(2))
    actions = dec.Integer(0, 1, coords=coords, constraints=lambda a: 40 - (price * a).sum())
    found = dec.decide(FEW, utility=certain(lambda a: value * a), actions=actions, per="part")
    limit = optimize.LinearConstraint(price.values, 0, 40)
    exact = optimize.milp(-value.values, constraints=limit, integrality=1, bounds=(0, 1))
    assert found.total.value == pytest.approx(-exact.fun)


def test_few_whole_numbers_are_all_scored():
    actions = dec.Integer(0, 9, coords=PAIR, constraints=lambda a: a.sum() % 7 == 0)
    found = dec.decide(FEW, certain(lambda a: ((a - labelled(2, 4.2)) ** 2).sum("part")), actions)
    assert (found.action.values.tolist(), found.optimum) == ([2, 5], "exact")


def test_bounds_are_matched_by_label():
    upper = pd.Series({"s2": 50, "s0": 10, "s1": 100})
    found = dec.decide(stores(), stock_cost, dec.Integer(0, upper), per="store")
    assert found.action.sel(store=["s0", "s2"]).values.tolist() == [10, 50]


def test_one_number_under_a_constraint_has_a_shadow_price():
    actions = dec.Continuous(0, 10, constraints={"cap": lambda a: 4 - a**2})
    found = dec.decide(FEW, certain(lambda a: (a - 5) ** 2), actions)
    assert found.action == pytest.approx(2)
    assert found.constraints.loc["cap", "shadow_price"] == pytest.approx(1.5, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("per", ["store", None])
def test_the_errors_of_an_allocation_cover(per):
    means, sds, scores = np.array([20.0, 40, 60]), np.array([2.0, 4, 8]), []
    best = means + sds * (110 - means.sum()) / sds.sum()
    coords = {"store": list("abc")}
    for seed in range(60 if per else 20):
        draws = dataset(coords, demand=np.random.default_rng(seed).normal(means, sds, (4, 500, 3)))
        loss = stock_cost if per else lambda d, a: stock_cost(d, a).sum("store")
        found = dec.decide(draws, loss, dec.Continuous(0, 99, coords=coords, total=110), per=per)
        price, mcse = found.constraints.loc["total", ["shadow_price", "mcse"]]
        truth = 3 - 4 * stats.norm.cdf(-10 / 14)
        scores.append([*((found.action - best) / found.action_mcse).values, (price - truth) / mcse])
    assert 0.88 <= (np.abs(scores) < 1.96).mean() <= 0.99


def test_a_wide_range_of_whole_numbers_is_exact_for_convex_losses():
    draws = stores((2e4, 4e4, 6e4), shape=(2, 100))
    found = dec.decide(draws, stock_cost, dec.Integer(0, None, total=119_950), per="store")
    cost = stock_cost(draws, found.action + xr.DataArray([-1, 0, 1], dims="k")).mean(SAMPLES)
    last, following = -cost.diff("k").transpose("k", "store").values
    assert (found.action.sum(), found.optimum) == (119_950, "exact")
    assert following.max() <= last.min() + 1e-9


MANY = xr.DataArray(np.random.default_rng(1).uniform(1, 9, 20), {"part": np.arange(20)})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "total", "least", "within"),
    [
        (lambda a: abs(a - MANY).sum("part"), None, 0, 1e-4),
        (lambda a: ((np.round(a) - np.round(MANY)) ** 2).sum("part"), None, 0, 0),
        (lambda a: (MANY / (a + 1)).max("part"), 80, MANY.values.sum() / 100, 1e-3),
    ],
)
def test_many_components_with_kinks_and_steps(function, total, least, within):
    actions = dec.Continuous(0, 10, coords=MANY.indexes, total=total)
    assert dec.decide(FEW, certain(function), actions).expected_loss == pytest.approx(
        least, abs=within
    )


def spend(size, limit, power=0.5):
    """The action's gain is the sum of k * a_k ** power, for k from 1 to `size`."""
    worth = labelled(*range(1, size + 1))
    actions = dec.Continuous(0, 10, coords={"part": worth.part}, constraints=limit)
    return dec.decide(FEW, certain(lambda a: -(worth * a**power).sum("part")), actions)


@pytest.mark.parametrize(
    ("size", "limit"), [(2, lambda a: a.values.sum() == 10), (14, lambda a: a.values.sum() <= 10)]
)
def test_a_true_or_false_constraint_whose_edge_cannot_be_followed_is_refused(size, limit):
    with pytest.raises(dec.ActionError, match="says only True or False"):
        spend(size, limit)


@pytest.mark.parametrize(
    ("size", "limit", "power", "gain"),
    [
        (2, lambda a: a.values.sum() <= 10, 0.5, np.sqrt(50)),
        pytest.param(3, lambda a: a.values.sum() <= 10, 1, 30, marks=pytest.mark.slow),
        (14, lambda a: a.values.sum() <= 200, 1, 1050),
        (2, None, 1, 30),
    ],
)
def test_other_true_or_false_constraints_are_solved(size, limit, power, gain):
    assert spend(size, limit, power).expected_loss == pytest.approx(-gain, rel=1e-4)


def test_a_tight_true_or_false_budget_on_many_whole_numbers_is_not_called_infeasible():
    worth = labelled(1, 2, 3)
    actions = dec.Integer(0, 999, coords={"part": worth.part}, constraints=lambda a: a.sum() <= 14)
    with pytest.raises(dec.ActionError, match="says only True or False"):
        dec.decide(FEW, certain(lambda a: -(worth * np.sqrt(a)).sum("part")), actions)


RATES = dataset(
    {"part": list("abc")}, x=np.random.default_rng(0).normal([3, 2, 1], 0.5, (2, 50, 3))
)


@pytest.mark.parametrize("synergy", [0, 0.1])
def test_a_budget_on_whole_packs_gives_the_best_packs(synergy):
    def utility(d, a):
        returns = (d["x"] * np.sqrt(a)).sum("part")
        return returns + synergy * np.log1p(a.prod("part")) if synergy else returns

    def room(a):
        return 20 - np.ceil(a.data) @ np.array([3, 2, 1])

    actions = dec.Continuous(0, 10, coords={"part": RATES.part}, constraints=room)
    found = dec.decide(RATES, utility=utility, actions=actions)
    packs = np.array([p for p in product(range(11), repeat=3) if np.dot(p, [3, 2, 1]) <= 20])
    worth = np.sqrt(packs) @ RATES["x"].mean(SAMPLES).values + synergy * np.log1p(packs.prod(1))
    np.testing.assert_allclose(found.action, packs[worth.argmax()], atol=1e-5)


@pytest.mark.parametrize(
    "room",
    [
        lambda a: 2 - np.ceil(a.values.sum() / 4),
        pytest.param(lambda a: a.values.sum() <= 8, marks=pytest.mark.slow),
    ],
)
def test_an_edge_without_a_slope_leaves_the_action_its_error(room):
    blind, plain = (
        dec.decide(
            RATES,
            utility=lambda d, a: (d["x"] * np.sqrt(a)).sum("part"),
            actions=dec.Continuous(0, 10, coords={"part": RATES.part}, constraints=limit),
        )
        for limit in (room, lambda a: 8 - a.values.sum())
    )
    np.testing.assert_allclose(blind.action, plain.action, atol=0.01)
    np.testing.assert_allclose(blind.action_mcse, plain.action_mcse, rtol=0.2)


@pytest.mark.parametrize(("power", "best", "error"), [(2, np.mean, 1), (1, np.median, 1.253)])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (1.7e9 - 100, 1.7e9 + 130)])
def test_a_time_stamp_is_found_with_its_error(power, best, error, bounds):
    draws = normal(mean=1.7e9, shape=(4, 1000))
    found = dec.decide(draws, lambda d, a: abs(d["x"] - a) ** power, dec.Continuous(*bounds))
    error /= np.sqrt(4000)
    assert abs(found.action - best(draws["x"].values)) < error / 10
    assert float(found.action_mcse) == pytest.approx(error, rel=0.35)


@pytest.mark.parametrize("chance", [0.1, 0.9])
def test_a_time_stamp_is_found_under_a_constraint(chance):
    draws = normal(mean=1.7e9, shape=(4, 1000))
    in_time = dec.chance(lambda d, a: d["x"] <= a, at_least=chance)
    times = dec.Continuous(1.7e9 - 100, 1.7e9 + 130)
    found = dec.decide(draws, squared, times, subject_to={"in time": in_time})
    truth = 1.7e9 + max(stats.norm.ppf(chance), 0)
    assert_within_error(found.action, found.action_mcse, truth, cap=0.04)


@pytest.mark.parametrize("kind", [dec.Continuous, dec.Integer])
def test_the_error_covers_a_stretch_that_is_flat_only_on_the_draws(kind):
    """Stock is free, so the cap is best, but no draw of the demand comes near it."""
    for seed in range(5):
        draws = dataset(x=np.random.default_rng(seed).lognormal(4, 0.4, (4, 250)))
        found = dec.decide(draws, utility=lambda d, a: np.minimum(a, d["x"]), actions=kind(0, 400))
        assert 400 - found.action <= 2.01 * found.action_mcse


def test_a_plateau_that_owes_nothing_to_the_draws_is_no_error():
    found = dec.decide(FEW, certain(lambda a: np.maximum(30 - a, 0)), dec.Continuous(0, 100))
    assert found.tied
    assert found.action_mcse == 0


@pytest.mark.parametrize("kind", [dec.Continuous, dec.Integer])
@pytest.mark.parametrize("size", [2, 14])
def test_the_error_of_a_vector_covers_a_stretch_that_is_flat_only_on_the_draws(kind, size):
    for seed in range(3):
        demand = np.random.default_rng(seed).lognormal(4, 0.4, (4, 100, size))
        found = dec.decide(
            dataset({"part": range(size)}, x=demand),
            utility=lambda d, a: np.minimum(a, d["x"]).sum("part") ** 0.5,
            actions=kind(0, 400, coords={"part": range(size)}),
        )
        assert (400 - found.action <= 2.01 * found.action_mcse).all()
        assert (found.as_good.sel(bound="upper") == 400).all()


FIRST, TIED = labelled(1, 0, 0), labelled(-5, -5, 0)


def two_valleys(d, a):
    return a * (a - 2) ** 2 + a * d["x"]


def linked_valleys(d, a):
    first, second = parts(a)
    return two_valleys(d, first) + (second - first / 2) ** 2


def linear(d, a):
    return a * (TIED + FIRST * d["x"])


NEAR_TIES = {
    "two valleys": (two_valleys, dec.Continuous(0, 3), {}, 2),
    "two bounds": (lambda d, a: a * d["x"], dec.Continuous(0, 3), {}, 3),
    "whole numbers": (lambda d, a: a * (a - 1 + d["x"]), dec.Integer(0, 9), {}, 1),
    "a set-up cost under a total": (
        lambda d, a: (a - 4) ** 2 + (a > 0) * FIRST * (24 + d["x"]),
        dec.Continuous(0, None, coords=FIRST.coords, total=12),
        {"per": "part"},
        4,
    ),
    "a shared budget": (
        linear,
        dec.Continuous(0, 9, coords=FIRST.coords),
        {"per": "part", "subject_to": dec.expected(lambda d, a: a, at_most=4)},
        4,
    ),
    "a linear programme": (
        lambda d, a: linear(d, a).sum("part"),
        dec.Continuous(0, 9, coords=FIRST.coords, constraints=lambda a: 4 - a.sum()),
        {},
        4,
    ),
    "a vector": (linked_valleys, dec.Continuous(0, 3, coords=PAIR), {}, 2),
}
"""The first component is best at zero if the mean of x is above zero, and else at the number."""


@pytest.mark.parametrize("name", NEAR_TIES)
def test_the_error_reaches_another_optimum_only_while_the_draws_leave_it_open(name):
    loss, actions, options, other = NEAR_TIES[name]
    noise = normal(shape=(4, 250))
    for z in (3, 8):
        draws = (noise - noise.mean()) / noise.std() + z / np.sqrt(1000)
        found = dec.decide(draws, loss, actions, **options)
        assert np.ravel(found.action)[0] == 0
        assert (other <= 4 * np.ravel(found.action_mcse)[0]) == (z < 4)


@pytest.mark.parametrize(("misses", "is_open"), [(130, True), (180, False)])
def test_the_error_of_a_whole_number_reaches_one_that_may_be_feasible(misses, is_open):
    """At the bound, 100 of these draws would miss, give or take 9.5."""
    demand = np.random.default_rng(0).permutation(np.arange(1000) < misses).reshape(4, -1)
    service = dec.chance(lambda d, a: d["x"] <= a, at_least=0.9)
    found = dec.decide(dataset(x=1 * demand), lambda d, a: a, dec.Integer(0, 5), subject_to=service)
    assert found.action == 1
    assert (4 * found.action_mcse >= 1) == is_open


@pytest.mark.parametrize("per", [None, "site"])
@pytest.mark.parametrize(("misses", "is_open"), [(130, True), (180, False)])
def test_the_error_of_a_plan_reaches_one_that_may_be_feasible(misses, is_open, per):
    """The first site needs 3 in most draws and 4 in the rest, and the second is of no use."""
    demand = np.random.default_rng(0).permutation(np.arange(1000) < misses).reshape(4, -1)
    sites = {"site": ["near", "far"]}
    use = xr.DataArray([1, 0], sites)

    def loss(d, a):
        return a if per else a.sum("site") + a.prod("site")

    supply = dec.expected(lambda d, a: d["x"] - (use * a).sum("site"), at_most=0.1)
    plans = dec.Integer(0, 5, coords=sites)
    found = dec.decide(dataset(x=3 + demand), loss, plans, subject_to=supply, per=per)
    assert found.action.values.tolist() == [4, 0]
    assert (4 * found.action_mcse >= 1).values.tolist() == [is_open, False]


@pytest.mark.parametrize("count", [40, 100])
def test_the_errors_of_many_whole_numbers_under_one_bound_reach_the_true_plan(count):
    rng, sites = np.random.default_rng(count), {"site": np.arange(count)}
    wanted, price = (xr.DataArray(rng.uniform(*ends, count), sites) for ends in [(4, 12), (1, 3)])
    budget = dec.expected(
        lambda d, a: (d["x"] * a).sum("site"), at_most=0.7 * float((wanted * price).sum())
    )

    def plan(noise):
        draws = dataset(sites, x=price.values + noise * rng.normal(size=(4, 250, count)))
        return dec.decide(
            draws, lambda d, a: (wanted - a) ** 2, dec.Integer(0, 15), per="site", subject_to=budget
        )

    exact, found = plan(0), [plan(0.5) for _ in range(5)]
    misses = np.array([abs(own.action - exact.action) for own in found])
    errors = np.array([own.action_mcse for own in found])
    assert not exact.action_mcse.any()
    assert (misses <= 4 * errors).all()
    assert 0.5 < np.linalg.norm(errors) / np.linalg.norm(misses) < 2


def test_whole_numbers_that_fill_a_bound_on_other_draws_have_an_error():
    rng, sites = np.random.default_rng(200), {"site": np.arange(200)}
    wanted, price, weight = (
        xr.DataArray(rng.uniform(*ends, 200), sites) for ends in [(4, 12), (1, 3), (0.5, 2)]
    )
    budget = dec.expected(lambda d, a: d["x"] * a, at_most=0.7 * float((wanted * price).sum()))

    def plan(inflation):
        return dec.decide(
            dataset(sites, x=price.values * (1 + inflation)),
            lambda d, a: weight * (wanted - a) ** 2,
            dec.Integer(0, 15),
            per="site",
            subject_to=budget,
        )

    exact = plan(np.zeros((4, 250, 1)))
    for seed in range(3):
        found = plan(np.random.default_rng(seed).normal(0, 0.3, (4, 250, 1)))
        assert (abs(found.action - exact.action) <= 4 * found.action_mcse).all()
        assert (found.action_mcse == 0).mean() > 0.5


def test_a_loss_need_not_be_defined_where_the_total_is_broken():
    """The best Sharpe ratio holds only the asset that pays. Holding nothing has none."""
    means, assets = np.array([-0.1, 0.3, -0.1]), {"asset": list("abc")}
    returns = np.random.default_rng(0).normal(means, 0.2, (4, 250, 3))
    draws = xr.Dataset({"r": ((*SAMPLES, "asset"), returns)}, assets)

    def sharpe(d, weights):
        gain = (d["r"] * weights).sum("asset")
        return gain / gain.std(SAMPLES)

    found = dec.decide(draws, utility=sharpe, actions=dec.Continuous(0, 1, coords=assets, total=1))
    assert found.action.values == pytest.approx([0, 1, 0])


def test_a_joint_chance_on_counts_binds():
    counts = np.random.default_rng(0).poisson([5, 9], (4, 250, 2))
    found = dec.decide(
        xr.Dataset({"x": ((*SAMPLES, "part"), counts)}, PAIR),
        lambda d, a: a,
        dec.Integer(0, 40),
        per="part",
        subject_to=dec.chance(lambda d, a: (d["x"] > a).any("part"), at_most=0.1),
    )
    assert found.constraints["binding"].all()
    assert (found.constraints["shadow_price"] > 0).all()


@pytest.mark.parametrize("limit", ["total", "max_total"])
@pytest.mark.parametrize("least", [(3, 3, 3, 3), (0.7, 0.7, 0.7, 0.7), (2000, 3000, 2500, 4000)])
def test_minimum_spends_that_use_up_the_total_exactly(limit, least):
    floor, total = labelled(*least), round(sum(least[:3]), 9)

    def sales(d, a):
        return labelled(10, 10, 10, 5) * np.log1p(a / floor) * (a >= floor) + 0 * d["x"]

    actions = dec.Continuous(0, None, **{limit: total})
    found = dec.decide(
        FEW.assign_coords(part=floor["part"]), utility=sales, actions=actions, per="part"
    )
    np.testing.assert_allclose(found.action, [*least[:3], 0])


@pytest.mark.parametrize("limit", ["total", "max_total"])
def test_lower_bounds_that_use_up_the_total_and_a_rounding_error(limit):
    least = labelled(0.1, 0.2, 0, 0)

    def sales(d, a):
        return np.log1p(a) * (a >= 0.15) + 0 * d["x"]

    actions = dec.Continuous(least, None, **{limit: 0.3})
    draws = FEW.assign_coords(part=least["part"])
    found = dec.decide(draws, utility=sales, actions=actions, per="part")
    np.testing.assert_array_equal(found.action, least)
