"""Report for a program that only prints its results, or saves them in a file."""

from __future__ import annotations

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

from lightning_qdaq.command.metrics_file import MAX_BYTES, read_metrics
from lightning_qdaq.command.scraping import POSITIONS, Row, Scraper
from lightning_qdaq.errors import Pruned, TrialFailure
from lightning_qdaq.runtime.session import Session
from lightning_qdaq.snapshot.digests import digest
from lightning_qdaq.store.events import Doubt, Resumed
from lightning_qdaq.system.files import replacing
from lightning_qdaq.system.locks import LockFile

_CHUNK = 1 << 20
_FOUND = ".metrics-found.json"  # In the trial's folder.
_UNPLACED = (
    "The trial was started again, and its scraped reports replaced those of the earlier attempt. "
    "If the program resumed, the score leaves those out: add a pattern for 'epoch' or 'step'."
)
_OWN_FILE = "Put {dir} or {id} in its path, so that each trial has its own."


class PrintedResults:
    """Reports what is added to ``log`` from its present position on.

    Args:
        resumes: Whether the program goes on from an earlier attempt; ``None`` if it may.
    """

    def __init__(
        self,
        session: Session,
        patterns: Mapping[str, re.Pattern[str]],
        log: IO[bytes],
        *,
        resumes: bool | None,
    ) -> None:
        self._session, self._log, self._resumes = session, log, resumes
        self._scraper = Scraper(patterns)
        self._positions = [key for key in POSITIONS if key in patterns]
        self._is_first = True
        self._held: list[Row] = []

    def step(self) -> bool:
        """Report from the next part of the output, and return whether there may be more."""
        output = self._log.read(_CHUNK)
        self._report(self._scraper.feed(output) if output else [])
        return len(output) == _CHUNK and not self._session.pruned

    def catch_up(self) -> None:
        """With what has been written so far: the program's orphans may write for ever."""
        size = os.fstat(self._log.fileno()).st_size
        while self.step() and self._log.tell() < size:
            pass

    def finish(self) -> dict[str, str]:
        """After the program's success. Returns what is wrong with each metric that it lacks."""
        self.catch_up()
        self._positions = []
        self._report(self._scraper.feed(b"", is_last=True))
        # A program that had finished before it was interrupted prints nothing more.
        return {} if self._is_first and self._session.context.marks else self._scraper.lacks()

    def _report(self, rows: list[Row]) -> None:
        session = self._session
        while self._scraper.doubts:
            session.send(Doubt(self._scraper.doubts.pop(0)))
        self._held += rows
        if self._is_first and session.context.marks and self._held and session.count == 0:
            if not self._knows_position():
                return
            self._resume()
        rows, self._held = self._held, []
        with suppress(Pruned):
            for row in rows if not session.pruned else ():
                self._is_first = False
                session.report(row)

    def _knows_position(self) -> bool:
        """Whether all is printed that will tell where the history goes on."""
        last = self._held[-1]
        printed = [key in last for key in self._positions]
        # Below an epoch's heading, the step comes with the first metric.
        return all(printed) or (any(printed) and any(key not in POSITIONS for key in last))

    def _resume(self) -> None:
        session, marks = self._session, self._session.context.marks
        now = {key: row[key] for row in reversed(self._held) for key in POSITIONS if key in row}
        self._held[0] = now | self._held[0]
        if len(now) == len(POSITIONS):  # The steps may be counted within each epoch.
            places = ((m.get("epoch", math.inf), m.get("step", -math.inf)) for m in marks)
            if earlier := [i for i, at in enumerate(places) if at < (now["epoch"], now["step"])]:
                session.send(Resumed(earlier[-1] + 1))
        elif not now and self._resumes is not False:
            session.send(Resumed(len(marks)) if self._resumes else Doubt(_UNPLACED))


class SavedResults:
    """Reports the file ``path``, if it can only be this trial's.

    Args:
        is_own: Whether no other trial has that path.
    """

    def __init__(self, session: Session, path: Path, cleanup: ExitStack, *, is_own: bool) -> None:
        self._session, self._path = session, path
        self._advice = "Delete it, and run the trial again." if is_own else _OWN_FILE
        if is_own:
            self._before = _found_at_first(path, session.context.dir)
        else:
            self._before = _look_at(path)
            self._claim(cleanup)

    def report(self) -> None:
        before = self._before
        if before and before.state == _state(self._path):
            raise TrialFailure(
                f"The program did not write its metrics_file, {self._path}, which is older than "
                "the trial."
            )
        send, monitor = self._session.send, self._session.context.rules.monitor
        rows = read_metrics(self._path, monitor, lambda text: send(Doubt(text)))
        if before and before.rows:
            size, new = before.state[1], self._path.read_bytes()
            if _hashed(new[:size]) == before.rows and new[size:].strip():
                raise TrialFailure(
                    f"The metrics_file {self._path} holds rows from before the trial. "
                    f"{self._advice}"
                )
        for row in rows:
            self._session.record(row)

    def _claim(self, cleanup: ExitStack) -> None:
        name = f".metrics-{digest(os.path.realpath(self._path))}.lock"
        with suppress(OSError):  # Some file systems refuse locks.
            path = self._session.context.dir.parent.parent / name
            lock = LockFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))
            cleanup.callback(lock.close)
            if not lock.try_lock():
                raise TrialFailure(
                    f"Another running trial has the metrics_file {self._path} too. {_OWN_FILE}"
                )


class _Found(NamedTuple):
    """A metrics file as it was before the program ran. ``rows`` is its digest, if it had any."""

    state: list[int]
    rows: str | None


def _found_at_first(path: Path, trial_folder: Path) -> _Found | None:
    """What earlier attempts have written is the trial's, but not what the first one found."""
    if Path(os.path.normpath(path)).is_relative_to(trial_folder):
        return None
    note = trial_folder / _FOUND
    if not note.exists():
        with replacing(note) as draft:
            draft.write_text(json.dumps(_look_at(path)))
    found = json.loads(note.read_bytes())
    return _Found(*found) if found else None


def _look_at(path: Path) -> _Found | None:
    if (state := _state(path)) is None:
        return None
    old = b""
    with suppress(OSError):
        old = path.read_bytes() if state[1] <= MAX_BYTES else b""
    has_rows = old.startswith(b"{") or old.count(b"\n") > 1  # More than a header.
    return _Found(state, _hashed(old) if has_rows else None)


def _hashed(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _state(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_ctime_ns]
