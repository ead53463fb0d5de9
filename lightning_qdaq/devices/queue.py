"""The device queue for a single script."""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_qdaq import checks
from lightning_qdaq.devices.discovery import Gpu, visible_gpus
from lightning_qdaq.devices.leases import POLL_SECONDS, Claimant, Lease, script_name
from lightning_qdaq.devices.slots import Device, Devices, Slot, find_slots
from lightning_qdaq.errors import DeviceError, DeviceTimeoutError

# Lightning starts further ranks by running the script again. They must get their parent's slot.
_GROUP_VARIABLE = "QDAQ_ACQUIRED_GROUP"


class HeldSlot:
    """What ``DeviceQueue.acquire`` yields."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    @property
    def devices(self) -> list[Device]:
        """The devices held, in the caller's numbering."""
        return self._slot.devices

    def trainer_kwargs(self) -> dict[str, Any]:
        """The ``accelerator`` and ``devices`` that put a Trainer on the slot."""
        if not self._slot.gpus:
            return {"accelerator": "cpu", "devices": len(self.devices)}
        return {"accelerator": "cuda", "devices": [cuda_index(gpu) for gpu in self._slot.gpus]}

    def __repr__(self) -> str:
        return f"HeldSlot(devices={self.devices})"


class DeviceQueue:
    """Take a slot from the queue that sweeps use.

    Args:
        devices: The slots to choose from, as in ``run_sweep``.
        min_free_fraction: Pass over a GPU on which another program leaves less memory free.

    Example:
        >>> with DeviceQueue("cpu").acquire() as slot:
        ...     slot.trainer_kwargs()
        {'accelerator': 'cpu', 'devices': 1}
    """

    def __init__(self, devices: Devices = "auto", *, min_free_fraction: float = 0.9) -> None:
        self._min_free_fraction = checks.fraction("min_free_fraction", min_free_fraction)
        self._slots = find_slots(devices)
        self._taken: set[Slot] = set()
        self._guard = threading.Lock()
        if isinstance(devices, str) and devices == "auto" and not self._slots[0].gpus:
            print("No GPU is visible, so devices='auto' is the CPU.", file=sys.stderr)

    @contextmanager
    def acquire(self, timeout: float | None = None) -> Iterator[HeldSlot]:
        """Hold the first free slot for the length of a ``with`` block.

        Raises:
            DeviceTimeoutError: None became free within ``timeout`` seconds.
        """
        if timeout is not None:
            checks.seconds("timeout", timeout, allow_zero=True)
        if slot := self._parents_slot():
            yield HeldSlot(slot)
            return
        lease = self._wait(timeout)
        is_group = len(lease.slot.devices) > 1
        try:
            if is_group:
                os.environ[_GROUP_VARIABLE] = json.dumps(lease.slot.devices)
            yield HeldSlot(lease.slot)
        finally:
            if is_group:
                os.environ.pop(_GROUP_VARIABLE, None)
            lease.release()
            self._taken.discard(lease.slot)

    def _parents_slot(self) -> Slot | None:
        group = os.environ.get(_GROUP_VARIABLE)
        if group is None or os.environ.get("LOCAL_RANK", "0") == "0":
            return None
        return next((slot for slot in self._slots if slot.devices == json.loads(group)), None)

    def _wait(self, timeout: float | None) -> Lease:
        claimant = Claimant(self._slots, self._min_free_fraction, f"the script {script_name()}")
        started, said = time.monotonic(), None
        try:
            while (lease := self._take(claimant)) is None:
                why = "; ".join(claimant.obstacles.values()) or "this queue holds all its slots"
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise DeviceTimeoutError(f"No device became free in {timeout:g} s: {why}.")
                if said != (holders := [o.split(":")[0] for o in claimant.obstacles.values()]):
                    print(f"Waiting for a device: {why}.", file=sys.stderr, flush=True)
                    said = holders
                time.sleep(POLL_SECONDS)
        finally:
            claimant.withdraw()
        return lease

    def _take(self, claimant: Claimant) -> Lease | None:
        with self._guard:
            for slot in self._slots:
                if slot not in self._taken and (lease := claimant.try_take(slot)):
                    self._taken.add(slot)
                    return lease
        return None


def cuda_index(gpu: Gpu) -> int:
    """The index that CUDA gives ``gpu`` in this process, whose mask has not been narrowed."""
    if len({other.name for other in visible_gpus()}) == 1:
        return gpu.index
    import torch  # Among different models CUDA puts the fastest first, and NVML does not.

    for index in range(torch.cuda.device_count()):
        if gpu.uuid.endswith(str(torch.cuda.get_device_properties(index).uuid)):
            return index
    raise DeviceError(
        f"CUDA does not see GPU {gpu.index} ({gpu.uuid}). Set CUDA_DEVICE_ORDER=PCI_BUS_ID, so "
        "that the indices in CUDA_VISIBLE_DEVICES are those of nvidia-smi."
    )
