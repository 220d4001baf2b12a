"""A report as Markdown: CommonMark, with GitHub's tables."""

import re
import textwrap
from collections.abc import Callable, Sequence

from markdown_it.tree import SyntaxTreeNode

from pmdecide.display import document as doc
from pmdecide.display import prose
from pmdecide.display.layout import Grid, Piece

# What CommonMark, GitHub or Pandoc would read as markup, mathematics, a link or a citation.
_MARKUP = re.compile(r"[\\`*_\[\]<>#|$~^&@{]|:(?=//|\w+:)|(?<=www)\.")
_STARTS_BLOCK = re.compile(r"^(\d*)((?<=\d)[.)](?= |$)|^[-+=:])", re.MULTILINE)


def write(title: str, blocks: Sequence[doc.Block], file_of: Callable[[doc.Picture], str]) -> str:
    """`file_of` gives the name of the file that holds a figure."""
    parts = [f"# {escaped(title)}", *(_block(block, file_of) for block in blocks)]
    return "\n\n".join(filter(None, parts)) + "\n"


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text)


def _paragraph(markup: str) -> str:
    """Its first characters must not start a list, a heading or code."""
    return _STARTS_BLOCK.sub(r"\1\\\2", re.sub(r"(?m)^ +", "", markup))


def _sentence(pieces: Sequence[Piece]) -> str:
    return _paragraph(escaped(doc.joined(pieces)))


def _strong(text: str) -> str:
    return f"**{escaped(text.strip())}**" if text.strip() else ""


def _block(block: doc.Block, file_of: Callable[[doc.Picture], str]) -> str:
    match block:
        case doc.Heading():
            return f"{'#' * block.level} {escaped(block.text)}"
        case doc.Paragraph():
            return _sentence(block.pieces)
        case doc.Callout():
            parts = [_strong(doc.joined(block.verdict)), *map(_sentence, block.paragraphs)]
            return _quoted("\n\n".join(filter(None, parts)))
        case doc.Bullets():
            return "\n".join(f"- {_sentence(pieces)}" for pieces in block.sentences)
        case doc.Checks():
            items = [
                f"- {'ok' if check.passed else '**Needs attention.**'} {escaped(str(check))}"
                for check in block.checks
            ]
            return "\n".join([f"### Checks: {block.verdict}", *[""] * bool(items), *items])
        case doc.Listing():
            return _fenced("".join(f"{line}\n" for line in block.lines), "text")
        case doc.Prose():
            return _node(prose.parse(block.source))
        case Grid():
            cells = [[c.heading, *map(str, c.cells)] for c in block.columns]
            rows = [[*map(escaped, row)] for row in zip(*cells, strict=True)]
            table = _table(rows, [column.is_numeric for column in block.columns])
            return "\n\n".join(filter(None, [_strong(block.title), table, block.left_out]))
    return f"![{escaped(block.description)}]({file_of(block)})"


def _quoted(text: str) -> str:
    return "\n".join(f"> {line}".rstrip() for line in text.splitlines())


def _ticks(code: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", code))])


def _fenced(code: str, language: str) -> str:
    return f"{_ticks(code, 3)}{language}\n{code}{_ticks(code, 3)}"


def _table(rows: list[list[str]], aligns_right: list[bool]) -> str:
    rule = ["---:" if is_right else ":---" for is_right in aligns_right]
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])


def _node(node: SyntaxTreeNode, in_table: bool = False) -> str:
    """The author's text is written again from its tree, so that no HTML or image passes through."""

    def inside(separator: str = "") -> str:
        return separator.join(_node(child, in_table) for child in node.children)

    match node.type:
        case "text":
            # A last "!" would make an image of a link that follows.
            is_link_next = node.next_sibling is not None and node.next_sibling.type == "link"
            return re.sub("!$", r"\\!" if is_link_next else "!", escaped(node.content))
        case "paragraph":
            return _paragraph(inside())
        case "heading":
            return f"{'#' * int(node.tag[1])} {inside()}".replace("\n", " ")
        case "em" | "strong":
            return inside().join(["*" if node.type == "em" else "**"] * 2)
        case "link":
            return f"[{inside()}](<{node.attrs['href']}>)"
        case "code_inline":
            code = node.content.replace("|", r"\|") if in_table else node.content
            space = " " * ("`" in code)
            return f"{_ticks(code, 1)}{space}{code}{space}{_ticks(code, 1)}"
        case "fence" | "code_block":
            # Any other info string may ask a renderer to run the block, or to pass it through.
            is_language = re.fullmatch(r"\w+", node.info) and node.info not in ("math", "mermaid")
            return _fenced(node.content, node.info if is_language else "")
        case "softbreak" | "hardbreak" | "hr":
            return {"softbreak": "\n", "hardbreak": "\\\n", "hr": "***"}[node.type]
        case "blockquote":
            return _quoted(inside("\n\n"))
        case "bullet_list" | "ordered_list":
            items = enumerate(node.children, int(node.attrs.get("start", 1)))
            is_ordered = node.type == "ordered_list"
            is_tight = all(
                p.hidden for x in node.children for p in x.children if p.type == "paragraph"
            )
            gap = "\n" if is_tight else "\n\n"
            return gap.join(_item(f"{i}. " if is_ordered else "- ", x, gap) for i, x in items)
        case "table":
            rows, aligns_right = prose.rows_of(node)
            return _table([[_node(cell, True) for cell in row] for row in rows], aligns_right)
    return inside("\n\n" if node.type == "root" else "")


def _item(marker: str, item: SyntaxTreeNode, gap: str) -> str:
    return (
        marker
        + textwrap.indent(gap.join(map(_node, item.children)), " " * len(marker))[len(marker) :]
    )
