"""A target with all labellings of its components added up over one of them."""

from collections.abc import Iterator, Sequence
from itertools import combinations, permutations
from math import lgamma

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp, softmax

from pmdecide.errors import ModelError
from pmdecide.model.symmetry.search import Symmetry, swapping, telling
from pmdecide.model.symmetry.slots import pulled_back, relabelled
from pmdecide.numerics.batches import MEMORY_ELEMENTS
from pmdecide.numerics.target import Array, Indices, Target

MAX_UNEQUAL_COMPONENTS = 7
_FITTED_DRAWS = 200
_NEGLIGIBLE = 1e-4
# Draws of one labelling stand for the sum over all, if their ratio varies less than this.
_MOST_TILT = 0.05


class Cell:
    """The points whose components best match a reference as they are ordered.

    Each point has exactly one labelling in the cell, whatever the reference is.
    """

    def __init__(self, symmetry: Symmetry, points: Array) -> None:
        self._slots = telling(symmetry.group)
        features = self._features(points)
        self._centre, self._scale = features[0], features.std(axis=(0, 1))[None] + 1e-100
        for _ in range(4):
            aligned = np.take_along_axis(features, self.orders(points)[..., None], axis=1)
            self._centre, self._scale = aligned.mean(axis=0), aligned.std(axis=0) + 1e-100

    def _features(self, points: Array) -> Array:
        return np.dstack([slots.features(points) for slots in self._slots])

    def orders(self, points: Array) -> Indices:
        """For each point, the order that brings it into the cell."""
        features = np.nan_to_num(self._features(points)).clip(-1e30, 1e30)
        pairs = zip(*np.broadcast_arrays(self._centre, self._scale), strict=True)
        cost = np.stack([(((features - c) / s) ** 2).sum(axis=2) for c, s in pairs], axis=1)
        orders = cost.argmin(axis=2)
        clashes = (np.sort(orders, axis=1) != np.arange(orders.shape[1])).any(axis=1)
        for i in np.flatnonzero(clashes):
            orders[i] = linear_sum_assignment(cost[i])[1]
        return orders


class Folded:
    """The sum of `whole` over labellings, inside one cell. Its integral is that of `whole`.

    Parameters
    ----------
    prior
        The priors of the variables that move, if they differ between labellings.
    points
        Posterior draws, in any labellings.
    """

    def __init__(
        self, whole: Target, symmetry: Symmetry, prior: Target | None, points: Array
    ) -> None:
        self._whole, self.symmetry, self._prior = whole, symmetry, prior
        points = points[:: -(-len(points) // _FITTED_DRAWS)]
        self._cell, self._identity = Cell(symmetry, points), np.arange(symmetry.count)
        self._orders = self._identity[None]
        if prior is not None:
            self._orders = self._weighty(self.fold(points))

    @property
    def blocks(self) -> Indices:
        return self._whole.blocks

    @property
    def names(self) -> Sequence[str]:
        return self._whole.names

    @property
    def is_needed(self) -> bool:
        """False if the prior rules out all labellings but the one that was sampled."""
        return self._prior is None or len(self._orders) > 1

    @property
    def note(self) -> str:
        group, names = self.symmetry.group, ", ".join(map(repr, self.symmetry.names))
        if all(slots.is_sign for slots in group):
            return f"The data can't tell the sign of {names}, so both signs are added up."
        count = self.symmetry.count
        return f"The {count} components of {names} can change places, so all {count}! ways count."

    def fold(self, points: Array) -> Array:
        """Relabel each draw so that it is in the cell. They may have any leading axes."""
        flat = points.reshape(-1, points.shape[-1])
        return relabelled(self.symmetry.group, flat, self._cell.orders(flat)).reshape(points.shape)

    def unfold(self, points: Array, rng: np.random.Generator) -> Array:
        """Posterior draws, in all labellings, from draws of this target."""
        flat = points.reshape(-1, points.shape[-1])
        if self._prior is None:
            chosen = rng.permuted(np.tile(self._identity, (len(flat), 1)), axis=1)
        else:
            log_odds = self._log_priors(flat, self._orders)
            chosen = self._orders[(log_odds + rng.gumbel(size=log_odds.shape)).argmax(axis=0)]
        return relabelled(self.symmetry.group, flat, chosen).reshape(points.shape)

    def doubt(self, draws: Array) -> str:
        """Why these draws, once folded, are not draws of this target, or "" if they are."""
        if self._prior is None:
            return ""
        flat = draws.reshape(-1, draws.shape[-1])
        flat = flat[:: -(-len(flat) // _FITTED_DRAWS)]
        tilt = logsumexp(self._log_priors(self.fold(flat), self._orders), axis=0)
        if np.std(tilt - self._prior.log_density(flat)) < _MOST_TILT:
            return ""
        return f"the labellings of {self.symmetry.names[0]!r} are modes of unequal shape"

    def log_density(self, points: Array) -> Array:
        value = self._whole.log_density(points) + self._log_window(points)
        if self._prior is None:
            return value + lgamma(self.symmetry.count + 1)
        return self._with_others(value, self._log_priors(points, self._orders))

    def value_and_gradient(self, points: Array) -> tuple[Array, Array]:
        value, gradient = self._whole.value_and_gradient(points)
        value = value + self._log_window(points)
        if self._prior is None:
            return value + lgamma(self.symmetry.count + 1), gradient
        gradient, log_priors = gradient.copy(), np.empty((len(self._orders), len(points)))
        for rows, images, orders in self._images(points, self._orders):
            level, slope = self._prior.value_and_gradient(images)
            log_priors[:, rows] = level.reshape(len(self._orders), -1)
            slope = pulled_back(self.symmetry.group, slope, orders)
            slope = slope.reshape(len(self._orders), -1, points.shape[1])
            with np.errstate(invalid="ignore"):
                shares = softmax(log_priors[:, rows], axis=0)
                gradient[rows] += np.einsum("gp,gpi->pi", shares, slope) - slope[0]
        return self._with_others(value, log_priors), gradient

    @staticmethod
    def _with_others(value: Array, log_priors: Array) -> Array:
        with np.errstate(invalid="ignore"):
            gain = logsumexp(log_priors, axis=0) - log_priors[0]
            return np.where(np.isfinite(value), value + gain, value)

    def _log_window(self, points: Array) -> Array:
        return np.where((self._cell.orders(points) == self._identity).all(axis=1), 0.0, -np.inf)

    def _images(self, points: Array, orders: Indices) -> Iterator[tuple[slice, Array, Indices]]:
        """Batches of points in each of the orders, with the order of each image."""
        step = max(1, MEMORY_ELEMENTS // (len(orders) * max(points.shape[1], orders.shape[1] ** 2)))
        for start in range(0, len(points), step):
            part = points[(rows := slice(start, start + step))]
            each = np.repeat(orders, len(part), axis=0)
            yield rows, relabelled(self.symmetry.group, np.tile(part, (len(orders), 1)), each), each

    def _log_priors(self, points: Array, orders: Indices) -> Array:
        """Shaped (orders, points)."""
        assert self._prior is not None
        parts = [self._prior.log_density(images) for _, images, _ in self._images(points, orders)]
        return np.hstack([part.reshape(len(orders), -1) for part in parts])

    def _weighty(self, points: Array) -> Indices:
        """The orders that are not negligible at these draws, with the present one first."""
        count = self.symmetry.count
        few = count <= MAX_UNEQUAL_COMPONENTS
        swaps = [self._identity, *(swapping(count, *p) for p in combinations(range(count), 2))]
        orders = np.array([*permutations(range(count))] if few else swaps)
        shares = softmax(self._log_priors(points, orders), axis=0).mean(axis=1)
        ranked = np.argsort(shares)
        kept = np.union1d(0, ranked[np.cumsum(shares[ranked]) > _NEGLIGIBLE])
        if not few and len(kept) > 1:
            raise ModelError(
                f"The {count} components of {', '.join(map(repr, self.symmetry.names))} can change "
                f"places, but their priors differ, so the posterior has up to {count}! unequal "
                "modes, of which chains see few. Give every component the same prior, or order "
                "them with transform=pm.distributions.transforms.ordered, and sample again."
            )
        return orders[kept]
