"""The height of a maximum that was found by Monte Carlo, or that has other labellings."""

from dataclasses import replace

import numpy as np

from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.marginal.joint import Joint
from pmdecide.empirical.marginal.methods import MAX_WIDTH
from pmdecide.empirical.marginal.solution import Solution
from pmdecide.errors import ModelError
from pmdecide.inference.integral import log_integral
from pmdecide.inference.laplace import Given
from pmdecide.inference.pinned import Pinned
from pmdecide.model.fitted import fitted
from pmdecide.numerics.target import Array


def with_log_value(
    hyperparameters: Hyperparameters,
    joint: Joint,
    found: Solution,
    rng: np.random.Generator,
    target: float,
) -> Solution:
    """By the bridge, unless the integral is exact and has no other labellings to miss."""
    chains, length, size = found.draws.shape
    if found.method != "sampled" and not (found.method == "quadrature" and 1 < size <= MAX_WIDTH):
        return found
    latent, free = found.draws.reshape(-1, size), hyperparameters.conditioned.free
    _check_proper(hyperparameters, found.peak.hyper, latent)
    points = hyperparameters.points(found.peak.hyper, latent)
    fit = fitted(hyperparameters.audited, points.reshape(chains, length, -1))
    if found.method != "sampled" and not fit.folds:
        return found
    whole = Pinned(fit.target, points[0], free) if fit.folds else Given(joint, found.peak.hyper)
    draws = fit.points[..., free] if fit.folds else found.draws
    integral = log_integral(whole, draws, rng=rng, target_mcse=target, doubt=fit.doubt)
    hyperparameters.notes += fit.notes
    log_value = integral.log_value
    if fit.folds:
        # The audited density lacks any mass that `joint` divides out.
        log_value += joint.log_density(found.peak.hyper, latent[:1])[0]
        log_value -= hyperparameters.joint.log_density(found.peak.hyper, latent[:1])[0]
    return replace(found, log_value=float(log_value), value_error=integral.mcse)


def _check_proper(hyperparameters: Hyperparameters, hyper: Array, latent: Array) -> None:
    """Under a flat prior, a direction in which the density never changes has no finite integral."""
    joint, improper = hyperparameters.joint, hyperparameters.audited.findings.improper
    columns = np.isin(np.array(joint.names)[joint.blocks], improper)
    if not 0 < (count := columns.sum()) < len(latent) // 4:
        return
    gradients = joint.value_and_gradient(hyper, latent[:: len(latent) // (count + 30)])[1][
        :, columns
    ]
    gradients = np.nan_to_num(gradients / (np.linalg.norm(gradients, axis=0) + 1e-300))
    if np.linalg.matrix_rank(gradients, tol=1e-9) < count:
        raise ModelError(
            f"The prior of {', '.join(map(repr, improper))} is improper, and the data do not "
            "identify all of it, so it can't be integrated out. Give it a proper prior."
        )
