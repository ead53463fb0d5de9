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
from lightning_qdaq.devices.leases import POLL_SECONDS, Claimant, Lease, script_name
from lightning_qdaq.devices.numbering import count_by_bus, cuda_has_started, cuda_index
from lightning_qdaq.devices.slots import Device, Devices, Slot, find_slots
from lightning_qdaq.devices.unmanaged import unmanaged_notice
from lightning_qdaq.errors import DeviceTimeoutError, warn

# Lightning starts further ranks by running the script again. They must get their parent's slot.
_GROUP_VARIABLE = "QDAQ_ACQUIRED_GROUP"


class HeldSlot:
    """What ``DeviceQueue.acquire`` yields."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    @property
    def devices(self) -> list[Device]:
        """The devices held, in the caller's numbering."""
        indices = self._cuda_indices() if cuda_has_started() else self._numbers()
        if indices != self._numbers():
            warn(
                f"CUDA calls the GPUs {self._numbers()} {indices} in this process. Use "
                "trainer_kwargs(), or set CUDA_DEVICE_ORDER=PCI_BUS_ID before anything uses CUDA."
            )
        return self._slot.devices

    def trainer_kwargs(self) -> dict[str, Any]:
        """The ``accelerator`` and ``devices`` that put a Trainer on the slot."""
        if not self._slot.gpus:
            return {"accelerator": "cpu", "devices": len(self._slot.devices)}
        return {"accelerator": "cuda", "devices": self._cuda_indices()}

    def __repr__(self) -> str:
        return f"HeldSlot(devices={self._slot.devices})"

    def _numbers(self) -> list[int]:
        return [gpu.index for gpu in self._slot.gpus]

    def _cuda_indices(self) -> list[int]:
        return [cuda_index(gpu) for gpu in self._slot.gpus]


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
        if any(slot.gpus for slot in self._slots):
            count_by_bus()
        elif isinstance(devices, str) and devices == "auto":
            text = f"No GPU is visible, so devices='auto' is the CPU. {unmanaged_notice()}"
            print(text.rstrip(), file=sys.stderr)

    @contextmanager
    def acquire(self, timeout: float | None = None) -> Iterator[HeldSlot]:
        """Hold the first free slot for the length of a ``with`` block.

        Raises:
            DeviceTimeoutError: None became free within ``timeout`` seconds.
        """
        if timeout is not None:
            checks.seconds("timeout", timeout, allow_zero=True)
        slot = self._parents_slot()
        if slot:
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
            while True:
                lease = self._take(claimant)
                if lease:
                    return lease
                why = "; ".join(claimant.obstacles.values()) or "this queue holds all its slots"
                if timeout is not None and time.monotonic() - started >= timeout:
                    raise DeviceTimeoutError(f"No device became free in {timeout:g} s: {why}.")
                # Without the figures that follow a colon, which change all the time.
                holders = [obstacle.split(":")[0] for obstacle in claimant.obstacles.values()]
                if holders != said:
                    print(f"Waiting for a device: {why}.", file=sys.stderr, flush=True)
                    said = holders
                time.sleep(POLL_SECONDS)
        finally:
            claimant.withdraw()

    def _take(self, claimant: Claimant) -> Lease | None:
        with self._guard:
            for slot in self._slots:
                lease = None if slot in self._taken else claimant.try_take(slot)
                if lease:
                    self._taken.add(slot)
                    return lease
        return None
