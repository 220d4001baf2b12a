"""An audited density, adapted to where its draws are so that one bridge can span it."""

from dataclasses import dataclass

import numpy as np

from pmdecide.model.audited import Audited
from pmdecide.model.circular import OnePeriod
from pmdecide.model.discrete.summed import SummedOut
from pmdecide.model.symmetry.folded import Folded
from pmdecide.model.symmetry.search import find_symmetry
from pmdecide.model.symmetry.slots import candidates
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
    folds: tuple[Folded, ...] = ()
    doubt: str = ""

    @property
    def notes(self) -> list[str]:
        return [fold.note for fold in self.folds]

    def restored(self, points: Array, rng: np.random.Generator, *, every: bool = True) -> Array:
        """Posterior draws from draws of `target`. Without `every`, one of equal modes will do."""
        for fold in reversed(self.folds):
            if every or not fold.symmetry.exact:
                points = fold.unfold(points, rng)
        return points


def fitted(audited: Audited, points: Array) -> Fitted:
    """Fold labellings into one and centre angles, given draws with any leading axes."""
    if not points.size:
        return Fitted(audited.target, points)
    target, flat = audited.periodic, points.reshape(-1, points.shape[-1])
    if isinstance(target, SummedOut):
        target.check_covers(flat[:: -(-len(flat) // 100)])
    names = [name for name in audited.layout.shapes if name not in audited.pinned]
    slots = candidates(audited.space.model, audited.layout, names)
    folds, doubt = [], ""
    while slots and (symmetry := find_symmetry(target, audited.own_priors, slots, flat)):
        slots = [each for each in slots if not {*each.names} & {*symmetry.names}]
        prior = None if symmetry.exact else audited.own_prior(symmetry.names)
        if (fold := Folded(target, symmetry, prior, flat)).is_needed:
            folds.append(fold)
            target, doubt, flat = fold, doubt or fold.doubt(flat), fold.fold(flat)
    points = flat.reshape(points.shape)
    if isinstance(audited.target, OnePeriod):
        target = OnePeriod.about(target, audited.target.columns, points)
        points = target.lift(points)
    return Fitted(target, points, (*folds,), doubt)
