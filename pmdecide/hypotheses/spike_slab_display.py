"""The printout and figure of a spike-and-slab result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pmdecide.display.charts import Intervals, Mark, Series
from pmdecide.display.content import Cell, Content, Estimate, Table
from pmdecide.hypotheses.display import TIE, factor, posterior_series
from pmdecide.wording import listed

if TYPE_CHECKING:
    from pmdecide.hypotheses.spike_slab import SpikeAndSlab

# These keep a printout on one screen.
SHOWN_MODELS, SHOWN_NAMES = 5, 6


def selection_content(result: SpikeAndSlab) -> Content:
    elements: list[list[Cell]] = [
        [name, Estimate(chance, error), prior, factor(log_bf10, log_error)]
        for name, chance, error, prior, log_bf10, log_error in _ranked_elements(result).itertuples()
    ]
    models: list[list[Cell]] = [
        [Estimate(chance, error), len(names), _brief(names)]
        for _, names, chance, error in result.top_models.head(SHOWN_MODELS).itertuples()
    ]
    return Content(
        title="Spike and slab",
        conclusion=_selection_conclusion(result),
        tables=[
            Table(["Element", "P(included)", "Prior", "Inclusion BF10"], elements),
            Table(["Probability", "Size", "Includes"], models, "Most probable sub-models"),
        ],
        assumptions=result.assumptions,
        checks=result.checks,
        would_change=["A wider slab, or a lower prior_inclusion, favours smaller sub-models."],
    )


def selection_chart(result: SpikeAndSlab) -> Intervals:
    table = _ranked_elements(result)
    prior = table["prior_inclusion"].to_numpy()
    series = [posterior_series(table["inclusion"], table["mcse"])]
    is_common = np.ptp(prior) < 1e-12
    return Intervals(
        list(table.index),
        series if is_common else [*series, Series("Prior", prior)],
        "Probability of inclusion",
        "Spike and slab",
        marks=[Mark("Prior", prior[0])] * bool(is_common),
        linked=not is_common,
    )


def _ranked_elements(result: SpikeAndSlab) -> pd.DataFrame:
    return result.summary().sort_values(["inclusion", "log_inclusion_bf10"], ascending=False)


def _selection_conclusion(result: SpikeAndSlab) -> str:
    table = _ranked_elements(result)
    is_tied = (table["inclusion"] - 0.5).abs() <= TIE * table["mcse"]
    kept = list(table.index[(table["inclusion"] > 0.5) & ~is_tied])
    verb = "is" if len(kept) < 2 else "are"
    start = f"{len(kept) or 'None'} of {len(table)} elements {verb} more probably in than out"
    told = f"{start}: {some_of(kept)}." if kept else f"{start}."
    ties = list(table.index[is_tied])
    return f"{told} Too close to call: {some_of(ties)}." if ties else told


def some_of(names: Sequence[str]) -> str:
    return listed(names, SHOWN_NAMES, str)


def _brief(names: Sequence[str]) -> str:
    """The elements of one variable need only their labels."""
    stems = {name.partition("[")[0] for name in names}
    if len(stems) == 1 and all(name.endswith("]") and ", " not in name for name in names):
        return f"{stems.pop()}[{', '.join(name.partition('[')[2][:-1] for name in names)}]"
    return ", ".join(names) or "nothing"
