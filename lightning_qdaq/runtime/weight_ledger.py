"""Notice when trials that save weights under one path get each other's.

For each such path, a file in the sweep's folder says which trial wrote it last, and what each
earlier writer had left there. A file is digested only once a second trial touches it.

A ``Command``'s program runs this file too. That may be any Python from 3.8 on, without this
package, so the file imports only the standard library.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import stat
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import IO

LOADED, OVERWROTE = "loaded", "overwrote"
REMEDY = "Give each trial a file of its own: save under trial.dir, or under {dir} in a command."

_WEIGHTS = re.compile(
    r"\.(pt|pth|ckpt|safetensors|pdparams|keras)(\.tar)?$"
    # These formats hold data as often as weights, so the rest of the name decides.
    r"|(model|weight|param|best|last|checkpoint|ckpt).*\.(bin|pkl|pickle|joblib|np[yz]|h5|tar)$",
    re.IGNORECASE,
)
_LOCK_SECONDS = 60.0  # Another trial may be suspended in the middle of a save.


class ReplacedWeightsError(RuntimeError):
    """A trial is about to load another trial's weights in the place of its own."""

    def __init__(self, path: str) -> None:
        super().__init__(
            f"This trial saved {path}, but another trial has since replaced that file, so loading "
            f"it gives the other's weights. {REMEDY}"
        )


class _PathRecord:
    """What is known of one path.

    Attributes:
        writer: The trial whose content is there now.
        process: The host and the process that began to write it.
        digest: Of that content, if it was known beforehand.
        displaced: For each trial whose content another has replaced, the digest of that.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        try:
            stored = dict(json.loads(file.read()))
        except (ValueError, TypeError):  # It is new, or damaged.
            stored = {}
        self.writer: str | None = stored.get("writer")
        self.process: tuple[str, int] = stored.get("process", ("", 0))
        self.digest: str | None = stored.get("digest")
        self.displaced: dict[str, str] = stored.get("displaced", {})

    def save(self) -> None:
        stored = {name: value for name, value in vars(self).items() if name != "_file"}
        self._file.seek(0)
        self._file.write(json.dumps(stored).encode())
        self._file.truncate()


class WeightLedger:
    """One attempt's view of the records in ``folder``. It observes that attempt's files.

    Args:
        own_folder: The trial's, where no other writes.
        findings: A file in which every process of the attempt notes what has gone wrong.
    """

    def __init__(self, folder: str, trial: str, own_folder: str, findings: str) -> None:
        self._folder = folder
        self._trial = trial
        self._own_folder = os.path.join(os.path.realpath(own_folder), "")
        self._findings = findings
        self._thread = threading.local()

    @contextmanager
    def writing(self, path: str, is_tensors: bool) -> Iterator[None]:
        with self._record(path, is_tensors, create=True) as record:
            if record:
                with suppress(OSError):
                    self._take_over(record, path, None)
            yield

    @contextmanager
    def reading(self, path: str, is_tensors: bool) -> Iterator[None]:
        with self._record(path, is_tensors, create=False) as record:
            own = record.displaced.get(self._trial) if record else None
            if own and content_digest(path) not in (own, None):
                with suppress(OSError):
                    self._note(LOADED, path, own)
                raise ReplacedWeightsError(os.path.abspath(path))
            yield

    def renaming(self, source: str, path: str) -> None:
        is_tensors = self._vacate(source)
        with suppress(OSError), self._record(path, is_tensors, create=True) as record:
            if record:
                self._take_over(record, path, content_digest(source))

    def removing(self, path: str) -> None:
        self._vacate(path)

    def _vacate(self, path: str) -> bool:
        """Note that the file leaves ``path``. Return whether it is one of weights."""
        with suppress(OSError), self._record(path, True, create=False) as record:
            if record:
                self._displace_writer(record, path)
                if record.displaced:
                    record.save()
                else:  # Or each temporary file would leave one.
                    os.unlink(self._record_path(os.path.realpath(path)))
                return True
        return False

    def _take_over(self, record: _PathRecord, path: str, digest: str | None) -> None:
        self._displace_writer(record, path)
        record.displaced.pop(self._trial, None)
        record.writer = self._trial
        record.process = (_host(), os.getpid())
        record.digest = digest
        record.save()

    def _displace_writer(self, record: _PathRecord, path: str) -> None:
        """Keep the digest of what another trial has left at ``path``."""
        writer, record.writer = record.writer, None
        if writer is None or writer == self._trial:
            return
        # Half a file says nothing: both trials may be downloading the same one.
        if record.digest is None and _is_being_written(path, *record.process):
            return
        digest = record.digest or content_digest(path)
        if digest:
            record.displaced[writer] = digest
            self._note(OVERWROTE, path, digest)

    def _note(self, kind: str, path: str, digest: str) -> None:
        with open(self._findings, "a", encoding="ascii") as file:
            file.write(json.dumps([kind, os.path.abspath(path), digest]) + "\n")

    @contextmanager
    def _record(self, path: str, is_tensors: bool, *, create: bool) -> Iterator[_PathRecord | None]:
        """Yield the path's record under a lock, so that no other trial saves there meanwhile."""
        name = os.path.basename(path)
        is_weights = (is_tensors or _WEIGHTS.search(name)) and "cache" not in name.lower()
        if not is_weights or getattr(self._thread, "is_busy", False):
            yield None
            return
        self._thread.is_busy = True  # The files that are opened meanwhile are heard of too.
        try:
            with ExitStack() as cleanup:
                record = None
                with suppress(OSError, ValueError):  # The user's own call must not fail of this.
                    record = self._open_record(os.path.realpath(path), create, cleanup)
                yield record
        finally:
            self._thread.is_busy = False

    def _open_record(self, path: str, create: bool, cleanup: ExitStack) -> _PathRecord | None:
        if path.startswith(self._own_folder):
            return None
        if create and not os.path.isdir(self._folder):
            with suppress(FileExistsError):
                os.mkdir(self._folder)
        flags = os.O_RDWR | (os.O_CREAT if create else 0)
        descriptor = os.open(self._record_path(path), flags, 0o666)
        file = cleanup.enter_context(open(descriptor, "r+b", buffering=0))  # noqa: SIM115
        _lock(descriptor, cleanup)
        return _PathRecord(file)

    def _record_path(self, path: str) -> str:
        return os.path.join(self._folder, hashlib.sha256(os.fsencode(path)).hexdigest()[:24])


def content_digest(path: str) -> str | None:
    """Digest what a file holds. Return ``None`` if it cannot be read."""
    import zipfile

    if not os.path.isfile(path):
        return None
    digest = hashlib.sha256()
    # torch.save writes an archive. Its index is quick to read, and its bytes depend on its name.
    with suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not m.filename.endswith("serialization_id")]
        if all(member.CRC or not member.file_size for member in members):
            digest.update(repr([(member.CRC, member.file_size) for member in members]).encode())
            return digest.hexdigest()[:24]
    try:
        with open(path, "rb") as file:
            for block in iter(lambda: file.read(2**20), b""):
                digest.update(block)
    except OSError:
        return None
    return digest.hexdigest()[:24]


def _lock(descriptor: int, cleanup: ExitStack) -> None:
    """Wait for the file's lock, but go on without it where there are none, or it takes too long."""
    with suppress(ImportError, OSError):
        import fcntl

        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                cleanup.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have a copy.
                return
            time.sleep(0.01)


def _is_being_written(path: str, host: str, pid: int) -> bool:
    if host != _host():
        return False
    descriptors = f"/proc/{pid}/fd"
    with suppress(OSError):
        for name in os.listdir(descriptors):
            link = os.path.join(descriptors, name)
            with suppress(OSError):
                if os.lstat(link).st_mode & stat.S_IWUSR and os.path.samefile(link, path):
                    return True
    return False


def _host() -> str:
    return os.uname().nodename if hasattr(os, "uname") else ""
