"""What a fit holds, prints and draws."""

from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pmdecide as dec
from pmdecide.stats.mcse import mean_error
from tests.empirical.common import fit
from tests.harness import assert_near
from tests.models.mixed_models import dirichlet_counts
from tests.models.published_hierarchies import SCHOOL_ERRORS, SCHOOLS, normal_means, schools
from tests.rules.test_executors import local_cluster

SNAPSHOT = """\
Empirical Bayes
The marginal likelihood is highest at mu = 7.69, tau = 0 (on its boundary). Its log
there is -29.6742.

              Estimate  Standard error  95% profile interval
  ---  ---------------  --------------  --------------------
  mu   7.6856 ± 0.0004            4.07  -0.30 to 15.90
  tau       0                 boundary  0 to 13.02

Shrinkage of theta
      Raw  Shrunken     Lower 95%     Upper 95%
  -  ----  --------  ------------  ------------
  A  28.0       7.7   -2.6 ± 0.4    30.3 ± 0.5
  B   8.0       7.7  -4.36 ± 0.29  19.68 ± 0.28
  C  -3.0       7.7  -11.3 ± 0.5    20.2 ± 0.5
  D   7.0       7.7   -5.0 ± 0.3    20.2 ± 0.3
  E  -1.0       7.7   -8.4 ± 0.5    16.5 ± 0.3
  F   1.0       7.7   -7.7 ± 0.4    18.3 ± 0.5
  G  18.0       7.7   -0.9 ± 0.3    25.0 ± 0.4
  H  12.0       7.7   -7.0 ± 0.5    24.5 ± 0.3

Assumptions
  - The latent variables are normal, and are integrated out exactly.

Checks: all 2 passed
  ok  Precision: error 0.0001 standard errors, and 3e-06 in the log; target 0.008
  ok  One maximum: no other was found

What would change the answer
  - The intervals above allow for the uncertainty of the estimates, and .idata does not.
    For a decision that depends on spread, use .idata_with_uncertainty.
"""


@pytest.fixture(scope="module")
def pooled():
    return fit(schools(centred=False).model, ["mu", "tau"], draws=1000, profile=None)


@pytest.fixture(scope="module")
def counts():
    y = np.array([0, 0, 1, 9, 2, 0, 14, 3])
    with pm.Model(coords={"site": list("abcdefghi")}) as model:
        rate = pm.Gamma("rate", pm.HalfFlat("shape"), pm.HalfFlat("scale"), dims="site")
        pm.Poisson("y", rate[:8], observed=y)
    return y, fit(model, ["shape", "scale"], draws=1000)


def test_printout(pooled):
    assert repr(pooled) == SNAPSHOT.rstrip()


def test_a_large_log_maximum_keeps_its_decimals():
    y = np.random.default_rng(0).normal(size=100_000)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), observed=y)
    assert f"{stats.norm.logpdf(y, y.mean()).sum():,.4f}" in repr(fit(model, "mu"))


@pytest.mark.slow
def test_the_errors_of_shrinkage_intervals_are_honest():
    model = schools().model
    tables = [fit(model, ["mu", "tau"], draws=500, random_seed=s).shrinkage() for s in range(12)]
    for end in ("lower", "upper"):
        values, errors = (np.array([t[column] for t in tables]) for column in (end, f"{end}_mcse"))
        assert 0.5 < np.sqrt(values.var(axis=0, ddof=1).mean() / (errors**2).mean()) < 1.3


def test_the_fixed_model_and_draws_serve_other_calls(pooled):
    assert [rv.name for rv in pooled.model.free_RVs] == ["z"]
    assert pooled.idata["posterior"]["mu"].dims == ("chain", "draw")
    np.testing.assert_array_equal(pooled.idata["observed_data"]["y"], SCHOOLS)
    decision = dec.decide(pooled.idata, dec.losses.squared("theta"), progressbar=False)
    np.testing.assert_allclose(decision.action, 7.685617, atol=1e-3)
    assert pooled.idata_with_uncertainty["posterior"]["tau"].std() > 2
    assert list(pooled.effects) == ["theta", "z"]
    np.testing.assert_allclose(pooled.shrinkage()["raw"], SCHOOLS, atol=1e-3)


def test_normal_means_are_shrunk_by_the_textbook_factor():
    x = np.array([2.0, -1.0, 3.5, 0.3, -2.2])
    result = fit(normal_means(x, 1.0, mu=lambda: 0.0), "tau")
    np.testing.assert_allclose(result.shrinkage()["shrunken"], (1 - 5 / (x @ x)) * x, rtol=1e-4)


def test_draws_by_quadrature_are_from_the_conjugate_posterior(counts):
    y, result = counts
    shape, rate = (float(result.estimate[name]) for name in ("shape", "scale"))
    exact = stats.gamma(shape + np.append(y, 0), scale=1 / (rate + np.append(np.ones(8), 0)))
    uniform = exact.cdf(result.idata["posterior"]["rate"].to_numpy())
    for cut in (0.02, 0.5, 0.98):
        below = (uniform < cut).astype(float)
        assert_near(below.mean(axis=(0, 1)), mean_error(below), cut, cap=0.011)


def test_raw_estimates_are_missing_only_where_there_are_no_data(counts):
    y, result = counts
    np.testing.assert_allclose(result.shrinkage()["raw"], [*y, np.nan], atol=1e-3)


@pytest.mark.parametrize("sampler", ["importance", "Hamiltonian"])
def test_draws_with_uncertainty_follow_the_stated_measure(pooled, sampler, monkeypatch):
    """Flat in mu, and flat in the signed root of the profile deviance of tau."""
    if sampler == "Hamiltonian":
        monkeypatch.setattr("pmdecide.empirical.uncertainty._by_importance", lambda *_: None)
        pooled = fit(schools(centred=False).model, ["mu", "tau"], draws=1000)
    tau = np.linspace(0, 60, 3000)
    precision = 1 / (tau[:, None] ** 2 + SCHOOL_ERRORS**2)
    centre = (precision @ SCHOOLS) / precision.sum(axis=1)
    height = stats.norm.logpdf(SCHOOLS, centre[:, None], precision**-0.5).sum(axis=1)
    root = np.sqrt(2 * (height[0] - height))
    weight = np.exp(height) * precision.sum(axis=1) ** -0.5 * np.gradient(root)
    drawn = pooled.idata_with_uncertainty["posterior"]["tau"].to_numpy()
    assert mean_error(drawn) < 0.5
    assert abs(drawn.mean() - tau @ weight / weight.sum()) < 2 * mean_error(drawn)


def test_chains_past_their_limit_leave_the_estimates_and_a_failed_check(monkeypatch):
    monkeypatch.setattr("pmdecide.empirical.uncertainty._by_importance", lambda *_: None)
    monkeypatch.setattr("pmdecide.empirical.uncertainty.FEWEST_FOR_CHAINS", 0)
    result = fit(schools(centred=False).model, ["mu", "tau"], max_evaluations=100_000)
    (failed,) = [check for check in result.content().checks if not check.passed]
    assert failed.name == "Shrinkage"
    assert "Raise max_evaluations" in failed.detail
    monkeypatch.setattr("pmdecide.empirical.uncertainty.sample", None)
    assert failed in result.content().checks


def test_what_turns_back_within_its_wald_interval_has_its_whole_range():
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Deterministic("cap", 2 - (mu + 0.245) ** 2)
        pm.Normal("y", mu, 0.5, observed=0.0)
    table = fit(model, "mu").summary()
    assert table.loc["cap", "interval"] == "Wald"
    ends = table.loc["cap", ["lower", "upper"]].tolist()
    assert ends == pytest.approx([2 - (0.245 + 0.5 * stats.norm.ppf(0.975)) ** 2, 2], abs=1e-3)


@pytest.mark.parametrize("profile", [False, True])
def test_a_square_reaches_zero_and_a_ratio_infinity_if_the_interval_spans_zero(profile):
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pm.Deterministic("square", mu**2)
        pm.Deterministic("inverse", 1 / mu)
        pm.Deterministic("inverse_square", mu**-2)
        pm.Deterministic("beyond", 1 / (mu + 2))
        pm.Normal("y", mu, 0.5, observed=0.3)
    ends = fit(model, "mu", profile=profile).summary()[["lower", "upper"]].T
    low, high = stats.norm.interval(0.95, 0.3, 0.5)
    assert ends["square"].tolist() == pytest.approx([0, high**2], rel=1e-3, abs=1e-12)
    assert ends["inverse"].tolist() == [-np.inf, np.inf]
    assert ends["inverse_square"].tolist() == pytest.approx([high**-2, np.inf], rel=1e-3)
    assert ends["beyond"].tolist() == pytest.approx([1 / (high + 2), 1 / (low + 2)], rel=1e-3)


def test_an_end_that_is_out_of_reach_fails_a_check(monkeypatch):
    monkeypatch.setattr("pmdecide.empirical.profiles.MAX_STEPS", 1)
    with pm.Model() as model:
        pm.Normal("y", 0, pm.HalfFlat("sigma"), observed=[1.0, -2.0, 0.5])
    result = fit(model, "sigma")
    assert np.isnan(result.upper["sigma"])
    (failed,) = [check for check in result.content().checks if not check.passed]
    assert "as far as an end for sigma" in failed.detail


def test_figures(pooled):
    shrinkage, profile = pooled.plot(), pooled.plot(kind="profile")
    assert [label.get_text() for label in shrinkage.get_yticklabels()] == list("ABCDEFGH")
    assert profile.get_xlabel() == "tau"
    assert pooled.plot(var_name="mu").get_xlabel() == "mu"
    curve = pooled.profile("tau")
    assert curve.iloc[0].tolist() == [0, pooled.log_marginal_likelihood]
    with pytest.raises(dec.InputError, match=r"no latent variable 'thta'.*'theta'"):
        pooled.plot(var_name="thta")
    plt.close("all")


def test_export(pooled, tmp_path):
    pooled.to_datatree().to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as tree:
        assert tree["estimate"]["tau"] == 0
        assert tree["shrinkage_theta"]["lower"].sizes == {"group": 8}


def _assert_same(one, other):
    pd.testing.assert_frame_equal(one.summary(), other.summary(), check_exact=True)
    pd.testing.assert_frame_equal(one.shrinkage(), other.shrinkage(), check_exact=True)


def test_a_seed_gives_the_same_result_with_any_executor(pooled):
    with ThreadPoolExecutor(2) as pool:
        model = schools(centred=False).model
        _assert_same(pooled, fit(model, ["mu", "tau"], draws=1000, profile=None, executor=pool))


@pytest.mark.slow
def test_monte_carlo_profiles_are_the_same_with_any_number_of_processes():
    case = dirichlet_counts(groups=12)
    alone = fit(case.model, case.names)
    assert "Monte Carlo" in alone.method
    for workers in (1, 3):
        with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
            _assert_same(alone, fit(case.model, case.names, executor=pool))


@pytest.mark.parametrize(
    ("workers", "processes"), [(3, False), pytest.param(2, True, marks=pytest.mark.slow)]
)
def test_profiles_of_functions_are_the_same_on_dask(simplex, workers, processes):
    options = {"n_workers": workers, "processes": processes}
    with local_cluster(**options) as cluster, cluster.get_client() as client:
        shared = fit(simplex[0], "w", profile=True, executor=client.get_executor())
    _assert_same(simplex[1], shared)


def test_profiles_of_functions_are_the_same_in_another_process(simplex):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        _assert_same(simplex[1], fit(simplex[0], "w", profile=True, executor=pool))


@pytest.fixture(scope="module")
def simplex():
    with pm.Model() as model:
        rates = 10 * pm.Dirichlet("w", np.ones(3)) * pm.Gamma("g", 9, 9, shape=(4, 1))
        pm.Poisson("y", rates, observed=np.arange(12).reshape(4, 3))
    return model, fit(model, "w", profile=True)


def test_the_model_is_left_as_it_was():
    model = normal_means(SCHOOLS, 5.0, mu=lambda: pm.Data("mu", 1.0))
    result = fit(model, ["mu", "tau"])
    assert model["mu"].get_value() == 1
    assert [rv.name for rv in model.free_RVs] == ["tau", "theta"]
    assert result.model["mu"].get_value() == result.estimate["mu"]


@pytest.mark.filterwarnings("ignore:Data in y contains missing values")
def test_imputed_data_are_not_the_effects_that_are_shown():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=4)
        pm.Normal("y", theta, observed=np.array([3.0, np.nan, -2.0, 1.0]))
    result = fit(model, "tau")
    assert "Shrinkage of theta" in str(result)
    pulled = (1 - 3 / 14) * np.array([3, 0, -2, 1])
    np.testing.assert_allclose(result.shrinkage()["shrunken"], pulled, atol=1e-3)
