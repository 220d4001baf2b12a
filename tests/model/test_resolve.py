import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmdecide as dec

QUIET = {"random_seed": 0, "progressbar": False}


@pytest.fixture
def bambi():
    return pytest.importorskip("bambi")


@pytest.fixture
def table():
    x, noise = np.random.default_rng(0).normal(size=(2, 30))
    return pd.DataFrame({"x": x + 3, "y": 2 * x + noise})


def test_a_bambi_model_need_not_be_built_and_is_left_as_it_was(bambi, table):
    model = bambi.Model("y ~ x", table)
    with pm.Model() as enclosing:
        fit = dec.empirical_bayes(["Intercept", "x", "sigma"], model=model, **QUIET)
    found = [fit.estimate["x"], fit.estimate["Intercept"]]
    np.testing.assert_allclose(found, np.polyfit(table["x"], table["y"], 1), atol=2e-3)
    assert model.backend is None
    assert not enclosing.named_vars


def test_priors_that_were_set_after_a_build_are_used(bambi, table):
    model = bambi.Model("y ~ x", table)
    model.build()
    model.set_priors({"x": bambi.Prior("Normal", mu=0, sigma=0.1)})
    risk = dec.bayes_risk({"zero": lambda d: 0.0}, dec.losses.squared("x"), model=model, **QUIET)
    assert risk.value.item() == pytest.approx(0.01, abs=4 * risk.mcse.item())
    assert risk.mcse.item() < 1e-4
