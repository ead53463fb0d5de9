"""Replace a file in one step, read files that may be large or far away, and measure folders."""

from __future__ import annotations

import errno
import glob
import os
import secrets
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# What a network filesystem that is mounted soft answers while its server is away.
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN, errno.EHOSTDOWN)
_RETRY_PAUSES = (0.05, 0.5, 2.0)
_DRAFT_DIGITS = 8


@contextmanager
def replacing(path: Path, *, writer: str | None = None, private: bool = False) -> Iterator[Path]:
    """Yield a draft that becomes ``path`` when the block ends, so that nobody sees half a file.

    Args:
        writer: Names someone who writes ``path`` only once at a time. The drafts that they left
            when they were killed are deleted.
        private: Only the owner may read the file, from its creation on.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name}.{writer or ''}"
    if writer:
        for stale in path.parent.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * _DRAFT_DIGITS}.draft"):
            stale.unlink(missing_ok=True)
    # A new name each time: a writer that counts as dead may live on, on a node that was lost.
    draft = path.with_name(f"{stem}.{secrets.token_hex(_DRAFT_DIGITS // 2)}.draft")
    try:
        if private:
            draft.touch(0o600, exist_ok=False)
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_patiently(path: Path) -> bytes:
    """Read a file, and try again for a few seconds after an error that may pass."""
    for pause in _RETRY_PAUSES:
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno not in _PASSING_ERRORS:
                raise
        time.sleep(pause)
    return path.read_bytes()


def tail(path: Path, limit: int) -> str:
    """Return the whole lines among the last ``limit`` bytes, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            start = max(file.seek(0, os.SEEK_END) - limit, 0)
            file.seek(start)
            text = file.read(limit).decode(errors="replace")
    except OSError:
        return ""
    if start == 0:
        return text
    return text.partition("\n")[2].strip() or text


def size_of(paths: Iterable[Path], *, freed: bool = False) -> int:
    """Return the bytes in these files and folders. No link is followed, and hard links count once.

    With ``freed``, a file that also has a name elsewhere does not count, as deleting leaves it.
    """
    sizes = {}
    names = Counter[tuple[int, int]]()
    pending = [os.fspath(path) for path in paths]
    while pending:
        path = pending.pop()
        with suppress(OSError):  # It is gone already, or not ours to read.
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                pending += [os.path.join(path, name) for name in os.listdir(path)]
                continue
            inode = (status.st_dev, status.st_ino)
            names[inode] += 1
            is_linked_elsewhere = names[inode] < status.st_nlink
            sizes[inode] = 0 if freed and is_linked_elsewhere else status.st_size
    return sum(sizes.values())
