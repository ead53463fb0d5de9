"""How a GPU is used now, and whether that leaves it free for a trial."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil

from lightning_qdaq.devices.discovery import Gpu
from lightning_qdaq.devices.nvml import (
    Question,
    connect,
    handle_of,
    if_told,
    name_of,
    optional_answer,
)
from lightning_qdaq.errors import DeviceError

# A GPU that takes longer to answer counts as silent, until it does answer.
SILENT_SECONDS = 2.0
# Seen from a container or from WSL, a desktop is only memory that no listed process owns. So is
# somebody's job, but that is larger, or keeps the GPU at work.
_DESKTOP_SHARE = 1 / 3
_AT_WORK_PERCENT = 50
_CONTEXT_BYTES = 2**30  # The most that CUDA holds beside what PyTorch counts.
_NUMA_MODELS = re.compile(r"\bG[HB][23]00\b")  # For a driver or pynvml that cannot be asked.

_open_questions: dict[str, Question[Memory | None]] = {}


@dataclass(frozen=True)
class Memory:
    """A GPU's memory, in bytes.

    Attributes:
        processes: That of each computing process; ``None`` if the driver lists none at all. In a
            container some may be missing, and the pids may be the host's.
        graphics: That of processes which only draw.
        is_exclusive: Whether its compute mode admits one process at a time.
    """

    total: int
    free: int
    processes: dict[int, int] | None
    graphics: int = 0
    is_at_work: bool = False
    is_exclusive: bool = False


def ask_memory(gpu: Gpu) -> Question[Memory | None]:
    """Begin ``read_memory``. A GPU that still owes an answer is not asked again."""
    question = _open_questions.get(gpu.uuid)
    if question is None or not question.is_open:
        question = Question(partial(read_memory, gpu.uuid, f"GPU {gpu.index}"))
        _open_questions[gpu.uuid] = question
    return question


def memory_of(gpu: Gpu) -> Memory | None:
    """Return how the GPU is used, and raise ``DeviceError`` rather than hang."""
    if gpu.fault:
        raise DeviceError(f"{gpu.fault}.")
    question = ask_memory(gpu)
    if not question.wait(SILENT_SECONDS):
        raise DeviceError(f"{silence_of(gpu)}.")
    return question.answer()


def silence_of(gpu: Gpu) -> str:
    return f"GPU {gpu.index} does not answer: the driver is silent about it"


def read_memory(name: str, called: str = "The GPU") -> Memory | None:
    """Return how a GPU is used, or ``None`` where the driver does not tell (MIG, unified memory).

    It can hang for ever, so call it only in a ``Question``.
    """
    nvml = connect()
    if nvml is None:
        return None
    try:
        handle = handle_of(nvml, name)
        mode = if_told(nvml, "nvmlDeviceGetComputeMode", handle)
        if mode == nvml.NVML_COMPUTEMODE_PROHIBITED:
            raise DeviceError(f"{called} may not be used: its compute mode is PROHIBITED.")
        memory = if_told(nvml, "nvmlDeviceGetMemoryInfo", handle)
        if memory is None:
            return None
        computing = _by_pid(if_told(nvml, "nvmlDeviceGetComputeRunningProcesses", handle))
    except nvml.NVMLError as error:
        hidden = nvml.NVMLError_NotSupported | nvml.NVMLError_NoPermission | nvml.NVMLError_NotFound
        if is_mig(name) and isinstance(error, hidden):
            return None
        raise DeviceError(f"{called} does not answer: {str(error).removesuffix('.')}.") from error

    drawing = _by_pid(optional_answer(nvml, "nvmlDeviceGetGraphicsRunningProcesses", handle)) or {}
    graphics = sum(held for pid, held in drawing.items() if pid not in (computing or {}))
    rates = optional_answer(nvml, "nvmlDeviceGetUtilizationRates", handle)
    is_at_work = rates is not None and rates.gpu >= _AT_WORK_PERCENT
    listed = sum((computing or {}).values())
    has_hidden_user = is_at_work and not listed
    free = memory.free
    if _is_numa_node(nvml, handle) and not has_hidden_user:
        free = max(free, memory.total - listed - graphics)
    is_exclusive = mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    return Memory(memory.total, free, computing, graphics, is_at_work, is_exclusive)


def _is_numa_node(nvml: Any, handle: Any) -> bool:
    """Whether the operating system manages the GPU's memory, as on a GH200.

    Pages then count as used after their process has ended, until another needs them.
    """
    if optional_answer(nvml, "nvmlDeviceGetNumaNodeId", handle) is not None:
        return True
    return bool(_NUMA_MODELS.search(name_of(nvml, handle)))


def is_mig(name: str) -> bool:
    return name.startswith("MIG-")


def occupant(gpu: Gpu, now: Memory, min_free_fraction: float, *, for_trials: bool) -> str | None:
    """Say who keeps a GPU from use though nobody has locked it, if anyone does."""
    others = dict(now.processes or {})
    if now.is_exclusive:
        rivals = [pid for pid in others if (for_trials or pid != os.getpid()) and not _is_mps(pid)]
        if rivals:
            return f"GPU {gpu.index} is in exclusive mode, and pid {rivals[0]} is using it"
    unlisted = max(now.total - now.free - now.graphics - sum(others.values()), 0)
    own = others.pop(os.getpid(), None)
    if own is None:
        own = min(_held_by_torch(gpu), now.total - now.free)
        unlisted = max(unlisted - own, 0)
    is_desktop = unlisted <= now.total * _DESKTOP_SHARE and not now.is_at_work
    ours_to_use = now.free + own + now.graphics + (unlisted if is_desktop else 0)
    if ours_to_use >= now.total * min_free_fraction or not (others or unlisted):
        return None
    which = f"pid {', '.join(map(str, others))}" if others else "not listed here"
    return (
        f"GPU {gpu.index} is busy with another program ({which}): "
        f"{(now.free + own) / now.total:.0%} of its memory is free, "
        f"and min_free_fraction is {min_free_fraction:g}"
    )


def _by_pid(processes: list[Any] | None) -> dict[int, int] | None:
    return None if processes is None else {p.pid: p.usedGpuMemory or 0 for p in processes}


def _is_mps(pid: int) -> bool:
    """Whether it is the server through which several processes share a GPU in exclusive mode."""
    with suppress(psutil.Error):
        return psutil.Process(pid).name().startswith("nvidia-cuda-mps")
    return False


def _held_by_torch(gpu: Gpu) -> int:
    """Return what this process holds. Where NVML does not list it, it would wait for itself."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda is None or not cuda.is_initialized():
        return 0
    for index in range(cuda.device_count()):
        uuid = getattr(cuda.get_device_properties(index), "uuid", "")  # PyTorch 2.4 has none.
        reserved = cuda.memory_reserved(index) if gpu.uuid.endswith(str(uuid)) else 0
        if reserved:
            return int(reserved) + _CONTEXT_BYTES
    return 0
