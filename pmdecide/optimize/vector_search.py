"""Minimise a function of many coordinates under constraints, and verify the result.

Descent does the smooth work. Moves that use no derivative then try to beat its result, which is
what solves steps, kinks and whole numbers, and what shows that a point is a minimum.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from pmdecide.optimize.constrained import (
    DUST,
    TOLERANCE,
    Cost,
    Region,
    Slacks,
    Units,
    descend,
    quadratic,
)
from pmdecide.optimize.lines import FLOAT_STEP, LARGEST_WHOLE, PRECISION, UnboundedError, search
from pmdecide.target import Array

FEW = 12
"""Up to this many coordinates, the search can afford to be thorough."""

FINE, COARSE = 1e-12, 1e-6
"""Tolerances of a descent: for the answer, and for starts and sections, which only guide it."""

MOST_PAIRS, MOST_SINGLES = 3000, 200
"""Of the moves of whole numbers that are tried at each step: the likeliest, if there are more."""

FIRST_TRIED = 16
"""Of the best neighbours, against the constraints. One of them is nearly always allowed."""

TENURE = (2, 8)
"""The range of the steps for which a whole number that has moved is left alone."""

SAFETY = 10.0 ** np.arange(-8, 0)
"""The room that a smoothed constraint is given at each attempt to meet the real one."""

SMOOTHING = 1e-3
"""A smoothed constraint is rough on a smaller scale, so no descent seeks a finer tolerance."""

STEP_GRID, STEP_HALVINGS = 32, 22
"""Gaps along an axis in which a jump is looked for, and bisections: to 1e-8 of the range."""

NEAR = 0.02
"""Of a coordinate's scale: a move that passes a small kink or plateau, and stays in its valley."""

SETTLED = 0.01
"""A quick descent ends once a step gains this share of all. It is then a tenth of its way off."""

SHORTEST = 0.2
"""The least share of a combined move that is tried."""

HORIZON = 1e15
"""Times a coordinate's range. Further out, a move within that range is lost in rounding."""


@dataclass
class Search:
    """The best feasible point so far.

    `width` is the range over which each coordinate may matter, and `noise` a gain that does not.
    A search that still gains beyond the `horizon` has found the problem unbounded. `patience` is
    for how many steps a search of whole numbers goes on without a gain. Within its `focus`
    the draws decide where a coordinate's optimum lies, so no descent works in larger units.
    """

    cost: Cost
    region: Region
    slacks: Slacks
    width: Array
    rng: np.random.Generator
    point: Array
    value: float = np.inf
    units: Units | None = None
    noise: float = 0.0
    horizon: Array | None = None
    patience: int = 0
    focus: Array | float = np.inf

    def __post_init__(self) -> None:
        if self.horizon is None:
            most = LARGEST_WHOLE if self.region.integer else np.inf
            self.horizon = np.minimum(HORIZON * self.width.clip(min=1e-300), most)

    def offer(self, points: Sequence[Array | None]) -> float:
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

    def eased(self, room: Array) -> "Search":
        """A search that has yet to start, with this much more room in each constraint, or less."""
        slacks = copy(self.slacks)
        slacks.shift = slacks.shift + room
        return replace(self, slacks=slacks, value=np.inf)

    def feasible(self, point: Array) -> Array | None:
        if self.region.integer:
            point = self.region.spread(point)
        return self.slacks.restored(point, np.where(self.scale > 0, self.scale, 1.0))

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

    def descend(self, tolerance: float, rescale: bool = True, share: float = 0.0) -> float:
        """It ends at a step that gains only noise, or this `share` of what all steps have."""
        if self.region.integer:
            return 0.0
        if rescale or self.units is None:
            is_open = np.isinf(self.region.upper - self.region.lower)
            self.width = np.where(is_open, self.width, self.region.extent(np.abs(self.point).max()))
            self.units = Units.at(self.cost, self.region, self.point, self.width, self.focus)
        tolerance = max(tolerance * self.units.finest, FINE)

        def is_enough(step: float, gain: float) -> bool:
            return self.region.size > FEW and step < max(self.noise, share * gain)

        tolerance = max(tolerance, SMOOTHING * self.slacks.is_smoothed.any())
        origin = self.point
        region = self._within_steps() if self.slacks.is_stepped.any() else self.region
        end = descend(self.cost, self.slacks, region, self.point, self.units, tolerance, is_enough)
        return self.offer([end]) + self.follow_ray(origin)

    def _within_steps(self) -> Region:
        """The region, with a bound wherever a stepped constraint blocks a coordinate."""
        region, point, slacks = self.region, self.point, self.slacks
        targets = region.clip(point + np.outer([-1, 1], DUST[0] * self.width))
        is_broken = slacks(point) + slacks.changes(point, targets) < 0
        is_blocked = is_broken[..., slacks.is_stepped].any(axis=2)
        lower, upper = np.where(is_blocked, point, [region.lower, region.upper])
        return replace(region, lower=lower, upper=upper)

    def onto_steps(self) -> float:
        """Bisect for the jumps of stepped constraints along each axis, and move among those."""
        point, slacks = self.point, self.slacks
        if not slacks.is_stepped.any():
            return 0.0

        def levels(targets: Array) -> Array:
            return slacks.changes(point, targets)[..., slacks.is_stepped]

        ends = self.region.clip(point + np.outer([-1, 1], self.width))
        grid = np.linspace(ends[0], ends[1], STEP_GRID + 1)
        on_grid = levels(grid)
        has_jump = (on_grid[1:] != on_grid[:-1]).any(axis=2)
        low, high = (np.where(has_jump, side, point) for side in (grid[:-1], grid[1:]))
        for _ in range(STEP_HALVINGS):
            middle = (low + high) / 2
            is_before = (levels(middle) == on_grid[:-1]).all(axis=2)
            low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
        return self.exchange(np.vstack([low, high]) - point)

    def follow_ray(self, origin: Array) -> float:
        """Go on from `origin` through the point, towards open sides, for as long as that pays."""
        assert self.horizon is not None
        step, gain = self.point - origin, 0.0
        step *= np.isinf(np.where(step > 0, self.region.upper, self.region.lower))
        while step.any() and np.isfinite(step).all():
            more = self.offer([self.feasible(self.point + step)])
            far = np.abs(self.point) * (step != 0) / self.horizon
            if self.value == -np.inf or (more > self._rounding and far.max() > 1):
                raise UnboundedError(int(far.argmax()), int(np.sign(step[far.argmax()])))
            if not more > self._rounding:
                break
            step, gain = 4 * step, gain + more
        return gain

    def exchange(self, steps: Array) -> float:
        """Score moves of single coordinates, shaped (count, size), and combine the best ones."""
        region, point = self.region, self.point
        targets = region.clip(point + steps)
        rises, moves = self.cost.changes(point, targets), targets - point
        shifts = self.slacks.changes(point, targets)
        usable = np.isfinite(rises) & (moves != 0) & np.isfinite(shifts).all(axis=2)
        rows, columns = np.nonzero(usable)
        if not (rises[usable] < -self._rounding).any():
            return 0.0
        rises, moves, shifts = rises[usable], moves[usable], shifts[usable]
        offers, most = [], region.size
        while most >= 1:
            taken = self._combined(rises, shifts, columns, most)
            if taken is None or not taken @ rises < 0:
                break
            move = np.bincount(columns, taken * moves, region.size)
            shares = [1.0] if region.integer else [1.0, 0.5, SHORTEST]
            offers += [self.feasible(point + share * move) for share in shares]
            used = min(most, int(np.ceil(taken.sum() - 1e-9)))
            most = 0 if used <= 2 else max(used // 3, 2)
        for i in np.argsort(rises)[: min((rises < 0).sum(), 6)]:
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
        slack, is_whole = (
            self.slacks(self.point),
            self.region.integer or self.slacks.is_stepped.any(),
        )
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
            integrality=np.full(len(rises), is_whole),
            bounds=Bounds(0, 1),
            options={"node_limit": 2000, "mip_rel_gap": 1e-9},
        )
        return found.x.round() if found.x is not None and is_whole else found.x

    def neighbours(self, point: Array) -> Array:
        """Moves of one or two whole numbers by one, which keep to the bounds and the total."""
        region = self.region
        targets = region.clip(point + np.array([[1], [-1]]))
        way, column = np.nonzero(targets != point)
        is_many = len(way) ** 2 / 2 > MOST_PAIRS
        rises = self.cost.changes(point, targets)[way, column] if is_many else 0.0 * way
        order = np.argsort(rises, kind="stable")
        kept = np.concatenate([order[way[order] == k][:MOST_SINGLES] for k in (0, 1)])
        # The last one moves nothing, which makes single moves of its pairs.
        way, column, rises = way[kept], column[kept], np.r_[rises[kept], 0]
        moves = np.zeros((len(kept) + 1, region.size))
        moves[np.arange(len(kept)), column] = 1 - 2 * way
        first, second = np.triu_indices(len(moves), 1)
        is_fit = np.r_[column, -1][first] != np.r_[column, -1][second]
        if region.total is not None:
            room = region.total - point.sum() - moves.sum(axis=1)[first] - moves.sum(axis=1)[second]
            is_fit &= room == 0 if region.total_is_exact else room >= 0
        first, second = first[is_fit], second[is_fit]
        if len(first) > MOST_PAIRS:
            shifts = np.vstack(
                [self.slacks.changes(point, targets)[way, column], 0 * self.slacks.shift]
            )
            is_broken = (self.slacks(point) + shifts[first] + shifts[second] < 0).any(axis=1)
            likeliest = np.lexsort([rises[first] + rises[second], is_broken])[:MOST_PAIRS]
            first, second = first[likeliest], second[likeliest]
        return point + moves[first] + moves[second]

    def tabu(self) -> float:
        """Glover's tabu search: go to the best neighbour, better or not, but not straight back."""
        point, start, free_at, turn, last_gain = (
            self.point,
            self.value,
            np.zeros(self.region.size),
            0,
            0,
        )
        while (turn := turn + 1) <= last_gain + self.patience + 1 and len(
            around := self.neighbours(point)
        ):
            values = self.cost.at(around)
            is_barred = ((around != point) @ (free_at > turn)) & (values >= self.value)
            order = np.lexsort([values, is_barred])
            chunks = (
                some[self.slacks.allow(around[some])]
                for some in np.split(order, FIRST_TRIED * 4 ** np.arange(4))
            )
            if (best := next((some[0] for some in chunks if len(some)), None)) is None:
                break
            free_at[around[best] != point] = turn + 1 + self.rng.integers(*TENURE)
            point = around[best]
            if values[best] < self.value - self._rounding:
                self.point, self.value, last_gain = point, float(values[best]), turn
                if last_gain > MOST_PAIRS // FIRST_TRIED:  # Longer moves will get there sooner.
                    break
        return start - self.value

    def meet_exactly(self, attempts: int = len(SAFETY)) -> None:
        """Shift the smoothed constraints until the real ones hold, and bind where those do."""
        region, slacks, best = self.region, self.slacks, (np.inf, self.point)
        if not slacks.is_smoothed.any() or not np.isfinite(self.value):
            return
        held = self.binding()
        scale = self.width * ((self.point > region.lower) & (self.point < region.upper))
        for turn, safety in enumerate(SAFETY[:attempts]):
            real, smooth = slacks.unsmoothed(self.point), slacks(self.point)
            if (real >= 0)[slacks.is_smoothed].all():
                best = min(best, (self.value, self.point), key=lambda pair: pair[0])
                if (real <= 100 * safety)[slacks.is_smoothed & held].all() or turn > attempts / 2:
                    break
            slacks.shift += np.where(slacks.is_smoothed, real - smooth - safety, 0)
            point = slacks.restored(self.point, scale, held)
            if point is None and (point := self.feasible(self.point)) is None:
                break
            self.point, self.value = point, self.cost(point)
        if attempts > 1:
            self.value, self.point = best

    @property
    def scale(self) -> Array:
        """A move in each coordinate that matters about as much as that in any other."""
        if self.region.integer:
            return np.ones(self.region.size)
        return self.width if self.units is None else self.units.scale

    def found_to(self) -> Array:
        """The distance to which each coordinate is found."""
        size = 1.0 if self.region.integer else np.minimum(self.width, self.focus)
        return np.maximum(
            PRECISION * np.abs(self.point).clip(max=size), FLOAT_STEP * np.abs(self.point)
        )

    def binding(self) -> np.ndarray:
        """The constraints that have no room left, or for whole numbers, none for some step."""
        slacks, scale = self.slacks, self.scale
        if self.region.integer:
            reach = self.strides() * (1 - 1e-9)
        else:
            reach = 1e-6 * np.abs(slacks.slopes(self.point, 1e-7 * scale)) @ scale
        reach = np.where(slacks.is_smoothed, np.maximum(reach, SMOOTHING), reach)
        return slacks.is_equality | (slacks(self.point) <= reach) & ~slacks.is_switch

    def strides(self) -> Array:
        """The most that one whole step moves each slack. It may be flat on one side only."""
        targets = self.region.clip(self.point + np.array([[1], [-1]]))
        return np.abs(self.slacks.changes(self.point, targets)).max(axis=(0, 1))

    def flat_along(self, share: float) -> np.ndarray:
        """The coordinates that can move by this share of their range at no cost, either way."""
        targets = self.region.clip(self.point + self._whole(np.outer([share, -share], self.width)))
        rises = self.cost.changes(self.point, targets)
        return ((np.abs(rises) <= self._rounding) & (targets != self.point)).any(axis=0)

    def onto_bounds(self) -> None:
        """Put a coordinate that the search left just short of its bound exactly on it."""
        for reach in DUST:
            point = self.region.onto_bounds(self.point, reach * self.width)
            is_free = (point > self.region.lower) & (point < self.region.upper)
            near = self.slacks.restored(point, self.width * is_free)
            if (point == self.point).all():
                return
            # The search may have gained from breaking a constraint by a rounding error.
            most = self.value + self._rounding + TOLERANCE * abs(self.value)
            if near is not None and (value := self.cost(near)) <= most:
                self.point, self.value = near, value
                return

    def wander(self, radius: float, turns: int, floor: float) -> float:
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
            if not values.max() - values.min() > max(self._rounding, floor):
                break
        return start - self.value

    def far_moves(self) -> float:
        """Each coordinate across its whole range, and along an open side while that pays."""
        count = 8 if self.region.size <= FEW else 2
        shares = np.r_[np.arange(1, count + 1), -np.arange(1, count + 1)][:, None] / count
        start, first = self.value, self.width
        self.exchange(self._whole(shares * self.width))
        is_open = np.isinf(self.region.upper - self.region.lower)
        while is_open.any():
            origin, reach = self.point, np.maximum(self.width, np.abs(self.point)) * is_open
            if (
                self.exchange(self._whole(np.array([[1], [-1], [30], [-30]]) * reach))
                <= self._rounding
            ):
                break
            self.follow_ray(origin)
            self.width = np.where(is_open, np.maximum(first, np.abs(self.point)), first)
            # A move that constraints brought back is a slow way to descend, and opens no range.
            is_short = (np.abs(self.point - origin) < SHORTEST * reach)[is_open].all()
            if is_short or (np.abs(self.point) > self.horizon).any():
                break
        return start - self.value

    def refuse_endless(self) -> None:
        """A cost that falls towards a limit goes flat, where no move finds any more to gain."""
        for way, bound in [(-1, self.region.lower), (1, self.region.upper)]:
            steps = way * 1000 * np.maximum(self.width, np.abs(self.point)) * np.isinf(bound)
            if steps.any():
                rises = self.cost.changes(self.point, (self.point + steps)[None])[0]
                for i in np.flatnonzero((rises <= 0) & (steps != 0)):
                    if self.slacks.allow(self.point + steps * (np.arange(len(steps)) == i)[None]):
                        raise UnboundedError(int(i), way)

    def scan(self) -> float:
        """The very lowest point along each coordinate, which may lie in another valley."""
        region, point = self.region, self.point
        lower, upper = (region.clip(point + way * self.width) for way in (-1, 1))

        def score(targets: Array, _: bool) -> Array:
            rises = self.cost.changes(point, targets)
            return self.value + np.where(np.isnan(rises), np.inf, rises).T[None, None]

        lines = replace(region, lower=lower, upper=upper, constraints=())
        steps = search(score, lines, point[None], 65).point - point
        return self.offer([self.feasible(point + steps)]) + self.exchange(steps[None])

    def _whole(self, steps: Array) -> Array:
        return np.sign(steps) * np.ceil(np.abs(steps)) if self.region.integer else steps

    def near_moves(self, radius: float, enough: float = 0.0) -> float:
        """Steps of this share of each coordinate's scale, for as long as they pay."""
        scale = self.width if self.units is None else self.units.scale
        steps, start = self._whole(np.array([[radius], [-radius]]) * scale), self.value
        for _ in range(200 if self.region.integer else 6):
            if not self.exchange(steps) > max(self._rounding, enough):
                break
        return start - self.value

    @property
    def _rounding(self) -> float:
        return max(1e-14 * abs(self.value), self.noise) if np.isfinite(self.value) else 0.0

    def settle(self, tolerance: float, rescale: bool = False) -> None:
        """A quick local search, from a point that is already near the optimum."""
        if self.region.integer:
            self._polish_whole_numbers(thorough=False)
        else:
            self.descend(tolerance, rescale, share=SETTLED)

    def polish(self, tolerance: float) -> bool:
        """Alternate descent and moves until none gains. Returns whether that came about."""
        if self.region.integer:
            return self._polish_whole_numbers(thorough=True)
        for turn in range(30):
            start, origin = self.value, self.point
            self.descend(tolerance, rescale=turn > 0 or self.region.size <= FEW)
            assert self.units is not None
            enough = max(100 * tolerance, 1e-9) * self.units.level + self._rounding
            if self.slacks.is_smoothed.any():
                return True
            if self.region.size > FEW:
                # Where descent did the job, some of the coordinates are enough to show it.
                some, enough = self.rng.permutation(self.region.size) < 2 * FEW, 5 * enough
                gain = self.exchange(np.outer([NEAR, -NEAR], self.units.scale * some))
                if gain > enough * some.mean():
                    gain += self.near_moves(NEAR, enough)
                if self._is_rough(enough):
                    gain += self.smoothed(enough) + (0.0 if turn else self.scan())
            else:
                leaps, gain = self.onto_steps(), self.scan()
                # Where descent did the job, a few random directions are enough to show it.
                if self.wander(1e-4, 2, 0.0) + gain > enough or self._is_rough(enough):
                    gain += self.wander(0.1, 60 + 20 * self.region.size, enough / 100)
                gain += leaps
            gain += self.follow_ray(origin)
            if gain <= enough or start - self.value <= enough:
                return True
        return False

    def _is_rough(self, enough: float) -> bool:
        """Whether the point lies on a plateau or a kink, where slopes say nothing.

        A step a tenth as long bends a smooth cost a hundredth as much, and a kink a tenth.
        """
        assert self.units is not None
        room = np.minimum(self.point - self.region.lower, self.region.upper - self.point)
        reach = np.minimum(np.minimum(self.units.scale, self.width / 10), room) / 4
        steps = np.outer([1, 0.1, 1e-5], reach * self.rng.choice([-1, 1], len(reach)))
        rises = self.cost.at(np.vstack([self.point + steps, self.point - steps])) - self.value
        with np.errstate(invalid="ignore"):
            long, short, _ = rises[:3] + rises[3:]
            return bool(not rises[[2, 5]].any() or not short <= long / 30 + 10 * enough)

    def smoothed(self, enough: float) -> float:
        """Follow slopes taken over long steps, which see every side of a kink, and shorten them."""
        assert self.units is not None
        scale, radius, start = np.minimum(self.units.scale, self.width), 0.1, self.value
        for _ in range(300):
            slope = quadratic(self.cost, self.region, self.point, radius * scale)[0] * scale
            move = -radius * scale * slope / np.abs(slope).max().clip(min=1e-300)
            gain = self.offer(
                [self.feasible(self.point + k * move) for k in 2.0 ** np.arange(-3, 4)]
            )
            promised = radius * np.abs(slope).max()
            if not gain > max(promised / 50, enough):
                radius /= 3
                if not promised > enough:
                    break
        return start - self.value

    def _polish_whole_numbers(self, thorough: bool) -> bool:
        if self.width.max() <= 1:  # All moves are then those of a tabu search.
            self.tabu()
            return True
        for _ in range(50):
            radius = (0.25 if thorough else NEAR) * 2
            while (radius := radius / 2) * self.width.max() > 1:
                self.near_moves(radius)
            self.near_moves(1e-300)
            if not thorough:
                return True
            origin = self.point
            if self.tabu() + self.follow_ray(origin) <= self._rounding:
                return True
        return False
