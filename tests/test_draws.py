import numpy as np
import pytest
import xarray as xr

import pmdecide as dec
from pmdecide.draws import Guarded


def counts(dtype=np.int64):
    return xr.Dataset({"k": (("chain", "draw"), np.array([[1, 2, 100]], dtype)), "x": 0.5})


def subtract(d, a):
    d["k"] -= a
    return d["k"]


def overwrite(d, a):
    d["k"].values[:] = d["k"].values - float(a)
    a *= 0
    return d["k"]


def by_position(d, a):
    d["k"][0] = d["k"][0] - a
    return d["k"]


def assign(d, a):
    d["k"] = d["k"] - a
    return d["k"]


@pytest.mark.parametrize("dtype", [int, float, np.float32])
@pytest.mark.parametrize("function", [subtract, overwrite, by_position, assign])
def test_a_function_that_works_in_place_changes_nothing(function, dtype):
    draws, action, guarded = counts(dtype), xr.DataArray(1.0), Guarded(function)
    for _ in range(3):
        assert guarded(draws, action).values.tolist() == [[0, 1, 99]]
    assert draws.identical(counts(dtype))
    assert draws["k"].values.flags.writeable
    assert action == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64])
def test_whole_numbers_do_not_wrap_round(dtype):
    found = Guarded(lambda d, a: (d["k"] - 2) ** 11 + a**4)(counts(dtype), np.array(10**6))
    np.testing.assert_allclose(found, [[1e24 - 1, 1e24, 1e24 + 98.0**11]])


def test_half_precision_does_not_overflow():
    values = np.random.default_rng(0).normal(1000, 200, (2, 200)).astype(np.float16)
    draws = xr.Dataset({"x": (("chain", "draw"), values)})
    found = dec.decide(draws, lambda d, a: (d["x"] - a) ** 2, dec.Continuous(0, 5000))
    assert found.expected_loss == pytest.approx(values.astype(float).var(), rel=0.01)


@pytest.mark.parametrize("store", ["memory", "file", "dask"])
def test_single_precision_does_not_round_the_actions(store, tmp_path):
    values = np.random.default_rng(0).normal(1e7, 3, (4, 500)).astype(np.float32)
    draws = xr.Dataset({"x": (("chain", "draw"), values)})
    if store != "memory":
        draws.to_netcdf(tmp_path / "draws.nc")
        draws = xr.open_dataset(tmp_path / "draws.nc", chunks={} if store == "dask" else None)
    actions, exact = [1e7 - 0.4, 1e7, 1e7 + 0.4], values.astype(float)
    with draws:
        found = dec.decide(draws, lambda d, a: (d["x"] - a) ** 2, actions)
        assert float(Guarded(lambda d: d["x"][0, 0] + 0.4)(draws)) == exact[0, 0] + 0.4
    np.testing.assert_allclose(
        found.table["expected_loss"], [((exact - a) ** 2).mean() for a in actions]
    )


def missed(d, a):
    return (d["x"] - a) ** 2


def learnt(draws, **options):
    decision = dec.decide(draws, missed, [1e7 - 0.4, 1e7 + 0.4])
    return dec.value_of_information(decision, **options, random_seed=0).value


IN_ANY_PRECISION = {
    "search": lambda d: dec.decide(d, missed, dec.Continuous(1e7 - 9, 1e7 + 9)).expected_loss,
    "mean": lambda d: dec.decide(d, dec.losses.squared("x")).expected_loss,
    "weighted": lambda d: dec.decide(d, dec.losses.squared("x", weight="y")).expected_loss,
    "function": lambda d: dec.decide(d, dec.losses.absolute(lambda d: d["x"] + 0.4)).action - 1e7,
    "information": lambda d: learnt(d, var_names="x"),
    "study": lambda d: learnt(d, experiment=lambda d, n, rng: d["x"] + d["y"] / n, sizes=4),
}


@pytest.mark.parametrize("name", IN_ANY_PRECISION)
def test_single_precision_gives_what_double_precision_does(name):
    rng, dims = np.random.default_rng(0), ("chain", "draw")
    x, y = rng.normal(1e7, 3, (4, 250)), rng.uniform(1, 9, (4, 250))
    single, call = xr.Dataset({"x": (dims, x), "y": (dims, y)}).astype("f4"), IN_ANY_PRECISION[name]
    assert call(single) == pytest.approx(call(single.astype(float)), rel=1e-9)


def test_single_precision_is_converted_only_where_it_is_read():
    vast = np.broadcast_to(np.float32(1), (1, 3, 2**40))
    draws = counts().assign(vast=(("chain", "draw", "site"), vast))
    assert Guarded(lambda d: d["vast"].isel(site=7) + 1e-9)(draws)[0, 0] == 1 + 1e-9


def test_whole_numbers_still_index():
    table = np.arange(200.0)
    by_draws = Guarded(lambda d, a: table[d["k"].values + 50] + a**4)
    assert by_draws(counts(np.int8), np.array(10**6))[0, 2] == pytest.approx(1e24)
    by_action = Guarded(lambda d, a: table[a] * d["k"] ** 11, float_scalars=True)
    assert by_action(counts(), 2)[0, 2] == pytest.approx(2e22)


@pytest.mark.parametrize("name", ["sample", "draws"])
@pytest.mark.parametrize("is_one_variable", [False, True])
def test_draws_and_weights_may_be_stacked_under_any_name(name, is_one_variable):
    values = np.random.default_rng(0).normal(size=(2, 200))
    draws = xr.Dataset({"x": (("chain", "draw"), values)}, {"chain": [0, 1], "draw": range(200)})
    stacked = draws.stack({name: ("chain", "draw")}).sortby("x")
    found = dec.decide(
        stacked["x"] if is_one_variable else stacked,
        dec.losses.squared("x"),
        weights=np.exp(stacked["x"] / 4),
    )
    assert found.action == pytest.approx(np.average(values, weights=np.exp(values / 4)))
