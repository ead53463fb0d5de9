"""Choosing GPUs in a single script.

torch is imported only where it is used, since ``set_cuda_device`` is meant to come before it.
"""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

from lightning_qdaq.errors import ArgumentError

if TYPE_CHECKING:
    import torch

_ALL = ["-1"]


def set_cuda_device(cuda_device_id: Iterable[int | str] | int | str) -> None:
    """Set ``CUDA_VISIBLE_DEVICES``. ``[]`` hides every GPU, and ``[-1]``, all, changes nothing.

    It warns if the variable was set already, or if CUDA has started and no longer reads it.

    Example:
        >>> set_cuda_device([0, 1, 2])
        >>> os.environ["CUDA_VISIBLE_DEVICES"]
        '0,1,2'
    """
    ids = _device_ids(cuda_device_id)
    if ids == _ALL:
        return
    mask = ",".join(ids)
    before = os.environ.get("CUDA_VISIBLE_DEVICES")
    if before is not None:
        warnings.warn(
            f"CUDA_VISIBLE_DEVICES was already set to {before!r}, and is now {mask!r}. If a "
            "scheduler set it, these GPUs may be someone else's.",
            stacklevel=2,
        )
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        warnings.warn(
            "set_cuda_device comes too late for this process: CUDA is already initialised. Call "
            "it before anything uses CUDA.",
            stacklevel=2,
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = mask


def make_multi_gpu(
    model: torch.nn.Module, cuda_device_id: Iterable[int | str] | int | str
) -> torch.nn.Module:
    """Return a ``DataParallel`` over as many visible GPUs as the list names; ``[-1]`` is all.

    It takes the list that ``set_cuda_device`` took, after which those GPUs count from 0. With
    fewer than two it returns the model itself. It does not move the model.

    Example:
        >>> import torch
        >>> model = torch.nn.Linear(2, 2)
        >>> make_multi_gpu(model, [0]) is model
        True
    """
    import torch

    ids = _device_ids(cuda_device_id)
    visible = torch.cuda.device_count()
    wanted = visible if ids == _ALL else len(ids)
    if wanted > max(visible, 1):
        warnings.warn(f"{wanted} GPUs were asked for, but {visible} are visible.", stacklevel=2)
    count = min(wanted, visible)
    return model if count < 2 else torch.nn.DataParallel(model, device_ids=list(range(count)))


class DeviceInfo:
    """The device to use. With a warning, it falls back to the CPU or to the last GPU.

    Attributes:
        device: The ``torch.device``.
        is_cuda: Whether that is a GPU.
        cuda_count: How many GPUs are visible.

    Example:
        >>> print(DeviceInfo(use_cuda=False))
        CPU
    """

    device: torch.device
    is_cuda: bool
    cuda_count: int

    def __init__(self, use_cuda: bool = True, cuda_device: int = 0) -> None:
        import torch

        if not isinstance(cuda_device, Integral) or int(cuda_device) < 0:
            raise ArgumentError(
                f"cuda_device must be a GPU's index, from 0, not {cuda_device!r}. For the CPU, "
                "pass use_cuda=False."
            )
        self.cuda_count = torch.cuda.device_count()
        self.is_cuda = bool(use_cuda) and self.cuda_count > 0 and torch.cuda.is_available()
        index = min(int(cuda_device), self.cuda_count - 1)
        self.device = torch.device("cuda", index) if self.is_cuda else torch.device("cpu")
        if use_cuda and not self.is_cuda:
            warnings.warn(
                "CUDA is not available: using the CPU. Pass use_cuda=False if that is meant.",
                stacklevel=2,
            )
        elif self.is_cuda and index != cuda_device:
            warnings.warn(
                f"GPU {cuda_device} does not exist: {self.cuda_count} are visible. Using GPU "
                f"{index}.",
                stacklevel=2,
            )

    def __repr__(self) -> str:
        import torch

        if not self.is_cuda:
            return "CPU"
        return f"GPU:{self.device.index} - {torch.cuda.get_device_name(self.device.index)}"


@dataclass
class DeviceConfigs:
    """Device settings that can be changed; what follows from them is always up to date.

    Example:
        >>> configs = DeviceConfigs()
        >>> configs.use_cuda = False
        >>> configs.trainer_kwargs()
        {'accelerator': 'cpu', 'devices': 1}
    """

    cuda_device: int = 0
    use_cuda: bool = True

    @property
    def device_info(self) -> DeviceInfo:
        """The ``DeviceInfo`` for the present settings."""
        return DeviceInfo(use_cuda=self.use_cuda, cuda_device=self.cuda_device)

    @property
    def device(self) -> torch.device:
        """The ``torch.device`` for the present settings."""
        return self.device_info.device

    def trainer_kwargs(self) -> dict[str, Any]:
        """Return the arguments that put a ``Trainer`` on this device."""
        info = self.device_info
        if info.is_cuda:
            return {"accelerator": "cuda", "devices": [info.device.index]}
        return {"accelerator": "cpu", "devices": 1}


def _device_ids(given: object) -> list[str]:
    if isinstance(given, str):
        given = given.split(",") if given.strip() else []
    ids = [str(each).strip() for each in (given if isinstance(given, Iterable) else [given])]
    is_valid = all(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w/-]+", each) for each in ids)
    if ids != _ALL and not (is_valid and len(set(ids)) == len(ids)):
        raise ArgumentError(
            f"cuda_device_id must list distinct GPU indices or UUIDs, such as [0, 1], or be [-1] "
            f"for all; got {given!r}."
        )
    return ids
