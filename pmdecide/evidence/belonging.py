"""Refuse draws that are not posterior draws of the model as it now stands."""

from typing import Any

import numpy as np
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, group, in_sampling_order
from pmdecide.errors import DrawsError
from pmdecide.evidence.balance import imbalance
from pmdecide.model.audited import Audited
from pmdecide.model.variables import Values
from pmdecide.numerics.target import Array, affordable
from pmdecide.streams import fixed_stream

MAX_SURPRISE = 5.0
_COMPARED_DRAWS = 100, 400
_NUTS_STATS = {"tree_depth", "depth"}
# PyMC's other steps leave one of these, and the stored density is then out of date.
_OTHER_STEP_STATS = {"accept", "accepted", "p_jump", "nstep_in", "scaling"}
# A step moves the log density by about 1. An edit that moves it this much fails the balance test.
_STEP_SPREAD = 0.3
_REMEDY = "Restore the data and priors that were sampled, or sample the model again."


def check_sampled(audited: Audited, idata: Any, draws: xr.Dataset) -> None:
    """Refuse what the container itself shows to be unusable."""
    if draws.attrs.get("modeling_interface") == "bambi" and not audited.bambi:
        raise DrawsError(
            "These draws are from Bambi, which stores another intercept than its PyMC model has. "
            "Pass the Bambi model itself as model=."
        )
    made_by_pymc = draws.attrs.get("inference_library") == "pymc"
    unsampled = made_by_pymc and "sampling_time" not in draws.attrs and draws.sizes["chain"] == 1
    whole = group(idata, "observed_data") is not None
    if group(idata, "fit") is not None or (
        unsampled and whole and not group(idata, "sample_stats")
    ):
        raise DrawsError(
            "These draws come from a variational or Laplace approximation, or from the prior, and "
            "not from the posterior. Pass the result of pm.sample()."
        )


def check_belongs(
    audited: Audited, idata: Any, draws: xr.Dataset, values: Values, points: Array, doubt: str
) -> None:
    """By the sampler's stored log density where that is valid, and otherwise by a balance test.

    Draws that are in `doubt` are expected to miss a part, and only start further sampling.
    """
    changed = _changed_data(audited, idata)
    cause = f"The data {changed!r} have changed since sampling. " if changed else ""
    mismatch = _stored_density_mismatch(audited, idata, draws, values, points)
    if mismatch == 0:
        return
    if mismatch is not None:
        cause = cause or "A prior, the likelihood or the data have changed since sampling. "
        raise DrawsError(
            f"These are not draws of this model: its log density differs from the one that the "
            f"sampler stored, by about {mismatch:.2g}. {cause}{_REMEDY}"
        )
    if changed:
        raise DrawsError(f"These are not draws of this model. {cause}{_REMEDY}")
    if points.shape[1] < 16 or not points.size:
        return
    worst = imbalance(audited.target, points)
    if worst.surprise > (limit := MAX_SURPRISE * (3 if doubt else 1)):
        raise DrawsError(
            f"These are not posterior draws of this model: those of "
            f"{audited.layout.name_of(worst.coordinate)!r} are out of balance with its density by "
            f"{worst.surprise:.0f} standard errors (limit {limit:.0f}). They may be prior, "
            f"variational or unconverged draws, or the model has changed. {_REMEDY}"
        )


def _changed_data(audited: Audited, idata: Any) -> str | None:
    """Values are compared sorted, since their labels may have been reordered."""
    stored: list[Any] = [group(idata, name) or {} for name in ("observed_data", "constant_data")]
    for name, now in audited.space.data.items():
        for then in (np.ravel(data[name]) for data in stored if name in data):
            if then.size != now.size or not np.allclose(
                np.sort(then).astype(float), np.sort(now, axis=None), 1e-6, 1e-30, equal_nan=True
            ):
                return name
    return None


def _stored_density(audited: Audited, idata: Any, draws: xr.Dataset) -> Any:
    stats = group(idata, "sample_stats")
    if stats is None or "draw" not in stats.dims:
        return None
    if audited.discrete or audited.left_out or not audited.layout.size:
        return None
    name = next((name for name in ("lp", "logp") if name in stats), None)
    if not name or not _NUTS_STATS & {*stats} or _OTHER_STEP_STATS & {*stats}:
        return None
    stored = in_sampling_order(stats[[name]])[name]
    shared = [dim for dim in SAMPLE_DIMS if dim in draws.indexes and dim in stored.indexes]
    if stored.ndim != 2 or not all(stored.indexes[dim].is_unique for dim in shared):
        return None
    stored = stored.reindex({dim: draws.indexes[dim] for dim in shared})
    usable = stored.shape == tuple(draws.sizes[dim] for dim in SAMPLE_DIMS)
    return stored.to_numpy().ravel() if usable and np.isfinite(stored).all() else None


def _stored_density_mismatch(
    audited: Audited, idata: Any, draws: xr.Dataset, values: Values, points: Array
) -> float | None:
    """The typical difference beyond a constant and rounding, or None if there is no telling."""
    if (stored := _stored_density(audited, idata, draws)) is None:
        return None
    rows = slice(None, None, -(-len(stored) // affordable(audited.periodic, *_COMPARED_DRAWS)))
    stored, values = stored[rows], {name: value[rows] for name, value in values.items()}
    ours = audited.periodic.log_density(points.reshape(-1, points.shape[2])[rows])
    if not np.isfinite(ours).all() or not ours.std() or not stored.std():
        return None
    # Draws that were renumbered no longer line up with their statistics.
    if abs(correlation := np.corrcoef(ours, stored)[0, 1]) < 0.5:
        return None
    # NumPyro stores the potential energy, which is minus the log density.
    mismatch = _spread(ours - np.sign(correlation) * stored)
    single = any(_is_single(draws[name].to_numpy()) for name in values if name in draws)
    precision, rng = (1e-7 if single else 1e-14), fixed_stream()
    jittered = {n: x * (1 + precision * rng.standard_normal(x.shape)) for n, x in values.items()}
    noise = _spread(audited.periodic.log_density(audited.unconstrain(jittered)) - ours)
    rounding = np.abs(stored).max() * (1e-6 if single or _is_single(stored) else 1e-10)
    if mismatch <= 10 * noise + rounding + 1e-8:
        return 0.0
    return None if _is_out_of_date(ours + audited.log_exact_mass - stored) else mismatch


def _is_out_of_date(differences: Array) -> bool:
    """If another step follows NUTS, the stored density is another draw's: as high on average."""
    spread = differences.std()
    is_level = abs(differences.mean()) < MAX_SURPRISE * spread / np.sqrt(len(differences))
    return bool(is_level and spread > _STEP_SPREAD)


def _is_single(values: Any) -> bool:
    """By value, since single precision may have been cast back to double."""
    with np.errstate(over="ignore"):
        return bool(np.all(values == values.astype(np.float32)))


def _spread(differences: Array) -> float:
    differences = np.nan_to_num(differences)
    return float(np.median(np.abs(differences - np.median(differences))))
