"""A cached property that can't deadlock."""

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
