"""What could be learnt, as columns of numbers with a row for each draw."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.losses.base import quantity
from pmdecide.decisions.mistakes import check_arguments, explained
from pmdecide.decisions.predict import Outcomes, Predict
from pmdecide.decisions.sample import Sample
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import InputError, LimitError
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream, stream

SIMULATED_ROWS = 24_000
MOST_SIMULATIONS = 6
MOST_COMPONENTS = 8

Experiment = Callable[[xr.Dataset, Any, np.random.Generator], Any]


def _arrays(found: Any, draws: xr.Dataset, what: str) -> list[Array]:
    """Each part of what a function returned, shaped (chain, draw, ...)."""
    if isinstance(found, Mapping | list | tuple):
        parts = found.values() if isinstance(found, Mapping) else found
        return [array for part in parts for array in _arrays(part, draws, what)]
    shape = tuple(draws.sizes[dim] for dim in SAMPLE_DIMS)
    if isinstance(found, xr.DataArray) and set(SAMPLE_DIMS) <= set(found.dims):
        found = found.transpose(*SAMPLE_DIMS, ...)
    values = np.asarray(found)
    if values.shape[:2] != shape and values.shape[:1] == (shape[0] * shape[1],):
        values = values.reshape(shape + values.shape[1:])
    if (
        values.shape[:2] != shape
        or values.dtype.kind not in "biuf"
        or not np.isfinite(values).all()
    ):
        raise InputError(
            f"{what} has shape {values.shape} and type {values.dtype}, or is not finite. It must "
            f"be finite numbers for each chain and draw, shaped {shape} or with more dimensions."
        )
    return [values.astype(float)]


def _gathered(draws: xr.Dataset, function: Callable[[xr.Dataset], Any], what: str) -> list[Array]:
    """Each part for all the draws, shaped (sample, ...)."""
    sample = Sample(draws).read_by(function, drawwise=True, scan=False)
    blocks = [_arrays(function(block), block, what) for _, block in sample.blocks()]
    parts = (np.concatenate(part, axis=1) for part in zip(*blocks, strict=True))
    return [part.reshape(sample.size, *part.shape[2:]) for part in parts]


def _columns(parts: list[Array]) -> Array:
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def known_values(draws: xr.Dataset, sources: list[Any], what: str) -> Array:
    """The values of some variables, or of functions of the draws."""
    return _columns(_gathered(draws, lambda d: [quantity(d, s) for s in sources], what))


def as_experiment(experiment: Any, model: Any, backend: str | None) -> Experiment:
    if isinstance(experiment, Predict):
        outcomes = Outcomes(experiment, model, backend)
        return lambda d, size, rng: outcomes.predicted(d, int(rng.integers(2**31)), size)[0]
    if not callable(experiment):
        raise InputError(
            "experiment must be a dec.Predict, or a function experiment(draws, size, rng) that "
            "uses the NumPy generator to simulate the study's data, or a summary, for each draw."
        )
    check_arguments(experiment, "experiment", "draws", "size", "rng")

    def run(draws: xr.Dataset, size: Any, rng: np.random.Generator) -> Any:
        with explained("experiment", draws):
            return experiment(draws, size, rng)

    return run


def simulations(
    draws: xr.Dataset, experiment: Experiment, size: Any, seed: int, max_cells: float, most: int
) -> list[Array]:
    """Several runs of the experiment for every draw, with raw observations summarised."""
    what, count = (
        f"The experiment's result for size {size}",
        draws.sizes["chain"] * draws.sizes["draw"],
    )
    few, rng = draws.isel(draw=slice(2)).compute(), stream(seed, "experiment")
    shapes = [a.shape[2:] for a in _arrays(experiment(few, size, rng), few, what)]
    cells = count * sum(int(np.prod(shape)) for shape in shapes)
    if cells > max_cells:
        raise LimitError(
            f"{what} has {cells:.3g} values, and the limit is {max_cells:.3g}. Simulate a summary "
            "of the data, such as their mean or count, or raise max_cells."
        )
    runs = int(
        np.clip(min(SIMULATED_ROWS // count, max_cells / 4 // cells, most), 1, MOST_SIMULATIONS)
    )
    rng = stream(seed, "experiment")
    parts = zip(
        *(_gathered(draws, lambda d: experiment(d, size, rng), what) for _ in range(runs)),
        strict=True,
    )
    stacked = [np.concatenate(part) for part in parts]
    if size is not None and any(np.prod(shape) > 1 for shape in shapes):
        others = _shapes_at(experiment, few, 2 * size, shapes)
        stacked = [
            s for p, other in zip(stacked, others, strict=True) for s in _summaries(p, other)
        ]
    return np.split(_columns(stacked), runs)


def _shapes_at(experiment: Experiment, few: xr.Dataset, size: Any, own: list[Any]) -> list[Any]:
    try:
        return [a.shape[2:] for a in _arrays(experiment(few, size, fixed_stream()), few, "")]
    except (ValueError, IndexError):  # It may know only the sizes that were asked for.
        return own


def _summaries(values: Array, other_shape: tuple[int, ...]) -> list[Array]:
    """Along a dimension that grows with the size: the usual sufficient statistics, and patterns."""
    pairs = enumerate(zip(values.shape[1:], other_shape, strict=False), 1)
    axes = tuple(axis for axis, (ours, theirs) in pairs if ours != theirs and ours > 1)
    if not axes:
        return [values]
    mean = values.mean(axis=axes, keepdims=True)
    found = [mean]
    if (np.ptp(values) > 1) or (values != np.round(values)).any():
        found.append(values.std(axis=axes))
        if (values > 0).all():
            found += [np.log(values).mean(axis=axes), values.max(axis=axes)]
    return [*found, _patterns((values - mean).reshape(len(values), -1))]


def _patterns(rows: Array) -> Array:
    """The principal components that stand out from noise, such as a slope or a group contrast."""
    rows = (rows - rows.mean(axis=0)) / rows.std(axis=0).clip(min=1e-300)
    axes = fixed_stream().standard_normal((rows.shape[1], min(MOST_COMPONENTS, rows.shape[1])))
    for _ in range(4):
        axes = np.linalg.qr(rows.T @ (rows @ axes))[0]
    scores = rows @ axes
    variances, turn = np.linalg.eigh(scores.T @ scores / len(rows))
    noise = (1 + np.sqrt(rows.shape[1] / len(rows))) ** 2 * (1.15 + 1 / rows.shape[1])
    return scores @ turn[:, variances > (noise if rows.shape[1] > 4 else 1e-9)]
