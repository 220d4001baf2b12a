"""Read a variable's draws by label."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import DrawsError
from pmdecide.model.new_data import axes_of, dims_of, model_labels
from pmdecide.wording import listed


def read_stored(
    model: Any, draws: xr.Dataset, name: str, labels: Mapping[str, pd.Index]
) -> tuple[np.ndarray, np.ndarray]:
    """The draws shaped (rows, ...), and which elements they lack.

    The elements are those of `labels`, and along other dimensions those of the model.
    """
    if name not in draws:
        raise DrawsError(
            f"The prediction needs {name!r}, which is not in the draws. Pass draws of this "
            "model that hold all of its free variables."
        )
    dims, stored = axes_of(model, name), draws[name]
    if set(stored.dims) == {*SAMPLE_DIMS, *dims}:
        stored = stored.transpose(*SAMPLE_DIMS, *dims)
    elif any(dims_of(model, name)) or stored.ndim != len(dims) + 2:
        raise DrawsError(
            f"{name!r} has dimensions {stored.dims} in the draws, and {tuple(dims)} in the "
            "model. Pass the draws of this model."
        )
    values = stored.values.reshape(-1, *stored.shape[2:])
    is_new = np.zeros((), bool)
    for axis, (dim, stored_dim) in enumerate(zip(dims, stored.dims[2:], strict=True), 1):
        own = stored.get_index(stored_dim)
        fitted = model_labels(model, dim) if dim in model.coords else own.sort_values()
        if stored_dim not in stored.indexes:
            own = fitted[: len(own)]
        wanted = labels.get(dim, fitted)
        where = np.arange(len(own)) if own.equals(wanted) else own.get_indexer_for(wanted)
        lacking = wanted[where < 0]
        if len(lacking) and (dim not in labels or lacking.isin(fitted).any()):
            raise DrawsError(
                f"The draws of {name!r} lack the labels {listed(lacking)} of {dim!r}. Pass "
                "all the draws, or name new labels in Predict(coords=...)."
            )
        values = values if own.equals(wanted) else values.take(where.clip(0), axis)
        is_new = is_new[..., None] | (where < 0)
    return values, is_new
