"""Sections of the draws, and the error that the spread of their answers shows."""

from itertools import pairwise, product

import numpy as np
from scipy import special

from pmdecide.decisions.objective import Goal
from pmdecide.numerics.target import Array
from pmdecide.numerics.vector_search import FEW


def sections_of(goal: Goal, size: int) -> list[Goal]:
    """Consecutive parts of the chains, each long enough to have an optimum like the whole's."""
    (chains, draws), criterion = goal.sample.shape, goal.parts[0].criterion
    telling = chains * draws * (1 - criterion.level if criterion else 1)
    count = int(np.clip(telling // 20, min(4, chains * draws), 12 if size <= FEW else 8))
    groups = min(chains, count)
    pieces = min(draws, max(1, round(count / groups)))
    cuts = [np.arange(k + 1) * n // k for n, k in [(chains, groups), (draws, pieces)]]
    rows = product(*([slice(*pair) for pair in pairwise(c)] for c in cuts))
    weights = goal.sample.weights
    return [goal.section(*row) for row in rows if weights is None or weights[row].any()]


def section_error(deviations: Array) -> Array:
    """From the sections' deviations, widened so that 1.96 errors cover as Student's t does."""
    count = max(len(deviations), 2)
    student = -special.stdtrit(count - 1, 0.025) / 1.96
    return student * np.sqrt((deviations**2).sum(axis=0) / (count * (count - 1)))
