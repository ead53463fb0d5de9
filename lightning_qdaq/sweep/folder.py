"""A sweep's folder: its paths, its locks, and reading it from outside."""

from __future__ import annotations

import gc
import itertools
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from lightning_qdaq.errors import ArgumentError, FolderError
from lightning_qdaq.locks import LockFile
from lightning_qdaq.sweep.journal import Event, Journal, read_events, unwritable
from lightning_qdaq.sweep.ledger import Call, Ledger
from lightning_qdaq.sweep.results import SweepResults
from lightning_qdaq.sweep.space import TrialSpec
from lightning_qdaq.sweep.values import encode_params
from lightning_qdaq.text import printable

_JOURNAL = "journal.jsonl"
_LAUNCHER_LOCK = "launcher.lock"
_TRIALS_LOCK = "trials.lock"
_LOG = "output.log"
_READER_SECONDS = 0.5  # A reader holds the launcher's lock for an instant, to see if it is free.
_DYING_SECONDS = 60.0


class SweepFolder:
    """The folder, held by this launcher. What it records goes to the journal and the ledger."""

    def __init__(self, path: Path | None) -> None:
        try:
            self.root = (path or _new_folder()).resolve()
            self.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            where = path or "a folder under runs/"
            raise FolderError(
                f"Cannot create {where}: {error.strerror}. Pass another out."
            ) from error
        self.guard = self.root / _TRIALS_LOCK
        self.ledger = Ledger(self.root)
        self._unsynced = False
        with ExitStack() as cleanup:
            self._lock(cleanup)
            if (self.root / _JOURNAL).exists():
                self.ledger.replay(read_events(self.root / _JOURNAL))
            self._journal = cleanup.enter_context(closing(Journal(self.root / _JOURNAL)))
            for event in self.ledger.closing_events():
                self.record([event])
            self._cleanup = cleanup.pop_all()

    def record(self, events: Iterable[Event]) -> None:
        pending = iter(events)
        while batch := list(itertools.islice(pending, 1000)):
            self._journal.append(batch)
            for event in batch:
                self.ledger.apply(event)
                self._unsynced |= event["event"] == "end"

    def record_call(self, call: Call) -> None:
        about = {"event": "call", "uid": secrets.token_hex(8), "time": time.time()}
        self.record([about | asdict(call)])

    def sync(self) -> None:
        """Put the outcomes so far on disk. Called when the next trials are already under way."""
        if self._unsynced:
            self._journal.sync()
            self._unsynced = False

    def trial_event(self, trial: TrialSpec, *, has_log: bool) -> Event:
        """Defines ``trial``, with a folder that nothing has used."""
        slug = re.sub(r"[^A-Za-z0-9.=+-]+", "_", trial.name)[:60].strip("._-")
        names = (f"trials/{slug}-{trial.id}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return {
            "event": "trial",
            "id": trial.id,
            "config": trial.config_id,
            "name": trial.name,
            "seed": trial.seed,
            "params": encode_params(trial.params),
            "dir": next(name for name in names if not os.path.lexists(f"{self.root}/{name}")),
            "log": _LOG if has_log else None,
        }

    def close(self) -> None:
        self._cleanup.close()

    def _lock(self, cleanup: ExitStack) -> None:
        path = self.root / _LAUNCHER_LOCK
        try:
            own, guard = (
                cleanup.enter_context(closing(LockFile(os.open(p, os.O_RDWR | os.O_CREAT, 0o666))))
                for p in (path, self.guard)
            )
            if not _within(_READER_SECONDS, own.try_lock):
                holder = printable(os.read(own.descriptor, 200).decode(errors="replace").strip())
                raise FolderError(
                    f"{self.root} is in use by {holder or 'another launcher'}. "
                    "Wait for it to end, or pass another out."
                )
            os.ftruncate(own.descriptor, 0)
            os.write(own.descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
            if not _within(_DYING_SECONDS, guard.try_lock):
                raise FolderError(
                    f"Trials of a launcher that has died are still running in {self.root}. "
                    f"End the processes that have {self.guard} open."
                )
            guard.close()
        except OSError as error:
            raise unwritable(path, error) from error


@contextmanager
def _without_collection() -> Iterator[None]:
    """Loading makes many objects and no garbage, so collections would only double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def load_results(out: str | os.PathLike[str]) -> SweepResults:
    """Return the results of every trial in the sweep's folder ``out``, also while it runs.

    No user code is imported: classes, functions, enums and dataclasses come back as text.
    """
    if not isinstance(out, str | os.PathLike):
        raise ArgumentError(f"out must be a folder's path, not {out!r}.")
    root = Path(out).expanduser().resolve()
    if not (root / _JOURNAL).is_file():
        cause = f"it has no {_JOURNAL}" if root.is_dir() else "there is no such folder"
        raise FolderError(f"{out} holds no sweep: {cause}.")
    ledger = Ledger(root)
    was_running = _has_launcher(root)
    ledger.replay(read_events(root / _JOURNAL))
    if was_running or _has_launcher(root):
        ledger.touch_running()
    else:
        for event in ledger.closing_events():
            ledger.apply(event)
    if not ledger.calls:
        return SweepResults([], monitor=None, mode="min", out=root)
    trials = [ledger.result(record) for record in ledger.records.values()]
    return SweepResults(
        trials, monitor=ledger.calls[-1].monitor, mode=ledger.calls[-1].mode, out=root
    )


def _has_launcher(root: Path) -> bool:
    with suppress(OSError), closing(LockFile(os.open(root / _LAUNCHER_LOCK, os.O_RDONLY))) as lock:
        return not lock.try_lock(shared=True)
    return False


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stamp if number == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _within(seconds: float, attempt: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
