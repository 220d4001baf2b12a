"""Over fresh draws and seeds, each kind of answer misses by about its reported error.

A family pools 48 or more answers, so the root mean square of error over reported error is known to
about 0.1.
"""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import pmdecide as dec
from tests.decisions.calibration import KINDS, UNITS
from tests.decisions.common import SHAPE, dataset
from tests.harness import assert_calibrated
from tests.hypotheses.common import sampled, scalar_draws
from tests.models import exact_hierarchies as hierarchies
from tests.models.eight_schools import schools_log_bf10, schools_model
from tests.models.normal_mean import cauchy_log_bf10, normal_posterior, slab_model

pytestmark = pytest.mark.calibration

ANSWERS = 48


def quiet(seed):
    return {"random_seed": seed, "progressbar": False}


def evidence(builder, *arguments):
    def answers(runs):
        model, exact = builder(*arguments)
        truth = exact()
        for seed in range(runs):
            found = dec.marginal_likelihood(sampled(model, seed=seed), model=model, **quiet(seed))
            yield found.log_marginal_likelihood, found.mcse, truth

    return answers


def atom(builder, null, exact):
    def answers(runs):
        model, truth = builder(), exact()
        for seed in range(runs):
            found = dec.bayes_factor(sampled(model, seed=seed), null, model=model, **quiet(seed))
            yield found.log_bf10, found.mcse, truth

    return answers


def one_sided(z):
    def answers(runs):
        model, after = slab_model(pm.Normal, z), normal_posterior(z, 1)
        for seed in range(runs):
            draws = scalar_draws("delta", after, seed)
            found = dec.bayes_factor(draws, lambda d: d["delta"] < 0, model=model, **quiet(seed))
            yield found.log_bf10, found.mcse, after.logsf(0) - after.logcdf(0)

    return answers


def expected_loss(name):
    def answers(runs):
        kind = KINDS[name]
        baseline = 200 if kind.size == 1 else xr.DataArray([200, 200, 900], UNITS)
        for seed in range(runs):
            found = kind.decide(seed, baseline)
            yield found.total.value, found.total.mcse, kind.expected(found.action)

    return answers


def information(exact, **options):
    def answers(runs):
        for seed, rng in enumerate(np.random.default_rng(0).spawn(runs)):
            draws = dataset(p1=rng.normal(1, 1, SHAPE), p2=rng.normal(0, 2, SHAPE))
            now = dec.decide(draws, utility=lambda d, a: a * (d["p1"] - d["p2"]), actions=[0, 1])
            found = dec.value_of_information(now, **options, **quiet(seed))
            yield found.value, found.mcse, exact

    return answers


def risk_of_the_observation(runs):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("theta"), 2, observed=0.0)
    for seed in range(runs):
        found = dec.risk(
            lambda data: data["y"],
            lambda d, a: (d["theta"] - a) ** 2,
            at={"theta": [1.0]},
            model=model,
            **quiet(seed),
        )
        yield found.value, found.mcse, 4.0


FAMILIES = {
    "evidence of hierarchies": [
        evidence(hierarchies.logistic, 10),
        evidence(hierarchies.gamma_poisson, 10),
        evidence(hierarchies.beta_binomial, 6),
    ],
    "evidence of funnels": [
        evidence(hierarchies.eight_schools, True),
        evidence(hierarchies.latent_counts, 10),
    ],
    "atoms": [
        atom(lambda: slab_model(pm.Cauchy, 2.0), {"delta": 0}, lambda: cauchy_log_bf10(2.0)),
        atom(lambda: schools_model(centred=False), {"tau": 0}, lambda: schools_log_bf10(5.0)),
    ],
    "regions": [one_sided(0.5), one_sided(5.0)],
    "decisions": [
        expected_loss("A list of 141, with ties"),
        expected_loss("One number, kinked"),
        expected_loss("A shared total, kinked"),
    ],
    "value of information": [information(0.479811), information(0.395593, var_names="p2")],
    "risk": [risk_of_the_observation],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_reported_errors_are_the_actual_ones(family):
    members = FAMILIES[family]
    answers = [answer for member in members for answer in member(ANSWERS // len(members))]
    assert_calibrated(*np.array([[np.asarray(x).item() for x in row] for row in answers]).T)
