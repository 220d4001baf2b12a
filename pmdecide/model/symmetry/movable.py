"""The variables that a symmetry could move, with their own terms of the density."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmdecide.caching import cached_property
from pmdecide.model.audited import Audited
from pmdecide.model.graph.rewriting import gradients
from pmdecide.model.space import SpaceFunction
from pmdecide.model.symmetry.slots import Variable, candidates


class Movable:
    """Those that are integrated over and not held in order, but for lone positive numbers.

    Attributes
    ----------
    slots
        The places in them that could hold components.
    columns
        Their coordinates.
    """

    def __init__(self, audited: Audited) -> None:
        layout, model, found = audited.layout, audited.space.model, {}
        for name, columns in layout.split(np.arange(layout.size)[None]).items():
            images = audited.images(name)
            if name not in audited.pinned and "ordered" not in images and columns.size:
                image = (images[0] or "unknown") if images else "real"
                found[name] = Variable(columns[0, ...], image, type(model[name].owner.op).__name__)
        self.slots = candidates(found)
        slotted = {name for slots in self.slots for name in slots.names}
        self.variables = {n: v for n, v in found.items() if n in slotted or v.image != "positive"}
        self.columns, self._space = audited.columns(self.variables), audited.space
        self._terms = [audited.findings.terms[name][0].sum() for name in self.variables]

    @cached_property
    def values(self) -> SpaceFunction:
        return self._space.function(self._terms)

    @cached_property
    def slopes(self) -> SpaceFunction:
        """Of each term in its own variable, joined in the order of `columns`."""
        inputs = [self._space.inputs[name] for name in self.variables]
        return self._space.function([pt.concatenate([*map(_slope, self._terms, inputs)])])


def _slope(term: Any, variable: Any) -> Any:
    try:
        return gradients(term, [variable])[0].ravel()
    except NotImplementedError:
        return pt.zeros(variable.type.shape).ravel()
