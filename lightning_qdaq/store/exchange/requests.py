"""Requests to a running sweep, and its answers, as files in its folder.

So they need no socket, reach another machine, and can be made only by someone who may write there.
"""

from __future__ import annotations

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_qdaq.errors import FolderError
from lightning_qdaq.store import codec
from lightning_qdaq.system.files import read_patiently, replacing

# Only files of exactly this form are ours to read and delete: the folder may be a user's own.
_FILE_NAME = re.compile(r"(request|answer)-(?P<token>[0-9a-f]{16})-\d{20}-[0-9a-f]{8}\.json")


@dataclass(frozen=True)
class Request:
    """``command`` is a subcommand of ``qdaq``, and ``trials`` are its ``TRIAL`` arguments."""

    command: str
    trials: list[str] = field(default_factory=list)
    now: bool = False
    devices: Any = None

    def __str__(self) -> str:
        devices = [] if self.devices is None else [str(self.devices)]
        return " ".join([self.command, *self.trials, *devices, *["--now"] * self.now])


@dataclass(frozen=True)
class Answer:
    text: str
    refused: bool = False


def post(root: Path, token: str, request: Request) -> str:
    """Address ``request`` to the launcher with that token, and return its name."""
    name = f"{token}-{time.time_ns():020}-{secrets.token_hex(4)}.json"
    try:
        _write(root / f"request-{name}", request)
    except OSError as error:
        raise FolderError(
            f"Cannot write in {root}: {error.strerror}. Only someone who may write in a sweep's "
            "folder can steer it."
        ) from error
    return name


def collect(root: Path, name: str) -> Answer | None:
    """Return the answer to the request ``name``, once there is one."""
    path = root / f"answer-{name}"
    with suppress(OSError):
        answer = codec.build(Answer, codec.decode(path.read_bytes()))
        with suppress(OSError):
            path.unlink()
        return answer
    return None


def withdraw(root: Path, name: str) -> bool:
    """Take the request back. Return whether the launcher had not yet taken it."""
    with suppress(OSError):
        (root / f"request-{name}").unlink()
        return True
    return False


def pending(root: Path, token: str) -> Iterator[tuple[str, Request]]:
    """Take the requests to the launcher with that token, oldest first, each with its name."""
    for entry in _entries(root):
        if not entry.startswith(f"request-{token}-"):
            continue
        try:
            content = read_patiently(root / entry)
            (root / entry).unlink()
            request = codec.build(Request, codec.decode(content))
        except (OSError, ValueError):  # It was withdrawn, or is damaged.
            continue
        yield entry.removeprefix("request-"), request


def answer(root: Path, name: str, reply: Answer) -> None:
    with suppress(OSError):  # The journal has it too.
        _write(root / f"answer-{name}", reply)


def discard_others(root: Path, token: str) -> None:
    """Delete what was addressed to earlier launchers."""
    for entry in _entries(root):
        match = _FILE_NAME.fullmatch(entry)
        if match and match["token"] != token:
            with suppress(OSError):
                (root / entry).unlink()


def _entries(root: Path) -> list[str]:
    with suppress(OSError):
        return sorted(name for name in os.listdir(root) if name.startswith(("request-", "answer-")))
    return []


def _write(path: Path, content: Request | Answer) -> None:
    with replacing(path) as draft:
        draft.write_bytes(codec.encode(content))
        draft.chmod(0o644)  # The reader may be another user, whatever this one's umask is.
