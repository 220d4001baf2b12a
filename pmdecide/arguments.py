"""Checks on the numbers that users pass."""

from numbers import Real
from typing import Any

import numpy as np

from pmdecide.errors import InputError


def check_positive(**numbers: Any) -> None:
    for name, value in numbers.items():
        if not isinstance(value, Real) or not 0 < float(value) < np.inf:
            raise InputError(f"{name} is {value!r}. Pass a finite number above 0.")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """A count, which may be written as a float such as 1e6."""
    if not isinstance(value, Real) or not least <= float(value) < np.inf or float(value) % 1:
        raise InputError(f"{name} is {value!r}. Pass a whole number of at least {least:,}.")
    return int(float(value))


def check_limit(**limits: Any) -> None:
    """Infinity lifts a limit."""
    for name, value in limits.items():
        if not isinstance(value, Real) or not float(value) > 0:
            raise InputError(f"{name} is {value!r}. Pass a number above 0, or np.inf for no limit.")


def log_odds_of(name: str, probability: Any) -> float:
    """The log odds of a prior probability that the user gave."""
    if not isinstance(probability, Real) or not 0 < float(probability) < 1:
        raise InputError(
            f"{name} is {probability!r}. Pass a probability above 0 and below 1: no data can "
            "change one of exactly 0 or 1."
        )
    return float(np.log(float(probability)) - np.log1p(-float(probability)))
