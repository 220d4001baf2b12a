"""The marginal likelihood of independent groups, by adaptive quadrature.

As in adaptive Gauss-Hermite quadrature (Pinheiro and Bates 1995), each group's nodes are centred on
its mode and scaled by its curvature. Our rule is instead the trapezoid rule after a sinh stretch,
which also converges exponentially and copes with heavy tails. All groups are integrated in each
evaluation of the density.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pmdecide.empirical.approximations import FOR_ONE_POINT, SEARCH_WORK, LaplaceLikelihood
from pmdecide.empirical.joint import IndependentGroups
from pmdecide.empirical.likelihood import Evaluation, Integral, inverse_cdf, log_sum_and_shares
from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI, Gaussian
from pmdecide.target import Array

# At each level, the spacing of the grid and how many standard deviations it reaches.
SPACINGS = (1.1, 0.85, 0.65, 0.45, 0.3, 0.2, 0.1, 0.05, 0.02, 0.008)
# A finer level also reaches further, so two levels that agree vouch for the tails too.
RADII = (5.5, 7, 10, 20, 50, 150, 500, 2000, 5000, 10_000)
# With more nodes than this, or wider groups, Monte Carlo is cheaper.
MAX_NODES, MAX_WIDTH = 20_000, 3
# Beyond this many standard deviations the nodes spread out geometrically, for heavy tails.
STRETCH = 3.0
# In nats. A rule that is further than this from the next moves an interval's end noticeably.
TOO_ROUGH = 0.04
# A wall that is more standard deviations than this from the mode has next to no mass beside it.
WALL_REACH = 5.0
# The proposals are nearly exact, so a chain forgets its start in a few steps.
BURN_IN = 6


@dataclass(frozen=True)
class Rule:
    """Nodes shaped (nodes, width) in standard units."""

    nodes: Array
    log_weights: Array
    spacing: float

    @classmethod
    def at_level(cls, level: int, width: int) -> "Rule | None":
        """The sinh-trapezoid rule within a ball, or None if it is too large."""
        spacing, radius = SPACINGS[level], RADII[level]
        last = int(np.ceil(_unstretched(np.float64(radius)) / spacing))
        if (2 * last + 1) ** width > 4 * MAX_NODES:
            return None
        grid: Array = spacing * (
            np.indices([2 * last + 1] * width, float).reshape(width, -1).T - last
        )
        grid = grid[(grid**2).sum(axis=1) <= (spacing * last) ** 2 + 1e-9]
        nodes, log_slopes = _stretched(grid)
        rule = cls(nodes, log_slopes.sum(axis=1) + width * np.log(spacing), spacing)
        return rule if len(grid) <= MAX_NODES else None


@dataclass(frozen=True, eq=False)
class QuadratureLikelihood(Integral):
    """One rule for every group, about its own mode and in units of its own curvature."""

    laplace: LaplaceLikelihood
    groups: IndependentGroups
    rule: Rule

    @property
    def spare(self) -> float:
        work = self.laplace.work
        return SEARCH_WORK / (work + len(self.rule.nodes) * self.joint.work) if work else np.inf

    def curvature(self, here: Evaluation) -> Array | None:
        return self.laplace.curvature(here)

    def for_one_point(self, rng: np.random.Generator) -> Self:
        """The nodes need not be centred exactly, except for the value to be smooth."""
        return replace(self, laplace=self.laplace.loosened(FOR_ONE_POINT))

    @property
    def finer(self) -> Self | None:
        """With the rule of the next level, if there is one."""
        level, width = SPACINGS.index(self.rule.spacing) + 1, self.rule.nodes.shape[1]
        rule = Rule.at_level(level, width) if level < len(SPACINGS) else None
        return replace(self, rule=rule) if rule else None

    def finer_for(self, here: Evaluation) -> Self | None:
        finer = self.finer
        is_too_rough = finer and abs(finer.at(here.hyper, here).value - here.value) > TOO_ROUGH
        return finer if is_too_rough else None

    def at(self, hyper: Array, near: Evaluation | None = None) -> Evaluation:
        here = self.laplace.at(hyper, near)
        if (gaussian := here.gaussian) is None:
            return here
        count = len(self.rule.nodes)
        nodes = np.broadcast_to(self.rule.nodes.T, (*gaussian.factor.pattern.members.shape, count))
        log_densities = [
            self._log_densities(hyper, gaussian, nodes[..., part])
            for part in self.groups.batches(count)
        ]
        value, shares = log_sum_and_shares(np.hstack(log_densities) + self.rule.log_weights)
        return replace(here, value=value + gaussian.log_volume, shares=shares)

    def gradient(self, here: Evaluation) -> Array | None:
        """Of the rule's own value, with the nodes following the mode and the curvature.

        Fisher's identity alone is off by the rule's error. That does not fade as a centred scale
        nears 0, where the slope does, so it would put a maximum there that the values lack.
        """
        if here.gaussian is None or here.shares is None or not np.isfinite(here.value):
            return None
        total, counts = np.zeros(len(here.hyper)), here.shares > 1e-15
        used = np.flatnonzero(counts.any(axis=0))
        normals, pulls = [], []
        for part in self.groups.batches(len(used)):
            # A node of no weight goes to the mode, since its gradient may be NaN.
            nodes = self.rule.nodes[used[part]].T * counts[:, None, used[part]]
            points, shares = _points(here.gaussian, nodes), here.shares[:, used[part]]
            total += self.groups.slope(here.hyper, points, shares)
            gradients = self.joint.value_and_gradient(here.hyper, points)[1]
            normals.append(here.gaussian.factor.pattern.scatter(nodes).T)
            pulls.append(gradients * self.groups.by_value(shares).T)
        if self._meets_a_wall(here.hyper, here.gaussian):
            return total
        moving = np.vstack(normals), np.vstack(pulls)
        return total + self.laplace.solver.pull_back(here.hyper, here.gaussian, *moving)

    def _meets_a_wall(self, hyper: Array, gaussian: Gaussian) -> bool:
        """Nodes that move would carry mass across it, so there only Fisher's identity holds."""
        probes = WALL_REACH * gaussian.factor.pattern.probes.T
        points = gaussian.points(np.vstack([probes, -probes]))
        return not np.isfinite(self.joint.log_density(hyper, points)).all()

    def draw(self, here: Evaluation, count: int, rng: np.random.Generator) -> Array:
        """An independence Metropolis chain in each group, which proposes from the nodes' cells."""
        gaussian, shares = here.gaussian, here.shares
        assert gaussian is not None
        assert shares is not None
        groups, width = gaussian.factor.pattern.members.shape
        state, log_ratio = np.zeros((groups, width)), np.full(groups, -np.inf)
        draws = np.empty((count + BURN_IN, gaussian.factor.pattern.size))
        for part in self.groups.batches(len(draws)):
            size = (groups, part.stop - part.start)
            picks = inverse_cdf(shares, rng.random(size))
            grid = _unstretched(self.rule.nodes)[picks].swapaxes(1, 2)
            grid += self.rule.spacing * rng.uniform(-0.5, 0.5, grid.shape)
            nodes, log_slopes = _stretched(grid)
            log_ratios = self._log_densities(here.hyper, gaussian, nodes) + log_slopes.sum(axis=1)
            log_ratios -= np.log(np.take_along_axis(shares, picks, axis=1))
            for i, luck in enumerate(rng.exponential(size=size).T):
                taken = log_ratios[:, i] + luck > log_ratio
                log_ratio = np.where(taken, log_ratios[:, i], log_ratio)
                nodes[..., i] = state = np.where(taken[:, None], nodes[..., i], state)
            draws[part] = _points(gaussian, nodes)
        return draws[BURN_IN:]

    def _log_densities(self, hyper: Array, gaussian: Gaussian, nodes: Array) -> Array:
        """Of each group at its own nodes, which are shaped (groups, width, nodes)."""
        values = self.groups.log_densities(hyper, _points(gaussian, nodes))
        if (padding := gaussian.factor.pattern.members == gaussian.factor.pattern.size).any():
            values -= ((nodes**2 / 2 + LOG_ROOT_TWO_PI) * padding[..., None]).sum(axis=1)
        return np.where(values < np.inf, values, -np.inf)


def _points(gaussian: Gaussian, nodes: Array) -> Array:
    return gaussian.points(gaussian.factor.pattern.scatter(nodes).T)


def _stretched(grid: Array) -> tuple[Array, Array]:
    return STRETCH * np.sinh(grid / STRETCH), np.log(np.cosh(grid / STRETCH))


def _unstretched(nodes: Array | np.float64) -> Array:
    return STRETCH * np.arcsinh(nodes / STRETCH)
