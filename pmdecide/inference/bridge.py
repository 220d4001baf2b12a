"""Bridge sampling: a log integral from draws of a target and of a proposal, to a given precision.

The bridge is the optimal one (Bennett 1976; Meng and Wong 1996), with the draws of the target
weighted by their ESS. It is solved as a root in one unknown, not by the usual iteration. Draws
must be held out: a proposal that was fitted to them would bias the estimate. ::

    estimate = first_estimate([Pair.of(target, proposal, draws)], budget, rng)
    estimate = bridge_until_precise(estimate, budget, rng, [more_draws(chains)])
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from pmdecide.batches import batch_size, fitting, map_batches
from pmdecide.caching import cached_property
from pmdecide.inference.budget import Budget
from pmdecide.stats.mcse import effective_size, mean_error
from pmdecide.target import Array, Indices, Target, work_of

# With fewer draws than this where both samples have some, the formula for the error fails.
LEAST_OVERLAP = 30
# Proposal draws for each pair: at first, by what the target costs, and then where they are cheap.
FEWEST_PROPOSALS, FIRST_PROPOSALS, SPARE_PROPOSALS = 500, 2000, 20_000
# A sample grows by at least and at most these factors at a time, since the forecast is rough.
LEAST_GROWTH, MOST_GROWTH = 1.25, 3.0
# It grows towards this share of the target error, so that one more round seldom follows.
AIM_OF_GROWTH = 0.95
# Each half's draws also fitted the other's proposal, which correlates part of their errors.
CROSS_FIT_INFLATION = 1.5
# However well all the draws agree, the next may depart from them by this share.
LEAST_DEPARTURE = 0.1


@dataclass(frozen=True)
class Bridge:
    """The log of the target's integral, from log p - log q at draws of each.

    Attributes
    ----------
    posterior_variance, proposal_variance
        What each sample adds to the variance of `log_value`.
    overlap
        1 for identical distributions and 0 for disjoint ones.
    effective_overlap
        About how many draws lie where both samples have some. The error formula can't exceed
        about 1 however wrong the estimate is, so it is this that says whether to believe it.
    balance
        The log ratio at which a draw is as likely to come from either sample.
    """

    log_value: float
    posterior_variance: float
    proposal_variance: float
    overlap: float
    effective_overlap: float
    balance: float

    @property
    def mcse(self) -> float:
        return float(np.sqrt(self.posterior_variance + self.proposal_variance))


def bridge(at_posterior: Array, at_proposal: Array) -> Bridge:
    """Solve the bridge equation.

    `at_posterior` is shaped (chain, draw) and may be autocorrelated. `at_proposal` holds
    independent draws, with -inf for those outside the target's support.
    """
    at_posterior, at_proposal = (
        np.clip(at_posterior, -1e30, 1e30),
        np.clip(at_proposal, -1e30, 1e30),
    )
    ess = float(effective_size(expit(np.median(at_posterior) - at_posterior)))
    ess = min(ess, at_posterior.size)

    def excess(balance: float) -> float:
        from_proposal = expit(at_proposal - balance).sum() + 1e-300
        from_posterior = ess * expit(balance - at_posterior).mean() + 1e-300
        # The last term keeps a slope where neither sample is within reach of the other.
        return float(np.log(from_proposal) - np.log(from_posterior) - 1e-12 * (balance - middle))

    middle, reach = float(np.median(at_posterior)), 4.0
    while excess(middle - reach) < 0 or excess(middle + reach) > 0:
        reach *= 8
    balance = brentq(excess, middle - reach, middle + reach, xtol=1e-8, maxiter=500)
    log_value = balance + np.log(ess / at_proposal.size)
    posterior, proposal = expit(balance - at_posterior), expit(at_proposal - balance)
    if min(posterior.mean(), proposal.mean()) < 1e-100:
        return Bridge(log_value, np.inf, np.inf, 0.0, 0.0, balance)
    posterior_variance = (mean_error(posterior) / posterior.mean()) ** 2 + _missed(posterior)
    proposal_variance = proposal.var() / proposal.size / proposal.mean() ** 2 + _missed(proposal)
    return Bridge(
        log_value=float(log_value),
        posterior_variance=float(posterior_variance),
        proposal_variance=float(proposal_variance),
        overlap=min(1.0, 2 * float(expit(log_value - at_posterior).mean())),
        effective_overlap=float(proposal.sum()),
        balance=balance,
    )


def _missed(terms: Array) -> float:
    """The variance from a region that holds a draw or two, which a sample may have missed.

    Its term is taken to depart from the mean by as much as the furthest that was seen.
    """
    departure = np.abs(terms / terms.mean() - 1).max()
    return float(np.clip(departure, LEAST_DEPARTURE, 1) / terms.size) ** 2


class Distribution(Protocol):
    """What a bridge needs of a proposal: a normalised density that can be drawn from."""

    @property
    def size(self) -> int: ...

    def draw(self, rng: np.random.Generator, count: int) -> tuple[Array, Array]:
        """Independent points shaped (count, size), and the log density of each."""

    def log_density(self, points: Array) -> Array: ...


@dataclass(frozen=True)
class Pair:
    """Held-out draws of a target, and a proposal with the draws made of it so far.

    Attributes
    ----------
    target
        Only its `log_density` is used, so its points may have discrete coordinates too.
    points, log_density
        The draws that the pair began with, grouped by chain, and log p at each.
    at_posterior, at_proposal
        log p - log q at the target's draws, shaped (chain, draw), and at the proposal's.
    watched, marks
        The coordinates on which diagnostics compare the samples; and those, then log p, at each
        draw of the proposal.
    """

    target: Target
    proposal: Distribution
    points: Array
    log_density: Array
    at_posterior: Array
    at_proposal: Array
    watched: Indices
    marks: Array

    @classmethod
    def of(
        cls,
        target: Target,
        proposal: Distribution,
        draws: Array,
        log_density: Array | None = None,
        watched: Indices | None = None,
    ) -> "Pair":
        """From draws shaped (chain, draw, size), with the target's log density if that is known."""
        points = draws.reshape(-1, draws.shape[2])
        log_density = target.log_density(points) if log_density is None else log_density.ravel()
        log_ratio = np.nan_to_num(log_density - proposal.log_density(points), nan=np.inf)
        at_posterior = log_ratio.reshape(draws.shape[:2])
        watched = np.arange(0) if watched is None else watched
        return cls.known(target, proposal, points, log_density, at_posterior, watched)

    @classmethod
    def known(
        cls,
        target: Target,
        proposal: Distribution,
        points: Array,
        log_density: Array,
        at_posterior: Array,
        watched: Indices,
    ) -> "Pair":
        """From draws whose ratios are known already."""
        marks = np.empty((0, len(watched) + 1))
        return cls(target, proposal, points, log_density, at_posterior, np.empty(0), watched, marks)

    @cached_property
    def solved(self) -> Bridge:
        return bridge(self.at_posterior, self.at_proposal)

    @property
    def work(self) -> int:
        """Of log p - log q at one point."""
        return work_of(self.target) + getattr(self.proposal, "work", 0)

    def at(self, points: Array) -> Array:
        """log p - log q at further draws of the target, shaped (points, size)."""
        return Pair.of(self.target, self.proposal, points[None]).at_posterior[0]

    def continued(self, log_ratio: Array) -> "Pair":
        """With the ratios along further chains, shaped (chain, draw).

        Those carry on from the pair's chains, or from each of its first draws. Every draw is then
        followed by its descendants, so that the error allows for their likeness.
        """
        joined = np.hstack([self.at_posterior.reshape(len(log_ratio), -1), log_ratio])
        return replace(self, at_posterior=joined.reshape(len(self.at_posterior), -1))

    def with_proposal_draws(self, count: int, rng: np.random.Generator) -> "Pair":
        size = 4 * batch_size(self.proposal.size)
        size = min(size, fitting(self.proposal.size), -(-count // 2))
        streams = rng.spawn(-(-count // size))

        def run(part: slice) -> Array:
            points, log_q = self.proposal.draw(streams[part.start // size], part.stop - part.start)
            log_p = self.target.log_density(points)
            return np.column_stack([points[:, self.watched], log_p, log_q])

        found = np.vstack(map_batches(run, count, size))
        with np.errstate(invalid="ignore"):
            log_ratio = found[:, -2] - found[:, -1]
        has_failed = np.isnan(log_ratio) | (log_ratio == np.inf)
        at_proposal = np.append(self.at_proposal, np.where(has_failed, -np.inf, log_ratio))
        return replace(self, at_proposal=at_proposal, marks=np.vstack([self.marks, found[:, :-1]]))


@dataclass(frozen=True)
class Estimate:
    """The mean of the bridges of one pair, or of two that are cross-fitted.

    Attributes
    ----------
    unseen
        The share of the mass that may lie where neither sample goes. It counts as error.
    draws, rhat
        All the draws that were checked, shaped (chain, draw, size), and their worst R-hat.
    resampled
        Why the given draws were replaced by further sampling, or "" if they were not.
    temperatures
        Above 0, the pairs hold the work along annealed paths in place of log p - log q.
    """

    pairs: tuple[Pair, ...]
    draws: Array
    unseen: float = 0.0
    rhat: float = np.nan
    resampled: str = ""
    temperatures: int = 0

    @property
    def log_value(self) -> float:
        return float(np.mean([pair.solved.log_value for pair in self.pairs]))

    @property
    def bridge_mcse(self) -> float:
        inflation = CROSS_FIT_INFLATION if len(self.pairs) > 1 else 1.0
        bridges = [pair.solved for pair in self.pairs]
        variance = sum(inflation * b.posterior_variance + b.proposal_variance for b in bridges)
        return float(np.sqrt(variance)) / len(bridges)

    @property
    def mcse(self) -> float:
        return float(np.hypot(self.bridge_mcse, self.unseen))

    @property
    def overlap(self) -> float:
        return float(np.mean([pair.solved.overlap for pair in self.pairs]))

    @property
    def effective_overlap(self) -> float:
        return sum(pair.solved.effective_overlap for pair in self.pairs)

    def is_within(self, mcse: float) -> bool:
        """Whether the error is that small, with enough overlap for it to be believed."""
        return self.mcse <= mcse and self.effective_overlap >= LEAST_OVERLAP

    def with_proposal_draws(
        self, total: int, budget: Budget, rng: np.random.Generator
    ) -> "Estimate":
        """With each pair brought up to `total` proposal draws."""
        pairs = []
        for pair in self.pairs:
            grown = pair
            while (count := min(total - len(grown.at_proposal), SPARE_PROPOSALS)) > 0:
                grown = grown.with_proposal_draws(count, rng)
                budget.spend(count, "bridging")
            pairs.append(grown)
        return replace(self, pairs=tuple(pairs))


Remedy = Callable[[Estimate, Budget, np.random.Generator], Estimate | None]
"""Spends from the budget on a more precise estimate. None means that it has no more to give."""


def first_estimate(
    pairs: Sequence[Pair], budget: Budget, rng: np.random.Generator, *, spare: int = SPARE_PROPOSALS
) -> Estimate:
    """From a few proposal draws, and then up to `spare` for each pair where those are cheap.

    Cheap draws buy precision beyond the target: ten times finer, or four with many coordinates.
    """
    size, count = pairs[0].proposal.size, len(pairs)
    draws = pairs[0].points.reshape(*pairs[0].at_posterior.shape, size)
    # The flow is as much of the work as the density is, and twice the spare work covers both.
    affordable = int(2 * budget.spare_work / pairs[0].work / count)
    first = int(np.clip(affordable, FEWEST_PROPOSALS, FIRST_PROPOSALS))
    estimate = Estimate(tuple(pairs), draws).with_proposal_draws(first, budget, rng)
    fine = budget.target_mcse * float(np.clip(size / 300, 0.1, 0.25))
    wanted = first * (estimate.mcse / fine) ** 2
    total = min(wanted, affordable, spare, fitting(size), budget.left // count)
    return estimate.with_proposal_draws(int(total), budget, rng)


def bridge_until_precise(
    estimate: Estimate, budget: Budget, rng: np.random.Generator, remedies: Sequence[Remedy]
) -> Estimate:
    """Apply each remedy in turn, for as long as the error is too wide and the remedy helps.

    The error that comes back is honest, but may still be above the target.
    """
    for remedy in remedies:
        while not estimate.is_within(budget.target_mcse):
            if (better := remedy(estimate, budget, rng)) is None:
                break
            estimate = better
    return estimate


class Chains(Protocol):
    """What continues the posterior draws of one pair."""

    def cost(self, pair: Pair) -> float:
        """Of a further draw, in draws of the proposal."""

    def __call__(self, pair: Pair, draws: int, budget: Budget, rng: np.random.Generator) -> Pair:
        """The pair with about this many more draws, or as many as the budget allows."""


def more_draws(chains: Sequence[Chains]) -> Remedy:
    """A `Remedy` that grows whichever sample lowers the error most for its work.

    `chains` has an item for each pair. Mass that neither sample has seen is no reason to go on.
    """

    def remedy(estimate: Estimate, budget: Budget, rng: np.random.Generator) -> Estimate | None:
        pairs = estimate.pairs
        allowed = (AIM_OF_GROWTH * budget.target_mcse) ** 2 - estimate.unseen**2
        allowed = max(allowed, estimate.unseen**2 / 4)
        excess = estimate.bridge_mcse**2 / allowed
        if budget.left < FEWEST_PROPOSALS * len(pairs) or estimate.temperatures:
            return None
        if excess <= 1 and estimate.effective_overlap >= LEAST_OVERLAP:
            return None
        # Each sample's part of the variance is also the rate at which more of it lowers the whole.
        by_proposal = sum(pair.solved.proposal_variance for pair in pairs) / len(pairs) ** 2
        share = np.nan_to_num(by_proposal / estimate.bridge_mcse**2, nan=1.0)
        now, draws = len(pairs[0].at_proposal), pairs[0].at_posterior.size
        cost = chains[0].cost(pairs[0])
        is_proposal = share / now > (1 - share) / (draws * cost)
        rate = max(share if is_proposal else 1 - share, 0.2)
        growth = np.clip(min(excess, 1e3) ** (1 / rate), LEAST_GROWTH, MOST_GROWTH)
        if is_proposal:
            total = min(growth * now, now + budget.left / len(pairs))
            return estimate.with_proposal_draws(int(total), budget, rng)
        wanted = int((growth - 1) * draws)
        grown = [each(pair, wanted, budget, rng) for each, pair in zip(chains, pairs, strict=True)]
        has_grown = any(pair.at_posterior.size > draws for pair in grown)
        return replace(estimate, pairs=tuple(grown)) if has_grown else None

    return remedy


@dataclass(frozen=True)
class _FurtherDraws:
    """`Chains` from a function that returns draws, and charges its work to the budget itself."""

    draw: Callable[[], Array]

    def cost(self, pair: Pair) -> float:
        return 2.0

    def __call__(self, pair: Pair, draws: int, budget: Budget, rng: np.random.Generator) -> Pair:
        wanted = pair.at_posterior.size + draws
        while pair.at_posterior.size < wanted and budget.left > 0:
            pair = pair.continued(Pair.of(pair.target, pair.proposal, self.draw()).at_posterior)
        return pair


def longer_chains(further_draws: Callable[[], Array]) -> Remedy:
    """`more_draws` for one pair. The function continues its chains, as (chain, draw, size)."""
    return more_draws([_FurtherDraws(further_draws)])
