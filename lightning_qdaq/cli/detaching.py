"""``qdaq run --detach``: go on in a process that outlives the terminal."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path

from lightning_qdaq.errors import ArgumentError, FolderError
from lightning_qdaq.store.ownership import foreign_file, has_had_launcher, has_launcher, launcher_of
from lightning_qdaq.store.paths import LAUNCHER_LOG
from lightning_qdaq.text import printable

_HEADING = b"The messages of qdaq run --detach:\n"


def detach(root: Path, shown: str) -> int | None:
    """Return ``None`` in the process that is to run the sweep in ``root``.

    The caller's own process waits until that sweep is under way, or has ended, and gets an exit
    status. ``shown`` is the folder as an argument for the commands that it suggests.
    """
    if not hasattr(os, "fork"):
        raise ArgumentError("--detach needs Linux or macOS.")
    if has_launcher(root):
        raise FolderError(f"{root} is in use by {launcher_of(root) or 'another launcher'}.")
    path = root / LAUNCHER_LOG
    _begin_log(path)
    with open(path, "ab") as log, open(os.devnull) as nothing:
        start = log.tell()
        pid = os.fork()
        if pid == 0:
            os.setsid()
            for source, stream in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), stream)
            return None
    while not _has_started(root, pid):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            with open(path, errors="replace") as said:
                said.seek(start)
                print(said.read(), end="", file=sys.stderr if code else sys.stdout)
            return code if code >= 0 else 128 - code
        time.sleep(0.05)
    print(printable(f"The sweep runs as process {pid}, and writes its messages to {path}."))
    print(printable(f"To follow it: qdaq status {shown} --watch. To end it: qdaq stop {shown}"))
    return 0


def _begin_log(path: Path) -> None:
    """Create the log, or make sure that the file of that name is one."""
    try:
        with open(path, "xb") as log:
            log.write(_HEADING)
    except FileExistsError:
        if not path.is_file():
            raise foreign_file(path) from None
        with open(path, "rb") as log:
            if log.read(len(_HEADING)) != _HEADING and not has_had_launcher(path.parent):
                raise foreign_file(path) from None


def _has_started(root: Path, pid: int) -> bool:
    claim = launcher_of(root)
    return claim is not None and claim.pid == pid and claim.activity != "starting"
