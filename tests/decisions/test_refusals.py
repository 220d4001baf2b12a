import numpy as np
import pytest
import xarray as xr

import pmdecide as dec
from tests.decisions.common import (
    SHAPE,
    WAYS,
    autoregressive,
    dataset,
    normal,
    squared,
    stock_cost,
    stores,
)

PAIR = {"part": ["a", "b"]}
SMALL = normal(shape=(2, 50))
STORES = stores(shape=(2, 50))
MISTYPED = xr.DataArray([1, 2, 3], {"store": ["s0", "s1", "S2"]})


def summed(d, a):
    return stock_cost(d, a).sum("store")


@pytest.mark.parametrize(
    ("draws", "loss", "actions", "options", "message"),
    [
        (SMALL, lambda d, a: np.log(d["x"] + a), [9, 1], {}, r"action '1' is NaN in \d+ of 100"),
        (SMALL, lambda d, a: np.sqrt(d["x"] + a), dec.Continuous(0, 9), {}, "NaN"),
        (SMALL, lambda d, a: d["x"] - np.inf, ["go"], {}, "'go' is -inf"),
        (STORES, lambda d, a: np.sqrt(d["demand"] - a).sum("store"), [0, 20], {}, "NaN.*skip"),
        (STORES.where(STORES["demand"] != 20), summed, [30], {}, "NaN.*skip"),
        (STORES.where(STORES["demand"] != 20), dec.losses.absolute("demand"), None, {}, "'s0'"),
        (STORES.where(STORES["demand"] != 20), dec.losses.squared("demand"), None, {}, "'s0'"),
        (
            STORES.where(STORES["demand"] != 20),
            dec.losses.hypothesis(lambda d: d["demand"] > 9),
            None,
            {},
            "NaN",
        ),
        (
            STORES,
            lambda d, a: (MISTYPED * stock_cost(d, a)).sum("store"),
            [1],
            {},
            "'s2' and 'S2'|'S2' and 's2'",
        ),
        (STORES, dec.losses.squared(lambda d: d["demand"] * MISTYPED), None, {}, "S2"),
        (STORES, stock_cost, [1, 2], {}, "leftover dimension 'store'"),
        (STORES, summed, [1, 2], {"per": "store"}, "no dimension 'store'"),
        (
            STORES,
            lambda d, a: stock_cost(d, a) + a.sum("store"),
            dec.Integer(0, 9),
            {"per": "store"},
            "another",
        ),
        (SMALL, lambda d, a: squared(d, a).mean(), [1, 2], {}, "already averaged"),
        (SMALL, lambda d, a: squared(d, a).mean("draw"), [1, 2], {}, "already averaged"),
        (SMALL, lambda d, a: d["y"] * a, [1, 2], {}, "'y'"),
        (SMALL, lambda d, a: None, [1, 2], {}, "NoneType"),
        (SMALL, lambda d, a: d["x"] + 1j * a, [1, 2], {}, "type complex128"),
    ],
)
def test_a_bad_loss_is_named(draws, loss, actions, options, message):
    with pytest.raises(dec.LossError, match=message):
        dec.decide(draws, loss, actions, **options)


def test_masking_with_where_is_no_fault():
    found = dec.decide(
        STORES, lambda d, a: (d["demand"] - a).where(d["demand"] > a).sum("store"), [0, 99]
    )
    assert found.action == 99


def falling(d, a):
    return (0 * d["x"] - a).sum("part")


@pytest.mark.parametrize(
    ("loss", "actions", "message"),
    [
        (squared, [], "empty"),
        (squared, dec.Continuous(2, 1), "between the bounds 2 and 1"),
        (squared, dec.Integer(0.2, 0.8), "No whole number lies between the bounds 0.2 and 0.8"),
        (falling, dec.Continuous(0, 1, coords=PAIR, total=3), "total is 3"),
        (
            falling,
            dec.Continuous(0, 1, coords=PAIR, constraints={"floor": lambda a: a.sum() - 3}),
            "floor",
        ),
        (
            falling,
            dec.Integer(0, 99999, coords=PAIR, constraints=lambda a: -1 - a.sum()),
            "feasible",
        ),
        (squared, dec.Continuous(0, 1, constraints=lambda a: a - 2), "feasible"),
        (falling, dec.Continuous(0, 1, coords=PAIR, constraints=lambda a: a.loc["c"]), "a label"),
        (lambda d, a: d["x"] + np.inf, [1, 2], "ruled out"),
        (lambda d, a: d["x"] - a, dec.Continuous(0, None), "unbounded.*grows"),
        (lambda d, a: d["x"] + a, dec.Integer(None, 0), "unbounded.*falls"),
        (lambda d, a: d["x"] + np.exp(-a), dec.Continuous(0, None), "unbounded"),
        (lambda d, a: d["x"] - np.log(a), dec.Continuous(1, None), "unbounded"),
        (falling, dec.Continuous(0, None, coords=PAIR), "unbounded.*part"),
        (
            lambda d, a: d["x"] + np.exp(-a).sum("part"),
            dec.Continuous(0, None, coords=PAIR),
            "unbounded",
        ),
        (
            lambda d, a: d["x"] + a.sum("part") - 9 * a.min("part"),
            dec.Continuous(0, None, coords=PAIR),
            "unbounded",
        ),
        (
            lambda d, a: d["x"] + a.sum("part") - 9 * a.min("part"),
            dec.Integer(0, None, coords=PAIR),
            "unbounded",
        ),
        (
            lambda d, a: falling(d, a) + (a.sel(part="a") - a.sel(part="b")) ** 2,
            dec.Continuous(0, None, coords=PAIR),
            "unbounded",
        ),
        (
            falling,
            dec.Continuous(
                0,
                9,
                coords={"part": range(4)},
                constraints={"type": "eq", "fun": lambda a: a.max() - a.min()},
            ),
            "crease",
        ),
        (
            lambda d, a: d["x"] + a.sel(part="a"),
            dec.Continuous(None, None, coords=PAIR, total=1),
            "unbounded",
        ),
    ],
)
def test_a_bad_action_set_is_named(loss, actions, message):
    with pytest.raises(dec.ActionError, match=message):
        dec.decide(SMALL, loss, actions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"utility": squared}, "either"),
        ({"actions": None}, "No actions"),
        ({"per": "shop"}, "'shop'"),
        ({"baseline": 7}, "baseline 7"),
        ({"criterion": 0.95}, "cvar"),
        ({"weights": np.ones(3)}, "shape"),
        ({"weights": -np.ones(100)}, "not logs"),
        ({"parameters": {"x": 1}}, "Rename"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(dec.PmdecideError, match=message):
        dec.decide(SMALL, **({"loss": squared, "actions": [1, 2]} | options))


@pytest.mark.parametrize("actions", [range(250_000), range(10**15)])
def test_a_billion_cells_are_refused_before_the_loss_is_called(actions):
    with pytest.raises(dec.LimitError, match="max_cells"):
        dec.decide(normal(), lambda d, a: pytest.fail("called"), actions)


@pytest.mark.parametrize(
    ("loss", "actions"),
    [
        *WAYS,
        (dec.losses.absolute("x"), None),
        (dec.losses.hypothesis(lambda d: d["x"] < 0.5), None),
    ],
)
def test_chains_that_disagree_are_refused(loss, actions):
    draws = normal(shape=(4, 250), sd=0.3) + xr.DataArray([0, 0, 0, 1.0], dims="chain")
    with pytest.raises(dec.DrawsError, match="chains disagree"):
        dec.decide(draws, loss, actions)


def test_chains_that_disagree_about_a_split_are_refused():
    draws = stores() + xr.DataArray(np.outer([0, 0, 0, 1], [9, 0, -9]), dims=("chain", "store"))
    with pytest.raises(dec.DrawsError, match="chains disagree"):
        dec.decide(draws, stock_cost, dec.Integer(0, 90, total=120), per="store")


def test_chains_that_differ_but_agree_on_the_action_get_a_wide_error():
    draws = normal(sd=0.1) + xr.DataArray([5, 5, 5, 6.0], dims="chain")
    found = dec.decide(draws, lambda d, a: -a * d["x"], [0, 1])
    assert (found.action, found.mcse > 0.1) == (1, True)
    assert [check.name for check in found.checks if not check.passed] == ["Chains"]


def test_slow_chains_are_not_taken_to_disagree():
    for seed in range(20):
        draws = dataset(x=autoregressive(np.random.default_rng(seed), SHAPE, 0.95))
        assert dec.decide(draws, squared, [-0.1, 0.0, 0.1]).action in (-0.1, 0, 0.1)


@pytest.mark.parametrize(
    ("loss", "actions", "message"),
    [
        (lambda d, a: a if d["x"] > 0 else 0, [1, 2], "as one condition, at action '1'"),
        (dec.losses.hypothesis(lambda d: -1 < d["x"] < 1), None, "as one condition"),
        (lambda d, a: d.zz - a, [1, 2], "at action '1': 'zz'. The draws hold 'x'"),
        (lambda d, a: d.x.zz - a, dec.Continuous(0, 1), "'zz'. It was asked of a DataArray"),
        (dec.losses.squared(lambda d: d.zz), None, "'zz'. The draws hold 'x'"),
        (dec.losses.hypothesis(lambda d: d["z"] < 1), None, "does not exist"),
        (dec.losses.squared("x", weight=lambda d: d["z"]), None, "does not exist"),
    ],
)
def test_a_common_mistake_in_a_function_of_the_draws_is_explained(loss, actions, message):
    with pytest.raises(dec.LossError, match=message):
        dec.decide(SMALL, loss, actions)


@pytest.mark.parametrize(
    ("loss", "actions", "message"),
    [
        (lambda d: d["x"], [1, 2], r"loss is called with \(draws, action\), but it takes \(d\)"),
        (lambda d, a, cost: d["x"], [1, 2], "missing a required argument: 'cost'"),
        (dec.losses.squared(lambda d, a: d["x"]), None, r"called with \(draws\)"),
        (squared, dec.Continuous(0, 1, constraints=lambda d, a: a), r"called with \(action\)"),
    ],
)
def test_a_function_with_the_wrong_arguments_is_named(loss, actions, message):
    with pytest.raises(dec.InputError, match=message):
        dec.decide(SMALL, loss, actions)


def test_an_error_of_the_users_own_is_left_as_it_was_raised():
    with pytest.raises(AttributeError, match="zz"):
        dec.decide(SMALL, lambda d, a: np.zz(d["x"]), [1, 2])
    with pytest.raises(TypeError, match="len"):
        dec.decide(SMALL, lambda d, a: len(), [1, 2])


def along(dim):
    return SMALL.expand_dims({dim: ["a", "b"]}, axis=-1)


@pytest.mark.parametrize("dim", ["action", "bound", "mcse", "tied"])
def test_a_dimension_that_is_named_like_a_column_of_the_result_is_refused(dim):
    vector = dec.Continuous(-1, 1, coords={dim: ["a", "b"]})
    for call in [
        lambda: dec.decide(along(dim), dec.losses.squared("x")),
        lambda: dec.decide(along(dim), squared, [0, 1], per=dim),
        lambda: dec.decide(SMALL, lambda d, a: squared(d, a).sum(dim), vector),
    ]:
        with pytest.raises(dec.InputError, match=rf"draws.rename\({dim}='item'\)"):
            call()


@pytest.mark.parametrize("dim", ["regret", "gain"])
def test_a_column_that_only_a_search_adds_leaves_its_name_to_an_estimate(dim):
    found = dec.decide(along(dim), dec.losses.squared("x"))
    np.testing.assert_allclose(found.summary()["action"], SMALL["x"].mean())
    with pytest.raises(dec.InputError, match=rf"draws.rename\({dim}='item'\)"):
        dec.decide(along(dim), squared, [0, 1], per=dim, baseline=0)


def test_units_may_lie_along_a_dimension_named_point():
    found = dec.decide(along("point"), squared, dec.Continuous(None, None), per="point")
    np.testing.assert_allclose(found.summary()["action"], SMALL["x"].mean(), atol=0.01)
