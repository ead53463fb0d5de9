"""Apply ``on_change``: as a call begins, and while its trials run."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lightning_qdaq.command.command import Command
from lightning_qdaq.errors import FolderError, warn
from lightning_qdaq.runtime.watching import LOADED
from lightning_qdaq.snapshot import digests, sources, usage
from lightning_qdaq.snapshot.fingerprint import command_prints
from lightning_qdaq.store import paths
from lightning_qdaq.store.code import AGAIN, GIVEN, NAMED, SCRAPED, USED, WRITTEN, fingerprint_id
from lightning_qdaq.store.events import Fingerprint, Used
from lightning_qdaq.store.folder import SweepFolder
from lightning_qdaq.store.history import monitored
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState, is_unscored
from lightning_qdaq.sweep.plan import Plan
from lightning_qdaq.sweep.space import TrialSpec
from lightning_qdaq.text import counted, printable

# The key of the call's working directory, from which used files are named. It never differs.
_ROOT = "root"
_IN_FULL = 2  # How often a set of files is spelled out, so that one damaged line cannot lose it.
# More files than this are looked at only so often that it takes this share of the launcher's time.
_FEW_FILES, _SHARE_OF_TIME = 200, 0.02
_NAMES_SHOWN = 10


def heed_earlier(plan: Plan, folder: SweepFolder, code: Fingerprint) -> Fingerprint:
    """Return the call's code: ``code``, and today's version of all that earlier trials used."""
    state, options = folder.state, plan.options
    roots = [call.code[_ROOT][0] for call in reversed(state.calls) if _ROOT in call.code]
    code = code | {_ROOT: [os.getcwd(), ""]}
    for key, unit in state.code.known().items():
        code[key] = _today(unit, list(dict.fromkeys(roots))) if key.startswith(USED) else unit
    for trial in plan.trials:
        code |= _given(trial) if trial.id in state.records else {}

    # A trial that has left neither a result nor a checkpoint has nothing to be mixed with.
    lasting = [
        r for r in state.records.values() if _has_result(r, plan) or state.last_checkpoint(r)
    ]
    if all(record.status == "failed" and not _has_result(record, plan) for record in lasting):
        _start_afresh(plan, folder, code)
        return code
    stale = [files for record in lasting if (files := state.code.changes(record, code))]
    if stale and options.on_change != "rerun":
        names = _listed(sorted({file for files in stale for file in files}))
        trials = counted(len(stale), "trial")
        message = f"The code has changed since {trials} in {state.root} ran: {names}."
        if options.on_change == "error":
            raise FolderError(f"{message} Pass another out, or on_change='rerun' or 'warn'.")
        warn(f"{message} They are kept and marked; on_change='rerun' would run them afresh.")
    return code


def _has_result(record: Record, plan: Plan) -> bool:
    """Also a trial that lacked only the right name of the monitor, which this call has."""
    monitor = plan.options.monitor
    if is_unscored(record):
        return not monitor or bool(monitored(record.history, monitor))
    return record.is_kept


def _start_afresh(plan: Plan, folder: SweepFolder, code: Fingerprint) -> None:
    """Mending what made every trial fail is no change, so it is neither refused nor warned of.

    Under ``"warn"`` a checkpoint is still worth its hours, and the result is marked if it is used.
    """
    state, options = folder.state, plan.options
    planned = {trial.id for trial in plan.trials}
    # A program that has run to its end would print nothing for a corrected pattern.
    patterns = {unit[0] for key, unit in code.items() if key.startswith(SCRAPED)}
    afresh = []
    for record in state.records.values():
        old = record.trial
        if record.status != "failed" or not (old.id in planned or options.search):
            continue
        files = state.code.changes(record, code)
        is_strict = options.on_change == "error" or patterns.intersection(files)
        if files and (
            options.on_change == "rerun" or (is_strict and _has_left_work(state, record))
        ):
            afresh.append(replace(old, dir=paths.new_trial_folder(folder.root, old.name, old.id)))
    folder.record(afresh)


def _has_left_work(state: SweepState, record: Record) -> bool:
    """Code may resume from any file in its folder."""
    return any(path != state.log(record) for path in state.folder(record).glob("*"))


class CodeWatch:
    """Records what each attempt uses, and notices edits of what is read from disk each time."""

    def __init__(self, plan: Plan, folder: SweepFolder, clock: Callable[[], float]) -> None:
        self._options, self._folder, self._clock = plan.options, folder, clock
        self._root = os.getcwd()
        self._command = plan.options.fn if isinstance(plan.options.fn, Command) else None
        # A function's trials get the caller's modules as they are now, whatever the disk holds.
        loaded = () if self._command else sources.reachable(sources.loaded()).values()
        self._frozen = {os.path.relpath(m.path): m.text for m in loaded if m.path}
        self._files = {unit[0] for k, unit in self._code.items() if k.startswith(USED)}
        self._named = {os.path.normpath(u[0]) for k, u in self._code.items() if k.startswith(NAMED)}
        self._written: set[str] = set()
        self._stamps: dict[str, object] = {}
        self._modules: dict[str, Fingerprint] = {}
        self._unrecorded: dict[str, Fingerprint] = {}
        self._times: Counter[str] = Counter()
        self._next_look = 0.0

    def heed_edits(self) -> str | None:
        """Call before each attempt. Returns a warning, or raises ``FolderError``."""
        code = dict(self._touched_files())
        code |= command_prints(self._command) if self._command else {}
        state = self._folder.state
        if not (files := state.code.differences(code, self._code) if code else []):
            return None
        message = f"The code has changed during the sweep: {_listed(files)}."
        if self._options.on_change == "error":
            raise FolderError(f"{message} Undo that to go on, or pass on_change='rerun' or 'warn'.")
        self._folder.record([replace(state.calls[-1], time=self._clock(), code=self._code | code)])
        return (
            f"{message} Earlier trials are marked; a call with on_change='rerun' runs them afresh."
        )

    def started(self, record: Record, trial: TrialSpec) -> None:
        if given := _given(trial):
            self._folder.record_fact(record, Used(given), self._clock())

    def note(self, record: Record, used: Used) -> None:
        """Take what an attempt has told, to be written by ``record``."""
        units = self._unrecorded.setdefault(record.trial.id, {})
        for key, (name, digest) in used.code.items():
            if key.startswith(LOADED):
                units |= self._module(key.removeprefix(LOADED))
            elif digest == WRITTEN:
                self._written.add(name)
                # Most are new files with names of their own, which the journal can do without.
                is_code = name in self._files or name in self._named
                if is_code and name not in self._folder.state.code.written:
                    self._folder.record_fact(record, Used({key: [name, digest]}), self._clock())
            elif name in self._frozen:
                units[key] = _unit(name, self._frozen[name])
            else:
                text = usage.read_small(os.path.join(self._root, name))
                is_same = text is not None and usage.raw_digest(text) == digest
                units.setdefault(key, _unit(name, text or b"") if is_same else [name, digest])

    def record(self, record: Record) -> None:
        """Write what the attempt has used since the last time, as one line."""
        units = self._unrecorded.pop(record.trial.id, None)
        if units := units and {k: u for k, u in units.items() if u[0] not in self._written}:
            self._files.update(unit[0] for unit in units.values())
            self._times[name := fingerprint_id(units)] += 1
            code = units if self._times[name] <= _IN_FULL else {AGAIN: [name]}
            self._folder.record_fact(record, Used(code), self._clock())

    @property
    def _code(self) -> Fingerprint:
        return self._folder.state.calls[-1].code

    def _module(self, name: str) -> Fingerprint:
        """The files of a module and of its imports, but for those that count for every trial."""
        if name not in self._modules:
            found = sources.reachable([name])
            own = (m for key, m in found.items() if m.path and key not in self._code)
            texts = {os.path.relpath(m.path or "", self._root): m.text for m in own}
            self._modules[name] = {
                USED + file: _unit(file, self._frozen.get(file, text))
                for file, text in texts.items()
            }
        return self._modules[name]

    def _touched_files(self) -> Iterator[tuple[str, list[str]]]:
        began = time.monotonic()
        if len(self._files) > _FEW_FILES and began < self._next_look:
            return
        for name in self._files.difference(self._frozen, self._written):
            path = os.path.join(self._root, name)
            stamp = _stamp(path)
            if stamp != self._stamps.get(name) and (text := usage.read_small(path)) is not None:
                self._stamps[name] = stamp
                yield USED + name, _unit(name, text)
        self._next_look = began + (time.monotonic() - began) / _SHARE_OF_TIME


def _stamp(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    # Another write within the same tick of the file system's clock would not show.
    is_settled = time.time() - status.st_ctime > 2
    return (status.st_ino, status.st_size, status.st_ctime_ns) if is_settled else object()


def _unit(name: str, text: bytes) -> list[str]:
    return [name, usage.raw_digest(text), digests.of_file(name, text)]


def _today(unit: list[str], earlier_roots: Sequence[str]) -> list[str]:
    """A file that is not found may lie where an earlier call was made, or on another machine."""
    name, root = unit[0], os.getcwd()
    for folder in (root, *earlier_roots):
        if (text := usage.read_small(os.path.join(folder, name))) is not None:
            return _unit(name, text)
    is_certain = list(earlier_roots) == [root] and not name.startswith(os.pardir)
    return [name, "deleted"] if is_certain and os.path.isdir(os.path.dirname(name) or ".") else unit


def _given(trial: TrialSpec) -> Fingerprint:
    settings = (trial.settings or {}).items()
    return {f"{GIVEN}{trial.id}:{name}": [name, digests.digest(text)] for name, text in settings}


def _listed(files: Sequence[str]) -> str:
    more = f" and {len(files) - _NAMES_SHOWN:,} more" if len(files) > _NAMES_SHOWN else ""
    return printable(", ".join(files[:_NAMES_SHOWN])) + more
