import json
import os
import re
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pytest

import pmdecide as dec
from pmdecide.display.content import Check
from tests.display.samples import AWKWARD, LAUNCH, Parsed, Sample, atom, rows

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TITLE = "</title></style><script>document.title = 'ran'</script> & $5"

SHIP = Sample(random_seed=1234, shows=rows([*AWKWARD, "東京"], in_units=True))
EFFECT = Sample(
    says=replace(
        LAUNCH,
        title="Bayes factor",
        conclusion="The data favour an effect.",
        checks=[Check("ESS", False, "low")],
        is_recommendation=False,
    ),
    shows=atom(),
)

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")


@pytest.fixture(scope="module")
def page():
    return dec.report(EFFECT, SHIP, title=TITLE, units={SHIP: "€"}, headings={SHIP: "Checkout"})


def test_the_recommendation_opens_the_page_and_each_result_has_a_figure(page):
    parsed = Parsed(page.to_html())
    order = ["Choose B", "A check needs attention under “Bayes factor”", "The data favour"]
    order += ["Prior and posterior", "Checkout", "Gain over the baseline", "Methods"]
    assert sorted(order, key=parsed.text.index) == order
    assert parsed.text.count("Choose B") == 1
    assert parsed.tags.count("svg") == 2
    assert page.results == (EFFECT, SHIP)


def test_units_label_only_the_results_they_are_given_for(page):
    for shown in (Parsed(page.to_html()).text, repr(page)):
        assert shown.count("112,350") == 2
        assert shown.count("€112,350") == 1
    assert "Gain over the baseline (€)" in page.to_html()


def test_the_page_says_how_to_repeat_it(page):
    text = Parsed(page.to_html()).text
    assert "Checkout: random_seed=1234" in text
    assert f"pymc {version('pymc')}" in text


def test_the_page_is_self_contained_and_users_text_stays_text(page):
    parsed = Parsed(page.to_html())
    assert not {"script", "link", "iframe", "img"} & set(parsed.tags)
    assert "://" not in page.to_html()
    ids = [value for name, value in parsed.attributes if name == "id"]
    targets = {value for name, value in parsed.attributes if name.endswith(("href", "src"))}
    assert len(ids) == len(set(ids))
    assert targets <= {f"#{name}" for name in ids}
    assert parsed.text.count(TITLE) == 2


def test_the_notebook_display_is_a_fragment_of_the_page(page):
    assert page._repr_html_() in page.to_html()
    inline = Parsed(page._repr_html_())
    assert not {"html", "body"} & set(inline.tags)
    assert inline.tags.count("style") == 1


def test_two_threads_make_the_same_page():
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: dec.report(SHIP).to_html(), range(2))
    assert first == second


def test_max_rows_cuts_tables():
    assert "and 2 more rows" in dec.report(SHIP, max_rows=1).to_html()
    whole = dec.report(SHIP, pd.DataFrame({"x": range(99)}), max_rows=np.inf)
    assert "more rows" not in whole.to_html()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {}, "nothing to report"),
        ([[SHIP]], {}, "Unpack it"),
        ([SHIP, 7], {}, "Argument 2 .* can't show"),
        ([SHIP], {"labels": ["Old"]}, "labels is a list"),
        ([SHIP], {"units": {"ship": "$"}}, "keys of units"),
        ([SHIP], {"headings": ["Checkout"]}, "headings is a list"),
        ([SHIP], {"labels": {"A": None}}, "labels has the value None"),
        ([SHIP], {"units": {SHIP: 3}}, "units has the value 3"),
        ([SHIP], {"headings": {SHIP: ["Checkout"]}}, "headings has the value"),
        ([SHIP], {"max_rows": 0}, "max_rows"),
    ],
)
def test_malformed_arguments_are_refused(arguments, options, message):
    with pytest.raises(dec.InputError, match=message):
        dec.report(*arguments, **options)


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_and_nothing_else(page, tmp_path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    path = tmp_path / "q1.html"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        page.save(path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@posix
def test_save_keeps_permissions_and_links(page, tmp_path):
    ordinary, link = tmp_path / "ordinary", tmp_path / "latest.html"
    ordinary.touch()
    assert page.save(str(tmp_path / "new.html")).stat().st_mode == ordinary.stat().st_mode
    ordinary.chmod(0o640)
    link.symlink_to(ordinary)
    page.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(ordinary.stat().st_mode) == 0o640
    assert ordinary.read_text("utf-8") == page.to_html()


def test_save_names_what_is_wrong_with_a_path(page, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="No such folder"):
        page.save(tmp_path / "missing" / "q1.html")
    (folder := tmp_path / "folder.html").mkdir()
    with pytest.raises(dec.InputError, match="not a regular file"):
        page.save(folder)
    for name in ("q1.pdf", "q1.txt", "q1"):
        with pytest.raises(dec.InputError, match=r"saved as \.html, \.md or \.tex"):
            page.save(tmp_path / name)
    # Permission bits do not stop root, who often runs the tests in a container.
    locked = tmp_path / "locked.html"
    locked.touch()
    monkeypatch.setattr(os, "access", lambda path, mode: path != locked.resolve())
    with pytest.raises(PermissionError, match=r"locked\.html"):
        page.save(locked)


PROBE = """<script>
const style = selector => getComputedStyle(document.querySelector(selector));
const checks = () => [...document.querySelectorAll(".pmd-checks")]
    .filter(list => list.checkVisibility()).length;
const seen = {
    title: document.title,
    paper: style("body").backgroundColor,
    inks: [style("td").color, style("svg text").fill],
    overflows: document.documentElement.scrollWidth > innerWidth,
    onScreen: checks(),
};
for (const sheet of document.styleSheets)
    for (const rule of sheet.cssRules)
        if (rule.media?.mediaText == "print") rule.media.mediaText = "all";
seen.inPrint = checks();
document.body.textContent = "SEEN" + encodeURIComponent(JSON.stringify(seen)) + "SEEN";
</script>"""


def brightness(colour):
    return sum(map(int, re.findall(r"\d+", colour)[:3])) / 765


@pytest.mark.slow
@pytest.mark.skipif(CHROMIUM is None, reason="no chromium on PATH")
@pytest.mark.parametrize("theme", ["dark", "light"])
def test_a_browser_shows_the_page_legibly(page, tmp_path, theme):
    # The page's policy forbids scripts. Without it the probe runs, and so would an unescaped label.
    path = tmp_path / "report.html"
    path.write_text(re.sub("<meta http-equiv.*", "", page.to_html()) + PROBE, "utf-8")
    command = [CHROMIUM, "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    command += [f"--blink-settings=preferredColorScheme={int(theme == 'light')}"]
    command += ["--dump-dom", path.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(unquote(dom.split("SEEN")[1]))
    assert seen["title"] == TITLE
    assert (brightness(seen["paper"]) < 0.5) == (theme == "dark")
    assert all(abs(brightness(ink) - brightness(seen["paper"])) > 0.7 for ink in seen["inks"])
    assert not seen["overflows"]
    assert (seen["onScreen"], seen["inPrint"]) == (1, 2)
