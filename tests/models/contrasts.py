"""Normal means with normal priors, under which any linear function has a closed-form test."""

import numpy as np
import pymc as pm
import xarray as xr
from scipy import stats

DOSES = ["low", "mid", "high"]


def means_model(observed, noise=0.3, width=1.0, centre=0.0, seed=0):
    """The model, exact draws of its posterior, and the prior and posterior of each mean."""
    observed = np.asarray(observed, float)
    with pm.Model(coords={"dose": DOSES[: len(observed)]}) as model:
        m = pm.Normal("m", centre, width, dims="dose")
        pm.Deterministic("gap", m[1] - m[0])
        pm.Normal("y", m, noise, observed=observed)
    variance = 1 / (1 / noise**2 + 1 / width**2)
    posterior = stats.norm(variance * (observed / noise**2 + centre / width**2), np.sqrt(variance))
    values = posterior.rvs((4, 1000, len(observed)), random_state=seed)
    draws = xr.Dataset({"m": (("chain", "draw", "dose"), values)}, {"dose": DOSES[: len(observed)]})
    return model, draws, stats.norm(np.full(len(observed), centre), width), posterior


def linear_log_bf10(prior, posterior, matrix, value=0.0):
    """The Savage-Dickey ratio of ``matrix @ m``."""
    matrix = np.atleast_2d(matrix)

    def log_density(normal):
        covariance = (matrix * normal.var()) @ matrix.T
        at = np.broadcast_to(value, len(matrix))
        return stats.multivariate_normal.logpdf(at, matrix @ normal.mean(), covariance)

    return log_density(prior) - log_density(posterior)
