"""One attempt at an integral: the best that proposal draws can do for given posterior draws."""

from dataclasses import dataclass

import numpy as np

from pmdecide.errors import DrawsError
from pmdecide.inference.bridge import Bridge
from pmdecide.inference.crossfit import Half, combined_error
from pmdecide.inference.proposal import Draws, fit_to_draws, stride_for_fitting, structure_at
from pmdecide.inference.soundness import check_chains, check_coverage, unseen_mass
from pmdecide.numerics.target import Advance, Array, Target, affordable

# Work aims this far inside the target, so that the real error is within it too.
MARGIN = 0.6
CLOSE_ENOUGH = 0.7
FIRST_PROPOSALS = 2000
FEWEST_PROPOSALS = 500
MAX_PROPOSALS_PER_DRAW = 40
# The most mass that may lie unseen in a funnel: for the given draws, and for our own.
MAX_UNSEEN = 0.004
MAX_UNSEEN_AT_LAST = 0.03


@dataclass(frozen=True)
class Attempt:
    """`resampled` is why the given draws were replaced by `draws`, or "" if they were not."""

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
class Job:
    """A target to integrate, the precision asked, and the work spent on it so far."""

    target: Target
    rng: np.random.Generator
    target_mcse: float
    max_evaluations: int
    advance: Advance
    evaluations: int = 0

    @property
    def left(self) -> int:
        return self.max_evaluations - self.evaluations

    def tick(self, count: int, stage: str = "annealing") -> None:
        self.evaluations += count
        self.advance(stage, 0.3 + 0.7 * self.evaluations / (self.evaluations + 100_000))


def attempt(
    job: Job, draws: Array, resampled: str = "", per_draw: int = MAX_PROPOSALS_PER_DRAW
) -> Attempt:
    """Takes up to `per_draw` proposal draws for each of `draws`. Raises `SuspectDrawsError`."""
    job.advance("fitting the proposal", 0.1)
    halves, rhat = _halves(job, draws)
    size = draws.shape[2]
    first = affordable(job.target, 2 * FEWEST_PROPOSALS, 2 * FIRST_PROPOSALS) // 2
    bridges = _draw(job, halves, first)
    # Precision beyond the target is taken where it is cheap.
    cheap = min(6000 if resampled else 20_000, 2_000_000 // size, job.left // 2)
    fine = job.target_mcse * float(np.clip(size / 300, 0.1, 0.25))
    wanted = first * (combined_error(bridges) / fine) ** 2
    bridges = _draw(job, halves, int(min(affordable(job.target, 0, 2 * cheap) // 2, wanted)))
    check_coverage(halves, bridges)
    most = MAX_UNSEEN_AT_LAST if resampled else MAX_UNSEEN
    unseen = unseen_mass(halves, bridges, draws.reshape(-1, size), most)
    while count := _proposals_needed(job, halves, bridges, per_draw):
        bridges = _draw(job, halves, count)
    return Attempt(draws, halves, bridges, rhat, unseen, resampled)


def _halves(job: Job, draws: Array) -> tuple[list[Half], float]:
    target, (chains, length, size) = job.target, draws.shape
    points = draws.reshape(-1, size)
    with np.errstate(all="ignore"):
        structure = structure_at(target, points, job.rng)
    rows = np.arange(len(points)).reshape(chains, length)
    sides = rows[:, : length // 2].ravel(), rows[:, length // 2 :].ravel()
    log_density, fitted_to = np.empty(len(points)), []
    for side in sides:
        chosen = side[:: stride_for_fitting(len(side), structure)]
        fitted_to.append(Draws(points[chosen], *target.value_and_gradient(points[chosen])))
        log_density[chosen] = fitted_to[-1].log_density
        if len(others := np.setdiff1d(side, chosen)):
            log_density[others] = target.log_density(points[others])
    job.evaluations += len(points)
    if (bad := np.count_nonzero(~np.isfinite(log_density))) > 0:
        raise DrawsError(
            f"The model's density is zero or undefined at {bad} of the {len(points)} draws, so "
            "they are not from this model. Sample it again."
        )
    rhat = check_chains(target, draws, log_density, structure.watched)
    proposals = [fit_to_draws(fitted_to.pop(0), structure) for _ in sides]
    halves = [
        Half(target, proposal, points[held], log_density[held], chains, structure.watched)
        for proposal, held in zip(proposals, sides[::-1], strict=True)
    ]
    return halves, rhat


def _draw(job: Job, halves: list[Half], total: int) -> list[Bridge]:
    """Bring each half up to `total` proposal draws."""
    for half in halves:
        while (count := min(total - len(half.at_proposal), 20_000)) > 0:
            half.draw_more(count, job.rng)
            job.tick(count, "bridging")
    return [half.solve() for half in halves]


def _proposals_needed(job: Job, halves: list[Half], bridges: list[Bridge], per_draw: int) -> int:
    """Proposal draws a half that would meet the target, or 0 if none are worth drawing."""
    error, now = combined_error(bridges), len(halves[0].at_proposal)
    if error <= CLOSE_ENOUGH * job.target_mcse:
        return 0

    def variance(factor: float) -> float:
        return sum(h.variance_with(b, factor) for h, b in zip(halves, bridges, strict=True))

    draws = max(FIRST_PROPOSALS, halves[0].at_posterior.size)
    most = min(job.left / 2 + now, per_draw * draws)
    factors = 1.5 ** np.arange(1, 12)
    for aim in (MARGIN, 0.95):
        for factor in factors[factors * now <= most]:
            reached = error * np.sqrt(variance(factor) / variance(1.0))
            if error > aim * job.target_mcse >= reached:
                return int(min(factor, 6) * now)
    return 0
