"""Tests whose Bayes factor is known for any data, and the exact chance that it is compelling."""

import numpy as np
import pymc as pm
from scipy import optimize, stats
from scipy.special import logsumexp

import pmdecide as dec

ROWS = dec.Predict("y", coords=lambda n: {"obs": range(n)})
WIDTH, PER_GROUP = np.sqrt(0.5), 4


def t_test(y=(0.0, 1.0, 3.0)):
    with pm.Model(coords={"obs": range(len(y))}) as model:
        sigma = pm.math.exp(pm.Flat("log_sigma"))
        pm.Normal("y", pm.Cauchy("delta", 0, WIDTH) * sigma, sigma, observed=y, dims="obs")
    return model


def t_test_log_bf10(t, n):
    """Over g, since a Cauchy slab is a normal one whose variance is inverse gamma."""
    log_g, step = np.linspace(-8, 30, 761, retstep=True)
    prior = stats.invgamma.logpdf(np.exp(log_g), 0.5, scale=WIDTH**2 / 2) + log_g + np.log(step)
    given = stats.t.logpdf(np.asarray(t)[..., None], n - 1, 0, np.sqrt(1 + n * np.exp(log_g)))
    return logsumexp(given + prior, axis=-1) - stats.t.logpdf(t, n - 1)


def t_test_chances(n, delta, threshold):
    """Of compelling evidence for H1 and for H0."""

    def within(level):
        if t_test_log_bf10(0, n) > level:
            return 0.0
        t = optimize.brentq(lambda t: t_test_log_bf10(t, n) - level, 0, 1000)
        return np.diff(stats.nct.cdf([-t, t], n - 1, delta * np.sqrt(n)))[0]

    return 1 - within(np.log(threshold)), within(-np.log(threshold))


def known_noise(y=(0.0, 1.0, 3.0)):
    with pm.Model(coords={"obs": range(len(y))}) as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=y, dims="obs")
    return model


def normal_log_bf10(mean, n):
    return (n * mean) ** 2 / (2 * (n + 1)) - np.log(n + 1) / 2


def exact_chances(log_bf10, n, centre, spread, threshold):
    """For H1 and for H0, from a mean of n unit normals about a truth that is normal itself."""
    z = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)
    found = log_bf10(centre + z * np.sqrt(spread**2 + 1 / n), n)
    return np.mean(found >= np.log(threshold)), np.mean(found <= -np.log(threshold))


def one_way(y=None):
    """Random intercepts with known noise, and the experiment whose size is the number of groups."""
    y = np.zeros(2 * PER_GROUP) if y is None else y
    groups = len(y) // PER_GROUP
    with pm.Model(coords={"group": range(groups), "obs": range(len(y))}) as model:
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau")
        level = mu + tau * pm.Normal("z", dims="group")
        index = pm.Data("index", np.repeat(range(groups), PER_GROUP), dims="obs")
        pm.Normal("y", level[index], 1, observed=y, dims="obs")
    return model, dec.Predict(
        "y",
        data=lambda n: {"index": np.repeat(range(n), PER_GROUP)},
        coords=lambda n: {"group": range(n), "obs": range(n * PER_GROUP)},
    )


def one_way_log_bf10(y, null):
    """Against mu = 0 or tau = 0, for rows along the last axis. The last group may be short."""
    group = np.arange(y.shape[-1]) // PER_GROUP
    same, tau = group[:, None] == group, (np.arange(300) + 0.5) / 50

    def given(tau, has_mean):
        return stats.multivariate_normal(cov=np.eye(len(group)) + tau**2 * same + has_mean).logpdf(
            y
        )

    def averaged(has_mean):
        terms = [given(each, has_mean) + stats.halfnorm.logpdf(each) for each in tau]
        return logsumexp(terms, axis=0) - np.log(50)

    return averaged(1) - (averaged(0) if null == "mu" else given(0, 1))
