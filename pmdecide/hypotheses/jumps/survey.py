"""Inclusion probabilities to a precision, by enumerating the sub-models or by searching them."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import expit

from pmdecide.errors import ConvergenceError
from pmdecide.hypotheses.jumps.frames import Frames, Spikes, SubModels
from pmdecide.hypotheses.jumps.prior import Included, InclusionPrior, every_submodel
from pmdecide.hypotheses.jumps.total import log_total
from pmdecide.hypotheses.jumps.walk import Sweep, Walk, keys
from pmdecide.inference.bridge import Bridge
from pmdecide.inference.integral import LEAST_OVERLAP
from pmdecide.numerics.batches import serial_blas
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance, Array

CHAINS, COPIES = 128, 4
# A round has this many sweeps, and among them this many Gibbs steps over the list.
SWEEPS, LISTINGS = 8, 2
HELD_CHAINS = 64
MAX_ROUNDS = 24
TOP_MODELS = 100
# Sub-models are dropped from the list while they hold less than this in all.
NEGLIGIBLE = 1e-4
# Below these, an exclusion or an inclusion is integrated by chains that are held in it.
RARE_EXCLUSION, LOOSE_LOG_ODDS = 0.002, 0.15
FEWEST_DRAWS_A_CHAIN = 4


@dataclass(frozen=True)
class Survey:
    """The posterior over sub-models. `models` are the most probable ones, in that order."""

    probability: Array
    mcse: Array
    log_odds: Array
    log_odds_mcse: Array
    models: Included
    model_probability: Array
    model_mcse: Array


@dataclass(frozen=True)
class _Run:
    """One copy of the chains, with what it has seen. Only `visited` grows with every sweep.

    Attributes
    ----------
    kept
        The sweeps of the first round, and the last of each later one.
    chances, inclusion, listed
        Sums over rounds of each chain's means: in its sweeps, and in its Gibbs steps over the list.
    """

    walk: Walk
    kept: list[Sweep]
    visited: list[Included]
    chances: Array
    inclusion: Array
    listed: Array

    def then(self, more: "_Run") -> "_Run":
        return _Run(
            more.walk,
            self.kept + more.kept[-1:],
            self.visited + more.visited,
            self.chances + more.chances,
            self.inclusion + more.inclusion,
            self.listed + more.listed,
        )


def survey(
    spikes: Spikes,
    points: Array,
    prior: InclusionPrior,
    rng: np.random.Generator,
    *,
    enumerate_all: bool,
    target_mcse: float,
    describe: Callable[[int], str],
    advance: Advance,
    executor: Executor | None,
) -> tuple[Survey, Array]:
    """From draws of the full model. Also returns points shaped (chain, draw, size)."""
    count = len(spikes.columns)
    listed = every_submodel(count) if enumerate_all else None
    advance("warming up", 0.1)
    walk = _started(spikes, points, prior, rng)
    if not walk.warm_up(rng, listed):
        raise ConvergenceError(
            "The chains over sub-models were still drifting after their warm-up."
        )
    if listed is not None:
        listed = _worth_listing(walk, listed, rng)
    earlier = np.vstack([walk.sweep(rng).included for _ in range(4)])
    # The jobs are fixed copies of the chains, so that the number of workers changes nothing.
    walks, runs = [walk] * COPIES, list[_Run]()
    for round_ in range(MAX_ROUNDS):
        jobs, more = zip(walks, rng.spawn(COPIES), strict=True), []
        for run in map_jobs(partial(_carry_on, listed), jobs, executor):
            more.append(run)
            done = 0.7 - 0.4 / (1 + round_ + len(more) / COPIES)
            advance("enumerating" if enumerate_all else "searching", done)
        runs = list(map(_Run.then, runs, more)) if runs else more
        walks, (found, slowest) = [run.walk for run in runs], _estimates(runs, listed)
        # Enumeration takes twice the precision asked, while that is cheap.
        wanted = target_mcse / 2 if enumerate_all and round_ < 3 else target_mcse
        if slowest is None and found.mcse.max() <= wanted:
            break
    if slowest is not None:
        raise ConvergenceError(f"Chains disagree about {describe(slowest)}, and rarely switch it.")
    rare = (found.probability > 1 - RARE_EXCLUSION) | ~(found.log_odds_mcse < LOOSE_LOG_ODDS)
    if rare.any():
        whole = log_total(walk, earlier, [s for run in runs for s in run.kept[:SWEEPS]], rng)
        held = [(int(j), bool(found.probability[j] < 0.5)) for j in np.flatnonzero(rare)]
        jobs_held = zip(held, rng.spawn(len(held)), strict=True)
        for i, part in enumerate(map_jobs(partial(_held_total, walk), jobs_held, executor)):
            advance("integrating the rare sub-models", 0.7 + 0.3 * i / len(held))
            _put_rare(found, *held[i], part, whole, describe)
    return found, np.stack([_points(run) for run in runs])


def _started(
    spikes: Spikes, points: Array, prior: InclusionPrior, rng: np.random.Generator
) -> Walk:
    """Chains start from the full model, the empty one and all between, so that traps show."""
    frames, states = Frames.begin(spikes, points)
    states = states[rng.choice(len(states), CHAINS, replace=len(states) < CHAINS)]
    included = np.ones((CHAINS, len(spikes.columns)), bool)
    frames, states = frames.refitted(included, states)
    walk = Walk(frames, prior, included, states)
    tried = rng.random(included.shape) < np.linspace(0, 2, CHAINS)[:, None]
    # A start that is hopeless would only spoil the first fits.
    loss = walk.log_density(included, states) - walk.log_density(tried, states)
    walk.included = np.where(loss[:, None] < 10 + included.shape[1], tried, included)
    return walk


def _worth_listing(walk: Walk, listed: Included, rng: np.random.Generator) -> Included:
    """A sub-model that is dropped in error is still visited, and counted by its visits."""
    chances = walk.copy(slice(None, None, 4)).choose_among(listed, rng)[1].mean(axis=0)
    order = np.argsort(chances)
    kept = order[np.cumsum(chances[order]) > NEGLIGIBLE]
    return listed[np.union1d(kept, order[-TOP_MODELS // 4 :])]


@serial_blas()
def _carry_on(listed: Included | None, job: tuple[Walk, np.random.Generator]) -> _Run:
    walk, rng, sweeps = job[0].copy(), job[1], []
    inclusion = np.zeros(walk.included.shape)
    shares = np.zeros((CHAINS, 0 if listed is None else len(listed)))
    for _ in range(LISTINGS):
        sweeps += [walk.sweep(rng) for _ in range(SWEEPS // LISTINGS)]
        if listed is not None:
            own = walk.included.astype(float)
            rows, chances = walk.choose_among(listed, rng)
            own[rows] = chances @ listed
            inclusion += own / LISTINGS
            shares[rows] += chances / LISTINGS
    chances = np.mean([sweep.chances for sweep in sweeps], axis=0)
    return _Run(walk, sweeps, [sweep.included for sweep in sweeps], chances, inclusion, shares)


def _mean_and_error(by_chain: Array) -> tuple[Array, Array]:
    """Copies of a chain share its past, so they count as one."""
    return by_chain.mean(axis=0), by_chain.std(axis=0, ddof=1) / np.sqrt(len(by_chain))


def _estimates(runs: list[_Run], listed: Included | None) -> tuple[Survey, int | None]:
    """The estimates so far, and an element whose chains have not mixed, if there is one."""
    visited = np.array([included for run in runs for included in run.visited])
    rounds = len(visited) // SWEEPS
    chances = np.sum([run.chances for run in runs], axis=0) / rounds
    (probability, mcse), (rest, rest_mcse) = map(_mean_and_error, chances)
    mcse = np.where(probability < 0.5, mcse, rest_mcse)
    stuck = visited.mean(axis=0).var(axis=0) * FEWEST_DRAWS_A_CHAIN * 2 - probability * rest
    stuck[np.minimum(probability, rest) < RARE_EXCLUSION] = 0
    if listed is None:
        _, first, counts = np.unique(keys(visited).ravel(), return_index=True, return_counts=True)
        top = first[np.argsort(-counts, kind="stable")[:TOP_MODELS]]
        listed = visited.reshape(-1, visited.shape[2])[top]
        by_chain = (keys(visited)[..., None] == keys(listed)).mean(axis=0)
    else:
        summed, error = _mean_and_error(np.sum([run.inclusion for run in runs], axis=0) / rounds)
        better = np.minimum(summed, 1 - summed) > 100 * NEGLIGIBLE
        probability, rest = (
            np.where(better, summed, probability),
            np.where(better, 1 - summed, rest),
        )
        mcse = np.where(better, error, mcse)
        by_chain = np.sum([run.listed for run in runs], axis=0) / rounds
    shares, errors = _mean_and_error(by_chain)
    top = np.argsort(-shares, kind="stable")[:TOP_MODELS]
    with np.errstate(divide="ignore", invalid="ignore"):
        log_odds, log_odds_mcse = np.log(probability) - np.log(rest), mcse / (probability * rest)
    found = Survey(
        probability, mcse, log_odds, log_odds_mcse, listed[top], shares[top], errors[top]
    )
    return found, int(stuck.argmax()) if stuck.max() > 0 else None


@serial_blas()
def _held_total(walk: Walk, job: tuple[tuple[int, bool], np.random.Generator]) -> Bridge | None:
    """The evidence of all sub-models with one switch held, or None if the chains never settle."""
    (column, value), rng = job
    chains = HELD_CHAINS if walk.structure is None else CHAINS
    walk = walk.copy(slice(chains))
    walk.held, walk.included[:, column] = (column,), value
    if not walk.warm_up(rng):
        return None
    earlier, sweeps = np.vstack([walk.sweep(rng).included for _ in range(4)]), []
    for _ in range(6):
        sweeps += [walk.sweep(rng) for _ in range(SWEEPS)]
        found = log_total(walk, earlier, sweeps, rng)
        if found.mcse < LOOSE_LOG_ODDS / 2 and found.effective_overlap >= LEAST_OVERLAP:
            break
    return found


def _put_rare(
    found: Survey,
    column: int,
    value: bool,
    part: Bridge | None,
    whole: Bridge,
    describe: Callable[[int], str],
) -> None:
    if part is None or min(part.effective_overlap, whole.effective_overlap) < LEAST_OVERLAP:
        found.log_odds[column] = found.log_odds_mcse[column] = np.nan
        return
    log_share, error = part.log_value - whole.log_value, np.hypot(part.mcse, whole.mcse)
    sign = 1 if value else -1
    seen = expit(sign * found.log_odds[column]) + 4 * found.mcse[column] + RARE_EXCLUSION
    if log_share - 4 * error > np.log(seen) or log_share > np.log(0.5):
        raise ConvergenceError(
            f"The chains never found the sub-models {'with' if value else 'without'} "
            f"{describe(column)}, which hold much of the posterior."
        )
    share = np.exp(log_share)
    found.log_odds[column] = sign * (log_share - np.log1p(-share))
    found.log_odds_mcse[column] = error / (1 - share)
    found.probability[column], found.mcse[column] = expit(found.log_odds[column]), share * error


def _points(run: _Run) -> Array:
    """One chain of draws: the copy's chains laid end to end, at sweeps spread over its run."""
    chosen = run.kept[-SWEEPS:]
    points = [SubModels(run.walk.frames, s.included).points(s.states) for s in chosen]
    return np.stack(points, axis=1).reshape(CHAINS * len(chosen), -1)
