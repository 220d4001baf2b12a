"""The evidence with one number fixed, at any value of it: the nodes of its likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.errors import InputError, PmdecideError
from pmdecide.hypotheses.atoms import Atom, ImpossibleError
from pmdecide.hypotheses.comparison import check_improper_cancel
from pmdecide.hypotheses.refitting import STARTS, Start, pinned_integral
from pmdecide.hypotheses.sides import Settings
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.model.audited import Audited
from pmdecide.model.fixing import ELEMENTWISE_TRANSFORMS, Fixed, fix_at_data
from pmdecide.numerics.batches import serial_blas
from pmdecide.numerics.target import Array, affordable

FEWEST_DRAWS, MOST_DRAWS = 1024, 2048


@dataclass(frozen=True)
class Node:
    log_evidence: float
    mcse: float
    proposal: Proposal | None = None


class Nodes:
    """Nodes are placed in the sampler's coordinate, whose posterior draws are `coordinates`."""

    def __init__(
        self, full: Audited, null: Mapping[str, Any], points: Array, settings: Settings
    ) -> None:
        self._full, self._settings = full, settings
        self.null = Atom(full, null, settings)
        (self.name, self._atom), *others = self.null.fixed.values.items()
        transform = full.model.rvs_to_transforms[full.model[self.name]]
        is_free = transform is None or transform.name in ELEMENTWISE_TRANSFORMS
        is_line = self.name not in (*full.discrete, *full.findings.circular)
        if others or self._atom.count() != 1 or not is_free or not is_line:
            raise InputError(
                f"A bound needs a null on one number that can vary along a line, and this one is "
                f"{self.null.name}. Name one continuous scalar, or one element: {{'beta[age]': 0}}."
            )
        self._element = int(np.flatnonzero(~np.ma.getmaskarray(self._atom))[0])
        self._column = full.columns([self.name])[self._element]
        self._points = points.reshape(-1, points.shape[2])
        self._middle = np.median(self._points, axis=0)
        self.coordinates = self._points[:, self._column]
        self._shared = self._shared_model()

    def offsets(self, nodes: Any) -> Array:
        """How far the number is from its null value at each node."""
        return self._values(nodes) - self._atom.compressed()[0]

    @property
    def is_transformed(self) -> bool:
        return self._full.value_name(self.name) != self.name

    def _values(self, nodes: Any) -> Array:
        points = np.tile(self._middle, (len(nodes), 1))
        points[:, self._column] = nodes
        return self._full.constrain(points)[self.name].reshape(len(nodes), -1)[:, self._element]

    def _fixed_at(self, node: float) -> np.ma.MaskedArray:
        values = np.full(self._atom.shape, self._values([node])[0])
        return np.ma.array(values, mask=np.ma.getmaskarray(self._atom))

    def _shared_model(self) -> tuple[Fixed, Audited] | None:
        """One density for all nodes, with the value as its last coordinate, if that can serve."""
        full, middle = self._full, self._fixed_at(self._middle[self._column])
        try:
            fixed, data = fix_at_data(full.model, self.name, middle, full.potentials)
            options = {"potentials": fixed.potentials, "data_names": [data]}
            audited = self._settings.audit(fixed.model, **options)
            check_improper_cancel([self.null.audited, audited], [])
        except PmdecideError:
            # Each node's own model then gives its answer, or its own refusal.
            return None
        return fixed, audited

    @serial_blas()
    def fit(self, job: tuple[float, Proposal | None, np.random.Generator]) -> Node:
        """At a node, with the proposal of its nearest neighbour."""
        node, proposal, rng = job
        nearest = np.sort(np.argsort(np.abs(self.coordinates - node))[:STARTS])
        near = Start.of(self._full, self._points[None, nearest], rng, proposal)
        if self._shared and (found := self._in_shared(*self._shared, node, near, rng)):
            return found
        atom = Atom(self._full, {self.name: self._fixed_at(node)}, self._settings)
        check_improper_cancel([self.null.audited, atom.audited], [])
        try:
            side = atom.fit(Start(near.values), rng)
        except ImpossibleError:
            return Node(-np.inf, 0.0)
        return Node(side.log_evidence, side.mcse, side.proposal)

    def _in_shared(
        self, fixed: Fixed, audited: Audited, node: float, near: Start, rng: np.random.Generator
    ) -> Node | None:
        (data,) = audited.pinned
        start, value = Start(fixed.free_values(near.values), near.proposal), self._values([node])[0]
        draws = affordable(audited.target, FEWEST_DRAWS, MOST_DRAWS)
        found = pinned_integral(audited, start, {data: value}, self._settings, rng, draws)
        return Node(found.log_value, found.mcse, found.proposal) if found else None
