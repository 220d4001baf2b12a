"""Find which discrete elements each element of the log density reads, by changing them."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from math import isqrt
from typing import Any

import numpy as np

from pmdecide.model.priors.distribution import kinds
from pmdecide.numerics.target import Array, Indices

# A term that reads more elements than this has more than 2**MAX_SCOPE states.
MAX_SCOPE = 32
_FEWEST_POOLS = 67


def summands(term: Any) -> Iterator[Any]:
    """Undo outer sums, which would hide that their parts read different elements."""
    node = term.owner
    if node is not None and "Sum" in kinds(node.op):
        yield from summands(node.inputs[0])
    elif node is not None and not term.ndim and "Add" in kinds(getattr(node.op, "scalar_op", None)):
        for part in node.inputs:
            yield from summands(part)
    else:
        yield term


def _pool_counts(size: int) -> list[int]:
    """Two elements that share a pool for each of these primes are the same element."""
    if size <= _FEWEST_POOLS:
        return [size]
    numbers = count(max(_FEWEST_POOLS, 2 * isqrt(size)))
    return list(islice((n for n in numbers if all(n % k for k in range(2, isqrt(n) + 1))), 3))


def find_scopes(
    evaluate: Callable[[Array, Indices], Array],
    points: Array,
    counts: Indices,
    initial: Indices,
    rng: np.random.Generator,
) -> list[tuple[int, ...]] | None:
    """The elements that each term reads, or None if one reads more than `MAX_SCOPE`.

    Elements are changed in pools, so the cost grows as the root of their number. An element is
    read if every pool that holds it changes the term.
    """
    elements, changed = np.arange(len(counts)), []
    possible: Any = False
    for pools in _pool_counts(len(counts)):
        member = np.equal.outer(np.arange(pools), elements % pools)
        moved: Any = False
        for i, point in enumerate(points):
            # The extremes show all that a switch point touches, and the start meets constraints.
            before = [0 * counts, counts - 1, initial][i] if i < 3 else rng.integers(counts)
            after = (
                counts - 1 - before if i < 2 else rng.integers(1, np.maximum(counts, 2)) + before
            )
            values = evaluate(point, np.vstack([before, np.where(member, after % counts, before)]))
            moved = moved | ~np.isclose(values[1:], values[0], rtol=1e-13, atol=0, equal_nan=True)
            possible = possible | np.isfinite(values[0])
        changed.append(moved.T)
    # A term that is zero wherever it was tried shows nothing, and may read everything.
    changed = [moved | ~possible[:, None] for moved in changed]
    scopes = []
    for first, *others in zip(*changed, strict=True):
        read = np.add.outer(elements[:: len(first)], np.flatnonzero(first)).ravel()
        read = read[read < len(counts)]
        for flags in others:
            read = read[flags[read % len(flags)]]
        if len(read) > MAX_SCOPE:
            return None
        scopes.append(tuple(read.tolist()))
    return scopes
