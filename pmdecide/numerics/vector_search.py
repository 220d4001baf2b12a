"""Minimise a function of many coordinates under constraints, and verify the result.

Descent does the smooth work. Moves that use no derivative then try to beat its result, which is
what solves steps, kinks and whole numbers, and what shows that a point is a minimum.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from pmdecide.numerics.descent import Cost, Slacks, Units, descend
from pmdecide.numerics.lines import UnboundedError
from pmdecide.numerics.means import Array
from pmdecide.numerics.region import Region

FEW = 12
"""Up to this many coordinates, the search can afford to be thorough."""

FARTHEST = 1e15


@dataclass
class Search:
    """The best feasible point so far. `width` is the range over which each coordinate may matter."""

    cost: Cost
    region: Region
    slacks: Slacks
    width: Array
    rng: np.random.Generator
    point: Array
    value: float = np.inf
    units: Units | None = None

    def offer(self, points: list[Array | None]) -> float:
        """Move to the best of some feasible points if it is better, and return the gain."""
        rows = [p for p in points if p is not None]
        if not rows:
            return 0.0
        values = self.cost.at(np.array(rows))
        if not values.min() < self.value:
            return 0.0
        gain, self.value = self.value - values.min(), float(values.min())
        self.point = rows[int(values.argmin())]
        return float(gain)

    def feasible(self, point: Array) -> Array | None:
        scale = self.width if self.units is None else self.units.scale
        if self.region.integer:
            point = self.region.spread(point)
        return self.slacks.restored(point, np.where(scale > 0, scale, 1.0))

    def scattered(self, count: int) -> list[Array]:
        """Random feasible points over the whole region."""
        region, found = self.region, []
        low = np.where(np.isfinite(region.lower), region.lower, self.point - self.width)
        high = np.where(np.isfinite(region.upper), region.upper, self.point + self.width)
        for _ in range(count):
            shares = self.rng.random(region.size)
            point = low + shares * (high - low)
            if region.total is not None and (room := region.total - low.sum()) > 0:
                shares = self.rng.dirichlet(np.full(region.size + 1 - region.total_is_exact, 0.7))
                point = point if point.sum() <= region.total else low + room * shares[: region.size]
            found.append(self.feasible(region.spread(point)))
        return [point for point in found if point is not None]

    def descend(self, tolerance: float, rescale: bool = True) -> float:
        if self.region.integer:
            return 0.0
        if rescale or self.units is None:
            self.units = Units.at(self.cost, self.region, self.point, self.width)
        end = descend(self.cost, self.slacks, self.region, self.point, self.units, tolerance)
        return self.offer([end])

    def exchange(self, steps: Array) -> float:
        """Score moves of single coordinates, shaped (count, size), and combine the best ones."""
        region, point = self.region, self.point
        targets = region.clip(point + steps)
        rises, moves = self.cost.changes(point, targets), targets - point
        shifts = self.slacks.changes(point, targets)
        usable = np.isfinite(rises) & (moves != 0) & np.isfinite(shifts).all(axis=2)
        if not usable.any():
            return 0.0
        rows, columns = np.nonzero(usable)
        rises, moves, shifts = rises[usable], moves[usable], shifts[usable]
        offers, most = [], region.size
        while most >= 1:
            taken = self._combined(rises, shifts, columns, most)
            if taken is None or not taken @ rises < 0:
                break
            move = np.bincount(columns, taken * moves, region.size)
            shares = [1.0] if region.integer else [1.0, 0.5, 0.2]
            offers += [self.feasible(point + share * move) for share in shares]
            most = int(min(most, np.ceil(taken.sum() - 1e-9)) // 2) if most != 3 else 2
        for i in np.argsort(rises)[: 2 * FEW if region.size <= FEW else 4]:
            offers.append(
                self.feasible(
                    np.where(np.arange(region.size) == columns[i], targets[rows[i]], point)
                )
            )
        return self.offer(offers)

    def _combined(
        self, rises: Array, shifts: Array, columns: np.ndarray, most: int
    ) -> Array | None:
        """The best set of at most `most` moves, if their effects simply added up."""
        slack = self.slacks(self.point)
        sizes = np.abs(shifts).max(axis=0, initial=0).clip(min=1e-300)
        floor = np.where(self.slacks.is_equality, 0.0, -slack.clip(min=0) / sizes).clip(min=-1e9)
        limits = [
            LinearConstraint(
                (shifts / sizes).T, floor, np.where(self.slacks.is_equality, 0, np.inf)
            ),
            LinearConstraint(columns == np.arange(self.region.size)[:, None], 0, 1),
            LinearConstraint(np.ones(len(rises)), 0, most),
        ]
        found = milp(
            rises / np.abs(rises).max().clip(min=1e-300),
            constraints=limits[not len(slack) :],
            integrality=np.full(len(rises), self.region.integer),
            bounds=Bounds(0, 1),
            options={"node_limit": 2000, "mip_rel_gap": 1e-9},
        )
        return found.x.round() if found.x is not None and self.region.integer else found.x

    def pairs(self) -> float:
        """Every move of one or two whole numbers by one."""
        single = np.vstack([np.eye(self.region.size), -np.eye(self.region.size)])
        first, second = np.triu_indices(len(single), 1)
        points = np.unique(self.region.clip(self.point + single[first] + single[second]), axis=0)
        return self.offer([point for point in points if self.slacks.allows(point)])

    def wander(self, radius: float, turns: int) -> float:
        """An evolution strategy, which learns the direction of a ridge that no axis follows."""
        size, start = self.region.size, self.value
        shape, centre = np.diag(radius * self.width), self.point
        for _ in range(turns):
            noise = self.rng.standard_normal((4 * size + 8, size)) @ shape
            found = [
                p for p in map(self.feasible, centre + np.vstack([noise, -noise])) if p is not None
            ]
            if len(found) < 4:
                break
            points = np.array(found)
            values = self.cost.at(points)
            elite = points[np.argsort(values)[: len(points) // 4]]
            if values.min() < self.value:
                self.point, self.value = elite[0], float(values.min())
            spread = np.vstack([0.7 * shape, 0.85 * (elite - centre) / np.sqrt(len(elite))])
            shape, centre = np.linalg.qr(spread, mode="r"), elite.mean(axis=0)
            if not values.max() - values.min() > 1e-11 * abs(self.value):
                break
        return start - self.value

    def far_moves(self) -> float:
        """Each coordinate across its whole range, and along any open side until that stops paying."""
        count = 8 if self.region.size <= FEW else 2
        shares = np.r_[np.arange(1, count + 1), -np.arange(1, count + 1)][:, None] / count
        gain, first = self.exchange(self._whole(shares * self.width)), self.width
        is_open = np.isinf(self.region.upper - self.region.lower)
        while is_open.any():
            origin, reach = self.point, np.maximum(self.width, np.abs(self.point)) * is_open
            found = self.exchange(self._whole(np.array([[1], [-1], [30], [-30]]) * reach))
            found += self.offer(
                [self.feasible(self.point + k * (self.point - origin)) for k in (1, 30)]
                if found
                else []
            )
            self.width = np.where(is_open, np.maximum(first, np.abs(self.point)), first)
            if (
                far := is_open & (np.abs(self.point) > FARTHEST * np.minimum(first, 1))
            ).any() or self.value == -np.inf:
                position = int(np.abs(self.point * (far if far.any() else is_open)).argmax())
                raise UnboundedError(position, int(np.sign(self.point[position])))
            if not found:
                break
            gain += found
        return gain

    def _whole(self, steps: Array) -> Array:
        return np.sign(steps) * np.ceil(np.abs(steps)) if self.region.integer else steps

    def near_moves(self, radius: float) -> float:
        """Steps of this share of each coordinate's scale, for as long as they pay."""
        scale = self.width if self.units is None else self.units.scale
        steps, start = self._whole(np.array([[radius], [-radius]]) * scale), self.value
        for _ in range(200 if self.region.integer else 6):
            if not self.exchange(steps) > self._rounding:
                break
        return start - self.value

    @property
    def _rounding(self) -> float:
        return 1e-14 * abs(self.value)

    def polish(self, tolerance: float, thorough: bool = True) -> bool:
        """Alternate descent and moves until none gains. Returns whether that came about."""
        if self.region.integer:
            return self._polish_whole_numbers(thorough)
        is_small = self.region.size <= FEW
        for turn in range(30 if thorough else 3):
            self.descend(tolerance, rescale=thorough or turn > 0)
            assert self.units is not None
            enough = 100 * tolerance * self.units.level + self._rounding
            radii = [0.3, 0.03, 1e-3] if is_small and thorough else [0.02]
            gain = sum(self.near_moves(radius) for radius in radii) if thorough or is_small else 0.0
            if is_small and thorough and gain <= enough:
                gain += self.far_moves()
                # Random directions cost little where there is nothing to find.
                if self.wander(1e-3, 1) > enough or gain > enough or not self._has_slope():
                    gain += self.wander(0.1, 40 + 20 * self.region.size)
            if gain <= enough:
                return True
        return False

    def _has_slope(self) -> bool:
        targets = self.region.clip(self.point + np.array([[1e-7], [-1e-7]]) * self.width)
        return bool(self.cost.changes(self.point, targets).any())

    def _polish_whole_numbers(self, thorough: bool) -> bool:
        for _ in range(50):
            radius = (0.25 if thorough else 0.02) * 2
            while (radius := radius / 2) * self.width.max() > 1:
                self.near_moves(radius)
            self.near_moves(1e-300)
            if (
                not thorough
                or (self.far_moves() + (self.region.size <= 2 * FEW and self.pairs()))
                <= self._rounding
            ):
                return True
        return False
