"""Follow one fit through Lightning's loop. Nothing else patches that loop for resuming."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from lightning_qdaq.callbacks.base import is_named, is_overridden, overriders
from lightning_qdaq.callbacks.resuming import generators
from lightning_qdaq.callbacks.resuming.data import DataChange
from lightning_qdaq.callbacks.resuming.listener import FitListener
from lightning_qdaq.callbacks.resuming.recorder import Recorder
from lightning_qdaq.callbacks.resuming.replay import Replay
from lightning_qdaq.callbacks.resuming.state import Point, ResumeState
from lightning_qdaq.private import compatibility, fit_loop, loop_points
from lightning_qdaq.private.interposing import Interposer
from lightning_qdaq.trial import current_trial

_SEED = "PL_GLOBAL_SEED"
_MAY_DIFFER = "so the run may differ from an unbroken one"


class Follower:
    """Records a fit for its checkpoints, and replays the checkpoint that it resumes.

    Attributes:
        listener: Is told how the fit goes.
        is_open: Whether the Trainer's loop is patched.
    """

    def __init__(self, trainer: Any) -> None:
        compatibility.require(trainer, compatibility.Feature.RESUMING)
        self.trainer = trainer
        self.recorder = Recorder(trainer)
        self.listener = FitListener()
        self.is_open = False
        self._hooks = Interposer()
        self._lenient_hooks = Interposer()
        self._loaded: ResumeState | None = None  # Until the fit has caught up with it.
        self._replay: Replay | None = None
        self._own_seed = os.environ.get(_SEED)
        self._has_started = False
        self._saves: list[Callable[[], None]] = []

    def open(self, is_active: Callable[[], bool]) -> None:
        trainer, self.is_open = self.trainer, True
        hooks = self._hooks = Interposer(is_active)
        loop_points.observe(trainer, self, hooks)
        hooks.around(trainer.strategy, "load_checkpoint", self._around_load)
        hooks.around(trainer.strategy, "save_checkpoint", self._around_write)
        for saver in trainer.checkpoint_callbacks:
            if not is_overridden(saver, "on_train_batch_end"):
                hooks.around(saver, "on_train_batch_end", self._save_after_step)
        kinds = ("LearningRateFinder", "BatchSizeFinder")
        finders = [each for each in trainer.callbacks if is_named(each, *kinds)]
        if finders:
            loop_points.restore_after_finders(
                trainer, finders[-1], hooks, lambda path: self.listener.is_resume(path)
            )

    def close(self) -> None:
        self.is_open = False
        self._lenient_hooks.undo()
        self._hooks.undo()

    def check_epoch(self) -> None:
        """At an epoch's end, refuse a Lightning whose loop has gone round the patched methods."""
        has_missed_points = not self._has_started or not self.recorder.point.is_within_epoch
        if has_missed_points or self._loaded is not None or self._saves:
            feature = compatibility.Feature.RESUMING
            raise compatibility.unsupported(self.trainer, feature, "runs its loop in another way")

    # Checkpoints.

    def save(self, checkpoint: dict[str, Any]) -> None:
        # The Tuner saves and reloads an untrained model, which must not rewind the generators.
        if fit_loop.has_trained(self.trainer):
            state = self._loaded or self.recorder.state()
            state.write_to(checkpoint)

    def load(self, checkpoint: dict[str, Any]) -> None:
        trainer = self.trainer
        if fit_loop.is_finders(trainer.ckpt_path):  # The fit goes on, from where it was.
            self.recorder.searched_epoch = trainer.current_epoch if self._has_started else None
            return
        state = self._loaded = ResumeState.read_from(checkpoint)
        if state is None:
            if checkpoint.get("global_step"):
                self.listener.on_inexact(
                    f"This checkpoint holds no random state, {_MAY_DIFFER}. Checkpoints written "
                    "from now on will hold it."
                )
            return
        self._own_seed = os.environ.get(_SEED)
        if current_trial() is not None and state.seed != self._own_seed:
            # Trials that branch from one shared checkpoint would otherwise all be the same run.
            ranks = {rank: each.position_only() for rank, each in state.ranks.items()}
            self._loaded = ResumeState(self._own_seed, state.stopped_by, ranks)
        elif state.seed is not None:
            # Lightning seeds the DistributedSampler that it is about to make from this variable.
            os.environ[_SEED] = state.seed
        if any(each.state_key in state.stopped_by for each in trainer.early_stopping_callbacks):
            self.listener.on_stopped_early(trainer)

    def _around_load(self, load: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return self.listener.around_load(lambda path: load(path, *args, **kwargs), path)

    def _around_write(self, *args: Any, **kwargs: Any) -> None:
        self.listener.around_write(*args, **kwargs)

    def _save_after_step(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Put a saver off until the module's hook has run, or it would save half a step."""
        self._saves.append(partial(save, *args, **kwargs))

    # The loop.

    def around_sanity_check(self, check: Callable[[], None]) -> None:
        """Skip it on a resume: the unbroken run has none here, and the data is not checked yet."""
        if self._loaded is None:
            check()

    def around_run(self, run: Callable[[], None]) -> None:
        trainer, state = self.trainer, self._loaded
        if state is None:
            trainer.fit_loop.setup_data()
            self.listener.on_begin()
            run()
            return
        replay = self._replay = Replay(trainer, state.of_rank(trainer.global_rank))
        if replay.state.epoch is not None or replay.state.point is Point.UNKNOWN:
            compatibility.require(trainer, compatibility.Feature.RESUMING_WITHIN_EPOCH)
        replay.before_data()
        trainer.fit_loop.setup_data()
        self.listener.on_begin()
        self._check_data(state, replay)
        if trainer.fit_loop.skip:
            self._run_what_is_left(replay)
        else:
            self._warn_if_inexact(state, replay)
            run()

    def around_data(self, set_up: Callable[[], None]) -> None:
        replay = self._replay if self._has_started else None
        if replay is not None:
            self._before_first_epoch(replay)
        if replay is not None and replay.state.epoch is not None:
            self.recorder.before_epoch = replay.state.epoch.before_epoch
        else:
            self.recorder.around_data(set_up)

    def after_train_start(self) -> None:
        self._has_started = True
        if self._replay is not None:
            self._replay.restore_metrics()
            self.listener.on_restored()

    def around_batches(self, prepare: Callable[[], None]) -> None:
        prepare()
        replay = self._replay
        if replay is None:
            self.recorder.pass_point(Point.STEP_END)
            return
        try:
            replay.catch_up(self.listener.on_redraw)
        except EOFError:
            self.listener.on_fewer_batches()
        self._loaded = self._replay = None
        self.listener.on_restored()
        self._be_lenient()
        self.recorder.go_on_from(replay.state)
        replay.finish_step()

    def after_step(self) -> None:
        self._lenient_hooks.undo()
        self.recorder.pass_point(Point.STEP)
        while self._saves:
            self._saves.pop(0)()
        self.listener.on_point(Point.STEP)

    def before_validation_end(self) -> None:
        self.recorder.pass_point(Point.VALIDATION)

    def after_step_end(self) -> None:
        has_validated = self.recorder.point is Point.VALIDATION
        self.recorder.pass_point(Point.STEP_END)
        if has_validated:
            self.listener.on_point(Point.STEP_END)

    def after_epoch(self) -> None:
        self._lenient_hooks.undo()
        self.recorder.pass_point(Point.EPOCH)
        self.listener.on_point(Point.EPOCH)

    def after_train_end(self) -> None:
        self.recorder.pass_point(Point.END)
        self.listener.on_point(Point.END)

    # Resuming.

    def _before_first_epoch(self, replay: Replay) -> None:
        replay.before_epoch()
        if replay.state.epoch is None:
            self._loaded = self._replay = None

    def _run_what_is_left(self, replay: Replay) -> None:
        """With no step to take, Lightning would skip the hooks that have yet to run."""
        trainer, point = self.trainer, replay.state.point
        if point.is_within_epoch and not fit_loop.has_had_all_epochs(trainer):
            loop_points.run_to_end(trainer, without_epoch=None)
        elif point is not Point.END and overriders(trainer, "on_train_end"):
            loop_points.run_to_end(trainer, without_epoch=lambda: self._before_first_epoch(replay))
        else:
            replay.restore_metrics()
            self.listener.on_restored()
            fit_loop.start_next_epoch_as_usual(trainer)
            # What follows `fit` should still draw the same numbers.
            generators.restore_for_fit(trainer, replay.state.generators)
            self.listener.on_nothing_left()

    def _be_lenient(self) -> None:
        """Until the next step, hooks run that may expect the outputs of steps before the break."""

        def attempt(hook: Callable[..., None], *args: Any) -> None:
            try:
                hook(*args)
            except (
                AttributeError,
                LookupError,
                RuntimeError,
                ValueError,
                ArithmeticError,
            ) as error:
                self.listener.on_inexact(
                    f"{hook.__name__} failed right after resuming and was skipped, {_MAY_DIFFER}. "
                    f"Keep what it reads in a torchmetrics metric or in the checkpoint. ({error!r})"
                )

        self._lenient_hooks = Interposer()
        for name in ("on_validation_end", "on_train_epoch_end"):
            if is_overridden(self.trainer.lightning_module, name):
                self._lenient_hooks.around(self.trainer.lightning_module, name, attempt)

    def _check_data(self, state: ResumeState, replay: Replay) -> None:
        trainer, before, now = self.trainer, replay.state.data, self.recorder.data
        has_seed = state.seed == self._own_seed
        change, has_other_batches = DataChange.NONE, False
        if before is not None and now is not None:
            has_other_batches = now.batches != before.batches
            # Reloaded loaders are meant to change, and so are data sets of each rank's own.
            is_meant = bool(trainer.reload_dataloaders_every_n_epochs) and has_seed
            is_per_rank = any(each.data != before for each in state.ranks.values())
            if not (is_meant or (is_per_rank and len(state.ranks) != trainer.world_size)):
                change = now.change_since(before)
        change, has_other_batches = _most_on_any_rank(trainer, change, has_other_batches)
        if change is not DataChange.NONE:
            self._report_other_data(change, state, has_seed=has_seed)
        if has_other_batches and replay.state.epoch is not None:
            replay.skip_rest_of_epoch()
            self.listener.on_inexact(
                "An epoch has another number of batches than when the checkpoint was written, so "
                "training goes on with the next epoch. Keep the data, batch size and devices."
            )

    def _report_other_data(self, change: DataChange, state: ResumeState, *, has_seed: bool) -> None:
        try:
            self.listener.on_other_data(change, state, has_seed=has_seed)
        except Exception:
            if self._own_seed is not None:  # The run does not go on with the checkpoint's.
                os.environ[_SEED] = self._own_seed
            raise

    def _warn_if_inexact(self, state: ResumeState, replay: Replay) -> None:
        trainer, warn = self.trainer, self.listener.on_inexact
        if state.first.generators is None:  # It was never meant to be the same run.
            return
        if replay.state.point is Point.UNKNOWN and not replay.state.is_exact:
            warn(
                "This checkpoint is one that an earlier release wrote within an epoch, "
                f"{_MAY_DIFFER}."
            )
        elif not replay.state.is_exact:
            warn(
                "This checkpoint was written in the middle of a step, or where the loaders cannot "
                f"go on, {_MAY_DIFFER}. One from an epoch's end resumes exactly."
            )
        if len(state.ranks) != trainer.world_size:
            warn(
                f"This checkpoint holds the random state of {len(state.ranks)} rank(s) and the "
                f"Trainer has {trainer.world_size}, {_MAY_DIFFER}."
            )
        if any(getattr(each, "persistent_workers", 0) for each in fit_loop.train_loaders(trainer)):
            warn(
                "No checkpoint holds the random state of persistent loader workers, "
                f"{_MAY_DIFFER}. If they draw random numbers, pass persistent_workers=False."
            )


def _most_on_any_rank(trainer: Any, change: DataChange, flag: bool) -> tuple[DataChange, bool]:
    own = torch.tensor([int(change), int(flag)], device=trainer.strategy.root_device)
    if trainer.world_size > 1:
        torch.distributed.all_reduce(own, torch.distributed.ReduceOp.MAX)
    return DataChange(int(own[0])), bool(own[1])
