"""A linear regression whose sub-models have exact evidence, up to quadrature over its noise."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pymc as pm
from scipy import stats
from scipy.special import expit, logsumexp, softmax

INTERCEPT_SD = 5.0
LOG_SIGMAS = np.linspace(-2.0, 2.5, 300)


@dataclass(frozen=True)
class Regression:
    x: np.ndarray
    y: np.ndarray
    slab: float
    slab_correlation: float = 0.0

    @classmethod
    def simulated(cls, count, slab, rows=100, seed=0, **options):
        """Neighbouring predictors correlate at 0.7. One effect is beyond doubt."""
        rng = np.random.default_rng(seed)
        covariance = 0.7 ** np.abs(np.subtract.outer(range(count), range(count)))
        x = 0.5 + rng.multivariate_normal(np.zeros(count), covariance, rows)
        beta = np.zeros(count)
        beta[np.linspace(0, count - 1, 4).astype(int)] = 1.5, 0.4, -0.35, 0.25
        return cls(x, 1 + x @ beta + rng.normal(size=rows), slab, **options)

    @property
    def covariance(self):
        count = self.x.shape[1]
        return self.slab**2 * (self.slab_correlation + (1 - self.slab_correlation) * np.eye(count))

    def model(self, indicators=False):
        count = self.x.shape[1]
        with pm.Model(coords={"predictor": [f"x{i}" for i in range(count)]}) as model:
            if self.slab_correlation:
                beta = pm.MvNormal("beta", np.zeros(count), self.covariance, dims="predictor")
            else:
                beta = pm.Normal("beta", 0, self.slab, dims="predictor")
            if indicators:
                beta = beta * pm.Bernoulli("included", 0.5, dims="predictor")
            mean = pm.Normal("intercept", 0, INTERCEPT_SD) + pm.math.dot(self.x, beta)
            pm.Normal("y", mean, pm.LogNormal("sigma", 0, 1), observed=self.y)
        return model

    def log_evidence(self, included):
        root = np.linalg.cholesky(self.covariance[np.ix_(included, included)])
        design = np.column_stack([np.full(len(self.y), INTERCEPT_SD), self.x[:, included] @ root])
        values, vectors = np.linalg.eigh(design.T @ design)
        noise = np.exp(2 * LOG_SIGMAS)[:, None]
        fitted = ((vectors.T @ (design.T @ self.y)) ** 2 / (values + noise)).sum(axis=1)
        volume = np.log1p(values / noise).sum(axis=1) + len(self.y) * np.log(
            2 * np.pi * noise[:, 0]
        )
        heights = -(volume + (self.y @ self.y - fitted) / noise[:, 0]) / 2
        return logsumexp(heights - LOG_SIGMAS**2 / 2) + np.log(
            np.diff(LOG_SIGMAS)[0] / np.sqrt(2 * np.pi)
        )

    def exact(self, log_prior=lambda models: 0.0):
        """The log posterior odds of each inclusion, and every sub-model with its probability."""
        models = np.array(list(product([False, True], repeat=self.x.shape[1])))
        heights = np.array([self.log_evidence(row) for row in models]) + log_prior(models)
        log_odds = [logsumexp(heights[own]) - logsumexp(heights[~own]) for own in models.T]
        return np.array(log_odds), models, softmax(heights)

    def collapsed_gibbs(self, sweeps, seed=0):
        """Rao-Blackwellised inclusion probabilities, with their errors from 20 batches."""
        rng, count = np.random.default_rng(seed), self.x.shape[1]
        included, chances = np.zeros(count, bool), np.empty((sweeps + 50, count))
        height = self.log_evidence(included)
        for row in chances:
            for j in range(count):
                included[j] ^= True
                gain = self.log_evidence(included) - height
                row[j] = expit(gain if included[j] else -gain)
                if gain > rng.logistic():
                    height += gain
                else:
                    included[j] ^= True
        batches = chances[50:].reshape(20, -1, count).mean(axis=1)
        return batches.mean(axis=0), stats.sem(batches)
