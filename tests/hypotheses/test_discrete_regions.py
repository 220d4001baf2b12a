"""Regions of discrete variables, beside sums over their states in closed form."""

from functools import cache

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import stats
from scipy.special import betaln, expit, gammaln, logit, logsumexp, softmax

import pmdecide as dec
from pmdecide.draws import group, posterior
from tests.hypotheses.common import assert_log_bf10, factor, fit

slow = pytest.mark.slow
SAMPLES = ("chain", "draw")
CATCHES = np.array([16, 18, 22, 25, 27])


def log_odds(log_weights, inside):
    return logsumexp(log_weights[inside]) - logsumexp(log_weights[~inside])


def assert_draws_keep_to(region, result):
    is_null = group(result.idata, "sample_stats")["hypothesis"] == 0
    assert (region(posterior(result.idata)) == is_null).all()


@cache
def population(is_open=False):
    """A binomial's size and chance: the fit, and the log prior and posterior of each size."""
    sizes, rng = np.arange(27, 3000 if is_open else 301), np.random.default_rng(0)
    with pm.Model() as model:
        n = 27 + pm.Poisson("more", 30) if is_open else pm.DiscreteUniform("more", 0, 273) + 27
        pm.Binomial("y", pm.Deterministic("n", n), pm.Beta("p", 2, 2), observed=CATCHES)
    before = stats.poisson.logpmf(sizes - 27, 30) if is_open else np.zeros(len(sizes))
    ways = (gammaln(sizes[:, None] + 1) - gammaln(sizes[:, None] - CATCHES + 1)).sum(axis=1)
    after = before + ways + betaln(110, 5 * sizes - 106)
    n = rng.choice(sizes, (4, 1000), p=softmax(after))
    draws = xr.Dataset({"more": (SAMPLES, n - 27), "p": (SAMPLES, rng.beta(110, 5 * n - 106))})
    return (model, draws), sizes, before, after


@pytest.mark.parametrize(
    ("is_open", "region"),
    [
        (False, lambda d: d["n"] <= 30),
        (True, lambda d: d["n"] > 250),
        pytest.param(False, lambda d: d["n"] <= 45, marks=slow),
        pytest.param(False, lambda d: abs(d["n"] - 80) < 25, marks=slow),
        pytest.param(True, lambda d: (d["n"] < 29) | (d["n"] > 95), marks=slow),
    ],
)
def test_a_region_of_a_count(is_open, region):
    fitted, sizes, before, after = population(is_open)
    inside, result = region({"n": sizes}), factor(fitted, region)
    assert_log_bf10(result, log_odds(before, inside) - log_odds(after, inside))
    assert_draws_keep_to(region, result)
    assert region({"n": result.picture.posteriors[0]}).all()


@pytest.mark.parametrize(
    ("region", "least"),
    [
        (lambda d: (d["n"] <= 30) & (d["p"] > 0.8), lambda n: np.where(n <= 30, 0.8, 1)),
        pytest.param(lambda d: d["n"] * d["p"] > 27, lambda n: 27 / n, marks=slow),
        pytest.param(
            lambda d: (d["n"] <= 30) | (d["p"] > 0.7),
            lambda n: np.where(n <= 30, 0, 0.7),
            marks=slow,
        ),
    ],
)
def test_a_region_of_a_count_and_a_chance(region, least):
    fitted, sizes, before, after = population()
    prior = softmax(before) @ stats.beta.sf(least(sizes), 2, 2)
    found = softmax(after) @ stats.beta.sf(least(sizes), 110, 5 * sizes - 106)
    result = factor(fitted, region)
    assert_log_bf10(result, logit(prior) - logit(found))
    assert_draws_keep_to(region, result)


def test_a_change_point_far_from_the_draws():
    years, rng = np.arange(40), np.random.default_rng(0)
    counts = rng.poisson(np.where(years < 25, 6, 1))

    def build():
        change, rates = pm.DiscreteUniform("change", 1, 39), pm.Exponential("rates", 0.5, shape=2)
        pm.Poisson("y", pm.math.switch(years < change, rates[0], rates[1]), observed=counts)

    early = np.cumsum(counts)[:-1]
    sides = (early, years[1:]), (counts.sum() - early, 40 - years[1:])
    after = sum(gammaln(total + 1) - (total + 1) * np.log(span + 0.5) for total, span in sides)
    result, inside = factor(fit(build), lambda d: d["change"] < 10), years[1:] < 10
    assert_log_bf10(result, logit(inside.mean()) - log_odds(after, inside))


VALUES = np.append([-3.0, 4.0], np.random.default_rng(0).normal(np.arange(38) % 2 * 3))


@cache
def classes():
    def build():
        mean = pm.Normal("mean", 3, 1)
        pm.Normal("y", mean * pm.Bernoulli("z", 0.5, shape=40), observed=VALUES)

    return fit(build)


def test_the_classes_of_two_among_many():
    def swapped(draws):
        return (draws["z"][..., 0] == 1) & (draws["z"][..., 1] == 0)

    means = np.linspace(0, 6, 2001)
    low, high = stats.norm.logpdf(VALUES), stats.norm.logpdf(VALUES, means[:, None])
    either = np.logaddexp(low, high)
    after = either.sum(axis=1) + stats.norm.logpdf(means, 3)
    chance = softmax(after) @ np.exp(high[:, 0] + low[1] - either[:, :2].sum(axis=1))
    assert_log_bf10(factor(classes(), swapped), logit(0.25) - logit(chance))


def test_a_rare_region_of_too_many_classes_is_refused():
    with pytest.raises(dec.ConvergenceError, match=r"only be counted.*fewer discrete elements"):
        factor(classes(), lambda d: d["z"].sum("z_dim_0") < 12)


def test_classes_that_seldom_decide_a_region_are_not_overlooked():
    """Next to the first class, which the data rule out, the pattern holds all the mass."""

    def region(draws):
        z = draws["z"].values
        return (z[..., 0] == 1) | (z[..., 1:19] == pattern).all(axis=-1)

    pattern, values = np.arange(18) % 2, np.append(-9, np.ones(19))
    with pm.Model() as model:
        pm.Normal("y", 2 * pm.Bernoulli("z", 0.5, shape=20), observed=values)
    z = np.random.default_rng(0).random((4, 1000, 20)) < expit(2 * values - 2)
    draws = xr.Dataset({"z": ((*SAMPLES, "unit"), z.astype(int))})
    with pytest.raises(dec.ConvergenceError, match="only be counted"):
        factor((model, draws), region)


def test_the_draws_of_a_rare_region_that_is_counted_are_those_that_were_counted():
    def region(draws):
        asked.append(draws.sizes["draw"])
        return draws["z"].sum("unit") >= 17

    with pm.Model(coords={"unit": range(20)}) as model:
        pm.Normal("y", 2 * pm.Bernoulli("z", 0.5, dims="unit"), observed=np.ones(20))
    z, asked = np.random.default_rng(0).integers(2, size=(4, 1000, 20)), []
    result = factor((model, xr.Dataset({"z": ((*SAMPLES, "unit"), z)})), region, target_mcse=0.1)
    assert abs(result.log_bf10) < 4 * result.mcse
    assert_draws_keep_to(region, result)
    # To draw even one again until it falls inside takes this many rounds, on average.
    assert len(asked) < 1 / stats.binom.sf(16, 20, 0.5)


@cache
def chosen_prior():
    def build():
        pm.Normal("y", pm.Normal("mean", 3 * pm.Bernoulli("z", 0.3)), observed=3.0)

    return fit(build)


def test_the_prior_of_a_class_that_sets_another_prior():
    low, high = stats.norm.logpdf(3, [0, 3], np.sqrt(2))
    assert_log_bf10(factor(chosen_prior(), lambda d: d["z"] == 0), high - low)


def test_a_rare_region_of_a_variable_whose_prior_a_class_sets():
    before = stats.norm.cdf(-2, [0, 3]) @ [0.7, 0.3]
    shares = softmax(stats.norm.logpdf(3, [0, 3], np.sqrt(2)) + np.log([0.7, 0.3]))
    after = stats.norm.cdf(-2, [1.5, 3], np.sqrt(0.5)) @ shares
    result = factor(chosen_prior(), lambda d: d["mean"] < -2)
    assert_log_bf10(result, logit(before) - logit(after))
