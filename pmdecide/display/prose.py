"""An author's Markdown, parsed so that it can bring in no script and load nothing."""

import re
import textwrap
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markdown_it.tree import SyntaxTreeNode

from pmdecide.display.labels import printable

_SAFE_LINK = re.compile(r"https?://|mailto:|[^:]*$", re.IGNORECASE)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


def _parser() -> MarkdownIt:
    """HTML in the source stays text."""
    return _Parser("commonmark", {"html": False}).enable("table")


def _tokens(source: str) -> list[Token]:
    lines = textwrap.dedent(source).expandtabs(4).splitlines()
    tokens = _parser().parse("\n".join(map(printable, lines)) + "\n")
    for token in tokens:
        if token.tag == "h1":  # The report's title is the only one.
            token.tag = "h2"
        if token.children:
            token.children = list(_without_images(token.children))
    return tokens


def _without_images(tokens: list[Token]) -> Iterator[Token]:
    """An image becomes a link to it, or within a link its description."""
    depth = 0
    for token in tokens:
        depth += token.nesting * (token.tag == "a")
        if token.type != "image":
            yield token
            continue
        address = str(token.attrs["src"])
        words = Token("text", "", 0, content=token.content or address)
        link = [Token("link_open", "a", 1, {"href": address}), words, Token("link_close", "a", -1)]
        yield from [words] if depth else link


def parse(source: str) -> SyntaxTreeNode:
    return SyntaxTreeNode(_tokens(source))


def as_html(source: str) -> str:
    parser = _parser()
    return str(parser.renderer.render(_tokens(source), parser.options, {}))


def rows_of(table: SyntaxTreeNode) -> tuple[list[list[SyntaxTreeNode]], list[bool]]:
    """The cells, with the headings first, and whether each column aligns right."""
    rows = [row.children for part in table.children for row in part.children]
    return rows, ["right" in str(cell.attrs.get("style")) for cell in rows[0]]
