"""Zero-sum games against nature, who chooses among finitely many states.

A matrix game is one linear programme. In a statistical game the statistician sees an outcome first,
so the strategies are rules. It is solved by an interior-point method on the prior if the loss is
smooth, and otherwise by column generation. Every prior's Bayes risk is a lower bound on the minimax
risk and every rule's worst risk an upper bound, and both solvers work until the two meet.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import linprog

from pmdecide.errors import ConvergenceError
from pmdecide.target import Array, Indices

HIGHS = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}
LEAST_WEIGHT, LEAST_GAIN = 1e-10, 1e-6
"""Smaller weights, and smaller gains on a scale of one, may come from the solver's tolerances."""
GOAL_GAP, PROGRAMME_ROUNDS = 1e-5, 100
"""A game is solved when its bounds differ by this share of the risk."""
NEWTON_GAP, NEWTON_STEPS = 1e-8, 80
"""Newton's method converges fast, so it goes on to what finite differences allow."""
MAX_IDLE = 4
"""A column that has had no weight for this many rounds is dropped, to keep the programme small."""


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
    weights = np.where(solution.x[:-1] > LEAST_WEIGHT, solution.x[:-1], 0.0)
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
    return np.where(solution.x > LEAST_WEIGHT, solution.x, 0.0) if solution.success else None


def _solved(**problem: Any) -> Any:
    for method, options in (("highs", HIGHS), ("highs-ipm", {})):
        solution = linprog(**problem, method=method, options=options)
        if solution.success:
            return solution
    raise ConvergenceError(
        f"The minimax linear programme was not solved ({solution.message}). The losses may span "
        "too many orders of magnitude: narrow the grid or the action set."
    )


@dataclass(frozen=True)
class Game:
    """A statistical decision problem.

    Attributes
    ----------
    probability
        Of each outcome in each state, shaped (states, outcomes).
    respond
        From a prior to the Bayes action for each outcome, shaped (outcomes, ...).
    losses
        From such actions to the loss in each state, shaped (states, outcomes).
    """

    probability: Array
    respond: Callable[[Array], Any]
    losses: Callable[[Any], Array]

    def contributions(self, actions: Any) -> Array:
        """Each outcome's share of each state's risk."""
        return self.probability * self.losses(actions)

    def risks(self, actions: Any) -> Array:
        return self.contributions(actions).sum(axis=1)

    def mixed_risks(self, chances: Array, actions: Any) -> Array:
        """Of the rule that takes `actions[i, outcome]` with probability `chances[i, outcome]`."""
        pairs = zip(chances, actions, strict=True)
        return np.sum([self.contributions(action) @ chance for chance, action in pairs], axis=0)


@dataclass(frozen=True)
class Solution:
    """A rule that takes `actions[i, outcome]` with probability `chances[i, outcome]`."""

    actions: Any
    chances: Array
    risks: Array
    prior: Array
    lower: float
    scale: float

    @property
    def gap(self) -> float:
        """The distance between the bounds, as a share of the size of the risks."""
        return (self.risks.max() - self.lower) / self.scale


def solve_by_interior_point(game: Game, lower: Any, upper: Any) -> Solution | None:
    """Maximise the Bayes risk over priors by a primal-dual interior-point method.

    It needs a loss that is twice differentiable in a real action, and gives None for another.
    """
    states = len(game.probability)
    prior = np.full(states, 1 / states)
    actions = game.respond(prior)
    risks, scale = game.risks(actions), _scale(game, prior, actions)
    step = 1e-4 * (np.ptp(actions) or np.abs(actions).max() or 1.0)
    fine, coarse = (_curvature(game, prior, actions, h, lower, upper) for h in (step, 4 * step))
    if not fine.any() or not np.allclose(fine, coarse, rtol=0.05, atol=1e-3 * abs(fine).max()):
        return None
    slack = risks.max() - risks + np.ptp(risks) + NEWTON_GAP * scale
    length = 1.0
    for _ in range(NEWTON_STEPS):
        if risks.max() - prior @ risks <= NEWTON_GAP * scale:
            break
        target = (0.1 if length > 0.5 else 0.7) * prior @ slack / states
        target = max(target, 0.1 * NEWTON_GAP * scale / states)
        hessian = _curvature(game, prior, actions, step, lower, upper)
        move = _newton_move(hessian, prior, slack, risks + target / prior)
        slack_move = target / prior - slack - slack / prior * move
        length, merit = _longest(prior, move), prior @ risks + target * np.log(prior).sum()
        while length > 1e-6:
            tried = prior + length * move
            tried_actions = game.respond(tried)
            tried_risks = game.risks(tried_actions)
            if tried @ tried_risks + target * np.log(tried).sum() >= merit - 1e-13 * scale:
                break
            length /= 3
        else:
            break
        prior, actions, risks = tried / tried.sum(), tried_actions, tried_risks
        slack = slack + _longest(slack, slack_move) * slack_move
    certain = np.ones((1, len(actions)))
    return Solution(actions[None], certain, risks, prior, float(prior @ risks), scale)


def _curvature(game: Game, prior: Array, actions: Any, step: float, low: Any, high: Any) -> Array:
    """Minus the Hessian of the Bayes risk in the prior, taking an action's parts one by one."""
    hessian, centre = np.zeros((len(prior), len(prior))), game.contributions(actions)
    steps = np.minimum(step, np.minimum(actions - low, high - actions) / 2)
    for part in np.ndindex(actions.shape[1:]):
        shift = np.zeros_like(steps)
        shift[:, *part] = steps[:, *part]
        above, below = game.contributions(actions + shift), game.contributions(actions - shift)
        curvature = prior @ (above + below - 2 * centre)
        free = (curvature > 0) & (steps[:, *part] > 1e-4 * step)
        slopes = (above - below)[:, free] / (2 * np.sqrt(curvature[free]))
        hessian += slopes @ slopes.T
    return hessian


def _newton_move(hessian: Array, prior: Array, slack: Array, gradient: Array) -> Array:
    """The Newton step that keeps the prior's total at one."""
    system = hessian + np.diag(slack / prior)
    unit = 1 / np.sqrt(np.diag(system))
    system = unit[:, None] * system * unit + 1e-14 * len(prior) * np.eye(len(prior))
    sides = np.column_stack([gradient - prior @ gradient, np.ones(len(prior))])
    free, even = unit * linalg.cho_solve(linalg.cho_factor(system), unit[:, None] * sides).T
    return free - even * free.sum() / even.sum()


def _longest(values: Array, move: Array) -> float:
    return float(0.99 / max(0.99, (-move / values).max()))


def _scale(game: Game, prior: Array, actions: Any) -> float:
    return float(prior @ np.abs(game.contributions(actions)).sum(axis=1)) or 1.0


def solve_by_column_generation(game: Game, advance: Callable[[float], None]) -> Solution:
    """Mix candidate actions for each outcome, adding the Bayes actions against nature's reply."""
    states, outcomes = game.probability.shape
    best_prior = np.full(states, 1 / states)
    first = game.respond(best_prior)
    lower, scale = float(best_prior @ game.risks(first)), _scale(game, best_prior, first)
    actions, columns, owner = first, game.contributions(first), np.arange(outcomes)
    idle = np.zeros(len(owner))
    for round_ in range(PROGRAMME_ROUNDS):
        advance(round_ / PROGRAMME_ROUNDS)
        mixture = solve_game(columns, owner)
        weights, risks = mixture.weights, columns @ mixture.weights
        scale = max(scale, np.abs(columns * weights).sum(axis=1).max())
        prior = mixture.prior
        reply = game.respond(prior)
        shares = game.contributions(reply)
        if (bayes_risk := float(prior @ shares.sum(axis=1))) > lower:
            lower, best_prior = bayes_risk, prior
        held = np.full(outcomes, np.inf)
        np.minimum.at(held, owner, prior @ columns)
        better = np.flatnonzero(held - prior @ shares > 0.01 * GOAL_GAP * scale / outcomes)
        closed = risks.max() - lower <= GOAL_GAP * scale
        if closed or not len(better) or round_ == PROGRAMME_ROUNDS - 1:
            break
        idle = np.where(weights > 0, 0, idle + 1)
        kept = idle < MAX_IDLE
        actions = np.concatenate([actions[kept], reply[better]])
        columns = np.hstack([columns[:, kept], shares[:, better]])
        owner = np.concatenate([owner[kept], better])
        idle = np.append(idle[kept], np.zeros(len(better)))
    used = weights > 0
    table, chances = _by_outcome(actions[used], weights[used], owner[used], first)
    # The programme cannot see outcomes that are all but impossible, so they get a sensible action.
    unseen = game.probability.max(axis=0) < 1e-9
    table[:, unseen] = game.respond(0.999999 * best_prior + 1e-6 / states)[unseen]
    return Solution(table, chances, game.mixed_risks(chances, table), best_prior, lower, scale)


def _by_outcome(actions: Any, weights: Array, owner: Any, filler: Any) -> tuple[Any, Array]:
    order = np.argsort(owner, kind="stable")
    slot = np.arange(len(owner)) - np.searchsorted(owner[order], owner[order])
    table = np.stack([filler.astype(actions.dtype)] * (slot.max() + 1))
    chances = np.zeros(table.shape[:2])
    table[slot, owner[order]], chances[slot, owner[order]] = actions[order], weights[order]
    return table, chances
