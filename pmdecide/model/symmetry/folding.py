"""Find every symmetry of a posterior, and fold them one after another."""

from collections.abc import Sequence

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.inference.integral import FEWEST_DRAWS
from pmdecide.model.audited import Audited
from pmdecide.model.symmetry.base import Symmetry
from pmdecide.model.symmetry.folded import Folded
from pmdecide.model.symmetry.permutations import ORDER_THEM, entangled
from pmdecide.model.symmetry.probe import Probe, thinned
from pmdecide.model.symmetry.rivals import check_phases, near_relabellings
from pmdecide.model.symmetry.rotations import Aligned, Rotations, as_rotations
from pmdecide.model.symmetry.search import find_permutations, has_barrier, possible_slots
from pmdecide.model.symmetry.signs import find_anchored_signs, find_signs
from pmdecide.numerics.target import Array, Indices, Target
from pmdecide.wording import listed

Fold = Folded | Aligned

# The most that the other modes' log share may change for each unit of a hyperparameter.
_MOST_PULL = 0.02


@np.errstate(all="ignore")
def folds_of(audited: Audited, draws: Array) -> tuple[list[Fold], Array, str]:
    """Targets that each wrap the one before, the draws as points of the last, and any doubt."""
    target, folds, doubt = audited.periodic, list[Fold](), ""
    rotations, finite = _symmetries(Probe(audited, target, draws))
    for turns in rotations:
        folds.append(target := Aligned(target, turns, draws))
        draws = target.fold(draws)
    for i, symmetry in enumerate(finite):
        fold = _folded(Probe(audited, target, draws), symmetry, folds, finite[i + 1 :])
        if fold.is_needed:
            folds.append(fold)
            target, doubt, draws = fold, doubt or fold.doubt(draws), fold.fold(draws)
    return folds, draws, doubt


def _symmetries(probe: Probe) -> tuple[list[Rotations], list[Symmetry]]:
    """In the order in which they are folded. Modes that none of them accounts for are refused."""
    slots, rotations, swapped = possible_slots(probe), list[Rotations](), []
    for swaps in find_permutations(probe, slots):
        is_free = not np.isin(swaps.columns, _columns(rotations)).any()
        if is_free and (turns := as_rotations(probe, swaps)):
            rotations.append(turns)
        else:
            swapped.append(swaps)
    finite: list[Symmetry] = [*swapped]
    if signs := find_signs(probe, _columns(rotations), _columns(finite)):
        finite = [*(swaps for swaps in swapped if has_barrier(probe, swaps, signs)), signs]
    if len(probe.draws) < FEWEST_DRAWS:
        return rotations, finite
    if near := find_anchored_signs(probe, _columns([*rotations, *([signs] if signs else [])])):
        finite.append(near)
    moved = {*probe.names_of(_columns([*rotations, *finite]))}
    finite += near_relabellings(probe, [each for each in slots if moved.isdisjoint(each.names)])
    check_phases(probe)
    return rotations, finite


def _columns(symmetries: Sequence[Rotations | Symmetry]) -> Indices:
    return np.concatenate([np.empty(0, np.intp), *(each.columns.ravel() for each in symmetries)])


def _folded(probe: Probe, symmetry: Symmetry, earlier: list[Fold], later: list[Symmetry]) -> Folded:
    """`probe` is of the target that the `earlier` folds left."""
    audited, whole = probe.audited, probe.target
    shared = [f for f in earlier if np.isin(f.symmetry.columns, symmetry.columns).any()]
    if shared and not symmetry.is_near and not probe.confirms(symmetry):
        raise entangled([*(fold.symmetry.names for fold in shared), symmetry.names])
    changing = None
    if not symmetry.exact:
        changing = whole if symmetry.is_near else audited.own_prior(symmetry.names)
    fold = Folded(whole, symmetry, changing, probe.draws, later)
    if audited.pinned and changing and fold.is_needed:
        _check_maximum_stays(audited, whole, fold, thinned(probe.draws, 1000))
    return fold


def _check_maximum_stays(audited: Audited, whole: Target, fold: Folded, points: Array) -> None:
    """Pinned variables are estimated from the modes drawn, so all must give the same slope."""
    columns = audited.columns(audited.pinned)
    gain = fold.value_and_gradient(fold.fold(points))[1] - whole.value_and_gradient(points)[1]
    pull = np.abs(gain.mean(axis=0)) - 4 * gain.std(axis=0) / np.sqrt(len(gain))
    if len(pulled := columns[pull[columns] > _MOST_PULL]):
        raise ModelError(
            f"The labels or signs of {listed(fold.symmetry.names)} give modes of unequal mass, and "
            f"their shares change with {audited.layout.name_of(pulled[0])!r}, so it can't be "
            "estimated from one of them. Leave it to be integrated out, or give the components the "
            f"same prior, or {ORDER_THEM}"
        )
