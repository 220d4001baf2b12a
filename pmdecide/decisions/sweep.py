"""Decide again at each value of one or two inputs, and find where the decision flips.

An input is a parameter of the loss, which gives a threshold or two-way sensitivity analysis, or a
bound, which gives a budget curve or an efficient frontier.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import pairwise, product
from math import prod
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.assessment.checks import LIGHT_TAILS
from pmdecide.decisions.assessment.feasibility import NO_DOUBT
from pmdecide.decisions.consequences import CHOSEN, Consequences
from pmdecide.decisions.display import sweep as sweep_display
from pmdecide.decisions.display.frames import (
    is_list,
    numbers,
    outcome_columns,
    score_key,
    score_name,
    table,
    total,
)
from pmdecide.decisions.formulation.problem import Problem, keywords
from pmdecide.decisions.inputs.actions import ACTION
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.solving import Solved, solve
from pmdecide.display.charts import Chart
from pmdecide.display.content import Check, Content, Methods
from pmdecide.display.progress import progress
from pmdecide.errors import InfeasibleError, InputError, LimitError, PmdecideError
from pmdecide.results import Result
from pmdecide.stats.mcse import average, error
from pmdecide.target import Array
from pmdecide.wording import listed

# Even the quickest decision takes some milliseconds, and each is kept.
MAX_DECISIONS = 10_000
# Along one line of the sweep, and the decisions that may be spent on locating each.
MOST_FLIPS, STEPS_OF_A_FLIP = 12, 40
# A flip is located to this share of its Monte Carlo error, or else of its value.
OF_ITS_ERROR, OF_ITS_VALUE = 0.02, 1e-7
# False position stalls at an end of its bracket unless it keeps this share away from both.
BRACKET_MARGIN = 0.02
FLIP_COLUMNS = ("value", "mcse", "before", "after")

Change = Callable[[Problem, float], Problem]
Values = float | Iterable[float]
Point = tuple[float, Solved]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sweep(Result):
    """The decision at each value of one input, or at each pair of values of two.

    Attributes
    ----------
    names
        The inputs, which are also the first dimensions of everything here. `name` is the first.
    action
        The chosen action at each value. It is NaN where no action is feasible.
    frontier
        Whether some action is ``feasible``, the expected loss or utility of the best in total, and
        its ``mcse``. The outcome's 95% interval runs from ``outcome_lower`` to ``outcome_upper``,
        and against a feasible baseline there are ``gain_lower``, ``gain_upper`` and ``prob_gain``.
        Each ``constraint`` has its ``shadow_price`` and whether it is ``binding``, and those of
        ``subject_to`` their ``level``. Each metric has its mean, its error and its interval.
    flips
        For a list of actions, a row for each place along the first input where the best one
        changes: the ``value`` there, its ``mcse``, the actions ``before`` and ``after``, and the
        value of any second input.
    acceptability
        For a list of actions, the probability that each is the best, and otherwise None.
    decisions
        The action, its expected loss or utility, their errors, and whether it is tied.
    table
        For a list of actions, `Decision.table` at each value.
    """

    names: tuple[str, ...]
    action: xr.DataArray
    frontier: xr.Dataset
    flips: pd.DataFrame
    acceptability: xr.DataArray | None
    decisions: xr.Dataset
    table: xr.Dataset
    score: tuple[str, str]
    bounds: tuple[str, ...] = field(metadata={"doc": "Those of `names` that are bounds."})
    infeasible: str = field(metadata={"doc": "Why the first value with no action has none."})
    solved: tuple[Solved | None, ...] = field(metadata={"doc": "Each solution, for follow-up."})

    @property
    def name(self) -> str:
        """The first input."""
        return self.names[0]

    def summary(self) -> pd.DataFrame:
        """A row for each value, and unit if there are several."""
        return self.decisions.to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        groups = {"decisions": self.decisions, "actions": self.table}
        groups |= {"flips": self.flips.to_xarray(), "frontier": self.frontier}
        return {
            name: group for name, group in groups.items() if group and all(group.sizes.values())
        }

    def content(self) -> Content:
        return sweep_display.content(self)

    def plot(
        self, ax: Any = None, *, kind: Literal["action", "frontier"] | None = None, units: str = ""
    ) -> Any:
        """Draw what is chosen, or the best expected loss or utility, against the input.

        Parameters
        ----------
        ax
            The axes to draw on. By default, those of a new figure.
        kind
            By default the frontier if a bound is varied, and otherwise the actions.
        units
            The units of the loss or utility, such as ``"$"``, for the axis that shows it.

        Returns
        -------
        matplotlib.axes.Axes
        """
        from pmdecide.display.figures import draw

        return draw(self.chart(kind), ax, units)

    def chart(self, kind: str | None = None) -> Chart:
        if kind not in (None, "action", "frontier"):
            raise InputError(f"kind is {kind!r}. Pass 'action' or 'frontier'.")
        if kind == "frontier" or (kind is None and self.bounds):
            return sweep_display.frontier_chart(self)
        return sweep_display.action_chart(self)


def sweep(
    decided: Consequences, given: Mapping[str, Values], seed: int | None, progressbar: bool
) -> Sweep:
    solved, metrics = decided.solved, decided.metrics
    problem, grid = solved.problem, _read(given)
    changes = [_change(problem, name) for name in grid]
    bounds = tuple(name for name in grid if name in problem.bounds)
    _check_names(grid, solved)
    refusals: list[InfeasibleError] = []

    def at(*values: float) -> Solved | None:
        try:
            changed = problem
            for change, value in zip(changes, values, strict=True):
                changed = change(changed, value)
            return solve(changed, lambda *_: None)
        except InfeasibleError as refusal:
            if not (bounds or problem.subject_to):
                raise
            refusals.append(refusal)
            return None
        except PmdecideError as refusal:
            case = " and ".join(f"{name} = {x:g}" for name, x in zip(grid, values, strict=True))
            raise type(refusal)(f"At {case}: {refusal}") from refusal

    cases, results = list(product(*grid.values())), []
    with progress(f"Sweeping {' and '.join(grid)}", progressbar) as advance:
        for i, values in enumerate(cases):
            advance(", ".join(f"{value:g}" for value in values), i / len(cases))
            results.append(at(*values))
        if not (feasible := [result for result in results if result]):
            raise refusals[0]
        flips, notes = _all_flips(at, grid, results) if is_list(solved) else ([], [])
    decisions = _on_grid(numbers, results, grid)
    decisions["tied"] = decisions["tied"].fillna(False).astype(bool)
    tables = xr.Dataset()
    if ACTION in solved.solution.table.dims:
        tables = _on_grid(table, results, grid)
    frontier = _on_grid(partial(_totals, metrics), results, grid)
    for flag in {"feasible", "binding"} & set(frontier):
        frontier[flag] = frontier[flag].fillna(False).astype(bool)
    second = [name + "_" * (name in FLIP_COLUMNS) for name in list(grid)[1:]]
    heading = score_name(solved)
    if problem.criterion is not None and "level" in grid:
        heading = f"{problem.noun} by the criterion"  # Its own name would state one level.
    return Sweep(
        names=tuple(grid),
        action=decisions["action"],
        frontier=frontier,
        flips=pd.DataFrame(flips, columns=[*FLIP_COLUMNS, *second]),
        acceptability=tables.get("prob_best") if is_list(solved) else None,
        decisions=decisions,
        table=tables,
        score=(score_key(solved), heading),
        bounds=bounds,
        infeasible=str(refusals[0]) if len(feasible) < len(results) else "",
        solved=tuple(results),
        methods=Methods("The decision was made again at each value, on the same draws."),
        checks=worst_checks([*(result.solution.checks for result in feasible), notes]),
        random_seed=seed,
    )


def worst_checks(each: Iterable[Sequence[Check]]) -> tuple[Check, ...]:
    """Of each name, the first that failed, or else the first that has a reservation."""

    def concern(check: Check) -> tuple[bool, bool]:
        return not check.passed, check.detail not in (LIGHT_TAILS, NO_DOUBT)

    worst: dict[str, Check] = {}
    for checks in each:
        for check in checks:
            worst[check.name] = max(worst.get(check.name, check), check, key=concern)
    return tuple(worst.values())


def _on_grid(
    read: Callable[[Solved], xr.Dataset], results: Sequence[Solved | None], grid: Mapping[str, Any]
) -> xr.Dataset:
    """From one result for each case, the last input varying fastest. A missing one gives NaN."""
    if not grid:
        return read(next(filter(None, results)))
    (name, values), *others = grid.items()
    size = len(results) // len(values)
    lines = (results[start : start + size] for start in range(0, len(results), size))
    found = {
        value: _on_grid(read, line, dict(others))
        for value, line in zip(values, lines, strict=True)
        if any(line)
    }
    # A criterion's "level" may be swept beside a constraint's.
    each = [own.rename({name: f"{name}_"}) if name in own else own for own in found.values()]
    return xr.concat(each, pd.Index(list(found), name=name), join="outer").reindex({name: values})


def _totals(metrics: Mapping[str, Callable[..., Any]], solved: Solved) -> xr.Dataset:
    whole, prices = total(solved), solved.solution.prices
    scores = {"feasible": True, score_key(solved): whole.value, "mcse": whole.mcse}
    consequences = Consequences(solved, metrics)
    risk = outcome_columns(consequences.of_choice(), "outcome").iloc[CHOSEN]
    found = xr.Dataset(scores | risk.to_dict() | consequences.metrics_of_choice())
    columns = {"shadow_price": "value", "shadow_price_mcse": "mcse", "binding": "binding"}
    if solved.problem.subject_to:
        columns |= {"level": "level", "level_mcse": "level_mcse"}
    for column, name in columns.items() if prices else ():
        found[column] = "constraint", [getattr(price, name) for price in prices]
    return found.assign_coords(constraint=[price.name for price in prices]) if prices else found


def _read(given: Mapping[str, Values]) -> dict[str, list[float]]:
    if len(given) not in (1, 2):
        raise InputError("Give one or two inputs and their values, as in sweep(cost=[1, 2, 5]).")
    grid = {}
    for name, values in given.items():
        array = np.asarray(list(values) if isinstance(values, Iterable) else [values])
        is_list_of_numbers = array.ndim == 1 and array.size and array.dtype.kind in "iuf"
        if not is_list_of_numbers or np.isnan(array).any():
            raise InputError(f"The values of {name!r} must be a list of numbers, not {values!r}.")
        grid[name] = np.unique(array).tolist()
    if (count := prod(map(len, grid.values()))) > MAX_DECISIONS:
        raise LimitError(
            f"The sweep has {count:,} decisions, and the limit is {MAX_DECISIONS:,}. Use fewer "
            "values: flips are located between them all the same."
        )
    return grid


def _check_names(grid: Mapping[str, Any], solved: Solved) -> None:
    own = numbers(solved)
    if taken := sorted(set(grid) & {*own.variables, *own.dims, "constraint"}):
        raise InputError(
            f"{taken[0]!r} also names a dimension or a column of the result. Rename that "
            "parameter or constraint."
        )


def _change(problem: Problem, name: str) -> Change:
    losses = problem.candidates
    ready = {
        key: [each.name for each in fields(loss) if each.name not in ("var_name", "dim")]
        for key, loss in losses.items()
        if isinstance(loss, Loss)
    }
    functions = [*losses.values(), *(each.function for each in problem.subject_to.values())]
    known = [*problem.parameters, *(key for function in functions for key in keywords(function))]
    if name in problem.bounds:
        if name in known:
            raise InputError(f"{name!r} names both a parameter and a bound. Rename one of them.")
        return lambda old, value: old.with_bound(name, value)
    if name in known:
        return lambda old, value: old.changed(parameters={**old.parameters, name: value})
    if any(name in names for names in ready.values()):
        return lambda old, value: old.changed(
            candidates={
                key: replace(f, **{name: value}) if name in ready.get(key, ()) else f  # type: ignore[type-var]
                for key, f in old.candidates.items()
            }
        )
    if (criterion := problem.criterion) is not None and name == "level":
        return lambda old, value: old.changed(criterion=criterion.at(value))
    known += [argument for names in ready.values() for argument in names]
    known += problem.bounds + ["level"] * (problem.criterion is not None)
    raise InputError(
        f"The {problem.noun} has no parameter {name!r}, and no bound has that name. The decision "
        f"has {listed(dict.fromkeys(known), 12) or 'none'}. Give the {problem.noun} a keyword, as "
        f"in def {problem.noun}(draws, action, {name}=1.0)."
    )


def _all_flips(
    at: Callable[..., Solved | None], grid: Mapping[str, Any], results: Sequence[Solved | None]
) -> tuple[list[tuple[Any, ...]], list[Check]]:
    (name, values), *others = grid.items()
    found, notes = [], []
    lines = list(product(*(own for _, own in others)))
    for i, rest in enumerate(lines):
        points = [(x, r) for x, r in zip(values, results[i :: len(lines)], strict=True) if r]
        line, has_more = _flips(lambda value, rest=rest: at(value, *rest), name, points)  # type: ignore[misc]
        found += [(*flip, *rest) for flip in line]
        if has_more:
            detail = f"only the first {len(line)} were located; sweep a narrower range for the rest"
            notes.append(Check("Flips", True, detail))
    return found, notes


def _leader(solved: Solved) -> int:
    return int(solved.solution.table["regret"].values.argmin())


def _items(solved: Solved) -> Any:
    return solved.problem.space.items if solved.goal else ["accept", "reject"]  # type: ignore[union-attr]


def _gap(solved: Solved, before: int, after: int) -> Array:
    """The series of one item's score less another's."""
    if (goal := solved.goal) is None:
        both = np.stack([solved.scorer.series(_items(solved)[i]) for i in (before, after)], axis=-1)
    else:
        both = goal.series(np.array([[before], [after]]), goal.sample.batches(1))
    return both[..., 0, 1] - both[..., 0, 0]


def _flips(
    at: Callable[[float], Solved | None], name: str, points: list[Point]
) -> tuple[list[tuple[Any, ...]], bool]:
    """The crossings between values whose best actions differ, and whether any were left out.

    A third action may lead between the two.
    """
    found: list[tuple[Any, ...]] = []
    spans = [(a, b) for a, b in pairwise(points) if _leader(a[1]) != _leader(b[1])]
    for _ in range(STEPS_OF_A_FLIP * MOST_FLIPS):
        if not spans or len(found) == MOST_FLIPS:
            break
        start, end = spans.pop(0)
        (low, left), (high, right) = start, end
        before, after = _leader(left), _leader(right)
        ends = [
            np.diff(r.solution.table["expected_loss"].values[[before, after]])[0]
            for r in (left, right)
        ]
        # Where the two losses do not cross, a constraint has let one in or ruled one out.
        cross = np.isfinite(ends).all() and ends[0] >= 0 >= ends[1] and ends[0] != ends[1]
        share = (
            np.clip(ends[0] / (ends[0] - ends[1]), BRACKET_MARGIN, 1 - BRACKET_MARGIN)
            if cross
            else 0.5
        )
        value = float(low + share * (high - low))
        if (middle := at(value)) is None:
            continue
        is_narrow = high - low <= OF_ITS_VALUE * max(abs(low), abs(high))
        flip = None
        if cross:
            gap, slope = _gap(middle, before, after), (ends[0] - ends[1]) / (high - low)
            close = max(OF_ITS_ERROR * error(gap), OF_ITS_VALUE * (ends[0] - ends[1]) / 100)
            if is_narrow or (abs(average(gap)) <= close and _leader(middle) in (before, after)):
                flip = value, float(error(gap) / slope)
        else:
            flip = _admission(name, start, end, is_narrow)
        if flip:
            found.append((*flip, _items(left)[before], _items(left)[after]))
            continue
        halves = [(start, (value, middle)), ((value, middle), end)]
        spans[:0] = [(a, b) for a, b in halves if _leader(a[1]) != _leader(b[1])]
    return found, bool(spans)


def _admission(name: str, start: Point, end: Point, is_narrow: bool) -> tuple[float, float] | None:
    """Where the better of two leaders becomes feasible, and the error of that, once it is known."""
    (low, left), (high, right) = start, end
    first, last = left.solution.table, right.solution.table
    leaders = [_leader(left), _leader(right)]
    better = {ACTION: leaders[int(first["expected_loss"].values[leaders].argmin())]}
    bounds = [{p.name: p.bound for p in solved.solution.prices} for solved in (left, right)]
    crossings = []
    for row in bounds[0].keys() & bounds[1].keys():
        own = [each.isel(better).sel(constraint=row) for each in (first, last)]
        before, after = (
            float(x["level"]) - bound[row] for x, bound in zip(own, bounds, strict=True)
        )
        if before * after <= 0 and (slope := (after - before) / (high - low)):
            crossings.append((low - before / slope, float(own[0]["level_mcse"]) / abs(slope)))
    # A level does not move with its own bound, so the crossing of a single action is exact.
    changed = np.isinf(first["regret"].values) != np.isinf(last["regret"].values)
    is_exact = name in left.problem.subject_to and changed.sum() == len(crossings) == 1
    if is_exact or is_narrow:
        return crossings[0] if crossings else ((low + high) / 2, 0.0)
    return None
