"""Small models with separate modes, their exact evidence, and draws that stay in one mode.

All but at most three coordinates of a model are integrated in closed form, and those on a grid.
The draws are independent, exact within their mode, and need no compiler.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pymc as pm
import xarray as xr
from scipy import special, stats

METROPOLIS_STEPS, BATCH = 6, 4000


class Grid:
    """The midpoint rule on disjoint boxes, each a list of (low, high, cells) for its axes.

    `log_joint` and `visited` take one column for each axis. `visited` marks the sampled mode.
    """

    def __init__(self, log_joint, *boxes, visited=lambda x, *_: np.isfinite(x)):
        self.log_joint, self.boxes, self.visited = log_joint, boxes, visited

    def at(self, points):
        parts = np.array_split(points, 1 + len(points) // BATCH)
        with np.errstate(all="ignore"):
            values = np.concatenate([self.log_joint(*part.T[..., None]).ravel() for part in parts])
        return np.where(np.isnan(values), -np.inf, values)

    @cached_property
    def cells(self):
        """Their centres, widths and log masses."""
        centres, widths = [], []
        for box in self.boxes:
            axes = [low + (high - low) * (np.arange(n) + 0.5) / n for low, high, n in box]
            centres.append(np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(box)))
            widths.append(np.broadcast_to([(b - a) / n for a, b, n in box], centres[-1].shape))
        centres, widths = np.vstack(centres), np.vstack(widths)
        return centres, widths, self.at(centres) + np.log(widths).sum(axis=1)

    @property
    def log_total(self):
        return special.logsumexp(self.cells[2])

    @property
    def log_visited(self):
        centres, _, log_mass = self.cells
        return special.logsumexp(log_mass[self.visited(*centres.T)])

    def draw(self, count, rng):
        """Draw cells of the visited mode, and let Metropolis steps smooth out their edges."""
        centres, widths, log_mass = self.cells
        mass = special.softmax(np.where(self.visited(*centres.T), log_mass, -np.inf))
        chosen = rng.choice(len(mass), count, p=mass)
        points, width = centres[chosen], widths[chosen]
        points = points + width * rng.uniform(-0.5, 0.5, points.shape)
        height = self.at(points)
        for _ in range(METROPOLIS_STEPS):
            moved = points + width * rng.normal(size=points.shape)
            new = np.where(self.visited(*moved.T), self.at(moved), -np.inf)
            accepted = new - height > -rng.exponential(size=count)
            points[accepted], height[accepted] = moved[accepted], new[accepted]
        return points


@dataclass(frozen=True)
class Component:
    """Stands in for a Grid where the masses are in closed form."""

    log_total: float
    log_visited: float
    draw: Callable


@dataclass(frozen=True)
class Multimodal:
    """A model whose posterior is the product of independent `parts`.

    `variables` maps a generator and a column for each of their axes to the free variables. With a
    `null`, the modes are in the null model, which `under_null` integrates.
    """

    model: pm.Model
    parts: list
    variables: Callable
    null: dict | None = None
    under_null: Grid | None = None

    @property
    def log_evidence(self):
        return float(sum(part.log_total for part in self.parts))

    @property
    def log_bf10(self):
        return self.log_evidence - float(self.under_null.log_total)

    @property
    def visited_share(self):
        """The posterior probability of the mode that the draws are in."""
        return float(np.exp(sum(part.log_visited for part in self.parts) - self.log_evidence))

    def draws(self, seed=0, chains=4, draws=1000):
        rng = np.random.default_rng(seed)
        points = np.hstack([part.draw(chains * draws, rng) for part in self.parts])
        values, found = self.variables(rng, *points.T[..., None]), {}
        for rv in self.model.free_RVs:
            dims = ("chain", "draw", *(f"{rv.name}_dim_{i}" for i in range(rv.ndim)))
            found[rv.name] = dims, values[rv.name].reshape(chains, draws, *[-1] * rv.ndim)
        return xr.Dataset(found)


def named(*names):
    return lambda _, *columns: dict(zip(names, columns, strict=True))


def normal(x, mean, sd):
    return (-0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))).sum(axis=-1)


def student(x, nu, mean, scale):
    falls = (nu + 1) / 2 * np.log1p(((x - mean) / scale) ** 2 / nu)
    return (stats.t.logpdf(0, nu, 0, scale) - falls).sum(axis=-1)


def clusters(centres, sizes, sd):
    """Evenly spread values about each centre."""
    spreads = [stats.norm.ppf((np.arange(size) + 0.5) / size) for size in sizes]
    return np.repeat(centres, sizes) + sd * np.concatenate(spreads)


def noisy(mean, sd):
    return mean + np.random.default_rng(0).normal(0, sd, np.shape(mean))


class Linear:
    """y = columns(parameters) @ beta + noise, where `beta` has independent N(0, sd) priors."""

    def __init__(self, y, columns, sd, noise):
        self.y, self.columns, self.sd, self.noise = y, columns, np.asarray(sd, float), noise

    def observe(self, *parameters):
        beta = pm.Normal("beta", 0, self.sd)
        mean = sum(beta[i] * column for i, column in enumerate(self.columns(*parameters)))
        pm.Normal("y", mean, self.noise, observed=self.y)

    def _factored(self, parameters):
        design = (
            np.stack(np.broadcast_arrays(*self.columns(*parameters)), -1) * self.sd / self.noise
        )
        root = np.linalg.cholesky(design.mT @ design + np.eye(len(self.sd)))
        return root, np.linalg.solve(root, (design.mT @ self.y / self.noise)[..., None])

    def log_likelihood(self, *parameters):
        root, white = self._factored(parameters)
        log_determinant = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        return normal(self.y, 0, self.noise) + 0.5 * (white**2).sum(axis=(1, 2)) - log_determinant

    def variables(self, *names):
        def draw(rng, *parameters):
            root, white = self._factored(parameters)
            beta = np.linalg.solve(root.mT, white + rng.normal(size=white.shape))[..., 0] * self.sd
            return named(*names)(rng, *parameters) | {"beta": beta}

        return draw


def _uniform_parameter(linear, low, high, cells, visited, **test):
    """A linear model whose columns depend on one parameter `x`, which has a uniform prior."""
    with pm.Model() as model:
        linear.observe(pm.Uniform("x", low, high))
    return Multimodal(
        model, [_over(linear, low, high, cells, visited)], linear.variables("x"), **test
    )


def _over(linear, low, high, cells, visited):
    def log_joint(x):
        return stats.uniform.logpdf(x[:, 0], low, high - low) + linear.log_likelihood(x)

    return Grid(log_joint, [(low, high, cells)], visited=visited)


def _location_grid(y, nu, scale, prior_sd, visited):
    def log_joint(x):
        return normal(x, 0, prior_sd) + student(y, nu, x, scale)

    return Grid(log_joint, [(-50, 50, 10_000)], visited=visited)


def _location(y, nu, scale, prior_sd, visited):
    with pm.Model() as model:
        pm.StudentT("y", nu, mu=pm.Normal("x", 0, prior_sd), sigma=scale, observed=y)
    return Multimodal(model, [_location_grid(y, nu, scale, prior_sd, visited)], named("x"))


def two_clusters():
    """A Student t location between two groups of values."""
    return _location(clusters([-4, 9], [10, 10], 0.5), 3, 0.5, 10, lambda x: x < 2.5)


def four_clusters():
    """A Cauchy location, with the draws in the lightest of four modes."""
    y = clusters([-18, -6, 5, 19], [8, 8, 8, 8], 0.2)
    return _location(y, 1, 0.2, 15, lambda x: x > 12)


def far_in_the_prior():
    """Most of the mass lies 4.5 prior sds out."""
    return _location(clusters([0, 9], [6, 7], 0.3), 4, 0.3, 2, lambda x: x < 4.5)


def slight_second_mode():
    """The other mode holds only a few percent, which is still several times the target error."""
    return _location(clusters([0, 8], [9, 9], 0.4), 3, 0.4, 3.2, lambda x: x < 4)


def prior_against_data():
    """Heavy tails on both sides: either the prior or the observation is the outlier."""
    with pm.Model() as model:
        pm.StudentT("y", 10, mu=pm.StudentT("x", 10, mu=0, sigma=1), sigma=0.9, observed=[60.0])
    grid = Grid(
        lambda x: student(x, 10, 0, 1) + student(60, 10, x, 0.9),
        [(-40, 100, 7000)],
        visited=lambda x: x < 30,
    )
    return Multimodal(model, [grid], named("x"))


def spike_in_the_prior():
    """The draws are in a slab's wide mode, and a spike 300 times narrower holds a third."""
    weights, sds = [0.999, 0.001], [0.003, 30]
    with pm.Model() as model:
        pm.Normal("y", pm.NormalMixture("x", weights, mu=[0, 0], sigma=sds), 1, observed=[4.7])

    def log_joint(x):
        return np.log(stats.norm.pdf(x, 0, sds) @ weights) + normal(4.7, x, 1)

    grid = Grid(log_joint, [(-4, 13, 50_000)], visited=lambda x: x > 0.1)
    return Multimodal(model, [grid], named("x"))


def line_in_a_background():
    """A narrow line among scattered events. The density is flat between its two candidates."""
    y = np.r_[clusters([-4.3, 6.1], [7, 7], 0.04), np.linspace(-9, 9, 12)]
    with pm.Model() as model:
        parts = [pm.Normal.dist(pm.Normal("x", 0, 6), 0.05), pm.Normal.dist(0, 6)]
        pm.Mixture("y", [0.3, 0.7], parts, observed=y)

    def log_joint(x):
        density = 0.3 * stats.norm.pdf(y, x, 0.05) + 0.7 * stats.norm.pdf(y, 0, 6)
        return normal(x, 0, 6) + np.log(density).sum(axis=1)

    grid = Grid(log_joint, [(-30, 30, 15_000)], visited=lambda x: abs(x + 4.3) < 0.3)
    return Multimodal(model, [grid], named("x"))


def cubic_roots():
    """An inverse problem with three solutions of different widths."""
    with pm.Model() as model:
        x = pm.Normal("x", 0, 2)
        pm.Normal("y", x**3 - 3 * x, 0.05, observed=[1.0])
    grid = Grid(
        lambda x: normal(x, 0, 2) + normal(1, x**3 - 3 * x, 0.05),
        [(-3, 3, 6000)],
        visited=lambda x: x > 1,
    )
    return Multimodal(model, [grid], named("x"))


def heterozygotes():
    """A bounded allele frequency, seen only through 2 p (1 - p)."""
    with pm.Model() as model:
        p = pm.Beta("p", 2, 2.5)
        pm.Binomial("y", 600, 2 * p * (1 - p), observed=110)
    grid = Grid(
        lambda p: stats.beta.logpdf(p, 2, 2.5) + stats.binom.logpmf(110, 600, 2 * p * (1 - p)),
        [(0, 1, 2000)],
        visited=lambda p: p < 0.5,
    )
    return Multimodal(model, [grid], named("p"))


def whole_wavelengths():
    """A distance known from a phase: about a dozen modes, weighted by the prior."""
    with pm.Model() as model:
        pm.VonMises("y", 2 * np.pi * pm.Normal("x", 0, 2), 30, observed=[1.0])
    grid = Grid(
        lambda x: normal(x, 0, 2) + stats.vonmises.logpdf(1, 30, 2 * np.pi * x)[:, 0],
        [(-12, 12, 6000)],
        visited=lambda x: abs(x - 0.16) < 0.5,
    )
    return Multimodal(model, [grid], named("x"))


def _tone(time):
    return lambda x: [np.sin(x * time), np.cos(x * time)]


def aliased_frequency():
    """Nearly regular times let a frequency pass for its alias."""
    time = np.arange(30) + 0.015 * np.sin(np.arange(30) ** 2)
    linear = Linear(noisy(np.sin(1.1 * time), 0.4), _tone(time), [1, 1], 0.4)
    return _uniform_parameter(linear, 0.1, 6, 6000, lambda x: x < np.pi)


def two_tones():
    """One sinusoid fitted to two. Each mode is a thousandth of the prior's range."""
    time = np.arange(100.0)
    y = np.sin(0.7 * time) + np.cos(2.2 * time)
    return _uniform_parameter(Linear(y, _tone(time), [1, 1], 0.8), 0.1, 3, 6000, lambda x: x < 1.5)


def doubled_period():
    """A periodic Gaussian process, with the draws at twice the period and almost no mass."""
    time = np.sort(np.random.default_rng(1).uniform(0, 14, 24))
    y, lags = noisy(np.sin(2 * np.pi * time / 2.3), 0.2), np.pi * (time[:, None] - time)

    def covariance(period):
        return np.exp(-2 * np.sin(lags / period) ** 2) + 0.04 * np.eye(24)

    with pm.Model() as model:
        pm.MvNormal("y", np.zeros(24), covariance(pm.Uniform("period", 1.5, 6)), observed=y)

    def log_joint(period):
        root = np.linalg.cholesky(covariance(period[..., None]))
        white = np.linalg.solve(root, y[:, None])[..., 0]
        return normal(white, 0, 1) - np.log(root.diagonal(axis1=1, axis2=2)).sum(1) - np.log(4.5)

    grid = Grid(log_joint, [(1.5, 6, 2000)], visited=lambda period: abs(period - 4.6) < 0.4)
    return Multimodal(model, [grid], named("period"))


def one_of_two_changes():
    """One smooth change point, in a series that rises and later falls."""
    time = np.arange(60.0)
    y = ((time >= 20) & (time < 40)) + 0.002 * (time < 20)

    def columns(x):
        after = 0.5 + 0.5 * np.tanh(time - x)
        return [1 - after, after]

    return _uniform_parameter(Linear(y, columns, [1, 1], 0.2), 0, 59, 3000, lambda x: x < 30)


HOURS = np.array([0.25, 0.5, 1, 1.5, 2.5, 4, 6, 9, 14])


def _absorbed(log_in, log_out):
    into, out = np.exp(log_in), np.exp(log_out)
    return into / (into - out) * (np.exp(-out * HOURS) - np.exp(-into * HOURS))


def swapped_rates():
    """Absorption and elimination change places, and the volume makes up for it."""
    y = noisy(5 * _absorbed(0.6, -1.5), 0.15)
    with pm.Model() as model:
        a, e, v = pm.Normal("a", 0, 1.5), pm.Normal("e", -0.5, 1.5), pm.Normal("v", 2, 1.5)
        pm.Normal("y", np.exp(v) * _absorbed(a, e), 0.15, observed=y)

    def log_joint(a, e, v):
        prior = normal(a, 0, 1.5) + normal(e, -0.5, 1.5) + normal(v, 2, 1.5)
        return prior + normal(y, np.exp(v) * _absorbed(a, e), 0.15)

    fast, slow = (-0.2, 1.4, 56), (-2.1, -0.8, 56)
    boxes = [fast, slow, (1.25, 2.1, 56)], [slow, fast, (3.1, 4.35, 56)]
    return Multimodal(
        model, [Grid(log_joint, *boxes, visited=lambda a, e, v: a > e)], named(*"aev")
    )


def swapped_rates_of_twenty():
    """The same swap in a hierarchy, where it rescales every person's effect."""
    people, noise = 20, 0.4
    y = noisy((5 + clusters([0], [people], 1))[:, None] * _absorbed(0.6, -1.5), noise)
    with pm.Model() as model:
        a, e, v = pm.Normal("a", 0, 1.5), pm.Normal("e", -0.5, 1.5), pm.Normal("v", 2, 1.5)
        height = pm.Normal("height", np.exp(v), 0.2 * np.exp(v), shape=people)
        pm.Normal("y", height[:, None] * _absorbed(a, e), noise, observed=y)

    def heights(a, e, v):
        curve, prior_precision = _absorbed(a, e), (0.2 * np.exp(v)) ** -2
        precision = prior_precision + (curve**2).sum(axis=1, keepdims=True) / noise**2
        return (prior_precision * np.exp(v) + curve @ y.T / noise**2) / precision, precision**-0.5

    def log_joint(a, e, v):
        # Bayes' rule, read at heights of zero.
        zero, prior = np.zeros(people), normal(a, 0, 1.5) + normal(e, -0.5, 1.5) + normal(v, 2, 1.5)
        fit = normal(y.ravel(), 0, noise) + normal(zero, np.exp(v), 0.2 * np.exp(v))
        return prior + fit - normal(zero, *heights(a, e, v))

    def variables(rng, a, e, v):
        return {"a": a, "e": e, "v": v, "height": rng.normal(*heights(a, e, v))}

    fast, slow = (0.25, 0.95, 40), (-1.8, -1.2, 40)
    boxes = [fast, slow, (1.3, 1.95, 36)], [slow, fast, (3.35, 4.1, 36)]
    return Multimodal(model, [Grid(log_joint, *boxes, visited=lambda a, e, v: a > e)], variables)


def two_decays():
    """A sum of two exponentials whose priors differ, so that their orders weigh differently."""
    time = np.geomspace(0.02, 20, 25)
    y = noisy(2 * np.exp(-3 * time) + np.exp(-0.2 * time), 0.04)
    linear = Linear(y, lambda *rates: [np.exp(-np.exp(r) * time) for r in rates], [3, 1.5], 0.04)
    with pm.Model() as model:
        linear.observe(pm.Normal("a", 0, 1.5), pm.Normal("b", -0.5, 1.5))

    def log_joint(a, b):
        return normal(a, 0, 1.5) + normal(b, -0.5, 1.5) + linear.log_likelihood(a, b)

    fast, slow = (0.6, 1.6, 80), (-2.3, -1, 80)
    grid = Grid(log_joint, [fast, slow], [slow, fast], visited=lambda a, b: a > b)
    return Multimodal(model, [grid], linear.variables("a", "b"))


def _in_the_plane(model, log_joint, half_width, cells, visited):
    grid = Grid(log_joint, [(-half_width, half_width, cells)] * 2, visited=visited)
    return Multimodal(model, [grid], named("a", "b"))


def product_of_two():
    """Two curved ridges of opposite signs, under priors that are off centre."""
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0.4, 1) * pm.Normal("b", 0.1, 1), 0.25, observed=[3.0])

    def log_joint(a, b):
        return normal(a, 0.4, 1) + normal(b, 0.1, 1) + normal(3, a * b, 0.25)

    return _in_the_plane(model, log_joint, 7, 500, lambda a, b: a < 0)


def mirrored_position():
    """Ranges to three beacons that are nearly in line."""
    east, north = np.array([-3.0, 0.5, 4]), np.array([0, 0.06, 0])

    def ranges(a, b):
        return ((a - east) ** 2 + (b - north) ** 2) ** 0.5

    with pm.Model() as model:
        pm.Normal(
            "y", ranges(pm.Normal("a", 0, 4), pm.Normal("b", 0, 4)), 0.1, observed=ranges(1, 3)
        )

    def log_joint(a, b):
        return normal(a, 0, 4) + normal(b, 0, 4) + normal(ranges(1, 3), ranges(a, b), 0.1)

    return _in_the_plane(model, log_joint, 4, 300, lambda a, b: b > 0)


def crossing_lines():
    """A robust regression through points that follow either of two lines."""
    x = np.linspace(-2, 2, 24)
    y = noisy(np.where(np.arange(24) % 2, 1 + 2 * x, -1 - 2 * x), 0.15)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x
        pm.StudentT("y", 1, mu=mean, sigma=0.2, observed=y)

    def log_joint(a, b):
        return normal(a, 0, 3) + normal(b, 0, 3) + student(y, 1, a + b * x, 0.2)

    return _in_the_plane(model, log_joint, 3, 250, lambda a, b: b > 0)


def unlike_components():
    """A normal and a logistic component, either of which can take either cluster."""
    y = clusters([-2.5, 2.5], [14, 13], 0.6)
    with pm.Model() as model:
        parts = [
            pm.Normal.dist(pm.Normal("a", 0, 4), 0.6),
            pm.Logistic.dist(pm.Normal("b", 0, 4), 0.4),
        ]
        pm.Mixture("y", [0.6, 0.4], parts, observed=y)

    def log_joint(a, b):
        density = 0.6 * stats.norm.pdf(y, a, 0.6) + 0.4 * stats.logistic.pdf(y, b, 0.4)
        return normal(a, 0, 4) + normal(b, 0, 4) + np.log(density).sum(axis=1)

    return _in_the_plane(model, log_joint, 4, 130, lambda a, b: a < b)


def too_few_components():
    """Two like components for three clusters: two real choices, each with switched labels."""
    y = clusters([-4, 0, 4.03], [12, 12, 12], 0.1)
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], mu=pm.Normal("x", 0, 4, shape=2), sigma=0.8, observed=y)

    def log_joint(a, b):
        density = (stats.norm.pdf(y, a, 0.8) + stats.norm.pdf(y, b, 0.8)) / 2
        return normal(a, 0, 4) + normal(b, 0, 4) + np.log(density).sum(axis=1)

    grid = Grid(log_joint, [(-6, 6, 150)] * 2, visited=lambda a, b: (a < b) & (a + b < 0))
    return Multimodal(model, [grid], lambda _, a, b: {"x": np.hstack([a, b])})


def moving_average():
    """An MA(1) series fits as well with the inverse coefficient and a smaller noise."""
    shocks = np.random.default_rng(2).normal(size=81)
    # Sines diagonalise the covariance, which is tridiagonal.
    angles = np.pi * np.arange(1, 81) / 81
    y = (
        np.sqrt(2 / 81)
        * np.sin(np.outer(np.arange(1, 81), angles))
        @ (shocks[1:] + 0.5 * shocks[:-1])
    )

    def sds(theta, sigma):
        return sigma * (1 + theta**2 + 2 * theta * np.cos(angles)) ** 0.5

    with pm.Model() as model:
        pm.Normal("y", 0, sds(pm.Normal("theta", 0, 2), pm.LogNormal("sigma", 0, 1)), observed=y)

    def log_joint(theta, log_sigma):
        prior = normal(theta, 0, 2) + normal(log_sigma, 0, 1)
        return prior + normal(y, 0, sds(theta, np.exp(log_sigma)))

    grid = Grid(log_joint, [(-0.5, 9.5, 400), (-2.7, 0.6, 90)], visited=lambda theta, _: theta < 1)
    return Multimodal(model, [grid], lambda _, a, b: {"theta": a, "sigma": np.exp(b)})


def mean_or_spread():
    """Twenty groups far from the prior's mean: either the mean is far out, or the spread is."""
    groups, noise = 20, 0.1
    y = clusters([11.87], [groups], 0.3)
    with pm.Model() as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 1), pm.HalfCauchy("tau", 2), shape=groups)
        pm.Normal("y", theta, noise, observed=y)

    def mean(log_tau):
        variance = np.exp(2 * log_tau) + noise**2
        precision = 1 + groups / variance
        return y.sum() / variance / precision, precision**-0.5

    def log_joint(log_tau):
        prior = (stats.halfcauchy.logpdf(np.exp(log_tau), 0, 2) + log_tau)[:, 0]
        fit = normal(y, 0, np.hypot(np.exp(log_tau), noise)) + stats.norm.logpdf(0)
        return prior + fit - normal(0, *mean(log_tau))

    def variables(rng, log_tau):
        mu, tau = rng.normal(*mean(log_tau)), np.exp(log_tau)
        precision = tau**-2 + noise**-2
        theta = rng.normal((mu / tau**2 + y / noise**2) / precision, precision**-0.5)
        return {"mu": mu, "tau": tau, "theta": theta}

    return Multimodal(
        model, [Grid(log_joint, [(-6, 6, 1200)], visited=lambda t: t > 0.5)], variables
    )


def sign_of_a_factor():
    """A loading with an off-centre prior, whose sign turns 49 scores with it."""
    y, noise = clusters([0], [49], 1.5), 0.6
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x", 0.3, 1) * pm.Normal("z", shape=49), noise, observed=y)

    def variables(rng, x):
        precision = 1 + (x / noise) ** 2
        return {"x": x, "z": rng.normal(x * y / noise**2 / precision, precision**-0.5)}

    grid = Grid(
        lambda x: normal(x, 0.3, 1) + normal(y, 0, np.hypot(x, noise)),
        [(-4, 4, 1600)],
        visited=lambda x: x > 0,
    )
    return Multimodal(model, [grid], variables)


def five_locations():
    """Five independent robust means with two modes each, which makes 32."""
    y = np.array([clusters([-3 - k, 2 + 2 * k], [8, 8], 0.3) for k in range(5)])
    with pm.Model() as model:
        pm.StudentT("y", 3, mu=pm.Normal("x", 0, 6, shape=5)[:, None], sigma=0.3, observed=y)
    parts = [_location_grid(values, 3, 0.3, 6, lambda x: x < 0) for values in y]
    return Multimodal(model, parts, lambda _, *x: {"x": np.hstack(x)})


def wide_and_narrow_in_forty():
    """A prior of two normal populations in 40 dimensions. The draws are in the wide one."""
    size, means, sds = 40, np.array([0.0, 1.0]), np.array([1.0, 0.3])
    y = clusters([0.5], [size], 1.46)
    with pm.Model() as model:
        parts = [
            pm.MvNormal.dist(np.full(size, mean), sd**2 * np.eye(size))
            for mean, sd in zip(means, sds, strict=True)
        ]
        pm.Normal("y", pm.Mixture("x", [0.5, 0.5], parts), 1.3, observed=y)
    log_mass = np.log(0.5) + normal(y, means[:, None], np.hypot(sds, 1.3)[:, None])
    precision = 1 + 1.3**-2

    def draw(count, rng):
        return rng.normal(y / 1.3**2 / precision, precision**-0.5, (count, size))

    part = Component(special.logsumexp(log_mass), log_mass[0], draw)
    return Multimodal(model, [part], lambda _, *x: {"x": np.hstack(x)})


def null_between_groups():
    """A robust comparison of two groups. Without their difference, the mean may be either's."""
    y, group = clusters([1, 16], [9, 9], 0.8), np.repeat([0, 1], 9)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 15) + pm.Normal("b", 0, 15) * group
        pm.StudentT("y", 4, mu=mean, sigma=0.8, observed=y)

    def log_joint(a, b):
        return normal(a, 0, 15) + normal(b, 0, 15) + student(y, 4, a + b * group, 0.8)

    grid = Grid(log_joint, [(-3, 5, 100), (10, 20, 120)])
    under_null = _location_grid(y, 4, 0.8, 15, lambda x: x < 8.5)
    return Multimodal(model, [grid], named("a", "b"), {"b": 0}, under_null)


def null_takes_the_known_tone():
    """Without the term for a known tone, a free frequency may move there."""
    time = np.arange(50.0)
    y, tone = np.sin(0.6 * time) + np.sin(1.9 * time), _tone(time)
    whole = Linear(y, lambda x: [np.sin(1.9 * time), *tone(x)], [1, 1, 1], 0.6)
    under_null = _over(Linear(y, tone, [1, 1], 0.6), 0.1, 3, 3000, lambda x: x < 1.2)
    test = {"null": {"beta[0]": 0}, "under_null": under_null}
    return _uniform_parameter(whole, 0.1, 3, 3000, np.isfinite, **test)


def null_needs_a_square():
    """A squared coefficient is near zero until the null removes its rival. Then it has a sign."""
    x = np.linspace(0.5, 2, 20)
    y, w = 2 * x, x + 0.3 * np.sin(np.arange(20) ** 2)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b", 0, 2) * x + pm.Normal("a", 0.4, 1) ** 2 * w, 0.3, observed=y)

    def without_b(a, b=0):
        return normal(a, 0.4, 1) + normal(y, b * x + a**2 * w, 0.3)

    grid = Grid(
        lambda a, b: without_b(a, b) + normal(b, 0, 2), [(-1.6, 1.6, 200), (-0.5, 2.5, 200)]
    )
    under_null = Grid(without_b, [(-3, 3, 3000)], visited=lambda a: a > 0)
    return Multimodal(model, [grid], named("a", "b"), {"b": 0}, under_null)


MULTIMODAL = [
    two_clusters,
    four_clusters,
    far_in_the_prior,
    slight_second_mode,
    prior_against_data,
    spike_in_the_prior,
    line_in_a_background,
    cubic_roots,
    heterozygotes,
    whole_wavelengths,
    aliased_frequency,
    two_tones,
    doubled_period,
    one_of_two_changes,
    swapped_rates,
    swapped_rates_of_twenty,
    two_decays,
    product_of_two,
    mirrored_position,
    crossing_lines,
    unlike_components,
    too_few_components,
    moving_average,
    mean_or_spread,
    sign_of_a_factor,
    five_locations,
    wide_and_narrow_in_forty,
    null_between_groups,
    null_takes_the_known_tone,
    null_needs_a_square,
]
