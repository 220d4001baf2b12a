"""How the size of a Bayes factor is put or a probability is put into words, cells and bars."""

from typing import Any

import numpy as np

from pmdecide.display.charts import Series
from pmdecide.display.content import Cell, Estimate

# The grades of Lee and Wagenmakers (2013), after Jeffreys.
GRADES = {100: "extreme", 30: "very strong", 10: "strong", 3: "moderate", 1: "weak"}
# Two numbers within this many standard errors of each other are too close to call.
TIE = 2.0
MAX_LOG = 700.0


def exp(log_value: float) -> float:
    """Infinite beyond the range of a float, with no warning."""
    with np.errstate(over="ignore"):
        return float(np.exp(log_value))


def factor(log_value: float, mcse: float) -> Cell:
    """A ratio with its error. One that no float can hold is written as a power of ten."""
    if abs(log_value) > MAX_LOG:
        return f"10^{log_value / np.log(10):.1f}"
    return Estimate(exp(log_value), exp(log_value) * mcse)


def grade(log_value: float) -> str:
    return next(word for least, word in GRADES.items() if abs(log_value) >= np.log(least))


def probability(log_odds: float, mcse: float) -> Estimate:
    value, rest = np.exp(-np.logaddexp(0, [-log_odds, log_odds]))
    return Estimate(float(value), float(value * rest * mcse))


def posterior_series(probabilities: Any, errors: Any) -> Series:
    chance, reach = np.asarray(probabilities), TIE * np.asarray(errors)
    return Series("Posterior", chance, (chance - reach).clip(0), (chance + reach).clip(max=1))
