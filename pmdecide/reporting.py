"""Results among the author's own text, figures and tables, as HTML, Markdown or LaTeX."""

import hashlib
import os
import platform
import re
import reprlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from pmdecide.arguments import whole_limit
from pmdecide.caching import cached_property
from pmdecide.decisions.display.frames import name_of
from pmdecide.display import html, latex, markdown, pictures, text
from pmdecide.display.content import Methods, Specification
from pmdecide.display.document import Block, Briefing, Picture, Prose
from pmdecide.display.frames import table_of
from pmdecide.display.labels import printable
from pmdecide.display.outline import Section, outline
from pmdecide.display.style import Style
from pmdecide.errors import InputError
from pmdecide.files import as_path, write_together
from pmdecide.results import Result

PACKAGES = ("pmdecide", "pymc", "pytensor", "arviz-stats", "numpy", "scipy", "xarray", "numba")
PAGES = (".html", ".htm")
WRITERS = {".md": (markdown.write, "png"), ".tex": (latex.write, "pdf")}
"""With the format of their figures."""

ByResult = str | Mapping[Result, str] | None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """A document made by `report`. It shows inline in a notebook.

    Attributes
    ----------
    title
        Its heading.
    results
        The results in it, in their order.
    """

    title: str
    results: tuple[Result, ...]
    _blocks: Sequence[Block]

    @cached_property
    def _body(self) -> str:
        return html.fragment(printable(self.title), self._blocks)

    def to_html(self) -> str:
        """The whole page, as `save` writes it."""
        return html.page(printable(self.title), self._body)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the report. A file that exists is replaced whole or not at all.

        Parameters
        ----------
        path
            Its suffix sets the format. ``.html`` is one page that holds its figures. ``.md`` has
            its figures beside it as PNG files, and ``.tex`` as PDF files.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        path = as_path(path)
        if (suffix := path.suffix.lower()) in PAGES:
            write_together(path, self.to_html().encode(), {})
            return path
        if suffix not in WRITERS:
            raise InputError(
                f"A report is saved as .html, .md or .tex, so it can't be saved as {path.name!r}. "
                "For a PDF, print that from a browser or compile the LaTeX. For Word, convert the "
                "Markdown with Pandoc."
            )
        write, kind = WRITERS[suffix]
        # Neither TeX nor a Markdown link takes every character that a file's name can hold.
        stem = re.sub(r"[^A-Za-z0-9]+", "-", path.stem).strip("-")[:60] or "report"
        figures: dict[str, bytes] = {}

        def file_of(picture: Picture) -> str:
            data = pictures.as_file(picture, kind)
            digest = hashlib.sha256(os.fsencode(path.name) + data).hexdigest()[:8]
            name = f"{stem}-figure-{len(figures) + 1}-{digest}.{kind}"
            figures[name] = data
            return name

        source = write(printable(self.title), self._blocks, file_of)
        old = path.read_text("utf-8", "replace") if path.is_file() else ""
        write_together(path, source.encode(), figures)
        named_before = re.findall(rf"{stem}-figure-\d+-[0-9a-f]{{8}}\.{kind}", old)
        for name in set(named_before) - set(figures):
            with suppress(OSError):
                path.resolve().with_name(name).unlink()
        return path

    def __repr__(self) -> str:
        return text.write(printable(self.title), self._blocks)

    def _repr_html_(self) -> str:
        return self._body


def report(
    *parts: Any,
    title: Hashable = None,
    units: ByResult = "",
    utility: ByResult = None,
    loss: ByResult = None,
    action_units: ByResult = "",
    labels: Mapping[Any, str] | None = None,
    abbreviate: bool = False,
    headings: Mapping[Result, str] | None = None,
    model: Any = None,
    max_rows: float = 30,
) -> Report:
    """Make a document that opens with one recommendation and ends with the methods.

    Parameters
    ----------
    *parts
        Results, Markdown text, matplotlib figures or axes, and DataFrames, in the order to show.
    title
        The heading of the document.
    units
        The units of losses and utilities, such as ``"$"`` or ``"hours"``. Like the next three, it
        may be a dict from results to strings. The studies of a decision then follow it.
    utility, loss
        What to call them, such as ``"profit"`` and ``"cost"``.
    action_units
        The units of actions that are numbers.
    labels
        A dict from actions, and from the labels of their units or components, to the names to show.
    abbreviate
        Write $1.2M in place of $1,203,400.
    headings
        A dict from results to the headings of their sections.
    model
        The model to describe for results that hold none, such as a decision from draws alone.
    max_rows
        The number of rows at which a table is cut. With ``np.inf``, none is.

    Returns
    -------
    Report

    Examples
    --------
    >>> dec.report("We tested three pages.", ship, units="$").save("q1.md")  # doctest: +SKIP
    """
    if not parts:
        raise InputError("There is nothing to report. Pass at least one result.")
    max_rows = whole_limit("max_rows", max_rows)
    own = {i: _block(p, i, max_rows) for i, p in enumerate(parts) if not isinstance(p, Result)}
    results = tuple(dict.fromkeys(part for part in parts if isinstance(part, Result)))
    given = {"units": units, "utility": utility, "loss": loss, "action_units": action_units}
    options = {name: _by_result(name, value, results) for name, value in given.items()}
    titles = _by_result("headings", headings, results)
    names = {str(name_of(key)): _text("labels", name) for key, name in (labels or {}).items()}
    described = _described(model)

    briefings = {r: r.briefing or Briefing(r.content(), r.chart()) for r in results}
    sections, seen = {}, Counter[str]()
    for result, briefing in briefings.items():
        chosen = {name: _chosen(by, result, briefings) for name, by in options.items()}
        own_units = chosen.pop("units"), chosen.pop("action_units")
        style = Style(*own_units, names, chosen, abbreviate, briefing.listed)
        seen[heading := titles.get(result) or printable(briefing.content.title)] += 1
        heading += f" ({seen[heading]})" * (seen[heading] > 1)
        methods = _with_model(result.methods, described)
        sections[result] = Section(briefing, heading, style, methods, result.random_seed)

    ordered = [own[i] if i in own else sections.pop(part, None) for i, part in enumerate(parts)]
    versions = {name: version(name) for name in PACKAGES} | {"Python": platform.python_version()}
    blocks = outline([part for part in ordered if part is not None], versions, max_rows)
    return Report(title="Report" if title is None else str(title), results=results, _blocks=blocks)


def _block(part: Any, position: int, max_rows: int) -> Block:
    """One of the author's own parts, as it is now."""
    if isinstance(part, str):
        return Prose(part)
    if isinstance(part, pd.DataFrame | pd.Series):
        frame = part.to_frame(part.name or "") if isinstance(part, pd.Series) else part
        if not len(frame.columns):
            raise InputError(f"Argument {position + 1} of report() is a table with no columns.")
        return table_of(frame, max_rows)
    if (figure := pictures.snapshot(part)) is not None:
        return figure
    remedy = "Pass results, Markdown text, matplotlib figures and DataFrames."
    if isinstance(part, list | tuple):
        remedy = "Unpack it: report(*parts)."
    raise InputError(
        f"Argument {position + 1} of report() is a {type(part).__name__}, which a report can't "
        f"show. {remedy}"
    )


def _by_result(name: str, given: Any, results: tuple[Result, ...]) -> dict[Result, str]:
    if given is None or isinstance(given, str):
        return dict.fromkeys(results, printable(given or ""))
    if not set(given) <= set(results):
        raise InputError(
            f"The keys of {name} must be results in this report. Pass the results themselves, "
            f"as in {name}={{decision: '...'}}."
        )
    return {result: _text(name, value) for result, value in given.items()}


def _text(name: str, value: Any) -> str:
    """One value of the dict that was passed as `name`."""
    if not isinstance(value, str):
        raise InputError(
            f"{name} has the value {reprlib.repr(value)}. Give text, or leave that entry out."
        )
    return printable(value)


def _chosen(given: dict[Result, str], result: Result, briefings: dict[Result, Briefing]) -> str:
    """A study that is given nothing takes what its decision was given."""
    if result in given or (own := briefings[result].content.advice) is None or own.waiting is None:
        return given.get(result, "")
    advice = {other: briefings[other].content.advice for other in given}
    return next((given[r] for r, a in advice.items() if a and a.decision == own.decision), "")


def _described(model: Any) -> Specification | None:
    if model is None:
        return None
    from pmdecide.model.specification import specification

    return specification(model)


def _with_model(methods: Methods | None, model: Specification | None) -> Methods | None:
    """What a result recorded stands, and so does a count of the data behind its draws."""
    own = methods.model if methods else None
    if model is None or (own is not None and (own.likelihood or own.priors)):
        return methods
    model = replace(model, observations=own.observations) if own else model
    return Methods(methods.estimator if methods else "", model)
