"""The likelihood of one scalar, with every other variable integrated out under its prior."""

from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline

from pmdecide.errors import ConvergenceError, InputError
from pmdecide.hypotheses.atoms import Atom, ImpossibleError, starting_values
from pmdecide.hypotheses.comparison import check_improper_cancel
from pmdecide.hypotheses.sides import Settings
from pmdecide.model.audited import Audited
from pmdecide.model.fixing import ELEMENTWISE_TRANSFORMS
from pmdecide.numerics.bounds import LikelihoodCurve
from pmdecide.numerics.parallel import map_jobs
from pmdecide.numerics.target import Advance, Array

MAX_NODES = 60
# Below its peak by these logs, the likelihood no longer matters, and is too steep to interpolate.
NEGLIGIBLE, UNUSABLE = 7.0, 30.0
FAR = 700.0


class Likelihood:
    """Each node is an atom's evidence. Nodes are placed in the sampler's coordinate."""

    def __init__(
        self, full: Audited, null: Mapping[str, Any], points: Array, settings: Settings
    ) -> None:
        self._full, self._settings = full, settings
        self.null = Atom(full, null, settings)
        (self._name, self._atom), *others = self.null.fixed.values.items()
        transform = full.model.rvs_to_transforms[full.model[self._name]]
        is_plain = transform is None or transform.name in ELEMENTWISE_TRANSFORMS
        is_line = self._name not in (*full.discrete, *full.findings.circular)
        if others or self._atom.count() != 1 or not is_plain or not is_line:
            raise InputError(
                f"A bound needs a null on one number that can vary along a line, and this one is "
                f"{self.null.name}. Name one continuous scalar, or one element: {{'beta[age]': 0}}."
            )
        self._element = int(np.flatnonzero(~np.ma.getmaskarray(self._atom))[0])
        self._column = full.columns([self._name])[self._element]
        self._points = points.reshape(-1, points.shape[2])
        self._nodes: dict[float, tuple[float, float]] = {}

    def _values(self, nodes: Any) -> Array:
        points = np.tile(np.median(self._points, axis=0), (len(nodes), 1))
        points[:, self._column] = nodes
        return self._full.constrain(points)[self._name].reshape(len(nodes), -1)[:, self._element]

    def _fit(self, job: tuple[float, np.random.Generator]) -> tuple[float, float]:
        (value,), rng = self._values([job[0]]), job[1]
        values = np.ma.array(np.full(self._atom.shape, value), mask=np.ma.getmaskarray(self._atom))
        atom = Atom(self._full, {self._name: values}, self._settings)
        check_improper_cancel([self.null.audited, atom.audited], [])
        nearest = np.argsort(np.abs(self._points[:, self._column] - job[0]))[:512]
        try:
            side = atom.fit(starting_values(self._full, self._points[None, nearest], rng), rng)
        except ImpossibleError:
            return -np.inf, 0.0
        return side.log_evidence, side.mcse

    def explore(
        self, rng: np.random.Generator, advance: Advance, executor: Executor | None, whole: bool
    ) -> None:
        """Add nodes until the curve is known: the `whole` of it, or only the height of its peak."""
        low, middle, high = np.quantile(self._points[:, self._column], [0.16, 0.5, 0.84])
        steps = [-4.0, -2.4, -1.1, 0, 1.1, 2.4, 4.0] if whole else [-1.8, -0.6, 0.6, 1.8]
        wanted = (middle + (high - low) / 2 * np.array(steps)).tolist()
        while wanted:
            if len(self._nodes) + len(wanted) > MAX_NODES:
                raise ConvergenceError(
                    f"The likelihood of {self._name!r} could not be followed with {MAX_NODES} "
                    "fits. It may rise without limit, and then there is no bound above zero. Pass "
                    "a z or a p_value instead."
                )
            jobs = zip(wanted, rng.spawn(len(wanted)), strict=True)
            for node, found in zip(wanted, map_jobs(self._fit, jobs, executor), strict=True):
                self._nodes[node] = found
                advance("following the likelihood", len(self._nodes) / (len(self._nodes) + 6))
            depth = NEGLIGIBLE if whole else 0.1
            wanted = self._further(depth) or self._between(depth)

    def _table(self) -> tuple[Array, Array, Array]:
        """The nodes in order, how far each is below the highest, and their errors."""
        nodes = np.array(sorted(self._nodes))
        heights, errors = np.array([self._nodes[node] for node in nodes]).T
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
        peak = max(height for height, _ in self._nodes.values())
        grid = np.interp(np.linspace(0, len(nodes) - 1, 3001), np.arange(len(nodes)), nodes)
        null = self._atom.compressed()[0]
        offsets, edges = self._values(grid) - null, self._values([-FAR, FAR]) - null
        if self._full.value_name(self._name) == self._name:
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
