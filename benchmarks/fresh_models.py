"""Models with known marginal likelihoods that were added after the proposals were tuned."""

from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from scipy.special import expit, gammaln

from benchmarks.known_models import latent_grid_evidence, normal_means, variance_components
from benchmarks.quadrature import half_normal, kalman, linear_gaussian, log_integral


def stochastic_volatility(length):
    rng = np.random.default_rng(20)
    y = rng.normal(0, np.exp(np.cumsum(rng.normal(0, 0.25, length)) / 2))
    with pm.Model() as model:
        step = pm.LogNormal("step", -1.5, 0.5)
        h = pm.GaussianRandomWalk("h", sigma=step, init_dist=pm.Normal.dist(0, 1), shape=length)
        pm.Normal("y", 0, pt.exp(h / 2), observed=y)
    grid = np.arange(-12, 12, 0.025)

    def filtered(log_step):
        kernel = stats.norm.pdf(
            grid[grid.size // 2 - 200 : grid.size // 2 + 201], 0, np.exp(log_step)
        )
        belief, total = 0.025 * stats.norm.pdf(grid), stats.norm.logpdf(log_step, -1.5, 0.5)
        for fit in stats.norm.pdf(y[:, None], 0, np.exp(grid / 2)):
            total += np.log(belief @ fit)
            belief = np.convolve(belief * fit / (belief @ fit), kernel / kernel.sum(), "same")
        return total

    return model, lambda: log_integral(np.vectorize(filtered), [-1.4], 31)


def beta_binomial(groups):
    rng = np.random.default_rng(21)
    trials = rng.integers(10, 50, groups)
    y = rng.binomial(trials, rng.beta(2.3, 14, groups))
    with pm.Model() as model:
        mean, size = pm.Uniform("mean"), pm.LogNormal("size", 3, 1)
        p = pm.Beta("p", mean * size, (1 - mean) * size, shape=groups)
        pm.Binomial("y", trials, p, observed=y)

    def collapsed(logit, log_size):
        a, b = np.exp(log_size) * expit([logit, -logit])
        fit = stats.betabinom.logpmf(y, trials, a[:, None], b[:, None]).sum(axis=1)
        return fit + stats.logistic.logpdf(logit) + stats.norm.logpdf(log_size, 3, 1)

    return model, lambda: log_integral(collapsed, [-1.8, 2.8], 41)


def dirichlet_multinomial(groups):
    rng = np.random.default_rng(22)
    base = np.array([0.4, 0.3, 0.2, 0.1])
    y = rng.multinomial(25, rng.dirichlet(8 * base, groups))
    with pm.Model() as model:
        p = pm.Dirichlet("p", pm.LogNormal("size", 2, 1) * base, shape=y.shape)
        pm.Multinomial("y", 25, p, observed=y)

    def collapsed(log_size):
        a = np.exp(log_size)[:, None, None] * base
        fit = (gammaln(y + a) - gammaln(a) - gammaln(y + 1)).sum(axis=2)
        fit += gammaln(26) + gammaln(a.sum(axis=2)) - gammaln(25 + a.sum(axis=2))
        return fit.sum(axis=1) + stats.norm.logpdf(log_size, 2, 1)

    return model, lambda: log_integral(collapsed, [2.0], 61)


def latent_counts(groups):
    rng = np.random.default_rng(23)
    y = rng.poisson(np.exp(rng.normal(0.7, 0.9, groups)))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 2)
        pm.Poisson("y", pt.exp(pm.Normal("a", mu, tau, shape=groups)), observed=y)
    grid = np.linspace(-12, 8, 2001)
    fit = stats.poisson.logpmf(y[:, None], np.exp(grid))
    return model, lambda: latent_grid_evidence(stats.norm, fit, grid)


def lasso(count):
    rng = np.random.default_rng(24)
    y = rng.normal(rng.laplace(0, 1.2, count))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 2)
        pm.Normal("y", mu + tau * pm.Laplace("z", 0, 1, shape=count), 1, observed=y)
    grid = np.linspace(-16, 16, 12001)
    fit = stats.norm.logpdf(y[:, None], grid)
    return model, lambda: latent_grid_evidence(stats.laplace, fit, grid)


def nested(schools, classes, pupils):
    rows = np.arange(schools * classes * pupils)
    factors = [rows // (classes * pupils), rows // pupils]
    return variance_components(factors, len(rows), seed=25, centred=True)


def ridge(columns):
    rng = np.random.default_rng(26)
    x = rng.normal(size=(120, columns)) + 0.7 * rng.normal(size=(120, 1))
    y = x @ rng.normal(0, 0.3, columns) + rng.normal(size=120)
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, pm.HalfNormal("tau", 1), shape=columns)
        pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 2), observed=y)

    def collapsed(log_tau, log_sigma):
        variances = np.exp(2 * log_tau)[:, None] * np.ones(columns)
        fit = linear_gaussian(y, x, variances, np.exp(2 * log_sigma))
        return fit + half_normal(log_tau, 1) + half_normal(log_sigma, 2)

    return model, lambda: log_integral(collapsed, [-1.0, 0.0], 41)


def summed_walk(length):
    """A non-centred random walk: every step touches every later observation."""
    rng = np.random.default_rng(29)
    y = np.cumsum(rng.normal(0, 0.3, length)) + rng.normal(0, 0.8, length)
    with pm.Model() as model:
        level = pm.HalfNormal("step", 1) * pm.Normal("z", shape=length).cumsum()
        pm.Normal("y", level, pm.HalfNormal("sigma", 1), observed=y)

    def collapsed(log_step, log_sigma):
        variance = np.exp(2 * log_step)
        fit = kalman(y, variance, 1.0, variance, np.exp(2 * log_sigma))
        return fit + half_normal(log_step, 1) + half_normal(log_sigma, 1)

    return model, lambda: log_integral(collapsed, [-1.2, -0.2], 41)


def unequal_variances(groups):
    """Each group has its own precision, from a gamma prior whose rate is unknown."""
    rng = np.random.default_rng(30)
    y = rng.normal(0, rng.gamma(3, 1 / 2, (groups, 1)) ** -0.5, (groups, 5))
    with pm.Model() as model:
        precision = pm.Gamma("precision", 3, pm.LogNormal("rate", 0, 1), shape=(groups, 1))
        pm.Normal("y", 0, tau=precision, observed=y)

    def collapsed(log_rate):
        spread = np.exp(log_rate)[:, None] + (y**2).sum(axis=1) / 2
        each = gammaln(5.5) - gammaln(3) - 2.5 * np.log(2 * np.pi) + 3 * log_rate
        return groups * each - 5.5 * np.log(spread).sum(axis=1) + stats.norm.logpdf(log_rate)

    return model, lambda: log_integral(collapsed, [0.7], 61)


def faint_hierarchy(groups):
    """Centred, with groups that hardly differ: much of the posterior is in the neck."""
    rng = np.random.default_rng(28)
    sigma = rng.uniform(0.7, 1.3, groups)
    return normal_means(rng.normal(rng.normal(0, 0.4, groups), sigma), sigma, centred=True)


def long_table(rows):
    """Each row is a visitor, and has one of few doses, so the exact answer needs only counts."""
    rng = np.random.default_rng(31)
    doses = np.linspace(0, 3, 25)
    which = rng.integers(len(doses), size=rows)
    y = rng.binomial(1, expit(-3 + 0.8 * doses[which] - 0.1 * doses[which] ** 2))
    with pm.Model() as model:
        powers = doses[which, None] ** [1, 2]
        pm.Bernoulli(
            "y", logit_p=pm.Normal("a", 0, 3) + powers @ pm.Normal("b", shape=2), observed=y
        )
    hits, trials = np.bincount(which, y), np.bincount(which)

    def collapsed(a, *b):
        eta = a[:, None] + np.transpose(b) @ (doses[:, None] ** [1, 2]).T
        prior = stats.norm.logpdf(a, 0, 3) + stats.norm.logpdf(b).sum(axis=0)
        return eta @ hits - np.logaddexp(0, eta) @ trials + prior

    return model, lambda: log_integral(collapsed, [-3.0, 0.8, -0.1], 41)


def long_regression(rows):
    rng = np.random.default_rng(32)
    x = rng.normal(size=(rows, 4))
    y = x @ [1, 0, -2, 0.5] + rng.normal(size=rows)
    with pm.Model() as model:
        sd = pt.sqrt(pm.InverseGamma("variance", 3, 2))
        pm.Normal("y", x @ pm.Normal("beta", 0, sd, shape=4), sd, observed=y)
    precision, shape = x.T @ x + np.eye(4), 3 + rows / 2
    rate = 2 + (y @ y - y @ x @ np.linalg.solve(precision, x.T @ y)) / 2
    normal = -(rows * np.log(2 * np.pi) + np.linalg.slogdet(precision)[1]) / 2
    return model, lambda: normal + gammaln(shape) - shape * np.log(rate) + np.log(2**3 / 2)


LONG = {
    "logistic 3, on 100,000 rows": partial(long_table, 100_000),
    "regression 5, on 1,000,000 rows": partial(long_regression, 1_000_000),
}
FRESH = {
    "stochastic volatility 201": partial(stochastic_volatility, 200),
    "beta-binomial 72": partial(beta_binomial, 70),
    "Dirichlet-multinomial 121": partial(dirichlet_multinomial, 40),
    "Poisson-lognormal 502, centred": partial(latent_counts, 500),
    "lasso 152": partial(lasso, 150),
    "nested effects 79, centred": partial(nested, 15, 4, 6),
    "ridge 52, centred": partial(ridge, 50),
    "summed random walk 102": partial(summed_walk, 100),
    "unequal variances 81": partial(unequal_variances, 80),
    "faint hierarchy 32, centred": partial(faint_hierarchy, 30),
}
