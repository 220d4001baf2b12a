"""A conditional layer that stays right far into the neck of a funnel, where there are no draws.

A normal prior and a normal likelihood give a value the log scale `line - log(cosh(u)) / 2` and the
location `line + line * tanh(u) + line * sech(u)`, where u and the lines are straight in the
parents. That holds for centred and non-centred values alike. Near a neck it holds for any smooth
likelihood, so this form is fitted, by least squares on the target's gradients.
"""

import numpy as np

from pmdecide.batches import map_batches
from pmdecide.inference.flow.conditional import (
    BUMP,
    HINGE,
    Conditional,
    Family,
    Parents,
    Predictor,
    Term,
    joined,
)
from pmdecide.inference.flow.regression import PILOT_CHILDREN, StraightFit
from pmdecide.target import Array

# The least range of a child's log scale, over the draws, that makes a funnel.
LEAST_RANGE = 1.2
# Each parent adds five coefficients to a nonlinear fit on this many draws.
MAX_PARENTS, FITTED_DRAWS = 8, 300
# A bound on the damped steps of one fit. One that has not settled is still a valid proposal.
MAX_ITERATIONS = 60
# Children are fitted apart, so they are shared among the cores in batches of this many.
CHILDREN_AT_A_TIME = 32


def fit_funnel(family: Family, state: Array, gradient: Array) -> Conditional | None:
    """None if no child's scale varies enough to need this layer."""
    if not 0 < family.parents <= MAX_PARENTS:
        return None
    count = len(family.children)
    with np.errstate(all="ignore"):
        pilot = slice(None, None, max(1, state.shape[1] // 500))
        pilot_fit = StraightFit(
            family[:: -(-count // PILOT_CHILDREN)], state[:, pilot], gradient[:, pilot]
        )
    if not np.ptp(pilot_fit.log_scale.fitted, axis=1).max() > LEAST_RANGE:
        return None
    # The form is tested hardest at the ends of the parents' ranges, so those draws are all kept.
    ends = np.argsort(state[family.shared], axis=1)[:, [*range(8), *range(-8, 0)]]
    kept = np.union1d(ends, np.arange(0, state.shape[1], max(1, state.shape[1] // FITTED_DRAWS)))
    state, gradient = state[:, kept], gradient[:, kept]

    def run(part: slice) -> Conditional:
        with np.errstate(all="ignore"):
            return _fit_few(StraightFit(family[part], state, gradient))

    return joined(family, map_batches(run, count, CHILDREN_AT_A_TIME))


def _fit_few(start: StraightFit) -> Conditional:
    family = start.family
    parents = Parents.read(family, start.state)
    shared = np.broadcast_to(parents.shared, (len(start.values), *parents.shared.shape))
    features = np.concatenate([shared, parents.local.swapaxes(0, 1)], axis=1)
    location = start.location.coefficients
    # The five lines: of the log scale, the index, and the three parts of the location.
    guess = [start.log_scale.coefficients, start.centred_log_scale(), location, *[0 * location] * 2]
    lines = _levenberg_marquardt(np.stack(guess, axis=1), features, start.values, start.slopes)

    def terms(power: int, line: int) -> dict[Term, Array]:
        columns = np.split(lines[:, line], range(len(parents.shared), lines.shape[2]), axis=1)
        return dict(zip(family.lines(power), columns, strict=True))

    return Conditional(
        family,
        lines[:, 1],
        Predictor(terms(0, 2) | terms(1, 3) | terms(BUMP, 4)),
        Predictor(terms(0, 0) | {Term(HINGE, None, 1): np.full((len(lines), 1), -0.5)}),
        None,
    )


def _score_error(
    lines: Array, features: Array, values: Array, slopes: Array
) -> tuple[Array, Array]:
    """The target's score less the fit's, in units of the scale, and its derivative in each line."""
    log_scale, index, plain, levelled, bumped = (lines @ features).swapaxes(0, 1)
    level, bump = np.tanh(index), 1 / np.cosh(index)
    precision = np.exp(-log_scale) / np.sqrt(bump)
    residual = (values - plain - level * levelled - bump * bumped) * precision
    by_scale = slopes / precision - residual
    by_index = -0.5 * level * by_scale - precision * bump * (bump * levelled - level * bumped)
    derivatives = [by_scale, by_index, -precision, -precision * level, -precision * bump]
    return slopes / precision + residual, np.stack(derivatives, axis=1)


def _levenberg_marquardt(lines: Array, features: Array, values: Array, slopes: Array) -> Array:
    """Minimise each child's soft absolute error, until it stops falling."""

    def loss(error: Array) -> Array:
        return np.nan_to_num(np.mean(np.sqrt(1 + error**2) - 1, axis=1), nan=np.inf)

    error, derivatives = _score_error(lines, features, values, slopes)
    damping, active = np.full(len(lines), 0.1), np.flatnonzero(np.isfinite(loss(error)))
    for _ in range(MAX_ITERATIONS):
        if not len(active):
            break
        weight, before = (1 + error[active] ** 2) ** -0.25, loss(error[active])
        jacobian = (derivatives[active] * weight[:, None])[:, :, None] * features[active, None]
        jacobian = jacobian.reshape(len(active), -1, values.shape[1])
        gram = jacobian @ jacobian.swapaxes(1, 2) / values.shape[1]
        gram += damping[active, None, None] * np.eye(gram.shape[1])
        slope = jacobian @ (error[active] * weight)[..., None] / values.shape[1]
        tried = lines[active] - np.linalg.solve(gram, slope).reshape(lines[active].shape)
        tried_error, tried_derivatives = _score_error(
            tried, features[active], values[active], slopes[active]
        )
        after = loss(tried_error)
        better = after < before
        moved = active[better]
        lines[moved], error[moved], derivatives[moved] = (
            tried[better],
            tried_error[better],
            tried_derivatives[better],
        )
        stalled = better & (after > 0.99 * before) & (damping[active] < 1e-3)
        damping[active] *= np.where(better, 0.1, 8)
        active = active[(~stalled & (after > 1e-12)) & (damping[active] < 1e6)]
    return lines
