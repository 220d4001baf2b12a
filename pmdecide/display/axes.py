"""What every kind of figure shares: colours, marks, tick labels and the legend."""

from collections.abc import Sequence
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import Formatter, MaxNLocator
from numpy.typing import ArrayLike, NDArray

from pmdecide.display import rounding
from pmdecide.display.charts import Mark

Entry = tuple[Artist | tuple[Artist, ...], str]
"""A line of the legend."""

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which `$` and `_` are characters, not TeX."""

GREY = "#888888"
MAX_NAMED = 7
"""The eighth colour of the default style is the grey of those left unnamed."""

MAX_VECTOR_POINTS = 2000
_DASHES = ("--", ":", "-.")


class PlainNumbers(Formatter):
    """Ticks such as 250,000 and 0.01, with no offset or power of ten to look up elsewhere."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return self.format_ticks([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        labels = [rounding.exact(value) for value in values]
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

    Marks of one name share their dashes, and one line of the legend.
    """
    line, band = (ax.axvline, ax.axvspan) if axis == "x" else (ax.axhline, ax.axhspan)
    limits = ax.get_xlim() if axis == "x" else ax.get_ylim()
    named: dict[str, Artist] = {}
    dashes: dict[str, str] = {}
    taken = len({line.get_linestyle() for line in ax.lines if line.get_gid() == "mark"})
    for mark in marks:
        artist: Artist
        if mark.until is not None and mark.until != mark.at:
            low, high = np.nan_to_num([mark.at, mark.until], neginf=limits[0], posinf=limits[1])
            artist = band(low, high, color=GREY, alpha=0.22, linewidth=0.8, zorder=0.9)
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
