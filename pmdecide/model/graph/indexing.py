"""Batched reads from, and writes to, parts of an array."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.tensor.subtensor import indices_from_subtensor
from scipy import sparse


def index_tuple(op: Any, values: Sequence[Any]) -> tuple[Any, ...]:
    """The NumPy index that an indexing operation makes of its inputs."""
    return indices_from_subtensor(values, op.idx_list) if hasattr(op, "idx_list") else (*values,)


def positions_in(array: Any) -> Any:
    """The flat position of each element of one point's array."""
    return np.arange(array[..., 0].size).reshape(array.shape[:-1])


def with_batch(array: Any, batch: int) -> Any:
    """Repeated, if it is shared by the points."""
    return array if array.shape[-1] == batch else np.broadcast_to(array, (*array.shape[:-1], batch))


def _rows(array: Any) -> Any:
    return array.reshape(-1, array.shape[-1])


def gather(positions: Any) -> Callable[..., Any]:
    """Take the elements at these flat positions from every point."""
    return lambda array, *_: _rows(array).take(positions, axis=0)


def scatter(positions: Any, size: int, overwrite: bool) -> Callable[..., Any]:
    """Write or add an update at these flat positions; repeated positions add up."""
    flat = positions.ravel()
    repeated = not overwrite and len(np.unique(flat)) < len(flat)
    if repeated:
        adder = sparse.csr_array(
            (np.ones(len(flat)), (flat, np.arange(len(flat)))), shape=(size, len(flat))
        )

    def write(array: Any, update: Any, *_: Any) -> Any:
        batch = max(array.shape[-1], update.shape[-1])
        if update.shape != (*positions.shape, batch):
            update = np.broadcast_to(update, (*positions.shape, batch))
        update = _rows(update)
        if repeated:
            total = (adder @ update).reshape(*array.shape[:-1], batch) + array
            return total.astype(array.dtype, copy=False)
        result = with_batch(array, batch).copy()
        _rows(result)[flat] = update if overwrite else _rows(result)[flat] + update
        return result

    return write


def pointwise_positions(shape: tuple[int, ...], indices: Sequence[Any]) -> Any:
    """Flat positions, batch included, when each point has its own indices on the leading axes."""
    lengths = shape[: len(indices)]
    forwards = [
        np.where(i < 0, np.add(i, n, dtype=np.intp), i)
        for i, n in zip(indices, lengths, strict=True)
    ]
    leading = np.ravel_multi_index(forwards, lengths)
    trailing = shape[len(indices) : -1]
    stride = int(np.prod(trailing))
    leading = leading.reshape(*leading.shape[:-1], *(1,) * len(trailing), leading.shape[-1])
    within = np.arange(stride).reshape(*trailing, 1)
    return (leading * stride + within) * shape[-1] + np.arange(shape[-1])


def gather_pointwise(array: Any, *indices: Any) -> Any:
    return array.ravel()[pointwise_positions(array.shape, indices)]


def add_pointwise(array: Any, update: Any, *indices: Any) -> Any:
    shape = (*array.shape[:-1], max(given.shape[-1] for given in (array, update, *indices)))
    positions = pointwise_positions(shape, indices)
    weights = np.broadcast_to(update, positions.shape).ravel()
    total = np.bincount(positions.ravel(), weights, int(np.prod(shape))).reshape(shape) + array
    return total.astype(array.dtype, copy=False)
