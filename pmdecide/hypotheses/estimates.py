"""Estimates of the tested effects: averaged over sub-models, or given that each is included."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from pmdecide.hypotheses.inclusion_prior import Included
from pmdecide.hypotheses.switches import NONE
from pmdecide.model.elements import element_names
from pmdecide.model.variables import Labels
from pmdecide.stats.mcse import mean_error
from pmdecide.target import Array

COLUMNS, QUANTILES = ["mean", "mcse", "sd", "2.5%", "97.5%"], (0.025, 0.975)
# Fewer draws than this do not reach the quantiles.
FEWEST_DRAWS = 100


@dataclass(frozen=True)
class Sample:
    """Weighted draws of the averaged posterior, and the sub-model of each."""

    values: Mapping[str, Any]
    included: Included
    log_weights: Array


def estimates(
    sample: Sample, owners: Mapping[str, Any], labels: Labels, *, conditional: bool
) -> pd.DataFrame:
    """A row for each element that a switch owns. It is NaN if too few draws include it."""
    names = np.concatenate([element_names(name, labels) for name in owners])
    owner = np.concatenate([np.ravel(own) for own in owners.values()])
    draws = np.hstack([sample.values[name].reshape(len(sample.included), -1) for name in owners])
    table = np.full((len(names), len(COLUMNS)), np.nan)
    for switch in np.setdiff1d(owner, NONE):
        rows, own = sample.included[:, switch] | (not conditional), owner == switch
        if rows.sum() >= FEWEST_DRAWS:
            table[own] = _summary(draws[np.ix_(rows, own)], softmax(sample.log_weights[rows]))
    return pd.DataFrame(table, pd.Index(names.tolist(), name="element"), COLUMNS)[owner != NONE]


def _summary(draws: Array, weights: Array) -> Array:
    mean = weights @ draws
    mcse = mean_error((len(draws) * weights[:, None] * (draws - mean))[None])
    ends = np.quantile(draws, QUANTILES, axis=0, weights=weights, method="inverted_cdf")
    return np.column_stack([mean, mcse, np.sqrt(weights @ (draws - mean) ** 2), *ends])
