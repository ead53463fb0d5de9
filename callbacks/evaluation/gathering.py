"""Gather values among ranks of which some may have run out of batches."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Value = TypeVar("_Value")


def from_working_ranks(own: _Value) -> list[_Value]:
    """Return the values of all ranks but those that wait in ``from_finished_ranks``."""
    return [value for has_finished, value in _exchange(False, own) if not has_finished]


def from_finished_ranks(own: _Value) -> list[_Value]:
    """Return every rank's value once all have come here. Meanwhile, let the others gather."""
    while True:
        answers = _exchange(True, own)
        if all(has_finished for has_finished, _ in answers):
            return [value for _, value in answers]


def all_gather(tensor: torch.Tensor) -> torch.Tensor:
    """Stack the ranks' tensors. Those of unequal length are joined, as if one rank had them all."""
    parts = [part.to(tensor.device) for part in from_working_ranks(tensor.detach().cpu().clone())]
    if all(part.shape == tensor.shape for part in parts):
        return torch.stack(parts)
    return torch.cat([part for part in parts if part.numel()]).unsqueeze(0)


def _exchange(has_finished: bool, own: _Value) -> list[tuple[bool, _Value]]:
    answers: list[Any] = [None] * dist.get_world_size()
    # Gloo fills the buffers from its own thread, which may not touch inference tensors.
    with torch.inference_mode(False):
        dist.all_gather_object(answers, (has_finished, own))
    return answers
