"""The callback that makes an evaluation on several ranks equal that of one process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import nn
from torchmetrics import Metric

from lightning_qdaq.callbacks.base import Callback, count_samples, is_named
from lightning_qdaq.callbacks.evaluation import gathering
from lightning_qdaq.callbacks.evaluation.dealer import Dealer, Division, is_plain_ddp
from lightning_qdaq.callbacks.evaluation.merging import merge_logged
from lightning_qdaq.private import compatibility, epoch_values, evaluation_loop
from lightning_qdaq.private.interposing import Interposer

_PREFIXES = {"fit": "validation", "validate": "validation", "test": "test", "predict": "predict"}


class ExactEvaluation(Callback):
    """Makes validation, test and prediction under DDP see each sample exactly once.

    The batches of a single process are dealt to the ranks, with no padding. What ``self.log``
    adds up over an epoch then covers all ranks, with or without ``sync_dist``. A loader that
    cannot be divided so, such as one of an ``IterableDataset``, is refused. On one device the
    callback does nothing.

    Example:
        >>> trainer = Trainer(callbacks=[ExactEvaluation()], accelerator="cpu", devices=2)
    """

    is_asked_for = True

    def __init__(self) -> None:
        super().__init__()
        self._hooks = Interposer()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._hooks.undo()
        if trainer.world_size == 1 or not self._acts_in(trainer):
            return
        compatibility.require(trainer, compatibility.Feature.EXACT_EVALUATION)
        stage = getattr(stage, "value", stage)
        loop = evaluation_loop.loop_of(trainer, stage)
        dealer = Dealer(trainer, loop, _PREFIXES[stage], is_asked_for=self.is_asked_for)
        hooks = self._hooks = Interposer()
        evaluation_loop.observe_loaders(loop, dealer, hooks)
        if stage != "predict":
            hooks.around(loop, "run", lambda run: _Evaluation(trainer, loop, dealer).run(run))
        if stage == "fit":
            hooks.around(trainer.fit_loop, "on_advance_end", lambda end: _end_epoch(trainer, end))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._hooks.undo()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._hooks.undo()

    def _acts_in(self, trainer: Trainer) -> bool:
        """Of several, the first acts, and one that was asked for before one that was not."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        peers = [each for each in callbacks if isinstance(each, ExactEvaluation)]
        return self is max(peers, key=lambda peer: peer.is_asked_for)


class TrialEvaluation(ExactEvaluation):
    """What a trial has without asking. It leaves alone a loader that it cannot make exact."""

    is_asked_for = False


class _Evaluation:
    """One run of validation or test, in which ranks meet only at the end of each loader."""

    def __init__(self, trainer: Trainer, loop: Any, dealer: Dealer) -> None:
        self._trainer = trainer
        self._loop = loop
        self._dealer = dealer
        self._metrics = _metrics_of(trainer)
        self._loader = 0
        self._samples = 0

    def run(self, run: Callable[[], Any]) -> Any:
        trainer = self._trainer
        with Interposer() as hooks:
            evaluation_loop.observe_run(self._loop, self, hooks)
            epoch_values.keep_steps_local(trainer, hooks)
            if is_plain_ddp(trainer):
                _take_buffers_from_rank_zero(trainer)
                evaluation_loop.bypass_ddp(trainer.strategy, hooks)
                hooks.around(trainer.strategy, "all_gather", _all_gather)
                for metric in self._metrics:
                    epoch_values.sync_through(gathering.from_working_ranks, metric, hooks)
            return run()

    def before_step(self, batch: Any, loader: int) -> None:
        self._finish_loaders(up_to=loader)
        self._samples += count_samples(batch) or 1

    def after_steps(self) -> None:
        is_sequential = evaluation_loop.mode(self._loop) == "sequential"
        self._finish_loaders(up_to=len(self._dealer.divisions) if is_sequential else 1)
        evaluation_loop.mark_as_run(self._loop)

    def after_epoch_hooks(self) -> None:
        self._forget_results()
        is_divided = Division.UNKNOWN not in self._dealer.divisions
        merge_logged(self._trainer, self._samples, with_steps=False, is_divided=is_divided)

    def _finish_loaders(self, up_to: int) -> None:
        """Every rank finishes every loader, also those of which it has had no batch."""
        while self._loader < up_to:
            self._forget_results()
            evaluation_loop.select_loader(self._loop, self._loader)
            is_divided = self._dealer.divisions[self._loader] is not Division.UNKNOWN
            merge_logged(self._trainer, self._samples, with_steps=True, is_divided=is_divided)
            if self._loader == 0 or self._loop.max_batches[self._loader]:
                evaluation_loop.store_outputs(self._loop)
            self._loader += 1

    def _forget_results(self) -> None:
        for metric in self._metrics:
            epoch_values.forget_result(metric)


def _end_epoch(trainer: Trainer, end: Callable[[], None]) -> None:
    """Merge what training has logged, before each of the hooks that may read it."""
    merge_logged(trainer, 1, with_steps=True)
    with Interposer() as hooks:
        hooks.after(
            trainer.lightning_module,
            "on_train_epoch_end",
            lambda: merge_logged(trainer, 1, with_steps=False),
        )
        end()


def _all_gather(
    original: Callable[..., torch.Tensor],
    tensor: torch.Tensor,
    group: Any = None,
    sync_grads: bool = False,
) -> torch.Tensor:
    if group not in (None, torch.distributed.group.WORLD) or (sync_grads and tensor.requires_grad):
        return original(tensor, group=group, sync_grads=sync_grads)
    return gathering.all_gather(tensor)


def _take_buffers_from_rank_zero(trainer: Trainer) -> None:
    """Each rank has its own statistics of batch norm, and a checkpoint has rank 0's."""
    buffers = evaluation_loop.buffers_of_ddp(trainer.strategy)
    if not buffers and trainer.state.fn == "fit":
        for layer in trainer.lightning_module.modules():
            if is_named(layer, "_BatchNorm"):
                buffers += layer.buffers(recurse=False)
    for buffer in buffers:
        shared = buffer.contiguous()
        torch.distributed.broadcast(shared, src=0)
        buffer.copy_(shared)


def _metrics_of(trainer: Trainer) -> list[Metric]:
    """Return the torchmetrics of the module and of the callbacks."""
    owners: list[nn.Module] = [trainer.lightning_module]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        owners += [each for each in vars(callback).values() if isinstance(each, nn.Module)]
    return [each for each in nn.ModuleList(owners).modules() if isinstance(each, Metric)]
