"""Several results as one HTML page, with charts as inline SVG in the page's colour and font."""

import hashlib
import io
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmdecide.display.charts import Chart
from pmdecide.display.content import Content
from pmdecide.display.figures import GREY, draw_on, figure_size
from pmdecide.display.html import LABEL_WIDTH, TEMPLATES
from pmdecide.display.labels import printable
from pmdecide.display.layout import lay_out

SIZE = (8.0, 4.2)

_OPTIONS: Any = {"svg.fonttype": "none", "svg.image_inline": True, "text.usetex": False}
_SETTINGS = threading.Lock()
"""Matplotlib takes its SVG options from rcParams alone, so one figure is written at a time."""


def as_svg(chart: Chart, units: str, salt: str) -> str:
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


@dataclass(frozen=True)
class Section:
    """One result on the page."""

    content: Content
    chart: Chart | None
    units: str
    random_seed: int | None


def fragment(
    title: str, sections: Sequence[Section], versions: Mapping[str, str], max_rows: int
) -> str:
    """The report as one element, for a notebook or for `document`."""
    layouts = [lay_out(s.content, LABEL_WIDTH, s.units, max_rows) for s in sections]
    # Two reports in one notebook must not share ids, and one report must always be the same.
    digest = hashlib.sha256(repr((title, layouts)).encode()).hexdigest()[:8]
    parts = [
        {
            "id": f"pmd-{digest}-{number}",
            "number": number,
            "layout": layout,
            "is_recommendation": section.content.is_recommendation,
            "needs_attention": not all(check.passed for check in layout.checks),
            "figure": section.chart
            and Markup(as_svg(section.chart, section.units, f"{digest}{number}")),
            "figure_title": section.chart and printable(section.chart.title or layout.title),
            "random_seed": section.random_seed,
        }
        for number, (section, layout) in enumerate(zip(sections, layouts, strict=True), 1)
    ]
    template = TEMPLATES.get_template("report.html")
    return template.render(title=printable(title), sections=parts, versions=versions)


def document(title: str, body: str) -> str:
    """A whole page around the result of `fragment`."""
    return TEMPLATES.get_template("page.html").render(title=printable(title), body=Markup(body))
