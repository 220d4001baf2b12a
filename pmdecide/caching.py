"""A cached property that can't deadlock, and a cached function that can be pickled."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):  # noqa: TID251
    """Python 3.11 holds one lock for all instances while it computes. Later versions hold none.

    Two threads that took that lock and the lock on graphs in opposite orders would wait for ever.
    """

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


class Memo:
    """As `functools.cache`, but it can be pickled along with a local function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._found: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *arguments: Any) -> Any:
        if arguments not in self._found:
            self._found[arguments] = self._function(*arguments)
        return self._found[arguments]
