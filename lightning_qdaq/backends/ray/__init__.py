"""Trials on a Ray cluster. Ray is imported only when the sweep connects."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_qdaq.backends.base import Backend, Runner
from lightning_qdaq.backends.ray.requests import cluster_slots, parse_request
from lightning_qdaq.devices.slots import Slot
from lightning_qdaq.runtime.messages import Setup
from lightning_qdaq.runtime.roles import Role


class RayBackend(Backend):
    passes_variables = False

    def check(self) -> list[Slot]:
        parse_request(self.options.devices)
        return []

    def describe(self) -> str:
        return super().describe() or "the Ray cluster"

    @contextmanager
    def connected(self, size: int) -> Iterator[None]:
        from lightning_qdaq.backends.ray.cluster import joined, living_nodes

        with joined():
            nodes = [node.resources for node in living_nodes()]
            slots = cluster_slots(self.options.devices, self.options.threads or 1, nodes)
            self.slots = slots[:size]  # Each one costs a process of Ray's.
            yield

    def default_threads(self, size: int, role: Role) -> int:
        return 1

    def open(self, setup: Setup, out: Path) -> Runner:
        from lightning_qdaq.backends.ray.runner import RayRunner

        return RayRunner(setup, self.slots, self.options.lanes_per_slot, out)
