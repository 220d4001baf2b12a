"""What a report says, and in what order: one recommendation, the author's parts, the methods."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pmdecide.display import document as doc
from pmdecide.display.charts import Chart, Curves
from pmdecide.display.content import (
    Advice,
    Cell,
    Content,
    Estimate,
    Methods,
    Rounded,
    Sentence,
    Specification,
)
from pmdecide.display.html import LABEL_WIDTH
from pmdecide.display.labels import printable
from pmdecide.display.layout import Piece, lay_out, sentence
from pmdecide.display.references import cited_in
from pmdecide.display.style import Style
from pmdecide.wording import listed, uncapitalised

MONTE_CARLO = (
    "A number after ± is a Monte Carlo standard error: how much the figure would move if the "
    "simulation were run again. It is not the uncertainty about the outcome."
)


@dataclass(frozen=True, eq=False)
class Section:
    """One result in a report."""

    briefing: doc.Briefing
    heading: str
    style: Style
    methods: Methods | None
    random_seed: int | None

    @property
    def content(self) -> Content:
        return self.briefing.content

    @property
    def advice(self) -> Advice:
        """A conclusion that is not given in parts is all verdict."""
        return self.content.advice or Advice(str(id(self)), self.content.conclusion, "")

    def words(self, text: Sentence) -> list[Piece]:
        return sentence(text, self.style)


def outline(
    parts: Sequence[Section | doc.Block], versions: Mapping[str, str], max_rows: int
) -> list[doc.Block]:
    sections = [part for part in parts if isinstance(part, Section)]
    openings: dict[Section, list[doc.Block]] = {
        section: [doc.Callout([], [section.words(section.content.conclusion)])]
        for section in sections
    }
    blocks: list[doc.Block] = []
    for group in (groups := _by_decision(sections)):
        callout, own = _recommendation(group)
        openings |= own
        if blocks:
            openings[group[0]].insert(0, callout)
        else:
            blocks.append(callout)
    if len(groups) > 1:
        first, *others = (group[0].heading for group in groups)
        note = f"That is for {_quoted(first)}. See also {listed(others, 4, _quoted)}."
        blocks.append(doc.Paragraph([Piece(note)], is_note=True))
    if doubted := [s.heading for s in sections if not all(c.passed for c in s.content.checks)]:
        warning = f"A check needs attention under {listed(doubted, 4, _quoted)}."
        blocks.append(doc.Paragraph([Piece(warning)]))
    said: dict[str, str] = {}
    for part in parts:
        blocks += (
            _section(part, openings[part], said, max_rows) if isinstance(part, Section) else [part]
        )
    return [*blocks, *_methods(sections, versions)] if sections else blocks


def _quoted(heading: str) -> str:
    return f"“{heading}”"


def _by_decision(sections: Sequence[Section]) -> list[list[Section]]:
    """Each decision, followed by the studies of it."""
    groups: dict[Any, list[Section]] = {}
    advising = [section for section in sections if section.content.is_recommendation]
    for section in sorted(advising, key=lambda s: s.advice.waiting is not None):
        is_second = section.advice.waiting is None and section.advice.decision in groups
        groups.setdefault(section if is_second else section.advice.decision, []).append(section)
    # Beside a decision, a conclusion such as a cost-effectiveness analysis's is a finding.
    decisions = [group for group in groups.values() if group[0].content.advice is not None]
    return decisions or list(groups.values())


def _recommendation(group: list[Section]) -> tuple[doc.Callout, dict[Section, list[doc.Block]]]:
    """One verdict for a decision and its studies, and what is left to open each one's section."""
    decision = group[0] if group[0].advice.waiting is None else None
    studies = [section for section in group if section is not decision]
    best = max(studies, key=lambda study: study.advice.waiting or 0.0, default=None)
    openings: dict[Section, list[doc.Block]] = {section: [] for section in group}
    for study in studies:
        openings[study] = [doc.Paragraph(study.words(study.advice.reasons))]

    if best is not None and not best.advice.is_tied and (best.advice.waiting or 0.0) > 0:
        reasons, errors = _errors_apart(best.advice.reasons)
        openings[best] = [doc.Paragraph(best.words(errors), is_note=True)] * bool(errors)
        paragraphs = [best.words(reasons)]
        if decision is not None:
            first, *rest = _cells(decision.advice.verdict)
            today = ["If you must decide today: ", uncapitalised(first), *rest]
            paragraphs.append(decision.words([*today, " ", *_cells(decision.advice.reasons)]))
        return doc.Callout(best.words(best.advice.verdict), paragraphs), openings

    aside = []
    if best is not None:
        aside = sentence(
            "Whether it pays to learn more first is too close to call."
            if best.advice.is_tied
            else "Learning more first does not pay, at the costs that were given."
        )
    if decision is None:
        verdict = "Decide now." if not best or not best.advice.is_tied else "Too close to call."
        return doc.Callout(sentence(verdict), [aside]), openings
    paragraphs = [decision.words(decision.advice.reasons), aside]
    paragraphs = [pieces for pieces in paragraphs if doc.joined(pieces)]
    if decision.content.advice is None:  # All of it in bold would stress nothing.
        return doc.Callout(
            sentence("Recommendation"), [decision.words(decision.advice.verdict)]
        ), openings
    return doc.Callout(decision.words(decision.advice.verdict), paragraphs), openings


def _cells(text: Sentence) -> list[Any]:
    return [text] if isinstance(text, str) else list(text)


def _errors_apart(text: Sentence) -> tuple[list[Cell], list[Cell]]:
    """In a recommendation, a number after ± would be taken for the risk."""
    cells = _cells(text)
    estimates = [cell for cell in cells if isinstance(cell, Estimate) and cell.mcse]
    errors: list[Cell] = ["With their Monte Carlo errors, the recommendation's figures are "]
    errors += [cell for estimate in estimates for cell in (estimate, "; ")]
    plain = [Rounded(c.value, c.mcse, c.in_units) if isinstance(c, Estimate) else c for c in cells]
    return plain, [*errors[:-1], "."] if estimates else []


def _section(
    section: Section, opening: list[doc.Block], said: dict[str, str], max_rows: int
) -> Iterator[doc.Block]:
    """`said` has each sentence so far, with the heading that it stands under."""
    briefing = section.briefing
    layout = lay_out(section.content, LABEL_WIDTH, section.style, max_rows)

    def is_new(text: str) -> bool:
        return said.setdefault(text, section.heading) == section.heading

    def bullets(sentences: list[list[Piece]]) -> list[doc.Block]:
        new = [pieces for pieces in sentences if is_new(doc.joined(pieces))]
        earlier = Counter(said[doc.joined(pieces)] for pieces in sentences if pieces not in new)
        for heading, count in earlier.items():
            points = f"{count} points" if count > 1 else "One point"
            holds = "hold" if count > 1 else "holds"
            new.append([Piece(f"{points} under {_quoted(heading)} {holds} here too.")])
        return [doc.Bullets(new)] if new else []

    yield doc.Heading(section.heading)
    yield from opening
    if briefing.remarks:
        yield doc.Paragraph([p for remark in briefing.remarks for p in section.words(remark)])
    yield from _drawing(briefing.chart, section)
    yield from layout.tables
    if layout.would_change or briefing.tornado:
        yield doc.Heading("What would change the answer", 3)
        yield from bullets(layout.would_change)
        yield from _drawing(briefing.tornado, section)
    if layout.assumptions:
        yield doc.Heading("Assumptions", 3)
        yield from bullets(layout.assumptions)
    # A result carries the checks of those that it was built on.
    if checks := [check for check in layout.checks if is_new(str(check)) or not check.passed]:
        repeated = len(layout.checks) - len(checks)
        yield doc.Checks(layout.verdict + f", {repeated} shown above" * bool(repeated), checks)


def _drawing(chart: Chart | None, section: Section) -> list[doc.Block]:
    if chart is None:
        return []
    axis = chart.y_label if isinstance(chart, Curves) else chart.value_label
    return [doc.Drawing(chart, section.style, section.style.words(chart.title or axis))]


def _methods(sections: Sequence[Section], versions: Mapping[str, str]) -> Iterator[doc.Block]:
    yield doc.Heading("Methods")
    users: dict[Specification, list[str]] = {}
    for section in sections:
        if section.methods and section.methods.model:
            users.setdefault(section.methods.model, []).append(section.heading)
    for model, headings in users.items():
        owners = f" for {listed(headings, 4, _quoted)}" * (len(users) > 1)
        yield doc.Heading(f"Model{owners}", 3)
        yield from _model(model)

    yield doc.Heading("Estimation", 3)
    estimators: dict[str, list[str]] = {}
    for section in sections:
        texts = [section.methods.estimator if section.methods else "", section.briefing.estimator]
        for text in filter(None, texts):
            estimators.setdefault(section.style.words(text), []).append(section.heading)
    shared: dict[str, list[str]] = {}
    for text, headings in estimators.items():
        shared.setdefault(listed(headings, 4, str), []).append(text)
    for owners, texts in shared.items():
        yield doc.Paragraph([Piece(f"{owners}: " * (len(sections) > 1) + " ".join(texts))])
    yield doc.Paragraph([Piece(MONTE_CARLO)])

    if references := cited_in(estimators):
        yield doc.Heading("References", 3)
        yield doc.Prose("\n".join(f"- {reference}" for reference in references))

    yield doc.Heading("Seeds and versions", 3)
    seeded = [section for section in sections if section.random_seed is not None]
    seeds = [f"{section.heading}: random_seed={section.random_seed}. " for section in seeded]
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    yield doc.Paragraph([Piece(f"{''.join(seeds)}This report was made with {software}.")], True)


def _model(model: Specification) -> Iterator[doc.Block]:
    size = f"{model.observations:,} observed value{'s' * (model.observations != 1)}"
    if not model.likelihood and not model.priors:
        yield doc.Paragraph([Piece(f"The draws were fitted to {size}, by a model not given here.")])
    headings = {
        "Likelihood" + f", of {size}" * bool(model.observations): model.likelihood,
        "Priors": model.priors,
        "Where": model.definitions,
    }
    for heading, lines in headings.items():
        if lines:
            yield doc.Paragraph([Piece(f"{heading}:")])
            yield doc.Listing([*map(printable, lines)])
