"""Draw an `Intervals` chart: a row for each label."""

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from pmdecide.display.axes import (
    GREY,
    LITERAL,
    MAX_NAMED,
    MAX_VECTOR_POINTS,
    Entry,
    PlainNumbers,
    bounds,
    colour_of,
    draw_marks,
    floats,
    font_points,
    name_a_few,
    round_ticks,
    size_in_points,
)
from pmdecide.display.charts import Intervals
from pmdecide.display.labels import shorten

LABEL_WIDTH = 28
MAX_NAMED_ROWS = 40
_MARKERS = "osD^vPX"


def height(chart: Intervals) -> float:
    """The inches that a new figure needs."""
    rows = len(chart.labels) if len(chart.labels) <= MAX_NAMED_ROWS else MAX_NAMED_ROWS // 2
    stacked = min(len(chart.series), 3) if _is_stacked(chart) else 1
    return 1.8 + max(rows, 3) * _row_points() * (0.75 + 0.35 * stacked) / 72


def draw_intervals(chart: Intervals, ax: Axes) -> list[Entry]:
    """Rows run from the top. When there are too many to name, they are sorted by value."""
    count = len(chart.labels)
    room = max(2, int(size_in_points(ax)[1] / _row_points()))
    crowded = count > room
    order = _by_value(chart) if crowded else np.arange(count)
    labels = [str(chart.labels[i]) for i in order]
    highlighted = np.isin(labels, [str(label) for label in chart.highlight])
    scale = max(0.3, (room / count) ** 0.4) if crowded else 1.0

    entries = [_draw_series(chart, i, order, scale, ax) for i in range(len(chart.series))]
    if crowded and 0 < highlighted.sum() <= room:
        # The few rows that matter most keep markers of full size.
        for i, series in enumerate(chart.series[:MAX_NAMED]):
            place = floats(series.value)[order][highlighted], _rows(chart, i)[highlighted]
            ax.plot(*place, linestyle="none", marker=_MARKERS[i], color=colour_of(i), zorder=3)
    if chart.linked:
        values = np.array([floats(series.value)[order] for series in chart.series])
        _bars(ax, np.arange(count), values.min(axis=0), values.max(axis=0), GREY, scale)
    marks = draw_marks(ax, chart.marks, "x")
    _draw_intervals(chart, order, scale, ax)
    _name_rows(ax, labels, highlighted, room)
    ax.xaxis.set_major_formatter(PlainNumbers())
    ax.xaxis.set_major_locator(round_ticks(ax.xaxis))
    return (name_a_few(entries) if len(entries) > 1 else []) + marks


def _row_points() -> float:
    return 1.35 * font_points("ytick.labelsize")


def _by_value(chart: Intervals) -> NDArray[np.intp]:
    """A row's value is that of the first series that has one there."""
    table = np.array([floats(series.value) for series in chart.series])
    values = table[np.isnan(table).argmin(axis=0), np.arange(len(chart.labels))]
    return np.argsort(values if values[0] <= values[-1] else -values, kind="stable")


def _is_stacked(chart: Intervals) -> bool:
    """Unlinked series that meet in a row share its height, so that their intervals stay apart."""
    in_row = sum(~np.isnan(floats(series.value)) for series in chart.series)
    return not chart.linked and bool(np.any(in_row > 1))


def _rows(chart: Intervals, index: int) -> NDArray[np.floating]:
    count = len(chart.series)
    offset = (index - (count - 1) / 2) * 0.6 / count if _is_stacked(chart) else 0.0
    return np.arange(len(chart.labels)) + offset


def _draw_series(
    chart: Intervals, index: int, order: NDArray[np.intp], scale: float, ax: Axes
) -> Entry:
    series = chart.series[index]
    values, rows = floats(series.value)[order], _rows(chart, index)
    named = index < MAX_NAMED
    (points,) = ax.plot(
        values,
        rows,
        linestyle="none",
        marker=_MARKERS[index] if named else ".",
        markersize=mpl.rcParams["lines.markersize"] * scale,
        markeredgewidth=0,
        color=colour_of(index),
        zorder=3 if named else 1.5,
        rasterized=len(order) > MAX_VECTOR_POINTS,
    )
    for infinity, edge, arrow in [(-np.inf, 0.015, "<"), (np.inf, 0.985, ">")]:
        for row in rows[values == infinity]:
            ax.plot(edge, row, arrow, color=colour_of(index), transform=ax.get_yaxis_transform())
    for bound in bounds(series.value, series.lower, series.upper):
        ax.update_datalim(np.column_stack([bound[order], rows]))
    return points, series.name


def _draw_intervals(chart: Intervals, order: NDArray[np.intp], scale: float, ax: Axes) -> None:
    """Drawn once the axis is settled, so that an unbounded interval can run to its edge."""
    ax.autoscale_view()
    limits = ax.get_xlim()
    for index, series in enumerate(chart.series[: MAX_NAMED + 1]):
        if ends := bounds(series.value, series.lower, series.upper):
            lower, upper = (np.clip(bound[order], *limits) for bound in ends)
            _bars(ax, _rows(chart, index), lower, upper, colour_of(index), 1.6 * scale)
    ax.set_xlim(limits, auto=None)


def _bars(
    ax: Axes, rows: NDArray, lower: NDArray, upper: NDArray, colour: str, width: float
) -> None:
    ax.hlines(
        rows,
        lower,
        upper,
        color=colour,
        linewidth=width,
        alpha=0.7,
        rasterized=len(rows) > MAX_VECTOR_POINTS,
    )


def _name_rows(ax: Axes, labels: list[str], highlighted: NDArray[np.bool_], room: int) -> None:
    """Name every row if they fit. Otherwise name highlighted rows, then evenly spaced ones."""
    count = len(labels)
    named = list(range(count))
    if count > room:
        named, gap = [], count / room
        spaced = np.linspace(0, count - 1, max(2, int(room * 0.7))).round().astype(int)
        for row in [*np.flatnonzero(highlighted), *spaced]:
            if all(abs(row - other) >= gap for other in named):
                named.append(row)
        named.sort()
        ax.set_ylabel(f"{count:,} rows by value, {len(named)} named", **LITERAL)
    ax.set_yticks(named, shorten((labels[row] for row in named), LABEL_WIDTH), **LITERAL)
    ax.set_yticks([], minor=True)
    for row, text in zip(named, ax.get_yticklabels(), strict=True):
        if highlighted[row]:
            text.set_fontweight("bold")
            ax.axhspan(
                row - 0.5, row + 0.5, color=colour_of(0), alpha=0.12, linewidth=0, zorder=0.8
            )
    margin = max(0.6, 0.02 * count)
    ax.set_ylim(max(count, 1) - 1 + margin, -margin)
