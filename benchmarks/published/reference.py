"""Log evidences computed without pmdecide or PyMC.

Latent values are integrated out in closed form, or on a grid for each group. The few parameters
that remain are integrated by randomised quasi-Monte Carlo, which also gives the error.

A parameter reaches a likelihood shaped (points, elements), and a scalar has one element.
"""

import numpy as np
from scipy import linalg, optimize, special, stats

SCRAMBLES = 8
# The points of a scramble double until the error is a tenth of the benchmark's target.
TOLERANCE, FIRST_POINTS, MAX_POINTS = 1e-3, 256, 4096
TAILS = stats.t(5, scale=0.95)
BATCH = 128


def _constrained(x, prior):
    """Values in the prior's support, and the log density of `x`."""
    # The logarithm of a scale that may be zero has a long, bent tail. Its normal score has none.
    if prior.dist.name == "halfnorm":
        return prior.isf(special.ndtr(-x)), stats.norm.logpdf(x).sum(axis=1)
    low, high = (np.max(end) for end in prior.support())
    if np.isinf(low):
        value, log_jacobian = x, 0
    elif np.isinf(high):
        value, log_jacobian = low + np.exp(x), x
    else:
        value = low + (high - low) * special.expit(x)
        log_jacobian = np.log(high - low) + special.log_expit(x) + special.log_expit(-x)
    return value, (prior.logpdf(value) + log_jacobian).sum(axis=1)


def _unconstrained(value, prior):
    if prior.dist.name == "halfnorm":
        return special.ndtri(prior.cdf(value))
    low, high = (np.max(end) for end in prior.support())
    if np.isinf(low):
        return value
    return np.log(value - low) if np.isinf(high) else special.logit((value - low) / (high - low))


def integrate(log_likelihood, priors, null, **start):
    """The log integral over SciPy `priors`, and its error. Those named in `null` are fixed."""
    free = {name: prior for name, prior in priors.items() if name not in null}
    firsts = [
        np.atleast_1d(_unconstrained(start.get(name, prior.median()), prior))
        for name, prior in free.items()
    ]
    edges = np.cumsum([len(first) for first in firsts])

    def log_joint(x):
        if len(x) > BATCH:
            return np.concatenate([log_joint(x[i : i + BATCH]) for i in range(0, len(x), BATCH)])
        values = {name: np.full((len(x), 1), float(null[name])) for name in priors.keys() - free}
        total = 0
        with np.errstate(all="ignore"):
            for (name, prior), part in zip(free.items(), np.split(x, edges[:-1], 1), strict=True):
                values[name], log_prior = _constrained(part, prior)
                total = total + log_prior
            total = total + log_likelihood(**values)
        return np.where(np.isfinite(total), total, -np.inf)

    return _quasi_monte_carlo(log_joint, np.concatenate(firsts))


def _quasi_monte_carlo(log_joint, start):
    size, step = len(start), 1e-5

    def descent(x):
        moves = step * np.eye(size)
        at = -np.maximum(log_joint(np.vstack([x, x + moves, x - moves])), -1e100)
        return at[0], (at[1 : size + 1] - at[size + 1 :]) / (2 * step)

    def weighted(sequence, count):
        t = TAILS.ppf(sequence.random(count) + 2.0**-31)
        x = centre + t @ root.T
        return x, log_joint(x) - TAILS.logpdf(t).sum(axis=1) + np.log(np.diag(root)).sum()

    found = optimize.minimize(descent, start, jac=True, method="BFGS", options={"gtol": 1e-3})
    centre, root = found.x, np.linalg.cholesky(found.hess_inv)
    for seed in range(3):
        x, log_weights = weighted(stats.qmc.Sobol(size, seed=SCRAMBLES + seed), 512)
        weights = special.softmax(log_weights)
        centre = weights @ x
        root = np.linalg.cholesky(np.atleast_2d(np.cov(x.T, aweights=weights)))

    sequences = [stats.qmc.Sobol(size, seed=seed) for seed in range(SCRAMBLES)]
    sums, count, error = np.full(SCRAMBLES, -np.inf), 0, np.inf
    while error > TOLERANCE and count < MAX_POINTS:
        more = count or FIRST_POINTS
        sums = np.logaddexp(sums, [special.logsumexp(weighted(s, more)[1]) for s in sequences])
        count += more
        error = stats.sem(SCRAMBLES * special.softmax(sums))
    return float(special.logsumexp(sums) - np.log(SCRAMBLES * count)), float(error)


def log_normal(y, covariance):
    """log N(y; 0, covariance) for each of a stack of covariances, and -inf for a singular one."""
    found = np.full(len(covariance), -np.inf)
    for i, matrix in enumerate(covariance):
        root, failed = linalg.lapack.dpotrf(matrix, lower=True)
        if not failed:
            white = linalg.blas.dtrsv(root, y, lower=True)
            found[i] = -0.5 * white @ white - np.log(np.diag(root)).sum()
    return found - 0.5 * covariance.shape[1] * np.log(2 * np.pi)


class LinearModel:
    """The density of y = design @ effects + noise, with normal effects integrated out.

    The data are rotated once onto the design's columns, so the cost does not grow with the rows.
    """

    def __init__(self, y, *blocks):
        self.widths = [block.shape[1] for block in blocks]
        basis, self.design = np.linalg.qr(np.hstack(blocks))
        self.y = basis.T @ y
        self.left_out, self.rest = len(y) - len(self.y), np.sum((y - basis @ self.y) ** 2)

    def __call__(self, noise, *scales):
        """One scale for each block: sds, or Cholesky factors shaped (points, width, width).

        A factor applies to each run of `width` columns.
        """
        blocks, parts = np.split(self.design, np.cumsum(self.widths)[:-1], axis=1), []
        for block, scale in zip(blocks, scales, strict=True):
            if np.ndim(scale) == 3:
                part = (block.reshape(-1, scale.shape[1]) @ scale).reshape(-1, *block.shape)
            else:
                part = block * np.atleast_2d(scale)[:, None]
            parts.append(np.broadcast_to(part, (len(noise), *block.shape)))
        root, variance = np.concatenate(parts, axis=2), noise[:, 0] ** 2
        covariance = root @ root.mT + variance[:, None, None] * np.eye(len(self.y))
        rest = self.left_out * np.log(2 * np.pi * variance) + self.rest / variance
        return log_normal(self.y, covariance) - 0.5 * rest


def slopes(group, x):
    """The columns of an intercept and a slope for each group, from the groups' indicators."""
    return np.stack([group, group * np.asarray(x)[:, None]], axis=2).reshape(len(group), -1)


def lkj_correlation(eta):
    """The correlation of a 2 x 2 LKJ matrix."""
    return stats.beta(eta, eta, loc=-1, scale=2)


def cholesky_of(sds, correlation):
    root = np.zeros((len(sds), 2, 2))
    root[:, 0, 0] = 1
    root[:, 1] = np.hstack([correlation, np.sqrt(1 - correlation**2)])
    return sds[:, :, None] * root


def normal_grid(nodes):
    """The trapezoid rule for a standard normal: its nodes and log weights."""
    z = np.linspace(-6, 6, nodes)
    return z, special.log_softmax(-0.5 * z**2)


def mixed(log_likelihood, eta, sd, counts, nodes=41):
    """The log likelihood with a normal intercept for each group, integrated on a grid.

    `log_likelihood` maps predictors shaped (points, nodes, rows) to the same shape, and `counts`
    says how often each row occurs in each group.
    """
    z, log_weights = normal_grid(nodes)
    by_row = np.maximum(log_likelihood(eta[:, None] + sd[:, None] * z[:, None]), -1e100)
    return special.logsumexp(by_row @ counts + log_weights[:, None], axis=1).sum(axis=1)


def binomial_logit(successes, trials):
    ways = np.log(special.comb(trials, successes))
    return lambda eta: ways + successes * eta - trials * np.logaddexp(0, eta)


def rasch(answers, easiness, sd):
    """People of one ability distribution, who differ only through their total scores."""
    z, log_weights = normal_grid(61)
    ability, people = sd * z, np.bincount(answers.sum(axis=1))
    base = log_weights - np.logaddexp(0, easiness[:, None] + ability[..., None]).sum(axis=2)
    by_total = base[..., None] + ability[..., None] * np.arange(len(people))
    return easiness @ answers.sum(axis=0) + special.logsumexp(by_total, axis=1) @ people


def weibull(time, event, shape, log_scale):
    log_hazard = shape * (np.log(time) - log_scale)
    return event * (np.log(shape / time) + log_hazard) - np.exp(log_hazard)


def cumulative_link(cdf, cuts, eta, grade):
    """Log probabilities of grades, for predictors shaped (points, nodes, rows)."""
    ends = np.pad(cuts, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))[:, None]
    return np.log(np.maximum(cdf(ends[..., grade + 1] - eta) - cdf(ends[..., grade] - eta), 0))


def log_ordering(cuts):
    """What turns the density of independent, like cutpoints into that of sorted ones."""
    is_sorted = (np.diff(cuts, axis=1) > 0).all(axis=1)
    return np.where(is_sorted, special.gammaln(cuts.shape[1] + 1), -np.inf)


def ordinal_mixed(cdf, design, grade, group):
    """The log likelihood of a cumulative link model with an intercept for each group."""
    cells, cell = np.unique(np.column_stack([design, grade]), axis=0, return_inverse=True)
    counts, grades = np.eye(len(cells))[cell].T @ group, cells[:, -1].astype(int)

    def log_likelihood(cuts, beta, sd):
        def by_cell(eta):
            return cumulative_link(cdf, cuts, eta, grades)

        return mixed(by_cell, beta @ cells[:, :-1].T, sd, counts) + log_ordering(cuts)

    return log_likelihood
