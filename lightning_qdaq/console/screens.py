"""Where the live view goes: a terminal, a notebook, or plain lines."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any, TextIO

from lightning_qdaq.console.backlog import Backlog
from lightning_qdaq.text import printable


class Screen:
    """Plain lines. A closed terminal or pipe does not end the sweep.

    Attributes:
        refresh: Seconds between calls of ``draw``; ``None`` if nothing can be redrawn.
    """

    refresh: float | None = None

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._backlog: Backlog | None = None

    def never_wait(self) -> None:
        """From now on, let no stalled terminal or pipe hold up the caller."""
        if self._stream is sys.__stderr__:  # Any other stream is the program's own, in memory.
            with suppress(OSError, ValueError, AttributeError):
                self._backlog = Backlog(self._stream.fileno())

    def catch_up(self, timeout: float | None) -> None:
        """Wait until all that was said is written, for at most ``timeout`` seconds."""
        if self._backlog:
            self._backlog.close(timeout)
            self._backlog = None

    def say(self, text: str) -> None:
        self.clear()
        self._write(printable(text, keep="\n\t") + "\n")

    def draw(self, lines: list[str]) -> None:
        """Replace the lines that were drawn before."""

    def clear(self) -> None:
        """Remove the lines that were drawn."""

    def _write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        data = text.encode(encoding, "backslashreplace")
        if self._backlog:
            self._backlog.add(data)
            return
        with suppress(OSError, ValueError, AttributeError):
            self._stream.write(data.decode(encoding))
            self._stream.flush()


class Terminal(Screen):
    refresh = 0.2
    _height = 0

    def draw(self, lines: list[str]) -> None:
        if lines and self._backlog and self._backlog.is_behind:
            return
        columns, rows = 80, 24
        with suppress(OSError):
            size = os.get_terminal_size(self._stream.fileno())
            columns, rows = size.columns or columns, size.lines or rows
        if len(lines) >= rows:  # What has scrolled away could not be erased.
            shown = max(rows - 3, 0)
            lines = [*lines[:shown], f"and {len(lines) - shown - 1} more", lines[-1]]
        # With wrapping off, each line takes one row whatever the width of its characters.
        body = "".join(f"{printable(line)[: columns - 1]}\n" for line in lines)
        self._write(f"{self._erase()}\x1b[?7l{body}\x1b[?7h")
        self._height = len(lines)

    def clear(self) -> None:
        if self._height:
            self._write(self._erase())

    def _erase(self) -> str:
        height, self._height = self._height, 0
        return f"\r\x1b[{height}A\x1b[J" if height else ""


class Notebook(Screen):
    refresh = 1.0
    _handle: Any = None

    def draw(self, lines: list[str]) -> None:
        content = {"text/plain": "\n".join(map(printable, lines))}
        if self._handle is not None:
            self._handle.update(content, raw=True)
        elif lines:
            display = sys.modules["IPython.display"].display
            self._handle = display(content, raw=True, display_id=True)


def choose_screen(*, redraw: bool) -> Screen:
    """Return the screen for where this process's output goes.

    ``redraw`` is false if there is no live view, or if trials write to the terminal too.
    """
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(shell, "kernel") and "IPython.display" in sys.modules:
        return Notebook(sys.stdout) if redraw else Screen(sys.stdout)  # Errors would be red.
    is_terminal = False
    with suppress(AttributeError, ValueError):
        is_terminal = sys.stderr.isatty() and sys.stdout.isatty() and os.getenv("TERM") != "dumb"
    return Terminal(sys.stderr) if redraw and is_terminal else Screen(sys.stderr)
