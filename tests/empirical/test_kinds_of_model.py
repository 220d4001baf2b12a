"""Kinds of model, each against a marginal likelihood that is written out by hand."""

from unittest.mock import Mock

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import log_ndtr, logsumexp

import pmdecide as dec
from pmdecide.empirical.approximations import VariationalBound
from pmdecide.empirical.likelihood import Evaluation
from pmdecide.empirical.normalising import Maximum
from tests.empirical.common import assert_matches, fit
from tests.harness import assert_calibrated
from tests.models.marginal_likelihoods import maximum_of, normal_marginal
from tests.models.mixed_models import binomial_groups
from tests.models.published_hierarchies import SCHOOL_ERRORS, SCHOOLS, schools

slow = pytest.mark.slow
RNG = np.random.default_rng(5)
Y = np.r_[RNG.normal(0, 1, 14), RNG.normal(0, 4, 6)] + 1
GRID = np.linspace(-40, 40, 8001)


def by_grid(log_prior, log_likelihood, grid=GRID):
    """Independent groups, each integrated by the trapezoid rule."""
    return (
        logsumexp(log_prior[:, None] + log_likelihood, axis=0) + np.log(grid[1] - grid[0])
    ).sum()


def test_plain_maximum_likelihood():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 50, 0.1), pm.Gamma("sigma", 9, 1), observed=Y)
    result = fit(model, ["mu", "sigma"])
    assert_matches(
        result, {"mu": Y.mean(), "sigma": Y.std()}, stats.norm.logpdf(Y, Y.mean(), Y.std()).sum()
    )
    assert result.standard_error["mu"] == pytest.approx(Y.std() / np.sqrt(20), rel=1e-3)
    assert not result.model.free_RVs


def test_a_start_at_which_pymc_has_the_wrong_gradient():
    x = stats.beta(2, 5).rvs(40, random_state=1)
    with pm.Model() as model:
        pm.Beta("x", pm.Exponential("a", 1), pm.Exponential("b", 1), observed=x)
    assert_matches(
        fit(model, ["a", "b"]), *maximum_of(lambda a, b: stats.beta.logpdf(x, a, b).sum(), a=2, b=5)
    )


def test_discrete_labels_are_summed_out():
    with pm.Model() as model:
        wide = pm.Bernoulli("wide", pm.Beta("share", 1, 1), shape=20)
        pm.Normal("y", 1, pm.math.switch(wide, pm.HalfNormal("scale", 5), 1), observed=Y)

    def parts(share, scale):
        return share * stats.norm.pdf(Y, 1, scale), (1 - share) * stats.norm.pdf(Y, 1, 1)

    result = fit(model, ["share", "scale"], draws=500)
    estimate, top = maximum_of(lambda *h: np.log(sum(parts(*h))).sum(), share=0.3, scale=4)
    assert_matches(result, estimate, top)
    wide, narrow = parts(**estimate)
    np.testing.assert_allclose(
        result.shrinkage("wide")["shrunken"], wide / (wide + narrow), atol=0.045
    )


@slow
def test_discrete_and_continuous_latent_values_together():
    with pm.Model() as model:
        included = pm.Bernoulli("included", pm.Beta("share", 1, 1), shape=20)
        size = pm.Normal("size", 0, pm.HalfNormal("scale", 5), shape=20)
        pm.Normal("y", included * size, 1, observed=Y - 1)

    def log_marginal(share, scale):
        slab = stats.norm.pdf(Y, 1, np.hypot(1, scale))
        return np.log(share * slab + (1 - share) * stats.norm.pdf(Y, 1)).sum()

    assert_matches(fit(model, ["share", "scale"]), *maximum_of(log_marginal, share=0.3, scale=4))


@slow
def test_a_mixture_prior_with_two_modes_in_a_group():
    with pm.Model() as model:
        weights = pm.Dirichlet("w", np.ones(2))
        theta = pm.NormalMixture("theta", weights, 0, [0.1, 4], shape=20)
        pm.Normal("y", theta, 1, observed=Y - 1)
    densities = stats.norm.pdf(Y[:, None], 1, np.hypot(1, [0.1, 4]))
    estimate, top = maximum_of(lambda w: np.log(densities @ [w, 1 - w]).sum(), w=0.5)
    assert_matches(fit(model, "w"), {"w[0]": estimate["w"]}, top)


@slow
def test_a_prior_with_a_kink():
    with pm.Model() as model:
        pm.Normal(
            "y", pm.Laplace("theta", pm.Flat("mu"), pm.HalfFlat("b"), shape=20), 1, observed=Y
        )
    noise = stats.norm.logpdf(Y, GRID[:, None])
    reference = maximum_of(
        lambda mu, b: by_grid(stats.laplace.logpdf(GRID, mu, b), noise), mu=1, b=1
    )
    assert_matches(fit(model, ["mu", "b"]), *reference)


@slow
@pytest.mark.parametrize("spread", [0.9, 1.1])
def test_a_prior_with_a_kink_at_or_near_its_boundary(spread):
    y = spread * Y / np.sqrt((Y**2).mean())
    with pm.Model() as model:
        pm.Normal("y", pm.Laplace("theta", 0, pm.HalfFlat("b"), shape=20), 1, observed=y)

    def log_marginal(b):
        return by_grid(stats.laplace.logpdf(GRID), stats.norm.logpdf(y, b * GRID[:, None]))

    result = fit(model, "b")
    estimate, top = maximum_of(log_marginal, b=0.4) if spread > 1 else ({"b": 0}, log_marginal(0))
    assert_matches(result, estimate, top)
    assert result.lower["b"] == 0
    assert top - log_marginal(float(result.upper["b"])) == pytest.approx(1.92, abs=0.25)


@slow
@pytest.mark.parametrize("centred", [True, False])
def test_a_scale_that_is_integrated_out_makes_a_funnel(centred):
    taus = np.arange(0.01, 400, 0.02)
    spread = np.hypot(taus[:, None], SCHOOL_ERRORS)

    def log_marginal(mu):
        heights = stats.norm.logpdf(SCHOOLS, mu, spread).sum(axis=1, keepdims=True)
        return by_grid(stats.halfcauchy.logpdf(taus, 0, 5), heights, taus)

    assert_matches(fit(schools(centred=centred).model, "mu"), *maximum_of(log_marginal, mu=5))


@slow
@pytest.mark.parametrize(
    ("shape", "is_smooth"), [("kink", True), ("funnel", True), ("funnel", False)]
)
def test_ripples_are_searched_where_the_latent_values_have_no_mode(shape, is_smooth, monkeypatch):
    """A climb from the start ends at a frequency of about 2.5, over 10 lower in the log."""
    if not is_smooth:
        refusal = dec.ConvergenceError("The guide has no smooth maximum.")
        monkeypatch.setattr("pmdecide.empirical.multistart.settle", Mock(side_effect=refusal))
    x, scales = np.linspace(0, 10, 20), np.arange(0.005, 10, 0.01)
    y = 2 * np.sin(1.7 * x) + np.random.default_rng(0).normal(0, 1.2, 20)
    with pm.Model() as model:
        wave = 2 * pm.math.sin(pm.Uniform("frequency", 0.1, 5) * x)
        if shape == "kink":
            effect = pm.Laplace("effect", 0, 0.5, shape=20)
        else:
            effect = pm.Normal("effect", 0, pm.HalfNormal("scale"), shape=20)
        pm.Normal("y", wave + effect, 1, observed=y)

    def log_marginal(frequency):
        left = y - 2 * np.sin(frequency * x)
        if shape == "kink":
            noise = stats.norm.logpdf(left, GRID[:, None])
            return by_grid(stats.laplace.logpdf(GRID, 0, 0.5), noise)
        noise = stats.norm.logpdf(left, 0, np.hypot(1, scales[:, None])).sum(axis=1, keepdims=True)
        return by_grid(stats.halfnorm.logpdf(scales), noise, scales)

    assert_matches(fit(model, "frequency"), *maximum_of(log_marginal, frequency=1.7))


@slow
def test_latent_values_whose_own_start_is_impossible():
    y, places = np.array([0.3, 1.9, 1.1, 2.4, 0.2, 1.6]), np.linspace(0, 0.2, 4001)[1:] - 2.5e-5
    with pm.Model() as model:
        pm.Pareto("y", pm.HalfNormal("index"), pm.LogNormal("least", 0, 1), observed=y)

    def log_marginal(index):
        given = stats.pareto.logpdf(y, index, scale=places[:, None]).sum(axis=1, keepdims=True)
        return by_grid(stats.lognorm.logpdf(places, 1), given, places)

    assert_matches(fit(model, "index"), *maximum_of(log_marginal, index=0.6))


@slow
def test_a_check_fails_if_nothing_can_guide_a_search_for_other_maxima(monkeypatch):
    monkeypatch.setattr("pmdecide.empirical.solution._search_by_structure", lambda *_: None)
    monkeypatch.setattr(VariationalBound, "at", lambda _, hyper, near: Evaluation(hyper, np.nan))
    result = fit(binomial_groups(np.array([0, 1, 7, 3, 2, 5, 0, 8, 2, 4]))[0], "tau")
    assert [check.name for check in result.checks if not check.passed] == ["One maximum"]


def test_monte_carlo_when_the_groups_share_a_latent_mean():
    model, log_marginal = binomial_groups(np.array([0, 1, 7, 3, 2, 5, 0, 8, 2, 4]))
    result = fit(model, "tau")
    assert "Monte Carlo" in result.method
    assert_matches(result, *maximum_of(log_marginal, tau=1))
    falls = [
        result.log_marginal_likelihood - log_marginal(float(end["tau"]))
        for end in (result.lower, result.upper)
    ]
    np.testing.assert_allclose(falls, 1.9207, atol=0.25)


def test_monte_carlo_finds_a_boundary():
    model, log_marginal = binomial_groups(np.array([3, 4, 3, 2, 3, 4, 3, 3]))
    result = fit(model, "tau")
    assert_matches(result, {"tau": 0}, log_marginal(0))
    assert log_marginal(0) - log_marginal(float(result.upper["tau"])) == pytest.approx(
        1.92, abs=0.25
    )


@slow
def test_monte_carlo_errors_are_honest():
    model, log_marginal = binomial_groups(np.array([0, 1, 7, 3, 2, 5, 0, 8, 2, 4]))
    truth = maximum_of(log_marginal, tau=1)[0]["tau"]
    fits = [fit(model, "tau", random_seed=seed) for seed in range(12)]
    values, errors = (
        [float(getattr(each, f)["tau"]) for each in fits] for f in ("estimate", "mcse")
    )
    assert_calibrated(values, errors, truth, low=0.45, high=1.7)


def test_potentials_must_be_declared_and_a_constraint_is_normalised():
    """The soft constraint's mass changes with tau, so leaving it in would bias the estimate."""
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=20)
        pm.Potential("balance", pm.logp(pm.Normal.dist(0, 0.5), theta.sum()))
        pm.Potential("data", pm.logp(pm.Normal.dist(theta, 1), Y))
    with pytest.raises(dec.ModelError, match="potentials="):
        fit(model, "tau")

    def log_marginal(tau):
        prior = np.linalg.inv(np.eye(20) / tau**2 + 4)
        return stats.multivariate_normal.logpdf(Y, cov=prior + np.eye(20))

    result = fit(model, "tau", potentials={"balance": "prior", "data": "likelihood"})
    assert_matches(result, *maximum_of(log_marginal, tau=2))


@slow
def test_an_ordered_prior_whose_mass_changes():
    y = np.array([-2.5, 3.0])
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        x = pm.Normal("x", [-0.5, 0.5], pm.HalfNormal("tau"), transform=ordered)
        pm.Normal("y", x, 1, observed=y)

    def log_marginal(tau):
        kept = tau**2 / (1 + tau**2)
        gap = 1 + kept * (np.diff(y)[0] - 1)
        mass = log_ndtr(gap / np.sqrt(2 * kept)) - log_ndtr(1 / (np.sqrt(2) * tau))
        return normal_marginal(y, 1)(np.array([-0.5, 0.5]), tau) + mass

    assert_matches(fit(model, "tau"), *maximum_of(log_marginal, tau=2))


@slow
def test_a_random_walk_and_missing_data():
    rng = np.random.default_rng(7)
    y = np.cumsum(rng.normal(0, 0.5, 40)) + rng.normal(0, 1, 40)
    y[[3, 17]] = np.nan
    with pm.Model() as model:
        start, step = pm.Normal.dist(0, 3), pm.HalfNormal("step")
        walk = pm.GaussianRandomWalk("walk", 0, step, init_dist=start, shape=40)
        with pytest.warns(UserWarning, match="missing"):
            pm.Normal("y", walk, pm.HalfNormal("noise"), observed=y)
    seen = np.flatnonzero(~np.isnan(y))

    def log_marginal(step, noise):
        covariance = 9 + step**2 * np.minimum.outer(seen, seen) + noise**2 * np.eye(38)
        return stats.multivariate_normal.logpdf(y[seen], cov=covariance)

    assert_matches(fit(model, ["step", "noise"]), *maximum_of(log_marginal, step=0.5, noise=1))


@slow
def test_a_latent_range_that_moves_with_a_hyperparameter():
    with pm.Model() as model:
        pm.Normal("y", pm.Uniform("theta", -8, pm.HalfNormal("top", 5), shape=20), 1, observed=Y)

    def log_marginal(top):
        return np.log((stats.norm.cdf(top - Y) - stats.norm.cdf(-8 - Y)) / (top + 8)).sum()

    assert_matches(fit(model, "top"), *maximum_of(log_marginal, top=5))


@slow
def test_bambi():
    bambi = pytest.importorskip("bambi")
    rng = np.random.default_rng(6)
    group, x = np.repeat(np.arange(12), 4), rng.normal(5, 1, 48)
    y = 1 + 2 * x + rng.normal(0, 1.5, 12)[group] + rng.normal(size=48)
    model = bambi.Model("y ~ x + (1 | g)", pd.DataFrame({"y": y, "x": x, "g": group}))
    model.build()

    def log_marginal(intercept, slope, tau, sigma):
        covariance = tau**2 * (group[:, None] == group) + sigma**2 * np.eye(48)
        return stats.multivariate_normal.logpdf(y, intercept + slope * x, covariance)

    estimate, top = maximum_of(log_marginal, **{"Intercept": 1, "x": 2, "1|g_sigma": 1, "sigma": 1})
    result = fit(model, list(estimate))
    assert_matches(result, estimate, top)
    np.testing.assert_allclose(result.idata["posterior"]["Intercept"], result.estimate["Intercept"])
    assert next(iter(result.effects)) == "1|g"


@slow
def test_every_labelling_of_a_mixture_counts():
    y = np.array([-4.2, -3.1, -3.9, -4.6, 3.3, 4.4, 3.8, 5.0, 4.1])
    with pm.Model() as model:
        means = pm.Normal("means", 0, 5, shape=2, initval=[-1, 1])
        pm.NormalMixture("y", [0.5, 0.5], means, pm.HalfNormal("sigma"), observed=y)
    grid = np.linspace(-9, 9, 361)

    def log_marginal(sigma):
        halves = stats.norm.pdf(y, grid[:, None], sigma) / 2
        prior = stats.norm.pdf(grid, 0, 5) * 0.05
        return np.log(prior @ (halves[:, None] + halves).prod(axis=2) @ prior)

    assert_matches(fit(model, "sigma"), *maximum_of(log_marginal, sigma=0.6))


@slow
def test_a_latent_value_with_a_wall_and_no_transform():
    y = np.abs(Y[:6])
    with pm.Model() as model:
        theta = pm.HalfNormal("theta", pm.HalfNormal("tau"), shape=6, default_transform=None)
        pm.Normal("y", theta, 1, observed=y)

    def log_marginal(tau):
        return stats.skewnorm.logpdf(y, tau, 0, np.hypot(1, tau)).sum()

    assert_matches(fit(model, "tau"), *maximum_of(log_marginal, tau=1))


@slow
def test_a_correlation_matrix():
    y = stats.multivariate_normal(cov=[[1, 0.1], [0.1, 1]]).rvs(40, random_state=2)
    with pm.Model() as model:
        drawn = pm.LKJCorr("corr", n=2, eta=1)
        r = pm.Deterministic("r", drawn[1, 0] if drawn.ndim == 2 else drawn[0])
        pm.Normal("y", r * y[:, 0], pm.math.sqrt(1 - r**2), observed=y[:, 1])
    result = fit(model, "corr", profile=True)
    assert_matches(
        result,
        *maximum_of(
            lambda r: stats.norm.logpdf(y[:, 1], r * y[:, 0], np.sqrt(1 - r**2)).sum(), r=0.1
        ),
    )
    assert result.summary().eval("lower <= estimate <= upper").all()


def two_phases():
    times = np.linspace(0, 12, 40)
    y = 2 * np.sin(times + 1) + np.random.default_rng(0).normal(0, 0.3, 40)
    with pm.Model() as model:
        wave = pm.math.sin(times + pm.Uniform("phase", 0, 2 * np.pi))
        pm.Normal("y", pm.Normal("a", 0, 3, initval=1) * wave, pm.HalfNormal("sigma"), observed=y)
    return model, times, y


def test_a_second_phase_that_fits_as_well_is_counted():
    model, times, y = two_phases()
    waves = np.sin(times + np.linspace(0, 2 * np.pi, 1000, endpoint=False)[:, None])

    def log_marginal(sigma):
        precision = (waves**2).sum(axis=1) / sigma**2 + 1 / 9
        gain = ((waves @ y / sigma**2) ** 2 / precision - np.log(9 * precision)) / 2
        return logsumexp(gain) - np.log(1000) + stats.norm.logpdf(y, 0, sigma).sum()

    result = fit(model, "sigma", draws=500)
    assert_matches(result, *maximum_of(log_marginal, sigma=0.3))
    assert "separate modes" in str(result)
    assert all(check.passed for check in result.checks)
    # The two signs of the amplitude are equally likely.
    for draws in (result.idata, result.idata_with_uncertainty):
        assert abs((draws["posterior"]["a"] > 0).mean() - 0.5) < 0.05
    spread = result.idata_with_uncertainty["posterior"]["sigma"].std()
    assert float(spread / result.standard_error["sigma"]) == pytest.approx(1, abs=0.2)


def test_modes_that_the_draws_still_miss_fail_a_check(monkeypatch):
    monkeypatch.setattr(Maximum, "_drawing_from", lambda *_: None)
    (check,) = (check for check in fit(two_phases()[0], "sigma").checks if not check.passed)
    assert check.name == "Modes"
    assert "miss 50%" in check.detail


@slow
def test_latent_modes_that_would_move_the_estimate_are_refused():
    with pm.Model() as model:
        root = pm.Normal("root", pm.Normal("centre"), 3, shape=1)
        mean = pm.math.concatenate([root**2 + 0.001 * root, pm.Normal("u", root[0] / 50, shape=5)])
        y = np.array([[9.1, 8.8, 9.2], *np.outer([0.5, -1, 0.2, 1.4, -0.3], [1, 1.3, 0.8])])
        pm.Normal("y", mean[:, None], 0.3, observed=y)
    with pytest.raises(dec.ModelError, match=r"separate modes, whose shares change with 'centre'"):
        fit(model, "centre")


def test_an_ordered_probit():
    y, cuts = np.array([0, 1, 2, 2, 1, 2, 0, 2]), np.array([-0.5, 0.7])
    with pm.Model() as model:
        pm.OrderedProbit("y", pm.Normal("eta"), cuts, observed=y, compute_p=False)
    eta = np.linspace(-2, 2, 40_001)
    chances = np.diff(stats.norm.cdf(np.r_[-np.inf, cuts, np.inf][:, None] - eta), axis=0)
    found = dec.empirical_bayes("eta", model=model, random_seed=1)
    best = eta[np.log(chances[y]).sum(axis=0).argmax()]
    assert float(found.estimate["eta"]) == pytest.approx(best, abs=1e-3)
    with pytest.raises(dec.InputError, match="element is a list"):
        found.profile(["eta"])
    with pytest.raises(dec.InputError, match="matplotlib Axes"):
        found.plot("profile")


def test_an_angle_a_turn_away_is_no_other_maximum():
    directions = np.array([3.0, -3.1, 2.7, -2.8, 3.1, -2.5, 2.9])
    with pm.Model():
        pm.VonMises("y", pm.VonMises("mu", 0, 0.5), 2, observed=directions)
        fit = dec.empirical_bayes("mu", random_seed=0)
    assert abs(fit.estimate["mu"] - np.angle(np.exp(1j * directions).sum())) < 1e-3
    assert "all 2 passed" in str(fit)


@slow
def test_a_profile_along_which_the_latent_values_mix_slowly():
    rng = np.random.default_rng(20)
    y = rng.multinomial(15, rng.dirichlet(np.full(6, 0.15), 8))
    with pm.Model() as model:
        shares = pm.Dirichlet("shares", pm.HalfFlat("a") * np.ones(6), shape=(8, 6))
        pm.Multinomial("y", 15, shares, observed=y)

    def log_marginal(a):
        return stats.dirichlet_multinomial.logpmf(y, np.full(6, a), 15).sum()

    top = maximum_of(log_marginal, a=0.1)[1]
    ends = fit(model, "a", target_mcse=0.04).summary().loc["a", ["lower", "upper"]]
    roots = [np.sqrt(2 * (top - log_marginal(end))) for end in ends]
    assert roots == pytest.approx([stats.norm.ppf(0.975)] * 2, abs=0.2)
