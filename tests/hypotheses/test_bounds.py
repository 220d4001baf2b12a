"""Least favourable priors, against the tables of Berger and Sellke and against closed forms."""

import numpy as np
import pymc as pm
import pytest
from scipy import integrate, optimize, stats

import pmdecide as dec
from pmdecide.hypotheses.family import ModelFamily
from tests.hypotheses import common
from tests.models.eight_schools import (
    schools_given_tau,
)
from tests.models.sleep import SLEEP


def bound(fit, null):
    return dec.bayes_factor_bound(fit[1], null, model=fit[0], **common.QUIET)


@pytest.mark.parametrize(
    ("field", "priors", "table"),
    [
        ("posterior_null", "all", {0.1: 0.2054, 0.05: 0.1278, 0.01: 0.03498}),
        ("posterior_null", "symmetric unimodal", {0.1: 0.3894, 0.05: 0.2904, 0.01: 0.1094}),
        ("posterior_null", "symmetric", {0.05: 0.2265}),
        ("bf01", "normal", {0.05: 0.47341, 0.01: 0.15393, 0.001: 0.024168}),
        ("bf01", "-e p log p", {0.05: 0.40716, 0.01: 0.12518, 0.001: 0.018777}),
    ],
)
def test_tables(field, priors, table):
    for p_value, expected in table.items():
        found = getattr(dec.bayes_factor_bound(p_value=p_value), field).sel(priors=priors)
        assert float(f"{float(found):.{4 if field == 'posterior_null' else 5}g}") == expected


@pytest.mark.parametrize("z", [0, 0.3853, 0.9, -1.5, 4, 11, 40, 1000])
def test_closed_forms_at_any_distance(z):
    found = dec.bayes_factor_bound(z=z).log_bf10
    normal = (z**2 - 1) / 2 - np.log(abs(z)) if abs(z) > 1 else 0
    np.testing.assert_allclose(found.sel(priors=["all", "normal"]), [z**2 / 2, normal], atol=1e-5)
    assert (np.diff(found[:4]) <= 1e-6).all()
    assert np.isfinite(found).all()


def test_a_model_of_a_normal_mean_gives_the_bounds_of_its_z():
    found = bound(common.normal_mean(2.5, 0.3), {"delta": 0})
    np.testing.assert_allclose(found.log_bf10, dec.bayes_factor_bound(z=2.5).log_bf10, atol=1e-4)


def test_priors_are_cut_to_the_support():
    with pm.Model() as model:
        pm.Binomial("x", 20, pm.Beta("p", 1, 1), observed=15)
    found = bound((model, common.scalar_draws("p", stats.beta(16, 6))), {"p": 0.5}).log_bf10
    radii, null = np.linspace(1e-4, 0.5, 5000), stats.binom.pmf(15, 20, 0.5)
    areas = np.diff(stats.beta.cdf([0.5 - radii, 0.5 + radii], 16, 6), axis=0) / 21
    expected = [stats.binom.pmf(15, 20, 0.75), (areas / (2 * radii)).max()]
    np.testing.assert_allclose(found[[0, 2]], np.log(np.array(expected) / null), atol=0.005)


def test_a_nuisance_variable_is_integrated_out():
    """With a flat prior on log s, the likelihood of the mean has the shape of a Student t."""

    def build():
        pm.Normal("y", pm.Normal("mean", 0, 3), pm.math.exp(pm.Flat("log_s")), observed=SLEEP)

    found = bound(common.fit(build), {"mean": 0})
    shape = stats.t(9, SLEEP.mean(), stats.sem(SLEEP))
    radii = np.linspace(0.01, 5, 5000)
    uniform = ((shape.cdf(radii) - shape.cdf(-radii)) / (2 * radii)).max()
    expected = np.log([shape.pdf(shape.mean()), uniform]) - shape.logpdf(0)
    assert found.mcse.max() <= 0.01
    assert (abs(found.log_bf10[[0, 2]] - expected) <= 4 * found.mcse[[0, 2]] + 0.002).all()


@pytest.mark.slow
def test_a_null_on_the_boundary():
    y = np.array([-3.0, 0.5, 2.5, 1.0, -1.5])

    def build():
        pm.Normal("y", pm.HalfNormal("tau", 2) * pm.Normal("z", shape=5), observed=y)

    def log_ratio(tau):
        return (stats.norm.logpdf(y, 0, np.hypot(1, tau)) - stats.norm.logpdf(y)).sum()

    found, taus = bound(common.fit(build), {"tau": 0}), np.linspace(0, 10, 2001)
    peak = -optimize.minimize_scalar(lambda tau: -log_ratio(tau), (1, 2)).fun
    heights = np.exp([log_ratio(tau) for tau in (taus[1:] + taus[:-1]) / 2])
    uniform = np.log((np.cumsum(heights) / np.arange(1, 2001)).max())
    np.testing.assert_allclose(found.log_bf10[:3], [peak, peak, uniform], atol=0.02)


def test_a_likelihood_that_has_levelled_off_is_followed_no_further(monkeypatch):
    """Far down a centred funnel, rounding swamps the density and a fit takes minutes."""
    scales, fit = [], ModelFamily.fit

    def recorded(family, at, *arguments):
        scales.extend(at.values() if isinstance(at, dict) else [])
        return fit(family, at, *arguments)

    monkeypatch.setattr(ModelFamily, "fit", recorded)
    found = bound(common.schools(), {"tau": 0})
    assert min(scales) > 1e-5
    # The likelihood is highest at zero.
    assert (found.log_bf10 <= 4 * found.mcse).all()


@pytest.mark.parametrize("centred", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_mean_of_a_hierarchy(centred):
    _, log_likelihood, mu = schools_given_tau()
    values = np.linspace(-60, 60, 1201)[:, None]
    posterior = mu.pdf(values) @ np.exp(log_likelihood - log_likelihood.max())
    heights = posterior / stats.norm.pdf(values[:, 0], 0, 5)
    heights /= heights[600]
    radii = np.arange(1, 400)
    areas = integrate.cumulative_trapezoid(heights, initial=0)
    uniform = ((areas[600 + radii] - areas[600 - radii]) / (2 * radii)).max()
    found = bound(common.schools(centred), {"mu": 0})
    assert found.mcse.max() <= 0.01
    errors = abs(found.log_bf10[[0, 2]] - np.log([heights.max(), uniform]))
    assert (errors <= 4 * found.mcse[[0, 2]]).all()


@pytest.mark.slow
def test_an_element_whose_prior_shares_its_scale(monkeypatch):
    """All nodes in one density, against a model of its own for each."""

    def build():
        beta = pm.Normal("beta", 0, pm.Gamma("scale", 6, 6), shape=2)
        pm.Normal("y", [beta[0], beta.sum()], observed=[1.0, 3.0])

    fitted = common.fit(build)
    shared = bound(fitted, {"beta[0]": 0})
    monkeypatch.setattr(ModelFamily, "_fit_shared", lambda *arguments: None)
    own = bound(fitted, {"beta[0]": 0})
    assert 0 < abs(shared.log_bf10 - own.log_bf10).max() <= 4 * np.hypot(shared.mcse, own.mcse)[0]
    assert max(shared.mcse.max(), own.mcse.max()) <= 0.005


@pytest.mark.parametrize(
    "arguments", [{}, {"idata": 1.96}, {"z": 2, "p_value": 0.05}, {"p_value": 0}, {"z": np.nan}]
)
def test_bad_input(arguments):
    with pytest.raises(dec.InputError):
        dec.bayes_factor_bound(**arguments)


def test_a_vector_null_is_refused():
    with pytest.raises(dec.InputError, match="one number"):
        bound(common.schools(), {"z": 0})
