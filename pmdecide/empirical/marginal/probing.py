"""Find the groups and the border of the latent values, by moving some and watching the others.

Where whole variables make the border, the evaluations grow with the log of the groups at most.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pmdecide.empirical.marginal.dissection import dissected
from pmdecide.empirical.marginal.groups import Groups
from pmdecide.empirical.marginal.joint import Joint, Mask
from pmdecide.numerics.target import Array, Indices
from pmdecide.streams import fixed_stream

MAX_GROUP = 24
MAX_BORDER = 1500
# With more colours than this, the values are probed one by one for a better split.
FEW_COLOURS = 40
MAX_DISSECTED = 20_000
PROBED_AT_ONCE = 128
# Each probe moves a random share of the coordinates. Large groups need the small shares.
SHARES = np.repeat([0.5, 0.25, 0.1, 0.03], [32, 16, 8, 8])


def find_groups(joint: Joint, hyper: Array, point: Array, step: Array) -> Groups | None:
    """The split with the fewest colours, as whole variables join the border, smallest first."""
    size, blocks = len(point), joint.blocks
    best = Groups(size, np.empty((0, 0), np.intp), np.arange(size))
    inside = np.ones(size, bool)
    for block in sorted(np.unique(blocks), key=lambda b: np.count_nonzero(blocks == b)):
        border = np.flatnonzero(~inside)
        if len(border) >= min(best.colours, MAX_BORDER):
            break
        members = _components(joint, hyper, point, step, inside)
        if members is not None and members.shape[1] + len(border) <= best.colours:
            best = Groups(size, members, border)
            if not len(border) and best.colours <= 3:
                break
        inside = inside & (blocks != block)
    if best.colours > FEW_COLOURS and (touches := _touches(joint, hyper, point, step)) is not None:
        labels = dissected(touches)
        cut = Groups(size, _members(labels[labels >= 0], labels >= 0), np.flatnonzero(labels < 0))
        best = cut if cut.colours < 0.7 * best.colours else best
    return best if len(best.border) <= MAX_BORDER else None


def _components(
    joint: Joint, hyper: Array, point: Array, step: Array, inside: Mask
) -> Indices | None:
    """Grow random sets until they touch nothing else. A group is then in each set or out of it."""
    rng = fixed_stream()
    moved = (rng.random((len(SHARES), len(point))) < SHARES[:, None]) & inside
    for _ in range(5):
        points = point + moved * step * rng.uniform(0.5, 1, moved.shape)
        gradients = joint.value_and_gradient(hyper, np.vstack([point, points]))[1]
        grown = (moved | _changed(gradients)) & inside
        if (grown == moved).all():
            break
        moved = grown
    else:
        return None
    signatures = _signatures(moved[:, inside])
    is_small = np.unique(signatures, return_counts=True)[1].max() <= MAX_GROUP
    return _members(signatures, inside) if is_small else None


def _touches(joint: Joint, hyper: Array, point: Array, step: Array) -> sparse.csr_array | None:
    """Which values change each other's gradients, by moving each alone. None if too many do."""
    size, rows, found = len(point), [], 0
    if size > MAX_DISSECTED:
        return None
    for start in range(0, size, PROBED_AT_ONCE):
        moves = np.eye(min(PROBED_AT_ONCE, size - start), size, start) * step
        gradients = joint.value_and_gradient(hyper, np.vstack([point, point + moves]))[1]
        rows.append(sparse.csr_array(_changed(gradients)))
        if (found := found + rows[-1].nnz) > size**2 / 4:
            return None
    touches = sparse.vstack(rows, format="csr")
    return touches + touches.T


def _members(labels: NDArray[np.integer], inside: Mask) -> Indices:
    """The rows of `Groups.members`, from a label for each value that is inside."""
    _, first, label, counts = np.unique(
        labels, return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(label, kind="stable")
    members = np.full((len(counts), counts.max()), len(inside))
    members[np.arange(counts.max()) < counts[:, None]] = np.flatnonzero(inside)[order]
    return members[np.argsort(first)]


def owners_of_elements(
    joint: Joint, groups: Groups, hyper: Array, point: Array, step: Array
) -> Indices | None:
    """The one group that each element of the density depends on, or None if any has several."""
    count = len(groups.members)
    bits = (np.arange(count) >> np.arange(max(1, (count - 1).bit_length()))[:, None]) & 1
    moved = groups.scatter(np.vstack([bits, 1 - bits]).T[:, None, :].astype(float)).T
    elements = joint.elements(hyper, np.vstack([point, point + moved * step]))
    ones, zeros = np.split(_changed(elements, 1e-14), 2)
    if (ones & zeros).any() or not np.isfinite(elements).all():
        return None
    return (ones << np.arange(len(bits))[:, None]).sum(axis=0)


def _changed(rows: Array, rounding: float = 1e-11) -> Mask:
    """Whether each later row differs from the first. NaN counts as a change."""
    with np.errstate(invalid="ignore"):
        return ~(np.abs(rows[1:] - rows[0]) <= rounding * np.abs(rows).max(axis=0))


def _signatures(moved: Mask) -> NDArray[np.uint64]:
    return np.ascontiguousarray(np.packbits(moved, axis=0).T).view(np.uint64)[:, 0]
