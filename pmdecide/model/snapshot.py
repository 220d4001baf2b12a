"""What tells one state of a model from another, and one data set from another."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.type import RandomType
from scipy import sparse

from pmdecide.model.graph.function import evaluate
from pmdecide.model.graph.rewriting import as_tensor


def _digest(arrays: Iterable[Any]) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for array in arrays:
        for part in sparse.find(array) if sparse.issparse(array) else [np.asarray(array)]:
            digest.update(f"{part.shape}{part.dtype}".encode())
            digest.update(part.tobytes())
    return digest.hexdigest()


def stored_inputs(model: Any) -> list[Any]:
    """The shared variables that the model's graphs read, `pm.Data` among them."""
    roots = [*model.named_vars.values(), *model.rvs_to_values.values()]
    shared = [v for v in graph_inputs(roots) if hasattr(v, "get_value")]
    return [v for v in shared if not isinstance(v.type, RandomType)]


def state_of(model: Any) -> Hashable:
    """Differs once a variable is added, a transform is swapped, or data or labels are set."""
    return (
        tuple(model.named_vars.values()),
        tuple(model.rvs_to_values.values()),
        tuple(map(id, model.rvs_to_transforms.values())),
        tuple(map(id, model.rvs_to_initial_values.values())),
        tuple(model.coords.items()),
        _digest(variable.get_value(borrow=True) for variable in stored_inputs(model)),
    )


def observed_values(model: Any) -> dict[str, Any]:
    """The data as PyMC sees them: counts rounded down, and missing values left out."""
    values = evaluate([as_tensor(model.rvs_to_values[rv]) for rv in model.observed_RVs])
    return dict(zip((rv.name for rv in model.observed_RVs), values, strict=True))


def data_in_density(model: Any) -> dict[str, Any]:
    """The observations, and the `pm.Data` that the density reads: not those only for prediction."""
    read = set(graph_inputs([*model.basic_RVs, *model.potentials, *model.rvs_to_values.values()]))
    data = {v.name: v.get_value() for v in model.data_vars if v in read and hasattr(v, "get_value")}
    return data | observed_values(model)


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
    def of(cls, model: Any, complete: bool) -> "Fingerprint":
        parts = [np.ravel(value) for value in observed_values(model).values()]
        # Adding zero turns -0.0 into 0.0.
        values = np.sort(np.concatenate([np.empty(0), *parts])).astype(np.float32) + 0
        return cls(len(values), _digest([values]), complete)

    def differs_from(self, other: "Fingerprint") -> bool:
        return self.complete and other.complete and self.digest != other.digest
