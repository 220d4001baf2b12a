"""Criteria other than the expected loss."""

from dataclasses import dataclass

import numpy as np

from pmdecide.errors import InputError
from pmdecide.stats import location
from pmdecide.target import Array


@dataclass(frozen=True)
class CVaR:
    """The mean of the worst ``1 - level`` share of the losses."""

    level: float

    @property
    def description(self) -> str:
        return f"in the worst {100 * (1 - self.level):.4g}%"

    def scores(self, losses: Array, weights: Array | None) -> Array:
        """Values whose mean over the first axis is the criterion (Rockafellar and Uryasev).

        Unlike the mean of the losses beyond the quantile, this is right when losses tie.
        """
        if not self.level:
            return losses
        columns = np.ascontiguousarray(np.moveaxis(losses, 0, -1))
        with np.errstate(invalid="ignore"):
            threshold = location.quantile(columns, weights, self.level)
            threshold = np.where(np.isfinite(threshold), threshold, 0.0)
            return threshold + np.maximum(losses - threshold, 0) / (1 - self.level)


def cvar(level: float) -> CVaR:
    """A criterion for the risk-averse: the mean of the worst ``1 - level`` share of the losses.

    Parameters
    ----------
    level
        From 0, which is the expected loss, to just under 1. For a utility the worst share is the
        lowest. With ``per=``, each unit is judged by its own worst draws.

    Examples
    --------
    >>> criterion = cvar(0.95)
    """
    if not isinstance(level, int | float | np.number) or not 0 <= level < 1:
        raise InputError(f"level must be at least 0 and below 1, such as 0.95, not {level!r}.")
    return CVaR(float(level))
