"""Find the slots whose components can change places without the data noticing."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice

import numpy as np

from pmdecide.model.symmetry.slots import Slots, relabelled
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Indices, Target

# Of the ways to combine slots, this many of the smallest and of the largest are tried.
_MOST_GROUPS = 256
_POINTS = 16
# Chains cross a dip in the log density that is shallower than this.
_LEAST_BARRIER = 2.0

Group = tuple[Slots, ...]
Priors = Callable[[Array], dict[str, Array]]
"""Each continuous variable's own term of the log density."""


@dataclass(frozen=True)
class Symmetry:
    """Slots that are relabelled together. If not `exact`, their own priors tell them apart."""

    group: Group
    exact: bool

    @property
    def names(self) -> list[str]:
        return _names(self.group)

    @property
    def count(self) -> int:
        return len(self.group[0].moved)


def _names(group: Group) -> list[str]:
    return list(dict.fromkeys(name for slots in group for name in slots.names))


def swapping(count: int, first: int, second: int) -> Indices:
    order = np.arange(count)
    order[[first, second]] = second, first
    return order


def find_symmetry(
    target: Target, priors: Priors, candidates: Sequence[Slots], points: Array
) -> Symmetry | None:
    """A symmetry whose labellings are separate modes, judged at posterior draws."""
    points = points[:: -(-len(points) // _POINTS)]
    probe = _Probe(target, priors, points)
    if not np.isfinite(probe.level).all():
        return None
    groups, found = list(_groups(candidates)), []
    step = max(1, MEMORY_ELEMENTS // points.shape[1])
    for start in range(0, len(groups), step):
        found += probe.screened(groups[start : start + step])
    # The prior's own symmetries come first, since they carry hyperparameters along.
    for _, _, group in sorted(found, key=lambda each: each[:2]):
        if (symmetry := probe.confirmed(group)) and probe.barrier(group) > _LEAST_BARRIER:
            return symmetry
    return None


def _groups(candidates: Sequence[Slots]) -> Iterator[Group]:
    pools = [
        [slots for slots in candidates if len(slots.moved) == count and not slots.is_sign]
        for count in sorted({len(slots.moved) for slots in candidates}, reverse=True)
    ]
    signed = [slots for slots in candidates if len(slots.moved) == 2 and len(slots.columns) == 1]
    every: dict[Group, None] = {}
    for pool in [*pools, signed]:
        for sizes in (range(1, len(pool) + 1), range(len(pool), 0, -1)):
            groups = chain.from_iterable(combinations(pool, size) for size in sizes)
            every.update(dict.fromkeys(islice(groups, _MOST_GROUPS)))
    return (group for group in every if telling(group))


def telling(group: Group) -> list[Slots]:
    """The slots that show the labelling: those whose variables are moved in one way only."""
    names = [name for slots in group for name in slots.names]
    return [slots for slots in group if all(names.count(name) == 1 for name in slots.names)]


class _Probe:
    """How the log density changes from some draws to their images."""

    def __init__(self, target: Target, priors: Priors, points: Array) -> None:
        self._target, self._priors, self._points = target, priors, points
        self.level, self._own = target.log_density(points), priors(points)
        self._tolerance = 1e-6 + 1e-11 * np.abs(self.level).max()

    def _changes(self, images: Array, rows: Indices) -> tuple[Array, dict[str, Array]]:
        with np.errstate(invalid="ignore"):
            own = {name: x - self._own[name][rows] for name, x in self._priors(images).items()}
            return self._target.log_density(images) - self.level[rows], own

    def _apart(self, group: Group, images: list[Array]) -> tuple[Array, Array]:
        """The change in all terms, and in all but the priors of the variables that moved."""
        rows = np.tile(np.arange(len(self._points)), len(images))
        whole, own = self._changes(np.concatenate(images), rows)
        with np.errstate(invalid="ignore"):
            rest = whole - sum(own[name] for name in _names(group))
        return whole.reshape(len(images), -1), rest.reshape(len(images), -1)

    def screened(self, groups: list[Group]) -> list[tuple[float, int, Group]]:
        """Those that pass one swap at one draw, with the change in the priors and their size."""
        first = self._points[:1]
        images = [relabelled(g, first, swapping(len(g[0].moved), 0, 1)) for g in groups]
        whole, own = self._changes(np.concatenate(images), np.zeros(len(groups), dtype=np.intp))
        with np.errstate(invalid="ignore"):
            return [
                (max(abs(whole[i]), self._tolerance), len(group), group)
                for i, group in enumerate(groups)
                if abs(whole[i] - sum(own[name][i] for name in _names(group))) < self._tolerance
            ]

    def confirmed(self, group: Group) -> Symmetry | None:
        """A swap and a rotation generate every permutation."""
        count = len(group[0].moved)
        orders = swapping(count, 0, 1), np.roll(np.arange(count), 1)
        whole, rest = self._apart(group, [relabelled(group, self._points, o) for o in orders])
        if not (np.abs(rest) < self._tolerance).all():
            return None
        return Symmetry(group, exact=bool((np.abs(whole) < self._tolerance).all()))

    def barrier(self, group: Group) -> float:
        """How far the fit falls midway between a draw and its farthest swap, typically."""
        count, points = len(group[0].moved), self._points
        swaps = (swapping(count, 0, other) for other in range(1, count))
        _, rest = self._apart(group, [(points + relabelled(group, points, o)) / 2 for o in swaps])
        return -float(np.median(np.where(np.isnan(rest), -np.inf, rest).min(axis=0)))
