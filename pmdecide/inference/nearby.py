"""The integral of a target, with draws, from the draws or the proposal of a similar one.

A neighbour's proposal needs only a linear correction, which the gradients give, and chains that
start from a close proposal need no warm-up. Where it is not that close there is no answer here, and
the caller samples from scratch.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from pmdecide.inference.attempt import MARGIN, MAX_UNSEEN
from pmdecide.inference.crossfit import Half
from pmdecide.inference.flow import linear
from pmdecide.inference.flow.stack import Layer, Proposal
from pmdecide.inference.flow.structure import Structure
from pmdecide.inference.hamiltonian import QUARTER_TURN, Chains, adapted, jittered, move
from pmdecide.inference.integral import Integral
from pmdecide.inference.outskirts import PROBES, Outskirts
from pmdecide.inference.proposal import Draws, fit_to_draws, structure_at
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.inference.soundness import (
    SuspectDrawsError,
    check_chains,
    check_coverage,
    unseen_mass,
)
from pmdecide.inference.weights import log_mean, systematic_rows
from pmdecide.numerics.means import drift
from pmdecide.numerics.target import Array, Indices, Target, affordable

CHAINS, TUNING_MOVES, MAX_STEPS = 256, 3, 6
FEWEST_STARTS = 128
MAX_CORRECTIONS, MAX_REFITS = 6, 4
# Variances of log p - log q: past correcting, usable, and beyond mending.
EXACT, USABLE, HOPELESS = 0.01, 1.0, 30.0
LEAST_SHARED = 0.6
MAX_PROPOSALS = 60_000
# Short chains do not reach the outskirts, so their mass counts as error.
MAX_OUTSKIRTS = 0.001
NECK_DRAWS = 4
# A witness marks a peak that the proposal misses if the ratio there is this far above the integral.
MISSED = 6.0


def nearby_integral(
    target: Target,
    start: Array,
    rng: np.random.Generator,
    *,
    target_mcse: float,
    max_evaluations: int,
    proposal: Proposal | None = None,
    draws: int = 4000,
    witnesses: Array | None = None,
    refits: int = MAX_REFITS,
) -> Integral | None:
    """From rough draws shaped (points, size), or None if any check fails.

    The answer must account for any peak that `witnesses` lie in. By default they are `start`.
    """
    if len(start) < FEWEST_STARTS or not start.shape[1] or not np.ptp(start, axis=0).all():
        return None
    if max_evaluations < 2 * MAX_PROPOSALS:
        return None
    witnesses = start if witnesses is None else witnesses
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        structure = structure_at(target, start, rng)
        if proposal is None or proposal.size != start.shape[1]:
            proposal = fit_to_draws(_at(target, start), structure)
        for run in _close_runs(_Run(target, proposal, structure.watched, rng), structure, refits):
            with suppress(SuspectDrawsError):
                return _bridged(run, witnesses, draws, target_mcse)
    return None


def _close_runs(run: "_Run", structure: Structure, refits: int) -> Iterator["_Run"]:
    """Proposals worth a bridge, each fitted to the chains of the last for as long as that helps."""
    # With many coordinates a fit is dearer, and leaves more of a misfit anyway.
    close = np.clip(run.proposal.size / 250, EXACT, 10 * EXACT)
    for round_ in range(refits):
        if run.misfit < (10 * EXACT if round_ else close) and run.is_usable:
            yield run
        if not run.misfit < HOPELESS:
            return
        proposal = fit_to_draws(_at(run.target, run.lessons()), structure)
        before, run = run, _Run(run.target, proposal, run.watched, run.rng)
        if before.is_usable and run.shortfall() > 0.7 * before.shortfall():
            run = min(before, run, key=_Run.shortfall)
            break
    if run.is_usable:
        yield run


def _at(target: Target, points: Array) -> Draws:
    return Draws(points, *target.value_and_gradient(points))


def _bridged(run: "_Run", witnesses: Array, draws: int, target_mcse: float) -> Integral:
    """The proposal has never seen these draws, so one bridge serves with no cross-fitting."""
    target, proposal, size = run.target, run.proposal, run.proposal.size
    (by_chain, ratios), watched = run.collect(draws), run.watched
    flat, points = by_chain.reshape(-1, size), by_chain.reshape(CHAINS_RETURNED, -1, size)
    heights = ratios.ravel() + proposal.log_density(flat)
    rhat = check_chains(target, points, heights, watched)
    half = Half(target, proposal, flat, heights, CHAINS, watched)
    ends = np.dstack([by_chain[..., watched], half.at_posterior])[:, [0, -1]]
    surprise, chance = drift(np.sign(ends[:, 1] - ends[:, 0]))
    if surprise > 1.5 + chance:
        raise SuspectDrawsError("the chains drift away from the proposal")
    half.draw_more(affordable(target, 500, draws // 2), run.rng)
    found = half.solve()
    # Precision beyond the target is taken where it is cheap.
    spare = affordable(target, 0, min(12_000, 2_000_000 // size))
    cheap = float(np.clip(size / 300, 0.1, 0.25)), spare
    for aim, most in (cheap, *[(MARGIN, MAX_PROPOSALS)] * 2):
        now = len(half.at_proposal)
        wanted = int(min(most, 1.3 * now * (found.mcse / (aim * target_mcse)) ** 2))
        if found.mcse > aim * target_mcse and wanted > now and found.overlap >= LEAST_SHARED:
            half.draw_more(wanted - now, run.rng)
            found = half.solve()
    check_coverage([half], [found])
    unseen = unseen_mass([half], [found], flat, MAX_UNSEEN)
    if "conditional" in proposal.family:
        # Short chains may stop before the neck of a funnel that the proposal does not know of.
        unseen = max(unseen, half.unexplored(found, flat).max(), NECK_DRAWS / len(flat))
    mcse = float(np.linalg.norm([found.mcse, unseen, run.outskirts.mass]))
    if not (mcse <= 0.9 * target_mcse and found.overlap >= LEAST_SHARED):
        raise SuspectDrawsError(f"the error is {mcse:.2g} at an overlap of {found.overlap:.0%}")
    seen = target.log_density(witnesses)
    is_missed = seen - proposal.log_density(witnesses) > found.log_value + MISSED
    if (is_missed & (seen > np.quantile(heights, 0.05))).mean() > 0.002:
        raise SuspectDrawsError("they miss a peak")
    return Integral(
        log_value=found.log_value,
        mcse=mcse,
        met_target=True,
        overlap=found.overlap,
        effective_overlap=found.effective_overlap,
        evaluations=run.evaluations + len(half.at_proposal),
        family=proposal.family,
        annealed=False,
        rhat=rhat,
        proposal=proposal,
        posterior_log_ratio=half.at_posterior.ravel(),
        proposal_log_ratio=half.at_proposal[:4000],
        points=points,
    )


class _Run:
    """A proposal, corrected for as long as that helps, and chains that start from its draws."""

    def __init__(
        self, target: Target, proposal: Proposal, watched: Indices, rng: np.random.Generator
    ) -> None:
        self.target, self.proposal, self.watched, self.rng = target, proposal, watched, rng
        self.evaluations = PROBES
        self.pilots, self.misfit = pilots, misfit = self._tried(proposal)
        for _ in range(MAX_CORRECTIONS):
            if not EXACT < misfit < np.inf:
                break
            proposal = replace(proposal, layers=(*proposal.layers, *_correction(pilots)))
            before, (pilots, misfit) = misfit, self._tried(proposal)
            if misfit < self.misfit:
                self.proposal, self.pilots, self.misfit = proposal, pilots, misfit
            if misfit > 0.6 * before and self.misfit < HOPELESS:
                break
        rough = log_mean(self.pilots.log_ratio)
        self.outskirts = Outskirts.probed(target, self.proposal, rough, watched, rng)

    @property
    def is_usable(self) -> bool:
        return self.misfit < USABLE and self.outskirts.mass < MAX_OUTSKIRTS

    def shortfall(self) -> float:
        return self.misfit + 5 * EXACT * min(self.outskirts.mass, 1.0) / MAX_OUTSKIRTS

    def lessons(self) -> Array:
        """Draws to fit to. A few are from the outskirts, whose gradients show the tails."""
        points, outskirts = self.collect(2000)[0].reshape(-1, self.proposal.size), self.outskirts
        if MAX_OUTSKIRTS / 4 < outskirts.mass < np.inf:
            edges = np.cumsum(outskirts.shares) / outskirts.mass
            rows = np.unique(systematic_rows(edges, len(points) // 50, self.rng))
            points[self.rng.choice(len(points), len(rows), replace=False)] = outskirts.points[rows]
        return points

    def _tried(self, proposal: Proposal) -> tuple[Chains, float]:
        """Draws in opposite pairs, and the variance of their log ratios."""
        normals = self.rng.standard_normal((proposal.size, CHAINS))
        pilots = Chains.at(self.target, proposal, np.hstack([normals, -normals]))
        self.evaluations += 2 * CHAINS
        low = np.quantile(np.maximum(pilots.log_ratio, -1e30), 0.1)
        # A few draws that fall where the target has no mass cost little, however far they fall.
        return pilots, float(np.maximum(pilots.log_ratio, low - 2).var()) if low > -1e30 else np.inf

    def collect(self, draws: int) -> tuple[Array, Array]:
        """Draws shaped (chain, draw, size), and log p - log q at each."""
        rows = systematic_rows(np.cumsum(softmax(self.pilots.log_ratio)), CHAINS, self.rng)
        rows = self.rng.permutation(rows)
        chains = Chains(*(values[..., rows] for values in vars(self.pilots).values()))
        longest = QUARTER_TURN if self.misfit < 10 * EXACT else 0.8
        points = np.empty((CHAINS, -(-draws // CHAINS), self.proposal.size))
        ratios = np.empty(points.shape[:2])
        for i in range(-TUNING_MOVES, points.shape[1]):
            count = int(min(np.ceil(QUARTER_TURN / longest - 0.2), MAX_STEPS))
            step = jittered(min(longest, QUARTER_TURN / count), CHAINS, self.rng)
            chains, acceptance = move(
                self.target, self.proposal, chains, self.rng, step=step, count=count
            )
            self.evaluations += count * CHAINS
            if i < 0:
                longest = float(adapted(longest, acceptance.mean(), rate=2.0))
            else:
                points[:, i], ratios[:, i] = chains.points.T, chains.log_ratio
        return points, ratios


def _correction(pilots: Chains) -> list[Layer]:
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
