import io
import sys
import time

import pytest

from pmdecide.display import progress as module
from pmdecide.display.progress import progress

HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline, f"{text!r} was never shown"
            time.sleep(0.005)


@pytest.fixture
def attach(monkeypatch):
    """Pytest resets stderr between a fixture and its test, so the test makes this call."""

    def to(stream, quiet_seconds=0):
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setattr(module, "QUIET_SECONDS", quiet_seconds)
        return stream

    monkeypatch.setenv("TERM", "xterm")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    return to


def test_the_bar_shows_during_a_long_stage_and_is_erased(attach):
    terminal = attach(Terminal())
    with progress("Deciding", True) as advance:
        advance("[bold]store[/]", 0.5)
        terminal.wait_for("Deciding: [bold]store[/]")
    assert terminal.getvalue().endswith(ERASE_LINE)


@pytest.mark.parametrize(
    ("stream", "enabled", "quiet_seconds"),
    [(Terminal, False, 0), (io.StringIO, True, 0), (Terminal, True, 60)],
    ids=["disabled", "piped", "quick"],
)
def test_nothing_is_written(attach, stream, enabled, quiet_seconds):
    stream = attach(stream(), quiet_seconds)
    with progress("Deciding", enabled) as advance:
        advance("stage", 0.5)
        time.sleep(0.05)
    assert stream.getvalue() == ""


def test_a_nested_bar_leaves_the_outer_one_running(attach):
    terminal = attach(Terminal())
    with progress("Outer", True) as outer:
        with progress("Inner", True) as inner:
            inner("stage", 0.5)
            terminal.wait_for("Outer")
        outer("later", 0.9)
        terminal.wait_for("Outer: later")
    assert "Inner" not in terminal.getvalue()
    assert terminal.getvalue().count(HIDE_CURSOR) == 1


def test_an_interrupt_restores_the_cursor_and_frees_the_screen(attach):
    terminal = attach(Terminal())

    def interrupted(title):
        with progress(title, True):
            terminal.wait_for(title)
            raise KeyboardInterrupt

    for title in ("First", "Second"):
        with pytest.raises(KeyboardInterrupt):
            interrupted(title)
    assert terminal.getvalue().count(SHOW_CURSOR) == 2


NOTEBOOK_CELL = """
import sys, time
sys.modules["ipywidgets"] = None
from pmdecide.display.progress import progress
with progress("Outer", True) as advance, progress("Inner", True):
    advance("<b>", 0.25)
    time.sleep(2)
"""


@pytest.mark.slow
def test_a_notebook_without_widgets_gets_one_bar_that_ends_empty():
    from jupyter_client.manager import run_kernel

    messages = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(NOTEBOOK_CELL, output_hook=messages.append, timeout=120)
    assert reply["content"]["status"] == "ok"
    kinds = [message["msg_type"] for message in messages]
    assert kinds.count("display_data") == 1
    assert "stream" not in kinds
    shown = [m["content"]["data"]["text/html"] for m in messages if "display" in m["msg_type"]]
    assert shown[0].startswith('<progress value="0.250"></progress> Outer: &lt;b&gt;')
    assert shown[-1] == ""
