"""Action sets: as users state them, and as rows of numbers that a solver can work on."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.arguments import (
    Numbers,
    as_coords,
    check_arguments,
    check_fields,
    is_many,
    is_numbers,
)
from pmdecide.caching import cached_property
from pmdecide.decisions.inputs.labels import Layout, numbered
from pmdecide.errors import ActionError, InfeasibleError, InputError
from pmdecide.optimize.constrained import Constraint, Region
from pmdecide.wording import listed, plain

ACTION = "action"
"""The dimension along which a loss is given many actions at once."""


@dataclass(frozen=True, eq=False)
class Bounded:
    """What `Continuous` and `Integer` share."""

    lower: Numbers | None
    upper: Numbers | None
    _: KW_ONLY
    coords: Mapping[str, Any] | None = None
    total: float | None = None
    max_total: float | None = None
    constraints: Any = ()
    integer: ClassVar[bool]

    def __post_init__(self) -> None:
        check_fields(self)
        as_coords(self.coords)


class Continuous(Bounded):
    """A real number, or a labelled vector of them, between bounds.

    Parameters
    ----------
    lower, upper
        Inclusive bounds: a number, or one for each label as a DataArray, Series, dict or list.
        ``None`` and infinity leave that side open.
    coords
        The dimensions and labels of a vector, such as ``{"store": stores}``. The loss then gets
        a DataArray. With ``per=`` they default to those of the draws.
    total, max_total
        What the components must add up to, exactly or at most.
    constraints
        Functions of the action that are at least zero where it is allowed, as in SciPy:
        ``lambda a: budget - (price * a).sum()``. SciPy's constraint dicts, `LinearConstraint` and
        `NonlinearConstraint` work too, and a dict of constraints gives them names.

    Examples
    --------
    >>> price = Continuous(5, 20)
    >>> spend = Continuous(0, None, coords={"channel": ["tv", "web"]}, total=1e6)
    """

    integer = False


class Integer(Bounded):
    """A whole number, or a labelled vector of them. It takes the arguments of `Continuous`.

    Examples
    --------
    >>> stock = Integer(0, 120, coords={"store": ["north", "south"]}, max_total=150)
    """

    integer = True


@dataclass(frozen=True, eq=False)
class Choices:
    """A finite action set. A point is a row that holds the position of one action."""

    items: Any

    @property
    def points(self) -> np.ndarray:
        return np.arange(len(self.items))[:, None]

    @cached_property
    def values(self) -> np.ndarray:
        """The actions as an array, of objects unless all are strings or all are numbers."""
        kinds = set(map(type, self.items))
        if any(all(issubclass(kind, base) for kind in kinds) for base in (str, Real)):
            return np.array(self.items)
        return np.fromiter(self.items, dtype=object, count=len(self.items))

    @property
    def index(self) -> np.ndarray:
        """Labels for a table: the actions themselves if they are strings or numbers."""
        if self.values.dtype != object:
            return self.values
        return np.array(numbered([self.label(point) for point in self.points]))

    def one(self, point: np.ndarray) -> Any:
        return self.items[int(point[0])]

    def many(self, points: np.ndarray) -> xr.DataArray | None:
        if self.values.dtype == object:
            return None
        return xr.DataArray(self.values[points[:, 0].astype(int)], dims=ACTION)

    def label(self, point: np.ndarray) -> str:
        item = self.one(point)
        if isinstance(item, xr.DataArray):
            return str(item.values.tolist())
        if isinstance(item, float):  # In full if it was typed, and rounded if it was computed.
            return min(
                f"{item:.12g}", f"{item:.6g}", key=lambda text: (float(text) != item, len(text))
            )
        return str(getattr(item, "__name__", item))

    def position(self, action: Any, what: str) -> int:
        action = plain(action)
        for position, item in enumerate(self.items):
            if item is action or _equal(item, action):
                return position
        raise ActionError(
            f"{what} {action!r} is not one of the actions ({listed(self.items)}). Pick one of "
            "them, or add it to the list."
        )


@dataclass(frozen=True, eq=False)
class Plans(Choices):
    """An item for each unit, given together. A point holds their positions, or one for all."""

    layout: Layout

    def one(self, point: np.ndarray) -> Any:
        return self.layout.array(self.values[np.broadcast_to(point, self.layout.size).astype(int)])

    def many(self, points: np.ndarray) -> None:
        return None

    def label(self, point: np.ndarray) -> str:
        names = [Choices(self.items).label(position) for position in np.unique(point)[:, None]]
        return listed(names, show=str)


def _equal(item: Any, action: Any) -> bool:
    if item is pd.NA or action is pd.NA:
        return False
    if isinstance(item, float) and isinstance(action, Real):
        return bool(np.isclose(item, float(action), rtol=1e-12, atol=0))
    if isinstance(item, np.ndarray | xr.DataArray | pd.Series):
        return np.array_equal(item, action)
    return bool(np.all(item == action))


@dataclass(frozen=True, eq=False)
class Box:
    """A `Continuous` or `Integer` set with its labels settled. A point is the action, flat.

    The region's upper bounds are cut to what a total allows, and `stated_upper` are the user's.
    """

    layout: Layout
    region: Region
    stated_upper: np.ndarray

    def one(self, point: np.ndarray) -> Any:
        return self.layout.wrap(self._typed(point))

    def many(self, points: np.ndarray) -> xr.DataArray:
        return self.layout.array(self._typed(points), (ACTION,))

    def _typed(self, points: np.ndarray) -> np.ndarray:
        return points.astype(np.int64 if self.region.integer else float)

    def label(self, point: np.ndarray) -> str:
        numbers = ", ".join(f"{value:.6g}" for value in point[:6]) + ", ..." * (len(point) > 6)
        return f"({numbers})" if self.layout.dims else numbers

    def point(self, action: Any, what: str) -> np.ndarray:
        if not is_numbers(action):
            raise ActionError(f"{what} is {action!r}. Give a number, or one for each label.")
        point = self.layout.flat(action, what.lower()).astype(float)
        if broken := self.region.broken(point):
            raise ActionError(
                f"{what} {self.label(point)} does not keep to {broken}. Give an action from the "
                "action set, or widen the set."
            )
        return point


Space = Choices | Box


def action_space(actions: Any, units: Layout | None = None) -> Space:
    """Check an action set. `units` gives the dimensions along which each unit has its own."""
    if isinstance(actions, Bounded):
        return _box(actions, units or Layout({}))
    if isinstance(actions, Mapping) or not is_many(actions):
        raise InputError(
            f"actions must be a list, Continuous(...) or Integer(...), not {actions!r}."
        )
    if isinstance(actions, set | frozenset):
        actions = sorted(actions, key=str)
    is_numpy = isinstance(actions, np.ndarray | xr.DataArray) and actions.ndim == 1
    if is_numpy and actions.dtype.kind not in "mM":
        items: Any = np.asarray(actions).tolist()
    else:
        items = actions if isinstance(actions, range) else [plain(item) for item in actions]
    if not len(items):
        raise ActionError("The list of actions is empty. Give at least one action.")
    return Choices(items)


def _box(actions: Bounded, units: Layout) -> Box:
    layout = _layout(actions, units)
    lower, upper = (
        layout.flat(default if bound is None else bound, f"the {side} bound").astype(float)
        for bound, default, side in [
            (actions.lower, -np.inf, "lower"),
            (actions.upper, np.inf, "upper"),
        ]
    )
    given = np.stack([lower, upper], axis=1)
    if actions.integer:
        lower, upper = np.ceil(lower), np.floor(upper)
    if len(empty := np.flatnonzero(~(lower <= upper) | (lower == np.inf) | (upper == -np.inf))):
        kind, (low, high) = "whole number" if actions.integer else "action", given[empty[0]]
        raise ActionError(
            f"No {kind} lies between the bounds {low:g} and {high:g}"
            f"{layout.where(empty[0])}. Correct the bounds."
        )
    total, stated = _total(actions, lower.sum(), upper.sum()), upper
    if total is not None and np.isfinite(lower).all():
        upper = np.clip(lower + (total - lower.sum()), lower, upper)
    constraints = _read_constraints(actions.constraints, layout.wrap)
    exact = actions.total is not None
    return Box(layout, Region(lower, upper, actions.integer, total, exact, constraints), stated)


def _layout(actions: Bounded, units: Layout) -> Layout:
    indexes = dict(units.indexes)
    for bound in (actions.lower, actions.upper):
        if isinstance(bound, xr.DataArray):
            indexes = {**indexes, **Layout.of(bound, bound.dims).indexes, **indexes}
    for dim, labels in (actions.coords or {}).items():
        indexes[dim] = pd.Index(labels.values if isinstance(labels, xr.DataArray) else labels)
        if not len(indexes[dim]) or not indexes[dim].is_unique:
            raise ActionError(f"The labels of {dim!r} are empty or repeated. List each one once.")
    return Layout(indexes)


def _total(actions: Bounded, least: float, most: float) -> float | None:
    if actions.total is not None and actions.max_total is not None:
        raise InputError("Both total and max_total were given. Keep one of them.")
    exact = actions.total is not None
    given = actions.total if exact else actions.max_total
    if given is None or (not exact and given == np.inf):
        return None
    total = float(np.floor(given) if actions.integer else given)
    slack = 1e-12 * abs(total)
    if not total >= least - slack or (exact and (total > most + slack or total != given)):
        raise InfeasibleError(
            f"No action is feasible: {'total' if exact else 'max_total'} is {given:g}, but the "
            f"{'whole numbers' if actions.integer else 'components'} within the bounds add up to "
            f"between {least:g} and {most:g}. Change the total or the bounds."
        )
    return max(total, float(least))  # The bounds may use it up, and a rounding error more.


def _read_constraints(given: Any, as_action: Callable[[np.ndarray], Any]) -> list[Constraint]:
    """Read functions, SciPy's dicts and constraint classes, alone, in a list or named in a dict."""
    if given is None:
        return []
    if not is_many(given) or (isinstance(given, Mapping) and "fun" in given):
        given = [given]
    if not isinstance(given, Mapping):
        given = {f"constraint {i + 1}": item for i, item in enumerate(given)}
    return [c for name, item in given.items() for c in _constraint(str(name), item, as_action)]


def _constraint(name: str, item: Any, as_action: Callable[[np.ndarray], Any]) -> list[Constraint]:
    def on_points(function: Callable[..., Any], *args: Any) -> Callable[[np.ndarray], np.ndarray]:
        check_arguments(function, f"constraint {name!r}", "action", *map(repr, args))

        def values(point: np.ndarray) -> np.ndarray:
            try:
                with np.errstate(all="ignore"):
                    found = np.ravel(function(as_action(point.copy()), *args))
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

    def stated(function: Callable[..., Any], *args: Any, equality: bool = False) -> Constraint:
        return Constraint(
            name,
            on_points(function, *args),
            equality,
            stated=lambda action: function(action, *args),
            names=lambda point: _row_names(name, function(as_action(point.copy()), *args)),
        )

    if callable(item):
        return [stated(item)]
    if isinstance(item, Mapping) and item.get("type") in ("eq", "ineq"):
        return [stated(item["fun"], *item.get("args", ()), equality=item["type"] == "eq")]
    if hasattr(item, "lb"):
        levels = stated(item.fun) if hasattr(item, "fun") else _by_matrix(name, item.A)
        return _between(levels, *np.broadcast_arrays(np.ravel(item.lb), np.ravel(item.ub)))
    raise InputError(
        f"{name!r} is a {type(item).__name__}. Give a function of the action that is at least "
        "zero where the action is allowed, or one of SciPy's constraints."
    )


def _row_names(name: str, result: Any) -> list[str]:
    """By the labels of a constraint's result, or else by position."""
    if np.size(result) == 1:
        return [name]
    is_labelled = isinstance(result, xr.DataArray | pd.Series)
    labelled = xr.DataArray(result if is_labelled else np.ravel(result))
    return Layout.of(labelled, labelled.dims).names(name)


def _by_matrix(name: str, matrix: Any) -> Constraint:
    return Constraint(name, lambda x: matrix @ x, names=lambda x: _row_names(name, matrix @ x))


def _between(levels: Constraint, lower: np.ndarray, upper: np.ndarray) -> list[Constraint]:
    """`levels` gives the values that the bounds are on. Each row keeps its name."""

    def side(limit: np.ndarray, sign: int, rows: np.ndarray, equality: bool) -> list[Constraint]:
        def own(values: np.ndarray) -> np.ndarray:
            return values[np.broadcast_to(rows, values.shape)]

        found = replace(
            levels,
            slack=lambda point: own(sign * (limit - levels.slack(point))),
            equality=equality,
            names=lambda point: own(np.array(levels.row_names(point))).tolist(),
        )
        return [found] if rows.any() else []

    equal = lower == upper
    return [
        *side(upper, 1, equal, True),
        *side(upper, 1, ~equal & np.isfinite(upper), False),
        *side(lower, -1, ~equal & np.isfinite(lower), False),
    ]
