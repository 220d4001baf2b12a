"""One model that holds all sub-models: a switch puts each of some elements at its spike."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmdecide.errors import ModelError
from pmdecide.model.audit.audited import Audited, audit
from pmdecide.model.collapse import find_collapses
from pmdecide.model.derived import ELEMENTWISE_TRANSFORMS, Builder, typical_values, unused_name
from pmdecide.model.graph.rewriting import GRAPH_LOCK
from pmdecide.target import Indices


class Masked:
    """The switches are the last coordinates of `audited.target`. The rest are those of `full`.

    Attributes
    ----------
    columns
        The coordinate of each switched element.
    is_ignored
        Whether the density ignores that coordinate while the element is at its spike. Under a
        multivariate prior it does not: the others keep their marginal prior by integrating over it.
    obstacle
        Why switches can't stand for these sub-models, or "" if they can.
    """

    def __init__(
        self, full: Audited, spikes: Mapping[str, np.ma.MaskedArray], backend: str | None
    ) -> None:
        self._chosen = {name: ~np.ma.getmaskarray(value) for name, value in spikes.items()}
        self.obstacle = _obstacle(full, spikes)
        if self.obstacle:
            return
        self.columns: Indices = np.concatenate(
            [full.columns([name])[chosen.ravel()] for name, chosen in self._chosen.items()]
        )
        self._slabs = {name: unused_name(full.model, f"{name}_slab") for name in spikes}
        self._switches = unused_name(full.model, "included")
        with GRAPH_LOCK:
            model, is_free = self._built(full, spikes)
            options: Any = {"potentials": full.potentials, "improper": full.findings.improper}
            try:
                self.audited = audit(model, data_names=[self._switches], backend=backend, **options)
            except ModelError as error:
                self.obstacle = f"the model with switches is refused ({error})"
                return
            self.is_ignored = np.concatenate([self._drop_idle_prior(n, is_free[n]) for n in spikes])
        if self.audited.mass_depends_on:
            self.obstacle = "the mass of the prior differs between sub-models"

    def _built(
        self, full: Audited, spikes: Mapping[str, np.ma.MaskedArray]
    ) -> tuple[Any, dict[str, Any]]:
        builder, is_free, start = Builder(full.model, {}), {}, 0
        switches = pm.Data(self._switches, np.ones(len(self.columns)), model=builder.model)
        for name, chosen in self._chosen.items():
            positions = np.maximum(np.cumsum(chosen).reshape(chosen.shape) - 1, 0) + start
            is_free[name] = pt.or_(switches[positions] > 0.5, ~chosen)
            start += int(chosen.sum())
        for rv in full.model.free_RVs:
            if rv.name in spikes:
                spike = spikes[rv.name].filled(0.0)
                builder.add_switched(rv, self._slabs[rv.name], is_free[rv.name], spike)
            else:
                builder.add_free(rv, None, None, None)
        builder.add_others({})
        return builder.model, is_free

    def _drop_idle_prior(self, name: str, is_free: Any) -> Any:
        """An independent element needs no prior while it is at its spike."""
        space, chosen = self.audited.space, self._chosen[name]
        terms = self.audited.findings.terms[self._slabs[name]]
        (height,) = space.function(terms[:1])(space.start)
        is_independent = len(terms) == 1 and height.shape[1:] == chosen.shape
        if is_independent:
            terms[0] = pt.where(space.on_inputs([is_free])[0], terms[0], 0.0)
        return np.full(chosen.sum(), is_independent)


def _obstacle(full: Audited, spikes: Mapping[str, np.ma.MaskedArray]) -> str:
    findings = full.findings
    for name in spikes:
        transform = full.model.rvs_to_transforms[full.model[name]]
        if name in full.discrete or name in findings.circular:
            return f"{name!r} is discrete or circular"
        if name in findings.weighted:
            return f"the mass of the prior depends on {name!r}"
        if transform is not None and transform.name not in ELEMENTWISE_TRANSFORMS:
            return f"the elements of {name!r} constrain each other"
    with GRAPH_LOCK:
        typical = typical_values(full.model)
        for name, value in spikes.items():
            if collapsed := find_collapses(full.model, {name: value}, typical):
                return f"the spike of {name!r} leaves {next(iter(collapsed))!r} with no spread"
    return ""
