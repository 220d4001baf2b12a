"""What a fit says of the latent values: their pseudo-posterior, and how far they are shrunk.

The pseudo-posterior is the posterior with the hyperparameters fixed at their estimates. A raw
estimate has no pooling: it is the limit of the mode as the likelihood is raised to a high power.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, container
from pmdecide.empirical.estimates import Estimates
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.solution import Solution
from pmdecide.errors import ModelError
from pmdecide.inference.laplace import Laplace
from pmdecide.model.audit.audited import Audited
from pmdecide.model.conditioned import Elementwise, effects_of
from pmdecide.model.density import Density
from pmdecide.model.derived import fix, with_data_freed
from pmdecide.model.space import Space
from pmdecide.model.variables import Labels
from pmdecide.streams import fixed_stream
from pmdecide.target import Array

# The likelihood is raised to these powers, until the prior no longer matters.
POWERS = (1e2, 1e4, 1e6)


@dataclass(frozen=True)
class PseudoPosterior:
    model: Any
    draws: xr.Dataset
    notes: tuple[str, ...] = ()


def pseudo_posterior(
    estimates: Estimates, latent: Array, rng: np.random.Generator
) -> PseudoPosterior:
    """`latent` is shaped (chain, draw, size). On a boundary, what collapses does so exactly."""
    hyperparameters, (chains, length, size) = estimates.hyperparameters, latent.shape
    audited = hyperparameters.audited
    points = hyperparameters.points(estimates.optimum.hyper, latent.reshape(chains * length, size))
    values = audited.constrain(points, rng, deterministics=True)
    near, notes = hyperparameters.for_model(estimates.near), []
    if estimates.at_boundary.any():
        limits = hyperparameters.for_model(estimates.value)
        for model in _fixable(audited.model, limits, near):
            if exact := _on_boundary(model, audited.potentials, limits, values):
                return PseudoPosterior(exact[0], audited.labelled(exact[1], chains))
        values |= {n: np.where(np.isfinite(x), x, values[n]) for n, x in limits.items()}
        notes.append(
            "The model has no density on the boundary itself, so .model and the latent values in "
            ".idata are for a point just inside it, where the marginal likelihood is the same."
        )
    fixed = fix(audited.model, near, audited.potentials)
    return PseudoPosterior(fixed.model, audited.labelled(values, chains), (*notes,))


def _fixable(model: Any, limits: dict[str, Any], near: dict[str, Any]) -> Iterator[Any]:
    """The model, and then one in which the `pm.Data` on a boundary can collapse a prior."""
    yield model
    starts = {
        name: np.where(np.isfinite(limit), limit + np.sign(near[name] - limit) / 2, 1.0)
        for name, limit in limits.items()
        if model[name] in model.data_vars and (limit != near[name]).any()
    }
    if starts:
        yield with_data_freed(model, starts)


def _on_boundary(
    model: Any, potentials: dict[str, str], limits: dict[str, Any], near: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    if sum(np.count_nonzero(~np.isfinite(value)) for value in limits.values()) > 1:
        return None  # Their ratios would be lost.
    try:
        fixed = fix(model, limits, potentials)
    except ModelError:
        return None
    space = Space(fixed.model)
    free = fixed.free_values(near)
    points = space.unconstrain(free) if free else space.start
    if not np.isfinite(Density(space).log_density(points[:1])).all():
        return None
    names = [name for name in near if name not in limits]
    values = space.values_of(names)(points)
    count = max(map(len, near.values()))
    exact = {name: x[None] for name, x in limits.items()} | dict(zip(names, values, strict=True))
    return fixed.model, {n: np.broadcast_to(exact[n], (count, *exact[n].shape[1:])) for n in near}


def as_idata(audited: Audited, draws: xr.Dataset) -> Any:
    observed = audited.space.observed
    data = Labels.of(audited.space.model, observed).dataset(observed, {}).copy(deep=True)
    return container({"posterior": draws, **({"observed_data": data} if observed else {})})


def effect_names(hyperparameters: Hyperparameters, draws: xr.Dataset) -> list[str]:
    """The most telling first: a group effect comes before the standard normal that it scales."""
    model = hyperparameters.audited.space.model
    latent = [rv.name for rv in model.free_RVs if rv.name not in hyperparameters.names]
    size = {name: array[0, 0].size for name, array in draws.items()}
    scaled = {
        name: same
        for name, read in effects_of(model, latent).items()
        if name in draws and (same := [n for n in read if size[n] == size[name]])
    }
    behind = {name for same in scaled.values() for name in same}
    return sorted([*scaled, *latent], key=lambda name: (size[name] == 1, name in behind))


def effects(
    names: list[str],
    plug_in: xr.Dataset,
    uncertain: xr.Dataset,
    raw: xr.Dataset | None,
    hierarchical: xr.Dataset | None,
    level: float,
) -> dict[str, xr.Dataset]:
    tables = {}
    for name in names:
        shrunken = plug_in[name].mean(SAMPLE_DIMS, skipna=False)
        columns = {"raw": raw[name] if raw else np.nan * shrunken, "shrunken": shrunken}
        columns |= _spread(uncertain[name], level, "")
        if hierarchical is not None:
            columns["hierarchical"] = hierarchical[name].mean(SAMPLE_DIMS, skipna=False)
            columns |= _spread(hierarchical[name], level, "hierarchical_")
        tables[name] = xr.Dataset(columns)
    return tables


def _spread(draws: xr.DataArray, level: float, prefix: str) -> dict[str, xr.DataArray]:
    one = draws.isel(chain=0, draw=0, drop=True)
    rows = np.ascontiguousarray(draws.to_numpy().reshape(-1, one.size).T, dtype=float)
    numbers = rows.std(axis=1), *np.quantile(rows, [(1 - level) / 2, (1 + level) / 2], axis=1)
    pairs = zip(("sd", "lower", "upper"), numbers, strict=True)
    return {prefix + key: one.copy(data=values.reshape(one.shape)) for key, values in pairs}


def raw_estimates(
    hyperparameters: Hyperparameters, solution: Solution, uncertain: xr.Dataset
) -> xr.Dataset | None:
    """What each group's own data say: infinite if they are all on one side, NaN if it has none."""
    laplace, whole, hyper = solution.laplace, hyperparameters.conditioned, solution.inside.hyper
    if laplace is None or not isinstance(whole, Elementwise):
        return None
    held, pattern = hyperparameters.joint.ranges.constrain(hyper), laplace.solver.pattern
    last, means = laplace.at(hyper, solution.inside).gaussian, []
    for power in POWERS:
        unpooled = Laplace(whole.with_likelihood_power(power), pattern, tolerance=1e-8)
        if (last := unpooled.at(held, last).gaussian) is None:
            return None
        means.append(last.mean)
    assert last is not None
    normals = fixed_stream().standard_normal((8, len(last.mean)))
    normals[:, pattern.border] = 0
    latent = np.vstack([*means[-2:], last.points(normals)])
    audited = hyperparameters.audited
    arrays = audited.constrain(hyperparameters.points(hyper, latent), deterministics=True)
    values = audited.labelled(arrays, 1).isel(chain=0, drop=True).astype(float)
    before, raw = (values.isel(draw=i, drop=True) for i in (0, 1))
    scale = uncertain.isel(draw=slice(None, None, 16)).std(SAMPLE_DIMS)
    is_settled = values.isel(draw=slice(2, None)).std("draw") < 0.03 * scale
    runs_away = abs(raw - before) > 0.1 * scale
    limit = raw + (raw - before) / (POWERS[-1] / POWERS[-2] - 1)
    limit = limit.where(abs(limit) > 1e-5 * scale, 0.0)
    return limit.where(is_settled, (np.inf * (raw - before)).where(runs_away))
