"""Maximise the marginal likelihood in some variables, and integrate out the rest."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.arguments import check_positive
from pmdecide.display.progress import progress
from pmdecide.draws import posterior
from pmdecide.empirical.checks import checks_of, method_of, other_maxima
from pmdecide.empirical.effects import effect_names, effects, raw_estimates
from pmdecide.empirical.estimates import Estimates
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.marginal.uncertainty import with_uncertainty
from pmdecide.empirical.maximise import maximise
from pmdecide.empirical.profiles import profiles_of, requested
from pmdecide.empirical.pseudo_posterior import as_idata, pseudo_posterior
from pmdecide.empirical.result import COLUMNS, EmpiricalBayes
from pmdecide.errors import DrawsError, InputError, LimitError, ModelError
from pmdecide.evidence.points import model_of, posterior_points
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.model.audited import Audited, audit
from pmdecide.model.discrete.summed import MAX_DISCRETE_TERMS
from pmdecide.model.priors import improper_variables
from pmdecide.model.priors.refusals import roles_of
from pmdecide.model.resolve import given_or_context, pymc_model
from pmdecide.model.roles import estimable
from pmdecide.numerics.target import Array
from pmdecide.results import RandomSeed, resolve_seed
from pmdecide.streams import fixed_stream, stream

MAX_VALUES = 300_000_000
FEWEST_DRAWS = 100


def empirical_bayes(
    var_names: str | Sequence[str],
    *,
    idata: Any = None,
    model: Any = None,
    potentials: Mapping[str, str] | None = None,
    draws: int = 1000,
    level: float = 0.95,
    profile: bool | str | Sequence[str] | None = None,
    target_mcse: float = 0.008,
    executor: Executor | None = None,
    max_values: int = MAX_VALUES,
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
        Free variables or `pm.Data` to estimate.
    idata
        Posterior draws of the full model. They give a start, which changes only the time taken,
        and a hierarchical fit to compare with.
    model
        A PyMC or Bambi model. By default, the one whose ``with`` block the call is in.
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
        A `concurrent.futures.Executor` that computes the profiles. It does not change the result.
    max_values
        The most numbers that one set of draws may hold.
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
    """
    _check_options(draws, level, target_mcse)
    seed = resolve_seed(random_seed)
    rng = stream(seed, "empirical Bayes")
    # A search visits places where the model can't be evaluated, and treats them as such.
    with progress("Empirical Bayes", progressbar) as advance, np.errstate(all="ignore"):
        advance("checking the model", 0.0)
        given = given_or_context(model_of(idata, model))
        built = pymc_model(given)
        names = estimable(built, var_names, roles_of(built, potentials))
        data = [variable.name for variable in built.data_vars if variable.name in names]
        options: dict[str, Any] = {"potentials": potentials, "improper": improper_variables(built)}
        options |= {"backend": backend, "max_discrete_terms": max_discrete_terms}
        audited = audit(given, without=set(names) - set(data), data_names=data, **options)
        _check_size(audited, draws, max_values)
        hyperparameters = Hyperparameters(audited, names, backend)
        elements = requested(hyperparameters, profile)
        hierarchical, start, notes = _full_fit(idata, audited, given, options)

        count = CHAINS_RETURNED * draws
        solution = maximise(
            hyperparameters, start, rng, draws=count, target_mcse=target_mcse, advance=advance
        )
        estimates = Estimates(hyperparameters, solution.peak)
        ridges, profiles = profiles_of(estimates, solution, elements, seed, executor, advance)
        advance("drawing", 0.8)
        pseudo = pseudo_posterior(estimates, solution.draws[:, :draws], rng)
        varied = hyperparameters.values(*with_uncertainty(solution, ridges, count, rng), rng)
        widened = audited.labelled(varied, CHAINS_RETURNED)
        advance("summarising", 0.95)
        raw = raw_estimates(hyperparameters, solution, widened)
        latent = effect_names(hyperparameters, widened)
        tables = effects(latent, pseudo.draws, widened, raw, hierarchical, level)

    intervals = {e: each.interval(level) for e, each in profiles.items()}
    table, others = (
        estimates.table(solution.errors, intervals, level),
        other_maxima(estimates, solution),
    )
    datasets: dict[str, Any] = {c: hyperparameters.dataset(table[c].to_numpy()) for c in COLUMNS}
    return EmpiricalBayes(
        **datasets,
        log_marginal_likelihood=solution.log_value,
        log_marginal_likelihood_mcse=solution.value_error,
        model=pseudo.model,
        idata=as_idata(audited, pseudo.draws),
        idata_with_uncertainty=as_idata(audited, widened),
        profiles={table.index[e]: each.curve(solution.log_value) for e, each in profiles.items()},
        effects=tables,
        other_maxima=others,
        level=level,
        method=method_of(solution),
        assumptions=(*audited.notes, *hyperparameters.notes, *pseudo.notes, *notes),
        checks=checks_of(solution, table, others, target_mcse),
        random_seed=seed,
        _table=table[estimates.is_shown],
    )


def _check_options(draws: Any, level: Any, target_mcse: Any) -> None:
    if not isinstance(draws, Integral) or not int(draws) >= FEWEST_DRAWS:
        raise InputError(f"draws is {draws!r}. Pass a whole number of at least {FEWEST_DRAWS}.")
    if not isinstance(level, Real) or not 0 < float(level) <= 0.999:
        raise InputError(f"level is {level!r}. Pass a probability up to 0.999, such as 0.95.")
    check_positive(target_mcse=target_mcse)


def _check_size(audited: Audited, draws: int, limit: int) -> None:
    values = audited.constrain(audited.start, deterministics=True)
    if (count := CHAINS_RETURNED * draws * sum(value.size for value in values.values())) > limit:
        largest = max(values, key=lambda name: values[name].size)
        raise LimitError(
            f"{CHAINS_RETURNED} chains of {draws:,} draws would hold {count:,} numbers, the most "
            f"in {largest!r}, and max_values is {limit:,}. Lower draws, or raise max_values."
        )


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
