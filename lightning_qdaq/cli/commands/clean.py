"""``qdaq clean``."""

from __future__ import annotations

from pathlib import Path

from lightning_qdaq.analysis.loading import results_of
from lightning_qdaq.console.messages import freed
from lightning_qdaq.errors import FolderError
from lightning_qdaq.store.folder import check_is_sweep, read_state
from lightning_qdaq.store.ownership import has_launcher
from lightning_qdaq.sweep.cleaning import delete, unwanted
from lightning_qdaq.text import printable


def execute(folder: Path, keep: int, dry_run: bool) -> int:
    root = folder.resolve()
    check_is_sweep(root)
    state = read_state(root)
    if state.is_call_lost:
        raise FolderError(
            f"A damaged line in the journal of {root} may have said how to rank, so nothing is "
            "deleted. The same call again restores it."
        )
    results = results_of(state, dict.fromkeys(state.records), root)
    races = bool(state.calls and state.calls[-1].races)
    # The first release does not record how a call has ended.
    is_over = not state.finished.left if state.finished else not (races or has_launcher(root))
    checkpoints = list(unwanted(results, keep, races=races, is_over=is_over))
    if races and keep and not is_over:
        print("The race has not ended, so any configuration may still win.")
    elif keep and all(trial.score is None for trial in results):
        print("No trial has a score, so none is behind.")
    for path in checkpoints if dry_run else ():
        print(printable(str(path.relative_to(root))))
    count, size, refusals = delete(checkpoints, dry_run=dry_run)
    print(freed(count, size, dry_run=dry_run))
    if refusals:
        raise FolderError("\n".join(refusals))
    return 0
