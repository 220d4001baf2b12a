"""Common random numbers for a loss that draws its own, so that actions differ by more than luck."""

import gc
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

Legacy = np.random.RandomState  # noqa: TID251 (none is made here)
Source = np.random.BitGenerator | Legacy


class CommonNoise:
    """Replays the NumPy generators that a loss draws from, and leaves them as it found them."""

    def __init__(self) -> None:
        self._starts: dict[Source, Any] = {}

    def watch(self, trial: Callable[[], Any]) -> None:
        """Find the generators by which of them advance, since a loss may keep them anywhere."""
        found = [item for item in gc.get_objects() if issubclass(type(item), Source)]
        before = {source: _state(source) for source in found}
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


def _state(source: Source) -> Any:
    return source.get_state(legacy=False) if isinstance(source, Legacy) else source.state


def _restore(states: dict[Source, Any]) -> None:
    for source, state in states.items():
        if isinstance(source, Legacy):
            source.set_state(state)
        else:
            source.state = state
