"""Run the code of pages, and rewrite the outputs and figures that they show.

    python docs/refresh.py README.md docs/decide.md

A `text` block straight after a `python` block shows what that printed. An image straight after
either shows the last figure that it drew.
"""

import io
import sys
import tempfile
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import pymc as pm
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

# Sharp at the width of a page, in files of a few dozen kilobytes.
DOTS_PER_INCH = 110


def is_code(node, language):
    return node is not None and node.type == "fence" and node.info == language


def image_source(node):
    if node is None or node.type != "paragraph":
        return None
    first = node.children[0].children[0]
    return first.attrs["src"] if first.type == "image" else None


def refresh(page):
    markdown = page.read_text("utf-8")
    namespace, outputs = {}, []
    for block in SyntaxTreeNode(MarkdownIt().parse(markdown)).walk():
        if not is_code(block, "python"):
            continue
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * (block.map[0] + 1) + block.content, page, "exec"), namespace)
        shown = block.next_sibling
        if is_code(shown, "text"):
            outputs.append((shown.map, printed.getvalue().strip("\n").splitlines()))
            shown = shown.next_sibling
        if (source := image_source(shown)) and plt.get_fignums():
            plt.savefig(page.parent / source, dpi=DOTS_PER_INCH, metadata={"Software": None})
        plt.close("all")

    lines = markdown.splitlines()
    for (opening, end), output in reversed(outputs):
        lines[opening + 1 : end - 1] = output
    page.write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    plt.switch_backend("agg")
    # A progress bar would land in the page.
    pm.sample = partial(pm.sample, progressbar=False)
    for page in [Path(name).resolve() for name in sys.argv[1:]]:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            refresh(page)
