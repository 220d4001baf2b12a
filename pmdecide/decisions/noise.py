"""Common random numbers for a loss that draws its own, so that actions differ by more than luck."""

import gc
import pickle
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

Legacy = np.random.RandomState  # noqa: TID251 (none is made here)
Source = np.random.BitGenerator | Legacy

# Their globals lead to everything in the process, and to no generator but NumPy's global one.
_LIBRARIES = {"numpy", "scipy", "pandas", "xarray", "dask", "pymc", "pytensor", "pmdecide"}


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
