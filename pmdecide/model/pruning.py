"""A model without the barren variables that it gained after sampling, as from `gp.conditional`.

No data and no Potential depend on a barren variable, so it integrates to 1 and changes no evidence.
"""

from collections.abc import Collection
from typing import Any
from weakref import WeakKeyDictionary

from pytensor.graph.traversal import ancestors

from pmdecide.model.fixing import Builder
from pmdecide.model.graph.rewriting import GRAPH_LOCK
from pmdecide.model.kept import kept
from pmdecide.model.resolve import given_or_context, is_bambi

_left_out: WeakKeyDictionary[Any, tuple[str, ...]] = WeakKeyDictionary()


def as_sampled(model: Any, stored: Collection[Any]) -> Any:
    """The model itself, unless it has continuous barren variables that are not `stored`."""
    model = given_or_context(model)
    if is_bambi(model):
        return model
    drawn = [rv for rv in model.free_RVs if rv.name in stored]
    needed = set(ancestors([*drawn, *model.observed_RVs, *model.potentials]))
    absent = [rv for rv in model.free_RVs if rv not in needed]
    # A discrete one is summed out at no cost, unless it rests on one that is dropped.
    smooth = {rv for rv in absent if rv.type.dtype.startswith("float")}
    barren = tuple(rv.name for rv in absent if smooth.intersection(ancestors([rv])))
    if not barren or not drawn:
        return model
    with GRAPH_LOCK, kept(model, ("without", barren)) as store:
        if not store:
            builder = Builder(model, {})
            for rv in model.free_RVs:
                if rv.name not in barren:
                    builder.add_free(rv, None, None, None)
            builder.add_others({}, without=smooth)
            store["model"], _left_out[builder.model] = builder.model, barren
    return store["model"]


def left_out_of(model: Any) -> tuple[str, ...]:
    """The variables that `as_sampled` dropped to make this model."""
    return _left_out.get(model, ())
