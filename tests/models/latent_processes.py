"""Simulated Gaussian processes and time series, each with its marginal likelihood."""

import numpy as np
import pymc as pm
from scipy import stats

from tests.models.marginal_likelihoods import (
    GRID,
    LOG_WEIGHTS,
    WithLikelihood,
    by_importance,
    poisson,
)


def _matern(x, length, amplitude):
    r = np.sqrt(5) * np.abs(x[:, None] - x) / length
    return amplitude**2 * (1 + r + r**2 / 3) * np.exp(-r) + 1e-6 * np.eye(len(x))


def _process(count):
    rng = np.random.default_rng(3)
    x = np.sort(rng.uniform(0, 10, count))
    return rng, x, np.linalg.cholesky(_matern(x, 1.2, 1.0)) @ rng.normal(size=count)


def _kernel():
    return pm.HalfNormal("amplitude", 2) ** 2 * pm.gp.cov.Matern52(1, pm.Gamma("length", 2, 1))


def gp_counts(count=60, pairs=20_000):
    rng, x, f = _process(count)
    y = rng.poisson(np.exp(1 + f))
    with pm.Model() as model:
        f = pm.gp.Latent(cov_func=_kernel()).prior("f", x[:, None])
        pm.Poisson("y", pm.math.exp(pm.Normal("level", 0, 3) + f), observed=y)

    def log_marginal(h):
        return by_importance(h[2], np.linalg.cholesky(_matern(x, *h[:2])), poisson(y), pairs)

    names = ["length", "amplitude", "level"]
    return WithLikelihood(model, names, names, log_marginal)


def hsgp_counts(count=200, basis=30, pairs=10_000):
    rng, x, f = _process(count)
    y, edge = rng.poisson(np.exp(0.5 + f)), 8.0
    with pm.Model() as model:
        f = pm.gp.HSGP(m=[basis], L=[edge], cov_func=_kernel()).prior("f", x[:, None])
        pm.Poisson("y", pm.math.exp(pm.Normal("level", 0, 3) + f), observed=y)
    frequency = np.pi * np.arange(1, basis + 1) / (2 * edge)
    waves = np.sin(frequency * (x[:, None] - (x[0] + x[-1]) / 2 + edge)) / np.sqrt(edge)

    def log_marginal(h):
        power = 16 / 3 * 5**2.5 / h[0] ** 5 * (5 / h[0] ** 2 + frequency**2) ** -3
        return by_importance(h[2], waves * h[1] * np.sqrt(power), poisson(y), pairs)

    names = ["length", "amplitude", "level"]
    return WithLikelihood(model, names, names, log_marginal)


def gp_regression(count=60):
    rng, x, f = _process(count)
    y = f + 0.3 * rng.normal(size=count)
    with pm.Model() as model:
        pm.gp.Marginal(cov_func=_kernel()).marginal_likelihood(
            "y", x[:, None], y, pm.HalfNormal("noise")
        )

    def log_marginal(h):
        return stats.multivariate_normal.logpdf(
            y, cov=_matern(x, *h[:2]) + h[2] ** 2 * np.eye(count)
        )

    names = ["length", "amplitude", "noise"]
    return WithLikelihood(model, names, names, log_marginal)


def volatility(days=200):
    """Returns whose log variance follows an autoregression, against a filter on a grid."""
    rng, state = np.random.default_rng(14), np.zeros(days)
    for t in range(1, days):
        state[t] = 0.9 * state[t - 1] + 0.5 * rng.normal()
    y = np.exp((state - 1) / 2) * rng.normal(size=days)
    with pm.Model() as model:
        rho, step = pm.Uniform("rho", -1, 1), pm.HalfNormal("step")
        first = pm.Normal.dist(0, step / pm.math.sqrt(1 - rho**2))
        state = pm.AR("state", rho[None], step, init_dist=first, ar_order=1, shape=days)
        pm.Normal("y", 0, pm.math.exp((pm.Normal("level", 0, 3) + state) / 2), observed=y)

    def log_marginal(h):
        spread = h[1] / np.sqrt(1 - h[0] ** 2)
        moves = stats.norm.pdf(GRID, h[0] * GRID[:, None], h[1] / spread) * (GRID[1] - GRID[0])
        belief, total = np.exp(LOG_WEIGHTS[:, 0]), 0.0
        for likelihood in stats.norm.pdf(y[:, None], 0, np.exp((h[2] + spread * GRID) / 2)):
            total += np.log(belief @ likelihood)
            belief = (belief * likelihood / (belief @ likelihood)) @ moves
        return total

    names = ["rho", "step", "level"]
    return WithLikelihood(model, names, names, log_marginal)


LATENT_PROCESSES = [gp_counts, hsgp_counts, gp_regression, volatility]
