"""A minimax rule with its certificate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.display.charts import Chart, Mark
from pmdecide.display.content import Cell, Content, Estimate, Sentence, Table
from pmdecide.results import Result
from pmdecide.rules.base import Rule
from pmdecide.rules.table import RiskTable, mixture_words, prior_words
from pmdecide.wording import listed


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Minimax(Result):
    """The rule whose worst risk, or regret, on a grid is least, and the proof.

    Attributes
    ----------
    value, mcse
        The rule's worst risk on the grid, and its Monte Carlo error.
    lower_bound
        The Bayes risk of `prior`. No rule that was considered has a smaller worst risk.
    upper_bound
        The rule's worst risk is no larger. Simulated bounds are widened to 99% confidence.
    rule
        The rule, as a function of observed data. It may be randomised.
    prior
        The least favourable prior: a probability for each grid point.
    risk
        The rule's risk, or regret, at each grid point.
    weights
        For a mixture of given rules, the probability of using each; otherwise None.
    regret
        Whether the values are regrets.
    """

    value: float
    mcse: float
    lower_bound: float
    upper_bound: float
    rule: Rule
    prior: xr.DataArray
    risk: xr.DataArray
    weights: xr.DataArray | None
    regret: bool
    table: RiskTable
    would_change: Sequence[Sentence]

    @property
    def _quantity(self) -> str:
        return "regret" if self.regret else "risk"

    def content(self) -> Content:
        what, grid = self._quantity, self.table.grid
        value = Estimate(self.value, self.mcse, in_units=True)
        if self.weights is None:
            opening = f"On this grid, the least worst {what} that any rule can have is "
        else:
            opening = (
                f"Among these rules and their mixtures, {self._winners()} the least worst {what}: "
            )
        prior = prior_words(self.prior.values.ravel(), grid)
        bounds: list[list[Cell]] = [
            [f"Lower: the prior's Bayes {what}", self._bound(self.lower_bound, np.floor)],
            [f"Upper: the rule's worst {what}", self._bound(self.upper_bound, np.ceil)],
        ]
        tables = [Table(["Bound", "At 99% confidence" if self.mcse else "Value"], bounds)]
        if self.weights is not None:
            rows = zip(
                self.table.names[1:], self.weights.values, self.table.worst()[1:], strict=True
            )
            ranked = sorted(rows, key=lambda row: (-row[1], row[2].value))
            cells: list[list[Cell]] = [
                [str(name), round(float(weight), 3), worst] for name, weight, worst in ranked
            ]
            tables.append(Table(["Rule", "Weight", f"Worst {what} alone"], cells))
        return Content(
            title="Minimax regret" if self.regret else "Minimax",
            conclusion=[opening, value, f". The least favourable prior is {prior}."],
            tables=tables,
            assumptions=[self.table.method],
            checks=self.checks,
            would_change=self.would_change,
        )

    def _bound(self, value: float, outwards: Callable[[float], float]) -> Estimate:
        """A simulated bound keeps no digit that its error would change."""
        unit = 10.0 ** np.floor(np.log10(self.mcse)) if self.mcse else 0.0
        return Estimate(outwards(value / unit) * unit if unit else value, in_units=True)

    def _winners(self) -> str:
        assert self.weights is not None
        weights = dict(zip(self.table.names[1:], self.weights.values, strict=True))
        tied = [name for name in self.table.leaders() if weights.get(name, 1.0) < 1]
        choice = mixture_words(weights)
        return f"{choice} ties with {listed(tied)} for" if tied else f"{choice} has"

    def chart(self) -> Chart:
        weights: Any = [] if self.weights is None else self.weights.values
        return self.table.chart(
            f"Minimax {self._quantity}",
            first=list(compress(self.table.names, [True, *weights])),
            dashed=self.table.names[1:],
            prior=self.prior.values.ravel(),
            level=Mark("Lower bound", self.lower_bound),
            quantity=self._quantity.capitalize(),
        )

    def summary(self) -> pd.DataFrame:
        numbers = {n: getattr(self, n) for n in ("value", "mcse", "lower_bound", "upper_bound")}
        return pd.DataFrame(numbers, index=[self._quantity])

    def datasets(self) -> dict[str, xr.Dataset]:
        arrays = {**self.summary().iloc[0].to_dict(), "prior": self.prior, "risk": self.risk}
        weights = {} if self.weights is None else {"weights": self.weights}
        return {"minimax": xr.Dataset(arrays | weights)}
