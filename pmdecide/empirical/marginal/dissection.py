"""Cut a sparse web of latent values, such as a time series or a map, into groups and a border."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from pmdecide.numerics.target import Indices


def dissected(touches: sparse.csr_array) -> Indices:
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
