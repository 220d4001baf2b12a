"""A target that is the same in every orientation of its factors, integrated over all of them.

The factors are the K columns of a matrix X. Take an orthonormal M near the draws, and write M'X as
S R, with S positive definite and R orthogonal. Then dX is the product of (a + b) over the pairs of
eigenvalues of S, times dS dR and what is orthogonal to M. The integral over R is the volume of the
orthogonal group. The skew part of M'X is thereby freed, and gets a normal density of its own.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import multigammaln
from scipy.stats import ortho_group

from pmdecide.model.symmetry.components import PLAIN
from pmdecide.model.symmetry.label_switching import Permutations
from pmdecide.model.symmetry.probe import FITTED_DRAWS, Probe, thinned
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Indices, Target, work_of
from pmdecide.wording import listed


@dataclass(frozen=True)
class Rotations:
    """`columns` are the coordinates of X, shaped (rows, factors)."""

    names: list[str]
    columns: Indices
    exact = True

    @property
    def note(self) -> str:
        return (
            f"The {self.columns.shape[1]} factors of {listed(self.names)} can be rotated and "
            "reflected, so all orientations count."
        )

    def moved(self, points: Array, matrices: Array) -> Array:
        points = points.copy()
        points[:, self.columns] = points[:, self.columns] @ matrices
        return points

    def scattered(self, points: Array, rng: np.random.Generator) -> Array:
        """Each point in a random orientation."""
        count = self.columns.shape[1]
        return self.moved(points, _orthonormal(rng.normal(size=(len(points), count, count))))


def as_rotations(probe: Probe, symmetry: Permutations) -> Rotations | None:
    """The larger symmetry, if these components can be mixed as well as swapped."""
    if len(symmetry.telling) < len(symmetry.group) or not symmetry.exact:
        return None
    if any(slots.chart is not PLAIN for slots in symmetry.group):
        return None
    rotations = Rotations(symmetry.names, np.hstack([slots.table for slots in symmetry.group]).T)
    if len(rotations.columns) < symmetry.count:
        return None
    images = rotations.moved(
        probe.points, ortho_group.rvs(symmetry.count, random_state=fixed_stream())
    )
    change = probe.changes(images[None], [()])[0]
    return rotations if (np.abs(change) < probe.tolerance).all() else None


class Aligned:
    """`whole` in the one orientation that best matches a reference. The integral is the same."""

    def __init__(self, whole: Target, symmetry: Rotations, points: Array) -> None:
        self._whole, self.symmetry, self._columns = whole, symmetry, symmetry.columns
        self.blocks, self.names, self.work = whole.blocks, whole.names, work_of(whole)
        factors = thinned(points, FITTED_DRAWS)[:, self._columns]
        aligned = factors[:1]
        for _ in range(4):
            self._frame = _orthonormal(aligned.mean(axis=0))
            aligned = factors @ _orthonormal(factors.mT @ self._frame)
        count = factors.shape[2]
        self._pairs = np.triu_indices(count, 1)
        self._spread = float((self._frame.T @ aligned).std(axis=0).mean()) or 1.0
        log_volume = (
            count * np.log(2) + count**2 / 2 * np.log(np.pi) - multigammaln(count / 2, count)
        )
        # The 2 is the Jacobian from two mirrored entries to their symmetric and skew parts.
        each = np.log(2 * np.sqrt(2 * np.pi) * self._spread)
        self._log_constant = log_volume - len(self._pairs[0]) * each

    def fold(self, points: Array) -> Array:
        turns = _orthonormal(points[:, self._columns].mT @ self._frame)
        points = self.symmetry.moved(points, turns)
        noise = np.triu(fixed_stream().normal(0, self._spread, turns.shape), 1)
        points[:, self._columns] += self._frame @ (noise - noise.mT)
        return points

    def unfold(self, points: Array, rng: np.random.Generator, every: bool) -> Array:
        points = self._parts(points)[0]
        return self.symmetry.scattered(points, rng) if every else points

    def log_density(self, points: Array) -> Array:
        aligned, square, skew = self._parts(points)
        return self._whole.log_density(aligned) + self._gain(np.linalg.eigvalsh(square), skew)

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        aligned, square, skew = self._parts(points)
        value, gradient = self._whole.value_and_gradient(aligned)
        sizes, axes = np.linalg.eigh(square)
        with np.errstate(all="ignore"):
            pull = (1 / (sizes[:, None] + sizes[..., None])).sum(axis=2) - 0.5 / sizes
            gradient, inner = gradient.copy(), self._frame.T @ gradient[:, self._columns]
            more = (axes * pull[:, None]) @ axes.mT - skew / (2 * self._spread**2)
            gradient[:, self._columns] += self._frame @ (more - (inner - inner.mT) / 2)
        return value + self._gain(sizes, skew), gradient

    def _parts(self, points: Array) -> tuple[Array, Array, Array]:
        """The points without the skew part of M'X, with its symmetric part and that skew part."""
        inner = self._frame.T @ np.nan_to_num(points[:, self._columns]).clip(-1e100, 1e100)
        points, skew = points.copy(), (inner - inner.mT) / 2
        points[:, self._columns] -= self._frame @ skew
        return points, inner - skew, skew

    def _gain(self, sizes: Array, skew: Array) -> Array:
        first, second = self._pairs
        with np.errstate(all="ignore"):
            each = np.log(sizes[:, first] + sizes[:, second])
            each -= (skew[:, first, second] / self._spread) ** 2 / 2
        return np.where(sizes[:, 0] > 0, each.sum(axis=1) + self._log_constant, -np.inf)


def _orthonormal(matrices: Array) -> Array:
    """The nearest matrices with orthonormal columns."""
    left, _, right = np.linalg.svd(matrices, full_matrices=False)
    return left @ right
