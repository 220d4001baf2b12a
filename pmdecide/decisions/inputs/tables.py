"""Tables of samples read as draws along `chain` and `draw`, and the weights of those draws.

Monte Carlo errors depend on the order in which the rows were sampled, so that is restored from
whatever records it: columns of chains and iterations, or an index. Weights follow their draws
however those were stacked, shuffled or transposed.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.draws import SAMPLE_DIMS, in_sampling_order, posterior_as_given, stacked_as_sample
from pmdecide.errors import DrawsError, InputError
from pmdecide.results import Result
from pmdecide.stats.weights import effective_draws
from pmdecide.streams import fixed_stream
from pmdecide.target import Array
from pmdecide.wording import listed

CHAIN_COLUMNS = ("chain", ".chain", "chain__")
DRAW_COLUMNS = ("draw", ".iteration", "iteration", "iter__", ".draw", "draw__")
"""As ArviZ, R's posterior and CmdStanPy write them, in any case."""

SAVED_INDEX = "Unnamed: 0"
MOST_CHAINS = 16
"""Arrays with no more rows than this, and far more columns, are shaped (chain, draw)."""

_ELEMENT = re.compile(r"(.+)\[(.+)\]")

FEWEST_EFFECTIVE = 10
"""Draws that the weights must leave, for a Monte Carlo error to be told from them."""


@dataclass(frozen=True, eq=False)
class Rows:
    """`places` holds the row of each chain and draw, and `index` the rows' labels."""

    draws: xr.Dataset
    places: np.ndarray
    index: pd.Index

    def by_draw(self, weights: Any) -> np.ndarray:
        """From the name of a column, a Series with the table's index, or a number for each row."""
        if isinstance(weights, str):
            if weights not in self.draws:
                raise InputError(
                    f"There is no column {weights!r} of weights, only {listed(self.draws, 12)}."
                )
            return self.draws[weights].values.astype(float)
        if isinstance(weights, xr.DataArray) and weights.ndim == 1 and weights.indexes:
            weights = weights.to_series()
        if isinstance(weights, pd.Series) and not weights.index.equals(self.index):
            if not weights.index.is_unique or not self.index.isin(weights.index).all():
                raise DrawsError(
                    "The index of the weights does not match the rows of the table. Make them a "
                    "column of it, and pass that column's name as weights."
                )
            weights = weights.reindex(self.index)
        values = np.asarray(weights, float)
        if values.shape != self.index.shape:
            raise InputError(
                f"The weights have shape {values.shape}, and the table has {len(self.index):,} "
                "rows. Give one weight for each row."
            )
        return values[self.places]


def as_container(idata: Any) -> Any:
    """What `draws.posterior` can read, from that, from a table or from a result that has draws."""
    if isinstance(idata, Result):
        return getattr(idata, "idata", idata)
    if (rows := read_table(idata)) is not None:
        return rows.draws
    if isinstance(idata, dict) and all(isinstance(v, xr.DataArray) for v in idata.values()):
        return xr.Dataset(idata)
    return idata


def read_table(table: Any) -> Rows | None:
    """None if it is no table."""
    if isinstance(table, xr.DataArray):
        return None
    if isinstance(table, xr.Dataset):
        if set(table.dims) != {"index"}:
            return None
        table = table.to_dataframe()
    elif isinstance(table, pd.Series):
        table = table.to_frame()
    elif _holds_records(table):
        table = pd.DataFrame(table)
    elif hasattr(table, "__arrow_c_stream__") and not isinstance(table, pd.DataFrame):
        names = getattr(table, "column_names", None) or table.columns
        table = {name: np.asarray(table[name]) for name in names}
    if isinstance(table, pd.DataFrame):
        return _from_frame(table, {})
    if not isinstance(table, Mapping) or not len(table) or any(map(_has_draws, table.values())):
        return None
    return _from_arrays(table)


def _holds_records(table: Any) -> bool:
    """A structured array, a dict for each row as a simulation's loop makes, or for each column."""
    if isinstance(table, np.ndarray):
        return bool(table.dtype.names)
    parts = list(table.values()) if isinstance(table, dict) else table
    return isinstance(parts, list) and set(map(type, parts)) == {dict} and not _is_nested(parts[0])


def _is_nested(record: dict[Any, Any]) -> bool:
    return any(map(np.ndim, record.values()))


def _has_draws(value: Any) -> bool:
    is_labelled = isinstance(value, xr.DataArray) and {"draw", "sample"} & set(value.dims)
    return bool(is_labelled) or isinstance(value, xr.Dataset | xr.DataTree)


def _from_arrays(table: Mapping[Any, Any]) -> Rows:
    """Scalars are constants, and further axes become dimensions."""
    arrays = {name: value for name, value in table.items() if np.ndim(value)}
    shapes = {np.shape(value)[:2] for value in arrays.values()}
    first = list(shapes.pop()) if len(shapes) == 1 else []
    if len(first) == 2 and first[0] <= MOST_CHAINS < first[1] / 2:
        arrays = {name: np.concatenate(np.asarray(value)) for name, value in arrays.items()}
        arrays["chain"] = np.arange(first[0]).repeat(first[1])
    if len({len(value) for value in arrays.values()}) != 1:
        lengths = listed((f"{name!r} has {len(v):,}" for name, v in arrays.items()), 6, str)
        raise DrawsError(
            f"The arrays need one row for each draw, but {lengths or 'there are none'}. Give "
            "them the same number of rows, and pass any constants as parameters=."
        )
    indexes = [v.index for v in arrays.values() if isinstance(v, pd.Series | pd.DataFrame)]
    index = indexes[0] if indexes else pd.RangeIndex(len(next(iter(arrays.values()))))
    columns, wide = {}, {}
    for name, value in arrays.items():
        if isinstance(value, pd.Series | pd.DataFrame) and not value.index.equals(index):
            if not value.index.is_unique or not index.isin(value.index).all():
                raise DrawsError(
                    f"The index of {name!r} is not that of the other columns, so its rows can't "
                    "be matched to theirs. Use one index for all, or pass plain arrays."
                )
            value = value.reindex(index)
        if np.ndim(value) == 1:
            columns[name] = pd.Series(value).array
        else:
            wide[name] = _with_dims(name, value)
    rows = _from_frame(pd.DataFrame(columns, index), wide)
    constants = {name: value for name, value in table.items() if not np.ndim(value)}
    return Rows(rows.draws.assign(constants), rows.places, rows.index)


def _with_dims(name: Any, value: Any) -> xr.DataArray:
    """With the rows along "draw"."""
    if isinstance(value, xr.DataArray):
        return value.drop_vars(value.dims[:1], errors="ignore").rename({value.dims[0]: "draw"})
    dims = ["draw", *(f"{name}_dim_{axis}" for axis in range(np.ndim(value) - 1))]
    if isinstance(value, pd.DataFrame):
        dims[1] = value.columns.name or dims[1]
        return xr.DataArray(value.to_numpy(), {dims[1]: list(value.columns)}, dims)
    return xr.DataArray(np.asarray(value), dims=dims)


def _from_frame(frame: pd.DataFrame, wide: Mapping[Any, xr.DataArray]) -> Rows:
    if frame.columns.has_duplicates:
        names = listed(frame.columns[frame.columns.duplicated()])
        raise DrawsError(f"The table has several columns named {names}. Rename or drop the others.")
    columns = {name: _values(column) for name, column in frame.items()}
    for name in filter(None, frame.index.names):
        columns.setdefault(name, _values(frame.index.get_level_values(name).to_series()))
    # Spreadsheets leave blank rows at the end. An earlier one is a draw whose values are missing.
    used = np.arange(len(frame)) if wide else np.flatnonzero(frame.notna().any(axis=1))
    filled = np.arange(used.max(initial=-1) + 1)
    if not len(filled):
        raise DrawsError("The table holds no draws. Check the rows and columns that were selected.")
    own = {name: values[filled] for name, values in columns.items()}
    order, labels = _sampling_order(own, frame.index[filled])
    places = filled[order]
    named = {k: (SAMPLE_DIMS, v[places]) for k, v in columns.items() if k not in SAMPLE_DIMS}
    draws = xr.Dataset(named, dict(zip(SAMPLE_DIMS, labels, strict=True)))
    arrays = {**_gathered(columns, frame.columns.names), **wide}
    for name, array in arrays.items():
        coords = {dim: array[dim] for dim in array.indexes}
        array = xr.DataArray(array.values[places], coords, (*SAMPLE_DIMS, *array.dims[1:]))
        shared = {dim: draws[dim] for dim in array.indexes if dim in draws.indexes}
        if any(set(array[dim].values) != set(known.values) for dim, known in shared.items()):
            raise DrawsError(
                f"{name!r} has other labels of {listed(shared)} than the columns before it. Give "
                "all the same labels, or give their dimensions different names."
            )
        draws[name] = array
    return Rows(draws, places, frame.index)


def _values(column: pd.Series) -> np.ndarray:
    """Numbers of any kind become NumPy's, with NaN where they are missing. Text stays text."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    kind = pd.api.types.infer_dtype(column)
    is_numeric = kind in ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
    if not is_numeric:
        return column.to_numpy()
    if column.isna().any() or kind not in ("integer", "boolean"):
        return column.to_numpy(float, na_value=np.nan)
    return column.to_numpy(bool if kind == "boolean" else np.int64)


def _sampling_order(
    columns: Mapping[Any, np.ndarray], index: pd.Index
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The row of each chain and draw, and the labels of those."""
    names = {str(name).strip().lower(): name for name in columns}
    chain = next((names[name] for name in CHAIN_COLUMNS if name in names), None)
    counters = (names[name] for name in DRAW_COLUMNS if name in names)
    draw = next((name for name in counters if name == "draw" or _counts(columns[name])), None)
    chains = np.zeros(len(index), int) if chain is None else columns[chain]
    if pd.isna(chains).any() or (draw is not None and not _counts(columns[draw])):
        raise DrawsError(
            f"The column {chain if pd.isna(chains).any() else draw!r} is taken to number the "
            "samples, but some of it is missing or is no whole number. Correct or rename it."
        )
    draws = _row_numbers(columns, index) if draw is None else columns[draw].astype(int)
    rows = pd.DataFrame({"chain": chains, "draw": draws}).sort_values([*SAMPLE_DIMS], kind="stable")
    if rows.duplicated().any():
        _refuse_long_table(columns, rows, draw)
    sizes = rows["chain"].value_counts(sort=False)
    # Chains of unequal length keep their autocorrelation end to end, as one chain.
    labels = rows["chain"].unique() if sizes.nunique() == 1 else np.zeros(1, int)
    numbers = rows["draw"].to_numpy().reshape(len(labels), -1)
    is_grid = (numbers == numbers[0]).all() and (np.diff(numbers[0]) > 0).all()
    along = numbers[0] if is_grid else np.arange(numbers.shape[1])
    return rows.index.to_numpy().reshape(numbers.shape), [np.asarray(labels), along]


def _counts(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and bool((values == np.floor(values)).all())


def _row_numbers(columns: Mapping[Any, np.ndarray], index: pd.Index) -> np.ndarray:
    """From a saved index, or the table's own. Rows that were sorted by value have lost theirs."""
    positions = np.arange(len(index))
    saved = columns.get(SAVED_INDEX, positions)
    for numbers in (saved, index.to_numpy()):
        if _counts(numbers) and pd.Index(numbers).is_unique and (numbers != positions).any():
            return numbers.astype(int)
    for values in columns.values():
        if values.dtype.kind == "f" and not _counts(values):
            steps = np.diff(values)
            is_sorted = (steps >= 0).all() or (steps <= 0).all()
            if is_sorted and not np.allclose(steps, steps[:1], atol=0):
                return fixed_stream().permutation(len(index))
    return positions


def _refuse_long_table(columns: Mapping[Any, np.ndarray], rows: pd.DataFrame, draw: Any) -> None:
    """Rows that repeat in full are resampled draws, which are in order."""
    repeats = pd.DataFrame(dict(enumerate(columns.values()))).duplicated().sum()
    if rows.duplicated().sum() > repeats:
        raise DrawsError(
            f"Several rows of the table have the same {draw!r}, but it needs one row for each "
            "draw. If they are for different actions, spread those over columns, as with "
            f"table.pivot(index={draw!r}, columns=...). If they are of different chains, add a "
            "column 'chain'."
        )


def _gathered(columns: Mapping[Any, np.ndarray], levels: Any) -> dict[Any, xr.DataArray]:
    """Columns such as "rate[A]" and "rate[B]", or ("rate", "A"), also as one variable."""
    groups: dict[Any, dict[tuple[Any, ...], np.ndarray]] = defaultdict(dict)
    for name, values in columns.items():
        if isinstance(name, tuple) and len(name) > 1:
            groups[name[0]][name[1:]] = values
        elif match := _ELEMENT.fullmatch(str(name)):
            labels = (label.strip() for label in match[2].split(","))
            groups[match[1]][tuple(int(x) if x.isdecimal() else x for x in labels)] = values
    found = {}
    for name, elements in groups.items():
        if name in (*columns, *SAMPLE_DIMS) or len(set(map(len, elements))) > 1:
            continue
        axes = [list(dict.fromkeys(labels)) for labels in zip(*elements, strict=True)]
        if np.prod([len(axis) for axis in axes]) == len(elements):
            given = [*levels[1:], *[None] * len(axes)]
            coords = {given[i] or f"{name}_dim_{i}": axis for i, axis in enumerate(axes)}
            stacked = np.stack([elements[key] for key in product(*axes)], axis=1)
            shape = (len(stacked), *map(len, axes))
            found[name] = xr.DataArray(stacked.reshape(shape), coords, ["draw", *coords])
    return found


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
            # The outcomes of a weighted decision carry their weights in this coordinate.
            weights = self.given.coords.get("weights")
            if weights is None or not weights.ndim:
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
