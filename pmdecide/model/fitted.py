"""An audited density, adapted to where its draws are so that one bridge can span it."""

from dataclasses import dataclass

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.audited import Audited
from pmdecide.model.circular import OnePeriod
from pmdecide.model.discrete.summed import SummedOut
from pmdecide.model.symmetry.base import Symmetry, quoted
from pmdecide.model.symmetry.folded import Folded
from pmdecide.model.symmetry.permutations import ORDER_THEM, entangled
from pmdecide.model.symmetry.probe import Probe, thinned
from pmdecide.model.symmetry.rivals import check_phases, check_relabellings
from pmdecide.model.symmetry.rotations import Aligned, Rotations, as_rotations
from pmdecide.model.symmetry.search import find_permutations, has_barrier, possible_slots
from pmdecide.model.symmetry.signs import find_signs
from pmdecide.numerics.integral import FEWEST_DRAWS
from pmdecide.numerics.target import Array, Target

# The most that the unseen modes' log share may change for each unit of a hyperparameter.
_MOST_PULL = 0.02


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
    folds: tuple[Folded | Aligned, ...] = ()
    doubt: str = ""

    @property
    def notes(self) -> list[str]:
        notes = [fold.symmetry.note for fold in self.folds]
        return [
            note
            if notes.count(note) == 1
            else f"{note} That holds in {notes.count(note)} rows apart."
            for note in dict.fromkeys(notes)
        ]

    def restored(self, points: Array, rng: np.random.Generator, *, every: bool = True) -> Array:
        """Posterior draws from draws of `target`. Without `every`, one of equal modes will do."""
        for fold in reversed(self.folds):
            points = fold.unfold(points.reshape(-1, points.shape[-1]), rng, every).reshape(
                points.shape
            )
        return points


def fitted(audited: Audited, points: Array) -> Fitted:
    """Fold like modes into one and centre angles, given draws with any leading axes."""
    if not points.size:
        return Fitted(audited.target, points)
    target, flat = audited.periodic, points.reshape(-1, points.shape[-1])
    if isinstance(target, SummedOut):
        target.check_covers(thinned(flat, 100))
    with np.errstate(all="ignore"):
        rotations, finite = _symmetries(Probe(audited, target, flat))
    folds: list[Folded | Aligned] = []
    doubt = ""
    for i, symmetry in enumerate([*rotations, *finite], -len(rotations)):
        fold = _fold(Probe(audited, target, flat), symmetry, folds, finite[max(i + 1, 0) :])
        if fold.is_needed:
            folds.append(fold)
            target, doubt, flat = fold, doubt or fold.doubt(flat), fold.fold(flat)
    points = flat.reshape(points.shape)
    if isinstance(audited.target, OnePeriod):
        target = OnePeriod.about(target, audited.target.columns, points)
        points = target.lift(points)
    return Fitted(target, points, (*folds,), doubt)


def _symmetries(probe: Probe) -> tuple[list[Rotations], list[Symmetry]]:
    """In the order in which they are folded. Modes that none of them accounts for are refused."""
    slots, rotations, swapped = possible_slots(probe), [], []
    turned = np.empty(0, np.intp)
    for swaps in find_permutations(probe, slots):
        if not np.isin(swaps.columns, turned).any() and (turns := as_rotations(probe, swaps)):
            rotations.append(turns)
            turned = np.append(turned, turns.columns)
        else:
            swapped.append(swaps)
    finite: list[Symmetry] = [*swapped]
    if signs := find_signs(probe, turned):
        finite = [*(swaps for swaps in swapped if has_barrier(probe, swaps, signs)), signs]
    if len(probe.draws) >= FEWEST_DRAWS:
        moved = {name for each in (*rotations, *finite) for name in each.names}
        check_relabellings(probe, [each for each in slots if moved.isdisjoint(each.names)])
        check_phases(probe)
    return rotations, finite


def _fold(
    probe: Probe,
    symmetry: Rotations | Symmetry,
    earlier: list[Folded | Aligned],
    later: list[Symmetry],
) -> Folded | Aligned:
    """`probe` is of the target that the `earlier` folds left."""
    audited, whole = probe.audited, probe.target
    if isinstance(symmetry, Rotations):
        return Aligned(whole, symmetry, probe.draws)
    shared = [f for f in earlier if np.isin(f.symmetry.columns, symmetry.columns).any()]
    if shared and not probe.confirms(symmetry):
        raise entangled([*(fold.symmetry.names for fold in shared), symmetry.names])
    prior = None if symmetry.exact else audited.own_prior(symmetry.names)
    fold = Folded(whole, symmetry, prior, probe.draws, later)
    if audited.pinned and not symmetry.exact and fold.is_needed:
        _check_maximum_stays(audited, whole, fold, fold.fold(thinned(probe.draws, 50)))
    return fold


def _check_maximum_stays(audited: Audited, whole: Target, fold: Folded, points: Array) -> None:
    """Pinned variables are estimated from one mode, which is sound if its share is constant."""
    gain = fold.value_and_gradient(points)[1] - whole.value_and_gradient(points)[1]
    columns = audited.columns(audited.pinned)
    if len(pulled := columns[np.abs(gain[:, columns].mean(axis=0)) > _MOST_PULL]):
        raise ModelError(
            f"The labels or signs of {quoted(fold.symmetry.names)} give modes of unequal mass, and "
            f"their shares change with {audited.layout.name_of(pulled[0])!r}, so it can't be "
            "estimated from one of them. Leave it to be integrated out, or give the components the "
            f"same prior, or {ORDER_THEM}"
        )
