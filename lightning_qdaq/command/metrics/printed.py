"""Report for a program that prints its results."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import IO

from lightning_qdaq.command.invocation import Resuming
from lightning_qdaq.command.metrics.history import (
    UNPLACED,
    ProgramHistory,
    Row,
    count_kept,
    has_position,
    is_position,
)
from lightning_qdaq.command.metrics.scraping import Scraper
from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.store.events import Cause, Doubt

_CHUNK_BYTES = 1 << 20


class PrintedResults:
    """Reports what is added to ``log`` from its present position on."""

    def __init__(
        self,
        history: ProgramHistory,
        patterns: Mapping[str, re.Pattern[str]],
        log: IO[bytes],
        resuming: Resuming,
    ) -> None:
        self._history = history
        self._session = history.session
        self._log = log
        self._resuming = resuming
        self._scraper = Scraper(patterns)
        monitor = history.objective.monitor
        self._monitor = monitor if monitor in patterns else None
        self._prints_position = any(map(is_position, patterns))
        self._has_reported = False
        self._doubted: set[str] = set()
        # A retry's first reports wait here until they show where it has begun.
        self._waiting: list[Row] = []
        self._has_metric = self._has_position = False

    def poll(self) -> bool:
        """Report from the next part of the output, and return whether there may be more."""
        output = self._log.read(_CHUNK_BYTES)
        if output:
            self._report(self._scraper.feed(output))
        return len(output) == _CHUNK_BYTES and not self._session.pruned

    def catch_up(self) -> None:
        """Report what has been written so far. The program's orphans may write for ever."""
        size = os.fstat(self._log.fileno()).st_size
        while self.poll() and self._log.tell() < size:
            pass

    def finish(self) -> dict[str, str]:
        """Report the rest after the program's success, and return why each lacking metric lacks."""
        self.catch_up()
        self._report(self._scraper.feed(b"", is_last=True), is_last=True)
        # What a retry does not print again, it has kept from before or lost by starting over.
        kept = {name for row in self._history.rows for name in row}
        return {name: text for name, text in self._scraper.lacks().items() if name not in kept}

    def _report(self, rows: list[Row], *, is_last: bool = False) -> None:
        self._point_out_unclear_numbers()
        history = self._history
        if history.earlier and not self._has_reported and not history.has_own_reports:
            self._wait_with(rows)
            if not (self._shows_where_it_began() or is_last):
                return
            self._resume()
            rows = []
        rows, self._waiting = self._waiting + rows, []
        for row in rows:
            if self._session.pruned:
                return
            history.redo_from(self._session.count)
            history.append(row, may_prune=True)
            self._has_reported = True

    def _point_out_unclear_numbers(self) -> None:
        for name, text in self._scraper.unclear.items():
            if name in self._doubted:
                continue
            self._doubted.add(name)
            if name == self._monitor:
                self._session.send(Cause(Reason.HOPELESS, text))
                raise TrialFailure(text)
            self._session.send(Doubt(f"{text} Such values are left out."))

    def _wait_with(self, rows: list[Row]) -> None:
        self._waiting += rows
        for row in rows:
            is_metric = self._monitor in row if self._monitor else not all(map(is_position, row))
            self._has_metric = self._has_metric or is_metric
            self._has_position = self._has_position or has_position(row)

    def _shows_where_it_began(self) -> bool:
        return self._has_metric and (self._has_position or not self._prints_position)

    def _resume(self) -> None:
        kept = count_kept(
            self._history.earlier,
            self._waiting,
            self._monitor,
            was_given_checkpoint=self._resuming is Resuming.FROM_CHECKPOINT,
        )
        if kept is None and self._resuming is Resuming.PERHAPS:
            self._session.send(Doubt(UNPLACED))
        if kept:
            self._history.resume(kept)
        if self._waiting:
            self._history.redo_from(kept or 0)
