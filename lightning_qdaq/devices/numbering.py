"""Which index CUDA gives a GPU, in a process that sees more GPUs than it holds.

The queue counts as ``nvidia-smi`` does, by bus. CUDA puts the fastest model first, leaves out cards
that it cannot reach, and may show a process only one MIG instance.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_qdaq.devices import driver
from lightning_qdaq.devices.discovery import Gpu, visible_gpus
from lightning_qdaq.devices.masks import BY_BUS, MASK, ORDER, cards
from lightning_qdaq.errors import DeviceError


def cuda_has_started() -> bool:
    """Whether this process's GPUs and their order are settled, and a fork could not use them."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized()) or driver.has_started()


def count_by_bus() -> None:
    """Have CUDA count as the queue does, if the two would differ and it is not too late."""
    if ORDER not in os.environ and not cuda_has_started() and not _cards_are_alike():
        os.environ[ORDER] = BY_BUS


def cuda_index(gpu: Gpu) -> int:
    """The index that CUDA gives ``gpu`` in this process.

    Raises:
        DeviceError: CUDA does not see it, or there is no telling which it is.
    """
    count_by_bus()
    visible, started = visible_gpus(), cuda_has_started()
    is_whole = len(visible) == 1 or not any(other.uuid.startswith("MIG-") for other in visible)
    if is_whole and _cards_are_alike() and not started:
        return gpu.index
    uuids = _cuda_uuids()
    if uuids is None:
        by_bus = os.environ.get(ORDER) == BY_BUS and all(cards())
        if is_whole and (by_bus or _cards_are_alike()):
            return gpu.index
        raise DeviceError(f"Cannot tell which CUDA device is {_name(gpu)}. {_remedy(gpu)}")
    for index, uuid in enumerate(uuids):
        if gpu.uuid.endswith(uuid):
            return index
    if gpu.uuid.startswith("MIG-") and len(visible) == len(uuids) == 1:
        return 0  # The mask may name it by its place in the card, which is no UUID.
    raise DeviceError(f"CUDA does not see {_name(gpu)} in this process. {_remedy(gpu)}")


def check_numbering(gpus: Sequence[Gpu]) -> None:
    """Refuse GPUs whose index would lead a fresh process, counting by bus, to another GPU."""
    visible = visible_gpus()
    if len(visible) > 1 and gpus and any(gpu.uuid.startswith("MIG-") for gpu in visible):
        raise DeviceError(
            "A job picks its GPU by index, but CUDA gives MIG instances no certain index. Use "
            f"run_sweep, or set {MASK} to one instance, or to whole GPUs by their UUIDs."
        )
    if not gpus or all(cards()):
        return
    uuids = driver.uuids_under({**os.environ, ORDER: BY_BUS})
    for gpu in gpus:
        if uuids is not None and gpu.uuid.removeprefix("GPU-") not in uuids[gpu.index :][:1]:
            raise DeviceError(
                f"A job picks its GPU by index, but CUDA's {gpu.index} is not {_name(gpu)}, "
                f"since another GPU does not answer. Use run_sweep, or set {MASK} to the UUIDs "
                "of those that work."
            )


@contextmanager
def current_gpu(indices: Sequence[int]) -> Iterator[None]:
    """Within the block, a bare ``"cuda"`` means the first of these CUDA indices."""
    if indices:
        import torch

        if torch.cuda.is_available():
            with torch.cuda.device(indices[0]):
                yield
            return
    yield


def _cards_are_alike() -> bool:
    found = cards()
    return all(found) and len({card.name for card in found if card}) <= 1


def _cuda_uuids() -> list[str] | None:
    uuids = driver.device_uuids()
    if uuids is not None:
        return uuids
    import torch  # Where the driver's library has another name, as on Windows.

    try:
        devices = range(torch.cuda.device_count())
        return [str(torch.cuda.get_device_properties(index).uuid) for index in devices] or None
    except (AttributeError, RuntimeError):  # PyTorch 2.4 has no uuid.
        return None


def _name(gpu: Gpu) -> str:
    return f"GPU {gpu.index} ({gpu.uuid})"


def _remedy(gpu: Gpu) -> str:
    if gpu.uuid.startswith("MIG-"):
        return f"Start the script with {MASK}={gpu.uuid}, or use run_sweep's own processes."
    return f"Set {ORDER}={BY_BUS}, and any {MASK}, before anything uses CUDA."
