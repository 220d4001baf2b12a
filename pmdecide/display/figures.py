"""Turn a chart into matplotlib artists, in the active style."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.ticker import Formatter, LogLocator, MaxNLocator, NullFormatter
from matplotlib.transforms import Transform, blended_transform_factory
from numpy.typing import ArrayLike, NDArray
from rich.cells import cell_len

from pmdecide.display import rounding
from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark
from pmdecide.display.labels import shorten
from pmdecide.display.layout import sentence
from pmdecide.display.style import PLAIN, Style
from pmdecide.errors import InputError

Entry = tuple[Artist | tuple[Artist, ...], str]
"""A line of the legend."""

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which `$` and `_` are characters, not TeX."""

GREY = "#888888"
MAX_NAMED = 7
"""The eighth colour of the default style is the grey of those left unnamed."""

MAX_VECTOR_POINTS = 2000
"""More points than this are rasterised, so that a vector file stays small."""

_DASHES = ("--", ":", "-.")
_STYLES: dict[str, dict[str, Any]] = {
    "cloud": {"ls": "none", "marker": ".", "ms": 4, "alpha": 0.3, "mew": 0, "zorder": 1.5},
    "centre": {"ls": "none", "marker": "o", "ms": 8, "mec": "black", "zorder": 3},
    "stressed": {"color": GREY, "lw": 6, "alpha": 0.45, "solid_capstyle": "butt", "zorder": 1.8},
}

MAX_WRITTEN_MASSES = 4
"""Point masses carry their values only while those few labels have room."""

# In characters and lines. A row's label is wrapped and cut to these, to leave room for the data.
LABEL_WIDTH, LABEL_LINES = 28, 4
MAX_NAMED_ROWS = 40
"""A figure grows with its rows up to this many. Beyond that, only some of them are named."""
_MARKERS = "osD^vPX"
LEGEND_WIDTH = 44
"""In characters. A longer entry is wrapped, so that the legend stays within the figure."""
_CHARACTER_WIDTH = 0.58
"""Of average text, as a share of the font size."""


class PlainNumbers(Formatter):
    """Ticks such as 250,000 and 0.01, with no offset or power of ten to look up elsewhere."""

    def __init__(self, abbreviate: bool = False) -> None:
        self.abbreviate = abbreviate

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.format_ticks([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        labels = [rounding.rounded(value, abbreviate=self.abbreviate) for value in values]
        if len(set(labels)) < len(labels):
            labels = [f"{value:,.15g}" for value in values]
        return [self.fix_minus(label) for label in labels]


def round_ticks(axis: Axis) -> MaxNLocator:
    """As many ticks as fit when their numbers are written in full."""
    digits = max(len(rounding.exact(float(f"{end:.2g}"))) for end in axis.get_view_interval())
    # Matplotlib's estimate of the room allows for labels of about five characters.
    room = axis.get_tick_space() * (min(1, 4 / digits) if axis.axis_name == "x" else 1)  # type: ignore[attr-defined]
    return MaxNLocator(int(np.clip(room, 2, 7)), steps=[1, 2, 5, 10])


def palette() -> list[Any]:
    """The colours of the active style."""
    return mpl.rcParams["axes.prop_cycle"].by_key().get("color", [mpl.rcParams["lines.color"]])


def colour_of(index: int) -> Any:
    """The colour of a series or a curve, which is grey if the legend does not name it."""
    return palette()[index % len(palette())] if index < MAX_NAMED else GREY


def name_a_few(entries: list[Entry]) -> list[Entry]:
    """Count the grey ones instead of naming them."""
    if len(entries) <= MAX_NAMED + 1:
        return entries
    return [*entries[:MAX_NAMED], (entries[MAX_NAMED][0], f"{len(entries) - MAX_NAMED:,} others")]


def font_points(setting: Any) -> float:
    """The size that the active style gives to a kind of text, such as "axes.labelsize"."""
    return FontProperties(size=mpl.rcParams[setting]).get_size_in_points()


def size_in_points(ax: Axes) -> tuple[float, float]:
    """The width and the height of the axes."""
    box = ax.get_window_extent()
    return box.width * 72 / ax.figure.dpi, box.height * 72 / ax.figure.dpi


def floats(values: ArrayLike) -> NDArray[np.float64]:
    """A flat array, whether a number, a list or a DataArray was given."""
    return np.asarray(values, dtype=float).ravel()


def bounds(
    value: ArrayLike, lower: ArrayLike | None, upper: ArrayLike | None
) -> list[NDArray[np.float64]]:
    """Both ends of an interval, or neither. A missing end is the value itself."""
    if lower is None and upper is None:
        return []
    ends = (value if end is None else end for end in (lower, upper))
    return [np.broadcast_to(floats(end), floats(value).shape) for end in ends]


def draw_marks(ax: Axes, marks: Sequence[Mark], axis: Literal["x", "y"]) -> list[Entry]:
    """Lines and bands across the axes. An unbounded band runs to the edge of the data.

    Marks of one name share their dashes, and one line of the legend. Bands of any name but the
    first are hatched.
    """
    line, band = (ax.axvline, ax.axvspan) if axis == "x" else (ax.axhline, ax.axhspan)
    limits = ax.get_xlim() if axis == "x" else ax.get_ylim()
    named: dict[str, Artist] = {}
    dashes: dict[str, str] = {}
    first_band = next((m.name for m in marks if m.until is not None and m.until != m.at), "")
    taken = len({line.get_linestyle() for line in ax.lines if line.get_gid() == "mark"})
    for mark in marks:
        artist: Artist
        if mark.until is not None and mark.until != mark.at:
            low, high = np.nan_to_num([mark.at, mark.until], neginf=limits[0], posinf=limits[1])
            artist = band(low, high, color=GREY, alpha=0.22, linewidth=0.8, zorder=0.9)
            if mark.name != first_band:
                artist.set(facecolor="none", hatch="///", alpha=0.5)
        elif np.isfinite(mark.at):
            style = dashes.setdefault(mark.name, _DASHES[(taken + len(dashes)) % len(_DASHES)])
            artist = line(mark.at, color=GREY, linestyle=style, linewidth=1.2, gid="mark")
        else:
            continue
        named.setdefault(mark.name, artist)
    return [(artist, name) for name, artist in named.items()]


def with_units(label: str, units: str) -> str:
    """An axis label that names its units, in the brackets that it ends with if it has any."""
    if not units:
        return label
    name, bracket, remark = label.rpartition(" (")
    if bracket and label.endswith(")"):
        return f"{name} ({units}; {remark}"
    return f"{label} ({units})"


def draw_curves(chart: Curves, ax: Axes) -> list[Entry]:
    """The first names get the style's colours. Any others are grey, and are counted."""
    handles: dict[str, list[Artist]] = {curve.name: [] for curve in chart.curves}
    rank = {name: index for index, name in enumerate(handles)}
    masses = [curve for curve in chart.curves if curve.style == "mass"]
    if chart.log_x and any(np.any(floats(curve.x) > 0) for curve in chart.curves):
        ax.set_xscale("log")
    if chart.log_y and any(np.any(floats(curve.y) > 0) for curve in chart.curves):
        ax.set_yscale("log")
    for curve in chart.curves:
        if curve.style != "mass":
            handles[curve.name] += _draw_curve(curve, rank[curve.name], ax)
    if masses:
        scale = _probability_axis(ax, masses) if len(masses) < len(chart.curves) else ax
        # Masses belong to `ax` whichever scale they use, so that its legend keeps clear of them.
        place = blended_transform_factory(ax.transData, scale.transData)
        # Tall masses go first, so that a shorter one at the same point stays visible.
        for curve in sorted(masses, key=lambda curve: -floats(curve.y).max(initial=0)):
            handles[curve.name] += _draw_mass(curve, colour_of(rank[curve.name]), ax, place)
        _write_masses(masses, scale)
    marks = draw_marks(ax, chart.x_marks, "x") + draw_marks(ax, chart.y_marks, "y")
    if masses and not chart.log_y and ax.dataLim.y0 >= 0:
        # Both axes start at zero. The headroom keeps a flat curve off the top edge.
        ax.set_ylim(0, 1.08 * ax.dataLim.y1 if 0 < ax.dataLim.y1 < np.inf else None)
    _format_ticks(ax.xaxis)
    _format_ticks(ax.yaxis)
    entries = name_a_few([(tuple(artists), name) for name, artists in handles.items()])
    return (entries if len(entries) > 1 or marks else []) + marks


def _draw_curve(curve: Curve, rank: int, ax: Axes) -> list[Artist]:
    x, y = floats(curve.x), floats(curve.y)
    shared: dict[str, Any] = {"color": colour_of(rank), "rasterized": x.size > MAX_VECTOR_POINTS}
    if curve.style == "band":
        lower, upper = bounds(y, curve.lower, curve.upper)
        return [ax.fill_between(x, lower, upper, alpha=0.2, linewidth=0, **shared)]
    if curve.style in _STYLES:
        return [*ax.plot(x, y, **shared | _STYLES[curve.style])]
    as_points = curve.style == "points" or x.size == 1
    artists: list[Artist] = [*ax.plot(x, y, **_line_style(curve, rank, as_points), **shared)]
    if curve.style == "filled":
        area = ax.fill_between(x, 0, y, alpha=0.2, linewidth=0, **shared)
        area.sticky_edges.y.append(0)
        artists.append(area)
    if rank < MAX_NAMED and (ends := bounds(y, curve.lower, curve.upper)):
        lower, upper = ends
        if as_points:
            ax.vlines(x, lower, upper, alpha=0.7, **shared)
        else:
            ax.fill_between(x, lower, upper, alpha=0.2, linewidth=0, **shared)
    return artists


def _line_style(curve: Curve, rank: int, as_points: bool) -> dict[str, Any]:
    style: dict[str, Any] = {"linestyle": "--" if curve.style == "dashed" else "-"}
    if as_points:
        size = 5 if floats(curve.x).size < 100 else 2
        style = {"linestyle": "none", "marker": "o", "markersize": size}
    elif len(palette()) <= rank < MAX_NAMED:
        style = {"linestyle": ":"}  # The style has run out of colours.
    return style if rank < MAX_NAMED else style | {"linewidth": 0.7, "alpha": 0.45, "zorder": 1.5}


def _probability_axis(ax: Axes, masses: list[Curve]) -> Axes:
    """A mass is a probability, not a density, so it can't share the curves' scale."""
    twin = ax.twinx()
    tallest = max(floats(curve.y).max(initial=0) for curve in masses)
    twin.set_ylim(0, 1.05 if tallest > 0.25 or not tallest else 2 * tallest)
    twin.set_ylabel("Probability mass", **LITERAL)
    twin.grid(False)
    twin.spines[:].set_visible(False)
    twin.spines["right"].set_visible(ax.spines["left"].get_visible())
    return twin


def _draw_mass(curve: Curve, colour: Any, ax: Axes, place: Transform) -> list[Artist]:
    x, y = floats(curve.x), floats(curve.y)
    x, y = x[y > 0], y[y > 0]
    shared: dict[str, Any] = {"color": colour, "transform": place, "zorder": 3}
    stems = np.column_stack([0 * y, y, np.nan * y]).ravel()
    ax.plot(x.repeat(3), stems, linestyle="-", linewidth=2.5, solid_capstyle="butt", **shared)
    return [*ax.plot(x, y, linestyle="none", marker="o", clip_on=False, **shared)]


def _write_masses(masses: list[Curve], ax: Axes) -> None:
    """A few masses carry their values, so that nobody reads them off the other axis."""
    points = [point for c in masses for point in zip(floats(c.x), floats(c.y), strict=True)]
    if len(points) <= MAX_WRITTEN_MASSES:
        for side, (x, y) in zip(cycle([1, -1]), points):
            ax.annotate(
                f"{y:.2g}" if y < 0.99 else rounding.exact(y),
                (x, y),
                xytext=(7 * side, 2),
                textcoords="offset points",
                horizontalalignment="left" if side > 0 else "right",
            )


def _format_ticks(axis: Axis) -> None:
    if axis.get_scale() == "log":
        low, high = axis.get_view_interval()
        if high < 300 * low:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_minor_formatter(NullFormatter())
    else:
        axis.set_major_locator(round_ticks(axis))
    axis.set_major_formatter(PlainNumbers())


def _wrapped(labels: Sequence[str], width: int, lines: int) -> list[str]:
    """Labels that take up to this many lines are whole. Longer ones lose their middle."""

    def filled(label: str) -> str:
        # Some scripts have characters of twice the width.
        columns = max(1, width * len(label) // max(cell_len(label), len(label), 1))
        return label if len(label) <= columns else textwrap.fill(label, columns)

    # Breaking between words leaves about a sixth of each line empty.
    return [*map(filled, shorten(labels, max(width, width * lines * 5 // 6)))]


def _lines_of_labels(chart: Intervals) -> int:
    if len(chart.labels) > MAX_NAMED_ROWS:
        return 1
    wrapped = _wrapped(chart.labels, LABEL_WIDTH, LABEL_LINES)
    return 1 + max((label.count("\n") for label in wrapped), default=0)


def _height_of_rows(chart: Intervals) -> float:
    """The inches that a new figure needs."""
    rows = len(chart.labels) if len(chart.labels) <= MAX_NAMED_ROWS else MAX_NAMED_ROWS // 2
    stacked = min(len(chart.series), 3) if _is_stacked(chart) else 1
    lines = max(0.75 + 0.35 * stacked, _lines_of_labels(chart), 1.5 * (chart.origin is not None))
    return 1.8 + 0.5 * bool(chart.remark) + max(rows, 3) * _row_points() * lines / 72


def draw_intervals(chart: Intervals, ax: Axes) -> list[Entry]:
    """Rows run from the top. When there are too many to name, they are sorted by value."""
    count = len(chart.labels)
    room = max(2, int(size_in_points(ax)[1] / _row_points()))
    crowded = count > room
    order = _by_value(chart) if crowded else np.arange(count)
    labels = [str(chart.labels[i]) for i in order]
    highlighted = np.isin(labels, [str(label) for label in chart.highlight])
    scale = max(0.3, (room / count) ** 0.4) if crowded else 1.0

    has_bars = chart.origin is not None and not crowded
    entries = [
        _draw_bars(chart, i, ax) if has_bars else _draw_series(chart, i, order, scale, ax)
        for i in range(len(chart.series))
    ]
    if crowded and 0 < highlighted.sum() <= room:
        # The few rows that matter most keep markers of full size.
        for i, series in enumerate(chart.series[:MAX_NAMED]):
            place = floats(series.value)[order][highlighted], _rows(chart, i)[highlighted]
            ax.plot(*place, linestyle="none", marker=_MARKERS[i], color=colour_of(i), zorder=3)
    if chart.linked and not has_bars:
        values = np.array([floats(series.value)[order] for series in chart.series])
        _bars(ax, np.arange(count), values.min(axis=0), values.max(axis=0), GREY, scale)
    marks = draw_marks(ax, chart.marks, "x")
    _draw_intervals(chart, order, scale, ax)
    _name_rows(ax, labels, highlighted, room)
    if chart.notes is not None and not crowded:
        _write_notes(ax, *chart.notes)
    ax.xaxis.set_major_formatter(PlainNumbers())
    ax.xaxis.set_major_locator(round_ticks(ax.xaxis))
    return (name_a_few(entries) if len(entries) > 1 else []) + marks


def _write_notes(ax: Axes, heading: str, notes: Sequence[str]) -> None:
    place: dict[str, Any] = {"xytext": (8, 0), "textcoords": "offset points", **LITERAL}
    place["fontsize"] = font_points("ytick.labelsize")
    ax.annotate(heading, (1, 1), xycoords="axes fraction", va="bottom", **place)
    for row, note in enumerate(notes):
        ax.annotate(note, (1, row), xycoords=ax.get_yaxis_transform(), va="center", **place)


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


def _draw_bars(chart: Intervals, index: int, ax: Axes) -> Entry:
    """Where bars share a row, the shorter lies on top and is thinner, so that both show."""
    lengths = np.array([floats(series.value) for series in chart.series]) - (chart.origin or 0.0)
    own, height = lengths[index], 0.6 / len(lengths) if _is_stacked(chart) else 0.6
    is_inside = (own * lengths > own**2).any(axis=0) & chart.linked
    for rows, thickness, layer in [(~is_inside, height, 2), (is_inside, height / 2, 2.5)]:
        place = _rows(chart, index)[rows], own[rows], thickness, chart.origin
        ax.barh(*place, color=colour_of(index), linewidth=0, zorder=layer)
    ax.use_sticky_edges = not chart.linked
    return Patch(color=colour_of(index), linewidth=0), chart.series[index].name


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
    lines = int(np.clip(room // max(count, 1), 1, LABEL_LINES))
    ax.set_yticks(named, _wrapped([labels[row] for row in named], LABEL_WIDTH, lines), **LITERAL)
    ax.set_yticks([], minor=True)
    for row, text in zip(named, ax.get_yticklabels(), strict=True):
        if highlighted[row]:
            text.set_fontweight("bold")
            ax.axhspan(
                row - 0.5, row + 0.5, color=colour_of(0), alpha=0.12, linewidth=0, zorder=0.8
            )
    margin = max(0.6, 0.02 * count)
    ax.set_ylim(max(count, 1) - 1 + margin, -margin)


def draw(chart: Chart, ax: Axes | None = None, units: str = "") -> Axes:
    """Draw on `ax`, or on a new pyplot figure, and return the axes."""
    if isinstance(ax, Axes):
        return draw_on(chart, ax, Style(units), legend_below=False)
    if ax is not None:
        raise InputError(
            f"The first argument of plot() is a {type(ax).__name__}. Pass one matplotlib Axes, "
            "and any option by its name, as in kind= or units=."
        )
    import matplotlib.pyplot as plt

    size = figure_size(chart, *mpl.rcParams["figure.figsize"])
    return draw_on(chart, plt.subplots(figsize=size, layout="constrained")[1], Style(units))


def figure_size(
    chart: Chart, width: float, height: float, style: Style = PLAIN
) -> tuple[float, float]:
    """The size in inches, which for a chart of rows depends on their number."""
    chart = _reworded(chart, style)
    return width, _height_of_rows(chart) if isinstance(chart, Intervals) else height


def _reworded(chart: Chart, style: Style) -> Chart:
    """With the author's names, and with units on the axes that have them."""

    def named(items: Sequence[Any]) -> list[Any]:
        return [replace(item, name=style.words(item.name)) for item in items]

    units, action_units = style.units * chart.in_units, style.action_units * chart.in_action_units
    if isinstance(chart, Curves):
        return replace(
            chart,
            title=style.words(chart.title),
            curves=named(chart.curves),
            x_label=with_units(
                style.words(chart.x_label), style.units * chart.x_in_units or action_units
            ),
            y_label=with_units(style.words(chart.y_label), units),
            x_marks=named(chart.x_marks),
            y_marks=named(chart.y_marks),
        )
    return replace(
        chart,
        title=style.words(chart.title),
        labels=[style.words(label) for label in chart.labels],
        highlight=[style.words(label) for label in chart.highlight],
        series=named(chart.series),
        value_label=with_units(style.words(chart.value_label), units or action_units),
        marks=named(chart.marks),
    )


def draw_on(chart: Chart, ax: Axes, style: Style, legend_below: bool = True) -> Axes:
    """Only a figure whose layout is ours is sure to have room for a legend below the axes."""
    remark = "".join(map(str, sentence(chart.remark, style)))
    chart = _reworded(chart, style)
    width, height = size_in_points(ax)
    outcomes: Axis
    if isinstance(chart, Intervals):
        entries = draw_intervals(chart, ax)
        x_label, outcomes = chart.value_label, ax.xaxis
        lines = (line for name in ax.get_yticklabels() for line in name.get_text().splitlines())
        longest = max(map(cell_len, lines), default=0)
        width = min(
            width, 1.2 * width - longest * _CHARACTER_WIDTH * font_points("ytick.labelsize")
        )
    else:
        entries = draw_curves(chart, ax)
        x_label, outcomes = chart.x_label, ax.yaxis
        ax.set_ylabel(_fit(chart.y_label, height, "axes.labelsize"), **LITERAL)
    if chart.in_units and style.abbreviate:
        outcomes.set_major_formatter(PlainNumbers(abbreviate=True))
    if chart.in_action_units and style.abbreviates_actions:
        ax.xaxis.set_major_formatter(PlainNumbers(abbreviate=True))
    ax.set_xlabel(_fit(x_label, width, "axes.labelsize"), **LITERAL)
    room = None
    if remark:
        remark = textwrap.fill(remark, _characters(1.1 * width, "legend.fontsize"))
        size = font_points("legend.fontsize")
        place: dict[str, Any] = {"xycoords": "axes fraction", "textcoords": "offset points"}
        ax.annotate(
            remark, (0.5, 1), (0, 5), ha="center", va="bottom", size=size, **place, **LITERAL
        )
        room = 12 + 1.25 * size * (1 + remark.count("\n"))
    if chart.title:
        ax.set_title(_fit(chart.title, width, "axes.titlesize"), pad=room, **LITERAL)
    if entries := [entry for entry in entries if entry[1]]:
        _legend(ax, entries, width, legend_below)
    return ax


def _characters(points: float, size_setting: str) -> int:
    return max(12, int(points / (_CHARACTER_WIDTH * font_points(size_setting))))


def _fit(text: str, points: float, size_setting: str) -> str:
    """About three lines of the given length."""
    width = _characters(points, size_setting)
    return textwrap.fill(shorten([text], 3 * width)[0], width)


def _legend(ax: Axes, entries: list[Entry], width: float, below: bool) -> None:
    handles, names = zip(*entries, strict=True)
    labels = _wrapped(names, LEGEND_WIDTH, LABEL_LINES - 1)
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
    rows = [line for label in labels for line in label.splitlines()]
    columns = max(1, _characters(1.15 * width, "legend.fontsize") // (max(map(cell_len, rows)) + 7))
    extra_rows = (len(labels) - 1) // columns + len(rows) - len(labels)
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
