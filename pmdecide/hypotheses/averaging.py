"""Bayesian model averaging: the posterior probabilities of models, and draws from their mixture.

Draws are allotted to the models by systematic resampling, so each has its share up to rounding.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit, logsumexp, softmax

from pmdecide.arguments import is_label, is_many
from pmdecide.display.charts import Intervals
from pmdecide.display.content import Content
from pmdecide.draws import SAMPLE_DIMS, container, group, posterior
from pmdecide.errors import InputError
from pmdecide.hypotheses import averaging_display, display
from pmdecide.hypotheses.family import Fit, pooled, reader
from pmdecide.hypotheses.regions import RegionFit
from pmdecide.inference.weights import systematic_rows
from pmdecide.model.audit.audited import Audited
from pmdecide.results import Result
from pmdecide.streams import stream
from pmdecide.target import Array, Indices
from pmdecide.wording import listed, plain

MIXTURE_ATTRIBUTE = "pmdecide_mixture_of"
# A Deterministic that the user left out of their draws is left out again if it is larger than this.
LARGE = 1000


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ModelProbabilities(Result):
    """How probable each of several models is, given that one of them is true.

    Attributes
    ----------
    probability, mcse, log_probability, prior
        DataArrays over ``"model"``. The log stays finite where the probability rounds to zero.
    log_marginal_likelihood, log_marginal_likelihood_mcse
        What the probabilities were made from. From Bayes factors, it is relative to `shared`.
    shared
        The name of the side that the Bayes factors share, or None.
    idata
        Model-averaged draws of the variables that all models share, or None if they share none.
        `sample_stats["model"]` is the position of the model that each draw came from.
    """

    log_probability: xr.DataArray
    prior: xr.DataArray
    log_marginal_likelihood: xr.DataArray
    idata: Any
    assumptions: tuple[str, ...]
    shared: Hashable = None
    # What each independent source of error adds to each log evidence, shaped (models, sources).
    errors: Array = field(repr=False)
    # Each model's further error, whose correlation with the others' is not known.
    loose_errors: Array = field(repr=False)

    @property
    def probability(self) -> xr.DataArray:
        return self.log_probability.copy(data=np.exp(self.log_probability.values))

    @property
    def mcse(self) -> xr.DataArray:
        chances = self.probability.values
        # The sum of the others keeps its digits where 1 - p would not.
        slopes = np.diag((1 - np.eye(len(chances))) @ chances) - chances * (
            1 - np.eye(len(chances))
        )
        return self.log_probability.copy(data=chances * self.error_of(slopes))

    @property
    def log_marginal_likelihood_mcse(self) -> xr.DataArray:
        return self.log_probability.copy(data=self.error_of(np.eye(len(self.errors))))

    def error_of(self, weights: Array) -> Any:
        """Of a weighted sum of the log evidences. Loose errors are taken to add up."""
        return np.linalg.norm(weights @ self.errors, axis=-1) + abs(weights) @ self.loose_errors

    def inclusion(self, models: Sequence[Hashable] | Hashable) -> pd.Series:
        """Some of the models against the rest, such as all those that have an effect.

        Parameters
        ----------
        models
            Their names.

        Returns
        -------
        pandas.Series
            Their ``probability`` and its ``mcse``, their ``prior``, and the inclusion Bayes factor:
            ``bf10``, ``log_bf10`` and ``log_bf10_mcse``.
        """
        names = self.prior.get_index("model").tolist()
        is_name = isinstance(models, tuple) and models in names
        given = list(map(plain, models)) if is_many(models) and not is_name else [models]
        if not given or not all(map(is_label, given)) or not {*given} < {*names}:
            raise InputError(f"models is {models!r}. Pass some but not all of {listed(names)}.")
        chosen = np.array([name in given for name in names])
        sides = [np.where(own, self.log_probability, -np.inf) for own in (chosen, ~chosen)]
        log_odds = logsumexp(sides[0]) - logsumexp(sides[1])
        error = self.error_of(softmax(sides[0]) - softmax(sides[1]))
        prior, rest = (self.prior.values[own].sum() for own in (chosen, ~chosen))
        log_bf10 = log_odds - np.log(prior / rest)
        numbers = {
            "probability": expit(log_odds),
            "mcse": display.probability(log_odds, error).mcse,
            "prior": prior,
            "bf10": display.exp(log_bf10),
            "log_bf10": log_bf10,
            "log_bf10_mcse": error,
        }
        return pd.Series(numbers, dtype=float)

    def content(self) -> Content:
        return averaging_display.probabilities_content(self)

    def chart(self) -> Intervals:
        return averaging_display.probabilities_chart(self)

    def summary(self) -> pd.DataFrame:
        return self.datasets()["model_probabilities"].to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        names = ["probability", "mcse", "log_probability", "prior", "log_marginal_likelihood"]
        names.append("log_marginal_likelihood_mcse")
        return {"model_probabilities": xr.Dataset({name: getattr(self, name) for name in names})}


def probability_errors(probabilities: Array, log_errors: Array) -> Array:
    """The errors of normalised weights, from independent errors in their logs."""
    others = 1 - np.eye(len(probabilities))
    own = (others @ probabilities * log_errors) ** 2
    return probabilities * np.sqrt(own + others @ (probabilities * log_errors) ** 2)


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
    reader_of = cache(partial(reader, names=names))
    for i in np.unique(chosen):
        fit, rows = fits[i].resampled(rng), np.flatnonzero(chosen == i)
        flat = pooled(fit.points)
        points, read = flat[_evenly(len(flat), len(rows))], reader_of(fit.audited)
        while len(rows):
            # One seed gives the region and the values the same draws of any discrete variables.
            seed = rng.integers(2**63)
            kept = np.ones(len(rows), bool)
            if isinstance(fit, RegionFit) and fit.region.is_random:
                kept = fit.region.holds(points, stream(seed, "mixing"))
            for name, value in read(points, stream(seed, "mixing"), False).items():
                if name not in mixed:
                    mixed[name] = np.empty((len(chosen), *value.shape[1:]), value.dtype)
                mixed[name][rows[kept]] = value[kept]
            rows, points = rows[~kept], points[~kept]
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
