"""A progress bar for long work, in a terminal or a notebook."""

import contextvars
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pmdecide.display.labels import printable
from pmdecide.target import Advance

QUIET_SECONDS = 0.5
"""A call that ends sooner shows no bar, which would only flicker."""

REFRESH_SECONDS = 0.2
"""The bar is redrawn by the clock, so its cost does not grow with a job's steps."""

_SCREEN = threading.Lock()
"""Held while a bar runs. Nested calls and other threads stay quiet rather than overwrite it."""


@dataclass
class _Job:
    title: str
    started: float
    stage: str = ""
    done: float = 0.0

    def advance(self, stage: str, done: float) -> None:
        self.stage, self.done = stage, done

    def caption(self) -> str:
        name = ": ".join(filter(None, [self.title, self.stage]))
        return f"{printable(name)} ({time.monotonic() - self.started:.0f} s)"


@contextmanager
def progress(title: str, enabled: bool) -> Iterator[Advance]:
    """Show a bar once the work has lasted long enough to be noticed, and remove it afterwards.

    Nothing is written to a pipe or a log file.
    """
    job = _Job(title, time.monotonic())
    console = Console(stderr=True)
    visible = enabled and (console.is_jupyter or console.is_interactive)
    if not (visible and _SCREEN.acquire(blocking=False)):
        yield job.advance
        return
    finished = threading.Event()

    def show() -> None:
        if not finished.wait(QUIET_SECONDS):
            (_in_notebook if console.is_jupyter else _in_terminal)(job, finished, console)

    # A thread keeps the clock moving through long stages. The context tells Jupyter its cell.
    painter = threading.Thread(target=contextvars.copy_context().run, args=[show], daemon=True)
    try:
        painter.start()
        yield job.advance
    finally:
        finished.set()
        _SCREEN.release()
        painter.join()


def _in_terminal(job: _Job, finished: threading.Event, console: Console) -> None:
    def line() -> Table:
        grid = Table.grid(padding=(0, 1))
        caption = Text(job.caption(), no_wrap=True, overflow="ellipsis")
        grid.add_row(ProgressBar(total=1, completed=job.done, width=24), caption)
        return grid

    with Live(
        console=console,
        get_renderable=line,
        refresh_per_second=1 / REFRESH_SECONDS,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as live:
        live.refresh()
        finished.wait()


def _in_notebook(job: _Job, finished: threading.Event, console: Console) -> None:
    """An updatable output, since rich's own bar needs ipywidgets here."""
    from IPython.display import display

    def bundle() -> dict[str, str]:
        bar = f'<progress value="{job.done:.3f}"></progress>'
        return {"text/plain": job.caption(), "text/html": f"{bar} {escape(job.caption())}"}

    output = display(bundle(), raw=True, display_id=True)
    while not finished.wait(REFRESH_SECONDS):
        output.update(bundle(), raw=True)
    output.update({"text/plain": "", "text/html": ""}, raw=True)
