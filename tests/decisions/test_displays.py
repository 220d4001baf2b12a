from functools import cache
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

import pmdecide as dec
from tests.decisions.common import dataset, normal, squared, stock_cost, stores
from tests.decisions.examples import EXAMPLES

PRINTOUTS = Path(__file__).with_name("printouts.txt")


@cache
def example(name):
    return EXAMPLES[name]()


def printouts():
    return "".join(f"# {name}\n{example(name)!r}\n\n" for name in EXAMPLES)


def test_printouts():
    """Run this file as a module to write them again, and read the difference."""
    assert printouts() == PRINTOUTS.read_text("utf-8")


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_result_plots_and_exports(name, tmp_path):
    ax = example(name).plot(Figure().subplots())
    assert ax.get_title()
    assert ax.get_xlabel()
    assert ax.lines
    example(name).to_datatree().to_netcdf(tmp_path / "result.nc", engine="h5netcdf")


@pytest.mark.parametrize("name", ["list", "tie", "discoveries"])
def test_many_labels_are_cut_in_text_and_kept_in_the_summary(name):
    found = EXAMPLES[name](300)
    assert len(found.summary()) == 300
    assert len(repr(found).splitlines()) < 40


def test_a_tie_stays_a_tie_in_the_figure_and_the_report():
    found = dec.decide(normal(), squared, [-0.01, 0.01])
    assert found.chart().title == "Too close to call"
    assert "Too close to call" in dec.report(found)._repr_html_()


def test_the_figure_and_the_headline_show_the_spread_of_the_gain():
    found = example("list")
    (gains,) = found.chart().series
    by_hand = found.outcomes()["gain"].quantile([0.025, 0.975])
    np.testing.assert_allclose([gains.lower[0], gains.upper[0]], by_hand, rtol=0.01)
    headline = repr(found).partition("\n\n")[0]
    assert f"probability {found.prob_gain:.2f}" in headline
    assert "±" not in headline


def test_a_selection_and_a_portfolio_say_what_changes():
    names = [f"p{i}" for i in range(15)]
    values = np.random.default_rng(0).normal(np.arange(15), 1, (2, 50, 15))

    def said(actions, baseline):
        found = dec.decide(
            dataset({"project": names}, value=values),
            utility=lambda d, a: d["value"] * a,
            actions=actions,
            per="project",
            baseline=baseline,
        )
        found.plot(Figure().subplots())
        return " ".join(repr(found).split())

    held = {name: int(name in ("p0", "p14")) for name in reversed(names)}
    assert (
        "Choose 2 of 15 (project): p13 and p14. Against the baseline, that adds p13, and drops p0."
    ) in said(dec.Integer(0, 1, total=2), held)
    assert (
        "Choose 1.5 for p14, 0.5 for p13 and 0 for the other 13. Against the baseline, that is "
        "-1 for p0, "
    ) in said(dec.Continuous(0, 1.5, total=2), held)


def test_units_that_choose_among_objects_show_their_baseline():
    plans = [(20, "van"), (50, "lorry")]
    found = dec.decide(
        stores(), lambda d, a: stock_cost(d, a[0]), plans, per="store", baseline=plans[0]
    )
    assert found.summary()["baseline"].tolist() == [plans[0]] * 3
    assert "differs from the baseline for 2 of 3: s1 and s2" in " ".join(repr(found).split())


if __name__ == "__main__":
    PRINTOUTS.write_text(printouts(), "utf-8")


def test_a_number_that_ties_only_with_its_neighbours_is_still_advice():
    found = dec.decide(normal(0, 1400, 300), squared, dec.Integer(0, 4000))
    assert found.tied
    assert found.chart().title == f"Choose about {found.action}"
    assert f"Choose about {found.action}. Within Monte Carlo error" in repr(found)
