"""A new model in which some `pm.Data` are free variables, so that `fix` can take them to a limit.

Setting data changes no distribution, whereas fixing a scale at zero collapses what it scales.
"""

from collections.abc import Mapping
from typing import Any

import pymc as pm

from pmdecide.model.cloning import typed_like
from pmdecide.model.fixing import Builder
from pmdecide.model.graph.rewriting import GRAPH_LOCK


def with_data_freed(model: Any, starts: Mapping[str, Any]) -> Any:
    """Each gets a flat prior, and its start as the initial value."""
    with GRAPH_LOCK:
        builder = _Freeing(model, {})
        for name, start in starts.items():
            builder.free(name, start)
        for rv in model.free_RVs:
            builder.add_free(rv, None, None, None)
        builder.add_others({})
    return builder.model


class _Freeing(Builder):
    def free(self, name: str, start: Any) -> None:
        model, data = self.model, self.original[name]
        model.data_vars.remove(model.named_vars.pop(name))
        dims = model.named_vars_to_dims.pop(name, None)
        rv = model.register_rv(pm.Flat.dist(shape=start.shape), name, dims=dims, initval=start)
        self._memo[data] = typed_like(data, rv)
