"""A result as HTML. The templates escape everything that they are given."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from pmdecide.display.content import Content
from pmdecide.display.layout import MAX_ROWS, lay_out

LABEL_WIDTH = 120

TEMPLATES = Environment(
    loader=PackageLoader("pmdecide.display"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(content: Content, units: str = "") -> str:
    """A fragment for a notebook, which takes its colours from the notebook's theme."""
    layout = lay_out(content, LABEL_WIDTH, units, MAX_ROWS)
    return TEMPLATES.get_template("result.html").render(layout=layout)
