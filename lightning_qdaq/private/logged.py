"""The metrics that a fit is adding up, which Lightning leaves out of its checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric


class Loop(Enum):
    TRAINING = auto()
    VALIDATION = auto()


def metric_states(trainer: Any, ended: Iterable[Loop] = ()) -> dict[str, Any]:
    """Return copies of the states of the module's torchmetrics.

    That of a metric which an ``ended`` loop has logged is ``None``: Lightning resets it next.
    """
    logged = {id(item.value) for loop in ended for item in _results(trainer, loop).values()}
    states: dict[str, Any] = {}
    for name, metric in trainer.lightning_module.named_modules():
        if isinstance(metric, Metric):
            states[name] = None if id(metric) in logged else (_state(metric), metric._update_count)
    return states


def _state(metric: Metric) -> dict[str, Any]:
    if type(metric)._save_to_state_dict is Metric._save_to_state_dict:
        # Updates add to a tensor in place, but only append to a list.
        values = {name: getattr(metric, name) for name in metric._defaults}
        return {
            name: value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)
            for name, value in values.items()
        }
    twin = copy.copy(metric)  # It saves itself, as MeanAccumulator does.
    vars(twin).update(_persistent=dict(metric._persistent), _modules={}, _reduced=None)
    twin.persistent(True)
    return dict(twin.state_dict())


def restore_metrics(trainer: Any, states: dict[str, Any]) -> None:
    for name, metric in trainer.lightning_module.named_modules():
        if isinstance(metric, Metric) and name in states:
            metric.reset()
            if states[name] is not None:
                state, count = states[name]
                state = apply_to_collection(
                    state, torch.Tensor, torch.Tensor.to, metric.device, copy=True
                )
                metric.load_state_dict(state, strict=False)
                metric._update_count = count


def callback_metrics(trainer: Any) -> dict[str, torch.Tensor]:
    """Return the Trainer's. After an exception none is computed, which might wait for a rank."""
    metrics = trainer._logger_connector._callback_metrics
    if not trainer.interrupted:
        metrics = trainer.callback_metrics
    return {name: each.detach() for name, each in metrics.items() if type(each) is torch.Tensor}


def restore_callback_metrics(trainer: Any, saved: dict[str, torch.Tensor]) -> None:
    """Schedulers, savers and the code after ``fit`` may read what is not logged again."""
    metrics = trainer.callback_metrics
    for name, tensor in saved.items():
        metrics[name] = tensor.to(trainer.strategy.root_device)


def epoch_sums(trainer: Any) -> list[dict[str, Any]]:
    """Return what ``self.log(..., on_epoch=True)`` has gathered in this training epoch."""
    sums = []
    for item in _results(trainer).values():
        meta = item.meta
        if meta.on_epoch and not item.has_reset:
            names = "name prog_bar logger on_step on_epoch enable_graph add_dataloader_idx"
            arguments = {name: getattr(meta, name) for name in names.split()} | {
                "metric_attribute": meta.metric_attribute,
                "reduce_fx": meta.reduce_fx.__name__,
                "sync_dist": meta.sync.should,
                "rank_zero_only": meta.sync.rank_zero_only,
            }
            state = {name: getattr(item, name) for name in item._defaults}
            sums.append({"hook": meta.fx, "arguments": arguments, "state": state})
    return sums


def restore_epoch_sums(trainer: Any, sums: list[dict[str, Any]]) -> None:
    module = trainer.lightning_module
    trainer._logger_connector._first_loop_iter = False  # As after any step but the first.
    hook = module._current_fx_name
    for each in sums:
        arguments, module._current_fx_name = each["arguments"], each["hook"]
        value = 0.0 if each["state"] else module.get_submodule(arguments["metric_attribute"])
        module.log(value=value, batch_size=1, **arguments)
        item = _results(trainer)[f"{each['hook']}.{arguments['name']}"]
        item._forward_cache = None
        for name, tensor in each["state"].items():
            setattr(item, name, tensor.to(module.device))
    module._current_fx_name = hook


def _results(trainer: Any, loop: Loop = Loop.TRAINING) -> Any:
    epoch = trainer.fit_loop.epoch_loop
    return epoch._results if loop is Loop.TRAINING else epoch.val_loop._results


def saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that a checkpoint holds."""
    saved = {}
    for path, buffer in module.named_buffers():
        owner, _, name = path.rpartition(".")
        if name not in module.get_submodule(owner)._non_persistent_buffers_set:
            saved[path] = buffer
    return saved
