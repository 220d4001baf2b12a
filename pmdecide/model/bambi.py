"""Bambi stores other draws than those of the PyMC model that it builds."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.model.space import Space
from pmdecide.model.variables import Values

DEFAULT_PRIORS = (
    "Any priors that were left to Bambi are wide, and are scaled to the data and the formula. The "
    "answer depends on those of the terms that are compared."
)
_OFFSET = "_offset"


def _name(term: Any) -> str:
    return str(term.alias or term.name)


def _centrings(model: Any, values: Values) -> Iterator[tuple[str, Any]]:
    """What each intercept gains when its predictors are centred."""
    for built in model.backend.distributional_components.values():
        intercept, terms = built.component.intercept_term, built.component.common_terms.values()
        if model.center_predictors and intercept and terms and _name(intercept) in values:
            shape = values[_name(intercept)].shape[1:]
            slopes = [values[_name(term)] for term in terms]
            count = max(map(len, slopes))
            slopes = [np.broadcast_to(slope, (count, *slope.shape[1:])) for slope in slopes]
            stacked = np.concatenate([s.reshape(count, -1, prod(shape)) for s in slopes], axis=1)
            means = np.asarray(built.design_matrix_without_intercept).mean(axis=0)
            yield _name(intercept), (means @ stacked).reshape(count, *shape)


def centred(model: Any, values: Values) -> dict[str, Any]:
    """From Bambi's draws to the PyMC model's."""
    return {**values, **{name: values[name] + gain for name, gain in _centrings(model, values)}}


def as_stored(model: Any, values: Values) -> dict[str, Any]:
    """From the PyMC model's draws to Bambi's."""
    return {**values, **{name: values[name] - gain for name, gain in _centrings(model, values)}}


def per_observation(model: Any) -> set[str]:
    """The Deterministics that Bambi leaves out of its draws, since they are as long as the data."""
    is_recent = hasattr(model, "conditional_parameters")
    parts = model.conditional_parameters if is_recent else model.distributional_components
    return {part.alias or name for name, part in parts.items()}


def effect_of(name: str, model: Any) -> str | None:
    """The Deterministic that scales this offset, and that Bambi stores in its place."""
    effect = name.removesuffix(_OFFSET)
    return effect if effect in {variable.name for variable in model.deterministics} else None


def with_offsets(space: Space, values: Values, offsets: list[str]) -> dict[str, Any]:
    """Recover offsets from the effects, which are linear in them."""
    effects = [name.removesuffix(_OFFSET) for name in offsets]
    function = space.function(space.symbolic([space.model[name] for name in effects]))

    def effects_at(level: float) -> list[Any]:
        fills = {n: np.full((1, *space.constrained_start[n].shape), level) for n in offsets}
        return function(space.unconstrain({**values, **fills}))

    found = zip(offsets, effects, effects_at(0.0), effects_at(1.0), strict=True)
    return {**values, **{name: (values[e] - zero) / (one - zero) for name, e, zero, one in found}}


def check_weights(model: Any) -> None:
    """Whole-number weights count repeated observations. Others give no likelihood."""
    term = model.response_term if hasattr(model, "response_term") else model.response_component.term
    if term.is_weighted and np.any(np.asarray(term.data)[:, 1] % 1):
        raise ModelError(
            f"The weights of {term.name!r} are not whole numbers, so the weighted log density is "
            "not the probability of any data. Use counts as weights, or model the noise itself."
        )
