"""The gradient in the hyperparameters of what depends on a mode and on the curvature there.

It takes the place of two new fits for each hyperparameter. The third derivatives that it needs are
second differences of gradients, along as many directions as reveal the Hessian.
"""

from collections.abc import Callable

import numpy as np

from pmdecide.empirical.marginal.apart import Apart
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.inference.block_arrow import Gaussian
from pmdecide.inference.laplace import Laplace
from pmdecide.numerics.target import Array


def moved_gradient(
    solver: Laplace,
    joint: Joint,
    hyper: Array,
    gaussian: Gaussian,
    normals: Array,
    weights: Array,
    apart: Apart | None,
) -> Array:
    """Of a weighted mean of the log density at points that follow the fit, plus the log volume.

    `normals` is shaped (points, size), and `weights` has one row, or one for each group `apart`.
    """
    points = gaussian.points(normals)
    gradients = joint.value_and_gradient(hyper, points)[1].T
    gradients = gradients * (apart.by_value(weights) if apart else weights)
    indirect = solver.pull_back(hyper, gaussian, normals, gradients.T)
    if apart:
        return apart.slope(hyper, points, weights) + indirect
    return weights[0] @ joint.slopes(hyper, points) + indirect


def moved_scores(
    joint: Joint, hyper: Array, fit: Callable[[Array], Gaussian], normals: Array, moves: Array
) -> Array:
    """To first order, how much each of those points gains along each move.

    Any velocity of the points leaves the mean gain as it is, so a one-sided difference will do.
    """
    here = fit(hyper)
    points = here.points(normals)
    gradients = joint.value_and_gradient(hyper, points)[1]
    gains = joint.slopes(hyper, points) @ moves.T
    for k, there in enumerate(fit(hyper + move) for move in moves):
        gains[:, k] += np.einsum("ij,ij->i", gradients, there.points(normals) - points)
        gains[:, k] += (there.diagonal / here.diagonal - 1).sum()
    return gains
