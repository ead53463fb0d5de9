"""The ``ModelCheckpoint`` callbacks of a trial's Trainer: where they save, and what they recall."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_qdaq.runtime.lightning.checkpoints import BestCheckpoint, LastCheckpoint
from lightning_qdaq.store.events import Notice

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session

_CLAIM = ".qdaq-trial"


def place_savers(trainer: Any, stage_folder: Path, placeless: list[Any]) -> None:
    """Point the trial's own savers at the stage's folder, and keep others off its last checkpoint.

    Args:
        placeless: The savers that were given no folder.
    """
    folder = os.path.realpath(stage_folder)
    default = os.path.realpath(os.path.join(trainer.default_root_dir, "checkpoints"))
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, LastCheckpoint | BestCheckpoint):
            # A Trainer that fits again in another stage has a best of its own there.
            if saver.dirpath != folder:
                saver.best_model_path, saver.best_model_score = "", None
                saver.dirpath, saver.best_k_models = folder, {}
            continue
        takes_default = saver in placeless and not trainer.loggers
        if folder == (default if takes_default else getattr(saver, "dirpath", None)):
            saver.CHECKPOINT_NAME_LAST = "latest"  # Ours is the one to resume from.


def separate_checkpoints(session: Session, trainer: Any) -> None:
    """Keep trials out of each other's checkpoints, where a script names one folder for all.

    The first trial to use a folder keeps it, and each other one gets a subfolder. A folder that the
    script has made unique therefore stays as it is. Every rank calls this.
    """
    for saver in trainer.checkpoint_callbacks:
        folder = str(getattr(saver, "dirpath", None) or "")
        if not folder or "://" in folder or session.context.dir.name in Path(folder).parts:
            continue
        is_taken = trainer.is_global_zero and not _claim(Path(folder), session.context.id)
        if trainer.strategy.broadcast(is_taken):
            saver.dirpath = os.path.join(folder, session.context.dir.name)
            text = (
                f"Several trials save checkpoints in {folder}, so all but the first get a "
                "subfolder there. To choose the place, use trial.dir, or {dir} in a command."
            )
            session.send(Notice(text))


def _claim(folder: Path, trial_id: str) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), open(folder / _CLAIM, "x") as file:
        file.write(trial_id)
    return (folder / _CLAIM).read_text() == trial_id


def carry_savers_over(
    session: Session, trainer: Any, checkpoint: dict[str, Any], placeless: list[Any]
) -> None:
    """Change the savers' paths in ``checkpoint``, or they would forget their best in a new folder.

    Args:
        placeless: The savers that were given no folder. They go back to the one that they had.
    """
    for saver in trainer.checkpoint_callbacks:
        state = checkpoint.get("callbacks", {}).get(saver.state_key)
        if not state or not state.get("dirpath") or "://" in str(state["dirpath"]):
            continue
        old = str(state["dirpath"])
        home = _in_this_folder(session, old)
        if home is None:
            home = old if os.path.isdir(old) else str(saver.dirpath)

        def moved(path: str, old: str = old, home: str = home) -> str:
            if path.startswith(old + os.sep):
                return home + path.removeprefix(old)
            return _in_this_folder(session, path) or path

        if saver in placeless:
            saver.dirpath = home
        for key in ("best_model_path", "kth_best_model_path", "last_model_path"):
            state[key] = moved(state.get(key, ""))
        state["best_k_models"] = {moved(k): v for k, v in state.get("best_k_models", {}).items()}
        state["dirpath"] = saver.dirpath


def _in_this_folder(session: Session, path: str) -> str | None:
    """Return where a path in the trial's folder is now: the sweep's folder may have moved."""
    folder = session.context.dir
    _, found, rest = (path + os.sep).rpartition(f"{os.sep}trials{os.sep}{folder.name}{os.sep}")
    return os.path.realpath(folder / rest) if found else None
