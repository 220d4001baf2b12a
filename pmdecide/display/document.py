"""A report as a list of blocks, from which text, HTML, Markdown and LaTeX are all written."""

from collections.abc import Sequence
from dataclasses import dataclass

from pmdecide.display.charts import Chart
from pmdecide.display.content import Check, Content, Sentence
from pmdecide.display.layout import Grid, Piece
from pmdecide.display.style import Style


@dataclass(frozen=True)
class Briefing:
    """What a report shows of a result, where that is more than its printout and its figure.

    Attributes
    ----------
    remarks
        Sentences that open its section.
    tornado, no_tornado
        The figure of what would change the answer, or why there can be none.
    estimator
        What the methods section adds about these.
    listed
        For a decision with units or components, the names in its list of actions, if it has one.
        Any other number that the author names is then a unit's label.
    """

    content: Content
    chart: Chart | None
    remarks: Sequence[Sentence] = ()
    tornado: Chart | None = None
    estimator: str = ""
    no_tornado: str = ""
    listed: Sequence[str] | None = None


@dataclass(frozen=True)
class Heading:
    """Level 2 starts a section, and level 3 a part of one."""

    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    pieces: list[Piece]
    is_note: bool = False


@dataclass(frozen=True)
class Callout:
    """A conclusion. The `verdict`, which is empty for a finding, stands out above the rest."""

    verdict: list[Piece]
    paragraphs: list[list[Piece]]


@dataclass(frozen=True)
class Bullets:
    sentences: list[list[Piece]]


@dataclass(frozen=True)
class Checks:
    verdict: str
    checks: list[Check]


@dataclass(frozen=True)
class Listing:
    """Lines of a model, in a typewriter's font."""

    lines: list[str]


@dataclass(frozen=True)
class Prose:
    """Markdown, which `prose.parse` makes safe."""

    source: str


@dataclass(frozen=True)
class Drawing:
    """One of our charts, which each format draws in its own way."""

    chart: Chart
    style: Style
    description: str


@dataclass(frozen=True, repr=False)
class Snapshot:
    """An author's figure, as it was when the report was made."""

    png: bytes
    pdf: bytes
    inches: float
    description: str


Picture = Drawing | Snapshot
Block = Heading | Paragraph | Callout | Bullets | Checks | Listing | Prose | Grid | Picture


def joined(pieces: Sequence[Piece]) -> str:
    return "".join(map(str, pieces))
