"""Minimax over all rules, where the data are few and discrete, or one number."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pmdecide.display.content import Check, Estimate, Sentence
from pmdecide.display.progress import progress
from pmdecide.errors import ConvergenceError, InputError, LimitError, ModelError
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.simulate import Simulator
from pmdecide.model.variables import Values
from pmdecide.numerics.least_favourable import Solution, solve_by_programme, solve_smooth
from pmdecide.numerics.outcomes import halved
from pmdecide.results import RandomSeed
from pmdecide.rules import sample_space
from pmdecide.rules.best_actions import BestActions
from pmdecide.rules.designs import Designs, updated
from pmdecide.rules.problem import ListedProblem, TableRule
from pmdecide.rules.rows import Rows, grid_names, read_grid
from pmdecide.rules.sample_space import MAX_CELLS, SampleSpace
from pmdecide.rules.scoring import Scoring
from pmdecide.rules.solution import Minimax
from pmdecide.rules.table import RiskTable

GOOD_GAP, WORST_GAP = 1e-3, 0.05
SMOOTH_GAP = 1e-5


def minimax(
    loss: Any,
    actions: Any = None,
    *,
    at: Mapping[str, Any],
    regret: bool = False,
    max_cells: int = MAX_CELLS,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> Minimax:
    """Among all rules, the one whose worst risk over a grid of parameter values is least.

    The data must be discrete with few outcomes, or one real number, such as a sufficient statistic.

    Parameters
    ----------
    loss, actions
        As for `rules.bayes`.
    at
        As for `risk`. It must fix every parameter that the data and the loss depend on.
    regret
        Minimise the worst regret: the risk less the loss of the best action for the true value.
    max_cells
        A limit on the number of grid points times that of outcomes, or of grid points again.
    model, progressbar, backend
        As for `risk`.
    random_seed
        Has no effect: nothing here is left to chance.

    Returns
    -------
    Minimax
        The rule, the least favourable prior, and bounds that certify both.
    """
    simulator = Simulator(model, grid_names(at), backend)
    grid = read_grid(at, simulator, max_cells)
    if loose := sample_space.unfixed(simulator):
        raise InputError(f"minimax uses no prior, so at= must give values of {loose} too.")
    if len(grid) ** 2 > max_cells:
        raise LimitError(
            f"A grid of {len(grid):,} points needs {len(grid) ** 2:,} cells, past max_cells="
            f"{max_cells:,}. Use a coarser grid, or raise max_cells."
        )
    likelihood, states = Likelihood(simulator, backend), simulator.settled(grid.values, len(grid))
    scoring = Scoring(loss, actions, simulator.labels, {n: v[None, :1] for n, v in states.items()})
    space = _sample_space(simulator, likelihood, grid.values, max_cells)
    problem = ListedProblem(states, space, BestActions(scoring), regret)
    with progress("Minimax", progressbar) as advance:
        advance("finding the rule", 0)
        solution, smooth = _solve(problem, lambda done: advance("closing the bounds", done))
    rule, at = TableRule(simulator, problem, solution, smooth), dict(at)

    def rebuilt(copy: Any, design: Values) -> Any:
        return minimax(
            loss,
            actions,
            at=updated(at, design),
            regret=regret,
            max_cells=max_cells,
            model=copy,
            progressbar=False,
            backend=backend,
        ).rule

    rule.designs = Designs(model, simulator, grid.values, rebuilt)
    method = f"Summed exactly over {len(space):,} outcomes."
    if space.edges is not None:
        solution = _on_finer_nodes(problem, solution, rule, likelihood)
        method = f"Solved on {len(space):,} quadrature nodes; the bounds use twice as many."
    value, count = float(solution.risks.max()), len(grid)
    return Minimax(
        value=value,
        mcse=0.0,
        lower_bound=min(solution.lower, value),
        upper_bound=value,
        rule=rule,
        prior=grid.label(solution.prior),
        risk=grid.label(solution.risks),
        weights=None,
        regret=regret,
        table=RiskTable(
            ("minimax rule",), grid, solution.risks[None], np.zeros((count, 1, 1)), method
        ),
        would_change=[_between_points(simulator, likelihood, grid, problem, rule)],
        checks=(_certificate(solution),),
    )


def _sample_space(
    simulator: Simulator, likelihood: Likelihood, states: Values, max_cells: int
) -> SampleSpace:
    names = list(simulator.observed)
    if sample_space.is_discrete(simulator):
        if space := sample_space.finite_space(simulator, likelihood, states, max_cells):
            return space
        raise LimitError(
            f"{names} have too many outcomes for max_cells={max_cells:,} on this grid. Observe a "
            "sufficient statistic, such as a Binomial total, thin the grid, or raise max_cells."
        )
    if not sample_space.is_line(simulator):
        raise ModelError(
            f"minimax needs discrete data or one real number, and {names} are neither. Observe a "
            "sufficient statistic, such as the mean, or mix given rules with risk(...).minimax()."
        )
    if space := sample_space.line_space(simulator, likelihood, states, max_cells):
        return space
    raise ModelError(
        f"The density of {names[0]!r} does not integrate to 1 within max_cells={max_cells:,}: it "
        "has an atom, or the grid is very wide. Narrow the grid, or use risk(...).minimax()."
    )


def _solve(problem: ListedProblem, advance: Any) -> tuple[Solution, bool]:
    """The solution, and whether its action varies smoothly with the data."""
    bounds, options = problem.best.bounds, problem.best.options
    if bounds is not None:
        solution = solve_smooth(problem.game, *bounds)
        if solution is not None and solution.gap <= SMOOTH_GAP:
            return solution, True
    few = options is not None and len(options) <= 4
    starts = (
        [np.repeat(options[[i]], len(problem.space)) for i in range(len(options))] if few else []
    )
    solution = solve_by_programme(problem.game, starts, advance)
    if bounds is not None:
        # Under a convex loss the mean of a random action is no worse, and needs no coin.
        mean = np.einsum("co,co...->o...", solution.chances, solution.actions)
        risks = problem.game.risks(mean)
        if risks.max() <= solution.risks.max() + 1e-12 * solution.scale:
            solution = replace(
                solution, actions=mean[None], chances=np.ones((1, len(mean))), risks=risks
            )
    return solution, False


def _on_finer_nodes(
    problem: ListedProblem, solution: Solution, rule: TableRule, likelihood: Likelihood
) -> Solution:
    """Judge the rule and the prior on nodes that neither was fitted to."""
    space = problem.space
    assert space.edges is not None
    layout = sample_space.layout_of(space.data)
    finer = sample_space.on_cells(halved(space.edges), likelihood, problem.states, layout)
    problem = replace(problem, space=finer or space)
    lower = solution.prior @ problem.game.risks(problem.respond(solution.prior))
    return replace(
        solution,
        risks=problem.game.mixed_risks(*rule.choose(problem.space.data)),
        lower=float(lower),
    )


def _certificate(solution: Solution) -> Check:
    if not solution.gap <= WORST_GAP:
        raise ConvergenceError(
            f"The minimax bounds stayed apart: {solution.lower:.6g} to {solution.risks.max():.6g}. "
            "Use a coarser grid, or a list of actions."
        )
    gap = max(solution.gap, 0.0)
    return Check("bounds", gap <= GOOD_GAP, f"they differ by {gap:.1g} of the risk")


def _between_points(
    simulator: Simulator,
    likelihood: Likelihood,
    grid: Rows,
    problem: ListedProblem,
    rule: TableRule,
) -> Sentence:
    """The bounds hold on the grid, so say how the rule does halfway between its points."""
    varying = [name for name, value in grid.values.items() if np.ptp(value, axis=0).any()]
    off_grid = "Parameter values off the grid, which the bounds do not cover"
    if (
        len(varying) != 1
        or len(grid) < 5
        or grid.values[varying[0]][0].shape
        or grid.values[varying[0]].dtype.kind != "f"
    ):
        return f"{off_grid}."
    ordered = grid.take(np.argsort(grid.values[varying[0]]))
    halfway = {
        name: (v[:-1] + v[1:]) / 2 if name in varying else v[1:] for name, v in ordered.items()
    }
    table = likelihood.table({name: v[:, None] for name, v in halfway.items()}, problem.space.data)
    weights = 1.0 if problem.space.edges is None else np.repeat(np.diff(problem.space.edges) / 2, 2)
    probability = np.exp(table) * weights
    if not abs(probability.sum(axis=1) - 1).max() < 1e-4:
        return f"{off_grid}."
    space = replace(problem.space, probability=probability)
    between = replace(problem, states=simulator.settled(halfway, len(grid) - 1), space=space)
    worst = between.game.mixed_risks(*rule.choose(space.data)).max()
    return [
        f"{off_grid}. Halfway between its points, the worst is ",
        Estimate(float(worst), in_units=True),
        ".",
    ]
