"""A cross-fitted bridge: each half of the draws meets a proposal fitted to the other half."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from pmdecide.inference.bridge import Bridge, bridge
from pmdecide.inference.flow.stack import Proposal
from pmdecide.numerics.batches import MEMORY_ELEMENTS, batch_size, map_batches
from pmdecide.numerics.means import mean_error
from pmdecide.numerics.target import Array, Indices, Target

TAIL_SHARES = (0.005, 0.05, 0.5, 0.95, 0.995)


@dataclass
class Half:
    """Held-out `points`, grouped by chain, against draws of a proposal.

    `watched` are the coordinates on which the two samples are compared.
    """

    target: Target
    proposal: Proposal
    points: Array
    log_density: Array
    chains: int
    watched: Indices
    at_proposal: Array = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        log_ratio = self.log_density - self.proposal.log_density(self.points)
        self.at_posterior = np.nan_to_num(log_ratio, nan=np.inf).reshape(self.chains, -1)
        self._marks = np.empty((0, len(self.watched) + 1))

    def draw_more(self, count: int, rng: np.random.Generator) -> None:
        size = 4 * batch_size(self.proposal.size)
        size = min(size, max(1, MEMORY_ELEMENTS // self.proposal.size), -(-count // 2))
        streams = rng.spawn(-(-count // size))

        def run(part: slice) -> Array:
            points, log_q = self.proposal.draw(streams[part.start // size], part.stop - part.start)
            return np.column_stack(
                [points[:, self.watched], self.target.log_density(points), log_q]
            )

        found = np.vstack(map_batches(run, count, size))
        with np.errstate(invalid="ignore"):
            log_ratio = found[:, -2] - found[:, -1]
        failed = np.isnan(log_ratio) | (log_ratio == np.inf)
        self.at_proposal = np.append(self.at_proposal, np.where(failed, -np.inf, log_ratio))
        self._marks = np.vstack([self._marks, found[:, :-1]])

    def solve(self) -> Bridge:
        return bridge(self.at_posterior, self.at_proposal)

    def variance_with(self, solved: Bridge, factor: float) -> float:
        """Meng and Wong's formula for the variance, at `factor` times the proposal draws."""
        now = len(self.at_proposal)
        worth = now * np.exp(solved.log_value - solved.balance)
        share = expit(solved.balance + np.log(factor) - self.at_posterior).mean() + 1e-300
        return float(max(1 / (worth * share) - 1 / worth - 1 / (factor * now), 1e-12 / factor))

    def unexplored(self, solved: Bridge, points: Array) -> Array:
        """For each watched coordinate, the mass that neither the draws nor the proposal can see.

        That is where the proposal's marginal, which follows the target's gradients, goes on past
        all of `points`, but the rest of the proposal has ceased to fit.
        """
        seen, drawn = points[:, self.watched], self._marks[:, :-1]
        beyond = (drawn < seen.min(axis=0)) | (drawn > seen.max(axis=0))
        weight = np.exp(np.minimum(self.at_proposal - solved.log_value, 1.5))
        lost = np.where(np.isfinite(self.at_proposal), 1 - weight / (weight.mean() + 1e-300), 0)
        return lost @ beyond / len(lost)

    def discrepancies(self, solved: Bridge) -> tuple[Array, Array]:
        """How the samples differ on the shares of some tails, with the variance of that.

        Weighted by the bridge, both samples come from one distribution, and the weights are
        bounded. Rows are the watched coordinates, then log p, then log p - log q.
        """
        posterior = np.column_stack(
            [self.points[:, self.watched], self.log_density, self.at_posterior.ravel()]
        )
        proposal = np.column_stack([self._marks, self.at_proposal])[:40_000]
        cuts = np.quantile(posterior, TAIL_SHARES, axis=0).T
        weights = expit(solved.balance - posterior[:, -1]), expit(proposal[:, -1] - solved.balance)
        shares, influences = [], []
        for values, weight in zip((posterior, proposal), weights, strict=True):
            below, weight = (
                values[..., None] <= cuts,
                weight[:, None, None] / (weight.mean() + 1e-300),
            )
            shares.append((weight * below).mean(axis=0))
            influences.append(weight * (below - shares[-1]))
        variance = mean_error(influences[0].reshape(self.chains, -1, *cuts.shape)) ** 2
        # A tail that the draws barely reach looks more certain from them than it is.
        middle = (shares[0] + shares[1]) / 2
        floor = (
            (middle * (1 - middle) + 1 / len(posterior))
            * (weights[0] ** 2).sum()
            / weights[0].sum() ** 2
        )
        variance = np.maximum(variance, floor) + influences[1].var(axis=0) / len(proposal)
        return shares[1] - shares[0], variance


def combined_error(bridges: Sequence[Bridge]) -> float:
    """Each half's draws also fitted the other's proposal, which correlates part of their errors."""
    variance = sum(1.5 * b.posterior_variance + b.proposal_variance for b in bridges)
    return float(np.sqrt(variance)) / len(bridges)
