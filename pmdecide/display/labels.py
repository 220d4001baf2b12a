"""Users' labels, made safe to print and short enough to read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

# Control characters drive terminals, direction overrides reverse the numbers that follow them,
# and lone surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """One line, in which anything unprintable is spelled out."""
    line = re.sub(r"[\t\r\n]+", " ", str(text))
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], line)


def shorten(labels: Iterable[object], width: int) -> list[str]:
    """Cut the middle out of long labels. Labels that differ still differ afterwards."""
    full = [printable(label) for label in labels]
    alike = defaultdict(list)
    for label in dict.fromkeys(full):
        alike[_cut_middle(label, width)].append(label)
    short: dict[str, str] = {}
    for cut, group in alike.items():
        names = [cut] if len(group) == 1 else _cut_to_difference(group, width)
        short.update(zip(group, names, strict=True))
    uses = Counter(short.values())
    clashing = [label for label, name in short.items() if uses[name] > 1]
    short |= {label: f"{short[label]} ({number})" for number, label in enumerate(clashing, 1)}
    return [short[label] for label in full]


def _cut_middle(label: str, width: int) -> str:
    if len(label) <= width:
        return label
    tail = width // 3
    return f"{label[: width - tail - 1]}…{label[-tail:]}"


def _cut_to_difference(group: list[str], width: int) -> list[str]:
    head = width // 3
    differs = [len(set(letters)) > 1 for letters in zip(*group, strict=False)]
    start = max(head, [*differs, True].index(True) - head // 2)
    return [f"{label[:head]}…{label[start : start + width - head - 2]}…" for label in group]
