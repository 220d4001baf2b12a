"""Sign symmetries: what can change sign together, as a factor's loadings and scores do."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.symmetry.probe import Cell, Probe, Symmetry, thinned
from pmdecide.target import Array, Indices, Mask
from pmdecide.wording import listed

# Each sign is found by probes of its own, so the search ends at this many.
MAX_SIGNS = 64
# Zero is not the middle of these, or it is not the only one.
_SIGNLESS = ("positive", "circle")

# Every combination of unequal signs is evaluated, and this many have 1,024.
MAX_UNEQUAL_SIGNS = 10
_REMEDY = (
    "Fix each sign with a positive prior, such as a HalfNormal for one loading of each factor, and "
    "sample again."
)


class SignSearch:
    """Finds the coordinates that may change sign together, from where the gradient vanishes.

    While all that a sign changes is zeroed, none of it has a slope. So a coordinate that has one
    has no free sign, and gets a draw's value back. Then one zeroed coordinate after another is
    restored, as the seed of a sign. What gains a slope after it shares that sign if the slope
    turns over when the seed does.
    """

    def __init__(self, probe: Probe, held: Indices, suspected: Indices) -> None:
        self._probe, self._point = probe, probe.points[0]
        self._zeroed = np.zeros(len(self._point), bool)
        for variable in probe.variables.values():
            self._zeroed[variable.columns] = variable.image not in _SIGNLESS
        self._zeroed[held] = False
        self._is_stuck = _stuck(thinned(probe.draws, 1000))
        self._is_stuck[suspected] = True
        self.seeds: list[Indices] = []
        self._rounds: list[tuple[Mask, Mask, Array]] = []
        self.is_cut_short = False
        if (self._zeroed & self._is_stuck).any():
            self._run()

    def _run(self) -> None:
        slopes = self._slopes(self._zeroed[None])[0]
        if np.isnan(slopes).any():
            self._seed_what_cannot_be_zero()
            slopes = self._slopes(self._zeroed[None])[0]
        while True:
            restored = self._zeroed & (np.abs(slopes) > self._probe.flat)
            if restored.any():
                self._restore(restored, slopes)
                if not self._zeroed.any():
                    return
                slopes = self._slopes(self._zeroed[None])[0]
                continue
            waiting = self._zeroed & self._probe.is_read
            if not (waiting & (self._is_stuck | bool(self.seeds))).any():
                break
            if len(self.seeds) >= MAX_SIGNS:
                self.is_cut_short = bool((waiting & self._is_stuck).any())
                break
            slopes = self._seed(
                waiting & self._is_stuck if self._is_stuck[waiting].any() else waiting
            )
        self._restore(self._zeroed & (np.abs(slopes) > 0), slopes)

    def _slopes(self, zeroed: Mask) -> Array:
        return self._probe.slopes(np.where(zeroed, 0.0, self._point), tied=True)

    def _restore(self, restored: Mask, slopes: Array) -> None:
        if self.seeds and restored.any():
            self._rounds.append((self._zeroed, restored, slopes))
        self._zeroed = self._zeroed & ~restored

    def _seed_what_cannot_be_zero(self) -> None:
        """A scale such as abs(x) has no density at zero. Its signs may be one, or one each."""
        probe = self._probe
        for name, variable in probe.variables.items():
            columns = variable.columns[self._zeroed[variable.columns]]
            trials = np.tile(self._point, (2, 1))
            trials[0, columns], trials[1, columns[:1]] = 0.0, -self._point[columns[:1]]
            if len(columns) and np.isnan(probe.slopes(trials[:1])).any():
                self._zeroed[columns] = False
                is_own = abs(probe.changes(trials[None, 1:], [[name]])[1].item()) < probe.tolerance
                self.seeds += [*columns[:, None]] if is_own else [columns]
        self.is_cut_short = len(self.seeds) > MAX_SIGNS
        del self.seeds[MAX_SIGNS:]

    def _seed(self, waiting: Mask) -> Array:
        """Try one from each variable, the smallest first, and prefer one that restores others."""
        blocks, options = self._probe.target.blocks, np.flatnonzero(waiting)
        options = options[np.unique(blocks[options], return_index=True)[1]]
        options = options[np.argsort(np.bincount(blocks)[blocks[options]], kind="stable")]
        trials = self._zeroed & (np.arange(len(waiting)) != options[:, None])
        slopes = self._slopes(trials)
        best = (trials & (np.abs(slopes) > self._probe.flat)).any(axis=1).argmax()
        self._zeroed = trials[best]
        self.seeds.append(options[[best]])
        return slopes[best]

    def flips(self) -> Indices:
        """For each seed, the coordinates that must change sign with it, if it is free at all."""
        flips = np.zeros((len(self.seeds), len(self._point)), bool)
        for flip, seed in zip(flips, self.seeds, strict=True):
            flip[seed] = True
        for zeroed, restored, slopes in self._rounds:
            begun = (flips & ~zeroed).any(axis=1)
            images = np.where(zeroed, 0.0, np.where(flips[begun], -self._point, self._point))
            flips[begun] |= restored & (self._probe.slopes(images, tied=True) * slopes < 0)
        return flips.astype(np.intp)


def _stuck(draws: Array) -> Mask:
    """Whether each coordinate keeps its sign along the chains, or keeps away from zero."""
    kept = np.count_nonzero(draws[1:] * draws[:-1] > 0, axis=0) >= 0.7 * (len(draws) - 1)
    sizes = np.abs(draws)
    return kept | (sizes.mean(axis=0) > 2 * sizes.std(axis=0))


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
    search = SignSearch(probe, held, suspected)
    if not search.seeds:
        return None
    singles = [Signs(probe, flip[None]) for flip in search.flips()]
    if not (kept := [s for s in singles if probe.confirms(s) and _is_barred(probe, s.flips[0])]):
        return None
    signs = Signs(probe, np.vstack([single.flips for single in kept]))
    signs.exact = all(single.exact for single in kept)
    if search.is_cut_short:
        raise ModelError(
            f"The data can't tell the signs of {listed(signs.names)}, and there are more than "
            f"{MAX_SIGNS} of them to add up. {_REMEDY}"
        )
    return signs


def _is_barred(probe: Probe, flip: Indices) -> bool:
    return probe.has_barrier(
        np.where(flip, -probe.points, probe.points)[None], probe.names_of(np.flatnonzero(flip))
    )
