"""Call a user's loss on many actions at once where that is safe, and check what it returns.

A loss that draws random numbers is given the same ones for every action: common random numbers.
"""

import gc
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xarray as xr

from pmdecide.decisions.inputs.actions import ACTION, Box, Choices, Space
from pmdecide.decisions.inputs.guards import (
    LossFunction,
    explained,
    refuse_dropped_labels,
    same_numbers,
)
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.draws import SAMPLE_DIMS
from pmdecide.errors import LossError
from pmdecide.inference.sparsity import halves
from pmdecide.wording import listed

REPEATS = 4
"""Of the calls at each trial action, to see whether the loss draws random numbers."""

BEYOND_CHANCE = 7
"""In standard errors. Noise alone gives that in none of a million units."""

Legacy = np.random.RandomState  # noqa: TID251 (none is made here)
Source = np.random.BitGenerator | Legacy

# Their globals lead to everything in the process, and to no generator but NumPy's global one.
_LIBRARIES = {"numpy", "scipy", "pandas", "xarray", "dask", "pymc", "pytensor", "pmdecide"}


@dataclass(frozen=True, eq=False)
class Caller:
    """A loss as a function of points, which returns an array shaped (sample, unit, point).

    One action at a time defines the loss. `probed` allows many at once only if that gives the
    same numbers, which ``action.sum()``, for one, does not. `on_invalid` hears of any NaN made.
    """

    loss: LossFunction
    space: Space
    units: Layout = field(default_factory=lambda: Layout({}))
    sample_dims: tuple[str, ...] = SAMPLE_DIMS
    noun: str = "loss"
    batched: bool = False
    on_invalid: Callable[..., None] = lambda *_: None

    def probed(self, draws: xr.Dataset, points: np.ndarray) -> "Caller":
        """Try the loss on a few points, for mismatched labels and for many actions at once."""
        known = {**draws.indexes, **getattr(self.space, "layout", self.units).indexes}
        refuse_dropped_labels(lambda: [self._one(draws, point) for point in points], known)
        alone = replace(self, batched=False)(draws, points)
        try:
            together = self._many(draws, points)
        except Exception:  # Any failure means that the loss wants one action at a time.
            return replace(self, batched=False)
        return replace(self, batched=same_numbers(alone, together))

    def __call__(self, draws: xr.Dataset, points: np.ndarray) -> np.ndarray:
        if type(self.space) is Choices and points.shape[1] > 1:
            return self._by_unit(draws, points)
        if self.batched and len(points) > 1:
            try:
                return self._many(draws, points)
            except Exception:  # One at a time either works, or names the action at fault.
                pass
        columns = [self._one(draws, point) for point in points]
        return columns[0] if len(columns) == 1 else np.concatenate(columns, axis=2)

    def _by_unit(self, draws: xr.Dataset, plans: np.ndarray) -> np.ndarray:
        """Points that hold a position in the list for each unit."""
        plans = np.repeat(plans, self.units.size // plans.shape[1], axis=1).T
        found = np.empty((Layout.of(draws, self.sample_dims).size, *plans.shape))
        for position in np.unique(plans):
            np.copyto(found, self._one(draws, np.array([position])), where=plans == position)
        return found

    def _many(self, draws: xr.Dataset, points: np.ndarray) -> np.ndarray:
        actions = self.space.many(points)
        if actions is None or ACTION in draws.dims:
            raise LossError("These actions cannot be given at once.")
        with np.errstate(all="ignore", invalid="call", call=self.on_invalid):
            result = self.loss(draws, actions)
        return self._conform(result, draws, {ACTION: len(points)})

    def result(self, draws: xr.Dataset, point: np.ndarray) -> xr.DataArray:
        """For one action, with whatever dimensions it has."""
        action = self.space.one(point)
        with explained(self.noun, draws, lambda: f", at action {self.space.label(point)!r}"):
            try:
                result = self._call(draws, action)
            except (OverflowError, ZeroDivisionError):
                result = self._call(draws, np.float64(action))
        return self._labelled(result, draws, point)

    def _one(self, draws: xr.Dataset, point: np.ndarray) -> np.ndarray:
        result = self.result(draws, point)
        if not set(result.dims) >= set(self.sample_dims):
            self._refuse_average(result, draws, point)
        return self._conform(result, draws, {})[..., None]

    def _call(self, draws: xr.Dataset, action: Any) -> Any:
        with np.errstate(all="ignore", invalid="call", call=self.on_invalid):
            try:
                return self.loss(draws, action)
            except AttributeError as error:
                # A loss written for many actions may use the methods of a DataArray.
                if error.obj is not action or not isinstance(action, str | int | float):
                    raise
                return self.loss(draws, xr.DataArray(action))

    def _labelled(self, result: Any, draws: xr.Dataset, point: np.ndarray) -> xr.DataArray:
        if isinstance(result, xr.Dataset) and len(result) == 1:
            (result,) = result.values()
        if not isinstance(result, xr.DataArray | xr.Dataset):
            values = np.asarray(result)
            shape = tuple(draws.sizes[dim] for dim in self.sample_dims) + self.units.shape
            if values.shape in (shape, (prod(shape) // self.units.size, *self.units.shape)):
                result = xr.DataArray(
                    values.reshape(shape), dims=self.sample_dims + self.units.dims
                )
            elif not values.shape and values.dtype.kind in "biuf":
                result = xr.DataArray(values)
        if not isinstance(result, xr.DataArray) or result.dtype.kind not in "biuf":
            kind = type(result).__name__
            if hasattr(result, "shape") and hasattr(result, "dtype"):
                kind += f" of shape {result.shape} and type {result.dtype}"
            raise LossError(
                f"The {self.noun} returned a {kind} for action {self.space.label(point)!r}. It "
                "must return a DataArray of real numbers, with one for each draw."
            )
        return result

    def _refuse_average(self, result: xr.DataArray, draws: xr.Dataset, point: np.ndarray) -> None:
        """A constant, such as the loss of doing nothing, is the same on any draws."""
        again = self._labelled(self._call(draws, self.space.one(point)), draws, point)
        if not same_numbers(result.values, again.values):
            raise _shared_noise(self.noun)
        for position in (0, -1):
            single = draws.isel({dim: [position] for dim in self.sample_dims})
            again = self._call(single, self.space.one(point))
            again = self._labelled(again, single, point)
            if again.shape != result.shape or not same_numbers(again.values, result.values):
                lost = [dim for dim in self.sample_dims if dim not in result.dims]
                raise LossError(
                    f"The {self.noun} of action {self.space.label(point)!r} is already averaged "
                    f"or summed over {listed(lost)}. Return one value for each draw, and name "
                    'the dimension in any reduction, as in .sum("store").'
                )

    def _conform(self, result: xr.DataArray, draws: xr.Dataset, extra: Mapping) -> np.ndarray:
        samples = Layout.of(draws, self.sample_dims)
        sizes = dict(
            zip(samples.dims + self.units.dims, samples.shape + self.units.shape, strict=True)
        )
        sizes.update(extra)
        if leftover := [dim for dim in result.dims if dim not in sizes and result.sizes[dim] != 1]:
            raise LossError(
                f"The {self.noun} has a leftover dimension {listed(leftover)}. Sum or select over "
                f"it, or pass per={leftover[0]!r} to give each label its own action."
            )
        lost = [dim for dim in self.units.dims if dim not in result.dims]
        if lost and result.ndim > len(extra):
            raise LossError(
                f"The {self.noun} has no dimension {listed(lost)}, which per= needs. Do not sum "
                "over it, or drop per=."
            )
        for layout in (samples, self.units):
            result = layout.ordered(result, f"the {self.noun}", LossError)
        variable = result.variable.squeeze([dim for dim in result.dims if dim not in sizes])
        values = np.asarray(variable.set_dims(sizes).values, dtype=float)
        return values.reshape(samples.size, self.units.size, *extra.values())


class CommonNoise:
    """Replays the NumPy generators that a loss draws from, and leaves them as it found them."""

    def __init__(self) -> None:
        self._starts: dict[Source, Any] = {}

    def watch(self, trial: Callable[[], Any]) -> None:
        """Take those that `trial` can reach and advances. Another thread's are left alone."""
        before = {source: _state(source) for source in _generators(trial, np.random.mtrand._rand)}
        trial()
        for source, state in before.items():
            if pickle.dumps(state) != pickle.dumps(_state(source)):
                self._starts.setdefault(source, state)

    def replay(self, loss: Callable[..., Any], *arguments: Any) -> Any:
        current = {source: _state(source) for source in self._starts}
        _restore(self._starts)
        try:
            return loss(*arguments)
        finally:
            _restore(current)


def check_loss(
    caller: Caller,
    draws: xr.Dataset,
    probes: np.ndarray,
    batched: bool,
    noise: CommonNoise | None,
    apart: bool,
) -> Caller:
    """The caller, told whether it may pass many actions at once, and with any `noise` replayed.

    Units that are to be decided `apart` must not depend on one another's actions.
    """
    caller, space = caller.probed(draws, probes), caller.space
    if is_noisy := _varies(caller, draws, probes):
        _refuse_shared_noise(caller, draws, probes)
        if noise is not None:
            noise.watch(partial(caller, draws, probes))
            caller = replace(caller, loss=partial(noise.replay, caller.loss)).probed(draws, probes)
        if isinstance(space, Box) and _varies(caller, draws, probes):
            raise LossError(
                f"The {caller.noun} draws other random numbers at each call, so a search would "
                "follow luck. Draw them from a NumPy generator with a seed, as in "
                "np.random.default_rng(1), or pass their distribution in parameters=."
            )
    if apart and isinstance(space, Box) and caller.units.size > 1 and len(probes) > 1:
        same = _same_means if is_noisy else same_numbers
        _refuse_coupled_units(caller, space, draws, probes, same)
    return caller if batched else replace(caller, batched=False)


def _varies(caller: Caller, draws: xr.Dataset, probes: np.ndarray) -> bool:
    first = caller(draws, probes)
    return not all(same_numbers(first, caller(draws, probes)) for _ in range(REPEATS - 1))


def _same_means(first: np.ndarray, second: np.ndarray) -> bool:
    """How many random numbers one unit uses may depend on its action, and shift the others'."""
    with np.errstate(invalid="ignore"):
        gaps = first - second
        return not (
            np.abs(gaps.mean(axis=0)) > BEYOND_CHANCE * gaps.std(axis=0) / len(gaps) ** 0.5
        ).any()


def _refuse_shared_noise(caller: Caller, draws: xr.Dataset, probes: np.ndarray) -> None:
    # SciPy's statistics are slow to import, and few losses are random.
    from pmdecide.stats.shared_noise import CALLS, shares_noise

    some = slice(None, None, -(-caller.units.size // 100))
    if shares_noise(np.stack([caller(draws, probes)[:, some] for _ in range(CALLS)])):
        raise _shared_noise(caller.noun)


def _shared_noise(noun: str) -> LossError:
    return LossError(
        f"The {noun} uses one random number for all the draws, so its mean changes from call to "
        "call and no number of draws averages that out. Give each draw a number of its own, with "
        "size=draws[name].shape, or pass the distribution in parameters=."
    )


def unit_of(box: Box, units: Layout) -> np.ndarray:
    """The unit to which each component of the action belongs."""
    return box.layout.flat(units.array(np.arange(units.size)), "per=")


def crossings(
    caller: Caller, draws: xr.Dataset, points: np.ndarray, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values of actions that cross two `points`, and what those are if no owners interact.

    Each component has an `owner`, as has an equal run of the caller's units. The first point is
    crossed with the second in each of the `halves`, and with each later point in one. Both results
    are shaped (sample, owner, unit of the owner, crossing).
    """
    size = int(owner.max()) + 1
    masks = halves(size)
    others = np.r_[np.ones(len(masks), int), np.arange(2, len(points))]
    takes_other = masks[np.arange(len(others)) % len(masks)]
    own, crossed = (
        caller(draws, x).reshape(-1, size, caller.units.size // size, len(x))
        for x in (points, np.where(takes_other[:, owner], points[others], points[0]))
    )
    return crossed, np.where(takes_other.T[:, None], own[..., others], own[..., :1])


def _refuse_coupled_units(
    caller: Caller, box: Box, draws: xr.Dataset, probes: np.ndarray, same: Callable[..., bool]
) -> None:
    if not same(*crossings(caller, draws, probes[:2], unit_of(box, caller.units))):
        dims = ", ".join(caller.units.dims)
        raise LossError(
            f"The {caller.noun} of one {dims} depends on the action of another, so they cannot be "
            f"decided one by one. Sum the {caller.noun} over {dims!r} and drop per=, keeping the "
            "labels in the action's coords."
        )


def _generators(*roots: Any) -> Iterator[Source]:
    """Those that these objects hold, or that their code names, however indirectly."""
    seen, pending = {}, list(roots)
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if issubclass(type(item), Source):
            yield item
        elif type(item) is FunctionType:
            pending += [item.__closure__, item.__defaults__, item.__kwdefaults__]
            pending += _named(item) if _is_users(item.__module__) else []
        elif issubclass(type(item), ModuleType):
            pending += vars(item).values() if _is_users(item.__name__) else []
        elif not issubclass(type(item), type) or _is_users(item.__module__):
            pending += gc.get_referents(item)


def _named(function: FunctionType) -> list[Any]:
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [function.__globals__.get(name) for code in codes for name in code.co_names]


def _is_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _state(source: Source) -> Any:
    return source.get_state(legacy=False) if isinstance(source, Legacy) else source.state


def _restore(states: dict[Source, Any]) -> None:
    for source, state in states.items():
        if isinstance(source, Legacy):
            source.set_state(state)
        else:
            source.state = state
