"""A result or a report as plain text."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from pmdecide.display import document as doc
from pmdecide.display.content import Check, Content
from pmdecide.display.labels import printable
from pmdecide.display.layout import MAX_ROWS, Column, Grid, Piece, lay_out
from pmdecide.display.style import PLAIN, Style

WIDTH, LABEL_WIDTH = 88, 40
"""In characters: of a line, and of one label, which so leaves over half of it for numbers."""

_GLUE = "\x00"
"""Stands in for the spaces at which no line may break. No label contains it."""


def render(content: Content, style: Style = PLAIN) -> str:
    """The conclusion, the numbers, the assumptions, the checks and what would change the answer."""
    layout = lay_out(content, LABEL_WIDTH, style, MAX_ROWS)
    blocks = [
        [layout.title, _wrap(_join(layout.conclusion))],
        *map(_table, layout.tables),
        _bullets("Assumptions", layout.assumptions),
        [f"Checks: {layout.verdict}", *map(_check, layout.checks)] if layout.checks else [],
        _bullets("What would change the answer", layout.would_change),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def write(title: str, blocks: Sequence[doc.Block]) -> str:
    """A report, with a line in place of each figure."""
    return "\n\n".join("\n".join(_block(block)) for block in [doc.Heading(title, 1), *blocks])


def _block(block: doc.Block) -> list[str]:
    match block:
        case doc.Heading():
            rule = {1: "=", 2: "-"}.get(block.level)
            return [block.text, rule * min(cell_len(block.text), WIDTH)] if rule else [block.text]
        case doc.Paragraph():
            return [_wrap(_join(block.pieces))]
        case doc.Callout():
            return [_wrap(_join(part)) for part in [block.verdict, *block.paragraphs] if part]
        case doc.Bullets():
            return _bullets("", block.sentences)[1:]
        case doc.Checks():
            return [f"Checks: {block.verdict}", *map(_check, block.checks)]
        case doc.Listing():
            return [f"  {line}" for line in block.lines]
        case doc.Prose():
            return [*map(printable, textwrap.dedent(block.source).strip().splitlines())]
        case Grid():
            return _table(block)
    return [f"[Figure: {block.description}]"]


def _join(pieces: list[Piece]) -> str:
    text = "".join(str(p).replace(" ", _GLUE) if p.is_number else p.text for p in pieces)
    return text.replace(" = ", f"{_GLUE}={_GLUE}")


def _wrap(text: str, marker: str = "") -> str:
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=marker,
        subsequent_indent=" " * len(marker),
        break_long_words=False,
        break_on_hyphens=False,
    ).replace(_GLUE, " ")


def _bullets(heading: str, sentences: list[list[Piece]]) -> list[str]:
    return [heading, *(_wrap(_join(s), "  - ") for s in sentences)] if sentences else []


def _check(check: Check) -> str:
    return _wrap(str(check), "  ok  " if check.passed else "  !!  ")


def _table(grid: Grid) -> list[str]:
    rows = ["  " + "  ".join(row) for row in zip(*map(_column, grid.columns), strict=True)]
    return [line.rstrip() for line in [grid.title, *rows, f"  {grid.left_out}"] if line.strip()]


def _column(column: Column) -> list[str]:
    room = column.error_width
    cells = [c.text + (f" ± {c.error}" if c.error else "").ljust(room) for c in column.cells]
    width = max(map(cell_len, [column.heading, *cells]))

    def pad(text: str) -> str:
        space = " " * (width - cell_len(text))
        return space + text if column.is_numeric else text + space

    return [pad(column.heading), "-" * width, *map(pad, cells)]
