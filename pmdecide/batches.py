"""Split work into batches for all cores, or into jobs for any `concurrent.futures.Executor`."""

import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from typing import Any, TypeVar
from uuid import uuid4

import cloudpickle
import numpy as np
from threadpoolctl import ThreadpoolController

from pmdecide.caching import cached_property
from pmdecide.errors import InputError

T = TypeVar("T")

# The numbers in one array of a batch: 2 MB, which stay in a core's cache, and 16 MB, of which the
# few dozen arrays that a method holds at once still fit any memory.
CACHE_ELEMENTS, MEMORY_ELEMENTS = 2**18, 2**21
# NumPy is slow along a last axis that is shorter than this, unless its length is 1.
SHORTEST_BATCH = 16

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)

_thread = threading.local()

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def fitting(width: int, room: int = MEMORY_ELEMENTS) -> int:
    """How many rows of `width` numbers fit in `room`; at least one."""
    return max(1, room // max(width, 1))


def batches_of(count: int, width: int, room: int = MEMORY_ELEMENTS) -> list[slice]:
    """Consecutive slices of `count` rows of `width` numbers, each of which fits in `room`."""
    return _slices(count, fitting(width, room))


def batch_counts(count: int, size: int) -> list[int]:
    """How many of `count` rows each batch holds, for rows that are yet to be drawn."""
    return [part.stop - part.start for part in _slices(count, size)]


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def batch_size(width: int) -> int:
    """How many points to take at a time, when the largest array has `width` elements for each."""
    if width * SHORTEST_BATCH > MEMORY_ELEMENTS:
        return 1
    return max(SHORTEST_BATCH, fitting(4 * width, CACHE_ELEMENTS))


def even_batch_size(width: int, count: int) -> int:
    """For a function of many short steps: long batches, in pairs so that two cores share them."""
    if 4 * count * width <= CACHE_ELEMENTS:
        return max(count, 1)
    if 4 * width > CACHE_ELEMENTS:
        return 1
    most = max(SHORTEST_BATCH, fitting(width, CACHE_ELEMENTS))
    return -(-count // (2 * -(-count // (2 * most))))


def map_batches(
    function: Callable[[slice], T], count: int, size: int, *, threads: bool = True
) -> list[T]:
    """Apply `function` to consecutive slices of `range(count)`. The cores change no result."""
    parts = _slices(count, size)
    is_serial = not threads or len(parts) < 2 or getattr(_thread, "is_worker", False)
    if is_serial or (cores := allowed_threads()) == 1:
        return [function(part) for part in parts]
    pool = ThreadPoolExecutor(cores, initializer=lambda: setattr(_thread, "is_worker", True))
    try:
        with serial_blas():
            return list(pool.map(function, parts))
    finally:
        pool.shutdown(cancel_futures=True)


def allowed_threads() -> int:
    """The cores that we may run on, within the limits that the user has set for numerical code."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = (os.environ.get(name, "").partition(",")[0] for name in _THREAD_VARIABLES)
    limits = [int(setting) for setting in settings if setting.isdigit() and int(setting)]
    return min([cores or 1, *limits, *_blas.users_limits()])


@cache
def _controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _blas_threads() -> list[int]:
    return [library.num_threads for library in _controller().lib_controllers]


class _SerialBlas:
    """BLAS threads would fight ours for the cores. The last caller out restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0

    def users_limits(self) -> list[int]:
        """What `threadpoolctl` allows each BLAS, apart from our own hold on it."""
        with self._lock:
            return self._before if self._holders else _blas_threads()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._before = _blas_threads()
                self._limit = _controller().limit(limits=1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limit.restore_original_limits()


_blas = _SerialBlas()
serial_blas = _blas.held


class Workers:
    """Runs jobs on an executor, or in this process if there is none.

    `resident` are the objects that many jobs share, such as a model with its compiled densities.
    They are packed at the first job, and each worker unpacks one copy for all its jobs, so what
    they build on first use is built once. Inside jobs, items and outcomes they travel by reference.

    The result is the same with any executor, as long as each item carries its own seed and a job
    leaves nothing behind but such caches.
    """

    def __init__(self, executor: Executor | None, resident: Iterable[object] = ()) -> None:
        if executor is not None and not hasattr(executor, "submit"):
            raise InputError(
                f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
                "Pass a ProcessPoolExecutor, or client.get_executor() for Dask."
            )
        self._executor, self._resident = executor, list(resident)

    @cached_property
    def _parcel(self) -> tuple[str, bytes]:
        return uuid4().hex, _pack(self._resident)

    def map(self, job: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
        """Yield `job(item)` for each item, in the items' order.

        Jobs travel by cloudpickle, so they may hold lambdas and models, and they work on copies,
        even in a thread. Dask reruns the jobs of a killed worker; a process pool cannot be used
        again after one, so its unfinished jobs run in this process. Jobs that have not started are
        cancelled when the caller stops early, as on an error or Ctrl-C.
        """
        if self._executor is None:
            yield from map(job, items)
            return
        pending: deque[tuple[bytes, Future[bytes]]] = deque()
        try:
            for item in items:
                task = _pack((job, item), self._resident)
                pending.append((task, _submit(self._executor, *self._parcel, task)))
            while pending:
                task, future = pending[0]
                try:
                    outcome = future.result()
                except BrokenExecutor:
                    outcome = _run(*self._parcel, task)
                pending.popleft()
                yield _unpack(outcome, self._resident)
        finally:
            for _, future in pending:
                future.cancel()


def map_jobs(
    job: Callable[[Item], Outcome], items: Iterable[Item], executor: Executor | None = None
) -> Iterator[Outcome]:
    """One `Workers.map`, of a job that is itself resident."""
    return Workers(executor, [job]).map(job, items)


def _pack(value: object, resident: Sequence[object] = ()) -> bytes:
    file, positions = BytesIO(), {id(each): i for i, each in enumerate(resident)}

    class ByReference(cloudpickle.Pickler):
        def persistent_id(self, each: object) -> int | None:
            return positions.get(id(each))

    try:
        (ByReference if resident else cloudpickle.Pickler)(file).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The work cannot be sent to the executor: {error}. Keep open files, locks and "
            "connections out of the functions you pass, or leave out executor=."
        ) from error
    return file.getvalue()


def _unpack(packed: bytes, resident: Sequence[object]) -> Any:
    class ByReference(pickle.Unpickler):
        def persistent_load(self, position: int) -> object:
            return resident[position]

    return ByReference(BytesIO(packed)).load()


def _submit(executor: Executor, *arguments: Any) -> Future[bytes]:
    try:
        return executor.submit(_run, *arguments)
    except BrokenExecutor as error:
        broken: Future[bytes] = Future()
        broken.set_exception(error)
        return broken


def _run(key: str, packed_resident: bytes, task: bytes) -> bytes:
    """A worker keeps the resident objects of its latest caller only."""
    if getattr(_thread, "key", None) != key:
        _thread.resident, _thread.key = pickle.loads(packed_resident), key
    resident = _thread.resident
    job, item = _unpack(task, resident)
    return _pack(job(item), resident)


def spaced(points: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` rows, from the first to the last."""
    return points[np.unique(np.linspace(0, len(points) - 1, count).round().astype(int))]
