"""Turn a ``devices`` argument into slots."""

from __future__ import annotations

import numbers
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lightning_qdaq.devices.discovery import DISCOVERY_SECONDS, Gpu, visible_gpus
from lightning_qdaq.devices.unmanaged import can_hide_accelerator, unmanaged_notice
from lightning_qdaq.errors import ArgumentError, DeviceError
from lightning_qdaq.system.cores import usable_cores
from lightning_qdaq.text import show_slot

Device = int | str
Devices = str | Sequence[Device | Sequence[Device]]

_FORMS = "[1, 3], [[0, 1], [2, 3]], ['cpu', 'cpu'], '1,3', 'cpu' or 'auto'"
MAX_DEVICES = 4096  # In all slots together.


@dataclass(frozen=True, eq=False)
class Slot:
    """The devices of one trial. Two ``"cpu"`` slots are alike but not the same.

    Attributes:
        entry: The slot as the caller listed it: ``3``, ``[0, 1]`` or ``"cpu"``.
        gpus: What its indices stand for on this machine.
    """

    entry: Device | list[Device]
    gpus: tuple[Gpu, ...] = ()

    @property
    def devices(self) -> list[Device]:
        return list(self.entry) if isinstance(self.entry, list) else [self.entry]


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def find_slots(
    devices: object, *, say: Callable[[str], None] = _say, patience: float = DISCOVERY_SECONDS
) -> list[Slot]:
    """Return the slots that ``devices`` means on this machine, without those of a faulty GPU."""
    slots = _listed_slots(devices, patience)
    faults = {slot: [gpu.fault for gpu in slot.gpus if gpu.fault] for slot in slots}
    if all(faults.values()):
        listed = " ".join(f"{fault}." for each in faults.values() for fault in each)
        raise DeviceError(f"{listed} See what nvidia-smi says, or pass other devices.")
    for slot in filter(faults.get, slots):
        say(f"{'; '.join(faults[slot])}. Going on without {show_slot(slot.devices)}.")
    return [slot for slot in slots if not faults[slot]]


def _listed_slots(devices: object, patience: float) -> list[Slot]:
    listed = parse_slots(devices)
    if listed == "auto":
        gpus = visible_gpus(patience)
        if gpus:
            return [Slot(gpu.index, (gpu,)) for gpu in gpus]
        if not can_hide_accelerator():
            return [Slot("cpu")]
    if isinstance(listed, str):
        return [Slot("cpu") for _ in range(usable_cores())]
    indices = [[d for d in slot.devices if isinstance(d, int)] for slot in listed]
    gpus = visible_gpus(patience) if any(indices) else []
    return [
        Slot(slot.entry, tuple(_gpu(gpus, index) for index in wanted))
        for slot, wanted in zip(listed, indices, strict=True)
    ]


def parse_slots(devices: Any) -> str | list[Slot]:
    """Check the form of ``devices``. ``"auto"`` and ``"cpu"`` depend on the machine, and stay."""
    if isinstance(devices, str):
        if devices.strip() in ("auto", "cpu"):
            return devices.strip()
        words = [word.strip() for word in devices.strip().removesuffix(",").split(",")]
        devices = [int(word) if word.isdecimal() else word for word in words]
    elif hasattr(devices, "tolist"):
        devices = devices.tolist()
    if isinstance(devices, numbers.Integral):
        raise ArgumentError(
            f"devices={devices} could be a count or an index. Pass [{devices}] for that GPU, "
            f"or list(range({devices})) for that many."
        )
    if not isinstance(devices, Sequence) or not devices:
        raise ArgumentError(f"devices={devices!r} lists no slots. Pass, for example, {_FORMS}.")
    _check_size(devices)
    slots = [Slot(_entry(entry)) for entry in devices]
    uses = Counter(device for slot in slots for device in slot.devices if device != "cpu")
    twice = [index for index, count in uses.items() if count > 1]
    if twice:
        raise ArgumentError(
            f"devices lists GPU {twice[0]} twice. To let trials share it, pass trials_per_device."
        )
    return slots


def parse_requested_slots(devices: object, scheduler: str) -> str | list[Slot]:
    """Check ``devices`` for a cluster, whose scheduler picks the GPUs. They are only counted."""
    slots = parse_slots(devices)
    if not isinstance(slots, str):
        indices = [device for slot in slots for device in slot.devices if isinstance(device, int)]
        if sorted(indices) != list(range(len(indices))):
            raise ArgumentError(
                f"devices={devices!r} picks particular GPUs, but on a cluster {scheduler} picks "
                "them. Number them from 0 to say how many: [0, 1] is two trials at a time with "
                "one GPU each, and [[0, 1]] is one trial with two."
            )
    return slots


def _check_size(entries: Sequence[Any]) -> None:
    size = 0
    for entry in entries:
        # A range may be too long for len().
        size += len(entry[: MAX_DEVICES + 1]) if isinstance(entry, list | tuple | range) else 1
        if size > MAX_DEVICES:
            raise ArgumentError(f"devices lists more than the limit of {MAX_DEVICES:,} devices.")


def _entry(entry: object) -> Device | list[Device]:
    if not isinstance(entry, list | tuple | range):
        return _device(entry)
    group = [_device(device) for device in entry]
    if len({type(device) for device in group}) != 1:
        raise ArgumentError(f"The slot {entry!r} must list either GPU indices or 'cpu's.")
    return group


def _device(device: object) -> Device:
    if isinstance(device, str) and device == "cpu":
        return device
    if isinstance(device, numbers.Integral) and not isinstance(device, bool) and int(device) >= 0:
        return int(device)
    raise ArgumentError(
        f"{device!r} in devices is neither a GPU index nor 'cpu'. Pass, for example, {_FORMS}."
    )


def _gpu(gpus: list[Gpu], index: int) -> Gpu:
    if index < len(gpus):
        return gpus[index]
    if not gpus:
        visible = "none is visible. Pass devices='cpu' to do without"
    elif len(gpus) == 1:
        visible = "1 is visible (0)"
    else:
        visible = f"{len(gpus)} are visible (0-{len(gpus) - 1})"
    raise ArgumentError(f"GPU {index} does not exist: {visible}. {unmanaged_notice()}".rstrip())
