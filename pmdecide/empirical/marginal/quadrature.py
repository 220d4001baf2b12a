"""Adaptive quadrature for independent groups, all of them in each evaluation of the density."""

from typing import Self

import numpy as np

from pmdecide.empirical.marginal.apart import Apart, picked
from pmdecide.empirical.marginal.laplace import Laplace
from pmdecide.empirical.marginal.nodes import Rule, stretched, unstretched
from pmdecide.empirical.marginal.surface import Integrated
from pmdecide.inference.block_arrow import LOG_ROOT_TWO_PI, Gaussian
from pmdecide.numerics.target import Array

BURN_IN = 6


class Quadrature(Integrated):
    """One rule for every group, about its own mode and in units of its own curvature."""

    def __init__(self, laplace: Laplace, apart: Apart, rule: Rule) -> None:
        super().__init__(laplace.joint)
        self.laplace, self.rule, self._apart, self._groups = laplace, rule, apart, laplace.groups
        self._cached: tuple[bytes, float, Array] = (b"", np.nan, np.empty(0))

    def fork(self) -> Self:
        twin = super().fork()
        twin.laplace = self.laplace.fork()
        return twin

    def hasty(self) -> Self:
        """The nodes need not be centred exactly, except for the value to be smooth."""
        twin = self.fork()
        twin.laplace = self.laplace.loosened(0.5)
        return twin

    def value(self, hyper: Array) -> float:
        return self._integrate(hyper)[0] if self.rule.spacing else self.laplace.value(hyper)

    def gradient(self, hyper: Array) -> Array | None:
        """Fisher's identity: the mean, over the latent values, of the joint density's gradient."""
        value, shares = self._integrate(hyper)
        if not np.isfinite(value):
            return None
        gaussian, total = self.laplace.gaussian(hyper), np.zeros(len(hyper))
        counts = shares > 1e-15
        used = np.flatnonzero(counts.any(axis=0))
        for part in self._apart.batches(len(used)):
            # A node of no weight goes to the mode, since its gradient may be NaN.
            nodes = self.rule.nodes[used[part]].T * counts[:, None, used[part]]
            total += self._apart.slope(hyper, self._points(gaussian, nodes), shares[:, used[part]])
        return total

    def draw(self, hyper: Array, count: int, rng: np.random.Generator) -> Array:
        """A Metropolis chain in each group, which proposes from the cells about the nodes."""
        if not self.rule.spacing:
            return self.laplace.draw(hyper, count, rng)
        shares, gaussian = self._integrate(hyper)[1], self.laplace.gaussian(hyper)
        groups, width = self._groups.members.shape
        state, height = np.zeros((groups, width)), np.full(groups, -np.inf)
        draws = np.empty((count + BURN_IN, self._groups.size))
        for part in self._apart.batches(len(draws)):
            size = (groups, part.stop - part.start)
            picks = picked(shares, rng.random(size))
            grid = unstretched(self.rule.nodes)[picks].swapaxes(1, 2)
            nodes, log_slopes = stretched(
                grid + self.rule.spacing * rng.uniform(-0.5, 0.5, grid.shape)
            )
            ratios = self._heights(hyper, gaussian, nodes) + log_slopes.sum(axis=1)
            ratios -= np.log(np.take_along_axis(shares, picks, axis=1))
            for i, (ratio, luck) in enumerate(
                zip(ratios.T, rng.exponential(size=size).T, strict=True)
            ):
                taken = ratio + luck > height
                height = np.where(taken, ratio, height)
                nodes[..., i] = state = np.where(taken[:, None], nodes[..., i], state)
            draws[part] = self._points(gaussian, nodes)
        return draws[BURN_IN:]

    def _integrate(self, hyper: Array) -> tuple[float, Array]:
        """The value, and each node's share of its group's integral, shaped (groups, nodes)."""
        if self._cached[0] == hyper.tobytes():
            return self._cached[1:]
        fit, nodes = self.laplace.fit(hyper), self.rule.nodes
        if fit.gaussian is None:
            return fit.value, np.empty(0)
        shape = (len(self._groups.members), nodes.shape[1], len(nodes))
        nodes = np.broadcast_to(nodes.T, shape)
        heights = [
            self._heights(hyper, fit.gaussian, nodes[..., p]) for p in self._apart.batches(shape[2])
        ]
        with np.errstate(all="ignore"):
            shares = np.hstack(heights) + self.rule.log_weights
            top = shares.max(axis=1, keepdims=True)
            shares = np.exp(shares - top)
            totals = shares.sum(axis=1, keepdims=True)
            value = float((top + np.log(totals)).sum()) + fit.gaussian.log_volume
            self._cached = hyper.tobytes(), value, shares / totals
        return self._cached[1:]

    def _points(self, gaussian: Gaussian, nodes: Array) -> Array:
        return gaussian.points(self._groups.scatter(nodes).T)

    def _heights(self, hyper: Array, gaussian: Gaussian, nodes: Array) -> Array:
        """Each group's log density at its own nodes, which are shaped (groups, width, nodes)."""
        heights = self._apart.log_densities(hyper, self._points(gaussian, nodes))
        if (padding := self._groups.members == self._groups.size).any():
            heights -= ((nodes**2 / 2 + LOG_ROOT_TWO_PI) * padding[..., None]).sum(axis=1)
        return np.where(heights < np.inf, heights, -np.inf)
