"""Models with known answers, and draws that need no compiler."""

from functools import cache

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special, stats

import pmdecide as dec
from pmdecide.hypotheses.sides import Settings
from pmdecide.inference.sampler import sample

QUIET = {"random_seed": 1, "progressbar": False}
SCHOOLS_Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOLS_SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])


def sampled(model, potentials=None, seed=0):
    audited = Settings(potentials, None, 0.01, 1).audit(model)
    rng = np.random.default_rng(seed)
    return audited.dataset(sample(audited.target, audited.start, rng).points, rng)


def scalar_draws(name, distribution, seed=0):
    values = distribution.rvs((4, 1000), random_state=seed)
    return xr.Dataset({name: (("chain", "draw"), values)})


def factor(fit, null, **options):
    model, draws = fit
    return dec.bayes_factor(draws, null, model=model, **QUIET | options)


def assert_right(result, log_bf10, known_to=1e-5):
    assert result.mcse <= 0.01
    assert abs(result.log_bf10 - log_bf10) <= min(4 * result.mcse + known_to, 0.02)


def normal_posterior(z, width):
    shrink = width**2 / (1 + width**2)
    return stats.norm(z * shrink, np.sqrt(shrink))


@cache
def normal_mean(z, width=1.0):
    """One observation with unit noise, under a normal slab."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("delta", 0, pm.Data("width", width)), 1, observed=z)
    return model, scalar_draws("delta", normal_posterior(z, width))


def normal_log_bf10(z, width=1.0):
    return stats.norm.logpdf(z, 0, np.hypot(1, width)) - stats.norm.logpdf(z)


@cache
def cauchy_mean(z, width=1.0):
    with pm.Model() as model:
        pm.Normal("y", pm.Cauchy("delta", 0, pm.Data("width", width)), 1, observed=z)
    return model, sampled(model)


def cauchy_log_bf10(z, width=1.0):
    return np.log(special.voigt_profile(z, 1, width)) - stats.norm.logpdf(z)


def schools_model(centred):
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", pm.Data("scale", 5.0))
        if centred:
            theta = pm.Normal("theta", mu, tau, dims="school")
        else:
            theta = pm.Deterministic(
                "theta", mu + tau * pm.Normal("z", dims="school"), dims="school"
            )
        pm.Normal("y", theta, SCHOOLS_SIGMA, observed=SCHOOLS_Y, dims="school")
    return model


@cache
def schools(centred=False):
    model = schools_model(centred)
    return model, sampled(model)


def sleep_model():
    with pm.Model() as model:
        s = pm.Deterministic("s", pm.math.exp(pm.Flat("log_s")))
        delta = pm.Cauchy("delta", 0, pm.Data("width", np.sqrt(0.5)))
        pm.Normal("y", pm.Deterministic("mean", delta * s), s, observed=SLEEP)
    return model


@cache
def sleep():
    model = sleep_model()
    return model, sampled(model)


def fit(builder, potentials=None, **options):
    with pm.Model(**options) as model:
        builder()
    return model, sampled(model, potentials)


def schools_given_tau(scale=5.0):
    """Equally probable nodes of tau, with the log likelihood and the posterior of mu at each."""
    tau = scale * np.tan(np.pi / 2 * (np.arange(20_000) + 0.5) / 20_000)
    return tau, *schools_at(tau)


def schools_at(tau):
    variance = SCHOOLS_SIGMA**2 + tau[:, None] ** 2
    precision = 1 / 25 + (1 / variance).sum(axis=1)
    mean = (SCHOOLS_Y / variance).sum(axis=1) / precision
    fitted = (SCHOOLS_Y**2 / variance + np.log(2 * np.pi * variance)).sum(axis=1)
    log_likelihood = (mean**2 * precision - fitted - np.log(25 * precision)) / 2
    return log_likelihood, stats.norm(mean, precision**-0.5)
