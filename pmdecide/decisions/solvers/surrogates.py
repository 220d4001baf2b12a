"""A vector problem as plain functions of points, on all the draws and on each section of them.

Where probing shows that a mean is linear or quadratic, or that each draw's loss is linear, a
polynomial stands in, and the user's function is not called again until the answer is checked.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from pmdecide.decisions.formulation.calling import unit_of
from pmdecide.decisions.formulation.dependence import dependence_of
from pmdecide.decisions.formulation.limits import EQUAL, Limit, series_of
from pmdecide.decisions.formulation.objective import Goal, Objective
from pmdecide.decisions.formulation.structure import dependence
from pmdecide.decisions.inputs.actions import Box
from pmdecide.decisions.inputs.criteria import Criterion, Quantile, SmoothQuantile
from pmdecide.errors import LossError
from pmdecide.optimize.constrained import DUST, Constraint, Cost, Region, one_by_one
from pmdecide.optimize.polynomial import MISFIT, TRIALS, Function, Polynomial, Probe, is_linear
from pmdecide.optimize.vector_search import FEW
from pmdecide.stats.comparison import without_rounding
from pmdecide.stats.mcse import average, error
from pmdecide.streams import fixed_stream
from pmdecide.target import Array

Cut = tuple[slice, slice]
"""The chains and the draws of a section."""

ALL: Cut = (slice(None), slice(None))

APPROACH = 0.1 ** np.arange(6, 24)
"""Shares of a probe's range on which its rounding may matter, and an action still lie."""

PROBED_CELLS = 2e9
"""Values that the user's function may work on for a polynomial to be found: some ten seconds."""

MOST_CALLS = 5000
"""The same, for one that takes one action at a time."""

SCENARIO_CELLS = 2**25
"""Slopes of every draw's loss, which then take 256 MB."""

GRADIENTS = 15
"""What a search of real numbers spends. A quadratic must cost fewer calls to be worth finding."""


@dataclass(frozen=True, eq=False)
class Scenarios:
    """A criterion of losses that are linear in each draw. Its rows are (draw, unit), flat."""

    losses: Polynomial
    units: int
    weights: Array | None
    criterion: Criterion
    summed: Callable[[Array], Array]

    def __call__(self, points: Array) -> Array:
        losses = self.losses(points).T.reshape(-1, self.units, len(points))
        return self.summed(
            np.average(self.criterion.scores(losses, self.weights), 0, self.weights)
        ).T


@dataclass(frozen=True, eq=False)
class Surrogate:
    """`summed` takes the objective's units to rows, along the last axis but one."""

    objective: Objective
    cuts: Sequence[Cut]
    summed: Callable[[Array], Array]
    polynomial: Polynomial | None = None

    def probed(self, probe: Probe | None) -> "Surrogate":
        objective, size = self.objective, 0 if probe is None else len(probe.low)
        calls = PROBED_CELLS / (objective.sample.size * objective.width)
        if probe is None or size > (
            calls := calls if objective.caller.batched else min(calls, MOST_CALLS)
        ):
            return self
        if objective.criterion is not None:
            if objective.sample.size * self._units * size > SCENARIO_CELLS:
                return self
            found = probe.fit(self._draws)
            return replace(self, polynomial=found) if is_linear(found) else self
        sketch = None
        if (
            size**2 / 2 <= (np.inf if objective.caller.batched else MOST_CALLS)
            and objective.is_drawwise()
        ):
            # What makes components interact is often known, and so shows in any one draw.
            first = replace(objective, sample=replace(objective.sample, weights=None))
            sketch = self._called(first.section(slice(1), slice(1)))
        pairs = calls if probe.integer else min(calls, GRADIENTS * size)
        return replace(self, polynomial=probe.fit(self._means, pairs, sketch))

    def views(self, criterion: Criterion | None = None) -> list[Function]:
        """One function for each cut. A `criterion` takes the place of the objective's own."""
        objective, polynomial = self.objective, self.polynomial
        criterion = criterion or objective.criterion
        if polynomial is None:
            objective = replace(objective, criterion=criterion)
            return [
                self._called(objective if c == ALL else objective.section(*c)) for c in self.cuts
            ]
        if criterion is None:
            return list(
                map(polynomial.rows, np.split(np.arange(len(polynomial.level)), len(self.cuts)))
            )
        places = np.arange(len(polynomial.level)).reshape(*objective.sample.shape, -1)
        weights, views = objective.sample.weights, []
        for cut in self.cuts:
            own = None if weights is None else weights[cut].ravel() / weights[cut].mean()
            losses = polynomial.rows(places[cut].ravel())
            views.append(Scenarios(losses, self._units, own, criterion, self.summed))
        return list(views)

    def errors_at(self, point: Array) -> Array:
        """The Monte Carlo error of each row."""
        objective = self.objective
        series = series_of(objective, point[None], objective.sample.batches(self._units), False)
        series = self.summed(series)[..., 0]
        return without_rounding(error(series), average(series))

    def holds_at(self, point: Array) -> bool:
        """Whether the user's own function agrees with the polynomial there."""
        if self.polynomial is None:
            return True
        function = self._means if self.objective.criterion is None else self._draws
        return _agrees(self.polynomial, function, point)

    @property
    def _is_total(self) -> bool:
        return self.objective.criterion is not None and self.objective.criterion.total

    @property
    def _units(self) -> int:
        return 1 if self._is_total else self.objective.units.size

    def _called(self, objective: Objective) -> Function:
        return lambda points: self.summed(objective.means(points, strict=False)).T

    def _draws(self, points: Array) -> Array:
        losses = self.objective.whole(points)
        return (losses.sum(axis=2) if self._is_total else losses).reshape(-1, len(points)).T

    def _means(self, points: Array) -> Array:
        """The rows of each cut in turn, from one pass over the draws."""
        sample = self.objective.sample
        shares = np.zeros((len(self.cuts), *sample.shape))
        for own, cut in zip(shares, self.cuts, strict=True):
            own[cut] = 1.0 if sample.weights is None else sample.weights[cut]
            own /= own.sum()
        means = np.zeros((len(self.cuts), self.objective.units.size, len(points)))
        with np.errstate(invalid="ignore", over="ignore"):
            for start, columns, tile in self.objective.losses(points):
                means[..., columns] += np.tensordot(
                    shares[..., start : start + tile.shape[1]], tile, 2
                )
            return self.summed(means).reshape(-1, len(points)).T


def _agrees(polynomial: Polynomial, function: Function, point: Array) -> bool:
    """Up to rounding in the value, and in the point itself."""
    near = point * (1 + MISFIT * np.vstack([np.zeros(len(point)), np.eye(len(point))]))
    ours, theirs = polynomial(near), function(point[None])[0]
    least, size = MISFIT**1.5 * np.abs(theirs).max(), np.abs(theirs)
    if (apart := np.ptp(theirs)) > least:
        # A constant that all the rows share must not excuse a misfit as large as their differences.
        size = size.clip(max=apart / np.sqrt(MISFIT))
    rounding = MISFIT * size + np.abs(ours[1:] - ours[0]).sum(axis=0)
    return bool((np.abs(ours[0] - theirs) <= rounding + least).all())


@dataclass(frozen=True, eq=False)
class Views:
    """The problem on all the draws and on each section, with polynomials for what `probe` finds.

    Attributes
    ----------
    losses
        None where the loss is called, in a way that makes use of its units.
    surrogates
        Of the loss, unless it is a regret, and then of each limit.
    """

    goal: Goal
    box: Box
    cuts: Sequence[Cut]
    losses: Sequence[Function] | None
    regions: Sequence[Region]
    surrogates: Sequence[Surrogate]

    @classmethod
    def of(cls, goal: Goal, box: Box, limits: Sequence[Limit], probe: Probe | None) -> "Views":
        region, losses, surrogates = box.region, None, []
        cuts = [ALL, *_sections(goal, limits, region.size)]
        if isinstance(goal, Objective):
            if isinstance(goal.criterion, Quantile) and not region.integer:
                goal = replace(
                    goal, criterion=SmoothQuantile(goal.criterion.level, goal.criterion.total)
                )
            loss = Surrogate(goal, cuts, lambda x: x.sum(axis=-2, keepdims=True)).probed(probe)
            losses, surrogates = None if loss.polynomial is None else loss.views(), [loss]
        each = [
            [_probed(constraint, region, probe)] * len(cuts) for constraint in region.constraints
        ]
        for limit in limits:
            surrogates.append(_surrogate(limit, cuts, region).probed(probe))
            each.append(
                _constraints(limit, surrogates[-1], region) * (len(cuts) if limit.is_known else 1)
            )
        for i, own in enumerate(each):
            if _is_stepped(own[0], region):
                each[i] = [replace(constraint, is_stepped=True) for constraint in own]
        regions = [replace(region, constraints=[own[k] for own in each]) for k in range(len(cuts))]
        return cls(goal, box, cuts, losses, regions, surrogates)

    def cost(self, k: int) -> Cost:
        if self.losses is None:
            return _cost(self.goal.section(*self.cuts[k]) if k else self.goal, self.box)
        loss = self.losses[k]

        def at(points: Array) -> Array:
            return loss(points)[:, 0]

        return Cost(at, one_by_one(at))

    def proofs(self) -> list[bool | None]:
        """Whether each function that probing took for a polynomial is one, the loss first.

        It is None for a function that can't be followed.
        """
        box, stated = self.box, self.regions[0].constraints
        claims = [
            (own.polynomial, dependence(own.objective, box))
            for own in self.surrogates
            if own.polynomial is not None
        ]
        claims += [
            (own.many, dependence_of(own.stated, box))
            for own in stated
            if own.stated is not None and isinstance(own.many, Polynomial)
        ]
        return [
            None if found is None else bool(found.degree <= (1 if polynomial.bend is None else 2))
            for polynomial, found in claims
        ]

    def hide_a_fall(self, point: Array, probe: Probe) -> bool:
        """Whether the loss falls somewhere on the way to the probe's middle, where its fit rises.

        A fit over a vast range loses its slope to rounding, yet is exact at the corner it began in.
        """
        if self.losses is None or not isinstance(loss := self.losses[0], Polynomial):
            return False
        way = (probe.low + probe.high) / 2 - point
        points = np.unique(self.box.region.clip(point + np.outer(APPROACH, way)), axis=0)
        points, real = np.vstack([point, points]), _cost(self.goal, self.box)
        ours, theirs = loss(points)[:, 0], real.at(points)
        falls = theirs < theirs[0] - MISFIT * abs(theirs[0])
        return bool((falls & (ours > ours[0] + MISFIT * abs(theirs[0]))).any())

    def hold_at(self, point: Array) -> bool:
        """Whether the user's own functions agree there with their polynomials."""
        pairs = zip(self.box.region.constraints, self.regions[0].constraints, strict=False)
        return all(own.holds_at(point) for own in self.surrogates) and all(
            _agrees(ours.many, theirs.at, point)
            for theirs, ours in pairs
            if isinstance(ours.many, Polynomial)
        )


def _probed(constraint: Constraint, region: Region, probe: Probe | None) -> Constraint:
    if probe is None or constraint.slack(region.centre()).dtype == bool:
        return constraint
    return replace(constraint, many=probe.fit(constraint.at, most_pairs=FEW**2))


def _is_stepped(constraint: Constraint, region: Region) -> bool:
    """Whether no small step of a few real numbers changes it, at any of some random points."""
    if region.integer or region.size > FEW or isinstance(constraint.many, Polynomial):
        return False
    if constraint.is_smoothed or constraint.slack(region.centre()).dtype == bool:
        return False
    low, high = region.finite_around(region.centre()[None])
    changes, steps = one_by_one(constraint.at), DUST[0] * (high - low)
    points = fixed_stream().uniform(low, high - steps, (TRIALS, region.size))
    return not any(changes(point, (point + steps)[None]).any() for point in points)


def _surrogate(limit: Limit, cuts: Sequence[Cut], region: Region) -> Surrogate:
    """A chance is followed by its margin's quantile. Whole numbers can do without."""
    cuts = [ALL] if limit.is_known else cuts
    if limit.is_chance and limit.margin is not None:
        return Surrogate(limit.margin, cuts, lambda x: x)
    if limit.is_chance and not region.integer:
        raise LossError(
            f"The event {limit.name!r} does not show how near it is to happening, so a search "
            "can't follow its edge. Compare DataArrays that pass through the threshold, as in "
            "demand > stock and not np.maximum(demand - stock, 0) > 0, and combine such "
            "comparisons with &, |, ~, .any() and .all()."
        )
    return Surrogate(limit.objective, cuts, limit.summed)


def _constraints(limit: Limit, surrogate: Surrogate, region: Region) -> list[Constraint]:
    """One for each cut."""
    criterion = surrogate.objective.criterion
    factor, plus = (-limit.sign, limit.sign * limit.bound) if criterion is None else (-1.0, 0.0)
    if region.integer or limit.tolerance == EQUAL:
        plus = plus + limit.tolerance * np.abs(plus)

    def room(level: Function) -> Function:
        if isinstance(level, Polynomial):
            return level.times(factor, plus)
        return lambda points: np.nan_to_num(
            factor * level(points) + plus, nan=-np.inf, posinf=-np.inf, neginf=-np.inf
        )

    exact = smooth = [room(level) for level in surrogate.views()]
    if criterion is not None and not region.integer:
        smooth = [room(level) for level in surrogate.views(SmoothQuantile(criterion.level))]
    return [
        Constraint(limit.name, lambda x, real=real: real(x[None])[0], False, many, many is not real)  # type: ignore[misc]
        for real, many in zip(exact, smooth, strict=True)
    ]


def _cost(goal: Goal, box: Box) -> Cost:
    def at(points: Array) -> Array:
        # Far along an open side, overflow is no fault of the loss.
        is_near = bool(
            (np.isfinite(box.region.upper - box.region.lower) | (np.abs(points) < 100)).all()
        )
        values = goal.means(points, strict=False).sum(axis=0)
        # Nor need it be defined where a move that breaks a constraint is tried.
        odd = points[~np.isfinite(values) & is_near]
        if len(odd := odd[box.region.allows(odd)]):
            goal.means(odd, strict=True)
        return values

    criterion = goal.parts[0].criterion
    if goal.units.size == 1 or (criterion is not None and criterion.total):
        return Cost(at, one_by_one(at))
    unit = unit_of(box, goal.units)
    turn = np.empty(len(unit), int)
    turn[np.argsort(unit, kind="stable")] = np.arange(len(unit)) % (len(unit) // goal.units.size)

    def changes(point: Array, targets: Array) -> Array:
        """One component of every unit moves at once."""
        turns = np.arange(turn.max() + 1)[:, None]
        moved = np.where(turn == turns, targets[:, None], point).reshape(-1, len(point))
        means = goal.means(np.vstack([moved, point]), strict=False)
        with np.errstate(invalid="ignore"):
            rises = (means[:, :-1] - means[:, -1:]).reshape(len(means), len(targets), -1)
        return rises[unit, :, turn].T

    return Cost(at, changes)


def _sections(goal: Goal, limits: Sequence[Limit], size: int) -> list[Cut]:
    """Consecutive parts of the chains, each long enough to have an optimum like the whole's."""
    (chains, draws), criterion = goal.sample.shape, goal.parts[0].criterion
    tails = [np.minimum(limit.bound, 1 - limit.bound).min() for limit in limits if limit.is_chance]
    telling = chains * draws * min([1 - criterion.level if criterion else 1, *tails])
    count = int(np.clip(telling // 20, min(4, chains * draws), 12 if size <= FEW else 8))
    groups = min(chains, count)
    pieces = min(draws, max(1, round(count / groups)))
    cuts = [np.arange(k + 1) * n // k for n, k in [(chains, groups), (draws, pieces)]]
    rows = product(*([slice(*pair) for pair in pairwise(c)] for c in cuts))
    weights = goal.sample.weights
    return [(chain, draw) for chain, draw in rows if weights is None or weights[chain, draw].any()]
