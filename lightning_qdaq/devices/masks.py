"""Write and read ``CUDA_VISIBLE_DEVICES``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from lightning_qdaq import checks
from lightning_qdaq.devices.discovery import DISCOVERY_SECONDS
from lightning_qdaq.devices.nvml import Question, name_of
from lightning_qdaq.devices.unmanaged import unmanaged_vendor
from lightning_qdaq.errors import DeviceError

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
BY_BUS = "PCI_BUS_ID"
FORM_VARIABLE = "QDAQ_MASK"
_AMD_MASK = "HIP_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Card:
    uuid: str
    name: str


def cards() -> list[Card | None]:
    """Return the machine's cards in the order of ``nvidia-smi``, whatever the mask.

    One that is lost, forbidden or silent is ``None``.
    """
    question = Question(_read_cards)
    return question.answer() if question.wait(DISCOVERY_SECONDS) else [None]


def mask_form() -> str:
    form = os.environ.get(FORM_VARIABLE) or "uuids"
    checks.one_of(FORM_VARIABLE, form, ("uuids", "indices"))
    return form


def mask_variables(gpus: Sequence[str]) -> dict[str, str]:
    """Return the variables that show a process these GPUs and no other.

    Args:
        gpus: UUIDs, or the indices that a cluster has assigned.
    """
    if gpus and not gpus[0].isdecimal():
        entries = _indices(gpus) if mask_form() == "indices" else gpus
        return {MASK: ",".join(entries), ORDER: BY_BUS}
    # A cluster's indices keep its order, which its other jobs go by.
    variables = {MASK: ",".join(gpus), "DISABLE_MPS": os.environ.get("DISABLE_MPS", "1")}
    if _AMD_MASK in os.environ or unmanaged_vendor() == "AMD":
        variables[_AMD_MASK] = ",".join(gpus) or "-1"  # It wins over CUDA's, unless it is empty.
    return variables


def leaves(mask: str | None, held: Sequence[str]) -> bool:
    """Whether ``mask`` names anything but the GPUs ``held``. ``None`` names them all."""
    entries = [entry.strip() for entry in (mask or "").split(",")]
    entries = list(takewhile(lambda entry: entry not in ("", "-1"), entries))
    if mask is not None and set(entries) <= set(held):
        return False
    uuids = [card.uuid for card in cards() if card]
    if not uuids:
        return bool(held)

    def named(entry: str) -> str | None:
        if entry.isdecimal():
            return uuids[int(entry)] if int(entry) < len(uuids) else None
        return next((uuid for uuid in (*uuids, *held) if uuid.startswith(entry)), None)

    shown = set(uuids) if mask is None else set(map(named, entries))
    return None in shown or not shown <= set(map(named, held))


def _read_cards() -> list[Card | None]:
    import pynvml

    def card(index: int) -> Card | None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            return Card(pynvml.nvmlDeviceGetUUID(handle), name_of(pynvml, handle))
        except pynvml.NVMLError:
            return None

    try:
        pynvml.nvmlInit()
        return [card(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def _indices(gpus: Sequence[str]) -> list[str]:
    # Whether CUDA counts a card that NVML cannot reach depends on why, so trust none behind it.
    uuids = [card.uuid for card in takewhile(bool, cards()) if card]
    missing = [uuid for uuid in gpus if uuid not in uuids]
    if missing:
        raise DeviceError(
            f"{FORM_VARIABLE}=indices, but {missing[0]} has no certain index: it is a MIG "
            f"instance, or a GPU before it does not answer. Unset {FORM_VARIABLE}."
        )
    return [str(uuids.index(uuid)) for uuid in gpus]
