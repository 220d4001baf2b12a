"""The mass of a target that lies where a proposal's own draws would seldom or never find it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln, logsumexp

from pmdecide.inference.flow.stack import Proposal, log_normal
from pmdecide.numerics.target import Array, Indices, Target

PROBES = 1024
# The outskirts begin where the normalised target is this far above the proposal, on the log scale.
THIN = 2.5
# The scale of a probe along one axis, and the degrees of freedom of one in all directions.
FAR, FREEDOM = 3.0, 2.0


@dataclass(frozen=True)
class Outskirts:
    """Points there, each with the share of the target's mass that it stands for."""

    points: Array
    shares: Array

    @property
    def mass(self) -> float:
        return float(self.shares.sum())

    @classmethod
    def probed(
        cls,
        target: Target,
        proposal: Proposal,
        log_integral: float,
        watched: Indices,
        rng: np.random.Generator,
    ) -> "Outskirts":
        """By importance sampling, with heavy tails in place of the proposal's normal ones."""
        size, half = proposal.size, PROBES // 2
        chances = np.full(size, 0.5 / size)
        chances[watched] += 0.5 / len(watched)
        normals = rng.standard_normal((PROBES, size))
        axes = rng.choice(size, half, p=chances)
        normals[np.arange(half), axes] = FAR * rng.standard_cauchy(half)
        normals[half:] /= np.sqrt(rng.chisquare(FREEDOM, (half, 1)) / FREEDOM)
        log_plain = log_normal(normals.T)
        along = normals**2 / 2 - np.log((FAR + normals**2 / FAR) * np.sqrt(np.pi / 2))
        log_spread = np.logaddexp(
            logsumexp(along, axis=1, b=chances), _log_student(normals) - log_plain
        )
        points, log_q = proposal.from_normal(normals)
        log_ratio = target.log_density(points) - log_q - log_integral
        is_out = (log_ratio > THIN) & np.isfinite(log_ratio)
        return cls(points[is_out], np.exp(log_ratio - log_spread)[is_out] / half)


def _log_student(normals: Array) -> Array:
    size, squares = normals.shape[1], (normals**2).sum(axis=1)
    constant = gammaln((FREEDOM + size) / 2) - gammaln(FREEDOM / 2)
    constant -= size / 2 * np.log(FREEDOM * np.pi)
    return constant - (FREEDOM + size) / 2 * np.log1p(squares / FREEDOM)
