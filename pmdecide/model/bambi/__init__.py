"""All that depends on how Bambi builds a model and stores its draws.

Bambi itself is imported only once a model of its own has been passed.
"""

from pmdecide.model.bambi.draws import (
    DEFAULT_PRIORS,
    as_stored,
    centred,
    check_weights,
    effect_of,
    per_observation,
    with_offsets,
    with_stored_intercepts,
)

__all__ = [
    "DEFAULT_PRIORS",
    "as_stored",
    "centred",
    "check_weights",
    "effect_of",
    "per_observation",
    "with_offsets",
    "with_stored_intercepts",
]
