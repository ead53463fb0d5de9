"""Find the stored code of a folder's results, and the project that it came from."""

from __future__ import annotations

import os
from pathlib import Path

from lightning_qdaq.code import diffs, overlay, units
from lightning_qdaq.code.frozen import FrozenCopy
from lightning_qdaq.errors import FolderError
from lightning_qdaq.store.record import Record
from lightning_qdaq.store.state import SweepState


def diff_of_results(state: SweepState) -> str:
    """Return a unified diff from the files that the folder's results ran to today's."""
    started = [record for record in state.records.values() if record.attempts]
    records = [record for record in started if record.is_kept] or started
    files: set[tuple[FrozenCopy, str]] = set()
    of_hydra: set[FrozenCopy] = set()
    for record in {tuple(record.code): record for record in records}.values():
        for attempt in record.code:
            call = _call_that_counts(state, record, state.code.call_of(attempt))
            copy, code = stored_copy(state, call), state.code.code_of(attempt)
            files.update((copy, unit.label) for unit in code.values())
            if any(key.startswith(units.GIVEN) for key in code):
                of_hydra.add(copy)
    files.update((copy, name) for copy in of_hydra for name in diffs.config_files(copy))
    if not records:
        copy = stored_copy(state, len(state.calls) - 1)
        files.update((copy, unit.label) for unit in state.code.current.values())
    files = {(copy, name) for copy, name in files if name not in state.code.written}
    return diffs.diff_to_today(files, find_project(state, max(state.origins)))


def call_with_copy(state: SweepState, record: Record, call: int) -> int:
    """Return ``call``; but if it kept no copy, a later one that has the record's code."""
    if call not in state.origins and state.origins and not state.code.changes(record):
        return max(state.origins)
    return call


def stored_copy(state: SweepState, call: int) -> FrozenCopy:
    copy = state.frozen_copy(call)
    if copy is None:
        raise FolderError(
            f"{state.root} holds no copy of that code, because an earlier release ran it. If the "
            "code has not changed, the same call again stores it, and trains nothing."
        )
    if not os.access(copy.source, os.R_OK | os.X_OK):
        raise FolderError(
            f"The copy of that code in {copy.folder} is missing, or not yours to read. When you "
            f"copy a sweep's folder, include its hidden folder {overlay.COPIES}."
        )
    return copy


def find_project(state: SweepState, call: int) -> str:
    """Return where a call's project lies today.

    That is around the sweep's folder if the two have moved together, or else where it was. If it
    is in neither place, it is taken to be the working folder.
    """
    frozen, copy = state.origins[call], stored_copy(state, call)
    places = [frozen.root]
    way_down = Path(os.path.relpath(frozen.out, frozen.root)).parts
    if os.pardir not in way_down and state.root.parts[-len(way_down) :] == way_down:
        places.insert(0, str(state.root.parents[len(way_down) - 1]))
    names = os.listdir(copy.source)
    for place in places:
        if any(os.path.lexists(os.path.join(place, name)) for name in names):
            return place
    has_moved_here = any(os.path.lexists(name) for name in names)
    return frozen.root if os.path.isdir(frozen.root) and not has_moved_here else os.getcwd()


def _call_that_counts(state: SweepState, record: Record, call: int) -> int:
    """Once a change is accepted, a result counts as that of the call which accepted it."""
    accepting = [n for n, later in enumerate(state.calls) if n > call and later.accepted]
    return accepting[-1] if accepting else call_with_copy(state, record, call)
