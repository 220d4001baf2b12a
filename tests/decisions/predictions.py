"""Prediction needs a model but no fit, so its tests make up the draws."""

import numpy as np
import xarray as xr

import pmdecide as dec
from tests.decisions.common import SAMPLES, assert_within_error


def constant(model, values, shape=(2, 2000)):
    """Draws of a PyMC or Bambi model that all have these values."""
    is_bambi, arrays = hasattr(model, "backend"), {}
    model = model.backend.model if is_bambi else model
    for name, value in values.items():
        dims = model.named_vars_to_dims.get(name, ())
        coords = {dim: list(model.coords[dim]) for dim in dims}
        coords = coords or {f"{name}_dim_{i}": range(n) for i, n in enumerate(np.shape(value))}
        full = np.full((*shape, *map(len, coords.values())), value, model[name].dtype)
        arrays[name] = xr.DataArray(full, coords, (*SAMPLES, *coords))
    return xr.Dataset(arrays, attrs={"modeling_interface": "bambi"} if is_bambi else {})


def predicted(model, draws, names, data=None, **options):
    request = dec.Predict(names, data=data, **options)
    return dec.decide(draws, lambda d, a: 0, [0], predict=request, model=model, random_seed=1).draws


def assert_moments(values, mean, variance):
    flat = values.values.reshape(-1, *values.shape[2:])
    for found, truth in [(flat, mean), ((flat - mean) ** 2, variance)]:
        error = found.std(0) / np.sqrt(len(flat)) + 1e-9
        assert_within_error(found.mean(0), error, truth, cap=np.inf)
