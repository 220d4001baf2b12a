"""The maximum of a marginal likelihood, by the most exact method that the model allows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from pmdecide.empirical.marginal.climb import with_axes
from pmdecide.empirical.marginal.guide import Guide
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.maximum import refined
from pmdecide.empirical.marginal.methods import Method, choose
from pmdecide.empirical.marginal.peak import Peak, Point, off_boundary
from pmdecide.empirical.marginal.quadrature import Quadrature
from pmdecide.empirical.marginal.sampled import SampledSearch
from pmdecide.empirical.marginal.search import highest, search
from pmdecide.empirical.marginal.surface import Integrated
from pmdecide.empirical.marginal.variational import Variational
from pmdecide.errors import ConvergenceError
from pmdecide.inference.sampler import CHAINS_RETURNED
from pmdecide.numerics.target import Advance, Array

# No error is claimed to be below this, in standard errors or, squared, in nats.
FLOOR = 1e-4


@dataclass(frozen=True)
class Solution:
    """A maximum, with the latent values' draws there, shaped (chain, draw, size).

    Attributes
    ----------
    method
        "direct", "normal", "quadrature" or "sampled".
    log_value
        The maximum. If sampled, it is NaN: it is still to be estimated from the draws.
    errors, value_error
        Numerical errors: a root of their covariance in the hyperparameters, and that of the value.
    others
        Lower maxima, with values relative to the peak's.
    effort
        The nodes for each group, or the draws that located the peak.
    """

    method: str
    peak: Peak
    log_value: float
    errors: Array
    value_error: float
    surface: Integrated
    draws: Array
    others: Sequence[Point]
    guide: Guide | None
    effort: int = 0


def solve(
    joint: Joint,
    starts: Sequence[Array],
    rng: np.random.Generator,
    *,
    draws: int,
    target_mcse: float,
    advance: Advance,
) -> Solution:
    """`target_mcse` is in standard errors."""
    advance("maximising", 0.1)
    method, found = None, None
    with suppress(_Inexact):
        method, found = _by_structure(joint, starts)
    if method and method.exact and found:
        return _exact(method, *found, rng, draws)
    guides: list[Guide] = (
        [method.laplace.loosened(1e-7)] if method and method.laplace and found else []
    )
    guides.append(Variational(joint))
    if found is None:
        try:
            found = search(guides[0], highest(guides[0], starts), ())
        except ConvergenceError:
            found = None
    hyper, basis = (found[0].hyper, found[0].basis) if found else (starts[0], None)
    sampled = SampledSearch(joint, guides, rng, advance).run(hyper, basis, target_mcse, draws)
    others = _relative(*found) if found else []
    errors = np.hstack([sampled.errors, FLOOR * sampled.peak.basis])
    return Solution(
        "sampled",
        sampled.peak,
        np.nan,
        errors,
        0.0,
        sampled.surface,
        sampled.draws,
        others,
        guides[0],
        sampled.used,
    )


class _Inexact(Exception):
    """A search that rests on the mode of the latent values came to nothing."""


def _by_structure(joint: Joint, starts: Sequence[Array]) -> tuple[Method, tuple[Peak, list[Point]]]:
    """Search, and search again if the structure at the maximum calls for another method."""
    method = next(filter(None, (choose(joint, start, None, None) for start in starts)), None)
    if method is None:
        raise _Inexact
    everything = np.arange(len(starts[0]))
    try:
        top = highest(method.rough, starts)
        method = choose(joint, top.hyper, with_axes(method.rough, top, everything).basis, method)
        for _ in range(4):
            if method is None:
                break
            top = Point(top.hyper, method.rough.value(top.hyper), top.basis)
            peak, others = search(method.rough, top, starts if len(starts) > 1 else ())
            better = choose(joint, off_boundary(method.rough, peak), peak.basis, method)
            if better and method.same_as(better):
                return (better if better.level == method.level else method), (peak, others)
            method, top = better, Point(peak.hyper, peak.value, top.basis)
    except ConvergenceError:
        if method and method.name in ("direct", "normal"):
            raise
    raise _Inexact


def _exact(
    method: Method, rough: Peak, others: list[Point], rng: np.random.Generator, draws: int
) -> Solution:
    surface = method.exact
    assert surface is not None
    peak = rough if surface is method.rough else refined(surface, rough)
    finer = method.finer or surface
    shift = peak.basis @ finer.slope(peak.hyper, peak.basis)
    errors = np.column_stack([shift, FLOOR * peak.basis])
    # The point that stands for a boundary is short of it by a small part of the tolerance.
    value_error = abs(finer.value(peak.hyper) - peak.value) + 1e-6 + 1e-5 * len(peak.limits)
    length = -(-draws // CHAINS_RETURNED)
    points = [surface.draw(peak.hyper, length, rng) for _ in range(CHAINS_RETURNED)]
    nodes = len(surface.rule.nodes) if isinstance(surface, Quadrature) else 0
    return Solution(
        method.name,
        peak,
        peak.value,
        errors,
        value_error,
        method.rough,
        np.stack(points),
        _relative(rough, others),
        method.laplace,
        nodes,
    )


def _relative(peak: Peak, others: list[Point]) -> list[Point]:
    return [Point(point.hyper, point.value - peak.value, point.basis) for point in others]
