"""Bring a fit that Lightning has loaded to where the unbroken one stood.

Within an epoch, that means repeating the epoch's beginning and drawing its batches again.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_qdaq.callbacks.base import overriders
from lightning_qdaq.callbacks.resuming import generators
from lightning_qdaq.callbacks.resuming.state import EpochState, Point, RankState
from lightning_qdaq.private import fit_loop, logged, loop_points

_Undo = Callable[[], object]


class Replay:
    """The steps of one resume, in the order in which the loop calls for them.

    Attributes:
        state: This rank's.
    """

    def __init__(self, trainer: Any, state: RankState) -> None:
        has_steps_left = trainer.max_steps == -1 or trainer.global_step < trainer.max_steps
        if state.last_step is not None and has_steps_left and not trainer.should_stop:
            state = state.last_step
        self.state = state
        self._trainer = trainer
        self._undo: list[_Undo] = []

    def before_data(self) -> None:
        """Before the loaders are made."""
        trainer, epoch = self._trainer, self.state.epoch
        if epoch is not None:
            loop_points.go_to_step(trainer, epoch.loop)
            generators.restore_for_fit(trainer, epoch.before_loaders)
        # There is no sanity check now, and without it a split in `val_dataloader` would move.
        if trainer.num_sanity_val_steps and not trainer.reload_dataloaders_every_n_epochs:
            with isolate_rng():
                fit_loop.set_up_validation_data(trainer)

    def skip_rest_of_epoch(self) -> None:
        """In an epoch of other batches, the saved place means nothing."""
        loop_points.close_epoch(self._trainer)
        self.state = dataclasses.replace(self.state, point=Point.EPOCH, epoch=None, metrics={})

    def restore_metrics(self) -> None:
        logged.restore_metrics(self._trainer, self.state.metrics)
        logged.restore_callback_metrics(self._trainer, self.state.logged)

    def before_epoch(self) -> None:
        """After ``on_train_start``, and before the hooks of the first epoch's start."""
        trainer, state = self._trainer, self.state
        if state.point in (Point.EPOCH, Point.END):
            fit_loop.start_next_epoch_as_usual(trainer)
            fit_loop.set_has_validated(trainer, state.has_validated)
        if state.point is not Point.UNKNOWN:
            fit_loop.set_last_reload(trainer, state.last_reload)
        fit_loop.take_plateau_steps(trainer, state.plateau_steps)
        generators.restore_for_fit(trainer, state.generators)
        if state.epoch is not None:
            self._reopen(state.epoch)

    def catch_up(self, on_batch: Callable[[], None]) -> None:
        """After those hooks, once the epoch has its iterator.

        Raises:
            EOFError: The loaders give fewer batches than the epoch has already had.
        """
        trainer, state, epoch = self._trainer, self.state, self.state.epoch
        assert epoch is not None
        if not all(fit_loop.statefulness(trainer)) and not loop_points.has_had_all_batches(trainer):
            for _ in loop_points.redraw_batches(trainer, epoch.fetched):
                on_batch()
        if epoch.prefetched is not None:  # They were drawn between the model's random numbers.
            loop_points.prefetched(trainer)[:] = epoch.prefetched
        while self._undo:
            self._undo.pop()()
        fit_loop.set_has_validated(trainer, state.has_validated)
        fit_loop.set_skips_plateau_step(trainer, epoch.skips_plateau_step)
        logged.restore_epoch_sums(trainer, epoch.sums)
        self.restore_metrics()
        for name, parameter in trainer.lightning_module.named_parameters():
            if name in epoch.gradients:
                parameter.grad = epoch.gradients[name].to(parameter.device, copy=True)
        loop_points.continue_epoch(trainer)

    def finish_step(self) -> None:
        """Do what was left of the step in which the checkpoint was written."""
        if self.state.point is Point.STEP:
            loop_points.end_step(self._trainer)
        elif self.state.point is Point.VALIDATION:
            loop_points.end_validation(self._trainer)

    def _reopen(self, epoch: EpochState) -> None:
        """The epoch's hooks run again, for what they set outside the checkpoint."""
        trainer = self._trainer
        self._undo = [partial(generators.restore_for_fit, trainer, self.state.generators)]
        if overriders(trainer, "on_train_epoch_start"):
            self._undo += _hold_saved_state(trainer)
        loop_points.reopen_epoch(trainer, keep_iterator=all(fit_loop.statefulness(trainer)))
        generators.restore_for_fit(trainer, epoch.before_epoch)


def _hold_saved_state(trainer: Any) -> list[_Undo]:
    """Return what undoes the hooks' second effect on all that the checkpoint holds."""
    module = trainer.lightning_module
    tensors = {name: each.detach().clone() for name, each in _saved_tensors(module).items()}
    undo: list[_Undo] = [partial(_restore_tensors, module, tensors)]
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            settings = {key: value for key, value in group.items() if key != "params"}
            undo.append(partial(group.update, copy.deepcopy(settings)))
    owners = [each for each in overriders(trainer, "on_train_epoch_start") if each is not module]
    owners += [config.scheduler for config in trainer.lr_scheduler_configs]
    for owner in owners:
        # Lightning's own weight averaging finishes loading its state in that very hook.
        state = None if hasattr(owner, "swa_end") else copy.deepcopy(owner.state_dict())
        if state:
            undo.append(partial(owner.load_state_dict, state))
    return undo


def _restore_tensors(module: torch.nn.Module, saved: dict[str, torch.Tensor]) -> None:
    for name, tensor in _saved_tensors(module).items():
        if name in saved and tensor.shape == saved[name].shape:
            tensor.detach().copy_(saved[name])


def _saved_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(module.named_parameters()), **logged.saved_buffers(module)}
