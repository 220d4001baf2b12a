"""An order in which to model each coordinate given its neighbours, for a sparse triangular map.

The Hessian's sparsity gives the graph of conditional independence, and multiple minimum degree
elimination gives the order, as it does for a sparse Cholesky factor. Unlike there, latent values go
before their hyperparameters, and those that go together share one vectorised layer.
"""

from dataclasses import dataclass, replace

import numpy as np

from pmdecide.batches import MEMORY_ELEMENTS
from pmdecide.inference.flow.conditional import Family
from pmdecide.inference.flow.latent import LatentNormal
from pmdecide.inference.flow.latent_choice import fit_latent
from pmdecide.inference.flow.linear import fit_diagonal
from pmdecide.inference.sparsity import find_sparsity
from pmdecide.target import Array, Indices, Mask, Target

# A child may have this many parents of its own, and this many that it shares with its siblings.
MAX_LOCAL, MAX_SHARED = 10, 80
# Coordinates that all interact are modelled one by one, up to this number.
MAX_CHAIN = 10
# Each family is a layer, and adds to the cost of every draw.
MAX_FAMILIES = 40
# Each watched coordinate is a further chance of a false alarm.
MAX_WATCHED = 16


@dataclass(frozen=True)
class Structure:
    """The sparsity of a target's Hessian, as a plan for a proposal.

    Attributes
    ----------
    families
        Each is independent given its parents, once the earlier ones are integrated out.
    core
        What is left: coordinates too entangled for that, the hyperparameters first.
    rank
        For each coordinate, its place in the order from hyperparameters to latent values.
    latent
        A layer that takes the place of the families, for callers whose target does not change.
    """

    families: tuple[Family, ...]
    core: Indices
    rank: Indices
    blocks: Indices
    latent: LatentNormal | None = None

    @property
    def watched(self) -> Indices:
        """The coordinates that are most like hyperparameters, on which draws are checked."""
        order = np.argsort(self.rank)
        if self.latent:
            order = order[np.argsort(np.isin(order, self.latent.latent), kind="stable")]
        return order[:MAX_WATCHED]

    @property
    def is_costly(self) -> bool:
        return bool(self.latent and self.latent.is_costly)

    def with_latent(
        self, target: Target, points: Array, rng: np.random.Generator, *, is_rough: bool = False
    ) -> "Structure":
        """With a layer that is tied to this target, if it has latent values that suit one."""
        try:
            latent = fit_latent(target, points, self.rank, rng, is_rough=is_rough)
        except np.linalg.LinAlgError:
            latent = None
        return replace(self, latent=latent)


def structure_at(target: Target, points: Array, rng: np.random.Generator) -> Structure:
    """The sparsity of the target near these points. It serves every later fit to that target."""
    spread = fit_diagonal(points.T).scale[:, 0]
    step = 0.3 * spread * rng.choice([-1.0, 1.0], size=len(spread))
    base = points[rng.integers(len(points))]
    blocks = np.asarray(target.blocks)
    sizes = np.bincount(blocks)[blocks]
    curved = _curvature_change(target, base, step)
    rank = np.argsort(np.lexsort((blocks, -curved, sizes)))
    neighbours = _neighbours(target, base, step)
    families: list[Family] = []
    while len(families) < MAX_FAMILIES and (family := _next_family(neighbours, rank, blocks)):
        families.append(family)
        _eliminate(neighbours, family)
    core = np.array(sorted(neighbours, key=rank.__getitem__), dtype=np.intp)
    return Structure(tuple(families), core, rank, blocks)


def _gradient_changes(target: Target, base: Array, step: Array, moved: Mask) -> Array:
    """For each row of `moved`, the change in the gradient, in units of the steps."""
    gradients = target.value_and_gradient(np.vstack([base, base + moved * step]))[1]
    return np.nan_to_num((gradients[1:] - gradients[0]) * step)


def _curvature_change(target: Target, base: Array, step: Array) -> Array:
    """By variable, how far its own conditional is from normal. Scales are furthest."""
    blocks = np.asarray(target.blocks)
    probed = np.concatenate([np.flatnonzero(blocks == b)[:4] for b in np.unique(blocks)])

    def own_changes(way: Array) -> Array:
        parts = np.array_split(probed, 1 + len(probed) * len(base) // MEMORY_ELEMENTS)
        moves = (part[:, None] == np.arange(len(base)) for part in parts)
        return np.concatenate([_gradient_changes(target, base, way, each)[each] for each in moves])

    up, down = own_changes(step), own_changes(-step)
    departure = np.abs(up - down) / (np.abs(up) + np.abs(down) + 1e-300)
    counts = np.maximum(np.bincount(blocks[probed]), 1)
    return np.round(np.bincount(blocks[probed], departure) / counts, 6)[blocks]


def _neighbours(target: Target, base: Array, step: Array) -> dict[int, set[int] | None]:
    """The coordinates that each one interacts with, or None if they are too many."""

    def responds(moved: Mask) -> Mask:
        return np.abs(_gradient_changes(target, base, step, moved)) > 1e-9

    found = find_sparsity(responds, len(base), MAX_SHARED)
    symmetric = replace(found, reads=(found.reads + found.reads.T).tocsr())
    return {
        i: None if is_dense else set(symmetric.inputs_of(i)) - {i}
        for i, is_dense in enumerate(found.is_dense)
    }


def _next_family(
    neighbours: dict[int, set[int] | None], rank: Indices, blocks: Indices
) -> Family | None:
    """Coordinates of nearly least degree, none adjacent: multiple minimum degree elimination."""
    known = {i: others for i, others in neighbours.items() if others is not None}
    while known:
        least = min(map(len, known.values()))
        # Latent values go before their hyperparameters, even at the price of a few more parents.
        candidates = [i for i in known if len(known[i]) <= least + max(2, least // 2)]
        block = blocks[max(candidates, key=rank.__getitem__)]
        pool = {i: near for i, near in known.items() if blocks[i] == block}
        if family := _family_within(pool, least, rank):
            return family
        # A hyperparameter may have fewer neighbours than the values of a large, crossed effect.
        known = {i: near for i, near in known.items() if i not in pool}
    return None


def _family_within(known: dict[int, set[int]], least: int, rank: Indices) -> Family | None:
    pool = [i for i in known if len(known[i]) <= least + MAX_LOCAL]
    children: list[int] = []
    taken: set[int] = set()
    for i in sorted(pool, key=lambda i: (len(known[i]), -i)):
        if i not in taken:
            children.append(i)
            taken |= known[i]
    uses = np.bincount([j for i in children for j in known[i]], minlength=len(rank))
    common = uses > 0 if len(taken) <= MAX_CHAIN else 3 * uses > len(children)
    shared = sorted(np.flatnonzero(common).tolist(), key=rank.__getitem__)
    own = {i: sorted(known[i].difference(shared)) for i in children}
    children = sorted(i for i in children if len(own[i]) <= MAX_LOCAL)
    if not children or len(shared) > MAX_SHARED or (len(children) < 3 and least >= MAX_CHAIN):
        return None
    local = np.full((max(len(own[i]) for i in children), len(children)), -1, dtype=np.intp)
    for column, i in enumerate(children):
        local[: len(own[i]), column] = own[i]
    return Family(np.array(children), np.array(shared, dtype=np.intp), local)


def _eliminate(neighbours: dict[int, set[int] | None], family: Family) -> None:
    """Integrating a coordinate out joins its neighbours to one another."""
    for child in family.children.tolist():
        others = neighbours.pop(child) or set()
        for i in others:
            if (theirs := neighbours[i]) is not None:
                theirs |= others
                theirs -= {i, child}
