from functools import cache
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import pmdecide as dec
from tests.decisions.common import normal, squared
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


if __name__ == "__main__":
    PRINTOUTS.write_text(printouts(), "utf-8")
