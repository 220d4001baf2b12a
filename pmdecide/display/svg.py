"""A chart as inline SVG, which takes its text colour and its font from the page."""

import io
import re
import threading
import warnings
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmdecide.display.axes import GREY
from pmdecide.display.charts import Chart
from pmdecide.display.figures import draw_on, figure_size

SIZE = (8.0, 4.2)

_OPTIONS: Any = {"svg.fonttype": "none", "svg.image_inline": True, "text.usetex": False}
_SETTINGS = threading.Lock()
"""Matplotlib takes its SVG options from rcParams alone, so one figure is written at a time."""


def render(chart: Chart, units: str, salt: str) -> str:
    """An `<svg>` element. `salt` keeps its ids apart from those of other figures on the page."""
    source = io.StringIO()
    with _SETTINGS, warnings.catch_warnings(), mpl.rc_context(_OPTIONS | {"svg.hashsalt": salt}):
        # The browser draws the text, and has the glyphs that matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=figure_size(chart, *SIZE), layout="constrained")
        draw_on(chart, figure.add_subplot(), units)
        for ax in figure.axes:
            _suit_any_background(ax)
        no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(source, format="svg", dpi=150, transparent=True, metadata=no_metadata)
    return _inline(source.getvalue())


def _suit_any_background(ax: Axes) -> None:
    ax.spines[:].set_color(GREY)
    ax.tick_params(which="both", color=GREY, grid_color=GREY, grid_alpha=0.25)


def _inline(document: str) -> str:
    """Drop what belongs to a file of its own: the prologue, a page-wide style and fixed ids."""
    element = document[document.index("<svg") :]
    element = re.sub(r' xmlns(:xlink)?="[^"]*"', "", element, count=2)
    element = re.sub(r"<style.*?</style>", "", element, count=1)
    return re.sub(r'<g id="[^"]*"', "<g", element)
