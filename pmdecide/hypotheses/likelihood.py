"""The likelihood of one scalar, with every other variable integrated out under its prior."""

from concurrent.futures import Executor
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline

from pmdecide.errors import ConvergenceError
from pmdecide.hypotheses.nodes import Node, Nodes
from pmdecide.hypotheses.prior_classes import LikelihoodCurve
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance, Array

MAX_NODES = 60
# Below its peak by these logs, the likelihood no longer matters, and is too steep to interpolate.
NEGLIGIBLE, UNUSABLE = 7.0, 30.0
FAR = 700.0


class Likelihood:
    """A spline through nodes, which are added where it is in doubt."""

    def __init__(self, fitter: Nodes) -> None:
        self._fitter = fitter
        self._nodes: dict[float, Node] = {}

    def explore(
        self, rng: np.random.Generator, advance: Advance, executor: Executor | None, whole: bool
    ) -> None:
        """Add nodes until the curve is known: the `whole` of it, or only the height of its peak."""
        low, middle, high = np.quantile(self._fitter.coordinates, [0.16, 0.5, 0.84])
        steps = [0, -4.0, -2.4, -1.1, 1.1, 2.4, 4.0] if whole else [-0.6, -1.8, 0.6, 1.8]
        first, *wanted = (middle + (high - low) / 2 * np.array(steps)).tolist()
        self._nodes[first] = self._fitter.fit((first, None, rng))
        while wanted:
            if len(self._nodes) + len(wanted) > MAX_NODES:
                raise ConvergenceError(
                    f"The likelihood of {self._fitter.name!r} could not be followed with "
                    f"{MAX_NODES} fits. It may rise without limit, and then there is no bound "
                    "above zero. Pass a z or a p_value instead."
                )
            proposals = [self._proposal_near(node) for node in wanted]
            jobs = zip(wanted, proposals, rng.spawn(len(wanted)), strict=True)
            for node, found in zip(wanted, map_jobs(self._fitter.fit, jobs, executor), strict=True):
                self._nodes[node] = found
                advance("following the likelihood", len(self._nodes) / (len(self._nodes) + 6))
            depth = NEGLIGIBLE if whole else 0.1
            wanted = self._further(depth) or self._between(depth)

    def _proposal_near(self, node: float) -> Proposal | None:
        return self._nodes[min(self._nodes, key=lambda other: abs(other - node))].proposal

    def _table(self) -> tuple[Array, Array, Array]:
        """The nodes in order, how far each is below the highest, and their errors."""
        nodes = np.array(sorted(self._nodes))
        found = [self._nodes[node] for node in nodes]
        heights, errors = np.array([(each.log_evidence, each.mcse) for each in found]).T
        return nodes, heights.max() - heights, errors

    def _further(self, depth: float) -> list[float]:
        """A node beyond each end at which the curve has neither fallen away nor levelled off."""
        nodes, drops, errors = self._table()
        wanted = []
        for end, inner in ((0, 1), (-1, -2)):
            gap, noise = nodes[end] - nodes[inner], 3 * errors[[end, inner]].max()
            is_level = (
                abs(drops[end] - drops[inner]) < 0.005 + noise and abs(gap) > np.ptp(nodes) / 4
            )
            if drops[end] < depth and not (is_level and len(nodes) > 7):
                wanted.append(float(nodes[end] + 2 * gap))
        return wanted

    def _splines(self) -> tuple[Array, Any, Any]:
        nodes, drops, _ = self._table()
        nodes, drops = nodes[drops < UNUSABLE], drops[drops < UNUSABLE]
        orders = (3, 5) if len(nodes) > 5 else (2, 3)
        one, other = (make_interp_spline(nodes, -drops, min(k, len(nodes) - 1)) for k in orders)
        return nodes, one, other

    def _between(self, depth: float) -> list[float]:
        """A node in each gap that matters, where splines of two orders disagree or can't reach."""
        nodes, drops, errors = self._table()
        middles, matters = (nodes[1:] + nodes[:-1]) / 2, np.minimum(drops[1:], drops[:-1]) < depth
        is_cliff = (np.maximum(drops[1:], drops[:-1]) >= UNUSABLE) & (
            np.diff(nodes) > 1e-3 * np.ptp(nodes)
        )
        if (matters & is_cliff).any():
            return middles[matters & is_cliff].tolist()
        used, one, other = self._splines()
        inside = (used[0] < middles) & (middles < used[-1])
        doubt = np.abs(one(middles) - other(middles)) * np.exp(np.minimum(one(middles), 0) / 2)
        return middles[matters & inside & (doubt > 0.005 + 3 * errors.max())].tolist()

    def curves(self, log_null: float) -> tuple[list[LikelihoodCurve], float]:
        """The curve by both splines, and the error of its nodes."""
        nodes, *splines = self._splines()
        peak = max(node.log_evidence for node in self._nodes.values())
        grid = np.interp(np.linspace(0, len(nodes) - 1, 3001), np.arange(len(nodes)), nodes)
        offsets, edges = self._fitter.offsets(grid), self._fitter.offsets([-FAR, FAR])
        if not self._fitter.is_transformed:
            edges = np.array([-np.inf, np.inf])
        edges = np.where(np.abs(edges) > 1e100, np.copysign(np.inf, edges), edges)
        order, curves = np.argsort(offsets), []
        for spline in splines:
            x, y = offsets[order], spline(grid)[order] + peak - log_null
            # A curve that has levelled off stays level, as far as the support goes.
            reach = np.clip([x[0] - 1e4 * np.ptp(x), x[-1] + 1e4 * np.ptp(x)], *np.sort(edges))
            if y[0] > y.max() - NEGLIGIBLE:
                x, y = np.append(reach[0], x), np.append(y[0], y)
            if y[-1] > y.max() - NEGLIGIBLE:
                x, y = np.append(x, reach[1]), np.append(y, y[-1])
            curves.append(LikelihoodCurve(x, y, (edges.min(), edges.max())))
        _, drops, errors = self._table()
        return curves, float(errors[drops < 2].max())
