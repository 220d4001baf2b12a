"""The profile likelihood of one coordinate, as a curve from which intervals are read."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.interpolate import PchipInterpolator, make_interp_spline

from pmdecide.caching import cached_property
from pmdecide.empirical.marginal.peak import Peak
from pmdecide.empirical.marginal.ridge import STRIDE, Ending, walk
from pmdecide.empirical.marginal.surface import Surface
from pmdecide.numerics.target import Array

FURTHEST = 3.8


@dataclass(frozen=True)
class Profile:
    """Points on the ridge, in order of coordinate `j`, and the fall of the surface at each.

    `endings` says why it stops, below and above. A side that is "level" stays so for ever.
    """

    j: int
    hypers: Array
    falls: Array
    centre: float
    endings: tuple[Ending, Ending]

    @property
    def positions(self) -> Array:
        return self.hypers[:, self.j]

    @property
    def roots(self) -> Array:
        """The signed root of the deviance, which is standard normal in large samples."""
        return np.sign(self.positions - self.centre) * np.sqrt(2 * np.maximum(self.falls, 0))

    @cached_property
    def curve(self) -> tuple[Array, Array]:
        """The same ridge on a fine grid: its points, and the signed root at each."""
        if len(self.falls) < 2:
            return self.hypers, self.roots
        knots = np.arange(len(self.falls))
        grid = np.interp(np.linspace(0, knots[-1], 16 * knots[-1] + 1), knots, self.positions)
        quintic = partial(make_interp_spline, k=min(5, knots[-1]))
        spline = quintic if (np.diff(self.roots) > -0.05).all() else PchipInterpolator
        hypers = PchipInterpolator(self.positions, self.hypers)(grid)
        return hypers, spline(self.positions, self.roots)(grid)

    def end(self, root: float) -> Array | None:
        """The outermost point at which the signed root has this value, if it gets there."""
        hypers, roots = (values[:: 1 if root > 0 else -1] for values in self.curve)
        last = np.flatnonzero(roots / root < 1)[-1]
        if last == len(roots) - 1:
            return None
        share = (root - roots[last]) / (roots[last + 1] - roots[last])
        return hypers[last] + share * (hypers[last + 1] - hypers[last])


def profile(surface: Surface, peak: Peak, j: int) -> Profile:
    """The result does not depend on what the surface was used for before, or is used for after."""
    peak = replace(peak, value=surface.fork().value(peak.hyper))
    outward = np.sign(peak.limits[j][j]) if j in peak.limits else 0
    step = abs(peak.limits[j][j]) if outward else STRIDE * peak.errors[j]
    precision = 5 * surface.tolerance
    (below, lower), (above, upper) = (
        walk(
            surface.fork(),
            peak,
            j,
            side * step,
            until=FURTHEST,
            precision=precision,
            patient=outward != 0,
        )
        if side != outward
        else ([], "level")
        for side in (-1, 1)
    )
    points = [*below[::-1], peak, *above]
    falls = peak.value - np.array([point.value for point in points])
    hypers = np.array([point.hyper for point in points])
    return Profile(j, hypers, falls, peak.hyper[j], (lower, upper))
