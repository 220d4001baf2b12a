"""A report as a LaTeX document, for pdflatex or lualatex with the usual packages."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from itertools import groupby

from markdown_it.tree import SyntaxTreeNode
from rich.cells import cell_len

from pmdecide.display import document as doc
from pmdecide.display import pictures, prose
from pmdecide.display.layout import Grid, Piece

PREAMBLE = r"""\documentclass[11pt]{article}
\usepackage{iftex}
% \foreign{font}{text}{code points}: text in a script that the main font lacks.
\ifPDFTeX
  \usepackage[T1]{fontenc}
  \IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
  \newcommand{\foreign}[3]{#3}
\else
  \usepackage{fontspec}
  \newcommand{\foreign}[3]{\IfFontExistsTF{#1}{{\fontspec{#1}[Scale=0.88]#2}}{#3}}
\fi
\usepackage[margin=25mm]{geometry}
\usepackage{array,booktabs,graphicx,longtable}
\usepackage[hidelinks]{hyperref}
\setlength{\parindent}{0pt}
\setlength{\parskip}{0.6em}
\setlength{\emergencystretch}{3em}
\setlength{\LTpre}{0.4em}
\setlength{\LTpost}{0.2em}
"""

LINE_INCHES = 6.2
"""About the width of the text, within the preamble's margins."""

SIZES = {r"\small": 90, r"\footnotesize": 100, r"\scriptsize": 112}
"""How many characters of a table fit on a line at each size, with two for each column's gap."""

LONGEST_WORD = 18
"""A longer word may break, so that it keeps within a table's column."""

DEEPEST_LIST = 4
"""LaTeX refuses lists of one kind that nest deeper than this."""

MOST_UNBROKEN = 16
"""The rows of a table that is kept on one page."""

_LONG = ("longtable", "[l]", r" \endhead")

_GREEK = "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi"
_GREEK += " pi rho sigma tau upsilon varphi chi psi omega"
_GREEK += " Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
_MATH = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True))
_MATH |= {"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∞": "infty", "→": "rightarrow"}
_SPECIAL = {
    **{c: f"\\{c}" for c in "&%$#_{}"},
    # After a line break or an item, these would be read as options.
    **{c: f"{{{c}}}" for c in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\textquotedbl{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "−": r"\ensuremath{-}",
    "\u200b": r"\allowbreak{}",
}
# The characters that pdflatex can set.
_LATIN = "\x20-\x7e\xa0-\u0125\u0128-\u0137\u0139-\u013e\u0141-\u0148\u014a-\u0165\u0168-\u017e"
_FOREIGN = re.compile(f"([^{_LATIN}–—‘’“”„…•€™‰−\u200b]+)")


def write(title: str, blocks: Sequence[doc.Block], file_of: Callable[[doc.Picture], str]) -> str:
    """`file_of` gives the name of the file that holds a figure."""
    parts = [rf"{{\raggedright\LARGE\bfseries {escaped(title)}\par}}"]
    body = "\n\n".join(filter(None, parts + [_block(block, file_of) for block in blocks]))
    program = ""
    if r"\foreign{" in body:
        program = "% !TeX program = lualatex\n"
        warnings.warn(
            "The report has text outside the Latin script. Compile it with lualatex, which needs "
            "a font that has those characters: pdflatex prints their code points.",
            stacklevel=3,
        )
    return f"{program}{PREAMBLE}\\begin{{document}}\n\n{body}\n\n\\end{{document}}\n"


def escaped(text: str) -> str:
    """Text that stays text. A long word may break, so that it keeps within its column."""
    text = re.sub(rf"\S{{{LONGEST_WORD + 1},}}", _breakable, unicodedata.normalize("NFC", text))
    runs = _FOREIGN.split(text)
    return "".join(_foreign(run) if i % 2 else _latin(run) for i, run in enumerate(runs))


def _breakable(word: re.Match[str]) -> str:
    return re.sub(rf".{{1,{LONGEST_WORD - 1}}}?[_/(]|.{{{LONGEST_WORD}}}", "\\g<0>\u200b", word[0])


def _latin(text: str) -> str:
    """Doubled hyphens and commas would join into other characters."""
    text = re.sub(r"(?<=[^\W\d_])'(?=[^\W\d_])", "’", text)  # An apostrophe, not a quote.
    return re.sub(r"([-,])(?=\1)", r"\1\\kern0pt", "".join(_SPECIAL.get(c, c) for c in text))


def _foreign(run: str) -> str:
    if len(run) <= 2 and all(c in _MATH for c in run):  # A symbol, and not a Greek word.
        return "".join(rf"\ensuremath{{\{_MATH[c]}}}" for c in run)
    found = ""
    for font, letters in groupby(run, pictures.font_with):
        text, name = "".join(letters), re.sub(r"[^\w -]", "", font or "none", flags=re.ASCII)
        codes = r"\allowbreak".join(f"{{[}}U+{ord(c):04X}{{]}}" for c in text)
        # Scripts of wide characters have no spaces to break at.
        text = r"\allowbreak{}".join(text) if cell_len(text) > len(text) else text
        found += rf"\foreign{{{name}}}{{{text}}}{{{codes}}}"
    return found


def _piece(piece: Piece) -> str:
    text = escaped(str(piece))
    if not piece.is_number and not re.fullmatch(r"-[\d,.]+", piece.text):
        return text
    text = re.sub(r"(^| )-", r"\1\\ensuremath{-}", text)
    return text.replace(" ± ", "~±~")


def _sentence(pieces: Sequence[Piece]) -> str:
    return "".join(map(_piece, pieces))


def _environment(name: str, body: str) -> str:
    return f"\\begin{{{name}}}\n{body}\n\\end{{{name}}}"


def _items(items: Sequence[str]) -> str:
    lines = [r"\setlength{\itemsep}{0pt}", *(rf"\item{item}" for item in items)]
    return _environment("itemize", "\n".join(lines)) if items else ""


def _heading(text: str, level: int) -> str:
    return rf"\{'sub' * min(level - 2, 2)}section*{{{text}}}"


def _listing(lines: Sequence[str]) -> str:
    def shown(line: str) -> str:
        text = r" \ensuremath{\sim} ".join(map(escaped, line.split(" ~ ")))
        return re.sub("^ +| {2,}", lambda spaces: r"\ " * len(spaces[0]), text)

    body = "".join(rf"\hangindent=2em\mbox{{}}{shown(line)}\par" + "\n" for line in lines)
    return "{\\ttfamily\\small\\raggedright\\setlength{\\parskip}{0pt}\\smallskip\n" + body + "}"


def _block(block: doc.Block, file_of: Callable[[doc.Picture], str]) -> str:
    match block:
        case doc.Heading():
            return _heading(escaped(block.text), block.level)
        case doc.Paragraph():
            text = _sentence(block.pieces)
            return rf"{{\small {text}\par}}" if block.is_note else text
        case doc.Callout():
            verdict = [rf"\textbf{{{_sentence(block.verdict)}}}"] * bool(block.verdict)
            return "\n\n".join([*verdict, *map(_sentence, block.paragraphs)])
        case doc.Bullets():
            return _items([f" {_sentence(pieces)}" for pieces in block.sentences])
        case doc.Checks():
            # A page can't fold away those that passed, so they run on in small type.
            failed = [rf"[\textbf{{!!}}] {escaped(str(c))}" for c in block.checks if not c.passed]
            passed = " ".join(f"{escaped(str(c))}." for c in block.checks if c.passed)
            heading = _heading(f"Checks: {block.verdict}", 3)
            return "\n".join([heading, _items(failed), rf"{{\small {passed}\par}}"])
        case doc.Listing():
            return _listing(block.lines)
        case doc.Prose():
            return _node(prose.parse(block.source))
        case Grid():
            cells = [[Piece(column.heading), *column.cells] for column in block.columns]
            rows = [[(str(c), _piece(c)) for c in row] for row in zip(*cells, strict=True)]
            table = _table(rows, [c.is_numeric for c in block.columns], escaped(block.title))
            return table + f"\n{{\\small {escaped(block.left_out)}\\par}}" * bool(block.left_out)
    share = min(1.0, block.inches / LINE_INCHES) if isinstance(block, doc.Snapshot) else 1.0
    size = rf"width={share:.2f}\linewidth,height=0.8\textheight,keepaspectratio"
    return _environment("center", rf"\includegraphics[{size}]{{{file_of(block)}}}")


def _table(rows: list[list[tuple[str, str]]], aligns_right: list[bool], title: str = "") -> str:
    """Each cell is its plain text and its LaTeX. Columns wrap if their line is too long."""
    columns = [[text for text, _ in column] for column in zip(*rows, strict=True)]
    wanted = [max(map(cell_len, column)) + 1 for column in columns]
    least = [
        max(
            min(cell_len(word), LONGEST_WORD) + 1 for text in column for word in [*text.split(), ""]
        )
        for column in columns
    ]
    # A number and its error stay on one line.
    least = [
        max(width, *(cell_len(text) + 1 for text in column[1:] if "±" in text), 1)
        for width, column in zip(least, columns, strict=True)
    ]
    gaps = 2 * len(columns)
    size = next((name for name, room in SIZES.items() if sum(least) + gaps <= room), None)
    if size is None and len(columns) > 2:
        return _in_two(rows, aligns_right, title)
    size = size or min(SIZES, key=SIZES.__getitem__)
    room = SIZES[size] - gaps
    formats = ["r" if is_right else "l" for is_right in aligns_right]
    if sum(wanted) > room:
        widths = _shared(least, wanted, room)
        formats = [
            rf">{{\ragged{'left' if is_right else 'right'}\arraybackslash\hspace{{0pt}}}}"
            rf"p{{{1000 * width // sum(widths) / 1000}\dimexpr\linewidth-{gaps}\tabcolsep\relax}}"
            for width, is_right in zip(widths, aligns_right, strict=True)
        ]
    head, *body = (" & ".join(latex for _, latex in row) + r" \\" for row in rows)
    caption = rf"\textbf{{{title}}}\par\nopagebreak" * bool(title)
    # A longtable lines up its columns only when it is compiled a second time.
    name, place, after = ("tabular", "", "") if len(body) <= MOST_UNBROKEN else _LONG
    lines = [rf"\toprule {head} \midrule{after}", *body, r"\bottomrule"]
    start = rf"\begin{{{name}}}{place}{{{''.join(formats)}}}"
    table = "\n".join([caption + start, *lines, rf"\end{{{name}}}"])
    return f"\\smallskip{{{size}\\setlength{{\\tabcolsep}}{{4pt}}\n{table}\\par}}\\smallskip"


def _in_two(rows: list[list[tuple[str, str]]], aligns_right: list[bool], title: str) -> str:
    """A table that is too wide for the page goes on below, with its first column again."""
    middle = 1 + len(aligns_right) // 2
    left = _table([row[:middle] for row in rows], aligns_right[:middle], title)
    rest = [row[:1] + row[middle:] for row in rows]
    return left + "\n\n" + _table(rest, aligns_right[:1] + aligns_right[middle:], "(continued)")


def _shared(least: list[int], wanted: list[int], room: int) -> list[int]:
    """The widest columns give way first."""
    for cap in range(max(wanted), 0, -1):
        widths = [max(low, min(high, cap)) for low, high in zip(least, wanted, strict=True)]
        if sum(widths) <= room:
            return widths
    return least


def _plain(node: SyntaxTreeNode) -> str:
    return "".join(part.content for part in node.walk() if part.type in ("text", "code_inline"))


def _node(node: SyntaxTreeNode, depth: int = 0) -> str:
    def inside(separator: str = "", deeper: int = 0) -> str:
        return separator.join(_node(child, depth + deeper) for child in node.children)

    match node.type:
        case "text":
            return escaped(node.content)
        case "heading":
            return _heading(inside(), int(node.tag[1]))
        case "em" | "strong":
            return rf"\{'emph' if node.type == 'em' else 'textbf'}{{{inside()}}}"
        case "link":
            # The parser has percent-encoded braces, backslashes and carets.
            address = re.sub("[%#&]", r"\\\g<0>", str(node.attrs["href"]).replace("~", "%7E"))
            return rf"\href{{{address}}}{{{inside()}}}"
        case "code_inline":
            return rf"\texttt{{{escaped(node.content)}}}"
        case "fence" | "code_block":
            return _listing(node.content.splitlines())
        case "softbreak":
            return "\n"
        case "hardbreak":
            return "\\leavevmode\\newline\n"
        case "hr":
            return r"\noindent\rule{\linewidth}{0.4pt}"
        case "blockquote" | "bullet_list" | "ordered_list" if depth >= DEEPEST_LIST:
            return inside("\n\n")
        case "blockquote":
            return _environment("quote", r"\mbox{}" + inside("\n\n", 1))
        case "bullet_list" | "ordered_list":
            items = enumerate(node.children, int(node.attrs.get("start", 1)))
            is_ordered = node.type == "ordered_list"
            return _items([f"[{i}.]" * is_ordered + f" {_node(x, depth + 1)}" for i, x in items])
        case "table":
            rows, aligns_right = prose.rows_of(node)
            return _table([[(_plain(c), _node(c)) for c in row] for row in rows], aligns_right)
    return inside("\n\n" if node.type in ("root", "list_item") else "")
