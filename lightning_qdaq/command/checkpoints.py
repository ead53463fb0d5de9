"""A program's own checkpoints: the one to resume from, and the one with the scored weights."""

from __future__ import annotations

import glob
import os
import re
import shutil
from pathlib import Path

from lightning_qdaq.command.metrics.history import ProgramHistory, best_index
from lightning_qdaq.runtime.session import Session
from lightning_qdaq.runtime.stages import is_damaged
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import BestSaved, Doubt, Weights
from lightning_qdaq.store.program_files import NOTE, ProgramFiles, modified_at

# A folder with a copy of the best checkpoint as it was after the report of that index. The suffix
# makes it a checkpoint to `keep`, and the copy inside keeps the name that its loader expects.
_COPY = "best-until-{}.ckpt"
_COPY_NAME = re.compile(r"best-until-(\d+)\.ckpt")
_LIKE_A_CHECKPOINT = re.compile(
    r".*\.(?:pt|pth|pth\.tar|ckpt|safetensors|keras|h5|pdparams)|checkpoint[-_]\d+"
)


def note_checkpoints(folder: Path, last: str | None, best: str | None) -> ProgramFiles:
    """Record these absolute patterns in the trial's folder, where the launcher finds them too."""
    if last is None and best is None:
        return ProgramFiles()
    since = ProgramFiles.load(folder).since
    if not since:
        (folder / NOTE).touch()
        since = modified_at(folder / NOTE)  # By the clock that the files have.
    own = glob.escape(str(folder)) + os.sep
    files = ProgramFiles(last and last.removeprefix(own), best and best.removeprefix(own), since)
    files.save(folder)
    return files


def checkpoint_to_resume(session: Session, files: ProgramFiles) -> Path | None:
    """Return the newest whole ``last_checkpoint`` of an earlier attempt."""
    context = session.context
    if context.attempt == 1:
        return None
    for path in reversed(files.matches(context.dir, files.last)):
        if not is_damaged(path):
            return path
        text = (
            f"The checkpoint {os.path.relpath(path, context.dir)} was damaged, so the retry was "
            "not given it. Let the program save under another name first, and then rename the file."
        )
        session.send(Doubt(text))
    return None


def find_unused_checkpoint(folder: Path) -> Path | None:
    """Return the newest file in the trial's folder that looks like a checkpoint to resume from."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _COPY_NAME.fullmatch(name)]
        found += [Path(parent, n) for n in (*folders, *names) if _LIKE_A_CHECKPOINT.fullmatch(n)]
        folders[:] = [name for name in folders if not _LIKE_A_CHECKPOINT.fullmatch(name)]
    return max(found, key=lambda path: ("last" in path.name, modified_at(path)), default=None)


class ScoredWeights:
    """Tells the launcher which of the program's checkpoints holds the weights of which report.

    Many programs forget their best value when they resume, and overwrite their best checkpoint
    with the next epoch. So a retry first copies it. The copy stands in if the best report is
    still an earlier attempt's in the end, and is deleted otherwise.
    """

    def __init__(self, history: ProgramHistory, files: ProgramFiles) -> None:
        self._history = history
        self._session = history.session
        self._files = files
        self._folder = history.session.context.dir
        if files.best:
            if history.redone_before is not None:  # That attempt may have had no time to say so.
                self._forget_from(history.redone_before)
            self._copy_best()
            history.on_redo = self._forget_from

    def report(self) -> None:
        """Name the checkpoints of a program that has succeeded, and whose reports are complete."""
        history, files, send = self._history, self._files, self._session.send
        last, best = self._newest(files.last), self._newest(files.best)
        for name, pattern, found in (("last", files.last, last), ("best", files.best, best)):
            if pattern and not found:
                send(Doubt(f"The program wrote no file at {name}_checkpoint. Correct its path."))
        if last:
            scored = [i for i, row in enumerate(history.rows) if history.objective.monitor in row]
            send(Weights(str(last), scored[-1] if scored else None))
        if best:
            index = best_index(history.rows, history.objective)
            if index is not None and index < history.inherited:
                copy = self._copy_for(index)
                best = copy if copy and not _is_unchanged(best, copy) else best
            send(BestSaved(str(best)))
            send(Weights(str(best), index))
            for folder in set(self._copies().values()) - {best.parent}:
                shutil.rmtree(folder)

    def report_unfinished(self) -> None:
        """Name the best checkpoint so far. The program may have ended before it could save."""
        best = self._newest(self._files.best)
        if best:
            self._session.send(BestSaved(str(best)))

    def _newest(self, pattern: str | None) -> Path | None:
        found = self._files.matches(self._folder, pattern)
        return found[-1] if found else None

    def _copies(self) -> dict[int, Path]:
        folders = (self._folder / paths.CHECKPOINTS).glob(_COPY.format("*"))
        matches = ((_COPY_NAME.fullmatch(folder.name), folder) for folder in folders)
        return {int(match[1]): folder for match, folder in matches if match}

    def _copy_for(self, index: int) -> Path | None:
        """Return the earliest copy that was made after the report ``index``."""
        later = sorted((until, path) for until, path in self._copies().items() if until >= index)
        return next(later[0][1].iterdir(), None) if later else None

    def _copy_best(self) -> None:
        best = self._newest(self._files.best)
        index = best_index(self._history.earlier, self._history.objective)
        if best is None or index is None or self._copy_for(index) or is_damaged(best):
            return
        folder = self._folder / paths.CHECKPOINTS / _COPY.format(index)
        draft = folder.with_name("best-until-draft.ckpt")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        # No hard link, since torch.save overwrites a file in place.
        copy = shutil.copytree if best.is_dir() else shutil.copy2
        copy(best, draft / best.name)
        draft.replace(folder)

    def _forget_from(self, index: int) -> None:
        """Let no copy stand for the reports from ``index`` on, which are made again."""
        for until, folder in sorted(self._copies().items()):
            if until < index:
                continue
            earlier = folder.with_name(_COPY.format(index - 1))
            if index == 0 or earlier.exists():
                shutil.rmtree(folder)
            else:
                folder.rename(earlier)


def _is_unchanged(original: Path, copy: Path) -> bool:
    def stamps(path: Path) -> list[tuple[int, int]]:
        files = sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]
        return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]

    return stamps(original) == stamps(copy)
