"""While trials run: record what each uses, and notice edits that the frozen copy does not hide."""

from __future__ import annotations

import fnmatch
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from lightning_qdaq.backends.base import Lane
from lightning_qdaq.code import commands, digests, modules, overlay, units, variables
from lightning_qdaq.code.commands import Program
from lightning_qdaq.code.selection import IGNORE_FILE, is_credentials
from lightning_qdaq.code.units import Fingerprint, Unit
from lightning_qdaq.errors import FolderError
from lightning_qdaq.store.events import Edited, Fact, Placed, Used
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.record import Record
from lightning_qdaq.sweep.planning.plan import Plan
from lightning_qdaq.sweep.planning.space import TrialSpec
from lightning_qdaq.sweep.versions.changes import given_units, listed
from lightning_qdaq.sweep.versions.freezing import CallCode

_IN_FULL = 2  # How often a set of units is spelled out, so that one damaged line cannot lose it.
# More files than this are looked at only so often that it takes this share of the launcher's time.
_FEW_FILES, _SHARE_OF_TIME = 200, 0.02
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")


class CodeWatch:
    """Follows the code of a call's attempts.

    A file is *exposed* if something reads it where it lies, and not from the frozen copy: a shell,
    a program in another language, or a Python without the overlay. An edit of such a file would
    reach the trials that start after it.
    """

    def __init__(
        self, plan: Plan, folder: SweepFolder, code: CallCode, clock: Callable[[], float]
    ) -> None:
        self._plan, self._folder, self._code, self._clock = plan, folder, code, clock
        self._history, self._root = folder.state.code, code.known.root
        self._environment = dict(os.environ)  # An inline trial changes this process's.
        self._counted_for_all = self._files_counted_for_all()
        self._exposed: dict[str, bytes] = {}  # What each such file held as the call began.
        self._unproven: set[str] = set()  # Those that Python may yet show to read from the copy.
        self._stamps: dict[str, object] = {}
        self._next_look = 0.0
        self._units_of_modules: dict[str, Fingerprint] = {}
        self._units_of_files: dict[tuple[str, str], Fingerprint] = {}
        self._unrecorded: dict[str, Fingerprint] = {}
        self._newly_written: dict[str, set[str]] = {}
        self._written: set[str] = set(self._history.written)
        self._times_recorded: Counter[str] = Counter()
        if isinstance(plan.options.fn, Program) and code.known.shell:
            self._expose_to_shell(plan.options.fn)

    def check_for_edits(self) -> str | None:
        """Call before a trial starts. Return a warning if it may start in spite of an edit.

        Raises:
            FolderError: An exposed file has been edited.
        """
        edited = dict(self._edited_files())
        if not edited:
            return None
        message = f"The code has changed during the sweep: {listed(edited)}."
        if self._plan.options.on_change != "warn":
            raise FolderError(
                f"{message} Trials read that from the disk, and not from the frozen copy, so no "
                "more have started. Undo the edit and call again, or call again with "
                "on_change='accept' or 'rerun'. If trials write the file themselves, list it in "
                f"{IGNORE_FILE}."
            )
        self._exposed |= edited
        changed = {
            key: digests.file_unit(unit.label, edited[unit.label])
            for key, unit in self._history.current.items()
            if unit.label in edited
        }
        self._folder.record([Edited(self._clock(), units.to_stored(changed))])
        return (
            f"{message} Earlier trials are marked; a call with on_change='rerun' runs them afresh."
        )

    def started(self, record: Record, trial: TrialSpec, lane: Lane) -> None:
        given = given_units(trial)
        if given:
            self._record_fact(record, Used(units.to_stored(given)))
        slots = [slot for slot in self._plan.backend.slots if slot.devices == list(lane.slot)]
        names = dict.fromkeys(gpu.name for slot in slots for gpu in slot.gpus)
        if names:  # A cluster's slots have none, and there the trial tells.
            self._record_fact(record, Placed(None, ", ".join(names)))

    def note(self, record: Record, used: Used) -> None:
        """Take what an attempt has told, to be written by ``record``."""
        noted = self._unrecorded.setdefault(record.trial.id, {})
        for key, (name, digest) in used.code.items():
            if digest == units.WRITTEN:
                if name not in self._written:
                    self._written.add(name)
                    self._newly_written.setdefault(record.trial.id, set()).add(name)
            elif key.startswith(units.LOADED):
                noted |= self._module_units(name)
            elif key.startswith(units.READ):
                noted |= self._variable_units({name})
            else:
                is_live = key.startswith(units.USED_LIVE)
                noted |= self._file_units(name, digest, is_live=is_live) | noted

    def record(self, record: Record) -> None:
        """Write what the attempt has used and written since the last time."""
        written = self._newly_written.pop(record.trial.id, None)
        if written:
            marks = {units.USED + name: [name, units.WRITTEN] for name in sorted(written)}
            self._record_fact(record, Used(marks))
        noted = self._unrecorded.pop(record.trial.id, {})
        stored = units.to_stored({k: u for k, u in noted.items() if u.label not in self._written})
        if stored:
            name = units.stored_id(stored)
            self._times_recorded[name] += 1
            is_in_full = self._times_recorded[name] <= _IN_FULL
            self._record_fact(record, Used(stored if is_in_full else {units.AGAIN: [name]}))

    def _record_fact(self, record: Record, fact: Fact) -> None:
        self._folder.record_fact(record, fact, self._clock())

    # What trials use

    def _files_counted_for_all(self) -> set[str]:
        """Return the files whose units leave out the grid, and so must not count as a whole."""
        paths = [module.path for module in self._code.known.modules.values()]
        if not isinstance(self._plan.options.fn, Program):
            paths.append(getattr(sys.modules["__main__"], "__file__", None))
        return {overlay.file_name(path, self._root) for path in paths if path}

    def _file_units(self, name: str, digest: str, *, is_live: bool) -> Fingerprint:
        if is_credentials(name) and not name.endswith(".py"):  # A new key changes no result.
            return {}
        if is_live:
            self._unproven.discard(name)
            self._take_live_file(name, digest)
        elif name in self._unproven:
            self._unproven.remove(name)
            del self._exposed[name]
        if name in self._counted_for_all:
            return {}
        if (name, digest) not in self._units_of_files:
            self._units_of_files[name, digest] = self._units_by_content(name, digest)
        return self._units_of_files[name, digest]

    def _units_by_content(self, name: str, digest: str) -> Fingerprint:
        for text in (self._code.copy.text(name), self._live_text(name)):
            if text is not None and overlay.raw_digest(text) == digest:
                unit = digests.file_unit(name, text)
                named = variables.named_in_settings(text)
                return {units.USED + name: unit} | self._variable_units(named)
        return {units.USED + name: Unit(name, digest)}  # It has been edited since.

    def _take_live_file(self, name: str, digest: str) -> None:
        """Freeze a file that the copy has lacked. One that is read live once more is exposed."""
        if name in self._exposed or name in self._written:
            return
        frozen = self._code.copy.text(name)
        text = self._live_text(name) if frozen is None else frozen
        if text is None:
            return
        self._exposed[name] = text
        if frozen is None and overlay.raw_digest(text) == digest and self._store(name, text):
            is_for_python = name.endswith((".py", *overlay.SETTINGS)) and not self._code.known.shell
            if is_for_python:
                del self._exposed[name]

    def _store(self, name: str, text: bytes) -> bool:
        if self._code.selection.admits(name):
            with suppress(OSError):  # It is then watched for edits.
                self._code.copy.add(name, text)
        return self._code.copy.text(name) is not None

    def _module_units(self, module: str) -> Fingerprint:
        """Return the units of a module that a trial has inherited, and of those that it imports."""
        if module not in self._units_of_modules:
            found = self._units_of_modules[module] = {}
            for each in modules.reachable([module], self._read_as_trials_do).values():
                name = overlay.file_name(each.path, self._root) if each.path else None
                if name and name not in self._counted_for_all:
                    found[units.USED + name] = digests.file_unit(name, each.text)
                    found |= self._variable_units(variables.named_in_module(each.text))
                    if self._code.copy.text(name) is None:
                        self._store(name, each.text)
        return self._units_of_modules[module]

    def _read_as_trials_do(self, path: str) -> bytes | None:
        frozen = self._code.copy.text(overlay.file_name(path, self._root))
        return self._code.read(path) if frozen is None else frozen

    def _variable_units(self, names: set[str]) -> Fingerprint:
        others = [name for name in names if units.VARIABLE + name not in self._code.known.units]
        return variables.units_of(others, units.READ, self._root, self._environment)

    # Exposed files

    def _expose_to_shell(self, command: Program) -> None:
        """Expose all that the program is known to use, until Python shows that it reads it."""
        self._exposed = dict(self._code.known.texts)
        words = commands.words_of(command.template)
        patterns = [_PLACEHOLDER.sub("*", w) for w in words if w.endswith(commands.NAMED_SUFFIXES)]
        for pattern in patterns:
            if "*" in pattern and not overlay.is_written_by(self._code.known.shell, pattern):
                wanted = overlay.file_name(pattern, self._root)
                for name in fnmatch.filter(self._code.copy.names(), wanted):
                    self._exposed[name] = self._code.copy.text(name) or b""
        self._unproven = {name for name in self._exposed if name.endswith(".py")}

    def _edited_files(self) -> Iterator[tuple[str, bytes]]:
        began = time.monotonic()
        if len(self._exposed) > _FEW_FILES and began < self._next_look:
            return
        for name, before in self._exposed.items():
            stamp = _stamp(os.path.join(self._root, name))
            if name in self._written or stamp == self._stamps.get(name):
                continue
            text = self._live_text(name) or b""
            if text == before or digests.of_file(name, text) == digests.of_file(name, before):
                self._stamps[name] = stamp
            else:
                yield name, text
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME

    def _live_text(self, name: str) -> bytes | None:
        return overlay.read_small(os.path.join(self._root, name))


def _stamp(path: str) -> object:
    """Return what differs after any write to a file."""
    with suppress(OSError):
        status = os.stat(path)
        # Another write within the same tick of the file system's clock would not show.
        if time.time() - status.st_ctime > 2:
            return status.st_ino, status.st_size, status.st_ctime_ns
    return object()
