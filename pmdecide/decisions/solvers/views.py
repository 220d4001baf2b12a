"""A vector problem as plain functions of points, on all the draws and on each section of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from pmdecide.decisions.actions import Box
from pmdecide.decisions.calling import unit_of
from pmdecide.decisions.criteria import Quantile, SmoothQuantile
from pmdecide.decisions.dependence import dependence_of
from pmdecide.decisions.limits import ROUNDING, Limit
from pmdecide.decisions.objective import Goal, Objective
from pmdecide.decisions.solvers.surrogates import ALL, Cut, Surrogate, agrees
from pmdecide.decisions.structure import dependence
from pmdecide.errors import LossError
from pmdecide.optimize.constrained import DUST, Constraint, Cost, Region, one_by_one
from pmdecide.optimize.polynomial import TRIALS, Function, Polynomial, Probe
from pmdecide.optimize.vector_search import FEW
from pmdecide.streams import fixed_stream
from pmdecide.target import Array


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

    def hold_at(self, point: Array) -> bool:
        """Whether the user's own functions agree there with their polynomials."""
        pairs = zip(self.box.region.constraints, self.regions[0].constraints, strict=False)
        return all(own.holds_at(point) for own in self.surrogates) and all(
            agrees(ours.many, theirs.at, point)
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
    if region.integer or limit.tolerance > ROUNDING:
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
