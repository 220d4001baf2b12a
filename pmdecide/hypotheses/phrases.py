"""What a function of the draws says, in the notation of a printout: ``delta > 0``.

The function is called once on draws that have no values, and only record what is done to them. So
the numbers that it closes over are shown, and no source code is needed.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from numpy.lib.mixins import NDArrayOperatorsMixin

from pmdecide.display import rounding

# A longer phrase would crowd the conclusion that it stands in.
MAX_LENGTH = 90
EITHER, BOTH, COMPARISON, SUM, PRODUCT, SIGN, POWER, ATOM = range(8)
OPERATORS = {
    "bitwise_or": (" or ", EITHER),
    "logical_or": (" or ", EITHER),
    "bitwise_and": (" and ", BOTH),
    "logical_and": (" and ", BOTH),
    "less": (" < ", COMPARISON),
    "less_equal": (" <= ", COMPARISON),
    "greater": (" > ", COMPARISON),
    "greater_equal": (" >= ", COMPARISON),
    "equal": (" = ", COMPARISON),
    "not_equal": (" != ", COMPARISON),
    "add": (" + ", SUM),
    "subtract": (" - ", SUM),
    "multiply": (" * ", PRODUCT),
    "divide": (" / ", PRODUCT),
    "matmul": (" @ ", PRODUCT),
    "power": ("^", POWER),
}
OPPOSITES = {" < ": " >= ", " > ": " <= ", " = ": " != "}
OPPOSITES |= {second: first for first, second in OPPOSITES.items()}
# Where one of these is NaN, a comparison and its opposite are both false.
MAY_BE_NAN = re.compile(r"\b(log(2|10|1p)?|logit|sqrt|arc\w+)\(|\^(?!\d+\b(?!\.))")
# Methods that are shown as functions, of the array and of any dimension that they are given.
METHODS = {"all", "any", "diff", "max", "mean", "median", "min", "prod", "std", "sum", "var"}
METHODS |= {"argmax", "argmin", "idxmax", "idxmin"}


@dataclass(frozen=True, eq=False)
class Phrase(NDArrayOperatorsMixin):
    """An expression, how tightly it binds, and its opposite if that is as simple."""

    text: str
    binding: int = ATOM
    negation: str = ""

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def __iter__(self) -> Any:
        raise TypeError("A phrase has no length.")

    def __array__(self, *given: Any, **options: Any) -> Any:
        # In an array of objects, `np.max` would pick one phrase and lose the others.
        raise TypeError("A phrase has no values.")

    def __bool__(self) -> bool:
        raise TypeError("A phrase is neither true nor false.")

    @property
    def values(self) -> "Phrase":
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        name, parts = ufunc.__name__, [_phrase(x) for x in given]
        if name in OPERATORS:
            sign, binding = OPERATORS[name]
            left = parts[0].within(binding + (binding in (COMPARISON, POWER)))
            right = parts[1].within(binding + 1)
            has_opposite = sign in OPPOSITES and not MAY_BE_NAN.search(f"{left} {right}")
            negation = f"{left}{OPPOSITES[sign]}{right}" if has_opposite else ""
            return Phrase(f"{left}{sign}{right}", binding, negation)
        if name in ("invert", "logical_not"):
            return Phrase(f"not {parts[0].within(ATOM)}", COMPARISON, parts[0].text)
        if name == "negative":
            return Phrase(f"-{parts[0].within(POWER)}", SIGN)
        inner = ", ".join(part.text for part in parts)
        return Phrase(f"|{inner}|" if name == "absolute" else f"{name}({inner})")

    def __getitem__(self, key: Any) -> "Phrase":
        """Positions count the chain and the draw too, so only those after ``...`` are shown."""
        if not isinstance(key, tuple) or key[0] is not Ellipsis:
            raise TypeError("These positions are not a variable's own.")
        return self._element(key[1:], "#")

    def _element(self, labels: Any, mark: str = "") -> "Phrase":
        """A position is marked, since a label may be another number."""
        if any(isinstance(label, slice | dict) for label in labels):
            raise TypeError("A range has no short name.")
        shown = [", ".join(f"{mark}{each}" for each in np.ravel(label)) for label in labels]
        return Phrase(f"{self.within(ATOM)}[{', '.join(shown)}]")

    def sel(self, indexers: Any = None, drop: bool = False, **labels: Any) -> "Phrase":
        if "method" in labels:
            raise TypeError("The label that is found may not be the one that is given.")
        return self._element([*(indexers or labels).values()])

    def isel(self, indexers: Any = None, drop: bool = False, **positions: Any) -> "Phrase":
        return self._element([*(indexers or positions).values()], "#")

    def __getattr__(self, name: str) -> Callable[..., "Phrase"]:
        if name not in METHODS:
            raise AttributeError(name)

        def method(dim: Any = None) -> Phrase:
            if isinstance(dim, Real):
                raise TypeError("An axis has no name.")
            is_said = dim is None or name in ("all", "any")
            return Phrase(f"{name}({self.text}{'' if is_said else f' over {dim}'})")

        return method


def _phrase(value: Any) -> Phrase:
    if isinstance(value, Phrase):
        return value
    if isinstance(value, xr.DataArray) and value.ndim == 1 and value.indexes:
        # These are matched by label, so their order says nothing.
        pairs = value.to_series().items()
        return Phrase(f"({', '.join(f'{label}: {_phrase(x).text}' for label, x in pairs)})")
    if isinstance(value, np.ndarray | xr.DataArray) and value.size <= MAX_LENGTH:
        return _phrase(np.asarray(value).tolist())
    if isinstance(value, Real):
        return Phrase(rounding.exact(float(value)), SIGN if value < 0 else ATOM)
    if isinstance(value, list | tuple):
        return Phrase(f"({', '.join(_phrase(each).text for each in value)})")
    if isinstance(value, str):
        return Phrase(value)
    raise TypeError("This has no short name.")


class _Draws:
    def __getitem__(self, name: str) -> Phrase:
        return Phrase(name)

    def __getattr__(self, name: str) -> Phrase:
        return Phrase(name)


def phrase_of(function: Callable[[Any], Any]) -> Phrase | None:
    """The name of a function made with `def`, or else what it computes, if that can be said."""
    if (name := getattr(function, "__name__", "<lambda>")) != "<lambda>":
        return Phrase(name)
    with suppress(Exception):
        if len((found := _phrase(function(_Draws()))).text) <= MAX_LENGTH:
            return found
    return None
