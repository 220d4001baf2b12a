"""Empirical Bayes, or type II maximum likelihood, and its result.

The marginal likelihood is maximised in the named variables, with all others integrated out. Unlike
in lme4 or TMB, Laplace's approximation is reported only where it is exact.

`empirical_bayes` audits the model, and has `normalising.maximise` allow for the prior's mass. That
calls `solution.solve`, which chooses the integral and maximises it. The rest is `deferred`.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide import wording
from pmdecide.arguments import check_limit, check_positive, whole_limit, whole_number
from pmdecide.caching import cached_property
from pmdecide.display.charts import Chart
from pmdecide.display.content import Check, Content, Methods
from pmdecide.draws import posterior
from pmdecide.empirical.deferred import FEWEST_DRAWS, Deferred, working
from pmdecide.empirical.display import describe, estimates_chart, profile_chart, shrinkage_chart
from pmdecide.empirical.estimates import Estimates
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.joint import MAX_VALUES, limited
from pmdecide.empirical.normalising import maximise
from pmdecide.empirical.profiles import requested
from pmdecide.errors import DrawsError, InputError, ModelError, PmdecideError
from pmdecide.evidence.points import model_of, posterior_points
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.model import bambi
from pmdecide.model.audit import improper_variables
from pmdecide.model.audit.audited import Audited, audit
from pmdecide.model.audit.findings import IMPROPER_NOTE
from pmdecide.model.audit.refusals import roles_of
from pmdecide.model.bambi.terms import with_default_priors
from pmdecide.model.derived.spikes import with_indicators
from pmdecide.model.discrete.summed import MAX_DISCRETE_TERMS
from pmdecide.model.latent.conditioned import detached_audit, estimable, mixed_model
from pmdecide.model.resolve import given_or_context, is_bambi, pymc_model
from pmdecide.model.specification import specification
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.streams import fixed_stream, stream
from pmdecide.target import Array

# A maximum within this of the highest is a rival explanation of the data.
CLOSE = 2.0
# An error is itself estimated, so one that is this many times its target still passes.
OVER_TARGET = 1.2
_METHODS = {
    "direct": "No continuous variable is left to integrate, so this is maximum likelihood.",
    "normal": "The latent variables are normal, and are integrated out exactly.",
    "quadrature": "Each group is integrated out by quadrature on {:,} points.",
    "Monte Carlo": "The latent variables are integrated out by Monte Carlo, on {:,} draws.",
}
_COVERAGES = {
    "whole": "",
    "brief": ", but the search was brief, since the likelihood is costly",
    "none": ", but none was sought, since no approximation could guide it. Try another initval",
    "unfinished": ", and the search for more reached its limit on work. Narrow the range",
}
COLUMNS = ("estimate", "standard_error", "mcse", "at_boundary", "lower", "upper")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class EmpiricalBayes(Result):
    """The values that maximise the marginal likelihood, and the posterior that they give.

    Intervals, profiles, draws, shrinkage and a log maximum that takes Monte Carlo are computed when
    they are first asked for, and any refusal of theirs comes then. Neither the order of asking nor
    later edits of the model change them.

    Attributes
    ----------
    estimate, standard_error
        Of each named variable, and with ``reml=True`` of the fixed effects. A standard error is NaN
        on a boundary, where it has no meaning.
    mcse
        The numerical error of `estimate`, from Monte Carlo or from quadrature.
    at_boundary
        Whether the maximum is at the end of a variable's range.
    lower, upper
        The ends of the intervals. `summary` says which are profile intervals and which are Wald's.
    log_marginal_likelihood, log_marginal_likelihood_mcse
        The maximum, with all constants, and its numerical error.
    model
        A PyMC model in which the named variables are fixed at `estimate`.
    idata
        Draws of that model's posterior, with the fixed values among its variables.
    idata_with_uncertainty
        Draws in which the named variables vary as the marginal likelihood allows. Use these for
        intervals and for decisions that depend on spread.
    profiles
        For each profiled element, its values and the log marginal likelihood at each.
    effects
        For each latent variable, what `shrinkage` tabulates.
    other_maxima
        A row for each lower maximum that was found.
    level
        The probability of the intervals.
    method, assumptions
        How the latent variables were integrated out, and what was corrected or taken on trust.
    """

    estimate: xr.Dataset
    standard_error: xr.Dataset
    mcse: xr.Dataset
    at_boundary: xr.Dataset
    level: float
    method: str
    _notes: tuple[str, ...]
    _deferred: Deferred
    _is_reml: bool
    _target_mcse: float
    _refusal: str | None = None
    # Not a field, as it is of other results, since it waits for the log maximum.
    checks: ClassVar[Any] = property(lambda fit: _checks(fit))  # type: ignore[misc]

    @property
    def log_marginal_likelihood(self) -> float:
        return self._deferred.log_maximum.log_value

    @property
    def log_marginal_likelihood_mcse(self) -> float:
        return self._deferred.log_maximum.mcse

    @cached_property
    def other_maxima(self) -> pd.DataFrame:
        others, top = self._deferred.solution.others, self.log_marginal_likelihood
        with np.errstate(all="ignore"):
            return self._deferred.estimates.other_maxima(others, top)

    @cached_property
    def lower(self) -> xr.Dataset:
        return _column(self._deferred, self._deferred.table, "lower", self._is_reml)

    @cached_property
    def upper(self) -> xr.Dataset:
        return _column(self._deferred, self._deferred.table, "upper", self._is_reml)

    @cached_property
    def profiles(self) -> Mapping[str, pd.DataFrame]:
        names, top = self._deferred.table.index, self.log_marginal_likelihood
        return {names[e]: each.curve(top) for e, each in self._deferred.profiles()[1].items()}

    @property
    def model(self) -> Any:
        return self._deferred.model

    @property
    def idata(self) -> Any:
        return self._deferred.idata

    @property
    def idata_with_uncertainty(self) -> Any:
        return self._deferred.idata_with_uncertainty

    @property
    def effects(self) -> Mapping[str, xr.Dataset]:
        return self._deferred.effects if self._refusal is None else {}

    @property
    def assumptions(self) -> tuple[str, ...]:
        return (*self._notes, *self._deferred.notes)

    def summary(self) -> pd.DataFrame:
        """A row for each element of the named variables, and of Deterministics of them alone.

        Variables that are integrated out under a flat prior, as fixed effects are in REML, follow.
        """
        return self._deferred.summary.copy()

    def shrinkage(self, var_name: str | None = None) -> pd.DataFrame:
        """Raw against shrunken estimates, with a row for each element of a latent variable.

        Parameters
        ----------
        var_name
            One of `effects`. By default, the first.

        Returns
        -------
        pandas.DataFrame
            ``raw`` maximises the likelihood alone, and ``shrunken`` is the mean of `idata`. ``sd``,
            ``lower`` and ``upper`` are from `idata_with_uncertainty`, and each end has its
            ``_mcse``. If draws of the full model were given, the ``hierarchical`` columns
            summarise them.
        """
        table = self.effects[_chosen(var_name, self.effects, "latent variable")]
        return (
            table
            if table.dims
            else table.expand_dims(element=[var_name or next(iter(self.effects))])
        ).to_dataframe()[list(table)]

    def profile(self, element: str | None = None) -> pd.DataFrame:
        """The profile log likelihood of an element, such as ``"tau"`` or ``"beta[age]"``."""
        return self.profiles[_chosen(element, self.profiles, "profile")].copy()

    def plot(
        self,
        ax: Any = None,
        *,
        kind: Literal["shrinkage", "profile"] | None = None,
        var_name: str | None = None,
        units: str = "",
    ) -> Any:
        """Draw the shrinkage of a latent variable, or the profile likelihood of a named one.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.
        kind
            By default the one that fits `var_name`, or shrinkage if there are latent values.
        var_name
            One of `effects` or of `profiles`. By default, the first.
        units
            Unused, since no axis shows a loss.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from pmdecide.display.figures import draw

        return draw(self.chart(kind, var_name), ax, units)

    def chart(self, kind: str | None = None, var_name: str | None = None) -> Chart:
        if kind not in (None, "shrinkage", "profile"):
            raise InputError(f"kind is {kind!r}. Pass 'shrinkage' or 'profile'.")
        if kind is None and not self.effects and not self.profiles:
            return estimates_chart(self)
        is_named = var_name is not None and var_name in self.summary().index
        if kind == "profile" or (kind is None and (is_named or not self.effects)):
            return profile_chart(self, _chosen(var_name, self.profiles, "profile"))
        return shrinkage_chart(self, _chosen(var_name, self.effects, "latent variable"))

    def datasets(self) -> dict[str, xr.Dataset]:
        scalars = ["log_marginal_likelihood", "log_marginal_likelihood_mcse", "level"]
        groups = {name: getattr(self, name) for name in COLUMNS}
        groups["maximum"] = xr.Dataset({name: getattr(self, name) for name in scalars})
        # If the draws are refused, the rest can still be exported.
        with suppress(PmdecideError):
            groups |= {f"shrinkage_{name}": table for name, table in self.effects.items()}
        curves = {name: curve.rename_axis("point") for name, curve in self.profiles.items()}
        return groups | {f"profile_{name}": curve.to_xarray() for name, curve in curves.items()}

    def content(self) -> Content:
        """If the draws are refused, the estimates are still shown, with the cause."""
        try:
            next(iter(self.effects.values()), None)
        except PmdecideError as error:
            return describe(replace(self, _refusal=str(error)))
        return describe(self)


def empirical_bayes(
    var_names: Any = None,
    *,
    idata: Any = None,
    model: Any = None,
    reml: bool = False,
    potentials: Mapping[str, str] | None = None,
    draws: int = 1000,
    level: float = 0.95,
    profile: bool | str | Sequence[str] | None = None,
    target_mcse: float = 0.008,
    executor: Executor | None = None,
    max_values: int = MAX_VALUES,
    max_evaluations: int | None = None,
    max_discrete_terms: int = MAX_DISCRETE_TERMS,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> EmpiricalBayes:
    """Maximise the marginal likelihood in the named variables, with all others integrated out.

    The named variables' own priors are ignored, except for their range. Leaving a mean unnamed
    under a flat prior gives REML. With nothing left to integrate, this is maximum likelihood.

    Parameters
    ----------
    var_names
        Free variables or `pm.Data` to estimate. For a Bambi model, by default all but the
        group-specific effects, as in lme4.
    idata
        Posterior draws of the full model. They give a start, which changes only the time taken,
        and a hierarchical fit to compare with.
    model
        A PyMC or Bambi model. By default, the one whose ``with`` block the call is in.
    reml
        For a Bambi model, whether to integrate out the fixed effects under flat priors.
    potentials
        For each `pm.Potential`, whether it is part of the ``"likelihood"`` or of the ``"prior"``.
    draws
        The draws to return in each of four chains.
    level
        The probability of the intervals.
    profile
        The variables or elements to profile, or True for all. Scales and other bounded variables
        are always profiled. By default the rest are too, if they are few and the integral exact.
    target_mcse
        Where Monte Carlo is needed, the error to work towards: in standard errors for the
        estimates, and on the log scale for the marginal likelihood.
    executor
        A `concurrent.futures.Executor` that computes the profiles, which are then made at once. It
        does not change the result.
    max_values
        The most numbers that one set of draws may hold. It is checked when they are asked for.
    max_evaluations
        The limit on evaluations of the model's density: for the maximum, for each profile and for
        the draws. By default it is from 200,000 to 20 million, the fewer the larger the model.
    max_discrete_terms
        As for `marginal_likelihood`, the limit on a sum over discrete variables.
    random_seed
        The same seed gives the same result.
    progressbar
        Whether to show the stages of a long fit.
    backend
        A compiler for the density, as for `marginal_likelihood`.

    Returns
    -------
    EmpiricalBayes

    Raises
    ------
    InputError
        If a name is unknown or observed.
    ModelError
        If a variable can't be estimated, or the marginal likelihood is flat or unbounded.
    ConvergenceError
        If no maximum passes its checks.
    LimitError
        If `max_evaluations` is reached.
    """
    _check_options(level, target_mcse)
    draws = whole_number("draws", draws, FEWEST_DRAWS)
    max_values = whole_limit("max_values", max_values)
    if max_evaluations is not None:
        check_limit(max_evaluations=max_evaluations)
    seed = resolve_seed(random_seed)
    rng = stream(seed, "empirical Bayes")
    with working(progressbar) as advance:
        advance("checking the model", 0.0)
        full = given_or_context(model_of(idata, model))
        given, var_names = mixed_model(with_indicators(full), var_names, reml)
        built = pymc_model(given)
        names = estimable(built, var_names, roles_of(built, potentials))
        data = [variable.name for variable in built.data_vars if variable.name in names]
        options: dict[str, Any] = {"potentials": potentials, "improper": improper_variables(built)}
        options |= {"backend": backend, "max_discrete_terms": max_discrete_terms}
        audited = audit(given, without=set(names) - set(data), data_names=data, **options)
        hyperparameters = Hyperparameters(detached_audit(audited), names, backend, max_evaluations)
        elements = requested(hyperparameters, profile)
        hierarchical, start, notes = _full_fit(idata, audited, full, options)

        most = max(FEWEST_DRAWS, max_values // CHAINS_RETURNED // audited.layout.size)
        count = CHAINS_RETURNED * min(draws, most)
        with limited(f"maximising in {wording.listed(names)}", hyperparameters.max_evaluations):
            maximum = maximise(
                hyperparameters, start, rng, draws=count, target_mcse=target_mcse, advance=advance
            )
        solution = maximum.solution
        estimates = Estimates(hyperparameters, solution.optimum)
        table = estimates.table(solution.errors, {}, level)

    deferred = Deferred(
        estimates, maximum, hierarchical, elements, draws, level, max_values, seed, progressbar
    )
    if not solution.is_guided:
        # The estimates may rest on one mode of several, which only the bridge's search shows.
        _ = deferred.log_maximum
    if executor is not None:
        # It may have been shut down by the time that they are asked for.
        deferred.profiles(executor)
    at_once = ("estimate", "standard_error", "mcse", "at_boundary")
    datasets: dict[str, Any] = {name: _column(deferred, table, name, reml) for name in at_once}
    return EmpiricalBayes(
        **datasets,
        level=level,
        method=_METHODS[solution.method].format(solution.effort),
        methods=Methods(
            f"The marginal likelihood was maximised in {wording.listed(names, show=str)} (Morris "
            "1983), so any prior of theirs plays no part. Standard errors are from the observed "
            "information.",
            specification(given, dict.fromkeys(names, "estimated, with no prior")),
        ),
        _target_mcse=target_mcse,
        random_seed=seed,
        _notes=(
            *_model_notes(audited, full, names, reml),
            *hyperparameters.notes,
            *estimates.notes,
            *notes,
        ),
        _deferred=deferred,
        _is_reml=reml,
    )


def _column(deferred: Deferred, table: pd.DataFrame, name: str, reml: bool) -> xr.Dataset:
    named = deferred.hyperparameters.dataset(table[name].to_numpy())
    return deferred.fixed_effects.get(name, xr.Dataset()).merge(named) if reml else named


def _model_notes(audited: Audited, full: Any, names: Sequence[str], reml: bool) -> list[str]:
    """The audit's, and for a Bambi model the priors that still play a part."""
    if not is_bambi(full):
        return list(audited.notes)
    flat = bambi.fixed_effects(full) if reml else []
    replaced = [bambi.DEFAULT_PRIORS, *map(IMPROPER_NOTE.format, flat)]
    notes = [note for note in audited.notes if note not in replaced]
    if flat:
        notes.append(
            "By REML: the fixed effects are integrated out under flat priors, so the log maximum "
            "compares only models that have the same ones."
        )
    defaults = with_default_priors(full) - {*names, *flat}
    if left := [name for name in bambi.hyperparameters(full) if name in defaults]:
        notes.append(f"The answer rests on the prior that Bambi chose for {wording.listed(left)}.")
    return notes


def _check_options(level: float, target_mcse: float) -> None:
    if not 0 < level <= 0.999:
        raise InputError(f"level is {level!r}. Pass a probability up to 0.999, such as 0.95.")
    check_positive(target_mcse=target_mcse)


def _full_fit(
    idata: Any, audited: Audited, given: Any, options: dict[str, Any]
) -> tuple[xr.Dataset | None, Array | None, list[str]]:
    """The user's draws, labelled as ours are and as points. The fit does not rest on them."""
    if idata is None:
        return None, None, []
    posterior(idata)
    try:
        whole = audit(given, **options)
        points = posterior_points(whole, idata)
    except (DrawsError, ModelError) as error:
        return None, None, [f"idata is left out of the comparison. {error}"]
    flat = points.reshape(-1, points.shape[2])
    few = whole.layout.split(flat[:: max(1, len(flat) // 200)])
    start = audited.layout.join(audited.layout.split(audited.start) | few)
    return whole.dataset(points, fixed_stream()), start[None], []


def _checks(fit: EmpiricalBayes) -> tuple[Check, ...]:
    deferred, target, others = fit._deferred, fit._target_mcse, fit.other_maxima
    names = deferred.hyperparameters.names
    ratios = [(fit.mcse[name] / fit.standard_error[name]).fillna(0).max() for name in names]
    worst, in_log = float(max(ratios)), fit.log_marginal_likelihood_mcse
    precision = f"error {worst:.1g} standard errors, and {in_log:.1g} in the log; target {target:g}"
    close = int((others["log_marginal_likelihood"] > fit.log_marginal_likelihood - CLOSE).sum())
    maxima = f"{len(others)} more found, {close} within {CLOSE:g} of it in the log"
    coverage = deferred.solution.optimum.coverage
    maxima = (maxima if len(others) else "no other was found") + _COVERAGES[coverage]
    missed = deferred.log_maximum.missed_share
    modes = (
        f"the draws and the shrinkage miss {missed:.0%} of the posterior, in other modes. Make the "
        "model identifiable with an ordered or a tighter prior"
    )
    return (
        Check("Precision", bool(max(worst, in_log) <= OVER_TARGET * target), precision),
        Check("One maximum", not close and coverage in ("whole", "brief"), maxima),
        *([Check("Modes", False, modes)] if missed else []),
        *([Check("Shrinkage", False, fit._refusal)] if fit._refusal else []),
    )


def _chosen(name: str | None, options: Mapping[str, Any], kind: str) -> str:
    if name is None and options:
        return next(iter(options))
    if not isinstance(name, str) or name not in options:
        remedy = " Ask for it with empirical_bayes(..., profile=)." * (kind == "profile")
        which = f"no {kind}" + (f" {name!r}" if name else "")
        raise InputError(f"This fit has {which}. It has {list(options)}.{remedy}")
    return name
