"""A Bambi model read as a mixed model: its fixed effects, random effects and their scales."""

from collections.abc import Collection
from copy import copy
from typing import Any

import pymc as pm
from pytensor.graph.traversal import ancestors

from pmdecide.model.bambi.draws import name_of, regressions
from pmdecide.model.derived import Builder
from pmdecide.model.graph.rewriting import GRAPH_LOCK


def hyperparameters(model: Any) -> list[str]:
    """What lme4 would estimate: all but the random effects, and the priors of the others."""
    built, random = model.backend.model, set[str]()
    for part in regressions(model).values():
        for name in map(name_of, part.group_specific_terms.values()):
            random |= {name, f"{name}_offset"}
        for name in map(name_of, part.hsgp_terms.values()):
            random |= {f"{name}_weights", f"{name}_weights_raw"}
    others = [rv for rv in built.free_RVs if rv.name not in random]
    felt = set(ancestors(built.observed_RVs, blockers=others))
    return [rv.name for rv in others if rv in felt]


def fixed_effects(model: Any) -> list[str]:
    """The coefficients of the mean's common terms, but for those whose prior bounds them."""
    built, mean = model.backend.model, regressions(model)[model.family.likelihood.parent]
    names = map(name_of, filter(None, [mean.intercept_term, *mean.common_terms.values()]))
    return [name for name in names if built.rvs_to_transforms[built[name]] is None]


def with_flat_priors(model: Any, names: Collection[str]) -> Any:
    """A copy of a Bambi model that is good only for the PyMC model that it holds."""
    original = model.backend.model
    with GRAPH_LOCK:
        builder = _Flattening(original, {})
        for rv in original.free_RVs:
            if rv.name in names:
                builder.add_flat(rv)
            else:
                builder.add_free(rv, None, None, None)
        builder.add_others({})
    twin = copy(model)
    twin.backend = copy(model.backend)
    twin.backend.model = builder.model
    return twin


class _Flattening(Builder):
    def add_flat(self, rv: Any) -> None:
        dims = self._dims(rv)
        flat = pm.Flat.dist(shape=[len(self.original.coords[dim]) for dim in dims or ()])
        self._register(rv, flat, rv.name, dims, None)
        self._memo[rv] = flat
