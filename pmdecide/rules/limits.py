"""Limits on the work that is asked for, checked before any of it is done."""

from typing import Any

import numpy as np

from pmdecide.errors import InputError, LimitError

MIN_DRAWS = 100
MAX_VALUES = 1e10


def check_draws(draws: Any, name: str = "draws", least: int = MIN_DRAWS) -> int:
    if not least <= draws < np.inf or draws != int(draws):
        raise InputError(f"{name} must be a whole number of at least {least:,}, not {draws!r}.")
    return int(draws)


def check_work(data_sets: int, width: int, max_values: float) -> None:
    if (values := data_sets * width) > max_values:
        raise LimitError(
            f"{data_sets:,} data sets of {width:,} values each make {values:.2g} values, past "
            f"max_values={max_values:.2g}. Use fewer draws or grid points, observe a sufficient "
            "statistic, or raise max_values."
        )


def check_comparison(points: int, draws: int, width: int, rules: int, max_values: float) -> None:
    """The rules' joint errors are kept in memory, so each counts as a hundred values."""
    check_work(points * draws, width + rules, max_values)
    if 100 * points * rules**2 > max_values:
        raise LimitError(
            f"The joint errors of {rules:,} rules at {points:,} points are past max_values="
            f"{max_values:.2g}. Use fewer rules or points, or raise max_values."
        )
