"""Whether a distribution's forward sampler draws from its own density.

If it does, a symmetric Metropolis move is accepted as often as its reverse (detailed balance). Our
moves are differences of other draws, as in differential evolution, so they suit any scale, need no
gradient and keep whole numbers whole.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors
from scipy.special import expit

from pmdecide.model.priors.distribution import Distribution
from pmdecide.model.priors.transforms import images_of, scattered
from pmdecide.model.space import Space
from pmdecide.model.variables import Values
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array
from pmdecide.streams import fixed_stream

# With the most, a scale that is a fifth too large is found.
FEWEST_DRAWS, MOST_DRAWS = 400, 8000
# Exceeded by chance once in 500 million statistics.
MAX_Z = 6.0
# Further out, a transformed value such as a probability has been rounded to a few digits.
_RESOLVED = 30.0

Sampler = Callable[[Values, int, np.random.Generator], Any]
"""From the values of the other variables and a count to that many draws."""


def follows_its_density(space: Space, name: str, sampler: Sampler) -> bool:
    """True unless the draws, at one setting of the variable's parents, show otherwise."""
    parts = Distribution(space.model, space.model[name]).parts
    # These are NumPy's and SciPy's own samplers.
    is_standard = all(type(node.op).__module__.startswith("pytensor.") for node in parts)
    return is_standard or not largest_imbalance(space, name, sampler) > MAX_Z


def largest_imbalance(space: Space, name: str, sampler: Sampler) -> float:
    """As a z-score, or NaN if there is no telling."""
    model, rng = space.model, fixed_stream()
    # At the start, many parameters are 0 or 1, where a rate passes for a scale.
    point = scattered(space, rng, 1, 0.3)
    count = int(np.clip(MEMORY_ELEMENTS // space.layout.size, FEWEST_DRAWS, MOST_DRAWS))
    values = space.layout.split(point) | space.constrain(point)
    try:
        term = space.log_terms[name]
        values[name] = sampler(values, 2 * count, rng)
    except (ValueError, NotImplementedError):
        # There is no density to disagree with, or these parents are invalid.
        return np.nan
    if space.inputs[name] not in ancestors([term]):
        return np.inf
    part, function = space.layout.slices[name], space.function([term.sum()])
    reach = _reach(model.rvs_to_transforms[model[name]])

    def log_density(own: Array) -> Array:
        points = np.repeat(point, len(own), axis=0)
        points[:, part] = own
        return np.where((np.abs(own) < reach).all(axis=1), function(points)[0], np.nan)

    draws = np.broadcast_to(space.unconstrain(values), (2 * count, space.layout.size))[:, part]
    draws = draws[(np.abs(draws) < reach).all(axis=1)]
    if len(draws) < FEWEST_DRAWS:
        return np.nan
    return _imbalance(log_density, draws, name in space.discrete_names, rng)


def _reach(transform: Any) -> float:
    """The test keeps to a box. An angle's density goes on beyond the turn that is drawn."""
    images = set(images_of(transform))
    if "circle" in images:
        return np.pi
    return _RESOLVED if images & {"positive", "unit", "interval", "simplex"} else np.inf


def _imbalance(
    log_density: Callable[[Array], Array], draws: Array, is_discrete: bool, rng: np.random.Generator
) -> float:
    """The largest z-score of a net flow: uphill, along a coordinate, or away from its middle."""
    here, pool = np.array_split(draws, 2)
    first, second = pool[rng.integers(len(pool), size=(2, len(here)))]
    size = draws.shape[1]
    if is_discrete:
        # Two elements move, by opposite amounts in half of the moves, which keeps a total.
        rows, (one, other) = np.arange(len(here)), rng.integers(size, size=(2, len(here)))
        moves = np.zeros(here.shape)
        moves[rows, other] = (second - first)[rows, one] * rng.integers(2, size=len(here))
        moves[rows, one] = (first - second)[rows, one]
    else:
        moves = (first - second) / np.sqrt(size)
    there, middle = here + moves, np.median(pool, axis=0)
    with np.errstate(invalid="ignore"):
        rise = log_density(there) - log_density(here)
    outwards = np.sign(np.abs(there - middle) - np.abs(here - middle))
    signs = np.column_stack([np.sign(rise), np.sign(moves), outwards, np.sign(moves).sum(axis=1)])
    flows = np.nan_to_num(expit(rise)[:, None] * signs)
    # Adding 1 keeps a few rare moves from passing for a normal sample.
    return float(np.max(np.abs(flows.sum(axis=0)) / np.sqrt(1 + (flows**2).sum(axis=0))))
