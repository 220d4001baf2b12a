"""What an action leads to: the posterior distribution of its loss, its gain and any metrics.

`assess` says how well the draws pin down an expectation, which more draws improve. This says how
the outcome itself may turn out, which they do not. Gains are paired: both actions meet each draw.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.batches import spaced
from pmdecide.caching import cached_property
from pmdecide.decisions.assessment.scorer import as_ready_made_takes_it, distinct
from pmdecide.decisions.formulation.objective import Objective
from pmdecide.decisions.formulation.problem import bound
from pmdecide.decisions.inputs.actions import ACTION, Box, Choices, Space
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.losses.base import on_elements
from pmdecide.decisions.losses.selection import Test
from pmdecide.decisions.solving import Solved
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import InputError, LossError
from pmdecide.stats import location
from pmdecide.stats.comparison import ROUNDING
from pmdecide.stats.mcse import Batches, average, error, weighted
from pmdecide.target import Array

PROB = 0.95
"""Of every central interval of an outcome."""

KEPT_CELLS = 2**19
"""Draws x actions, or draws x units, to sort for intervals: a few hundredths of a second."""

FEWEST_KEPT = 40
"""As many as a figure names."""

CURVE_POINTS = 25
"""Enough for a smooth band, and a small share of the points that a search tries."""

FLATTERED = 2
"""In standard errors. A smaller gain by chance moves no interval or chance beyond its own error."""

CHOSEN, BASELINE = 0, 1
"""The first of the cases."""

PARTS = ("mcse", "lower", "upper")
"""They follow a quantity's name in the names of its further columns."""

TAKEN_NAMES = {
    *(*SAMPLE_DIMS, ACTION, "candidate", "weights", "utility", "loss", "gain", "prob_gain"),
    *("expected_utility", "expected_loss", "mcse", "regret", "tied", "prob_best"),
    *("feasible", "constraint", "level", "outcome", "shadow_price", "binding"),
}


def read_metrics(metrics: Any) -> dict[str, Callable[..., Any]]:
    metrics = {} if metrics is None else metrics
    if not all(map(callable, metrics.values())):
        raise InputError(
            "metrics must be a dict of functions of the draws and the action, as in "
            f'metrics={{"refunds": refunds}}, not {metrics!r}.'
        )
    derived = {f"{name}_{part}" for name in (*TAKEN_NAMES, *metrics) for part in PARTS}
    if taken := sorted((TAKEN_NAMES | derived) & set(metrics)):
        raise InputError(f"The result already has a column {taken[0]!r}. Rename that metric.")
    return {str(name): function for name, function in metrics.items()}


def ranked(solved: Solved) -> np.ndarray:
    """The positions of a list's actions from the best, with those that are infeasible last."""
    return np.lexsort([solved.solution.table[key].values for key in ("expected_loss", "regret")])


def summarise(values: Array, weights: Array | None) -> pd.DataFrame:
    """A row for each of the `values`, which are shaped (row, chain, draw).

    It has the `mean`, the interval from `lower` to `upper`, and the chances of lying `above` and
    `below` zero.
    """
    batches = Batches.of(values.shape[1], values.shape[2], len(values), weights)
    by_draw = np.moveaxis(values, 0, -1)
    level, above, below = (batches.series(v) for v in (by_draw, by_draw > 0, by_draw < 0))
    flat, shares = values.reshape(len(values), -1), None if weights is None else weights.ravel()
    with np.errstate(invalid="ignore"):
        lower, upper = (location.quantile(flat, shares, (1 + s * PROB) / 2) for s in (-1, 1))
        columns = {"mean": average(level), "mcse": error(level), "lower": lower, "upper": upper}
    columns |= {"above": average(above), "above_mcse": error(above), "below": average(below)}
    found = pd.DataFrame(columns)
    found.loc[(flat == flat[:, :1]).all(axis=1), ["mcse", "above_mcse"]] = 0.0
    found.loc[found["mean"].isna()] = np.nan
    return found


def paired(ours: Array, theirs: Array) -> Array:
    """Their difference, in which rounding and equal infinities count as none."""
    with np.errstate(invalid="ignore"):
        gaps = ours - theirs
        is_same = (ours == theirs) | (np.abs(gaps) < ROUNDING * np.abs(theirs))
    return np.where(is_same, 0.0, gaps)


@dataclass(frozen=True, eq=False)
class Cases:
    """Some whole actions. `positions` is shaped (case, unit), and holds rows of `points`."""

    space: Space
    points: np.ndarray
    positions: np.ndarray

    @classmethod
    def in_turn(cls, space: Space, points: np.ndarray) -> "Cases":
        """All units take the first point, then the second, and so on."""
        return cls(space, points, np.arange(len(points))[:, None])

    def blocks(self, objective: Objective) -> Iterator[tuple[slice, Array]]:
        """Consecutive draws, and their losses shaped (case, chain, draw, unit)."""
        for start, columns, tile in objective.losses(self.points):
            if not columns.start:
                block = np.empty((len(self.positions), *tile.shape[:3]))
            for own, positions in zip(block, self.positions, strict=True):
                for point in np.unique(positions):
                    if columns.start <= point < columns.stop:
                        np.copyto(own, tile[..., point - columns.start], where=positions == point)
            if columns.stop == len(self.points):
                yield slice(start, start + tile.shape[1]), block

    def losses(
        self,
        objective: Objective,
        units: np.ndarray,
        watch: Callable[[slice, Array], None] = lambda *_: None,
    ) -> tuple[Array, Array]:
        """The totals, shaped (case, chain, draw), and those of some `units` along a last axis."""
        totals = np.empty((len(self.positions), *objective.sample.shape))
        each = np.empty((*totals.shape, len(units)))
        for draws, block in self.blocks(objective):
            watch(draws, block)
            with np.errstate(invalid="ignore"):
                totals[:, :, draws], each[:, :, draws] = block.sum(axis=3), block[..., units]
        return totals, each


@dataclass(frozen=True, eq=False)
class Spread:
    """Tables from `summarise`: of a quantity, and of its change from the baseline, if any."""

    level: pd.DataFrame
    change: pd.DataFrame | None


@dataclass(frozen=True, eq=False)
class Summaries:
    """Losses and utilities have the user's sign, and their change is a gain.

    Attributes
    ----------
    candidates, metrics
        A row for each case: the chosen action, any baseline, and then the `compared` actions.
    compared
        Positions in a list, or values of one number.
    units
        For the chosen action. The rows are indexed by the units' positions, as they are shown.
    estimated
        Likewise, of the quantity that a ready-made loss estimates.
    unit_chances
        Of beating the baseline, for all the units.
    """

    candidates: Mapping[str, Spread]
    metrics: Mapping[str, Spread]
    compared: np.ndarray
    units: Spread | None
    estimated: pd.DataFrame | None
    unit_chances: Array | None

    @property
    def outcome(self) -> Spread:
        return _envelope(list(self.candidates.values()))

    def of_compared(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.iloc[len(table) - len(self.compared) :].set_axis(self.compared)


def _envelope(spreads: Sequence[Spread]) -> Spread:
    """Over candidate losses: the interval that holds all of theirs, and the least chance."""

    def joined(tables: list[pd.DataFrame]) -> pd.DataFrame:
        rows = pd.concat(tables).sort_values("above", kind="stable").groupby(level=0)
        widest = {"lower": rows["lower"].min(), "upper": rows["upper"].max()}
        return rows.first().assign(**widest, below=rows["below"].max()).loc[tables[0].index]

    if len(spreads) == 1:
        return spreads[0]
    changes = [spread.change for spread in spreads if spread.change is not None]
    return Spread(joined([s.level for s in spreads]), joined(changes) if changes else None)


@dataclass(frozen=True, eq=False)
class Consequences:
    """The outcomes of a solved problem, on its own draws, predictions and noise."""

    solved: Solved
    metrics: Mapping[str, Callable[..., Any]]

    @property
    def _has_baseline(self) -> bool:
        return self.solved.problem.baseline is not None

    @property
    def _room(self) -> int:
        sizes = self.solved.problem.stored.sizes
        return max(FEWEST_KEPT, KEPT_CELLS // (sizes["chain"] * sizes["draw"]))

    @cached_property
    def summaries(self) -> Summaries:
        compared = self._compared()
        cases, shown = self._cases(compared), self._shown_units()
        candidates, units, chances = {}, [], []
        for name, objective in self._objectives(cases).items():
            if len(shown) and self._has_baseline:
                chances.append(np.zeros(objective.units.size))
            totals, each = cases.losses(objective, shown, partial(self._count_gains, chances))
            candidates[name] = self._without_chance(self._spread(totals))
            if len(shown):
                units.append(self._unit_spread(np.moveaxis(each, -1, 1), shown))
        metrics = self._metric_spreads(cases)
        each_unit = _envelope(units) if units else None
        least = np.min(chances, axis=0) if chances else None
        return Summaries(candidates, metrics, compared, each_unit, self._estimated(shown), least)

    def _metric_spreads(self, cases: Cases) -> dict[str, Spread]:
        metrics = {}
        for name, values in self._measured(cases).items():
            change = paired(values, values[BASELINE]) if self._has_baseline else None
            metrics[name] = self._summarised(values, change)
            if np.isnan(metrics[name].level["mean"].iloc[CHOSEN]):
                raise LossError(
                    f"The metric {name!r} of the chosen action is NaN in "
                    f"{np.isnan(values[CHOSEN]).sum():,} of {values[CHOSEN].size:,} draws. Make "
                    "it defined there, as with .fillna(0)."
                )
        return metrics

    def metrics_of_choice(self) -> dict[str, float]:
        """Each metric's mean, with its `PARTS`."""
        found: dict[str, float] = {}
        for name, spread in self._metric_spreads(self._cases(np.zeros(0, int))).items():
            own = spread.level.iloc[CHOSEN]
            found |= {name: own["mean"]} | {f"{name}_{part}": own[part] for part in PARTS}
        return found

    def of_choice(self) -> Spread:
        """The first rows of the summaries' `outcome`, without the work on rivals and units."""
        cases, none = self._cases(np.zeros(0, int)), np.zeros(0, int)
        totals = (cases.losses(own, none)[0] for own in self._objectives(cases).values())
        return _envelope([self._without_chance(self._spread(own)) for own in totals])

    def totals(self) -> Array:
        """The losses behind the `summaries` of one candidate, shaped (case, chain, draw)."""
        cases = self._cases(self.summaries.compared)
        (objective,) = self._objectives(cases).values()
        return cases.losses(objective, np.zeros(0, int))[0]

    def _count_gains(self, chances: list[Array], draws: slice, losses: Array) -> None:
        """Add a block's share to the last of the `chances`, if there are any."""
        if chances:
            problem, gains = self.solved.problem, losses[CHOSEN] < losses[BASELINE]
            weights = None if problem.weights is None else problem.weights[:, draws]
            count = problem.stored.sizes["chain"] * problem.stored.sizes["draw"]
            chances[-1] += weighted(gains, weights).sum(axis=(0, 1)) / count

    def _estimated(self, shown: np.ndarray) -> pd.DataFrame | None:
        problem, loss = self.solved.problem, self.solved.problem.ready_made
        if loss is None or isinstance(loss, Test) or loss.part_dim:
            return None
        shown = shown if len(shown) else np.zeros(1, int)
        blocks = [
            on_elements(loss.values(block), block, problem.units)[..., shown]
            for _, block in problem.sample.blocks()
        ]
        values = np.moveaxis(np.hstack(blocks).astype(float), -1, 0)
        return summarise(values, problem.weights).set_axis(shown)

    def draws(self, action: Any, by_unit: bool) -> xr.Dataset:
        """Every draw's outcomes of an action, or of the chosen one."""
        problem = self.solved.problem
        units = problem.units if by_unit else Layout({})
        cases = self._cases(np.zeros(0, int)) if action is None else self._stated([action])
        samples = Layout.of(problem.stored, SAMPLE_DIMS)
        layout, found = Layout({**samples.indexes, **units.indexes}), []
        for objective in self._objectives(cases).values():
            totals, each = cases.losses(objective, np.arange(units.size * bool(units.dims)))
            losses = each if units.dims else totals
            own = {units.free_name(problem.noun): problem.sign * losses[CHOSEN] + 0.0}
            if self._has_baseline:
                own["gain"] = paired(losses[BASELINE], losses[CHOSEN])
            found.append(xr.Dataset({name: layout.array(v.ravel()) for name, v in own.items()}))
        outcomes = found[0]
        if len(found) > 1:
            outcomes = xr.concat(found, pd.Index(list(problem.candidates), name="candidate"))
        for name, values in self._measured(cases).items():
            outcomes[name] = samples.array(values[CHOSEN].ravel())
        if problem.weights is not None:
            outcomes.coords["weights"] = samples.array(problem.weights.flatten())
        return outcomes.transpose(*SAMPLE_DIMS, ...)

    def _compared(self) -> np.ndarray:
        """The actions that a table or a figure sets beside the chosen one."""
        solution = self.solved.solution
        table = solution.table
        if solution.units.dims:
            return np.zeros(0, int)
        if ACTION in table.dims:
            best = np.r_[ranked(self.solved)[: self._room], solution.point]
            if table[ACTION].dtype.kind not in "iuf":
                return np.unique(best)
            return np.union1d(best, spaced(np.argsort(table[ACTION].values), CURVE_POINTS))
        if "tried" not in table or table["tried"].ndim > 1:
            return np.zeros(0, int)
        box = self.solved.problem.space
        assert isinstance(box, Box)
        low, high = self._worth_seeing(box)
        points = np.r_[np.linspace(low, high, CURVE_POINTS), solution.action]
        return np.unique(box.region.clip(points[:, None]))

    def _worth_seeing(self, box: Box) -> tuple[float, float]:
        """An open side is searched much farther than that."""
        solution = self.solved.solution
        tried = solution.table["tried"].values[np.isfinite(solution.table["expected_loss"].values)]
        if np.isfinite(box.region.upper - box.region.lower).all() or solution.as_good is None:
            return tried.min(), tried.max()
        low, high = solution.as_good.values
        reach = 12 * (high - low) if high - low > 1e-6 * abs(high) else max(abs(high), 1.0)
        return max(low - reach, tried.min()), min(high + reach, tried.max())

    def _shown_units(self) -> np.ndarray:
        """In their order if there are few, and else those that gain the most."""
        solution = self.solved.solution
        order = np.arange(solution.units.size * bool(solution.units.dims))
        if len(order) > FEWEST_KEPT and "gain" in solution.table.data_vars:
            gains = solution.table["gain"].values.reshape(len(order), -1)[order, solution.point]
            order = np.argsort(-gains, kind="stable")
        return order[: self._room]

    def _cases(self, compared: np.ndarray) -> Cases:
        """The chosen action, any baseline and the `compared`, as the solver's goal takes them."""
        solved = self.solved
        if solved.goal is None:
            tests = solved.solution.table[ACTION].values[compared] if len(compared) else []
            return self._stated([solved.solution.action], tests)
        space, units = solved.goal.space, solved.problem.units
        if isinstance(space, Box):
            actions = [solved.solution.action, *[solved.problem.baseline] * self._has_baseline]
            rows = [space.layout.flat(action, "the action") for action in actions]
            return Cases.in_turn(space, np.vstack([*rows, *compared[:, None]]).astype(float))
        rows = [solved.solution.point]
        rows += [solved.scorer.baseline_positions(space)] if self._has_baseline else []
        wanted, positions = np.unique(np.vstack([*rows, *compared[:, None]]), return_inverse=True)
        return Cases(space, wanted[:, None], positions.reshape(-1, units.size))

    def _stated(self, first: list[Any], others: Any = ()) -> Cases:
        """Any actions, with the baseline after the `first`. They need not be in a list."""
        problem, goal = self.solved.problem, self.solved.goal
        actions = [*first, *[problem.baseline] * self._has_baseline, *others]
        if goal is None:
            whole = Choices([as_ready_made_takes_it(a, problem.units) for a in actions])
            return Cases.in_turn(whole, whole.points)
        if isinstance(box := goal.space, Box):
            baseline = [box.layout.flat(a, "the baseline") for a in actions[1:]]
            return Cases.in_turn(box, np.vstack([box.point(actions[0], "The action"), *baseline]))
        items: list[Any] = []
        positions = []
        for action in actions:
            own, places = distinct(action, problem.units)
            positions.append(len(items) + places)
            items += own
        return Cases(choices := Choices(items), choices.points, np.vstack(positions))

    def _objectives(self, cases: Cases) -> dict[str, Objective]:
        problem, goal = self.solved.problem, self.solved.goal
        if goal is not None and cases.space is goal.space:
            return dict(zip(problem.candidates, goal.parts, strict=True))
        return problem.changed(max_cells=np.inf).objectives(cases.space)

    def _measured(self, cases: Cases) -> dict[str, Array]:
        """Each metric's total, shaped (case, chain, draw)."""
        return {name: self._metric(name, metric, cases) for name, metric in self.metrics.items()}

    def _metric(self, name: str, metric: Callable[..., Any], cases: Cases) -> Array:
        """It is given actions as the loss is, or whole ones if it sums over the units itself."""
        problem, space, units = self.solved.problem, cases.space, self.solved.problem.units
        noun, none = f"metric {name!r}", np.zeros(0, int)
        bound(metric, problem.parameters, noun)  # The sum below would hide its arguments.
        actions = [space.one(point) for point in cases.points]
        if self.solved.goal is not None and isinstance(space, Choices):
            try:
                return cases.losses(problem.objective(metric, space, units, noun), none)[0]
            except LossError as refusal:
                if "which per= needs" not in str(refusal):
                    raise
            actions = [units.array(space.values[cases.points[row, 0]]) for row in cases.positions]
        whole = Choices(actions)
        objective = problem.objective(_summed(metric, units.dims), whole, Layout({}), noun)
        return Cases.in_turn(whole, whole.points).losses(objective, none)[0]

    def _summarised(self, level: Array, change: Array | None) -> Spread:
        weights = self.solved.problem.weights
        changes = None if change is None else summarise(change, weights)
        return Spread(summarise(level, weights), changes)

    def _spread(self, losses: Array) -> tuple[Array, Array | None]:
        gains = paired(losses[BASELINE], losses) if self._has_baseline else None
        return self.solved.problem.sign * losses + 0.0, gains

    def _unit_spread(self, losses: Array, shown: np.ndarray) -> Spread:
        levels, gains = self._spread(losses)
        found = self._summarised(levels[CHOSEN], None if gains is None else gains[CHOSEN])
        change = None if found.change is None else found.change.set_axis(shown)
        return Spread(found.level.set_axis(shown), change)

    def _without_chance(self, outcomes: tuple[Array, Array | None]) -> Spread:
        """Many units that each gain a little by chance would add up to a gain that looks sure."""
        problem, solution = self.solved.problem, self.solved.solution
        levels, gains = outcomes
        is_mean = problem.criterion is None and len(problem.candidates) == 1
        if solution.is_corrected and is_mean and solution.point.size > 1:
            total = replace(solution.total, value=problem.sign * solution.total.value)
            for values, judged in [(levels, total), (gains, solution.gain)]:
                if values is not None and judged is not None:
                    mean = summarise(values[[CHOSEN]], problem.weights)["mean"].item()
                    if abs(judged.value - mean) > FLATTERED * judged.mcse:
                        values[CHOSEN] += judged.value - mean
        return self._summarised(levels, gains)


def _summed(metric: Callable[..., Any], dims: Sequence[str]) -> Callable[..., Any]:
    @wraps(metric)
    def total(*arguments: Any, **keywords: Any) -> Any:
        values = metric(*arguments, **keywords)
        kept = [dim for dim in dims if dim in getattr(values, "dims", ())]
        return values.sum(kept, skipna=False) if kept else values

    return total
