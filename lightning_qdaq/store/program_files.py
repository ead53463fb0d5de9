"""The checkpoints that a ``Command``'s program names itself, as its trial's folder notes them."""

from __future__ import annotations

import glob
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from lightning_qdaq.system.files import replacing

NOTE = ".program-checkpoints.json"  # In the trial's folder.


@dataclass(frozen=True)
class ProgramFiles:
    """The ``last_checkpoint`` and ``best_checkpoint`` of one trial.

    Attributes:
        last: A pattern for ``glob``. It is relative if it lies in the trial's folder, which moves.
        best: Likewise.
        since: When the first attempt began. An older file elsewhere is not the trial's.
    """

    last: str | None = None
    best: str | None = None
    since: float = 0.0

    @classmethod
    def load(cls, folder: Path) -> ProgramFiles:
        """Return what ``folder`` notes, which is nothing for most trials."""
        try:
            note = json.loads((folder / NOTE).read_bytes())
            last, best = (note[key] and str(note[key]) for key in ("last", "best"))
            return cls(last, best, float(note["since"]))
        except (OSError, ValueError, LookupError, TypeError):
            return cls()

    def save(self, folder: Path) -> None:
        with replacing(folder / NOTE) as draft:
            draft.write_text(json.dumps(asdict(self)))

    def matches(self, folder: Path, pattern: str | None) -> list[Path]:
        """Return the trial's files and folders that ``pattern`` names, with the newest last."""
        if not pattern:
            return []
        found = newest_last([folder / name for name in expand(pattern, folder)])
        if os.path.isabs(pattern):
            return [path for path in found if modified_at(path) >= self.since]
        return found


def last_checkpoints(folder: Path) -> list[Path]:
    """Return the program's checkpoints to resume from, with the newest last."""
    files = ProgramFiles.load(folder)
    return files.matches(folder, files.last)


def checkpoints(folder: Path) -> list[Path]:
    """Return those of the program's checkpoints that lie inside the trial's folder."""
    files, home = ProgramFiles.load(folder), Path(os.path.realpath(folder))
    found = {*files.matches(folder, files.last), *files.matches(folder, files.best)}
    return sorted(
        path
        for path in found
        if path.name != os.pardir and Path(os.path.realpath(path.parent)).is_relative_to(home)
    )


def expand(pattern: str, folder: Path | None = None) -> list[str]:
    """Return the paths that match ``pattern``, or else the file whose name has its brackets."""
    found, literal = glob.glob(pattern, root_dir=folder, recursive=True), unescaped(pattern)
    if not found and os.path.exists(os.path.join(folder or "", literal)):
        return [literal]
    return found


def unescaped(pattern: str) -> str:
    """Undo ``glob.escape``."""
    return re.sub(r"\[([*?[])\]", r"\1", pattern)


def newest_last(paths: list[Path]) -> list[Path]:
    """Sort by the time of the last change, and then so that ``step-9`` comes before ``step-10``."""
    return sorted(paths, key=lambda path: (modified_at(path), len(str(path)), str(path)))


def modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:  # A running program may be replacing it.
        return 0.0
