"""A second test on the same draws reuses the fit of the model as written, and only then."""

import gc
import weakref

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.hypotheses.family import ModelFamily
from pmdecide.model.density import Density
from tests.hypotheses.common import assert_log_bf10, factor

Y = np.array([1.0, -0.4])


def two_means():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", shape=2), observed=pm.Data("seen", Y.copy()))
    return model


def draws_for(y, seed=0):
    values = np.random.default_rng(seed).normal(y / 2, 0.5**0.5, (4, 1000, 2))
    return xr.Dataset({"m": (("chain", "draw", "m_dim_0"), values)})


def exact(y):
    return stats.norm.logpdf(y, 0, 2**0.5) - stats.norm.logpdf(y)


@pytest.fixture
def fits_as_written(monkeypatch):
    found, fit = [], ModelFamily.fit

    def counted(family, member, *arguments):
        found.extend([] if member.fixed else [member.name])
        return fit(family, member, *arguments)

    monkeypatch.setattr(ModelFamily, "fit", counted)
    return found


def test_a_second_test_fits_only_its_null_and_equals_a_first(fits_as_written):
    fit = two_means(), draws_for(Y)
    factor(fit, {"m[0]": 0}, random_seed=7)
    second = factor(fit, {"m[1]": 0})
    assert len(fits_as_written) == 1
    assert_log_bf10(second, exact(Y[1]))
    first = factor((two_means(), draws_for(Y)), {"m[1]": 0})
    assert (second.log_bf10, second.mcse) == (first.log_bf10, first.mcse)
    assert second.idata["posterior"]["m"].equals(first.idata["posterior"]["m"])


def test_edited_draws_data_priors_or_options_are_not_answered_from_the_last_fit(fits_as_written):
    model, draws = fit = two_means(), draws_for(Y)
    factor(fit, {"m[0]": 0})
    factor(fit, {"m[0]": 0}, target_mcse=0.005)
    draws["m"].values[:] = draws_for(Y, seed=1)["m"].values
    factor(fit, {"m[0]": 0}, target_mcse=0.005)
    assert len(fits_as_written) == 3
    pm.set_data({"seen": 3 * Y}, model=model)
    with pytest.raises(dec.DrawsError):
        factor(fit, {"m[0]": 0}, target_mcse=0.005)
    draws["m"].values[:] = draws_for(3 * Y)["m"].values
    assert_log_bf10(factor(fit, {"m[0]": 0}), exact(3 * Y[0]))
    with model:
        pm.Normal("more", 0, 1, observed=2.0)
    assert_log_bf10(factor(fit, {"m[0]": 0}), exact(3 * Y[0]))


def test_a_density_that_has_changed_unseen_is_fitted_again(fits_as_written, monkeypatch):
    fit, before = (two_means(), draws_for(Y)), Density.log_density
    factor(fit, {"m[0]": 0})
    # As when a black box reads an array that has been edited since.
    monkeypatch.setattr(Density, "log_density", lambda *given: before(*given) + 1e-6)
    assert_log_bf10(factor(fit, {"m[1]": 0}), exact(Y[1]))
    assert len(fits_as_written) == 2


def test_the_kept_fit_does_not_keep_the_model_alive():
    model = two_means()
    factor((model, draws_for(Y)), {"m[0]": 0})
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
