"""Find the sets of coordinates that may change sign together, from where the slopes vanish."""

import numpy as np
from numpy.typing import NDArray

from pmdecide.model.symmetry.probe import Probe, thinned
from pmdecide.numerics.target import Array, Indices

Mask = NDArray[np.bool_]

MAX_SIGNS = 64
# Zero is not the middle of these, or it is not the only one.
_SIGNLESS = ("positive", "circle")


class Waking:
    """Coordinates are put to sleep at zero, and wake to a draw's value once they have a slope.

    While all that a sign changes is at zero, none of it has a slope. So what wakes by itself has
    no free sign. Then one sleeper after another is woken by hand, as the seed of a sign. What wakes
    after it shares that sign if its slope turns over when the seed does.
    """

    def __init__(self, probe: Probe, held: Indices, suspected: Indices) -> None:
        self._probe, self._point = probe, probe.points[0]
        self._asleep = np.zeros(len(self._point), bool)
        for variable in probe.variables.values():
            self._asleep[variable.columns] = variable.image not in _SIGNLESS
        self._asleep[held] = False
        self._is_stuck = _stuck(thinned(probe.draws, 1000))
        self._is_stuck[suspected] = True
        self.seeds: list[Indices] = []
        self._waves: list[tuple[Mask, Mask, Array]] = []
        self.is_cut_short = False
        if (self._asleep & self._is_stuck).any():
            self._run()

    def _run(self) -> None:
        slopes = self._slopes(self._asleep[None])[0]
        if np.isnan(slopes).any():
            self._seed_what_cannot_sleep()
            slopes = self._slopes(self._asleep[None])[0]
        while True:
            woken = self._asleep & (np.abs(slopes) > self._probe.flat)
            if woken.any():
                self._wake(woken, slopes)
                if not self._asleep.any():
                    return
                slopes = self._slopes(self._asleep[None])[0]
                continue
            waiting = self._asleep & self._probe.is_read
            if not (waiting & (self._is_stuck | bool(self.seeds))).any():
                break
            if len(self.seeds) >= MAX_SIGNS:
                self.is_cut_short = bool((waiting & self._is_stuck).any())
                break
            slopes = self._seed(
                waiting & self._is_stuck if self._is_stuck[waiting].any() else waiting
            )
        self._wake(self._asleep & (np.abs(slopes) > 0), slopes)

    def _slopes(self, asleep: Mask) -> Array:
        return self._probe.slopes(np.where(asleep, 0.0, self._point), tied=True)

    def _wake(self, woken: Mask, slopes: Array) -> None:
        if self.seeds and woken.any():
            self._waves.append((self._asleep, woken, slopes))
        self._asleep = self._asleep & ~woken

    def _seed_what_cannot_sleep(self) -> None:
        """A scale such as abs(x) has no density at zero. Its signs may be one, or one each."""
        probe = self._probe
        for name, variable in probe.variables.items():
            columns = variable.columns[self._asleep[variable.columns]]
            trials = np.tile(self._point, (2, 1))
            trials[0, columns], trials[1, columns[:1]] = 0.0, -self._point[columns[:1]]
            if len(columns) and np.isnan(probe.slopes(trials[:1])).any():
                self._asleep[columns] = False
                is_own = abs(probe.changes(trials[None, 1:], [[name]])[1].item()) < probe.tolerance
                self.seeds += [*columns[:, None]] if is_own else [columns]
        self.is_cut_short = len(self.seeds) > MAX_SIGNS
        del self.seeds[MAX_SIGNS:]

    def _seed(self, waiting: Mask) -> Array:
        """Try one from each variable, the smallest first, and prefer one that wakes others."""
        blocks, options = self._probe.target.blocks, np.flatnonzero(waiting)
        options = options[np.unique(blocks[options], return_index=True)[1]]
        options = options[np.argsort(np.bincount(blocks)[blocks[options]], kind="stable")]
        trials = self._asleep & (np.arange(len(waiting)) != options[:, None])
        slopes = self._slopes(trials)
        best = (trials & (np.abs(slopes) > self._probe.flat)).any(axis=1).argmax()
        self._asleep = trials[best]
        self.seeds.append(options[[best]])
        return slopes[best]

    def flips(self) -> Indices:
        """For each seed, the coordinates that must change sign with it, if it is free at all."""
        flips = np.zeros((len(self.seeds), len(self._point)), bool)
        for flip, seed in zip(flips, self.seeds, strict=True):
            flip[seed] = True
        for asleep, woken, slopes in self._waves:
            begun = (flips & ~asleep).any(axis=1)
            images = np.where(asleep, 0.0, np.where(flips[begun], -self._point, self._point))
            flips[begun] |= woken & (self._probe.slopes(images, tied=True) * slopes < 0)
        return flips.astype(np.intp)


def _stuck(draws: Array) -> Mask:
    """Whether each coordinate keeps its sign along the chains, or keeps away from zero."""
    kept = np.count_nonzero(draws[1:] * draws[:-1] > 0, axis=0) >= 0.7 * (len(draws) - 1)
    sizes = np.abs(draws)
    return kept | (sizes.mean(axis=0) > 2 * sizes.std(axis=0))
