"""How a fit was reached, and how far it can be trusted."""

import numpy as np
import pandas as pd

from pmdecide.display.content import Check
from pmdecide.empirical.estimates import Estimates
from pmdecide.empirical.marginal.solution import Solution

# A maximum within this of the highest is a rival explanation of the data.
CLOSE = 2.0
_METHODS = {
    "direct": "No continuous variable is left to integrate, so this is maximum likelihood.",
    "normal": "The latent variables are normal, and are integrated out exactly.",
    "quadrature": "Each group is integrated out by quadrature on {:,} points.",
    "sampled": "The latent variables are integrated out by Monte Carlo, on {:,} draws.",
}


def method_of(solution: Solution) -> str:
    return _METHODS[solution.method].format(solution.effort)


def other_maxima(estimates: Estimates, solution: Solution) -> pd.DataFrame:
    """An angle a whole turn away is not another maximum."""
    hyperparameters, rows = estimates.hyperparameters, []
    for point in solution.others:
        values = hyperparameters.elements(point.hyper[None])[0]
        if not np.allclose(values, estimates.near, rtol=0.01, atol=0):
            rows.append([solution.log_value + point.value, *values[estimates.is_shown]])
    names = np.array(hyperparameters.element_names)[estimates.is_shown]
    return pd.DataFrame(rows, columns=["log_marginal_likelihood", *names])


def checks_of(
    solution: Solution, table: pd.DataFrame, others: pd.DataFrame, target: float
) -> tuple[Check, ...]:
    named = table[~table["derived"]]
    worst, in_log = (named["mcse"] / named["standard_error"]).fillna(0).max(), solution.value_error
    precision = f"error {worst:.1g} standard errors, and {in_log:.1g} in the log; target {target:g}"
    close = int((others["log_marginal_likelihood"] > solution.log_value - CLOSE).sum())
    maxima = f"{len(others)} more found, {close} within {CLOSE:g} of it in the log"
    return (
        Check("Precision", bool(max(worst, in_log) <= 1.2 * target), precision),
        Check("One maximum", not close, maxima if len(others) else "no other was found"),
    )
