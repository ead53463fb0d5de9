"""The append-only JSON Lines file in which a sweep records what happens."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning_qdaq.errors import FolderError
from lightning_qdaq.store import codec
from lightning_qdaq.store.events import FORMAT, Event, Report, TrialEvent
from lightning_qdaq.store.serialization import from_json, to_json
from lightning_qdaq.system.files import read_patiently

_NAME = "lightning-qdaq"
# A power cut can take reports, whose places in the history stay empty. So many may in all.
_MOST_LOST_REPORTS = 1_000_000


def read_events(path: Path) -> list[Event | int]:
    """Return the events after the header, and in the place of a damaged line its number.

    A last line with no end is still being written, or torn.
    """
    try:
        header, *lines = read_patiently(path).split(b"\n")
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}.") from error
    if not lines and _header(FORMAT).startswith(header):
        return []
    gaps = _Gaps()
    events: list[Event | int] = []
    for number, line in enumerate(lines[:-1], start=2):
        try:
            event = from_json(codec.decode(line))
            gaps.admit(event)
            events.append(event)
        except ValueError:
            if line.strip():
                events.append(number)
    if not _has_header(path, header):
        if all(isinstance(event, int) for event in events):
            raise FolderError(f"{path} is not the journal of a sweep. Choose another folder.")
        events.append(1)
    return events


class _Gaps:
    """Keeps an absurd index of a report from making a history that fills the memory."""

    def __init__(self) -> None:
        self._lengths: Counter[str] = Counter()
        self._room = _MOST_LOST_REPORTS

    def admit(self, event: Event) -> None:
        if not (isinstance(event, TrialEvent) and isinstance(event.fact, Report)):
            return
        gap = event.fact.index - self._lengths[event.id]
        if gap > self._room:
            raise ValueError("The report's index is far beyond the history.")
        if gap >= 0:
            self._room -= gap
            self._lengths[event.id] = event.fact.index + 1


class Journal:
    """The writing end. Only the launcher that holds the folder's lock has one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._file = path.open("a+b", buffering=0)
            self._file.seek(0)
            content = self._file.readall()
            self._size = content.rfind(b"\n") + 1
            self._file.truncate(self._size)
            older = tuple(map(_header, range(1, FORMAT)))
            if content.startswith(older):
                # An older release must not meet the events that follow.
                with path.open("r+b") as file:
                    file.write(_header(FORMAT))
        except OSError as error:
            raise unwritable(path, error) from error
        if self._size == 0:
            self._write(_header(FORMAT))

    def append(self, events: Iterable[Event]) -> None:
        self._write(b"".join(codec.encode(to_json(event)) for event in events))

    def _write(self, lines: bytes) -> None:
        data = memoryview(lines)
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise unwritable(self._path, error) from error
        self._size += len(data)

    def sync(self) -> None:
        """Make all that was appended outlast a power cut."""
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise unwritable(self._path, error) from error

    def close(self) -> None:
        self._file.close()


def unwritable(path: Path, error: OSError) -> FolderError:
    return FolderError(
        f"Cannot write {path}: {error.strerror}. All that was recorded is kept. Once the disk has "
        "space and can be written, the same call goes on from there."
    )


def _has_header(path: Path, line: bytes) -> bool:
    header = None
    with suppress(ValueError):
        header = codec.decode(line)
    if not isinstance(header, dict) or header.get("journal") != _NAME:
        return False
    version = header.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise FolderError(
            f"{path} has format version {version}, and this release reads up to version {FORMAT}. "
            "Upgrade lightning-qdaq to open it."
        )
    return isinstance(version, int)


def _header(version: int) -> bytes:
    return codec.encode({"journal": _NAME, "format": version})
