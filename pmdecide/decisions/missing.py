"""Find NaN that a loss would hide: xarray's sums skip it, and comparisons take it for false."""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.calling import same_numbers
from pmdecide.decisions.labels import Layout, watched
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import LossError


def skips_nan(call: Callable[[], Any]) -> bool:
    """Whether one of xarray's reductions is given NaN during the call."""
    found: list[bool] = []

    def watch(frame: FrameType) -> None:
        if _module(frame).endswith(".nanops") and frame.f_code.co_name.startswith("nan"):
            values = np.asarray(frame.f_locals.get("a", 0.0))
            found.append(values.dtype.kind == "f" and bool(np.isnan(values).any()))

    watched(call, watch)
    return any(found)


def _module(frame: FrameType | None) -> str:
    return "" if frame is None else frame.f_globals.get("__name__", "")


def _expects_nan(call: Callable[[], Any]) -> bool:
    found: list[bool] = []

    def watch(frame: FrameType) -> None:
        if frame.f_code.co_name in ("fillna", "isnull", "notnull"):
            found.append(not _module(frame.f_back).startswith(("xarray", "pandas")))

    watched(call, watch)
    return any(found)


def refuse_nan_draws(
    function: Callable[[xr.Dataset], Any], draws: xr.Dataset, names: Iterable[Any]
) -> None:
    """Refuse a variable with NaN if what stood in its place would change the result."""
    for name in names:
        values = draws[name]
        if values.dtype.kind != "f" or not values.size or not np.isnan(values.values.min()):
            continue
        far = 1 + 10 * np.nanmax(np.abs(values.values), initial=0)
        results = [function(draws.assign({name: values.fillna(x)})) for x in (np.nan, far, -far)]
        if all(same_numbers(results[0], other) for other in results[1:]):
            continue
        if not _expects_nan(lambda: function(draws)):
            is_nan = values.isnull().any([dim for dim in SAMPLE_DIMS if dim in values.dims])
            where = Layout.of(is_nan, is_nan.dims).where(int(is_nan.values.argmax()))
            raise LossError(
                f"The loss reads {name!r}, which is NaN in some draws{where}. A sum would skip "
                "those values and a comparison take them for false. Correct the draws, or say "
                "what is meant with .fillna()."
            )
