"""Decide whether a checkpoint continues this fit of a trial, or the trial must start afresh."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from lightning_qdaq.callbacks.resuming.state import FitDigests, TrialState
from lightning_qdaq.outcomes import Reason
from lightning_qdaq.runtime.lightning.checkpoints import remove
from lightning_qdaq.runtime.stages import StartAfresh, damage_note
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Cause, Doubt

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session

_USE_STAGES = (
    "Put each fit in its own `with trial.stage(name):`, and read trial.checkpoint in there."
)
WRONG_FIT = f"Training started afresh, as trial.checkpoint reached the wrong fit. {_USE_STAGES}"
UNSURE_FIT = (
    "A retry gave a later fit's checkpoint to its first fit. That is right only if the program "
    f"skips the fits that it has finished, so the trial has no score. {_USE_STAGES}"
)

Checkpoint = dict[str, Any]


def start_afresh(session: Session, reason: str, *, only: Path | None = None) -> NoReturn:
    """End the attempt at no cost in retries. The next has no checkpoints, or lacks ``only`` one."""
    session.send(Doubt(reason), from_any_rank=True)
    session.send(Cause(Reason.RESTART, reason))
    if only is not None:
        remove(only)
    else:
        for path in paths.last_checkpoints(session.context.dir / paths.CHECKPOINTS):
            remove(path)
    raise StartAfresh(reason)


def load_for_fit(
    session: Session, read: Callable[[Any], Checkpoint], path: Any, model: str
) -> tuple[Checkpoint, TrialState | None]:
    """Return the checkpoint to go on from, and the trial's state in it if it is of this very fit.

    Args:
        path: The ``ckpt_path`` of the fit.
        model: The digest of the fit's model.
    """
    stage, context = session.stage, session.context
    is_stages_own = stage.checkpoint is not None and _is_same_file(path, stage.checkpoint)
    if is_stages_own:
        is_misplaced = stage.is_spent
    else:
        is_misplaced = any(path is other.checkpoint for other in session.stages.values())
    if is_misplaced:
        start_afresh(session, WRONG_FIT)

    checkpoint = _read_own(session, read, path) if is_stages_own else read(path)
    state = TrialState.read_from(checkpoint)
    if state is None or state.id != context.id:
        return checkpoint, None
    if state.attempt >= context.attempt:
        if is_stages_own:  # An earlier process of the same Command has replaced it.
            start_afresh(session, WRONG_FIT)
        return checkpoint, None
    is_of_earlier_fit = state.fit is not None and state.fit <= stage.fits
    if is_of_earlier_fit or state.stage not in (None, stage.name):
        return checkpoint, None  # This fit branches from that one.
    if not state.is_whole and not is_stages_own and stage.checkpoint and not stage.is_spent:
        del checkpoint  # It is a saver's. The trial's own is at least as new, but for one step.
        return load_for_fit(session, read, stage.checkpoint, model)
    check_order_of_fits(session, state, model, data=None)
    stage.is_spent = True
    return checkpoint, state


def check_order_of_fits(session: Session, state: TrialState, model: str, data: str | None) -> None:
    """Start afresh if the checkpoint is a later fit's, and the program has gone back to the first.

    A later fit's checkpoint is right if the program skips the fits that it has finished.

    Args:
        data: The digest of the fit's data, once the loaders are made.
    """
    stage = session.stage
    if state.fit is None or state.fit <= stage.fits + 1:
        return

    def resembles(fit: FitDigests | None) -> bool:
        return fit is not None and fit.model == model and data in (None, fit.data)

    stage.is_unsure = resembles(state.fit_digests.get(stage.fits + 1))
    if stage.is_unsure and stage.checkpoint and not resembles(state.fit_digests.get(state.fit)):
        start_afresh(session, WRONG_FIT)


def _is_same_file(path: Any, other: Path) -> bool:
    return path is not None and os.path.realpath(path) == os.path.realpath(other)


def _read_own(session: Session, read: Callable[[Any], Checkpoint], path: Any) -> Checkpoint:
    """Read the stage's checkpoint, and start the stage afresh if it is damaged."""
    try:
        return read(path)
    except (ImportError, AttributeError, MemoryError, PermissionError):
        raise  # The code or the machine is at fault, and the checkpoint may be of use yet.
    except BaseException as error:
        # PyTorch's error for a folder of shards is no Exception. A whole archive was checked.
        is_failure = isinstance(error, Exception) or type(error).__name__ == "CheckpointException"
        is_whole = os.path.isfile(path) and zipfile.is_zipfile(path)
        if not is_failure or is_whole or not os.path.exists(path):  # Another rank may be ahead.
            raise
        name = os.path.relpath(path, session.context.dir)
        start_afresh(session, damage_note(name), only=session.stage.checkpoint)
