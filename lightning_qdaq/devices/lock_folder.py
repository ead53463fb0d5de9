"""The folder in which the sweeps and scripts of all users meet.

A GPU belongs to whoever has locked ``<uuid>.lock``. Beside the locks lie notes, ``hold-*.json`` and
``wait-*.json``, which say who that is and who comes next. A note counts only while its writer keeps
it locked, so a crash leaves nothing that matters. Sweeps of older releases meet here too, so these
names and the notes' keys must stay.

Anyone can put anything here. So no link is followed, and nothing is ever written to a file that
this process did not just create.
"""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
import shlex
import stat
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from lightning_qdaq.errors import DeviceError
from lightning_qdaq.system.locks import LockFile
from lightning_qdaq.text import printable

NoteKind = Literal["hold", "wait"]

_CAUTIOUS = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)
_NOTE_BYTES = 16_384
# Notes of dead processes are deleted, and QDAQ_LOCK_DIR may name a folder that has other files.
_NOTE_NAME = re.compile(r"(hold|wait)-\d{20}-[0-9a-f]{8}\.json")
# A waiter that has not touched its note for this long is suspended, and loses its turn meanwhile.
_SILENCE_SECONDS = 5.0
_YOUNG_SECONDS = 3600.0


@dataclass(frozen=True)
class Note:
    """Notes sort by ``name`` from the oldest to the newest."""

    name: str
    uuids: frozenset[str]
    who: str


@dataclass(frozen=True)
class PostedNote:
    """A note of this process."""

    path: Path
    file: LockFile
    uuids: tuple[str, ...]
    who: str

    def touch(self) -> None:
        _touch(self.file, self.path)

    def remove(self) -> None:
        self.file.close()
        with suppress(OSError):
            self.path.unlink()


class LockFolder:
    def __init__(self) -> None:
        # Not TMPDIR, which often differs between users and between jobs.
        shared = tempfile.gettempdir() if sys.platform == "win32" else "/tmp"
        chosen = os.environ.get("QDAQ_LOCK_DIR")
        self.path = Path(chosen).absolute() if chosen else Path(shared, "lightning-qdaq-locks")
        self._is_default = not chosen
        if not chosen and self.path.is_symlink():
            raise self._unusable(self.path, "it is a link")

    def lock_path(self, uuid: str) -> Path:
        return self.path / f"{re.sub(r'[^A-Za-z0-9-]', '_', uuid)}.lock"

    def try_lock(self, uuid: str, *, shared: bool = False) -> LockFile | None:
        """Lock a GPU, or return ``None`` if another has."""
        path = self.lock_path(uuid)
        try:
            file = self._open_lock(path)
        except OSError as error:
            raise self._unusable(path, error.strerror) from error
        if file.try_lock(shared=shared):
            return file
        file.close()
        return None

    def is_locked(self, uuid: str) -> bool:
        lock = self.try_lock(uuid)
        if lock:
            lock.close()
        return lock is None

    def post(self, kind: NoteKind, uuids: Sequence[str], who: str) -> PostedNote:
        name = f"{kind}-{time.time_ns():020}-{secrets.token_hex(4)}.json"
        return self._post(self.path / name, tuple(uuids), who)

    def post_again(self, note: PostedNote) -> PostedNote:
        """Replace a note that has been deleted. It keeps its name, and so its place."""
        again = self._post(note.path, note.uuids, note.who)
        note.file.close()
        return again

    def keep(self, file: LockFile, path: Path) -> bool:
        """Whether ``file`` still lies at ``path``. It is kept too young for cleaners of /tmp."""
        try:
            held = os.fstat(file.descriptor)
            if not os.path.samestat(held, path.lstat()):
                return False
        except OSError:
            return False
        if held.st_nlink == 1 and time.time() - held.st_mtime > _YOUNG_SECONDS:
            with suppress(OSError):
                _touch(file, path)
        return True

    def notes(self, kind: NoteKind) -> list[Note]:
        """Return the notes of living processes, oldest first."""
        try:
            names = sorted(name for name in os.listdir(self.path) if name.startswith(f"{kind}-"))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._unusable(self.path, error.strerror) from error
        notes = [self._read(name, kind) for name in names if _NOTE_NAME.fullmatch(name)]
        return [note for note in notes if note]

    def _post(self, path: Path, uuids: tuple[str, ...], who: str) -> PostedNote:
        content = json.dumps({"gpus": uuids, "who": who}).encode()
        try:
            return PostedNote(path, self._publish(path, content, 0o644), uuids, who)
        except OSError as error:
            raise self._unusable(self.path, error.strerror) from error

    def _read(self, name: str, kind: NoteKind) -> Note | None:
        path = self.path / name
        with (
            suppress(OSError, ValueError, LookupError, TypeError, RecursionError),
            closing(LockFile(os.open(path, os.O_RDONLY | _CAUTIOUS))) as file,
        ):
            if file.try_lock(shared=True):
                path.unlink()
                return None
            silence = time.time() - os.fstat(file.descriptor).st_mtime
            if kind == "hold" or silence < _SILENCE_SECONDS:
                content = json.loads(os.read(file.descriptor, _NOTE_BYTES))
                return Note(name, frozenset(content["gpus"]), printable(str(content["who"])))
        return None

    def _open_lock(self, path: Path) -> LockFile:
        try:
            regular = stat.S_ISREG(path.lstat().st_mode)
        except FileNotFoundError:
            with suppress(FileExistsError):
                self._publish(path, b"", 0o666).close()
        else:
            if not regular:
                self._clear(path)
                return self._open_lock(path)
        try:
            return LockFile(os.open(path, os.O_RDWR | _CAUTIOUS))  # NFS locks need write access.
        except PermissionError:
            return LockFile(os.open(path, os.O_RDONLY | _CAUTIOUS))

    def _clear(self, path: Path) -> None:
        """Remove a link, pipe or empty folder from a lock's place. Nobody can be holding one."""
        # One at a time, or the slower of two would remove the real lock that the faster made.
        with closing(LockFile(os.open(self.path, os.O_RDONLY))) as folder:
            for _ in range(100):
                if folder.try_lock():
                    break
                time.sleep(0.01)
            else:
                raise self._unusable(path, "it is not a regular file")
            with suppress(FileNotFoundError):
                mode = path.lstat().st_mode
                if stat.S_ISDIR(mode):
                    path.rmdir()
                elif not stat.S_ISREG(mode):
                    path.unlink()

    def _publish(self, path: Path, content: bytes, mode: int) -> LockFile:
        """Create ``path`` so that others first see it complete, readable and locked."""
        self._create_folder()
        if sys.platform == "win32":  # An open file cannot lose a name there.
            file = LockFile(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL))
            os.write(file.descriptor, content)
            file.try_lock()
            return file
        descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=self.path)
        file = LockFile(descriptor)
        try:
            os.fchmod(descriptor, mode)
            os.write(descriptor, content)
            file.try_lock()
            os.link(draft, path)
        except BaseException:
            file.close()
            raise
        finally:
            os.unlink(draft)
        return file

    def _create_folder(self) -> None:
        with suppress(FileExistsError):
            self.path.mkdir(parents=True)
            self.path.chmod(0o1777)
        # Root in a container can use a mount point that Docker made, and mends it for the others.
        if self._is_default and self._is_closed():
            with suppress(OSError), closing(LockFile(os.open(self.path, _CAUTIOUS))) as folder:
                os.fchmod(folder.descriptor, 0o1777)

    def _is_closed(self) -> bool:
        """Whether it is a folder in which only its owner can create files."""
        with suppress(OSError):
            mode = self.path.stat().st_mode
            return stat.S_ISDIR(mode) and not mode & (stat.S_IWGRP | stat.S_IWOTH)
        return False

    def _unusable(self, path: Path, reason: str | None) -> DeviceError:
        remedy = "Have its owner remove it or open it to all users"
        if reason == os.strerror(errno.EACCES) and not self.path.is_symlink() and self._is_closed():
            remedy = (
                "Only its owner may write to the folder, as when Docker has created it for a "
                f"mount. Run `sudo chmod 1777 {shlex.quote(str(self.path))}`"
            )
        return DeviceError(
            f"Cannot use {path} to lock GPUs: {reason}. {remedy}, "
            "or set QDAQ_LOCK_DIR to another folder for everyone on this machine."
        )


def _touch(file: LockFile, path: Path) -> None:
    os.utime(file.descriptor if os.utime in os.supports_fd else path)
