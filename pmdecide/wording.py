"""Labels in words, for messages and printouts."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np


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
    return " and ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)
