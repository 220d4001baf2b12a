"""A derived model's density as a section of the original's, which leaves no graph to build.

Where an atom lies inside the support and collapses no prior, the two densities differ by the atom's
own prior, which is a constant. The derived model's graph, as it is written, confirms that.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.inference.targets import Pinned
from pmdecide.model.graph.reference import Reference, Tolerance
from pmdecide.model.graph.rewriting import rewritten
from pmdecide.model.variables import Layout
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, scouting

if TYPE_CHECKING:
    from pmdecide.model.audit.audited import Audited

# The densities are compared at points with these spreads about the start.
_SPREADS = np.array([0.1, 0.3, 0.6, 1.0])[:, None]
# How far their difference may vary. It bounds the rounding error that enters the evidence too.
_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Section(Pinned):
    """The density of `original` without `log_prior`, under the derived model's labels."""

    original: "Audited"
    layout: Layout
    log_prior: float

    @property
    def blocks(self) -> Indices:
        return self.layout.blocks

    @property
    def names(self) -> list[str]:
        return list(self.layout.shapes)

    def log_density(self, points: Array) -> Array:
        return super().log_density(points) - self.log_prior

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = super().value_and_gradient(points)
        return value - self.log_prior, gradient


def section_of(
    original: "Audited", derived: "Audited", atom: Mapping[str, np.ma.MaskedArray]
) -> Section | None:
    """None unless `derived`, which is `original` with this atom and the same data, has one."""
    if not (_is_plain(original) and _is_plain(derived)):
        return None
    if any(original.findings.above([name]) != {name} for name in atom):
        return None
    values, is_free = dict(original.space.constrained_start), np.ones(original.layout.size, bool)
    for name, fixed in atom.items():
        mask = np.ma.getmaskarray(fixed)
        values[name] = np.where(mask, values[name], fixed.data)
        is_free[original.layout.slices[name]] = mask.ravel() if mask.any() else False
    (point,) = original.unconstrain({name: value[None] for name, value in values.items()})
    if is_free.sum() != derived.layout.size or not np.isfinite(point[~is_free]).all():
        return None
    pinned = Pinned(original.target, point, np.flatnonzero(is_free))
    noise = fixed_stream().standard_normal((len(_SPREADS), derived.layout.size))
    points = derived.start + _SPREADS * noise
    with scouting():
        gaps = pinned.log_density(points) - _as_written(derived, points)
        if not np.ptp(gaps) < _TOLERANCE:
            return None
    return Section(
        pinned.whole, point, pinned.free, original.attached_to(None), derived.layout, gaps[0]
    )


def _is_plain(audited: "Audited") -> bool:
    """Whether its target is the sum of its terms, with no walls but those of the likelihood."""
    findings = audited.findings
    is_special = audited.discrete or audited.pinned or findings.circular or findings.weighted
    return bool(audited.layout.size and not is_special)


def _as_written(audited: "Audited", points: Array) -> Array:
    """The log density by PyTensor, with no optimising. NaN if it can't be evaluated so."""
    totals = [term.sum() for terms in audited.findings.terms.values() for term in terms]
    reference = Reference(list(audited.space.inputs.values()), rewritten(totals, ()), Tolerance())
    rows = zip(*audited.layout.split(points).values(), strict=True)
    try:
        return np.array([np.sum(reference(*row)) for row in rows])
    except (ModelError, NotImplementedError):
        return np.full(len(points), np.nan)
