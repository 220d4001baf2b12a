"""Label switching: the components of a mixture can change places without the data noticing.

Relabelling algorithms match each draw to a reference order, and so does `Matching`. We also find
the components ourselves, by probing the density, so any way of writing the mixture will do.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice, permutations
from math import lgamma

import numpy as np
from scipy.optimize import linear_sum_assignment

from pmdecide.batches import fitting
from pmdecide.errors import ModelError
from pmdecide.model.symmetry.components import PLAIN, SIGN, Slots
from pmdecide.model.symmetry.probe import Cell, Probe, Symmetry
from pmdecide.model.symmetry.signs import Signs
from pmdecide.target import Array, Indices
from pmdecide.wording import listed

# Of matching the draws to the centres and averaging them again, as in k-means.
_ROUNDS = 3

# Every order of unequal components is evaluated, and this many have 5,040.
MAX_UNEQUAL_COMPONENTS = 7
ORDER_THEM = "order them with transform=pm.distributions.transforms.ordered, and sample again."
# Pairs grow as the square of the components, so about this many neighbouring ones are swapped.
_MOST_SWAPS = 500
# Of the ways to combine slots, this many of the smallest and of the largest are tried.
_MOST_GROUPS = 256
# The search for a barrier evaluates the density for each swap, so it tries at most this many.
_MOST_TRIED_SWAPS = 16


class Matching:
    """Any reference gives a right answer. One that splits a mode makes it slow to reach.

    Parameters
    ----------
    shown
        The slots to match.
    flips
        For each free sign, the coordinates that it changes.
    points
        The draws that the reference is fitted to, in any labellings.
    """

    def __init__(self, shown: Sequence[Slots], flips: Indices, points: Array) -> None:
        self._shown = shown
        widths = [slots.features(points[:1]).shape[2] for slots in shown]
        patterns = [
            flips[:, slots.table].reshape(-1, width)
            if flips[:, slots.table].any()
            else np.zeros((len(flips) * slots.count, width))
            for slots, width in zip(shown, widths, strict=True)
        ]
        # Values that change sign together in every component form a class.
        kinds, classes = np.unique(np.hstack(patterns), axis=1, return_inverse=True)
        self._members = np.eye(kinds.shape[1])[classes.ravel()][:, kinds.any(axis=0)]
        features, owners = self._features(points), np.repeat(np.arange(len(shown)), widths)
        # Sorting by a noisy slot makes it look sharp, so each slot has a turn at leading.
        leads = [np.ones(len(owners)), *(owners == i for i in range(len(shown)) if len(shown) > 1)]
        fits = [self._fitted(features, lead) for lead in leads]
        self._centre, self._precision = max(fits, key=lambda fit: np.log(fit[1]).sum())

    def orders(self, points: Array) -> Indices:
        return self._orders(self._features(points), self._centre, self._precision)

    def _features(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            features = np.dstack([slots.features(points) for slots in self._shown])
        return np.nan_to_num(features).clip(-1e30, 1e30)

    def _fitted(self, features: Array, lead: Array) -> tuple[Array, Array]:
        unsigned = np.where(self._members.any(axis=1), np.abs(features), features)
        centre = features[0]
        precision = np.broadcast_to(lead / (unsigned.var(axis=(0, 1)) + 1e-100), centre.shape)
        for _ in range(_ROUNDS):
            orders = self._orders(features, centre, precision)
            aligned = np.take_along_axis(features, orders[..., None], axis=1)
            is_opposed = (aligned * centre * (precision + 1e-100)) @ self._members < 0
            aligned *= 1 - 2 * (is_opposed @ self._members.T)
            centre, precision = aligned.mean(axis=0), 1 / (aligned.var(axis=0) + 1e-100)
        return centre, precision

    def _orders(self, features: Array, centres: Array, precisions: Array) -> Indices:
        cost = np.empty((len(features), len(centres), len(centres)))
        for k, (centre, precision) in enumerate(zip(centres, precisions, strict=True)):
            agreement = features @ (self._members * (centre * precision)[:, None])
            saved_by_flips = -4 * agreement.clip(max=0).sum(axis=2)
            cost[:, k] = (features - centre) ** 2 @ precision - saved_by_flips
        orders = cost.argmin(axis=2)
        clashes = (np.sort(orders, axis=1) != np.arange(len(centres))).any(axis=1)
        for i in np.flatnonzero(clashes):
            orders[i] = linear_sum_assignment(cost[i])[1]
        return orders


class Permutations(Symmetry):
    """Slots that are relabelled together. A move lists the component that goes in each place."""

    def __init__(self, group: Sequence[Slots]) -> None:
        self.group, self.count = group, group[0].count
        self.names = list(dict.fromkeys(name for slots in group for name in slots.names))
        self.columns = np.concatenate([slots.columns.ravel() for slots in group])
        self.identity, self.log_size = np.arange(self.count), lgamma(self.count + 1)
        subject = f"The {self.count} components of {listed(self.names)} can change places"
        self.note = f"{subject}, so all {self.count}! ways count."
        self.excess = (
            f"{subject}, but their priors differ, so the posterior has up to {self.count}! unequal "
            f"modes, of which chains see few. Use at most {MAX_UNEQUAL_COMPONENTS} components. Or "
            "give all the same prior (a Dirichlet with a = alpha / K in place of stick-breaking), "
            f"or {ORDER_THEM}"
        )

    def moved(self, points: Array, moves: Indices) -> Array:
        points = points.copy()
        for slots in self.group:
            slots.relabel(points, moves)
        return points

    def pulled_back(self, points: Array, gradients: Array, moves: Indices) -> Array:
        stages, gradients = [points], gradients.copy()
        for slots in self.group:
            stages.append(stages[-1].copy())
            slots.relabel(stages[-1], moves)
        for slots in reversed(self.group):
            after = stages.pop()
            slots.pull_back(stages[-1], after, gradients, moves)
        return gradients

    def swaps(self, pairs: Sequence[tuple[int, ...]]) -> Indices:
        moves = np.tile(self.identity, (len(pairs), 1))
        for move, pair in zip(moves, pairs, strict=True):
            move[[*pair]] = pair[::-1]
        return moves

    def generators(self) -> Indices:
        return np.vstack([self.swaps([(0, 1)]), np.roll(self.identity, 1)])[: self.count - 1]

    def neighbours(self) -> Indices:
        """Among very many components, only those that are near each other are swapped."""
        reach = max(1, _MOST_SWAPS // self.count)
        return self.swaps([(i, j) for i, j in combinations(range(self.count), 2) if j - i <= reach])

    def every(self) -> Indices | None:
        is_few = self.count <= MAX_UNEQUAL_COMPONENTS
        return np.array([*permutations(range(self.count))]) if is_few else None

    def random(self, count: int, rng: np.random.Generator) -> Indices:
        return rng.permuted(np.tile(self.identity, (count, 1)), axis=1)

    @property
    def telling(self) -> list[Slots]:
        """The slots that show the labelling: those whose variables are moved in one way only."""
        names = [name for slots in self.group for name in slots.names]
        return [slots for slots in self.group if all(names.count(n) == 1 for n in slots.names)]

    def cell(self, points: Array, later: Sequence[Symmetry]) -> Cell:
        flips, steady = np.zeros((1, points.shape[1]), np.intp), np.ones(points.shape[1], bool)
        for symmetry in later:
            if isinstance(symmetry, Signs):
                flips = np.vstack([flips, symmetry.flips])
            else:
                steady[symmetry.columns] = False
        shown = [
            slots
            for slots in self.telling
            if steady[slots.columns].all()
            and (slots.chart is PLAIN or not flips[:, slots.columns].any())
        ]
        if not shown:
            raise entangled([each.names for each in (self, *later)])
        return Matching(shown, flips, points).orders


def entangled(groups: Sequence[Sequence[str]]) -> ModelError:
    names = listed([*dict.fromkeys(name for each in groups for name in each)])
    return ModelError(
        f"The labels or signs of {names} can change in several ways that depend on each other, so "
        "the posterior has many modes that can't be added up. Give the components the same prior, "
        f"centred on zero if they have signs, or {ORDER_THEM}"
    )


def possible_slots(probe: Probe) -> list[Slots]:
    """Make all components coincide, release those that the data tell apart, and repeat."""
    every = probe.slots
    alive = sorted((s for s in every if not s.is_guess), key=lambda s: s.chart is not SIGN)
    while _swappable(alive):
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
        weighted = {s.count for s in _swappable(alive) if silent.issuperset(s.names)}
        tested = [s for s in alive if s.chart is not PLAIN or s.count not in weighted]
        apart = [s for s in tested if _is_told_apart(s, points, gradients, probe.flat)]
        if not apart:
            break
        alive = [slots for slots in alive if slots not in apart]
    counts = {slots.count for slots in _swappable(alive)}
    return [s for s in every if s.count in counts and (s.is_guess or s in alive)]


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
    others = range(1, symmetry.count, 1 + symmetry.count // _MOST_TRIED_SWAPS)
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
    while batch := list(islice(groups, fitting(first.size))):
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
