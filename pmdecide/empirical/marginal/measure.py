"""The measure on which the hyperparameters are drawn.

It is flat for a location, and for a scale or a probability it is flat in the signed root of the
profile deviance. That is the same however the scale is written, and is proper even where the
likelihood levels off.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.peak import Peak
from pmdecide.empirical.marginal.profile import Profile
from pmdecide.numerics.target import Array, Indices


class Measure:
    """The hyperparameters as a function of scores, in which the measure is flat."""

    def __init__(self, joint: Joint, peak: Peak, profiles: Mapping[int, Profile]) -> None:
        self.peak = peak
        self.scale = peak.errors
        dragged = {k for j, way in peak.limits.items() for k in np.flatnonzero(way) if k != j}
        self._curves = {}
        for j, profile in profiles.items():
            if j in peak.limits or (joint.logarithmic[j] and j not in dragged):
                hypers, roots = profile.curve
                roots = np.maximum.accumulate(roots) + 1e-9 * np.arange(len(roots))
                self._curves[j] = roots, hypers[:, j]
        unit = peak.basis / np.where(self.scale > 0, self.scale, 1)[:, None]
        self.root = np.hstack([unit, np.eye(len(unit))[:, list(peak.limits)]])

    def hyper(self, scores: Array) -> Array | None:
        """None for scores beyond those that the profiles reach."""
        hyper = self.peak.hyper + self.scale * scores
        for j, (roots, positions) in self._curves.items():
            outward = self.peak.limits.get(j)
            score = scores[j] if outward is None else -np.sign(outward[j]) * abs(scores[j])
            if not roots[0] <= score <= roots[-1]:
                return None
            position = np.interp(score, roots, positions)
            if outward is None:
                hyper[j] += position - self.peak.hyper[j] - self.scale[j] * score
            else:
                hyper += outward / outward[j] * (position - self.peak.hyper[j])
        return hyper

    def log_density(self, hypers: Array) -> tuple[Array, Array]:
        """The measure's log density in the hyperparameters, smoothed, and its gradient."""
        total, gradient = np.zeros(len(hypers)), np.zeros_like(hypers)
        for j, (roots, positions) in self._curves.items():
            knots = np.append(positions[:-1:16], positions[-1])
            middles = (knots[1:] + knots[:-1]) / 2
            levels = np.log(np.diff(np.interp(knots, positions, roots)) / np.diff(knots))
            # Beyond the profile it falls steeply.
            middles = np.r_[
                knots[0] - 1e3 * np.ptp(knots),
                knots[0],
                middles,
                knots[-1],
                knots[-1] + 1e3 * np.ptp(knots),
            ]
            levels = np.r_[levels[0] - 2e4, levels[0], levels, levels[-1], levels[-1] - 2e4]
            total += np.interp(hypers[:, j], middles, levels)
            cell = np.clip(np.searchsorted(middles, hypers[:, j]) - 1, 0, len(middles) - 2)
            gradient[:, j] = (np.diff(levels) / np.diff(middles))[cell]
        return total, gradient


class Together:
    """The `Target` of hyperparameters and latent values, for when importance sampling fails."""

    def __init__(self, joint: Joint, measure: Measure) -> None:
        self._joint, self._measure, self._count = joint, measure, len(measure.scale)
        self.names: Sequence[str] = [*joint.names, *joint.labels]
        self.blocks: Indices = np.append(len(joint.names) + np.arange(self._count), joint.blocks)

    def log_density(self, points: Array) -> Array:
        hypers, latent = np.split(points, [self._count], axis=1)
        return self._joint.log_density(hypers, latent) + self._measure.log_density(hypers)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        hypers, latent = np.split(points, [self._count], axis=1)
        value, gradient = self._joint.value_and_gradient(hypers, latent)
        more, slopes = self._measure.log_density(hypers)
        return value + more, np.hstack([self._joint.slopes(hypers, latent) + slopes, gradient])
