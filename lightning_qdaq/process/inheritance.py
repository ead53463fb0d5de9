"""The files and handlers that a trial takes over from the caller, and their flushing at exit."""

from __future__ import annotations

import ctypes
import faulthandler
import fcntl
import gc
import io
import logging
import os
import signal
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from logging import StreamHandler
from typing import Any

from lightning_qdaq.private import cpython
from lightning_qdaq.snapshot.project import is_users
from lightning_qdaq.snapshot.settings import install_signal_handlers, users_signal_handlers

# Each is flushed before those that it may write into. Other kinds, such as gzip's, come second.
_FLUSHING_ORDER: dict[type, int] = {
    io.TextIOWrapper: 0,
    io.BufferedWriter: 2,
    io.BufferedRandom: 2,
    io.FileIO: 3,
}
_fflush = ctypes.CDLL(None).fflush if os.name == "posix" else None


@dataclass(frozen=True)
class _ReadPosition:
    descriptor: int
    flags: int
    position: int
    status: os.stat_result


@dataclass
class Inheritance:
    """The open files and the handlers of the caller. That of a fresh interpreter is empty."""

    _writers: list[Any] = field(default_factory=list)
    _signal_handlers: dict[int, Any] = field(default_factory=dict)
    _read_positions: list[_ReadPosition] = field(default_factory=list)
    _replaced: list[object] = field(default_factory=list)  # Collecting them would close them.

    @classmethod
    def prepare(cls) -> Inheritance:
        """In the caller, just before the fork: empty the buffers, or each trial would again."""
        files = [file for file in _written_files() if type(file) in _FLUSHING_ORDER]
        inheritance = cls([*cpython.logging_handlers(), *files], users_signal_handlers())
        inheritance.flush()
        return inheritance

    def settle(self) -> None:
        """In the template: drop the caller's terminal, its signals and its duties at exit."""
        gc.freeze()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        faulthandler.disable()
        cpython.forget_parents_duties()
        self._replace_streams()
        self._read_positions = _read_positions()
        # PyTorch alone has dozens of handlers of this kind, which flush after each record.
        self._writers = [w for w in self._writers if type(w).flush is not StreamHandler.flush]

    def take_over(self) -> None:
        """In a trial: get the user's signal handlers, and a position of its own in each file."""
        install_signal_handlers(self._signal_handlers)
        for file in self._read_positions:
            with suppress(OSError):
                if os.path.samestat(os.fstat(file.descriptor), file.status):
                    own = os.open(f"/proc/self/fd/{file.descriptor}", file.flags)
                    os.lseek(own, file.position, os.SEEK_SET)
                    os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))
                    os.close(own)

    def flush(self) -> None:
        """Write out what is buffered for the caller's files and the standard streams."""
        _flush([sys.stdout, sys.stderr, *self._writers, sys.__stdout__, sys.__stderr__])
        if _fflush:
            _fflush(None)

    def _replace_streams(self) -> None:
        self._replaced.append(sys.stdin)
        null = os.open(os.devnull, os.O_RDONLY)
        if null != 0:
            os.dup2(null, 0)
            os.close(null)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
        for name in ("stdout", "stderr"):
            stream, real = getattr(sys, name), getattr(sys, f"__{name}__")
            if _is_capture(stream):
                self._replaced.append(stream)
                setattr(sys, name, real)
                for handler in self._writers:
                    if type(handler) is logging.StreamHandler and handler.stream is stream:
                        handler.stream = real


def _is_capture(stream: Any) -> bool:
    """Whether a standard stream collects output for the caller, who would never see a trial's."""
    if not isinstance(stream, io.IOBase) or is_users(stream):
        return False
    with suppress(OSError, ValueError):
        return not (stream.fileno() in (1, 2) or os.fstat(stream.fileno()).st_nlink)
    return True


def _read_positions() -> list[_ReadPosition]:
    """Return the files that are being read. Forks share a position, which suits only writers."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if descriptor > 2 and stat.S_ISREG(status.st_mode):
                position = os.lseek(descriptor, 0, os.SEEK_CUR)
                access = flags & os.O_ACCMODE
                if access == os.O_RDONLY or (access == os.O_RDWR and position < status.st_size):
                    flags &= os.O_ACCMODE | os.O_APPEND
                    found.append(_ReadPosition(descriptor, flags, position, status))
    return found


def flush_own_files() -> None:
    """Write out what is buffered for the files that this process has opened."""
    _flush(file for file in _written_files() if type(file) in _FLUSHING_ORDER)


def close_own_files() -> None:
    """Close the files that this process has opened, as an interpreter does by freeing them."""
    for file in _written_files():
        with suppress(Exception):
            if _descriptor(file) not in (1, 2):
                file.close()


def _descriptor(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except OSError:
        return None


def _written_files() -> list[Any]:
    """Return the files that are open for writing. A fork does not see those that were frozen."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, cpython.FileBase)}
    kinds -= {io.BytesIO, io.StringIO}
    files = []
    for file in [found for found in objects if type(found) in kinds]:
        with suppress(Exception):
            if not file.closed and file.writable():
                files.append(file)
    return sorted(files, key=lambda file: _FLUSHING_ORDER.get(type(file), 1))


def _flush(writers: Iterable[Any]) -> None:
    for writer in writers:
        with suppress(AttributeError, OSError, ValueError):
            writer.flush()
