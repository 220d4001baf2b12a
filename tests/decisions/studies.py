"""Studies with raw observations, each with a likelihood from which its true value follows.

The parameter is standard normal, and the utility of acting is the parameter less a threshold.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

NODES = stats.norm.ppf((np.arange(161) + 0.5) / 161)


@dataclass(frozen=True)
class Family:
    """`draw(a, n, rng)` takes parameters with a last axis of length 1. `log_density(a, *data)`."""

    draw: Callable
    log_density: Callable
    size: int = 20

    def experiment(self, d, n, rng):
        return self.draw(d["a"].values[..., None], n, rng)

    def exact(self, threshold=0.0, count=8000):
        """The value and its error, with each simulated study's posterior mean by quadrature."""
        rng = np.random.default_rng(7)
        a = stats.norm.ppf((np.arange(count) + 0.5) / count)[:, None]
        data = self.draw(a, self.size, rng)
        data = data if isinstance(data, tuple) else (data,)
        with np.errstate(all="ignore"):
            table = np.array([self.log_density(node, *data).sum(axis=1) for node in NODES])
        means = NODES @ special.softmax(np.maximum(table, -1e300), axis=0) - threshold
        # Less the mean's known expectation, which takes out half of the noise.
        gains = np.abs(means) / 2 - abs(threshold) / 2
        return gains.mean(), gains.std() / count**0.5


def shape(a, n):
    return (*a.shape[:-1], n)


def log_t(residual, nu):
    return -(nu + 1) / 2 * np.log1p(residual**2 / nu)


def student(nu, scale, size=20):
    return Family(
        lambda a, n, rng: a + scale * rng.standard_t(nu, shape(a, n)),
        lambda a, y: log_t((y - a) / scale, nu),
        size,
    )


def contaminated(a, n, rng):
    return a + rng.normal(size=shape(a, n)) * np.where(rng.random(shape(a, n)) < 0.3, 30, 2)


def two_humps(a, n, rng):
    return a + rng.normal(rng.choice([-8, 8], shape(a, n)), 2)


def random_dose(noise):
    def draw(a, n, rng):
        x = rng.normal(size=shape(a, n))
        return x, a * x + 3 * noise(rng, shape(a, n))

    return draw


def random_arm(a, n, rng):
    arm = rng.random(shape(a, n)) < 0.5
    return arm, a * (2 * arm - 1) + 3 * rng.standard_cauchy(shape(a, n))


def two_outcomes(a, n, rng):
    return a + 5 * rng.standard_cauchy(shape(a, n)), rng.poisson(np.exp(a / 5), shape(a, n))


def slope(n):
    return np.linspace(-2, 2, n)


def zero_inflated(a, n, rng):
    return rng.poisson(8 * np.exp(a / 8), shape(a, n)) * (rng.random(shape(a, n)) < 0.5)


def censored(a, n, rng):
    time = rng.exponential(np.exp(a / 4), shape(a, n))
    return np.minimum(time, 1), time < 1


def autoregression(a, n, rng):
    y = rng.normal(size=shape(a, n))
    for i in range(1, n):
        y[..., i] += np.tanh(a[..., 0] / 3) * y[..., i - 1]
    return y


def spiked(a, n, rng):
    return a + rng.normal(size=shape(a, n)) * np.where(rng.random(shape(a, n)) < 0.8, 30, 0.3)


FAMILIES = {
    "a narrow fifth": Family(
        spiked,
        lambda a, y: np.logaddexp(np.log(25) - (y - a) ** 2 / 0.18, -((y - a) ** 2) / 1800),
        10,
    ),
    "autoregression": Family(
        autoregression, lambda a, y: -((y[:, 1:] - np.tanh(a / 3) * y[:, :-1]) ** 2) / 2
    ),
    "normal": Family(
        lambda a, n, g: g.normal(a, 5, shape(a, n)), lambda a, y: -((y - a) ** 2) / 50
    ),
    "Cauchy": student(1, 3),
    "Cauchy, one": student(1, 1, 1),
    "Cauchy, three": student(1, 2, 3),
    "Cauchy, many": student(1, 10, 200),
    "Cauchy, narrow": student(1, 0.5, 5),
    "Student, 0.5": student(0.5, 3),
    "Student, 3": student(3, 3),
    "Laplace": Family(lambda a, n, g: g.laplace(a, 5, shape(a, n)), lambda a, y: -abs(y - a) / 5),
    "uniform": Family(
        lambda a, n, g: g.uniform(a - 12, a + 12, shape(a, n)),
        lambda a, y: np.where(abs(y - a) < 12, 0.0, -np.inf),
    ),
    "contaminated": Family(
        contaminated,
        lambda a, y: np.log(
            0.7 / 2 * np.exp(-((y - a) ** 2) / 8) + 0.3 / 30 * np.exp(-((y - a) ** 2) / 1800)
        ),
    ),
    "two humps": Family(
        two_humps,
        lambda a, y: np.logaddexp(-((y - a - 8) ** 2) / 8, -((y - a + 8) ** 2) / 8),
        10,
    ),
    "Cauchy scale": Family(
        lambda a, n, g: np.exp(a / 3) * g.standard_cauchy(shape(a, n)),
        lambda a, y: log_t(y / np.exp(a / 3), 1) - a / 3,
    ),
    "tail weight": Family(
        lambda a, n, g: g.standard_t(2 * np.exp(a / 2), shape(a, n)),
        lambda a, y: stats.t.logpdf(y, 2 * np.exp(a / 2)),
    ),
    "log normal": Family(
        lambda a, n, g: g.lognormal(a, 4, shape(a, n)), lambda a, y: -((np.log(y) - a) ** 2) / 32
    ),
    "heavy counts": Family(
        lambda a, n, g: g.poisson(np.exp(a / 2) * g.gamma(0.2, 50, shape(a, n))),
        lambda a, y: y * a / 2 - (y + 0.2) * np.log1p(50 * np.exp(a / 2)),
    ),
    "zero-inflated": Family(
        zero_inflated,
        lambda a, y: np.log((y == 0) + stats.poisson.pmf(y, 8 * np.exp(a / 8))),
    ),
    "binary": Family(
        lambda a, n, g: g.random(shape(a, n)) < special.expit(a / 2),
        lambda a, y: y * a / 2 - np.logaddexp(0, a / 2),
    ),
    "censored": Family(censored, lambda a, t, seen: -1.0 * seen * a / 4 - t * np.exp(-a / 4)),
    "Cauchy slope": Family(
        lambda a, n, g: a * slope(n) + 3 * g.standard_cauchy(shape(a, n)),
        lambda a, y: log_t((y - a * slope(y.shape[1])) / 3, 1),
    ),
    "Cauchy offsets": Family(
        lambda a, n, g: a + 20 * slope(n) + 3 * g.standard_cauchy(shape(a, n)),
        lambda a, y: log_t((y - a - 20 * slope(y.shape[1])) / 3, 1),
    ),
    "unequal noise": Family(
        lambda a, n, g: g.normal(a, 8 * np.exp(slope(n)), shape(a, n)),
        lambda a, y: -(((y - a) / (8 * np.exp(slope(y.shape[1])))) ** 2) / 2,
    ),
    "random dose": Family(
        random_dose(lambda g, size: g.normal(size=size)), lambda a, x, y: -((y - a * x) ** 2) / 18
    ),
    "random dose, Cauchy": Family(
        random_dose(lambda g, size: g.standard_cauchy(size)),
        lambda a, x, y: log_t((y - a * x) / 3, 1),
    ),
    "random arm, Cauchy": Family(random_arm, lambda a, x, y: log_t((y - a * (2 * x - 1)) / 3, 1)),
    "two outcomes": Family(
        two_outcomes, lambda a, y, k: log_t((y - a) / 5, 1) + k * a / 5 - np.exp(a / 5)
    ),
}
