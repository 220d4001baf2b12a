"""Any action's score, beside that of the chosen one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pmdecide.decisions.display import row_labels, score_name, score_sign
from pmdecide.decisions.printout import MOST_ROWS
from pmdecide.decisions.solving import Solved
from pmdecide.display.content import Cell, Content, Estimate, Rounded, Table
from pmdecide.target import Array
from pmdecide.wording import capitalised


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The score of one action. With ``per=``, each field has a value for each unit.

    Attributes
    ----------
    expected_loss, expected_utility, mcse
        As in `Decision`.
    regret, regret_mcse
        By how much it is worse than the chosen action, and the paired error of that.
    """

    expected_loss: Any
    expected_utility: Any
    mcse: Any
    regret: Any
    regret_mcse: Any
    _content: Content

    def __repr__(self) -> str:
        from pmdecide.display.text import render

        return render(self._content)

    def _repr_html_(self) -> str:
        from pmdecide.display.html import render

        return render(self._content)


def evaluation_of(solved: Solved, action: Any) -> Evaluation:
    loss, mcse, regret, error = found = solved.judge.evaluate(action, solved.solution)
    wrap = solved.solution.units.wrap
    return Evaluation(
        wrap(loss), wrap(-loss), wrap(mcse), wrap(regret), wrap(error), _content(solved, *found)
    )


def _content(solved: Solved, loss: Array, mcse: Array, regret: Array, error: Array) -> Content:
    units, name, scores = solved.solution.units, score_name(solved), score_sign(solved) * loss

    def summed(values: Array, errors: Array) -> Cell:
        # The units' errors don't tell that of their total, but they do for its digits.
        kind = Rounded if units.dims else Estimate
        return kind(float(values.sum()), float(np.linalg.norm(errors)), True)

    words: list[Cell] = [f"The {name} is ", summed(scores, mcse), " in total" * bool(units.dims)]
    if way := np.sign(regret.sum()):
        side = "worse" if way > 0 else "better"
        words += [", which is ", summed(way * regret, error), f" {side} than the chosen action's."]
    else:
        words.append(", as for the chosen action.")
    if not units.dims:
        return Content("Evaluation", words)
    worst = np.argsort(-regret, kind="stable")[:MOST_ROWS]
    labels = row_labels(units.array(loss).to_series().iloc[worst].to_frame())
    rows: list[list[Cell]] = [
        [label, Estimate(scores[i], mcse[i], True), Estimate(regret[i], error[i], True)]
        for label, i in zip(labels, worst, strict=True)
    ]
    columns = [", ".join(units.dims), capitalised(name), "Regret"]
    return Content("Evaluation", words, [Table(columns, rows, omitted=units.size - len(rows))])
