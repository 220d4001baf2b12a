"""Several results as one HTML page."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from pmdecide.display import svg
from pmdecide.display.charts import Chart
from pmdecide.display.content import Content
from pmdecide.display.html import LABEL_WIDTH, TEMPLATES
from pmdecide.display.labels import printable
from pmdecide.display.layout import lay_out


@dataclass(frozen=True)
class Section:
    """One result on the page."""

    content: Content
    chart: Chart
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
            "figure": Markup(svg.render(section.chart, section.units, f"{digest}{number}")),
            "figure_title": printable(section.chart.title or layout.title),
            "random_seed": section.random_seed,
        }
        for number, (section, layout) in enumerate(zip(sections, layouts, strict=True), 1)
    ]
    template = TEMPLATES.get_template("report.html")
    return template.render(title=printable(title), sections=parts, versions=versions)


def document(title: str, body: str) -> str:
    """A whole page around the result of `fragment`."""
    return TEMPLATES.get_template("page.html").render(title=printable(title), body=Markup(body))
