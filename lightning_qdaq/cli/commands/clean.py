"""``qdaq clean``."""

from __future__ import annotations

import os
from pathlib import Path

from lightning_qdaq import checks
from lightning_qdaq.console.messages import freed
from lightning_qdaq.errors import FolderError
from lightning_qdaq.store.folder import check_is_sweep, read_state
from lightning_qdaq.sweep.cleaning import choose, delete
from lightning_qdaq.text import printable


def execute(folder: Path, keep: int, dry_run: bool, by: list[str] | None = None) -> int:
    root = folder.resolve()
    check_is_sweep(root)
    state = read_state(root)
    if state.is_call_lost:
        raise FolderError(
            f"A damaged line in the journal of {root} may have said how to rank, so nothing is "
            "deleted. The same call again restores it."
        )
    if keep and state.calls:
        state.objective.require_direction(f"To have a best configuration, the sweep in {root}")
    parameters = [name for record in state.records.values() for name in record.trial.params]
    checks.known_parameters("--by", by or [], dict.fromkeys(parameters))
    # A launcher that was killed has not said how many trials and retries were left.
    is_over = state.finished is not None and not state.finished.left
    selection = choose(state, keep, is_over=is_over, by=by)
    for remark in selection.remarks:
        print(printable(remark))
    if dry_run:
        for path in selection.checkpoints:
            print(printable(os.path.relpath(path, root)))
    deletion = delete(selection.checkpoints, dry_run=dry_run)
    print(freed(deletion.count, deletion.size, dry_run=dry_run))
    if deletion.errors:
        raise FolderError("\n".join(deletion.errors))
    return 0
