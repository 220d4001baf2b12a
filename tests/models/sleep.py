"""Student's sleep data, under the default Bayesian t-test."""

import numpy as np
import pymc as pm
from scipy import stats

SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])


def sleep_model():
    with pm.Model() as model:
        s = pm.Deterministic("s", pm.math.exp(pm.Flat("log_s")))
        delta = pm.Cauchy("delta", 0, pm.Data("width", np.sqrt(0.5)))
        pm.Normal("y", pm.Deterministic("mean", delta * s), s, observed=SLEEP)
    return model


@np.vectorize
def sleep_log_bf10(width):
    """Over g, since a Cauchy slab is a normal one whose variance is inverse gamma."""
    t, count = SLEEP.mean() / stats.sem(SLEEP), len(SLEEP)
    g = stats.invgamma(0.5, scale=width**2 / 2).ppf((np.arange(100_000) + 0.5) / 100_000)
    scale = np.sqrt(1 + count * g)
    return np.log(stats.t.pdf(t, count - 1, 0, scale).mean() / stats.t.pdf(t, count - 1))
