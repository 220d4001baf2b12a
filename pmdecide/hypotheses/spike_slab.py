"""Variable selection: an atom on each of many elements, with the written prior as the slab."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

from pmdecide.arguments import check_positive
from pmdecide.display.charts import Intervals, Mark, Series
from pmdecide.display.content import Cell, Check, Content, Estimate, Table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError, LimitError
from pmdecide.evidence.points import doubt_about, model_of, posterior_points
from pmdecide.hypotheses import mixing, wording
from pmdecide.hypotheses.inclusion import Elements
from pmdecide.hypotheses.jumps.survey import Survey
from pmdecide.hypotheses.selection import Averaged, Selection
from pmdecide.hypotheses.sides import Settings
from pmdecide.hypotheses.submodels import averaged
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.numerics.batches import serial_blas
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream
from pmdecide.wording import listed

METHODS = ("auto", "enumerate", "search")
MAX_SUBMODELS = 2**12
MAX_ATOMS = 200
SHOWN_MODELS, SHOWN_NAMES = 5, 6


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
        ``"enumeration"``, ``"search"``, or ``"one by one"`` if each sub-model had its own fit.
    """

    idata: Any
    method: str
    assumptions: tuple[str, ...]
    elements: Elements = field(repr=False)
    survey: Survey = field(repr=False)
    log_prior_odds: Any = field(repr=False)

    @property
    def inclusion(self) -> xr.Dataset:
        return self.elements.dataset(self.survey.probability)

    @property
    def mcse(self) -> xr.Dataset:
        return self.elements.dataset(self.survey.mcse)

    @property
    def log_inclusion_bf10(self) -> xr.Dataset:
        return self.elements.dataset(self.survey.log_odds - self.log_prior_odds)

    @property
    def log_inclusion_bf10_mcse(self) -> xr.Dataset:
        return self.elements.dataset(self.survey.log_odds_mcse)

    @property
    def inclusion_bf10(self) -> xr.Dataset:
        with np.errstate(over="ignore"):
            return self.log_inclusion_bf10.map(np.exp)

    @property
    def top_models(self) -> pd.DataFrame:
        names, survey = np.array(self.elements.names), self.survey
        included = [tuple(names[row].tolist()) for row in survey.models]
        columns = {"probability": survey.model_probability, "mcse": survey.model_mcse}
        return pd.DataFrame({"included": included, **columns})

    def summary(self) -> pd.DataFrame:
        survey = self.survey
        columns = {
            "inclusion": survey.probability,
            "mcse": survey.mcse,
            "prior_inclusion": expit(self.log_prior_odds),
            "log_inclusion_bf10": survey.log_odds - self.log_prior_odds,
            "log_inclusion_bf10_mcse": survey.log_odds_mcse,
        }
        return pd.DataFrame(columns, pd.Index(self.elements.names, name="element"))

    def _ranked(self) -> pd.DataFrame:
        return self.summary().sort_values(["inclusion", "log_inclusion_bf10"], ascending=False)

    def _conclusion(self) -> str:
        table = self._ranked()
        is_tied = (table["inclusion"] - 0.5).abs() <= wording.TIE * table["mcse"]
        kept = list(table.index[(table["inclusion"] > 0.5) & ~is_tied])
        verb = "is" if len(kept) < 2 else "are"
        start = f"{len(kept) or 'None'} of {len(table)} elements {verb} more probably in than out"
        told = f"{start}: {_some(kept)}." if kept else f"{start}."
        ties = list(table.index[is_tied])
        return f"{told} Too close to call: {_some(ties)}." if ties else told

    def content(self) -> Content:
        elements: list[list[Cell]] = [
            [name, Estimate(chance, error), prior, wording.factor(log_bf10, log_error)]
            for name, chance, error, prior, log_bf10, log_error in self._ranked().itertuples()
        ]
        models: list[list[Cell]] = [
            [Estimate(chance, error), len(names), _brief(names)]
            for _, names, chance, error in self.top_models.head(SHOWN_MODELS).itertuples()
        ]
        return Content(
            title="Spike and slab",
            conclusion=self._conclusion(),
            tables=[
                Table(["Element", "P(included)", "Prior", "Inclusion BF10"], elements),
                Table(["Probability", "Size", "Includes"], models, "Most probable sub-models"),
            ],
            assumptions=self.assumptions,
            checks=self.checks,
            would_change=["A wider slab, or a lower prior_inclusion, favours smaller sub-models."],
        )

    def chart(self) -> Intervals:
        table = self._ranked()
        prior = table["prior_inclusion"].to_numpy()
        series = [wording.posterior_series(table["inclusion"], table["mcse"])]
        is_common = np.ptp(prior) < 1e-12
        return Intervals(
            list(table.index),
            series if is_common else [*series, Series("Prior", prior)],
            "Probability of inclusion",
            "Spike and slab",
            marks=[Mark("Prior", prior[0])] * bool(is_common),
            linked=not is_common,
        )

    def datasets(self) -> dict[str, xr.Dataset]:
        names = ["inclusion", "mcse", "log_inclusion_bf10", "log_inclusion_bf10_mcse"]
        models = {
            "included": (("rank", "element"), self.survey.models),
            "probability": ("rank", self.survey.model_probability),
            "mcse": ("rank", self.survey.model_mcse),
        }
        top = xr.Dataset(models, {"element": self.elements.names})
        return {name: getattr(self, name) for name in names} | {"top_models": top}


def _some(names: Sequence[str]) -> str:
    return listed(names, SHOWN_NAMES, str)


def _brief(names: Sequence[str]) -> str:
    """The elements of one variable need only their labels."""
    stems = {name.partition("[")[0] for name in names}
    if len(stems) == 1 and all(name.endswith("]") and ", " not in name for name in names):
        return f"{stems.pop()}[{', '.join(name.partition('[')[2][:-1] for name in names)}]"
    return ", ".join(names) or "nothing"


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
        points, names = posterior_points(full, idata), mixing.names_to_keep(full, idata)
        selection = Selection(full, points, elements, prior, settings, names, doubt_about(idata))
        found = averaged(selection, method, max_submodels, rng, advance, executor)
        draws = full.labelled(found.values, CHAINS_RETURNED)
    slab = (
        "Each spike replaces the prior of its element, and the written prior is the slab. Every "
        "other prior stays as it is written."
    )
    return SpikeAndSlab(
        idata=mixing.as_container(draws, "sub-models", {"included": found.included.sum(1)}, idata),
        method=found.method,
        assumptions=(slab, stated_prior, *full.notes),
        elements=elements,
        survey=found.survey,
        log_prior_odds=prior.log_odds,
        checks=_checks(found, elements.names, target_mcse),
        random_seed=seed,
    )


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
    worst, count = float(found.survey.mcse.max()), len(names)
    size = f"{2**count:,}" if count < 20 else f"2^{count}"
    covered = {
        "one by one": f"each of the {size} was sampled and integrated",
        "enumeration": f"all {size} were weighed, and chains agree about every element",
        "search": f"{size} were searched, and chains agree about every element",
    }
    checks = [
        Check(
            "Precision", worst <= target_mcse, f"largest error {worst:.2g}, target {target_mcse:g}"
        ),
        Check("Sub-models", True, covered[found.method]),
    ]
    if lost := [name for name, x in zip(names, found.survey.log_odds, strict=True) if np.isnan(x)]:
        detail = f"too extreme to estimate for {_some(lost)}; test each with bayes_factor"
        checks.append(Check("Inclusion Bayes factors", False, detail))
    return tuple(checks)
