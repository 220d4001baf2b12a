"""A constraint that is only True or False has no slope by which to follow its edge."""

import numpy as np

from pmdecide.errors import ActionError
from pmdecide.numerics.vector_search import FEW, Search

TRIALS, FEWEST_ALLOWED = 400, 0.01


def refuse_blind_edges(search: Search) -> None:
    """Random moves follow such an edge in a few continuous dimensions, if it has an inside."""
    region, point = search.region, search.point
    steps = np.ones(region.size) if region.integer else 0.01 * search.width
    for constraint in region.constraints:
        if constraint.slack(point).dtype != bool:
            continue
        beside = region.clip(point + np.vstack([np.diag(steps), -np.diag(steps)]))
        if all(constraint.slack(each).all() for each in beside):
            continue
        if region.size <= (1 if region.integer else FEW):
            # Under heavy tails one component often leads, which reaches the inside from a corner.
            around = region.clip(point + steps * search.rng.standard_cauchy((TRIALS, region.size)))
            allowed = [constraint.slack(each) for each in around if (each != point).any()]
            if np.mean(allowed, axis=0).min() >= FEWEST_ALLOWED:
                continue
        raise ActionError(
            f"{constraint.name!r} binds and says only True or False, so the search can't follow "
            "its edge to the optimum. Return the room that is left: budget - a.sum() in place of "
            "a.sum() <= budget. For an equality, use total= or {'type': 'eq', 'fun': ...}."
        )
