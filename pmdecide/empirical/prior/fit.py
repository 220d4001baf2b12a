"""Large-scale shrinkage, or empirical Bayes with the whole prior estimated, and its result.

It is what R's ashr and ebnm do, for any likelihood that a model gives element by element.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import whole_limit, whole_number
from pmdecide.caching import cached_property
from pmdecide.decisions.losses.selection import FalseDiscovery
from pmdecide.display.charts import Chart
from pmdecide.display.content import Check, Content, Methods
from pmdecide.display.progress import progress
from pmdecide.draws import container
from pmdecide.empirical.joint import MAX_VALUES
from pmdecide.empirical.prior import display
from pmdecide.empirical.prior.components import Likelihoods, Mixture
from pmdecide.empirical.prior.families import (
    CAUTIOUS_WEIGHT,
    Found,
    best_mode,
    search_of,
    settled,
    with_caution,
)
from pmdecide.empirical.prior.normal_means import as_normal
from pmdecide.empirical.prior.posteriors import Posteriors, evidence_against
from pmdecide.empirical.prior.quadrature import as_any
from pmdecide.errors import ConvergenceError, InputError, LimitError, ModelError
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.model.latent.element_likelihood import Derived, ElementLikelihood
from pmdecide.model.specification import specification
from pmdecide.model.variables import Labels
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import stream

# By default a chain has the most draws, unless all would hold more than 400 MB.
MOST_DRAWS, FEWEST_DRAWS, USUAL_VALUES = 1000, 25, 50_000_000
# The coarser quadrature rule may miss a marginal likelihood by this share. The finer one, which is
# used, is then still within about a ten-thousandth.
GREATEST_ERROR = 0.02
# With effects the size of their noise, the errors of 100 posterior means are about 1.2 times their
# standard deviations, and those of 30 about 1.7 times.
FEWEST_ELEMENTS = 100
# A family that holds the true prior fails its check once in this many fits, at most.
ODDS_AGAINST = 1000

Family = Literal["point_normal", "point_laplace", "scale_mixture", "unimodal", "nonparametric"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EmpiricalPrior(Result):
    """The prior that a variable's elements share, and the posterior of each under it.

    Attributes
    ----------
    posterior
        For each element, its ``mean`` and ``sd``, its local false discovery rate ``lfdr`` (the
        chance that it equals `mode`) and its local false sign rate ``lfsr`` (the chance that it
        equals `mode` or lies on the less likely side).
    prior
        A row for each component: its ``kind``, ``weight``, ``location`` and ``scale``, and the
        ``lower`` and ``upper`` ends of its range.
    mode, null_probability
        The value of a null effect, and the prior's weight on it.
    log_marginal_likelihood
        The maximum over the family, with all constants. It is the number that compares families.
    shortfall
        By how much that of `prior`, on which all else rests, is lower. It is 0 unless the spike
        was favoured.
    raw
        Where each element's likelihood alone is highest: infinite if it levels off, NaN if flat.
    var_name, family, assumptions
        What was fitted, and what was taken on trust.
    """

    posterior: xr.Dataset
    prior: pd.DataFrame
    mode: float
    null_probability: float
    log_marginal_likelihood: float
    shortfall: float
    raw: xr.DataArray
    var_name: str
    family: str
    assumptions: tuple[str, ...]
    _mixture: Mixture
    _draw: Callable[[], Any]

    @cached_property
    def idata(self) -> Any:
        """Posterior draws, with the Deterministics that follow. They are made on first use."""
        return self._draw()

    def discoveries(self, rate: float = 0.05, *, signs: bool = False) -> xr.DataArray:
        """The most elements whose posterior false discovery rate is at most `rate`, as a mask.

        It is what `losses.false_discovery` gives, from computed rates and with no draws.

        Parameters
        ----------
        rate
            The largest expected share of the discoveries that are null.
        signs
            Count a discovery as false if its sign is wrong, too.
        """
        chances = self.posterior["lfsr" if signs else "lfdr"]
        found = FalseDiscovery(self.var_name, rate=rate).minimise(
            chances.values.reshape(-1, 1), None
        )
        return chances.copy(data=found.reshape(chances.shape) > 0).rename("discovery")

    def summary(self) -> pd.DataFrame:
        """A row for each element: its raw estimate, and its posterior."""
        return self.posterior.assign(raw=self.raw).to_dataframe()[["raw", *self.posterior]]

    def plot(
        self, ax: Any = None, *, kind: Literal["shrinkage", "prior"] = "shrinkage", units: str = ""
    ) -> Any:
        """Draw the posterior means against the raw estimates, or the prior.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.
        kind
            Which of the two.
        units
            Unused, since no axis shows a loss.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from pmdecide.display.figures import draw

        return draw(self.chart(kind), ax, units)

    def chart(self, kind: str = "shrinkage") -> Chart:
        if kind not in ("shrinkage", "prior"):
            raise InputError(f"kind is {kind!r}. Pass 'shrinkage' or 'prior'.")
        if kind == "prior" or not np.isfinite(self.raw).any():
            return display.prior_chart(self._mixture, self.var_name, self.raw.values)
        return display.shrinkage_chart(self)

    def datasets(self) -> dict[str, xr.Dataset]:
        scalars = ("log_marginal_likelihood", "shortfall", "mode", "null_probability")
        return {
            "posterior": self.posterior.assign(raw=self.raw),
            "prior": self.prior.to_xarray().assign_attrs(family=self.family),
            "maximum": xr.Dataset({name: getattr(self, name) for name in scalars}),
        }

    def content(self) -> Content:
        return display.describe(self)


def empirical_prior(
    var_name: str,
    *,
    family: Family,
    model: Any = None,
    mode: float | Literal["estimate"] | None = None,
    null_weight: float | None = None,
    potentials: Mapping[str, str] | None = None,
    draws: int | None = None,
    max_values: int = MAX_VALUES,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> EmpiricalPrior:
    """Replace the prior of a variable's elements by the best of a family, and shrink them by it.

    Each observation must read at most one element, and no other free variable. The variable's own
    prior is ignored, except for its range.

    Parameters
    ----------
    var_name
        A free variable or a Deterministic, of any shape.
    family
        A spike with one slab (``"point_normal"``, ``"point_laplace"``), with any mixture of normal
        slabs (``"scale_mixture"``) or with any shape that falls away from it (``"unimodal"``); or
        any distribution at all (``"nonparametric"``).
    model
        A PyMC or Bambi model. By default, the one whose ``with`` block the call is in.
    mode
        The value of a null effect, or ``"estimate"``. By default it is 0. Where 0 is not inside
        the variable's range, as for a rate, it is estimated unless the data allow 0.
    null_weight
        Favours the spike, as if ``null_weight - 1`` more effects were known to be null. By default
        it is 1, or 10 if the maximum may pass null effects off as real ones.
    potentials
        For each `pm.Potential`, whether it is part of the ``"likelihood"`` or of the ``"prior"``.
    draws
        The draws of `idata` in each of four chains. By default 1,000, and fewer past 12,500 values.
    max_values
        The most numbers that the draws, or a table of likelihoods that are not normal, may hold.
    random_seed
        The seed of `idata`. Nothing else is random.
    progressbar
        Whether to show the stages of a long fit.
    backend
        A compiler for the likelihood, as for `marginal_likelihood`.

    Returns
    -------
    EmpiricalPrior

    Raises
    ------
    ModelError
        If an observation reads several elements, or another free variable.
    LimitError
        If a table of likelihoods would pass `max_values`.
    """
    _check_options(mode, null_weight)
    draws = None if draws is None else whole_number("draws", draws, FEWEST_DRAWS)
    max_values = whole_limit("max_values", max_values)
    seed = resolve_seed(random_seed)
    # The likelihood is probed where it can't be evaluated, and counts as zero there.
    with progress("Empirical prior", progressbar) as advance, np.errstate(all="ignore"):
        advance("reading the likelihood", 0.0)
        source = ElementLikelihood(model, var_name, potentials, backend)
        if source.has_data.sum() < 2:
            raise ModelError(
                f"Only one element of {source.name!r} has data, and a prior is estimated from "
                "many. Name a vector of effects, or use empirical_bayes for a single value."
            )
        normal = as_normal(source, source.has_data, source.lower, source.upper)
        likelihoods = normal or as_any(source, max_values)
        advance("fitting the prior", 0.3)
        centre, notes = _mode_of(mode, family, likelihoods, source.name)
        best, used, posteriors = _fit(family, likelihoods, centre, null_weight)
        advance("summarising", 0.8)
        found = posteriors.summaries()
        checks = _checks(
            family, best, likelihoods, posteriors, found.log_marginal, source, not notes
        )

    value = float(likelihoods.counts @ found.log_marginal)
    shortfall = 0.0 if used is best else max(best.value - value, 0.0)
    if used is not best:
        notes.append(display.caution_note(null_weight or CAUTIOUS_WEIGHT, null_weight))
    elif null_weight == 1:
        notes.append(display.NO_CAUTION)
    columns = {name: getattr(found, name) for name in ("mean", "sd", "lfdr", "lfsr")}
    table = _labelled(source, columns | {"raw": likelihoods.raw}, likelihoods.rows)
    prior = pd.DataFrame(used.prior.components).rename_axis("component")
    prior.insert(1, "weight", used.prior.weights)
    return EmpiricalPrior(
        posterior=table[list(columns)],
        prior=prior,
        mode=centre,
        null_probability=used.prior.spike,
        log_marginal_likelihood=value + shortfall + source.constant,
        shortfall=shortfall,
        raw=table["raw"],
        var_name=source.name,
        family=family,
        assumptions=(
            *display.method_notes(source, normal is not None, table["raw"].values),
            *notes,
            *source.notes,
        ),
        checks=checks,
        random_seed=seed,
        methods=Methods(
            f"The prior of {source.name} was estimated by maximum marginal likelihood, in place of "
            "the one that is written. Local false sign rates are as in Stephens 2017.",
            specification(model, {source.name: f"a prior estimated in the family {family}"}),
        ),
        _mixture=used.prior,
        _draw=partial(_idata, posteriors, source.labels, source.derived, draws, max_values, seed),
    )


def _check_options(mode: float | str | None, null_weight: float | None) -> None:
    if isinstance(mode, Real) and not np.isfinite(float(mode)):
        raise InputError(f"mode is {mode!r}. Pass a finite number, or 'estimate'.")
    if null_weight is not None and not 1 <= null_weight < np.inf:
        raise InputError(
            f"null_weight is {null_weight!r}. Pass a number from 1, which is no penalty."
        )


def _mode_of(
    given: Any, family: str, likelihoods: Likelihoods, name: str
) -> tuple[float, list[str]]:
    """The mode, and a note if it was estimated."""
    lower, upper = likelihoods.lower, likelihoods.upper
    if isinstance(given, Real):
        if not lower <= float(given) <= upper:
            raise InputError(
                f"mode is {given}, but {name!r} lies between {lower:g} and {upper:g}. Pass a value "
                "in that range, or 'estimate'."
            )
        return float(given), []
    if family == "nonparametric":
        if given is not None:
            raise InputError("The nonparametric family has no mode to estimate. Leave mode out.")
        return float(np.clip(0, lower, upper)), []
    if given is None and lower < 0 < upper:
        return 0.0, []
    mode = best_mode(family, likelihoods, prefer_zero=given is None and lower <= 0 <= upper)
    return mode, ["The mode is estimated too. To fix it, pass mode=."] * bool(mode or given)


def _fit(
    family: str, likelihoods: Likelihoods, mode: float, null_weight: float | None
) -> tuple[Found, Found, Posteriors]:
    """The maximum, the prior to use, and its posteriors. The search's tables are let go."""
    search = search_of(family, likelihoods, mode)
    best = used = search.maximise()
    if null_weight is None:
        used = with_caution(search, best)
    elif null_weight > 1:
        used = search.maximise(null_weight)
    integrals = search.integrals if used.prior.pieces else None
    del search
    at_atoms = [likelihoods.at(at) for at, _ in used.prior.atoms]
    size = len(likelihoods.counts)
    return best, used, Posteriors(used.prior, likelihoods.rows, size, at_atoms, integrals)


def _checks(
    family: str,
    best: Found,
    likelihoods: Likelihoods,
    posteriors: Posteriors,
    log_marginal: Any,
    source: ElementLikelihood,
    is_mode_fixed: bool,
) -> tuple[Check, ...]:
    if len(bad := np.flatnonzero(~np.isfinite(log_marginal[likelihoods.rows]))):
        raise ConvergenceError(
            f"The data of {source.element(bad[0])} are impossible under every prior that was "
            "tried. Check them, or use a wider family."
        )
    checks = []
    if not family.startswith("point_"):
        is_settled = best.last_gain <= settled(source.size)
        detail = f"the last halving of the grid gained {max(best.last_gain, 0):.1g} in the log"
        checks.append(Check("Maximum", bool(is_settled), detail))
    if posteriors.integrals and (
        error := posteriors.integrals.error(posteriors.prior, log_marginal)
    ):
        if error > GREATEST_ERROR:
            raise ConvergenceError(
                f"Two quadrature rules differ by {error:.1g} of an element's marginal likelihood, "
                "since its data lie far out in the prior's tail. Use a family with heavier tails, "
                "such as 'scale_mixture'."
            )
        checks.append(Check("Quadrature", True, f"a coarser rule is within {error:.1g}"))
    if family != "nonparametric":
        gain = evidence_against(likelihoods, log_marginal)
        fits = gain < np.log(ODDS_AGAINST)
        remedy = "mode='estimate', or " * is_mode_fixed + "a wider family"
        detail = "a freer prior predicts held-out elements " + (
            "no better" if fits else f"better, by {gain:.0f} in the log. Try {remedy}"
        )
        checks.append(Check("Family", bool(fits), detail))
    if (count := int(source.has_data.sum())) < FEWEST_ELEMENTS:
        detail = (
            f"{count} with data are too few to take the prior as known, so the posteriors may be "
            "far too narrow. Use empirical_bayes or a hierarchical model"
        )
        checks.append(Check("Elements", False, detail))
    return tuple(checks)


def _labelled(source: ElementLikelihood, columns: Mapping[str, Any], rows: Any) -> xr.Dataset:
    dims = source.labels.dims[source.name]
    arrays = {name: (dims, x[rows].reshape(source.shape)) for name, x in columns.items()}
    return xr.Dataset(arrays, source.labels.coords)


def _idata(
    posteriors: Posteriors,
    labels: Labels,
    derived: Derived,
    draws: int | None,
    limit: int,
    seed: int,
) -> Any:
    ((name, dims),) = labels.dims.items()
    shape = tuple(len(labels.coords[dim]) for dim in dims)
    width = CHAINS_RETURNED * (int(np.prod(shape)) + derived.size)
    draws = draws or int(np.clip(min(USUAL_VALUES, limit) // width, FEWEST_DRAWS, MOST_DRAWS))
    if draws * width > limit:
        raise LimitError(
            f"{CHAINS_RETURNED} chains of {draws:,} draws would hold {draws * width:,} numbers, "
            f"and max_values is {limit:,}. Use .posterior and .discoveries(), which need no draws, "
            "or lower draws or raise max_values."
        )
    with np.errstate(all="ignore"):
        flat = posteriors.draws(CHAINS_RETURNED * draws, stream(seed, "empirical prior"))
    values = {name: flat.reshape(-1, *shape)}
    values |= derived(values[name])
    all_dims = {**labels.dims, **derived.labels.dims}
    arrays = {
        key: (("chain", "draw", *all_dims[key]), x.reshape(CHAINS_RETURNED, draws, *x.shape[1:]))
        for key, x in values.items()
    }
    coords = {"chain": np.arange(CHAINS_RETURNED), "draw": np.arange(draws)}
    dataset = xr.Dataset(arrays, {**coords, **labels.coords, **derived.labels.coords})
    return container({"posterior": dataset})
