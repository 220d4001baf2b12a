"""Single boundaries, flat and unbounded likelihoods, and several maxima."""

import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats
from scipy.special import expit, log_expit

import pmdecide as dec
from pmdecide.empirical.approximations import LaplaceLikelihood
from pmdecide.empirical.likelihood import DirectLikelihood
from tests.empirical.common import assert_matches, fit
from tests.models.marginal_likelihoods import maximum_of
from tests.models.published_hierarchies import normal_means, schools

slow = pytest.mark.slow
EVEN_COUNTS = np.array([5, 6, 5, 4, 5, 5, 6, 4, 5, 5])


@pytest.mark.parametrize(
    "options",
    [
        {"centred": True},
        {"centred": False, "tau": lambda: pm.Data("tau", 3.0)},
        pytest.param({"centred": False}, marks=slow),
        {"centred": True, "tau": lambda: pm.Data("tau", 3.0)},
    ],
)
def test_eight_schools_pool_completely(options):
    case = schools(**options)
    result = fit(case.model, case.names)
    assert_matches(result, case.estimate, case.log_maximum)
    assert result.lower["tau"] == 0
    assert result.upper["tau"] == pytest.approx(13.02, abs=0.02)
    assert np.isnan(result.standard_error["tau"])
    draws = result.idata["posterior"]
    assert (draws["tau"] == 0).all()
    assert not any("just inside" in note for note in result.assumptions)
    np.testing.assert_allclose(draws["theta"], 7.685617, atol=1e-3)
    assert result.model["tau"].eval(mode="FAST_COMPILE") == 0


@slow
def test_one_of_several_scales_in_data_collapses_its_groups_alone():
    y = np.array([0.2, -0.3, 0.1, 4.0, -5.0, 3.0])
    with pm.Model(coords={"kind": ["quiet", "loud"]}) as model:
        tau = pm.Data("tau", [1.0, 1.0], dims="kind")
        theta = pm.Normal("theta", pm.Data("mu", 0.5), tau[np.repeat([0, 1], 3)])
        pm.Normal("y", theta, 1, observed=y)
    result = fit(model, ["mu", "tau"])
    assert result.at_boundary["tau"].to_numpy().tolist() == [True, False]
    assert result.model["mu"].get_value() == result.estimate["mu"]
    assert result.model.named_vars_to_dims["tau"] == ("kind",)
    spread = result.idata["posterior"]["theta"].std(["chain", "draw"]).to_numpy()
    assert (spread[:3] < 1e-12).all()
    assert (spread[3:] > 0.8).all()


@pytest.mark.parametrize(
    ("name", "tau", "limit"),
    [
        ("precision", lambda: pm.Gamma("precision", 1, 1) ** -0.5, np.inf),
        pytest.param("log_tau", lambda: pm.math.exp(pm.Normal("log_tau")), -np.inf, marks=slow),
    ],
)
def test_a_boundary_at_infinity(name, tau, limit):
    case = schools(tau=tau)
    result = fit(case.model, ["mu", name])
    assert_matches(result, {"mu": 7.685617, name: limit}, case.log_maximum)


def test_no_overdispersion():
    with pm.Model() as model:
        pm.NegativeBinomial("y", pm.HalfFlat("mean"), pm.HalfFlat("alpha"), observed=EVEN_COUNTS)
    top = stats.poisson.logpmf(EVEN_COUNTS, 5).sum()
    assert_matches(fit(model, ["mean", "alpha"]), {"mean": 5, "alpha": np.inf}, top)


def test_the_upper_end_of_a_stated_range():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.Uniform("sigma", 0, 2), observed=[3.0, -4.0, 5.0])
    result = fit(model, "sigma")
    assert result.estimate["sigma"] == 2
    assert result.at_boundary["sigma"]
    assert result.upper["sigma"] == 2


def test_separation_has_no_finite_estimate():
    with pm.Model() as model:
        pm.Bernoulli(
            "y", logit_p=pm.Flat("slope") * np.array([-2, -1, 1, 3.0]), observed=[0, 0, 1, 1]
        )
    result = fit(model, "slope")
    assert_matches(result, {"slope": np.inf}, 0.0)
    at_lower_end = log_expit(float(result.lower["slope"]) * np.array([2, 1, 1, 3])).sum()
    assert at_lower_end == pytest.approx(-1.9207, abs=0.01)


def test_two_variances_that_only_add_are_flat():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=6)
        pm.Normal("y", theta, pm.HalfNormal("sigma"), observed=[1.0, -2, 0.5, 3, -1, 0.1])
    with pytest.raises(dec.ModelError, match=r"flat in '(tau|sigma)', together with '(tau|sigma)'"):
        fit(model, ["tau", "sigma"])


def test_two_means_that_only_add_are_flat():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + pm.Normal("b"), 1, observed=[1.0, 2.0, 4.0])
    with pytest.raises(dec.ModelError, match=r"flat in '[ab]', together with '[ab]'"):
        fit(model, ["a", "b"])


def test_an_element_with_no_data_is_flat():
    with pm.Model(coords={"site": ["x", "y", "z"]}) as model:
        pm.Normal("obs", pm.Normal("m", dims="site")[[0, 0, 2]], 1, observed=[1.0, 2.0, 4.0])
    with pytest.raises(dec.ModelError, match=r"flat in 'm\[y\]'"):
        fit(model, "m")


@pytest.mark.parametrize("latent", [False, pytest.param(True, marks=slow)])
def test_an_exact_fit_is_unbounded(latent):
    with pm.Model() as model:
        mean = pm.Normal("mean", 0, 3)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=[2.0, 2.0, 2.0])
    with pytest.raises(dec.ModelError, match=r"unbounded.*'sigma'"):
        fit(model, ["sigma"] if latent else ["mean", "sigma"])


def test_the_higher_of_two_maxima_is_found_from_the_lower():
    y = np.array([-0.3, 0.0, 0.4, 19.5, 20.0, 20.1, 20.6])
    with pm.Model() as model:
        pm.Cauchy("y", pm.Normal("centre", 0, 1), 1, observed=y)
    result = fit(model, "centre")
    assert_matches(result, *maximum_of(lambda c: stats.cauchy.logpdf(y, c).sum(), centre=20))
    lower, height = maximum_of(lambda c: stats.cauchy.logpdf(y, c).sum(), centre=0.1)
    assert result.other_maxima.to_numpy() == pytest.approx(
        np.array([[height, lower["centre"]]]), abs=0.01
    )
    assert "another maximum" in repr(result)


@pytest.mark.parametrize("is_costly", [False, True])
def test_a_boundary_maximum_does_not_hide_a_higher_one_inside(is_costly, monkeypatch):
    """Precise groups that agree and vague ones that do not give a likelihood with two maxima."""
    if is_costly:
        monkeypatch.setattr(LaplaceLikelihood, "spare", 0)
    y, errors = np.r_[0.0, 0.0, 9, -11, 12, -10], np.r_[0.1, 0.1, 3, 3, 3, 3]
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 0.01), shape=6)
        pm.Normal("y", theta, errors, observed=y)
    result = fit(model, "tau")
    assert_matches(
        result, *maximum_of(lambda t: stats.norm.logpdf(y, 0, np.hypot(t, errors)).sum(), tau=8)
    )
    assert result.other_maxima["tau"].tolist() == pytest.approx([0], abs=1e-2)


@pytest.mark.parametrize(
    ("period", "free_noise"),
    [
        (lambda: pm.Uniform("p", 1, 10), False),
        pytest.param(lambda: pm.Uniform("p", 0.5, 100), True, marks=slow),
        pytest.param(lambda: pm.LogNormal("p", 2, 1), True, marks=slow),
        pytest.param(lambda: 1 / pm.Normal("f", 0.1, 1), False, marks=slow),
    ],
)
def test_the_period_of_a_gaussian_process_is_the_best_in_its_range(period, free_noise):
    rng = np.random.default_rng(1)
    t = np.sort(rng.uniform(0, 30, 40))
    y = np.sin(2 * np.pi * t / 2.3) + rng.normal(0, 0.3, 40)
    with pm.Model() as model:
        process = pm.gp.Marginal(cov_func=pm.gp.cov.Periodic(1, period(), 1.0))
        noise = pm.HalfNormal("noise") if free_noise else 0.3
        process.marginal_likelihood("y", t[:, None], y, sigma=noise)

    def log_marginal(p, noise=0.3):
        covariance = np.exp(-0.5 * np.sin(np.pi * (t[:, None] - t) / p) ** 2)
        return stats.multivariate_normal.logpdf(y, cov=covariance + noise**2 * np.eye(40))

    result = fit(model, [rv.name for rv in model.free_RVs])
    top = maximum_of(log_marginal, p=2.3, **({"noise": 0.3} if free_noise else {}))[1]
    assert result.log_marginal_likelihood == pytest.approx(top, abs=1e-3)
    assert len(result.other_maxima) > 2


def test_a_costly_likelihood_says_that_its_search_was_brief(monkeypatch):
    monkeypatch.setattr(DirectLikelihood, "spare", 0)
    with pm.Model() as model:
        pm.Poisson("y", pm.HalfFlat("mean"), observed=EVEN_COUNTS)
    result = fit(model, "mean")
    assert_matches(result, {"mean": 5}, stats.poisson.logpmf(EVEN_COUNTS, 5).sum())
    assert "search was brief" in result.checks[1].detail


@pytest.mark.parametrize("likelihood", ["kink", "wall"])
def test_a_maximum_with_no_curvature_is_refused(likelihood):
    y = np.array([0.3, 1.1, 1.6, 2.9, 4.2])
    with pm.Model() as model:
        value = pm.HalfNormal("value", 10)
        if likelihood == "kink":
            pm.Laplace("y", value, 1, observed=y)
        else:
            pm.Uniform("y", 0, value, observed=y)
    with pytest.raises(dec.ConvergenceError, match="No smooth maximum was found in 'value'"):
        fit(model, "value")


def test_a_smooth_maximum_beside_a_plateau_is_no_kink():
    """Efron and Morris's batters, as in PyMC's gallery. The likelihood is level in exp(exp(x))."""
    hits = np.array([18, 17, 16, 15, 14, 14, 13, 12, 11, 11, 10, 10, 10, 10, 10, 9, 8, 7])
    with pm.Model() as model:
        phi, kappa = pm.Uniform("phi"), pm.math.exp(pm.Exponential("log_kappa", 1.5))
        pm.BetaBinomial("y", n=45, alpha=phi * kappa, beta=(1 - phi) * kappa, observed=hits)

    def log_marginal(phi, log_kappa):
        return stats.betabinom.logpmf(hits, 45, *np.exp(log_kappa) * np.r_[phi, 1 - phi]).sum()

    assert_matches(
        fit(model, ["phi", "log_kappa"]), *maximum_of(log_marginal, phi=0.3, log_kappa=6)
    )


def test_an_interval_reaches_the_boundary_when_the_profile_levels_off_above_the_cut():
    result = fit(normal_means(np.array([1.0, 3.5, -1.5]), 1.5), ["mu", "tau"])
    assert not result.at_boundary["tau"]
    assert result.lower["tau"] == 0


@pytest.mark.parametrize("units", [1.0, 1e-9])
def test_a_length_scale_that_starts_on_a_plateau(units):
    """At its start the points are all independent, or all alike."""
    x = units * np.linspace(0, 5000, 20)

    def law(length):
        near = np.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        return stats.multivariate_normal(cov=near + 0.04 * np.eye(20))

    y = np.sin(x / units / 500) + np.random.default_rng(0).normal(0, 0.2, 20)
    with pm.Model() as model:
        process = pm.gp.Marginal(cov_func=pm.gp.cov.ExpQuad(1, pm.Gamma("length", 2, 1)))
        process.marginal_likelihood("y", x[:, None], y, sigma=0.2, jitter=0.0)
    best = optimize.minimize_scalar(lambda k: -law(units * k).logpdf(y), (300, 700))
    assert_matches(fit(model, "length"), {"length": units * best.x}, -best.fun)


def test_a_midpoint_that_starts_on_a_plateau():
    x = np.repeat(np.arange(7.0), 4)

    def curve(x, top, slope, middle, sigmoid=expit):
        return top * sigmoid(slope * (x - middle))

    y = np.random.default_rng(0).normal(curve(x, 100, 1.3, 3.7), 5)
    with pm.Model() as model:
        named = pm.Normal("top", 100, 50), pm.HalfNormal("slope", 2), pm.Normal("middle", -60, 50)
        pm.Normal("y", curve(x, *named, pm.math.sigmoid), 5, observed=y)
    names, best = ["top", "slope", "middle"], optimize.curve_fit(curve, x, y, [100, 1, 4])[0]
    top = stats.norm.logpdf(y, curve(x, *best), 5).sum()
    assert_matches(fit(model, names), dict(zip(names, best, strict=True)), top)


def test_a_narrow_peak_far_from_the_start_needs_an_initval():
    x = np.linspace(400, 700, 40)

    def peak(x, height, place):
        return height * np.exp(-0.5 * ((x - place) / 20) ** 2)

    y = np.random.default_rng(0).normal(peak(x, 5, 520), 0.3)

    def fitted(start):
        with pm.Model() as model:
            place = pm.Normal("place", 0, 1000, initval=start)
            pm.Normal("y", peak(x, pm.HalfNormal("height", 10), place), 0.3, observed=y)
        return fit(model, ["height", "place"])

    with pytest.raises(dec.ModelError, match="initval"):
        fitted(0.0)
    height, place = optimize.curve_fit(peak, x, y, [5, 520])[0]
    top = stats.norm.logpdf(y, peak(x, height, place), 0.3).sum()
    assert_matches(fitted(500.0), {"height": height, "place": place}, top)
