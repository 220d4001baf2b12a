"""Whether a prior that the user wrote has finite mass.

An estimate of the mass can't tell: it is finite and confident for an improper prior too. So the
density is followed far out along rays, where a proper one must fall faster than 1 / distance.
"""

from typing import Any

import numpy as np

from pmdecide.model.audit.transforms import scattered
from pmdecide.model.density import AnyDensity
from pmdecide.model.space import Space
from pmdecide.streams import fixed_stream

# Each ray costs a batch of evaluations, so only this many run along single coordinates.
_AXES = 32
# In nats: how far density times distance must have fallen from its peak by the end of a ray.
_LEAST_FALL = 3.0
# Transformed coordinates overflow long before untransformed ones run out of digits.
_DOUBLINGS = {False: 24, True: 8}


def unbounded(space: Space, terms: list[Any], names: list[str]) -> set[str]:
    """Those of the named variables along which the sum of `terms` has infinite mass."""
    rng, density = fixed_stream(), AnyDensity(space, terms=terms)
    columns = np.flatnonzero(np.isin(space.layout.blocks, [density.names.index(n) for n in names]))
    count = 2 * len(columns) + 256
    points = scattered(space, rng, count, np.resize([0.1, 1.0, 3.0, 30.0], count)[:, None])
    value, gradient = density.value_and_gradient(points)
    usable = np.isfinite(value) & np.isfinite(gradient).all(axis=1)
    if not usable.any():
        return set()
    transforms = space.model.rvs_to_transforms
    transformed = np.array(
        [transforms[space.model[space.layout.name_of(int(c))]] is not None for c in columns]
    )
    found = set()
    for direction in _directions(gradient[usable][:, columns], space.layout.blocks[columns], rng):
        moving = np.abs(direction) > 1e-6
        distances = 2.0 ** np.arange(-4, 1 + _DOUBLINGS[bool(transformed[moving].any())])
        ray = np.tile(points[usable][0], (len(distances), 1))
        ray[:, columns] += distances[:, None] * direction
        height = density.log_density(ray) + np.log(distances)
        height = height[height < np.inf]
        if len(height) and height[-1] > height.max() - _LEAST_FALL:
            found |= {space.layout.name_of(column) for column in columns[moving]}
    return found


def _directions(gradients: Any, blocks: Any, rng: np.random.Generator) -> Any:
    """Axes, whole variables, and the directions in which the density changes least."""
    size = len(blocks)
    axes = np.equal.outer(rng.permutation(size)[:_AXES], np.arange(size))
    variables = np.equal.outer(np.unique(blocks), blocks)
    unit = gradients / np.maximum(np.abs(gradients).max(axis=1, keepdims=True), 1e-300)
    flattest = np.linalg.svd(np.vstack([unit, np.zeros((size, size))]), full_matrices=False)[2][-3:]
    directions = np.vstack([axes, variables, np.ones(size), flattest])
    return np.vstack([directions, -directions])
