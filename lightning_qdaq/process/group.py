"""The process group of a trial on several devices."""

from __future__ import annotations

import gc
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from lightning_qdaq.private.process_group import honour_strategy_timeouts
from lightning_qdaq.store.events import Outcome


class RankGroup:
    """This process's membership. The mask shows the slot's GPUs alone, so a rank is its index."""

    def __init__(self, store: Path, rank: int, size: int, *, on_gpu: bool) -> None:
        self._store, self._rank, self._size, self._on_gpu = store, rank, size, on_gpu

    def join(self, timeout: timedelta) -> None:
        import torch

        if self._on_gpu:
            # NCCL's object collectives use the current device. init_process_group's device_id
            # would not set that, and makes PyTorch 2.6 and 2.7.0 hang at random.
            torch.cuda.set_device(self._rank)
        torch.distributed.init_process_group(
            "nccl" if self._on_gpu else "gloo",
            store=torch.distributed.FileStore(str(self._store), self._size),  # type: ignore[attr-defined]
            rank=self._rank,
            world_size=self._size,
            timeout=timeout,
        )
        honour_strategy_timeouts()
        if not self._on_gpu:  # A rank that finished at once would break the others' handshake.
            torch.distributed.barrier()

    def settle(self, outcome: Outcome) -> Outcome:
        """Wait for the collectives that this rank has only queued. One may yet fail the trial."""
        import torch

        try:
            if self._on_gpu and outcome.status == "completed":
                torch.cuda.synchronize(self._rank)
        except RuntimeError:
            return Outcome("failed", error=f"On rank {self._rank}:\n{traceback.format_exc()}")
        return outcome

    def leave(self) -> None:
        """Close the group, which lets what is in flight arrive.

        There is no barrier: one rank may go on alone for longer than the group's timeout.
        """
        import torch

        with suppress(RuntimeError):
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()
        gc.collect()  # Gloo finishes its queue only when the last model lets go of the group.
