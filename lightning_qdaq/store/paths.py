"""The names of all that lies in a sweep's folder."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Container
from pathlib import Path

from lightning_qdaq.code.overlay import COPIES

JOURNAL = "journal.jsonl"
LAUNCHER_LOCK = "launcher.lock"
LAUNCHER_CLAIM = "launcher.json"
LAUNCHER_LOG = "launcher.log"
TRIALS_LOCK = "trials.lock"
HYDRA_JOBS = "hydra-jobs.json"
JOBS = "jobs"
TRIALS = "trials"
CODE = COPIES
EVALUATIONS = "evaluations"
WEIGHT_WRITES = ".qdaq-writes"
# In a trial's folder.
LOG = "output.log"
CHECKPOINTS = "checkpoints"
LAST_CHECKPOINT = "last.ckpt"
BEST_CHECKPOINT = "best.ckpt"
SCORED_CHECKPOINT = "scored.ckpt"
EVALUATED_CHECKPOINT = "evaluated.ckpt"
_STAGE = "stage-"


def new_trial_folder(root: Path, name: str, trial_id: str) -> str:
    """Return a folder that nothing has used, relative to ``root``.

    Its name needs no quoting in a shell, a glob or an override of Hydra's.
    """
    slug = re.sub(r"[^A-Za-z0-9.-]+", "_", name)[:60].strip("._-")
    names = (f"{TRIALS}/{slug}-{trial_id}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return next(name for name in names if not os.path.lexists(f"{root}/{name}"))


def find_trial_folder(root: Path, trial_id: str) -> str:
    """Return the newest folder of a trial whose definition is lost."""
    folders = (path for path in root.glob(f"{TRIALS}/*") if f"-{trial_id}" in path.name)
    newest = max(folders, key=lambda path: (len(path.name), path.name), default=None)
    return f"{TRIALS}/{newest.name if newest else trial_id}"


def stage_folder(parent: Path, name: str) -> Path:
    """Return where a stage keeps its checkpoints. Different names never share a folder."""
    slug = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:40]
    if slug != name:
        slug += "-" + hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
    return parent / (_STAGE + slug)


def numbered(name: str, fit: int) -> str:
    """Return the file's name for a stage's first fit, its second and so on."""
    return name if fit == 1 else name.replace(".", f"-{fit}.", 1)


def last_checkpoints(checkpoint_folder: str | Path) -> list[Path]:
    """Return the checkpoints to resume from, of all stages."""
    if not os.path.isdir(checkpoint_folder):
        return []
    folder = Path(checkpoint_folder)
    stages = [path for stage in folder.glob(f"{_STAGE}*") for path in last_checkpoints(stage)]
    return stages + [path for path in [folder / LAST_CHECKPOINT] if path.exists()]


def checkpoints(trial_folder: Path, other_trials: Container[Path] = ()) -> list[Path]:
    """Return every file or folder ``*.ckpt`` in a trial's folder.

    Several of them may be hard links to one file, or symbolic links. Links to folders are not
    followed, and a sweep inside the folder is left out.

    Args:
        other_trials: Folders to leave out. Under Hydra, one job's may lie inside another's.
    """
    found: list[Path] = []
    for parent, folders, files in os.walk(trial_folder):
        if JOURNAL in files and LAUNCHER_LOCK in files:
            folders.clear()
            continue
        folders[:] = [name for name in folders if Path(parent, name) not in other_trials]
        found += [Path(parent, name) for name in (*folders, *files) if name.endswith(".ckpt")]
        folders[:] = [name for name in folders if not name.endswith(".ckpt")]
    return sorted(found)


def handover(trial_folder: Path, attempt: int) -> Path:
    return trial_folder / f"unrecorded-{attempt}.json"
