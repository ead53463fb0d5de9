"""The most GPU memory that a supervisor's descendants hold, as NVML lists it for them.

Where NVML does not list them, as in many containers, there is no figure. What the whole card gains
meanwhile could be anybody's, and PyTorch's own count leaves out CUDA's context.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

import psutil

from lightning_qdaq.devices.memory import is_mig, read_memory
from lightning_qdaq.devices.nvml import Question
from lightning_qdaq.errors import DeviceError

_PATIENCE_SECONDS = 1.0
_NEWSWORTHY_GROWTH = 1.02  # Each figure is a line of the journal.


class Meter:
    def __init__(self, gpus: Sequence[str]) -> None:
        self._gpus = [name for name in gpus if not is_mig(name)]
        self._question: Question[None] | None = None
        self._is_ours: dict[int, bool] = {}
        self._peak = 0
        self._told = 0

    def sample(self) -> None:
        """Begin a reading, unless the driver still owes the last."""
        if self._gpus and not (self._question and self._question.is_open):
            self._question = Question(self._read)

    def settle(self) -> None:
        """Wait for the reading that is under way, but not for a driver that hangs."""
        if self._question:
            self._question.wait(_PATIENCE_SECONDS)

    def read_now(self) -> None:
        self.settle()
        self.sample()
        self.settle()

    def news(self, *, is_last: bool = False) -> int | None:
        """The peak in bytes, if it has grown since it was last returned."""
        peak = self._peak
        if peak <= self._told * (1 if is_last else _NEWSWORTHY_GROWTH):
            return None
        self._told = peak
        return peak

    def _read(self) -> None:
        for name in self._gpus:
            with suppress(DeviceError):
                now = read_memory(name)
                if now and now.processes:
                    held = sum(size for pid, size in now.processes.items() if self._owns(pid))
                    self._peak = max(self._peak, held)

    def _owns(self, pid: int) -> bool:
        if pid not in self._is_ours:
            with suppress(psutil.Error):
                parents = psutil.Process(pid).parents()
                self._is_ours[pid] = any(parent.pid == os.getpid() for parent in parents)
        return self._is_ours.get(pid, False)
