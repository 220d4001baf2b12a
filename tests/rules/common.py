"""Small models whose risks are known, and the tolerance that simulated risks are held to."""

from functools import cache

import numpy as np
import pymc as pm
import xarray as xr


@cache
def binomial(n=10, alpha=1.0, beta=1.0):
    with pm.Model() as model:
        pm.Binomial("x", n, pm.Beta("p", alpha, beta), observed=0)
    return model


@cache
def poisson(shape=3.0, rate=2.0):
    with pm.Model() as model:
        pm.Poisson("x", pm.Gamma("rate", shape, rate), observed=0)
    return model


@cache
def normal(tau=2.0):
    with pm.Model() as model:
        pm.Normal("x", pm.Normal("theta", 0, tau), 1, observed=0.0)
    return model


@cache
def normal_sample(n=5):
    with pm.Model(coords={"obs": range(n)}) as model:
        pm.Normal("x", pm.Normal("theta", 0, 2), 1, observed=np.zeros(n), dims="obs")
    return model


@cache
def normal_means(p, tau=1.0):
    with pm.Model(coords={"unit": [f"u{i}" for i in range(p)]}) as model:
        theta = pm.Normal("theta", 0, tau, dims="unit")
        pm.Normal("x", theta, 1, observed=np.zeros(p), dims="unit")
    return model


def of_length(norms, p):
    """Vectors of p means with the given lengths, as a grid."""
    direction = xr.DataArray(np.full(p, p**-0.5), dims="unit")
    return {"theta": xr.DataArray(norms, {"norm": norms}) * direction}


def data(**values):
    """A batch of data sets with scalar variables."""
    return xr.Dataset({name: ("draw", np.asarray(value)) for name, value in values.items()})


def assert_within_error(result, expected, cap, rule=None):
    value, mcse = (x if rule is None else x.sel(rule=rule) for x in (result.value, result.mcse))
    assert float(mcse.max()) <= cap
    np.testing.assert_array_less(abs(value.values - expected), 4 * mcse.values + 1e-12)
