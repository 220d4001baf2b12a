"""The limit on the work of empirical Bayes, counted in evaluations of the model's density.

Searches, samplers and bridges nest several deep here, and a limit on each loop leaves their product
unlimited. So the density itself keeps the count, for whichever `limited` block it is called in.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from pmdecide.errors import LimitError

# By default: about two minutes of one core, but no fewer evaluations than a large model needs, and
# no more than a small one can have any use for.
MAX_WORK, FEWEST_EVALUATIONS, MOST_EVALUATIONS = 4e10, 200_000, 20_000_000
# The limit on memory: 2.4 GB for a set of draws, or for a table of likelihoods.
MAX_VALUES = 300_000_000


@dataclass
class _Account:
    task: str
    limit: float
    spent: int = 0


_account: ContextVar[_Account | None] = ContextVar("account", default=None)


def default_limit(work: int) -> int:
    """For a density of which one evaluation takes this much `work`."""
    return int(np.clip(MAX_WORK / max(work, 1), FEWEST_EVALUATIONS, MOST_EVALUATIONS))


@contextmanager
def limited(task: str, max_evaluations: float) -> Iterator[None]:
    """`task` completes the phrase "the limit on work was reached while"."""
    token = _account.set(_Account(task, max_evaluations))
    try:
        yield
    finally:
        _account.reset(token)


def spend(evaluations: int) -> None:
    if (account := _account.get()) is None:
        return
    account.spent += evaluations
    if account.spent > account.limit:
        raise LimitError(
            f"The limit on work, {account.limit:,.0f} evaluations of the model's density, was "
            f"reached while {account.task}. Very vague priors on the variables that are integrated "
            "out make that slow. Narrow them, or raise target_mcse or max_evaluations."
        )
