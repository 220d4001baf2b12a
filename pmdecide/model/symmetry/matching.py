"""The order in which a point's components best match a reference, whatever their signs."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from pmdecide.model.symmetry.slots import Slots
from pmdecide.numerics.target import Array, Indices

_ROUNDS = 3


class Matching:
    """Any reference gives a right answer. One that splits a mode makes it slow to reach.

    Parameters
    ----------
    shown
        The slots to match.
    flips
        For each free sign, the coordinates that it changes.
    points
        The draws that the reference is fitted to, in any labellings.
    """

    def __init__(self, shown: Sequence[Slots], flips: Indices, points: Array) -> None:
        self._shown = shown
        widths = [slots.features(points[:1]).shape[2] for slots in shown]
        patterns = [
            flips[:, slots.table].reshape(-1, width)
            if flips[:, slots.table].any()
            else np.zeros((len(flips) * slots.count, width))
            for slots, width in zip(shown, widths, strict=True)
        ]
        # Values that change sign together in every component form a class.
        kinds, classes = np.unique(np.hstack(patterns), axis=1, return_inverse=True)
        self._members = np.eye(kinds.shape[1])[classes.ravel()][:, kinds.any(axis=0)]
        features, owners = self._features(points), np.repeat(np.arange(len(shown)), widths)
        # Sorting by a noisy slot makes it look sharp, so each slot has a turn at leading.
        leads = [np.ones(len(owners)), *(owners == i for i in range(len(shown)) if len(shown) > 1)]
        fits = [self._fitted(features, lead) for lead in leads]
        self._centre, self._precision = max(fits, key=lambda fit: np.log(fit[1]).sum())

    def orders(self, points: Array) -> Indices:
        return self._orders(self._features(points), self._centre, self._precision)

    def _features(self, points: Array) -> Array:
        with np.errstate(all="ignore"):
            features = np.dstack([slots.features(points) for slots in self._shown])
        return np.nan_to_num(features).clip(-1e30, 1e30)

    def _fitted(self, features: Array, lead: Array) -> tuple[Array, Array]:
        unsigned = np.where(self._members.any(axis=1), np.abs(features), features)
        centre = features[0]
        precision = np.broadcast_to(lead / (unsigned.var(axis=(0, 1)) + 1e-100), centre.shape)
        for _ in range(_ROUNDS):
            orders = self._orders(features, centre, precision)
            aligned = np.take_along_axis(features, orders[..., None], axis=1)
            is_opposed = (aligned * centre * (precision + 1e-100)) @ self._members < 0
            aligned *= 1 - 2 * (is_opposed @ self._members.T)
            centre, precision = aligned.mean(axis=0), 1 / (aligned.var(axis=0) + 1e-100)
        return centre, precision

    def _orders(self, features: Array, centres: Array, precisions: Array) -> Indices:
        cost = np.empty((len(features), len(centres), len(centres)))
        for k, (centre, precision) in enumerate(zip(centres, precisions, strict=True)):
            agreement = features @ (self._members * (centre * precision)[:, None])
            saved_by_flips = -4 * agreement.clip(max=0).sum(axis=2)
            cost[:, k] = (features - centre) ** 2 @ precision - saved_by_flips
        orders = cost.argmin(axis=2)
        clashes = (np.sort(orders, axis=1) != np.arange(len(centres))).any(axis=1)
        for i in np.flatnonzero(clashes):
            orders[i] = linear_sum_assignment(cost[i])[1]
        return orders
