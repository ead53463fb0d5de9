"""Short texts by which to tell weights, models and data apart. They are cheap, not proofs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from lightning_qdaq.private.fit_loop import train_loaders

_SAMPLE = 1000


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def digest_weights(tensors: Iterable[Any]) -> str:
    """Return a digest of this rank's part of the weights."""
    local = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return digest(
        [
            each.detach().sum(dtype=torch.float32).item()
            for each in local
            if type(each) in (torch.Tensor, torch.nn.Parameter)
            and each.is_floating_point()
            and each.element_size() > 1
            and not each.is_meta
        ]
    )


def sample_batch(batch: object) -> list[object]:
    """Return some of the values in a batch, in their order."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return [value for item in batch[:_SAMPLE] for value in sample_batch(item)]
    if isinstance(batch, int | float | str):
        return [batch]
    if type(batch) is not torch.Tensor or batch.layout != torch.strided:
        return []
    if batch.is_nested or batch.is_meta:
        return []
    values = batch.detach().flatten()
    return list(values[:: len(values) // _SAMPLE + 1].tolist())


def digest_first_step(model: torch.nn.Module, batch_values: list[object]) -> str:
    """Return a digest of all that decides a first step: weights, random state and batch."""
    weights = digest_weights(model.parameters())
    return digest((weights, torch.get_rng_state().tolist(), batch_values))


def digest_model(trainer: Any) -> str:
    """Return a digest of what a fit is asked to do, whatever its weights and the random state."""
    module = trainer.lightning_module
    parameters = [
        (name, each.requires_grad, torch.nn.parameter.is_lazy(each) or each.shape)
        for name, each in module.named_parameters()
    ]
    settings = [_scalars(getattr(owner, "hparams", {})) for owner in (module, trainer.datamodule)]
    limits = (trainer.max_epochs, trainer.max_steps)
    return digest((type(module).__qualname__, parameters, settings, limits))


def digest_data(trainer: Any) -> str:
    """Return a digest of the training data, as far as that shows without loading a sample."""
    parts: list[object] = [trainer.num_training_batches]
    for loader in train_loaders(trainer):
        dataset, sampler = getattr(loader, "dataset", None), getattr(loader, "sampler", None)
        indices = [getattr(owner, "indices", None) for owner in (dataset, sampler)]
        for each in (*indices, dataset, *getattr(dataset, "tensors", ())):
            if isinstance(each, list | tuple | range):
                parts.append([item for item in each[:_SAMPLE] if isinstance(item, int)])
            elif hasattr(each, "tolist") and getattr(each, "shape", None):
                rows = each[:: len(each) // 16 + 1]  # type: ignore[index, arg-type]
                parts.append(rows.reshape(len(rows), -1)[:, :64].tolist() if len(rows) else [])
    return digest(parts)


def _scalars(settings: object) -> list[tuple[str, object]]:
    items = settings.items() if isinstance(settings, Mapping) else ()
    return [(str(name), value) for name, value in items if isinstance(value, int | float | str)]
