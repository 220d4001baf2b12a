"""An audited density, adapted to where its draws are so that one bridge can span it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from pmdecide.model.audited import Audited
from pmdecide.model.circular import OnePeriod
from pmdecide.model.discrete.summed import SummedOut
from pmdecide.model.symmetry.folding import Fold, folds_of
from pmdecide.model.symmetry.probe import thinned
from pmdecide.numerics.target import Array, Target


@dataclass(frozen=True)
class Fitted:
    """A target with the same integral as the audited one, and the draws as points of it.

    Attributes
    ----------
    doubt
        Why `points` only serve to start further sampling, or "" if they can be used as they are.
    """

    target: Target
    points: Array
    folds: tuple[Fold, ...] = ()
    doubt: str = ""

    @property
    def notes(self) -> list[str]:
        counts = Counter(fold.symmetry.note for fold in self.folds)
        return [
            note + f" That holds for each of {n} groups." * (n > 1) for note, n in counts.items()
        ]

    def restored(self, points: Array, rng: np.random.Generator, *, every: bool = True) -> Array:
        """Posterior draws from draws of `target`. Without `every`, one of equal modes will do."""
        for fold in reversed(self.folds):
            flat = fold.unfold(points.reshape(-1, points.shape[-1]), rng, every)
            points = flat.reshape(points.shape)
        return points


def fitted(audited: Audited, points: Array) -> Fitted:
    """Fold like modes into one and centre angles, given draws with any leading axes."""
    if not points.size:
        return Fitted(audited.target, points)
    target, flat = audited.periodic, points.reshape(-1, points.shape[-1])
    if isinstance(target, SummedOut):
        target.check_covers(thinned(flat, 100))
    folds, flat, doubt = folds_of(audited, flat)
    target, points = folds[-1] if folds else target, flat.reshape(points.shape)
    if isinstance(audited.target, OnePeriod):
        target = OnePeriod.about(target, audited.target.columns, points)
        points = target.lift(points)
    return Fitted(target, points, (*folds,), doubt)
