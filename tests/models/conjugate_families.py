"""Small conjugate models, with the risks and minimax values that are known for them."""

from functools import cache

import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats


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


def james_stein_risk(norms, p):
    """p - (p - 2)² E[1 / chi²], with the non-central chi² as a Poisson mixture."""
    k = np.arange(200)[:, None]
    mixture = stats.poisson.pmf(k, np.square(norms) / 2) / (p - 2 + 2 * k)
    return p - (p - 2) ** 2 * mixture.sum(axis=0)


def binomial_minimax_risk(n):
    """Under squared loss."""
    return 1 / (4 * (np.sqrt(n) + 1) ** 2)


def binomial_design(n=10):
    """A uniform prior, with the sample size and the prior's heads as `pm.Data`."""
    with pm.Model() as model:
        pm.Binomial("x", pm.Data("n", n), pm.Beta("p", pm.Data("heads", 1.0), 1), observed=0)
    return model
