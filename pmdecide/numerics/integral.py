"""The integral of a target from its draws, to a promised precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from pmdecide.errors import ConvergenceError, DrawsError, InputError
from pmdecide.numerics.annealing import Annealer
from pmdecide.numerics.bridge import Bridge, bridge
from pmdecide.numerics.crossfit import Half
from pmdecide.numerics.means import split_rhat
from pmdecide.numerics.proposal import Draws, fit_to_draws, structure_at
from pmdecide.numerics.sampler import sample
from pmdecide.numerics.target import Array, Indices, Target
from pmdecide.numerics.transport.stack import Proposal

MAX_EVALUATIONS = 2_000_000
FEWEST_DRAWS = 40
LEAST_OVERLAP = 30
MAX_RHAT = 1.05
MAX_DISCREPANCY = 4.5
MAX_WATCHED = 16
# Work aims this far inside the target, so that the real error is within it too.
MARGIN = 0.7
FIRST_PROPOSALS = 2000

Advance = Callable[[str, float], None]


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


class _Suspect(Exception):
    """The draws can't carry an estimate as they are."""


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
            raise _Suspect(doubt)
        return job.estimate(draws, may_resample=True)
    except _Suspect as suspect:
        reason = str(suspect)
    try:
        further = sample(
            target, draws.reshape(-1, draws.shape[2]), rng, advance=job.advance, keep_modes=True
        )
        job.evaluations += further.evaluations
        return replace(job.estimate(further.points, may_resample=False), resampled=reason)
    except ConvergenceError as error:
        raise ConvergenceError(f"The draws can't be used as they are: {reason}. {error}") from None
    except _Suspect as suspect:
        raise ConvergenceError(
            f"The draws can't be used as they are: {reason}. Further sampling did not mend that: "
            f"{suspect}. Reparameterise the model (non-centre its funnels), raise target_accept, "
            "and sample again."
        ) from None


def _without_coordinates(target: Target, draws: Array) -> Integral:
    value = target.log_density(np.empty((1, 0)))
    proposal = Proposal(0, (), "none")
    return Integral(
        float(value[0]), 0, True, 1, np.inf, 1, "none", False, 1, proposal, value, value, draws
    )


def _combined_error(bridges: Sequence[Bridge]) -> float:
    """Each half's draws also fitted the other's proposal, which correlates part of their errors."""
    variance = sum(1.5 * b.posterior_variance + b.proposal_variance for b in bridges)
    return float(np.sqrt(variance)) / len(bridges)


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

    def estimate(self, draws: Array, *, may_resample: bool) -> Integral:
        self.advance("fitting the proposal", 0.1)
        halves, rhat = self._halves(draws)
        bridges = self._draw(halves, FIRST_PROPOSALS)
        # Precision beyond the target is taken where it is cheap.
        spare = min(20_000, 10_000_000 // draws.shape[2], self._left // 2)
        wanted = FIRST_PROPOSALS * (_combined_error(bridges) / (0.1 * self.target_mcse)) ** 2
        bridges = self._draw(halves, int(min(spare, wanted)))
        self._check_coverage(halves, bridges)
        while count := self._proposals_needed(halves, bridges):
            bridges = self._draw(halves, count)
        ratios = [(half.at_posterior, half.at_proposal) for half in halves]
        annealed = _combined_error(bridges) > self.target_mcse
        if annealed and may_resample and draws[..., 0].size < 2000 and self._left > 100_000:
            raise _Suspect(f"{draws[..., 0].size} draws are too few for the precision asked")
        if annealed:
            paths = self._anneal(halves, bridges)
            annealed = paths is not None
            ratios = paths or ratios
            bridges = [bridge(*pair) for pair in ratios]
        self._check_overlap(bridges)
        mcse = max(_combined_error(bridges), 1e-9)
        return Integral(
            log_value=float(np.mean([b.log_value for b in bridges])),
            mcse=mcse,
            met_target=mcse <= self.target_mcse,
            overlap=float(np.mean([b.overlap for b in bridges])),
            effective_overlap=sum(b.effective_overlap for b in bridges),
            evaluations=self.evaluations,
            family=halves[0].proposal.family,
            annealed=annealed,
            rhat=rhat,
            proposal=halves[0].proposal,
            posterior_log_ratio=np.concatenate([pair[0].ravel() for pair in ratios]),
            proposal_log_ratio=np.concatenate([pair[1][:4000] for pair in ratios]),
            points=draws,
        )

    def _name(self, watched: Indices, column: int) -> str:
        if column >= len(watched):
            return "the log density"
        return repr(self.target.names[self.target.blocks[watched[column]]])

    def _halves(self, draws: Array) -> tuple[list[Half], float]:
        chains, length, size = draws.shape
        points = draws.reshape(-1, size)
        everything = Draws(points, *self.target.value_and_gradient(points))
        self.evaluations += len(points) + size
        if (bad := np.count_nonzero(~np.isfinite(everything.log_density))) > 0:
            raise DrawsError(
                f"The model's density is zero or undefined at {bad} of the {len(points)} draws, so "
                "they are not from this model. Sample it again."
            )
        structure = structure_at(self.target, points, self.rng)
        watched = np.argsort(structure.rank)[:MAX_WATCHED]
        rhat = self._check_chains(draws, everything.log_density, watched)
        rows = np.arange(len(points)).reshape(chains, length)
        first, second = rows[:, : length // 2].ravel(), rows[:, length // 2 :].ravel()
        return [
            Half(
                self.target,
                fit_to_draws(everything[fit], structure),
                everything[held],
                chains,
                watched,
            )
            for fit, held in ((first, second), (second, first))
        ], rhat

    def _check_chains(self, draws: Array, log_density: Array, watched: Indices) -> float:
        """R-hat of the hyperparameters, the log density and whatever else differs most by chain."""
        spread = draws.std(axis=(0, 1))
        if not spread.all():
            raise _Suspect(
                f"{self._name(np.arange(len(spread)), int(spread.argmin()))} never moves"
            )
        apart = np.argsort(-draws.mean(axis=1).std(axis=0) / spread)[:4]
        columns = np.union1d(watched, apart)
        rhat = split_rhat(np.dstack([draws[..., columns], log_density.reshape(draws.shape[:2])]))
        if not rhat.max() <= MAX_RHAT:
            name = self._name(columns, int(rhat.argmax()))
            raise _Suspect(
                f"chains disagree about {name} (R-hat {rhat.max():.2f}, limit {MAX_RHAT})"
            )
        return float(rhat.max())

    def _check_coverage(self, halves: list[Half], bridges: list[Bridge]) -> None:
        if min(b.effective_overlap for b in bridges) < LEAST_OVERLAP:
            return
        differences, variances = zip(*map(Half.discrepancies, halves, bridges), strict=True)
        surprise = np.abs(np.sum(differences, axis=0)) / np.sqrt(np.sum(variances, axis=0))
        # A proposal that is the target needs nothing from the draws, and its ratios are all ties.
        surprise[-1] *= halves[0].at_posterior.std() > 1e-3
        if surprise.max() > MAX_DISCREPANCY:
            name = self._name(halves[0].watched, int(surprise.max(axis=1).argmax()))
            raise _Suspect(
                f"they miss part of the posterior of {name} (by {surprise.max():.1f} standard errors)"
            )

    def _check_overlap(self, bridges: list[Bridge]) -> None:
        overlap = sum(b.effective_overlap for b in bridges)
        apart = abs(bridges[0].log_value - bridges[1].log_value)
        if overlap >= LEAST_OVERLAP and apart <= 10 * _combined_error(bridges) + 1e-6:
            return
        raise ConvergenceError(
            f"After {self.evaluations:,} evaluations the proposal and the posterior share about "
            f"{overlap:.0f} draws ({LEAST_OVERLAP} are needed), and the two halves of the draws give "
            f"estimates {apart:.2g} apart. Raise max_evaluations, sample more draws, or "
            "reparameterise the model so that its posterior is closer to normal."
        )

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
        error, now = _combined_error(bridges), len(halves[0].at_proposal)
        if error <= (MARGIN + 0.1) * self.target_mcse:
            return 0

        def variance(factor: float) -> float:
            """Meng and Wong's formula, at `factor` times the proposal draws."""
            total = 0.0
            for half, solved in zip(halves, bridges, strict=True):
                worth = now * np.exp(solved.log_value - solved.balance)
                share = expit(solved.balance + np.log(factor) - half.at_posterior).mean() + 1e-300
                total += max(1 / (worth * share) - 1 / worth - 1 / (factor * now), 1e-12 / factor)
            return total

        # Annealing takes about this many evaluations, with a gradient worth three densities.
        spread = np.mean([np.subtract(*np.quantile(h.at_posterior, [0.84, 0.16])) for h in halves])
        affordable = min(self._left, 20 * (spread / 2 / self.target_mcse) ** 2 + 100_000) / 2 + now
        factors = 1.5 ** np.arange(1, 20)
        for aim in (MARGIN, 0.95):
            for factor in factors[factors * now <= affordable]:
                reached = error * np.sqrt(variance(factor) / variance(1.0))
                if error > aim * self.target_mcse >= reached:
                    return int(min(factor, 6) * now)
        return 0

    def _anneal(
        self, halves: list[Half], bridges: list[Bridge]
    ) -> list[tuple[Array, Array]] | None:
        """The work in both directions for each half, or None if the limit allows nothing better."""
        annealers = [
            Annealer.tuned(self.target, half.proposal, other.held_out.points, self.rng)
            for half, other in zip(halves, halves[::-1], strict=True)
        ]
        starts = [half.proposal.to_normal(half.held_out.points)[0] for half in halves]
        paths = 2 * sum(map(len, starts))
        steps = max(annealer.count for annealer in annealers)

        def run(temperatures: int, stride: int) -> list[tuple[Array, Array]]:
            found = []
            for half, annealer, start in zip(halves, annealers, starts, strict=True):
                start = start.reshape(half.chains, -1, start.shape[1])[:, ::stride]
                start = start.reshape(-1, start.shape[2])
                fresh = self.rng.standard_normal(start.shape)
                down = annealer.work(start, temperatures, self.rng, upward=False, tick=self._tick)
                up = annealer.work(fresh, temperatures, self.rng, upward=True, tick=self._tick)
                found.append((np.nan_to_num(down, neginf=np.inf).reshape(half.chains, -1), up))
            return found

        best, best_error = None, _combined_error(bridges)
        # Pilots on a few paths find how many temperatures all of them will need.
        temperatures, stride = 6, max(1, min(paths // 600, halves[0].at_posterior.shape[1] // 8))
        while (most := int(self._left * stride / (paths * steps))) >= 2:
            at_limit = temperatures >= most
            temperatures = min(temperatures, most)
            found = run(temperatures, stride)
            error = _combined_error([bridge(*pair) for pair in found])
            if stride == 1:
                if error < best_error:
                    best, best_error = found, error
                if at_limit or error <= self.target_mcse:
                    break
            growth = min((error / (0.8 * self.target_mcse)) ** 2 / stride, 1e3)
            if (
                stride > 1
                and growth > 3
                and 12 * temperatures < self._left / (paths * steps) * stride / 4
            ):
                temperatures *= 3
                continue
            temperatures = int(np.ceil(temperatures * max(growth, 1.5 if stride == 1 else 0.5)))
            stride = 1
        return best
