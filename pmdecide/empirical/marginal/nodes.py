"""Rules of quadrature for a density that is roughly standard normal."""

from dataclasses import dataclass

import numpy as np

from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI
from pmdecide.numerics.target import Array

# The spacing of a grid, and how many standard deviations it reaches.
SPACINGS = (1.1, 0.85, 0.65, 0.45, 0.3, 0.2, 0.1, 0.05, 0.02, 0.008)
RADII = (5.5, 7, 10, 20, 50, 150, 500, 2000, 5000, 10_000)
MAX_NODES = 20_000
# Beyond this many standard deviations the nodes spread out geometrically, for heavy tails.
STRETCH = 3.0


@dataclass(frozen=True)
class Rule:
    """Nodes shaped (nodes, width) in standard units. A rule with no `spacing` is for normals."""

    nodes: Array
    log_weights: Array
    spacing: float = 0.0

    @classmethod
    def for_normal(cls, width: int) -> "Rule":
        nodes = np.sqrt(width) * np.vstack([np.eye(width), -np.eye(width)])
        return cls(nodes, np.full(2 * width, width * (0.5 + LOG_ROOT_TWO_PI) - np.log(2 * width)))

    @classmethod
    def at_level(cls, level: int, width: int) -> "Rule | None":
        """The trapezoid rule, whose error falls exponentially, or None if it is too large."""
        if level >= len(SPACINGS):
            return None
        spacing, radius = SPACINGS[level], RADII[level]
        last = int(np.ceil(unstretched(np.float64(radius)) / spacing))
        if (2 * last + 1) ** width > 4 * MAX_NODES:
            return None
        grid: Array = spacing * (
            np.indices([2 * last + 1] * width, float).reshape(width, -1).T - last
        )
        grid = grid[(grid**2).sum(axis=1) <= (spacing * last) ** 2 + 1e-9]
        nodes, log_slopes = stretched(grid)
        rule = cls(nodes, log_slopes.sum(axis=1) + width * np.log(spacing), spacing)
        return rule if len(grid) <= MAX_NODES else None


def stretched(grid: Array) -> tuple[Array, Array]:
    return STRETCH * np.sinh(grid / STRETCH), np.log(np.cosh(grid / STRETCH))


def unstretched(nodes: Array | np.float64) -> Array:
    return STRETCH * np.arcsinh(nodes / STRETCH)
