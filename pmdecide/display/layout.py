"""Round and cut a `Content`, so that text and HTML say the same thing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from pmdecide.display import rounding
from pmdecide.display.content import (
    Cell,
    Check,
    Content,
    Estimate,
    Interval,
    Rounded,
    Sentence,
    Table,
)
from pmdecide.display.labels import printable, shorten
from pmdecide.display.style import PLAIN, Style

MAX_ROWS, MAX_COLUMNS = 12, 9
"""The rows and columns of a table that leave a printout on one screen."""

MAX_ASIDE = 16
"""A column of numbers is still aligned as one if its other cells are no longer than this."""

T = TypeVar("T")
_ROUNDED = re.compile(r"[-+<>]?[$€£¥]?([\d,]*\.?\d+(e-?\d+|%)?|inf)")
"""A number that its result has already rounded, and so has given as text."""


@dataclass(frozen=True)
class Piece:
    """A cell or a part of a sentence, in words. `error` is empty unless it is an estimate."""

    text: str
    error: str = ""
    is_number: bool = False

    def __str__(self) -> str:
        return f"{self.text} ± {self.error}" if self.error else self.text


@dataclass(frozen=True)
class Column:
    heading: str
    cells: list[Piece]

    @property
    def is_numeric(self) -> bool:
        """Numbers align right, even beside a few words such as "baseline"."""
        numbers = sum(cell.is_number or bool(_ROUNDED.fullmatch(cell.text)) for cell in self.cells)
        words = [cell.text for cell in self.cells if not cell.is_number]
        return numbers > 0 and all(len(text) <= MAX_ASIDE for text in words)

    @property
    def error_width(self) -> int:
        """The room that lines up the ± signs."""
        return max((len(f" ± {cell.error}") for cell in self.cells if cell.error), default=0)


@dataclass(frozen=True)
class Grid:
    title: str
    columns: list[Column]
    left_out: str


@dataclass(frozen=True)
class Layout:
    title: str
    conclusion: list[Piece]
    tables: list[Grid]
    assumptions: list[list[Piece]]
    verdict: str
    checks: list[Check]
    would_change: list[list[Piece]]


def lay_out(content: Content, label_width: int, style: Style, max_rows: int) -> Layout:
    """Everything that a display shows, as strings."""
    return Layout(
        title=printable(content.title),
        conclusion=sentence(content.conclusion, style),
        tables=[
            grid(table, label_width, style, max_rows) for table in content.tables if len(table.rows)
        ],
        # They give Monte Carlo errors, which three digits would hide.
        assumptions=_sentences(content.assumptions, replace(style, abbreviate=False), max_rows),
        verdict=_verdict(content.checks),
        checks=_checks(content.checks, max_rows),
        would_change=_sentences(content.would_change, style, max_rows),
    )


def sentence(pieces: Sentence, style: Style = PLAIN) -> list[Piece]:
    """The parts of a sentence, to be joined with nothing between them."""
    return [_piece(cell, style) for cell in ([pieces] if isinstance(pieces, str) else pieces)]


def _piece(cell: Cell, style: Style) -> Piece:
    if isinstance(cell, np.ndarray) and cell.ndim == 0:
        cell = cell[()]
    form = (printable(style.units), style.abbreviate) if getattr(cell, "in_units", False) else ()
    if isinstance(cell, Estimate):
        return Piece(*rounding.estimate(cell.value, cell.mcse, *form), is_number=True)
    if isinstance(cell, Rounded):
        return Piece(rounding.rounded(cell.value, cell.error, *form), is_number=True)
    if isinstance(cell, Interval):
        return Piece(rounding.interval(cell.lower, cell.upper, *form), is_number=True)
    if isinstance(cell, bool | np.bool_):
        return Piece("yes" if cell else "no")
    if isinstance(cell, int | np.integer) and not isinstance(cell, np.timedelta64):
        return Piece(rounding.whole(int(cell)), is_number=True)
    if isinstance(cell, float | np.floating):
        return Piece(rounding.exact(float(cell)), is_number=True)
    if isinstance(cell, str):
        return Piece(style.words(cell), is_number=style.is_amount(cell))
    return Piece("" if cell is None else printable(cell))


def _cut(items: Sequence[T], limit: int) -> tuple[list[T], int]:
    """The items to show and the number left out. A note saves no room over one more item."""
    kept = list(items if len(items) <= limit + 1 else items[:limit])
    return kept, len(items) - len(kept)


def _more(count: int, noun: str) -> str:
    return f"{count:,} more {noun}{'s' * (count != 1)}"


def _sentences(sentences: Sequence[Sentence], style: Style, limit: int) -> list[list[Piece]]:
    kept, hidden = _cut(sentences, max(limit, MAX_ROWS))
    return [sentence(s, style) for s in [*kept, *[f"… and {hidden:,} more."] * (hidden > 0)]]


def grid(
    table: Table, label_width: int, style: Style, max_rows: int, max_columns: int = MAX_COLUMNS
) -> Grid:
    """A table in words, cut to size."""
    rows, hidden_rows = _cut(table.rows, max_rows)
    headings, hidden_columns = _cut(table.columns, max_columns)
    columns = []
    for i, heading in enumerate(shorten((_piece(h, style).text for h in headings), label_width)):
        cells = _grouped_alike([_piece(row[i], style) for row in rows])
        texts = shorten((cell.text for cell in cells), label_width)
        cut = [c if c.is_number else Piece(t) for c, t in zip(cells, texts, strict=True)]
        columns.append(Column(heading, cut))
    counts = {"row": hidden_rows + table.omitted, "column": hidden_columns}
    left_out = " and ".join(_more(count, noun) for noun, count in counts.items() if count)
    return Grid(style.words(table.title), columns, left_out and f"… and {left_out}")


def _grouped_alike(cells: list[Piece]) -> list[Piece]:
    """1000 may be a year, but above 10,000 in one column it is a count."""
    if not any(cell.is_number and "," in cell.text for cell in cells):
        return cells
    return [
        replace(c, text=f"{int(c.text):,}") if c.is_number and c.text.lstrip("-").isdigit() else c
        for c in cells
    ]


def _verdict(checks: Sequence[Check]) -> str:
    distinct = set(checks)
    failed = sum(not check.passed for check in distinct)
    if failed:
        return f"{failed} of {len(distinct)} need{'s' * (failed == 1)} attention"
    return f"all {len(distinct)} passed" if len(distinct) > 1 else "passed"


def _checks(checks: Sequence[Check], limit: int) -> list[Check]:
    """Those that failed come first and are never cut. Results built on results repeat some."""
    ordered = sorted(dict.fromkeys(checks), key=lambda check: bool(check.passed))
    failed = sum(not check.passed for check in ordered)
    kept, hidden = _cut(ordered, max(limit, MAX_ROWS, failed))
    shown = [Check(printable(c.name), bool(c.passed), printable(c.detail)) for c in kept]
    return shown + [Check(f"… and {_more(hidden, 'check')}", True, "")] * (hidden > 0)
