"""A result as plain text."""

import textwrap
from collections.abc import Iterable

from rich.cells import cell_len

from pmdecide.display.content import Check, Content
from pmdecide.display.labels import printable
from pmdecide.display.layout import MAX_ROWS, Column, Grid, Piece, lay_out

WIDTH = 88
LABEL_WIDTH = 40
_GLUE = "\x00"
"""Stands in for the spaces at which no line may break. No label contains it."""


def render(content: Content, units: str = "") -> str:
    """The conclusion, the numbers, the assumptions, the checks and what would change the answer."""
    layout = lay_out(content, LABEL_WIDTH, units, MAX_ROWS)
    blocks = [
        [layout.title, _wrap(_join(layout.conclusion))],
        *map(_table, layout.tables),
        _bullets("Assumptions", layout.assumptions),
        [f"Checks: {layout.verdict}", *map(_check, layout.checks)] if layout.checks else [],
        _bullets("What would change the answer", layout.would_change),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def render_all(title: str, sections: Iterable[tuple[Content, str]]) -> str:
    """Several results under one title, each given with its units."""
    rule = f"\n\n{'=' * WIDTH}\n"
    return rule.join([printable(title), *(render(content, units) for content, units in sections)])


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
    text = ": ".join(filter(None, [check.name, check.detail]))
    return _wrap(text, "  ok  " if check.passed else "  !!  ")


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
