"""What an estimate may spend, and how `target_mcse` is shared among the terms of a sum.

Independent errors add in squares, so a share is a share of the variance. Each term reports the
error that it has, whatever it was allowed: no margin for safety enters a reported error.
"""

from dataclasses import dataclass

import numpy as np

from pmdecide.target import SPARE_WORK, Advance

# The default of `max_evaluations`, which ends an integral that can't reach its target.
MAX_EVALUATIONS = 2_000_000
# A reported error is itself noisy, so work is planned to land this far inside the target.
AIM = 0.6
# The spare work of an integral that is one of several.
SPARING_WORK = SPARE_WORK / 10
# A gradient costs about this many evaluations.
GRADIENT_COST = 3
# Costly work is planned with less to spare.
COSTLY_AIM = 0.8
# Beyond this error, that of a sum is no longer linear in those of its logs.
LOOSEST_MCSE = 0.1


def equal_share(target_mcse: float, terms: int) -> float:
    """The error allowed to each of so many terms that cost about the same."""
    return target_mcse / float(np.sqrt(terms))


def minor_share(target_mcse: float) -> float:
    """The error allowed to a cheap term, such as a prior's mass: a sixth of the variance."""
    return equal_share(target_mcse, 6)


def remaining_share(target_mcse: float, *errors: float) -> float:
    """What is left for the last term, once the others have these errors.

    It keeps half of the variance at least: it can't make up for a term that missed its own share.
    """
    left = target_mcse**2 - sum(error**2 for error in errors)
    return float(np.sqrt(max(left, target_mcse**2 / 2)))


def weighted_share(target_mcse: float, weight: float) -> float:
    """The error allowed to the log of one term of a sum, which makes up this share of it."""
    return max(target_mcse, min(target_mcse / float(np.sqrt(weight)), LOOSEST_MCSE))


def log_odds_share(target_mcse: float) -> float:
    """The error allowed to a log evidence, where the target is that of a probability.

    A probability moves by at most a quarter of the change in its log odds.
    """
    return 3 * target_mcse


@dataclass
class Budget:
    """The precision asked of one integral, and the evaluations of its target, allowed and spent.

    `spare_work` may go on precision beyond the target.
    """

    target_mcse: float
    max_evaluations: float = MAX_EVALUATIONS
    advance: Advance | None = None
    evaluations: int = 0
    spare_work: float = SPARE_WORK

    @property
    def left(self) -> float:
        return self.max_evaluations - self.evaluations

    def report(self, stage: str) -> None:
        """The work ahead is unknown, so the bar nears its end without reaching it."""
        if self.advance:
            self.advance(stage, 0.1 + 0.9 * self.evaluations / (self.evaluations + 50_000))

    def spend(self, evaluations: int, stage: str) -> None:
        self.evaluations += evaluations
        self.report(stage)
