"""The integrated likelihood of one scalar: every other variable is integrated out under its prior.

It is a spline through nodes, each of which is the marginal likelihood with the scalar fixed there.
"""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import make_interp_spline

from pmdecide.batches import map_jobs, serial_blas
from pmdecide.errors import ConvergenceError, InputError, PmdecideError
from pmdecide.hypotheses.display import MAX_LOG
from pmdecide.hypotheses.family import (
    STARTS,
    At,
    ImpossibleError,
    Member,
    ModelFamily,
    Neighbour,
    SharedDensity,
    check_improper_cancel,
    pooled,
)
from pmdecide.inference.flow.proposal import Proposal
from pmdecide.model.derived.fixing import ELEMENTWISE_TRANSFORMS, Fixed, fix_at_data
from pmdecide.target import Advance, Array, affordable

# The first nodes, in posterior standard deviations: for the whole curve, and for its peak alone.
WHOLE_NODES = (0, -4.0, -2.4, -1.1, 1.1, 2.4, 4.0)
PEAK_NODES = (-0.6, -1.8, 0.6, 1.8)
# Each is a fit. A likelihood that needs more may rise without limit, and is refused.
MAX_NODES = 60
# This far below its peak, in logs, the likelihood no longer bears on the height of that peak; no
# longer bears on any bound; and is too steep to interpolate.
PEAK_DROP, TAIL_DROP, CLIFF_DROP = 0.1, 7.0, 30.0
# The error of interpolation that is allowed in the log likelihood: half the default target.
TOLERANCE = 0.005
# A node's draws serve only its bridge, so it takes fewer than a fit whose draws are returned.
NODE_DRAWS = 1024, 2048


class _Node(NamedTuple):
    """What is kept of a fit. The draws of all nodes would not fit in memory."""

    log_evidence: float
    mcse: float
    proposal: Proposal | None = None


class IntegratedLikelihood:
    """A spline through nodes, which are added where it is in doubt."""

    def __init__(self, family: ModelFamily, null: Member) -> None:
        self._scalar = _Scalar(family, null)
        self._nodes: dict[float, _Node] = {}

    def explore(
        self, rng: np.random.Generator, advance: Advance, executor: Executor | None, whole: bool
    ) -> None:
        """Add nodes until the curve is known: the `whole` of it, or only the height of its peak."""
        low, middle, high = np.quantile(self._scalar.coordinates, [0.16, 0.5, 0.84])
        steps = WHOLE_NODES if whole else PEAK_NODES
        first, *wanted = (middle + (high - low) / 2 * np.array(steps)).tolist()
        self._nodes[first] = self._scalar.fit((first, None, rng))
        while wanted:
            if len(self._nodes) + len(wanted) > MAX_NODES:
                raise ConvergenceError(
                    f"The likelihood of {self._scalar.name!r} could not be followed with "
                    f"{MAX_NODES} fits. It may rise without limit, and then there is no bound "
                    "above zero. Pass a z or a p_value instead."
                )
            proposals = [self._proposal_near(node) for node in wanted]
            jobs = zip(wanted, proposals, rng.spawn(len(wanted)), strict=True)
            for node, found in zip(wanted, map_jobs(self._scalar.fit, jobs, executor), strict=True):
                self._nodes[node] = found
                advance("following the likelihood", len(self._nodes) / (len(self._nodes) + 6))
            depth = TAIL_DROP if whole else PEAK_DROP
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
            if not drops[end] < depth:
                continue
            # Over the outer quarter, however many nodes have been put between since.
            distances = np.abs(nodes - nodes[end])
            outer = distances <= distances[distances > np.ptp(nodes) / 4].min()
            is_level = np.abs(drops[outer] - drops[end]).max() < TOLERANCE + noise
            if not (is_level and len(nodes) > len(WHOLE_NODES)):
                wanted.append(float(nodes[end] + 2 * gap))
        return wanted

    def _splines(self) -> tuple[Array, Any, Any]:
        nodes, drops, _ = self._table()
        nodes, drops = nodes[drops < CLIFF_DROP], drops[drops < CLIFF_DROP]
        orders = (3, 5) if len(nodes) > 5 else (2, 3)
        one, other = (make_interp_spline(nodes, -drops, min(k, len(nodes) - 1)) for k in orders)
        return nodes, one, other

    def _between(self, depth: float) -> list[float]:
        """A node in each gap that matters, where splines of two orders disagree or can't reach."""
        nodes, drops, errors = self._table()
        middles, matters = (nodes[1:] + nodes[:-1]) / 2, np.minimum(drops[1:], drops[:-1]) < depth
        is_cliff = (np.maximum(drops[1:], drops[:-1]) >= CLIFF_DROP) & (
            np.diff(nodes) > 1e-3 * np.ptp(nodes)
        )
        if (matters & is_cliff).any():
            return middles[matters & is_cliff].tolist()
        used, one, other = self._splines()
        inside = (used[0] < middles) & (middles < used[-1])
        doubt = np.abs(one(middles) - other(middles)) * np.exp(np.minimum(one(middles), 0) / 2)
        return middles[matters & inside & (doubt > TOLERANCE + 3 * errors.max())].tolist()

    def curves(self, log_null: float) -> list[tuple[Array, Array, tuple[float, float]]]:
        """By each spline: offsets from the null, the log likelihood ratio, and the support."""
        nodes, *splines = self._splines()
        peak = max(node.log_evidence for node in self._nodes.values())
        grid = np.interp(np.linspace(0, len(nodes) - 1, 3001), np.arange(len(nodes)), nodes)
        offsets, edges = self._scalar.offsets(grid), self._scalar.offsets([-MAX_LOG, MAX_LOG])
        if not self._scalar.is_transformed:
            edges = np.array([-np.inf, np.inf])
        edges = np.where(np.abs(edges) > 1e100, np.copysign(np.inf, edges), edges)
        order, curves = np.argsort(offsets), []
        for spline in splines:
            x, y = offsets[order], spline(grid)[order] + peak - log_null
            # A curve that has levelled off stays level, as far as the support goes.
            reach = np.clip([x[0] - 1e4 * np.ptp(x), x[-1] + 1e4 * np.ptp(x)], *np.sort(edges))
            if y[0] > y.max() - TAIL_DROP:
                x, y = np.append(reach[0], x), np.append(y[0], y)
            if y[-1] > y.max() - TAIL_DROP:
                x, y = np.append(x, reach[1]), np.append(y, y[-1])
            curves.append((x, y, (float(edges.min()), float(edges.max()))))
        return curves

    @property
    def mcse(self) -> float:
        """The largest error of a node near the peak."""
        _, drops, errors = self._table()
        return float(errors[drops < 2].max())


@dataclass(frozen=True)
class _ScalarAsData(SharedDensity):
    """The model with the scalar fixed at a `pm.Data`."""

    fixed: Fixed

    def start(self, at: At, values: Mapping[str, Any]) -> Array:
        (data,), (atom,) = self.audited.pinned, at.values()
        return super().start({data: atom.compressed()[0]}, self.fixed.free_values(values))


class _Scalar:
    """Nodes are placed in the sampler's coordinate, whose posterior draws are `coordinates`."""

    def __init__(self, family: ModelFamily, null: Member) -> None:
        self._full = full = family.full
        self._null = null
        (self.name, self._atom), *others = null.atom.items()
        transform = full.model.rvs_to_transforms[full.model[self.name]]
        is_free = transform is None or transform.name in ELEMENTWISE_TRANSFORMS
        is_line = self.name not in (*full.discrete, *full.findings.circular)
        if others or self._atom.count() != 1 or not is_free or not is_line:
            raise InputError(
                f"A bound needs a null on one number that can vary along a line, and this one is "
                f"{null.name}. Name one continuous scalar that is not an angle, or one element: "
                "{'beta[age]': 0}."
            )
        self._element = int(np.flatnonzero(~np.ma.getmaskarray(self._atom))[0])
        self._column = full.columns([self.name])[self._element]
        self._middle = np.median(pooled(family.points), axis=0)
        self._family = replace(family, shared=self._shared_density(family))

    @property
    def coordinates(self) -> Array:
        return self._family.points[..., self._column].ravel()

    @property
    def is_transformed(self) -> bool:
        return self._full.value_name(self.name) != self.name

    def offsets(self, nodes: Any) -> Array:
        """How far the number is from its null value at each node."""
        return self._values(nodes) - self._atom.compressed()[0]

    def _values(self, nodes: Any) -> Array:
        points = np.tile(self._middle, (len(nodes), 1))
        points[:, self._column] = nodes
        return self._full.constrain(points)[self.name].reshape(len(nodes), -1)[:, self._element]

    def _fixed_at(self, node: float) -> np.ma.MaskedArray:
        values = np.full(self._atom.shape, self._values([node])[0])
        return np.ma.array(values, mask=np.ma.getmaskarray(self._atom))

    def _shared_density(self, family: ModelFamily) -> SharedDensity | None:
        full, middle = self._full, self._fixed_at(self._middle[self._column])
        try:
            fixed, data = fix_at_data(full.model, self.name, middle, full.potentials)
            options = {"potentials": fixed.potentials, "data_names": [data]}
            audited = family.settings.audit(fixed.model, **options)
            check_improper_cancel([self._null.audited, audited])
        except PmdecideError:
            # Each node's own model then gives its answer, or its own refusal.
            return None
        return _ScalarAsData(audited, fixed, draws=affordable(audited.target, *NODE_DRAWS))

    @serial_blas()
    def fit(self, job: tuple[float, Proposal | None, np.random.Generator]) -> _Node:
        """At a node, from the draws that lie nearest and the proposal of the nearest node."""
        node, proposal, rng = job
        nearest = np.sort(np.argsort(np.abs(self.coordinates - node))[:STARTS])
        near = Neighbour.of(self._full, pooled(self._family.points)[None, nearest], rng, proposal)
        try:
            fit = self._family.fit({self.name: self._fixed_at(node)}, rng, near)
        except ImpossibleError:
            return _Node(-np.inf, 0.0)
        check_improper_cancel([self._null.audited, fit.audited])
        return _Node(fit.log_evidence, fit.mcse, fit.proposal)
