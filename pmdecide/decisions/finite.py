"""Choose from a list of actions, by scoring every one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.actions import ACTION, Choices
from pmdecide.decisions.checks import check_chains, check_mixing, check_tails
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.objective import Goal, Objective
from pmdecide.decisions.solution import Solution, estimate, scored
from pmdecide.decisions.winners import Winners
from pmdecide.display.content import Check
from pmdecide.errors import ActionError
from pmdecide.numerics.batch_means import average, error
from pmdecide.numerics.comparison import margin, picked
from pmdecide.numerics.scores import Scores
from pmdecide.numerics.target import Array


def solve_finite(goal: Goal, choices: Choices, baseline: int | None) -> Solution:
    """`baseline` is a position in the list."""
    points = choices.points
    batches = goal.sample.batches(goal.units.size * len(points))
    winners = Winners(batches, goal.units.size, len(points))
    series = goal.series(points, batches, watch=winners.see)
    solution = choose(
        Scores(series),
        choices,
        goal.units,
        baseline,
        lambda chosen: check_tails(goal, points, series, chosen),
    )
    if not isinstance(goal, Objective):
        return solution
    chances = winners.series(goal, points)
    mean, errors = average(chances), np.zeros(chances.shape[2:])
    errors[mean > 0] = error(chances[:, :, mean > 0])
    return with_chances(solution, mean, errors)


def with_chances(solution: Solution, chances: Array, errors: Array) -> Solution:
    """Add each action's probability of being the best, shaped (unit, action)."""
    columns = {"prob_best": chances, "prob_best_mcse": errors}
    return replace(solution, table=solution.table.assign(_variables(solution.units, columns)))


def choose(
    scores: Scores,
    choices: Choices,
    units: Layout,
    baseline: int | None,
    tails: Callable[[np.ndarray], tuple[Array, Check]],
) -> Solution:
    """`tails` takes each unit's best action, and gives the widening of every error."""
    means = scores.means()
    best = means.argmin(axis=1)
    if len(hopeless := np.flatnonzero(np.isinf(picked(means, best)))):
        raise ActionError(
            f"Every action is ruled out{units.where(hopeless[0])}: each has an infinite loss in "
            "some draw. Add an action that is always possible, or use a finite penalty."
        )
    widening, tail_check = tails(best)
    regret, regret_error = scores.against(best)
    regret = regret.clip(min=0)
    regret_error *= np.maximum(widening, picked(widening, best)[:, None])
    close = regret <= margin(scores.series, np.isfinite(means).sum(axis=1).max() - 1) * regret_error
    _check_chains(scores, choices, units, best)

    chosen, fair, gain = best, scores.held_out(), None
    if baseline is not None:
        kept, theirs = close[:, baseline], scores.picked(np.full_like(best, baseline))
        chosen, fair = np.where(kept, baseline, best), np.where(kept, theirs, fair)
        gain = estimate(theirs - fair, widening.max())
    is_tie = close.sum(axis=1) > 1
    columns = {
        "loss": means,
        "mcse": scores.errors() * widening,
        "regret": regret,
        "regret_mcse": regret_error,
        "tied": close & is_tie[:, None],
    }
    if baseline is not None:
        losses, errors = scores.against(np.full_like(best, baseline))
        columns["gain"] = np.nan_to_num(-losses, posinf=np.inf, neginf=-np.inf)
        columns["gain_mcse"] = errors * widening
    tied: Any = tuple(choices.items[i] for i in np.flatnonzero(columns["tied"][0]))
    return Solution(
        action=units.array(choices.values[chosen]) if units.dims else choices.items[chosen[0]],
        units=units,
        **scored(fair, picked(widening, chosen)),
        tied=units.array(is_tie) if units.dims else tied,
        optimum="exact",
        method="Every action was scored on the same draws.",
        checks=[tail_check, check_mixing(scores.picked(chosen))],
        point=chosen,
        table=xr.Dataset(_variables(units, columns), {**units.coords, ACTION: choices.index}),
        gain=gain,
        kept_baseline=baseline is not None and bool((is_tie & (chosen == baseline)).any()),
    )


def _variables(units: Layout, columns: dict[str, np.ndarray]) -> dict[str, Any]:
    dims = (*units.dims, ACTION)
    return {name: (dims, values.reshape(*units.shape, -1)) for name, values in columns.items()}


def _check_chains(scores: Scores, choices: Choices, units: Layout, best: np.ndarray) -> None:
    """Only an action that some chain, or half of one, scores better can be in dispute."""
    chains, count = scores.series.shape[:2]
    parts: list[Any] = [np.s_[chain : chain + 1, :] for chain in range(chains)]
    if chains == 1:
        parts = [np.s_[:, : count // 2], np.s_[:, count // 2 :]]
    each = np.stack([scores.means(part) for part in parts])
    unit, rival = np.nonzero((each < picked(each, best)[..., None]).any(axis=0))

    def prefers(i: int) -> str:
        names = (choices.label(np.array([at])) for at in (rival[i], best[unit[i]]))
        return "{!r} to {!r}".format(*names) + units.where(unit[i])

    check_chains(scores.gaps(unit, rival, best[unit]), prefers, compared=each[0].size - units.size)
