"""A sweep's folder: writing to it as its launcher, and reading it from outside."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from lightning_qdaq.errors import FolderError
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Event, Fact, Marked, Outcome
from lightning_qdaq.store.exchange import requests
from lightning_qdaq.store.journal import Journal, read_events, unwritable
from lightning_qdaq.store.ownership import Ownership, has_launcher
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.serialization import redacted
from lightning_qdaq.store.state import SweepState

_RENEW_SECONDS = 1.0
_EVENTS_PER_WRITE = 1000


class TrialLayout:
    """Where trials have their folders. By default, each has the one that its definition names."""

    def place(self, events: list[Event]) -> list[Event]:
        """Return ``events`` as they are to be recorded, with the folder of each new trial."""
        return events

    def prepare(self, record: Record) -> None:
        """Put into the trial's folder what its next attempt needs."""


class SweepFolder:
    """The folder, held by this launcher. What it records goes to the journal and the state."""

    def __init__(self, path: Path | None) -> None:
        self.root = create_folder(path)
        self.guard = self.root / paths.TRIALS_LOCK
        self.state = SweepState(self.root)
        self.layout = TrialLayout()
        self._renewed = time.monotonic()
        self._unsynced = False
        with ExitStack() as cleanup:
            self.ownership = cleanup.enter_context(closing(Ownership(self.root)))
            requests.discard_others(self.root, self.ownership.claim.token)
            if (self.root / paths.JOURNAL).exists():
                self.state.replay(read_events(self.root / paths.JOURNAL))
            self._journal = cleanup.enter_context(closing(Journal(self.root / paths.JOURNAL)))
            self.catch_up()
            self._cleanup = cleanup.pop_all()

    def catch_up(self) -> None:
        """Record what has become of attempts that no runner watches. Jobs may still run then."""
        for event in self.state.closing_events():
            self.record([event])
            self._unsynced = True

    def record(self, events: Iterable[Event]) -> None:
        pending = iter(events)
        while True:
            batch = list(itertools.islice(pending, _EVENTS_PER_WRITE))
            if not batch:
                return
            self._keep_hold()
            batch = [redacted(event) for event in self.layout.place(batch)]
            self._journal.append(batch)
            for event in batch:
                self.state.apply(event)

    def record_fact(self, record: Record, fact: Fact, now: float) -> None:
        self.record([self.state.event(record, fact, now)])
        self._unsynced |= isinstance(fact, Outcome | Marked)

    def sync(self) -> None:
        """Put the outcomes so far on disk. Called when the next trials are already under way."""
        self._keep_hold()
        if self._unsynced:
            self._journal.sync()
            self._unsynced = False

    def trial_folder(self, record: Record) -> Path:
        """Create the trial's folder, but never again a sweep's that has been taken away."""
        self.ownership.renew()
        folder = self.state.folder(record)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.layout.prepare(record)
        except OSError as error:
            raise unwritable(folder, error) from error
        return folder

    def close(self) -> None:
        self._cleanup.close()

    def _keep_hold(self) -> None:
        if time.monotonic() - self._renewed >= _RENEW_SECONDS:
            self.ownership.renew()
            self._renewed = time.monotonic()


def read_state(root: Path) -> SweepState:
    """Read the state of the sweep in ``root``, as anyone but its launcher does."""
    check_is_sweep(root)
    state = SweepState(root)
    was_running = has_launcher(root)
    state.replay(read_events(root / paths.JOURNAL))
    if was_running or has_launcher(root):
        state.touch_running()
    else:
        state.replay(state.closing_events())
    return state


def check_is_sweep(root: Path) -> None:
    try:
        (root / paths.JOURNAL).stat()
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {paths.JOURNAL}" if root.is_dir() else "there is no such folder"
        raise FolderError(f"{root} holds no sweep: {cause}.") from None
    except OSError as error:
        raise FolderError(f"Cannot read {root}: {error.strerror}.") from error


def create_folder(path: Path | None) -> Path:
    """Create ``path``, or a new folder under ``runs/``, and return it resolved."""
    try:
        root = (path or _new_folder()).resolve()
        root.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        where = path or "a folder under runs/"
        raise FolderError(f"Cannot create {where}: {error.strerror}. Pass another out.") from error
    return root


def _new_folder() -> Path:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", stamp if number == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path
