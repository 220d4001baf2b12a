"""A slip in the type of an argument is refused by the argument's name."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmdecide as dec
from tests.evidence.common import as_draws

DRAWS = as_draws(b=np.random.default_rng(0).normal(size=(2, 100)))
with pm.Model(coords={"row": range(2)}) as MODEL:
    pm.Normal(
        "y", pm.Normal("b") * pm.Data("x", [0.0, 1.0], dims="row"), observed=[0, 1], dims="row"
    )


SQUARED, NO_ROWS = dec.losses.squared("y"), dec.Predict("y", data={"x": []})


def decide(**options):
    options = {"utility": lambda d, a: a * d["b"], "actions": [0, 1]} | options
    return dec.decide(DRAWS, model=MODEL, **options)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda: decide(predict=dec.Predict(MODEL["y"])), "var_names is a TensorVariable"),
        (lambda: decide(predict=dec.Predict("y", coords={"row": 5})), "labels of each dimension"),
        (lambda: decide(predict=dec.Predict("y", coords=lambda a: [a])), "labels of each"),
        (lambda: dec.decide(DRAWS, SQUARED, predict=NO_ROWS, model=MODEL), "has no elements"),
        (lambda: decide(per=0), "per must be text"),
        (lambda: decide(parameters=[1]), "parameters is a list"),
        (lambda: decide(weights="w"), "only a table"),
        (lambda: decide(max_cells=None), "max_cells is None"),
        (lambda: dec.Continuous(0, 1, coords=["a", "b"]), "dimensions and labels of a vector"),
        (lambda: dec.Continuous(0, 1, total="1"), "total must be a number"),
        (lambda: decide(actions=dec.Continuous(0, 1, constraints=3)), "constraint 1"),
        (lambda: dec.value_of_information(decide(), 3), "var_names holds a int"),
        (lambda: dec.value_of_information(decide(), "b", cost=lambda name: name), "cost must"),
        (lambda: decide().outcomes(by_unit="no"), "by_unit must be True or False, not 'no'"),
        (lambda: decide().plot(units=None), "units is None"),
        (lambda: dec.losses.rank("b", dim=0), "dim must be text"),
        (lambda: dec.decide(DRAWS, dec.losses.squared), r"not what squared\(...\) returns"),
        (lambda: decide(metrics=[len]), r"must be a dict or None. \(metrics: Other outcomes"),
    ],
)
def test_a_slip_is_named(slip, message):
    with pytest.raises(dec.PmdecideError, match=message):
        slip()


def test_an_array_with_no_axes_is_a_number_and_a_series_is_a_dict():
    found = decide(
        utility=lambda d, a, price: a * (d["b"] - price),
        parameters=pd.Series({"price": -5.0}),
        criterion=dec.cvar(np.array(0.5), total=np.False_),
    )
    worst_half = np.sort(DRAWS["b"].values, axis=None)[:100]
    assert found.expected_utility == pytest.approx(5 + worst_half.mean())


@pytest.mark.parametrize("function", [dec.decide, dec.losses.squared, dec.rules.bayes])
def test_a_public_function_can_be_sent_to_a_worker(function):
    assert pickle.loads(pickle.dumps(function)) is function


def test_a_formula_finds_the_callers_own_function():
    def doubled(x):
        return 2 * x

    table = pd.DataFrame({"y": [0.1, 0.9, 0.4, 1.6], "x": [1.0, 2, 4, 3]})
    assert "doubled(x)" in dec.default_model("y ~ doubled(x)", table).named_vars
