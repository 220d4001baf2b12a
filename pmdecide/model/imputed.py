"""Observed variables with missing values, which PyMC splits in three.

`y_observed` holds the data, flat and with no dims. `y_unobserved` is free, and the Deterministic
`y` puts both in their places.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import PartialObservedRV
from pymc.logprob import conditional_logp
from pytensor.graph.traversal import toposort

from pmdecide.errors import ModelError
from pmdecide.model.graph.function import evaluate


def is_tied_to_data(rv: Any) -> bool:
    """Whether the two parts share a node, as for any but a plain distribution of scalars."""
    return isinstance(rv.owner.op, PartialObservedRV)


def whole_of(model: Any, observed: Any) -> Any | None:
    """The Deterministic that an observed variable is a part of, if any."""
    name = observed.name.removesuffix("_observed")
    is_split = name != observed.name and f"{name}_unobserved" in model.named_vars
    return model.named_vars.get(name) if is_split else None


def places_of(model: Any, observed: Any) -> np.ndarray:
    """True where the whole has data. It lacks the axes of a multivariate value."""
    nodes = toposort([whole_of(model, observed)], blockers=[observed])
    return evaluate([next(n for n in nodes if observed in n.inputs[1:]).inputs[-1]])[0]


def log_density_of_data(observed: Any, data: Any, name: str) -> Any:
    """Of each observation of any observed variable, with missing values integrated out."""
    if not is_tied_to_data(observed):
        return _log_density(observed, data, name)
    if observed.owner.op.ndim_supp:
        raise ModelError(
            f"PyMC gives {name!r} one joint density with its missing values. Leave the "
            "incomplete rows out of the model."
        )
    distribution, is_missing = observed.owner.inputs[:2]
    filled = pt.full(is_missing.shape, data[0])[~is_missing].set(data)
    return _log_density(distribution, filled, name)[~is_missing]


def _log_density(distribution: Any, value: Any, name: str) -> Any:
    try:
        (term,) = conditional_logp({distribution: value}).values()
    except (NotImplementedError, RuntimeError) as error:
        raise ModelError(
            f"The observed variable {name!r} has no likelihood that PyMC can evaluate. Give its "
            "CustomDist logp=. Only risk() and bayes_risk() can do without."
        ) from error
    return term
