"""Fit a model that the user never sampled, from the fit of a similar one."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmdecide.errors import ConvergenceError, ModelError
from pmdecide.evidence.marginal import Evidence, check_computable
from pmdecide.hypotheses.sides import Settings
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.inference.integral import Integral, log_integral
from pmdecide.inference.sampler import sample
from pmdecide.inference.targets import Pinned
from pmdecide.inference.warm_start import WarmStart
from pmdecide.model.audited import Audited
from pmdecide.model.fitted import fitted
from pmdecide.numerics.target import Advance, Array, Target

STARTS = 1000


@dataclass(frozen=True)
class Start:
    """Some draws of the similar model's free variables, and its proposal if that can be reused."""

    values: Mapping[str, Any]
    proposal: Proposal | None = None

    @classmethod
    def of(
        cls,
        audited: Audited,
        points: Array,
        rng: np.random.Generator,
        proposal: Proposal | None = None,
    ) -> "Start":
        """From points shaped (chain, draw, size)."""
        flat = points.reshape(points.shape[0] * points.shape[1], -1)
        return cls(audited.constrain(flat[:: -(-len(flat) // STARTS)], rng), proposal)


def starting_points(audited: Audited, values: Mapping[str, Any]) -> Array:
    """Another model's values as points of this one."""
    start = audited.unconstrain(values)
    return np.where(np.isfinite(start), start, audited.start)


def is_plain(audited: Audited, points: Array) -> bool:
    """Whether one bridge spans the density as it is, with no labellings or angles to fold."""
    try:
        return fitted(audited, points).target is audited.target
    except ModelError:
        # A model of its own, with nothing pinned, may yet be folded.
        return False


def pinned_integral(
    audited: Audited,
    near: Start,
    data: Mapping[str, Any],
    settings: Settings,
    rng: np.random.Generator,
    draws: int = 4000,
) -> Integral | None:
    """At these values of the `pm.Data` that are the last coordinates, with nothing to compile.

    Its points have the data beside them. None asks for a model of its own.
    """
    if audited.findings.weighted:
        return None
    start = starting_points(audited, {**near.values, **{n: x[None] for n, x in data.items()}})
    free = np.arange(audited.layout.size - len(audited.columns(data)))
    target, heights = Pinned(audited.target, start[0], free), audited.target.log_density(start)
    if not (is_possible := np.isfinite(heights)).any():
        return None
    warm = WarmStart(start[is_possible][:, free], near.proposal, draws)
    try:
        found = log_integral(target, warm_start=warm, rng=rng, resample=False, **settings.limits)
    except ConvergenceError:
        return None
    if not is_plain(audited, points := target.filled(found.points)):
        return None
    check_computable(audited, points)
    return replace(found, points=points)


@dataclass(frozen=True)
class Refitting:
    """Quickly where `start` or `proposal` is close enough, and else by sampling from scratch."""

    audited: Audited
    start: Array
    settings: Settings
    proposal: Proposal | None = None

    def draws(self, rng: np.random.Generator) -> tuple[Array, Proposal | None]:
        """Shaped (chain, draw, size), with a proposal for the next fit if there is one."""
        points, found = self._drawn(rng, None)
        return points, found.proposal if found else None

    def evidence(self, rng: np.random.Generator, advance: Advance | None = None) -> Evidence:
        points, found = self._drawn(rng, advance)

        def integrate(target: Target, *arguments: Any, **options: Any) -> Integral:
            if found and target is self.audited.target:
                return found
            return log_integral(target, *arguments, **options)

        return self.settings.evidence(
            self.audited, points, rng, advance=advance, integrate=integrate
        )

    def _drawn(
        self, rng: np.random.Generator, advance: Advance | None
    ) -> tuple[Array, Integral | None]:
        audited = self.audited
        is_possible = np.isfinite(audited.periodic.log_density(self.start))
        fit = fitted(audited, self.start[is_possible] if is_possible.any() else audited.start)
        if fit.target is audited.target:
            warm, limits = WarmStart(fit.points, self.proposal), self.settings.limits
            with suppress(ConvergenceError):
                found = log_integral(fit.target, warm_start=warm, rng=rng, resample=False, **limits)
                return found.points, found
        points = sample(fit.target, fit.points, rng, advance=advance).points
        return fit.restored(points, rng, every=False), None
