"""Simulated models with no published answer, each with a slow and obvious marginal likelihood."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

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


def _mode(offset, loadings, family):
    """Of z, and the Cholesky factor of the precision there."""
    _, slope, bend = family
    mode = np.zeros(loadings.shape[1])
    for _ in range(30):
        predictor = offset + loadings @ mode
        precision = np.eye(len(mode)) + loadings.T @ (bend(predictor)[:, None] * loadings)
        step = np.linalg.solve(precision, loadings.T @ slope(predictor) - mode)
        mode += step / max(1, np.abs(loadings @ step).max())
        if np.abs(step).max() < 1e-10:
            break
    return mode, np.linalg.cholesky(precision)


def by_importance(offset, loadings, family, pairs):
    """log E p(y | offset + loadings @ z) for standard normal z, on fixed draws about the mode."""
    mode, root = _mode(offset, loadings, family)
    value, rng, ratios = family[0], np.random.default_rng(0), []
    for _ in range(pairs // 500):
        normals = rng.standard_normal((len(mode), 500))
        normals = np.hstack([normals, -normals])
        z = mode + linalg.solve_triangular(root.T, normals).T
        ratios += [value(offset + z @ loadings.T).sum(1) + ((normals.T**2 - z**2) / 2).sum(1)]
    return logsumexp(ratios) - np.log(np.size(ratios)) - np.log(np.diag(root)).sum()


@cache
def _hermite(width, count=7):
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    grid = np.indices([count] * width).reshape(width, -1)
    log_weights = np.log(weights) + nodes**2 / 2 - np.log(2 * np.pi) / 2
    return nodes[grid], log_weights[grid].sum(axis=0)


def by_quadrature(offset, loadings, family):
    """The same for a few dimensions, by adaptive Gauss-Hermite quadrature."""
    (mode, root), (nodes, log_weights) = _mode(offset, loadings, family), _hermite(len(loadings.T))
    z = mode + nodes.T @ np.linalg.inv(root)
    heights = family[0](offset + z @ loadings.T).sum(axis=1) - (z**2).sum(axis=1) / 2
    return logsumexp(heights + log_weights) - np.log(np.diag(root)).sum()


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


def dirichlet_counts(groups=60, kinds=5):
    rng = np.random.default_rng(4)
    shares = rng.dirichlet(np.linspace(0.6, 3, kinds), groups)
    y = rng.multinomial(rng.integers(5, 30, groups), shares)
    with pm.Model() as model:
        p = pm.Dirichlet("p", pm.Gamma("alpha", 2, 1, shape=kinds), shape=y.shape)
        pm.Multinomial("y", y.sum(axis=1), p, observed=y)

    def log_marginal(h):
        return stats.dirichlet_multinomial.logpmf(y, h, y.sum(axis=1)).sum()

    return Untuned(model, ["alpha"], [f"alpha[{k}]" for k in range(kinds)], log_marginal)


def _four_slopes(is_binary, groups, each, width=4):
    rng = np.random.default_rng(5)
    x = np.dstack([np.ones((groups, each)), rng.normal(size=(groups, each, width - 1))])
    spread = (0.7 * np.eye(width) + 0.3) * (1.0 if is_binary else 0.25)
    b = rng.multivariate_normal(np.linspace(-0.3, 0.6, width), spread, groups)
    predictor = (x * b[:, None]).sum(axis=2)
    y = rng.binomial(1, expit(predictor)) if is_binary else rng.poisson(np.exp(predictor))
    with pm.Model() as model:
        beta, scales = pm.Normal("beta", 0, 3, shape=width), pm.HalfNormal.dist(2, shape=width)
        root = pm.LKJCholeskyCov("chol", n=width, eta=2, sd_dist=scales)[0]
        b = pm.Deterministic("b", beta + pm.Normal("z", shape=(groups, width)) @ root.T)
        predictor = (x * b[:, None]).sum(axis=2)
        if is_binary:
            pm.Bernoulli("y", logit_p=predictor, observed=y)
        else:
            pm.Poisson("y", pm.math.exp(predictor), observed=y)
    pairs = np.triu_indices(width, 1)

    def log_marginal(h):
        correlation = np.eye(width)
        correlation[pairs] = correlation.T[pairs] = h[2 * width :]
        loadings = x @ (h[width : 2 * width, None] * np.linalg.cholesky(correlation))
        total = 0.0
        for offset, loading, outcomes in zip(x @ h[:width], loadings, y, strict=True):
            family = bernoulli(outcomes) if is_binary else poisson(outcomes)
            total += by_quadrature(offset, loading, family)
        return total

    elements = [f"{name}[{k}]" for name in ("beta", "chol_stds") for k in range(width)]
    elements += [f"chol_corr[{i}, {j}]" for i, j in zip(*pairs, strict=True)]
    data = {"y": y.ravel(), "g": np.repeat(np.arange(groups), each)}
    data |= {f"x{k}": x[..., k].ravel() for k in range(1, width)}
    return Untuned(model, ["beta", "chol"], elements, log_marginal, data)


def four_slopes_binary():
    return _four_slopes(True, groups=60, each=20)


def four_slopes_counts():
    return _four_slopes(False, groups=50, each=12)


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


UNTUNED = [
    crossed,
    binary_slopes,
    dirichlet_counts,
    four_slopes_binary,
    four_slopes_counts,
    gp_counts,
    hsgp_counts,
    gp_regression,
]
