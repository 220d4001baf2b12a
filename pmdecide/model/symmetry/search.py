"""Find the slots whose components can change places without the data noticing."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice

import numpy as np

from pmdecide.model.symmetry.charts import PLAIN, SIGN
from pmdecide.model.symmetry.permutations import Permutations
from pmdecide.model.symmetry.probe import Probe
from pmdecide.model.symmetry.signs import Signs
from pmdecide.model.symmetry.slots import Slots, with_offsets
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array

# Of the ways to combine slots, this many of the smallest and of the largest are tried.
_MOST_GROUPS = 256
_MOST_SWAPS, _MOST_GUESSES = 16, 20


def possible_slots(probe: Probe) -> list[Slots]:
    """Make all components coincide, release those that the data tell apart, and repeat."""
    every = probe.slots
    alive = sorted((s for s in every if not s.is_guess), key=lambda s: s.chart is not SIGN)
    weights: list[Slots] | None = None
    while _swappable(alive) or (weights is None and any(_holds_weights(probe, s) for s in alive)):
        # Two points that differ only in the slots, so that any other weights are the same in both.
        pair = probe.points[[0, 0]]
        for slots in alive:
            pair[1, slots.columns] = probe.points[-1, slots.columns]
        gradients = probe.slopes(points := equalised(alive, pair))
        if np.isnan(gradients).any():
            # Zero may be the one value that a variable can't take.
            points = equalised([slots for slots in alive if slots.chart is not SIGN], pair)
            gradients = probe.slopes(points)
        # Components that silence their weights may differ a little, as by a chain's first state.
        silent = {*probe.silent(gradients[0])}
        if weights is None:
            weights = [s for s in alive if _holds_weights(probe, s) and silent.issuperset(s.names)]
        weighted = {s.count for s in _swappable(alive) if silent.issuperset(s.names)}
        tested = [s for s in alive if s.chart is not PLAIN or s.count not in weighted]
        apart = [s for s in tested if _is_told_apart(s, points, gradients, probe.flat)]
        if not apart:
            break
        alive = [slots for slots in alive if slots not in apart]
    counts = {slots.count for slots in _swappable(alive)}
    kept = [s for s in every if s.count in counts and (s.is_guess or s in alive)]
    # Weights that were silent at zero and woke later may be those of components m and m + d.
    for count in sorted({each.count for each in weights or () if each not in alive}):
        if guesses := [*islice(with_offsets(probe.variables, count), _MOST_GUESSES)]:
            others = [s for s in every if s.count == count and not s.is_guess and s not in kept]
            others = [s for s in others if s.chart is not SIGN or _holds_weights(probe, s)]
            kept += [*guesses, *others]
    return kept


def _holds_weights(probe: Probe, slots: Slots) -> bool:
    return slots.chart is not PLAIN and probe.variables[slots.names[0]].image in ("unit", "simplex")


def _swappable(slots: Sequence[Slots]) -> list[Slots]:
    """Those in which a swap is more than a change of sign."""
    return [each for each in slots if len(each.columns) > 1]


def equalised(slots: Sequence[Slots], points: Array) -> Array:
    points = points.copy()
    for each in slots:
        each.equalise(points)
    return points


def _is_told_apart(slots: Slots, points: Array, gradients: Array, flat: Array) -> bool:
    """Equal components have equal slopes, or else slopes in the fixed ratio of their weights."""
    slopes = slots.slopes(points, gradients).sum(axis=2)
    noise = flat[slots.table].sum(axis=1).max() + 1e-10 * np.abs(gradients[:, slots.table]).max()
    shares = np.full(slots.count, 1 / slots.count)
    if slots.chart is PLAIN and (sizes := np.abs(slopes).sum(axis=0)).any():
        shares = sizes / sizes.sum()
    return bool((np.abs(slopes - slopes.sum(axis=1, keepdims=True) * shares) > noise).any())


def find_permutations(probe: Probe, slots: Sequence[Slots]) -> list[Permutations]:
    """The symmetries whose labellings are separate modes."""
    found: list[Permutations] = []
    used: set[object] = set()
    for symmetry in _screened(probe, slots):
        places = {each.place for each in symmetry.group}
        if not used & places and probe.confirms(symmetry) and has_barrier(probe, symmetry):
            found += _parts(probe, symmetry)
            used |= places
    return found


def has_barrier(probe: Probe, symmetry: Permutations, signs: Signs | None = None) -> bool:
    """A swap that only does what `signs` can do leads to no further mode."""
    others = range(1, symmetry.count, 1 + symmetry.count // _MOST_SWAPS)
    moves = symmetry.swaps([(0, other) for other in others])
    images = [symmetry.moved(probe.points, move[None]) for move in moves]
    if signs:
        images = [signs.nearest(image, probe.points) for image in images]
    return probe.has_barrier(np.stack(images), [*symmetry.names, *(signs.names if signs else ())])


def _parts(probe: Probe, whole: Permutations) -> list[Permutations]:
    """A mixture for each row of its variables has labels of its own in each row."""
    shared = set.intersection(*({*slots.columns.shape[1:]} for slots in whole.group))
    for length in sorted(shared - {1}):
        parts = (Permutations([s.part(length, i) for s in whole.group]) for i in range(length))
        if probe.confirms(first := next(parts)):
            valid = [first, *filter(probe.confirms, parts)]
            return [each for p in valid if has_barrier(probe, p) for each in _parts(probe, p)]
    return [whole]


def _screened(probe: Probe, slots: Sequence[Slots]) -> list[Permutations]:
    """Those that pass one swap at one draw.

    The prior's own symmetries come first, since they carry hyperparameters along.
    """
    first, passed, groups = probe.points[:1], [], _groups(slots)
    while batch := list(islice(groups, max(1, MEMORY_ELEMENTS // first.size))):
        images = np.stack([each.moved(first, each.swaps([(0, 1)])) for each in batch])
        whole, rest = np.abs(probe.changes(images, [each.names for each in batch]))[..., 0]
        passed += [
            (max(whole[i], probe.tolerance), len(each.group), each)
            for i, each in enumerate(batch)
            if rest[i] < probe.tolerance
        ]
    return [each for *_, each in sorted(passed, key=lambda row: row[:2])]


def _groups(slots: Sequence[Slots]) -> Iterator[Permutations]:
    every: dict[tuple[Slots, ...], None] = {}
    for count in sorted({each.count for each in slots}, reverse=True):
        guesses = [each for each in slots if each.count == count and each.is_guess]
        pool = [each for each in slots if each.count == count and not each.is_guess]
        for each in dict.fromkeys([(*pool,), (*(s for s in pool if s.chart is not SIGN),)]):
            for sizes in (range(1, len(each) + 1), range(len(each), 0, -1)):
                groups = chain.from_iterable(combinations(each, size) for size in sizes)
                every.update(dict.fromkeys(islice(groups, _MOST_GROUPS)))
        # Weights that are written by hand move with the components, and often with each other.
        for guess in guesses:
            twins = [each for each in guesses if _is_like(each, guess)]
            for chosen in [(guess,), *combinations(twins, 2)]:
                taken = {name for each in chosen for name in each.names}
                rest = [each for each in pool if taken.isdisjoint(each.names)]
                for sizes in (range(len(rest), 0, -1), range(1, len(rest) + 1)):
                    groups = chain.from_iterable(combinations(rest, size) for size in sizes)
                    every.update(dict.fromkeys((*g, *chosen) for g in islice(groups, 16)))
    for group in every:
        is_distinct = len({each.place for each in group}) == len(group)
        if is_distinct and _swappable(group) and (symmetry := Permutations(group)).telling:
            yield symmetry


def _is_like(one: Slots, other: Slots) -> bool:
    return len(one.columns) == len(other.columns) and one.chart is other.chart
