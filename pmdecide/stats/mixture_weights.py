"""The maximum-likelihood weights of fixed components, by sequential quadratic programming.

This is mix-SQP (Kim, Carbonetto, Stephens and Anitescu 2020). Each quadratic programme is solved
as non-negative least squares, on the components that have weight or would gain from some.
"""

from collections.abc import Sequence

import numpy as np
from scipy import linalg, optimize

from pmdecide.batches import CACHE_ELEMENTS, batches_of
from pmdecide.errors import ConvergenceError
from pmdecide.target import Array

# Cheap steps that raise any density which the start has left too low for Newton's method.
EM_STEPS = 3
# Far more than Newton's method takes, so reaching it is a refusal.
MAX_ITERATIONS = 300
# The search ends when Newton's step promises less than this, in the log likelihood.
CONVERGED = 1e-5
# Neighbouring components are nearly collinear. This ridge pulls towards the current weights.
RIDGE = 1e-11
# Newton's method only doubles a density that has collapsed, so no step takes more of one than this.
GREATEST_FALL = 0.9
# Armijo's rule: a step must give this share of the gain that its slope promises.
SUFFICIENT_GAIN = 0.01
# With more components than this, a block that fitted the cache would be too short for BLAS.
WIDEST_BLOCK = 64


def mixture_weights(
    likelihoods: Sequence[Array], counts: Array, start: Array, pseudo_count: float = 0.0
) -> tuple[Array, float]:
    """The weights, and the log likelihood there with its penalty.

    Parameters
    ----------
    likelihoods
        For each component, its likelihood at each distinct observation.
    counts
        How often each observation occurs.
    start
        Weights under which every observation is possible.
    pseudo_count
        Adds this times the log of the first weight, as a Dirichlet prior does.
    """
    total = counts.sum() + pseudo_count

    def slopes(weights: Array, density: Array) -> Array:
        """Of the mean log likelihood. At the maximum each is 1, or below 1 with no weight."""
        shares = counts / density
        found = np.array([row @ shares for row in likelihoods])
        found[0] += pseudo_count and pseudo_count / weights[0]
        return found / total

    def value_of(weights: Array, density: Array) -> float:
        """With their sum of 1 as a Lagrangian term, whose multiplier is known."""
        penalty = pseudo_count and pseudo_count * np.log(weights[0])
        return float(counts @ np.log(density) + penalty - total * (weights.sum() - 1))

    weights = start / start.sum()
    weights[0] = max(weights[0], pseudo_count / total)
    density = mixed(likelihoods, weights)
    for _ in range(EM_STEPS):
        weights = weights * slopes(weights, density)
        density = mixed(likelihoods, weights)
    value = value_of(weights, density)
    for _ in range(MAX_ITERATIONS):
        rise = slopes(weights, density) - 1
        used = np.flatnonzero((weights > 0) | (rise > 0))
        curvature = _curvature(
            [likelihoods[k] for k in used.tolist()], np.sqrt(counts / total) / density
        )
        curvature[0, 0] += pseudo_count and pseudo_count / total / weights[0] ** 2
        move = -weights
        move[used] += _quadratic_maximum(curvature, rise[used], weights[used])
        promise, change = total * rise @ move, mixed(likelihoods, move)
        fall = max(-(change / density).min(), pseudo_count and -move[0] / weights[0])
        step = GREATEST_FALL / max(fall, GREATEST_FALL)
        while True:
            tried = weights + step * move, density + step * change
            reached = value_of(*tried)
            if step * promise < CONVERGED or reached >= value + SUFFICIENT_GAIN * step * promise:
                break
            step /= 2
        (weights, density), value = tried, reached
        if promise < CONVERGED:
            return weights / weights.sum(), value
    raise ConvergenceError(
        f"The weights of {len(weights):,} components did not settle in {MAX_ITERATIONS} steps. "
        "Try a family with fewer components."
    )


def mixed(likelihoods: Sequence[Array], weights: Array) -> Array:
    """The weighted sum of the components."""
    total = np.zeros(len(likelihoods[0]))
    for k in np.flatnonzero(weights).tolist():
        total = linalg.blas.daxpy(likelihoods[k], total, a=weights[k])
    return total


def _curvature(rows: Sequence[Array], scale: Array) -> Array:
    """The Gram matrix of the scaled rows, a block of observations at a time."""
    total = np.zeros((len(rows), len(rows)))
    for part in batches_of(len(scale), min(len(rows), WIDEST_BLOCK), CACHE_ELEMENTS):
        block = np.array([row[part] for row in rows])
        block *= scale[part]
        total += block @ block.T
    return total


def _quadratic_maximum(curvature: Array, rise: Array, weights: Array) -> Array:
    """The non-negative maximum of the quadratic with this slope and curvature at `weights`."""
    # A component that explains nothing has no curvature, and its slope takes its weight away.
    scale = np.sqrt(curvature.diagonal()).clip(min=RIDGE**0.25)
    root = linalg.cholesky(curvature / np.outer(scale, scale) + RIDGE * np.eye(len(scale)))
    aim = root @ (scale * weights) + linalg.solve_triangular(root, rise / scale, trans="T")
    return optimize.nnls(root, aim, maxiter=30 * len(scale))[0] / scale
