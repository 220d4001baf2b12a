"""The author's own names and units, in place of ours."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from pmdecide.display import rounding
from pmdecide.display.labels import printable
from pmdecide.wording import ACTION_NAME, LABEL, NOUN, parts_of

_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?")


@dataclass(frozen=True)
class Style:
    """The options of `report` that have these names. `nouns` renames "utility" and "loss".

    `listed` is as in a `Briefing`.
    """

    units: str = ""
    action_units: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    nouns: Mapping[str, str] = field(default_factory=dict)
    abbreviate: bool = False
    listed: Sequence[str] | None = None

    def words(self, text: object) -> str:
        """One line of plain text."""
        return printable("".join(self._part(*part) for part in self._whole_names(parts_of(text))))

    def _whole_names(self, parts: Sequence[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """A name such as "rate[new]" comes in parts, and is joined if the whole has a label."""
        while parts:
            ends = range(len(parts), 1, -1) if parts[0][0] == LABEL and self.labels else ()
            runs = ((end, "".join(text for _, text in parts[:end])) for end in ends)
            end, text = next((run for run in runs if run[1] in self.labels), (1, parts[0][1]))
            yield parts[0][0], text
            parts = parts[end:]

    def is_amount(self, text: str) -> bool:
        """Whether the text is one action, which is a number that gets units."""
        (role, part), *others = parts_of(text) or [("", "")]
        return not others and self._gets_units(role, part)

    @property
    def abbreviates_actions(self) -> bool:
        """A count, such as 1,250 loaves, is an instruction to follow to the last digit."""
        return self.abbreviate and rounding.is_currency(self.action_units)

    def _gets_units(self, role: str, text: str) -> bool:
        is_number = role == ACTION_NAME and _NUMBER.fullmatch(text)
        return bool(self.action_units and is_number and not self._is_named(role, text))

    def _is_named(self, role: str, text: str) -> bool:
        """A number may be a unit's label, an item of a list or an amount, but has one name."""
        if role not in (ACTION_NAME, LABEL) or text not in self.labels:
            return False
        if self.listed is None or not _NUMBER.fullmatch(text):
            return True
        return (role == ACTION_NAME) == (text in self.listed)

    def _part(self, role: str, text: str) -> str:
        if self._gets_units(role, text):
            if text.lstrip("+-").isdigit():
                text = f"{int(text):{'+' * text.startswith('+')},}"
            return rounding.with_units(text, "", self.action_units, self.abbreviates_actions)[0]
        if self._is_named(role, text):
            return self.labels[text]
        if role == NOUN and (name := self.nouns.get(text.lower())):
            return name[0].upper() + name[1:] if text[0].isupper() else name
        return text


PLAIN = Style()
