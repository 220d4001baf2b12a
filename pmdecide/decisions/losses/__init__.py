"""Ready-made losses. Each brings its own action set and its exact solution.

They work element by element on a labelled variable, and each is also an ordinary
``loss(draws, action)``.
"""

from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.losses.estimates import absolute, linex, pinball, power, squared
from pmdecide.decisions.losses.selection import false_discovery, hypothesis, rank
from pmdecide.decisions.losses.windows import interval, zero_one

__all__ = [
    "Loss",
    "absolute",
    "false_discovery",
    "hypothesis",
    "interval",
    "linex",
    "pinball",
    "power",
    "rank",
    "squared",
    "zero_one",
]
