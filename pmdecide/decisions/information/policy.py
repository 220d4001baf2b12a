"""The Bayes action after a study or after each of its batches, and that rule in words."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import reduce
from math import prod
from operator import add
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from pmdecide.arguments import is_many
from pmdecide.batches import batches_of
from pmdecide.decisions.information.reading import Reading, pulled_in
from pmdecide.decisions.information.running import RunningStatistic
from pmdecide.decisions.information.studies import (
    Studies,
)
from pmdecide.decisions.inputs.actions import Box, Choices, Space
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.options import Options
from pmdecide.decisions.solving import Solved
from pmdecide.display import rounding
from pmdecide.errors import InputError
from pmdecide.stats.backward_induction import Look, Outlook
from pmdecide.stats.mcse import average, error, replicates
from pmdecide.stats.regression import Neighbours, Splines
from pmdecide.target import Array, Mask
from pmdecide.wording import ACTION_NAME, Phrase, plain

REPLICATES, REPLICATED_CELLS = 32, 2**17
"""Shifts of the expected losses that show the error of a threshold, and the losses shifted."""

MOST_STEPS = 4
"""More ranges than this make no sentence."""

MOST_WRONG = 0.03
"""The share of studies in which a threshold on a summary may choose otherwise than the policy."""

RAREST = 0.001
"""A range that fewer studies fall in is a wiggle of the regression's tail."""

ORDINALS = "the first", "the second value"

THRESHOLD_ERROR = 1 / 30
"""A threshold is written to this share of the result's spread, which is about its error."""


def action_at(space: Space, units: Layout, best: np.ndarray) -> Any:
    """The item of a list at each unit's position, in the form of `Decision.action`."""
    assert isinstance(space, Choices)
    return units.array(space.values[best]) if units.dims else space.one(best)


def named(space: Choices, position: int) -> str:
    label = space.label(np.array([position]))
    name = Phrase((ACTION_NAME, label))
    return "'" + name + "'" if isinstance(space.items[position], str) else name


@dataclass(frozen=True)
class Expected:
    """From statistics, the regrets shaped (study, unit, option): one fit, or one for each unit."""

    fits: tuple[Splines | Neighbours, ...]
    shape: tuple[int, int]

    def __call__(self, statistics: Array) -> Array:
        return np.hstack([fit(statistics) for fit in self.fits]).reshape(-1, *self.shape)


@dataclass(frozen=True, eq=False)
class StudyPolicy:
    """Acts on the regression that valued a study. `limits` has the range of its statistics."""

    options: Options
    reading: Reading
    expected: Expected
    limits: tuple[Array, Array]

    def __call__(self, result: Any) -> Any:
        groups = self.reading.groups(self.reading.parts(result, "The result"))
        regrets = self.regrets(pulled_in(np.hstack(list(groups.values())), *self.limits))
        goal, points = self.options.objective, self.options.points
        if not isinstance(goal.space, Box):
            return action_at(goal.space, goal.units, regrets[0].argmin(axis=-1))
        point = self.options.choice(regrets).mixed(points.T)[0]
        if goal.space.region.integer:  # Rounding the running total keeps the whole of it.
            point = np.diff(np.round(np.cumsum(point)), prepend=0)
        return goal.space.one(point)

    def regrets(self, statistics: Array) -> Array:
        return np.where(self.options.ruled_out, np.inf, self.expected(statistics))


@dataclass(frozen=True, eq=False)
class After:
    """What a study leads to. Only a list of actions has a chance of change, or a rule in words.

    Without a `policy`, the study says nothing and the action stays as it is `now`.
    """

    now: Any
    policy: StudyPolicy | None = None
    prob_change: float = np.nan
    prob_change_mcse: float = np.nan
    rule: str | None = None

    @classmethod
    def unchanged(cls, options: Options, solved: Solved) -> "After":
        chance = 0.0 if isinstance(options.objective.space, Choices) else np.nan
        return cls(solved.solution.action, None, chance, chance)

    def act(self, result: Any) -> Any:
        return self.now if self.policy is None else self.policy(result)


def after_study(
    options: Options,
    solved: Solved,
    studies: Studies,
    reading: Reading,
    statistics: Array,
    expected: Expected,
) -> After:
    """`statistics` has a row for each of the simulated studies."""
    limits = statistics.min(axis=0), statistics.max(axis=0)
    policy, goal = StudyPolicy(options, reading, expected, limits), options.objective
    light = replace(policy, options=replace(options))  # Without the table of losses.
    if not isinstance(goal.space, Choices):
        return After(solved.solution.action, light)
    now = np.ravel(solved.solution.point).astype(int)
    blocks = batches_of(len(statistics), prod(options.shape))
    chosen = np.vstack([policy.regrets(statistics[rows]).argmin(axis=-1) for rows in blocks])
    changes = (chosen != now).any(axis=1).reshape(studies.runs, *goal.sample.shape, 1).mean(axis=0)
    series = goal.sample.batches(1).series(changes)
    chance = float(np.clip(average(series)[0], 0, 1))
    # The threshold's own error has a part from the fit's level, and in a tail more from its slope.
    tail = special.ndtri(np.clip(chance, 1 / goal.sample.size, 1 - 1 / goal.sample.size))
    moved = _threshold_error(policy, statistics, now) * np.hypot(1, tail)
    mcse = np.linalg.norm([error(series)[0], moved, 1 / goal.sample.size])
    parts = [part.values for part in studies.parts]
    # The numbers that stand for texts are ours, so a threshold on them would tell the user nothing.
    has_words = not goal.units.dims and not studies.categories
    rule = _in_words(goal.space, parts, reading.pair, chosen[:, 0]) if has_words else None
    return After(solved.solution.action, light, chance, float(mcse), rule)


def _threshold_error(policy: StudyPolicy, statistics: Array, now: np.ndarray) -> float:
    """How the chance of a change moves as the fit does by the error of its mean residual."""
    options = policy.options
    size, weights = options.objective.sample.size, options.objective.sample.weights
    rows = np.arange(0, size, -(-options.cells // REPLICATED_CELLS))
    weights = np.ones(len(rows)) if weights is None else weights.ravel()[rows] + 1e-300
    fitted = policy.regrets(statistics[rows])
    with np.errstate(invalid="ignore"):
        luck = np.nan_to_num(replicates(options.series, REPLICATES) - average(options.series))
    columns = np.linspace(0, prod(options.shape) - 1, options.probes.shape[1]).round().astype(int)
    explained = policy.expected(statistics[rows]).reshape(len(rows), -1)[:, columns].var(axis=0)
    left = np.clip(1 - explained.sum() / (options.probes.var(axis=0).sum() or 1.0), 0, 1)
    chances = [
        np.average(((fitted + np.sqrt(left) * own).argmin(axis=-1) != now).any(axis=1), 0, weights)
        for own in luck
    ]
    return float(np.std(chances))


def _in_words(
    space: Choices, parts: list[Array], pair: tuple[Any, ...], chosen: np.ndarray
) -> str | None:
    """From simulated studies and their actions. None unless thresholds tell those."""
    subject, values = _one_number(parts, pair)
    if values is None:
        return None
    order = np.argsort(values, kind="stable")
    values, chosen = values[order], chosen[order]
    actions, counts = _steps(chosen)
    ranks = np.cumsum(counts)[:-1]
    wrong = np.mean(actions[np.searchsorted(values[ranks - 1], values)] != chosen)
    # Where one action is rare, always taking the other would seldom be wrong either.
    allowed = min(MOST_WRONG, (1 - counts.max() / len(values)) / 4)
    if not 1 < len(actions) <= MOST_STEPS or wrong > allowed:
        return None
    about = "about " * (sum(part[0].size for part in parts) > 1)
    steps = [
        ", else " * bool(i)
        + named(space, action)
        + f" if {'it' if i else subject} exceeds {about}"
        + _threshold(values, rank, allowed)
        for i, (action, rank) in enumerate(zip(actions[:0:-1], ranks[::-1], strict=True))
    ]
    return reduce(add, ["Choose ", *steps, ", and otherwise ", named(space, actions[0]), "."])


def _threshold(values: Array, rank: int, share: float) -> str:
    """What the sorted values from `rank` on exceed. Rounding passes at most this share of them."""
    last = values[rank - 1]
    if not (values % 1).any():
        return rounding.rounded(last)
    cut = (last + values[values > last].min(initial=values[-1])) / 2
    # Results may crowd near the threshold, as p-values do near 0, however wide their spread.
    reach = int(share * len(values))
    near = values.take(np.searchsorted(values, cut) + np.array([-1 - reach, reach]), mode="clip")
    low, high = np.quantile(values, special.ndtr([-1, 1]))
    return rounding.rounded(cut, min(THRESHOLD_ERROR * (high - low) / 2, *np.abs(near - cut)))


def _one_number(parts: list[Array], pair: tuple[Any, ...]) -> tuple[str, Array | None]:
    """What a person would read off the result, and its name."""
    values = np.hstack([part.reshape(len(part), -1) for part in parts])
    if values.shape[1] == 1:
        return "the result", values[:, 0]
    if values.shape[1] == 2:
        first, second = [f"the result for {plain(x)!r}" for x in pair] or ORDINALS
        return f"{second} minus {first}", values[:, 1] - values[:, 0]
    if len(parts) == 1 and values.size:
        return "the mean of the observations", values.mean(axis=1)
    return "", None


def _steps(chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The actions in the order in which sorted studies lead to them, and how many lead to each."""
    starts = np.flatnonzero(np.diff(chosen, prepend=-1))
    actions, counts = chosen[starts], np.diff(starts, append=len(chosen))
    # Where other statistics blur the edges, each action has one range.
    if len(actions) > MOST_STEPS or (counts[1:-1] < RAREST * len(chosen)).any():
        actions, counts = np.unique(chosen, return_counts=True)
        order = np.argsort([np.median(np.flatnonzero(chosen == action)) for action in actions])
        actions, counts = actions[order], counts[order]
    if len(actions) > 2 and counts[0] < RAREST * len(chosen):
        actions, counts = actions[1:], np.r_[counts[:2].sum(), counts[2:]]
    if len(actions) > 2 and counts[-1] < RAREST * len(chosen):
        actions, counts = actions[:-1], np.r_[counts[:-2], counts[-2:].sum()]
    return actions, counts


class Continue(Enum):
    """The type of `CONTINUE`, which a policy returns to ask for the next batch."""

    CONTINUE = "continue"

    def __repr__(self) -> str:
        return "CONTINUE"

    __str__ = __repr__


CONTINUE = Continue.CONTINUE


@dataclass(frozen=True, eq=False)
class StoppingPolicy:
    """``policy(results)`` is the action to take after these batches, or `CONTINUE`.

    `results` lists each batch's own result, in the form that the experiment gives for one draw.
    """

    statistic: RunningStatistic
    looks: Sequence[Look]
    limits: Sequence[tuple[Array, Array]]
    space: Choices
    units: Layout
    first: Any

    def __call__(self, results: Iterable[Any]) -> Any:
        if not (results := self._listed(results)):
            return self.first
        look, state = self._at(results)
        outlook = look.outlook(state)
        if look.goes_on(state, outlook)[0]:
            return CONTINUE
        return action_at(self.space, self.units, outlook.best[0])

    def lead(self, results: Iterable[Any]) -> float:
        """Where these batches put the study on the figure of the boundaries."""
        if not (results := self._listed(results)):
            raise InputError("results is empty. Pass the result of at least one batch.")
        look, state = self._at(results)
        return float(lead(look.outlook(state), look.ruled_out)[0])

    def _listed(self, results: Any) -> list[Any]:
        if isinstance(results, pd.DataFrame | xr.DataArray) and results.ndim:
            results = self.statistic.batches[0].reading.each_study(results)
        if isinstance(results, Mapping) or not is_many(results):
            raise InputError(
                "results must be a list with the result of each batch so far, such as [first]."
            )
        if len(results := list(results)) > len(self.looks):
            raise InputError(
                f"There are {len(results):,} results, but the plan ends after {len(self.looks):,} "
                "batches. Pass one for each batch, or fit the model again and make a new plan."
            )
        return results

    def _at(self, results: list[Any]) -> tuple[Look, Array]:
        t = len(results) - 1
        return self.looks[t], pulled_in(self.statistic.of(results), *self.limits[t])

    def __repr__(self) -> str:
        return f"<stopping policy for up to {len(self.looks):,} batches>"


def is_pair(ruled_out: Mask) -> bool:
    return ruled_out.shape == (1, 2) and not ruled_out.any()


def lead(outlook: Outlook, ruled_out: Mask) -> Array:
    """The second of two actions over the first, or the best over the next in the closest unit."""
    if is_pair(ruled_out):
        return outlook.regrets[:, 0, 0] - outlook.regrets[:, 0, 1]
    ordered = np.sort(np.where(ruled_out, np.inf, outlook.regrets), axis=-1)
    return (ordered[..., 1] - ordered[..., 0]).min(axis=1)
