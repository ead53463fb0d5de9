"""``qdaq wait``."""

from __future__ import annotations

import time
from pathlib import Path

from lightning_qdaq.analysis.labels import count_statuses
from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.store.folder import check_is_sweep, read_state
from lightning_qdaq.store.ownership import has_launcher
from lightning_qdaq.text import printable

_KILLED = 137  # As a shell has it after SIGKILL.


def execute(folder: Path) -> int:
    root = folder.resolve()
    check_is_sweep(root)
    while has_launcher(root):
        time.sleep(0.2)
    state = read_state(root)
    results = results_of(state, dict.fromkeys(state.records), root)
    trials = [*results, *results.confirmation]
    print(printable(f"{folder}: {count_statuses(trials) or 'no trials'}"))
    if state.finished:
        return state.finished.exit_status
    # A search or a race defines its trials as it goes, so those so far do not show that it is over.
    # Only format 1 does not record a call's end.
    is_end_recorded = not state.calls or state.calls[-1].format > 1
    is_unfinished = any(trial.status in ("pending", "running", "interrupted") for trial in trials)
    if is_end_recorded or is_unfinished:
        print("Its launcher ended before the sweep did. To go on, start it again.")
        return _KILLED
    return 1 if results.failed or results.confirmation.failed else 0
