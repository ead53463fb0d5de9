"""The states of random generators, as plain data that loads with ``weights_only=True``."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lightning_qdaq.private.fit_loop import train_loaders

State = dict[str, Any]


def capture_for_fit(trainer: Any) -> State:
    """Return the state of all generators that a Trainer's training draws from."""
    return capture(trainer.strategy.root_device, train_loaders(trainer))


def restore_for_fit(trainer: Any, state: State | None) -> None:
    """Undo ``capture_for_fit``. With no state, the generators go on as they are."""
    if state is not None:
        restore(state, trainer.strategy.root_device, train_loaders(trainer))


def capture(device: torch.device, loaders: Sequence[object]) -> State:
    """Return the state of the global generators, of ``device``'s, and of the loaders' own."""
    state = {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
        "loaders": {name: g.get_state() for name, g in _generators_of(loaders).items()},
    }
    if device.type == "cuda" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state(device)
    elif device.type == "mps":
        state["mps"] = torch.mps.get_rng_state()
    return state


def restore(state: Mapping[str, Any], device: torch.device, loaders: Sequence[object]) -> None:
    """Undo ``capture``. The state of a device or loader that is no longer in use is left out."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    for name, generator in _generators_of(loaders).items():
        if name in state["loaders"]:
            generator.set_state(state["loaders"][name].cpu())
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].cpu(), device)
    elif device.type == "mps" and "mps" in state:
        torch.mps.set_rng_state(state["mps"].cpu())


def _without_arrays(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _generators_of(loaders: Sequence[object]) -> dict[str, torch.Generator]:
    found = {}
    for index, loader in enumerate(loaders):
        batch_sampler = getattr(loader, "batch_sampler", None)
        owners = {
            "loader": loader,
            "sampler": getattr(loader, "sampler", None),
            "batch_sampler": batch_sampler,
            "batch_sampler.sampler": getattr(batch_sampler, "sampler", None),
        }
        for name, owner in owners.items():
            generator = getattr(owner, "generator", None)
            if isinstance(generator, torch.Generator):
                found[f"{index}.{name}"] = generator
    return found
