"""Test whether a problem is separable, a sum over its components, and if so solve it as one."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmdecide.batches import spaced
from pmdecide.decisions.formulation.dependence import Dependence, dependence_of
from pmdecide.decisions.formulation.limits import Limit, limits_of
from pmdecide.decisions.formulation.objective import Goal, Objective
from pmdecide.decisions.formulation.problem import Problem
from pmdecide.decisions.formulation.structure import (
    Opaque,
    dependence,
    is_separable,
    terms_of,
    traced,
)
from pmdecide.decisions.inputs.actions import Box, Choices, Plans
from pmdecide.decisions.inputs.constraints import expected
from pmdecide.decisions.inputs.labels import Layout
from pmdecide.decisions.solvers.column_generation import propose_separable
from pmdecide.decisions.solvers.columns import Rows
from pmdecide.decisions.solvers.lines import grid_size, propose_numbers
from pmdecide.decisions.solvers.proposal import Proposal
from pmdecide.errors import InputError
from pmdecide.optimize.constrained import Constraint
from pmdecide.optimize.polynomial import Probe
from pmdecide.optimize.vector_search import FEW
from pmdecide.streams import fixed_stream
from pmdecide.target import Array

MOST_LEVELS = 32
"""Whole numbers for each unit, up to which every draw's loss is held for the risk of a total."""

CHECKED_CELLS = 2**16
"""Units times the points at which their terms are checked: all, for up to a few hundred units."""


def propose_items(
    problem: Problem, goal: Goal, choices: Choices, limits: Sequence[Limit]
) -> Proposal:
    units, last = problem.units, np.full(problem.units.size, len(choices.items) - 1.0)
    trials = Probe(0 * last, last, True, fixed_stream()).trials().astype(int)
    rows = []
    for limit in limits:
        if (own := _rows(limit, units, trials, has_risks=True)) is None:
            raise _no_sum(limit)
        rows.append(own)
    if len(goal.parts) > 1 and (problem.judges_total or not all(own.is_own for own in rows)):
        raise InputError(
            "Candidate losses have a regret for each unit, which units that share a constraint or "
            "a criterion do not. Decide with each loss in turn, and compare with .evaluate()."
        )
    found = propose_separable(goal, choices, units, rows, np.empty((0, units.size)))
    summed = [own for own in rows if isinstance(own.terms.space, Plans)]
    for own in summed:
        if not _stay_apart([own.terms], found):
            raise _no_sum(own.limit)
    return found


def _no_sum(limit: Limit) -> InputError:
    return InputError(
        f"{limit.name!r} is not about each unit, nor about a sum over them, so a list of "
        "actions can't be chosen for each. Keep the dimension of per=, or compare its "
        ".sum() with a number. If the actions are numbers, use dec.Integer."
    )


def propose_by_component(
    problem: Problem, goal: Goal, box: Box, limits: Sequence[Limit], hints: Array, probe: Probe
) -> Proposal | None:
    """A proposal that takes each component by itself, if the loss and constraints allow that."""
    region, trials, each = box.region, probe.trials(), goal
    span = (region.upper - region.lower).max() if region.integer else np.inf
    has_risks = bool(span < MOST_LEVELS)
    if goal.units.size != region.size:
        if not isinstance(goal, Objective) or goal.criterion is not None or goal.is_simulated:
            return None
        if (terms := terms_of(goal, traced(goal), box.layout, trials)) is None:
            return None
        each = terms
    elif problem.judges_total and not has_risks:
        return None
    rows = []
    if limits or region.constraints or problem.judges_total:
        if (not limits and _suits_slopes(box)) or (stated := _as_limits(problem, box)) is None:
            return None
        for limit in (*stated, *limits):
            if (own := _rows(limit, box.layout, trials, has_risks)) is None:
                return None
            rows.append(own)
    shown = _dependences(goal, box, rows[len(rows) - len(limits) :])
    is_proved = all(own is not None for own in shown)
    if not all(own.is_sum for own in shown if own is not None):
        return None
    if not is_proved and region.size <= FEW:  # So few can afford a search that assumes nothing.
        return None
    problem.check_size(int(min(grid_size(each), span + 1)) * region.size // problem.units.size)
    try:
        if rows or problem.judges_total:
            found = propose_separable(each, box, box.layout, rows, hints)
            found = _with_one_total(found, region.total_is_exact)
        else:
            found = propose_numbers(each, box, hints)
        sums = [own.terms for own in rows] + [*each.parts] * (each is not goal)
        if not _stay_apart(sums, found):
            return None
    except Opaque:
        return None
    return found if is_proved else found.unproved()


def _suits_slopes(box: Box) -> bool:
    """A few real numbers are found sooner and finer by slopes, if no constraint may jump."""
    region = box.region
    if region.integer or not region.constraints or not 1 < region.size <= FEW:
        return False
    shown = [dependence_of(own.stated, box) for own in region.constraints if own.stated]
    return all(own is None or own.degree < np.inf for own in shown)


def _dependences(goal: Goal, box: Box, rows: Sequence[Rows]) -> list[Dependence | None]:
    """Of the functions that were taken for sums. One that keeps the units is meant to be one."""
    if box.region.size == 1:
        return []
    found = [dependence_of(own.stated, box) for own in box.region.constraints if own.stated]
    if goal.units.size != box.region.size:
        found.append(dependence(goal.parts[0], box))
    for own in rows:
        limit, is_summed = own.limit, own.terms is not own.limit.objective
        whole = limit.margin if is_summed and limit.is_chance else None
        if (shown := dependence(whole or limit.objective, box)) is not None or is_summed:
            found.append(shown)
    return found


def _stay_apart(sums: Sequence[Objective], found: Proposal) -> bool:
    """Whether the terms are still each unit's own at the answer, and at the points searched."""
    table, size = found.table, len(found.point)
    assert table is not None
    is_finite = np.isfinite((table.losses or table.scores).means())
    searched = np.where(is_finite, table.points, found.point[:, None]).T
    points = np.vstack([found.point, spaced(searched, max(CHECKED_CELLS // size, 3))])
    return size == 1 or all(is_separable(own, size, points) for own in sums)


def _rows(limit: Limit, units: Layout, trials: Array, has_risks: bool) -> Rows | None:
    """The limit by a term for each unit, if it has such. `has_risks` allows a chance on a total."""
    objective = limit.objective
    is_listed = isinstance(objective.space, Choices) and not isinstance(objective.space, Plans)
    if is_listed or units.size == 1:
        return Rows(limit, objective, units)
    if objective.units.dims[: len(units.dims)] == units.dims:
        is_apart = objective.units.shape[: len(units.dims)] == units.shape
        return (
            Rows(limit, objective, units)
            if is_apart and is_separable(objective, units.size, trials)
            else None
        )
    if not limit.is_chance:
        terms = terms_of(objective, traced(objective), units, trials)
    elif has_risks and limit.margin is not None and not limit.is_known:
        terms = terms_of(limit.margin, limit.traced_margin, units, trials)
    else:
        return None
    return None if terms is None else Rows(limit, terms, units)


def _as_limits(problem: Problem, box: Box) -> list[Limit] | None:
    """The action set's own total and constraints, if each is one number that is at least zero."""
    region, found = box.region, []
    if region.total is not None:
        spent = problem.objective(lambda _, action: action, box, box.layout, "total", is_known=True)
        name, total = region.all_constraints[0].name, np.array([region.total])
        found = [Limit(name, spent, Layout({}), total, sign, False, 0.0) for sign in (1, -1)]
        found = found[: 1 + region.total_is_exact]
    for constraint in region.constraints:
        first = constraint.slack(region.centre())
        if constraint.equality or first.dtype == bool or len(first) != 1:
            return None

        def slack(_: object, action: object, own: Constraint = constraint) -> float:
            return own.slack(box.layout.flat(action, "the action"))[0]

        found += limits_of(problem, {constraint.name: expected(slack, at_least=0)})
    return found


def _with_one_total(found: Proposal, is_exact: bool) -> Proposal:
    """An exact total was solved as two bounds. More of it eases one and tightens the other."""
    if not is_exact:
        return found
    assert found.replicas is not None
    assert found.replicas.prices is not None
    (upper, lower, *others), each = found.prices, found.replicas.prices
    return replace(
        found,
        prices=[replace(upper, binding=True, value=upper.value - lower.value), *others],
        replicas=replace(found.replicas, prices=np.c_[each[:, 0] - each[:, 1], each[:, 2:]]),
    )
