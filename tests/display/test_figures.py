from dataclasses import replace
from itertools import pairwise

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from pmdecide.display import pictures
from pmdecide.display.charts import Curve, Curves, Intervals, Mark, Series
from pmdecide.display.document import Drawing
from pmdecide.display.figures import draw
from pmdecide.display.style import PLAIN
from tests.display.samples import AWKWARD, Parsed, Sample, atom, lines, rows, shrinkage

pytestmark = pytest.mark.filterwarnings("error")

STORES = [f"store {i}" for i in range(300)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def laid_out(chart):
    ax = draw(chart)
    FigureCanvasAgg(ax.figure).draw()
    return ax


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("count", [3, 40, 300])
def test_row_names_sit_beside_their_own_values_and_never_overlap(count):
    chart = rows(STORES[:count], highlight=["store 2"])
    ax = laid_out(chart)
    names = [text.get_text() for text in ax.get_yticklabels()]
    drawn = dict(zip(ax.lines[0].get_ydata(), ax.lines[0].get_xdata(), strict=True))
    assert len(drawn) == count
    for row, name in zip(ax.get_yticks(), names, strict=True):
        assert drawn[row] == chart.series[0].value[STORES.index(name)]
    boxes = [text.get_window_extent() for text in ax.get_yticklabels()]
    assert all(upper.y0 >= lower.y1 for upper, lower in pairwise(boxes))
    assert names == STORES[:count] if count <= 40 else "store 2" in names and len(names) >= 10


def test_sorting_keeps_series_and_intervals_with_their_rows():
    chart = shrinkage(STORES)
    ax = draw(chart)
    alone, shrunk = (line.get_xdata() for line in ax.lines[:2])
    assert np.all(np.diff(alone) >= 0) or np.all(np.diff(alone) <= 0)
    np.testing.assert_allclose(shrunk, 0.26 + 0.3 * (alone - 0.26))
    links, intervals = (np.array(bars.get_segments())[..., 0] for bars in ax.collections)
    np.testing.assert_allclose(links, np.sort(np.c_[alone, shrunk]))
    np.testing.assert_allclose(intervals, np.c_[shrunk - 0.02, shrunk + 0.02])


def svg(chart):
    return pictures.as_svg(Drawing(chart, PLAIN, ""), "salt")


def test_long_labels_wrap_and_stay_whole():
    labels = [
        f"Checkout with saved cards, express delivery and {x} on the first page" for x in "AB"
    ]
    ax = laid_out(rows(labels))
    assert [" ".join(text.get_text().split()) for text in ax.get_yticklabels()] == labels
    upper, lower = (text.get_window_extent() for text in ax.get_yticklabels())
    assert lower.y1 < upper.y0
    assert [" ".join(name.split()) for name in legend(laid_out(lines(labels)))] == labels


def test_a_legend_names_a_few_of_many_curves_and_counts_the_rest():
    ax = draw(lines(STORES))
    assert len(ax.lines) == 300
    assert legend(ax) == [*STORES[:7], "293 others"]


def test_a_legend_names_a_few_of_many_series():
    ax = draw(Intervals(["a", "b"], [Series(name, [1, 2], 0, 3) for name in STORES[:20]], "x"))
    assert legend(ax) == [*STORES[:7], "13 others"]


def test_a_log_axis_is_used_only_if_something_can_be_shown_on_it():
    ax = draw(Curves([Curve("", [1, 2], [0, 0])], "x", "y", log_x=True, log_y=True))
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "linear")


@pytest.mark.parametrize("kind", [rows, lines])
def test_awkward_labels_stay_text_and_inside_the_figure(kind):
    chart = replace(kind(AWKWARD), title=" ".join(AWKWARD))
    ax = laid_out(chart)
    used, room = ax.get_tightbbox(), ax.figure.bbox.padded(1)
    assert room.contains(used.x0, used.y0)
    assert room.contains(used.x1, used.y1)
    assert ax.get_position().width > 0.5
    figure = Parsed(svg(chart))
    assert "script" not in figure.tags
    assert all(label in figure.text for label in AWKWARD[:3])


def test_a_mass_has_a_probability_axis_whose_zero_is_that_of_the_density():
    density, mass = draw(atom()).figure.axes
    assert density.get_ylim()[0] == mass.get_ylim()[0] == 0
    tops = [line for line in density.lines if line.get_marker() == "o"]
    read_off = [(top.get_transform() - mass.transData).transform(top.get_xydata()) for top in tops]
    np.testing.assert_allclose(read_off, [[[0, 0.5]], [[0, 0.2]]], atol=1e-9)
    assert [text.get_text() for text in mass.texts] == ["0.5", "0.2"]
    assert legend(density) == ["Prior", "Posterior"]


def test_a_legend_inside_the_axes_keeps_clear_of_the_masses():
    curves = [Curve("Risk", [0, 1], [1, 0]), Curve("Prior", [0.9, 0.95], [1, 1], style="mass")]
    ax = draw(Curves(curves, "p", "Risk"), Figure().add_subplot())
    FigureCanvasAgg(ax.figure).draw()
    assert ax.get_legend().get_window_extent().x1 < ax.transData.transform((0.9, 0))[0]


def test_masses_alone_set_the_limits():
    ax = laid_out(Curves([Curve("Prior", [2, 7], [0.3, 0.7], style="mass")], "k", "Probability"))
    assert ax.get_xlim()[0] < 2 < 7 < ax.get_xlim()[1]
    assert ax.get_ylim() == pytest.approx((0, 1.08 * 0.7))


def test_series_leave_the_middle_of_a_row_only_if_they_meet_in_one():
    def heights(second):
        series = [Series("keep", [1, np.nan]), Series("stop", second)]
        return [line.get_ydata()[0] for line in draw(Intervals(["a", "b"], series, "x")).lines]

    assert heights([np.nan, 2]) == [0, 0]
    assert heights([3, 2]) == pytest.approx([-0.15, 0.15])


def test_marks_of_one_name_share_their_dashes_and_their_line_of_the_legend():
    marks = [Mark("Flips", 2), Mark("As written", 3), Mark("Flips", 7)]
    ax = draw(lines(["a"], x_marks=marks, y_marks=[Mark("Bound", 1)]))
    assert legend(ax) == ["a", "Flips", "As written", "Bound"]
    assert [line.get_linestyle() for line in ax.lines[1:]] == ["--", ":", "--", "-."]


def test_crowded_rows_are_sorted_across_series_and_the_highlighted_one_keeps_its_size():
    value = np.random.default_rng(0).normal(size=300)
    series = [Series(str(side), np.where(side * value > 0, value, np.nan)) for side in (1, -1)]
    ax = draw(Intervals(STORES, series, "x", highlight=["store 0"]))
    shown = np.fmax(ax.lines[0].get_xdata(), ax.lines[1].get_xdata())
    assert len(set(np.sign(np.diff(shown)))) == 1
    assert list(ax.lines[2].get_xdata()) == [value[0]]
    assert ax.lines[2].get_markersize() > 2 * ax.lines[0].get_markersize()


def test_units_join_the_brackets_that_end_a_label():
    chart = replace(rows(["a"], in_units=True), value_label="Gain (bars: error)")
    assert draw(chart, units="$").get_xlabel() == "Gain ($; bars: error)"


def test_a_flat_risk_curve_above_a_prior_is_clear_of_the_top_edge():
    risk = Curve("Risk", [0, 1], [0.0144, 0.0144 + 1e-9])
    ax = draw(Curves([risk, Curve("Prior", [0.5], [1], style="mass")], "p", "Risk"))
    assert ax.get_ylim()[1] > 1.05 * 0.0144


def test_unbounded_values_run_to_the_edge():
    series = Series("", [1, 2, np.inf, np.nan], [0, -np.inf, 1, np.nan], [np.inf, 3, np.inf, 1])
    ax = laid_out(Intervals(list("abcd"), [series], "x", marks=[Mark("flat", 2, np.inf)]))
    low, high = ax.get_xlim()
    assert -1 < low < 0 < 3 < high < 4
    first, second = (segment[:, 0] for segment in ax.collections[0].get_segments()[:2])
    assert (list(first), list(second)) == ([0, high], [low, 3])
    assert ">" in [line.get_marker() for line in ax.lines]


@pytest.mark.parametrize(
    ("x", "log_x"),
    [([1e6 + 0.001, 1e6 + 0.002], False), ([-4e10, 9e10], False), ([0.05, 5], True)],
)
def test_ticks_say_where_they_are_and_do_not_overlap(x, log_x):
    ax = laid_out(Curves([Curve("", x, [1, 2])], "x", "y", log_x=log_x))
    labels = ax.get_xticklabels()
    read = [float(t.get_text().replace(",", "").replace("−", "-")) for t in labels]
    np.testing.assert_allclose(read, ax.get_xticks(), rtol=1e-13)
    assert all(a.get_window_extent().x1 < b.get_window_extent().x0 for a, b in pairwise(labels))


def test_plot_follows_the_style_and_touches_only_the_axes_it_is_given():
    with mpl.rc_context({"axes.prop_cycle": mpl.cycler(color=["#123456"])}):
        settings = mpl.rcParams.copy()
        ax = Figure().add_subplot()
        assert Sample().plot(ax, units="$") is ax
        svg(atom())
        assert mpl.rcParams.copy() == settings
    assert ax.lines[0].get_color() == "#123456"
    assert ax.get_xlabel() == "Gain over the baseline ($)"
    assert plt.get_fignums() == []


@pytest.mark.slow
def test_a_huge_chart_makes_a_small_svg():
    assert len(svg(rows(range(10_000)))) < 300_000
