"""Find the block-arrow pattern of a Hessian, by moving some values and watching the gradient.

The pattern gives a Hessian colouring: one place in every group is one colour, and so is each value
of the border. Where whole variables make the border, the probes do not grow with the groups. A
sparse web, such as a time series or a map, is cut into groups by one level of graph dissection.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from pmdecide.inference.block_arrow import BlockArrow
from pmdecide.inference.sparsity import find_sparsity
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Mask, Target

# Wider groups are in nearly every random set, so the sets would not tell them apart.
MAX_GROUP = 24
# The border's Cholesky factor is dense, and its cost cubic.
MAX_BORDER = 1500
# With more colours than this, the whole sparsity pattern is found, for a better split.
FEW_COLOURS = 40
# Dissection visits each value in turn, and its groups are padded, so it must save this share.
MAX_DISSECTED, WORTH_CUTTING = 20_000, 0.7
# A value that touches more than this many others belongs in the border anyway.
MAX_NEIGHBOURS = 128
# Each probe moves a random share of the coordinates. Large groups need the small shares.
SHARES = np.repeat([0.5, 0.25, 0.1, 0.03], [32, 16, 8, 8])
# A set that still grows after this many rounds is in a web, and not in small groups.
MAX_GROWTHS = 5


def find_pattern(target: Target, point: Array, step: Array) -> BlockArrow | None:
    """The split with the fewest colours, as whole variables join the border, smallest first.

    `step` is a move in each value that is large enough to show. None if the border is too large.
    """
    size, blocks = len(point), target.blocks
    best = BlockArrow(size, np.empty((0, 0), np.intp), np.arange(size))
    inside = np.ones(size, bool)
    for block in sorted(np.unique(blocks), key=lambda b: np.count_nonzero(blocks == b)):
        border = np.flatnonzero(~inside)
        if len(border) >= min(best.colours, MAX_BORDER):
            break
        members = _components(target, point, step, inside)
        if members is not None and members.shape[1] + len(border) <= best.colours:
            best = BlockArrow(size, members, border)
            if not len(border) and best.colours <= 3:
                break
        inside = inside & (blocks != block)
    if best.colours > FEW_COLOURS and (touches := _touches(target, point, step)) is not None:
        labels = _dissected(touches)
        cut = BlockArrow(
            size, _members(labels[labels >= 0], labels >= 0), np.flatnonzero(labels < 0)
        )
        best = cut if cut.colours < WORTH_CUTTING * best.colours else best
    return best if len(best.border) <= MAX_BORDER else None


def groups_of(touches: sparse.csr_array) -> BlockArrow:
    """From a known pattern: its independent groups if all are small, or else one border."""
    size, labels = touches.shape[0], connected_components(touches, directed=False)[1]
    if np.bincount(labels).max() > MAX_GROUP:
        return BlockArrow(size, np.empty((0, 0), np.intp), np.arange(size))
    return BlockArrow(size, _members(labels, np.ones(size, bool)), np.empty(0, np.intp))


def _components(target: Target, point: Array, step: Array, inside: Mask) -> Indices | None:
    """Grow random sets until they touch nothing else. A group is then in each set or out of it."""
    rng = fixed_stream()
    moved = (rng.random((len(SHARES), len(point))) < SHARES[:, None]) & inside
    for _ in range(MAX_GROWTHS):
        points = point + moved * step * rng.uniform(0.5, 1, moved.shape)
        gradients = target.value_and_gradient(np.vstack([point, points]))[1]
        grown = (moved | changed(gradients)) & inside
        if (grown == moved).all():
            break
        moved = grown
    else:
        return None
    signatures = _signatures(moved[:, inside])
    is_small = np.unique(signatures, return_counts=True)[1].max() <= MAX_GROUP
    return _members(signatures, inside) if is_small else None


def _touches(target: Target, point: Array, step: Array) -> sparse.csr_array | None:
    """Which values change each other's gradients. None if too many do."""
    size = len(point)
    if size > MAX_DISSECTED:
        return None
    # Equal steps could cancel, as they do in a second difference.
    step = step * fixed_stream().uniform(0.5, 1, size)

    def responds(moved: Mask) -> Mask:
        return changed(target.value_and_gradient(np.vstack([point, point + moved * step]))[1])

    found = find_sparsity(responds, size, MAX_NEIGHBOURS)
    if found.reads.nnz + found.is_dense.sum() ** 2 > size**2 / 4:
        return None
    # By symmetry the other rows hold a dense row's entries, except those with other dense rows.
    dense = sparse.csr_array(found.is_dense[:, None])
    return sparse.csr_array(found.reads + found.reads.T + dense @ dense.T)


def _members(labels: NDArray[np.integer], inside: Mask) -> Indices:
    """The rows of `BlockArrow.members`, from a label for each value that is inside."""
    _, first, label, counts = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(label, kind="stable")
    members = np.full((len(counts), counts.max()), len(inside))
    members[np.arange(counts.max()) < counts[:, None]] = np.flatnonzero(inside)[order]
    return members[np.argsort(first)]


def changed(rows: Array, rounding: float = 1e-11) -> Mask:
    """Whether each later row differs from the first. NaN counts as a change."""
    with np.errstate(invalid="ignore"):
        return ~(np.abs(rows[1:] - rows[0]) <= rounding * np.abs(rows).max(axis=0))


def _signatures(moved: Mask) -> NDArray[np.uint64]:
    return np.ascontiguousarray(np.packbits(moved, axis=0).T).view(np.uint64)[:, 0]


def _dissected(touches: sparse.csr_array) -> Indices:
    """A group's label for each value, or -1 for the border. The two are as small as was found."""
    size, degrees = touches.shape[0], np.diff(touches.indptr)
    # Neighbours come in turn, so that groups are compact, and values that touch many come last.
    order = reverse_cuthill_mckee(touches, symmetric_mode=True)
    order = order[np.argsort(degrees[order] > 3 * np.median(degrees), kind="stable")]
    widths = [1, *np.ceil(np.sqrt(size) * np.array([0.5, 1, 2, 4]))]
    return min((_grown(touches, order, width) for width in widths), key=_cost)


def _grown(touches: sparse.csr_array, order: Indices, width: float) -> Indices:
    """Each value joins its neighbours' groups into one, unless that would be too wide."""
    labels, members = np.full(len(order), -1), dict[int, list[int]]()
    for i in order.tolist():
        near = set(labels[touches.indices[touches.indptr[i] : touches.indptr[i + 1]]].tolist())
        near.discard(-1)
        if sum(len(members[label]) for label in near) < width:
            members[i] = [i, *(k for label in near for k in members.pop(label))]
            labels[members[i]] = i
    return labels


def _cost(labels: Indices) -> int:
    """The entries of the curvature that are stored, with every group padded to the widest."""
    counts, border = np.unique(labels[labels >= 0], return_counts=True)[1], (labels < 0).sum()
    return int((counts.max() * len(counts) + border) * (counts.max() + border))
