"""Users' constraints, as functions from a flat action to slacks that must not be negative."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pmdecide.decisions.mistakes import check_arguments
from pmdecide.errors import ActionError, InputError
from pmdecide.numerics.region import Constraint


def read_constraints(given: Any, as_action: Callable[[np.ndarray], Any]) -> list[Constraint]:
    """Read functions, SciPy's dicts and constraint classes, alone, in a list or named in a dict."""
    if given is None:
        return []
    if callable(given) or hasattr(given, "lb") or (isinstance(given, Mapping) and "fun" in given):
        given = [given]
    if not isinstance(given, Mapping):
        given = {f"constraint {i + 1}": item for i, item in enumerate(given)}
    return [c for name, item in given.items() for c in _read(str(name), item, as_action)]


def _read(name: str, item: Any, as_action: Callable[[np.ndarray], Any]) -> list[Constraint]:
    def on_points(function: Callable[..., Any], *args: Any) -> Callable[[np.ndarray], np.ndarray]:
        check_arguments(function, f"constraint {name!r}", "action", *map(repr, args))

        def values(point: np.ndarray) -> np.ndarray:
            try:
                with np.errstate(all="ignore"):
                    found = np.ravel(function(as_action(point), *args))
            except KeyError as error:
                raise ActionError(
                    f"{name!r} looked up a label that the action does not have: {error}. Use "
                    "those of the action's coords."
                ) from error
            if found.dtype.kind not in "biuf" or np.isnan(found).any():
                raise ActionError(
                    f"{name!r} returned {found} at the action {point}. It must return numbers "
                    "everywhere within the bounds, at least zero where the action is allowed."
                )
            return found

        return values

    if callable(item):
        return [Constraint(name, on_points(item))]
    if isinstance(item, Mapping) and item.get("type") in ("eq", "ineq"):
        slack = on_points(item["fun"], *item.get("args", ()))
        return [Constraint(name, slack, equality=item["type"] == "eq")]
    if hasattr(item, "lb"):
        values = on_points(item.fun) if hasattr(item, "fun") else lambda point: item.A @ point
        return _between(name, values, *np.broadcast_arrays(np.ravel(item.lb), np.ravel(item.ub)))
    raise InputError(
        f"{name!r} is a {type(item).__name__}. Give a function of the action that is at least "
        "zero where the action is allowed, or one of SciPy's constraints."
    )


def _between(
    name: str, values: Callable[[np.ndarray], np.ndarray], lower: np.ndarray, upper: np.ndarray
) -> list[Constraint]:
    def side(limit: np.ndarray, sign: int, rows: np.ndarray, equality: bool) -> list[Constraint]:
        def slack(point: np.ndarray) -> np.ndarray:
            gap = sign * (limit - values(point))
            return gap[np.broadcast_to(rows, gap.shape)]

        return [Constraint(name, slack, equality)] if rows.any() else []

    equal = lower == upper
    return [
        *side(upper, 1, equal, True),
        *side(upper, 1, ~equal & np.isfinite(upper), False),
        *side(lower, -1, ~equal & np.isfinite(lower), False),
    ]
