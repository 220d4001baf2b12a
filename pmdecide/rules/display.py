"""The printouts and figures of risks, dominance and minimax."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Content, Estimate, Sentence, Table
from pmdecide.rules.grid import Rows
from pmdecide.rules.risk_table import ROUNDING, RiskTable
from pmdecide.target import Array
from pmdecide.wording import listed

if TYPE_CHECKING:
    from pmdecide.rules.dominance import Dominance
    from pmdecide.rules.minimax import Minimax
    from pmdecide.rules.risk import BayesRisk, Risk

NOT_DOMINATED = "not dominated among these rules on this grid"
PRIOR = "Least favourable prior"
FEW_RULES = 6
"""Up to this many curves keep the order in which their rules were given."""


def risk_content(result: Risk) -> Content:
    table, single = result.table, len(result.table.grid) == 1
    worst = table.worst()
    rows: list[list[Cell]] = []
    for index in np.argsort([estimate.value for estimate in worst], kind="stable"):
        risks, errors = table.value[index], table.mcse[index]
        least = Estimate(risks.min(), errors[risks.argmin()], in_units=True)
        more: list[Cell] = [_worst_at(table, int(index)), least]
        rows.append([str(table.names[index]), worst[index], *([] if single else more)])
    columns = ["Rule", "Risk"] if single else ["Rule", "Worst risk", "Worst at", "Least risk"]
    return Content(
        title="Risk",
        conclusion=_risk_conclusion(table, worst),
        tables=[Table(columns, rows)],
        assumptions=[table.method],
        checks=result.checks,
        would_change=[
            "Parameter values off the grid. dominance() and minimax() compare whole curves."
        ][: not single],
    )


def _risk_conclusion(table: RiskTable, worst: list[Estimate]) -> Sentence:
    count = len(table.grid)
    leaders = table.leaders()
    least = min(worst, key=lambda estimate: estimate.value)
    what = "risk" if count == 1 else "worst risk"
    where = (
        f"Over {count:,} grid points"
        if count > 1
        else f"At {table.grid.describe(0) or 'the prior'}"
    )
    if len(table.names) == 1:
        return [f"{where}, the {what} of {listed(leaders)} is ", least, "."]
    verb = "has" if len(leaders) == 1 else "tie for"
    return [f"{where}, {listed(leaders)} {verb} the least {what}: ", least, "."]


def bayes_risk_content(result: BayesRisk) -> Content:
    table, first = result.table, result.table.index(result.best[0])
    risks, (excess, error) = table.worst(), table.pairs(first)
    rows = [
        [
            str(table.names[i]),
            risks[i],
            None if i == first else Estimate(excess[i, 0], error[i, 0], True),
        ]
        for i in np.argsort(table.value[:, 0], kind="stable")
    ]
    if len(rows) == 1:
        claim = "has a Bayes risk of"
    else:
        claim = f"{'has' if len(result.best) == 1 else 'tie for'} the least Bayes risk:"
    return Content(
        title="Bayes risk",
        conclusion=[f"{listed(result.best)} {claim} ", risks[first], "."],
        tables=[Table(["Rule", "Bayes risk", "Above the best"], rows)] if len(rows) > 1 else [],
        assumptions=[table.method],
        checks=result.checks,
        would_change=["Another prior. risk() shows each rule at each parameter value."],
    )


def dominance_content(result: Dominance) -> Content:
    beaten = list(result.dominated_by)
    others = [name for name in result.table.names if name not in beaten]
    sentences = [f"{listed([name])} is {result.verdict(name)}." for name in beaten[:3]]
    if len(beaten) > 3:
        sentences.append(f"So are {len(beaten) - 3} more.")
    sentences.append(f"{listed(others)} {'are' if len(others) > 1 else 'is'} {NOT_DOMINATED}.")
    rows = [[str(name), *_dominance_cells(result, name)] for name in (*others, *beaten)]
    columns = ["Rule", "Dominated by", "Gain up to", "Bayes for the prior"]
    return Content(
        title="Dominance",
        conclusion=" ".join(sentences),
        tables=[Table(columns, rows)],
        assumptions=[result.table.method],
        checks=result.checks,
        would_change=[
            "More rules, or parameter values off the grid: it can't prove admissibility."
        ],
    )


def _dominance_cells(result: Dominance, name: Any) -> list[Any]:
    if name not in result.dominated_by:
        prior = result.prior.get(name)
        words = "none" if prior is None else prior_words(prior.values.ravel(), result.table.grid)
        return [None, None, words]
    weights = result.dominated_by[name]
    against = [weights.get(other, 0.0) - (other == name) for other in result.table.names]
    excess, error = result.table.contrast(np.array(against))
    best = excess.argmin()
    gain = Estimate(-excess[best], error[best], in_units=True)
    return [mixture_words(weights), gain, None]


def minimax_content(result: Minimax) -> Content:
    what, grid = result.quantity, result.table.grid
    value = Estimate(result.value, result.mcse, in_units=True)
    if result.weights is None:
        opening = f"On this grid, the least worst {what} that any rule can have is "
    else:
        opening = (
            f"Among these rules and their mixtures, {_winners(result)} the least worst {what}: "
        )
    prior = prior_words(result.prior.values.ravel(), grid)
    bounds: list[list[Cell]] = [
        [f"Lower: the prior's Bayes {what}", _bound(result, result.lower_bound, np.floor)],
        [f"Upper: the rule's worst {what}", _bound(result, result.upper_bound, np.ceil)],
    ]
    tables = [Table(["Bound", "At 99% confidence" if result.mcse else "Value"], bounds)]
    if result.weights is not None:
        rows = zip(
            result.table.names[1:], result.weights.values, result.table.worst()[1:], strict=True
        )
        ranked = sorted(rows, key=lambda row: (-row[1], row[2].value))
        cells: list[list[Cell]] = [
            [str(name), round(float(weight), 3), worst] for name, weight, worst in ranked
        ]
        tables.append(Table(["Rule", "Weight", f"Worst {what} alone"], cells))
    return Content(
        title="Minimax regret" if result.regret else "Minimax",
        conclusion=[opening, value, f". The least favourable prior is {prior}."],
        tables=tables,
        assumptions=[result.table.method],
        checks=result.checks,
        would_change=result.would_change,
    )


def _bound(result: Minimax, value: float, outwards: Callable[[float], float]) -> Estimate:
    """A simulated bound keeps no digit that its error would change."""
    unit = 10.0 ** np.floor(np.log10(result.mcse)) if result.mcse else 0.0
    return Estimate(outwards(value / unit) * unit if unit else value, in_units=True)


def _winners(result: Minimax) -> str:
    assert result.weights is not None
    weights = dict(zip(result.table.names[1:], result.weights.values, strict=True))
    tied = [name for name in result.table.leaders() if weights.get(name, 1.0) < 1]
    choice = mixture_words(weights)
    return f"{choice} ties with {listed(tied)} for" if tied else f"{choice} has"


def minimax_chart(result: Minimax) -> Chart:
    weights: Any = [] if result.weights is None else result.weights.values
    return risk_chart(
        result.table,
        f"Minimax {result.quantity}",
        first=list(compress(result.table.names, [True, *weights])),
        dashed=result.table.names[1:],
        prior=result.prior.values.ravel(),
        level=Mark("Lower bound", result.lower_bound),
        quantity=result.quantity.capitalize(),
    )


def risk_chart(
    table: RiskTable,
    title: str,
    *,
    dashed: Collection[Any] = (),
    first: Collection[Any] = (),
    prior: Array | None = None,
    level: Mark | None = None,
    quantity: str = "Risk",
) -> Chart:
    """Curves along the grid's longest dimension, at the worst of any others.

    Only a few curves get a colour, so many are ranked: those in `first`, then by worst risk.
    """
    frame, ranked = table.grid.frame, np.arange(len(table.names))
    if len(ranked) > FEW_RULES:
        late = np.array([name not in first for name in table.names], float)
        ranked = np.lexsort([table.value.max(axis=1), late])
    marks, mcse = [level] if level else [], table.mcse
    if len(table.grid) == 1:
        names = [str(table.names[index]) for index in ranked]
        value, band = table.value[ranked, 0], 2 * mcse[ranked, 0]
        series = [Series(quantity, value, value - band, value + band)]
        return Intervals(names, series, quantity, title, marks, in_units=True)
    along = int(np.argmax(frame.shape))
    x, x_label = _axis(frame, frame.dims[along])
    order = np.argsort(x, kind="stable")
    cells = np.moveaxis(np.arange(len(table.grid)).reshape(frame.shape), along, 0)
    cells = cells.reshape(len(x), -1)[order]
    curves = []
    for index in ranked:
        name, risks, errors = table.names[index], table.value[index], mcse[index]
        worst = cells[np.arange(len(x)), risks[cells].argmax(axis=1)]
        y, band = risks[worst], 2 * errors[worst]
        low, high = (y - band, y + band) if band.any() else (None, None)
        style: Any = "dashed" if name in dashed else "line"
        curves.append(Curve(str(name), x[order], y, low, high, style))
    if prior is not None:
        mass = prior[cells].sum(axis=1)
        mass = np.where(mass > 1e-4 * mass.max(), mass, 0.0)
        curves.insert(1, Curve(PRIOR, x[order], mass, style="mass"))
    others = [str(dim) for dim, n in frame.sizes.items() if dim != frame.dims[along] and n > 1]
    y_label = f"{quantity} at the worst {', '.join(others)}" if others else quantity
    return Curves(curves, x_label, y_label, title, y_marks=marks, in_units=True)


def _worst_at(table: RiskTable, index: int) -> str:
    risks = table.value[index]
    is_flat = np.ptp(risks) <= ROUNDING * abs(risks).max()
    return "every point" if is_flat else table.grid.describe(int(risks.argmax()))


def _axis(frame: xr.DataArray, dim: Any) -> tuple[Any, str]:
    along = [name for name, coord in frame.coords.items() if coord.dims == (dim,)]
    for name in sorted(along, key=lambda name: name != dim):
        if frame[name].dtype.kind in "fiu":
            return frame[name].values, str(name)
    return np.arange(frame.sizes[dim]), f"{dim} (grid point)"


def mixture_words(weights: Mapping[Any, float]) -> str:
    ranked = sorted((name for name in weights if weights[name]), key=lambda name: -weights[name])
    if len(ranked) == 1:
        return listed(ranked)
    parts = [f"{100 * weights[name]:.3g}% {listed([name])}" for name in ranked]
    return f"a mixture of {listed(parts, 4, str)}"


def prior_words(prior: Array, grid: Rows) -> str:
    """Its few points, or else that it is spread."""
    ranked = np.argsort(-prior.round(6), kind="stable")
    count = int(np.searchsorted(np.cumsum(prior[ranked]), 0.995)) + 1
    if count > 3:
        return f"spread over {count} grid points"
    return "; ".join(f"{100 * prior[i]:.0f}% at {grid.describe(i)}" for i in sorted(ranked[:count]))
