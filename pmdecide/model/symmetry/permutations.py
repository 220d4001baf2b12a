"""Components that can change places."""

from collections.abc import Sequence
from itertools import combinations, permutations
from math import lgamma

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.symmetry.base import Cell, Symmetry
from pmdecide.model.symmetry.charts import PLAIN
from pmdecide.model.symmetry.matching import Matching
from pmdecide.model.symmetry.signs import Signs
from pmdecide.model.symmetry.slots import Slots
from pmdecide.numerics.target import Array, Indices
from pmdecide.wording import listed

MAX_UNEQUAL_COMPONENTS = 7
ORDER_THEM = "order them with transform=pm.distributions.transforms.ordered, and sample again."
_MOST_SWAPS = 500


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
