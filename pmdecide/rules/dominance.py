"""Dominance among given rules: admissibility, as far as a grid can show it.

A rule is compared with each rival and, by linear programming, with every mixture of them. For one
that survives, a matrix game gives a prior under which it is Bayes. Simulated risks are compared
with a Bonferroni allowance for their errors.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from pmdecide.display.charts import Chart
from pmdecide.display.content import Check, Content
from pmdecide.results import Result
from pmdecide.rules import display
from pmdecide.rules.games import LEAST_GAIN, best_safe_mixture, solve_game
from pmdecide.rules.risk_table import ROUNDING, RiskTable
from pmdecide.target import Array

FALSE_ALARM = 0.002
"""The chance that noise alone makes a rule look better, or worse, at some point."""


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Dominance(Result):
    """Which rules are dominated. A grid cannot prove that the others are admissible.

    Attributes
    ----------
    dominated
        For each rule, whether another rule or a mixture is better somewhere, beyond Monte Carlo
        error, and worse nowhere, within it.
    dominated_by
        For each dominated rule, the weights of the rules that dominate it.
    prior
        For each other rule that has one, a prior on the grid under which none of these rules has
        a smaller Bayes risk, within Monte Carlo error.
    """

    dominated: xr.DataArray
    dominated_by: Mapping[Any, Mapping[Any, float]]
    prior: Mapping[Any, xr.DataArray]
    table: RiskTable

    def verdict(self, name: Hashable) -> str:
        """One rule's standing, in words."""
        self.table.index(name)  # Refuses a name that is no rule's.
        if name not in self.dominated_by:
            return display.NOT_DOMINATED
        return f"dominated by {display.mixture_words(self.dominated_by[name])}"

    def content(self) -> Content:
        return display.dominance_content(self)

    def chart(self) -> Chart:
        return display.risk_chart(
            self.table, "Risk (dominated rules are dashed)", dashed=self.dominated_by
        )

    def summary(self) -> pd.DataFrame:
        rows = {
            name: (name in self.dominated_by, self.verdict(name), name in self.prior)
            for name in self.table.names
        }
        columns = ["dominated", "verdict", "bayes_for_some_prior"]
        return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("rule")

    def datasets(self) -> dict[str, xr.Dataset]:
        names, grid = self.table.names, self.table.grid
        weights = [[self.dominated_by.get(a, {}).get(b, 0.0) for b in names] for a in names]
        none = np.full(len(grid), np.nan)
        priors = [self.prior[n].values.ravel() if n in self.prior else none for n in names]
        arrays = {
            "dominated": self.dominated,
            "weight": xr.DataArray(weights, {"rule": list(names), "by": list(names)}),
            "prior": self.table.label(np.array(priors)),
        }
        return {"dominance": xr.Dataset(arrays)}


def find_dominance(table: RiskTable, checks: tuple[Check, ...], seed: int | None) -> Dominance:
    beaten, priors = {}, {}
    for index, name in enumerate(table.names):
        if (weights := _dominating(table, index)) is not None:
            beaten[name] = {n: float(w) for n, w in zip(table.names, weights, strict=True) if w}
        elif (prior := _bayes_prior(table, index)) is not None:
            priors[name] = table.grid.label(prior)
    dominated = xr.DataArray([name in beaten for name in table.names], {"rule": list(table.names)})
    return Dominance(
        dominated=dominated,
        dominated_by=beaten,
        prior=priors,
        table=table,
        checks=checks,
        random_seed=seed,
    )


def _dominating(table: RiskTable, index: int) -> Array | None:
    """A single rule if one will do, and otherwise the mixture that gains most."""
    count, points = table.value.shape
    rivals, own = np.flatnonzero(np.arange(count) != index), np.eye(count)[index]
    if not len(rivals):
        return None
    # Worse nowhere allows for a look at each point; better somewhere, for each pair of rules too.
    worse, better = stats.norm.isf(FALSE_ALARM / (points * np.array([1, count**2])))

    def dominates(weights: Array) -> bool:
        excess, error = table.contrast(weights - own)
        rounding = ROUNDING * (weights + own) @ abs(table.value)
        return bool(
            (excess <= worse * error + rounding).all()
            and (excess < -better * error - rounding).any()
        )

    excess, error = (part[rivals] for part in table.pairs(index))
    scale = np.maximum(abs(excess).max(axis=0), ROUNDING * abs(table.value[index])) + 1e-300
    gains = -(excess / scale).sum(axis=1)
    hopeful = (excess <= worse * error + 2 * ROUNDING * abs(table.value[index])).all(axis=1)
    for rival in rivals[hopeful][np.argsort(-gains[hopeful], kind="stable")]:
        if dominates(single := np.eye(count)[rival]):
            return single
    for allowance in (0, worse / 4, worse / 2, worse) if error.any() else (0,):
        slack = allowance * error + ROUNDING / 2 * abs(table.value[index])
        found = best_safe_mixture(gains, ((excess - slack) / scale).T)
        # A gain within what the slack itself could buy is rounding, not dominance.
        if found is None or (found @ excess / scale).min() >= -LEAST_GAIN:
            continue
        if dominates(weights := np.insert(found / found.sum(), index, 0)):
            return weights
    return None


def _bayes_prior(table: RiskTable, index: int) -> Array | None:
    """The prior under which the rule leads its best rival by most, if it leads or ties."""
    count, points = table.value.shape
    if count == 1:
        return np.full(points, 1 / points)
    excess, error = (np.delete(part, index, axis=0) for part in table.pairs(index))
    prior = solve_game(excess.T).prior
    slack = 3 * np.sqrt(error**2 @ prior**2) + 1e-8 * abs(table.value[index]) @ prior
    return prior if (excess @ prior >= -slack).all() else None
