from dataclasses import replace

import numpy as np
from rich.cells import cell_len

from pmdecide.display import html, text
from pmdecide.display.content import Check, Content, Estimate, Table
from pmdecide.display.style import Style
from tests.display.samples import AWKWARD, LAUNCH, Parsed, Sample

SNAPSHOT = """\
Decision
Choose B. It gains 12,350 ± 230 over A.

Actions
  Action  Expected utility        P(best)  Tied
  ------  ----------------  -------------  ----
  B          112,350 ± 230  0.831 ± 0.006  yes
  A          100,000        0.169 ± 0.006  no
  C             -950 ± 40                  no

Assumptions
  - The 4000 draws are from the posterior.

Checks: all 2 passed
  ok  R-hat: 1.002, below 1.01
  ok  Tails: Pareto k is 0.1

What would change the answer
  - A wins if B costs 12,350 ± 230 more."""


def table(columns, rows, **options):
    return Content("Title", "Conclusion.", [Table(columns, rows, **options)])


def test_snapshot():
    assert repr(Sample()) == str(Sample()) == SNAPSHOT


def test_html_has_the_words_and_numbers_of_the_text_in_the_same_order():
    words = [word for word in SNAPSHOT.split() if word.strip("-")]
    assert Parsed(Sample()._repr_html_()).text.split() == words


def test_empty_parts_leave_no_heading():
    assert text.render(table(["a"], [])) == "Title\nConclusion."
    assert Parsed(html.render(table(["a"], []))).text.split() == ["Title", "Conclusion."]


def test_units_label_only_the_numbers_that_have_them():
    assert "$112,350 ± 230  0.831 ± 0.006" in text.render(LAUNCH, Style("$"))


def test_numpy_scalars_are_shown_as_python_ones_are():
    cells = [np.True_, np.int64(123456), np.float32(0.1), np.array(2.5), np.str_("a")]
    assert text.render(table(list("abcde"), [cells])).split()[-5:] == [
        *["yes", "123,456", "0.1", "2.5", "a"]
    ]


def test_a_long_wide_table_is_cut_and_says_by_how_much():
    content = table([f"c{i}" for i in range(30)], [[i] * 30 for i in range(300)], omitted=1000)
    for shown in (text.render(content), Parsed(html.render(content)).text):
        assert "… and 1,288 more rows and 21 more columns" in shown
        assert {"11", "c8"} <= set(shown.split())
        assert not {"12", "c9"} & set(shown.split())


def test_failed_checks_come_first_unfolded_and_survive_the_cut():
    checks = [Check(f"fine {i}", True, "") for i in range(100)] + [Check("ESS", False, "low")] * 2
    content = replace(LAUNCH, checks=checks)
    assert "Checks: 1 of 101 needs attention\n  !!  ESS: low\n  ok  fine 0" in text.render(content)
    assert "… and 89 more checks" in text.render(content)
    assert "<details open>" in html.render(content)
    assert "<details>" in html.render(LAUNCH)


def test_lines_break_between_estimates_and_not_inside_them():
    lines = text.render(Content("Title", [Estimate(1.234, 0.05), " "] * 30)).splitlines()[1:]
    assert all(len(line) <= text.WIDTH for line in lines)
    assert sum(line.count("1.23 ± 0.05") for line in lines) == 30


def test_an_estimate_keeps_its_error_in_a_column_of_prose():
    content = table(["Value"], [["bridge sampling, normal proposal"], [Estimate(1.234, 0.05)]])
    assert text.render(content).endswith("\n  1.23 ± 0.05")
    assert "<td>1.23 ± 0.05</td>" in html.render(content)


def test_wide_characters_keep_columns_aligned():
    lines = text.render(table(["Store", "n"], [["東京都", 1], ["Oslo", 2]])).splitlines()[3:]
    assert len({cell_len(line) for line in lines}) == 1


def test_labels_stay_text_wherever_they_appear():
    label = AWKWARD[0] + AWKWARD[1]
    content = Content(
        label,
        [label, Estimate(1, in_units=True)],
        [Table([label], [[label]], label)],
        [label],
        [Check(label, True, label)],
        [label],
    )
    page = Parsed(html.render(content, Style(label)))
    assert "script" not in page.tags
    assert page.text.count(label) == 10


def test_styles_reach_nothing_outside_the_result():
    css = Parsed(html.render(LAUNCH)).css.replace("@media print {", "")
    selectors = [s for rule in css.split("}") if "{" in rule for s in rule.split("{")[0].split(",")]
    assert len(selectors) > 10
    assert all(selector.strip().startswith("div.pmdecide") for selector in selectors)


def test_lines_do_not_break_inside_an_equation():
    for lead in range(70, 88):
        shown = text.render(Content("Title", ["x" * lead, " BF01 = ", Estimate(1.6, 0.01)]))
        assert "BF01 = 1.600 ± 0.010" in shown


def test_a_column_aligns_rounded_text_as_numbers_and_groups_its_digits_alike():
    rows = [["28.0", 1000, 1999], ["-3.0", 30_000, 2024], ["8.0", 50, 2025]]
    assert text.render(table(["Raw", "Size", "Year"], rows)).splitlines()[-3:] == [
        "  28.0   1,000  1999",
        "  -3.0  30,000  2024",
        "   8.0      50  2025",
    ]
