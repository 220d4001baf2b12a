"""Models of the registry with draws that need no compiler, and the calls that tests share."""

from functools import cache

import numpy as np
import pymc as pm
import xarray as xr

import pmdecide as dec
from pmdecide.hypotheses.family import Settings
from pmdecide.inference.sampler import sample
from tests.harness import assert_near
from tests.models.eight_schools import schools_model
from tests.models.normal_mean import normal_posterior, slab_model
from tests.models.sleep import sleep_model

QUIET = {"random_seed": 1, "progressbar": False}


def sampled(model, potentials=None, seed=0):
    audited = Settings(potentials, None, 0.01, 1).audit(model)
    rng = np.random.default_rng(seed)
    return audited.dataset(sample(audited.target, audited.start, rng).points, rng)


def scalar_draws(name, distribution, seed=0):
    values = distribution.rvs((4, 1000), random_state=seed)
    return xr.Dataset({name: (("chain", "draw"), values)})


def fit(builder, potentials=None, **options):
    with pm.Model(**options) as model:
        builder()
    return model, sampled(model, potentials)


def factor(fit, null, **options):
    model, draws = fit
    return dec.bayes_factor(draws, null, model=model, **QUIET | options)


def assert_log_bf10(result, exact, known_to=1e-5):
    assert_near(result.log_bf10, result.mcse, exact, cap=0.01, known_to=known_to, within=0.02)


@cache
def normal_mean(z, width=1.0):
    return slab_model(pm.Normal, z, width), scalar_draws("delta", normal_posterior(z, width))


@cache
def cauchy_mean(z, width=1.0):
    model = slab_model(pm.Cauchy, z, width)
    return model, sampled(model)


@cache
def schools(centred=False):
    model = schools_model(centred)
    return model, sampled(model)


@cache
def sleep():
    model = sleep_model()
    return model, sampled(model)
