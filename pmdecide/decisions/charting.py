"""The figure of a decision."""

import numpy as np
import pandas as pd

from pmdecide.decisions.actions import ACTION
from pmdecide.decisions.solving import Solved
from pmdecide.decisions.tabulating import (
    is_list,
    name_of,
    row_labels,
    score_key,
    score_name,
    summary,
    table,
)
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series

WIDTH = 1.96
"""Of a 95% interval, in standard errors."""

MOST_ROWS = 40
BARS = " (bars: Monte Carlo error)"


def chart(solved: Solved) -> Chart:
    found = solved.solution.table
    if is_list(solved):
        is_curve = found[ACTION].dtype.kind in "iuf" and found.sizes[ACTION] > MOST_ROWS
        return _curve(solved) if is_curve else _differences(solved)
    if "tried" in found and found["tried"].ndim == 1:
        return _curve(solved)
    return _units(solved)


def _around(name: str, value: np.ndarray, mcse: np.ndarray) -> Series:
    return Series(name, value, value - WIDTH * mcse, value + WIDTH * mcse)


def _differences(solved: Solved) -> Intervals:
    solution, baseline = solved.solution, solved.problem.baseline
    found = solution.table
    gain, mcse = -found["regret"].values, found["regret_mcse"].values
    reference, change = "the best", "Saving" if score_key(solved) == "expected_loss" else "Gain"
    if baseline is not None:
        reference = name_of(baseline)
        gain, mcse = found["gain"].values, found["gain_mcse"].values
    order = np.argsort(-gain, kind="stable")
    chosen = found[ACTION].values[found["tied"].values] if solution.tied else [solution.action]
    return Intervals(
        [name_of(label) for label in found[ACTION].values[order]],
        [_around("Gain", gain[order], mcse[order])],
        f"{change} in {score_name(solved)} over {reference}{BARS}",
        "Too close to call" if solution.tied else f"Choose {name_of(solution.action)}",
        marks=[Mark("Baseline" if baseline is not None else "", 0.0)],
        highlight=[name_of(label) for label in chosen],
        in_units=True,
    )


def _curve(solved: Solved) -> Curves:
    """The band is the error of the difference from the best, which is what decides."""
    solution, found = solved.solution, table(solved)
    x = found["tried" if "tried" in found else ACTION].values
    x, first = np.unique(x, return_index=True)
    y, mcse = (found[key].values[first] for key in (score_key(solved), "regret_mcse"))
    ends = (
        solution.as_good.values
        if solution.as_good is not None
        else [*solution.tied, solution.action]
    )
    low, high = min(ends), max(ends)
    shown = np.isfinite(y)
    if solution.as_good is not None:
        region = solved.problem.space.region  # type: ignore[union-attr]
        if not np.isfinite(region.upper - region.lower).all():
            # An open side is searched much farther than is worth seeing.
            reach = 12 * (high - low) if high - low > 1e-6 * abs(high) else max(abs(high), 1.0)
            shown &= (x >= low - reach) & (x <= high + reach)
    marks = [Mark("Chosen", float(solution.action))] + [Mark("As good", low, high)] * bool(
        high > low
    )
    if solved.problem.baseline is not None and not solution.kept_baseline:
        marks.append(Mark("Baseline", float(solved.problem.baseline)))
    x, y, mcse = x[shown], y[shown], mcse[shown]
    name = score_name(solved).capitalize()
    return Curves(
        [Curve(name, x, y, y - WIDTH * mcse, y + WIDTH * mcse)],
        "Action",
        name,
        "Too close to call" if solution.tied else f"Choose {solution.action:.4g}",
        x_marks=marks,
        in_units=True,
    )


def _units(solved: Solved) -> Intervals:
    solution, frame = solved.solution, summary(solved)
    labels = row_labels(frame)
    if not frame.index.names[0]:
        labels = [getattr(solved.problem.ready_made, "subject", "action")]
    tied = [label for label, is_tied in zip(labels, frame["tied"], strict=True) if is_tied]
    title, axis, in_units = "Chosen actions", "Action", False
    if "lower" in frame:
        middle = (frame["lower"] + frame["upper"]) / 2
        series, axis = [Series("Interval", middle, frame["lower"], frame["upper"])], "Interval"
    elif "prob_null" in frame:
        series, axis = _by_action(frame, "prob_null"), "Probability of the null hypothesis"
    elif "expected_rank" in frame:
        series = [_around("Expected rank", frame["expected_rank"], frame["expected_rank_mcse"])]
        series, axis = [Series("Rank", frame["action"]), *series], "Rank"
    elif "as_good_lower" in frame:
        series = [Series("Action", frame["action"], frame["as_good_lower"], frame["as_good_upper"])]
        axis = "Action, and the range that is as good"
    elif "action_mcse" in frame:
        series = [_around("Action", frame["action"], frame["action_mcse"])]
    elif frame["action"].dtype.kind in "iuf":
        series = [Series("Action", frame["action"])]
    else:
        series = _by_action(frame, score_key(solved), "mcse")
        axis, in_units = score_name(solved).capitalize(), True
    if tied:
        title += f" ({len(tied):,} tied)" if solution.units.dims else " (tied)"
    axis += BARS * (
        "lower" not in frame and "as_good_lower" not in frame and series[-1].lower is not None
    )
    return Intervals(
        labels, series, axis, title, highlight=tied * (len(tied) < len(labels)), in_units=in_units
    )


def _by_action(frame: pd.DataFrame, key: str, error_key: str = "") -> list[Series]:
    """A series for each action that is taken, so that colour shows the action."""
    names = frame["action"].map(name_of)
    return [
        _around(name, frame[key].where(names == name), frame[error_key or f"{key}_mcse"])
        for name in frame[key].groupby(names.to_numpy()).mean().sort_values(ascending=False).index
    ]
