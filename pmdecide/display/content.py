"""What a result has to say, as plain data. Text and HTML are both made from this."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    """A number that is shown rounded to its Monte Carlo error.

    `in_units` marks a number in the units of the user's loss, which a report may label with a
    currency. An `mcse` of zero means that the value is exact.
    """

    value: float
    mcse: float = 0.0
    in_units: bool = False


@dataclass(frozen=True)
class Rounded:
    """A number that is shown with the digits that an `error` supports, but without that error."""

    value: float
    error: float = 0.0
    in_units: bool = False


@dataclass(frozen=True)
class Interval:
    """Two ends, shown to about a twentieth of the distance between them."""

    lower: float
    upper: float
    in_units: bool = False


Cell = Estimate | Rounded | Interval | str | int | float | bool | None
Sentence = str | Sequence[Cell]
"""Plain text, or pieces that are formatted and then joined with nothing between them."""


@dataclass(frozen=True)
class Table:
    """Rows, the most important first: a long table is cut from the end.

    `omitted` counts rows that the caller has already left out.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    title: str = ""
    omitted: int = 0


@dataclass(frozen=True)
class Check:
    """A diagnostic. One that makes an answer untrustworthy raises instead of failing here."""

    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return ": ".join(filter(None, [self.name, self.detail]))


@dataclass(frozen=True)
class Advice:
    """A conclusion in parts, so that a report can join a decision with the studies of it.

    Attributes
    ----------
    decision
        Tells one decision from another. A study has that of its decision.
    verdict, reasons
        What to do, and its gain and risk.
    waiting
        For a study, what it gains over deciding now, after its cost.
    is_tied
        Whether that study and deciding now are too close to call.
    """

    decision: str
    verdict: Sentence
    reasons: Sentence
    waiting: float | None = None
    is_tied: bool = False


@dataclass(frozen=True)
class Specification:
    """A model, as a line for each variable. `observations` counts the observed values."""

    likelihood: tuple[str, ...]
    priors: tuple[str, ...]
    definitions: tuple[str, ...]
    observations: int


@dataclass(frozen=True)
class Methods:
    """What a report's methods section says of one result.

    `estimator` is a few sentences. A work that they cite by its key in `references.REFERENCES`,
    as in "bridge sampling (Meng and Wong 1996)", joins the report's references.
    """

    estimator: str
    model: Specification | None = None


@dataclass(frozen=True)
class Content:
    """One result, in the order in which it is shown."""

    title: str
    conclusion: Sentence
    tables: Sequence[Table] = ()
    assumptions: Sequence[Sentence] = ()
    checks: Sequence[Check] = ()
    would_change: Sequence[Sentence] = ()
    is_recommendation: bool = False
    advice: Advice | None = None
