"""An author's DataFrame as a table of a report, with the numbers as they wrote them."""

from typing import Any

import numpy as np
import pandas as pd

from pmdecide.display import rounding
from pmdecide.display.content import Cell, Table
from pmdecide.display.html import LABEL_WIDTH
from pmdecide.display.layout import Grid, grid
from pmdecide.display.style import PLAIN

MOST_COLUMNS = 14
"""About as many as a screen can hold."""

MOST_PLACES = 4
"""A column with more decimals than this was never rounded by its author."""


def table_of(frame: pd.DataFrame, max_rows: int) -> Grid:
    """An index that only counts the rows is left out."""
    shown = frame if len(frame) <= max_rows + 1 else frame.head(max_rows)
    columns = [(name, _cells(values)) for name, values in shown.items()]
    if not _only_counts(frame.index):
        levels = map(shown.index.get_level_values, range(frame.index.nlevels))
        columns = [(level.name, [*map(_label, level)]) for level in levels] + columns
    rows = list(zip(*(cells for _, cells in columns), strict=True))
    table = Table([_heading(name) for name, _ in columns], rows, "", len(frame) - len(rows))
    return grid(table, LABEL_WIDTH, PLAIN, max_rows, MOST_COLUMNS)


def _only_counts(index: pd.Index) -> bool:
    is_bare = index.name is None and index.dtype.kind in "iu"
    return is_bare and np.array_equal(np.sort(index), np.arange(len(index)))


def _heading(name: Any) -> str:
    parts = name if isinstance(name, tuple) else [name]
    return " ".join(str(_cell(part)) for part in parts if _cell(part) is not None).strip()


def _cells(values: pd.Series) -> list[Cell]:
    """Numbers that were rounded, as money is to cents, keep all their decimals."""
    cells = [*map(_cell, values)]
    if values.dtype.kind != "f":
        return cells
    numbers = values.dropna().to_numpy()
    if (np.abs(numbers) < 10.0**rounding.PLAIN_EXPONENTS.stop).all():
        for places in range(MOST_PLACES + 1):
            if (numbers.round(places) == numbers).all():
                return [None if x is None else _to_places(x, places) for x in cells]
    return cells


def _to_places(number: Any, places: int) -> Cell:
    return f"{number + 0.0:,.{places}f}" if places else int(number)


def _label(value: Any) -> Cell:
    """A whole number here is a name, such as a postcode, and its digits are not grouped."""
    return str(value) if isinstance(value, int | np.integer) else _cell(value)


def _cell(value: Any) -> Cell:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    is_date = isinstance(value, pd.Timestamp) and value == value.normalize()
    return value.date().isoformat() if is_date else value
