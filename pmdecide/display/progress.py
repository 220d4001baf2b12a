"""A progress bar for long work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Advance = Callable[[str, float], None]
"""Takes the name of the current stage, and the share of the whole job that is done."""

QUIET_SECONDS = 0.5


@contextmanager
def progress(title: str, enabled: bool) -> Iterator[Advance]:
    """Show a bar on stderr once the work has lasted long enough to be noticed."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task(title, total=1.0)
    show_from = time.monotonic() + QUIET_SECONDS
    visible = enabled and (bar.console.is_terminal or bar.console.is_jupyter)

    def advance(stage: str, done: float) -> None:
        bar.update(task, description=f"{title}: {stage}", completed=done)
        if visible and time.monotonic() >= show_from:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
