"""The latent values, raw and shrunken, with intervals that allow for the hyperparameters."""

import numpy as np
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.marginal.laplace import Laplace
from pmdecide.empirical.marginal.peak import off_boundary
from pmdecide.empirical.marginal.solution import Solution
from pmdecide.model.conditioned import Elementwise
from pmdecide.model.roles import effects_of
from pmdecide.streams import fixed_stream

# The likelihood is raised to these powers, until the prior no longer matters.
POWERS = (1e2, 1e4, 1e6)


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
    guide, whole = solution.guide, hyperparameters.conditioned
    if not isinstance(guide, Laplace) or not isinstance(whole, Elementwise):
        return None
    hyper = off_boundary(solution.surface, solution.peak)
    held, last, means = hyperparameters.ranges.inside(hyper), guide.gaussian(hyper), []
    for power in POWERS:
        unpooled = Laplace(whole.with_likelihood_power(power), guide.groups, converged=1e-8)
        unpooled.last = last
        if (found := unpooled.fit(held).gaussian) is None:
            return None
        last = found
        means.append(last.mean)
    normals = fixed_stream().standard_normal((8, len(last.mean)))
    normals[:, guide.groups.border] = 0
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
