"""Choose from a list of actions, by scoring every one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.checks import check_chains, check_mixing, check_tails
from pmdecide.decisions.labels import Layout
from pmdecide.decisions.objective import Goal, Objective
from pmdecide.decisions.solution import Solution, estimate, scored
from pmdecide.decisions.spaces import ACTION, Choices
from pmdecide.display.content import Check
from pmdecide.errors import ActionError
from pmdecide.numerics.batch_means import Batches, average, error
from pmdecide.numerics.comparison import differences, held_out, margin, picked
from pmdecide.numerics.target import Array


def solve_finite(goal: Goal, choices: Choices, baseline: int | None) -> Solution:
    """`baseline` is a position in the list."""
    points = choices.points
    batches = goal.sample.batches(goal.units.size * len(points))
    winners = _Winners(batches, goal.units.size, len(points))
    series = goal.series(points, batches, watch=winners.see)
    solution = choose(
        series,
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
    series: Array,
    choices: Choices,
    units: Layout,
    baseline: int | None,
    tails: Callable[[np.ndarray], tuple[Array, Check]],
) -> Solution:
    """The decision from a series shaped (chain, batch, unit, action)."""
    means = average(series)
    best = means.argmin(axis=1)
    if len(hopeless := np.flatnonzero(np.isinf(picked(means, best)))):
        raise ActionError(
            f"Every action is ruled out{units.where(hopeless[0])}: each has an infinite loss in "
            "some draw. Add an action that is always possible, or use a finite penalty."
        )
    widening, tail_check = tails(best)
    gaps = differences(series, picked(series, best))
    regret = average(gaps).clip(min=0)
    regret_error = error(gaps) * np.maximum(widening, picked(widening, best)[:, None])
    close = regret <= margin(series, np.isfinite(means).sum(axis=1).max() - 1) * regret_error
    _check_chains(gaps, choices, units, best)

    chosen, fair, gain = best, held_out(series), None
    if baseline is not None:
        kept = close[:, baseline]
        chosen, fair = np.where(kept, baseline, best), np.where(kept, series[..., baseline], fair)
        gain = estimate(series[..., baseline] - fair, widening.max())
    is_tie = close.sum(axis=1) > 1
    columns = {
        "loss": means,
        "mcse": error(series) * widening,
        "regret": regret,
        "regret_mcse": regret_error,
        "tied": close & is_tie[:, None],
    }
    if baseline is not None:
        gains = -differences(series, series[..., baseline])
        columns |= {"gain": np.nan_to_num(average(gains), posinf=np.inf, neginf=-np.inf)}
        columns["gain_mcse"] = error(gains) * widening
    tied: Any = tuple(choices.items[i] for i in np.flatnonzero(columns["tied"][0]))
    return Solution(
        action=units.array(choices.values[chosen]) if units.dims else choices.items[chosen[0]],
        units=units,
        **scored(fair, picked(widening, chosen)),
        tied=units.array(is_tie) if units.dims else tied,
        optimum="exact",
        method="Every action was scored on the same draws.",
        checks=[tail_check, check_mixing(picked(series, chosen))],
        point=chosen,
        table=xr.Dataset(_variables(units, columns), {**units.coords, ACTION: choices.index}),
        gain=gain,
        kept_baseline=baseline is not None and bool((is_tie & (chosen == baseline)).any()),
    )


def _variables(units: Layout, columns: dict[str, np.ndarray]) -> dict[str, Any]:
    dims = (*units.dims, ACTION)
    return {name: (dims, values.reshape(*units.shape, -1)) for name, values in columns.items()}


def _check_chains(gaps: Array, choices: Choices, units: Layout, best: np.ndarray) -> None:
    """Only an action that some chain, or half of one, scores better can be in dispute."""
    parts = gaps if len(gaps) > 1 else gaps[0, : gaps.shape[1] // 2 * 2]
    parts = parts.reshape(max(len(gaps), 2), -1, *gaps.shape[2:])
    unit, rival = np.nonzero(parts.sum(axis=1).min(axis=0) < 0)

    def prefers(i: int) -> str:
        names = (choices.label(np.array([at])) for at in (rival[i], best[unit[i]]))
        return "{!r} to {!r}".format(*names) + units.where(unit[i])

    check_chains(gaps[:, :, unit, rival], prefers, compared=gaps[0, 0].size - units.size)


class _Winners:
    """Counts the draws in which each action has the least loss. Actions that tie share a draw."""

    def __init__(self, batches: Batches, units: int, actions: int) -> None:
        self._batches, self._actions = batches, actions
        self._counts = batches.zeros(units, actions)
        self._has_ties = False

    def see(self, start: int, columns: slice, tile: Array) -> None:
        if not columns.start:
            self._least = np.full(tile.shape[:3], np.inf)
            self._winner = np.zeros(tile.shape[:3], int)
            self._shared = np.zeros(tile.shape[:3], bool)
        if columns.stop - columns.start == self._actions:
            matches = tile == tile.min(axis=3, keepdims=True)
            self._share(start, columns, matches, matches.sum(axis=3))
            return
        winner = tile.argmin(axis=3)
        least = np.take_along_axis(tile, winner[..., None], axis=3)[..., 0]
        # Ties that none of several hundred draws shows are too rare to move a probability.
        some, shared = np.s_[:, :: max(1, least[..., 0].size // 800)], np.zeros(least.shape, bool)
        shared[some] = np.count_nonzero(tile[some] == least[some][..., None], axis=3) > 1
        better = least < self._least
        self._shared = np.where(better, shared, self._shared | (least == self._least))
        np.copyto(self._winner, winner + columns.start, where=better)
        np.minimum(self._least, least, out=self._least)
        if columns.stop == self._actions:
            self._has_ties |= bool(self._shared.any())
            self._count(start)

    def _share(self, start: int, columns: slice, matches: np.ndarray, ways: np.ndarray) -> None:
        self._batches.add(self._counts[..., columns], matches / ways.clip(1)[..., None], start)

    def _count(self, start: int) -> None:
        chain, draw, unit = np.ix_(*map(np.arange, self._winner.shape))
        batch = np.searchsorted(self._batches.edges, start + draw, side="right") - 1
        weights = self._batches.weights
        shares = 1.0 if weights is None else weights[chain, start + draw]
        np.add.at(self._counts, (chain, batch, unit, self._winner), shares)

    def series(self, objective: Objective, points: np.ndarray) -> Array:
        if self._has_ties:
            self._count_again(objective, points)
        return self._batches.finish(self._counts)

    def _count_again(self, objective: Objective, points: np.ndarray) -> None:
        """Ties across tiles need the least loss of each draw first, and the matches after."""
        self._counts[:] = 0
        held: list[tuple[slice, Array, np.ndarray]] = []
        least: dict[int, Array] = {}
        for start, _, tile in objective.losses(points):
            least[start] = np.minimum(least.get(start, np.inf), tile.min(axis=3))
        for start, columns, tile in objective.losses(points):
            held.append((columns, tile.shape[3], np.packbits(tile == least[start][..., None])))
            if columns.stop == self._actions:
                shape = least[start].shape

                def unpacked(width: Any, bits: np.ndarray, shape: Any = shape) -> np.ndarray:
                    return np.unpackbits(bits, count=np.prod(shape) * width).reshape(*shape, width)

                ways = sum(unpacked(width, bits).sum(axis=3) for _, width, bits in held)
                for shown, width, bits in held:
                    self._share(start, shown, unpacked(width, bits), np.asarray(ways))
                held = []
