"""Angles, whose density repeats along the whole real line and so has infinite mass there."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_ndtr

from pmdecide.numerics.target import Array, Indices, Target, work_of
from pmdecide.streams import fixed_stream

_SOFTNESS = 0.5
_GRID = np.linspace(-np.pi, np.pi, 16, endpoint=False)


@dataclass(frozen=True)
class OnePeriod:
    """A periodic target times a smooth window, whose shifts by whole periods add up to 1.

    The integral is then that over one period, and the density has no walls.
    """

    periodic: Target
    columns: Indices
    centre: Array

    @classmethod
    def about_peak(cls, periodic: Target, columns: Indices, start: Array) -> "OnePeriod":
        """Centre each angle where the density is highest along it."""
        centre = np.empty(len(columns))
        for i, column in enumerate(columns):
            points = np.tile(start, (len(_GRID), 1))
            points[:, column] = _GRID
            height = np.nan_to_num(periodic.log_density(points), nan=-np.inf)
            centre[i] = _GRID[np.argmax(height - 1e-6 * _GRID**2)]
        return cls(periodic, columns, centre)

    @classmethod
    def about(cls, periodic: Target, columns: Indices, points: Array) -> "OnePeriod":
        """Centre each angle on the circular mean of the points."""
        angles = points[..., columns].reshape(-1, len(columns))
        return cls(periodic, columns, np.angle(np.exp(1j * angles).mean(axis=0)))

    def lift(self, points: Array) -> Array:
        """Shift draws of angles by whole periods, so that they are draws of this target."""
        angles = points[..., self.columns]
        blurred = angles + _SOFTNESS * fixed_stream().standard_normal(angles.shape)
        lifted = points.copy()
        lifted[..., self.columns] -= 2 * np.pi * np.round((blurred - self.centre) / (2 * np.pi))
        return lifted

    @property
    def blocks(self) -> Indices:
        return self.periodic.blocks

    @property
    def names(self) -> Sequence[str]:
        return self.periodic.names

    @property
    def work(self) -> int:
        return work_of(self.periodic)

    def log_density(self, points: Array) -> Array:
        return self.periodic.log_density(points) + self._window(points)[0]

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self.periodic.value_and_gradient(points)
        log_window, slope = self._window(points)
        gradient = gradient.copy()
        gradient[:, self.columns] += slope
        return value + log_window, gradient

    def _window(self, points: Array) -> tuple[Array, Array]:
        """The chance that an angle, blurred by normal noise, is within half a turn of centre."""
        offset = points[:, self.columns] - self.centre
        ends = (np.array([np.pi, -np.pi])[:, None, None] - np.abs(offset)) / _SOFTNESS
        with np.errstate(all="ignore"):
            near, far = log_ndtr(ends)
            log_window = near + np.log1p(-np.exp(far - near))
            near, far = np.exp(-(ends**2) / 2 - log_window) / (_SOFTNESS * np.sqrt(2 * np.pi))
        return log_window.sum(axis=1), np.sign(offset) * (far - near)
