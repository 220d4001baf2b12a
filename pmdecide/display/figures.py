"""Turn a chart into matplotlib artists, in the active style."""

import textwrap
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes

from pmdecide.display import intervals
from pmdecide.display.axes import LITERAL, Entry, font_points, size_in_points, with_units
from pmdecide.display.charts import Chart, Intervals
from pmdecide.display.curves import draw_curves
from pmdecide.display.labels import shorten

LEGEND_WIDTH = 44
_CHARACTER_WIDTH = 0.58
"""Of average text, as a share of the font size."""


def draw(chart: Chart, ax: Axes | None = None, units: str = "") -> Axes:
    """Draw on `ax`, or on a new pyplot figure, and return the axes."""
    if ax is not None:
        return draw_on(chart, ax, units, legend_below=False)
    import matplotlib.pyplot as plt

    size = figure_size(chart, *mpl.rcParams["figure.figsize"])
    return draw_on(chart, plt.subplots(figsize=size, layout="constrained")[1], units)


def figure_size(chart: Chart, width: float, height: float) -> tuple[float, float]:
    """The size in inches, which for a chart of rows depends on their number."""
    return width, intervals.height(chart) if isinstance(chart, Intervals) else height


def draw_on(chart: Chart, ax: Axes, units: str, legend_below: bool = True) -> Axes:
    """Only a figure whose layout is ours is sure to have room for a legend below the axes."""
    units = units if chart.in_units else ""
    width, height = size_in_points(ax)
    if isinstance(chart, Intervals):
        entries = intervals.draw_intervals(chart, ax)
        x_label = with_units(chart.value_label, units)
        longest = max((len(name.get_text()) for name in ax.get_yticklabels()), default=0)
        width = min(
            width, 1.2 * width - longest * _CHARACTER_WIDTH * font_points("ytick.labelsize")
        )
    else:
        entries = draw_curves(chart, ax)
        x_label = chart.x_label
        y_label = with_units(chart.y_label, units)
        ax.set_ylabel(_fit(y_label, height, "axes.labelsize"), **LITERAL)
    ax.set_xlabel(_fit(x_label, width, "axes.labelsize"), **LITERAL)
    if chart.title:
        ax.set_title(_fit(chart.title, width, "axes.titlesize"), **LITERAL)
    if entries := [entry for entry in entries if entry[1]]:
        _legend(ax, entries, width, legend_below)
    return ax


def _characters(points: float, size_setting: str) -> int:
    return max(12, int(points / (_CHARACTER_WIDTH * font_points(size_setting))))


def _fit(text: str, points: float, size_setting: str) -> str:
    """About two lines of the given length."""
    width = _characters(points, size_setting)
    return textwrap.fill(shorten([text], 2 * width)[0], width)


def _legend(ax: Axes, entries: list[Entry], width: float, below: bool) -> None:
    handles, names = zip(*entries, strict=True)
    labels = shorten(names, LEGEND_WIDTH)
    place: dict[str, Any] = _make_room_below(ax, labels, width) if below else {"loc": "best"}
    # Labels are set afterwards, since some versions drop those that begin with an underscore.
    legend = ax.legend(handles, ["label"] * len(labels), **place)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL)
    for line in legend.get_lines():
        line.set_markersize(mpl.rcParams["lines.markersize"])


def _make_room_below(ax: Any, labels: list[str], width: float) -> dict[str, Any]:
    """Lengthen the figure for a legend of several rows, and return the legend's options."""
    font = font_points("legend.fontsize")
    columns = max(1, _characters(1.15 * width, "legend.fontsize") // (max(map(len, labels)) + 7))
    extra_rows = (len(labels) - 1) // columns
    ax.figure.set_figheight(ax.figure.get_figheight() + extra_rows * 1.5 * font / 72)
    lines = 1 + ax.get_xlabel().count("\n")
    drop = 14 + font_points("xtick.labelsize") + 1.2 * lines * font_points("axes.labelsize")
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "borderaxespad": drop / font,
        "ncols": columns,
        "frameon": False,
    }
