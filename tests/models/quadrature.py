"""Slow, obvious integrals that give the benchmark models their exact marginal likelihoods."""

import numpy as np
from scipy import optimize, stats
from scipy.special import logsumexp


def log_integral(log_density, start, nodes):
    """The trapezoid rule on a grid about the mode, stretched by sinh so that it reaches far tails.

    `log_density` takes one array for each coordinate.
    """
    size = len(start)

    def at(points):
        parts = np.array_split(points, 1 + len(points) // 500)
        with np.errstate(all="ignore"):
            values = np.concatenate([log_density(*part.T) for part in parts])
        return np.where(np.isfinite(values), values, -np.inf)

    mode = optimize.minimize(lambda x: -at(x[None])[0], start, method="Nelder-Mead").x
    steps = 1e-3 * np.eye(size)
    corners = [
        [at(mode + np.array([a + b, a - b, b - a, -a - b])) @ [1, -1, -1, 1] for a in steps]
        for b in steps
    ]
    root = np.linalg.cholesky(np.linalg.inv(np.array(corners) / -4e-6))
    axis = np.linspace(-2.7, 2.7, nodes)
    grid = np.stack(np.meshgrid(*[axis] * size), axis=-1).reshape(-1, size)
    log_cell = np.log(2 * np.cosh(grid) * (axis[1] - axis[0])).sum(axis=1)
    values = at(mode + 2 * np.sinh(grid) @ root.T)
    return float(logsumexp(values + log_cell) + np.linalg.slogdet(root)[1])


def log_scale_prior(log_scale, prior):
    """The density of log s, when s follows a SciPy distribution."""
    return prior.logpdf(np.exp(log_scale)) + log_scale


def half_normal(log_scale, sd):
    return log_scale_prior(log_scale, stats.halfnorm(scale=sd))


def linear_gaussian(y, design, variances, noise):
    """log N(y; 0, design diag(variances) design' + noise I) for each row of `variances`."""
    sds = np.sqrt(variances / noise[:, None])
    inner = sds[:, :, None] * (design.T @ design) * sds[:, None] + np.eye(design.shape[1])
    projected = sds * (design.T @ y)
    explained = (projected * np.linalg.solve(inner, projected[..., None])[..., 0]).sum(axis=1)
    log_determinant = np.linalg.slogdet(inner)[1] + len(y) * np.log(2 * np.pi * noise)
    return -0.5 * (log_determinant + (y @ y - explained) / noise)


def kalman(y, first_variance, rho, state_variance, noise):
    """The log likelihood of a noisy AR(1) series."""
    mean, variance, total = 0.0, first_variance, 0.0
    for value in y:
        spread = variance + noise
        total = total - 0.5 * (np.log(2 * np.pi * spread) + (value - mean) ** 2 / spread)
        mean = rho * (mean + variance / spread * (value - mean))
        variance = rho**2 * variance * noise / spread + state_variance
    return total


def mixed_over(log_prior, log_likelihood, step):
    """Sum over groups of the log integral of a latent value on a grid.

    `log_prior` is shaped (hyperparameter values, grid) and `log_likelihood` (groups, grid).
    """
    peak = log_likelihood.max(axis=1, keepdims=True)
    mixed = np.exp(log_prior) @ np.exp(log_likelihood - peak).T
    return np.log(mixed * step).sum(axis=1) + peak.sum()


def latent_grid_evidence(latent_prior, log_likelihood, grid):
    """For groups with mu ~ N(0, 2) and tau ~ HalfNormal(2), whose latent values are independent."""

    def collapsed(mu, log_tau):
        log_prior = latent_prior.logpdf((grid - mu[:, None]) / np.exp(log_tau)[:, None])
        step = grid[1] - grid[0]
        # A prior that is narrower than the grid's step has to be normalised on the grid itself.
        on_grid = logsumexp(log_prior, axis=1) + np.log(step)
        log_mass = np.where(log_tau < np.log(2 * step), on_grid, log_tau)
        fit = mixed_over(log_prior - log_mass[:, None], log_likelihood, step)
        return fit + stats.norm.logpdf(mu, 0, 2) + half_normal(log_tau, 2)

    return log_integral(collapsed, [0.0, 0.0], 41)
