"""Profiles and draws come when they are asked for, and do not depend on when that is."""

import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmdecide as dec
from pmdecide.empirical import deferred
from tests.empirical.common import fit

Y = np.array([1.9, -0.6, 3.4, 0.2, 5.1, 2.2, -1.8, 2.7, 0.9, 4.0])
PARTS = {
    "idata": lambda f: xr.Dataset(f.idata["posterior"].data_vars).to_dataframe(),
    "widened": lambda f: xr.Dataset(f.idata_with_uncertainty["posterior"].data_vars).to_dataframe(),
    "shrinkage": lambda f: f.shrinkage(),
    "summary": lambda f: f.summary(),
    "profile": lambda f: f.profile("tau"),
    "model": lambda f: pd.DataFrame(f.model["y"].tag.observations.eval(mode="FAST_COMPILE")),
}


def means(errors):
    with pm.Model(coords={"group": list("abcdefghij")}) as model:
        theta = pm.Normal("theta", pm.Flat("mu"), pm.HalfNormal("tau"), dims="group")
        pm.Normal("y", theta, errors, observed=pm.Data("data", Y), dims="group")
    return model


def test_neither_the_order_of_asking_nor_later_edits_change_anything():
    first = fit(means(np.ones(10)), ["mu", "tau"])
    expected = {name: read(first) for name, read in PARTS.items()}
    errors = np.ones(10)
    second = fit(model := means(errors), ["mu", "tau"])
    reloaded = cloudpickle.loads(cloudpickle.dumps(second))
    errors *= 3
    with model:
        pm.set_data({"data": Y[:4]}, coords={"group": list("wxyz")})
        pm.Normal("added", model["mu"])
    for later in (second, reloaded):
        for name in reversed(PARTS):
            pd.testing.assert_frame_equal(PARTS[name](later), expected[name], check_exact=True)
        assert [rv.name for rv in later.model.free_RVs] == ["theta"]


def test_the_estimate_needs_no_profile_and_no_draw(monkeypatch):
    for name in ("profiles_of", "with_uncertainty", "shrinkage"):
        monkeypatch.setattr(deferred, name, None)
    result = fit(means(1.0), ["mu", "tau"])
    assert result.estimate["tau"] == pytest.approx(np.sqrt(Y.var() - 1), rel=1e-4)
    assert result.standard_error["mu"] == pytest.approx(Y.std() / np.sqrt(10), rel=1e-3)


def test_too_many_draws_are_refused_only_to_those_who_ask_for_them():
    result = fit(means(1.0), ["mu", "tau"], draws=10**9, max_values=5000)
    for name in ("idata", "idata_with_uncertainty"):
        with pytest.raises(dec.LimitError, match="Lower draws, or raise max_values"):
            getattr(result, name)
    kept = 1 - 1 / Y.var()
    shrunken = kept * Y + (1 - kept) * Y.mean()
    np.testing.assert_allclose(result.shrinkage()["shrunken"], shrunken, atol=1e-3)
    assert "rest on 400 draws" in repr(result)


def test_a_printout_gives_the_cause_in_place_of_draws_that_are_refused():
    result = fit(means(1.0), ["mu", "tau"], max_values=100)
    with pytest.raises(dec.LimitError, match="Raise max_values"):
        result.shrinkage()
    assert "tau" in repr(result)
    assert "tau" in result.to_datatree()["estimate"]
    assert "max_values is 100" in " ".join(repr(result).split())
