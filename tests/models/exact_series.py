"""Time series and Gaussian processes with known marginal likelihoods.

A builder returns the model, and a function that computes its exact log marginal likelihood.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

from tests.models.quadrature import (
    half_normal,
    kalman,
    linear_gaussian,
    log_integral,
)


def time_series(length):
    rng = np.random.default_rng(9)
    state = np.zeros(length)
    for t in range(1, length):
        state[t] = 0.9 * state[t - 1] + 0.6 * rng.normal()
    y = state + 0.6 * rng.normal(size=length)
    with pm.Model() as model:
        rho, step = pm.Uniform("rho", -1, 1), pm.HalfNormal("step", 1)
        x = pm.AR("x", rho[None], step, init_dist=pm.Normal.dist(0, 2), shape=length, ar_order=1)
        pm.Normal("y", x, pm.LogNormal("sigma", -0.5, 0.3), observed=y)

    def collapsed(angle, log_step, log_sigma):
        rho = np.tanh(angle)
        fit = kalman(y, 4.0, rho, np.exp(2 * log_step), np.exp(2 * log_sigma))
        prior = half_normal(log_step, 1) + stats.norm.logpdf(log_sigma, -0.5, 0.3)
        return fit + prior + np.log((1 - rho**2) / 2)

    return model, lambda: log_integral(collapsed, [1.0, -0.5, -0.5], 31)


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


def gaussian_process(count):
    rng = np.random.default_rng(10)
    x = np.sort(rng.uniform(0, 10, count))
    y = np.sin(x) + 0.5 * np.cos(2.3 * x) + 0.5 * rng.normal(size=count)
    with pm.Model() as model:
        length, height = pm.LogNormal("length", 0, 0.5), pm.HalfNormal("height", 1.5)
        gp = pm.gp.Latent(cov_func=height**2 * pm.gp.cov.Matern52(1, length))
        pm.Normal("y", gp.prior("f", X=x[:, None]), pm.HalfNormal("sigma", 1), observed=y)

    def collapsed(log_length, log_height, log_sigma):
        r = np.sqrt(5) * np.abs(np.subtract.outer(x, x)) / np.exp(log_length)[:, None, None]
        covariance = np.exp(2 * log_height[:, None, None] - r) * (1 + r + r**2 / 3)
        covariance += (np.exp(2 * log_sigma) + 1e-6)[:, None, None] * np.eye(count)
        misfit = np.linalg.slogdet(2 * np.pi * covariance)[1] + np.linalg.solve(covariance, y) @ y
        prior = half_normal(log_height, 1.5) + half_normal(log_sigma, 1)
        return prior + stats.norm.logpdf(log_length, 0, 0.5) - misfit / 2

    return model, lambda: log_integral(collapsed, [0.0, 0.0, -0.7], 21)


def basis_process(count):
    """A Gaussian process in a Hilbert-space basis, non-centred."""
    rng = np.random.default_rng(27)
    x = rng.uniform(-4, 4, 150)
    y = np.sin(1.5 * x) + 0.3 * x + 0.5 * rng.normal(size=150)
    frequency = np.pi * np.arange(1, count + 1) / 14
    basis = np.sin(frequency * (x[:, None] + 7)) / np.sqrt(7)

    def spectral_sd(length, height):
        return height * (12 * 3**0.5 / length**3 / (3 / length**2 + frequency**2) ** 2) ** 0.5

    with pm.Model() as model:
        sd = spectral_sd(pm.LogNormal("length", 0.5, 0.5), pm.HalfNormal("height", 2))
        f = basis @ (sd * pm.Normal("z", shape=count))
        pm.Normal("y", f, pm.HalfNormal("sigma", 1), observed=y)

    def collapsed(log_length, log_height, log_sigma):
        variances = spectral_sd(np.exp(log_length)[:, None], np.exp(log_height)[:, None]) ** 2
        prior = half_normal(log_height, 2) + half_normal(log_sigma, 1)
        prior += stats.norm.logpdf(log_length, 0.5, 0.5)
        return prior + linear_gaussian(y, basis, variances, np.exp(2 * log_sigma))

    return model, lambda: log_integral(collapsed, [0.5, 0.3, -0.7], 25)
