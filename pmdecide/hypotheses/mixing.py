"""Draws from a mixture of posteriors, in a container that ArviZ and `decide` take."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, container, group, posterior
from pmdecide.hypotheses.comparison import Comparison
from pmdecide.hypotheses.regions import Region
from pmdecide.hypotheses.sides import Side, reader
from pmdecide.inference.weights import systematic_rows
from pmdecide.model.audited import Audited
from pmdecide.numerics.target import Array, Indices
from pmdecide.streams import stream

MIXTURE_ATTRIBUTE = "pmdecide_mixture_of"
# A Deterministic that the user left out of their draws is left out again if it is larger than this.
LARGE = 1000
FEWEST_DRAWS = 4000


def allot(probabilities: Array, count: int, rng: np.random.Generator) -> Indices:
    """The component of each draw: in proportion up to rounding, and in random order."""
    edges = np.cumsum(probabilities) / np.sum(probabilities)
    return rng.permutation(systematic_rows(edges, count, rng))


def evenly(available: int, count: int) -> Indices:
    """Spread over the available draws and in their order, which keeps autocorrelation in sight."""
    return np.arange(count) * available // max(count, 1)


def names_to_keep(full: Audited, idata: Any) -> list[str]:
    stored = () if idata is None else posterior(idata)
    values = full.constrain(full.start, deterministics=True)
    free = {rv.name for rv in full.model.free_RVs}
    return [n for n, x in values.items() if n in free or n in stored or x.size <= LARGE]


def mixture_values(
    sides: Sequence[Side],
    regions: Sequence[Region | None],
    chosen: Indices,
    names: Sequence[str],
    rng: np.random.Generator,
) -> dict[str, Any]:
    """The named variables, from the side that each draw was allotted to."""
    mixed: dict[str, Any] = {}
    reader_of = cache(partial(reader, names=names))
    for i in np.unique(chosen):
        side, region, rows = sides[i], regions[i], np.flatnonzero(chosen == i)
        flat = side.points.reshape(side.points.shape[0] * side.points.shape[1], -1)
        points, read = flat[evenly(len(flat), len(rows))], reader_of(side.audited)
        while len(rows):
            # One seed gives the region and the values the same draws of any discrete variables.
            seed = rng.integers(2**63)
            kept = np.ones(len(rows), bool)
            if region is not None and region.is_random:
                kept = region.holds(points, stream(seed, "mixing"))
            for name, value in read(points, stream(seed, "mixing"), False).items():
                if name not in mixed:
                    mixed[name] = np.empty((len(chosen), *value.shape[1:]), value.dtype)
                mixed[name][rows[kept]] = value[kept]
            rows, points = rows[~kept], points[~kept]
    return mixed


def shape_for(points: Array) -> tuple[int, int]:
    """As many chains as the user's draws have, and enough draws to hold the mixture's weights."""
    chains = points.shape[0] if points.shape[1] > 1 else 4
    return chains, max(points.shape[1], -(-FEWEST_DRAWS // chains))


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


def mixture_of(
    comparison: Comparison,
    null_share: float,
    shape: tuple[int, int],
    idata: Any,
    rng: np.random.Generator,
) -> Any:
    """Draws from both sides of a test, with the variables of the user's draws."""
    full = comparison.full
    chosen = allot(np.array([null_share, 1 - null_share]), shape[0] * shape[1], rng)
    names = names_to_keep(full, idata)
    values = mixture_values(comparison.sides, comparison.regions, chosen, names, rng)
    return as_container(
        full.labelled(values, shape[0]), "hypotheses", {"hypothesis": chosen}, idata
    )
