"""An attempt's record that reached its keeper but not the journal, left in the trial's folder."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from lightning_qdaq.worker.messages import Assignment, Outcome, Progress

_KINDS = {kind.__name__: kind for kind in get_args(Progress)}


def _path(folder: Path, attempt: int) -> Path:
    return folder / f"unrecorded-{attempt}.json"


def save(assignment: Assignment, progress: list[Progress], outcome: Outcome) -> None:
    content = {
        "progress": [[type(message).__name__, asdict(message)] for message in progress],
        "status": outcome.status,
        "score": outcome.score,
        "error": outcome.error,
    }
    with suppress(OSError):  # Nobody is left to tell, and the trial will run again.
        _path(assignment.dir, assignment.attempt).write_text(json.dumps(content))


def load(folder: Path, attempt: int) -> tuple[list[Progress], Outcome, float] | None:
    """The attempt's progress, outcome and time of ending, if they were saved whole."""
    path = _path(folder, attempt)
    with suppress(OSError, ValueError):
        content = json.loads(path.read_bytes())
        progress = [_KINDS[kind](**fields) for kind, fields in content["progress"]]
        outcome = Outcome(content["status"], content["score"], content["error"])
        return progress, outcome, path.stat().st_mtime
    return None
