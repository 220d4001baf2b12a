"""Draw a `Curves` chart: lines, bands and probability masses over one numeric axis."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter
from matplotlib.transforms import Transform, blended_transform_factory

from pmdecide.display import rounding
from pmdecide.display.axes import (
    LITERAL,
    MAX_NAMED,
    MAX_VECTOR_POINTS,
    Entry,
    PlainNumbers,
    bounds,
    colour_of,
    draw_marks,
    floats,
    name_a_few,
    palette,
    round_ticks,
)
from pmdecide.display.charts import Curve, Curves

MAX_WRITTEN_MASSES = 4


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
