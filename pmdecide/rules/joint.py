"""The joint density of parameters and data, in the sampler's space, for many data sets at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.model.density import Density
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.many_posteriors import LogJoint
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

SURPRISE = np.log(100)
TAIL = 0.15


@dataclass(frozen=True)
class Joint:
    """`names` are the variables that the loss reads, and `pool` holds points to start from."""

    simulator: Simulator
    likelihood: Likelihood
    prior: Density
    names: Sequence[str]
    pool: Array

    @property
    def size(self) -> int:
        return self.pool.shape[1]

    @property
    def width(self) -> int:
        """The most values that one node needs."""
        return max(self.size, sum(self.simulator.examples[name].size for name in self.names))

    def given(self, data: Values) -> LogJoint:
        return lambda points, rows: self.evaluate(points, take(data, rows))[1]

    def evaluate(self, points: Array, data: Values) -> tuple[dict[str, Any], Array]:
        """The parameters and log joint density at points shaped (nodes, data sets, size)."""
        flat, shape = points.reshape(-1, self.size), points.shape[:2]
        values = self.simulator.space.constrain(flat)
        values = {name: value.reshape(*shape, *value.shape[1:]) for name, value in values.items()}
        log_prior = self.prior.log_density(flat).reshape(shape)
        with np.errstate(invalid="ignore", over="ignore"):
            total = log_prior + self.likelihood.table(values, data)
        return values, np.where(np.isfinite(total), total, -np.inf)

    def missed(self, data: Values, truth: Array, centre: Array, surprise: Array) -> float:
        """How many truths lie where the nodes about `centre` would hardly look.

        A truth is one exact draw from its data set's posterior, and `surprise` is its log density
        there less that of the nodes. Beyond a valley it shows a missed mode; else only a tail.
        """
        if not len(rows := np.flatnonzero(~(surprise <= SURPRISE))):
            return 0.0
        path = truth[rows] + np.multiply.outer(np.linspace(0, 1, 9), (centre - truth)[rows])
        heights = self.given(data)(path, rows)
        return float(np.where((heights >= heights[0]).all(axis=0), TAIL, 1.0).sum())

    def for_loss(self, values: Values, log_weights: Array) -> dict[str, Any]:
        """Nodes of no weight may hold NaN or overflow, so they become copies of the best one."""
        shape, top = log_weights.shape, log_weights.argmax(axis=0)
        nodes, rows = np.nonzero(log_weights < log_weights.max(axis=0) - 700)
        for value in values.values():
            value[nodes, rows] = value[top[rows], rows]
        flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in values.items()}
        drawn = self.simulator.draw(flat, log_weights.size, fixed_stream(), self.names)
        return {
            name: value.reshape(*(shape if len(value) > 1 else (1, 1)), *value.shape[1:])
            for name, value in drawn.items()
        }
