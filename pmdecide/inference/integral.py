"""The log integral of a target, to a given precision, by cross-fitted bridge sampling.

A normalising flow is fitted to each half of the draws, and bridged with the other half.
`log_integral` lists what is done where the draws fail a check, or the error is too wide.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pmdecide.errors import ConvergenceError, DrawsError, InputError
from pmdecide.inference.annealing import THIN_OVERLAP, anneal
from pmdecide.inference.bridge import (
    LEAST_OVERLAP,
    Estimate,
    Pair,
    bridge_until_precise,
    first_estimate,
    more_proposal_draws,
)
from pmdecide.inference.budget import CLOSE_ENOUGH, COSTLY_AIM, MAX_EVALUATIONS, Budget
from pmdecide.inference.diagnostics import MAX_UNSEEN, check_chains, check_coverage, unseen_mass
from pmdecide.inference.flow.fitting import FUNNEL, Draws, fit_to_draws, stride_for_fitting
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.structure import structure_at
from pmdecide.inference.hmc import CHAINS_RETURNED
from pmdecide.inference.sampler import DRAWS, sample
from pmdecide.inference.warm_start import WarmStart, warm_estimate
from pmdecide.target import Advance, Array, Target, affordable

# Each half must still have a few draws to fit to, and a few to judge the fit.
FEWEST_DRAWS = 40
# Where evaluations are costly, about this many draws are tried before all of them are.
SPARING_DRAWS = 1000
# Our own draws are the last resort, so more of a funnel may be left to count as error.
MAX_UNSEEN_AT_LAST = 0.03
# 320 MB of draws.
MAX_SAMPLED_VALUES = 40_000_000


@dataclass(frozen=True)
class Integral:
    """The log of a target's integral, and how it was reached.

    Attributes
    ----------
    resampled
        Why the given draws were replaced by further sampling, or "" if they were not.
    points
        The draws that the estimate rests on, shaped (chain, draw, size).
    posterior_log_ratio, proposal_log_ratio
        log p - log q at each sample, or the work along each path if `annealed`.
    """

    log_value: float
    mcse: float
    met_target: bool
    overlap: float
    effective_overlap: float
    evaluations: int
    annealed: bool
    rhat: float
    proposal: Proposal
    posterior_log_ratio: Array
    proposal_log_ratio: Array
    points: Array
    resampled: str = ""

    @classmethod
    def of(cls, estimate: Estimate, budget: Budget) -> "Integral":
        """Raises `ConvergenceError` if the bridge has too little overlap to be believed."""
        pairs, overlap = estimate.pairs, estimate.effective_overlap
        apart = np.ptp([pair.solved.log_value for pair in pairs])
        if not (overlap >= LEAST_OVERLAP and apart <= 10 * estimate.mcse + 1e-6):
            raise ConvergenceError(
                f"After {budget.evaluations:,} evaluations the proposal and the posterior share "
                f"about {overlap:.0f} draws ({LEAST_OVERLAP} are needed), and the two halves of "
                f"the draws give estimates {apart:.2g} apart. Raise max_evaluations, sample more "
                "draws, or reparameterise the model so that its posterior is closer to normal."
            )
        assert isinstance(pairs[0].proposal, Proposal)
        return cls(
            log_value=estimate.log_value,
            mcse=estimate.mcse,
            met_target=estimate.mcse <= budget.target_mcse,
            overlap=estimate.overlap,
            effective_overlap=overlap,
            evaluations=budget.evaluations,
            annealed=bool(estimate.temperatures),
            rhat=estimate.rhat,
            proposal=pairs[0].proposal,
            posterior_log_ratio=np.concatenate([pair.at_posterior.ravel() for pair in pairs]),
            proposal_log_ratio=np.concatenate([pair.at_proposal[:DRAWS] for pair in pairs]),
            points=estimate.draws,
            resampled=estimate.resampled,
        )


def log_integral(
    target: Target,
    draws: Array | None = None,
    warm_start: WarmStart | None = None,
    *,
    rng: np.random.Generator,
    target_mcse: float = 0.01,
    max_evaluations: int = MAX_EVALUATIONS,
    advance: Advance | None = None,
    doubt: str = "",
    resample: bool = True,
) -> Integral:
    """From `draws` of the target, shaped (chain, draw, size), or from those of a similar one.

    `doubt` is a reason to distrust the draws, such as divergences: they then only serve as the
    start of further sampling. A caller with a better fallback than that passes `resample=False`.
    Where no fallback is left, this raises `ConvergenceError`.
    """
    if not target_mcse > 0 or not max_evaluations > 0:
        raise InputError("target_mcse and max_evaluations must both be above 0.")
    start = _starting_points(draws, warm_start)
    if not start.shape[1]:
        return _without_coordinates(target, draws, warm_start)
    budget = Budget(target_mcse, max_evaluations, advance)

    # The first source of draws that passes its checks gives the estimate.
    sources: list[Callable[[], Estimate]] = []
    if draws is not None and not doubt:
        sources.append(partial(_cross_fitted, target, draws, budget, rng))
    if warm_start:
        sources.append(partial(warm_estimate, target, warm_start, budget, rng))
    if resample:
        sources.append(partial(_resampled, target, start, budget, rng, settled=draws is not None))
    estimate = _first_sound(sources, doubt, has_draws=draws is not None)

    # The remedies for too wide an error run from cheap to dear.
    remedies = [more_proposal_draws, _more_posterior_draws, anneal]
    return Integral.of(bridge_until_precise(estimate, budget, rng, remedies), budget)


def _starting_points(draws: Array | None, warm_start: WarmStart | None) -> Array:
    if draws is None:
        if warm_start is None:
            raise TypeError("Pass draws or a warm start.")
        return warm_start.points
    if draws.shape[2]:
        _check_count(draws)
    return _flat(draws)


def _first_sound(
    sources: Sequence[Callable[[], Estimate]], doubt: str, *, has_draws: bool
) -> Estimate:
    """Where draws were given and set aside, the estimate or the refusal says why."""
    causes = [doubt] if doubt else []
    for source in sources:
        try:
            estimate = source()
        except ConvergenceError as error:
            causes.append(str(error))
        else:
            return replace(estimate, resampled=causes[0]) if has_draws and causes else estimate
    if has_draws and len(causes) > 1:
        raise ConvergenceError(f"The draws can't be used as they are: {causes[0]}. {causes[-1]}")
    raise ConvergenceError(causes[-1])


def _flat(draws: Array) -> Array:
    return draws.reshape(draws.shape[0] * draws.shape[1], draws.shape[2])


def _without_coordinates(
    target: Target, draws: Array | None, warm_start: WarmStart | None
) -> Integral:
    if draws is None:
        count = warm_start.draws if warm_start else DRAWS
        draws = np.empty((CHAINS_RETURNED, count // CHAINS_RETURNED, 0))
    value, proposal = target.log_density(np.empty((1, 0))), Proposal(0, (), "none")
    return Integral(float(value[0]), 0, True, 1, np.inf, 1, False, 1, proposal, value, value, draws)


def _check_count(draws: Array) -> None:
    chains, length, _ = draws.shape
    if chains * length < FEWEST_DRAWS or length < 8:
        raise DrawsError(
            f"There are {chains} chains of {length} draws. At least {FEWEST_DRAWS} "
            "draws, 8 to a chain, are needed to fit and check a proposal. Sample more."
        )


def _cross_fitted(
    target: Target,
    draws: Array,
    budget: Budget,
    rng: np.random.Generator,
    max_unseen: float = MAX_UNSEEN,
) -> Estimate:
    """From a thinned part of the draws if that is precise enough, and otherwise from them all."""
    count = draws[..., 0].size
    stride = min(count // affordable(target, SPARING_DRAWS, count), draws.shape[1] // 16)
    if stride > 1:
        with suppress(ConvergenceError):
            estimate = _checked_estimate(target, draws[:, ::stride], budget, rng, max_unseen)
            few_more = partial(more_proposal_draws, per_draw=2)
            estimate = bridge_until_precise(estimate, budget, rng, [few_more])
            if estimate.is_within(CLOSE_ENOUGH * budget.target_mcse):
                return replace(estimate, draws=draws)
    return _checked_estimate(target, draws, budget, rng, max_unseen)


def _checked_estimate(
    target: Target, draws: Array, budget: Budget, rng: np.random.Generator, max_unseen: float
) -> Estimate:
    """Each half of every chain meets a proposal that was fitted to the other halves."""
    budget.report("fitting the proposal")
    chains, length, size = draws.shape
    points, rows = draws.reshape(-1, size), np.arange(chains * length).reshape(chains, length)
    with np.errstate(all="ignore"):
        structure = structure_at(target, points, rng)
    halves = rows[:, : length // 2], rows[:, length // 2 :]
    log_density, fitted_to = np.empty(len(points)), []
    for half in halves:
        chosen = half.ravel()[:: stride_for_fitting(half.size, structure)]
        fitted_to.append(Draws.at(target, points[chosen]))
        log_density[chosen] = fitted_to[-1].log_density
        if len(others := np.setdiff1d(half, chosen)):
            log_density[others] = target.log_density(points[others])
    budget.spend(len(points), "fitting the proposal")
    if impossible := np.count_nonzero(~np.isfinite(log_density)):
        raise DrawsError(
            f"The model's density is zero or undefined at {impossible} of the {len(points)} draws, "
            "so they are not from this model. Sample it again."
        )
    rhat = check_chains(target, draws, log_density, structure.watched)
    # Popping frees the gradients of each half, which are as large as its draws.
    proposals = [fit_to_draws(fitted_to.pop(0), structure) for _ in halves]
    pairs = [
        Pair.of(target, proposal, points[held_out], log_density[held_out], structure.watched)
        for proposal, held_out in zip(proposals, halves[::-1], strict=True)
    ]
    estimate = replace(first_estimate(pairs, budget, rng), draws=draws, rhat=rhat)
    check_coverage(estimate)
    if any(FUNNEL in proposal.family for proposal in proposals):
        estimate = replace(estimate, unseen=unseen_mass(estimate, max_unseen))
    return estimate


def _resampled(
    target: Target,
    start: Array,
    budget: Budget,
    rng: np.random.Generator,
    *,
    count: int = DRAWS,
    settled: bool = True,
) -> Estimate:
    """From draws of our own sampler, which starts at these points. It gets two tries."""
    for _ in range(2):
        further = sample(
            target,
            start,
            rng,
            draws=count,
            advance=budget.advance,
            settled=settled,
            max_evaluations=budget.left,
        )
        budget.spend(further.evaluations, "sampling")
        try:
            return _cross_fitted(target, further.points, budget, rng, MAX_UNSEEN_AT_LAST)
        except ConvergenceError as error:
            start, settled, remaining = _flat(further.points), True, str(error)
    raise ConvergenceError(
        f"Further sampling did not mend that: {remaining}. Reparameterise the model "
        "(non-centre its funnels), raise target_accept, and sample again."
    )


def _more_posterior_draws(
    estimate: Estimate, budget: Budget, rng: np.random.Generator
) -> Estimate | None:
    """A `Remedy`: a new estimate from a larger sample, where that costs less than annealing."""
    count, size = estimate.draws[..., 0].size, estimate.draws.shape[2]
    is_annealing_cheaper = count >= DRAWS // 2 and estimate.overlap < THIN_OVERLAP
    if estimate.mcse <= budget.target_mcse or is_annealing_cheaper:
        return None
    # Draws that are not ours often have an ESS far below their number.
    growth = (estimate.mcse / (COSTLY_AIM * budget.target_mcse)) ** 2
    growth *= 1 if estimate.resampled else 0.5
    most = min(budget.left / 20, MAX_SAMPLED_VALUES / size, 16 * max(count, SPARING_DRAWS))
    wanted = int(min(max(DRAWS, count * growth), most))
    if wanted < (1.5 * count if estimate.resampled else DRAWS // 2):
        return None
    reason = estimate.resampled or f"{count:,} draws were too few for the precision asked"
    target, start = estimate.pairs[0].target, _flat(estimate.draws)
    try:
        larger = replace(_resampled(target, start, budget, rng, count=wanted), resampled=reason)
    except ConvergenceError:
        return None
    larger = bridge_until_precise(larger, budget, rng, [more_proposal_draws])
    return larger if larger.mcse < estimate.mcse else None
