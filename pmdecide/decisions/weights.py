"""Importance weights, matched to their draws however those were stacked, shuffled or transposed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.decisions.tables import Rows, as_container, read_table
from pmdecide.draws import SAMPLE_DIMS, in_sampling_order, posterior_as_given, stacked_as_sample
from pmdecide.errors import DrawsError, InputError
from pmdecide.inference.weights import effective_draws
from pmdecide.target import Array
from pmdecide.wording import listed

FEWEST_EFFECTIVE = 10
"""Draws that the weights must leave, for a Monte Carlo error to be told from them."""


@dataclass(frozen=True, eq=False)
class DrawOrder:
    """Where the draws lay as they were given.

    Attributes
    ----------
    given
        The numbers from zero, with the dimensions and labels that the draws were given with.
    sampled
        The same numbers in sampling order, shaped (chain, draw).
    rows
        The table that they came in, if any.
    """

    given: xr.DataArray
    sampled: np.ndarray
    rows: Rows | None = None

    @classmethod
    def of(cls, idata: Any) -> "DrawOrder":
        rows = read_table(idata)
        draws = posterior_as_given(as_container(idata) if rows is None else rows.draws)
        names = set(SAMPLE_DIMS) if "draw" in draws.dims else {"sample"}
        # They count as transposed if any variable is.
        layouts = {tuple(d for d in values.dims if d in names) for values in draws.values()}
        dims = max(layouts, key=lambda dims: (len(dims), dims), default=())
        dims += tuple(
            d for d in (*SAMPLE_DIMS, "sample") if d in names & set(draws.dims) - set(dims)
        )
        shape = [draws.sizes[dim] for dim in dims]
        coords = draws.drop_dims(set(draws.dims) - set(dims)).coords
        given = xr.DataArray(np.arange(np.prod(shape)).reshape(shape), coords, dims)
        return cls(given, in_sampling_order(given.to_dataset(name="place"))["place"].values, rows)

    @property
    def _is_subset(self) -> bool:
        """Whether they were stacked and fill no grid, so that they count as one chain."""
        return self.given.dims == ("sample",) and len(self.sampled) == 1

    def weights(self, weights: Any) -> Array | None:
        """Shaped (chain, draw) in sampling order, with a mean of one."""
        if weights is None:
            return None
        if isinstance(weights, Mapping):
            raise InputError("weights is a dict. Pass an array, with one weight for each draw.")
        is_by_draw = set(getattr(weights, "dims", ())) & set(SAMPLE_DIMS) or np.ndim(weights) > 1
        if self.rows is not None and not is_by_draw:
            return normalised(self.rows.by_draw(weights))
        if isinstance(weights, str):
            raise InputError(
                f"weights is the name {weights!r}, which only a table has a column for. Pass the "
                "weights themselves, with one for each chain and draw."
            )
        if isinstance(weights, pd.Series) and set(weights.index.names) == set(SAMPLE_DIMS):
            weights = xr.DataArray(weights, dims="sample")
        if not isinstance(weights, xr.DataArray):
            return normalised(self._by_position(np.asarray(weights, float), is_named=False))
        weights = stacked_as_sample(weights)
        if self._is_subset and weights.sizes == {"chain": 1, "draw": self.given.size}:
            return normalised(in_sampling_order(weights.to_dataset(name="w"))["w"].values)
        names = _label_names(self.given)
        if names and set(names) <= set(_label_names(weights)):
            names += [str(dim) for dim in self.given.dims if dim not in (*names, "sample")]
            return normalised(self._by_label(weights, names))
        if weights.sizes == dict(zip(SAMPLE_DIMS, self.sampled.shape, strict=True)):
            weights = weights.transpose(*SAMPLE_DIMS)
        if weights.ndim == 1 and set(SAMPLE_DIMS) <= set(weights.coords):
            weights = in_sampling_order(weights.to_dataset(name="w"))["w"]
        weights = weights.sortby([dim for dim in SAMPLE_DIMS if dim in weights.xindexes])
        return normalised(self._by_position(weights.values, weights.dims == SAMPLE_DIMS))

    def _by_label(self, weights: xr.DataArray, names: list[str]) -> Array:
        if set(weights.dims) - {*names, "sample"} - {d for d, n in weights.sizes.items() if n == 1}:
            raise self._wrong_shape(weights.shape)
        weights = weights.transpose(*self.given.dims, ..., missing_dims="ignore")
        ours, theirs = _labels(self.given, names), _labels(weights, names)
        values = weights.values.ravel()
        if not theirs.equals(ours):
            if (
                not theirs.is_unique
                and pd.Series(values, theirs).groupby(level=[*range(len(names))]).nunique().max()
                > 1
            ):
                raise DrawsError(
                    f"Draws with the same ({', '.join(names)}) have different weights, so the "
                    "weights can't be matched by label. Give each chain and draw its own label."
                )
            is_first = ~theirs.duplicated()
            places = theirs[is_first].get_indexer(ours)
            if (places < 0).any():
                raise DrawsError(
                    f"The labels of the weights do not match the draws: ({', '.join(names)}) = "
                    f"{listed(ours[places < 0], 3, str)} missing. Compute the weights from the "
                    "same draws."
                )
            values = values[is_first][places]
        return values[self.sampled]

    def _by_position(self, values: Array, is_named: bool) -> Array:
        """`is_named` says that the axes are known to be chain and draw."""
        shape, size = self.sampled.shape, self.sampled.size
        if values.shape not in (shape, self.given.shape, (size,)):
            raise self._wrong_shape(values.shape)
        if self._is_subset:  # It has no other order than the one that it came in.
            return values.ravel()[self.sampled]
        is_transposed = self.given.dims == SAMPLE_DIMS[::-1]
        in_order = self.given.values.T if is_transposed else self.given.values
        is_shuffled = not np.array_equal(in_order.ravel(), self.sampled.ravel())
        could_be_either = values.ndim == 1 or shape[0] == shape[1]
        if is_shuffled or (is_transposed and min(shape) > 1 and could_be_either and not is_named):
            raise InputError(
                "The weights have no labels, and the draws are shuffled or transposed, so the "
                "order of the weights is ambiguous. Pass a DataArray with the draws' labels, as "
                "xarray's arithmetic on the draws returns."
            )
        return values.T if values.shape == shape[::-1] != shape else values.reshape(shape)

    def _wrong_shape(self, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"The weights have shape {shape}, and the draws {self.given.shape}. Give one weight "
            "for each chain and draw."
        )


def _label_names(array: xr.DataArray) -> list[str]:
    names = [name for name in SAMPLE_DIMS if name in array.coords and array[name].ndim]
    return names or ["sample"] * ("sample" in array.coords)


def _labels(array: xr.DataArray, names: list[str]) -> pd.MultiIndex:
    if missing := [name for name in names if name not in (*array.coords, *array.dims)]:
        raise InputError(f"The weights lack {listed(missing)}. Give one for each chain and draw.")
    each = (array[name].variable.set_dims(array.sizes).values.ravel() for name in names)
    return pd.MultiIndex.from_arrays(list(each))


def normalised(weights: Array) -> Array:
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise InputError("The weights must be finite, at least zero and not all zero: not logs.")
    weights = weights / weights.max()
    if (size := effective_draws(weights)) < min(FEWEST_EFFECTIVE, weights.size / 4):
        raise DrawsError(
            f"The weights leave the worth of {size:.1f} draws, too few to tell a Monte Carlo "
            "error. Sample from the weighted distribution itself."
        )
    return weights / weights.mean()
