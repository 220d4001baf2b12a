"""Ready-made losses. Each brings its own action set and its exact solution.

They work element by element on a labelled variable, and each is also an ordinary
``loss(draws, action)``.
"""

from pmdecide.arguments import published
from pmdecide.decisions.losses.base import Loss
from pmdecide.decisions.losses.estimates import (
    absolute,
    interval,
    linex,
    pinball,
    power,
    squared,
    zero_one,
)
from pmdecide.decisions.losses.selection import false_discovery, hypothesis, rank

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
globals().update({name: published(globals()[name], __name__) for name in __all__})
