"""Checks on the numbers, names and labels that users pass."""

from collections.abc import Iterable, Mapping, Sized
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


def as_names(name: str, value: Any) -> list[str]:
    """One name, or any collection of them."""
    # A PyMC variable claims to be iterable.
    is_one = isinstance(value, str) or not isinstance(value, Iterable) or hasattr(value, "owner")
    names = [value] if is_one else list(value)
    if wrong := [each for each in names if not isinstance(each, str)]:
        raise InputError(f"{name} holds a {type(wrong[0]).__name__}. Pass names, as text.")
    return names


def as_dict(name: str, value: Any) -> dict[Any, Any]:
    if value is not None and not hasattr(value, "keys"):
        raise InputError(f"{name} is a {type(value).__name__}. Pass a dict.")
    return {} if value is None else dict(value)


def as_coords(coords: Any) -> dict[Any, Any]:
    """The labels of each dimension."""
    given = {} if coords is None else coords
    if not isinstance(given, Mapping) or not all(isinstance(x, Sized) for x in given.values()):
        raise InputError(
            "coords must give the labels of each dimension, as {'obs': range(10)} does."
        )
    return dict(given)
