"""Region hypotheses, near and far."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, stats
from scipy.special import logit, softmax

import pmdecide as dec
from pmdecide.draws import group, posterior
from tests.harness import assert_near
from tests.hypotheses import common
from tests.hypotheses.common import assert_log_bf10, factor, fit, normal_mean
from tests.models.contrasts import means_model
from tests.models.eight_schools import (
    schools_at,
    schools_given_tau,
)
from tests.models.normal_mean import normal_log_bf10, normal_posterior

slow = pytest.mark.slow


def assert_close(result, log_bf10):
    """For regions with corners or parts, where the limit on work may come before the target."""
    assert_near(result.log_bf10, result.mcse, log_bf10, cap=0.025)


@pytest.mark.parametrize(
    "z", [0.5, 8.5, pytest.param(3.0, marks=slow), pytest.param(30.0, marks=slow)]
)
def test_one_sided(z):
    result, after = factor(normal_mean(z), lambda d: d["delta"] < 0), normal_posterior(z, 1)
    assert_log_bf10(result, after.logsf(0) - after.logcdf(0))
    is_null = group(result.idata, "sample_stats")["hypothesis"] == 0
    assert ((posterior(result.idata)["delta"] < 0) == is_null).all()


@pytest.mark.parametrize(("z", "reach"), [(3.0, 0.1), pytest.param(2.0, 1e-6, marks=slow)])
def test_an_interval(z, reach):
    before, after = (
        np.diff(d.cdf([-reach, reach]))[0] for d in (stats.norm(), normal_posterior(z, 1))
    )
    result = factor(normal_mean(z), lambda d: abs(d["delta"]) < reach)
    assert_log_bf10(result, logit(before) - logit(after))


def test_an_atom_against_one_side():
    def positive(draws):
        return draws["delta"] > 0

    result = factor(common.sleep(), {"delta": 0}, alternative=positive)
    assert_log_bf10(result, np.log(34.41694))
    assert result.alternative == "positive"
    assert posterior(result.idata)["delta"].min() == 0


def test_a_region_against_an_atom():
    result = factor(normal_mean(0.5), lambda d: d.delta > 0, alternative={"delta": 0})
    assert_log_bf10(result, -normal_log_bf10(0.5) - np.log(2 * normal_posterior(0.5, 1).sf(0)))


def test_an_improper_scale_is_refused_only_where_it_moves_the_region():
    result = factor(common.sleep(), lambda d: d["mean"] < 0)
    assert_log_bf10(result, np.log(34.41694 / (2 * 17.25888 - 34.41694)), known_to=2e-4)
    with pytest.raises(dec.ModelError, match="'log_s', whose prior is improper"):
        factor(common.sleep(), lambda d: d["mean"] < 1)


@slow
def test_overlapping_regions_under_a_prior_that_a_transform_and_a_potential_shape():
    def build():
        delta = pm.Normal("delta", transform=pm.distributions.transforms.log, initval=1.0)
        pm.Potential("tilt", -delta)
        pm.Normal("y", delta, observed=1.0)

    def log_share(first, last):
        prior, after = stats.norm(-1), stats.norm(0, 0.5**0.5)
        return np.log(np.diff(after.cdf([first, last])) / np.diff(prior.cdf([first, last])))[0]

    options = {"potentials": {"tilt": "prior"}}
    result = factor(
        fit(build, **options),
        lambda d: d.delta < 0.8,
        alternative=lambda d: d.delta > 0.4,
        **options,
    )
    assert_log_bf10(result, log_share(0.4, np.inf) - log_share(0, 0.8))


@slow
def test_two_regions_that_hold_no_draws():
    def log_share(first, last):
        return np.log(np.diff(after.sf([first, last])) / np.diff(stats.norm.sf([first, last])))[0]

    after = normal_posterior(2, 1)
    result = factor(normal_mean(2.0), lambda d: d.delta < -3.5, alternative=lambda d: d.delta > 5.5)
    assert_log_bf10(result, log_share(5.5, np.inf) - log_share(-np.inf, -3.5))


@slow
def test_a_far_region_in_two_parts():
    after = normal_posterior(0.1, 1)
    result = factor(normal_mean(0.1), lambda d: abs(d["delta"]) < 4.3)
    assert_close(result, logit(after.sf(4.3) + after.cdf(-4.3)) - logit(2 * stats.norm.sf(4.3)))


@pytest.mark.parametrize(
    "y",
    [
        [0, 1, 1.5],
        pytest.param([12, 8, 4, 0], marks=slow),
        pytest.param(list(range(10)), marks=slow),
    ],
)
def test_an_order_constraint(y):
    def build():
        pm.Normal("y", pm.Normal("m", 0, 10, dims="g"), observed=y)

    grid, below, shrink = np.linspace(-20, 30, 50_001), 1.0, 100 / 101
    for value in y:
        density = stats.norm.pdf(grid, shrink * value, shrink**0.5)
        below = integrate.cumulative_trapezoid(below * density, grid, initial=0)
    fitted = fit(build, coords={"g": range(len(y))})
    result = factor(fitted, lambda d: (d["m"].diff("g") > 0).all("g"))
    assert_close(result, logit(1 / np.prod(np.arange(1, len(y) + 1))) - logit(below[-1]))


@slow
def test_far_regions_of_a_hierarchical_model():
    _, log_likelihood, mu = schools_given_tau()
    weights = softmax(log_likelihood)
    result = factor(common.schools(), lambda d: d["mu"] < -15)
    assert_close(result, logit(stats.norm.cdf(-3)) - logit(weights @ mu.cdf(-15)))


@slow
@pytest.mark.parametrize("seed", range(4))
def test_a_far_region_behind_a_curved_wall(seed):
    """Some starts strand a chain, and slices of the region's thin tail pass for modes."""
    tau, log_likelihood, mu = schools_given_tau()
    weights = softmax(log_likelihood)
    pull = tau**2 / (tau**2 + 15**2)
    spread = np.sqrt(pull * 15**2 + (1 - pull) ** 2 * mu.var())
    after = weights @ stats.norm.cdf(-45, pull * 28 + (1 - pull) * mu.mean(), spread)
    before = stats.norm.cdf(-45, 0, np.hypot(5, tau)).mean()
    result = factor(common.schools(), lambda d: d["theta"].sel(school="A") < -45, random_seed=seed)
    assert_close(result, logit(before) - logit(after))


@slow
def test_chains_that_saw_one_labelling_of_a_mixture_prove_no_order():
    y = np.random.default_rng(0).normal(np.repeat([-3.0, 3.0], 15))
    with pm.Model() as model:
        pm.NormalMixture(
            "y", [0.5, 0.5], pm.Normal("m", 0, 5, shape=2, initval=[-3, 3]), 1, observed=y
        )
    result = factor((model, common.sampled(model)), lambda d: d["m"][..., 0] < d["m"][..., 1])
    assert_log_bf10(result, 0.0)


@pytest.mark.parametrize(
    ("region", "error", "message"),
    [
        (lambda d: d["theta"] > 0, dec.InputError, r"\.all\('school'\)"),
        (lambda d: d["mu"], dec.InputError, "True or False"),
        (lambda d, a: d["mu"] > a, dec.InputError, r"called with \(draws\)"),
        (lambda d: True, dec.InputError, "True or False"),
        (lambda d: d["nu"] > 0, dec.InputError, "could not be evaluated"),
        (lambda d: -1 < d["mu"] < 1, dec.InputError, "join conditions with &"),
        (lambda d: d["theta"][..., 99] > 0, dec.InputError, "IndexError"),
        (lambda d: d["mu"] > d["mu"].mean(), dec.InputError, "other draws"),
        (lambda d: d["tau"] < 0, dec.ModelError, "is empty"),
    ],
)
def test_refusals(region, error, message):
    with pytest.raises(error, match=message):
        factor(common.schools(), region)


@slow
@pytest.mark.parametrize("region", [lambda d: d["mu"] == 1, lambda d: d["tau"] == 0])
def test_an_exact_value_is_no_region(region):
    with pytest.raises(dec.ModelError, match="pass it as an atom"):
        factor(common.schools(), region)


def test_a_model_with_only_discrete_variables():
    with pm.Model() as model:
        pm.Binomial("y", pm.DiscreteUniform("n", 5, 30), 0.5, observed=[6, 7])
    n = np.arange(5, 31)
    likelihood = stats.binom.pmf([[6], [7]], n, 0.5).prod(axis=0)
    drawn = np.random.default_rng(0).choice(n, (4, 500), p=likelihood / likelihood.sum())
    draws = xr.Dataset({"n": (("chain", "draw"), drawn)})
    result = dec.bayes_factor(
        draws, lambda d: d["n"] <= 10, model=model, random_seed=0, progressbar=False
    )
    assert_log_bf10(result, np.log(likelihood[n > 10].mean() / likelihood[n <= 10].mean()))


def test_a_costly_sum_is_counted_no_further_than_the_target():
    with pm.Model() as model:
        pm.Binomial("y", pm.DiscreteUniform("n", 20, 299), pm.Beta("p", 2, 2), observed=20)
    n, rng = np.arange(20, 300), np.random.default_rng(0)
    likelihood = stats.betabinom.pmf(20, n, 2, 2)
    drawn, samples = rng.choice(n, (4, 500), p=likelihood / likelihood.sum()), ("chain", "draw")
    draws = xr.Dataset({"n": (samples, drawn), "p": (samples, rng.beta(22, drawn - 18))})
    result = dec.bayes_factor(
        draws, lambda d: d["p"] > 0.4, model=model, target_mcse=0.03, random_seed=0
    )
    after = stats.beta.sf(0.4, 22, n - 18) @ likelihood / likelihood.sum()
    exact = logit(stats.beta.sf(0.4, 2, 2)) - logit(after)
    assert_near(result.log_bf10, result.mcse, exact, cap=0.03)
    # With precision to spare, the error would be about 0.017.
    assert result.mcse > 0.02


def test_a_region_that_works_in_place_changes_no_draws():
    def in_place(draws):
        draws["delta"] -= 1
        return draws["delta"] < -1

    result, after = factor(normal_mean(0.5), in_place), normal_posterior(0.5, 1)
    assert_log_bf10(result, after.logsf(0) - after.logcdf(0))


def test_a_rare_region_with_one_random_number_is_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(dec.InputError, match="on chance"):
        factor(normal_mean(0.5), lambda d: d["delta"] > 3 + rng.normal())


@pytest.mark.parametrize("y", [(0.0, 0.4, 0.5), (1.5, 0.4, -0.9)])
def test_an_order_against_the_unconstrained_model(y):
    model, draws, _, posterior = means_model(y)
    middle = np.linspace(-4, 4, 4001)
    below, at, above = (
        posterior.cdf(middle[:, None]),
        posterior.pdf(middle[:, None]),
        posterior.sf(middle[:, None]),
    )
    exact = np.log(6 * np.trapezoid(below[:, 0] * at[:, 1] * above[:, 2], middle))

    def rising(d):
        return (d["m"].diff("dose") > 0).all("dose")

    result = factor((model, draws), "unconstrained", alternative=rising)
    assert (result.null, result.alternative) == ("the model as written", "rising")
    assert_log_bf10(result, exact)
    if exact > 0:
        assert_log_bf10(factor((model, draws), rising, alternative="unconstrained"), -exact)


def test_a_region_and_its_complement_are_printed_as_what_they_say():
    result = factor(common.normal_mean(1.0), lambda d: d["delta"] > 0)
    assert (result.null, result.alternative) == ("delta > 0", "delta <= 0")


@pytest.mark.parametrize("edge", [0.001, *(pytest.param(e, marks=slow) for e in (0.02, 0.25))])
def test_the_neck_of_a_centred_funnel(edge):
    log_likelihood = schools_given_tau()[1]
    before = 2 / np.pi * np.arctan(edge / 5)
    neck = schools_at(5 * np.tan(np.pi / 2 * before * np.linspace(0.005, 0.995, 100)))[0]
    after = before * np.exp(neck).mean() / np.exp(log_likelihood).mean()
    result = factor(common.schools(centred=True), lambda d: d["tau"] < edge)
    assert_log_bf10(result, logit(before) - logit(after))


@pytest.mark.parametrize(("edge", "least"), [(1e-5, -np.inf), (1e-3, 0), (0.05, 8)])
def test_a_deep_neck_and_one_that_bounds_the_mean_too(edge, least):
    before = 2 / np.pi * np.arctan(edge / 5)
    neck, mu = schools_at(5 * np.tan(np.pi / 2 * before * np.linspace(0.005, 0.995, 100)))
    after = before * (np.exp(neck) * mu.sf(least)).mean() / np.exp(schools_given_tau()[1]).mean()
    result = factor(common.schools(centred=True), lambda d: (d["tau"] < edge) & (d["mu"] > least))
    assert_log_bf10(result, logit(before * stats.norm.sf(least, 0, 5)) - logit(after))


@pytest.mark.parametrize("edge", [0.001, pytest.param(0.3, marks=slow)])
def test_a_neck_with_a_curved_edge(edge):
    widest = 2 / np.pi * np.arctan(edge / 5)
    tau = 5 * np.tan(np.pi / 2 * widest * np.linspace(0.005, 0.995, 100) ** 2)
    weights, reach = 2 * np.linspace(0.005, 0.995, 100), 5 * np.sqrt(edge / tau - 1)
    neck, mu = schools_at(tau)
    before = widest * (weights * (1 - 2 * stats.norm.sf(reach, 0, 5))).mean()
    after = widest * (weights * np.exp(neck) * (mu.cdf(reach) - mu.cdf(-reach))).mean()
    after /= np.exp(schools_given_tau()[1]).mean()
    result = factor(
        common.schools(centred=True), lambda d: d["tau"] * (1 + (d["mu"] / 5) ** 2) < edge
    )
    assert_log_bf10(result, logit(before) - logit(after))


def test_a_neck_that_is_lost_in_rounding_is_refused():
    with pytest.raises(dec.ConvergenceError, match=r"funnel's neck.*Non-centre"):
        factor(common.schools(centred=True), lambda d: d["tau"] < 1e-13)


def test_a_region_that_the_data_rule_out_is_not_blamed_on_the_prior():
    with pm.Model() as model:
        pm.Uniform("y", 0, pm.Exponential("top", 0.2, initval=5.0), observed=[1.0, 3.0])
    with pytest.raises(dec.ModelError, match="The data appear to rule it out"):
        factor((model, common.sampled(model)), lambda d: d["top"] < 2)


def test_a_rare_contrast_of_a_centred_random_walk():
    times = np.arange(40)
    y = np.random.default_rng(0).normal(times / 16, 1)

    def walk():
        step = pm.HalfNormal("step", 0.5)
        level = pm.GaussianRandomWalk("level", sigma=step, init_dist=pm.Normal.dist(0, 2), steps=39)
        pm.Normal("y", level, 1, observed=y)

    steps, log_weights, falls = np.linspace(0.002, 2, 500), [], []
    for step in steps:
        prior = 4 + step**2 * np.minimum.outer(times, times)
        marginal, rise = prior + np.eye(40), prior[-1] - prior[0]
        gain = np.linalg.solve(marginal, rise)
        log_weights.append(stats.multivariate_normal.logpdf(y, cov=marginal) - 2 * step**2)
        falls.append(stats.norm.cdf(0, gain @ y, np.sqrt(39 * step**2 - gain @ rise)))
    result = factor(fit(walk), lambda d: d["level"][..., -1] < d["level"][..., 0])
    assert "integrated" in str(result)
    assert_log_bf10(result, -logit(softmax(log_weights) @ falls))
