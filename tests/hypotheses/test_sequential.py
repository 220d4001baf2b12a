"""Each point of a sequential Bayes factor is the exact Bayes factor of the first observations."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logsumexp

import pmdecide as dec
from tests.evidence.common import as_draws
from tests.harness import assert_calibrated, assert_near
from tests.hypotheses.common import sampled, scalar_draws
from tests.models.designs import (
    known_noise,
    normal_log_bf10,
    one_way,
    one_way_log_bf10,
    t_test,
    t_test_log_bf10,
)

QUIET = {"random_seed": 1, "progressbar": False}
Y = np.random.default_rng(0).normal(0.3, 1, 100)


def factor(model, null, **options):
    return dec.bayes_factor(sampled(model), null, model=model, **QUIET | options)


def assert_curve(found, exact_of):
    curve = found.curve
    exact = [exact_of(n) for n in curve["size"].values]
    assert_near(curve["log_bf10"], curve["mcse"], exact, cap=0.02, known_to=0.001)


def exact_t(y):
    return t_test_log_bf10(y.mean() / stats.sem(y), len(y))


def normal_factor(y, null=None, seed=1, **options):
    posterior = stats.norm(y.sum() / (len(y) + 1), (len(y) + 1) ** -0.5)
    draws, options = scalar_draws("mu", posterior, seed), QUIET | options | {"random_seed": seed}
    return dec.bayes_factor(draws, null or {"mu": 0}, model=known_noise(y), **options)


@pytest.fixture(scope="module")
def effect():
    return factor(t_test(Y), {"delta": 0})


@pytest.fixture(scope="module")
def course(effect):
    return effect.sequential("obs", **QUIET)


def test_twenty_looks_take_about_three_fits_of_each_hypothesis(effect, course):
    assert list(course.curve["size"]) == list(range(5, 101, 5))
    assert_curve(course, lambda n: exact_t(Y[:n]))
    assert course.curve["log_bf10"][-1] == effect.log_bf10
    assert course.refits <= 2 * 3


def test_a_stored_curve_prints_and_plots(course, tmp_path):
    loaded = dec.load(course.save(tmp_path / "course.nc"))
    assert repr(loaded) == repr(course)
    assert loaded.curve.identical(course.curve)
    assert loaded.plot().get_ylabel() == "BF10"


def test_a_region_against_its_complement():
    def exact(n):
        z = Y[:n].sum() / np.sqrt(n + 1)
        return stats.norm.logcdf(z) - stats.norm.logcdf(-z)

    found = normal_factor(Y[:40], lambda d: d["mu"] < 0).sequential("obs", [4, 8, 30], **QUIET)
    assert_curve(found, exact)


def test_an_equality_along_an_unnamed_axis():
    y = Y[:60].reshape(2, 30)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("m", shape=2)[:, None], 1, observed=y)
    same = factor(model, dec.Equal(lambda d: d["m"].diff("m_dim_0")))
    found = same.sequential("y_dim_1", [5, 10, 20], **QUIET)
    assert_curve(found, lambda n: normal_log_bf10(np.diff(y[:, :n].mean(1))[0] / np.sqrt(2), n))


def test_groups_that_have_not_been_seen_yet_keep_their_prior():
    y = Y[:24] + np.repeat(Y[-6:], 4)
    found = factor(one_way(y)[0], {"tau": 0}).sequential("obs", [6, 8, 16, 22], **QUIET)
    assert_curve(found, lambda n: one_way_log_bf10(y[:n], "tau"))


def test_censored_observations():
    y, grid = np.maximum(Y[:30], -0.5), np.linspace(-5, 5, 2001)[:, None]
    with pm.Model(coords={"obs": range(30)}) as model:
        pm.Censored("y", pm.Normal.dist(pm.Normal("mu"), 1), -0.5, None, observed=y, dims="obs")
    rows = np.where(y > -0.5, stats.norm.logpdf(y, grid), stats.norm.logcdf(y, grid))
    ratios = (rows - rows[1000]).cumsum(axis=1) + stats.norm.logpdf(grid)
    found = factor(model, {"mu": 0}).sequential("obs", [10, 15, 20], **QUIET)
    assert_curve(found, lambda n: logsumexp(ratios[:, n - 1]) + np.log(0.005))


def test_discrete_variables_are_summed_out_at_each_look():
    with pm.Model(coords={"obs": range(30)}) as model:
        sigma = 1 + 0.2 * pm.Bernoulli("wide", 0.5)
        pm.Normal("y", pm.Normal("mu"), sigma, observed=Y[:30], dims="obs")

    def exact(n):
        covariances = [[s**2 * np.eye(n) + slab for s in (1, 1.2)] for slab in (0, 1)]
        table = [
            [stats.multivariate_normal(cov=c).logpdf(Y[:n]) for c in own] for own in covariances
        ]
        return np.diff(logsumexp(table, axis=1))[0]

    assert_curve(factor(model, {"mu": 0}).sequential("obs", [10, 15, 20], **QUIET), exact)


def test_looks_before_the_posterior_is_proper_are_left_out_or_refused():
    later = np.arange(40) >= 10
    with pm.Model(coords={"obs": range(40)}) as model:
        mean = (
            pm.Flat("level")
            + pm.Flat("step") * (1 + later)
            + pm.Normal("mu") * np.resize([1, -1], 40)
        )
        pm.Normal("y", mean, 1, observed=Y[:40], dims="obs")
    effect = factor(model, {"mu": 0})
    found = effect.sequential("obs", **QUIET)
    assert found.curve["size"][0] == 12
    assert_curve(found, lambda n: normal_log_bf10(np.mean(Y[:n] * np.resize([1, -1], n)), n))
    with pytest.raises(dec.ModelError, match="improper"):
        effect.sequential("obs", [10, 20], **QUIET)


def test_refusals(effect):
    with pytest.raises(dec.InputError, match="They have 'obs'"):
        effect.sequential("row")
    for sizes in ([0, 5], [101], [2.5], []):
        with pytest.raises(dec.InputError, match="from 1 to 100"):
            effect.sequential("obs", sizes)
    with pm.Model(coords={"obs": range(4)}) as joint:
        pm.MvNormal("y", pm.Normal("mu") * np.ones(4), np.eye(4), observed=Y[:4], dims="obs")
    with pytest.raises(dec.ModelError, match="one joint density"):
        factor(joint, {"mu": 0}).sequential("obs")


def test_data_that_have_changed_since_are_refused():
    with pm.Model(coords={"obs": range(5)}) as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=pm.Data("seen", Y[:5]), dims="obs")
        effect = factor(model, {"mu": 0})
        pm.set_data({"seen": Y[5:10]})
    with pytest.raises(dec.DrawsError, match="changed since"):
        effect.sequential("obs")


@pytest.mark.calibration
def test_errors_are_calibrated():
    found = []
    for seed in range(20):
        y = np.random.default_rng(seed).normal(0.3, 1, 60)
        curve = normal_factor(y, seed=seed).sequential("obs", random_seed=seed).curve
        for n in (9, 30):
            own = curve.sel(size=n)
            found.append([own["log_bf10"], own["mcse"], normal_log_bf10(y[:n].mean(), n)])
    assert_calibrated(*np.array(found).T)


@pytest.mark.slow
def test_under_the_null_a_curve_reaches_k_at_most_once_in_k():
    """A p-value that is watched at the same looks passes 1 / k far more often."""
    paths, k, looks = np.random.default_rng(0).normal(size=(100, 60)), 3, np.arange(1, 61)
    curves = [normal_factor(y).sequential("obs", looks, **QUIET).curve["bf10"] for y in paths]
    assert 0 < np.mean(np.max(curves, axis=1) >= k) <= 1 / k
    p_values = 2 * stats.norm.sf(abs(paths.cumsum(axis=1)) / np.sqrt(looks))
    assert np.mean(p_values.min(axis=1) <= 1 / k) > 2 / k


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_missing_values_keep_their_rows_beside_a_complete_variable():
    table, other = Y[:14].reshape(2, 7).copy(), Y[14:21]
    table[0, 1] = table[1, 4] = np.nan
    with pm.Model(coords={"site": ["a", "b"], "day": range(7)}) as model:
        mu = pm.Normal("mu")
        pm.Normal("y", mu, observed=table, dims=("site", "day"))
        pm.Normal("other", mu, observed=other, dims="day")

    def seen(days):
        values = np.append(table[:, :days], other[:days])
        return values[~np.isnan(values)]

    rng = np.random.default_rng(0)
    mu = rng.normal(seen(7).sum() / 20, 20**-0.5, (4, 500))
    draws = as_draws(mu=mu, y_unobserved=rng.normal(mu[..., None], 1, (4, 500, 2)))
    found = dec.bayes_factor(draws, {"mu": 0}, model=model, **QUIET).sequential(
        "day", [1, 3, 6], **QUIET
    )
    assert_curve(found, lambda n: normal_log_bf10(seen(n).mean(), len(seen(n))))


def test_a_potential_counts_by_its_dims_and_is_refused_without():
    """It turns the density of each censored time into its chance of survival."""
    times, is_censored = np.array([0.4, 2, 0.7, 2, 1.1, 0.2]), np.array([0, 1, 0, 1, 0, 0])

    def posterior(n):
        return stats.gamma(3 + n - is_censored[:n].sum(), scale=1 / (2 + times[:n].sum()))

    def course(dims):
        with pm.Model(coords={"obs": range(6), "other": range(6)}) as model:
            rate = pm.Gamma("rate", 3, 2)
            pm.Exponential("t", rate, observed=times, dims="obs")
            pm.Potential("censoring", -pm.math.log(rate) * is_censored, dims=dims)
        draws, roles = scalar_draws("rate", posterior(6), 1), {"censoring": "likelihood"}
        test = dec.bayes_factor(draws, {"rate": 1}, model=model, potentials=roles, **QUIET)
        return test.sequential("obs", [2, 6], **QUIET)

    assert_curve(course("obs"), lambda n: posterior(0).logpdf(1) - posterior(n).logpdf(1))
    assert "all of it counts at every look" in " ".join(course("other").assumptions)
    with pytest.raises(dec.ModelError, match="'censoring' has no dims"):
        course(None)
