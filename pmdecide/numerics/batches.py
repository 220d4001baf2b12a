"""Split work on many points into batches that fit the cache, and run them on all cores."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from pmdecide.numerics.heap import keep_freed_arrays

T = TypeVar("T")

CACHE_ELEMENTS = 2**16
MEMORY_ELEMENTS = 2**21
# NumPy is slow along a last axis that is shorter than this, unless its length is 1.
SHORTEST_BATCH = 16

_thread = threading.local()

keep_freed_arrays()


def batch_size(width: int) -> int:
    """How many points to take at a time, when the largest array has `width` elements for each."""
    if width * SHORTEST_BATCH > MEMORY_ELEMENTS:
        return 1
    return max(SHORTEST_BATCH, CACHE_ELEMENTS // max(width, 1))


def even_batch_size(width: int, count: int) -> int:
    """For a function of many short steps: long batches, in pairs so that two cores share them."""
    if count * width <= CACHE_ELEMENTS:
        return max(count, 1)
    if width > CACHE_ELEMENTS:
        return 1
    most = max(SHORTEST_BATCH, 4 * CACHE_ELEMENTS // width)
    return -(-count // (2 * -(-count // (2 * most))))


def map_batches(
    function: Callable[[slice], T], count: int, size: int, *, threads: bool = True
) -> list[T]:
    """Apply `function` to consecutive slices of `range(count)`. The cores change no result."""
    parts = [slice(start, min(start + size, count)) for start in range(0, count, size)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if not threads or len(parts) < 2 or cores == 1 or getattr(_thread, "is_worker", False):
        return [function(part) for part in parts]
    pool = ThreadPoolExecutor(cores, initializer=lambda: setattr(_thread, "is_worker", True))
    try:
        with serial_blas():
            return list(pool.map(function, parts))
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController()


class _SerialBlas:
    """BLAS threads would fight ours for the cores. The last caller out restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limit = _controller().limit(limits=1, user_api="blas")
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.restore_original_limits()


serial_blas = _SerialBlas().held
