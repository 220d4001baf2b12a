"""Backward induction by regression on simulated paths: least-squares Monte Carlo.

Longstaff and Schwartz regress what going on turned out to pay. Here the payoff of stopping is
itself an expectation, so each look has two regressions: of the regrets on the running statistic,
and of the gain from going on. That gain is the regret that a later change of mind is expected to
save, which is zero on most paths and so has little noise. Its main inputs are knowledge gradients,
the gains if expected regrets moved normally, which leave little to find even among many actions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pmdecide.stats.regression import Splines, choose_splines
from pmdecide.target import Array, Mask

SEARCH_ROWS = 8000
"""The rows that choose a regression's terms, which is most of its work."""

SETTLED_SHARE = 1e-3
"""The paths that hold this share of the gains from a change of mind are left out of the fit."""

FEWEST_ROWS = 100
"""With fewer paths still open, a mean is as good as a regression."""

FAR = 8.0
"""Standard deviations past which a normal tail gains nothing."""


@dataclass(frozen=True)
class Outlook:
    """What is expected on each path. `regrets` is shaped (path, unit, action)."""

    regrets: Array
    best: np.ndarray
    next_cost: Array

    @property
    def least(self) -> Array:
        return self.of(self.best)

    def of(self, actions: np.ndarray) -> Array:
        return np.take_along_axis(self.regrets, actions[..., None], -1)[..., 0]


@dataclass(frozen=True)
class Look:
    """What to expect, and whether to go on, after some number of batches.

    Attributes
    ----------
    expected, cost_scale
        The regression of the regrets, and in its last column of the next cost over that scale.
    moves
        The standard deviation of the change in each difference between two actions, by the next
        look and by the last, shaped (2, unit, action, action). It is None at the last look.
    floor, settled
        Paths whose knowledge gradient is below the first are given the second as their gain.
    onward, limits
        The regression of the gain on the other paths, and the range of its inputs.
    """

    expected: Splines
    cost_scale: float
    ruled_out: Mask
    moves: Array | None = None
    floor: float = np.inf
    settled: float = -np.inf
    onward: Splines | None = None
    limits: tuple[Array, ...] = ()

    def outlook(self, states: Array) -> Outlook:
        fitted = self.expected(states)
        regrets = fitted[:, :-1].reshape(len(states), *self.ruled_out.shape)
        best = np.where(self.ruled_out, np.inf, regrets).argmin(axis=-1)
        return Outlook(regrets, best, self.cost_scale * fitted[:, -1])

    def goes_on(self, states: Array, outlook: Outlook) -> Mask:
        if self.moves is None:
            return np.zeros(len(states), bool)
        return self.gains(self.inputs(states, outlook)) > outlook.next_cost

    def inputs(self, states: Array, outlook: Outlook) -> Array:
        """Knowledge gradients, of which the first is over all rivals and all later batches."""
        assert self.moves is not None
        gaps = np.where(self.ruled_out, np.inf, outlook.regrets - outlook.least[..., None])
        spreads = self.moves[:, np.arange(len(self.ruled_out)), outlook.best]
        z = gaps / spreads.clip(min=gaps.clip(1e-300, 1e300) / FAR)
        z = z.clip(max=FAR)
        soon, ever = spreads * (np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) - z * special.ndtr(-z))
        columns = [ever.sum(axis=(1, 2)), soon.sum(axis=(1, 2))]
        if gaps.shape[2] > 2:
            columns.append(ever.max(axis=2).sum(axis=1))
        return np.column_stack([*columns, states])

    def gains(self, inputs: Array) -> Array:
        """From going on, before the cost of the next batch."""
        gains = np.full(len(inputs), self.settled)
        if self.onward is not None and (is_open := inputs[:, 0] >= self.floor).any():
            gains[is_open] = self.onward(inputs[is_open].clip(*self.limits))[:, 0]
        return gains


@dataclass(frozen=True)
class Paths:
    """Simulated studies. Each array has a row for each draw, and `states` has several runs of them.

    Attributes
    ----------
    states
        The running statistic after each batch, shaped (run * draw, input).
    regrets, costs
        Shaped (draw, unit, action), and (draw, batch).
    repeats
        From some runs of a state, how many of their rows tell as much as an independent one.
    """

    states: Sequence[Array]
    regrets: Array
    costs: Array
    weights: Array
    repeats: Callable[[list[Array]], float]


def backward_induction(
    paths: Paths, ruled_out: Mask, advance: Callable[[float], None]
) -> tuple[list[Look], float]:
    """The rule at each look, and what the regressions expect the first batch to lead to."""
    count, runs = len(paths.states), len(paths.states[0]) // len(paths.regrets)
    weights = np.tile(paths.weights / paths.weights.mean(), runs)
    looks = [_expectations(paths, count - 1, ruled_out, weights)]
    last = after = looks[0].outlook(paths.states[-1])
    # On each path: the outlook where the plan stops, and what it spends from here to there.
    end, spent = last, np.zeros(len(weights))
    for t in reversed(range(count - 1)):
        advance(1 - (t + 1) / count)
        look = _expectations(paths, t, ruled_out, weights)
        now = look.outlook(paths.states[t])
        moves = np.stack(
            [_spreads(later.regrets - now.regrets, weights) for later in (after, last)]
        )
        look = replace(look, moves=moves)
        inputs = look.inputs(paths.states[t], now)
        saved = (end.of(now.best) - end.least).sum(axis=1)
        look = _with_gains(look, inputs, saved, spent, weights)
        on = look.gains(inputs) > now.next_cost
        regrets = np.where(on[:, None, None], end.regrets, now.regrets)
        end = Outlook(regrets, np.where(on[:, None], end.best, now.best), now.next_cost)
        spent, after = np.where(on, spent + now.next_cost, 0.0), now
        looks.append(look)
    first_cost = np.average(paths.costs[:, 0], weights=paths.weights)
    return looks[::-1], float(-np.mean(weights * (end.least.sum(axis=1) + spent)) - first_cost)


def _expectations(paths: Paths, t: int, ruled_out: Mask, weights: Array) -> Look:
    states, draws = paths.states[t], len(paths.regrets)
    regrets = paths.regrets.reshape(draws, -1)
    cost = paths.costs[:, min(t + 1, paths.costs.shape[1] - 1)]
    # A cost that varies is given the regrets' spread, so that it has a say in the terms.
    scale = float(cost.std() / (regrets.std() or 1.0)) if np.ptp(cost) else 1.0
    values = np.column_stack([regrets, cost / scale])
    runs = np.split(states, len(states) // draws)
    searched = runs[: max(1, SEARCH_ROWS // draws)]
    rows = np.arange(0, len(searched) * draws, max(1, draws // SEARCH_ROWS))
    terms = choose_splines(
        states[rows], values[rows % draws], weights[rows], paths.repeats(searched)
    )
    return Look(terms.fitted(states, np.tile(values, (len(runs), 1)), weights), scale, ruled_out)


def _spreads(changes: Array, weights: Array) -> Array:
    """Of each difference between two actions, from changes shaped (path, unit, action)."""
    changes = changes.transpose(1, 2, 0)
    products = (changes * weights) @ changes.mT / len(weights)
    squares = np.diagonal(products, axis1=1, axis2=2)
    return np.sqrt((squares[:, :, None] + squares[:, None] - 2 * products).clip(min=0))


def _with_gains(look: Look, inputs: Array, saved: Array, spent: Array, weights: Array) -> Look:
    """Late in a study most paths are settled, and would draw the fit away from the boundary."""
    gains, order = saved - spent, np.argsort(inputs[:, 0])
    held = np.cumsum((weights * saved)[order])
    floor = inputs[order[np.searchsorted(held, SETTLED_SHARE * held[-1])], 0]
    is_open = (inputs[:, 0] >= floor) & (weights > 0)
    if not held[-1] or is_open.sum() < FEWEST_ROWS:
        return replace(look, settled=float(np.mean(weights * gains)))
    others = weights * ~is_open
    settled = float(others @ gains / others.sum()) if others.any() else 0.0
    inputs, gains, weights = inputs[is_open], gains[is_open, None], weights[is_open]
    rows = slice(None, None, -(-len(gains) // SEARCH_ROWS))
    onward = choose_splines(inputs[rows], gains[rows], weights[rows], 1.0)
    return replace(
        look,
        floor=float(floor),
        settled=settled,
        onward=onward.fitted(inputs, gains, weights),
        limits=(inputs.min(axis=0), inputs.max(axis=0)),
    )
