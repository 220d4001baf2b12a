import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmdecide as dec
from tests.decisions.common import autoregressive, dataset

X = 0.3 + autoregressive(np.random.default_rng(0), (4, 250), 0.8)
TABLE = dataset(x=X).to_dataframe().reset_index()
PLAIN = TABLE[["x"]]


def decided(draws, name="x", **options):
    found = dec.decide(draws, utility=lambda d, a: a * d[name], actions=[0, 1], **options)
    return found.action, pytest.approx(found.expected_utility), pytest.approx(found.mcse)


def expected(x, **options):
    found = dec.decide(dataset(x=x), utility=lambda d, a: a * d["x"], actions=[0, 1], **options)
    return found.action, found.expected_utility, found.mcse


def shuffled(table):
    return table.sample(frac=1, random_state=0)


def saved(table):
    return pd.read_csv(io.StringIO(table.to_csv()))


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        shuffled(TABLE).reset_index(drop=True),
        shuffled(TABLE).set_index(["draw", "chain"]),
        TABLE.drop(columns="draw"),
        TABLE.assign(draw=range(1000), chain=TABLE["chain"].map("chain {}".format)),
        shuffled(TABLE).rename(columns={"chain": ".chain", "draw": ".iteration"}),
        saved(TABLE).assign(note="text", unused=np.nan, when=pd.Timestamp("2020-01-01")),
        TABLE.convert_dtypes(),
        TABLE.astype({"x": object, "chain": "category"}),
        TABLE.reindex(range(1003)),
        TABLE.to_dict("list"),
        TABLE.to_records(index=False),
        {"x": X},
        dict(dataset(x=X)),
    ],
)
def test_chains_are_found_however_they_are_recorded(table):
    assert expected(X) == decided(table)


@pytest.mark.parametrize(
    "table",
    [
        PLAIN,
        PLAIN["x"],
        shuffled(PLAIN),
        saved(shuffled(PLAIN)),
        PLAIN.set_axis([f"run {i}" for i in range(1000)]),
        PLAIN.to_xarray(),
        {"x": X.ravel(), "price": 3.0, "wide": np.ones((1000, 2))},
        {"other": PLAIN["x"], "x": shuffled(PLAIN)["x"]},
    ],
)
def test_other_rows_are_one_chain_in_the_order_of_their_index(table):
    assert expected(X.reshape(1, -1)) == decided(table)


@pytest.mark.parametrize(
    "table",
    [
        PLAIN.mask(PLAIN < 0),
        PLAIN.mask(PLAIN < 0).eval("y = 2 * x"),
        {"x": np.ma.masked_less(X.ravel(), 0)},
    ],
)
def test_draws_whose_values_are_all_missing_are_refused_and_not_dropped(table):
    with pytest.raises(dec.PmdecideError, match="'x'"):
        decided(table)


def test_chains_of_unequal_length_lie_end_to_end():
    assert expected(X.reshape(1, -1)[:, :990]) == decided(shuffled(TABLE[:990]))


def test_rows_sorted_by_value_are_not_taken_for_a_chain_that_drifts():
    x = np.sort(np.random.default_rng(1).normal(0.2, 1, 4000))
    found = dec.decide({"x": x}, utility=lambda d, a: a * d["x"], actions=[0, 1])
    assert found.mcse == pytest.approx(4000**-0.5, rel=0.15)


@pytest.mark.parametrize("name", ["net benefit (£)", "action", "sample", 3, "a/b", "x[1]"])
def test_a_column_may_have_any_name(name):
    assert expected(X) == decided(TABLE.rename(columns={"x": name}), name)


def test_columns_of_elements_are_also_one_variable():
    table = pd.DataFrame({"rate[A]": X[0], "rate[B]": X[1] - 2})
    found = dec.decide(table, lambda d, a: a * d["rate"], [0, 1], per="rate_dim_0")
    assert found.action.to_series().to_dict() == {"A": 0, "B": 1}
    long = pd.DataFrame({"draw": [*range(250)] * 2, "arm": [*"A" * 250, *"B" * 250]})
    wide = long.assign(cost=X[:2].ravel()).pivot(index="draw", columns="arm")
    found = dec.decide(wide, lambda d, a: d["cost"].sel(arm=a), ["A", "B"])
    np.testing.assert_allclose(found.table["expected_loss"], X[:2].mean(axis=1))


def test_weights_follow_their_rows():
    table = shuffled(TABLE.assign(w=np.exp(X.ravel() / 3)))
    before, right = table.copy(), expected(X, weights=np.exp(X / 3))
    labelled = xr.DataArray(np.exp(X / 3), dims=["chain", "draw"])
    for weights in ("w", table["w"], table["w"].sort_index(), table["w"].tolist(), labelled):
        assert right == decided(table, weights=weights)
    pd.testing.assert_frame_equal(table, before)


@pytest.mark.parametrize(
    ("table", "said"),
    [
        (TABLE.assign(x=TABLE["x"].mask(TABLE.index == 7).astype("Float64")), "'x', which is NaN"),
        (TABLE.drop(columns="chain"), "one row for each draw"),
        (TABLE.assign(draw=0.25), "no whole number"),
        (pd.concat([PLAIN, PLAIN], axis=1), "several columns named 'x'"),
        ({"x": X[0], "y": X[0, 1:]}, "'y' has 249"),
        ({"x": PLAIN["x"], "y": PLAIN["x"].set_axis(range(1, 1001))}, "index of 'y'"),
        (PLAIN[:0], "no draws"),
        (PLAIN.map("${:.2f}".format), "'x'.* text"),
        (PLAIN.map(pd.Timestamp), "'x'.* dates"),
    ],
)
def test_a_table_that_is_not_draws_is_refused(table, said):
    with pytest.raises(dec.PmdecideError, match=said):
        decided(table)


@pytest.mark.parametrize("form", ["records", "dict", "list"])
def test_a_table_may_come_as_python_containers(form):
    assert decided(TABLE.to_dict(form)) == expected(X)


@pytest.mark.parametrize("source", ["x", lambda d: d["x"]])
@pytest.mark.parametrize("convert", ["${:.2f}".format, pd.Timestamp, pd.Timedelta])
def test_a_ready_made_loss_refuses_what_is_not_numbers(source, convert):
    with pytest.raises(dec.DrawsError, match="used as numbers"):
        dec.decide(PLAIN.map(convert), dec.losses.pinball(source, 0.9))


def test_outcomes_keep_their_weights_as_the_draws_of_another_decision():
    weights = np.exp(X / 3)
    first = dec.decide(dataset(x=X), lambda d, a: a * d["x"], [0, 1], weights=weights)
    second = dec.decide(first.outcomes(1), dec.losses.squared("loss"))
    for found in (second, second.repeat(), second.repeat(first.outcomes(1))):
        assert found.action == pytest.approx(np.average(X, weights=weights))
