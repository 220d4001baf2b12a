"""A result or a report as HTML. The templates escape everything that they are given."""

import base64
import hashlib
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pmdecide.display.content import Content
from pmdecide.display.document import Block, Drawing, Prose, Snapshot
from pmdecide.display.layout import MAX_ROWS, lay_out
from pmdecide.display.style import PLAIN, Style

LABEL_WIDTH = 200
"""Cells wrap, so only a label as long as a paragraph is cut."""

TEMPLATES = Environment(
    loader=PackageLoader("pmdecide.display"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(content: Content, style: Style = PLAIN) -> str:
    """A fragment for a notebook, which takes its colours from the notebook's theme."""
    layout = lay_out(content, LABEL_WIDTH, style, MAX_ROWS)
    return TEMPLATES.get_template("result.html").render(layout=layout)


def fragment(title: str, blocks: Sequence[Block]) -> str:
    """A report as one element, with charts as inline SVG in the page's colour and font."""
    # Two reports in one notebook must not share ids, and one report must always be the same.
    words = [block for block in blocks if not isinstance(block, Drawing | Snapshot)]
    digest = hashlib.sha256(repr((title, words)).encode()).hexdigest()[:8]
    shown = [(type(b).__name__, b, _markup(b, f"{digest}{i}")) for i, b in enumerate(blocks)]
    return TEMPLATES.get_template("report.html").render(title=title, blocks=shown)


def _markup(block: Block, salt: str) -> Markup | None:
    from pmdecide.display import pictures, prose

    match block:
        case Prose():
            return Markup(prose.as_html(block.source))
        case Drawing():
            return Markup(pictures.as_svg(block, salt))
        case Snapshot():
            return Markup(f"data:image/png;base64,{base64.b64encode(block.png).decode()}")
    return None


def page(title: str, body: str) -> str:
    """A whole page around the result of `fragment`."""
    return TEMPLATES.get_template("page.html").render(title=title, body=Markup(body))
