"""Name what leaves a model no density anywhere: a standard error of 0, or data out of range."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph.traversal import toposort

from pmdecide import wording
from pmdecide.errors import ModelError
from pmdecide.model.audit.distribution import kinds
from pmdecide.model.audit.transforms import scattered
from pmdecide.model.elements import element_names
from pmdecide.model.snapshot import FrozenSpace
from pmdecide.model.space import Space
from pmdecide.model.variables import Labels
from pmdecide.streams import fixed_stream

# How far from the start the points are, at all of which a check must fail.
SPREADS = np.repeat([0.3, 1.0, 3.0, 10.0], 16)
_JOINERS = {"All", "MakeVector", "AND", "TensorFromScalar", "ScalarFromTensor"}


def refuse_invalid_parameters(space: Space, terms: Mapping[str, Sequence[Any]]) -> None:
    """Raise if one of PyMC's checks on a parameter fails wherever the variables are."""
    points = scattered(space, fixed_stream(), len(SPREADS), SPREADS[:, None])
    for name, own in terms.items():
        for node in toposort(own):
            if "CheckParameterValue" not in kinds(node.op):
                continue
            conditions = [part for condition in node.inputs[1:] for part in _parts(condition)]
            for holds in space.function(conditions)(points):
                if (fails := ~np.any(holds, axis=0)).any():
                    shape = space.function(own[:1])(space.start)[0].shape[1:]
                    raise ModelError(
                        f"The distribution of {name!r} needs {node.op.msg}, which fails"
                        f"{_where(space.model, name, fails, shape)} whatever its variables are, so "
                        "the model has no density. A standard error of 0 in the data does that, as "
                        "does a missing one. Correct the value, or leave that observation out."
                    )


def refuse_impossible_data(space: FrozenSpace, terms: Mapping[str, Sequence[Any]]) -> None:
    """Raise if an observation has no density at any point tried. It explains a failed search."""
    points = scattered(space, fixed_stream(), len(SPREADS), SPREADS[:, None])
    for name in [name for name in terms if name in space.observed]:
        (densities,) = space.function(terms[name][:1])(points)
        if (fails := ~np.isfinite(densities).any(axis=0)).any():
            raise ModelError(
                f"{name!r} has no density{_where(space.model, name, fails, fails.shape)} at any "
                "values of the variables that were tried. Data outside a distribution's range do "
                "that, as a 0 does for a gamma. Correct them or leave them out, or give the "
                "variables an initval at which they are possible."
            )


def _parts(condition: Any) -> Iterator[Any]:
    """The elementwise conditions that one joins."""
    op = getattr(condition.owner, "op", None)
    if (kinds(op) | kinds(getattr(op, "scalar_op", None))) & _JOINERS:
        for part in condition.owner.inputs:
            yield from _parts(part)
    else:
        yield condition


def _where(model: Any, name: str, fails: Any, shape: tuple[int, ...]) -> str:
    """Nothing, unless the condition has an element for each of the variable's."""
    if fails.all() or fails.shape != shape or model[name].ndim != len(shape):
        return ""
    elements = np.array(element_names(name, Labels.of(model, {name: fails})))
    return f" for {wording.listed(elements[fails.ravel()], show=str)}"
