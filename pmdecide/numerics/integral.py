"""The integral of a target from its draws, to a promised precision."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from pmdecide.errors import ConvergenceError, DrawsError, InputError
from pmdecide.numerics.annealing import Work, anneal
from pmdecide.numerics.bridge import Bridge, bridge
from pmdecide.numerics.crossfit import Half, combined_error
from pmdecide.numerics.proposal import Draws, fit_to_draws, stride_for_fitting, structure_at
from pmdecide.numerics.sampler import sample
from pmdecide.numerics.soundness import (
    LEAST_OVERLAP,
    MAX_RHAT,
    SuspectDrawsError,
    check_chains,
    check_coverage,
    unseen_mass,
)
from pmdecide.numerics.target import Advance, Array, Target
from pmdecide.numerics.transport.stack import Proposal

__all__ = ["LEAST_OVERLAP", "MAX_EVALUATIONS", "MAX_RHAT", "Integral", "log_integral"]

MAX_EVALUATIONS = 2_000_000
FEWEST_DRAWS = 40
# Work aims this far inside the target, so that the real error is within it too.
MARGIN = 0.6
FIRST_PROPOSALS = 2000
MAX_PROPOSALS_PER_DRAW = 40
# With less overlap than this, annealing buys precision more cheaply than further draws do.
OVERLAP_FOR_SAMPLING = 0.25
# The most mass that may lie unseen in a funnel: for the given draws, and for our own.
MAX_UNSEEN = 0.004
MAX_UNSEEN_AT_LAST = 0.03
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
    job = _Job(target, rng, target_mcse, max_evaluations, advance or (lambda stage, done: None))
    if draws.shape[0] * draws.shape[1] < FEWEST_DRAWS or draws.shape[1] < 8:
        raise DrawsError(
            f"There are {draws.shape[0]} chains of {draws.shape[1]} draws. At least {FEWEST_DRAWS} "
            "draws, 8 to a chain, are needed to fit and check a proposal. Sample more."
        )
    try:
        if doubt:
            raise SuspectDrawsError(doubt)
        found = job.bridged(draws)
    except SuspectDrawsError as suspect:
        try:
            found = job.resampled(draws, str(suspect), 4000)
        except ConvergenceError as error:
            raise ConvergenceError(
                f"The draws can't be used as they are: {suspect}. {error}"
            ) from None
    return job.finished(job.sampled_further(found))


def _without_coordinates(target: Target, draws: Array) -> Integral:
    value = target.log_density(np.empty((1, 0)))
    proposal = Proposal(0, (), "none")
    return Integral(
        float(value[0]), 0, True, 1, np.inf, 1, "none", False, 1, proposal, value, value, draws
    )


@dataclass(frozen=True)
class _Attempt:
    draws: Array
    halves: list[Half]
    bridges: list[Bridge]
    rhat: float
    unseen: float
    resampled: str = ""

    @property
    def error(self) -> float:
        return float(np.hypot(combined_error(self.bridges), self.unseen))

    @property
    def overlap(self) -> float:
        return float(np.mean([b.overlap for b in self.bridges]))


@dataclass
class _Job:
    target: Target
    rng: np.random.Generator
    target_mcse: float
    max_evaluations: int
    advance: Advance
    evaluations: int = 0

    @property
    def _left(self) -> int:
        return self.max_evaluations - self.evaluations

    def bridged(self, draws: Array, resampled: str = "") -> _Attempt:
        """The best that proposal draws alone can do for these posterior draws."""
        self.advance("fitting the proposal", 0.1)
        halves, rhat = self._halves(draws)
        size = draws.shape[2]
        bridges = self._draw(halves, FIRST_PROPOSALS)
        # Precision beyond the target is taken where it is cheap.
        cheap = min(6000 if resampled else 20_000, 2_000_000 // size, self._left // 2)
        fine = self.target_mcse * float(np.clip(size / 300, 0.1, 0.25))
        wanted = FIRST_PROPOSALS * (combined_error(bridges) / fine) ** 2
        bridges = self._draw(halves, int(min(cheap, wanted)))
        check_coverage(halves, bridges)
        most = MAX_UNSEEN_AT_LAST if resampled else MAX_UNSEEN
        unseen = unseen_mass(halves, bridges, draws.reshape(-1, size), most)
        while count := self._proposals_needed(halves, bridges):
            bridges = self._draw(halves, count)
        return _Attempt(draws, halves, bridges, rhat, unseen, resampled)

    def resampled(self, draws: Array, reason: str, count: int) -> _Attempt:
        """From draws of our own sampler, which starts at these. It gets two tries."""
        for _ in range(2):
            further = sample(
                self.target,
                draws.reshape(-1, draws.shape[2]),
                self.rng,
                draws=count,
                advance=self.advance,
                settled=True,
                max_evaluations=self._left,
            )
            draws, self.evaluations = further.points, self.evaluations + further.evaluations
            try:
                return self.bridged(draws, reason)
            except SuspectDrawsError as suspect:
                remaining = str(suspect)
        raise ConvergenceError(
            f"Further sampling did not mend that: {remaining}. Reparameterise the model "
            "(non-centre its funnels), raise target_accept, and sample again."
        )

    def sampled_further(self, found: _Attempt) -> _Attempt:
        """With more posterior draws, if the error is too wide and they are the cheaper cure."""
        for _ in range(2):
            count, size = found.draws[..., 0].size, found.draws.shape[2]
            if found.error <= self.target_mcse or (
                count >= 2000 and found.overlap < OVERLAP_FOR_SAMPLING
            ):
                break
            # Draws that are not ours are often worth far less than their number.
            growth = (found.error / (0.8 * self.target_mcse)) ** 2 * (1 if found.resampled else 0.5)
            most = min(self._left / 20, MAX_SAMPLED_VALUES / size, 16 * max(count, 1000))
            wanted = int(min(max(4000, count * growth), most))
            if wanted < (1.5 * count if found.resampled else 2000):
                break
            reason = found.resampled or f"{count:,} draws were too few for the precision asked"
            with suppress(ConvergenceError):
                found = min(
                    found, self.resampled(found.draws, reason, wanted), key=lambda a: a.error
                )
                continue
            break
        return found

    def finished(self, found: _Attempt) -> Integral:
        """Anneal if the error is still too wide, and refuse if even that leaves no overlap."""
        ratios: Work = [(half.at_posterior, half.at_proposal) for half in found.halves]
        paths = None
        if found.error > self.target_mcse:
            paths = anneal(found.halves, self.rng, self.target_mcse, self._left, self._tick)
        annealed = replace(found, bridges=[bridge(*pair) for pair in paths]) if paths else found
        if paths and (annealed.error < found.error or found.overlap < OVERLAP_FOR_SAMPLING):
            found, ratios = annealed, paths
        overlap = sum(b.effective_overlap for b in found.bridges)
        apart = abs(found.bridges[0].log_value - found.bridges[1].log_value)
        if not (overlap >= LEAST_OVERLAP and apart <= 10 * found.error + 1e-6):
            raise ConvergenceError(
                f"After {self.evaluations:,} evaluations the proposal and the posterior share "
                f"about {overlap:.0f} draws ({LEAST_OVERLAP} are needed), and the two halves of "
                f"the draws give estimates {apart:.2g} apart. Raise max_evaluations, sample more "
                "draws, or reparameterise the model so that its posterior is closer to normal."
            )
        return Integral(
            log_value=float(np.mean([b.log_value for b in found.bridges])),
            mcse=found.error,
            met_target=found.error <= self.target_mcse,
            overlap=found.overlap,
            effective_overlap=overlap,
            evaluations=self.evaluations,
            family=found.halves[0].proposal.family,
            annealed=ratios is paths,
            rhat=found.rhat,
            proposal=found.halves[0].proposal,
            posterior_log_ratio=np.concatenate([pair[0].ravel() for pair in ratios]),
            proposal_log_ratio=np.concatenate([pair[1][:4000] for pair in ratios]),
            points=found.draws,
            resampled=found.resampled,
        )

    def _halves(self, draws: Array) -> tuple[list[Half], float]:
        chains, length, size = draws.shape
        points = draws.reshape(-1, size)
        log_density = self.target.log_density(points)
        self.evaluations += len(points)
        if (bad := np.count_nonzero(~np.isfinite(log_density))) > 0:
            raise DrawsError(
                f"The model's density is zero or undefined at {bad} of the {len(points)} draws, so "
                "they are not from this model. Sample it again."
            )
        structure = structure_at(self.target, points, self.rng)
        rhat = check_chains(self.target, draws, log_density, structure.watched)
        rows = np.arange(len(points)).reshape(chains, length)
        first, second = rows[:, : length // 2].ravel(), rows[:, length // 2 :].ravel()
        halves = []
        for fit, held in ((first, second), (second, first)):
            chosen = points[fit[:: stride_for_fitting(len(fit), structure)]]
            proposal = fit_to_draws(
                Draws(chosen, *self.target.value_and_gradient(chosen)), structure
            )
            self.evaluations += len(chosen)
            halves.append(
                Half(
                    self.target,
                    proposal,
                    points[held],
                    log_density[held],
                    chains,
                    structure.watched,
                )
            )
        return halves, rhat

    def _draw(self, halves: list[Half], total: int) -> list[Bridge]:
        """Bring each half up to `total` proposal draws."""
        for half in halves:
            while (count := min(total - len(half.at_proposal), 20_000)) > 0:
                half.draw_more(count, self.rng)
                self._tick(count, "bridging")
        return [half.solve() for half in halves]

    def _tick(self, count: int, stage: str = "annealing") -> None:
        self.evaluations += count
        self.advance(stage, 0.3 + 0.7 * self.evaluations / (self.evaluations + 100_000))

    def _proposals_needed(self, halves: list[Half], bridges: list[Bridge]) -> int:
        """Proposal draws a half that would meet the target, or 0 if none are worth drawing."""
        error, now = combined_error(bridges), len(halves[0].at_proposal)
        if error <= (MARGIN + 0.1) * self.target_mcse:
            return 0

        def variance(factor: float) -> float:
            return sum(h.variance_with(b, factor) for h, b in zip(halves, bridges, strict=True))

        draws = max(FIRST_PROPOSALS, halves[0].at_posterior.size)
        affordable = min(self._left / 2 + now, MAX_PROPOSALS_PER_DRAW * draws)
        factors = 1.5 ** np.arange(1, 12)
        for aim in (MARGIN, 0.95):
            for factor in factors[factors * now <= affordable]:
                reached = error * np.sqrt(variance(factor) / variance(1.0))
                if error > aim * self.target_mcse >= reached:
                    return int(min(factor, 6) * now)
        return 0
