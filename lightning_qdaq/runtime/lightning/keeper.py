"""The two checkpoints that a trial keeps of each fit: the last, and the one that scored best.

They do not depend on the user's savers. Where one of those has just written the same content, the
trial's file is a hard link to theirs.

A new best is first *staged* under another name. It replaces the scored checkpoint only once the
last checkpoint knows of it, since a retry from an older one may never reach that score again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_qdaq.callbacks.resuming.state import Best, Point
from lightning_qdaq.private.fit_loop import is_finders
from lightning_qdaq.runtime.lightning.checkpoints import (
    BestCheckpoint,
    Files,
    is_saving,
    telling_of_full_disk,
)
from lightning_qdaq.runtime.lightning.digests import digest_weights
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import BestSaved, Notice, Weights
from lightning_qdaq.store.history import near_miss

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session


@dataclass(frozen=True)
class _UserFile:
    """A full checkpoint of the user's. ``weights`` is a digest, if there is one to compare with."""

    path: str
    weights: str | None


@dataclass(frozen=True)
class _BestReport:
    """A report that beat all before it: its place in the history, and the step it was made at."""

    index: int
    step: int


class Keeper:
    """Writes a fit's last and scored checkpoints. Every rank calls it, and rank 0's scores decide.

    Attributes:
        fit_number: The fit's place within its stage, or 0 before it has begun.
        has_user_saved: Whether the user's code has saved since the last checkpoint.
    """

    def __init__(self, session: Session, trainer: Any, files: Files) -> None:
        self.fit_number = 0
        self.has_user_saved = False
        self._session = session
        self._trainer = trainer
        self._files = files
        self._folder = session.stage.folder
        self._objective = session.context.rules.objective
        # The monitor or, while that has not appeared, the name that was probably meant.
        self._metric = self._objective.monitor
        self._best_value: float | None = None
        self._unsaved: _BestReport | None = None
        self._staged: _BestReport | None = None
        self._staged_weights = ""
        self._user_files: list[_UserFile] = []
        self._is_writing_own = False
        self._point: Point | None = None
        self._users_best = ""

    @property
    def last_path(self) -> Path:
        return self._folder / paths.LAST_CHECKPOINT

    @property
    def scored_path(self) -> Path:
        return self._folder / paths.numbered(paths.SCORED_CHECKPOINT, self.fit_number)

    @property
    def _staging(self) -> Path:
        return self.scored_path.with_name(f"next-{self.scored_path.name}")

    @property
    def resumable_point(self) -> Point | None:
        """The loop's point of the checkpoint being written, if a fit can resume from it."""
        return self._point if self._is_writing_own else None

    @property
    def best(self) -> Best:
        objective, value = self._objective, self._best_value
        loss = None if value is None else objective.as_loss(value)
        return Best(objective.monitor, self._metric, objective.mode, loss)

    def take_over(self, best: Best) -> bool:
        """Go on from an earlier attempt's best. Return whether that ranked as this one does."""
        objective = self._objective
        if best.mode != objective.mode or objective.monitor not in (best.monitor, best.metric):
            return False
        self._metric = best.metric
        if best.loss is not None:
            self._best_value = objective.as_loss(best.loss)  # Turning it twice gives the value.
            if best.metric == objective.monitor:
                self._session.note_loss(best.loss)
        return True

    def note_report(self, index: int, entry: Mapping[str, Any]) -> None:
        monitor = self._objective.monitor
        if monitor is None:
            return
        if monitor in entry and self._metric != monitor:
            self._metric, self._best_value = monitor, None
        elif monitor not in entry and self._best_value is None:
            self._guess_metric(monitor, entry)
        value = entry.get(self._metric or monitor)
        if not isinstance(value, int | float):
            return
        if self._objective.is_better(value, than=self._best_value):
            self._best_value = value
            self._unsaved = _BestReport(index, self._trainer.global_step)

    def around_write(
        self, write: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        """Write a checkpoint, the trial's or the user's, and note what it holds."""
        path, weights = str(filepath), checkpoint.get("state_dict", {}).values()
        if self._is_writing_own:
            if path != str(self.last_path):
                self._staged_weights = digest_weights(weights)
        elif not is_finders(path):
            self.has_user_saved = True
            saver = self._saver_with_best(path)
            if saver is not None and self._needs_no_link(saver):
                self._session.send(Weights(path, None))  # Its old weights are overwritten now.
            if "optimizer_states" in checkpoint:
                digest = digest_weights(weights) if self._staged else None
                self._user_files.append(_UserFile(path, digest))
        with telling_of_full_disk(self._session, path):
            write(self._files.snapshot(checkpoint), filepath, **options)

    def pass_point(self, point: Point, *, saves_last: bool, saves_best: bool) -> None:
        """Write what is due at this point of the loop."""
        user_files, self._user_files = self._user_files, []
        if not is_saving(self._trainer) or not (saves_last or saves_best):
            return
        self._point = point if saves_last else None
        same_as_last = self._newest_of_savers(user_files) if point is Point.EPOCH else None
        users_best = next((file for file in user_files if self._saver_with_best(file.path)), None)
        if saves_best and self._keep_best(users_best):
            same_as_last = str(self._staging)
        if saves_last:
            self._keep_last(same_as_last)
        # Where no last checkpoint can be written, the staged one waits no longer than its epoch.
        if self._staged and (saves_last or point is Point.EPOCH):
            self._session.send(Weights(str(self.scored_path), self._staged.index))
            self._files.move(self._staging, self.scored_path)
            self._staged = None
        self._tell_of_users_best()

    def finish(self, last_report: int | None) -> None:
        """End the fit. ``last_report`` is the report whose weights the last checkpoint has."""
        if last_report is not None and self._objective.monitor:
            self._session.send(Weights(str(self.last_path), last_report))
        for saver in self._trainer.checkpoint_callbacks:
            if not isinstance(saver, BestCheckpoint) or self._best_value is None:
                continue
            # So that ckpt_path="best" works under a mistyped monitor, and once it is corrected.
            score = None if saver.best_model_score is None else float(saver.best_model_score)
            is_behind = self._objective.is_better(self._best_value, than=score)
            if self._trainer.strategy.broadcast(is_behind and self.scored_path.exists()):
                saver.best_model_path = str(self.scored_path)

    def _keep_best(self, users_best: _UserFile | None) -> bool:
        """Keep the weights of a new best report. Return whether that staged a checkpoint."""
        report, self._unsaved = self._unsaved, None
        if self._metric:
            report = self._trainer.strategy.broadcast(report)
        if report is not None and report.step == self._trainer.global_step:
            if users_best is not None:
                self._adopt(users_best.path, report)
                return False
            self._staged = report
            self._session.send(Weights(str(self._staging), report.index))
            self._save(self._staging)
            return True
        if self._staged is not None and users_best is not None:
            # Hooks between the validation and the saver may have changed the weights.
            is_same = self._trainer.strategy.broadcast(users_best.weights == self._staged_weights)
            if is_same:
                self._adopt(users_best.path, self._staged)
        return False

    def _adopt(self, path: str, report: _BestReport) -> None:
        """Make a saver's file the scored checkpoint."""
        if self._needs_no_link(self._saver_with_best(path)):
            self._session.send(Weights(path, report.index))
            self._files.remove(self.scored_path)
        else:
            self._session.send(Weights(str(self.scored_path), report.index, twin=path))
            self._files.link(Path(path), self.scored_path)
        self._files.remove(self._staging)
        self._staged = None

    def _keep_last(self, same_as: str | None) -> None:
        if same_as and self._files.can_link and not _is_remote(same_as):
            self._files.link(Path(same_as), self.last_path)
        else:
            self._save(self.last_path)
        self.has_user_saved = False

    def _save(self, path: Path) -> None:
        self._is_writing_own = True
        try:
            self._files.save(path)
        finally:
            self._is_writing_own = False

    def _newest_of_savers(self, user_files: list[_UserFile]) -> str | None:
        """Savers run last in an epoch, so their newest file misses nothing that a resume needs."""
        if not user_files:
            return None
        path = user_files[-1].path
        is_kept = any(path in _files_of(saver) for saver in self._trainer.checkpoint_callbacks)
        return path if is_kept else None

    def _saver_with_best(self, path: str) -> Any:
        """Return the saver that ranks as the sweep does and whose best file is ``path``, if any."""
        if not self._metric or _is_remote(path):
            return None
        for saver in self._trainer.checkpoint_callbacks:
            ranks_by = (getattr(saver, "monitor", None), getattr(saver, "mode", None))
            if ranks_by == (self._metric, self._objective.mode) and saver.best_model_path == path:
                return saver
        return None

    def _needs_no_link(self, saver: object) -> bool:
        """Return whether the saver's own file serves: the saver is ours, or links cannot be made.

        A user's file gets a link, since another fit or sweep may replace it.
        """
        return isinstance(saver, BestCheckpoint) or not self._files.can_link

    def _guess_metric(self, monitor: str, entry: Mapping[str, Any]) -> None:
        """Keep the best weights by a name that is nearly the monitor, in case of a typo."""
        trainer = self._trainer
        if trainer.enable_validation and not trainer.validating:  # It may yet be logged there.
            return
        meant = near_miss(monitor, entry) if self._session.best is None else None
        if not meant:
            return
        self._metric = meant
        text = (
            f"The monitor {monitor!r} is not among what the Trainer has logged, but {meant!r} "
            f"is. If you meant that, the same call with monitor={meant!r} keeps all training."
        )
        self._session.send(Notice(text))
        if trainer.is_global_zero and self._session.context.log:
            print(text, file=sys.stderr)

    def _tell_of_users_best(self) -> None:
        """With no best of the trial's own, a saver's best is the result's checkpoint."""
        savers = [c for c in self._trainer.checkpoint_callbacks if getattr(c, "monitor", None)]
        if not savers or self._best_value is not None:
            return
        saver = next((each for each in savers if each.monitor == self._metric), savers[0])
        if saver.best_model_path not in ("", self._users_best):
            self._users_best = saver.best_model_path
            self._session.send(BestSaved(self._users_best))


def keep_evaluated(session: Session, trainer: Any, files: Files, *, is_best: bool) -> None:
    """Keep the weights of a ``validate`` or ``test``, whose report is the history's last."""
    if not (session.context.rules.monitor and is_saving(trainer)):
        return
    if not trainer.strategy.broadcast(is_best):
        return
    path, loaded = session.stage.folder / paths.EVALUATED_CHECKPOINT, trainer.ckpt_path
    if loaded and files.can_link and Path(loaded).is_file():
        session.send(Weights(str(path), session.count - 1, twin=str(loaded)))
        files.link(Path(loaded), path)
    else:
        session.send(Weights(str(path), session.count - 1))
        with telling_of_full_disk(session, path):
            files.save(path, weights_only=True)


def _files_of(saver: object) -> list[str]:
    names = [getattr(saver, name, "") for name in ("best_model_path", "last_model_path")]
    return [*names, *getattr(saver, "best_k_models", ())]


def _is_remote(path: str) -> bool:
    return "://" in path
