"""The studies to value, as sizes or as designs of any kind, and what each costs."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pmdecide.decisions.mistakes import check_arguments
from pmdecide.errors import InputError, LimitError
from pmdecide.wording import listed

MAX_SIZES = 1000
"""Each takes a regression of its own, so this many take minutes."""


def is_many(sizes: Any) -> bool:
    return isinstance(sizes, Iterable) and not isinstance(sizes, str) and _has_axes(sizes)


def _has_axes(value: Any) -> bool:
    return getattr(value, "ndim", 1) > 0


def read_sizes(sizes: Any, max_sizes: int) -> list[Any]:
    """Each size or design, in the order given."""
    if isinstance(sizes, pd.DataFrame):
        sizes = (row._asdict() for row in sizes.itertuples(index=False))
    given = list(islice(sizes, int(max_sizes) + 1)) if is_many(sizes) else [sizes]
    if len(given) > max_sizes:
        raise LimitError(
            f"There are more than max_sizes={max_sizes:,} sizes, and each needs a regression of "
            "its own. Value changes slowly with size, so try a few, as from np.geomspace, or "
            "raise max_sizes."
        )
    given = [_widened(size) for size in given]
    numbers: list[Any] = [size for size in given if isinstance(size, Real)]
    if not given or any(s is None for s in given) or not all(0 <= n < np.inf for n in numbers):
        raise InputError(
            f"sizes must be numbers, at least zero, or designs such as tuples, not {given[:8]!r}."
        )
    if len(numbers) == len(given):
        kind = int if all(number % 1 == 0 and number < 2**62 for number in numbers) else float
        return [kind(number) for number in numbers]
    return given


def _widened(design: Any) -> Any:
    """With whole numbers that can't wrap round, as NumPy's narrow ones do."""
    if hasattr(design, "dtype") and not _has_axes(design):
        return design.item()
    if hasattr(design, "dtype") and design.dtype.kind in "iu":
        return design.astype(np.int64)
    return _mapped(_widened, design)


def _mapped(function: Any, design: Any) -> Any:
    """A container of the same kind with the function applied to each item; else the design."""
    if type(design) is dict:
        return {name: function(item) for name, item in design.items()}
    if type(design) in (list, tuple):
        return type(design)(map(function, design))
    return design._make(map(function, design)) if hasattr(design, "_make") else design


def doubled(design: Any) -> Any:
    """A design of twice the size, which shows what in a study's result are its observations."""
    is_whole = getattr(design, "dtype", np.dtype(float)).kind == "i" or type(design) is int
    if is_whole or (isinstance(design, float) and design >= 1):
        return 2 * design
    return _mapped(doubled, design)


def label(design: Any) -> Any:
    """What stands for a design in an index: a number, a tuple of them, or text."""
    design = _widened(design)
    if isinstance(design, Mapping | pd.Series):
        return ", ".join(f"{name}={label(item)}" for name, item in design.items())
    if isinstance(design, list | tuple) or np.ndim(design):
        return tuple(map(label, design))
    return design if isinstance(design, Real | str) else str(design)


def by_label(given: Sequence[Any]) -> tuple[pd.Index, list[Any]]:
    """The distinct designs under their labels. Numbers are sorted, and others keep their order."""
    if all(isinstance(size, Real) for size in given):
        given = sorted(given)
    designs = {label(design): design for design in given}
    return pd.Index(list(designs), name="size", tupleize_cols=False), list(designs.values())


def read_costs(
    cost: Any, index: pd.Index, designs: Sequence[Any], given: Sequence[Any]
) -> np.ndarray | None:
    """One for each of `designs`. A list follows the order in which those were `given`."""
    if cost is None:
        return None
    if callable(cost):
        check_arguments(cost, "cost", str(index.name))
        costs = [cost(deepcopy(design)) for design in designs]
    else:
        if not isinstance(cost, Mapping | pd.Series):
            each = list(cost) if is_many(cost) else [cost]
            cost = (
                dict(zip(map(label, given), each, strict=False)) if len(each) == len(given) else {}
            )
        costs = [cost.get(key, np.nan) for key in index]
    if any(np.size(one) != 1 or not np.isfinite(np.asarray(one, float)).all() for one in costs):
        raise InputError(
            f"cost must give one finite number for each of {listed(index)}. For a cost for each "
            "observation, pass a function such as lambda size: 200 + 5 * size."
        )
    return np.array([np.asarray(one, float).item() for one in costs])
