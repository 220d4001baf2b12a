"""Rubin's eight schools, with everything but `tau` integrated out in closed form."""

import numpy as np
import pymc as pm
from scipy import special, stats

SCHOOLS_Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOLS_SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools_model(centred):
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", pm.Data("scale", 5.0))
        if centred:
            theta = pm.Normal("theta", mu, tau, dims="school")
        else:
            theta = pm.Deterministic(
                "theta", mu + tau * pm.Normal("z", dims="school"), dims="school"
            )
        pm.Normal("y", theta, SCHOOLS_SIGMA, observed=SCHOOLS_Y, dims="school")
    return model


def schools_given_tau(scale=5.0):
    """Equally probable nodes of tau, with the log likelihood and the posterior of mu at each."""
    tau = scale * np.tan(np.pi / 2 * (np.arange(20_000) + 0.5) / 20_000)
    return tau, *schools_at(tau)


def schools_at(tau):
    variance = SCHOOLS_SIGMA**2 + tau[:, None] ** 2
    precision = 1 / 25 + (1 / variance).sum(axis=1)
    mean = (SCHOOLS_Y / variance).sum(axis=1) / precision
    fitted = (SCHOOLS_Y**2 / variance + np.log(2 * np.pi * variance)).sum(axis=1)
    log_likelihood = (mean**2 * precision - fitted - np.log(25 * precision)) / 2
    return log_likelihood, stats.norm(mean, precision**-0.5)


@np.vectorize
def schools_log_bf10(scale):
    """Against tau = 0."""
    return special.logsumexp(schools_given_tau(scale)[1], b=1 / 20_000) + 30.844238
