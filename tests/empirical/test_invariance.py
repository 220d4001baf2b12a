"""The answer depends on the likelihood alone."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

from tests.empirical.common import assert_matches, fit
from tests.models.marginal_likelihoods import maximum_of, normal_marginal
from tests.models.published_hierarchies import cbpp, normal_means

Y = np.array([1.9, -0.6, 3.4, 0.2, 5.1, 2.2, -1.8, 2.7, 0.9, 4.0])
ERRORS = np.linspace(0.6, 1.8, 10)
ESTIMATE, TOP = maximum_of(normal_marginal(Y, ERRORS), mu=1, tau=1)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("centred", "mu", "tau"),
    [
        (True, lambda: pm.Flat("mu"), lambda: pm.HalfFlat("tau", initval=1e-9)),
        (False, lambda: pm.Normal("mu", 0, 0.01), lambda: pm.HalfNormal("tau", initval=1e-12)),
        (True, lambda: pm.Normal("mu", 1e6), lambda: pm.LogNormal("tau", 20)),
        (True, lambda: pm.Data("mu", 0.0), lambda: pm.Data("tau", 30.0)),
        (False, lambda: pm.Data("mu", 0.0), lambda: pm.Data("tau", 0.0)),
        pytest.param(
            False, lambda: pm.Normal("mu", 1e6), lambda: pm.LogNormal("tau", 20), marks=slow
        ),
        pytest.param(True, None, lambda: pm.Flat("tau"), marks=slow),
        pytest.param(False, None, lambda: pm.Uniform("tau", 0, 1000), marks=slow),
        pytest.param(
            False, None, lambda: pm.HalfNormal("tau", pm.Exponential("above", 1)), marks=slow
        ),
    ],
)
def test_form_hyperprior_and_start(centred, mu, tau):
    model = normal_means(Y, ERRORS, centred=centred, mu=mu, tau=tau)
    assert_matches(fit(model, ["mu", "tau"]), ESTIMATE, TOP)


@pytest.mark.parametrize(
    ("unit", "centred"),
    [
        (1e-7, True),
        (1e7, False),
        pytest.param(1e-7, False, marks=slow),
        pytest.param(1e7, True, marks=slow),
    ],
)
def test_units(unit, centred):
    result = fit(normal_means(unit * (Y + 1000), unit * ERRORS, centred=centred), ["mu", "tau"])
    estimate = {"mu": unit * (ESTIMATE["mu"] + 1000), "tau": unit * ESTIMATE["tau"]}
    assert_matches(result, estimate, TOP - len(Y) * np.log(unit))


@slow
def test_a_scale_written_as_a_precision_gives_the_same_intervals():
    plain = fit(normal_means(Y, ERRORS), ["mu", "tau"], draws=1000)
    model = normal_means(Y, ERRORS, tau=lambda: pm.Gamma("precision", 1, 1) ** -0.5)
    other = fit(model, ["mu", "precision"], draws=1000)
    assert float(other.upper["precision"]) ** -0.5 == pytest.approx(
        float(plain.lower["tau"]), rel=0.005
    )
    widths = [(f.shrinkage()["upper"] - f.shrinkage()["lower"]).mean() for f in (plain, other)]
    assert widths[0] == pytest.approx(widths[1], rel=0.04)


@slow
def test_centred_binomial_model():
    case = cbpp(centred=True)
    assert_matches(fit(case.model, case.names), case.estimate, case.log_maximum)


def test_draws_are_a_start_and_a_comparison_only():
    model, rng = normal_means(Y, ERRORS), np.random.default_rng(0)
    mu, tau = (
        x.ravel() for x in np.meshgrid(np.linspace(-4, 8, 300), np.linspace(0.005, 12, 1200))
    )
    spread = tau[:, None] ** 2 + ERRORS**2
    height = -0.5 * ((Y - mu[:, None]) ** 2 / spread + np.log(spread)).sum(axis=1)
    weight = np.exp(height - mu**2 / 200) / (25 + tau**2)
    cells = rng.choice(len(mu), (4, 500), p=weight / weight.sum())
    mu, tau, kept = mu[cells], tau[cells], 1 - ERRORS**2 / spread[cells]
    theta = rng.normal(kept * Y + (1 - kept) * mu[..., None], np.sqrt(kept) * ERRORS)
    sample = ("chain", "draw")
    draws = xr.Dataset(
        {"mu": (sample, mu), "tau": (sample, tau), "theta": ((*sample, "group"), theta)},
        {"group": range(10)},
    )

    result = fit(model, ["mu", "tau"], idata=draws.isel(group=slice(None, None, -1)))
    assert_matches(result, ESTIMATE, TOP)
    np.testing.assert_allclose(result.shrinkage()["hierarchical"], theta.mean(axis=(0, 1)))

    stale = fit(model, ["mu", "tau"], idata=draws + 5)
    assert_matches(stale, ESTIMATE, TOP)
    assert "hierarchical" not in stale.shrinkage()
    assert any("left out of the comparison" in note for note in stale.assumptions)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_crossed_effects_are_exact_in_units_far_from_the_priors(unit):
    rng = np.random.default_rng(0)
    y = unit * (20 + rng.normal(size=(12, 1)) + 2 * rng.normal(size=6) + rng.normal(size=(12, 6)))
    with pm.Model() as model:
        rows = pm.Normal("rows", 0, pm.HalfNormal("rows_sd"), shape=(12, 1))
        columns = pm.HalfNormal("columns_sd") * pm.Normal("z", shape=6)
        pm.Normal("y", pm.Flat("mean") + rows + columns, pm.HalfNormal("sigma"), observed=y)
    result = fit(model, ["rows_sd", "columns_sd", "sigma"])
    # In a balanced design, REML gives the estimates of the analysis of variance.
    noise = (y - y.mean(axis=0) - y.mean(axis=1, keepdims=True)).var() * 72 / 55
    variances = [y.mean(axis=1).var(ddof=1) - noise / 6, y.mean(axis=0).var(ddof=1) - noise / 12]
    np.testing.assert_allclose(result.estimate.to_dataarray() ** 2, [*variances, noise], rtol=1e-3)
    assert "exactly" in result.method


@pytest.mark.parametrize(
    ("variable", "side", "wall"),
    [
        (lambda: pm.Normal("t", 0, 10), 1, 3),
        (lambda: pm.Normal("t", 0, 10, shape=20), 1, 3),
        (lambda: pm.HalfNormal("t"), 1, 300),
        (lambda: pm.Flat("t"), -1, -500),
        (lambda: pm.Data("t", 0.0), 1, 1e4),
        (lambda: pm.Flat("t", initval=9999.0), -1, 1e4),
    ],
)
def test_a_start_that_is_impossible_or_beside_a_wall(variable, side, wall):
    with pm.Model() as model:
        t = variable()
        observed = np.outer([1, 1.5], np.ones(t.type.shape))
        pm.Normal("y", pm.math.log(side * (t - wall)), 1, observed=observed)
    found = fit(model, "t").estimate["t"]
    np.testing.assert_allclose(found, wall + side * np.exp(1.25), rtol=0, atol=1e-3)


def test_a_start_at_which_a_scale_is_negative():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Flat("t") - 500, observed=Y)
    assert fit(model, "t").estimate["t"] == pytest.approx(500 + np.mean(Y**2) ** 0.5, abs=1e-3)
