"""The figures of an empirical-Bayes fit."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.special import ndtri

from pmdecide.display.charts import Curve, Curves, Intervals, Mark, Series
from pmdecide.empirical.wording import percent, row_label

if TYPE_CHECKING:
    from pmdecide.empirical.result import EmpiricalBayes


def estimates_chart(fit: "EmpiricalBayes") -> Intervals:
    table = fit.summary()
    series = Series("Estimate", table["estimate"], table["lower"], table["upper"])
    return Intervals(
        list(table.index),
        [series],
        "Value",
        f"Estimates and {percent(fit.level)} intervals",
    )


def shrinkage_chart(fit: "EmpiricalBayes", name: str) -> Intervals:
    table = fit.shrinkage(name)
    series = [
        Series(
            f"Shrunken, {percent(fit.level)} interval",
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
    labels = [row_label(label) for label in table.index]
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
        marks.append(Mark(f"{percent(fit.level)} interval", *ends))
    return Curves(
        [Curve("Profile", x, y)],
        x_label=name,
        y_label="Log marginal likelihood, less its maximum",
        title=f"Profile likelihood of {name}",
        x_marks=marks,
        y_marks=[Mark(f"{percent(fit.level)} cut-off", cut)],
        log_x=bool(x.min() > 0 and x.max() > 100 * row["lower"] > 0),
    )
