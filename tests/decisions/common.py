import numpy as np
import xarray as xr
from scipy.signal import lfilter

import pmdecide as dec

SAMPLES = ("chain", "draw")
SHAPE = (4, 1000)


def dataset(coords=None, **variables):
    """Each variable is an array, with the dimensions of `coords` after chain and draw."""
    dims = (*SAMPLES, *(coords or {}))
    return xr.Dataset({name: (dims[: v.ndim], v) for name, v in variables.items()}, coords)


def normal(seed=0, mean=0.0, sd=1.0, shape=SHAPE):
    return dataset(x=np.random.default_rng(seed).normal(mean, sd, shape))


def autoregressive(rng, shape, rho):
    """Stationary chains of unit variance, along the second axis."""
    noise = rng.normal(size=shape)
    noise[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1.0], [1.0, -rho], noise, axis=1)


def stores(means=(20, 40, 60), seed=0, shape=SHAPE):
    demand = np.random.default_rng(seed).poisson(means, (*shape, len(means)))
    return dataset({"store": [f"s{i}" for i in range(len(means))]}, demand=demand)


def stock_cost(d, a):
    return 3 * np.maximum(d["demand"] - a, 0) + np.maximum(a - d["demand"], 0)


def squared(d, a):
    return (d["x"] - a) ** 2


def assert_within_error(value, mcse, truth, cap):
    assert np.all(np.asarray(mcse) <= cap), mcse
    assert np.all(np.abs(value - truth) <= 4 * mcse), (value, mcse, truth)


WAYS = [
    (squared, [0, 1]),
    (squared, dec.Continuous(-9, 9)),
    (dec.losses.squared("x"), None),
    (lambda d, a: squared(d, a).sum("part"), dec.Continuous(-9, 9, coords={"part": ["a", "b"]})),
]
"""One loss through each solver."""
