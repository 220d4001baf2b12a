"""Read draws from any container, and return them in the installed PyMC's."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import xarray as xr

from pmdecide.errors import DrawsError

SAMPLE_DIMS = ("chain", "draw")


def group(idata: Any, name: str) -> xr.Dataset | None:
    """One group of a DataTree or InferenceData as it is stored, or None if it is absent."""
    if isinstance(idata, xr.DataTree):
        return idata.children[name].to_dataset() if name in idata.children else None
    if isinstance(idata, Mapping) and not isinstance(idata, xr.Dataset):
        found = idata.get(name)
        return found if isinstance(found, xr.Dataset) else None
    return None


def posterior(idata: Any) -> xr.Dataset:
    """The posterior draws, with `chain` and `draw` first and in the order they were sampled."""
    draws = idata if isinstance(idata, xr.Dataset) else group(idata, "posterior")
    if draws is None and isinstance(idata, xr.DataTree) and idata.name == "posterior":
        draws = idata.to_dataset()
    if draws is None:
        raise DrawsError(
            f"This {type(idata).__name__} has no posterior draws. Pass the result of pm.sample(), "
            "or an xarray Dataset with dimensions 'chain' and 'draw'."
        )
    return in_sampling_order(draws)


def in_sampling_order(draws: xr.Dataset) -> xr.Dataset:
    """Undo stacking, shuffling and transposing, which would hide autocorrelation."""
    if "sample" in draws.dims and "draw" not in draws.dims:
        draws = _unstack(draws)
    if "draw" not in draws.dims:
        raise DrawsError(
            f"The draws have dimensions {tuple(draws.dims)} and no 'draw'. Pass the draws "
            "themselves, not a summary of them, with dimensions 'chain' and 'draw'."
        )
    if "chain" not in draws.dims:
        sampled = {name: v.expand_dims("chain") for name, v in draws.items() if "draw" in v.dims}
        draws = draws.assign(sampled).drop_vars("chain", errors="ignore")
    if not draws.sizes["chain"] or not draws.sizes["draw"]:
        raise DrawsError("The posterior holds no draws. Check the slice that selected them.")
    for dim in SAMPLE_DIMS:
        if dim in draws.indexes and not draws.indexes[dim].is_monotonic_increasing:
            draws = draws.sortby(dim)
    return draws.transpose(*SAMPLE_DIMS, ...)


def _unstack(draws: xr.Dataset) -> xr.Dataset:
    if not all(dim in draws.coords for dim in SAMPLE_DIMS):
        return draws.drop_vars(SAMPLE_DIMS, errors="ignore").rename(sample="draw")
    if "sample" not in draws.indexes:
        draws = draws.set_index(sample=list(SAMPLE_DIMS))
    index = draws.indexes["sample"]
    if index.is_unique and len(index) == len(index.unique("chain")) * len(index.unique("draw")):
        return draws.unstack("sample")
    # A random subset fills no grid. End to end as one chain, it keeps its autocorrelation.
    return draws.sortby("sample").drop_vars(["sample", *SAMPLE_DIMS]).rename(sample="draw")


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    """A DataTree beside PyMC 6, or an InferenceData beside PyMC 5."""
    if version("pymc").startswith("5."):
        import arviz

        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(dict(groups))
