"""The summed evidence of all the sub-models that a walk can reach, by one bridge."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmdecide.hypotheses.jumps.prior import Included
from pmdecide.hypotheses.jumps.walk import Sweep, Walk
from pmdecide.inference.bridge import Bridge, bridge
from pmdecide.numerics.target import Array

BATCH = 500


@dataclass(frozen=True)
class Switches:
    """A distribution over sub-models, in which each switch is a regression on the earlier ones."""

    mean: Array
    slopes: Array
    floor: Array

    @classmethod
    def fitted(cls, included: Included, held: Sequence[int]) -> "Switches":
        count, size = included.shape
        covariance = np.atleast_2d(np.cov(included, rowvar=False)) + (
            2 + size / 5
        ) / count * np.eye(size)
        factor = np.linalg.cholesky(covariance)
        slopes = np.eye(size) - np.linalg.inv(factor / np.diag(factor))
        mean = included.mean(axis=0)
        floor = 0.1 * np.minimum(mean, 1 - mean) + 0.5 / count
        floor[list(held)], slopes[list(held)] = 0, 0
        return cls(mean, np.tril(slopes, -1), floor)

    def _chances(self, included: Included) -> Array:
        chances = self.mean + (included - self.mean) @ self.slopes.T
        return np.clip(chances, self.floor, 1 - self.floor)

    def draw(self, count: int, rng: np.random.Generator) -> Included:
        included = np.zeros((count, len(self.mean)), bool)
        for column in range(len(self.mean)):
            included[:, column] = rng.random(count) < self._chances(included)[:, column]
        return included

    def log_probability(self, included: Included) -> Array:
        chances = self._chances(included)
        return np.log(np.where(included, chances, 1 - chances)).sum(axis=-1)


def log_total(
    walk: Walk, earlier: Included, sweeps: Sequence[Sweep], rng: np.random.Generator
) -> Bridge:
    """The proposal for the switches is fitted to `earlier` ones, which the bridge does not use."""
    switches = Switches.fitted(earlier, walk.held)
    at_posterior = np.column_stack(
        [
            s.log_density
            - walk.proposal.log_density(s.states)
            - switches.log_probability(s.included)
            for s in sweeps
        ]
    )
    at_proposal = []
    for _ in range(int(np.clip(3 * at_posterior.size // BATCH, 4, 24))):
        included, (states, log_q) = switches.draw(BATCH, rng), walk.proposal.draw(rng, BATCH)
        at_proposal.append(
            walk.log_density(included, states) - log_q - switches.log_probability(included)
        )
    return bridge(at_posterior, np.nan_to_num(np.concatenate(at_proposal), nan=-np.inf))
