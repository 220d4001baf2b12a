"""The options that column generation has scored: each unit's losses and levels, as a knapsack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmdecide.decisions.formulation.limits import Limit, series_of
from pmdecide.decisions.formulation.objective import Goal, Objective
from pmdecide.decisions.inputs.actions import Choices
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.optimize.constrained import Region
from pmdecide.optimize.knapsack import Knapsack
from pmdecide.optimize.lines import Lines
from pmdecide.stats.mcse import Batches
from pmdecide.target import Array


@dataclass(frozen=True, eq=False)
class Rows:
    """A limit by `terms` for each unit, which has its own rows or adds to rows that all share.

    If the terms have a criterion, they are of an event's margin, and it is that of their total.
    """

    limit: Limit
    terms: Objective
    units: Layout

    @property
    def is_own(self) -> bool:
        return self.terms.criterion is None and self.limit.rows.size == self.terms.units.size

    @property
    def bounds(self) -> Array:
        """Shaped (row, unit) if they are the units' own, and (row,) otherwise."""
        limit = self.limit
        bounds = limit.room(np.zeros((limit.rows.size, 1)))[:, 0]
        if self.terms.criterion is not None:
            return np.zeros(len(bounds))
        return bounds.reshape(self.units.size, -1).T if self.is_own else bounds

    def arranged(self, values: Array) -> Array:
        """From (..., term, point) to (..., row, unit, point), in which less is better."""
        values = values.reshape(*values.shape[:-2], self.units.size, -1, values.shape[-1])
        values = values * self.limit.sign if self.terms.criterion is None else values
        if self.is_own or values.shape[-2] == self.limit.rows.size:
            return values.swapaxes(-2, -3)
        rows = self.limit.rows
        row = self.terms.units.flat(rows.array(np.arange(rows.size)), "rows").reshape(
            values.shape[-3:-1]
        )
        found = np.zeros((*values.shape[:-3], rows.size, self.units.size, values.shape[-1]))
        found[..., row, np.arange(self.units.size)[:, None], :] = values
        return found


class Tables:
    """The losses and the levels at every point that has been scored, as `Lines` in step."""

    def __init__(self, goal: Goal, rows: Sequence[Rows], region: Region, batches: Batches) -> None:
        self.goal, self.rows, self.region, self.batches = goal, rows, region, batches
        self.is_listed = isinstance(goal.space, Choices)
        self.losses = Lines(lambda x, strict: goal.series(self.given(x), batches, strict), region)
        self.levels = [self._lines(own) for own in rows]
        self.window = np.stack([region.lower, region.upper])

    def _lines(self, rows: Rows) -> Lines:
        terms = replace(rows.terms, criterion=None)
        return Lines(
            lambda x, strict: rows.arranged(series_of(terms, self.given(x), self.batches, strict)),
            self.region,
        )

    def given(self, points: Array) -> np.ndarray:
        """A list is scored with the same item for all units."""
        return points[:, :1].astype(int) if self.is_listed else points

    @property
    def points(self) -> Array:
        return self.losses.points

    def add(self, points: Array, strict: bool = True) -> None:
        for lines in (self.losses, *self.levels):
            lines.add(points, strict)

    def allowed(self, levels: Sequence[Array], among: Sequence[int] | None = None) -> np.ndarray:
        """The options that keep to each unit's own rows. A point that is repeated counts once."""
        points = self.points
        allowed = np.isfinite(self.losses.costs) & (np.diff(points, prepend=-np.inf) > 0)
        allowed &= (points >= self.window[0, :, None]) & (points <= self.window[1, :, None])
        return allowed & self.within_own_rows(levels, among)

    def within_own_rows(self, levels: Sequence[Array], among: Sequence[int] | None = None) -> Any:
        """Where the levels are finite, and keep to each unit's own limits, or `among` those."""
        allowed: Any = True
        for i, (rows, level) in enumerate(zip(self.rows, levels, strict=True)):
            allowed = allowed & np.isfinite(level).all(axis=0)
            if rows.is_own and (among is None or i in among):
                allowed = allowed & (level <= rows.bounds[..., None]).all(axis=0)
        return allowed

    def excess(self, levels: Sequence[Array]) -> Array:
        """By how much each option breaks the worst of its unit's own rows, for that row's size."""
        found = np.where(self.allowed(levels, among=()), 0.0, np.inf)
        for rows, level in zip(self.rows, levels, strict=True):
            if rows.is_own:
                bounds = rows.bounds[..., None]
                shares = (level - bounds) / np.where(bounds, np.abs(bounds), 1)
                found = np.fmax(found, shares.max(axis=0))
        return found

    @property
    def means(self) -> list[Array]:
        return [lines.costs for lines in self.levels]

    def shared(self, values: Sequence[Array], shape: tuple[int, ...]) -> Array:
        """Those rows of each limit's values that the units share, along one axis."""
        own = [v for rows, v in zip(self.rows, values, strict=True) if not rows.is_own]
        return np.concatenate([np.empty((0, *shape)), *own])

    @property
    def bounds(self) -> Array:
        return self.shared([rows.bounds for rows in self.rows], ())

    def knapsack(self, costs: Array, levels: Sequence[Array]) -> Knapsack:
        allowed = self.allowed(levels)
        uses = np.where(allowed, self.shared(levels, costs.shape), 0.0)
        if len(uses) and not self.is_listed:
            allowed = allowed & self._within_reach(uses, allowed)
        return Knapsack(np.where(allowed, costs, np.inf), uses * allowed, self.bounds)

    def _within_reach(self, uses: Array, allowed: np.ndarray) -> np.ndarray:
        """The points that a unit could afford if the others spent their least, and the next ones.

        A sliver of a point far beyond is as good on a straight line, and is lost in rounding.
        """
        points, least = self.points, np.where(allowed, uses, np.inf).min(axis=2, keepdims=True)
        with np.errstate(invalid="ignore"):
            room = self.bounds[:, None, None] - least.sum(axis=1, keepdims=True)
            is_affordable = allowed & (uses - least <= room).all(axis=0)
        is_within = np.ones(points.shape, bool)
        for along in (points, -points):
            last = np.where(is_affordable, along, -np.inf).max(axis=1, keepdims=True)
            beyond = np.where(allowed & (along > last), along, np.inf).min(axis=1, keepdims=True)
            is_within &= along <= beyond
        return is_within | ~is_affordable.any(axis=1, keepdims=True)

    def mixed(self, shares: Array) -> Array:
        return self.region.clip((shares * self.points).sum(axis=1))

    def position(self, point: Array) -> np.ndarray:
        return self.losses.position(point)
