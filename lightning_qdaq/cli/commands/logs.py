"""``qdaq logs``."""

from __future__ import annotations

import codecs
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

from lightning_qdaq.store.folder import read_state
from lightning_qdaq.store.ownership import has_launcher
from lightning_qdaq.store.selection import select
from lightning_qdaq.text import printable

_CHUNK = 2**16
_COLOUR = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


def execute(folder: Path, trial: str | None, follow: bool) -> int:
    root, logs = folder.resolve(), _Logs()
    while True:
        is_live = has_launcher(root)
        state = read_state(root)
        chosen = select(state, [trial]) if trial else state.records.values()
        is_named = not trial or len(chosen) > 1
        for record in chosen:
            log = state.log(record)
            if log and (trial or record.status == "running"):
                logs.add(log, record.trial.name if is_named else "")
        logs.show_new()
        is_open = any(record.status in ("pending", "running", "interrupted") for record in chosen)
        if not (follow and is_live and (is_open or not trial)):
            break
        # Reading the journal of a large sweep takes a while, so only the logs are read often.
        for _ in range(3 + len(state.records) // 500):
            time.sleep(0.2)
            logs.show_new()
    if not logs.has_shown:
        hint = "" if trial else " from a running trial. To see one that has ended, name it"
        print(f"There is no output{hint}.", file=sys.stderr)
    return 0


class _Logs:
    """Prints what is new in each log, under the trial's name whenever that changes."""

    def __init__(self) -> None:
        self._names: dict[Path, str] = {}
        self._read: dict[Path, int] = {}
        self._decoders: dict[Path, codecs.IncrementalDecoder] = {}
        self._last: Path | None = None

    @property
    def has_shown(self) -> bool:
        return self._last is not None

    def add(self, log: Path, name: str) -> None:
        if log not in self._names:
            self._names[log], self._read[log] = name, 0
            self._decoders[log] = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def show_new(self) -> None:
        for log, name in self._names.items():
            size = _size(log)
            if size <= self._read[log]:
                continue
            if name and log != self._last:
                print("\n" * self.has_shown + printable(f"==> {name} <=="))
            self._last = log
            with open(log, "rb") as file:
                file.seek(self._read[log])
                while file.tell() < size and (data := file.read(_CHUNK)):
                    text = _COLOUR.sub("", self._decoders[log].decode(data))
                    print(printable(text, keep="\n\r\t"), end="", flush=True)
                self._read[log] = file.tell()


def _size(path: Path) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0
