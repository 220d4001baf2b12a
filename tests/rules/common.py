"""Batches of data sets, and risks handed to the harness."""

import numpy as np
import xarray as xr

from tests.harness import assert_near


def data(**values):
    """A batch of data sets with scalar variables."""
    return xr.Dataset({name: ("draw", np.asarray(value)) for name, value in values.items()})


def assert_risk(result, exact, cap, rule=None):
    value, mcse = (x if rule is None else x.sel(rule=rule) for x in (result.value, result.mcse))
    assert_near(value, mcse, exact, cap=cap, known_to=1e-12)
