"""The optimiser's curse: how much the draws that chose an action flatter it."""

from itertools import combinations, pairwise

import numpy as np

from pmdecide.decisions.proposal import (
    Table,
)
from pmdecide.optimize.allocation import at, interpolated
from pmdecide.stats.comparison import (
    picked,
)
from pmdecide.target import Array

MATERIAL_BIAS = 0.5
"""In standard errors. A smaller bias leaves 92% coverage, and is less than its estimate's noise."""


LARGEST_BIAS = 3
"""In standard errors: about what the best of a thousand equal actions gains by chance."""


BANDWIDTH = 0.3
"""In standard errors. A fourth-order kernel this wide is within 1% of a normal density at 2."""


FEWEST_NEAR = 10
"""Units within an error of the margin over the baseline, whose density is worth estimating."""


def cross_fitted_optimism(table: Table, share: float) -> Array:
    """How much worse each half of the draws finds the other half's choice than the proposal.

    Half the draws choose twice as badly, which `share` takes back where the loss is smooth.
    """
    scores, count = table.scores, table.scores.series.shape[1]
    if count < 4:
        return np.zeros(1)
    edges = np.arange(5) * count // 4
    quarters = np.stack([scores.means(np.s_[:, start:stop]) for start, stop in pairwise(edges)])
    # Every way to pair the quarters. Read backwards, each half gives its complement.
    halves = np.stack([(first + second) / 2 for first, second in combinations(quarters, 2)])
    chosen = table.choose(halves[::-1]).points
    if chosen.dtype.kind == "i":
        theirs = at(halves, chosen)
    else:
        theirs = interpolated(table.points, halves, chosen[..., None])[..., 0]
    excess = (theirs - picked(halves, table.best)).mean(axis=0)
    return share * np.nan_to_num(excess, posinf=0)


def luck_of_leaving(sureness: Array, errors: Array, kept: np.ndarray) -> Array:
    """What each unit adds to the gain by chance of those that clear the margin over the baseline.

    By Stein's lemma that is the sum of their errors times the density of their z-scores there.
    """
    distance = np.abs(sureness - sureness[kept].max(initial=0)).clip(max=6 * BANDWIDTH) / BANDWIDTH
    if kept.all() or not kept.any() or (distance * BANDWIDTH < 1).sum() < FEWEST_NEAR:
        return np.zeros(len(kept))
    density = (distance < 5) * np.exp(-(distance**2) / 2) / (BANDWIDTH * np.sqrt(2 * np.pi))
    return np.nan_to_num(errors, posinf=0) * density * (3 - distance**2) / 2


def material(optimism: float, mcse: float) -> float:
    return optimism if optimism > MATERIAL_BIAS * mcse else 0.0


def shared_out(bias: float, errors: Array) -> Array:
    """A bias of the total, in proportion to the units' errors."""
    return (
        errors * min(bias / errors.sum(), LARGEST_BIAS)
        if bias and errors.any()
        else np.zeros(len(errors))
    )
