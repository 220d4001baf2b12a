"""An order in which to model each coordinate given its neighbours."""

from dataclasses import dataclass

import numpy as np

from pmdecide.inference.flow.conditional import Family
from pmdecide.inference.flow.probes import curvature_change, find_neighbours
from pmdecide.numerics.target import Array, Indices, Target

# A child may have this many parents of its own, and this many that it shares with its siblings.
MAX_LOCAL = 10
MAX_SHARED = 80
# Coordinates that all interact are modelled one by one, up to this number.
MAX_CHAIN = 10
MAX_FAMILIES = 40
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
    """

    families: tuple[Family, ...]
    core: Indices
    rank: Indices
    blocks: Indices

    @property
    def watched(self) -> Indices:
        """The coordinates that are most like hyperparameters, on which draws are checked."""
        return np.argsort(self.rank)[:MAX_WATCHED]


def find_structure(target: Target, base: Array, step: Array, rng: np.random.Generator) -> Structure:
    """Probe the gradient at the point `base`, moving coordinates by `step`."""
    blocks = np.asarray(target.blocks)
    sizes = np.bincount(blocks)[blocks]
    curved = curvature_change(target, base, step)
    rank = np.argsort(np.lexsort((blocks, -curved, sizes)))
    neighbours = find_neighbours(target, base, step, MAX_SHARED, rng)
    families: list[Family] = []
    while len(families) < MAX_FAMILIES and (family := _next_family(neighbours, rank, blocks)):
        families.append(family)
        _eliminate(neighbours, family)
    core = np.array(sorted(neighbours, key=rank.__getitem__), dtype=np.intp)
    return Structure(tuple(families), core, rank, blocks)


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
