"""Write to a terminal or a pipe that may stall, without waiting for it."""

from __future__ import annotations

import os
import queue
import select
import threading
from contextlib import suppress

_MOST_TEXTS = 10_000


class Backlog:
    """A thread writes what it is given, in order.

    It writes to the descriptor, so that it never holds the lock of one of Python's streams.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._texts: queue.Queue[bytes | None] = queue.Queue()
        self._skipped = 0
        self._thread = threading.Thread(target=self._write_all, name="qdaq console", daemon=True)
        self._thread.start()

    @property
    def is_behind(self) -> bool:
        return not self._texts.empty()

    def add(self, data: bytes) -> None:
        if self._texts.qsize() >= _MOST_TEXTS:
            self._skipped += 1
            return
        if self._skipped:
            self._texts.put(b"%d messages were left out while nobody read them.\n" % self._skipped)
            self._skipped = 0
        self._texts.put(data)

    def close(self, timeout: float | None) -> None:
        """Wait until all is written, for at most ``timeout`` seconds."""
        self._texts.put(None)
        self._thread.join(timeout)

    def _write_all(self) -> None:
        for data in iter(self._texts.get, None):
            with suppress(OSError):
                while data:
                    try:
                        data = data[os.write(self._descriptor, data) :]
                    except BlockingIOError:
                        select.select([], [self._descriptor], [])
