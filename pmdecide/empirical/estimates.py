"""From an optimum in the optimiser's coordinates to estimates, standard errors and intervals.

Standard errors are by the delta method from the observed information, and intervals are Wald's
where there is no profile. On a boundary, the optimum is only far out, and its limit is taken here.
An element is on the boundary if it runs to infinity, or if no point nearby takes it past its limit.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pmdecide import wording
from pmdecide.empirical.barrier import (
    EXTRAPOLATION_ERROR,
    KEEPS_MOVING,
    Approach,
    aitken_remainder,
    chart_of,
)
from pmdecide.empirical.bfgs import Optimum
from pmdecide.empirical.hyperparameters import Hyperparameters
from pmdecide.empirical.likelihood import Evaluation
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Mask

# Along a boundary's direction, exp is as good as 0 or infinity at the first of these, and can still
# be squared. At the second it is so exactly, and at the third a power is too.
INFINITIES = np.array([100.0, 2000.0, 1e100])
# A coordinate within this many standard errors of zero can't be told from it.
AS_GOOD_AS_ZERO = 0.03
# On a diameter of Wald's region, so many points lie about half a standard error apart.
WALD_POINTS = 9
# Each closes in fourfold on a turning point, so that together they stop just short of rounding.
ZOOMS = 20
# If the later half of them gains this share of what the first grid spans, the turn is a pole.
POLE_GAIN = 0.1


class Estimates:
    """The elements' values at an optimum, with those on a boundary taken to their limits.

    Attributes
    ----------
    near
        The values at the optimum's own point, which is just short of any boundary.
    sides
        -1 or 1 for an element at the lower or the upper end of its range, and otherwise 0.
    is_tied
        Whether a boundary makes an element equal to its neighbour, as in an ordered vector.
    is_idle
        Whether a boundary leaves an element free to take any value. `value` then has one of them.
    is_shown
        Whether an element is worth a row. A constant is not, nor is a derived one that is a repeat,
        0 / 0 or a function of something idle.
    chart, outward
        The coordinates in which boundaries are named, and the way to all of them.
    coordinate_of
        For each element that one coordinate of the chart alone settles, that coordinate.
    """

    def __init__(self, hyperparameters: Hyperparameters, optimum: Optimum) -> None:
        self.hyperparameters, self.optimum = hyperparameters, optimum
        self._elements, hyper = hyperparameters.elements, optimum.hyper
        self._steps = optimum.units(hyperparameters.joint.logarithmic)
        self.value = self.near = self._elements(hyper[None])[0]
        self._jacobian = self._jacobian_at(hyper)
        self._along = self._jacobian / self._steps @ optimum.basis
        self.chart, self.outward = chart_of(hyperparameters.joint, optimum), np.zeros(len(hyper))
        self.sides, self.is_tied = np.zeros(len(self.near), int), np.zeros(len(self.near), bool)
        inside, self.is_idle = hyper + 0.01 * self._steps, np.zeros(len(self.near), bool)
        if approach := optimum.approach:
            self.outward, inside = approach.outward, inside + approach.inside
            with np.errstate(all="ignore"):
                self.value, self.sides = self._on_boundary(approach)
                self.is_idle = self._idle(approach)
                self.sides[self.is_idle] = 0
                self.is_tied = self._ties(inside)
        self.at_boundary = self.sides != 0
        slopes = self._jacobian_at(inside) @ np.linalg.inv(self.chart)
        reads = np.abs(slopes) > 1e-11 * np.abs(self.near)[:, None]
        varies = (
            reads.any(axis=1) & (self._is_named | ~self._repeats(inside)) & ~np.isnan(self.value)
        )
        varies &= self._is_named | ~reads[:, list(optimum.idle)].any(axis=1) & ~self.is_idle
        self.is_shown = (self.at_boundary | self.is_idle) & self._is_named | varies
        self.coordinate_of = {
            int(e): int(reads[e].argmax()) for e in np.flatnonzero(reads.sum(axis=1) == 1)
        }

    @property
    def notes(self) -> list[str]:
        """On what the boundaries do that `at_boundary` does not show."""
        names, notes = np.array(self.hyperparameters.element_names), []
        if len(tied := names[self.is_tied]):
            notes.append(
                f"The maximum is on a boundary, where {wording.listed(tied, show=str)} each tie "
                "with a neighbour. Their standard errors take the ties as given, and their "
                "intervals do not."
            )
        if len(idle := names[self.is_idle & self.is_shown]):
            notes.append(
                f"The maximum is on a boundary, where any value of "
                f"{wording.listed(idle, show=str)} is as likely as any other. The model and the "
                "draws hold an arbitrary one."
            )
        return notes

    @property
    def _is_named(self) -> Mask:
        layout = self.hyperparameters.layout
        return np.isin(np.array(list(layout.shapes))[layout.blocks], self.hyperparameters.names)

    def _repeats(self, hyper: Array) -> Mask:
        """As half of a correlation matrix does."""
        about = hyper + self._steps * fixed_stream().standard_normal((3, len(hyper)))
        rows = np.vstack([self.hyperparameters.layout.blocks, self._elements(about)]).T
        return pd.DataFrame(rows).astype("float32").duplicated().to_numpy()

    def _jacobian_at(self, hyper: Array) -> Array:
        """Shaped (elements, coordinates), for a move of `_steps` in each."""
        moves = 1e-3 * np.diag(self._steps)
        with np.errstate(invalid="ignore"):
            return (self._elements(hyper + moves) - self._elements(hyper - moves)).T / 2e-3

    def _on_boundary(self, approach: Approach) -> tuple[Array, Array]:
        """The values and the sides, with any coordinates at zero that the boundary puts there.

        An sd is the length of a row of a Cholesky factor, of which only one part has a boundary.
        """
        base, outer = (
            self.optimum.hyper + approach.remainder,
            self.hyperparameters.conditioned.outer,
        )
        is_zero = np.isin(outer.blocks, outer.blocks[approach.outward != 0])
        is_zero &= (approach.outward == 0) & (np.abs(base) < AS_GOOD_AS_ZERO * self.optimum.errors)
        is_zero &= ~self.hyperparameters.joint.logarithmic
        value, sides = self._limits(approach, base)
        snapped, more = self._limits(approach, np.where(is_zero, 0.0, base))
        if not more[(sides == 0) | (snapped != value)].any():
            return value, sides
        # What jumps as those coordinates reach zero is 0 / 0, as that sd's correlations are.
        bases = np.where(is_zero, np.outer([1, 1e-6, 0], base), base)
        given, nearly, zero = self._elements(bases + INFINITIES[0] * approach.outward)
        jumps = (np.abs(nearly - zero) > np.abs(given - zero) / 2) & ~self._is_named
        return np.where(jumps, np.nan, snapped), more * ~jumps

    def _limits(self, approach: Approach, base: Array) -> tuple[Array, Array]:
        hyper, errors = self.optimum.hyper, np.linalg.norm(self._along, axis=1)
        path = np.vstack([self._elements(hyper + approach.earlier), self.near])
        before, move = np.diff(path, axis=0)
        start, far, further, *ends = self._elements(
            base + np.outer([0, 10, 20, *INFINITIES], approach.outward)
        )
        runs = (move / before > KEEPS_MOVING) & (np.abs(move) > 0.1 * errors + 1e-9 * np.abs(start))
        runs &= ~(np.abs(further - far) <= 0.5 * np.abs(far - start))
        runs &= ~(np.abs(ends[2] - ends[1]) <= np.abs(far - start))
        # The straight way to infinity is exact, unless the path bends or the element is inf / inf.
        extrapolated = self.near + aitken_remainder(path)
        slack = np.abs(move) + AS_GOOD_AS_ZERO * errors + 1e-9 * np.abs(self.near)
        is_straight = np.abs(np.array(ends) - extrapolated) <= slack
        # A difference of two that run, such as Bambi's intercept, only drifts along it.
        is_straight &= ~(np.abs(ends[0] - further) > np.abs(further - far) + 1e-9 * np.abs(start))
        # Moves that have yet to shrink can't be extrapolated, and may even pass the end of a range.
        is_early = (move / before > KEEPS_MOVING) & (2 * np.abs(move) > AS_GOOD_AS_ZERO * errors)
        is_straight |= is_early & np.isfinite(ends) & ((ends - self.near) * move > 0)
        value = np.where(is_straight[0], ends[0], extrapolated)
        value = np.where(is_straight[1], ends[1], value)

        corner = base + INFINITIES[0] * approach.outward
        moves = 1e-3 * np.hstack([self.optimum.basis, -self.optimum.basis]).T
        sides = np.sign(value - path[0])
        beyond = sides * (self._elements(np.vstack([corner, corner + moves])) - value)
        sides *= is_straight[0] & (beyond <= 1e-9 * np.abs(value - path[0])).all(axis=0)
        sides *= np.abs(value - path[0]) > 1e-12 * np.abs(value)
        value = np.where((sides != 0) & is_straight[2], ends[2], value)
        value[(sides != 0) & (np.abs(value) < 1e-15 * np.abs(self.near))] = 0

        # What is 0 / 0 has a limit only if it is the same by way of each boundary alone.
        apart = self._elements(hyper + np.array(list(approach.directions.values()))) - self.near
        is_undefined = np.isnan(ends[1]) & (np.abs(apart).max(axis=0) > 3 * slack)
        value[is_undefined & ~self._is_named] = np.nan
        value[runs], sides[runs] = np.copysign(np.inf, move[runs]), np.sign(move[runs])
        return value, np.nan_to_num(sides).astype(int)

    def _idle(self, approach: Approach) -> Mask:
        """What the idle coordinates still move, on the boundary itself."""
        idle, rows = list(approach.idle), approach.barrier.rows
        # One that has drifted far out shows what it moves only on the way back.
        back = -(rows @ self.optimum.hyper)[idle] * self.hyperparameters.joint.logarithmic[idle]
        moves = np.linalg.inv(rows).T[idle] * (back + np.copysign(1, back))[:, None]
        corner = self.optimum.hyper + INFINITIES[0] * approach.outward
        values = self._elements(np.vstack([corner, corner + moves]))
        is_moved = np.abs(values - values[0]) > 1e-9 * (np.abs(self.near) + np.abs(values[0]))
        return is_moved.any(axis=0) & np.isfinite(self.value)

    def _ties(self, inside: Array) -> Mask:
        """Gaps of ordered vectors that close along the path. Their ends are made exactly equal."""
        layout, images = self.hyperparameters.layout, self.hyperparameters.audited.images
        names = self.hyperparameters.names
        is_ordered = np.array(
            [name in names and "ordered" in images(name) for name in layout.shapes]
        )
        is_free = is_ordered[layout.blocks] & (self.sides == 0)
        wide, narrow = np.abs(np.diff([self._elements(inside[None])[0], self.near]))
        closes = (narrow < wide / 5) & (np.diff(layout.blocks) == 0) & is_free[1:] & is_free[:-1]
        for e in np.flatnonzero(closes):
            self.value[e + 1] = self.value[e]
        return np.r_[closes, False] | np.r_[False, closes]

    def _wald_ranges(self, level: float) -> Array:
        """Each element's least and greatest value along its own diameter of Wald's ellipsoid.

        The ends alone would not do: a correlation near 1 falls towards both, and a ratio may pass
        through infinity.
        """
        units = self._along / (np.linalg.norm(self._along, axis=1, keepdims=True) + 1e-300)
        moves, cut = units @ self.optimum.basis.T, ndtri((1 + level) / 2)
        hyper, roots = self.optimum.hyper, np.linspace(-cut, cut, WALD_POINTS)
        values = np.array([self._elements(hyper + root * moves).diagonal() for root in roots])

        def value_at(element: int, places: Array) -> Array:
            return self._elements(hyper + np.outer(places, moves[element]))[:, element]

        ranges, changes = (
            np.array([np.fmin.reduce(values), np.fmax.reduce(values)]),
            np.diff(values.T),
        )
        turns = (changes > 0).any(axis=1) & (changes < 0).any(axis=1)
        for e in np.flatnonzero(turns & self.is_shown & ~self.at_boundary).tolist():
            ranges[:, e] = extremes(partial(value_at, e), roots)
        return np.array([np.fmin(ranges[0], self.value), np.fmax(ranges[1], self.value)])

    def table(
        self, errors: Array, intervals: Mapping[int, tuple[float, float]], level: float
    ) -> pd.DataFrame:
        """A row for each element. Without a profile, its interval is the image of Wald's."""
        slopes, standard_error = self._jacobian / self._steps, np.linalg.norm(self._along, axis=1)
        if approach := self.optimum.approach:
            errors = np.column_stack([errors, EXTRAPOLATION_ERROR * approach.remainder])
        wald = self._wald_ranges(level)
        has_no_error = self.at_boundary | self.is_idle
        wald[:, has_no_error] = np.nan
        for element, pair in intervals.items():
            wald[:, element] = pair
        names = self.hyperparameters.element_names
        columns = {
            "estimate": np.where(self.is_idle, np.nan, self.value),
            "standard_error": np.where(has_no_error, np.nan, standard_error),
            "mcse": np.where(has_no_error, 0.0, np.linalg.norm(slopes @ errors, axis=1)),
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


def extremes(value_at: Callable[[Array], Array], grid: Array) -> tuple[float, float]:
    """The least and the greatest value over a grid's span, with infinity for a pole."""
    first = value_at(grid)
    finite = first[np.isfinite(first)]
    if not len(finite):
        return np.nan, np.nan
    slack, ends = POLE_GAIN * np.ptp(finite) + 1e-9 * np.abs(finite).max(), []
    for side in (-1, 1):
        places, values, best = grid, first, []
        for _ in range(ZOOMS):
            heights = np.fmax(side * values, -np.inf)
            best.append(heights[top := int(heights.argmax())])
            about = places[max(top - 1, 0) : top + 2]
            places = np.linspace(about[0], about[-1], WALD_POINTS)
            values = value_at(places)
        is_pole = max(best) > max(best[: ZOOMS // 2]) + slack
        ends.append(side * (np.inf if is_pole else float(max(best))))
    return ends[0], ends[1]
