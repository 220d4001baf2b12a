"""What the name of a term means in a Bambi model, for whoever tests it."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from pmdecide.model.bambi.draws import name_of, regressions


def group_scales(model: Any) -> dict[str, str]:
    """For each group effect, the variable that is its standard deviation."""
    scales = {
        name_of(term): f"{name_of(term)}_{term.hyperprior_alias.get('sigma', 'sigma')}"
        for part in regressions(model).values()
        for term in part.group_specific_terms.values()
    }
    free = {rv.name for rv in model.backend.model.free_RVs}
    return {name: scale for name, scale in scales.items() if scale in free}


def with_default_priors(model: Any) -> set[str]:
    """The variables whose prior Bambi chose, and scaled to the data."""
    if not model.auto_scale:
        return set()
    parts = [each.component for each in model.backend.constant_components.values()]
    parts += [term for part in regressions(model).values() for term in part.terms.values()]
    names = {name_of(part) for part in parts if getattr(part.prior, "auto_scale", False)}
    return names | {scale for name, scale in group_scales(model).items() if name in names}


def conditional_effects(model: Any, tested: Collection[str]) -> Iterator[str]:
    """A note on each tested term that lies under an interaction which is not tested."""
    for part in regressions(model).values():
        terms = {name_of(term): term.term.components for term in part.common_terms.values()}
        for name in [name for name in terms if name in tested]:
            own = {each.name for each in terms[name]}
            above = [
                other
                for other, components in terms.items()
                if other not in tested and own < {each.name for each in components}
            ]
            places = {c.name: _origin(c) for n in above for c in terms[n] if c.name not in own}
            if where := " and ".join(filter(None, places.values())):
                yield (
                    f"The model has the interaction {above[0]!r}, so {name!r} is the effect where "
                    f"{where}, and not an average effect. Another choice of origin would give "
                    "another answer. default_model tests average effects."
                )


def _origin(component: Any) -> str:
    """Where all of a predictor's columns are zero. Under sum coding no level is such a place."""
    if component.kind != "categoric":
        return f"{component.name} is 0"
    is_zero = ~np.asarray(component.contrast_matrix.matrix).any(axis=1)
    levels = np.asarray(component.levels)[is_zero]
    return f"{component.name} is at its reference level, {levels[0]}" if len(levels) else ""
