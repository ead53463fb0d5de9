"""What ``devices`` means on a cluster, where a slot is a request and not a place."""

from __future__ import annotations

from lightning_qdaq.devices.slots import Slot, parse_slots
from lightning_qdaq.errors import ArgumentError


def check_request(devices: object) -> str | list[Slot]:
    """``"auto"``, ``"cpu"``, or slots whose GPUs are numbered from 0 and so only counted."""
    slots = parse_slots(devices)
    if not isinstance(slots, str):
        indices = [d for slot in slots for d in slot.devices if isinstance(d, int)]
        if sorted(indices) != list(range(len(indices))):
            raise ArgumentError(
                f"devices={devices!r} picks particular GPUs, but on a cluster Ray picks them. "
                "Number them from 0 to say how many: [0, 1] is two slots of one GPU, and "
                "[[0, 1]] one slot of two."
            )
    return slots
