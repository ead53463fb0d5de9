"""What the callbacks share, so as to be at home under both of Lightning's import names."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import lightning.pytorch
import numpy as np
from torch import Tensor

from lightning_qdaq.helpers.import_names import also_derive

# Lightning's own hooks in these modules leave the training as it is.
_IDLE = ("core.hooks", "callbacks.callback", "model_checkpoint", "progress", "timer", "monitor")


class Callback(lightning.pytorch.Callback):
    """A ``lightning`` callback that is a ``pytorch_lightning`` one too, once that is imported."""


also_derive(Callback, "pytorch_lightning.callbacks.callback.Callback")


def is_named(instance: object, *class_names: str) -> bool:
    """Like ``isinstance``, but by name: each of Lightning's import names has its own classes."""
    return any(base.__name__ in class_names for base in type(instance).__mro__)


def is_overridden(owner: object, hook: str) -> bool:
    """Whether that hook of a module or a callback may change the training."""
    method = getattr(owner, hook)
    if method is None:
        return False
    home = getattr(inspect.unwrap(method), "__module__", None) or ""
    if home.startswith(("lightning.", "pytorch_lightning.")):
        return not any(name in home for name in _IDLE)
    return not home.startswith("lightning_qdaq.")


def overriders(trainer: Any, hook: str) -> list[Any]:
    """Return the callbacks and the module, as far as their ``hook`` may change the training."""
    owners = [*trainer.callbacks, trainer.lightning_module]
    return [owner for owner in owners if is_overridden(owner, hook)]


def count_samples(batch: Any) -> int:
    """Return the length of a batch's first tensor, array or list of strings, or else 0."""
    if isinstance(batch, (Tensor, np.ndarray)):
        return int(batch.shape[0]) if batch.ndim else 0
    if isinstance(batch, (list, tuple)):
        parts = batch
    elif isinstance(batch, Mapping):
        parts = list(batch.values())
    elif dataclasses.is_dataclass(batch):
        parts = [getattr(batch, part.name, None) for part in dataclasses.fields(batch)]
    else:
        return 0
    for part in parts:
        samples = count_samples(part)
        if samples:
            return samples
    return len(parts) if parts is batch and all(isinstance(part, str) for part in parts) else 0
