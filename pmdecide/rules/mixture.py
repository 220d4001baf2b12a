"""The minimax mixture of given rules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

from pmdecide.display.content import Check
from pmdecide.model.variables import Values
from pmdecide.numerics.games import best_safe_mixture, solve_game
from pmdecide.numerics.target import Array
from pmdecide.rules.base import AnyRule, Choices, Rule, checks_of, choices_of
from pmdecide.rules.solution import Minimax
from pmdecide.rules.table import RiskTable

MISS = 0.005
"""The chance that each simulated bound is wrong."""


class Mixture(Rule):
    """Picks one of several rules at random, whatever the data."""

    def __init__(self, rules: Mapping[Any, AnyRule], weights: Mapping[Any, float]) -> None:
        self.weights = {name: float(weight) for name, weight in weights.items() if weight}
        self._rules = {name: rules[name] for name in self.weights}
        self.checks = self.checks_at({})

    def checks_at(self, designs: Values) -> tuple[Check, ...]:
        return checks_of(self._rules, designs)

    def choices(self, data: Any, rng: np.random.Generator | None = None) -> Choices:
        batch = {dim: data.sizes[dim] for dim in ("chain", "draw") if dim in data.dims}
        each = xr.DataArray(np.ones(tuple(batch.values())), dims=tuple(batch))
        return [
            (each * weight * chance, action)
            for name, weight in self.weights.items()
            for chance, action in choices_of(self._rules[name], data, rng)
        ]


def minimax_mixture(
    table: RiskTable,
    rules: Mapping[Any, AnyRule],
    regret: bool,
    checks: tuple[Check, ...],
    seed: int | None,
) -> Minimax:
    if regret:
        table = _regrets(table)
    game = solve_game(table.value.T)
    (count, points), prior = table.value.shape, game.prior
    weights = _best_elsewhere(table.value, game.weights)
    widened = _with_mixture(table, weights)
    worst, risks, errors = widened.worst()[0], widened.value[0], widened.mcse[0]
    # The weights and prior were chosen on these same errors, so allow for every point and rule.
    allowance = stats.norm.isf(MISS / (points * count))
    return Minimax(
        value=worst.value,
        mcse=worst.mcse,
        lower_bound=min(worst.value, float(((table.value - allowance * table.mcse) @ prior).min())),
        upper_bound=float((risks + allowance * errors).max()),
        rule=Mixture(rules, dict(zip(table.names, weights, strict=True))),
        prior=table.grid.label(prior),
        risk=table.grid.label(risks),
        weights=xr.DataArray(weights, {"rule": list(table.names)}),
        regret=regret,
        table=widened,
        would_change=["Other rules, or parameter values off the grid."],
        checks=checks,
        random_seed=seed,
    )


def _best_elsewhere(risks: Array, weights: Array) -> Array:
    """Of the mixtures with this worst risk, that of least mean risk, so not a dominated one."""
    excess = risks - (weights @ risks).max()
    excess /= abs(excess).max() or 1.0
    better = best_safe_mixture(-excess.mean(axis=1), excess.T)
    is_gain = better is not None and ((weights - better) @ excess).mean() > 1e-6
    return better / better.sum() if better is not None and is_gain else weights


def _regrets(table: RiskTable) -> RiskTable:
    identity = np.eye(len(table.names))
    less_best = identity - identity[table.value.argmin(axis=0)][:, None]
    return replace(
        table,
        value=table.value - table.value.min(axis=0),
        covariance=less_best @ table.covariance @ less_best.mT,
        method=f"{table.method} Regret is against the best of these rules at each point.",
    )


def _with_mixture(table: RiskTable, weights: Any) -> RiskTable:
    """The table with the mixture as its first rule."""
    combine, name = np.vstack([weights, np.eye(len(weights))]), "minimax mixture"
    while name in table.names:
        name += "'"
    return replace(
        table,
        names=(name, *table.names),
        value=combine @ table.value,
        covariance=combine @ table.covariance @ combine.T,
    )
