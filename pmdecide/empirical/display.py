"""The words, tables and figures of an empirical-Bayes fit."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pmdecide import wording
from pmdecide.display import rounding
from pmdecide.display.charts import Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Cell, Check, Content, Estimate, Sentence, Table
from pmdecide.display.layout import MAX_ROWS

if TYPE_CHECKING:
    from pmdecide.empirical.fit import EmpiricalBayes

# The estimates that a sentence can hold.
MAX_IN_HEADLINE = 4


def describe(fit: "EmpiricalBayes") -> Content:
    tables = [_estimates_table(fit), *([_shrinkage_table(fit)] if fit.effects else [])]
    return Content(
        title="Empirical Bayes",
        conclusion=_conclusion(fit),
        tables=tables,
        assumptions=[fit.method, *fit.assumptions],
        checks=(*fit.checks, *_missing_ends(fit)),
        would_change=_would_change(fit),
    )


def _missing_ends(fit: "EmpiricalBayes") -> list[Check]:
    table = fit.summary()
    is_lost = (table["interval"] == "profile") & table[["lower", "upper"]].isna().any(axis=1)
    if not is_lost.any():
        return []
    detail = (
        f"the likelihood can't be computed as far as an end for "
        f"{wording.listed(table.index[is_lost], show=str)}. Try a lower level"
    )
    return [Check("Intervals", False, detail)]


def _conclusion(fit: "EmpiricalBayes") -> Sentence:
    named = _headline_rows(fit.summary()).dropna(subset="estimate")
    shown = (
        named if len(named) <= MAX_IN_HEADLINE else named[named["at_boundary"]][:MAX_IN_HEADLINE]
    )
    parts = [
        f"{name} = {_to_scale(row['estimate'], row['standard_error'])}"
        + " (on its boundary)" * row["at_boundary"]
        for name, row in shown.iterrows()
    ]
    where = (
        ", ".join(parts)
        if len(shown) == len(named)
        else f"the {len(named)} values below" + (", with " if parts else "") + ", ".join(parts)
    )
    return [f"The marginal likelihood is highest at {where}. Its log there is ", _maximum(fit), "."]


def _headline_rows(table: pd.DataFrame) -> pd.DataFrame:
    """The named variables, with a Cholesky factor told by its sds and correlations."""
    variables = table.index.str.partition("[").get_level_values(0)
    factors = [name for name in variables[~table["derived"]] if f"{name}_stds" in variables]
    parts = variables.isin([f"{name}_{part}" for name in factors for part in ("stds", "corr")])
    return table[~table["derived"] & ~variables.isin(factors) | parts]


def _maximum(fit: "EmpiricalBayes") -> Cell:
    """A likelihood ratio test takes a difference of two, so decimals count however large it is."""
    value, mcse = fit.log_marginal_likelihood, fit.log_marginal_likelihood_mcse
    return Estimate(value, mcse) if rounding.estimate(value, mcse)[1] else f"{value:,.4f}"


def _estimates_table(fit: "EmpiricalBayes") -> Table:
    rows: list[list[Cell]] = []
    for name, row in fit.summary().iterrows():
        error = row["standard_error"]
        scale = min(abs(x - row["estimate"]) or np.inf for x in (row["lower"], row["upper"])) / 2
        interval = _interval(row["lower"], row["upper"], scale)
        kind = "" if row["interval"] == "profile" or not interval else " (Wald)"
        spread = "boundary" if row["at_boundary"] else _to_scale(error, error)
        cells: list[Cell] = [Estimate(row["estimate"], row["mcse"]), spread]
        rows.append(
            [str(name), *(["any", ""] if np.isnan(row["estimate"]) else cells), interval + kind]
        )
    return Table(
        ["", "Estimate", "Standard error", f"{_percent(fit.level)} profile interval"], rows
    )


def _shrinkage_table(fit: "EmpiricalBayes") -> Table:
    name = next(iter(fit.effects))
    table = fit.shrinkage(name)
    title = f"Shrinkage of {name}"
    if len(table) > MAX_ROWS:
        moved = ((table["raw"] - table["shrunken"]).abs() / table["sd"]).replace(np.inf, np.nan)
        table = table.iloc[np.argsort(-moved.fillna(-1).round(1).to_numpy(), kind="stable")]
        title += ", the greatest first, to a tenth of an sd" * bool(moved.notna().any())
    columns = [
        c for c in ("raw", "shrunken", "hierarchical") if c in table and table[c].notna().any()
    ]
    rows: list[list[Cell]] = []
    place = columns.index("shrunken") + 1
    for label, row in table[:MAX_ROWS].iterrows():
        cells: list[Cell] = [_to_scale(row[column], row["sd"] * 3) for column in columns]
        cells[place:place] = [Estimate(row[end], row[f"{end}_mcse"]) for end in ("lower", "upper")]
        rows.append([_row_label(label), *cells])
    headings = [column.capitalize() for column in columns]
    headings[place:place] = [f"{end} {_percent(fit.level)}" for end in ("Lower", "Upper")]
    return Table(["", *headings], rows, title, len(table) - len(rows))


def _would_change(fit: "EmpiricalBayes") -> list[Sentence]:
    sentences: list[Sentence] = []
    if fit.effects:
        sentences.append(
            "The intervals above allow for the uncertainty of the estimates, and .idata does "
            "not. For a decision that depends on spread, use .idata_with_uncertainty."
        )
    if len(fit.other_maxima):
        rival = fit.other_maxima.iloc[0]
        gap = fit.log_marginal_likelihood - rival["log_marginal_likelihood"]
        values = ", ".join(
            f"{n} = {x:.3g}" for n, x in list(rival.items())[1 : MAX_IN_HEADLINE + 1]
        )
        height = "just as high" if gap < 0.01 else f"lower by {gap:.2g}"
        sentences.append(f"There is another maximum, {height}, at {values}.")
    return sentences


def estimates_chart(fit: "EmpiricalBayes") -> Intervals:
    table = fit.summary()
    series = Series("Estimate", table["estimate"], table["lower"], table["upper"])
    return Intervals(
        list(table.index),
        [series],
        "Value",
        f"Estimates and {_percent(fit.level)} intervals",
    )


def shrinkage_chart(fit: "EmpiricalBayes", name: str) -> Intervals:
    table = fit.shrinkage(name)
    series = [
        Series(
            f"Shrunken, {_percent(fit.level)} interval",
            table["shrunken"],
            table["lower"],
            table["upper"],
        )
    ]
    if table["raw"].notna().any():
        series.append(Series("Raw", table["raw"]))
    if "hierarchical" in table:
        ends = table["hierarchical_lower"], table["hierarchical_upper"]
        series.append(Series("Hierarchical", table["hierarchical"], *ends))
    labels = [_row_label(label) for label in table.index]
    return Intervals(
        labels, series, name, f"Shrinkage of {name}", linked="hierarchical" not in table
    )


def profile_chart(fit: "EmpiricalBayes", name: str) -> Curves:
    curve, row = fit.profiles[name], fit.summary().loc[name]
    fall = curve["log_marginal_likelihood"] - fit.log_marginal_likelihood
    cut = -(ndtri((1 + fit.level) / 2) ** 2) / 2
    # Where the curve levels off towards infinity, the axis stops.
    is_level = (fall - fall.iloc[-1]).abs()[::-1].cummax()[::-1] < 0.01
    shown = (fall > cut - 3) & ~(is_level & (row["upper"] == np.inf))
    x, y = curve["value"][shown], fall[shown]
    marks = [Mark("Estimate", row["estimate"])] if np.isfinite(row["estimate"]) else []
    if not np.isnan([row["lower"], row["upper"]]).any():
        ends = np.clip([row["lower"], row["upper"]], x.min(), x.max())
        marks.append(Mark(f"{_percent(fit.level)} interval", *ends))
    return Curves(
        [Curve("Profile", x, y)],
        x_label=name,
        y_label="Log marginal likelihood, less its maximum",
        title=f"Profile likelihood of {name}",
        x_marks=marks,
        y_marks=[Mark(f"{_percent(fit.level)} cut-off", cut)],
        log_x=bool(x.min() > 0 and x.max() > 100 * row["lower"] > 0),
    )


def _percent(level: float) -> str:
    return f"{100 * level:g}%"


def _row_label(label: Any) -> str:
    return ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _to_scale(value: float, scale: float) -> str:
    """To about a hundredth of a statistical error."""
    if not value or not np.isfinite([value, scale]).all():
        return rounding.exact(float(f"{value:.3g}"))
    return rounding.estimate(value, scale / 30)[0]


def _interval(lower: float, upper: float, scale: float) -> str:
    if np.isnan([lower, upper]).all():
        return ""
    return f"{_to_scale(lower, scale)} to {_to_scale(upper, scale)}"
