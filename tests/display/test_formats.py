"""A report as Markdown and LaTeX, with the author's own parts and a methods section."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

import pmdecide as dec
from pmdecide.display import rounding
from pmdecide.display.content import Check, Content, Table
from pmdecide.model.specification import specification
from tests.display.samples import Parsed, Sample, rows

LABELS = [
    "<b>bold</b> &amp; <script>alert(1)</script>",
    r"$5 & $10_^{ 100% #1 ~\input{x} \\",
    "[a](http://example.org) ![b](c.png) *d* `e` | f",
    "1. first -- second",
    "- Zürich, Łódź",
]
AWKWARD = Sample(
    says=Content(
        LABELS[0],
        LABELS[3],
        [Table(LABELS[1:3], [[label, 1.5] for label in LABELS], LABELS[1])],
        LABELS,
        [Check(LABELS[2], False, LABELS[1])],
    ),
    shows=rows(LABELS),
)
PROSE = """
    # Aim
    We *tried* **three** pages at $5 to $10, see [the plan](https://example.org/a_b#c) and `x|y`.

    3. first
       - inner
    4. second

    > Quoted

    | a | b |
    |---|--:|
    | `x\\|y` | 2 |

    ```python
    if x:
        y = {1: "%"}
    ```
    """
UNSAFE = """<script>alert(1)</script> <img src="http://example.org/x.png">

![chart](http://example.org/y.png) [run](javascript:alert(1)) \\![again](http://example.org/z.png)

```{=html}
<iframe></iframe>
```"""


def viewed(path):
    """As a viewer that allows HTML would show it."""
    return Parsed(MarkdownIt().enable("table").render(path.read_text("utf-8")))


def figure():
    ax = Figure(figsize=(2, 1)).add_subplot(title="Orders")
    ax.plot([1, 2])
    return ax


def compiled(path, program):
    command = [program, "-interaction=nonstopmode", "-halt-on-error", path.name]
    done = subprocess.run(command, cwd=path.parent, capture_output=True, timeout=200)
    log = done.stdout.decode(errors="replace")
    assert done.returncode == 0, log[-2000:]
    return log + path.with_suffix(".log").read_text("utf-8", "replace")


def test_the_authors_parts_keep_their_order_in_every_format(tmp_path):
    table = pd.DataFrame({"orders": [120, np.nan]}, pd.Index(["p", "q"], name="page"))
    page = dec.report("Before", figure(), Sample(), table, "After")
    for suffix, picture in {"html": "<img", "md": "-figure-1-", "tex": "-figure-1-"}.items():
        source = page.save(tmp_path / f"q 1.{suffix}").read_text("utf-8")
        order = ["Choose B", "Before", picture, "Expected utility", "orders", "After", "Methods"]
        assert sorted(order, key=source.index) == order
        assert "nan" not in source.split()
    for suffix, kind, start in [("md", "png", b"\x89PNG"), ("tex", "pdf", b"%PDF")]:
        names = re.findall(rf"q-1-figure-[\w-]+\.{kind}", (tmp_path / f"q 1.{suffix}").read_text())
        assert [(tmp_path / name).read_bytes()[:4] for name in names] == [start] * 2


def test_labels_stay_text_in_markdown(tmp_path):
    shown = viewed(dec.report(AWKWARD, title=LABELS[1]).save(tmp_path / "a.md"))
    assert not {"b", "script", "a", "code", "ol"} & set(shown.tags)
    assert (shown.tags.count("img"), shown.tags.count("td"), shown.tags.count("ul")) == (1, 10, 2)
    assert all(shown.text.count(label) >= 2 for label in LABELS)


def test_the_authors_markdown_means_the_same_once_it_is_written_again(tmp_path):
    page = dec.report(PROSE)
    written, direct = viewed(page.save(tmp_path / "a.md")), Parsed(page._repr_html_())
    assert written.tags == [tag for tag in direct.tags if tag not in ("div", "style")]
    assert written.text.split() == direct.text.split()
    assert {"h2", "em", "strong", "a", "ol", "ul", "blockquote", "table", "pre"} < {*direct.tags}


def test_the_authors_markdown_brings_no_script_and_loads_nothing(tmp_path):
    page = dec.report(UNSAFE)
    for shown in (Parsed(page.to_html()), viewed(path := page.save(tmp_path / "a.md"))):
        assert not {"script", "img", "iframe"} & set(shown.tags)
        links = [value for name, value in shown.attributes if name in ("href", "src")]
        assert links == ["http://example.org/y.png", "http://example.org/z.png"]
        assert "<script>alert(1)</script>" in shown.text
    assert "{=html}" not in path.read_text()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_the_latex_compiles_within_its_margins_and_labels_stay_text(tmp_path):
    wide = pd.DataFrame(1234.5, [f"a_long_name_{'x' * 40}{i}" for i in range(25)], list("abcdefgh"))
    page = dec.report(PROSE, UNSAFE, AWKWARD, wide, figure(), "β ≥ 0", title=LABELS[1])
    path = page.save(tmp_path / "a.tex")
    assert "Overfull \\hbox" not in compiled(path, "pdflatex")
    if shutil.which("pdftotext"):
        command = ["pdftotext", "-layout", path.with_suffix(".pdf"), "-"]
        text = subprocess.run(command, capture_output=True, check=True).stdout.decode()
        assert all(label in " ".join(text.split()) for label in LABELS[:4])


@pytest.mark.parametrize("program", ["pdflatex", pytest.param("lualatex", marks=pytest.mark.slow)])
def test_other_scripts_compile_and_ask_for_lualatex(program, tmp_path):
    if not shutil.which(program):
        pytest.skip(f"no {program} on PATH")
    with pytest.warns(UserWarning, match="Compile it with lualatex"):
        path = dec.report("Москва, Αθήνα, 東京", title="Київ").save(tmp_path / "a.tex")
    assert "Missing character" not in compiled(path, program)


def test_a_figure_warns_of_a_character_that_no_font_has(tmp_path):
    with pytest.warns(UserWarning, match="No font that matplotlib knows"):
        dec.report(Sample(shows=rows(["\U000e0fff"]))).save(tmp_path / "a.md")


def test_a_document_and_its_figures_are_replaced_together_or_not_at_all(tmp_path, monkeypatch):
    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail_last(descriptor):
        if next(calls) == 2:
            raise OSError("disk full")

    dec.report("Old", figure()).save(path := tmp_path / "a.md")
    before, calls = files(), iter(range(9))
    new = dec.report(Sample(), replace(Sample(), shows=rows(["x"])))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_last)
        with pytest.raises(OSError, match="disk full"):
            new.save(path)
    assert files() == before
    new.save(path)
    assert (len(files()), set(files()) & set(before)) == (3, {"a.md"})


@pytest.mark.parametrize(
    ("value", "mcse", "shown"),
    [
        (1_203_400, 900, ("$1.2M", "")),
        (-999_700, 0, ("-$1M", "")),
        (8_020, 760, ("$8.0k", "0.8k")),
        (950, 0, ("$950", "")),
        (np.inf, 0, ("$inf", "")),
    ],
)
def test_abbreviated_amounts(value, mcse, shown):
    assert rounding.estimate(value, mcse, "$", True) == shown


def test_a_narrow_interval_is_not_abbreviated_to_one_number():
    assert rounding.interval(1_203_000, 1_204_000, "$", True) == "$1,203,000 to $1,204,000"


def test_a_specification_gives_each_prior_with_its_parameters():
    with pm.Model(coords={"g": ["a", "b"]}) as model:
        scale = pm.Gamma("scale", alpha=2, beta=0.1)
        z = pm.Normal("z", 0, pm.Data("width", 2.5), dims="g")
        mean = pm.Deterministic("mean", 1 - (z - scale) * scale)
        pm.Poisson("y", pm.math.exp(mean), observed=np.ones((3, 2)))
    found = specification(model)
    assert found.priors == ("scale ~ Gamma(alpha=2, scale=10)", "z[g] ~ Normal(mu=0, sigma=width)")
    assert (found.likelihood, found.observations) == (("y ~ Poisson(mu=exp(mean))",), 6)
    assert found.definitions == ("mean = 1 - (z - scale) * scale", "width = 2.5")


def test_the_methods_are_those_of_the_day_of_the_call_even_once_stored(tmp_path):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, pm.Data("width", 1.0)), 1, observed=[0.5, 1.0, 1.5])
    mu = np.random.default_rng(0).normal(0.75, 0.5, (4, 500))
    draws = xr.Dataset({"mu": (("chain", "draw"), mu)})
    found = dec.bayes_factor(draws, {"mu": 0}, model=model, random_seed=0, progressbar=False)
    pm.set_data({"width": 7.0}, model)
    said = " ".join(repr(dec.report(dec.load(found.save(tmp_path / "a.nc")))).split())
    for part in ["Likelihood, of 3 observed values: y ~ Normal(mu=mu, sigma=1)", "width = 1 "]:
        assert part in said
    assert "bridge sampling (Meng and Wong 1996)" in said
    assert "Meng, X.-L. and Wong, W. H. (1996)" in said
    assert "width = 7" in repr(dec.report(dec.decide(draws, dec.losses.squared("mu")), model=model))


def test_a_prior_that_played_no_part_is_not_given_as_one():
    with pm.Model(coords={"g": range(4)}) as model:
        theta = pm.Normal("theta", pm.Normal("mu", 250, 100), 1, dims="g")
        pm.Normal("y", theta[np.arange(12) % 4], 1, observed=np.arange(12.0))
    with pm.Model() as coin:
        pm.Binomial("x", 3, pm.Beta("p", 1, 1), observed=0)
    rules, at = {"x/n": lambda data: data["x"] / 3}, {"p": [0.2, 0.5]}
    fit = dec.empirical_bayes("mu", model=model, random_seed=0, progressbar=False).methods.model
    assert fit.priors == ("mu: estimated, with no prior", "theta[g] ~ Normal(mu=mu, sigma=1)")
    assert fit.likelihood == ("y ~ Normal(mu=theta[g], sigma=1)",)
    risk = dec.risk(rules, dec.losses.squared("p"), at=at, model=coin).methods.model
    assert risk.priors == ("p: fixed at each point of the grid",)


def test_a_small_covariance_is_written_out():
    with pm.Model() as model:
        pm.MvNormal("b", [0, 1], [[1, 0.3], [0.3, 2]])
    assert "mu=[0, 1], cov=[[1, 0.3], [0.3, 2]]" in specification(model).priors[0]


def test_models_that_are_hypotheses_are_named_as_such():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 1, observed=[0.5, 1.0, 1.5])
    mu = np.random.default_rng(0).normal(0.75, 0.5, (4, 500))
    draws, options = xr.Dataset({"mu": (("chain", "draw"), mu)}), {"model": model, "random_seed": 0}
    tests = {k: dec.bayes_factor(draws, {"mu": x}, **options) for k, x in [("nil", 0), ("one", 1)]}
    methods = dec.model_probabilities(tests, shared="free").methods
    assert methods.model == specification(model)
    assert "“nil” is mu = 0; “one” is mu = 1; “free” is the model as written" in methods.estimator


@pytest.mark.parametrize(
    ("frame", "shown"),
    [
        (pd.DataFrame({"a": [1.5, 2.25]}, [2024, 94110]), "2024 1.50 94110 2.25"),
        (pd.DataFrame({"a": [1_203_400.55, -0.0]}, [1, 0]), "1,203,400.55 0.00"),
        (pd.DataFrame({"a": [2024, np.nan, 2026]}), "2024 2026"),
        (pd.DataFrame({"a": [1 / 3, 1e-7, np.inf]}), "0.333333 1e-7 inf"),
        (pd.DataFrame({"a": pd.array([0.25, None], "Float32")}), "0.25"),
    ],
)
def test_an_authors_table_keeps_its_labels_and_its_decimals(frame, shown):
    assert repr(dec.report(frame)).rpartition("--\n")[2].split() == shown.split()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no pdflatex on PATH")
def test_a_table_too_wide_for_the_page_is_continued(tmp_path):
    names = [f"measurement_{i}" for i in range(14)]
    wide = pd.DataFrame(-12345.6, ["first", "second"], names)
    path = dec.report(wide).save(tmp_path / "a.tex")
    assert "Overfull" not in compiled(path, "pdflatex")
    source = path.read_text("utf-8")
    assert re.findall(r"measurement\\_(\d+)", source) == [str(i) for i in range(14)]
    assert source.count("second") == source.count("(continued)") + 1


def test_a_default_regression_states_zellners_prior():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=["y", "a", "b"])
    found = dec.spike_and_slab(None, model=dec.default_model("y ~ a + b", frame)).methods.model
    assert "Normal(mu=Intercept + X @ [a, b], sigma=sigma)" in found.likelihood[0]
    assert found.priors[-1].startswith("b ~ jointly Normal(mu=0, cov=n * g_continuous * sigma^2")
