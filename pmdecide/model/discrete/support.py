"""The range of whole numbers that each discrete element can take."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pmdecide.errors import ModelError
from pmdecide.model.graph.rewriting import BEFORE_GRADIENT, rewritten
from pmdecide.model.priors.distribution import Distribution, kinds
from pmdecide.model.space import Space


def _stated_bounds(distribution: Distribution) -> tuple[Any, Any]:
    """Anything not listed is taken for a count, which `check_lowest` then verifies."""
    node = distribution.node
    found = kinds(node.op)
    if "BernoulliRV" in found:
        return 0, 1
    if hasattr(distribution.rv.type, "dims"):
        return 0, np.inf
    if "CategoricalRV" in found:
        return 0, node.inputs[-1].shape[-1] - 1
    if found & {"DiscreteUniformRV", "TruncatedRV"}:
        return node.inputs[-2], node.inputs[-1]
    if found & {"BinomialRV", "BetaBinomialRV"}:
        return 0, node.inputs[2]
    if found & {"MultinomialRV", "DirichletMultinomialRV"}:
        return 0, node.inputs[2].max()
    return 0, np.inf


def bounds(space: Space, names: list[str]) -> tuple[Any, Any]:
    """The lowest and highest value of each element of these variables, over all their parents."""
    extremes = np.tile(space.start, (2, 1))
    movable = {x for name, x in space.inputs.items() if name not in space.discrete_names}
    lows, highs = [], []
    for name in names:
        part, shape = space.layout.slices[name], space.layout.shapes[name]
        stated = _stated_bounds(Distribution(space.model, space.model[name]))
        tensors = space.symbolic([pt.broadcast_to(pt.as_tensor(b), shape) for b in stated])
        low, high = (v.reshape(2, -1) for v in space.function(tensors)(extremes))
        low_moves, high_moves = (movable & set(ancestors([_unshaped(t)])) for t in tensors)
        low = np.where(np.isfinite(low) & (not low_moves), low, 0).min(axis=0)
        high = np.where(not high_moves, high, np.inf).max(axis=0)
        if np.isinf(high).any():
            movable.add(space.inputs[name])
        extremes[:, part] = low, np.where(np.isinf(high), low, high)
        lows.append(np.ceil(low))
        highs.append(np.floor(high))
    return np.concatenate(lows), np.concatenate(highs)


def _unshaped(bound: Any) -> Any:
    """Without what it reads only for its shape, such as the probabilities of a Categorical."""
    return rewritten([bound], BEFORE_GRADIENT)[0]


def check_lowest(space: Space, name: str, term: Any, lowest: Any) -> None:
    """Refuse a variable that has probability below what was taken for its lowest value."""
    points = np.tile(space.start, (12, 1))
    points[:, space.layout.slices[name]] = lowest - 2 ** np.arange(len(points))[:, None]
    if np.isfinite(space.function([term])(points)[0]).any():
        raise ModelError(
            f"The discrete variable {name!r} has no known lowest value, so it can't be summed out. "
            "Write it as a Categorical, a DiscreteUniform or a count, and shift that."
        )
