"""The log integral of a target, to a given precision, by cross-fitted bridge sampling.

A normalising flow is fitted to each half of the draws, and bridged with the other half.
`log_integral` lists what is done where the draws fail a check, or the error is too wide.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmdecide.errors import ConvergenceError, DrawsError, InputError
from pmdecide.inference.annealing import anneal
from pmdecide.inference.bridge import (
    FIRST_PROPOSALS,
    LEAST_OVERLAP,
    Estimate,
    Pair,
    bridge_until_precise,
    first_estimate,
    more_draws,
)
from pmdecide.inference.budget import COSTLY_AIM, MAX_EVALUATIONS, SPARING_WORK, Budget
from pmdecide.inference.diagnostics import (
    MAX_UNSEEN,
    check_chains,
    check_coverage,
    stranded_error,
    unbridged_mass,
    unseen_mass,
)
from pmdecide.inference.flow.averaged import flow_of, with_tries
from pmdecide.inference.flow.fitting import (
    Draws,
    fit_to_draws,
    possible_necks,
    stride_for_fitting,
)
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.flow.structure import Structure, structure_at
from pmdecide.inference.hmc import CHAINS_RETURNED, ContinuedChains
from pmdecide.inference.sampler import DRAWS, sample
from pmdecide.inference.warm_start import WarmStart, warm_estimate
from pmdecide.target import SPARE_WORK, Advance, Array, Indices, Target, work_of

# Each half must still have a few draws to fit to, and a few to judge the fit.
FEWEST_DRAWS = 40
# Where evaluations are costly, about this many draws are tried before all of them are.
SPARING_DRAWS = 1000
# Our own draws are the last resort, so more of a funnel may be left to count as error.
MAX_UNSEEN_AT_LAST = 0.03
# A larger sample has this many times the draws, at about this cost each, and up to 320 MB of them.
SAMPLE_GROWTH, EVALUATIONS_PER_DRAW, MAX_SAMPLED_VALUES = 4, 20, 40_000_000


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
        return cls(
            log_value=estimate.log_value,
            mcse=estimate.mcse,
            met_target=estimate.mcse <= budget.target_mcse,
            overlap=estimate.overlap,
            effective_overlap=overlap,
            evaluations=budget.evaluations,
            annealed=bool(estimate.temperatures),
            rhat=estimate.rhat,
            proposal=flow_of(pairs[0].proposal),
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
    spare_work: float | None = None,
) -> Integral:
    """From `draws` of the target, shaped (chain, draw, size), or from those of a similar one.

    `doubt` is a reason to distrust the draws, such as divergences: they then only serve as the
    start of further sampling. A caller with a better fallback than that passes `resample=False`.
    `spare_work` may go on precision beyond the target. Where no fallback is left, this raises
    `ConvergenceError`.
    """
    if not target_mcse > 0 or not max_evaluations > 0:
        raise InputError("target_mcse and max_evaluations must both be above 0.")
    if not _starting_points(draws, warm_start).shape[1]:
        return _without_coordinates(target, draws, warm_start)
    if spare_work is None:
        spare_work = SPARING_WORK if draws is None else SPARE_WORK
    budget = Budget(target_mcse, max_evaluations, advance, spare_work=spare_work)

    estimate = _first_sound(target, draws, warm_start, budget, rng, doubt=doubt, resample=resample)
    # A warm start has one pair, and has continued its own chains as far as it could.
    chains = [ContinuedChains() for _ in estimate.pairs]
    remedies = [_larger_sample, anneal, more_draws(chains)] if len(chains) > 1 else []
    return Integral.of(bridge_until_precise(estimate, budget, rng, remedies), budget)


def _starting_points(draws: Array | None, warm_start: WarmStart | None) -> Array:
    if draws is None:
        if warm_start is None:
            raise TypeError("Pass draws or a warm start.")
        return warm_start.points
    if draws.shape[2]:
        _check_count(draws)
    return _flat(draws)


class _UnfitDrawsError(ConvergenceError):
    """The draws failed a check, but the proposal that was fitted to them can start others."""

    warm_start: WarmStart | None = None


def _first_sound(
    target: Target,
    draws: Array | None,
    warm_start: WarmStart | None,
    budget: Budget,
    rng: np.random.Generator,
    *,
    doubt: str,
    resample: bool,
) -> Estimate:
    """From the given draws, a warm start or our sampler: the first that passes its checks.

    Where draws were given and set aside, the estimate or the refusal says why.
    """
    start, cause = _starting_points(draws, warm_start), doubt
    if draws is not None and not doubt:
        try:
            return _cross_fitted(target, draws, budget, rng)
        except ConvergenceError as error:
            if not (resample or warm_start):
                raise
            cause, warm_start = str(error), warm_start or getattr(error, "warm_start", None)
    warm_start = (warm_start or WarmStart(_few(start))).tied_to(target, rng)
    try:
        try:
            estimate = warm_estimate(target, warm_start, budget, rng)
        except ConvergenceError:
            if not resample:
                raise
            estimate = _resampled(target, start, budget, rng, settled=draws is not None)
    except ConvergenceError as error:
        if draws is None:
            raise
        raise ConvergenceError(f"The draws can't be used as they are: {cause}. {error}") from None
    return estimate if draws is None else replace(estimate, resampled=cause)


def _few(points: Array) -> Array:
    return points[:: -(-len(points) // SPARING_DRAWS)]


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
    """Each half of every chain meets a proposal that was fitted to the other halves.

    Where a ratio is costly, a thinned part of the draws is bridged first, and may be enough.
    """
    budget.report("fitting the proposal")
    chains, length, size = draws.shape
    points, rows = draws.reshape(-1, size), np.arange(chains * length).reshape(chains, length)
    known = _KnownDensity(target, points, budget)
    log_density = known.at(rows[:, :: _strides(work_of(target), draws, budget)[0]])
    with np.errstate(all="ignore"):
        structure = structure_at(target, points, rng)
    rhat = check_chains(target, draws, log_density, structure.watched)
    structure = structure.with_latent(target, points, rng)
    halves = rows[:, : length // 2], rows[:, length // 2 : length // 2 * 2]
    flows = [known.fitted(half, structure) for half in halves]
    proposals = [with_tries(flow) for flow in flows]

    estimate = None
    try:
        for stride in _strides(work_of(target) + proposals[0].work, draws, budget):
            held_out = (half[:, ::stride] for half in halves[::-1])
            pairs = [
                Pair.of(target, proposal, points[own], known.at(own), structure.watched)
                for proposal, own in zip(proposals, held_out, strict=True)
            ]
            estimate = _bridged(pairs, estimate, budget, rng, is_thinned=stride > 1)
            check_coverage(estimate)
            if estimate.is_within(budget.target_mcse):
                break
        assert estimate
        estimate = replace(estimate, draws=draws, rhat=rhat)
        unseen = unseen_mass(estimate, possible_necks(flows, structure, points), max_unseen)
        unseen = max(unseen, unbridged_mass(estimate, structure))
    except ConvergenceError as error:
        unfit = _UnfitDrawsError(str(error))
        unfit.warm_start = WarmStart(_few(points), flows[0], structure=structure)
        raise unfit from None
    return replace(estimate, unseen=unseen)


def _bridged(
    pairs: list[Pair],
    earlier: Estimate | None,
    budget: Budget,
    rng: np.random.Generator,
    *,
    is_thinned: bool,
) -> Estimate:
    """With the proposals' draws of an earlier estimate, if there is one."""
    if earlier:
        pairs = [
            replace(new, at_proposal=old.at_proposal, marks=old.marks)
            for new, old in zip(pairs, earlier.pairs, strict=True)
        ]
    estimate = first_estimate(pairs, budget, rng)
    if is_thinned and budget.target_mcse < estimate.mcse < 2 * budget.target_mcse:
        # The proposal's draws are independent, so they are worth more than further given ones.
        total = min(FIRST_PROPOSALS, budget.left // 2)
        estimate = estimate.with_proposal_draws(int(total), budget, rng)
    return estimate


def _strides(work: int, draws: Array, budget: Budget) -> list[int]:
    """Through the draws: one that this work for each can afford, and then 1."""
    wanted = max(SPARING_DRAWS, 2 * budget.spare_work / work)
    stride = min(int(draws[..., 0].size / wanted), draws.shape[1] // 16)
    return [stride, 1] if stride > 1 else [1]


class _KnownDensity:
    """The target's log density at the draws, each evaluated at most once."""

    def __init__(self, target: Target, points: Array, budget: Budget) -> None:
        self._target, self._points, self._budget = target, points, budget
        self._values = np.full(len(points), np.nan)

    def at(self, rows: Indices) -> Array:
        if len(new := rows[np.isnan(self._values[rows])]):
            self._values[new] = self._target.log_density(self._points[new])
            self._budget.spend(len(new), "fitting the proposal")
        if not np.isfinite(self._values[rows]).all():
            impossible = np.count_nonzero(~np.isfinite(self._target.log_density(self._points)))
            raise DrawsError(
                f"The model's density is zero or undefined at {impossible} of the "
                f"{len(self._points)} draws, so they are not from this model. Sample it again."
            )
        return self._values[rows]

    def fitted(self, rows: Indices, structure: Structure) -> Proposal:
        """A proposal, from as many of these draws as it needs and their gradients can afford."""
        most = max(SPARING_DRAWS // 2, int(self._budget.spare_work / work_of(self._target)))
        chosen = rows.ravel()[:: max(stride_for_fitting(rows.size, structure), rows.size // most)]
        return fit_to_draws(Draws.at(self._target, self._points[chosen]), structure)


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


def _larger_sample(estimate: Estimate, budget: Budget, rng: np.random.Generator) -> Estimate | None:
    """A `Remedy` that starts afresh, where draws are too few to fit to or to weigh the tails."""
    count, size = estimate.draws[..., 0].size, estimate.draws.shape[2]
    # Some stranded draws do move, so they call for the cost only if they could use up the target.
    lasting = np.hypot(estimate.unseen, COSTLY_AIM * stranded_error(estimate))
    if count >= DRAWS // 2 and lasting <= COSTLY_AIM * budget.target_mcse:
        return None
    wanted = max(DRAWS, SAMPLE_GROWTH * count)
    if budget.left < EVALUATIONS_PER_DRAW * wanted or wanted * size > MAX_SAMPLED_VALUES:
        return None
    reason = estimate.resampled or f"{count:,} draws were too few for the precision asked"
    target, start = estimate.pairs[0].target, _flat(estimate.draws)
    try:
        larger = replace(_resampled(target, start, budget, rng, count=wanted), resampled=reason)
    except ConvergenceError:
        return None
    return larger if larger.mcse < estimate.mcse else None
