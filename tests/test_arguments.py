"""A slip in the type of an argument is refused by the argument's name."""

import numpy as np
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
        (lambda: decide(predict=dec.Predict(MODEL["y"])), "var_names holds a TensorVariable"),
        (lambda: decide(predict=dec.Predict("y", coords={"row": 5})), "labels of each dimension"),
        (lambda: decide(predict=dec.Predict("y", coords=lambda a: [a])), "labels of each"),
        (lambda: dec.decide(DRAWS, SQUARED, predict=NO_ROWS, model=MODEL), "has no elements"),
        (lambda: decide(per=0), "per holds a int"),
        (lambda: decide(parameters=[1]), "parameters is a list"),
        (lambda: decide(weights="w"), "only a table"),
        (lambda: decide(max_cells=None), "max_cells is None"),
        (lambda: dec.Continuous(0, 1, coords=["a", "b"]), "labels of each dimension"),
        (lambda: dec.Continuous(0, 1, total="1"), "total is '1'"),
        (lambda: decide(actions=dec.Continuous(0, 1, constraints=3)), "constraint 1"),
        (lambda: dec.value_of_information(decide(), 3), "var_names holds a int"),
        (lambda: dec.value_of_information(decide(), "b", cost=lambda name: name), "cost must"),
    ],
)
def test_a_slip_is_named(slip, message):
    with pytest.raises(dec.PmdecideError, match=message):
        slip()
