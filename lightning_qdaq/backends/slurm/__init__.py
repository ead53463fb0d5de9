"""Each attempt as a SLURM job, which talks to the launcher through the sweep's folder."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_qdaq.backends.base import Backend, Runner
from lightning_qdaq.backends.slurm import commands, fleet
from lightning_qdaq.backends.slurm.polling import least_pause
from lightning_qdaq.backends.slurm.requests import Requests, cluster_slots, refuse_sexagesimal
from lightning_qdaq.backends.slurm.runner import SlurmRunner
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.process.pool import start_method
from lightning_qdaq.runtime.messages import Setup
from lightning_qdaq.runtime.roles import Role
from lightning_qdaq.text import counted


class SlurmBackend(Backend):
    has_jobs = True
    own_options = ("slurm",)

    def check(self) -> list[Slot]:
        start_method()
        least_pause()
        if self.options.trials_per_device != 1:
            raise ArgumentError(
                "trials_per_device must be 1 with backend='slurm', where each trial is a job with "
                "GPUs of its own. To share GPUs, run a local sweep inside one allocation."
            )
        self._requests = Requests(self.options.slurm or {})
        slots = self._requests.slots(self.options.devices)
        return [] if isinstance(slots, str) else slots

    def check_yaml_numbers(self) -> None:
        refuse_sexagesimal(self.options.slurm or {})

    def describe(self) -> str:
        return f"SLURM, {counted(len(self.slots), 'job')} at a time" if self.slots else "SLURM"

    @contextmanager
    def connected(self, size: int) -> Iterator[None]:
        missing = commands.missing()
        if missing:
            raise ArgumentError(
                f"backend='slurm' needs {missing}, which is not on PATH. "
                "Start the sweep on the cluster's login node."
            )
        word = self._requests.slots(self.options.devices)
        if isinstance(word, str):
            nodes = commands.nodes(self._requests.partition)
            threads = self.options.threads or self._requests.cpus or 1
            self.slots = cluster_slots(word, nodes, threads, self._requests.gpus)[: size or 1]
        yield

    def default_threads(self, size: int, role: Role) -> int:
        ranks = max(role.world_size(slot.devices) for slot in self.slots)
        return max((self._requests.cpus or 1) // ranks, 1)

    def open(self, setup: Setup, out: Path) -> Runner:
        return SlurmRunner(setup, self.slots, self._requests, out)

    @staticmethod
    def review_jobs(root: Path) -> None:
        fleet.review(root)

    @staticmethod
    def end_jobs(root: Path, trials: Collection[str] | None) -> int:
        return fleet.end(root, trials)
