"""The points between the parts of Lightning's fit loop, and going on from one within an epoch.

No public hook runs there: each is followed by other callbacks' hooks, or by the loop's own
bookkeeping, so a checkpoint from a hook holds half a step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any, Protocol

from lightning_qdaq.private import fit_loop
from lightning_qdaq.private.interposing import Interposer


class Observer(Protocol):
    def around_sanity_check(self, check: Callable[[], None]) -> None:
        """After the checkpoint is restored."""

    def around_run(self, run: Callable[[], None]) -> None:
        """After the sanity check."""

    def around_data(self, set_up: Callable[[], None]) -> None:
        """Once before ``on_train_start``, and then first thing in each epoch."""

    def after_train_start(self) -> None: ...

    def around_batches(self, prepare: Callable[[], None]) -> None:
        """After the epoch's hooks. ``prepare`` makes the iterator of any epoch but the first."""

    def after_step(self) -> None: ...

    def before_validation_end(self) -> None:
        """A validation has its results, and the ``on_validation_end`` hooks come next."""

    def after_step_end(self) -> None:
        """After the step's validation, if it has one."""

    def after_epoch(self) -> None:
        """After the last ``on_train_epoch_end``, a saver's, and in the state that it saw."""

    def after_train_end(self) -> None: ...


class StepProgress(Enum):
    """How far the loop has come with its latest batch."""

    FETCHED = auto()
    IN_STEP = auto()
    IN_END_HOOKS = auto()
    DONE = auto()


def observe(trainer: Any, observer: Observer, interposer: Interposer) -> None:
    def end_epoch(proceed: Callable[[], None]) -> None:
        if trainer.training:
            observer.after_epoch()
        elif trainer.validating:
            observer.before_validation_end()
        proceed()

    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    interposer.around(trainer, "_run_sanity_check", observer.around_sanity_check)
    interposer.around(fit, "run", observer.around_run)
    interposer.around(fit, "setup_data", observer.around_data)
    interposer.after(fit, "on_run_start", observer.after_train_start)
    interposer.around(
        epoch, "on_run_start", lambda start, data: observer.around_batches(lambda: start(data))
    )
    interposer.after(epoch, "advance", observer.after_step)
    interposer.after(epoch, "on_advance_end", observer.after_step_end)
    interposer.around(trainer._logger_connector, "on_epoch_end", end_epoch)
    interposer.after(fit, "on_run_end", observer.after_train_end)


def data_identity(trainer: Any) -> object:
    """Return another object each time that the training loaders are set up."""
    return trainer.fit_loop._combined_loader


def is_epoch_ending(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.done)


def has_had_all_batches(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._num_ready_batches_reached())


def is_cut_short(trainer: Any) -> bool:
    """Whether the epoch ends here, by ``max_steps`` or ``should_stop``, with batches left."""
    return is_epoch_ending(trainer) and not has_had_all_batches(trainer)


def step_progress(trainer: Any) -> StepProgress:
    batches = trainer.fit_loop.epoch_loop.batch_progress.current
    if batches.completed == batches.ready:
        return StepProgress.DONE
    if batches.processed == batches.ready:
        return StepProgress.IN_END_HOOKS
    return StepProgress.IN_STEP if batches.started == batches.ready else StepProgress.FETCHED


def fetched_by_module(trainer: Any) -> int | None:
    """Return how many batches ``training_step`` has drawn, if it takes ``dataloader_iter``."""
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher.fetched if type(fetcher).__name__ == "_DataLoaderIterDataFetcher" else None


def prefetched(trainer: Any) -> list[Any]:
    """Return the list of batches that were drawn ahead, from a loader with no length."""
    return getattr(trainer.fit_loop._data_fetcher, "batches", [])


def loop_state(trainer: Any) -> dict[str, Any]:
    """Return the loop's counters, and its loaders' states if all of them have one."""
    state: dict[str, Any] = trainer.fit_loop.state_dict()
    if not all(fit_loop.statefulness(trainer)):  # All batches are then drawn again.
        state["state_dict"].pop("combined_loader", None)
    return state


def go_to_step(trainer: Any, state: dict[str, Any] | None) -> None:
    """Load the loop's counters and loader states, and leave no batch half counted."""
    fit = trainer.fit_loop
    if state is not None:
        fit.load_state_dict(state)
    progress = fit.epoch_loop.batch_progress
    if progress.current.processed < progress.current.ready:
        progress.is_last_batch = False
    for batches in (progress.current, progress.total):
        batches.ready = batches.started = batches.completed = batches.processed


def close_epoch(trainer: Any) -> None:
    """Count the epoch that the loop was loaded in as done."""
    trainer.fit_loop.epoch_progress.increment_processed()


def reopen_epoch(trainer: Any, *, keep_iterator: bool) -> None:
    """Have a loop that was loaded within an epoch call the epoch's hooks, and keep its place."""
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    fit._load_combined_loader_states()  # After a finder, the loaders were there before the states.
    for epochs in (fit.epoch_progress.total, fit.epoch_progress.current):
        epochs.ready = epochs.started = epochs.processed
    for loop in (fit, epoch, epoch.val_loop):
        loop.on_iteration_done()
    epoch._restarting = keep_iterator

    def reset() -> None:
        del epoch.reset

    epoch.reset = reset


def redraw_batches(trainer: Any, fetched_by_module: int | None) -> Iterator[None]:
    """Draw and drop the batches that the epoch has had. Raises ``EOFError`` if there are fewer."""
    fetcher = trainer.fit_loop._data_fetcher
    done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
    fetcher.fetched -= done
    batches = fetcher
    if fetched_by_module is not None:
        batches, done = fetcher.iterator_wrapper, fetched_by_module
    for _ in range(done):
        if next(batches, None) is None:
            raise EOFError
        yield


def continue_epoch(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.on_iteration_done()


def end_step(trainer: Any) -> None:
    """Do what follows a step: above all its validation, if that is due."""
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


def end_validation(trainer: Any) -> None:
    """Do what follows the callbacks' ``on_validation_end``."""
    epoch, module = trainer.fit_loop.epoch_loop, trainer.lightning_module
    trainer.validating = True
    module.on_validation_end()
    if not type(module).on_validation_model_train.__module__.endswith("core.hooks"):
        module.on_validation_model_train()
    trainer.training = True
    epoch.update_lr_schedulers("step", update_plateau_schedulers=True)
    if not epoch._should_accumulate():
        epoch._batches_that_stepped += 1


def run_to_end(trainer: Any, *, without_epoch: Callable[[], None] | None) -> None:
    """Run what is left of a fit that has no step to take.

    Args:
        without_epoch: Is called in the place of the last epoch, if that has already ended.
    """
    loop = trainer.fit_loop
    loop.reset()
    loop.on_run_start()
    if without_epoch is None:
        loop.on_advance_start()
        loop.advance()
        loop.on_advance_end()
    else:
        without_epoch()
    fit_loop.start_next_epoch_as_usual(trainer)
    loop.on_run_end()


def restore_after_finders(
    trainer: Any, finder: object, interposer: Interposer, applies: Callable[[Any], bool]
) -> None:
    """Put off loading a checkpoint to which ``applies`` until ``finder`` has searched.

    A finder ends by loading a checkpoint of its own, which makes Lightning drop the first one.
    """

    def restore(original: Callable[..., None], path: Any = None, *args: Any) -> None:
        if applies(path) and not trainer.strategy.restore_checkpoint_after_setup:
            interposer.after(finder, "on_fit_start", lambda: original(path, *args))
        else:
            original(path, *args)

    interposer.around(trainer._checkpoint_connector, "_restore_modules_and_callbacks", restore)


_SAVER_FIELDS = ("_last_global_step_saved", "_defer_save_until_validation")


def saver_progress(saver: object) -> dict[str, Any]:
    """Return what decides when a ``ModelCheckpoint`` saves next, and is not in its state."""
    return {name: getattr(saver, name) for name in _SAVER_FIELDS if hasattr(saver, name)}
