"""Multistart local search for a vector, on all the draws and on each section of them.

The sections' optima give the search on all the draws its start, and say what gain is mere chance.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pmdecide.errors import ActionError, ConvergenceError
from pmdecide.optimize.constrained import (
    Constraint,
    Cost,
    Region,
    Slacks,
    Units,
    focus_of,
    one_by_one,
    quadratic,
)
from pmdecide.optimize.lines import UnboundedError
from pmdecide.optimize.polynomial import Polynomial
from pmdecide.optimize.vector_search import COARSE, FEW, FINE, NEAR, Search
from pmdecide.target import Array

EDGE_MOVES, FEWEST_ALLOWED = 400, 0.01
"""Random moves, and the share that a constraint of True or False must allow to have an inside."""

COMPARED = 4
"""Sections whose slopes are compared, which is enough for the order of size of their spread."""


def multistart(whole: Search, parts: list[Search], hints: Array, has_limits: bool) -> list[Array]:
    """Leaves each search at its optimum, and returns the other local minima that were met."""
    is_small = whole.region.size <= FEW
    # Many components are explored on one section, which costs a fraction of the whole.
    scout = whole if is_small else replace(parts[0], region=whole.region, slacks=whole.slacks)
    given = [*hints, scout.point, *(_one_alone(whole.region) if is_small else ())]
    starts = [p for p in map(scout.feasible, given) if p is not None]
    tries = 40 * whole.region.size if is_small and whole.slacks.is_linear else 16
    scattered = scout.scattered(tries)
    starts = starts + scattered or _feasible_corners(scout)
    if not starts:
        # What a smoothed constraint just rules out, the real one may just allow.
        nearest, slacks = least_broken(scout, 200), scout.slacks
        slacks.shift += (slacks.unsmoothed(nearest) - slacks(nearest)).clip(0) * slacks.is_smoothed
        if (start := scout.feasible(nearest)) is None:
            return []
        starts = [start]
    if len(scattered) < 0.9 * tries:
        _refuse_creases(scout, starts[-1])
    values = scout.cost.at(np.array(starts))
    found = []
    for start in _spread_out(np.array(starts), values, scout.width, 4 if is_small else 2):
        found.append(replace(scout, point=start, value=scout.cost(start)))
        found[-1].far_moves()
        found[-1].settle(COARSE, rescale=True)
    best = min(found, key=lambda search: whole.cost(search.point))
    if not is_small and not whole.region.integer:
        best.units = Units.at(best.cost, best.region, best.point, best.width)
    whole.width, whole.units = best.width, best.units
    whole.offer([best.point, *starts[:1]])
    for _ in range(3):
        if not whole.region.integer:
            _refocus(whole, parts)
        for part in parts:
            settle_section(part, whole, [search.point for search in found])
        ends = [part.point for part in parts]
        whole.offer([whole.feasible(point) for point in (np.mean(ends, axis=0), *ends)])
        # A gain that is a sliver of what chance gives is not worth the search.
        chance, before = _optimism(whole, parts), whole.value
        if has_limits and not whole.region.integer:
            chance += np.nan_to_num(whole.cost.at(np.array(ends)).std() / np.sqrt(len(ends)))
        whole.noise = chance * (1e-4 if is_small else 1e-2)
        _verify(whole)
        if not before - whole.value > len(parts) * chance + 1e-12 * abs(before):
            break
    whole.refuse_endless()
    if not (whole.region.integer or whole.slacks.has_slope.all()):
        _along_blind_edge(whole, parts)
    return [search.point for search in found] + starts[:1] * bool(whole.slacks.is_smoothed.any())


def _refocus(whole: Search, parts: list[Search]) -> None:
    """Take the units from the draws, since bounds and starts may be of any other size."""
    if whole.region.size <= FEW:
        whole.far_moves()
        whole.scan()
    costs = [part.cost for part in parts[:COMPARED]]
    whole.focus = focus_of(costs, whole.region, whole.point, whole.width)
    whole.units = Units.at(whole.cost, whole.region, whole.point, whole.width, whole.focus)


def _one_alone(region: Region) -> Array:
    """Each component at its most and the rest at their least, which may save a fixed cost."""
    points = np.where(np.eye(region.size, dtype=bool), region.upper, region.lower)
    return points[np.isfinite(points).all(axis=1)]


def settle_section(part: Search, whole: Search, others: list[Array]) -> None:
    """A section's own constraints may allow nothing, and then it comes as close as it can."""
    part.width, part.units = whole.width, whole.units
    part.offer([part.feasible(point) for point in (whole.point, *others)])
    if not np.isfinite(part.value):
        part.point = least_broken(replace(part, point=whole.point), scattered=0)
        part.offer([part.feasible(part.point)])
    if not np.isfinite(before := part.value):
        return
    with suppress(UnboundedError):  # A section may be so by chance, and widens the error.
        part.settle(COARSE)
    # A cost that is made of steps has no slope, and sections that stay put would show no error.
    is_stuck = part.value == before and not part.region.integer
    if is_stuck and not part.slacks.is_smoothed.any():
        part.near_moves(NEAR)


def _along_blind_edge(whole: Search, parts: list[Search]) -> None:
    """Move each section along a constraint that has no slope, which it can't follow by itself.

    At the whole's optimum that edge is level with the cost, whose slope so gives its tangent.
    """
    point, region, scale = whole.point, whole.region, whole.scale
    is_free = (point > region.lower) & (point < region.upper)
    slope = quadratic(whole.cost, region, point, NEAR * scale)[0] * is_free
    plane = Polynomial(point, np.zeros(1), slope[:, None])
    tangent = Constraint("tangent", lambda x: plane(x[None])[0], many=plane)
    inward = slope * scale**2 / (np.linalg.norm(slope * scale) or 1.0)
    for part in parts:
        constraints = part.region.constraints
        sloped = [c for c in constraints if not c.is_stepped and c.slack(point).dtype != bool]
        flat = replace(region, constraints=[*sloped, tangent])
        guide = replace(part, region=flat, slacks=Slacks(flat, part.width), point=point)
        guide.value = guide.cost(point)
        guide.descend(COARSE, rescale=False)
        # Where the edge curves, the tangent leads outside it.
        depths = np.r_[0, np.geomspace(COARSE, 1, 20)]
        part.offer([part.feasible(guide.point + depth * inward) for depth in depths])


def _optimism(whole: Search, parts: list[Search]) -> float:
    """A section's optimum gains on its own draws what it loses on all, if chance is the cause.

    The whole gains from chance as many times less as it has more draws.
    """
    gains = np.array([part.cost(whole.point) - part.value for part in parts])
    with np.errstate(invalid="ignore"):
        both = gains + whole.cost.at(np.array([part.point for part in parts])) - whole.value
    return max(float(np.nan_to_num(both, posinf=0, neginf=0).mean()), 0.0) / max(len(parts) - 1, 1)


def _verify(search: Search) -> None:
    tolerance = FINE if search.region.size <= FEW else 1e-8
    if np.isfinite(search.value) and not search.polish(tolerance):
        raise ConvergenceError(
            "The search kept finding slightly better actions, so it cannot vouch for an optimum. "
            "Tighten the bounds, smooth the loss, or use per= if it is a sum over units."
        )


def _spread_out(points: Array, values: Array, width: Array, count: int) -> list[Array]:
    """The best points, but none beside a better one."""
    chosen: list[Array] = []
    for point in points[np.argsort(values, kind="stable")[: max(np.isfinite(values).sum(), 1)]]:
        if (
            all((np.abs(point - other) > 0.15 * width).any() for other in chosen)
            or len(point) > FEW
        ):
            chosen.append(point)
        if len(chosen) == count:
            break
    return chosen


def least_broken(
    search: Search, scattered: int, within: Region | None = None, which: Sequence[Constraint] = ()
) -> Array:
    """The point that breaks some constraints least, by default all, `within` a region of others."""
    region = replace(search.region, total=None, constraints=which or search.region.constraints)
    slacks, within = Slacks(region, search.width), within or replace(search.region, constraints=())
    sizes = (
        np.abs(
            slacks.slopes(
                search.point, np.ceil(search.width / 8) if region.integer else search.width / 8
            )
        )
        @ search.width
    )

    def excess(points: Array) -> Array:
        slack = slacks.at(points) / np.where(sizes > 0, sizes, 1)
        return np.linalg.norm(np.where(slacks.is_equality, slack, -slack.clip(max=0)), axis=1)

    own = Slacks(within, search.width)
    finder = Search(
        Cost(excess, one_by_one(excess)),
        within,
        own,
        search.width,
        search.rng,
        search.point,
        patience=search.patience // 10,
    )
    finder.offer(
        [finder.feasible(search.point), *finder.scattered(scattered), *_feasible_corners(finder)]
    )
    if not np.isfinite(finder.value) and within.constraints:
        finder.offer([finder.feasible(least_broken(finder, scattered))])
    if 0 < finder.value < np.inf:
        with suppress(UnboundedError):
            finder.far_moves()
            finder.settle(FINE, rescale=True)
    return finder.point


def _feasible_corners(search: Search) -> list[Array]:
    """A tight budget allows little but the least of everything, and True or False shows no way."""
    corners = [x for x in (search.region.lower, search.region.upper) if np.isfinite(x).all()]
    return [point for point in map(search.feasible, corners) if point is not None]


def _refuse_creases(search: Search, point: Array) -> None:
    """A constraint that only touches zero, as a range or a norm does, has no slope along that."""
    region, slacks = search.region, search.slacks
    if region.integer or slacks.is_linear:
        return
    steps = np.outer([1, -1], 1e-4 * search.width)
    up, down = slacks.changes(point, region.clip(point + steps))
    is_broken = slacks.is_equality | (slacks(point) + up < 0)
    is_crease = (((up * down > 0) & is_broken).sum(axis=0) >= 2) & (up * down >= 0).all(axis=0)
    if len(rows := np.flatnonzero(is_crease & ~slacks.is_switch)):
        raise ActionError(
            f"{region.all_constraints[slacks.owner[rows[0]]].name!r} holds only along a crease, "
            "where it touches zero without crossing it, so the search can't follow it. Return "
            "signed differences, one for each equality: np.diff(a) in place of a.max() - a.min()."
        )


def refuse_blind_edges(search: Search) -> None:
    """A constraint that is only True or False has no slope by which to follow its edge.

    Random moves follow it in a few continuous dimensions, if it has an inside.
    """
    region, point = search.region, search.point
    steps = np.ones(region.size) if region.integer else 0.01 * search.width
    for constraint in region.constraints:
        if constraint.slack(point).dtype != bool:
            continue
        beside = region.clip(point + np.vstack([np.diag(steps), -np.diag(steps)]))
        if all(constraint.slack(each).all() for each in beside):
            continue
        if region.size <= (1 if region.integer else FEW):
            # Under heavy tails one component often leads, which reaches the inside from a corner.
            around = region.clip(
                point + steps * search.rng.standard_cauchy((EDGE_MOVES, region.size))
            )
            allowed = [constraint.slack(each) for each in around if (each != point).any()]
            if np.mean(allowed, axis=0).min() >= FEWEST_ALLOWED:
                continue
        raise ActionError(
            f"{constraint.name!r} binds and says only True or False, so the search can't follow "
            "its edge to the optimum. Return the room that is left: budget - a.sum() in place of "
            "a.sum() <= budget. For an equality, use total= or {'type': 'eq', 'fun': ...}."
        )
