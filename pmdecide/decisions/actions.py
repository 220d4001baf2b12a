"""Action sets as users state them: a list, or a labelled box of numbers with constraints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar


@dataclass(frozen=True, eq=False)
class Bounded:
    """What `Continuous` and `Integer` share."""

    lower: Any
    upper: Any
    _: KW_ONLY
    coords: Mapping[str, Any] | None = None
    total: float | None = None
    max_total: float | None = None
    constraints: Sequence[Any] | Mapping[str, Any] | Callable[..., Any] = ()
    integer: ClassVar[bool]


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
