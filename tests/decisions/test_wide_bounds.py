"""A bound far beyond the optimum changes neither the action nor its error."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pmdecide as dec

VALUES = np.random.default_rng(0).normal(1, 0.5, (4, 1000, 60))
MANY = xr.Dataset({"x": (("chain", "draw", "k"), VALUES)}, {"k": range(60)})
ONE, THREE = MANY.isel(k=0, drop=True), MANY.isel(k=[0, 1, 2])

pytestmark = pytest.mark.parametrize("bound", [1e9, 1e20, 1e100])


def squared(draws, action):
    return (draws["x"] - action) ** 2


def assert_is_the_mean(found, draws, scale=1):
    error, mean = 0.5 / np.sqrt(4000), draws["x"].mean(("chain", "draw"))
    np.testing.assert_allclose(found.action / scale, mean, atol=error / 4)
    np.testing.assert_allclose(np.log(found.action_mcse / scale), np.log(error), atol=np.log(2))


def test_one_number(bound):
    found = dec.decide(ONE, lambda d, a: squared(d, a / 1000), dec.Continuous(-bound, bound))
    assert_is_the_mean(found, ONE, 1000)


def test_many_units(bound):
    found = dec.decide(MANY, squared, dec.Continuous(0, bound), per="k")
    np.testing.assert_allclose(found.action, VALUES.mean(axis=(0, 1)), rtol=1e-6)
    assert found.action_mcse.min() > 0.7 * 0.5 / 4000**0.5
    assert float((found.action_mcse**2).mean() ** 0.5) == pytest.approx(0.5 / 4000**0.5, rel=0.2)


def test_a_prediction(bound):
    with pm.Model() as model:
        pm.Normal("miss", pm.Normal("x") - pm.Data("aim", 0.0), 0.01, observed=0.0)
    found = dec.decide(
        ONE,
        lambda d, _: d["miss"] ** 2,
        dec.Continuous(0, bound),
        predict=dec.Predict("miss", data=lambda aim: {"aim": aim}),
        model=model,
        random_seed=1,
    )
    assert_is_the_mean(found, ONE)


def test_components_that_interact(bound):
    def loss(draws, action):
        return squared(draws, action).sum("k") + (draws["x"] - action).sum("k") ** 2

    found = dec.decide(THREE, loss, dec.Continuous(0, bound, coords={"k": [0, 1, 2]}))
    assert_is_the_mean(found, THREE)
