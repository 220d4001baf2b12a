"""One observation `z` with unit noise, whose mean `delta` has a normal or a Cauchy slab."""

import numpy as np
import pymc as pm
from scipy import special, stats


def slab_model(slab, z, width=1.0):
    with pm.Model() as model:
        pm.Normal("y", slab("delta", 0, pm.Data("width", width)), 1, observed=z)
    return model


def normal_posterior(z, width):
    shrink = width**2 / (1 + width**2)
    return stats.norm(z * shrink, np.sqrt(shrink))


def normal_log_bf10(z, width=1.0):
    return stats.norm.logpdf(z, 0, np.hypot(1, width)) - stats.norm.logpdf(z)


def cauchy_log_bf10(z, width=1.0):
    return np.log(special.voigt_profile(z, 1, width)) - stats.norm.logpdf(z)
