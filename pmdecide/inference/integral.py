"""The integral of a target from its draws, to a promised precision."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.errors import ConvergenceError, DrawsError, InputError
from pmdecide.inference.annealing import Work, anneal
from pmdecide.inference.attempt import CLOSE_ENOUGH, Attempt, Job, attempt
from pmdecide.inference.bridge import bridge
from pmdecide.inference.flow.stack import Proposal
from pmdecide.inference.sampler import sample
from pmdecide.inference.soundness import LEAST_OVERLAP, MAX_RHAT, SuspectDrawsError
from pmdecide.numerics.target import Advance, Array, Target, affordable

__all__ = ["LEAST_OVERLAP", "MAX_EVALUATIONS", "MAX_RHAT", "Integral", "log_integral"]

MAX_EVALUATIONS = 2_000_000
FEWEST_DRAWS = 40
# Where evaluations are costly, about this many draws are tried before all of them are.
SPARING_DRAWS = 1000
# With less overlap than this, annealing buys precision more cheaply than further draws do.
OVERLAP_FOR_SAMPLING = 0.25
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
    family: str
    annealed: bool
    rhat: float
    proposal: Proposal
    posterior_log_ratio: Array
    proposal_log_ratio: Array
    points: Array
    resampled: str = ""


def log_integral(
    target: Target,
    draws: Array,
    rng: np.random.Generator,
    *,
    target_mcse: float = 0.01,
    max_evaluations: int = MAX_EVALUATIONS,
    advance: Advance | None = None,
    doubt: str = "",
) -> Integral:
    """Cross-fitted bridge sampling from draws shaped (chain, draw, size).

    Draws that fail a check, or against which the caller has a `doubt` such as divergences, only
    serve as the start of further sampling.
    """
    if not target_mcse > 0 or not max_evaluations > 0:
        raise InputError("target_mcse and max_evaluations must both be above 0.")
    if not draws.shape[2]:
        return _without_coordinates(target, draws)
    job = Job(target, rng, target_mcse, max_evaluations, advance or (lambda stage, done: None))
    if draws.shape[0] * draws.shape[1] < FEWEST_DRAWS or draws.shape[1] < 8:
        raise DrawsError(
            f"There are {draws.shape[0]} chains of {draws.shape[1]} draws. At least {FEWEST_DRAWS} "
            "draws, 8 to a chain, are needed to fit and check a proposal. Sample more."
        )
    try:
        if doubt:
            raise SuspectDrawsError(doubt)
        found = _bridged(job, draws)
    except SuspectDrawsError as suspect:
        try:
            found = _resampled(job, draws, str(suspect), 4000)
        except ConvergenceError as error:
            raise ConvergenceError(
                f"The draws can't be used as they are: {suspect}. {error}"
            ) from None
    return _finished(job, _sampled_further(job, found))


def _without_coordinates(target: Target, draws: Array) -> Integral:
    value = target.log_density(np.empty((1, 0)))
    proposal = Proposal(0, (), "none")
    return Integral(
        float(value[0]), 0, True, 1, np.inf, 1, "none", False, 1, proposal, value, value, draws
    )


def _bridged(job: Job, draws: Array, resampled: str = "") -> Attempt:
    """From a thinned part of the draws if that is precise enough, and otherwise from them all."""
    count = draws[..., 0].size
    stride = min(count // affordable(job.target, SPARING_DRAWS, count), draws.shape[1] // 16)
    if stride > 1:
        with suppress(SuspectDrawsError):
            found = attempt(job, draws[:, ::stride], resampled, per_draw=2)
            if found.error <= CLOSE_ENOUGH * job.target_mcse:
                return replace(found, draws=draws)
    return attempt(job, draws, resampled)


def _resampled(job: Job, draws: Array, reason: str, count: int) -> Attempt:
    """From draws of our own sampler, which starts at these. It gets two tries."""
    for _ in range(2):
        further = sample(
            job.target,
            draws.reshape(-1, draws.shape[2]),
            job.rng,
            draws=count,
            advance=job.advance,
            settled=True,
            max_evaluations=job.left,
        )
        draws, job.evaluations = further.points, job.evaluations + further.evaluations
        try:
            return _bridged(job, draws, reason)
        except SuspectDrawsError as suspect:
            remaining = str(suspect)
    raise ConvergenceError(
        f"Further sampling did not mend that: {remaining}. Reparameterise the model "
        "(non-centre its funnels), raise target_accept, and sample again."
    )


def _sampled_further(job: Job, found: Attempt) -> Attempt:
    """With more posterior draws, if the error is too wide and they are the cheaper cure."""
    for _ in range(2):
        count, size = found.draws[..., 0].size, found.draws.shape[2]
        if found.error <= job.target_mcse or (
            count >= 2000 and found.overlap < OVERLAP_FOR_SAMPLING
        ):
            break
        # Draws that are not ours are often worth far less than their number.
        growth = (found.error / (0.8 * job.target_mcse)) ** 2 * (1 if found.resampled else 0.5)
        most = min(job.left / 20, MAX_SAMPLED_VALUES / size, 16 * max(count, 1000))
        wanted = int(min(max(4000, count * growth), most))
        if wanted < (1.5 * count if found.resampled else 2000):
            break
        reason = found.resampled or f"{count:,} draws were too few for the precision asked"
        try:
            found = min(found, _resampled(job, found.draws, reason, wanted), key=lambda a: a.error)
        except ConvergenceError:
            break
    return found


def _finished(job: Job, found: Attempt) -> Integral:
    """Anneal if the error is still too wide, and refuse if even that leaves no overlap."""
    ratios: Work = [(half.at_posterior, half.at_proposal) for half in found.halves]
    paths = None
    if found.error > job.target_mcse:
        paths = anneal(found.halves, job.rng, job.target_mcse, job.left, job.tick)
    annealed = replace(found, bridges=[bridge(*pair) for pair in paths]) if paths else found
    if paths and (annealed.error < found.error or found.overlap < OVERLAP_FOR_SAMPLING):
        found, ratios = annealed, paths
    overlap = sum(b.effective_overlap for b in found.bridges)
    apart = abs(found.bridges[0].log_value - found.bridges[1].log_value)
    if not (overlap >= LEAST_OVERLAP and apart <= 10 * found.error + 1e-6):
        raise ConvergenceError(
            f"After {job.evaluations:,} evaluations the proposal and the posterior share "
            f"about {overlap:.0f} draws ({LEAST_OVERLAP} are needed), and the two halves of "
            f"the draws give estimates {apart:.2g} apart. Raise max_evaluations, sample more "
            "draws, or reparameterise the model so that its posterior is closer to normal."
        )
    return Integral(
        log_value=float(np.mean([b.log_value for b in found.bridges])),
        mcse=found.error,
        met_target=found.error <= job.target_mcse,
        overlap=found.overlap,
        effective_overlap=overlap,
        evaluations=job.evaluations,
        family=found.halves[0].proposal.family,
        annealed=ratios is paths,
        rhat=found.rhat,
        proposal=found.halves[0].proposal,
        posterior_log_ratio=np.concatenate([pair[0].ravel() for pair in ratios]),
        proposal_log_ratio=np.concatenate([pair[1][:4000] for pair in ratios]),
        points=found.draws,
        resampled=found.resampled,
    )
