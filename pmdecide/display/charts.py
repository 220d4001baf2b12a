"""Figures as plain data. `figures.draw` turns one into matplotlib artists."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from numpy.typing import ArrayLike

from pmdecide.display.content import Sentence


@dataclass(frozen=True)
class Series:
    """One value for each label of an `Intervals`, with an optional interval about it."""

    name: str
    value: ArrayLike
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None


@dataclass(frozen=True)
class Mark:
    """A labelled line across the axes, or a shaded band from `at` to `until`."""

    name: str
    at: float
    until: float | None = None


@dataclass(frozen=True)
class Intervals:
    """A row for each label. `linked` joins a label's values across series, as shrinkage does.

    Rows keep their order, unless there are too many to name: then they are sorted by the first
    series that has a value there. `highlight` lists the labels to stress. `notes` has a heading
    and a word for each row, which stand to the right. A `remark` stands below the title. With an
    `origin`, each value is a bar from there. `in_action_units` says that the values are actions.
    """

    labels: Sequence[str]
    series: Sequence[Series]
    value_label: str
    title: str = ""
    marks: Sequence[Mark] = ()
    highlight: Sequence[str] = ()
    linked: bool = False
    in_units: bool = False
    notes: tuple[str, Sequence[str]] | None = None
    remark: Sentence = ""
    origin: float | None = None
    in_action_units: bool = False


@dataclass(frozen=True)
class Curve:
    """A line with an optional band. Style "mass" draws probabilities, on an axis of their own.

    Style "band" draws the band alone, "cloud" many faint points, "centre" points that stand out
    from a cloud, and "stressed" a broad grey line beneath the others.
    """

    name: str
    x: ArrayLike
    y: ArrayLike
    lower: ArrayLike | None = None
    upper: ArrayLike | None = None
    style: Literal[
        "line", "dashed", "points", "filled", "mass", "band", "cloud", "centre", "stressed"
    ] = "line"


@dataclass(frozen=True)
class Curves:
    """Curves over one numeric axis. `in_units` says that y is in the units of the user's loss.

    Put the most important first: only the first few get a colour and a line in the legend.
    Curves of one name share both. `in_action_units` says that x is an action, and `x_in_units`
    that x is in the units of the loss.
    """

    curves: Sequence[Curve]
    x_label: str
    y_label: str
    title: str = ""
    x_marks: Sequence[Mark] = ()
    y_marks: Sequence[Mark] = ()
    log_x: bool = False
    in_units: bool = False
    log_y: bool = False
    remark: Sentence = ""
    in_action_units: bool = False
    x_in_units: bool = False


Chart = Intervals | Curves
