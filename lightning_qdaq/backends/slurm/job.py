"""One job, as seen from outside: what has been done about it, and what has been heard of it."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from lightning_qdaq.backends.slurm.commands import Client, QueueRow, job_id
from lightning_qdaq.backends.slurm.endings import JobEnd, explain, read_log
from lightning_qdaq.backends.slurm.payload import RESTARTED
from lightning_qdaq.backends.slurm.polling import file_pause
from lightning_qdaq.store.events import Outcome, Progress, Running
from lightning_qdaq.store.exchange.jobs import JobFolder, StopOrder, Ticket
from lightning_qdaq.system.locks import LockFile

_RECEIPT = "sbatch.txt"
_OBEY_SECONDS = 10.0  # scancel signals all of a job's processes at once, so an order comes first.
_INTERRUPTED = JobEnd(Outcome("interrupted"))
# squeue can leave out a job that is well. So many answers in a row must lack it, and all but the
# first are to a question for its id.
_MOST_ABSENCES = 3


class SlurmJob:
    """A job of this launcher's, or with no ``command`` one that an earlier launcher has left.

    Attributes:
        command: The ``sbatch`` that submits it.
        is_due: It is certain not to be in the queue, and should be submitted.
        is_gone: It is certain not to be in the queue, and will not be.
        ids: Those under which it may be in the queue.
        progress: What it has told, each with its number, that nobody has taken yet.
        said: The outcome that it has told.
        has_begun: It has started on a node.
        has_run: So has the trial's process.
        cancel_at: From when on ``scancel`` is needed.
        hear_at: When its files are to be read again.
    """

    def __init__(self, folder: JobFolder, ticket: Ticket, command: Sequence[str] = ()) -> None:
        self.folder, self.ticket, self.command = folder, ticket, command
        self.is_due = bool(command)
        self.is_gone = self.is_stopped = self.has_begun = self.has_run = False
        self.id: str | None = None
        self.ids: set[str] = set()
        self.row: QueueRow | None = None
        self.progress: list[tuple[int, Progress]] = []
        self.said: Outcome | None = None
        self.ending: JobEnd | None = None
        self.cancel_at = math.inf
        self.hear_at = self._last_news = time.monotonic()
        self._heard = 0
        self._absences = 0
        self._shown: Running | None = None
        for note in folder.notes.read():
            if isinstance(note.fields, Outcome):
                self.ending = JobEnd(note.fields)
                self.cancel_at = 0
            elif isinstance(note.fields, Running):
                self._shown = note.fields
        self.read_receipt()
        self.hear()

    @property
    def is_missing(self) -> bool:
        """Whether ``squeue`` has left it out, but it is too early to believe that."""
        return self._absences > 0 and not self.is_gone

    @property
    def place(self) -> Running | None:
        """Its id and why it waits, until it tells where it is itself."""
        if self.has_begun:
            return None
        if self.id is None:
            return Running(waits="sbatch")
        if self.row is None and self._shown and self._shown.job:
            return self._shown
        if self.row and not self.row.is_waiting:
            return Running(job=self.id, waits="its start")
        reason = self.row.reason if self.row else "None"
        return Running(job=self.id, waits="its turn" if reason == "None" else reason)

    def submit(self) -> Client:
        """Start ``sbatch``, which writes the id into the folder and holds a lock there.

        So it can outlive the launcher, and the next one still waits for it and learns the id.
        """
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        with closing(LockFile(os.open(self.folder.path / _RECEIPT, flags, 0o666))) as receipt:
            receipt.try_lock_if_supported()
            self.is_due = False
            return Client(self.command, receipt.descriptor)

    def read_receipt(self) -> bool:
        """Take the id from the receipt. Return false while ``sbatch`` may yet submit the job."""
        if self.id is not None:
            return True
        path, is_final = self.folder.path / _RECEIPT, True
        with suppress(OSError), closing(LockFile(os.open(path, os.O_RDONLY))) as receipt:
            is_final = receipt.try_lock_if_supported(shared=True)
            found = job_id(path.read_text(errors="replace"))
            if found:
                self._identify(found)
        return is_final or self.id is not None

    def hear(self) -> None:
        """Read what is new in its folder."""
        now = time.monotonic()
        if (
            any(isinstance(order, StopOrder) for order in self.folder.orders.read())
            and not self.is_stopped
        ):
            self._note_stop(force=False)
        for entry in self.folder.news.read():
            news = entry.fields
            self._heard += 1
            self._absences = 0
            self._last_news = now
            if isinstance(news, Outcome):
                self.said = news
                continue
            if isinstance(news, Running) and news.job:
                self._identify(news.job)
                self.has_begun, self.has_run = True, news.pid is not None
            self.progress.append((self._heard, news))
        # Any other outcome may be SLURM's doing, and waits for the queue to say.
        if self.said and (self.is_stopped or self.said.status in ("completed", "pruned")):
            self.end(JobEnd(self.said))
        place = self.place
        if place and place != self._shown and not self.ending:
            self._shown = place
            self.folder.note(place)
        self.hear_at = now + file_pause(now - self._last_news)

    def stop(self, *, force: bool) -> None:
        self.folder.order_stop(force=force)
        self.hear()  # It may have a result after all.
        self._note_stop(force=force)

    def end(self, ending: JobEnd) -> None:
        if self.ending is None:
            self.ending = ending
            self.folder.note(ending.outcome)

    def see(self, rows: Sequence[QueueRow], *, had_begun: bool) -> None:
        """Take in the rows with its name. ``had_begun`` is as of before ``squeue`` was asked."""
        self.hear()
        self._absences = 0 if rows or self.said or self.id is None else self._absences + 1
        if 0 < self._absences < _MOST_ABSENCES:
            return
        # Of a job that another cluster runs, that cluster's row tells, or else only the job.
        if self.said or not all(row.is_revoked for row in rows):
            rows = [row for row in rows if not row.is_revoked]
        live = [row for row in rows if not row.has_ended]
        own = [row for row in rows if row.id == self.id and (self.has_begun or not live)]
        self.row = row = next(iter([*own, *live, *rows]), None)
        if row:
            self.id = row.id
        self.ids = {row.id for row in live}
        if self.id is None and self.command and not (self.is_stopped or self.ending):
            self.is_due = True  # sbatch gave no answer, and had not got through.
            return
        self.is_gone = not live
        if row and self._is_requeued(row, had_begun):
            row = replace(row, state="REQUEUED")
        elif row and not row.has_ended:
            return
        if self.is_stopped or self.id is None:
            self.end(_INTERRUPTED)
        elif self.ending is None:
            log = read_log(self.ticket.log)
            self.end(explain(self.id, row, log, self.said, has_run=self.has_run))
        # The next attempt is a job of its own. And on a node that is cut off, this one may live.
        self.stop(force=True)

    def belongs_to(self, root: Path) -> bool:
        return self.ticket.root == str(root)

    def disown(self) -> None:
        """Forget a job of the folder that this one was copied or moved from."""
        self.end(_INTERRUPTED)
        self.is_gone = True

    def _is_requeued(self, row: QueueRow, had_begun: bool) -> bool:
        if row.is_waiting:  # SLURM holds a job for good if a node has failed to launch it.
            return had_begun or "requeued held" in row.reason.replace("_", " ")
        return os.path.exists(self.folder.path / RESTARTED)

    def _identify(self, id: str) -> None:
        self.id = id
        self.ids.add(id)

    def _note_stop(self, *, force: bool) -> None:
        self.is_stopped = True
        self.hear_at = self._last_news = time.monotonic()
        patience = _OBEY_SECONDS if self.has_begun and not force else 0
        self.cancel_at = min(self.cancel_at, time.monotonic() + patience)
        if self.is_due:
            self.is_due, self.is_gone = False, True
        if self.is_gone or force:
            self.end(_INTERRUPTED)
