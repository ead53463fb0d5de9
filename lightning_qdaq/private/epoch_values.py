"""What ``self.log`` and torchmetrics add up over an epoch, read and set from outside."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from lightning_qdaq.private.interposing import Interposer

# Before the hook's name, for a value that only other ranks have logged.
_ELSEWHERE = "elsewhere:"
_OPTIONS = ("name", "prog_bar", "logger", "on_step", "on_epoch", "add_dataloader_idx")


@dataclass(frozen=True)
class EpochValue:
    """One rank's part of something that is logged with ``on_epoch=True``.

    Attributes:
        reduction: ``"mean"``, ``"sum"``, ``"min"`` or ``"max"``.
        value: The rank's own result. ``None`` for a torchmetrics metric.
        samples: How many samples a mean covers, by Lightning's count.
        metric: Where the module keeps the torchmetrics metric.
        options: The arguments with which another rank logs it.
    """

    key: str
    hook: str
    reduction: str
    is_synced: bool
    value: float | None
    samples: float
    metric: str | None
    options: dict[str, Any]

    @property
    def is_per_batch(self) -> bool:
        return is_batch_hook(self.hook)


def is_batch_hook(name: str) -> bool:
    return "batch" in name or not name.endswith(("_start", "_end"))


def read(trainer: Any) -> list[EpochValue]:
    """Return what this rank has logged in the running loop, for the current loader."""
    found = []
    for key, item in trainer._results.valid_items():
        meta = item.meta
        if not meta.on_epoch or key.startswith(_ELSEWHERE):
            continue
        value = float(item.value) if item.is_tensor else None
        samples = float(getattr(item, "cumulated_batch_size", 1))
        if value is not None and samples:
            value /= samples
        found.append(
            EpochValue(
                key=key,
                hook=meta.fx.partition(".")[0],
                reduction=meta.reduce_fx.__name__,
                is_synced=meta.sync.should,
                value=value,
                samples=samples,
                metric=meta.metric_attribute,
                options={name: getattr(meta, name) for name in _OPTIONS},
            )
        )
    return found


def settle(trainer: Any, logged: EpochValue, value: float | None) -> None:
    """Make ``value`` the epoch's result. A metric is computed instead, which all ranks must do."""
    results, module = trainer._results, trainer.lightning_module
    item = results.get(logged.key)
    if item is None or item.has_reset:
        blank = torch.zeros((), device=module.device)
        if value is None:
            blank = module.get_submodule(logged.metric)
        results.log(_ELSEWHERE + logged.hook, value=blank, batch_size=1, **logged.options)
        item = results[_ELSEWHERE + logged.key]
        item._forward_cache = None
    item._computed = item.value.compute() if value is None else item.value.new_tensor(value)


def keep_steps_local(trainer: Any, interposer: Interposer) -> None:
    """Keep ``sync_dist=True`` from waiting for the other ranks in each step of the running loop."""

    def log(original: Callable[..., None], hook: str, *args: Any, **options: Any) -> None:
        if is_batch_hook(hook):
            options["sync_dist_fn"] = _unchanged
        original(hook, *args, **options)

    interposer.around(trainer._results, "log", log)


def _unchanged(value: Any, **options: Any) -> Any:
    return value


def forget_result(metric: Metric) -> None:
    """A rank that has not updated a metric would return its last result, and not join the rest."""
    metric._computed = None


def sync_through(
    gather: Callable[[Any], list[Any]], metric: Metric, interposer: Interposer
) -> None:
    """Have ``metric`` join its ranks' states by ``gather``.

    Its own way needs as many tensors on each rank, and fails with a rank that has seen nothing.
    """

    def sync(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        own = {name: getattr(metric, name) for name in metric._reductions}
        is_blank = all(_is_default(own[name], metric._defaults[name]) for name in own)
        gathered = gather(None if is_blank else move_data_to_device(own, "cpu"))
        states = [move_data_to_device(each, metric.device) for each in gathered if each]
        if not states:
            return
        for name, reduction in metric._reductions.items():
            setattr(metric, name, _join([state[name] for state in states], reduction))

    if metric.dist_sync_fn is None and metric.process_group is None:
        interposer.around(metric, "_sync_dist", sync)


def _is_default(state: Any, default: Any) -> bool:
    if isinstance(state, torch.Tensor) and isinstance(default, torch.Tensor):
        return state.shape == default.shape and bool((state.cpu() == default.cpu()).all())
    return isinstance(state, list) and not state


def _join(parts: list[Any], reduction: Any) -> Any:
    if isinstance(parts[0], list):
        joined: Any = [item for part in parts for item in part]
        if not joined:
            return joined
    elif reduction is dim_zero_cat:
        joined = parts
    else:
        joined = torch.stack(parts)
    return joined if reduction is None else reduction(joined)
