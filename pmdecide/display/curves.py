"""Draw a `Curves` chart: lines, bands and probability masses over one numeric axis."""

from itertools import cycle
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter

from pmdecide.display import rounding
from pmdecide.display.axes import (
    GREY,
    LITERAL,
    MAX_VECTOR_POINTS,
    Entry,
    PlainNumbers,
    draw_marks,
    floats,
    palette,
    round_ticks,
)
from pmdecide.display.charts import Curve, Curves

MAX_WRITTEN_MASSES = 4
MAX_NAMED_CURVES = 7
"""The eighth colour of the default style is the grey of the unnamed curves."""


def draw_curves(chart: Curves, ax: Axes) -> list[Entry]:
    """The first names get the style's colours. Any others are grey, and are counted."""
    names = list(dict.fromkeys(curve.name for curve in chart.curves))
    colours = dict(zip(names[:MAX_NAMED_CURVES], palette(), strict=False))
    if chart.log_x:
        ax.set_xscale("log")
    if chart.log_y:
        ax.set_yscale("log")
    handles: dict[str, list[Artist]] = {name: [] for name in names}
    masses = [curve for curve in chart.curves if curve.style == "mass"]
    for curve in chart.curves:
        if curve.style != "mass":
            handles[curve.name] += _draw_curve(curve, colours.get(curve.name), ax)
    if masses:
        mass_ax = _probability_axis(ax, masses) if len(masses) < len(chart.curves) else ax
        # Tall masses go first, so that a shorter one at the same point stays visible.
        for curve in sorted(masses, key=lambda curve: -floats(curve.y).max(initial=0)):
            handles[curve.name] += _draw_mass(curve, colours.get(curve.name, GREY), mass_ax)
        _write_masses(masses, mass_ax)
    marks = draw_marks(ax, chart.x_marks, "x") + draw_marks(ax, chart.y_marks, "y")
    if masses and not chart.log_y and ax.dataLim.y0 >= 0:
        ax.set_ylim(bottom=0)
    _format_ticks(ax.xaxis)
    _format_ticks(ax.yaxis)

    entries: list[Entry] = [(tuple(handles[name]), name) for name in colours]
    if others := names[len(colours) :]:
        label = others[0] if len(others) == 1 else f"{len(others):,} others"
        entries.append((tuple(handles[others[0]]), label))
    return (entries if len(entries) > 1 or marks else []) + marks


def _draw_curve(curve: Curve, colour: Any, ax: Axes) -> list[Artist]:
    x, y = floats(curve.x), floats(curve.y)
    shared: dict[str, Any] = {"color": colour or GREY, "rasterized": x.size > MAX_VECTOR_POINTS}
    if colour is None:
        shared |= {"linewidth": 0.7, "alpha": 0.45, "zorder": 1.5}
    as_points = curve.style == "points" or x.size == 1
    dashes = "none" if as_points else "--" if curve.style == "dashed" else "-"
    dot: dict[str, Any] = (
        {"marker": "o", "markersize": 5 if x.size < 100 else 2} if as_points else {}
    )
    artists: list[Artist] = [*ax.plot(x, y, linestyle=dashes, **dot, **shared)]
    shade: dict[str, Any] = shared | {"alpha": 0.2, "linewidth": 0}
    if curve.style == "filled":
        area = ax.fill_between(x, 0, y, **shade)
        area.sticky_edges.y.append(0)
        artists.append(area)
    if colour is not None and (curve.lower is not None or curve.upper is not None):
        lower, upper = (y if end is None else floats(end) for end in (curve.lower, curve.upper))
        if as_points:
            ax.vlines(x, lower, upper, alpha=0.55, **shared)
        else:
            ax.fill_between(x, lower, upper, **shade)
    return artists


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


def _draw_mass(curve: Curve, colour: Any, ax: Axes) -> list[Artist]:
    x, y = floats(curve.x), floats(curve.y)
    x, y = x[y > 0], y[y > 0]
    ax.vlines(x, 0, y, color=colour, linewidth=2.5)
    return [*ax.plot(x, y, linestyle="none", marker="o", color=colour, clip_on=False, zorder=3)]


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
