"""The locks on a slot's GPUs, and the note that says whose they are."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_qdaq.devices.lock_folder import LockFolder, PostedNote
from lightning_qdaq.errors import DeviceError
from lightning_qdaq.system.locks import LockFile

# How often a holder makes sure that no cleaner of /tmp has deleted its files.
RENEW_SECONDS = 0.2


@dataclass(frozen=True)
class HoldTerms:
    """What a process needs, beside the open files, to take over a hold."""

    folder: LockFolder
    names: tuple[str, ...]
    who: str
    note: Path
    is_shared: bool


class Hold:
    """Locked GPUs.

    A GPU is always won with an exclusive lock. A sweep then turns that into a shared one, and gives
    each further trial there a shared lock of its own. So the GPU is free as soon as the last of
    them has ended, whatever the launcher is doing.
    """

    def __init__(self, terms: HoldTerms, locks: list[LockFile], note: PostedNote) -> None:
        self._terms = terms
        self._locks = locks
        self._note = note
        self._renewer: tuple[threading.Thread, threading.Event] | None = None

    @classmethod
    def take(
        cls, folder: LockFolder, names: Sequence[str], who: str, *, shared: bool
    ) -> Hold | None:
        """Lock all of the GPUs ``names``, or none."""
        return cls._lock(folder, names, who, joins=False, shared=shared)

    @classmethod
    def adopt(cls, terms: HoldTerms, descriptors: Sequence[int]) -> Hold:
        """Take over the hold that another process has handed over."""
        note, *locks = map(LockFile, descriptors)
        return cls(terms, locks, PostedNote(terms.note, note, terms.names, terms.who))

    def hand_over(self) -> tuple[HoldTerms, list[int]]:
        """Return the arguments of ``adopt``. Renewing is the other process's duty from now on."""
        self._stop_renewing()
        return self._terms, [file.descriptor for file in (self._note.file, *self._locks)]

    def extend(self) -> Hold | None:
        """Take a further hold on the same GPUs, unless this one has ended where it was adopted."""
        terms = self._terms
        hold = self._lock(terms.folder, terms.names, terms.who, joins=True, shared=True)
        # A hold ends with its note first. So if that still stands, nobody else has come between.
        if hold and not any(note.name == terms.note.name for note in terms.folder.notes("hold")):
            hold.release()
            return None
        return hold

    def renew(self) -> None:
        """Lock again whatever has been deleted. What fails now is tried at the next call."""
        folder = self._terms.folder
        with suppress(DeviceError, OSError):
            for index, name in enumerate(self._terms.names):
                if folder.keep(self._locks[index], folder.lock_path(name)):
                    continue
                lock = folder.try_lock(name, shared=self._terms.is_shared)
                if lock:
                    self._locks[index].close()
                    self._locks[index] = lock
            if not folder.keep(self._note.file, self._note.path):
                self._note = folder.post_again(self._note)

    def renew_in_background(self) -> None:
        def keep_renewing() -> None:
            while not stop.wait(RENEW_SECONDS):
                self.renew()

        stop = threading.Event()
        thread = threading.Thread(target=keep_renewing, name="qdaq-locks", daemon=True)
        thread.start()
        self._renewer = thread, stop

    def release(self) -> None:
        """Close this process's files. Their copies in another process keep the GPUs locked."""
        self._stop_renewing()
        self._note.remove()
        for lock in self._locks:
            lock.close()

    def end(self) -> None:
        """Free the GPUs, also if another process still has these files open."""
        for file in (self._note.file, *self._locks):
            file.unlock()
        self.release()

    def _stop_renewing(self) -> None:
        if self._renewer:
            thread, stop = self._renewer
            self._renewer = None
            stop.set()
            thread.join()

    @classmethod
    def _lock(
        cls, folder: LockFolder, names: Sequence[str], who: str, *, joins: bool, shared: bool
    ) -> Hold | None:
        locks: list[LockFile] = []
        try:
            for name in names:
                lock = folder.try_lock(name, shared=joins)
                if lock is None:
                    return None
                locks.append(lock)
                if shared and not lock.try_lock(shared=True):
                    return None
            note = folder.post("hold", names, who)
            hold = cls(HoldTerms(folder, tuple(names), who, note.path, shared), locks, note)
            locks = []  # They are the hold's now.
            return hold
        finally:
            for lock in locks:
                lock.close()
