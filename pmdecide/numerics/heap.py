"""Have glibc keep freed arrays for reuse: fresh pages for each can double a job's time."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

KEPT_BYTES = 30 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_MMAP_THRESHOLD = 2**17


def keep_freed_arrays() -> None:
    """Once glibc has freed a block of some size, it keeps smaller ones of its own accord."""
    np.empty(KEPT_BYTES, np.uint8)


@contextmanager
def untrimmed() -> Iterator[None]:
    """Dask starts its workers with a setting that stops that, so it is lifted during a job."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if not trim.isdigit() or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_thresholds(2 * KEPT_BYTES, KEPT_BYTES)
    try:
        yield
    finally:
        _set_thresholds(int(trim), _DEFAULT_MMAP_THRESHOLD)


def _set_thresholds(trim: int, mmap: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TRIM_THRESHOLD, trim)
    mallopt(_M_MMAP_THRESHOLD, mmap)
