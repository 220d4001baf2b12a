"""The printout and figure of model probabilities."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pmdecide.display.charts import Intervals, Series
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.hypotheses.display import TIE, factor, posterior_series

if TYPE_CHECKING:
    from pmdecide.hypotheses.averaging import ModelProbabilities


def probabilities_content(result: ModelProbabilities) -> Content:
    table = _ranked_models(result)
    best, rows, tied = table.iloc[0], list[list[Cell]](), []
    picks = np.eye(len(table))[np.argsort(-result.log_probability.values, kind="stable")]
    for position, (name, own) in enumerate(table.iterrows()):
        error = result.error_of(picks[0] - picks[position])
        log_bf = best.log_marginal_likelihood - own.log_marginal_likelihood
        if best.log_probability - own.log_probability <= TIE * error:
            tied.append(str(name))
        evidence = Estimate(own.log_marginal_likelihood, own.log_marginal_likelihood_mcse)
        against = factor(log_bf, error) if position else None
        rows.append([str(name), Estimate(own.probability, own.mcse), own.prior, evidence, against])
    verdict = f"{tied[0]} is the most probable model, at "
    if len(tied) > 1:
        verdict = f"Too close to call between {', '.join(tied[:-1])} and {tied[-1]}, at about "
    measure = "log evidence" if result.shared is None else "Relative log evidence"
    headings = ["Model", "Posterior", "Prior", measure, "BF10 (H1: the first)"]
    return Content(
        title="Model probabilities",
        conclusion=[verdict, Estimate(best.probability, best.mcse), "."],
        tables=[Table(headings, rows)],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=["A model that is not on the list, or other widths for the priors."],
    )


def probabilities_chart(result: ModelProbabilities) -> Intervals:
    table = _ranked_models(result)
    series = [
        posterior_series(table["probability"], table["mcse"]),
        Series("Prior", table["prior"].to_numpy()),
    ]
    labels = [str(name) for name in table.index]
    return Intervals(labels, series, "Probability", "Model probabilities", linked=True)


def _ranked_models(result: ModelProbabilities) -> pd.DataFrame:
    return result.summary().sort_values("log_probability", ascending=False, kind="stable")
