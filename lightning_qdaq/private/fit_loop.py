"""What seeding and resuming need from Lightning's fit loop, for which it has no public hooks."""

from __future__ import annotations

import os
from collections.abc import Mapping

from lightning import Trainer


def train_loaders(trainer: Trainer) -> list[object]:
    """Return the training loaders as a flat list, however the user has nested them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def validation_loaders(trainer: Trainer) -> list[object]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def statefulness(trainer: Trainer) -> list[bool]:
    """Return for each training loader whether Lightning keeps its state in checkpoints."""
    loaders = train_loaders(trainer)
    return [hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in loaders]


def set_up_validation_data(trainer: Trainer) -> None:
    """Make the validation loaders, as the sanity check does."""
    if trainer.enable_validation:
        stage, trainer.sanity_checking = trainer.state.stage, True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.state.stage = stage


def has_had_all_epochs(trainer: Trainer) -> bool:
    done = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
    return trainer.max_epochs not in (None, -1) and done >= trainer.max_epochs


def has_trained(trainer: Trainer) -> bool:
    return trainer.fit_loop.total_batch_idx >= 0


def is_between_epochs(trainer: Trainer) -> bool:
    """Whether an epoch has had its last batch and validation, and the next has not begun."""
    epochs = trainer.fit_loop.epoch_progress.current
    return bool(epochs.ready == epochs.processed)  # type: ignore[attr-defined]


def is_finders(checkpoint_path: object) -> bool:
    """Whether it is where the Tuner or a finder keeps the model while it searches."""
    return os.path.basename(str(checkpoint_path)).startswith((".lr_find_", ".scale_batch_size_"))


def start_next_epoch_as_usual(trainer: Trainer) -> None:
    """Make a loop that was loaded between two epochs go on as if it had never stopped.

    Lightning would keep the iterator that it made before ``set_epoch`` and before the random state
    was back, and with ``max_steps`` it would enter the finished epoch again.
    """
    loop = trainer.fit_loop
    for epochs in (loop.epoch_progress.total, loop.epoch_progress.current):
        epochs.ready = epochs.started = epochs.completed = epochs.processed  # type: ignore[attr-defined]
    loop.epoch_loop.restarting = False
    loop.epoch_loop.val_loop.on_iteration_done()
    loop.epoch_loop.on_iteration_done()
    loop.on_iteration_done()


def last_reload(trainer: Trainer) -> float:
    """Return the epoch from which ``reload_dataloaders_every_n_epochs`` counts."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_last_reload(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def has_validated(trainer: Trainer) -> bool:
    """Savers and a finder within the fit go by this, and Lightning's checkpoints lack it."""
    return trainer.fit_loop.epoch_loop.val_loop._has_run


def set_has_validated(trainer: Trainer, has_run: bool) -> None:
    trainer.fit_loop.epoch_loop.val_loop._has_run = has_run


def skips_plateau_step(trainer: Trainer) -> bool:
    """Whether this epoch ends without one, as after a finder in a fit with ``max_steps``."""
    return trainer.fit_loop._restarting


def set_skips_plateau_step(trainer: Trainer, skips: bool) -> None:
    trainer.fit_loop._restarting = skips


def due_plateau_steps(trainer: Trainer) -> dict[int, float]:
    """Return the metric for each plateau scheduler, by index, that this epoch has yet to step.

    Lightning steps them after it writes the epoch's checkpoint, and never makes up for it.
    """
    epochs = trainer.fit_loop.epoch_progress.total
    is_ending = (
        is_between_epochs(trainer) and trainer.fit_loop.epoch_loop._num_ready_batches_reached()
    )
    is_automatic = trainer.lightning_module.automatic_optimization
    is_open = epochs.completed < epochs.ready
    if not (is_ending and is_automatic and is_open) or skips_plateau_step(trainer):
        return {}
    return {
        index: float(trainer.callback_metrics[config.monitor])
        for index, config in enumerate(trainer.lr_scheduler_configs)
        if config.reduce_on_plateau
        and config.interval == "epoch"
        and (trainer.current_epoch + 1) % config.frequency == 0
        and config.monitor in trainer.callback_metrics
    }


def take_plateau_steps(trainer: Trainer, metrics: Mapping[int, float]) -> None:
    for index, config in enumerate(trainer.lr_scheduler_configs):
        if config.reduce_on_plateau and index in metrics:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, metrics[index])
