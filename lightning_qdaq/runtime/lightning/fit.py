"""A trial's side of one fit: which checkpoint it may go on from, and when it writes its own.

The resuming itself is that of any Trainer, in ``callbacks/resuming``.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from lightning_qdaq.callbacks.base import is_named, overriders
from lightning_qdaq.callbacks.resuming.callback import follower_of
from lightning_qdaq.callbacks.resuming.data import DataChange
from lightning_qdaq.callbacks.resuming.listener import FitListener
from lightning_qdaq.callbacks.resuming.state import (
    Best,
    FitDigests,
    Point,
    ResumeState,
    TrialState,
)
from lightning_qdaq.outcomes import DoubtKind
from lightning_qdaq.private import fit_loop, loop_points
from lightning_qdaq.runtime.lightning import digests, resuming, savers
from lightning_qdaq.runtime.lightning.checkpoints import BestCheckpoint, Files
from lightning_qdaq.runtime.lightning.keeper import Keeper
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Doubt, Notice, Resumed, Weights

if TYPE_CHECKING:
    from lightning_qdaq.runtime.session import Session

_OTHER_BATCH_SIZE = (
    "Training started afresh, as the search for a batch size found another than before the "
    "interruption. Fix the batch size to resume from checkpoints."
)
_OTHER_DATA = (
    "Training started afresh, as its data was not that of the checkpoint, such as another split "
    "or another fold's. Let the data follow from the trial's seed, and give each fit a trial.stage."
)
_FEWER_BATCHES = (
    "Training started afresh, as its loader gave fewer batches than before the interruption. Use "
    "a loader that gives the same batches under the same seed, or one with a state_dict."
)
_OTHER_MONITOR = (
    'Training was resumed under another monitor or mode, so ckpt_path="best" and the checkpoint '
    "come from the epochs since then. Run the configuration in a new folder to choose among all."
)
_NOT_RESUMED = (
    "A retry started from the beginning, although an earlier attempt saved a checkpoint. Pass "
    "ckpt_path=trial.checkpoint to fit; under Hydra, pass ${qdaq:checkpoint}."
)


class Reports(Protocol):
    """What turns a Trainer's logged values into the trial's history."""

    def close_epoch(self, trainer: Any) -> None: ...

    def index_at(self, step: int) -> int | None: ...

    def mark_reported(self, trainer: Any, *, except_for: Collection[str]) -> None: ...


class Fit(FitListener):
    """Listens to a fit from the Trainer's ``setup`` on. A call of the Tuner's never begins."""

    def __init__(self, session: Session, trainer: Any, files: Files, history: Reports) -> None:
        self._session = session
        self._stage = session.stage
        self._trainer = trainer
        self._history = history
        self._keeper = Keeper(session, trainer, files)
        self._model_digest = digests.digest_model(trainer)
        self._resumed: TrialState | None = None  # If an earlier attempt wrote it for this fit.
        self._has_loaded = False
        self._is_last_overdue = False
        self._placeless = [
            saver for saver in trainer.checkpoint_callbacks if getattr(saver, "dirpath", "") is None
        ]
        savers.place_savers(trainer, self._stage.folder, self._placeless)
        if any(is_named(callback, "BatchSizeFinder") for callback in trainer.callbacks):
            session.finds_batch_size = True
        self._follower = follower_of(trainer)
        self._follower.listener = self

    def close(self) -> None:
        self._follower.listener = FitListener()
        self._session.source = self._session.on_report = None

    # Loading.

    def is_resume(self, path: Any) -> bool:
        context = self._session.context
        if not path or context.attempt == 1:
            return False
        return Path(os.path.realpath(path)).is_relative_to(context.dir.resolve())

    def around_load(self, read: Callable[[Any], dict[str, Any]], path: Any) -> dict[str, Any]:
        has_begun = self._keeper.fit_number > 0
        if self._has_loaded or has_begun or fit_loop.is_finders(path):  # It is not `ckpt_path`.
            return read(path)
        self._has_loaded = True
        session = self._session
        checkpoint, self._resumed = resuming.load_for_fit(session, read, path, self._model_digest)
        if self._resumed is not None:
            savers.carry_savers_over(session, self._trainer, checkpoint, self._placeless)
            self._trainer.should_stop = self._resumed.stopped  # Lightning forgets an early stop.
        return checkpoint

    def on_stopped_early(self, trainer: Any) -> None:
        """A retry has stopped already, and a fit that branches from another's end trains on."""

    def on_begin(self) -> None:
        session, stage, keeper = self._session, self._stage, self._keeper
        own = FitDigests(self._model_digest, digests.digest_data(self._trainer))
        if self._resumed is not None:
            self._take_over(self._resumed, own)
        else:
            self._begin_anew()
        stage.fits += 1
        stage.fit_digests[stage.fits] = own
        keeper.fit_number = stage.fits
        for saver in self._best_savers():
            name = saver.best_model_path or paths.numbered(paths.BEST_CHECKPOINT, keeper.fit_number)
            saver.filename = re.sub("^scored", "best", Path(name).stem)
        session.source = f"{stage.name}/fit {keeper.fit_number}".removeprefix("/")
        session.on_report = keeper.note_report

    def _begin_anew(self) -> None:
        session, stage = self._session, self._stage
        if stage.is_unsure:
            session.send(Doubt(resuming.UNSURE_FIT, DoubtKind.UNSOUND))
        if stage.checkpoint and stage.fits == 0 and not session.is_program:
            session.send(Notice(_NOT_RESUMED))
        if self._keeper.last_path.exists():
            session.send(Weights(str(self._keeper.last_path), None))

    def _take_over(self, state: TrialState, own: FitDigests) -> None:
        session, stage, trainer = self._session, self._stage, self._trainer
        resuming.check_order_of_fits(session, state, own.model, own.data)
        if session.finds_batch_size and state.batch_sizes not in (None, self._batch_sizes()):
            resuming.start_afresh(session, _OTHER_BATCH_SIZE)
        if state.fit is not None:
            stage.fits = state.fit - 1
        stage.fit_digests |= state.fit_digests
        has_other_data = stage.fit_digests.get(stage.fits + 1, own).data != own.data
        if has_other_data and not trainer.reload_dataloaders_every_n_epochs:
            resuming.start_afresh(session, _OTHER_DATA)
        session.send(Resumed(max(state.reports, session.count)))
        for saver in trainer.checkpoint_callbacks:  # Or it would save its last step a second time.
            vars(saver).update(state.savers.get(saver.state_key, {}))
        if self._keeper.take_over(state.best or self._best_of_savers()) or not self._best_savers():
            return
        if trainer.fit_loop.skip:  # Nothing is left from which to choose a best.
            resuming.start_afresh(session, "Training started afresh under the new monitor.")
        session.send(Doubt(_OTHER_MONITOR))

    def _best_of_savers(self) -> Best:
        """Return the best for a checkpoint that has none of its own, as one from between fits."""
        objective, loss = self._session.context.rules.objective, None
        for saver in self._trainer.checkpoint_callbacks:
            ranks_by = (getattr(saver, "monitor", None), getattr(saver, "mode", None))
            is_alike = objective.monitor and ranks_by == (objective.monitor, objective.mode)
            if is_alike and saver.best_model_score is not None:
                loss = objective.as_loss(float(saver.best_model_score))
        return Best(objective.monitor, objective.monitor, objective.mode, loss)

    def on_other_data(self, change: DataChange, state: ResumeState, *, has_seed: bool) -> None:
        if self._resumed is not None:  # Else it is meant, as in fine-tuning.
            resuming.start_afresh(self._session, _OTHER_DATA)

    def on_fewer_batches(self) -> None:
        if self._resumed is None:
            super().on_fewer_batches()
        resuming.start_afresh(self._session, _FEWER_BATCHES, only=self._stage.checkpoint)

    def on_inexact(self, text: str) -> None:
        if self._resumed is None:
            super().on_inexact(text)
        else:
            self._session.send(Doubt(text))

    def on_restored(self) -> None:
        unreported = self._resumed.unreported if self._resumed else []
        self._history.mark_reported(self._trainer, except_for=unreported)

    def on_redraw(self) -> None:
        self._session.show_life()

    # Saving.

    def around_write(
        self, write: Callable[..., None], checkpoint: dict[str, Any], filepath: Any, **options: Any
    ) -> None:
        self._keeper.around_write(write, checkpoint, filepath, **options)

    def on_point(self, point: Point) -> None:
        trainer, keeper = self._trainer, self._keeper
        if point is Point.STEP:
            is_due = keeper.has_user_saved or self._is_last_overdue
            keeper.pass_point(point, saves_last=self._saves_last(point, is_due), saves_best=False)
        elif point is Point.STEP_END:
            is_due = not loop_points.is_epoch_ending(trainer)
            keeper.pass_point(point, saves_last=self._saves_last(point, is_due), saves_best=True)
        elif point is Point.EPOCH:
            self._history.close_epoch(trainer)
            keeper.pass_point(point, saves_last=self._saves_last(point, True), saves_best=True)
        elif overriders(trainer, "on_train_end"):  # That is where weights are averaged.
            keeper.pass_point(point, saves_last=self._saves_last(point, True), saves_best=False)
            keeper.finish(None)
        else:
            keeper.finish(self._history.index_at(trainer.global_step))

    def on_nothing_left(self) -> None:
        self._keeper.finish(None)

    def complete(
        self, state: TrialState, checkpoint: dict[str, Any], *, in_epoch_end: bool
    ) -> TrialState:
        """Return ``state`` with what this fit adds to it, for the ``checkpoint`` being written."""
        trainer, keeper = self._trainer, self._keeper
        if keeper.resumable_point is Point.END:
            checkpoint["epoch"] = max(trainer.current_epoch - 1, 0)  # As a saver would have it.
        closes_epoch = in_epoch_end and self._follower.recorder.can_resume(Point.EPOCH)
        return dataclasses.replace(
            state,
            stage=self._stage.name,
            fit=keeper.fit_number,
            is_whole=keeper.resumable_point is not None or closes_epoch,
            fit_digests=dict(self._stage.fit_digests),
            best=keeper.best,
            batch_sizes=self._batch_sizes(),
            savers={
                saver.state_key: loop_points.saver_progress(saver)
                for saver in trainer.checkpoint_callbacks
            },
        )

    def _saves_last(self, point: Point, is_due: bool) -> bool:
        """Decide whether to write the last checkpoint here. If it cannot be, it stays due."""
        saves = is_due and self._can_resume(point)
        self._is_last_overdue = is_due and not saves
        if saves:
            self._stage.is_spent = True
        return saves

    def _can_resume(self, point: Point) -> bool:
        recorder = self._follower.recorder
        if not point.is_within_epoch:
            return recorder.can_resume(point)
        # Waiting for the optimizer's step keeps the gradients out of the checkpoint.
        can_resume = recorder.has_stepped and recorder.can_resume(point)
        return bool(self._trainer.strategy.reduce_boolean_decision(can_resume))

    def _best_savers(self) -> list[BestCheckpoint]:
        found = self._trainer.checkpoint_callbacks
        return [saver for saver in found if isinstance(saver, BestCheckpoint)]

    def _batch_sizes(self) -> list[int]:
        sizes = [getattr(each, "batch_size", 0) for each in fit_loop.train_loaders(self._trainer)]
        return [size for size in sizes if type(size) is int]
