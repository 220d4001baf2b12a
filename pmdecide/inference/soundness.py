"""Whether draws can carry a bridge: their chains agree, and they miss no part of the target."""

from collections.abc import Sequence

import numpy as np

from pmdecide.inference.bridge import Bridge
from pmdecide.inference.crossfit import Half
from pmdecide.inference.proposal import FUNNEL
from pmdecide.numerics.means import split_rhat
from pmdecide.numerics.target import Array, Indices, Target

LEAST_OVERLAP = 30
MAX_RHAT = 1.05
MAX_DISCREPANCY = 4.5
# Like any tail, the far end of a funnel holds the mass of a few draws.
UNSEEN_DRAWS = 8


class SuspectDrawsError(Exception):
    """The draws can't carry an estimate as they are."""


def _name(target: Target, coordinates: Indices, column: int) -> str:
    if column >= len(coordinates):
        return "the log density"
    return repr(target.names[target.blocks[coordinates[column]]])


def check_chains(target: Target, draws: Array, log_density: Array, watched: Indices) -> float:
    """R-hat of the hyperparameters, the log density and whatever else differs most by chain."""
    spread = draws[:, :: max(1, draws.shape[1] // 100)].std(axis=(0, 1))
    if not spread.all():
        name = _name(target, np.arange(len(spread)), int(spread.argmin()))
        raise SuspectDrawsError(f"{name} never moves")
    apart = np.argsort(-draws.mean(axis=1).std(axis=0) / spread)[:4]
    columns = np.union1d(watched, apart)
    rhat = split_rhat(np.dstack([draws[..., columns], log_density.reshape(draws.shape[:2])]))
    if not rhat.max() <= MAX_RHAT:
        name = _name(target, columns, int(rhat.argmax()))
        raise SuspectDrawsError(
            f"chains disagree about {name} (R-hat {rhat.max():.2f}, limit {MAX_RHAT})"
        )
    return float(rhat.max())


def check_coverage(halves: Sequence[Half], bridges: Sequence[Bridge]) -> None:
    """Compare the draws with the proposal's, which reach places that a sampler may not."""
    if min(b.effective_overlap for b in bridges) < LEAST_OVERLAP:
        return
    target, watched = halves[0].target, halves[0].watched
    differences, variances = zip(*map(Half.discrepancies, halves, bridges), strict=True)
    surprise = np.abs(np.sum(differences, axis=0)) / np.sqrt(np.sum(variances, axis=0))
    # A proposal that is the target needs nothing from the draws, and its ratios are all ties.
    surprise[-1] *= halves[0].at_posterior.std() > 1e-3
    if surprise.max() > MAX_DISCREPANCY:
        name = _name(target, watched, int(surprise.max(axis=1).argmax()))
        raise SuspectDrawsError(
            f"they miss part of the posterior of {name} (by {surprise.max():.1f} standard errors)"
        )


def unseen_mass(
    halves: Sequence[Half], bridges: Sequence[Bridge], points: Array, most: float
) -> float:
    """About how much of a funnel neither sample has reached. More than `most` is suspect."""
    if not any(FUNNEL in half.proposal.family for half in halves):
        return 0.0
    lost = np.min([h.unexplored(b, points) for h, b in zip(halves, bridges, strict=True)], axis=0)
    if lost.max() > most:
        name = _name(halves[0].target, halves[0].watched, int(lost.argmax()))
        raise SuspectDrawsError(f"they stop short in the funnel of {name}")
    return max(float(lost.max()), UNSEEN_DRAWS / len(points))
