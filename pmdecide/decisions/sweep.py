"""Decide again at each value of one parameter of the loss, and find where the decision flips."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.actions import ACTION
from pmdecide.decisions.criteria import cvar
from pmdecide.decisions.display import (
    WIDTH,
    is_list,
    name_of,
    numbers,
    score_key,
    score_name,
    table,
)
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.parameters import keywords
from pmdecide.decisions.problem import Problem
from pmdecide.decisions.solving import Solved, solve
from pmdecide.display.charts import Chart, Curve, Curves, Mark
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.display.progress import progress
from pmdecide.errors import InputError
from pmdecide.results import Result
from pmdecide.stats.mcse import average, error
from pmdecide.target import Array

MOST_CURVES = 300
MOST_FLIPS = 12


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sweep(Result):
    """The decision at each value of one parameter.

    Attributes
    ----------
    name
        The parameter, which is also the first dimension of everything here.
    action
        The chosen action at each value.
    flips
        For a list of actions, a row for each place where the best one changes: the ``value`` of
        the parameter there, its ``mcse``, and the actions ``before`` and ``after``.
    acceptability
        For a list of actions, the probability that each is the best, and otherwise None.
    decisions
        The action, its expected loss or utility, their errors, and whether it is tied.
    table
        For a list of actions, `Decision.table` at each value.
    """

    name: str
    action: xr.DataArray
    flips: pd.DataFrame
    acceptability: xr.DataArray | None
    decisions: xr.Dataset
    table: xr.Dataset
    score: tuple[str, str]

    def summary(self) -> pd.DataFrame:
        """A row for each value, and unit if there are several."""
        return self.decisions.to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        groups = {
            "decisions": self.decisions,
            "actions": self.table,
            "flips": self.flips.to_xarray(),
        }
        return {
            name: group for name, group in groups.items() if group and all(group.sizes.values())
        }

    def content(self) -> Content:
        flips: list[list[Cell]] = [
            [Estimate(f.value, f.mcse), name_of(f.before), name_of(f.after)]
            for f in self.flips.itertuples()
        ]
        return Content(
            title=f"Sweep over {self.name}",
            conclusion=self._conclusion(flips),
            tables=[Table([self.name, "From", "To"], flips, "Flips"), self._rows()],
            checks=self.checks,
        )

    def _conclusion(self, flips: list[list[Any]]) -> list[Cell]:
        values, action = self.action[self.name].values, self.action
        span = f"{self.name} from {values[0]:g} to {values[-1]:g}"
        ties = int(self.decisions["tied"].any(set(self.decisions["tied"].dims) - {self.name}).sum())
        close = [f" At {ties} of the {len(values)} values it is too close to call."] * bool(ties)
        if flips:
            words: list[Cell] = [f"{flips[0][1]} is best up to {self.name} = ", flips[0][0]]
            for last, flip in pairwise(flips[:3]):
                words += [f", then {last[2]} up to ", flip[0]]
            rest = f", then {flips[-1][2]}." if len(flips) <= 3 else ", and more flips follow."
            return [*words, rest, *close]
        moves = (action != action[0]).any(self.name)
        if not moves.any():
            same = (
                "The actions are the same" if moves.ndim else f"The action is {name_of(action[0])}"
            )
            return [f"{same} for {span}.", *close]
        if moves.ndim:
            return [f"For {span}, {int(moves.sum()):,} of {moves.size:,} actions change.", *close]
        ends = (f"{x:.4g}" if isinstance(x, float) else x for x in action.values[[0, -1]].tolist())
        return ["For {}, the action moves from {} to {}.".format(span, *ends), *close]

    def _rows(self) -> Table:
        found, (key, heading) = self.decisions, self.score
        if found["action"].ndim > 1:
            return Table([], [])
        rows = []
        for i in np.unique(np.linspace(0, found.sizes[self.name] - 1, 12).round().astype(int)):
            row = {
                name: v.values[i].item() if v.dtype != object else v.values[i]
                for name, v in found.variables.items()
            }
            action: Cell = name_of(row["action"])
            if "action_mcse" in row and isinstance(row["action"], float):
                action = Estimate(row["action"], row["action_mcse"])
            rows.append(
                [row[self.name], action, Estimate(row[key], row["mcse"], True), row["tied"]]
            )
        return Table(
            [self.name, "Action", heading.capitalize(), "Tied"],
            rows,
            "Decisions",
            found.sizes[self.name] - len(rows),
        )

    def chart(self) -> Chart:
        x = self.action[self.name].values
        marks = [
            Mark(f"{name_of(f.before)} to {name_of(f.after)}", f.value)
            for f in self.flips.itertuples()
        ]
        if self.acceptability is not None:
            y, mcse = self.acceptability, self.table["prob_best_mcse"]
            label, title = "Probability of being best", "Acceptability"
        elif self.action.dtype.kind in "iuf":
            y, mcse = self.action, self.decisions.get("action_mcse", 0 * self.action)
            label, title = "Action", "Chosen action"
        else:
            others = [dim for dim in self.action.dims if dim != self.name]
            kinds = np.unique(self.action.values.astype(str))
            y = xr.concat(
                [(self.action == kind).sum(others) for kind in kinds], pd.Index(kinds, name=ACTION)
            )
            mcse, label, title = 0 * y, "Units that take the action", "Chosen actions"
        others = [dim for dim in y.dims if dim != self.name]
        lines, errors = (
            a.transpose(*others, self.name).values.reshape(-1, len(x)) for a in (y, mcse)
        )
        names = (
            [
                ", ".join(map(name_of, row))
                for row in pd.MultiIndex.from_product([y.get_index(d) for d in others])
            ]
            if others
            else [label]
        )
        curves = [
            Curve(names[i], x, lines[i], lines[i] - WIDTH * errors[i], lines[i] + WIDTH * errors[i])
            for i in np.argsort(-lines.max(axis=1), kind="stable")[:MOST_CURVES]
        ]
        is_geometric = x[0] > 0 and len(x) > 2 and np.diff(x)[-1] > 20 * np.diff(x)[0]
        return Curves(curves, self.name, label, title, x_marks=marks, log_x=bool(is_geometric))


def sweep(
    solved: Solved, given: Mapping[str, Iterable[float]], seed: int | None, progressbar: bool
) -> Sweep:
    name, values = _read(given)
    at = _varied(solved.problem, name)
    with progress(f"Sweeping {name}", progressbar) as advance:
        results = []
        for i, value in enumerate(values):
            advance(f"{value:g}", i / len(values))
            results.append(solve(at(value), lambda *_: None))
        flips = _flips(at, values, results) if is_list(solved) else []
    index = pd.Index(values, name=name)
    decisions = xr.concat([numbers(result) for result in results], index)
    tables = (
        xr.concat([table(r) for r in results], index)
        if ACTION in solved.solution.table.dims
        else xr.Dataset()
    )
    failed = [check for r in results for check in r.solution.checks if not check.passed]
    return Sweep(
        name=name,
        action=decisions["action"],
        flips=pd.DataFrame(flips, columns=["value", "mcse", "before", "after"]),
        acceptability=tables.get("prob_best") if is_list(solved) else None,
        decisions=decisions,
        table=tables,
        score=(score_key(solved), score_name(solved)),
        checks=tuple(
            {check.name: check for check in [*results[0].solution.checks, *failed]}.values()
        ),
        random_seed=seed,
    )


def _read(given: Mapping[str, Iterable[float]]) -> tuple[str, list[float]]:
    if len(given) != 1:
        raise InputError("Give one parameter and its values, as in sweep(cost=[1, 2, 5]).")
    ((name, values),) = given.items()
    array = np.asarray(list(values) if isinstance(values, Iterable) else values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iuf" or np.isnan(array).any():
        raise InputError(f"The values of {name!r} must be a list of numbers, not {values!r}.")
    return name, np.unique(array).tolist()


def _varied(problem: Problem, name: str) -> Callable[[float], Problem]:
    def arguments(owner: Any) -> list[str]:
        return [field.name for field in fields(owner) if field.name not in ("var_name", "dim")]

    losses = problem.candidates
    ready = {key: arguments(f) for key, f in losses.items() if isinstance(f, Loss)}
    known = [*problem.parameters, *(k for f in losses.values() for k in keywords(f))]
    if name in known:
        return lambda value: problem.changed(parameters={**problem.parameters, name: value})
    if any(name in names for names in ready.values()):
        return lambda value: problem.changed(
            candidates={
                key: replace(f, **{name: value}) if name in ready.get(key, ()) else f  # type: ignore[type-var]
                for key, f in losses.items()
            }
        )
    if problem.criterion is not None and name == "level":
        return lambda value: problem.changed(criterion=cvar(value))
    known += [argument for names in ready.values() for argument in names]
    raise InputError(
        f"The {problem.noun} has no parameter {name!r}; it has {known or 'none'}. Give it a "
        f"keyword, as in def {problem.noun}(draws, action, {name}=1.0)."
    )


def _leader(solved: Solved) -> int:
    return int(solved.solution.table["regret"].values.argmin())


def _gap(solved: Solved, items: Any, before: int, after: int) -> Array:
    """The series of one item's score less another's."""
    if (goal := solved.goal) is None:
        both = np.stack([solved.judge.series(items[i]) for i in (before, after)], axis=-1)
    else:
        both = goal.series(np.array([[before], [after]]), goal.sample.batches(1))
    return both[..., 0, 1] - both[..., 0, 0]


def _flips(
    at: Callable[[float], Problem], values: list[float], results: list[Solved]
) -> list[tuple[Any, ...]]:
    """Where two values have different best actions, find the crossing. A third may lead there."""
    found: list[tuple[Any, ...]] = []
    spans = list(pairwise(zip(values, results, strict=True)))
    spans = [(low, high) for low, high in spans if _leader(low[1]) != _leader(high[1])]
    items = results[0].problem.space.items if results[0].goal else ["accept", "reject"]  # type: ignore[union-attr]
    for _ in range(40 * MOST_FLIPS):
        if not spans or len(found) == MOST_FLIPS:
            break
        (low, left), (high, right) = spans.pop(0)
        before, after = _leader(left), _leader(right)
        ends = [np.diff(r.solution.table["loss"].values[[before, after]])[0] for r in (left, right)]
        share = ends[0] / (ends[0] - ends[1]) if np.isfinite(ends).all() else 0.5
        value = float(low + np.clip(share, 0.02, 0.98) * (high - low))
        middle = solve(at(value), lambda *_: None)
        gap = _gap(middle, items, before, after)
        slope = (ends[1] - ends[0]) / (high - low)
        is_close = abs(average(gap)) <= max(0.02 * error(gap), 1e-9 * abs(ends[0] - ends[1]))
        is_narrow = high - low <= 1e-7 * max(abs(low), abs(high))
        if is_narrow or (is_close and np.isfinite(slope) and _leader(middle) in (before, after)):
            mcse = float(error(gap) / abs(slope)) if np.isfinite(slope) else 0.0
            found.append((value, mcse, items[before], items[after]))
            continue
        halves = [((low, left), (value, middle)), ((value, middle), (high, right))]
        spans[:0] = [(a, b) for a, b in halves if _leader(a[1]) != _leader(b[1])]
    return found
