"""A short `scan`, run step by step on the whole batch."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from pmdecide.model.graph.arrays import with_batch
from pmdecide.model.graph.elementwise import working_dtype
from pmdecide.model.graph.kernels import CannotInterpretError, Kernel, Site
from pmdecide.model.graph.rewriting import body_of

# Beyond about this length, compiling the loop repays its cost.
MAX_STEPS = 500


def scan(site: Site, make_program: Callable[..., Any]) -> Kernel:
    """The inputs are a length, sequences, buffers, the lengths of new outputs, and constants."""
    info, steps = site.op.info, int(site.examples[0].item())
    plain = not (info.as_while or info.n_untraced_sit_sot or site.batched[0])
    if not plain or not 0 < steps <= MAX_STEPS:
        raise CannotInterpretError
    reads, start = info.tap_array, 1 + info.n_seqs
    lengths = start + len(reads)
    shared = lengths + info.n_nit_sot
    # A buffer starts with the earlier values that its first step reads.
    offsets = [-min(0, *taps) for taps in reads]
    writes = [*info.mit_mot_out_slices, *[(0,)] * (len(site.node.outputs) - info.n_mit_mot)]
    sizes = [len(x) for x in site.examples[start:lengths]]
    sizes += [int(x.item()) for x in site.examples[lengths:shared]]
    places = [*offsets, *[0] * info.n_nit_sot]
    if (np.subtract(sizes, places)[info.n_mit_mot :] != steps).any():
        raise CannotInterpretError

    def arguments(values: Sequence[Any], buffers: Sequence[Any], step: int) -> list[Any]:
        earlier = zip(buffers, offsets, reads, strict=False)
        return [
            *(sequence[step] for sequence in values[1:start]),
            *(buffer[step + offset + tap] for buffer, offset, taps in earlier for tap in taps),
            *values[shared:],
        ]

    first = arguments(site.examples, site.examples[start:lengths], 0)
    inputs, outputs = body_of(site.op)
    varies = [*[True] * (len(inputs) - info.n_non_seqs), *site.batched[shared:]]
    inner = make_program(inputs, outputs, first, varies, site.tolerance)
    shapes = [x.shape[1:-1] for x in site.examples[start:lengths]]
    shapes += [x.shape[:-1] for x in inner(*first)[len(outputs) - info.n_nit_sot :]]
    dtypes = [working_dtype(variable) for variable in site.node.outputs]

    def run(*values: Any) -> Any:
        batch = max(x.shape[-1] for x, batched in zip(values, site.batched, strict=True) if batched)
        spread = [with_batch(x, batch) for x in values[:start]]
        values = (*spread, *values[start:])
        forms = zip(sizes, shapes, dtypes, strict=True)
        buffers = [np.empty((size, *shape, batch), dtype) for size, shape, dtype in forms]
        for buffer, initial in zip(buffers, values[start:lengths], strict=False):
            buffer[:] = initial
        for step in range(steps):
            results = iter([np.array(x) for x in inner(*arguments(values, buffers, step))])
            for buffer, place, taps in zip(buffers, places, writes, strict=True):
                for tap, result in zip(taps, islice(results, len(taps)), strict=True):
                    buffer[step + place + tap] = result
        return buffers if len(buffers) > 1 else buffers[0]

    return run
