"""Small hand-made results, and one chart of each kind that the package draws."""

from dataclasses import dataclass, field
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.display.charts import Chart, Curve, Curves, Intervals, Mark, Series
from pmdecide.display.content import Check, Content, Estimate, Table
from pmdecide.results import Result

AWKWARD = ["<script>alert(1)</script>", "$5 & $10_^{", "_hidden", "a very long label " * 20]

LAUNCH = Content(
    title="Decision",
    conclusion=["Choose B. It gains ", Estimate(12345.678, 234.5, in_units=True), " over A."],
    tables=[
        Table(
            ["Action", "Expected utility", "P(best)", "Tied"],
            [
                ["B", Estimate(112345.678, 234.5, in_units=True), Estimate(0.8312, 0.0061), True],
                ["A", Estimate(100000.0, in_units=True), Estimate(0.1688, 0.0061), False],
                ["C", Estimate(-950.2, 41.0, in_units=True), None, False],
            ],
            title="Actions",
        )
    ],
    assumptions=[["The ", 4000, " draws are from the posterior."]],
    checks=[Check("R-hat", True, "1.002, below 1.01"), Check("Tails", True, "Pareto k is 0.1")],
    would_change=[["A wins if B costs ", Estimate(12345.678, 234.5, in_units=True), " more."]],
    is_recommendation=True,
)


def rows(labels, **options):
    value = np.random.default_rng(0).normal(size=len(labels)) * 20_000
    series = [Series("Gain", value, value - 9000, value + 9000)]
    return Intervals(labels, series, "Gain over the baseline", **options)


def shrinkage(labels):
    raw = np.random.default_rng(0).normal(0.26, 0.06, size=len(labels))
    shrunk = 0.26 + 0.3 * (raw - 0.26)
    series = [Series("Alone", raw), Series("Shrunk", shrunk, shrunk - 0.02, shrunk + 0.02)]
    return Intervals(labels, series, "Rate", "Shrinkage", [Mark("Mean", 0.26)], linked=True)


def lines(labels, **options):
    x = np.linspace(0, 10, 50)
    centres = np.linspace(1, 9, len(labels))
    heights = [np.exp(-((x - centre) ** 2) / 4) for centre in centres]
    curves = [Curve(n, x, y, 0.9 * y, 1.1 * y) for n, y in zip(labels, heights, strict=True)]
    return Curves(curves, "Willingness to pay", "Probability of being best", **options)


def atom():
    x = np.linspace(-3, 3, 200)
    curves = [
        Curve("Prior", x, 0.2 * np.exp(-(x**2) / 2), style="dashed"),
        Curve("Posterior", x, 0.9 * np.exp(-((x - 0.8) ** 2) / 0.25), style="filled"),
        Curve("Prior", [0], [0.5], style="mass"),
        Curve("Posterior", [0], [0.2], style="mass"),
    ]
    return Curves(curves, "delta", "Density", "Prior and posterior")


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sample(Result):
    says: Content = LAUNCH
    shows: Chart = field(default_factory=lambda: rows(["B", "A", "C"], in_units=True))
    holds: xr.Dataset = field(default_factory=lambda: xr.Dataset({"value": 1.5}))

    def content(self):
        return self.says

    def chart(self):
        return self.shows

    def summary(self):
        return pd.DataFrame({"value": [1.5]})

    def datasets(self):
        return {"estimate": self.holds}


class Parsed(HTMLParser):
    """The tags, attributes and styles of some HTML, and the text that it shows on a screen."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text, self.css = [], [], "", ""
        self.inside = None
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs
        if tag == "style" or ("hidden", None) in attrs:
            self.inside = tag
        self.text += " " * (tag == "td")

    def handle_endtag(self, tag):
        if tag == self.inside:
            self.inside = None

    def handle_data(self, data):
        if self.inside == "style":
            self.css += data
        elif self.inside is None:
            self.text += data
