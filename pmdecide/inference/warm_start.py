"""The integral of a target, with draws, from the draws or the proposal of a similar one.

A neighbour's proposal needs only a linear correction, which the gradients give (Fisher-divergence
variational inference), and chains that start from a close proposal need no warm-up. Such short
chains can't find what the proposal misses, so the checks here are stricter than for given draws.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import softmax

from pmdecide.errors import ConvergenceError
from pmdecide.inference.bridge import (
    Estimate,
    Pair,
    bridge_until_precise,
    first_estimate,
    more_proposal_draws,
)
from pmdecide.inference.budget import Budget
from pmdecide.inference.diagnostics import (
    DISTRUST,
    MAX_UNSEEN,
    TAIL_PROBES,
    TailMass,
    check_chains,
    check_coverage,
    unseen_mass,
)
from pmdecide.inference.flow import linear
from pmdecide.inference.flow.fitting import CONDITIONAL, FUNNEL, Draws, fit_to_draws
from pmdecide.inference.flow.proposal import Layer, Proposal
from pmdecide.inference.flow.structure import Structure, structure_at
from pmdecide.inference.hmc import QUARTER_TURN, Ensemble, State, Trace
from pmdecide.inference.sampler import DRAWS
from pmdecide.inference.weights import log_mean, systematic_rows
from pmdecide.stats.mcse import drift
from pmdecide.target import Array, Indices, Target

# So many short chains show a drift, and their own error, by how they differ.
CHAINS = 256
FEWEST_STARTS = 128
# A warm start that fails must leave enough work for the fallback.
FEWEST_EVALUATIONS = 120_000
MAX_CORRECTIONS = 6
# Variances of log p - log q: past correcting, usable, and beyond mending.
EXACT, USABLE, HOPELESS = 0.01, 1.0, 30.0
# With less overlap, chains this short have not forgotten that they began at the proposal.
LEAST_SHARED = 0.6
# Short chains do not reach the tails that the proposal misses, so their mass counts as error.
MAX_TAIL_MASS = 0.001
# A witness marks a peak that the proposal misses if the ratio there is this far above the integral.
MISSED = 6.0


@dataclass(frozen=True)
class WarmStart:
    """What is known of a target from a similar one.

    Attributes
    ----------
    points
        Rough draws, shaped (points, size).
    proposal
        The similar target's, if its coordinates are the same.
    draws
        How many draws of the target itself are wanted.
    witnesses
        The answer must account for any peak that these lie in. By default they are `points`.
    refits
        How often the proposal may be fitted afresh, beyond its linear corrections.
    """

    points: Array
    proposal: Proposal | None = None
    draws: int = DRAWS
    witnesses: Array | None = None
    refits: int = 4


def warm_estimate(
    target: Target, start: WarmStart, budget: Budget, rng: np.random.Generator
) -> Estimate:
    """An estimate that meets the target. Otherwise this raises `ConvergenceError`."""
    points, proposal = start.points, start.proposal
    if len(points) < FEWEST_STARTS or not np.ptp(points, axis=0).all():
        raise ConvergenceError("there are too few distinct points for a warm start")
    if budget.left < FEWEST_EVALUATIONS:
        raise ConvergenceError("too few evaluations are allowed for a warm start")
    failure = ConvergenceError("no proposal comes close to the target")
    try:
        with np.errstate(all="ignore"):
            structure = structure_at(target, points, rng)
            if proposal is None or proposal.size != points.shape[1]:
                proposal = fit_to_draws(Draws.at(target, points), structure)
            first = _corrected(target, proposal, structure.watched, budget, rng)
            for candidate in _close_candidates(first, structure, start.refits, budget, rng):
                try:
                    return _checked_estimate(candidate, start, structure, budget, rng)
                except ConvergenceError as error:
                    failure = error
    except np.linalg.LinAlgError:
        raise ConvergenceError("the fit of a proposal broke down") from None
    raise failure


@dataclass(frozen=True)
class _Candidate:
    """A proposal on trial: chains at its own draws, and the variance of log p - log q there."""

    pilots: Ensemble
    misfit: float
    tails: TailMass

    @property
    def is_usable(self) -> bool:
        return self.misfit < USABLE and self.tails.mass < MAX_TAIL_MASS

    @property
    def shortfall(self) -> float:
        return self.misfit + 5 * EXACT * min(self.tails.mass, 1.0) / MAX_TAIL_MASS

    def sample(self, draws: int, budget: Budget, rng: np.random.Generator) -> Trace:
        """From chains that start at the pilots, resampled by their importance weights."""
        rows = systematic_rows(np.cumsum(softmax(self.pilots.state.log_ratio)), CHAINS, rng)
        step_size = QUARTER_TURN if self.misfit < 10 * EXACT else 0.8
        chains = self.pilots.take(rng.permutation(rows))
        chains, _ = replace(chains, step_size=step_size, max_steps=6, evaluations=0).warmup(rng, 3)
        chains, trace = chains.sample(rng, -(-draws // CHAINS))
        budget.spend(chains.evaluations, "sampling")
        return trace

    def points_to_fit(self, budget: Budget, rng: np.random.Generator) -> Array:
        """Draws, of which a few are from the tails that it misses, to show their gradients."""
        points, tails = self.sample(DRAWS // 2, budget, rng).flat, self.tails
        if MAX_TAIL_MASS / 4 < tails.mass < np.inf:
            edges = np.cumsum(tails.shares) / tails.mass
            rows = np.unique(systematic_rows(edges, len(points) // 50, rng))
            points[rng.choice(len(points), len(rows), replace=False)] = tails.points[rows]
        return points


def _close_candidates(
    candidate: _Candidate,
    structure: Structure,
    refits: int,
    budget: Budget,
    rng: np.random.Generator,
) -> Iterator[_Candidate]:
    """Proposals worth a bridge, each fitted to the chains of the last for as long as that helps."""
    target = candidate.pilots.target
    # With many coordinates a fit is dearer, and leaves more of a misfit anyway.
    close = np.clip(candidate.pilots.proposal.size / 250, EXACT, 10 * EXACT)
    for round_ in range(refits):
        if candidate.misfit < (10 * EXACT if round_ else close) and candidate.is_usable:
            yield candidate
        if not candidate.misfit < HOPELESS:
            return
        proposal = fit_to_draws(Draws.at(target, candidate.points_to_fit(budget, rng)), structure)
        before, candidate = candidate, _corrected(target, proposal, structure.watched, budget, rng)
        if before.is_usable and candidate.shortfall > 0.7 * before.shortfall:
            candidate = min(before, candidate, key=lambda each: each.shortfall)
            break
    if candidate.is_usable:
        yield candidate


def _checked_estimate(
    candidate: _Candidate,
    start: WarmStart,
    structure: Structure,
    budget: Budget,
    rng: np.random.Generator,
) -> Estimate:
    """The proposal has never seen these draws, so one bridge serves with no cross-fitting."""
    target, proposal, watched = (
        candidate.pilots.target,
        candidate.pilots.proposal,
        structure.watched,
    )
    trace = candidate.sample(start.draws, budget, rng)
    log_density = trace.log_ratio.ravel() + proposal.log_density(trace.flat)
    rhat = check_chains(target, trace.joined, log_density, watched)
    ends = np.dstack([trace.points[..., watched], trace.log_ratio])[:, [0, -1]]
    z, chance = drift(np.sign(ends[:, 1] - ends[:, 0]))
    if z > 1.5 + chance:
        raise ConvergenceError("the chains drift away from the proposal")
    pair = Pair.of(target, proposal, trace.points, log_density, watched)
    # A warm start is often one of many, so it spends less on precision that was not asked for.
    estimate = first_estimate([pair], budget, rng, spare=3 * DRAWS)
    estimate = replace(estimate, draws=trace.joined, rhat=rhat)
    if estimate.overlap < LEAST_SHARED:
        raise ConvergenceError(f"the overlap is only {estimate.overlap:.0%}")
    check_coverage(estimate)
    unseen = 0.0
    if FUNNEL in proposal.family:
        unseen = unseen_mass(estimate, MAX_UNSEEN)
    elif CONDITIONAL in proposal.family:
        # Short chains may stop before the neck of a funnel that the proposal does not know of.
        may_have_neck = any(family.parents for family in structure.families)
        unseen = unseen_mass(estimate, np.inf, distrust=1.0 if may_have_neck else DISTRUST)
    estimate = replace(estimate, unseen=float(np.hypot(unseen, candidate.tails.mass)))
    estimate = bridge_until_precise(estimate, budget, rng, [more_proposal_draws])
    if not estimate.is_within(budget.target_mcse):
        raise ConvergenceError(f"the error is still {estimate.mcse:.2g}")
    _check_peaks(estimate, start.points if start.witnesses is None else start.witnesses)
    return estimate


def _check_peaks(estimate: Estimate, witnesses: Array) -> None:
    (pair,) = estimate.pairs
    log_density = pair.target.log_density(witnesses)
    is_missed = log_density - pair.proposal.log_density(witnesses) > estimate.log_value + MISSED
    if (is_missed & (log_density > np.quantile(pair.log_density, 0.05))).mean() > 0.002:
        raise ConvergenceError("they miss a peak")


def _corrected(
    target: Target, proposal: Proposal, watched: Indices, budget: Budget, rng: np.random.Generator
) -> _Candidate:
    """The proposal, with linear corrections for as long as they help."""
    best, least = pilots, misfit = _pilots(target, proposal, budget, rng)
    for _ in range(MAX_CORRECTIONS):
        if not EXACT < misfit < np.inf:
            break
        proposal = replace(proposal, layers=(*proposal.layers, *_correction(pilots.state)))
        before, (pilots, misfit) = misfit, _pilots(target, proposal, budget, rng)
        if misfit < least:
            best, least = pilots, misfit
        if misfit > 0.6 * before and least < HOPELESS:
            break
    tails = TailMass.probed(target, best.proposal, log_mean(best.state.log_ratio), watched, rng)
    budget.spend(TAIL_PROBES, "fitting the proposal")
    return _Candidate(best, least, tails)


def _pilots(
    target: Target, proposal: Proposal, budget: Budget, rng: np.random.Generator
) -> tuple[Ensemble, float]:
    """Chains at antithetic draws of the proposal, and the variance of their log ratios."""
    normals = rng.standard_normal((proposal.size, CHAINS))
    pilots = Ensemble.from_normals(target, proposal, np.hstack([normals, -normals]).T)
    budget.spend(pilots.evaluations, "fitting the proposal")
    log_ratio = pilots.state.log_ratio
    low = np.quantile(np.maximum(log_ratio, -1e30), 0.1)
    # A few draws that fall where the target has no mass cost little, however far they fall.
    return pilots, float(np.maximum(log_ratio, low - 2).var()) if low > -1e30 else np.inf


def _correction(pilots: State) -> list[Layer]:
    """Linear layers that would make the target a standard normal, if it were any normal."""
    usable = pilots.log_ratio >= np.quantile(np.maximum(pilots.log_ratio, -1e30), 0.02)
    state, gradient = pilots.normals[:, usable], (pilots.gradient - pilots.normals)[:, usable]
    rows = np.arange(len(state))
    if 8 * len(state) <= state.shape[1]:
        return [linear.fit_stretch(rows, state, gradient)]
    stretch = linear.fit_low_rank(rows, state, gradient)
    stretch.inverse(state)
    stretch.forward(state.copy())[1](gradient)
    scale = np.sqrt(state.std(axis=1) / (gradient.std(axis=1) + 1e-12))
    shift = state.mean(axis=1) + scale**2 * gradient.mean(axis=1)
    return [stretch, linear.Diagonal(shift[:, None], scale[:, None])]
