"""Copy a model's graph piece by piece, with some variables replaced on the way."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pymc.model.fgraph import deepcopy_shared_variable
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import graph_inputs, toposort


def cloned(outputs: Sequence[Any], memo: dict[Any, Any]) -> list[Any]:
    """Copies of `outputs`, built on the replacements in `memo`, which gains every copy made.

    Stored values are copied too, so that neither graph can change the other's data or seeds.
    """
    for source in graph_inputs(outputs, blockers=memo):
        if source not in memo:
            memo[source] = detached(source)
    for node in toposort(outputs, blockers=list(memo)):
        copy = node.clone_with_new_inputs([memo[x] for x in node.inputs], strict=False)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            memo.setdefault(old, new)
    return [memo[output] for output in outputs]


def detached(source: Any) -> Any:
    """A copy of a graph's input that shares no memory with it."""
    if isinstance(source, SharedVariable):
        return deepcopy_shared_variable(source)
    if isinstance(source, Constant) and hasattr(source.data, "copy"):
        return type(source)(source.type, source.data.copy(), name=source.name)
    return source.clone()


def typed_like(variable: Any, value: Any) -> Any:
    """An array or tensor in the kind and dtype of `variable`, which may be of `pymc.dims`."""
    tensor = pt.as_tensor(value).astype(variable.type.dtype)
    if not hasattr(variable.type, "dims"):
        return tensor
    from pytensor.xtensor import as_xtensor

    return as_xtensor(tensor, dims=variable.type.dims)
