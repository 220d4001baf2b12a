"""Bayesian model averaging: the posterior probabilities of models, and draws from their mixture.

Draws are allotted to the models by systematic resampling, so each has its share up to rounding.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_softmax

from pmdecide.display.charts import Intervals
from pmdecide.display.content import Content, Methods, Specification
from pmdecide.draws import SAMPLE_DIMS, container, group, posterior
from pmdecide.errors import InputError
from pmdecide.evidence.marginal import MarginalLikelihood, check_same_data
from pmdecide.hypotheses import averaging_display as display
from pmdecide.hypotheses.family import Fit, pooled, reader
from pmdecide.hypotheses.regions import RegionFit
from pmdecide.inference.weights import systematic_rows
from pmdecide.model.audit.audited import Audited
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream
from pmdecide.target import Array, Indices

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
        What the probabilities were made from.
    idata
        Model-averaged draws of the variables that all models share, or None if they share none.
        `sample_stats["model"]` is the position of the model that each draw came from.
    """

    log_probability: xr.DataArray
    prior: xr.DataArray
    log_marginal_likelihood: xr.DataArray
    log_marginal_likelihood_mcse: xr.DataArray
    idata: Any
    assumptions: tuple[str, ...]

    @property
    def probability(self) -> xr.DataArray:
        return self.log_probability.copy(data=np.exp(self.log_probability.values))

    @property
    def mcse(self) -> xr.DataArray:
        errors = probability_errors(
            self.probability.values, self.log_marginal_likelihood_mcse.values
        )
        return self.log_probability.copy(data=errors)

    def content(self) -> Content:
        return display.probabilities_content(self)

    def chart(self) -> Intervals:
        return display.probabilities_chart(self)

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


def model_probabilities(
    models: Mapping[Any, MarginalLikelihood], *, prior: Any = None, random_seed: RandomSeed = None
) -> ModelProbabilities:
    """Turn the marginal likelihoods of several models into their posterior probabilities.

    Parameters
    ----------
    models
        For each model's name, its result from `marginal_likelihood`.
    prior
        For each name, its prior probability or any weight in proportion. By default all are equal.
    random_seed
        The same seed gives the same averaged draws.

    Returns
    -------
    ModelProbabilities

    Raises
    ------
    InputError
        If the models were fitted to different observed data.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise InputError(
            "model_probabilities needs a dict of two or more models, from each name to the result "
            "of marginal_likelihood."
        )
    for name, result in models.items():
        if not isinstance(result, MarginalLikelihood):
            raise InputError(
                f"The model {name!r} is a {type(result).__name__}. Pass the result of "
                "marginal_likelihood(idata, model=...), which carries its error and its data."
            )
    check_same_data(models)
    seed, weights = resolve_seed(random_seed), _prior_weights(list(models), prior)
    index = pd.Index(list(models), name="model", tupleize_cols=False)

    def by_model(values: Any) -> xr.DataArray:
        return xr.DataArray(np.array(values, dtype=float), coords=[index])

    evidence = [result.log_marginal_likelihood for result in models.values()]
    log_probability = log_softmax(evidence + np.log(weights))
    idata, told = _averaged(models, np.exp(log_probability), stream(seed, "averaging"))
    notes = [f"{name}: {note}" for name, result in models.items() for note in result.assumptions]
    checks = [
        replace(c, name=f"{c.name}, {n}") for n, result in models.items() for c in result.checks
    ]
    return ModelProbabilities(
        log_probability=by_model(log_probability),
        prior=by_model(weights),
        log_marginal_likelihood=by_model(evidence),
        log_marginal_likelihood_mcse=by_model([result.mcse for result in models.values()]),
        idata=idata,
        assumptions=("One of these models is true.", *told, *notes),
        checks=tuple(checks),
        methods=_methods(models),
        random_seed=seed,
    )


def _methods(models: Mapping[Any, MarginalLikelihood]) -> Methods:
    """Each line of a specification is headed by the name of its model."""
    written = {name: one.methods.model for name, one in models.items() if one.methods}

    def lines(role: str) -> tuple[str, ...]:
        return tuple(f"{n}: {line}" for n, own in written.items() for line in getattr(own, role))

    count = max(one.observed.count for one in models.values())
    return Methods(
        "Each model's posterior probability is in proportion to its prior probability times its "
        "marginal likelihood (Kass and Raftery 1995), which was estimated by bridge sampling (Meng "
        "and Wong 1996) unless it could be summed exactly.",
        Specification(lines("likelihood"), lines("priors"), lines("definitions"), count),
    )


def _prior_weights(names: list[Hashable], prior: Any) -> Array:
    if prior is None:
        return np.full(len(names), 1 / len(names))
    prior = prior.to_series() if isinstance(prior, xr.DataArray) and prior.ndim == 1 else prior
    if not isinstance(prior, Mapping | pd.Series) or set(prior.keys()) != set(names):
        raise InputError(f"prior is {prior!r}. Pass a dict with a weight for each of {names}.")
    for name in names:
        if not isinstance(prior[name], Real) or not 0 < prior[name] < np.inf:
            raise InputError(
                f"The prior of {name!r} is {prior[name]!r}. Pass a finite number above 0, or leave "
                "the model out."
            )
    weights = np.array([prior[name] for name in names], dtype=float)
    return weights / weights.sum()


def _averaged(
    models: Mapping[Any, MarginalLikelihood], probabilities: Array, rng: np.random.Generator
) -> tuple[Any, list[str]]:
    """The draws, no more of them than every model can supply its share of, and what they hold."""
    if any(result.idata is None for result in models.values()):
        return None, []
    sources = [posterior(result.idata) for result in models.values()]
    common = [name for name in sources[0] if all(name in draws for draws in sources)]
    aligned = {name: _aligned([draws[name] for draws in sources]) for name in common}
    shared = {name: arrays for name, arrays in aligned.items() if arrays}
    told = []
    if unlike := [str(name) for name in common if name not in shared]:
        told.append(f"Not averaged, since their labels differ between models: {', '.join(unlike)}.")
    if not shared:
        return None, told
    sizes = np.array([draws.sizes["chain"] * draws.sizes["draw"] for draws in sources])
    chains = sources[probabilities.argmax()].sizes["chain"]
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
