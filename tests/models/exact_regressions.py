"""Regressions and shrinkage priors with known marginal likelihoods.

A builder returns the model, and a function that computes its exact log marginal likelihood.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats
from scipy.special import expit, gammaln, logsumexp

from tests.models.quadrature import (
    half_normal,
    latent_grid_evidence,
    linear_gaussian,
    log_integral,
    log_scale_prior,
)


def regression(columns):
    rng = np.random.default_rng(1)
    rows = 2 * columns + 60
    mixing = np.linalg.cholesky(0.7 ** np.abs(np.subtract.outer(*[np.arange(columns)] * 2)))
    x = rng.normal(size=(rows, columns)) @ mixing.T
    y = x @ rng.normal(size=columns) + rng.normal(size=rows)
    with pm.Model() as model:
        sd = pt.sqrt(pm.InverseGamma("variance", 3, 2))
        pm.Normal("y", x @ pm.Normal("beta", 0, sd, shape=columns), sd, observed=y)
    return model, lambda: stats.multivariate_t(
        np.zeros(rows), 2 / 3 * (x @ x.T + np.eye(rows)), df=6
    ).logpdf(y)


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


def lasso(count):
    rng = np.random.default_rng(24)
    y = rng.normal(rng.laplace(0, 1.2, count))
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 2), pm.HalfNormal("tau", 2)
        pm.Normal("y", mu + tau * pm.Laplace("z", 0, 1, shape=count), 1, observed=y)
    grid = np.linspace(-16, 16, 12001)
    fit = stats.norm.logpdf(y[:, None], grid)
    return model, lambda: latent_grid_evidence(stats.laplace, fit, grid)


def horseshoe(count):
    rng = np.random.default_rng(11)
    y = rng.normal(size=count) + np.where(np.arange(count) < count // 10, 5.0, 0)
    with pm.Model() as model:
        tau, local = pm.HalfCauchy("tau", 1), pm.HalfCauchy("local", 1, shape=count)
        pm.Normal("y", tau * local * pm.Normal("z", shape=count), 1, observed=y)
    grid = np.linspace(-25, 25, 1001)

    def collapsed(log_tau):
        sd = np.sqrt(1 + np.exp(2 * (log_tau[:, None, None] + grid)))
        fit = stats.norm.logpdf(y[:, None], 0, sd) + log_scale_prior(grid, stats.halfcauchy)
        fit = logsumexp(fit, axis=2, b=grid[1] - grid[0]).sum(axis=1)
        return fit + log_scale_prior(log_tau, stats.halfcauchy)

    return model, lambda: log_integral(collapsed, [-1.0], 61)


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
