"""Targets in plain NumPy, with exact draws and a known integral. Most are skewed on purpose."""

import numpy as np
from scipy import stats
from scipy.special import gammaln, logsumexp


class Known:
    """Subclasses give `blocks`, `log_integral`, `draw` and `value_and_gradient`."""

    @property
    def names(self):
        return [f"x{block}" for block in range(self.blocks.max() + 1)]

    def log_density(self, points):
        with np.errstate(all="ignore"):
            return self.value_and_gradient(points)[0]

    def chains(self, rng, length=1000, repeats=0.0):
        """Four chains, in which a draw repeats the one before with probability `repeats`."""
        index = np.arange(4 * length) * (rng.random(4 * length) >= repeats)
        return self.draw(rng, 4 * length)[np.maximum.accumulate(index)].reshape(4, length, -1)


class MixedLogGammas(Known):
    """Logs of gamma variables, mixed by a matrix so that all of them interact."""

    def __init__(self, size, shape=3.0):
        self.blocks, self.shape = np.zeros(size, int), shape
        self.matrix = np.eye(size) + np.random.default_rng(size).normal(size=(size, size)) / size
        self.log_integral = size * gammaln(shape) - np.linalg.slogdet(self.matrix)[1]

    def draw(self, rng, count):
        logs = np.log(rng.gamma(self.shape, size=(count, len(self.blocks))))
        return logs @ np.linalg.inv(self.matrix)

    def value_and_gradient(self, points):
        logs = points @ self.matrix
        value = (self.shape * logs - np.exp(logs)).sum(axis=1)
        return value, (self.shape - np.exp(logs)) @ self.matrix.T


class Hierarchy(Known):
    """log tau, then theta ~ N(0, tau), seen with unit noise. tau is standard exponential."""

    def __init__(self, groups, spread):
        self.blocks = np.r_[0, np.ones(groups, int)]
        self.y = np.hypot(spread, 1) * stats.norm.ppf((np.arange(groups) + 0.6) / (groups + 0.1))
        self.grid, self.step = np.linspace(-16, 4, 20_001, retstep=True)
        variance = 1 + np.exp(2 * self.grid)
        fit = -0.5 * (groups * np.log(variance) + self.y @ self.y / variance)
        self.marginal = fit + self.grid - np.exp(self.grid) + groups / 2 * np.log(2 * np.pi)
        self.log_integral = logsumexp(self.marginal) + np.log(self.step)

    def draw(self, rng, count, above=-np.inf):
        weights = np.exp(self.marginal - self.marginal.max()) * (self.grid > above)
        log_tau = rng.choice(self.grid, count, p=weights / weights.sum())[:, None]
        log_tau += self.step * rng.uniform(-0.5, 0.5, log_tau.shape)
        share = 1 / (1 + np.exp(-2 * log_tau))
        return np.hstack([log_tau, rng.normal(share * self.y, np.sqrt(share))])

    def value_and_gradient(self, points):
        log_tau, theta = points[:, 0], points[:, 1:]
        precision, groups = np.exp(-2 * log_tau), len(self.y)
        squares = precision * (theta**2).sum(axis=1)
        value = (1 - groups) * log_tau - np.exp(log_tau) - squares / 2
        value -= ((self.y - theta) ** 2).sum(axis=1) / 2
        by_tau = 1 - groups - np.exp(log_tau) + squares
        return value, np.column_stack([by_tau, self.y - theta - precision[:, None] * theta])


class Walk(Known):
    """A random walk whose steps are logs of gamma variables."""

    def __init__(self, length):
        self.blocks, self.log_integral = np.zeros(length, int), length * gammaln(20)

    def draw(self, rng, count):
        return np.log(rng.gamma(20, size=(count, len(self.blocks)))).cumsum(axis=1)

    def value_and_gradient(self, points):
        steps = np.diff(points, prepend=0)
        return (20 * steps - np.exp(steps)).sum(axis=1), -np.diff(20 - np.exp(steps), append=0)


class TwoModes(Known):
    """Unit normals with weights 0.3 and 0.7, `apart` from each other in every coordinate."""

    def __init__(self, size, apart):
        self.blocks, self.apart = np.zeros(size, int), apart
        self.log_integral = size / 2 * np.log(2 * np.pi)

    def draw(self, rng, count):
        return rng.normal(size=(count, len(self.blocks))) + self.apart * (
            rng.random((count, 1)) < 0.7
        )

    def value_and_gradient(self, points):
        near = np.log(0.3) - (points**2).sum(axis=1) / 2
        far = np.log(0.7) - ((points - self.apart) ** 2).sum(axis=1) / 2
        value = np.logaddexp(near, far)
        return value, self.apart * np.exp(far - value)[:, None] - points


class Students(Known):
    """Independent tails that fall off as a power."""

    log_integral = 0.0

    def __init__(self, size, nu):
        self.blocks, self.each = np.zeros(size, int), stats.t(nu)

    def draw(self, rng, count):
        return self.each.rvs((count, len(self.blocks)), rng)

    def value_and_gradient(self, points):
        (nu,) = self.each.args
        return self.each.logpdf(points).sum(axis=1), -(nu + 1) * points / (nu + points**2)


class Costly:
    """A target that says that it has the data of a million rows."""

    work = 10**7

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        return getattr(self.target, name)
