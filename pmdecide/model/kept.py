"""What was built for a model, kept for as long as the model lives and does not change."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from pmdecide.model.snapshot import state_of

MOST_KEPT = 4
_cache: WeakKeyDictionary[Any, tuple[Hashable, dict[Hashable, Any]]] = WeakKeyDictionary()


@contextmanager
def kept(model: Any, key: Hashable) -> Iterator[dict[str, Any]]:
    """A store that starts empty, and is dropped on an error. It must not hold `model`."""
    state = state_of(model)
    if model not in _cache or _cache[model][0] != state:
        _cache[model] = state, {}
    stores = _cache[model][1]
    store = stores.pop(key, {})
    yield store
    stores[key] = store
    if len(stores) > MOST_KEPT:
        del stores[next(iter(stores))]
