"""Constructs that no correction gives a marginal likelihood, and Potentials of unknown role."""

from collections.abc import Mapping
from typing import Any

from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors

from pmdecide.errors import InputError, ModelError
from pmdecide.model.audit.distribution import ON_A_SURFACE, Distribution, kinds, random_nodes

ROLES = ("likelihood", "prior")
_SPARSE_GP = "marginalapprox_loglik_"


def roles_of(model: Any, declared: Mapping[str, str] | None) -> dict[str, str]:
    """The role of every Potential, in the model's order."""
    names = [potential.name for potential in model.potentials]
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


def check_likelihood(model: Any) -> None:
    """Refuse observed variables whose log density is not that of the data."""
    for variable in [*model.observed_RVs, *model.potentials]:
        roots = [variable, model.rvs_to_values.get(variable, variable)]
        found = set().union(*(kinds(v.owner.op) for v in ancestors(roots) if v.owner))
        if any("Minibatch" in kind for kind in found):
            raise ModelError(
                f"{variable.name!r} uses Minibatch or total_size, so its log density is a rescaled "
                "part of the likelihood. Build the model on the whole data set, without total_size."
            )
        if "SimulatorRV" in found:
            raise ModelError(
                f"{variable.name!r} is a Simulator, whose log density is random and is not a "
                "likelihood. Write the likelihood as a distribution."
            )
        if model.rvs_to_transforms.get(variable) is not None:
            raise ModelError(
                f"The observed variable {variable.name!r} has a transform, so PyMC reads its data "
                "as unconstrained values. Remove transform= and sample again."
            )


def check_deterministic(terms: Mapping[str, Any]) -> None:
    for name, term in terms.items():
        if random_nodes([term]):
            raise ModelError(
                f"The log density of {name!r} is random: it draws from a .dist() that is not a "
                "variable of the model. Give that distribution a name, or remove it."
            )


def check_free(distribution: Distribution) -> None:
    """Refuse a free variable that has no density on the space that the sampler explores."""
    name = distribution.name
    if "MarginalRV" in kinds(distribution.node.op):
        raise ModelError(
            f"The prior of {name!r} is inside a sum made by pymc_extras.marginalize, where it "
            "can't be told from the likelihood. Pass the model from before marginalize as model=, "
            "with the same draws: its discrete variables are then summed out here."
        )
    imputed = "PartialObservedRV" in kinds(distribution.node.op) or name.endswith("_unobserved")
    if imputed and (distribution.has_atoms or _is_cut_from_a_surface(distribution)):
        raise ModelError(
            f"{name!r} imputes missing values of a distribution that has atoms or a sum "
            "constraint, and PyMC's density for them does not integrate to 1. Leave the "
            "incomplete observations out, or add up their missing parts, and sample again."
        )
    if distribution.has({"DiracDeltaRV"}) and not distribution.has({"_HurdleRV"}):
        if not distribution.is_discrete:
            raise ModelError(
                f"The prior of {name!r} has a DiracDelta spike, to which a continuous sampler "
                "gives probability 0. Keep only the slab in the model, and add the spike with "
                f"bayes_factor(idata, {{{name!r}: 0}}) or spike_and_slab(idata, [{name!r}]). "
                "To estimate the spike's weight, use empirical_bayes or empirical_prior."
            )
    elif distribution.has_atoms:
        raise ModelError(
            f"The prior of {name!r} is censored, clipped or has a hurdle, so it has atoms, which a "
            "continuous sampler never visits. Use pm.Truncated, or clip a continuous variable in "
            "a pm.Deterministic. To test an atom, use bayes_factor."
        )


def check_flat_kind(distribution: Distribution) -> None:
    """A level density means a flat prior only in `pm.Flat`, or where it is written by hand."""
    if foreign := distribution.foreign_class:
        kind = next(cls for cls in foreign.__mro__ if cls.__module__ != "abc")
        raise ModelError(
            f"{distribution.name!r} is a {kind.__name__.removesuffix('RV')} variable, whose log "
            "density does not fall off and so does not state its prior. No likelihood can be "
            "averaged over it. Use a prior with a density, such as a spline or a Gaussian process "
            "in place of BART, or pm.Flat or pm.CustomDist(logp=...) for an improper one."
        )


def _is_cut_from_a_surface(distribution: Distribution) -> bool:
    return "PartialObservedRV" in kinds(distribution.node.op) and distribution.has(ON_A_SURFACE)
