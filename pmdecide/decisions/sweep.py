"""How a decision moves with one parameter of its loss."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.charting import WIDTH
from pmdecide.decisions.spaces import ACTION
from pmdecide.decisions.tabulating import name_of
from pmdecide.display.charts import Chart, Curve, Curves, Mark
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.results import Result

MOST_CURVES = 300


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
