"""Posterior probabilities of several models, and draws averaged over them."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import log_softmax

from pmdecide.display.charts import Intervals, Series
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.draws import SAMPLE_DIMS, posterior
from pmdecide.errors import InputError
from pmdecide.evidence.marginal import MarginalLikelihood, check_same_data
from pmdecide.hypotheses import mixing, wording
from pmdecide.numerics.target import Array
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream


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

    def _ranked(self) -> pd.DataFrame:
        return self.summary().sort_values("log_probability", ascending=False, kind="stable")

    def content(self) -> Content:
        table = self._ranked()
        best, rows, tied = table.iloc[0], list[list[Cell]](), []
        for position, (name, own) in enumerate(table.iterrows()):
            error = np.hypot(own.log_marginal_likelihood_mcse, best.log_marginal_likelihood_mcse)
            log_bf = best.log_marginal_likelihood - own.log_marginal_likelihood
            if best.log_probability - own.log_probability <= wording.TIE * error:
                tied.append(str(name))
            evidence = Estimate(own.log_marginal_likelihood, own.log_marginal_likelihood_mcse)
            against = wording.factor(log_bf, error) if position else None
            rows.append(
                [str(name), Estimate(own.probability, own.mcse), own.prior, evidence, against]
            )
        verdict = f"{tied[0]} is the most probable model, at "
        if len(tied) > 1:
            verdict = f"Too close to call between {', '.join(tied[:-1])} and {tied[-1]}, at about "
        headings = ["Model", "Posterior", "Prior", "log evidence", "BF10 (H1: the first)"]
        return Content(
            title="Model probabilities",
            conclusion=[verdict, Estimate(best.probability, best.mcse), "."],
            tables=[Table(headings, rows)],
            assumptions=self.assumptions,
            checks=self.checks,
            would_change=["A model that is not on the list, or other widths for the priors."],
        )

    def chart(self) -> Intervals:
        table = self._ranked()
        series = [
            wording.posterior_series(table["probability"], table["mcse"]),
            Series("Prior", table["prior"].to_numpy()),
        ]
        labels = [str(name) for name in table.index]
        return Intervals(labels, series, "Probability", "Model probabilities", linked=True)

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
        random_seed=seed,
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
    chosen = mixing.allot(probabilities, chains * length, rng)
    variables = {}
    for name, arrays in shared.items():
        own = arrays[0].shape[2:]
        mixed = np.empty((len(chosen), *own), np.result_type(*(x.dtype for x in arrays)))
        for i in np.unique(chosen):
            rows = mixing.evenly(sizes[i], int(np.sum(chosen == i)))
            mixed[chosen == i] = arrays[i].to_numpy().reshape(sizes[i], *own)[rows]
        coords = {dim: arrays[0][dim] for dim in arrays[0].dims[2:] if dim in arrays[0].coords}
        variables[name] = xr.DataArray(mixed.reshape(chains, length, *own), coords, arrays[0].dims)
    draws = xr.Dataset(variables, {"chain": np.arange(chains), "draw": np.arange(length)})
    told.append(f"A name means the same in every model: {', '.join(map(str, shared))}.")
    return mixing.as_container(draws, "models", {"model": chosen}), told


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
