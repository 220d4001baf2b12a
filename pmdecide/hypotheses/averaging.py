"""Bayesian model averaging: draws from the mixture of several models' posteriors.

Draws are allotted to the models by systematic resampling, so each has its share up to rounding.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, container, group, posterior
from pmdecide.hypotheses.family import Fit, pooled
from pmdecide.hypotheses.regions.encompassing import states_of
from pmdecide.model.audit.audited import Audited
from pmdecide.stats.weights import systematic_rows
from pmdecide.streams import stream
from pmdecide.target import Array, Indices

MIXTURE_ATTRIBUTE = "pmdecide_mixture_of"
# A Deterministic that the user left out of their draws is left out again if it is larger than this.
LARGE = 1000


def averaged_draws(
    sources: Sequence[xr.Dataset], probabilities: Array, rng: np.random.Generator
) -> tuple[Any, list[str]]:
    """The draws, no more of them than every model can supply its share of, and what they hold."""
    common = [name for name in sources[0] if all(name in draws for draws in sources)]
    aligned = {name: _aligned([draws[name] for draws in sources]) for name in common}
    shared = {name: arrays for name, arrays in aligned.items() if arrays}
    told = []
    if unlike := [str(name) for name in common if name not in shared]:
        told.append(f"Not averaged, since their labels differ between models: {', '.join(unlike)}.")
    if not shared:
        return None, told
    sizes = np.array([draws.sizes["chain"] * draws.sizes["draw"] for draws in sources])
    chains = sources[int(probabilities.argmax())].sizes["chain"]
    length = max(1, int(min(sizes.max(), (sizes / (probabilities + 1e-12)).min()) + 1e-6) // chains)
    chosen = allot(probabilities, chains * length, rng)
    variables = {}
    for name, arrays in shared.items():
        own = arrays[0].shape[2:]
        mixed = np.empty((len(chosen), *own), np.result_type(*(x.dtype for x in arrays)))
        for i in np.unique(chosen):
            rows = _evenly(sizes[i], int(np.sum(chosen == i)))
            mixed[chosen == i] = arrays[i].to_numpy().reshape(sizes[i], *own)[rows]
        coords = {dim: arrays[0][dim] for dim in arrays[0].dims[2:] if dim in arrays[0].coords}
        variables[name] = xr.DataArray(mixed.reshape(chains, length, *own), coords, arrays[0].dims)
    draws = xr.Dataset(variables, {"chain": np.arange(chains), "draw": np.arange(length)})
    told.append(f"A name means the same in every model: {', '.join(map(str, shared))}.")
    return as_container(draws, "models", {"model": chosen}), told


def _aligned(arrays: list[xr.DataArray]) -> list[xr.DataArray]:
    """One variable's draws with the first model's axes and labels, or nothing if they differ."""
    first, aligned = arrays[0], []
    for array in arrays:
        if set(array.dims) != set(first.dims) or first.dims[:2] != SAMPLE_DIMS:
            return []
        for dim in first.dims[2:]:
            ours, theirs = first.get_index(dim), array.get_index(dim)
            if not theirs.equals(ours):
                if len(ours) != len(theirs) or not theirs.is_unique or set(ours) != set(theirs):
                    return []
                array = array.isel({dim: theirs.get_indexer(ours)})
        aligned.append(array.transpose(*first.dims))
    return aligned


def allot(probabilities: Array, count: int, rng: np.random.Generator) -> Indices:
    """The component of each draw: in proportion up to rounding, and in random order."""
    edges = np.cumsum(probabilities) / np.sum(probabilities)
    return rng.permutation(systematic_rows(edges, count, rng))


def _evenly(available: int, count: int) -> Indices:
    """Spread over the available draws and in their order, which keeps autocorrelation in sight."""
    return np.arange(count) * available // max(count, 1)


def names_to_keep(full: Audited, idata: Any) -> list[str]:
    stored = () if idata is None else posterior(idata)
    values = full.constrain(full.start, deterministics=True)
    free = {rv.name for rv in full.model.free_RVs}
    return [n for n, x in values.items() if n in free or n in stored or x.size <= LARGE]


def mixture_values(
    fits: Sequence[Fit], chosen: Indices, names: Sequence[str], rng: np.random.Generator
) -> dict[str, Any]:
    """The named variables, from the fit that each draw was allotted to."""
    mixed: dict[str, Any] = {}
    reader_of = cache(lambda audited: audited.space.values_of(names))
    for i in np.unique(chosen):
        fit, rows = fits[i].resampled(rng), np.flatnonzero(chosen == i)
        taken = _evenly(len(pooled(fit.points)), len(rows))
        states = states_of(fit, taken, stream(rng.integers(2**63), "mixing"))
        for name, value in zip(names, reader_of(fit.audited)(states), strict=True):
            if name not in mixed:
                mixed[name] = np.empty((len(chosen), *value.shape[1:]), value.dtype)
            mixed[name][rows] = value
    return mixed


def as_container(draws: xr.Dataset, what: str, stats: Mapping[str, Any], idata: Any = None) -> Any:
    """`stats` say where each draw came from. The data are carried over from `idata`."""
    shape = tuple(draws.sizes[dim] for dim in SAMPLE_DIMS)
    draws = draws.assign_attrs({MIXTURE_ATTRIBUTE: what})
    coords = {dim: draws[dim].values for dim in SAMPLE_DIMS}
    columns = {name: (SAMPLE_DIMS, np.reshape(value, shape)) for name, value in stats.items()}
    groups = {"posterior": draws, "sample_stats": xr.Dataset(columns, coords)}
    for name in ("observed_data", "constant_data"):
        if (data := group(idata, name)) is not None:
            groups[name] = data.copy(deep=True)
    return container(groups)
