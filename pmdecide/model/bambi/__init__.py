"""All that depends on how Bambi builds a model and stores its draws.

Bambi itself is imported only once a model of its own has been passed.
"""

from pmdecide.model.bambi.draws import (
    DEFAULT_PRIORS,
    Storage,
    as_stored,
    centred,
    check_weights,
    effect_of,
    per_observation,
    with_offsets,
    with_stored_intercepts,
)
from pmdecide.model.bambi.terms import fixed_effects, hyperparameters, with_flat_priors

__all__ = [
    "DEFAULT_PRIORS",
    "Storage",
    "as_stored",
    "centred",
    "check_weights",
    "effect_of",
    "fixed_effects",
    "hyperparameters",
    "per_observation",
    "with_flat_priors",
    "with_offsets",
    "with_stored_intercepts",
]
