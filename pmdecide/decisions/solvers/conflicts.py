"""Refuse a vector problem: name the constraints that conflict, or that no search can follow."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pmdecide.decisions.limits import Limit, first_conflict, infeasible, shortfall
from pmdecide.errors import ActionError, InfeasibleError
from pmdecide.optimize.constrained import Constraint, Cost, Region, Slacks, one_by_one
from pmdecide.optimize.lines import UnboundedError
from pmdecide.optimize.vector_search import FEW, FINE, Search
from pmdecide.stats.mcse import average
from pmdecide.target import Array

TRIALS, FEWEST_ALLOWED = 400, 0.01
"""Random moves, and the share that a constraint of True or False must allow to have an inside."""


def conflict(search: Search, limits: Sequence[Limit]) -> ActionError:
    """Which constraints conflict, and by how much. The total is part of the action set."""
    constraints, found = search.region.constraints, {}

    def closest(last: int, others: list[int]) -> Array:
        if (last, *others) not in found:
            region = replace(search.region, constraints=[constraints[i] for i in others])
            found[last, *others] = least_broken(search, 50, region, [constraints[last]])
        return found[last, *others]

    def fails(last: int, others: list[int]) -> bool:
        region = replace(search.region, constraints=[constraints[i] for i in (*others, last)])
        near = closest(last, others)
        points = near, Slacks(region, search.width).restored(near, search.width)
        return all(point is None or region.broken(point) for point in points)

    last, others = first_conflict(len(constraints), fails) if constraints else (0, [])
    if not constraints or not fails(last, others):
        return InfeasibleError(
            "No feasible action with a finite loss was found. Widen the bounds, use a finite "
            "penalty, or give a feasible baseline to start from."
        )
    constraint, point = constraints[last], closest(last, others)
    if (which := last - len(constraints) + len(limits)) >= 0:
        limit = limits[which]
        words = limit.shortfall(
            average(limit.series(point[None], limit.objective.sample.batches(limit.rows.size)))[
                :, 0
            ]
        )
    elif (slack := constraint.slack(point)).dtype == bool:
        words = f"{constraint.name!r} was never found to be True"
    else:
        worst = slack[(np.abs(slack) if constraint.equality else -slack).argmax()]
        words = shortfall(constraint.name, "level", worst, 0.0, np.sign(worst))
    names = [constraints[i].name for i in others]
    if search.region.total is not None:
        free = replace(
            search,
            region=replace(search.region, total=None, constraints=[constraints[i] for i in others]),
        )
        if (
            not constraint.at(least_broken(free, 50, free.region, [constraint])[None]).min()
            <= constraint.at(point[None]).min()
        ):
            names.insert(0, search.region.all_constraints[0].name)
    return infeasible(constraint.name, names, words)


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
        [finder.feasible(search.point), *finder.scattered(scattered), *feasible_corners(finder)]
    )
    if not np.isfinite(finder.value) and within.constraints:
        finder.offer([finder.feasible(least_broken(finder, scattered))])
    if 0 < finder.value < np.inf:
        with suppress(UnboundedError):
            finder.far_moves()
            finder.settle(FINE, rescale=True)
    return finder.point


def feasible_corners(search: Search) -> list[Array]:
    """A tight budget allows little but the least of everything, and True or False shows no way."""
    corners = [x for x in (search.region.lower, search.region.upper) if np.isfinite(x).all()]
    return [point for point in map(search.feasible, corners) if point is not None]


def refuse_creases(search: Search, point: Array) -> None:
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
            around = region.clip(point + steps * search.rng.standard_cauchy((TRIALS, region.size)))
            allowed = [constraint.slack(each) for each in around if (each != point).any()]
            if np.mean(allowed, axis=0).min() >= FEWEST_ALLOWED:
                continue
        raise ActionError(
            f"{constraint.name!r} binds and says only True or False, so the search can't follow "
            "its edge to the optimum. Return the room that is left: budget - a.sum() in place of "
            "a.sum() <= budget. For an equality, use total= or {'type': 'eq', 'fun': ...}."
        )
