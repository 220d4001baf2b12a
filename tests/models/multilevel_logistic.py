"""A logistic regression with group effects, whose Bayes factors have an outside reference."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
from scipy import optimize, special, stats

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(21)


@dataclass(frozen=True)
class Multilevel:
    groups: int = 100
    size: int = 10

    @cached_property
    def data(self):
        rng, group = np.random.default_rng(0), np.repeat(np.arange(self.groups), self.size)
        x = rng.normal(size=(len(group), 3))
        chance = rng.random(len(x))
        log_odds = x @ [0.2, 0.8, -0.5] + rng.normal(size=self.groups)[group]
        return x, group, chance < special.expit(log_odds)

    def model(self):
        x, group, y = self.data
        with pm.Model() as model:
            effects = pm.HalfNormal("tau") * pm.Normal("z", shape=self.groups)
            beta = pm.Normal("beta", 0, pm.Data("width", 1.0), shape=3)
            pm.Bernoulli("y", logit_p=pm.Normal("a", 0, 2) + x @ beta + effects[group], observed=y)
        return model

    def log_bf10(self, widths):
        """Of beta[0] = 0. Effects go by quadrature, and the rest by importance sampling."""
        return self._log_evidence(widths, 0) - self._log_evidence(widths, 1)

    def _log_evidence(self, widths, first):
        x, _, y = self.data
        signs = 1.0 - 2 * y

        def log_likelihood(point):
            """With the priors of log tau and the intercept, which come before the slopes."""
            tau = np.exp(point[0])
            log_odds = (point[1] + x[:, first:] @ point[2:])[:, None] + tau * NODES
            odds = 1 + np.exp(signs[:, None] * log_odds).reshape(self.groups, self.size, -1)
            by_group = 1 / odds.prod(axis=1) @ WEIGHTS / WEIGHTS.sum()
            prior = point[0] - tau**2 / 2 - point[1] ** 2 / 8 - np.log(2 * np.pi)
            return np.log(by_group).sum() + prior

        def fitted(width):
            def loss(point):
                return point[2:] @ point[2:] / width**2 / 2 - log_likelihood(point)

            mode = optimize.minimize(loss, np.zeros(5 - first)).x
            bend = optimize.approx_fprime(
                mode, lambda p: optimize.approx_fprime(p, loss, 1e-4), 1e-4
            )
            return stats.multivariate_t(mode, np.linalg.inv((bend + bend.T) / 2), df=20, seed=rng)

        rng = np.random.default_rng(first)
        proposals = [fitted(width) for width in (0.1, 0.15, 0.3, 3)]
        points = np.vstack([proposal.rvs(5000) for proposal in proposals])
        log_q = special.logsumexp([p.logpdf(points) for p in proposals], axis=0, b=1 / 4)
        log_weights = np.array([log_likelihood(point) for point in points]) - log_q
        slabs = [stats.norm.logpdf(points[:, 2:], 0, width).sum(axis=1) for width in widths]
        return special.logsumexp(log_weights + slabs, axis=1, b=1 / len(points))
