"""The append-only JSON Lines file in which a sweep records what happens."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_qdaq.errors import FolderError
from lightning_qdaq.store.events import FORMAT, Event, from_json, to_json
from lightning_qdaq.store.migration import upgrade

_HEADER = {"journal": "lightning-qdaq", "format": FORMAT}
_FLOAT = "$float"  # JSON has no NaN and no infinity.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def read_events(path: Path) -> list[Event | int]:
    """The events after the header, and in the place of a damaged line its number.

    A last line with no end is still being written, or torn.
    """
    try:
        header, *lines = path.read_bytes().split(b"\n")
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}.") from error
    if not lines and _line(_HEADER).startswith(header):
        return []
    events: list[Event | int] = []
    for number, line in enumerate(lines[:-1], start=2):
        try:
            text = line.decode()
            data = json.loads(text, object_hook=_revive) if _FLOAT in text else json.loads(text)
            events.append(from_json(upgrade(data)))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            if line.strip():
                events.append(number)
    if not _has_header(path, header):
        if all(isinstance(event, int) for event in events):
            raise FolderError(f"{path} is not the journal of a sweep. Choose another folder.")
        events.append(1)
    return events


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
            older = tuple(_line(_HEADER | {"format": number}) for number in range(1, FORMAT))
            if content.startswith(older):
                # An older release must not meet the events that follow.
                with path.open("r+b") as file:
                    file.write(_line(_HEADER))
        except OSError as error:
            raise unwritable(path, error) from error
        if self._size == 0:
            self._write(_line(_HEADER))

    def append(self, events: Iterable[Event]) -> None:
        self._write(b"".join(_line(to_json(event)) for event in events))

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
        header = json.loads(line)
    version = header.get("format") if isinstance(header, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise FolderError(
            f"{path} has format version {version}, and this release reads up to version {FORMAT}. "
            "Upgrade lightning-qdaq to open it."
        )
    return isinstance(version, int)


def _line(event: dict[str, Any]) -> bytes:
    try:
        return _encode(event).encode() + b"\n"
    except ValueError:
        return _encode(_finite(event)).encode() + b"\n"


def _finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: repr(value)}
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return [_finite(item) for item in value] if isinstance(value, list) else value


def _revive(value: dict[str, Any]) -> Any:
    return float(value[_FLOAT]) if value.keys() == {_FLOAT} else value
