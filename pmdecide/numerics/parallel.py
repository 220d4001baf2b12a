"""Run independent jobs here, or on any `concurrent.futures.Executor`."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import TypeVar

import cloudpickle

from pmdecide.errors import InputError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def map_jobs(
    job: Callable[[Item], Outcome], items: Iterable[Item], executor: Executor | None = None
) -> Iterator[Outcome]:
    """Yield `job(item)` for each item, in the items' order.

    The result is the same with any executor as long as each item carries its own seed. Jobs travel
    by cloudpickle, so they may hold lambdas and models, and each call works on a copy of its own,
    even in a thread. Dask reruns the jobs of a killed worker; a process pool cannot be used again
    after one, so its unfinished jobs run in this process. Jobs that have not started are cancelled
    when the caller stops early, as on an error or Ctrl-C.
    """
    if executor is None:
        yield from map(job, items)
        return
    if not hasattr(executor, "submit"):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "Pass a ProcessPoolExecutor, or client.get_executor() for Dask."
        )
    packed_job = _pack(job)
    pending: deque[tuple[bytes, Future[bytes]]] = deque()
    try:
        for packed_item in map(_pack, items):
            pending.append((packed_item, _submit(executor, packed_job, packed_item)))
        while pending:
            packed_item, future = pending[0]
            try:
                outcome = future.result()
            except BrokenExecutor:
                outcome = _run(packed_job, packed_item)
            pending.popleft()
            yield pickle.loads(outcome)
    finally:
        for _, future in pending:
            future.cancel()


def _pack(value: object) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"The work cannot be sent to the executor: {error}. Keep open files, locks and "
            "connections out of the functions you pass, or leave out executor=."
        ) from error


def _submit(executor: Executor, packed_job: bytes, packed_item: bytes) -> Future[bytes]:
    try:
        return executor.submit(_run, packed_job, packed_item)
    except BrokenExecutor as error:
        broken: Future[bytes] = Future()
        broken.set_exception(error)
        return broken


def _run(packed_job: bytes, packed_item: bytes) -> bytes:
    return cloudpickle.dumps(pickle.loads(packed_job)(pickle.loads(packed_item)))
