"""The most that any prior in a class can make of a likelihood curve (Berger and Sellke 1987)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.optimize import minimize_scalar
from scipy.special import ndtr

from pmdecide.numerics.target import Array

CLASSES = ("all", "symmetric", "symmetric unimodal", "normal")


@dataclass(frozen=True)
class LikelihoodCurve:
    """A likelihood at increasing `offsets` from the null value, over its value at the null.

    It is zero beyond them. Every prior is cut to `support` and scaled back up to 1, so that on a
    boundary a symmetric prior becomes a one-sided one.
    """

    offsets: Array
    log_ratio: Array
    support: tuple[float, float] = (-np.inf, np.inf)

    def largest_log_bf10(self) -> Array:
        """For each of `CLASSES`. Each holds the null itself as a limit, so none is below zero."""
        peak, (low, high) = self.log_ratio.max(), self.support
        offsets, heights = self.offsets, np.exp(self.log_ratio - peak)
        area = cumulative_trapezoid(heights, offsets, initial=0)

        def pair(radius: Array) -> Array:
            ends = np.stack([-radius, radius])
            inside = (low <= ends) & (ends <= high)
            return np.interp(ends, offsets, heights, 0, 0).sum(0) / np.maximum(inside.sum(0), 1)

        # Any symmetric unimodal prior is a mixture of uniform ones, so one of those is the best.
        def uniform(radius: Array) -> Array:
            ends = np.clip([-radius, radius], low, high)
            return np.diff(np.interp(ends, offsets, area), axis=0)[0] / (ends[1] - ends[0])

        def normal(scale: Array) -> Array:
            # In the lower tail, where the distribution function keeps its digits.
            tails = ndtr(-np.abs(offsets) / scale[:, None])
            masses = np.diff(np.where(offsets > 0, -tails, tails)) + np.diff(offsets > 0)
            inside = ndtr(high / scale) - ndtr(low / scale)
            return masses @ (heights[1:] + heights[:-1]) / 2 / inside

        radii = np.unique(np.abs(offsets[offsets != 0]))
        radii = radii[radii > 1e-9 * radii[-1]] if len(radii) > 2 else radii
        scales = np.geomspace(radii[0] / 4, 2 * radii[-1], 150)
        best = [1.0, pair(radii).max(), uniform(radii).max(), _largest(normal, scales)]
        return np.maximum(peak + np.log(best), 0.0)


def _largest(function: Callable[[Array], Array], grid: Array) -> float:
    best = int(function(grid).argmax())
    bracket = np.log(grid[[max(best - 1, 0), min(best + 1, len(grid) - 1)]])
    found = minimize_scalar(lambda x: -function(np.exp([x]))[0], bounds=bracket, method="bounded")
    return float(-found.fun)


def normal_curve(z: float) -> LikelihoodCurve:
    """The likelihood of a normal mean with unit noise, seen `z` from the null."""
    errors = np.linspace(-10, 10, 8001)
    return LikelihoodCurve(z + errors, (z**2 - errors**2) / 2)


def sellke_log_bf10(log_p: float) -> float:
    """The bound -e p log p on BF01 (Sellke, Bayarri and Berger 2001), inverted."""
    return float(-1 - log_p - np.log(-log_p)) if log_p < -1 else 0.0
