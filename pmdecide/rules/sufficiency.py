"""Test a statistic for sufficiency by the factorisation criterion.

A statistic is sufficient exactly when any two data sets with the same value of it have
proportional likelihoods. So such twins are found or made, and their likelihoods compared.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from pmdecide.errors import InputError
from pmdecide.model.likelihood import Likelihood
from pmdecide.model.variables import Values
from pmdecide.numerics.target import Array
from pmdecide.rules.rows import describe
from pmdecide.rules.sample_space import layout_of

Statistic = Callable[[Values], Array]
"""From rows of data to values shaped (rows, size)."""

PAIRS, MIN_PAIRS, STATES = 400, 30, 48
NEWTON_STEPS = 12


def make_twins(
    statistic: Statistic, data: Values, rng: np.random.Generator
) -> tuple[Any, dict[str, Any]]:
    """Rows of `data`, and for each another data set with the same statistic.

    A twin starts as the row with the nearest statistic, and its real values are then moved by
    Newton's method until the statistics agree.
    """
    values = statistic(data)
    spread = np.subtract(*np.quantile(values, [0.75, 0.25], axis=0))
    spread = np.where(spread > 0, spread, 1.0)
    unit = values / spread + 1e-12 * rng.standard_normal(values.shape)
    rows = np.arange(min(PAIRS, len(values)))
    nearest = KDTree(unit).query(unit[rows], k=2)[1]
    others = np.where(nearest[:, 0] == rows, nearest[:, 1], nearest[:, 0])
    twins = {name: value[others] for name, value in data.items()}
    real = {name: value for name, value in twins.items() if value.dtype.kind == "f"}
    layout = layout_of(real)

    def miss(points: Array) -> Array:
        return (statistic(twins | layout.split(points)) - values[rows]) / spread

    points = layout.join(real) if real else np.empty((len(rows), 0))
    tolerance = 1e-12 * (1 + abs(values[rows] / spread))
    with np.errstate(all="ignore"):
        for _ in range(NEWTON_STEPS if real else 0):
            if (abs(missed := miss(points)) <= tolerance).all():
                break
            # Steps in proportion to the values keep positive data positive.
            ways = rng.standard_normal((2 * len(spread) + 2, *points.shape)) * 1e-7 * points
            slopes = np.nan_to_num(np.stack([miss(points + way) - missed for way in ways], -1))
            lengths = np.linalg.pinv(slopes, 1e-7) @ np.nan_to_num(missed)[..., None]
            points = points - np.einsum("rw,wrs->rs", lengths[..., 0], ways)
        matched = (abs(miss(points)) <= tolerance).all(axis=1)
    return rows[matched], {n: v[matched] for n, v in (twins | layout.split(points)).items()}


def check_twins(
    likelihood: Likelihood, states: Values, own: Values | None, first: Values, second: Values
) -> int:
    """Refuse unless each pair's likelihoods keep one ratio; return the number of pairs.

    Every pair is tried in each of `states`, and in its `own` state, where the first is possible.
    """
    count = len(next(iter(first.values())))
    tried = {}
    for name in likelihood.parameters:
        value = states[name][:: max(1, len(states[name]) // STATES)]
        tried[name] = np.broadcast_to(value[:, None], (len(value), count, *value.shape[1:]))
        if own is not None:
            tried[name] = np.concatenate([own[name][None], tried[name]])
    a, b = likelihood.table(tried, first), likelihood.table(tried, second)
    both = np.isfinite(a) & np.isfinite(b)
    with np.errstate(invalid="ignore"):
        slack = 1e-5 + 1e-8 * (abs(a) + abs(b))
        highest = np.where(both, a - b - slack, -np.inf).max(axis=0)
        lowest = np.where(both, a - b + slack, np.inf).min(axis=0)
    possible = np.isfinite(a).any(axis=0) & np.isfinite(b).any(axis=0)
    broken = possible & ((highest > lowest) | (np.isfinite(a) != np.isfinite(b)).any(axis=0))
    if broken.any():
        one, other = (describe({n: v[broken][0] for n, v in d.items()}) for d in (first, second))
        raise InputError(
            f"The statistic is not sufficient for {list(likelihood.parameters)}: the data sets "
            f"({one}) and ({other}) share its value, and their likelihoods are not proportional. "
            "Add to the statistic, or give known parameters one value with at=."
        )
    return int(possible.sum())
