"""Labels in words, for messages and printouts."""

import re
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import numpy as np

OURS, ACTION_NAME, LABEL, NOUN = "", "action", "label", "noun"
"""The roles of the parts of a `Phrase`."""


class Phrase(str):
    """Text that knows which of its parts the author of a report may reword.

    Each part is a role and its text. ``+`` keeps the parts; an f-string gives plain text.
    """

    parts: tuple[tuple[str, str], ...]

    def __new__(cls, *parts: tuple[str, str]) -> "Phrase":
        phrase = super().__new__(cls, "".join(text for _, text in parts))
        phrase.parts = tuple((role, str(text)) for role, text in parts if text)
        return phrase

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.parts

    def __add__(self, other: str) -> "Phrase":
        if not isinstance(other, str):
            return NotImplemented
        return Phrase(*self.parts, *parts_of(other))

    def __radd__(self, other: str) -> "Phrase":
        if not isinstance(other, str):
            return NotImplemented
        return Phrase(*parts_of(other), *self.parts)


def parts_of(text: object) -> tuple[tuple[str, str], ...]:
    return text.parts if isinstance(text, Phrase) else ((OURS, str(text)),)


def labelled(name: object) -> str:
    """A user's name for something other than an action, which a report may replace."""
    return Phrase((LABEL, str(name)))


def uncapitalised(sentence: str) -> str:
    """One of our sentences, to follow other words."""
    return _recased(sentence, str.lower)


def capitalised(words: str) -> str:
    return _recased(words, str.upper)


def _recased(text: str, case: Callable[[str], str]) -> str:
    """A user's name for something keeps its own case."""
    (role, first), *rest = parts_of(text)
    return Phrase((role, first if role else case(first[:1]) + first[1:]), *rest)


def with_noun(text: str) -> Phrase:
    """Our own words, in which "utility" and "loss" may be given another name."""
    pieces = re.split(r"\b([Uu]tility|[Ll]oss)\b", text)
    return Phrase(*((NOUN if i % 2 else OURS, piece) for i, piece in enumerate(pieces)))


def plain(value: Any) -> Any:
    """A NumPy or xarray scalar as a Python one, and anything else as it is."""
    dtype = getattr(value, "dtype", None)
    is_scalar = isinstance(dtype, np.dtype) and dtype.kind not in "mM" and value.ndim == 0
    return value.item() if is_scalar else value


def listed(labels: Iterable[Any], most: int = 5, show: Callable[[Any], str] = repr) -> str:
    """Such as "'a', 'b' and 'c'", or "'a', 'b' and 7 more". With `show=str` there are no quotes."""
    labels = list(labels)
    shown = labels if len(labels) <= most + 1 else labels[:most]
    words = [show(plain(label)) for label in shown]
    if len(shown) < len(labels):
        words.append(f"{len(labels) - most:,} more")
    if len(words) < 2:
        return words[0] if words else ""
    return reduce(lambda first, second: first + ", " + second, words[:-1]) + " and " + words[-1]
