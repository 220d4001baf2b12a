"""The author's own names and units, in place of ours."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from pmdecide.display import rounding
from pmdecide.display.labels import printable
from pmdecide.wording import ACTION_NAME, LABEL, NOUN, parts_of

_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+(e[-+]?\d+)?")


@dataclass(frozen=True)
class Style:
    """The options of `report` that have these names. `nouns` renames "utility" and "loss"."""

    units: str = ""
    action_units: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    nouns: Mapping[str, str] = field(default_factory=dict)
    abbreviate: bool = False

    def words(self, text: object) -> str:
        """One line of plain text."""
        return printable("".join(self._part(role, part) for role, part in parts_of(text)))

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
        return bool(self.action_units and is_number and text not in self.labels)

    def _part(self, role: str, text: str) -> str:
        if self._gets_units(role, text):
            if text.lstrip("+-").isdigit():
                text = f"{int(text):{'+' * text.startswith('+')},}"
            return rounding.with_units(text, "", self.action_units, self.abbreviates_actions)[0]
        if role in (ACTION_NAME, LABEL):
            return self.labels.get(text, text)
        if role == NOUN and (name := self.nouns.get(text.lower())):
            return name[0].upper() + name[1:] if text[0].isupper() else name
        return text


PLAIN = Style()
