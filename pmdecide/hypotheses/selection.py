"""A spike-and-slab problem, and its solution by chains that switch between sub-models."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.evidence.prior import prior_points
from pmdecide.hypotheses.inclusion import Elements
from pmdecide.hypotheses.jumps.frames import Spikes
from pmdecide.hypotheses.jumps.prior import Included, InclusionPrior
from pmdecide.hypotheses.jumps.survey import Survey, survey
from pmdecide.hypotheses.sides import Settings, reader
from pmdecide.model.audited import Audited
from pmdecide.model.masking import Masked
from pmdecide.numerics.target import Advance, Array


@dataclass(frozen=True)
class Averaged:
    """The posterior over sub-models, and model-averaged values shaped (chains * draws, ...)."""

    survey: Survey
    values: dict[str, Any]
    included: Included
    method: str


@dataclass(frozen=True)
class Selection:
    """A spike-and-slab problem. `points` are posterior draws of the full model."""

    full: Audited
    points: Array
    elements: Elements
    prior: InclusionPrior
    settings: Settings
    names: list[str]
    doubt: str

    def switched(
        self,
        masked: Masked,
        enumerate_all: bool,
        rng: np.random.Generator,
        advance: Advance,
        executor: Executor | None,
    ) -> Averaged:
        flat, count = self.points.reshape(-1, self.points.shape[2]), self.elements.count
        found, points = survey(
            self.spikes(masked, flat, rng),
            flat,
            self.prior,
            rng,
            enumerate_all=enumerate_all,
            target_mcse=self.settings.target_mcse,
            describe=self.elements.names.__getitem__,
            advance=advance,
            executor=executor,
        )
        points = points.reshape(-1, points.shape[2])
        values = reader(masked.audited, self.names)(points, rng, False)
        method = "enumeration" if enumerate_all else "search"
        return Averaged(found, values, points[:, -count:] > 0.5, method)

    def spikes(self, masked: Masked, flat: Array, rng: np.random.Generator) -> Spikes:
        full, columns = self.full, masked.columns
        middle = np.median(flat, axis=0)
        typical = {name: value[0] for name, value in full.constrain(middle[None]).items()}
        at = np.empty(0)
        for name, spike in self.elements.spikes.items():
            chosen = ~np.ma.getmaskarray(spike)
            values = typical | {name: np.where(chosen, spike.filled(0.0), typical[name])}
            point = full.unconstrain({n: np.asarray(x)[None] for n, x in values.items()})
            own = point[0, full.columns([name])][chosen.ravel()]
            # A spike beyond the slab's bounds is approached as the nearer bound is.
            beyond = np.where((spike.filled(0.0) < typical[name])[chosen], -np.inf, np.inf)
            at = np.append(at, np.where(np.isnan(own), beyond, own))
        centre, scale = middle[columns], np.zeros(len(columns))
        if not masked.is_ignored.all():
            idle = prior_points(full, rng, 1000, middle, only=self.elements.spikes)[..., columns]
            low, centre, high = np.quantile(idle, [0.16, 0.5, 0.84], axis=(0, 1))
            scale = np.where(masked.is_ignored, 0.0, (high - low) / 2)
        return Spikes(masked.audited.target, columns, at, centre, scale)
