"""Read draws from any container, lend them to users' functions, and return them in PyMC's."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from xarray.core import indexing

from pmdecide.errors import DrawsError

SAMPLE_DIMS = ("chain", "draw")

Labelled = TypeVar("Labelled", xr.Dataset, xr.DataArray)


def group(idata: Any, name: str) -> xr.Dataset | None:
    """One group of a DataTree or InferenceData as it is stored, or None if it is absent."""
    if isinstance(idata, xr.DataTree):
        return idata.children[name].to_dataset() if name in idata.children else None
    if isinstance(idata, Mapping) and not isinstance(idata, xr.Dataset):
        found = idata.get(name)
        return found if isinstance(found, xr.Dataset) else None
    return None


def posterior(idata: Any) -> xr.Dataset:
    """The posterior draws, with `chain` and `draw` first and in the order they were sampled."""
    return in_sampling_order(posterior_as_given(idata))


def posterior_as_given(idata: Any) -> xr.Dataset:
    if isinstance(idata, xr.DataArray) and idata.name is not None:
        idata = idata.to_dataset()
    draws = idata if isinstance(idata, xr.Dataset) else group(idata, "posterior")
    if draws is None and isinstance(idata, xr.DataTree) and idata.name == "posterior":
        draws = idata.to_dataset()
    if draws is None:
        raise DrawsError(
            f"This {type(idata).__name__} has no posterior draws. Pass the result of pm.sample(), "
            "or an xarray Dataset with dimensions 'chain' and 'draw'."
        )
    return stacked_as_sample(draws)


def stacked_as_sample(values: Labelled) -> Labelled:
    """Chains and draws that were stacked under another name, under the one that ArviZ gives."""
    along = values["draw"].dims if "draw" in values.coords else ()
    is_renamed = len(along) == 1 and along[0] != "draw" and "sample" not in values.dims
    return values.rename({along[0]: "sample"}) if is_renamed else values


def in_sampling_order(draws: xr.Dataset) -> xr.Dataset:
    """Undo stacking, shuffling and transposing, which would hide autocorrelation."""
    if "sample" in draws.dims and "draw" not in draws.dims:
        draws = _unstack(draws)
    if "draw" not in draws.dims:
        raise DrawsError(
            f"The draws have dimensions {tuple(draws.dims)} and no 'draw'. Pass the draws "
            "themselves, not a summary of them, with dimensions 'chain' and 'draw'."
        )
    if "chain" not in draws.dims:
        sampled = {name: v.expand_dims("chain") for name, v in draws.items() if "draw" in v.dims}
        draws = draws.assign(sampled).drop_vars("chain", errors="ignore")
    if not draws.sizes["chain"] or not draws.sizes["draw"]:
        raise DrawsError("The posterior holds no draws. Check the slice that selected them.")
    for dim in SAMPLE_DIMS:
        if dim in draws.indexes and not draws.indexes[dim].is_monotonic_increasing:
            draws = draws.sortby(dim)
    return draws.transpose(*SAMPLE_DIMS, ...)


def _unstack(draws: xr.Dataset) -> xr.Dataset:
    if not all(dim in draws.coords for dim in SAMPLE_DIMS):
        return draws.drop_vars(SAMPLE_DIMS, errors="ignore").rename(sample="draw")
    if "sample" not in draws.indexes:
        draws = draws.set_index(sample=list(SAMPLE_DIMS))
    index = draws.indexes["sample"]
    if index.is_unique and len(index) == len(index.unique("chain")) * len(index.unique("draw")):
        return draws.unstack("sample")
    # A random subset fills no grid. End to end as one chain, it keeps its autocorrelation.
    return draws.sortby("sample").drop_vars(["sample", *SAMPLE_DIMS]).rename(sample="draw")


class Guarded:
    """A user's ``function(draws, *arguments)``, which can't change what it is given or wrap round.

    The draws are read-only, and a function that writes to them gets a copy for each call. Arrays
    of whole numbers are given as floats, unless the function then fails, as one that indexes with
    them does. With `float_scalars`, so is an argument that is a single whole number.
    Floats of less than double precision are given in double, or they would round what they meet.

    Keep one of these for many calls: it prepares the same draws only once.
    """

    def __init__(self, function: Callable[..., Any], *, float_scalars: bool = False) -> None:
        self._function, self._float_scalars, self._writes = function, float_scalars, False
        self._source: xr.Dataset | None = None
        self._lent: dict[type, xr.Dataset] = {}

    def __call__(self, draws: xr.Dataset, *arguments: Any) -> Any:
        has_whole = any(map(_is_whole, (draws.variables[name] for name in draws.data_vars)))
        takes_whole = any(map(self._is_whole_argument, arguments))
        for in_draws, in_arguments in [(float, float), (int, float), (float, int)]:
            if (has_whole or in_draws is int) and (takes_whole or in_arguments is int):
                # If floats are not the cause of an error, it comes again with whole numbers.
                with suppress(Exception):
                    return self._call(draws, arguments, in_draws, in_arguments)
        return self._call(draws, arguments, int, int)

    def _call(self, draws: xr.Dataset, arguments: tuple, in_draws: type, in_arguments: type) -> Any:
        if draws is not self._source:
            self._source, self._lent = draws, {}
        if in_draws not in self._lent:
            self._lent[in_draws] = _read_only(draws, in_draws)
        given = [self._own(argument, in_arguments) for argument in arguments]
        try:
            return self._function(_doubled(self._lent[in_draws].copy(deep=self._writes)), *given)
        except Exception as error:
            if self._writes or not re.search("read-?only|write?able|is a view", str(error)):
                raise
        self._writes = True
        return self._call(draws, arguments, in_draws, in_arguments)

    def _is_whole_argument(self, argument: Any) -> bool:
        return _is_whole(argument) or (self._float_scalars and type(argument) is int)

    def _own(self, argument: Any, whole: type) -> Any:
        if isinstance(argument, np.ndarray | xr.DataArray):
            kind = float if _is_narrow(argument) else argument.dtype
            kind = whole if _is_whole(argument) else kind
            if isinstance(argument, np.ndarray):
                return np.array(argument, kind)
            return argument.copy(False, argument.data.astype(kind))
        is_float = whole is float and self._is_whole_argument(argument)
        return _WholeFloat(argument) if is_float else argument


class _WholeFloat(float):
    """It computes as a float, and reads as a whole number in a label such as ``f"tier {n}"``."""

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)


def _is_whole(values: Any) -> bool:
    is_array = isinstance(values, np.ndarray | xr.Variable | xr.DataArray)
    return is_array and values.dtype.kind in "iu"


def _widened(values: np.ndarray, whole: type) -> np.ndarray:
    """Whole numbers as this type, but for those that it would round, such as identifiers."""
    if (
        not _is_whole(values)
        or max(-int(values.min(initial=0)), int(values.max(initial=0))) > 2**53
    ):
        return values
    return values.astype(whole, copy=False)


def _is_narrow(values: Any) -> bool:
    return values.dtype in (np.float16, np.float32)


class _Doubled(xr.backends.BackendArray):
    """A variable in double precision, of which only what is read takes any time or memory."""

    def __init__(self, variable: xr.Variable) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, np.dtype(float)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key,
            self.shape,
            indexing.IndexingSupport.OUTER,
            lambda part: self._variable[part].values.astype(float),
        )


def _doubled(lent: xr.Dataset) -> xr.Dataset:
    for name, variable in lent.variables.items():
        if _is_narrow(variable) and name not in lent.xindexes:
            if variable.chunks:
                variable.data = variable.data.astype(float)
            else:  # Wrapped as xarray wraps a variable in a file.
                lazy: Any = indexing.LazilyIndexedArray(_Doubled(variable.copy(deep=False)))
                variable.data = indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy))
    return lent


def _is_in_memory(variable: xr.Variable) -> bool:
    """Two readings of one element share their memory, unless each comes from a store."""
    if variable.chunks or not variable.encoding:
        return not variable.chunks
    first = (slice(1),) * variable.ndim
    return np.shares_memory(variable[first].values, variable[first].values)


def _read_only(draws: xr.Dataset, whole: type) -> xr.Dataset:
    lent = draws.copy()
    for name, variable in lent.variables.items():
        # What is still in a store is read afresh, and reading it here would fill the memory.
        if name not in lent.xindexes and _is_in_memory(variable):
            variable.data = _widened(variable.values, whole).view()
            variable.data.flags.writeable = False
    return lent


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    """A DataTree beside PyMC 6, or an InferenceData beside PyMC 5."""
    if version("pymc").startswith("5."):
        import arviz

        return arviz.InferenceData(**groups)
    return xr.DataTree.from_dict(dict(groups))
