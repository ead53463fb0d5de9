"""Which launcher has a sweep's folder.

A file lock says so where locks work. On cluster filesystems they are often local to a node, or
refused. So the launcher also keeps a claim: a file that names its process, and that it touches as
it runs. On its own machine the process decides, and elsewhere the touches.
"""

from __future__ import annotations

import os
import re
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from lightning_qdaq.errors import FolderError
from lightning_qdaq.store import codec, paths
from lightning_qdaq.store.journal import unwritable
from lightning_qdaq.system.files import read_patiently, replacing
from lightning_qdaq.system.locks import LockFile
from lightning_qdaq.text import printable

SILENCE_SECONDS = 20.0  # After so long with no touch, a launcher elsewhere counts as dead.
_UNREADABLE_SECONDS = 300.0  # For so long a launcher goes on while it cannot read its own claim.
_READER_SECONDS = 0.5  # A reader holds the launcher's lock for an instant, to see if it is free.
_DYING_SECONDS = 60.0
_held: set[str] = set()  # The tokens of this process's own claims.

# How the files of these names begin, if a launcher of any release has written them.
_BEGINNINGS = {
    paths.JOURNAL: re.compile(rb'\{"journal": ?"lightning-qdaq"'),
    paths.LAUNCHER_CLAIM: re.compile(rb'\{"token": ?"[0-9a-f]{16}", ?"pid"'),
    paths.LAUNCHER_LOCK: re.compile(rb"process \d+ on .*\n?\Z"),
}


@dataclass(frozen=True)
class Claim:
    """A launcher.

    Attributes:
        token: Requests are addressed to it, so that no later launcher obeys them.
        machine: Differs wherever ``pid`` would mean another process, as in a container.
        inode: The folder's. A copy of a running sweep has no launcher.
        activity: ``starting``, ``running``, ``paused`` or ``stopping``.
    """

    token: str
    pid: int
    host: str
    machine: str
    inode: int
    activity: str = "starting"

    def __str__(self) -> str:
        return printable(f"process {self.pid} on {self.host}")


class Ownership:
    """This process's hold on the folder ``root``."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._claim_file = root / paths.LAUNCHER_CLAIM
        self._last_read = time.monotonic()
        _refuse_foreign_files(root)
        with ExitStack() as cleanup:
            try:
                inode, host = root.stat().st_ino, socket.gethostname()
                self.claim = Claim(secrets.token_hex(8), os.getpid(), host, _machine(), inode)
                self._take(cleanup)
            except OSError as error:
                raise unwritable(root / paths.LAUNCHER_LOCK, error) from error
            self._cleanup = cleanup.pop_all()

    def renew(self) -> None:
        """Show that this launcher lives. Raises ``FolderError`` if the folder is not its own."""
        try:
            claim = self._load_own_claim()
        except (FileNotFoundError, NotADirectoryError):
            raise FolderError(
                f"{self._root} was deleted or renamed during the sweep. If it was renamed, pass "
                "the new name as out, and the sweep goes on from there."
            ) from None
        except (OSError, ValueError) as error:
            if time.monotonic() - self._last_read > _UNREADABLE_SECONDS:
                raise FolderError(
                    f"Cannot read {self._claim_file}: {error}. All that was recorded is kept. "
                    "Once the folder can be read, the same call goes on from there."
                ) from error
        else:
            if claim.token != self.claim.token:
                raise FolderError(
                    f"{self._root} was taken over by {claim} while this one was silent."
                )
            self._last_read = time.monotonic()
        with suppress(OSError):
            os.utime(self._claim_file)

    def announce(self, activity: str) -> None:
        self.renew()
        self.claim = replace(self.claim, activity=activity)
        with suppress(OSError), replacing(self._claim_file) as draft:
            draft.write_bytes(codec.encode(self.claim))

    def close(self) -> None:
        self._cleanup.close()

    def _load_own_claim(self) -> Claim:
        try:
            return _load_claim(self._root)
        except FileNotFoundError:  # A network filesystem can deny a file for a moment.
            time.sleep(_READER_SECONDS)
            return _load_claim(self._root)

    def _take(self, cleanup: ExitStack) -> None:
        lock = cleanup.enter_context(closing(self._open_launcher_lock()))
        signature = os.read(lock.descriptor, 200).decode(errors="replace").strip()
        if not _within(_READER_SECONDS, lock.try_lock_if_supported):
            raise self._in_use(printable(signature) or _read_claim(self._root))
        self._remove_dead_claim()
        try:
            with open(self._claim_file, "xb") as file:  # Only one can, on any filesystem.
                file.write(codec.encode(self.claim))
        except FileExistsError:
            raise self._in_use(_read_claim(self._root)) from None
        _held.add(self.claim.token)
        cleanup.callback(self._withdraw)
        if signature:  # An empty file may be the user's, and serves as a lock all the same.
            self._sign(lock)
        self._wait_for_orphaned_trials()

    def _open_launcher_lock(self) -> LockFile:
        path = self._root / paths.LAUNCHER_LOCK
        try:
            lock = LockFile(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            return LockFile(os.open(path, os.O_RDWR))
        self._sign(lock)
        return lock

    def _sign(self, lock: LockFile) -> None:
        os.lseek(lock.descriptor, 0, os.SEEK_SET)
        os.ftruncate(lock.descriptor, os.write(lock.descriptor, f"{self.claim}\n".encode()))
        os.lseek(lock.descriptor, 0, os.SEEK_SET)

    def _remove_dead_claim(self) -> None:
        """Raises ``FolderError`` if the claim that the folder has is a living launcher's."""
        root = self._root
        other = _read_claim(root)
        if other:
            is_here = other.machine == self.claim.machine
            is_alive = _lives(other, root) if is_here else _is_touched(root)
            if is_alive:
                raise self._in_use(other)
        elif _within(_READER_SECONDS, lambda: not self._claim_file.exists()):
            return
        # An unreadable one that stays is of a launcher that died before it wrote a word.
        if _read_claim(root) == other:
            self._claim_file.unlink(missing_ok=True)

    def _wait_for_orphaned_trials(self) -> None:
        path = self._root / paths.TRIALS_LOCK

        def are_trials_gone() -> bool:
            self.renew()
            return guard.try_lock_if_supported()

        with closing(LockFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o666))) as guard:
            if not _within(_DYING_SECONDS, are_trials_gone):
                raise FolderError(
                    f"Trials of a launcher that has died are still running in {self._root}. "
                    f"End the processes that have {path} open."
                )

    def _withdraw(self) -> None:
        _held.discard(self.claim.token)
        claim = _read_claim(self._root)
        if claim and claim.token == self.claim.token:
            with suppress(OSError):
                self._claim_file.unlink()

    def _in_use(self, holder: object) -> FolderError:
        return FolderError(
            f"{self._root} is in use by {holder or 'another launcher'}. "
            "Wait for it to end, or pass another out."
        )


def has_had_launcher(root: Path) -> bool:
    """Whether ``root`` is a sweep's folder already, and not just one with files of such names."""
    return any(pattern.match(_beginning(root / name)) for name, pattern in _BEGINNINGS.items())


def foreign_file(path: Path) -> FolderError:
    return FolderError(
        f"A sweep would overwrite {path}, which no sweep has written. "
        "Pass another out, or move that file away."
    )


def _refuse_foreign_files(root: Path) -> None:
    """Refuse a folder in which a file that a launcher overwrites is somebody else's."""
    for name in (paths.LAUNCHER_CLAIM, paths.LAUNCHER_LOCK):
        path = root / name
        text = _beginning(path).strip(b"\0")  # A power cut can leave zeros.
        is_no_file = os.path.islink(path) or os.path.isdir(path)
        if is_no_file or (text and not _BEGINNINGS[name].match(text)):
            raise foreign_file(path)
    if not has_had_launcher(root):
        for name in (paths.LAUNCHER_CLAIM, paths.HYDRA_JOBS):
            if os.path.lexists(root / name):
                raise foreign_file(root / name)
        # One with whole lines may be a journal with a damaged header, which its reader tells.
        journal = root / paths.JOURNAL
        if os.path.lexists(journal) and b"\n" not in _beginning(journal):
            raise foreign_file(journal)


def _beginning(path: Path) -> bytes:
    if os.path.isfile(path):  # Opening a pipe would wait.
        with suppress(OSError), open(path, "rb") as file:
            return file.read(4096)
    return b""


def launcher_of(root: Path) -> Claim | None:
    """Return the living launcher's claim. A launcher of the first release keeps none."""
    claim = _read_claim(root)
    if claim is None:
        return None
    if claim.machine == _machine():
        return claim if _lives(claim, root) else None
    return claim if _is_locked(root) or time.time() - _touched(root) < SILENCE_SECONDS else None


def has_launcher(root: Path) -> bool:
    return _is_locked(root) or launcher_of(root) is not None


def _is_locked(root: Path) -> bool:
    path = root / paths.LAUNCHER_LOCK
    with suppress(OSError), closing(LockFile(os.open(path, os.O_RDONLY))) as lock:
        return not lock.try_lock(shared=True)
    return False


def _load_claim(root: Path) -> Claim:
    return codec.build(Claim, codec.decode(read_patiently(root / paths.LAUNCHER_CLAIM)))


def _read_claim(root: Path) -> Claim | None:
    try:
        return _load_claim(root)
    except (OSError, ValueError):
        return None


def _machine() -> str:
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{socket.gethostname()} {namespace}"


def _lives(claim: Claim, root: Path) -> bool:
    """Whether a claim that was made on this machine is a living launcher's."""
    try:
        if root.stat().st_ino != claim.inode:
            return False
        if claim.pid == os.getpid():
            return claim.token in _held
        opened = psutil.Process(claim.pid).open_files()  # The id may have been given out again.
    except psutil.AccessDenied:  # Another user's.
        return _is_locked(root) or time.time() - _touched(root) < SILENCE_SECONDS
    except (OSError, psutil.Error):
        return False
    return any(os.path.basename(file.path) == paths.LAUNCHER_LOCK for file in opened)


def _touched(root: Path) -> float:
    # Opening the file makes a network filesystem look again.
    with suppress(OSError), open(root / paths.LAUNCHER_CLAIM, "rb") as file:
        return os.fstat(file.fileno()).st_mtime
    return 0.0


def _is_touched(root: Path) -> bool:
    """Watch for a touch, as the clocks of two machines may differ by any amount."""
    before = _touched(root)
    return _within(SILENCE_SECONDS, lambda: _touched(root) != before) and _touched(root) > 0


def _within(seconds: float, attempt: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
