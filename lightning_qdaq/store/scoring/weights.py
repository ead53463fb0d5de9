"""Find the checkpoint that holds the weights which gave a trial's score."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from lightning_qdaq.objective import Objective
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.store import paths, program_files
from lightning_qdaq.store.events import UNNUMBERED_FIT, Doubt
from lightning_qdaq.store.record import Record


def scored_checkpoint(
    root: Path, record: Record, index: int | None, objective: Objective, *, as_run: bool
) -> tuple[Path | None, Doubt | None]:
    """Return the trial's checkpoint, with a doubt if it holds other weights than the scored ones.

    Args:
        index: The entry of the history that gave the score, if one did.
        as_run: Whether the trial ran under the monitor and the mode of ``objective``.
    """
    holder = None if index is None else _holder(root, record, index)
    checkpoint = holder or _fallback(root, record)
    if holder or checkpoint is None or index is None:
        return checkpoint, None
    is_last = checkpoint.name == paths.LAST_CHECKPOINT
    is_missed = _is_missed(record, index, objective, is_last=is_last)
    if checkpoint in program_files.last_checkpoints(root / record.trial.dir):
        is_last = is_missed = True  # It would have been a holder, were the score its last report.
    if as_run and not (record.is_kept and is_missed):
        return checkpoint, None
    text = (
        "The weights that gave the score were not saved, or are gone: the checkpoint holds those "
        f"that were {'last' if is_last else 'best by another measure'}. For the scored ones, run "
        f"the configuration in a new folder with monitor={objective.monitor!r} and "
        f"mode={objective.mode!r}."
    )
    return checkpoint, Doubt(text, DoubtKind.OTHER_WEIGHTS)


def last_checkpoint(root: Path, record: Record) -> Path | None:
    """Return the newest checkpoint from which an attempt may go on, of any stage."""
    found = paths.last_checkpoints(f"{root}/{record.trial.dir}/{paths.CHECKPOINTS}")
    found += program_files.last_checkpoints(root / record.trial.dir)
    with suppress(OSError):  # A running trial may be replacing one.
        found.sort(key=os.path.getmtime)
    return found[-1] if found else None


def _is_missed(record: Record, index: int, objective: Objective, *, is_last: bool) -> bool:
    """Return whether a checkpoint that no event ties to entry ``index`` holds other weights."""
    if record.sources.get(index) not in (None, UNNUMBERED_FIT):
        return True  # The Trainer would have said that it holds them.
    later = record.entries[index + 1 : record.length]
    has_trained_on = any(objective.monitor in entry for entry in later)
    return is_last and has_trained_on and {"epoch", "step"} <= record.entries[index].keys()


def _holder(root: Path, record: Record, index: int) -> Path | None:
    holders = [saved for saved, _ in reversed(record.weights.values()) if saved.index == index]
    for saved in sorted(holders, key=lambda saved: saved.path.endswith(paths.LAST_CHECKPOINT)):
        path, twin = root / saved.path, root / (saved.twin or saved.path)
        if twin.exists() and _is_same(twin, path, root / record.trial.dir):
            return twin
        if path.exists():
            return path
    return None


def _is_same(twin: Path, path: Path, own_folder: Path) -> bool:
    try:
        ours, theirs = path.stat(), twin.stat()
    except OSError:  # `keep` has spared only the twin. Elsewhere, anyone may have replaced it.
        return twin.is_relative_to(own_folder)
    # Copying a folder parts its hard links, and may keep their times.
    return (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns)


def _fallback(root: Path, record: Record) -> Path | None:
    if record.checkpoint and (root / record.checkpoint).exists():
        return root / record.checkpoint
    best = f"{root}/{record.trial.dir}/{paths.CHECKPOINTS}/{paths.BEST_CHECKPOINT}"
    return Path(best) if os.path.exists(best) else last_checkpoint(root, record)
