"""The model with its hyperparameters fixed, and labelled draws."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.draws import container
from pmdecide.empirical.estimates import Estimates
from pmdecide.errors import ModelError
from pmdecide.model.audited import Audited
from pmdecide.model.density import Density
from pmdecide.model.fixing import fix
from pmdecide.model.freeing import with_data_freed
from pmdecide.model.space import Space
from pmdecide.model.variables import Labels
from pmdecide.numerics.target import Array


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
    points = hyperparameters.points(estimates.peak.hyper, latent.reshape(chains * length, size))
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
