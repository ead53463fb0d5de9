"""What ``devices`` means on a cluster, where a slot is a request and not a place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_qdaq.devices.slots import Slot, parse_requested_slots
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.text import counted


@dataclass(frozen=True)
class Resources:
    """What a node has, or what a slot asks of one."""

    cpus: int = 0
    gpus: int = 0

    def covers(self, other: Resources) -> bool:
        return self.cpus >= other.cpus and self.gpus >= other.gpus

    def __str__(self) -> str:
        return counted(self.gpus, "GPU") if self.gpus else counted(self.cpus, "CPU")


def request_of(slot: Slot, threads: int) -> Resources:
    size = len(slot.devices)
    return Resources(cpus=size * threads) if slot.devices[0] == "cpu" else Resources(gpus=size)


def parse_request(devices: object) -> str | list[Slot]:
    return parse_requested_slots(devices, "Ray")


def cluster_slots(devices: object, threads: int, nodes: Sequence[Resources]) -> list[Slot]:
    """Return the slots that ``devices`` means on a cluster of ``nodes``."""
    slots = parse_request(devices)
    gpus = sum(node.gpus for node in nodes)
    if slots == "auto" and gpus:
        return [Slot(index) for index in range(gpus)]
    if isinstance(slots, str):
        slots = [Slot("cpu") for _ in range(sum(node.cpus // threads for node in nodes) or 1)]
    requests = [request_of(slot, threads) for slot in slots]
    wanted = sum(request.gpus for request in requests)
    if wanted > gpus:
        raise ArgumentError(
            f"devices asks for {counted(wanted, 'GPU')}, but the cluster has {gpus}."
        )
    for request in requests:
        if not any(node.covers(request) for node in nodes):
            most = max((node.gpus if request.gpus else node.cpus for node in nodes), default=0)
            raise ArgumentError(
                f"A slot needs {request} on one node, but the largest node has {most}. "
                "Ask for smaller slots, or fewer threads."
            )
    return slots
