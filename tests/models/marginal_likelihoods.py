"""How a model states its true maximum marginal likelihood, and slow and obvious ways to find it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pymc as pm
from scipy import linalg, optimize, stats
from scipy.special import expit, gammaln, log_expit, logsumexp

GRID = np.linspace(-7, 7, 141)
LOG_WEIGHTS = stats.norm.logpdf(GRID)[:, None] + np.log(GRID[1] - GRID[0])


@dataclass(frozen=True)
class WithMaximum:
    """`estimate` and `standard_error` are by the labels of `summary()`."""

    model: pm.Model
    names: list
    estimate: dict
    log_maximum: float
    standard_error: dict = field(default_factory=dict)


@dataclass(frozen=True)
class WithLikelihood:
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
    _, slope, curvature = family
    mode = np.zeros(loadings.shape[1])
    for _ in range(30):
        predictor = offset + loadings @ mode
        precision = np.eye(len(mode)) + loadings.T @ (curvature(predictor)[:, None] * loadings)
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
    log_densities = family[0](offset + z @ loadings.T).sum(axis=1) - (z**2).sum(axis=1) / 2
    return logsumexp(log_densities + log_weights) - np.log(np.diag(root)).sum()


def maximum_of(log_marginal, **start):
    """The estimate by name and the maximum, from a plain function of the values."""
    options = {"xatol": 1e-7, "fatol": 1e-10, "maxiter": 5000}
    found = optimize.minimize(
        lambda h: -log_marginal(*h), list(start.values()), method="Nelder-Mead", options=options
    )
    return dict(zip(start, found.x, strict=True)), -found.fun


def normal_marginal(y, errors):
    return lambda mu, tau: stats.norm.logpdf(y, mu, np.hypot(tau, errors)).sum()
