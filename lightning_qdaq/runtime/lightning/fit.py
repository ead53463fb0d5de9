"""One fit of a trial, from the checkpoint that it resumes to the last that it writes."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities import move_data_to_device

from lightning_qdaq.callbacks.random_state import from_all_ranks
from lightning_qdaq.private import fit_loop, logged, loop_points
from lightning_qdaq.private.interposing import Interposer
from lightning_qdaq.private.trainer import is_older
from lightning_qdaq.runtime.lightning import digests, resuming
from lightning_qdaq.runtime.lightning.checkpoints import BestCheckpoint, Files, LastCheckpoint
from lightning_qdaq.runtime.lightning.keeper import Keeper, Point
from lightning_qdaq.runtime.lightning.within_epoch import EpochStart, is_plain, overriders
from lightning_qdaq.store import paths
from lightning_qdaq.store.events import Doubt, Resumed, Weights

if TYPE_CHECKING:
    from lightning_qdaq.runtime.lightning.reporter import Reporter

_WITHIN_EPOCH = ("step", "validation")
_PERSISTENT_WORKERS = (
    "Training was resumed with persistent loader workers, whose random state no checkpoint holds, "
    "so it may differ from an unbroken run as one seed does from another. To resume exactly, "
    "pass persistent_workers=False."
)
_OTHER_BATCH_SIZE = (
    "Training started afresh, as the search for a batch size found another than before the "
    "interruption. Fix the batch size to resume from checkpoints."
)
_OTHER_DATA = (
    "Training was resumed on other data than before, such as another split or another fold's. "
    "Let the data follow from the trial's seed, and give each fit a trial.stage."
)
_OTHER_MONITOR = (
    'Training was resumed under another monitor or mode, so ckpt_path="best" and the checkpoint '
    "come from the epochs since then. Run the configuration in a new folder to choose among all."
)


class Fit:
    """Follows the Trainer's loop from ``setup`` on. A call of the Tuner's never gets to ``run``.

    Attributes:
        resumed: The trial's state in the checkpoint, if an earlier attempt wrote it for this fit.
    """

    def __init__(self, reporter: Reporter, trainer: Any, files: Files) -> None:
        self.resumed: dict[str, Any] | None = None
        self._reporter, self._trainer = reporter, trainer
        self._session = session = reporter.session
        self._stage = session.stage
        self._keeper = Keeper(session, trainer, files)
        self._start = EpochStart(session, trainer)
        self._looks = [digests.digest_model(trainer)]
        self._within: dict[str, Any] | None = None  # Until the resumed epoch has caught up.
        self._has_started = self._has_loaded = self._has_validated = False
        self._searched_epoch: int | None = None  # Its beginning cannot be repeated.
        finds_lr = any(_finds(each, "LearningRateFinder") for each in trainer.callbacks)
        # That finder used to leave loaders and counters which no checkpoint brings back.
        self._is_repeatable = not (finds_lr and is_older(trainer, "2.5.3"))
        self._has_stepped = self._is_last_due = False
        self._step = 0
        savers = trainer.checkpoint_callbacks
        self._placeless = [saver for saver in savers if getattr(saver, "dirpath", "") is None]
        self._place_own_savers()

        # A finder runs the loop for its own ends, and takes the callbacks away meanwhile.
        self._hooks = hooks = Interposer(lambda: reporter in trainer.callbacks)
        loop_points.observe(trainer, self, hooks)
        hooks.around(trainer.strategy, "save_checkpoint", self._keeper.around_write)
        hooks.around(trainer.strategy, "load_checkpoint", self._load)
        if finders := [each for each in trainer.callbacks if _finds(each)]:
            session.finds_batch_size |= any(_finds(each, "BatchSizeFinder") for each in finders)
            loop_points.restore_after_finders(trainer, finders[-1], hooks, self._may_resume)

    def close(self) -> None:
        self._hooks.undo()
        self._session.source = self._session.on_report = None

    # Loading.

    def _may_resume(self, path: Any) -> bool:
        context = self._session.context
        is_inside = path and Path(os.path.realpath(path)).is_relative_to(context.dir.resolve())
        return context.attempt > 1 and bool(is_inside)

    def _load(self, load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        def read(path: Any) -> Any:
            return load(path, *args, **kwargs)

        if fit_loop.is_finders(path):
            self._searched_epoch = self._trainer.current_epoch if self._has_started else None
            return read(path)
        if self._has_loaded or self._keeper.number:  # The user's own hook loads one.
            return read(path)
        self._has_loaded = True
        checkpoint, self.resumed = resuming.load_for_fit(self._session, read, path, self._looks[0])
        if self.resumed:
            resuming.carry_savers_over(self._session, self._trainer, checkpoint, self._placeless)
            self._trainer.should_stop = self.resumed["stopped"]  # Lightning forgets an early stop.
        return checkpoint

    def _own(self, key: str, default: Any = None) -> Any:
        """This rank's part of the resumed state."""
        ranks = (self.resumed or {}).get("ranks", {})
        return ranks.get(self._trainer.global_rank, {}).get(key, default)

    def _place_own_savers(self) -> None:
        folder = os.path.realpath(self._stage.folder)
        for saver in self._trainer.checkpoint_callbacks:
            if isinstance(saver, LastCheckpoint | BestCheckpoint):
                # A Trainer that fits again in another stage has a best of its own there.
                if saver.dirpath != folder:
                    saver.best_model_path, saver.best_model_score = "", None
                    saver.dirpath, saver.best_k_models = folder, {}
            elif folder in (getattr(saver, "dirpath", None), self._default_folder(saver)):
                saver.CHECKPOINT_NAME_LAST = "latest"  # Ours is the one to resume from.

    def _default_folder(self, saver: Any) -> str | None:
        if saver not in self._placeless or self._trainer.loggers:
            return None
        return os.path.realpath(os.path.join(self._trainer.default_root_dir, "checkpoints"))

    # The loop.

    def around_run(self, run: Callable[[], None]) -> None:
        trainer, point = self._trainer, (self.resumed or {}).get("point")
        self._within = self._own("within") if point in _WITHIN_EPOCH else None
        trainer.fit_loop.setup_data()
        self._begin()
        if not (self.resumed and trainer.fit_loop.skip):
            run()
        elif self._within or (point != "end" and overriders(trainer, "on_train_end")):
            loop_points.run_to_end(trainer, epoch_is_open=bool(self._within))
        else:
            self._restore_metrics()
            fit_loop.start_next_epoch_as_usual(trainer)
            self._keeper.finish(None)

    def _begin(self) -> None:
        session, stage, keeper, state = self._session, self._stage, self._keeper, self.resumed
        self._looks.append(digests.digest_data(self._trainer))
        if state:
            resuming.check_looks(session, state, self._looks)
            self._take_over(state)
        elif stage.is_unsure:
            session.send(Doubt(resuming.UNSURE_FIT))
        keeper.number = stage.fits = stage.fits + 1
        stage.looks[keeper.number] = self._looks
        if not state and keeper.last.exists():
            session.send(Weights(str(keeper.last), None))
        for saver in self._trainer.checkpoint_callbacks:
            if isinstance(saver, BestCheckpoint):
                name = saver.best_model_path or paths.numbered(paths.BEST_CHECKPOINT, keeper.number)
                saver.filename = re.sub("^scored", "best", Path(name).stem)
        session.source = f"{stage.name}/fit {keeper.number}".removeprefix("/")
        session.on_report = keeper.note_report
        self._step = self._trainer.global_step

    def _take_over(self, state: dict[str, Any]) -> None:
        session, trainer, keeper = self._session, self._trainer, self._keeper
        sizes = self._batch_sizes()
        if session.finds_batch_size and state.get("batch_sizes", sizes) != sizes:
            resuming.start_afresh(session, _OTHER_BATCH_SIZE)
        session.send(Resumed(max(state["reports"], session.count)))
        self._stage.fits = state.get("fit", self._stage.fits + 1) - 1
        self._stage.looks |= state.get("looks", {})
        for saver in trainer.checkpoint_callbacks:  # Or it would save its last step a second time.
            vars(saver).update(state.get("savers", {}).get(saver.state_key, {}))
        data = self._stage.looks.get(self._stage.fits + 1, self._looks)[1]
        if data != self._looks[1] and not trainer.reload_dataloaders_every_n_epochs:
            session.send(Doubt(_OTHER_DATA))
        rules = session.context.rules
        monitor, metric, mode, loss = state.get("best") or self._best_of_savers()
        if mode == rules.mode and rules.monitor in (monitor, metric):
            keeper.metric, keeper.loss = metric, loss
            if metric == rules.monitor and loss is not None:
                session.note_loss(loss)
        elif any(isinstance(saver, BestCheckpoint) for saver in trainer.checkpoint_callbacks):
            if trainer.fit_loop.skip:  # Nothing is left from which to choose a best.
                resuming.start_afresh(session, "Training started afresh under the new monitor.")
            session.send(Doubt(_OTHER_MONITOR))
        loaders = fit_loop.train_loaders(trainer)
        if not trainer.fit_loop.skip and any(getattr(x, "persistent_workers", 0) for x in loaders):
            session.send(Doubt(_PERSISTENT_WORKERS))

    def _best_of_savers(self) -> tuple[Any, ...]:
        """For a checkpoint of the first release, which has no best of its own."""
        rules, loss = self._session.context.rules, None
        for saver in self._trainer.checkpoint_callbacks:
            ranks_by = (getattr(saver, "monitor", None), getattr(saver, "mode", None))
            if ranks_by == (rules.monitor, rules.mode) and saver.best_model_score is not None:
                loss = self._session.as_loss(float(saver.best_model_score))
        return rules.monitor, rules.monitor, rules.mode, loss

    def around_data(self, set_up: Callable[[], None]) -> None:
        if self._within and self._has_started:
            self._start.reopen(self._within)
        else:
            self._start.set_up_data(set_up, None if self._keeper.number else self._within)

    def after_train_start(self) -> None:
        self._has_started = True
        self._restore_metrics()

    def around_batches(self, prepare: Callable[[], None]) -> None:
        prepare()
        if within := self._within:
            self._within, self._has_stepped = None, True
            self._start.catch_up(within)
            self._restore_metrics()
            assert self.resumed
            loop_points.continue_epoch(self._trainer, end_step=self.resumed["point"] == "step")

    def after_step(self) -> None:
        step = self._trainer.global_step
        self._has_stepped, self._step = step != self._step, step
        is_due = self._keeper.has_written or self._is_last_due
        self._pass("step", is_due=is_due, has_reported=False)

    def on_validation_end(self) -> None:
        self._has_validated = True

    def after_step_end(self) -> None:
        if self._has_validated:
            self._has_validated = False
            self._pass("validation", is_due=not loop_points.is_epoch_ending(self._trainer))

    def after_epoch(self) -> None:
        self._reporter.close_epoch(self._trainer)
        self._pass("epoch", is_due=True)

    def after_train_end(self) -> None:
        if overriders(self._trainer, "on_train_end"):  # That is where weights are averaged.
            self._pass("end", is_due=True, has_reported=False)
            self._keeper.finish(None)
        else:
            self._keeper.finish(self._reporter.index_at(self._trainer.global_step))

    def _pass(self, point: Point, *, is_due: bool, has_reported: bool = True) -> None:
        resumable = is_due and self._can_resume(point)
        self._is_last_due = is_due and not resumable
        self._stage.is_spent |= resumable
        self._keeper.pass_point(point, resumable=resumable, has_reported=has_reported)

    def _can_resume(self, point: Point) -> bool:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        # SWA adds an epoch for the statistics of batch norm, and keeps none of that in its state.
        is_extra = any(epoch > getattr(each, "swa_end", epoch) for each in trainer.callbacks)
        if point != "end" and (is_extra or not self._is_repeatable):
            return False
        if point not in _WITHIN_EPOCH:
            return True
        # Gradients that are being accumulated are in no checkpoint.
        is_whole = self._has_stepped and epoch != self._searched_epoch and self._start.can_resume()
        return bool(trainer.strategy.reduce_boolean_decision(is_whole))

    # Saving.

    def add_state(self, checkpoint: dict[str, Any], *, epoch_is_ending: bool) -> None:
        trainer, keeper, rules = self._trainer, self._keeper, self._session.context.rules
        point = keeper.point if keeper.is_saving else None
        if point == "end":
            checkpoint["epoch"] = max(trainer.current_epoch - 1, 0)  # As a saver would have it.
        elif epoch_is_ending and self._can_resume("epoch"):
            point = "epoch"
        own: dict[str, Any] = {}
        if point:
            states = logged.metric_states(trainer, epoch_is_over=point == "epoch")
            own["metrics"] = {name: state for name, state in states.items() if is_plain(state)}
            own["logged"] = self._reporter.logged(trainer)
            own["within"] = self._start.state() if point in _WITHIN_EPOCH else None
        checkpoint[resuming.STATE_KEY] |= {
            "stage": self._stage.name,
            "fit": keeper.number,
            "looks": dict(self._stage.looks),
            "point": point,
            "best": (rules.monitor, keeper.metric, rules.mode, keeper.loss),
            "batch_sizes": self._batch_sizes(),
            "savers": {
                saver.state_key: loop_points.saver_progress(saver)
                for saver in trainer.checkpoint_callbacks
            },
            "ranks": from_all_ranks(trainer, move_data_to_device(own, "cpu")) if point else {},
        }

    def _restore_metrics(self) -> None:
        if self.resumed:
            logged.restore_metrics(self._trainer, self._own("metrics", {}))
            released = {k: (torch.tensor(v), True) for k, v in self.resumed["metrics"].items()}
            self._reporter.restore_logged(self._trainer, self._own("logged", released))

    def _batch_sizes(self) -> list[int]:
        sizes = [getattr(each, "batch_size", 0) for each in fit_loop.train_loaders(self._trainer)]
        return [size for size in sizes if type(size) is int]


def _finds(callback: object, *kinds: str) -> bool:
    kinds = kinds or ("LearningRateFinder", "BatchSizeFinder")
    return any(base.__name__ in kinds for base in type(callback).__mro__)
