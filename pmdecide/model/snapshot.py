"""A model as it stands now, what tells its states apart, and a cache that lasts while it is so."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs, toposort
from pytensor.tensor.random.type import RandomType
from scipy import sparse

from pmdecide.caching import cached_property
from pmdecide.model.graph.function import evaluate
from pmdecide.model.graph.rewriting import GRAPH_LOCK, as_tensor, detached, substituted
from pmdecide.model.space import Space

_TABLES = (
    "named_vars",
    "named_vars_to_dims",
    "coords",
    "dim_lengths",
    "values_to_rvs",
    "rvs_to_values",
    "rvs_to_transforms",
    "rvs_to_initial_values",
)

# Stores for each model. They hold built graphs, so the one that was used longest ago is dropped.
MOST_KEPT = 4
_cache: WeakKeyDictionary[Any, tuple[Hashable, dict[Hashable, Any]]] = WeakKeyDictionary()


def _digest(arrays: Iterable[Any]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for array in arrays:
        for part in sparse.find(array) if sparse.issparse(array) else [np.asarray(array)]:
            digest.update(f"{part.shape}{part.dtype}".encode())
            digest.update(part.tobytes())
    return digest.hexdigest()


def stored_inputs(model: Any) -> list[Any]:
    """The shared variables and arrays that the model's graphs read, `pm.Data` among them.

    A constant shares its memory with the user's array, which may be edited in place.
    """
    sources = graph_inputs([*model.named_vars.values(), *model.rvs_to_values.values()])
    return [v for v in sources if _is_stored(v)]


def _is_stored(variable: Any) -> bool:
    if isinstance(variable, Constant):
        return isinstance(variable.data, np.ndarray) or sparse.issparse(variable.data)
    return hasattr(variable, "get_value") and not isinstance(variable.type, RandomType)


def _inner_arrays(outputs: Iterable[Any]) -> Iterator[Any]:
    """The constants in the bodies of loops and of symbolic distributions."""
    for node in toposort(list(outputs)):
        if inner := getattr(node.op, "inner_outputs", None):
            yield from (v.data for v in graph_inputs(inner) if _is_stored(v))
            yield from _inner_arrays(inner)


def _contents(variable: Any) -> Any:
    return variable.data if isinstance(variable, Constant) else variable.get_value(borrow=True)


def state_of(model: Any, ignoring: Sequence[Any] = ()) -> Hashable:
    """Differs once a variable is added, a transform is swapped, or data or labels change.

    The values of the `pm.Data` in `ignoring` do not count.
    """
    return (
        tuple(model.named_vars.values()),
        tuple(model.rvs_to_values.values()),
        tuple(map(id, model.rvs_to_transforms.values())),
        tuple(map(id, model.rvs_to_initial_values.values())),
        tuple(model.coords.items()),
        _digest(_contents(v) for v in stored_inputs(model) if v not in ignoring),
        _digest(_inner_arrays(model.named_vars.values())),
    )


def _twin(model: Any) -> Any:
    """Another model of the same variables, which does not grow with this one or keep it alive."""
    twin = pm.Model(model.name, model=None, check_bounds=model.check_bounds)
    for role in ("free_RVs", "observed_RVs", "deterministics", "potentials", "data_vars"):
        getattr(twin, role).extend(getattr(model, role))
    for table in _TABLES:
        getattr(twin, table).update(getattr(model, table))
    return twin


class FrozenSpace(Space):
    """A space whose functions keep today's data, even if they are built after `pm.set_data`."""

    def __init__(self, model: Any, data_names: Sequence[str] = ()) -> None:
        self._copies = {v: detached(v) for v in stored_inputs(model)}
        super().__init__(_twin(model), data_names)
        # An ordered variable starts at NaN if its initial values were passed only to the sampler.
        self.start[~np.isfinite(self.start)] = 0.0
        if self._copies and self.layout.size:
            # This one function does not pass through `on_inputs`, so it is built now.
            self.unconstrain(self.constrain(self.start))

    def frozen(self, graphs: Sequence[Any]) -> list[Any]:
        with GRAPH_LOCK:
            return substituted(graphs, self._copies) if self._copies else list(graphs)

    def on_inputs(self, value_graphs: Sequence[Any]) -> list[Any]:
        return self.frozen(super().on_inputs(value_graphs))

    @cached_property
    def observed(self) -> dict[str, Any]:
        """The data as PyMC sees them: counts rounded down, and missing values left out."""
        variables = self.model.observed_RVs
        data = self.frozen([as_tensor(self.model.rvs_to_values[rv]) for rv in variables])
        return dict(zip((rv.name for rv in variables), evaluate(data), strict=True))

    @property
    def data(self) -> dict[str, Any]:
        """The observations, and the `pm.Data` that the density reads: not those for prediction."""
        model = self.model
        read = {*graph_inputs([*model.basic_RVs, *model.potentials, *model.rvs_to_values.values()])}
        stored = read.intersection(self._copies)
        named = {v.name: _contents(self._copies[v]) for v in model.data_vars if v in stored}
        return named | self.observed


@dataclass(frozen=True)
class Fingerprint:
    """The observed values, whatever their names, order and grouping into variables.

    Attributes
    ----------
    count
        How many there are.
    digest
        A hash of the sorted values at single precision.
    complete
        False if a Potential scores data too, which can't be told from its other constants.
    """

    count: int
    digest: str
    complete: bool

    @classmethod
    def of(cls, observed: Mapping[str, Any], complete: bool) -> "Fingerprint":
        parts = [np.ravel(value) for value in observed.values()]
        # Adding zero turns -0.0 into 0.0.
        values = np.sort(np.concatenate([np.empty(0), *parts])).astype(np.float32) + 0
        return cls(len(values), _digest([values]), complete)

    def differs_from(self, other: "Fingerprint") -> bool:
        return self.complete and other.complete and self.digest != other.digest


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
