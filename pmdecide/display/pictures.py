"""A report's figures as SVG for a page, and as PNG or PDF for a file beside it."""

import io
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.text import Text

from pmdecide.display.document import Drawing, Picture, Snapshot
from pmdecide.display.figures import GREY, draw_on, figure_size
from pmdecide.display.labels import printable

SIZE = (7.2, 3.8)
"""In inches: about the width of a report's text, to which it is scaled."""

DOTS_PER_INCH = 200
"""About twice a screen's usual resolution, so that a report's figures are sharp in print."""

_OPTIONS: Any = {
    "svg.fonttype": "none",
    "svg.image_inline": True,
    "text.usetex": False,
    "pdf.fonttype": 42,  # Journals refuse Type 3 fonts.
}
_UNDATED: Any = {
    "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    "pdf": {"CreationDate": None},
    "png": {},
}
_SETTINGS = threading.Lock()
"""Matplotlib takes these options from rcParams alone, so one figure is written at a time."""


@contextmanager
def _settings(salt: str = "") -> Iterator[None]:
    with _SETTINGS, warnings.catch_warnings(), mpl.rc_context(_OPTIONS | {"svg.hashsalt": salt}):
        # A browser has glyphs that matplotlib lacks, and for a file `_lend_glyphs` warns.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def _drawn(drawing: Drawing) -> Figure:
    figure = Figure(figsize=figure_size(drawing.chart, *SIZE, drawing.style), layout="constrained")
    draw_on(drawing.chart, figure.add_subplot(), drawing.style)
    return figure


def _saved(figure: Figure, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, dpi=DOTS_PER_INCH, metadata=_UNDATED[kind], **options)
    return file.getvalue()


def as_svg(drawing: Drawing, salt: str) -> str:
    """An `<svg>` element. `salt` keeps its ids apart from those of other figures on the page."""
    with _settings(salt):
        figure = _drawn(drawing)
        for ax in figure.axes:
            ax.spines[:].set_color(GREY)
            ax.tick_params(which="both", color=GREY, grid_color=GREY, grid_alpha=0.25)
        document = _saved(figure, "svg", transparent=True).decode()
    # Drop what belongs to a file of its own: the prologue, a page-wide style and fixed ids.
    element = document[document.index("<svg") :]
    element = re.sub(r' xmlns(:xlink)?="[^"]*"', "", element, count=2)
    element = re.sub(r"<style.*?</style>", "", element, count=1)
    return re.sub(r'<g id="[^"]*"', "<g", element)


def as_file(picture: Picture, kind: str) -> bytes:
    """`kind` is "png" or "pdf"."""
    if isinstance(picture, Snapshot):
        return picture.png if kind == "png" else picture.pdf
    with _settings():
        figure = _drawn(picture)
        missing = _lend_glyphs(figure)
        data = _saved(figure, kind)
    if missing:
        warnings.warn(
            f"No font that matplotlib knows has the characters {missing!r}, so a figure shows "
            "boxes for them. Install a font that has them, or give other names with labels=.",
            stacklevel=2,
        )
    return data


def _lend_glyphs(figure: Figure) -> str:
    """Add fonts to the texts that need them, and return the characters that none has."""
    missing = ""
    for text in figure.findobj(Text):
        fonts = {c: font_with(c) for c in text.get_text() if not c.isascii()}
        missing += "".join(c for c, font in fonts.items() if font is None and c not in missing)
        text.set_fontfamily([*text.get_fontfamily(), *sorted(set(filter(None, fonts.values())))])
    return missing


@cache
def font_with(character: str) -> str | None:
    """The name of an installed font that has this character."""
    bundled = mpl.get_data_path()
    upright = [font for font in font_manager.fontManager.ttflist if font.style == "normal"]
    # TeX can't find the fonts that come with matplotlib, so those go last.
    upright.sort(key=lambda f: (f.fname.startswith(bundled), f.name != "DejaVu Sans", f.name))
    for font in upright:
        is_real = not re.match(r"\.?Last ?Resort|cm[a-z]+10", font.name)
        if is_real and _has_glyph(font.fname, character):
            return font.name
    return None


def _has_glyph(path: str, character: str) -> bool:
    try:
        return bool(font_manager.get_font(path).get_char_index(ord(character)))
    except (OSError, RuntimeError):  # Matplotlib's list outlives a font that is removed.
        return False


def snapshot(given: Any) -> Snapshot | None:
    """Of a figure, or of the figure that some axes are on. None if it is neither."""
    if isinstance(given, np.ndarray) and given.dtype == object and given.size:
        given = given.flat[0]
    if not isinstance(given, Axes | FigureBase):
        return None
    figure: Any = given.figure.figure
    titles = [figure.get_suptitle(), *(ax.get_title() for ax in figure.axes)]
    with _SETTINGS, mpl.rc_context({"pdf.fonttype": 42}):
        png, pdf = (_saved(figure, kind, bbox_inches="tight") for kind in ("png", "pdf"))
    inches = int.from_bytes(png[16:20]) / DOTS_PER_INCH  # The width, in the PNG's header.
    return Snapshot(png, pdf, inches, printable(next(filter(None, titles), "Figure")))
