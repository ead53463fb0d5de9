"""The files of an attempt that runs as a cluster's job, and so can outlive its launcher.

They are the only link between the two. Each file has one writer at a time, exists before the job
does, and is opened anew for each use: that is what a network filesystem keeps consistent.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from lightning_qdaq.store import codec, paths
from lightning_qdaq.store.events import Doubt, Outcome, Running, Unrecorded
from lightning_qdaq.store.serialization import News, check_time, news_from_json, redacted
from lightning_qdaq.system.files import read_patiently, replacing

_FOLDER_NAME = re.compile(r"[0-9a-f]{16}\.\d+")
# NFS can show a file's new length before its new content, which reads as zeros meanwhile.
_HOLE_SECONDS = 10.0
_DAMAGED = "A message of the trial's SLURM job was damaged, so its history may lack a report."
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Ticket:
    """Written before the job is submitted, so that it can be found whenever its launcher dies.

    Attributes:
        name: The job's name in the queue. No other has it.
        trial: The trial's id.
        root: The sweep's folder. A copy of that has no jobs.
        log: Where the job's own output goes, as opposed to the trial's.
        host: The machine that submitted it.
        version: The build of this package there, which the job's node must have too.
    """

    name: str
    trial: str
    root: str
    log: str
    user: int
    host: str
    version: str


@dataclass(frozen=True)
class StopOrder:
    """A job that runs is to end its trial, and one that starts later runs nothing."""

    force: bool = False
    stop: bool = True  # Tells it from the other kind of order.


@dataclass(frozen=True)
class VerdictOrder:
    """Answers the report that was line ``report`` of the job's news, counted from 1."""

    report: int
    prune: bool


@dataclass(frozen=True)
class Bulletin:
    """A line of a job's news or notes."""

    event: str
    time: float
    fields: News

    @classmethod
    def now(cls, fact: News) -> Bulletin:
        return cls(fact.kind, time.time(), redacted(fact))


class Feed(Generic[_Item]):
    """A file of JSON lines that one process appends to while another follows it.

    Args:
        parse: Makes an item of a line, and raises ``ValueError`` if that is damaged.
        stand_in: Makes the item that takes a damaged line's place. Without it, none does.
    """

    def __init__(
        self,
        path: Path,
        parse: Callable[[Any], _Item],
        stand_in: Callable[[], _Item] | None = None,
    ) -> None:
        self.path = path
        self._parse = parse
        self._stand_in = stand_in
        self._offset = 0
        self._unsent = b""
        self._hole_seen: float | None = None

    def write(self, items: Iterable[_Item] = ()) -> bool:
        """Return whether all is written. What is not goes first in the next call."""
        self._unsent += b"".join(map(codec.encode, items))
        if self._unsent:
            with suppress(OSError), open(self.path, "ab", buffering=0) as file:
                while self._unsent:
                    self._unsent = self._unsent[file.write(self._unsent) :]
        return not self._unsent

    def read(self) -> list[_Item]:
        """Return the lines that have become whole since the last call."""
        lines = []
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") or self._may_yet_fill(line):
                    break
                lines.append(line)
                self._offset += len(line)
        return self._items(lines)

    def read_all(self) -> list[_Item]:
        """Return all whole lines, whatever ``read`` has returned."""
        try:
            return self._items(read_patiently(self.path).split(b"\n")[:-1])
        except OSError:
            return []

    def _items(self, lines: Iterable[bytes]) -> list[_Item]:
        items = []
        for line in lines:
            try:
                items.append(self._parse(codec.decode(line)))
            except (ValueError, LookupError, TypeError):
                if self._stand_in:
                    items.append(self._stand_in())
        return items

    def _may_yet_fill(self, line: bytes) -> bool:
        if b"\0" not in line:
            self._hole_seen = None
            return False
        if self._hole_seen is None:
            self._hole_seen = time.monotonic()
        return time.monotonic() - self._hole_seen < _HOLE_SECONDS


class JobFolder:
    """A folder under a sweep's ``jobs``, until the attempt's end is in the journal.

    Attributes:
        news: From the job: its progress, and last its outcome.
        notes: From whoever asked the cluster's queue: why the job waits, and how it ended.
        orders: To the job: verdicts, and stops.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.news = Feed(path / "news.jsonl", _parse_bulletin, _damage_bulletin)
        self.notes = Feed(path / "notes.jsonl", _parse_bulletin)
        self.orders = Feed(path / "orders.jsonl", _parse_order)

    @classmethod
    def of(cls, root: Path, trial_folder: str | Path, attempt: int) -> JobFolder:
        # A trial's folder may lie at any depth, so its last part does not tell it from others.
        relative = os.fsencode(os.path.relpath(root / trial_folder, root))
        return cls(root / paths.JOBS / f"{hashlib.sha256(relative).hexdigest()[:16]}.{attempt}")

    def issue(self, ticket: Ticket) -> None:
        for feed in (self.news, self.notes, self.orders):
            feed.path.write_bytes(b"")
        with replacing(self.path / "ticket.json") as draft:
            draft.write_bytes(codec.encode(ticket))

    def ticket(self) -> Ticket | None:
        try:
            return codec.build(Ticket, codec.decode(read_patiently(self.path / "ticket.json")))
        except (OSError, ValueError):
            return None

    def tell(self, fact: News) -> None:
        self.news.write([Bulletin.now(fact)])

    def note(self, fact: News) -> None:
        self.notes.write([Bulletin.now(fact)])

    def order_stop(self, *, force: bool = False) -> None:
        self.orders.write([StopOrder(force)])

    def story(self) -> list[tuple[float, News]]:
        """Return what the journal should hold of the attempt, with an outcome if it has ended."""
        news, notes = self.news.read_all(), self.notes.read_all()
        story = [each for each in news if not isinstance(each.fields, Outcome | Unrecorded)]
        if not news:
            story = [each for each in notes if isinstance(each.fields, Running)][-1:]
        # The queue knows better than the job why that was killed.
        story += [each for each in (*notes, *news) if isinstance(each.fields, Outcome)][:1]
        return [(each.time, each.fields) for each in story]

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with suppress(OSError):
            self.path.parent.rmdir()


def job_folders(root: Path) -> list[tuple[JobFolder, Ticket]]:
    found = []
    for path in sorted(root.glob(f"{paths.JOBS}/*")):
        folder = JobFolder(path)
        ticket = folder.ticket() if _FOLDER_NAME.fullmatch(path.name) else None
        if ticket:
            found.append((folder, ticket))
    return found


def order_stop(root: Path, trials: Collection[str] | None = None) -> None:
    """Order the jobs of these trials, or all jobs, to stop."""
    for folder, ticket in job_folders(root):
        if trials is None or ticket.trial in trials:
            folder.order_stop()


def _parse_bulletin(data: Any) -> Bulletin:
    kind = data["event"]
    return Bulletin(kind, check_time(data["time"]), news_from_json(kind, data["fields"]))


def _damage_bulletin() -> Bulletin:
    return Bulletin.now(Doubt(_DAMAGED))


def _parse_order(data: Any) -> StopOrder | VerdictOrder:
    return codec.build(StopOrder, data) if "stop" in data else codec.build(VerdictOrder, data)
