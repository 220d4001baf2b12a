"""The data sets that a model can give, listed: all of them, or the nodes of a quadrature."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pmdecide.model.layout import Layout
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values, take
from pmdecide.numerics.outcomes import NEGLIGIBLE, cell_nodes, halved, line_cells, list_outcomes
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

MAX_CELLS = 10_000_000
MAX_OUTCOMES = 200_000
PILOT_VALUES = 200_000


@dataclass(frozen=True)
class SampleSpace:
    """Data sets, and the probability of each in each state, shaped (states, outcomes).

    `edges` bounds the cells of a continuous observation, and is None for a finite space.
    """

    data: dict[str, Any]
    probability: Array
    edges: Array | None = None

    def __len__(self) -> int:
        return self.probability.shape[1]

    def by_design(self, design: Values) -> Iterator[tuple[Any, "SampleSpace"]]:
        """The states that share each design, and their own outcomes with that design added."""
        if not design:
            yield slice(None), self
            return
        group = np.unique(layout_of(design).join(design), axis=0, return_inverse=True)[1]
        for states in (np.flatnonzero(group == g) for g in range(group.max() + 1)):
            possible = np.flatnonzero(self.probability[states].max(axis=0) > NEGLIGIBLE)
            data = take(self.data, possible) | take(design, np.full(len(possible), states[0]))
            yield states, SampleSpace(data, self.probability[np.ix_(states, possible)])

    def locate(self, data: Values) -> Any:
        """The outcome that stands for each data set: itself, its cell's node, or the nearest."""
        layout = layout_of(self.data)
        if self.edges is None:
            return KDTree(layout.join(self.data)).query(layout.join(data))[1]
        return np.searchsorted(halved(self.edges)[1:-1], layout.join(data)[:, 0])


def layout_of(values: Values) -> Layout:
    return Layout({name: value.shape[1:] for name, value in values.items()})


def unfixed(simulator: Simulator) -> list[str]:
    """The parameters that the data depend on and that are still drawn from their priors."""
    return [n for n in simulator.sources(simulator.observed) if n not in simulator.observed]


def is_discrete(simulator: Simulator) -> bool:
    return all(simulator.examples[name].dtype.kind != "f" for name in simulator.observed)


def is_line(simulator: Simulator) -> bool:
    size = sum(simulator.examples[name].size for name in simulator.observed)
    return size == 1 and not is_discrete(simulator)


def finite_space(
    simulator: Simulator, likelihood: Likelihood, states: Values, max_cells: int = MAX_CELLS
) -> SampleSpace | None:
    """Every outcome of discrete data, or None if there are too many."""
    seen = _pilot(simulator, states)
    layout = layout_of(seen)
    limit = min(
        MAX_OUTCOMES * max_cells // MAX_CELLS, max_cells // max(_count(states), layout.size)
    )
    log_mass = partial(_log_densities, likelihood, states, layout)
    found = list_outcomes(log_mass, layout.join(seen), limit)
    return None if found is None else SampleSpace(layout.split(found[0]), found[1])


def line_space(
    simulator: Simulator, likelihood: Likelihood, states: Values, max_cells: int = MAX_CELLS
) -> SampleSpace | None:
    """A quadrature over one real observation, or None if that misses mass or is too large."""
    seen = _pilot(simulator, states)
    layout = layout_of(seen)
    log_density = partial(_log_densities, likelihood, states, layout)
    edges = line_cells(log_density, layout.join(seen), max_cells // (4 * _count(states)))
    return None if edges is None else on_cells(edges, likelihood, states, layout)


def on_cells(
    edges: Array, likelihood: Likelihood, states: Values, layout: Layout
) -> SampleSpace | None:
    nodes, weights = cell_nodes(edges)
    probability = np.exp(_log_densities(likelihood, states, layout, nodes[:, None])) * weights
    total = probability.sum(axis=1, keepdims=True)
    if not abs(total - 1).max() < 1e-5:
        return None
    return SampleSpace(layout.split(nodes[:, None]), probability / total, edges)


def _count(states: Mapping[str, Any]) -> int:
    return max(map(len, states.values()), default=1)


def _pilot(simulator: Simulator, states: Values) -> dict[str, Any]:
    """Data from every state, which only say where to start looking: the seed changes no answer."""
    count = _count(states)
    rows = np.arange(max(count, min(4000, PILOT_VALUES // simulator.width))) % count
    given = {name: value[rows] for name, value in states.items()}
    return simulator.draw(given, len(rows), fixed_stream(), simulator.observed)


def _log_densities(likelihood: Likelihood, states: Values, layout: Layout, points: Any) -> Array:
    return likelihood.table({name: v[:, None] for name, v in states.items()}, layout.split(points))
