"""Zero-sum games against nature, by linear programming."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from pmdecide.errors import ConvergenceError
from pmdecide.numerics.target import Array, Indices

HIGHS = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}


@dataclass(frozen=True)
class Strategies:
    """The weight of each column, and nature's probability for each row."""

    weights: Array
    prior: Array


def solve_game(losses: Array, groups: Indices | None = None) -> Strategies:
    """Minimise the largest of `losses @ weights`. The weights of each group add up to one."""
    rows, columns = losses.shape
    groups = np.zeros(columns, np.intp) if groups is None else groups
    count = int(groups.max()) + 1
    # The solver's tolerances are absolute, so take out the losses' origin and units.
    floors = np.full(count, np.inf)
    np.minimum.at(floors, groups, losses.min(axis=0))
    losses = losses - floors[groups]
    members = sparse.csr_array((np.ones(columns), (groups, np.arange(columns))))
    worst = losses.max(axis=0)
    scale = np.minimum.reduceat(worst[members.indices], members.indptr[:-1]).sum()
    solution = _solved(
        c=np.append(np.zeros(columns), 1.0),
        A_ub=np.column_stack([losses / (scale or 1.0), -np.ones(rows)]),
        b_ub=np.zeros(rows),
        A_eq=sparse.hstack([members, sparse.csr_array((count, 1))]),
        b_eq=np.ones(count),
        bounds=[(0, None)] * columns + [(None, None)],
    )
    weights = np.where(solution.x[:-1] > 1e-10, solution.x[:-1], 0.0)
    prior = np.maximum(-solution.ineqlin.marginals, 0.0)
    return Strategies(weights / (members @ weights)[groups], prior / prior.sum())


def best_safe_mixture(gains: Array, limits: Array) -> Array | None:
    """The weights with the greatest `gains @ weights` among those with `limits @ weights <= 0`."""
    solution = linprog(
        -gains,
        A_ub=limits,
        b_ub=np.zeros(len(limits)),
        A_eq=np.ones((1, len(gains))),
        b_eq=[1.0],
        options=HIGHS,
    )
    return np.where(solution.x > 1e-10, solution.x, 0.0) if solution.success else None


def _solved(**problem: Any) -> Any:
    for method, options in (("highs", HIGHS), ("highs-ipm", {})):
        solution = linprog(**problem, method=method, options=options)
        if solution.success:
            return solution
    raise ConvergenceError(
        f"The minimax linear programme was not solved ({solution.message}). The losses may span "
        "too many orders of magnitude: narrow the grid or the action set."
    )
