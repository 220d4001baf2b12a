"""What part a named variable plays in a model, and whether it can be estimated."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from pytensor.graph.traversal import ancestors

from pmdecide.errors import InputError, ModelError
from pmdecide.model.variables import parents

_LINKS = ("Exp", "Exp2", "Sigmoid", "Softplus", "Tanh")


def estimable(model: Any, var_names: Any, potentials: Mapping[str, str]) -> list[str]:
    """The names, once each, if all are free variables or `pm.Data` that the likelihood feels."""
    is_one = isinstance(var_names, str) or hasattr(var_names, "owner")
    given = [var_names] if is_one else var_names
    choices = [v.name for v in model.free_RVs]
    if not isinstance(given, Iterable) or hasattr(given, "groups") or hasattr(given, "attrs"):
        raise InputError(
            f"var_names is a {type(var_names).__name__}. Pass the names of the variables to "
            f"estimate, from {choices}, and any draws as idata=."
        )
    names: list[Any] = list(dict.fromkeys(getattr(name, "name", name) for name in given))
    if not names:
        raise InputError(f"var_names is empty. Name the variables to estimate, from {choices}.")
    for name in names:
        _check_role(model, name)
    scored = [
        *model.observed_RVs,
        *(p for p in model.potentials if potentials[p.name] == "likelihood"),
    ]
    if not scored:
        raise ModelError(
            "The model has no observed variable, so there is no likelihood to maximise."
        )
    named = [model[name] for name in names]
    felt = set(ancestors(scored, blockers=named))
    for penalty in model.potentials:
        if (set(parents(penalty, [*model.free_RVs, *named])) & felt) - set(named):
            felt.update(ancestors([penalty], blockers=named))
    for name in names:
        if model[name] not in felt:
            reach = [n for n in names if n != name and model[name] in set(ancestors([model[n]]))]
            why = (
                f": it only sets the prior of {reach[0]!r}, which is estimated too" if reach else ""
            )
            raise ModelError(
                f"The likelihood does not depend on {name!r}{why}. The data say nothing about it, "
                "so leave it out of var_names."
            )
        _check_bounds(model, name, named)
    return names


def _check_role(model: Any, name: Any) -> None:
    choices = [v.name for v in (*model.free_RVs, *model.data_vars)]
    variable = model.named_vars.get(name) if isinstance(name, str) else None
    if variable is None:
        close = get_close_matches(str(name).partition("[")[0].removesuffix("_log__"), choices, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise InputError(f"The model has no variable {name!r}.{hint} Choose from {choices}.")
    data = set(ancestors([model.rvs_to_values[rv] for rv in model.observed_RVs]))
    if variable in model.observed_RVs or variable in data:
        raise InputError(
            f"{name!r} is observed, so there is nothing to estimate in it. Choose from "
            f"{[rv.name for rv in model.free_RVs]}."
        )
    if variable in model.deterministics or variable in model.potentials:
        kind = "Deterministic" if variable in model.deterministics else "Potential"
        sources = sorted(v.name for v in parents(variable, [*model.free_RVs, *model.data_vars]))
        raise ModelError(
            f"{name!r} is a {kind}, computed from {sources}, so it can't be varied by itself. Name "
            "those of its inputs that you want to estimate."
        )
    if not variable.type.dtype.startswith("float"):
        remedy = (
            "Give it a float value."
            if variable in model.data_vars
            else "Leave it out of var_names, and it is summed out."
        )
        raise ModelError(f"{name!r} is discrete, so it can't be varied smoothly. {remedy}")


def _check_bounds(model: Any, name: str, named: Collection[Any]) -> None:
    variable = model[name]
    if (transform := model.rvs_to_transforms.get(variable)) is None:
        return
    back = transform.backward(model.rvs_to_values[variable], *variable.owner.inputs)
    if others := [v.name for v in parents(back, model.free_RVs) if v not in named]:
        raise ModelError(
            f"The range of {name!r} depends on {others[0]!r}, which would be integrated out. Name "
            f"{others[0]!r} too, or give {name!r} constant bounds."
        )


def are_logs(model: Any, names: Sequence[str]) -> set[str]:
    """Those that the model reads through a function like exp, with no other variable added."""
    sources, found = [*model.free_RVs, *(model[name] for name in names)], set()
    for variable in ancestors([*model.basic_RVs, *model.potentials]):
        scalar_op = getattr(getattr(variable.owner, "op", None), "scalar_op", None)
        if type(scalar_op).__name__ in _LINKS and len(read := parents(variable, sources)) == 1:
            between = ancestors([variable], blockers=read)
            if all(v in read or v.owner or all(v.type.broadcastable) for v in between):
                found.add(read[0].name)
    return found & set(names)


def derived_from(model: Any, names: Collection[str]) -> list[str]:
    """The Deterministics that the named variables settle."""
    sources = [*model.basic_RVs, *(model[name] for name in names)]
    read = {v.name: {p.name for p in parents(v, sources)} for v in model.deterministics}
    return [name for name, found in read.items() if found and found <= set(names)]


def effects_of(model: Any, latent: Collection[str]) -> dict[str, list[str]]:
    """For each Deterministic that varies with the latent variables, those that it reads."""
    read = {v.name: [p.name for p in parents(v, model.free_RVs)] for v in model.deterministics}
    found = {name: [n for n in names if n in latent] for name, names in read.items()}
    return {name: names for name, names in found.items() if names}
