"""Keep track of where a fit stands, so that a checkpoint from anywhere in it can say so."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning.fabric.utilities import move_data_to_device

from lightning_qdaq.callbacks.base import is_named, is_overridden, overriders
from lightning_qdaq.callbacks.resuming import generators
from lightning_qdaq.callbacks.resuming.data import DataDigest, digest_training_data
from lightning_qdaq.callbacks.resuming.state import (
    EpochState,
    Point,
    RankState,
    ResumeState,
    is_plain,
)
from lightning_qdaq.private import compatibility, fit_loop, logged, loop_points
from lightning_qdaq.private.loop_points import StepProgress
from lightning_qdaq.private.trainer import is_older

_UNFINISHED = (StepProgress.FETCHED, StepProgress.IN_STEP)


class Recorder:
    """Is told of each point that the loop passes, and gives the state for a checkpoint.

    Attributes:
        point: The last one that was passed.
        data: The digest of the current training loaders.
        has_stepped: Whether the last batch ended in a step of the optimizer.
        before_epoch: The generators with which the current epoch began.
        searched_epoch: An epoch in which a finder has searched. Its start cannot be repeated.
        knows_epochs: Whether this version of Lightning lets a fit go on within an epoch.
    """

    def __init__(self, trainer: Any) -> None:
        self.point = Point.EPOCH
        self.data: DataDigest | None = None
        self.has_stepped = True
        self.before_epoch: generators.State | None = None
        self.searched_epoch: int | None = None
        feature = compatibility.Feature.RESUMING_WITHIN_EPOCH
        self.knows_epochs = not compatibility.moved_parts(trainer, feature)
        self._trainer = trainer
        self._before_loaders: generators.State | None = None
        self._step = trainer.global_step
        self._before_step: RankState | None = None
        self._last_step: RankState | None = None
        # Only for such a saver is it worth taking the state after every step.
        self._saves_on_exception = any(map(_saves_on_exception, trainer.checkpoint_callbacks))
        # That finder used to leave loaders and counters which no checkpoint brings back.
        finds_lr = any(is_named(each, "LearningRateFinder") for each in trainer.callbacks)
        self._is_repeatable = not (finds_lr and is_older(trainer, "2.5.3"))

    def around_data(self, set_up: Callable[[], None]) -> None:
        trainer = self._trainer
        before, loaders = generators.capture_for_fit(trainer), loop_points.data_identity(trainer)
        set_up()
        is_new = loop_points.data_identity(trainer) is not loaders
        if is_new:
            self._before_loaders = before | {"loaders": {}}
        if is_new or self.data is None:
            self.data = digest_training_data(trainer)
        self.before_epoch = generators.capture_for_fit(trainer)
        self._step, self._last_step, self._before_step = trainer.global_step, None, None

    def pass_point(self, point: Point) -> None:
        trainer, self.point = self._trainer, point
        if point is Point.STEP:
            self.has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        if point not in (Point.STEP, Point.STEP_END) or not self.knows_epochs:
            return
        if self._saves_on_exception:
            self._before_step = self._rank_state(point)
        # Lightning closes an epoch that it cuts short, and validates once more if told to stop.
        is_last = trainer.should_stop or point is Point.STEP_END
        if is_last and self._last_step is None and loop_points.is_cut_short(trainer):
            self._last_step = self._with_gradients(self._rank_state(point))

    def go_on_from(self, state: RankState) -> None:
        """Take up the point within an epoch to which a resumed fit has come back."""
        self.point, self._before_step = state.point, state
        self.has_stepped = state.epoch is None or not state.epoch.gradients

    def can_resume(self, point: Point) -> bool:
        """Whether this rank could go on exactly from a checkpoint at ``point``."""
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if point is Point.END:
            return True
        # SWA adds an epoch for the statistics of batch norm, and keeps none of that in its state.
        is_extra = any(epoch > getattr(each, "swa_end", epoch) for each in trainer.callbacks)
        if is_extra or not self._is_repeatable:
            return False
        if not point.is_within_epoch:
            return True
        if not self.knows_epochs or epoch == self.searched_epoch:
            return False
        stateful = fit_loop.statefulness(trainer)
        if not any(stateful):
            return True
        return all(stateful) and is_plain(loop_points.prefetched(trainer))

    def state(self) -> ResumeState:
        """Return the state of all ranks as it is now. Every rank calls this."""
        trainer = self._trainer
        stoppers = [each for each in trainer.early_stopping_callbacks if _has_stopped(each)]
        return ResumeState(
            seed=os.environ.get("PL_GLOBAL_SEED"),
            stopped_by=[each.state_key for each in stoppers if trainer.should_stop],
            ranks=_from_all_ranks(trainer, self._own_state()),
        )

    def _own_state(self) -> RankState:
        trainer = self._trainer
        if fit_loop.is_between_epochs(trainer):
            point = Point.END if self.point is Point.END else Point.EPOCH
            return dataclasses.replace(self._rank_state(point), last_step=self._last_step)
        if not self.knows_epochs:
            return self._rank_state(Point.UNKNOWN, is_exact=False)
        if not self.point.is_within_epoch:  # In the hooks of the epoch's start.
            state = self._rank_state(Point.EPOCH, is_exact=False)
            return dataclasses.replace(state, generators=self.before_epoch)
        return self._with_gradients(self._state_within_epoch())

    def _state_within_epoch(self) -> RankState:
        trainer = self._trainer
        progress = loop_points.step_progress(trainer)
        if progress is StepProgress.IN_END_HOOKS:
            # One hook is saving. Others may come after it, and a resumed fit would miss them.
            hooks = overriders(trainer, "on_train_batch_end")
            return self._rank_state(Point.STEP, is_exact=len(hooks) <= 1)
        is_at_point = progress is StepProgress.DONE and not trainer.interrupted
        if self.point is Point.VALIDATION or (is_at_point and not trainer.validating):
            return self._rank_state(self.point)
        if not self._saves_on_exception or self._before_step is None:
            return self._rank_state(self.point, is_exact=False)
        if trainer.global_step != self._step:
            return self._rank_state(self.point, is_exact=False)
        has_begun = progress is StepProgress.IN_STEP
        has_buffers = bool(logged.saved_buffers(trainer.lightning_module))
        if has_begun and (has_buffers or trainer.accumulate_grad_batches > 1):
            return dataclasses.replace(self._before_step, is_exact=False)
        return self._before_step

    def _rank_state(self, point: Point, *, is_exact: bool = True) -> RankState:
        trainer = self._trainer
        ended = []  # The loops whose logged metrics Lightning is about to reset.
        if not point.is_within_epoch:
            ended.append(logged.Loop.TRAINING)
        if point is Point.VALIDATION or not is_exact:
            ended.append(logged.Loop.VALIDATION)
        metrics = logged.metric_states(trainer, ended)
        return RankState(
            point=point,
            is_exact=is_exact and self.can_resume(point),
            generators=generators.capture_for_fit(trainer),
            last_reload=fit_loop.last_reload(trainer),
            has_validated=fit_loop.has_validated(trainer),
            plateau_steps=fit_loop.due_plateau_steps(trainer),
            metrics={name: state for name, state in metrics.items() if is_plain(state)},
            logged=logged.callback_metrics(trainer),
            data=self.data,
            epoch=self._epoch_state() if point.is_within_epoch else None,
        )

    def _epoch_state(self) -> EpochState:
        trainer = self._trainer
        prefetched = list(loop_points.prefetched(trainer))
        # The batch of an unfinished step is drawn again, and so must those after it be.
        is_unfinished = loop_points.step_progress(trainer) in _UNFINISHED
        return EpochState(
            loop=loop_points.loop_state(trainer),
            before_loaders=self._before_loaders,
            before_epoch=self.before_epoch,
            skips_plateau_step=fit_loop.skips_plateau_step(trainer),
            sums=logged.epoch_sums(trainer),
            prefetched=prefetched if is_plain(prefetched) and not is_unfinished else None,
            fetched=loop_points.fetched_by_module(trainer),
        )

    def _with_gradients(self, state: RankState) -> RankState:
        trainer = self._trainer
        if state.epoch is None or trainer.global_step != self._step:
            return state
        is_in_hooks = loop_points.step_progress(trainer) is StepProgress.IN_END_HOOKS
        if self.has_stepped and not is_in_hooks:
            return state
        parameters = trainer.lightning_module.named_parameters()
        gradients = {name: each.grad for name, each in parameters if each.grad is not None}
        if not is_plain(gradients) or is_named(trainer.strategy, "FSDPStrategy"):
            return dataclasses.replace(state, is_exact=False)
        copies = {name: each.to("cpu", copy=True) for name, each in gradients.items()}
        return dataclasses.replace(state, epoch=dataclasses.replace(state.epoch, gradients=copies))


def _from_all_ranks(trainer: Any, own: RankState) -> dict[int, RankState]:
    own = _on_cpu(own)
    # After an exception the other ranks may never arrive, and the checkpoint must still be written.
    if trainer.world_size == 1 or not dist.is_initialized() or trainer.interrupted:
        return {trainer.global_rank: own}
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return dict(enumerate(gathered))


def _on_cpu(state: RankState) -> RankState:
    """Another rank would unpickle a GPU's tensor onto that same GPU."""
    epoch = state.epoch
    if epoch is not None:
        sums, prefetched = move_data_to_device((epoch.sums, epoch.prefetched), "cpu")
        epoch = dataclasses.replace(epoch, sums=sums, prefetched=prefetched)
    metrics, values = move_data_to_device((state.metrics, state.logged), "cpu")
    last_step = state.last_step and _on_cpu(state.last_step)
    return dataclasses.replace(
        state, metrics=metrics, logged=values, epoch=epoch, last_step=last_step
    )


def _saves_on_exception(saver: object) -> bool:
    if hasattr(saver, "save_on_exception"):
        return bool(saver.save_on_exception)
    return is_overridden(saver, "on_exception")


def _has_stopped(stopper: Any) -> bool:
    reason = getattr(stopper, "stopping_reason", None)  # Older versions of Lightning have none.
    is_out_of_patience = stopper.wait_count >= max(stopper.patience, 1)
    return bool(getattr(reason, "value", 0) or stopper.stopped_epoch or is_out_of_patience)
