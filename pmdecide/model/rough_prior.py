"""Quick, rough draws of a prior, as places to start a search from.

They are ancestral draws, without the weights of Potentials and constraints. A variable that has no
sampler, or only one that would have to be compiled, is left out.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.scan.op import Scan

from pmdecide.model.audit.audited import Audited
from pmdecide.target import Array


def rough_prior_draws(audited: Audited, points: Array, rng: np.random.Generator) -> Array:
    """For each point a new one, with NaN where there is no draw. Parents left out stay as given."""
    left_out = {*audited.pinned, *audited.findings.improper, *audited.findings.unnormalised}
    names = [
        rv.name
        for rv in audited.space.model.free_RVs
        if rv.name not in left_out and not _has_loop([rv.owner])
    ]
    drawn, columns = np.full(points.shape, np.nan), audited.columns(names)
    # NumPy's samplers raise on an invalid parameter, and some distributions have no sampler.
    with suppress(ValueError, NotImplementedError), np.errstate(all="ignore"):
        found = audited.ancestral.draw(names, audited.in_space(points), len(points), rng)[0]
        drawn[:, columns] = audited.from_space(found)[:, columns]
    return drawn


def _has_loop(nodes: Iterable[Any]) -> bool:
    return any(
        isinstance(node.op, Scan)
        or (isinstance(node.op, OpFromGraph) and _has_loop(node.op.fgraph.apply_nodes))
        for node in nodes
    )
