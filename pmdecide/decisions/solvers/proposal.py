"""What a solver hands to `assess`: an action, and the others that it must be weighed against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import xarray as xr

from pmdecide.decisions.inputs.actions import Space
from pmdecide.stats.comparison import Scores
from pmdecide.target import Array

REPLICAS = 48
"""Resampled copies of the draws' means, which tell an error to about a tenth."""

FEW_UNITS = 30
"""Up to this many that share a constraint, each replica is solved in full, and is a rival.

Beyond, it is solved by prices and then, if its options are whole, by switches of one or two units.
"""


@dataclass(frozen=True)
class Price:
    """A constraint at the optimum, and what one more unit of slack in it would gain.

    Attributes
    ----------
    level, level_mcse, bound, is_upper, is_chance, too_close
        For one of ``subject_to``: the action's level, what it may be at most (or else at least),
        and whether the draws leave it open on which side of that the action, or a better one, lies.
    """

    name: str
    binding: bool
    value: float = 0.0
    mcse: float = 0.0
    level: float = np.nan
    level_mcse: float = 0.0
    bound: float = np.nan
    is_upper: bool = True
    is_chance: bool = False
    too_close: bool = False


@dataclass(frozen=True, eq=False)
class Replicas:
    """What a solver proposes on resampled draws, or on sections of them.

    Attributes
    ----------
    points, prices
        Shaped (replica, component) and (replica, constraint).
    are_sections
        Whether each had only its share of the draws, and so varies more than the whole does.
    """

    points: np.ndarray
    prices: Array | None = None
    are_sections: bool = False


@dataclass(frozen=True, eq=False)
class Table:
    """The points that were scored for each unit, whose losses add up.

    Attributes
    ----------
    points
        Shaped (unit, option) and sorted in each row. For a list, they are positions in it.
    best
        Each unit's proposed option.
    choose
        What the solver would propose for other mean losses, shaped (replica, unit, option).
    losses
        Under constraints that have been priced into the `scores`, the plain losses. The scores are
        then infinite where a unit breaks a constraint of its own.
    breach
        By how many errors each option breaks the worst of those, shaped (unit, option).
    is_joint
        Whether the units share a constraint or a criterion.
    """

    points: np.ndarray
    scores: Scores
    best: np.ndarray
    choose: Callable[[Array], Replicas]
    losses: Scores | None = None
    breach: Array | None = None
    is_joint: bool = False


@dataclass(frozen=True, eq=False)
class Rivals:
    """Feasible vectors near the proposal, and other local optima, as rows.

    `dust` is the distance to which the search finds each component.
    """

    nearby: Array
    optima: Array
    dust: Array


@dataclass(frozen=True, eq=False)
class Equation:
    """The estimating equation that a closed form solves.

    Attributes
    ----------
    pulls
        Series whose means are zero at the action, shaped (chain, batch, column).
    units
        The unit to which each column belongs.
    action_error
        What the error of the pulls makes of the action, by the delta method.
    feels_tail
        Whether the tail of the loss reaches that error.
    """

    pulls: Array
    units: np.ndarray
    action_error: Array | None = None
    feels_tail: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Proposal:
    """An action, with a `table`, `rivals` or an `equation` by which to judge it.

    Attributes
    ----------
    point
        The action as flat numbers, which `space` decodes. A ready-made loss may have no space.
    series
        Its score, where a closed form has that from the same reading of the draws.
    extremes
        The optimum with the uncertain bounds tightened, and eased, as far as they are in doubt.
    prices
        Without their errors: those of the action set, and then one for each row of each limit.
    bound
        No feasible action has a lower total on these draws.
    columns, facts
        Other statistics for the result's table, and series of others for its text.
    """

    point: np.ndarray
    space: Space | None
    optimum: Literal["exact", "local"]
    method: str
    series: Array | None = None
    table: Table | None = None
    rivals: Rivals | None = None
    equation: Equation | None = None
    replicas: Replicas | None = None
    extremes: Replicas | None = None
    prices: Sequence[Price] = ()
    bound: float | None = None
    columns: Mapping[str, xr.DataArray] = field(default_factory=dict)
    facts: Mapping[str, Any] = field(default_factory=dict)

    def unproved(self) -> "Proposal":
        """The same, where it rests on a structure that only probes have shown."""
        method = f"{self.method} A function's form was inferred from trials, and is not proved."
        return replace(self, optimum="local", bound=None, method=method)
