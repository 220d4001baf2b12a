"""Simulated models with no published answer, each with a slow and obvious marginal likelihood."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import linalg, stats
from scipy.special import expit, gammaln, log_expit, logsumexp


@dataclass(frozen=True)
class Untuned:
    """`log_marginal` takes the values of `elements`, which are labels of `summary()`."""

    model: pm.Model
    names: list
    elements: list
    log_marginal: Callable
    data: dict | None = None

    def truth_near(self, summary):
        """The estimate, standard errors and maximum, by a Newton step from a fit's own estimate."""
        centre = summary.loc[self.elements, "estimate"].to_numpy()
        moves = 0.05 * np.diag(summary.loc[self.elements, "standard_error"])
        top = self.log_marginal(centre)
        up, down = (np.array([self.log_marginal(centre + s * m) for m in moves]) for s in (1, -1))
        information = np.diag(2 * top - up - down)
        for i, j in zip(*np.tril_indices(len(centre), -1), strict=True):
            both = 2 * top - sum(
                self.log_marginal(centre + s * (moves[i] + moves[j])) for s in (1, -1)
            )
            information[i, j] = information[j, i] = (
                both - information[i, i] - information[j, j]
            ) / 2
        step = np.linalg.solve(information, (up - down) / 2)
        errors = np.sqrt(np.diag(moves @ np.linalg.inv(information) @ moves))
        return centre + moves @ step, errors, top + step @ (up - down) / 4


def bernoulli(y):
    """The log likelihood at linear predictors, and its first two derivatives."""
    return (
        lambda x: log_expit((2 * y - 1) * x),
        lambda x: y - expit(x),
        lambda x: expit(x) * expit(-x),
    )


def poisson(y):
    return (lambda x: y * x - np.exp(x) - gammaln(y + 1), lambda x: y - np.exp(x), np.exp)


def by_importance(offset, loadings, family, pairs):
    """log E p(y | offset + loadings @ z) for standard normal z, on fixed draws about the mode."""
    value, slope, bend = family
    mode = np.zeros(loadings.shape[1])
    for _ in range(30):
        predictor = offset + loadings @ mode
        precision = np.eye(len(mode)) + loadings.T @ (bend(predictor)[:, None] * loadings)
        step = np.linalg.solve(precision, loadings.T @ slope(predictor) - mode)
        mode += step / max(1, np.abs(loadings @ step).max())
    root, rng, ratios = np.linalg.cholesky(precision), np.random.default_rng(0), []
    for _ in range(pairs // 500):
        normals = rng.standard_normal((len(mode), 500))
        normals = np.hstack([normals, -normals])
        z = mode + linalg.solve_triangular(root.T, normals).T
        ratios += [value(offset + z @ loadings.T).sum(1) + ((normals.T**2 - z**2) / 2).sum(1)]
    return logsumexp(ratios) - np.log(np.size(ratios)) - np.log(np.diag(root)).sum()


def crossed(subjects=40, items=15, pairs=20_000):
    rng = np.random.default_rng(1)
    subject, item = np.indices((subjects, items)).reshape(2, -1)
    x = rng.normal(size=len(item))
    logit = 0.3 + 0.7 * x + rng.normal(0, 1.2, subjects)[subject] + rng.normal(0, 0.8, items)[item]
    y = rng.binomial(1, expit(logit))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 3, shape=2)
        by_subject = pm.Normal("subject", 0, pm.HalfNormal("subject_sd", 2), shape=subjects)
        by_item = pm.Normal("item", 0, pm.HalfNormal("item_sd", 2), shape=items)
        logit = beta[0] + beta[1] * x + by_subject[subject] + by_item[item]
        pm.Bernoulli("y", logit_p=logit, observed=y)

    def log_marginal(h):
        loadings = np.hstack([h[2] * np.eye(subjects)[subject], h[3] * np.eye(items)[item]])
        return by_importance(h[0] + h[1] * x, loadings, bernoulli(y), pairs)

    names, data = ["subject_sd", "item_sd"], {"y": y, "x": x, "subject": subject, "item": item}
    return Untuned(model, ["beta", *names], ["beta[0]", "beta[1]", *names], log_marginal, data)


def binary_slopes(groups=80, each=10):
    rng = np.random.default_rng(2)
    x = rng.normal(size=(groups, each))
    b = rng.multivariate_normal([-0.3, 0.8], [[1.5, 0.5], [0.5, 1.0]], groups)
    y = rng.binomial(1, expit(b[:, :1] + b[:, 1:] * x))
    with pm.Model() as model:
        beta = pm.Normal("beta", 0, 3, shape=2)
        root = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2, shape=2))[0]
        b = pm.Deterministic("b", beta + pm.Normal("z", shape=(groups, 2)) @ root.T)
        pm.Bernoulli("y", logit_p=b[:, :1] + b[:, 1:] * x, observed=y)
    nodes, weights = np.polynomial.hermite_e.hermegauss(50)
    first, second = np.reshape(np.meshgrid(nodes, nodes), (2, -1, 1, 1))
    log_weights = np.log(np.outer(weights, weights).reshape(-1, 1) / (2 * np.pi))

    def log_marginal(h):
        slope = h[1] + h[3] * (h[4] * first + np.sqrt(1 - h[4] ** 2) * second)
        heights = bernoulli(y)[0](h[0] + h[2] * first + slope * x).sum(axis=2)
        return logsumexp(heights + log_weights, axis=0).sum()

    elements = ["beta[0]", "beta[1]", "chol_stds[0]", "chol_stds[1]", "chol_corr[0, 1]"]
    data = {"y": y.ravel(), "x": x.ravel(), "g": np.repeat(np.arange(groups), each)}
    return Untuned(model, ["beta", "chol"], elements, log_marginal, data)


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
    return Untuned(model, names, names, log_marginal)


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
    return Untuned(model, names, names, log_marginal)


def binomial_groups(successes):
    with pm.Model() as model:
        logit = pm.Normal("logit", pm.Flat("mu"), pm.HalfNormal("tau"), shape=len(successes))
        pm.Binomial("y", 8, logit_p=logit, observed=successes)
    means, z = np.linspace(-9, 9, 181), np.linspace(-7, 7, 71)

    def log_marginal(tau):
        table = stats.binom.pmf(np.arange(9), 8, expit(means[:, None, None] + tau * z[:, None]))
        heights = np.log(0.2 * stats.norm.pdf(z) @ table)[:, successes].sum(axis=1)
        return logsumexp(heights) + np.log(0.1)

    return model, log_marginal


UNTUNED = [crossed, binary_slopes, gp_counts, gp_regression]
