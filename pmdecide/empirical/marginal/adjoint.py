"""The gradient in the hyperparameters of what depends on a mode and on the curvature there.

It takes the place of two new fits for each hyperparameter. The third derivatives that it needs are
second differences of gradients, along as many directions as reveal the Hessian.
"""

from collections.abc import Callable

import numpy as np

from pmdecide.empirical.marginal.apart import Apart
from pmdecide.empirical.marginal.gaussian import Gaussian
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.numerics.target import Array

# In standard deviations.
STEP = 0.02


def laplace_gradient(joint: Joint, hyper: Array, gaussian: Gaussian) -> Array:
    """Of the log density at the mode, plus the log volume there."""
    probes = gaussian.groups.probes
    weights, still = np.full(probes.shape[1], 0.5), np.zeros(len(probes))
    return _through_fit(joint, hyper, gaussian, probes, weights, still, at_mode=1.0)


def moved_gradient(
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
    groups, points = gaussian.groups, gaussian.points(normals)
    gradients = joint.value_and_gradient(hyper, points)[1].T
    gradients = gradients * (apart.by_value(weights) if apart else weights)
    pulled, width = gaussian.pulled(gradients), groups.members.shape[1]
    # How the result changes with each row of the precision's Cholesky factor.
    within = groups.gather(pulled) @ groups.gather(normals.T).swapaxes(1, 2) + np.eye(width)
    border = pulled @ normals[:, groups.border]
    border[groups.border] = _upper_half(border[groups.border] + np.eye(len(groups.border)))
    rows = np.hstack([groups.scatter(_upper_half(within)), border])
    probes = np.hstack([groups.probes + rows, groups.probes - rows])
    signs = np.repeat([0.25, -0.25], groups.colours)
    indirect = _through_fit(joint, hyper, gaussian, probes, signs, gradients.sum(axis=1))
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


def _upper_half(matrices: Array) -> Array:
    return np.triu(matrices) * (1 - np.eye(matrices.shape[-1]) / 2)


def _through_fit(
    joint: Joint,
    hyper: Array,
    gaussian: Gaussian,
    probes: Array,
    weights: Array,
    by_mode: Array,
    at_mode: float = 0.0,
) -> Array:
    """The gradient of a weighted sum of second derivatives along `probes`, of `by_mode @ mode`,
    and of `at_mode` times the log density at the mode. The probes are columns of normals."""
    moves = STEP * gaussian.spread(probes).T
    points = gaussian.mean + np.vstack([moves, -moves, np.zeros(len(probes))])
    weights = np.r_[weights, weights, -2 * weights.sum()] / STEP**2
    pulled = gaussian.pulled(
        (by_mode + weights @ joint.value_and_gradient(hyper, points)[1])[:, None]
    )
    # The mode moves by the covariance times the mixed second derivatives.
    length = np.linalg.norm(pulled) + 1e-100
    shift = STEP * gaussian.spread(pulled / length).T
    points = np.vstack([points, gaussian.mean + shift, gaussian.mean - shift])
    weights = np.r_[weights[:-1], weights[-1] + at_mode, np.array([1, -1]) * length / (2 * STEP)]
    return weights @ joint.slopes(hyper, points)
