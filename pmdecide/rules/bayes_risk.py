"""The risk of decision rules, averaged over the model's prior."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmdecide.display.charts import Chart
from pmdecide.display.content import Content, Estimate, Table
from pmdecide.display.progress import progress
from pmdecide.model.simulate import Simulator
from pmdecide.results import RandomSeed, Result, resolve_seed
from pmdecide.rules.base import AnyRule
from pmdecide.rules.comparison import Comparison, named_rules
from pmdecide.rules.limits import MAX_VALUES, check_comparison, check_draws
from pmdecide.rules.rows import read_grid
from pmdecide.rules.table import RiskTable
from pmdecide.wording import listed


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BayesRisk(Result):
    """The expected loss of each rule over the prior and the data.

    Attributes
    ----------
    value, mcse
        The Bayes risk and its Monte Carlo error, along `rule`.
    best
        The rule of least Bayes risk, followed by any that Monte Carlo error can't tell from it.
    """

    value: xr.DataArray
    mcse: xr.DataArray
    best: tuple[Any, ...]
    table: RiskTable

    def difference(self, rule: Any, baseline: Any) -> xr.Dataset:
        """The `value` of one rule's risk less another's, and its `mcse` from the paired data."""
        return self.table.difference(rule, baseline)

    def content(self) -> Content:
        table, first = self.table, self.table.index(self.best[0])
        risks, (excess, error) = table.worst(), table.pairs(first)
        rows = [
            [
                str(table.names[i]),
                risks[i],
                None if i == first else Estimate(excess[i, 0], error[i, 0], True),
            ]
            for i in np.argsort(table.value[:, 0], kind="stable")
        ]
        if len(rows) == 1:
            claim = "has a Bayes risk of"
        else:
            claim = f"{'has' if len(self.best) == 1 else 'tie for'} the least Bayes risk:"
        return Content(
            title="Bayes risk",
            conclusion=[f"{listed(self.best)} {claim} ", risks[first], "."],
            tables=[Table(["Rule", "Bayes risk", "Above the best"], rows)] if len(rows) > 1 else [],
            assumptions=[table.method],
            checks=self.checks,
            would_change=["Another prior. risk() shows each rule at each parameter value."],
        )

    def chart(self) -> Chart:
        return self.table.chart("Bayes risk", quantity="Bayes risk")

    def summary(self) -> pd.DataFrame:
        return self.datasets()["bayes_risk"].to_dataframe()

    def datasets(self) -> dict[str, xr.Dataset]:
        return {"bayes_risk": xr.Dataset({"value": self.value, "mcse": self.mcse})}


def bayes_risk(
    rules: Mapping[Any, AnyRule] | AnyRule,
    loss: Any,
    *,
    actions: Any = None,
    draws: int = 100_000,
    executor: Executor | None = None,
    max_values: float = MAX_VALUES,
    model: Any = None,
    random_seed: RandomSeed = None,
    progressbar: bool = True,
    backend: str | None = None,
) -> BayesRisk:
    """The risk of each rule, averaged over the model's prior, which must be proper.

    Parameters
    ----------
    rules, loss, actions, executor, max_values, model, random_seed, progressbar, backend
        As for `risk`.
    draws
        The number of parameter values to draw, each with one data set.

    Returns
    -------
    BayesRisk
    """
    rules, draws, seed = named_rules(rules), check_draws(draws), resolve_seed(random_seed)
    simulator = Simulator(model, (), backend)
    simulator.require(simulator.free)
    check_comparison(1, draws, simulator.width, len(rules), max_values)
    comparison = Comparison.of(rules, loss, actions, simulator, read_grid({}, simulator))
    with progress("Bayes risk", progressbar) as advance:
        table, tails = comparison.simulated(draws, seed, executor, advance)
    return BayesRisk(
        value=table.label(table.value),
        mcse=table.label(table.mcse),
        best=tuple(table.leaders()),
        table=table,
        checks=(*comparison.checks, *tails),
        random_seed=seed,
    )
