"""Refuse draws that are not posterior draws of the model as it now stands.

The sampler's stored log density settles that where it is valid. Otherwise the density alone does,
by a test of Stein's identity: under the true posterior the gradient has mean zero, and its
covariance with the draws is minus the identity. Half of the draws suggest the move that breaks this
most. If the gradients of the other half leave any doubt, they test it by detailed balance, which
also holds where the density has walls or jumps: a Metropolis step is accepted as often as its
reverse.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, group, in_sampling_order
from pmdecide.errors import DrawsError
from pmdecide.model.audit.audited import Audited
from pmdecide.model.graph.compiled import compiled
from pmdecide.model.graph.function import overflows
from pmdecide.model.variables import Values
from pmdecide.stats.mcse import mean_error
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Target, affordable

# In standard errors. Several moves are tried, on estimated errors, and a false refusal is a fault.
MAX_Z = 5.0
# The fewest and the most. A costly density is compared at the fewest.
_COMPARED_DRAWS = 100, 400
_NUTS_STATS = {"tree_depth", "depth"}
# PyMC's other steps leave one of these, and the stored density is then out of date.
_OTHER_STEP_STATS = {"accept", "accepted", "p_jump", "nstep_in", "scaling"}
# A step moves the log density by about 1. An edit that moves it this much fails the balance test.
_STEP_SPREAD = 0.3
# PyMC works on plain numbers, such as sigma=2.5, in single precision. Log densities that differ by
# less than this, beyond a constant, have the same draws for any purpose.
_NEGLIGIBLE = 1e-4
_REMEDY = "Restore the data and priors that were sampled, or sample the model again."
# The draws in the balance test, by what the density costs, and the most numbers that they hold.
FEWEST_DRAWS, MAX_DRAWS, MAX_VALUES = 1000, 4000, 8_000_000
# Shears have a coefficient for each pair of coordinates, so larger models go without them.
MAX_SHEARED = 300
# A move changes the log density by about this much, and no coordinate by more standard deviations.
STEP = 0.7
# Gradients clear a move if it gains less than this many standard errors, and has no heavy tail.
CLEAR, MAX_KURTOSIS = 2.0, 30.0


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
        _refuse_overflow(audited, points)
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
    if worst.z_score > (limit := MAX_Z * (3 if doubt else 1)):
        _refuse_overflow(audited, points)
        raise DrawsError(
            f"These are not posterior draws of this model: those of "
            f"{audited.layout.name_of(worst.coordinate)!r} are out of balance with its density by "
            f"{worst.z_score:.0f} standard errors (limit {limit:.0f}). They may be prior, "
            f"variational or unconverged draws, or the model has changed. {_REMEDY}"
        )


def _refuse_overflow(audited: Audited, points: Array) -> None:
    """PyMC's samplers see the narrow integers that our density has widened.

    Its compiler rewrites some overflows away, and others move only a constant.
    """
    space, flat = audited.space, points.reshape(-1, points.shape[2])
    for name, term in space.log_terms.items():
        if not overflows(term):
            continue
        some = audited.in_space(flat[:: -(-len(flat) // _COMPARED_DRAWS[0])], fixed_stream())
        theirs = compiled(list(space.inputs.values()), [term.sum()], None, space.layout.size)
        (sampled,) = theirs(list(space.layout.split(some).values()), len(some))
        if not np.ptp(sampled - space.function([term.sum()])(some)[0]) < _NEGLIGIBLE:
            raise DrawsError(
                "These are not draws of this model: small whole numbers overflow in PyMC's "
                f"density of {name!r}, so it sampled another. Write the parameters with a decimal "
                "point, as in sigma=25.0, and sample again."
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
    if mismatch <= 10 * noise + rounding + _NEGLIGIBLE:
        return 0.0
    return None if _is_out_of_date(ours + audited.log_exact_mass - stored) else mismatch


def _is_out_of_date(differences: Array) -> bool:
    """If another step follows NUTS, the stored density is another draw's: as high on average."""
    spread = differences.std()
    is_level = abs(differences.mean()) < MAX_Z * spread / np.sqrt(len(differences))
    return bool(is_level and spread > _STEP_SPREAD)


def _is_single(values: Any) -> bool:
    """By value, since single precision may have been cast back to double."""
    with np.errstate(over="ignore"):
        return bool(np.all(values == values.astype(np.float32)))


def _spread(differences: Array) -> float:
    differences = np.nan_to_num(differences)
    return float(np.median(np.abs(differences - np.median(differences))))


@dataclass(frozen=True)
class Imbalance:
    """The worst move found: its size in standard errors, and the coordinate that it moves most."""

    z_score: float
    coordinate: int


def imbalance(target: Target, draws: Array) -> Imbalance:
    """From draws shaped (chain, draw, size)."""
    most = affordable(target, FEWEST_DRAWS, MAX_DRAWS)
    thinning = max(-(-draws[..., 0].size // most), -(-draws.size // MAX_VALUES))
    draws = draws[:, :: max(1, min(thinning, draws.shape[1] // 32))]
    chains, length, size = draws.shape
    flat = draws.reshape(-1, size)
    centre, scale = np.median(flat, axis=0), flat.std(axis=0) + 1e-300
    value, gradient = target.value_and_gradient(flat)
    unit, slope = (flat - centre) / scale, np.nan_to_num(gradient * scale, posinf=0, neginf=0)
    first = np.arange(len(flat)) % length < length // 2
    found = [Imbalance(0.0, 0)]
    for fit, held in ((first, ~first), (~first, first)):
        for shift, stretch in _moves(unit[fit], slope[fit]):
            if _is_clear(_gain(unit[held], slope[held], shift, stretch).reshape(chains, -1)):
                continue
            accepted = []
            for moved, log_jacobian in _both_ways(unit[held], shift, stretch):
                change = target.log_density(centre + scale * moved) + log_jacobian - value[held]
                accepted.append(np.exp(np.minimum(np.nan_to_num(change, nan=-np.inf), 0)))
            excess = (accepted[0] - accepted[1]).reshape(chains, -1)
            between = excess.mean(axis=1).std() / np.sqrt(max(chains - 1, 1))
            error = max(float(np.nan_to_num(mean_error(excess))), between, 1 / excess.size)
            reach = np.abs(shift) + np.abs(stretch).reshape(size, -1).sum(axis=1)
            found.append(Imbalance(excess.mean() / error, int(reach.argmax())))
    return max(found, key=lambda each: each.z_score)


def _gain(unit: Array, slope: Array, shift: Array, stretch: Array) -> Array:
    """What a move adds to the log density and its Jacobian, to first order. Its mean is zero."""
    if stretch.ndim == 1:
        return slope @ shift + (slope * unit + 1) @ stretch
    return np.sum(slope * (unit @ stretch.T), axis=1)


def _is_clear(gain: Array) -> bool:
    with np.errstate(all="ignore"):
        kurtosis = np.mean((gain - gain.mean()) ** 4) / gain.var() ** 2
        return bool(kurtosis < MAX_KURTOSIS and gain.mean() < CLEAR * mean_error(gain))


def _strongest(mean: Array, square: Array, count: int) -> Array:
    """A direction from the entries of a mean that stand out from its noise."""
    noise = np.sqrt(np.maximum(square - mean**2, 1e-12) / count)
    z = mean / noise
    least = min(np.sqrt(2 * np.log(z.size)), np.abs(z).max() / 2)
    return np.sign(z) * np.maximum(np.abs(z) - least, 0) / noise


def _moves(unit: Array, slope: Array) -> Iterator[tuple[Array, Array]]:
    """Shifts, and stretches that are either a diagonal or a matrix."""
    count, size = unit.shape
    shift = _strongest(slope.mean(axis=0), (slope**2).mean(axis=0), count)
    yield _step(shift, slope @ shift) * shift, np.zeros(size)
    spread = slope * unit + 1
    stretch = _strongest(spread.mean(axis=0), (spread**2).mean(axis=0), count)
    yield np.zeros(size), _step(2 * stretch, spread @ stretch) * stretch
    if 1 < size <= MAX_SHEARED:
        cross = 1 - np.eye(size)
        square = (slope**2).T @ unit**2 / count
        shear = _strongest(cross * (slope.T @ unit) / count, square, count)
        change = _gain(unit, slope, np.zeros(size), shear)
        yield np.zeros(size), _step(np.abs(shear).sum(axis=1), change) * shear


def _step(distance: Array, change: Array) -> float:
    return float(STEP / max(np.abs(distance).max(), np.sqrt(np.mean(change**2)), 1e-300))


def _both_ways(unit: Array, shift: Array, stretch: Array) -> Iterator[tuple[Array, float]]:
    """The points after the move and after its inverse, with the log Jacobian of each."""
    if stretch.ndim == 1:
        for sign in (1, -1):
            yield unit * np.exp(sign * stretch) + sign * shift, float(sign * stretch.sum())
    else:
        matrix = np.eye(len(stretch)) + stretch
        log_jacobian = float(np.linalg.slogdet(matrix)[1])
        yield unit @ matrix.T, log_jacobian
        yield np.linalg.solve(matrix, unit.T).T, -log_jacobian
