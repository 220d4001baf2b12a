"""From an optimum in the optimiser's coordinates to estimates, standard errors and intervals.

Standard errors are by the delta method from the observed information, and intervals are Wald's
where there is no profile. On a boundary, the optimum is only far out, and its limit is taken here.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pmdecide.empirical.ascent import Optimum
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.likelihood import Evaluation
from pmdecide.target import Array, Mask

# Along a boundary's direction, exp and its kin have reached their limits in floating point here.
INFINITY = 2000.0
# A coordinate within this many standard errors of zero can't be told from it.
AS_GOOD_AS_ZERO = 0.01


class Estimates:
    """The elements' values at an optimum, with those on a boundary taken to their limits.

    Attributes
    ----------
    near
        The values at the optimum's own point, which is just short of any boundary.
    is_shown
        Whether an element is worth a row: constants and derived repeats are not.
    coordinate_of
        For each element that one coordinate alone settles, that coordinate.
    """

    def __init__(self, hyperparameters: Hyperparameters, optimum: Optimum) -> None:
        self.hyperparameters, self.optimum = hyperparameters, optimum
        self._elements = hyperparameters.elements
        self._steps = optimum.units(hyperparameters.joint.logarithmic)
        self.near = self._elements(optimum.hyper[None])[0]
        self._jacobian = self._jacobian_at(optimum.hyper)
        self.value, self.at_boundary = self._limits()
        is_undefined = self._collapse_lengths()
        inside = optimum.hyper - 3 * self._outward + 0.01 * self._steps
        reads = np.abs(self._jacobian_at(inside)) > 1e-11 * np.abs(self.near)[:, None]
        self.is_shown = self.at_boundary & self._is_named | reads.any(axis=1) & (
            self._is_named | ~self._is_repeat
        )
        self.is_shown &= ~is_undefined
        self.coordinate_of = {
            int(e): int(reads[e].argmax()) for e in np.flatnonzero(reads.sum(axis=1) == 1)
        }

    @property
    def _is_named(self) -> Mask:
        layout = self.hyperparameters.layout
        return np.isin(np.array(list(layout.shapes))[layout.blocks], self.hyperparameters.names)

    @property
    def _is_repeat(self) -> Mask:
        """As half of a correlation matrix is."""
        rows = np.column_stack([self.hyperparameters.layout.blocks, self.near])
        return (
            pd.DataFrame(np.hstack([rows, self._jacobian]))
            .astype("float32")
            .duplicated()
            .to_numpy()
        )

    @property
    def _outward(self) -> Array:
        return sum(self.optimum.limits.values(), np.zeros(len(self.optimum.hyper)))

    def _jacobian_at(self, hyper: Array) -> Array:
        """Shaped (elements, coordinates), for a move of `_steps` in each."""
        moves = 1e-3 * np.diag(self._steps)
        with np.errstate(invalid="ignore"):
            return (self._elements(hyper + moves) - self._elements(hyper - moves)).T / 2e-3

    def _limits(self) -> tuple[Array, Mask]:
        """An element is on the boundary if it runs away there, or stops responding."""
        if not self.optimum.limits:
            return self.near, np.zeros(len(self.near), bool)
        hyper, outward = self.optimum.hyper, self._outward
        far, further, limit = self._elements(hyper + np.outer([10, 20, INFINITY], outward))
        response = np.linalg.norm(self._jacobian, axis=1)
        stops = np.linalg.norm(self._jacobian_at(hyper + 10 * outward), axis=1) < 0.1 * response
        runs = ~stops & (np.abs(further - far) > 0.5 * response) & (response > 1e-9 * np.abs(far))
        value = np.where(
            stops, limit, np.where(runs, np.copysign(np.inf, further - far), self.near)
        )
        layout = self.hyperparameters.layout
        for near, exact in zip(
            layout.split(self.near[None]).values(), layout.split(value[None]).values(), strict=True
        ):
            if near.ndim > 1 and (near > 0).all() and np.allclose(near.sum(axis=-1), 1, rtol=1e-9):
                exact /= exact.sum(axis=-1, keepdims=True)
        return value, stops | runs

    def _collapse_lengths(self) -> Mask:
        """Make a length zero if all of its parts are, and return what is then 0 / 0.

        An sd is the length of a row of a Cholesky factor, of which only one part has a boundary.
        """
        hyper, steps = self.optimum.hyper, self._steps
        is_zero = ~self.hyperparameters.joint.logarithmic & (
            np.abs(hyper) < AS_GOOD_AS_ZERO * steps
        )
        corner = np.where(is_zero, 0.0, hyper) + INFINITY * self._outward
        with np.errstate(all="ignore"):
            below, at, above = self._elements(corner + np.outer([-1, 0, 1], is_zero * steps))
        collapses = ~self._is_named & (at == 0) & (below > 0) & (above > 0)
        if not (self.optimum.limits and collapses.any()):
            return np.zeros(len(at), bool)
        self.value = np.where(at == 0, 0.0, self.value)
        self.at_boundary |= collapses
        return ~self._is_named & np.isnan(at)

    def table(
        self, errors: Array, intervals: Mapping[int, tuple[float, float]], level: float
    ) -> pd.DataFrame:
        """A row for each element. Without a profile, its interval is the image of Wald's."""
        slopes = self._jacobian / self._steps
        along = slopes @ self.optimum.basis
        standard_error = np.linalg.norm(along, axis=1)
        moves = (
            ndtri((1 + level) / 2)
            * (along / (standard_error[:, None] + 1e-300))
            @ self.optimum.basis.T
        )
        wald = np.sort(
            [np.diag(self._elements(self.optimum.hyper + side * moves)) for side in (-1, 1)], axis=0
        )
        wald[:, self.at_boundary] = np.nan
        for element, pair in intervals.items():
            wald[:, element] = pair
        names = self.hyperparameters.element_names
        columns = {
            "estimate": self.value,
            "standard_error": np.where(self.at_boundary, np.nan, standard_error),
            "mcse": np.where(self.at_boundary, 0.0, np.linalg.norm(slopes @ errors, axis=1)),
            "lower": wald[0],
            "upper": wald[1],
            "interval": ["profile" if e in intervals else "Wald" for e in range(len(names))],
            "at_boundary": self.at_boundary,
            "derived": ~self._is_named,
        }
        return pd.DataFrame(columns, index=pd.Index(names, name="element"))

    def other_maxima(self, others: Sequence[Evaluation], top: float) -> pd.DataFrame:
        """From their values relative to the `top`. An angle a whole turn away is not another."""
        rows = []
        for other in others:
            values = self._elements(other.hyper[None])[0]
            if not np.allclose(values, self.near, rtol=0.01, atol=0):
                rows.append([top + other.value, *values[self.is_shown]])
        names = np.array(self.hyperparameters.element_names)[self.is_shown]
        return pd.DataFrame(rows, columns=["log_marginal_likelihood", *names])
