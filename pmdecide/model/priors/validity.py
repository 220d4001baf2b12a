"""Where the prior reaches parameter values that a distribution rejects, such as a negative scale.

PyMC gives those points zero density, which cuts the prior down as a constraint would.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort

from pmdecide.model.priors.distribution import kinds
from pmdecide.model.priors.transforms import scattered
from pmdecide.model.space import Space

_WRAPPERS = {"All", "MakeVector", "AND", "DimShuffle", "TensorFromScalar", "ScalarFromTensor"}
# A parameter that underflows to its bound, or passes it by rounding, is not invalid.
_SLACK = 1e-9
_PROBES = 96


def violations(space: Space, terms: Mapping[str, Any]) -> dict[str, Any]:
    """For each term whose checks can fail, a tensor that says whether they do."""
    continuous = {x for name, x in space.inputs.items() if name not in space.discrete_names}
    found = {}
    for name, term in terms.items():
        checks = [node for node in toposort([term]) if "CheckParameterValue" in kinds(node.op)]
        tests = [test for node in checks for c in node.inputs[1:] for test in _failures(c)]
        if tests := [test for test in tests if continuous & set(ancestors([test]))]:
            found[name] = tests
    if not found:
        return {}
    scales = np.resize([0.3, 1.0, 3.0, 10.0], _PROBES)[:, None] * _reach(space)
    points = scattered(space, np.random.default_rng(0), _PROBES, scales)
    failed = iter(space.function([test for tests in found.values() for test in tests])(points))
    failing = {name: [t for t in tests if next(failed).any()] for name, tests in found.items()}
    return {name: reduce(pt.or_, tests) for name, tests in failing.items() if tests}


def _reach(space: Space) -> Any:
    """An untransformed variable may start far from zero, which is where most bounds are."""
    reach = np.ones(space.layout.size)
    for rv in space.model.free_RVs:
        if space.model.rvs_to_transforms[rv] is None:
            part = space.layout.slices[rv.name]
            reach[part] += np.abs(space.start[0, part])
    return reach


def _failures(condition: Any) -> Iterator[Any]:
    if condition.owner is None:
        return
    op, inputs = condition.owner.op, condition.owner.inputs
    names = kinds(getattr(op, "scalar_op", op)) | kinds(op)
    if names & _WRAPPERS:
        for part in inputs:
            yield from _failures(part)
    elif names & {"GT", "GE", "LT", "LE"}:
        small, large = inputs if names & {"LT", "LE"} else inputs[::-1]
        yield pt.any(small - large > _SLACK * (1 + abs(large)))
