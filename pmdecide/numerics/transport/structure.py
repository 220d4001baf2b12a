"""Find which coordinates interact, and an order in which to model each given its neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Indices, Target
from pmdecide.numerics.transport.conditional import Family

# A child may have this many parents of its own, and this many that it shares with its siblings.
MAX_LOCAL = 10
MAX_SHARED = 80
# Coordinates that all interact are modelled one by one, up to this number.
MAX_CHAIN = 10
MAX_FAMILIES = 40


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


def find_structure(target: Target, base: Array, step: Array) -> Structure:
    """Probe the gradient at the point `base`, moving one coordinate at a time by `step`."""
    blocks = np.asarray(target.blocks)
    sizes = np.bincount(blocks)[blocks]
    curved = _curvature_change(target, base, step)
    rank = np.argsort(np.lexsort((blocks, -curved, sizes)))
    neighbours = _neighbours(target, base, step)
    families = []
    while len(families) < MAX_FAMILIES and (family := _next_family(neighbours, rank, blocks)):
        families.append(family)
        _eliminate(neighbours, family)
    core = np.array(sorted(neighbours, key=rank.__getitem__), dtype=np.intp)
    return Structure(tuple(families), core, rank, blocks)


def _gradient_changes(
    target: Target, base: Array, step: Array, moved: Indices, size: float = 1.0
) -> Iterator[tuple[int, Array]]:
    reference = target.value_and_gradient(base[None])[1]
    for part in np.array_split(moved, 1 + len(moved) * len(base) // MEMORY_ELEMENTS):
        points = np.tile(base[:, None], len(part)).T
        points[np.arange(len(part)), part] += size * step[part]
        changes = (target.value_and_gradient(points)[1] - reference) * step
        yield from zip(part.tolist(), np.nan_to_num(np.ascontiguousarray(changes)), strict=True)


def _curvature_change(target: Target, base: Array, step: Array) -> Array:
    """By variable, how far its own conditional is from normal. Scales are furthest."""
    blocks = np.asarray(target.blocks)
    probed = np.concatenate([np.flatnonzero(blocks == b)[:4] for b in np.unique(blocks)])
    up, down = (
        np.array([change[i] for i, change in _gradient_changes(target, base, step, probed, size)])
        for size in (1.0, -1.0)
    )
    departure = np.abs(up + down) / (np.abs(up) + np.abs(down) + 1e-300)
    return np.round(
        np.bincount(blocks[probed], departure) / np.maximum(np.bincount(blocks[probed]), 1), 6
    )[blocks]


def _neighbours(target: Target, base: Array, step: Array) -> dict[int, set[int] | None]:
    """None stands for more neighbours than any child may have."""
    found: dict[int, set[int] | None] = {}
    for i, change in _gradient_changes(target, base, step, np.arange(len(base))):
        touched = np.flatnonzero(np.abs(change) > 1e-9)
        found[i] = set(touched.tolist()) - {i} if len(touched) <= MAX_SHARED else None
    for i, others in found.items():
        for j in others or ():
            if (theirs := found[j]) is not None:
                theirs.add(i)
    return found


def _next_family(
    neighbours: dict[int, set[int] | None], rank: Indices, blocks: Indices
) -> Family | None:
    """Coordinates of nearly least degree, none adjacent: multiple minimum degree elimination."""
    known = {i: others for i, others in neighbours.items() if others is not None}
    if not known:
        return None
    least = min(map(len, known.values()))
    # Latent values go before their hyperparameters, even at the price of a few more parents.
    candidates = [i for i in known if len(known[i]) <= least + max(2, least // 2)]
    last = max(candidates, key=rank.__getitem__)
    pool = [i for i in known if blocks[i] == blocks[last] and len(known[i]) <= least + MAX_LOCAL]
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
