"""Sets of coordinates whose signs can change together, such as a factor's loadings and scores."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.symmetry.base import Cell, Symmetry
from pmdecide.model.symmetry.probe import Probe, thinned
from pmdecide.model.symmetry.waking import MAX_SIGNS, Waking
from pmdecide.numerics.target import Array, Indices
from pmdecide.wording import listed

MAX_UNEQUAL_SIGNS = 10
# On the log scale: what stands for zero, and the spread of draws that may come close to it.
_ZERO, _LOOSE = -30.0, 0.4
_REMEDY = (
    "Fix each sign with a positive prior, such as a HalfNormal for one loading of each factor, and "
    "sample again."
)


class Signs(Symmetry):
    """`flips` marks the coordinates of each sign. A move has a 1 for each sign that it changes."""

    def __init__(self, probe: Probe, flips: Indices) -> None:
        self.flips, self.columns = flips.astype(np.intp), np.flatnonzero(flips.any(axis=0))
        self.names, count = probe.names_of(self.columns), len(flips)
        self.identity, self.log_size = np.zeros(count, np.intp), count * np.log(2)
        # Each sign is read from the coordinates that no other sign changes.
        self._alone = self.flips * (self.flips.sum(axis=0) == 1)
        names = listed(self.names)
        self.note = (
            f"The data can't tell {count} signs in {names}, so all 2^{count} choices are added up."
            if count > 1
            else f"The data can't tell the sign of {names}, so both signs are added up."
        )
        self.excess = (
            f"The data can't tell {count} signs in {names}, but the priors can, so the posterior "
            f"has up to 2^{count} unequal modes, of which chains see few. {_REMEDY}"
        )

    def moved(self, points: Array, moves: Indices) -> Array:
        points = points.copy()
        points[:, self.columns] *= 1 - 2 * (moves.astype(float) @ self.flips[:, self.columns] % 2)
        return points

    def pulled_back(self, points: Array, gradients: Array, moves: Indices) -> Array:
        return self.moved(gradients, moves)

    def generators(self) -> Indices:
        return np.eye(len(self.flips), dtype=np.intp)

    neighbours = generators

    def every(self) -> Indices | None:
        count = len(self.flips)
        return np.array([*product((0, 1), repeat=count)]) if count <= MAX_UNEQUAL_SIGNS else None

    def random(self, count: int, rng: np.random.Generator) -> Indices:
        return rng.integers(2, size=(count, len(self.flips)))

    def nearest(self, points: Array, others: Array) -> Array:
        """Each point with the signs of the other."""
        return self.moved(points, ((points * others) @ self._alone.T < 0).astype(np.intp))

    def cell(self, points: Array, later: Sequence[Symmetry]) -> Cell:
        weights = self._alone * points[0] / (np.abs(points).var(axis=0) + 1e-100)

        def moves(points: Array) -> Indices:
            return (np.nan_to_num(points).clip(-1e30, 1e30) @ weights.T < 0).astype(np.intp)

        for _ in range(4):
            aligned = self.moved(points, moves(points))
            weights = self._alone * aligned.mean(axis=0) / (aligned.var(axis=0) + 1e-100)
        return moves


def find_signs(probe: Probe, held: Indices, suspected: Indices) -> Signs | None:
    """The signs that chains don't change by themselves, outside the `held` coordinates.

    `suspected` ones are tried even if the draws cross zero, as turning factors do.
    """
    waking = Waking(probe, held, suspected)
    if not waking.seeds:
        return None
    singles = [Signs(probe, flip[None]) for flip in waking.flips()]
    if not (kept := [s for s in singles if probe.confirms(s) and _is_barred(probe, s.flips[0])]):
        return None
    signs = Signs(probe, np.vstack([single.flips for single in kept]))
    signs.exact = all(single.exact for single in kept)
    if waking.is_cut_short:
        raise ModelError(
            f"The data can't tell the signs of {listed(signs.names)}, and there are more than "
            f"{MAX_SIGNS} of them to add up. {_REMEDY}"
        )
    return signs


def find_anchored_signs(probe: Probe, held: Indices) -> Signs | None:
    """Signs that only a positive variable fixes, where that comes close to zero.

    The other sign is then a mode of its own, and may be the larger one.
    """
    draws = thinned(probe.draws, 200)
    anchors = _loose_anchors(probe, draws)
    if not len(anchors):
        return None
    loosened = draws.copy()
    loosened[:, anchors] = _ZERO
    signs = find_signs(Probe(probe.audited, probe.target, loosened), np.r_[held, anchors], held[:0])
    if signs is None or not (kept := [f for f in signs.flips if _is_barred(probe, f)]):
        return None
    signs = Signs(probe, np.array(kept))
    signs.is_near = True
    signs.note = f"The data barely tell the sign of {listed(signs.names)}, so both signs count."
    return signs


def _loose_anchors(probe: Probe, draws: Array) -> Indices:
    """The coordinates of bounded variables that stray towards their bound, and can reach it."""
    audited, is_loose = probe.audited, draws.std(axis=0) > _LOOSE
    names = [name for name in audited.layout.shapes if name not in audited.pinned]
    groups = [
        audited.columns([n]) for n in names if audited.images(n) in (["positive"], ["interval"])
    ]
    groups = [columns[is_loose[columns]] for columns in groups if is_loose[columns].any()]
    trials = np.tile(draws[0], (len(groups) + 1, 1))
    for trial, columns in zip(trials, groups, strict=False):
        trial[columns] = _ZERO
    levels = probe.target.log_density(trials) if groups else np.zeros(1)
    # The Jacobian alone lowers the density by that much for each.
    kept = [c for c, x in zip(groups, levels, strict=False) if x > levels[-1] + 3 * _ZERO * len(c)]
    return np.concatenate([np.empty(0, np.intp), *kept])


def _is_barred(probe: Probe, flip: Indices) -> bool:
    return probe.has_barrier(
        np.where(flip, -probe.points, probe.points)[None], probe.names_of(np.flatnonzero(flip))
    )
