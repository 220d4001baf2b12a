"""Variable selection with a spike-and-slab prior (Mitchell and Beauchamp 1988).

Each element gets an exact atom, and its written prior is the slab. The user's model has no
indicators: `submodels` derives the sub-models from it and averages over them.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from pmdecide.arguments import check_positive
from pmdecide.batches import serial_blas
from pmdecide.display.charts import Intervals
from pmdecide.display.content import Check, Content, Methods
from pmdecide.display.progress import progress
from pmdecide.errors import InputError, LimitError
from pmdecide.evidence.points import doubt_about, model_of, posterior_points
from pmdecide.hypotheses import spike_slab_display as display
from pmdecide.hypotheses.averaging import as_container, names_to_keep
from pmdecide.hypotheses.family import ModelFamily, Settings
from pmdecide.hypotheses.reversible_jump import SubmodelPosterior
from pmdecide.hypotheses.submodels import Averaged, Elements, Selection, average_submodels
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.model.specification import specification
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream

METHODS = ("auto", "enumerate", "search")
# The defaults of the two limits, which keep a call to minutes.
MAX_SUBMODELS, MAX_ATOMS = 2**12, 200


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SpikeAndSlab(Result):
    """Which elements differ from their spike, and the posterior averaged over sub-models.

    Attributes
    ----------
    inclusion, mcse
        The posterior probability that each element is not at its spike, and its Monte Carlo error.
    log_inclusion_bf10, log_inclusion_bf10_mcse, inclusion_bf10
        Each element's posterior odds of inclusion over its prior odds.
    top_models
        The most probable sub-models: what each includes, its probability and the error of that.
    idata
        Model-averaged draws, in which an excluded element is exactly at its spike.
    method
        ``"enumeration"``, ``"search"``, ``"one by one"`` if each sub-model had its own fit, or
        ``"sampled"`` if a sample of them had.
    """

    idata: Any
    method: str
    assumptions: tuple[str, ...]
    elements: Elements = field(repr=False)
    submodels: SubmodelPosterior = field(repr=False)
    log_prior_odds: Any = field(repr=False)

    @property
    def inclusion(self) -> xr.Dataset:
        return self.elements.dataset(self.submodels.probability)

    @property
    def mcse(self) -> xr.Dataset:
        return self.elements.dataset(self.submodels.mcse)

    @property
    def log_inclusion_bf10(self) -> xr.Dataset:
        return self.elements.dataset(self.submodels.log_odds - self.log_prior_odds)

    @property
    def log_inclusion_bf10_mcse(self) -> xr.Dataset:
        return self.elements.dataset(self.submodels.log_odds_mcse)

    @property
    def inclusion_bf10(self) -> xr.Dataset:
        with np.errstate(over="ignore"):
            return self.log_inclusion_bf10.map(np.exp)

    @property
    def top_models(self) -> pd.DataFrame:
        names, submodels = np.array(self.elements.names), self.submodels
        included = [tuple(names[row].tolist()) for row in submodels.models]
        columns = {"probability": submodels.model_probability, "mcse": submodels.model_mcse}
        return pd.DataFrame({"included": included, **columns})

    def summary(self) -> pd.DataFrame:
        submodels = self.submodels
        columns = {
            "inclusion": submodels.probability,
            "mcse": submodels.mcse,
            "prior_inclusion": expit(self.log_prior_odds),
            "log_inclusion_bf10": submodels.log_odds - self.log_prior_odds,
            "log_inclusion_bf10_mcse": submodels.log_odds_mcse,
        }
        return pd.DataFrame(columns, pd.Index(self.elements.names, name="element"))

    def content(self) -> Content:
        return display.selection_content(self)

    def chart(self) -> Intervals:
        return display.selection_chart(self)

    def datasets(self) -> dict[str, xr.Dataset]:
        names = ["inclusion", "mcse", "log_inclusion_bf10", "log_inclusion_bf10_mcse"]
        models = {
            "included": (("rank", "element"), self.submodels.models),
            "probability": ("rank", self.submodels.model_probability),
            "mcse": ("rank", self.submodels.model_mcse),
        }
        top = xr.Dataset(models, {"element": self.elements.names})
        return {name: getattr(self, name) for name in names} | {"top_models": top}


def spike_and_slab(
    idata: Any,
    var_names: str | Sequence[str],
    *,
    prior_inclusion: Any = 0.5,
    spike: Any = 0,
    method: str = "auto",
    target_mcse: float = 0.005,
    potentials: Mapping[str, str] | None = None,
    model: Any = None,
    max_submodels: int = MAX_SUBMODELS,
    max_atoms: int = MAX_ATOMS,
    executor: Executor | None = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> SpikeAndSlab:
    """Give each element of some variables an atom, and average over the sub-models.

    Parameters
    ----------
    idata
        Posterior draws of the ordinary, continuous model. Its priors are the slabs.
    var_names
        Free variables, or elements such as ``"beta[age]"``.
    prior_inclusion
        The prior probability that an element is not at its spike: a number, or one for each
        element by variable and label, as in ``{"beta": {"age": 0.9, "dose": 0.2}}``.
        ``scipy.stats.beta(a, b)`` gives a beta-binomial prior, as does ``"beta-binomial"``, with
        a = b = 1.
    spike
        The value of an excluded element: a number, or one for each element.
    method
        ``"enumerate"`` weighs every sub-model, and ``"search"`` samples them. ``"auto"`` enumerates
        while that is affordable.
    target_mcse
        The Monte Carlo error of each inclusion probability to work towards.
    max_submodels, max_atoms
        The most sub-models to enumerate, and the most elements to search.
    executor
        A `concurrent.futures.Executor` to spread the work over. It does not change the result.
    potentials, model, random_seed, progressbar, backend
        As in `marginal_likelihood`.

    Returns
    -------
    SpikeAndSlab

    Raises
    ------
    LimitError
        If there are more sub-models or elements than the limits allow.
    ModelError
        If a slab is improper, or a variable is a Deterministic.
    ConvergenceError
        If the chains do not move freely between sub-models, and there are too many to fit each.
    """
    check_positive(max_submodels=max_submodels, max_atoms=max_atoms)
    if method not in METHODS:
        raise InputError(f"method is {method!r}. Use one of {METHODS}.")
    settings = Settings(potentials, backend, target_mcse)
    seed = resolve_seed(random_seed)
    rng = stream(seed, "spike and slab")
    with progress("Spike and slab", progressbar) as advance, serial_blas():
        advance("checking the model and its draws", 0.0)
        full = settings.audit(model_of(idata, model))
        elements = Elements.read(full, var_names, spike)
        _check_limits(elements.count, method, max_submodels, max_atoms)
        prior, stated_prior = elements.prior(prior_inclusion)
        family = ModelFamily(full, posterior_points(full, idata), settings, doubt_about(idata))
        selection = Selection(family, elements, prior, names_to_keep(full, idata))
        found = average_submodels(selection, method, max_submodels, rng, advance, executor)
        draws = full.labelled(found.values, CHAINS_RETURNED)
    slab = (
        "Each spike replaces the prior of its element, and the written prior is the slab. Every "
        "other prior stays as it is written."
    )
    return SpikeAndSlab(
        idata=as_container(draws, "sub-models", {"included": found.included.sum(1)}, idata),
        method=found.method,
        assumptions=(slab, stated_prior, *full.notes),
        elements=elements,
        submodels=found.submodels,
        log_prior_odds=prior.log_odds,
        methods=Methods(_estimator(found.method), specification(full.bambi or full.model)),
        checks=_checks(found, elements.names, target_mcse),
        random_seed=seed,
    )


def _estimator(method: str) -> str:
    how = "Sub-models were weighed by reversible jump (Green 1995)."
    if method in ("one by one", "sampled"):
        how = "Sub-models were fitted one by one, with bridge sampling (Meng and Wong 1996)."
    return f"The tested elements have spike-and-slab priors (Mitchell and Beauchamp 1988). {how}"


def _check_limits(count: int, method: str, max_submodels: int, max_atoms: int) -> None:
    if count > max_atoms:
        raise LimitError(
            f"var_names has {count:,} elements, which make 2^{count} sub-models, and max_atoms is "
            f"{max_atoms:,}. Name fewer elements, or raise max_atoms: the time grows with at least "
            "the cube of their number."
        )
    if method == "enumerate" and 2**count > max_submodels:
        raise LimitError(
            f"{count} elements make 2^{count} sub-models, and max_submodels is {max_submodels:,}. "
            "Use method='search', or raise max_submodels."
        )


def _checks(found: Averaged, names: list[str], target_mcse: float) -> tuple[Check, ...]:
    worst, count = float(found.submodels.mcse.max()), len(names)
    size = f"{2**count:,}" if count < 20 else f"2^{count}"
    covered = {
        "one by one": f"each of the {size} was sampled and integrated",
        "sampled": f"they have separate modes, so a sample of the {size} was fitted one by one",
        "enumeration": f"all {size} were weighed, and chains agree about every element",
        "search": f"{size} were searched, and chains agree about every element",
    }
    checks = [
        Check(
            "Precision", worst <= target_mcse, f"largest error {worst:.2g}, target {target_mcse:g}"
        ),
        Check("Sub-models", True, covered[found.method]),
        *(replace(c, name="Modes, full model") for c in found.checks if c.name == "Modes"),
    ]
    if lost := [
        name for name, x in zip(names, found.submodels.log_odds, strict=True) if np.isnan(x)
    ]:
        detail = f"too extreme to estimate for {display.some_of(lost)}; test each with bayes_factor"
        checks.append(Check("Inclusion Bayes factors", False, detail))
    return tuple(checks)
