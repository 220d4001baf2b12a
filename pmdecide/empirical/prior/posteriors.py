"""Each element's posterior under a mixture prior: its summaries, and stratified draws.

The local false discovery rate is the chance of being null (Efron), and the local false sign rate
that of being null or on the less likely side (Stephens).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.batches import batches_of
from pmdecide.empirical.prior.components import Likelihoods, Mixture
from pmdecide.stats.mixture_weights import mixed, mixture_weights
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices

# The test of a family reads this many elements, and tries atoms at this many of their quantiles.
TESTED, TEST_ATOMS = 4000, 25
# About how many cells an element's tabulated posterior is cut into for drawing.
CELLS_OF_A_ROW = 1000


@dataclass(frozen=True)
class Summaries:
    """A value for each distinct likelihood."""

    log_marginal: Array
    mean: Array
    sd: Array
    lfdr: Array
    lfsr: Array


@dataclass(frozen=True)
class Posteriors:
    """Of every element under one prior. It holds arrays alone, and no model.

    Attributes
    ----------
    rows, size
        The distinct likelihood of each element, and how many there are.
    at_atoms, integrals
        The log likelihoods at each point of the prior, and the `Integrals` if it has pieces.
    """

    prior: Mixture
    rows: Indices
    size: int
    at_atoms: list[Array]
    integrals: Any

    def _parts(self) -> Iterator[tuple[int, Array, Array | float, Array | float]]:
        """The sign, log mass, mean and variance of each point and piece."""
        for (at, weight), log_likelihood in zip(self.prior.atoms, self.at_atoms, strict=True):
            sign = int(np.sign(at - self.prior.mode))
            yield sign, np.log(weight) + log_likelihood, at, 0.0
        for piece in self.prior.pieces:
            log_mass, mean, variance = self.integrals.moments(piece)
            yield 1 if piece.upper > piece.origin else -1, log_mass, mean, variance

    def summaries(self) -> Summaries:
        """One part at a time, by West's update, so that memory does not grow with their number."""
        size = self.size
        top, mean, squares = np.full(size, -np.finfo(float).max), np.zeros(size), np.zeros(size)
        below, null, above = by_sign = np.zeros((3, size))
        for sign, log_mass, own_mean, own_variance in self._parts():
            before, top = top, np.maximum(top, log_mass)
            fade, mass = np.exp(before - top), np.exp(log_mass - top)
            by_sign *= fade
            earlier, gap = by_sign.sum(axis=0), own_mean - mean
            share = mass / (earlier + mass).clip(min=np.finfo(float).tiny)
            mean += share * gap
            squares = squares * fade + mass * own_variance + earlier * share * gap**2
            by_sign[sign + 1] += mass
        total = by_sign.sum(axis=0)
        lfsr = (null + np.minimum(below, above)) / total
        return Summaries(top + np.log(total), mean, np.sqrt(squares / total), null / total, lfsr)

    def draws(self, count: int, rng: np.random.Generator) -> Array:
        """Shaped (count, elements), as a Latin hypercube.

        Each element has one draw in each of `count` equal slices of its posterior, in an order of
        its own. So the share of its draws that are null is its lfdr, to within one draw.
        """
        atoms, pieces, rows = self.prior.atoms, self.prior.pieces, self.rows
        ends = np.zeros((len(atoms) + len(pieces) + 1, self.size))
        for row, (_, log_mass, _, _) in zip(ends[1:], self._parts(), strict=True):
            row[:] = log_mass
        ends[1:] -= ends[1:].max(axis=0)
        np.cumsum(np.exp(ends[1:], out=ends[1:]), axis=0, out=ends[1:])
        ends /= ends[-1].copy()
        drawn, order = np.empty((count, len(rows))), np.argsort(rows, kind="stable")
        for part in batches_of(len(rows), count + CELLS_OF_A_ROW):
            own = rows[elements := order[part]]
            levels = (np.arange(count) + rng.random((len(own), count))) / count
            values = np.empty(levels.shape)
            for k, (low, high) in enumerate(zip(ends[:-1, own], ends[1:, own], strict=True)):
                is_inside = (levels >= low[:, None]) & (levels <= high[:, None])
                if k < len(atoms):
                    values[is_inside] = atoms[k][0]
                elif len(which := np.nonzero(is_inside)[0]):
                    within = (levels[is_inside] - low[which]) / (high - low)[which]
                    piece = pieces[k - len(atoms)]
                    values[is_inside] = self.integrals.quantiles(piece, own[which], within)
            drawn[:, elements] = rng.permuted(values, axis=1).T
        return drawn


def evidence_against(likelihoods: Likelihoods, log_marginal: Array) -> float:
    """The log of a split likelihood ratio (Wasserman, Ramdas and Balakrishnan) against a prior.

    Free points are added to the prior on half of the elements, and scored on the other half. If
    the family holds the true prior, the ratio exceeds k with a chance of about 1 / k at most.
    """
    rows = fixed_stream().permutation(likelihoods.rows)[:TESTED]
    halves = rows[::2], rows[1::2]
    levels = (np.arange(TEST_ATOMS) + 0.5) / TEST_ATOMS
    atoms = np.unique(np.quantile(likelihoods.peak[halves[0]], levels))
    logs = np.array([0 * rows, *(likelihoods.at(at)[rows] - log_marginal[rows] for at in atoms)])
    ratios = np.exp(logs.clip(-100, 100))
    training, held_out = (list(ratios[:, half::2].copy()) for half in (0, 1))
    # One more element for the prior itself keeps every held-out element possible.
    weights, _ = mixture_weights(training, np.ones(len(halves[0])), np.ones(len(ratios)), 1.0)
    return float(np.log(mixed(held_out, weights)).sum())
