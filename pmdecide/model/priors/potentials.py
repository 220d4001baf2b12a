"""Whether each Potential belongs to the prior or to the likelihood. Its graph does not say."""

from collections.abc import Mapping
from typing import Any

from pytensor.graph.basic import Constant

from pmdecide.errors import InputError, ModelError

ROLES = ("likelihood", "prior")
_SPARSE_GP = "marginalapprox_loglik_"


def roles_of(model: Any, declared: Mapping[str, str] | None) -> dict[str, str]:
    """The role of every Potential, in the model's order."""
    names = [potential.name for potential in model.potentials]
    if not isinstance(declared, Mapping | None):
        raise InputError(
            f"potentials is {declared!r}. Pass a dict from names to 'likelihood' or 'prior'."
        )
    for name, role in (declared or {}).items():
        if name not in names:
            raise InputError(f"potentials names {name!r}, but the model's Potentials are {names}.")
        if role not in ROLES:
            raise InputError(f"The Potential {name!r} is declared {role!r}. Use one of {ROLES}.")
    roles = {name: "likelihood" for name in names if _SPARSE_GP in name} | dict(declared or {})
    if missing := [name for name in names if name not in roles]:
        line = ", ".join(f'"{name}": "{roles.get(name, "likelihood")}"' for name in names)
        raise ModelError(
            f"The Potential {', '.join(map(repr, missing))} could be part of the likelihood or of "
            f'the prior, and the answer differs. Add potentials={{{line}}}, with "prior" for any '
            "that constrains or penalises parameters and does not score data."
        )
    return {name: roles[name] for name in names}


def likelihood_note(potential: Any) -> str:
    if _SPARSE_GP not in potential.name:
        return f"The Potential {potential.name!r} is taken as a likelihood with all its constants."
    # PyMC writes it as -(... + trace), and only VFE has a trace that is not the constant 0.
    if isinstance(potential.owner.inputs[-1].owner.inputs[-1], Constant):
        return f"{potential.name!r} is the likelihood of the sparse Gaussian process, not the full."
    return (
        f"{potential.name!r} is the VFE bound of a Gaussian process, so the marginal likelihood "
        "is a lower bound."
    )
