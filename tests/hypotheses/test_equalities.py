"""Equalities, against the closed forms and quadratures of their Savage-Dickey ratios."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import integrate, special, stats

import pmdecide as dec
from pmdecide import Equal
from tests.harness import assert_calibrated
from tests.hypotheses.common import QUIET, assert_log_bf10, factor, fit
from tests.models.contrasts import linear_log_bf10, means_model

THIRDS = 2 * np.pi / 3 * np.arange(3)


def gap(d):
    return d["m"].sel(dose="mid") - d["m"].sel(dose="low")


def mean(d, i):
    return d["m"].isel(dose=i)


@cache
def means(*observed, **options):
    return means_model(observed, **options)


def density_ratio(prior, posterior, density, low=-12, high=12):
    """`density(normals, x)` is the integrand of the function's density at its value."""
    before, after = (
        integrate.quad(lambda x, n=n: density(n, x), low, high, points=[0], limit=200)[0]
        for n in (prior, posterior)
    )
    return np.log(before / after)


@pytest.mark.parametrize("z", [1, 6, 15])
def test_a_contrast_is_right_however_far_out(z):
    model, draws, *exact = means(0.0, 0.443 * z, 0.5)
    result = factor((model, draws), Equal(gap), prior_null=1 - 1e-9)
    assert_log_bf10(result, linear_log_bf10(*exact, [-1, 1, 0]))
    assert result.mcse < 0.003


def test_the_draws_are_the_conditioned_posterior():
    model, draws, _, posterior = means(0.0, 0.443, 0.5)
    result = factor((model, draws), Equal(gap, 0.2))
    is_null = result.idata["sample_stats"]["hypothesis"].values == 0
    under_null = result.idata["posterior"]["m"].values[is_null]
    assert is_null.mean() == pytest.approx(result.posterior_null, abs=0.001)
    np.testing.assert_allclose(under_null[:, 1] - under_null[:, 0], 0.2, atol=1e-12)
    np.testing.assert_allclose(result.idata["posterior"]["gap"].values[is_null], 0.2, atol=1e-12)
    assert under_null[:, :2].mean() == pytest.approx(posterior.mean()[:2].mean(), abs=0.02)
    assert under_null[:, 0].std() == pytest.approx(posterior.std()[0] / np.sqrt(2), rel=0.06)
    assert "limit of ever narrower intervals" in result.assumptions[0]
    assert "an atom on a free variable" in result.assumptions[0]
    assert result.plot() is not None


@pytest.mark.parametrize(
    "function",
    [
        lambda d: d["m"].diff("dose"),
        lambda d: d["m"] - d["m"].mean("dose"),
        lambda d: d["m"] - d["m"].rename(dose="other"),
        lambda d: [mean(d, 0) - mean(d, 1), 1e6 * (mean(d, 1) - mean(d, 2)), gap(d)],
        lambda d: np.diff(d["m"].values),
    ],
)
def test_all_equal_in_any_spelling(function):
    model, draws, *exact = means(0.0, 0.443, 0.5)
    result = factor((model, draws), Equal(function))
    assert_log_bf10(result, linear_log_bf10(*exact, [[-1, 1, 0], [0, -1, 1]]))


def test_an_element_that_only_rounding_moves_is_no_equation():
    model, draws, *exact = means(0.0, 0.443, 0.5)
    equal = Equal(lambda d: [np.sin(mean(d, 2)) ** 2 + np.cos(mean(d, 2)) ** 2, gap(d)], [1, 0])
    assert_log_bf10(factor((model, draws), equal), linear_log_bf10(*exact, [-1, 1, 0]))


def test_values_are_matched_by_label():
    model, draws, *exact = means(0.0, 0.443, 0.5)
    value = xr.DataArray([0.7, 0.1, 0.3], {"dose": ["high", "low", "mid"]})
    for given in (value, value.to_series()):
        result = factor((model, draws), Equal(lambda d: d["m"], given))
        assert_log_bf10(result, linear_log_bf10(*exact, np.eye(3), [0.1, 0.3, 0.7]))
    assert result.picture.labels == ["m at low", "m at mid", "m at high"]
    with pytest.raises(dec.InputError, match="does not match their shape or their labels"):
        factor((model, draws), Equal(lambda d: d["m"], value[:2]))
    for given in (value, value.to_series()):
        with pytest.raises(dec.InputError, match="has none to match them with"):
            factor((model, draws), Equal(lambda d: d["m"].values, given))


def test_a_table_of_values_is_matched_by_its_rows_and_columns():
    y = np.array([[0.0, 1.0], [2.0, 3.0]])
    fitted = fit(
        lambda: pm.Normal("y", pm.Normal("m", dims=("row", "column")), observed=y),
        coords={"row": ["a", "b"], "column": ["c", "d"]},
    )
    table = pd.DataFrame(y, ["a", "b"], ["c", "d"]).iloc[::-1, ::-1]
    exact = stats.norm.logpdf(y) - stats.norm.logpdf(y, y / 2, np.sqrt(0.5))
    assert_log_bf10(factor(fitted, Equal(lambda d: d["m"], table)), exact.sum())


def test_an_atom_on_a_deterministic_is_an_equality_alone_or_beside_a_free_one():
    model, draws, *exact = means(0.0, 0.443, 0.5)
    result = factor((model, draws), {"gap": 1})
    assert result.null == "gap = 1"
    assert_log_bf10(result, linear_log_bf10(*exact, [-1, 1, 0], 1))
    both = factor((model, draws), {"gap": 1, "m": {"high": 0}})
    assert both.null == "m[high] = 0 and gap = 1"
    assert_log_bf10(both, linear_log_bf10(*exact, [[-1, 1, 0], [0, 0, 1]], [1, 0]))


def test_against_another_equality_a_region_or_as_the_alternative():
    model, draws, prior, posterior = means(0.0, 0.443, 0.5)
    at = [linear_log_bf10(prior, posterior, [-1, 1, 0], value) for value in (0, 1)]
    assert_log_bf10(factor((model, draws), Equal(gap), alternative=Equal(gap, 1)), at[0] - at[1])
    assert_log_bf10(factor((model, draws), "unconstrained", alternative=Equal(gap)), -at[0])
    above = stats.norm.logcdf(np.diff(posterior.mean())[0] / (np.sqrt(2) * posterior.std()[0]))
    one_sided = factor((model, draws), Equal(gap), alternative=lambda d: gap(d) > 0)
    assert_log_bf10(one_sided, at[0] + above - np.log(0.5))


def product_density(n, b):
    return n.pdf([0.3 / b, b]).prod() / abs(b)


def circle_density(n, angle):
    return n.pdf([1.5 * np.cos(angle), 1.5 * np.sin(angle)]).prod()


def cubic_density(n, b):
    return n.pdf([np.log(1 + b**2), b]).prod() / (1 + b**2)


CURVED = {
    "ratio": (
        Equal(lambda d: mean(d, 0) / mean(d, 1), 2),
        (lambda n, b: n.pdf([2 * b, b]).prod() * abs(b),),
    ),
    "parabola": (Equal(lambda d: np.exp(mean(d, 0)) - mean(d, 1) ** 2, 1), (cubic_density,)),
    "two branches": (Equal(lambda d: mean(d, 0) * mean(d, 1), 0.3), (product_density,)),
    "circle": (
        Equal(lambda d: np.hypot(mean(d, 0), mean(d, 1)), 1.5),
        (circle_density, -np.pi, np.pi),
    ),
}


@pytest.mark.parametrize("name", CURVED)
def test_a_curved_level_set_has_its_coarea_factor(name):
    model, draws, *exact = means(0.9, 0.6)
    equal, quadrature = CURVED[name]
    result = factor((model, draws), equal)
    assert_log_bf10(result, density_ratio(*exact, *quadrature))
    is_null = result.idata["sample_stats"]["hypothesis"].values == 0
    found = equal.function(result.idata["posterior"]).values[is_null]
    np.testing.assert_allclose(found, equal.value, atol=1e-6)


@pytest.mark.slow
def test_both_roots_of_a_scalar_count():
    model, draws, prior, posterior = means(0.2, 0.6)
    before, after = (n.pdf([[0.4], [-0.4]])[:, 0].sum() for n in (prior, posterior))
    result = factor((model, draws), Equal(lambda d: abs(mean(d, 0)), 0.4))
    assert_log_bf10(result, np.log(before / after))


@cache
def proportions(shape=2.0, seed=0):
    with pm.Model() as model:
        pm.Binomial("y", 40, pm.Beta("p", shape, shape, shape=2), observed=[12, 22])
    posterior = stats.beta(shape + np.array([12, 22]), shape + np.array([28, 18]))
    values = posterior.rvs((4, 1000, 2), random_state=seed)
    draws = xr.Dataset({"p": (("chain", "draw", "p_dim_0"), values)})
    return model, draws, stats.beta(shape, shape), posterior


RISKS = {
    "difference": (Equal(lambda d: d["p"].diff("p_dim_0")), lambda n, p: n.pdf([p, p]).prod()),
    "log ratio": (
        Equal(lambda d: np.log(d["p"]).diff("p_dim_0")),
        lambda n, p: n.pdf([p, p]).prod() * p,
    ),
    "margin": (
        Equal(lambda d: d["p"].diff("p_dim_0"), -0.35),
        lambda n, p: n.pdf([p, p - 0.35]).prod(),
    ),
}


@pytest.mark.parametrize("name", RISKS)
def test_the_function_decides_the_limit(name):
    """The first two have one level set, and differ by 0.16: Borel's paradox."""
    model, draws, *exact = proportions()
    equal, density = RISKS[name]
    grid = np.linspace(0, 1, 2001)
    before, after = (sum(density(n, p) for p in grid) for n in exact)
    assert_log_bf10(factor((model, draws), equal), np.log(before / after))


def test_a_simplex():
    counts, shape = np.array([20, 9, 14, 7]), np.array([2.0, 3.0, 1.5, 2.0])
    with pm.Model() as model:
        pm.Multinomial("y", counts.sum(), pm.Dirichlet("w", shape), observed=counts)
    values = stats.dirichlet(shape + counts).rvs((4, 1000), random_state=0)
    fitted = model, xr.Dataset({"w": (("chain", "draw", "w_dim_0"), values)})
    before, after = shape, shape + counts
    one = [stats.beta.logpdf(0.25, a[0], a[1:].sum()) for a in (before, after)]
    assert_log_bf10(factor(fitted, {"w[0]": 0.25}), one[0] - one[1])
    every = [stats.dirichlet.logpdf(np.full(4, 0.25), a) for a in (before, after)]
    assert_log_bf10(factor(fitted, Equal(lambda d: d["w"], 0.25)), every[0] - every[1])
    with pytest.raises(dec.ModelError, match="contradict each other"):
        factor(fitted, Equal(lambda d: d["w"], 0.2))


def test_a_zero_sum_normal():
    y, noise = np.array([0.9, 0.1, -0.2, -0.8]), 0.4

    def build():
        pm.Normal("y", pm.ZeroSumNormal("m", shape=4), noise, observed=y)

    variance = 1 / (1 + 1 / noise**2)
    before = stats.norm.logpdf(0, 0, np.sqrt(0.75))
    after = stats.norm.logpdf(0, variance * y[0] / noise**2, np.sqrt(0.75 * variance))
    assert_log_bf10(factor(fit(build), {"m[0]": 0}), before - after)


@pytest.mark.slow
def test_an_lkj_correlation():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], 30)

    def build():
        chol = pm.LKJCholeskyCov("L", n=2, eta=3, sd_dist=pm.LogNormal.dist(0, 0.3))[0]
        pm.MvNormal("y", np.zeros(2), chol=chol, observed=y)

    logs, products = np.linspace(-1.2, 1.2, 61), y.T @ y
    a, b, r = np.meshgrid(logs, logs, np.linspace(-0.99, 0.99, 199), indexing="ij")
    squares = products[0, 0] * np.exp(-2 * a) + products[1, 1] * np.exp(-2 * b)
    squares -= 2 * r * products[0, 1] * np.exp(-a - b)
    height = -30 * (a + b) - 15 * np.log1p(-(r**2)) - squares / (2 - 2 * r**2)
    height -= (a**2 + b**2) / 0.18
    whole = special.logsumexp(height + stats.beta.logpdf((r + 1) / 2, 3, 3)) + np.log(0.005)
    fitted, exact = fit(build), whole - special.logsumexp(height[:, :, 99])
    assert_log_bf10(factor(fitted, {"L_corr[0, 1]": 0}), exact)
    assert_log_bf10(factor(fitted, {"L_corr": np.eye(2)}), exact)
    # L[1] is the correlation times the second scale, whose inverse has this prior mean.
    tilted = special.logsumexp((height - b)[:, :, 99]) - 0.3**2 / 2
    assert_log_bf10(factor(fitted, {"L[1]": 0}), whole - tilted)


EFFECTS = np.array([1.5, -0.4, 0.3, 0.9])


def hierarchy(scale, centred):
    def build():
        tau = scale()
        if centred:
            theta = pm.Normal("theta", 0, tau, shape=4)
        else:
            theta = pm.Deterministic("theta", tau * pm.Normal("z", shape=4))
        pm.Normal("y", theta, 0.5, observed=EFFECTS)

    return fit(build)


FIRST_TWO = Equal(lambda d: d["theta"][..., 0] - d["theta"][..., 1])


@pytest.mark.parametrize("centred", [True, False])
def test_a_hierarchical_prior_is_conditioned_too(centred):
    tau = np.exp(np.linspace(-4, 4, 801))
    prior, kept = stats.norm.pdf(np.log(tau), 0, 0.5), tau**2 / (tau**2 + 0.25)
    after = prior * stats.norm.pdf(EFFECTS[:, None], 0, np.hypot(tau, 0.5)).prod(axis=0)
    densities = (
        stats.norm.pdf(0, 0, np.sqrt(2) * tau),
        stats.norm.pdf(0, 1.9 * kept, np.sqrt(kept / 2)),
    )
    exact = np.average(densities[0], weights=prior) / np.average(densities[1], weights=after)
    result = factor(hierarchy(lambda: pm.LogNormal("tau", 0, 0.5), centred), FIRST_TWO)
    assert_log_bf10(result, np.log(exact))


@pytest.mark.parametrize("centred", [True, False])
def test_an_infinite_prior_density_is_refused(centred):
    with pytest.raises(dec.ModelError, match=r"is infinite.*\{'tau': 0\}"):
        factor(hierarchy(lambda: pm.HalfNormal("tau"), centred), FIRST_TWO)


def test_one_group_effect_about_a_free_mean_has_a_finite_density():
    def build():
        theta = pm.Normal("mu") + pm.HalfNormal("tau") * pm.Normal("z", shape=4)
        pm.Normal("y", pm.Deterministic("theta", theta), 0.5, observed=EFFECTS)

    def height(tau, held):
        covariance = 1 + tau**2 * np.eye(4)
        density = stats.norm.pdf(0, 0, np.sqrt(covariance[0, 0])) if held else 1
        covariance -= held * np.outer(covariance[0], covariance[0]) / covariance[0, 0]
        likelihood = stats.multivariate_normal.pdf(EFFECTS, cov=covariance + np.eye(4) / 4)
        return stats.halfnorm.pdf(tau) * density * np.array([1, likelihood])

    whole, cut = (integrate.quad_vec(lambda t, h=h: height(t, h), 0, 8)[0] for h in (0, 1))
    assert_log_bf10(factor(fit(build), {"theta[0]": 0}), np.log(whole[1] * cut[0] / cut[1]))


@pytest.mark.parametrize("seed", [5, 6])
def test_one_share_of_a_simplex_has_a_finite_density(seed):
    prior, counts = np.array([0.5, 1, 2, 4]), np.array([0, 7, 3, 12])
    with pm.Model() as model:
        pm.Multinomial("y", 22, pm.Dirichlet("p", prior), observed=counts)
    shares = np.random.default_rng(0).dirichlet(prior + counts, (4, 1000))
    draws = xr.Dataset({"p": (("chain", "draw", "p_dim_0"), shares)})
    result = dec.bayes_factor(draws, {"p[1]": 0.2}, model=model, random_seed=seed)
    assert_log_bf10(result, stats.beta.logpdf(0.2, 1, 6.5) - stats.beta.logpdf(0.2, 8, 21.5))


def test_jeffreys_priors_give_a_difference_an_infinite_density():
    with pytest.raises(dec.ModelError, match=r"is infinite.*'p'"):
        factor(proportions(0.5)[:2], RISKS["difference"][0])
    fitted = fit(lambda: pm.Multinomial("y", 28, pm.Dirichlet("w", [0.5] * 3), observed=[5, 9, 14]))
    with pytest.raises(dec.ModelError, match=r"is infinite.*'w'"):
        factor(fitted, Equal(lambda d: d["w"][..., 0] - d["w"][..., 1]))


@pytest.mark.slow
def test_an_infinite_density_that_only_the_chains_find_is_refused():
    def build():
        theta = pm.Normal("theta", pm.Normal("mu"), pm.HalfNormal("tau"), shape=4)
        pm.Normal("y", theta, 0.5, observed=EFFECTS)

    with pytest.raises(dec.ModelError, match=r"is infinite.*'tau'"):
        factor(fit(build), Equal(lambda d: d["theta"]))


def test_an_improper_scale_must_cancel_from_the_function():
    y = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])

    def build():
        sigma = pm.Deterministic("sigma", pm.math.exp(pm.Flat("log_sigma")))
        pm.Normal("y", pm.Cauchy("mu", 0, sigma * np.sqrt(0.5)), sigma, observed=y)

    fitted = fit(build)
    result = factor(fitted, Equal(lambda d: d["mu"] / d["sigma"]))
    assert_log_bf10(result, np.log(17.25888))
    with pytest.raises(dec.ModelError, match="'log_sigma', whose prior is improper"):
        factor(fitted, Equal(lambda d: d["mu"]))


@pytest.mark.parametrize(
    ("function", "value", "locus", "unit"),
    [
        (lambda e: e[..., 1] - e[..., 2], 0, lambda s: np.outer(np.tan(s), [2, -1, -1]) / 4, 1000),
        (lambda e: (e**2).sum(-1), 0.5, lambda s: np.cos(2 * s[:, None] + THIRDS) / 3**0.5, 1),
    ],
    ids=["line", "circle"],
)
def test_effects_in_units_of_an_improper_scale(function, value, locus, unit):
    """Given the standardised effects the scale integrates out, and they have two dimensions."""
    y, rng = unit * np.array([-0.8, 0.5, 0.3, -0.2, 1.1, -0.4]), np.random.default_rng(0)
    with pm.Model(coords={"level": range(3)}) as model:
        sigma = pm.Deterministic("sigma", pm.math.exp(pm.Flat("log_sigma")))
        pm.Normal("y", pm.ZeroSumNormal("a", sigma, dims="level")[[0, 1, 2] * 2], sigma, observed=y)
    centred = np.eye(3) - 1 / 3
    covariance = np.eye(6) + np.tile(centred, (2, 2))
    scales = np.sqrt(y @ np.linalg.solve(covariance, y) / rng.chisquare(6, (4, 1000)))
    effects = (
        (y[:3] + y[3:]) / 3 + scales[..., None] * rng.normal(0, 3**-0.5, (4, 1000, 3))
    ) @ centred
    draws = xr.Dataset(
        {
            "a": (("chain", "draw", "level"), effects),
            "log_sigma": (("chain", "draw"), np.log(scales)),
        }
    )
    grid = unit * np.geomspace(0.02, 200, 300)[:, None, None]
    whole = stats.multivariate_normal.pdf(y / grid, None, covariance) / grid.ravel() ** 6
    angles = np.pi * ((np.arange(200) + 0.5) / 200 - 0.5)
    on = locus(angles)
    weights = np.exp(-0.5 * (on**2).sum(axis=1)) / (1 if value else np.cos(angles) ** 2)
    given = stats.norm.pdf(y, grid * np.tile(on, 2), grid).prod(axis=2) @ weights / weights.sum()
    result = factor(
        (model, draws),
        Equal(lambda d: function(d["a"].values / d["sigma"].values[..., None]), value),
    )
    assert_log_bf10(result, np.log(whole.sum() / given.sum()))


def test_a_gap_in_a_wide_ordered_vector():
    """Its first coordinate is in its own units, and has no edge to pile up at."""
    with pm.Model() as model:
        cuts = pm.Normal("c", 0, 1000, shape=2, transform=pm.distributions.transforms.ordered)
        pm.Normal("y", cuts, 100, observed=[-500.0, 500.0])
    shrink = 1 / 1.01
    drawn = np.random.default_rng(0).normal(
        [-500 * shrink, 500 * shrink], 100 * shrink**0.5, (4, 1000, 2)
    )
    draws = xr.Dataset({"c": (("chain", "draw", "c_dim_0"), drawn)})
    result = factor((model, draws), Equal(lambda d: d["c"][..., 1] - d["c"][..., 0], 800))
    before = 2 * stats.norm.pdf(800, 0, 1000 * 2**0.5)
    assert_log_bf10(
        result, np.log(before / stats.norm.pdf(800, 1000 * shrink, 100 * (2 * shrink) ** 0.5))
    )


@pytest.mark.parametrize(
    ("function", "value", "error", "words"),
    [
        (lambda d: abs(gap(d)), 0, dec.ModelError, "kink|very edge"),
        (lambda d: gap(d) ** 2, 0, dec.ModelError, "slope that is zero or infinite|very edge"),
        (lambda d: d["m"].max("dose"), 0.5, dec.ModelError, "has a kink"),
        (lambda d: gap(d) ** 3, 0, dec.ModelError, "slope that is zero or infinite"),
        (lambda d: np.cbrt(gap(d)), 0, dec.ModelError, "slope that is zero or infinite|jumps"),
        (lambda d: np.exp(gap(d)), 0, dec.ModelError, "at its very edge"),
        (lambda d: np.tanh(gap(d)), 2, dec.ModelError, "outside the function's range"),
        (lambda d: gap(d) + np.sign(gap(d)), 0, dec.ModelError, "jumps over it"),
        (lambda d: gap(d).round(), 0, dec.ModelError, "moves in steps"),
        (lambda d: gap(d).clip(min=0), 0, dec.ModelError, "constant over a part"),
        (lambda d: 0 * gap(d), 0, dec.ModelError, "constant over a part"),
        (lambda d: d["m"].prod("dose"), 0, dec.ModelError, "prior density there is infinite"),
        (lambda d: np.sin(5 * gap(d)), 0, dec.ModelError, "several branches"),
        (lambda d: [gap(d), gap(d) - 1], 0, dec.ModelError, "contradict each other"),
        (lambda d: gap(d) > 0, 0, dec.InputError, "must return numbers"),
        (lambda d: gap(d).mean(), 0, dec.InputError, "must return numbers"),
        (lambda d: gap(d) - gap(d).mean(), 0, dec.InputError, "depends on the other draws"),
        (lambda d: d["mean"], 0, dec.InputError, "It may read"),
        (gap, np.nan, dec.InputError, "finite numbers"),
        ("gap", 0, dec.InputError, "takes a function"),
    ],
)
def test_refusals(function, value, error, words):
    with pytest.raises(error, match=words):
        factor(means(0.9, 0.6)[:2], Equal(function, value))


@pytest.mark.slow
def test_a_sensitivity_curve_refits_an_equality():
    model, draws, *_ = means(0.9, 0.1)
    with pm.Model(coords=model.coords) as varied:
        m = pm.Normal("m", 0, pm.Data("width", 1.0), dims="dose")
        pm.Normal("y", m, 0.3, observed=[0.9, 0.1])
    result = factor((varied, draws), Equal(gap))
    curve = dec.prior_sensitivity(result, {"width": [0.5, 4.0]}, **QUIET).curve
    exact = [linear_log_bf10(*means(0.9, 0.1, width=w)[2:], [-1, 1]) for w in (0.5, 4.0)]
    np.testing.assert_allclose(curve["log_bf10"], exact, atol=0.01)


@pytest.mark.slow
def test_a_margin_between_chances_that_a_wide_prior_saturates():
    def build():
        p = pm.Deterministic("p", pm.math.invlogit(pm.Normal("a", 0, 5, shape=2)))
        pm.Binomial("y", 40, p, observed=[12, 22])

    def density(a, y):
        return stats.norm.pdf(a, 0, 5) * (stats.binom.pmf(y, 40, special.expit(a)) if y else 1)

    # Each half of the level set is followed by the log odds that run off along it.
    a = np.linspace(-40, special.logit(0.45), 40_001)
    p, line = special.expit(a) + 0.1, np.linspace(-40, 40, 8001)
    b, slope = special.logit(p), p * (1 - p)
    before = 2 * np.trapezoid(density(a, 0) * density(b, 0) / slope, a)
    halves = density(a, 12) * density(b, 22) + density(-b, 12) * density(-a, 22)
    evidence = np.prod([np.trapezoid(density(line, y), line) for y in (12, 22)])
    exact = np.log(before * evidence / np.trapezoid(halves / slope, a))
    assert_log_bf10(factor(fit(build), Equal(lambda d: d["p"].diff("p_dim_0"), 0.1)), exact)


def test_a_prior_that_a_potential_cuts_is_normalised_on_the_level_set():
    def build():
        m = pm.Normal("m", shape=2)
        pm.Potential("tilt", -((m[0] + m[1] - 1) ** 2) - m[0] ** 2 / 2)
        pm.Normal("y", m, 0.5, observed=[0.9, 0.1])

    def log_density(precision, shift):
        covariance, contrast = np.linalg.inv(precision), np.array([-1, 1])
        spread = np.sqrt(contrast @ covariance @ contrast)
        return stats.norm.logpdf(0, contrast @ covariance @ shift, spread)

    prior, shift, potentials = np.array([[4.0, 2], [2, 3]]), np.array([2.0, 2]), {"tilt": "prior"}
    exact = log_density(prior, shift) - log_density(
        prior + 4 * np.eye(2), shift + np.array([3.6, 0.4])
    )
    equal = Equal(lambda d: d["m"].diff("m_dim_0"))
    assert_log_bf10(factor(fit(build, potentials), equal, potentials=potentials), exact)


def over_seeds(name, seeds=8):
    """With fresh draws each time: the results, and the exact value."""
    equal, quadrature = CURVED[name]
    results = [
        factor(means_model([0.9, 0.6], seed=seed)[:2], equal, random_seed=seed)
        for seed in range(seeds)
    ]
    return results, density_ratio(*means(0.9, 0.6)[2:], *quadrature)


@pytest.mark.calibration
def test_the_error_is_honest():
    runs = [over_seeds(name) for name in CURVED]
    rows = [(r.log_bf10, r.mcse, exact) for results, exact in runs for r in results]
    assert_calibrated(*np.transpose(rows))


def all_equal(count):
    with pm.Model(coords={"group": range(count)}) as model:
        pm.Normal("y", pm.Normal("m", dims="group"), 1, observed=np.zeros(count))
    exact = np.random.default_rng(0).normal(0, 0.5**0.5, (4, 250, count))
    draws = xr.Dataset({"m": (("chain", "draw", "group"), exact)})
    return factor((model, draws), Equal(lambda d: d["m"].diff("group")))


def test_a_hundred_equal_means():
    assert_log_bf10(all_equal(100), -99 / 2 * np.log(2))


def test_too_many_linear_equations_are_refused():
    with pytest.raises(dec.LimitError, match="1,001 equations"):
        all_equal(1002)
