"""The points in Lightning's loops of validation, test and prediction, and their loaders."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Protocol

from lightning.fabric.utilities.data import _set_sampler_epoch

from lightning_qdaq.private.interposing import Interposer


class LoaderObserver(Protocol):
    def around_loader(self, prepare: Callable[[Any, bool], Any], loader: Any) -> Any:
        """``prepare(loader, divide)`` is what Lightning does to it, with or without a sampler."""

    def after_loaders(self) -> None:
        """All loaders are prepared, and their batches counted."""

    def before_batches(self) -> None:
        """In each run, before the loaders are iterated over."""


class RunObserver(Protocol):
    def before_step(self, batch: Any, loader: int) -> None: ...

    def after_steps(self) -> None:
        """Before the hooks of the epoch's end."""

    def after_epoch_hooks(self) -> None:
        """Before Lightning collects what those hooks have logged."""


def loop_of(trainer: Any, stage: str) -> Any:
    """Return the loop that evaluates in this call of the Trainer."""
    if stage == "fit":
        return trainer.fit_loop.epoch_loop.val_loop
    return getattr(trainer, f"{stage}_loop")


def observe_loaders(loop: Any, observer: LoaderObserver, interposer: Interposer) -> None:
    connector = loop.trainer._accelerator_connector

    def prepare(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
        def proceed(loader: Any, divide: bool) -> Any:
            setting = connector.use_distributed_sampler
            connector.use_distributed_sampler = setting and divide
            try:
                return original(loader, *args, **kwargs)
            finally:
                connector.use_distributed_sampler = setting

        return observer.around_loader(proceed, loader)

    def set_up(original: Callable[[], None]) -> None:
        with Interposer() as meanwhile:
            meanwhile.around(loop.trainer._data_connector, "_prepare_dataloader", prepare)
            original()
        observer.after_loaders()

    interposer.around(loop, "setup_data", set_up)
    interposer.before(loop, "reset", observer.before_batches)


def observe_run(loop: Any, observer: RunObserver, interposer: Interposer) -> None:
    """Observe one run. The observer calls ``store_outputs`` in Lightning's place."""

    def step(
        original: Callable[..., None], batch: Any, index: int, loader: int, *rest: Any
    ) -> None:
        observer.before_step(batch, loader)
        original(batch, index, loader, *rest)

    interposer.around(loop, "_evaluation_step", step)
    interposer.around(loop, "_store_dataloader_outputs", lambda original: None)
    interposer.before(loop, "on_run_end", observer.after_steps)
    interposer.before(loop.trainer._logger_connector, "on_epoch_end", observer.after_epoch_hooks)


def loaders(loop: Any) -> list[Any]:
    combined = loop._combined_loader
    return [] if combined is None else list(combined.flattened)


def set_loaders(loop: Any, replacements: list[Any]) -> None:
    loop._combined_loader.flattened = replacements


def mode(loop: Any) -> str:
    """Return how its ``CombinedLoader`` combines the loaders."""
    return str(loop._combined_loader._mode)


def batch_limits(loop: Any) -> list[float]:
    """Return the loop's own list of the most batches that it takes from each loader."""
    limits: list[float] = getattr(loop, "_max_batches", loop.max_batches)
    return limits


def takes_iterator(step: Callable[..., Any]) -> bool:
    return "dataloader_iter" in inspect.signature(step).parameters


def divides_loaders(trainer: Any) -> bool:
    """Return the Trainer's ``use_distributed_sampler``."""
    return bool(trainer._accelerator_connector.use_distributed_sampler)


def set_epoch(trainer: Any, loader: Any) -> None:
    _set_sampler_epoch(loader, trainer.fit_loop.epoch_progress.current.processed)


def select_loader(loop: Any, index: int) -> None:
    """Make the values that were logged for this loader the current ones."""
    is_one_of_several = loop._is_sequential and loop.num_dataloaders > 1
    loop._results.dataloader_idx = index if is_one_of_several else None


def store_outputs(loop: Any) -> None:
    """Add the current loader's values to those that the run returns."""
    type(loop)._store_dataloader_outputs(loop)


def mark_as_run(loop: Any) -> None:
    """Lightning does so after a step, and a rank may have had none."""
    if not loop.trainer.sanity_checking:
        loop._has_run = True


def bypass_ddp(strategy: Any, interposer: Interposer) -> None:
    """Call steps on the module itself, since its DDP wrapper may talk to the other ranks."""

    def call(original: Any, wrapper: Any, module: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        return getattr(module, name)(*args, **kwargs)

    interposer.around(strategy, "_forward_redirection", call)


def buffers_of_ddp(strategy: Any) -> list[Any]:
    """Return the buffers that DDP would take from rank 0 before a step."""
    if not getattr(strategy.model, "broadcast_buffers", False):
        return []
    ignored = strategy.model.parameters_to_ignore
    return [each for name, each in strategy.model.module.named_buffers() if name not in ignored]
