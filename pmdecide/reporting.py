"""Several results on one page."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

from pmdecide.display import page, text
from pmdecide.errors import InputError
from pmdecide.files import replacing
from pmdecide.results import Result

PACKAGES = ("pmdecide", "pymc", "pytensor", "arviz-stats", "numpy", "scipy", "xarray", "numba")
OTHER_FORMATS = {".pdf", ".docx", ".pptx", ".xlsx", ".png", ".svg"}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report:
    """One self-contained HTML page, made by `report`. It shows inline in a notebook.

    Attributes
    ----------
    title
        The heading of the page.
    results
        The results in the order shown, recommendations first.
    """

    title: str
    results: tuple[Result, ...]
    _body: str
    _text: str

    def to_html(self) -> str:
        """The whole page, as `save` writes it."""
        return page.document(self.title, self._body)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the page. A file that exists is replaced whole or not at all.

        Parameters
        ----------
        path
            The HTML file. If it exists, it keeps its permissions.

        Returns
        -------
        pathlib.Path
            The file that was written.
        """
        path = Path(path).expanduser()
        if path.suffix.lower() in OTHER_FORMATS:
            raise InputError(
                f"A report is an HTML page, so it can't be saved as {path.name!r}. Save it as "
                f"{path.stem + '.html'!r}; for a PDF, print that from a browser."
            )
        with replacing(path) as partial:
            partial.write_bytes(self.to_html().encode())
        return path

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._body


def report(
    *results: Result,
    title: str | None = None,
    units: str | Mapping[Result, str] = "",
    headings: Mapping[Result, str] | None = None,
    max_rows: int = 30,
) -> Report:
    """Put results on one page: recommendations first, a figure each, and the seeds and versions.

    Parameters
    ----------
    *results
        Any results of this package.
    title
        The heading of the page.
    units
        The units of losses and utilities, such as ``"$"`` or ``"hours"``. A dict from results to
        units labels only those results.
    headings
        A dict from results to the headings of their sections.
    max_rows
        The number of rows at which a table is cut.

    Returns
    -------
    Report

    Examples
    --------
    >>> dec.report(ship, stock, title="First quarter", units="$").save("q1.html")  # doctest: +SKIP
    """
    _check_results(results)
    if not isinstance(max_rows, int) or max_rows < 1:
        raise InputError(f"max_rows is {max_rows!r}. Pass a whole number of at least 1.")
    title = "Report" if title is None else str(title)
    units = dict.fromkeys(results, units) if isinstance(units, str) else units
    units, headings = _by_result("units", units, results), _by_result("headings", headings, results)

    sections = {r: _section(r, units.get(r, ""), headings.get(r)) for r in results}
    ordered = sorted(sections, key=lambda result: not sections[result].content.is_recommendation)
    shown = [sections[result] for result in ordered]
    versions = {name: version(name) for name in PACKAGES} | {"Python": platform.python_version()}
    return Report(
        title=title,
        results=tuple(ordered),
        _body=page.fragment(title, shown, versions, max_rows),
        _text=text.render_all(title, [(s.content, s.units) for s in shown]),
    )


def _check_results(results: tuple[object, ...]) -> None:
    if not results:
        raise InputError("There is nothing to report. Pass at least one result.")
    for position, result in enumerate(results, 1):
        if isinstance(result, Result):
            continue
        remedy = "Pass what decide(), bayes_factor() and the like return."
        if isinstance(result, list | tuple):
            remedy = "Unpack it: report(*results)."
        elif isinstance(result, str):
            remedy = "Pass a title by name: report(..., title=...)."
        raise InputError(
            f"Argument {position} of report() is a {type(result).__name__}, not a result. {remedy}"
        )


def _by_result(
    name: str, given: Mapping[Result, str] | None, results: tuple[Result, ...]
) -> dict[Result, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not set(given) <= set(results):
        raise InputError(
            f"The keys of {name} must be results in this report. Pass the results themselves, "
            f"as in {name}={{decision: '...'}}."
        )
    return {result: str(value) for result, value in given.items()}


def _section(result: Result, units: str, heading: str | None) -> page.Section:
    content = result.content()
    content = replace(content, title=heading or content.title)
    return page.Section(content, result.chart(), units, result.random_seed)
