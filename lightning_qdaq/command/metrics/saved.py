"""Report for a program that saves its results in a file, while that file grows."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from lightning_qdaq.command.invocation import Invocation, Resuming
from lightning_qdaq.command.metrics.attempt_files import AttemptFiles, FileReading, UnreadableFile
from lightning_qdaq.command.metrics.history import (
    UNPLACED,
    ProgramHistory,
    Row,
    best_index,
    common_length,
)
from lightning_qdaq.command.metrics.labels import named
from lightning_qdaq.errors import TrialFailure
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store.events import Doubt

_LEAST_SECONDS = 0.05  # Between two looks at the files.
_SHARE_OF_TIME = 0.05  # A large file is read so rarely that it takes only this share of a core.
_APPENDED = (
    "The trial was started again and added to its metrics_file, and nothing tells whether the rows "
    "from before belong to the run that finished. Give the file a column 'epoch' or 'step', or "
    "give the program its {checkpoint}."
)


class SavedResults:
    """Keeps the trial's history equal to what its ``metrics_file`` says.

    Attributes:
        has_only_grown: Whether a retry left the file's rows as they were and added to them. Either
            it resumed, or it wrote the same rows again too quickly to be seen.
    """

    def __init__(self, history: ProgramHistory, invocation: Invocation, cleanup: ExitStack) -> None:
        self.has_only_grown = False
        self._history = history
        self._session = history.session
        self._invocation = invocation
        self._files = AttemptFiles(history.session.context, invocation, cleanup)
        self._earlier = named(self._files.earlier, history.objective)
        self._sent: list[Row] = []
        self._indices: list[int] = []  # Of the rows that were sent, in the history.
        self._stamps: dict[Path, list[int]] = {}
        self._has_unread_change = False
        self._has_seen_rewrite = False
        self._next_look = self._next_read = 0.0
        if self._earlier and self._is_only_source:
            history.correct_earlier(self._earlier, self._files.redone_before)

    def poll(self) -> None:
        """Report what the running program has written since the last look."""
        now = time.monotonic()
        if now < self._next_look:
            return
        stamps = self._files.stamps()
        self._next_look = _time_of_next(began=now)
        if stamps != self._stamps:
            self._stamps, self._has_unread_change = stamps, True
            self._session.show_life()
        if self._has_unread_change and now >= self._next_read and self._is_live:
            self._has_unread_change = False
            self._report_so_far()
            self._next_read = _time_of_next(began=now)

    def catch_up(self) -> None:
        """Report the whole rows of a program that has failed or was stopped."""
        if self._is_live:
            with suppress(TrialFailure):
                reading = self._files.read(is_whole=False)
                if reading.new:
                    self._send(reading, may_prune=False)

    def finish(self) -> None:
        """Report all rows after the program's success, or raise ``TrialFailure``."""
        reading = self._files.read(is_whole=True)
        if not reading.new:
            self._files.check_nothing_is_missed()
        for text in reading.doubts:
            self._session.send(Doubt(text))
        if reading.is_unplaced and reading.kept:
            best = best_index(self._rows(reading), self._history.objective)
            matters = best is not None and best < len(reading.kept)
            self._session.send(Doubt(_APPENDED, DoubtKind.UNSOUND if matters else DoubtKind.NOTE))
        elif reading.is_unplaced and self._invocation.resuming is Resuming.PERHAPS:
            self._session.send(Doubt(UNPLACED))
        self._send(reading, may_prune=False)
        self.has_only_grown = reading.has_only_grown

    @property
    def _is_only_source(self) -> bool:
        return not self._invocation.scrape and not self._history.has_own_reports

    @property
    def _is_live(self) -> bool:
        """Beside other reports, which give live progress already, the file's come at the end."""
        return self._is_only_source or bool(self._sent)

    def _rows(self, reading: FileReading) -> list[Row]:
        return named(reading.kept + reading.new, self._history.objective)

    def _report_so_far(self) -> None:
        try:
            reading = self._files.read(is_whole=False)
        except UnreadableFile:  # It may be half written. If it is not, the end will show that.
            return
        rows, monitor = self._rows(reading), self._history.objective.monitor
        has_monitor = any(monitor in row for row in rows[len(reading.kept) :])
        if not reading.new or (any(monitor in row for row in self._earlier) and not has_monitor):
            return  # Only the monitor will tell where a retry has begun.
        shown = self._sent or self._earlier
        takes_rows_back = common_length(rows, shown) < len(shown) - 1
        if takes_rows_back and not self._has_seen_rewrite:
            # It may have been caught in the middle of writing them all again, so look once more.
            self._has_seen_rewrite = self._has_unread_change = True
            return
        self._has_seen_rewrite = False
        self._send(reading, may_prune=True)

    def _send(self, reading: FileReading, *, may_prune: bool) -> None:
        """Make the rows this file's part of the history, with as few messages as will do."""
        history, rows = self._history, self._rows(reading)
        if self._is_only_source:
            history.redo_from(reading.inherited)
        if not self._sent and self._is_only_source:
            recorded = common_length(rows[: reading.inherited], history.rows)
            if recorded:
                history.resume(recorded)
            self._sent, self._indices = rows[:recorded], list(range(recorded))
        same = common_length(rows, self._sent)
        history.retract(self._indices[same:])
        del self._sent[same:], self._indices[same:]
        for place in range(same, len(rows)):
            if self._session.pruned:
                return
            is_new = place >= reading.inherited
            self._indices.append(history.append(rows[place], may_prune=may_prune and is_new))
            self._sent.append(rows[place])


def _time_of_next(*, began: float) -> float:
    """Return when work that ``began`` then, and has just ended, is due again."""
    return began + max(_LEAST_SECONDS, (time.monotonic() - began) / _SHARE_OF_TIME)
