"""Distributions whose log density in PyMC lacks its constant, or has the wrong one."""

from functools import cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors
from scipy.sparse.csgraph import connected_components

from pmdecide.errors import ModelError
from pmdecide.model.audit.distribution import Distribution, kinds
from pmdecide.model.graph.function import evaluate

_FAULTY = {"CARRV", "ICARRV", "LKJCorrRV", "_LKJCholeskyCovRV"}


def log_excess(distribution: Distribution, integrated: set[Any]) -> Any:
    """The log of what each of its log density terms integrates to, or None if that is 0.

    It is an expression of the model's variables, but of none of the `integrated` ones.
    """
    if not distribution.has(_FAULTY):
        return None
    node = distribution.node
    if not (found := kinds(node.op) & _FAULTY):
        if not distribution.has({"CARRV", "ICARRV"}) and not _has_inverted_constant("LKJCorrRV"):
            return None
        raise ModelError(
            f"{distribution.name!r} nests a CAR, ICAR or LKJ distribution, or imputes part of one, "
            "and PyMC's constant for it is wrong. Make that distribution a variable of its own."
        )
    (kind,) = found
    if kind == "CARRV":
        return _car(distribution)
    if kind == "ICARRV":
        return _icar(distribution, integrated)
    if not _has_inverted_constant(kind):
        return None
    n, eta = node.inputs[-2:] if kind == "LKJCorrRV" else node.inputs[-3:-1]
    return 2 * _lkj_log_volume(int(evaluate([n])[0].item()), eta)


def lacks_jacobian(distribution: Distribution) -> bool:
    """PyMC 6.3 scores the Cholesky factor of an LKJCorr as if it were the correlation matrix."""
    node = distribution.node
    is_factor = "LKJCorrRV" in kinds(node.op) and node.op.ndim_supp == 2
    if not (is_factor and _has_inverted_constant("LKJCorrRV")):
        return False
    return bool(evaluate([node.inputs[-2]])[0].item() > 2)


def _lkj_log_volume(n: int, eta: Any) -> Any:
    """The integral of det(R)^(eta - 1) (Lewandowski, Kurowicka and Joe 2009)."""
    k, eta = np.arange(1, n), eta.astype("float64").squeeze()
    parts = k / 2 * np.log(np.pi) + pt.gammaln(eta + (n - 1 - k) / 2)
    return parts.sum() - (n - 1) * pt.gammaln(eta + (n - 1) / 2)


@cache
def _has_inverted_constant(kind: str) -> bool:
    """A uniform correlation has density 1/2. Some releases multiply by the volume and give 2."""
    with pm.Model(model=None) as scratch:
        if kind == "LKJCorrRV":
            pm.LKJCorr("x", n=2, eta=1)
        else:
            unit = pm.Uniform.dist(0.5, 1.5, shape=2)
            pm.LKJCholeskyCov("x", n=2, eta=1, sd_dist=unit, compute_corr=False)
    (rv,) = scratch.free_RVs
    uncorrelated = np.eye(2) if rv.ndim == 2 else [0.0] if kind == "LKJCorrRV" else [1.0, 0, 1]
    (log_density,) = evaluate([pm.logp(rv, np.asarray(uncorrelated), warn_rvs=False)])
    return bool(np.isclose(log_density, np.log(2)))


def _car(distribution: Distribution) -> Any:
    _, weights, alpha, tau, _ = distribution.node.op.dist_params(distribution.node)
    if not all(alpha.type.broadcastable + tau.type.broadcastable):
        raise ModelError(
            f"The CAR variable {distribution.name!r} has a vector alpha or tau, for which PyMC's "
            "log density is not that of a CAR. Write one CAR variable for each value."
        )
    degrees = weights.sum(axis=weights.ndim - 1).astype("float64")
    return (0.5 * pt.log(2 * np.pi / degrees)).sum()


def _icar(distribution: Distribution, integrated: set[Any]) -> Any:
    weights, sigma, _ = distribution.node.op.dist_params(distribution.node)
    name = distribution.name
    if integrated & set(ancestors([sigma])):
        raise ModelError(
            f"The ICAR variable {name!r} has a random sigma, and PyMC's log density lacks the term "
            "in log(sigma), so even the posterior is wrong. Use sigma * pm.ICAR(..., sigma=1)."
        )
    adjacency = np.squeeze(evaluate([weights])[0])
    if connected_components(adjacency, directed=False)[0] > 1:
        raise ModelError(
            f"The graph of the ICAR variable {name!r} is not connected, so its prior is improper. "
            "Write one ICAR variable for each connected part."
        )
    size = len(adjacency)
    laplacian = np.diag(adjacency.sum(axis=0)) - adjacency
    # By the matrix-tree theorem, the pseudo-determinant is `size` times any cofactor.
    log_cofactor = np.linalg.slogdet(laplacian[1:, 1:])[1]
    log_variance = pt.log(2 * np.pi * sigma.astype("float64").squeeze() ** 2)
    return (size - 1) / 2 * log_variance - log_cofactor / 2 - np.log(size)
