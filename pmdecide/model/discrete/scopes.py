"""Find which discrete elements each element of the log density reads, by changing them."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pmdecide.inference.sparsity import find_sparsity
from pmdecide.model.audit.distribution import kinds
from pmdecide.target import Array, Indices, Mask

# A term that reads more elements than this has more than 2**MAX_SCOPE states.
MAX_SCOPE = 32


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


def find_scopes(
    evaluate: Callable[[Array, Indices], Array],
    points: Array,
    counts: Indices,
    initial: Indices,
    rng: np.random.Generator,
) -> list[tuple[int, ...]] | None:
    """The elements that each term reads, or None if one reads more than `MAX_SCOPE`."""
    # The extremes show all that a switch point touches, and the start meets constraints.
    befores = [0 * counts, counts - 1, initial, *(rng.integers(counts) for _ in points[3:])]
    afters = [counts - 1, 0 * counts]
    afters += [(each + rng.integers(1, np.maximum(counts, 2))) % counts for each in befores[2:]]

    def responds(moved: Mask) -> Mask:
        has_changed: Any = False
        is_possible: Any = False
        for point, before, after in zip(points, befores, afters, strict=True):
            values = evaluate(point, np.vstack([before, np.where(moved, after, before)]))
            is_same = np.isclose(values[1:], values[0], rtol=1e-13, atol=0, equal_nan=True)
            has_changed, is_possible = has_changed | ~is_same, is_possible | np.isfinite(values[0])
        # A term that is zero wherever it was tried shows nothing, and may read everything.
        return has_changed | ~is_possible

    found = find_sparsity(responds, len(counts), MAX_SCOPE)
    if found.is_dense.any():
        return None
    return [tuple(found.inputs_of(term)) for term in range(len(found.is_dense))]
