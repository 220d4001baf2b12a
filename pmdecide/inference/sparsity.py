"""The sparsity pattern of a black-box function: which of its outputs read which of its inputs.

This is adaptive group testing. Inputs are moved in pools, by their remainders modulo one prime
after another, and an input is read if every pool that holds it changes the output. So the cost
grows as the root of the number of inputs. A pattern may have a few entries too many, never too few.

Where each output should read one input at most, moving the inputs by `halves` is enough to test
that and to name the input, in a number of trials that grows as the log.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from math import isqrt

import numpy as np
from scipy import sparse

from pmdecide.batches import MEMORY_ELEMENTS
from pmdecide.target import Indices, Mask

# A prime with room for an output that reads 8 inputs, which is then not yet `CROWDED`.
FEWEST_POOLS = 67
# About how many rounds it takes to clear the inputs that only share pools with those that are read.
USUAL_ROUNDS = 4
# An output that feels more than this share of the pools clears too few inputs in a round.
CROWDED = 1 / 8

Responds = Callable[[Mask], Mask]
"""From the inputs to move, shaped (trials, inputs), to the outputs that change in each trial."""


@dataclass(frozen=True)
class Sparsity:
    """`reads` is shaped (outputs, inputs). The row of an output that `is_dense` is left empty."""

    reads: sparse.csr_array
    is_dense: Mask

    def inputs_of(self, output: int) -> list[int]:
        return self.reads.indices[slice(*self.reads.indptr[output : output + 2])].tolist()


def halves(size: int) -> Mask:
    """Masks shaped (bit, position), by each bit of the positions. Every pair is parted by one."""
    return np.arange(size) >> np.arange(max((size - 1).bit_length(), 1))[:, None] & 1 == 1


def find_sparsity(responds: Responds, inputs: int, most: int) -> Sparsity:
    """Outputs that read more than `most` inputs are only marked as dense."""
    # Two remainders must identify an input, and a dense output must feel more than `most` pools.
    least = max(FEWEST_POOLS, isqrt(inputs) + 1, most + most // 4)
    while USUAL_ROUNDS * least < inputs:
        primes = _primes_from(least)
        first = _felt(responds, inputs, next(primes))
        pools_felt = first.sum(axis=1)
        is_dense = pools_felt > most
        if np.quantile(np.where(is_dense, 0, pools_felt), 0.99) <= CROWDED * least:
            rows, columns = _decoded(responds, inputs, first & ~is_dense[:, None], primes)
            return _pattern(rows, columns, inputs, is_dense, most)
        least *= 3
    alone = sparse.vstack([sparse.coo_array(part) for part in _trials(responds, inputs, inputs)])
    return _pattern(alone.col, alone.row, inputs, np.zeros(alone.shape[1], bool), most)


def _primes_from(least: int) -> Iterator[int]:
    return (n for n in count(least) if all(n % k for k in range(2, isqrt(n) + 1)))


def _trials(responds: Responds, inputs: int, pools: int) -> Iterator[Mask]:
    """The outputs that change as each pool is moved, for as many pools at a time as fit memory."""
    remainders = np.arange(inputs) % pools
    for part in np.array_split(np.arange(pools), 1 + pools * inputs // MEMORY_ELEMENTS):
        yield responds(part[:, None] == remainders)


def _felt(responds: Responds, inputs: int, pools: int) -> Mask:
    """Whether each output changes with each pool, shaped (outputs, pools)."""
    return np.ascontiguousarray(np.vstack(list(_trials(responds, inputs, pools))).T)


def _decoded(
    responds: Responds, inputs: int, first: Mask, primes: Iterator[int]
) -> tuple[Indices, Indices]:
    """Pairs of an output and an input that it reads, from rounds until one clears no pair."""
    p, q = first.shape[1], next(primes)
    second, inverse, candidates = _felt(responds, inputs, q), pow(p, -1, q), []
    for by_p, by_q in zip(map(np.flatnonzero, first), map(np.flatnonzero, second), strict=True):
        # The Chinese remainder theorem gives the one input that is in both of two pools.
        both = by_p + p * ((by_q[:, None] - by_p) * inverse % q)
        candidates.append(both[both < inputs])
    rows = np.repeat(np.arange(len(first)), [len(each) for each in candidates])
    columns = np.concatenate(candidates)
    while True:
        pools = next(primes)
        is_felt = _felt(responds, inputs, pools)[rows, columns % pools]
        if is_felt.all():
            return rows, columns
        rows, columns = rows[is_felt], columns[is_felt]


def _pattern(rows: Indices, columns: Indices, inputs: int, is_dense: Mask, most: int) -> Sparsity:
    is_dense = is_dense | (np.bincount(rows, minlength=len(is_dense)) > most)
    kept = ~is_dense[rows]
    entries = np.ones(kept.sum(), bool), (rows[kept], columns[kept])
    reads = sparse.csr_array(entries, shape=(len(is_dense), inputs))
    reads.sort_indices()
    return Sparsity(reads, is_dense)
