"""Checks that a function's prior density at a value is finite.

It is not where ever more of the level set's mass lies towards the edge of a variable's support.
One check looks ahead at each edge, and the other at where the chains went.
"""

from collections.abc import Iterable
from itertools import product

import numpy as np

from pmdecide.errors import ModelError
from pmdecide.hypotheses.equalities.equal import Equality
from pmdecide.hypotheses.family import reader
from pmdecide.inference.level_set import Equations
from pmdecide.model.audit.audited import Audited
from pmdecide.streams import fixed_stream
from pmdecide.target import Array, Target

# A prior's mass on the level set is compared at these distances towards the edge of a variable's
# support, on the log scale, for so many of its coordinates. It is infinite if it falls by less.
EDGES, MAX_EDGES, LEAST_FALL = (10.0, 18.0), 32, 0.05
# So far below the centre's on the log scale, a mass adds nothing even if it stays level for as
# long as floats reach. Newton's method may also overshoot to such places, where masses mean little.
NEGLIGIBLE = 50.0
# A transform is linear in a coordinate if its slope changes by less than this share.
STRAIGHT = 1e-4
# At each edge, this many draws give the place and the spread of the variables below.
DRAWS_BELOW = 16
# Chains have run towards an edge if more than this share of their draws are far along the way.
MAX_ESCAPED = 0.05


def check_finite(
    equality: Equality,
    equations: Equations,
    names: list[str],
    prior: Target,
    centre: Array,
    spread: Array,
) -> None:
    """Refuse a prior whose mass on the level set does not fall off towards the edge of a variable.

    A difference between group effects has such a prior, if their scale has a density above zero at
    zero. With one coordinate held near its edge, the mass is Laplace's approximation in the others.
    """
    audited = equality.audited
    for name in names:
        bounded = _bounded(audited, name, audited.columns([name])[:MAX_EDGES], centre)
        below = [n for n in names if n != name and name in audited.findings.above([n])]
        if not bounded or not all(map(audited.ancestral.can_draw, below)):
            continue
        cases = list(product(bounded, (-1, 1), (0.0, *EDGES)))
        points, spreads = np.tile(centre, (len(cases), 1)), np.tile(spread, (len(cases), 1))
        lower = audited.columns(below)
        for point, own, (column, sign, distance) in zip(points, spreads, cases, strict=True):
            point[column], own[column] = point[column] + sign * distance, 0
            # What lies below it is drawn afresh, so as to follow a funnel.
            drawn = audited.ancestral.draw(
                below, audited.in_space(point[None]), DRAWS_BELOW, fixed_stream()
            )
            values = audited.from_space(drawn[0])[:, lower]
            point[lower], own[lower] = values.mean(axis=0), values.std(axis=0)
        points = equations.projected(points, spreads)
        units = spreads[:, None, equations.columns] / equations.scale
        slopes = np.nan_to_num(equations.slopes(points, (-0.01, 0.01)) * units)
        masses = prior.log_density(np.nan_to_num(points)) + np.log(spreads[:, lower]).sum(axis=1)
        masses -= np.log(np.linalg.svd(slopes, compute_uv=False)).sum(axis=1)
        central, nearer, further = masses.reshape(-1, 3).T
        is_level = np.isfinite(nearer + further) & (further > nearer - LEAST_FALL)
        is_negligible = np.isfinite(central) & (further < central - NEGLIGIBLE)
        if (is_level & ~is_negligible).any():
            raise _infinite(equality, name)


def check_settled(equality: Equality, points: Array, witnesses: Array, centre: Array) -> None:
    """Chains on a prior of infinite mass run towards an edge, until rounding stops them."""
    audited = equality.audited
    beyond = np.maximum(witnesses.min(axis=0) - points, points - witnesses.max(axis=0))
    for column in np.flatnonzero((beyond > EDGES[0]).mean(axis=0) > MAX_ESCAPED):
        name = audited.layout.name_of(int(column))
        if _bounded(audited, name, [int(column)], centre):
            raise _infinite(equality, name)


def _bounded(audited: Audited, name: str, columns: Iterable[int], centre: Array) -> list[int]:
    """Those of a variable's coordinates that lead to an edge, which its transform bends towards.

    The others are in the variable's own units, as are those of a zero sum or an order's first.
    """
    if not audited.images(name):
        return []
    read, found = reader(audited, [name]), []
    for column in columns:
        points = np.tile(centre, (3, 1))
        points[:, column] += (0, 1, 3)
        near, far = np.diff(read(points, fixed_stream(), False)[name], axis=0)
        if not np.linalg.norm(far - 2 * near) < STRAIGHT * np.linalg.norm(far):
            found.append(column)
    return found


def _infinite(equality: Equality, name: str) -> ModelError:
    return ModelError(
        f"The prior density of {equality.name} is infinite, since ever more of it comes from the "
        f"edge of the support of {name!r}. If that is a scale, test it instead, with "
        f"{{{name!r}: 0}}. Or give it a prior that vanishes at the edge."
    )
