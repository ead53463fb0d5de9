"""Which GPUs this process may use."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

from lightning_qdaq.devices.nvml import Question, broken_driver, connect, if_told, name_of
from lightning_qdaq.errors import DeviceError

# A driver that nobody keeps loaded takes a second or two for each card.
DISCOVERY_SECONDS = 30.0
# What schedulers and people put in CUDA_VISIBLE_DEVICES to say "no further GPU".
_END_OF_MASK = ("", "-1", "nodevfiles", "none", "void")
_RETRY_PAUSES = (0.02, 0.1)
_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class Gpu:
    """A GPU or a MIG instance. ``index`` counts within ``CUDA_VISIBLE_DEVICES``.

    Attributes:
        fault: Why it cannot be used, as a sentence. It keeps its index, but has no ``uuid``.
    """

    index: int
    uuid: str
    name: str
    fault: str | None = None


class _Device(NamedTuple):
    uuid: str
    name: str
    trouble: str | None = None


class _Board(NamedTuple):
    """A physical card, and its MIG instances if it is partitioned."""

    whole: _Device
    instances: list[_Device] | None = None


def visible_gpus(patience: float = DISCOVERY_SECONDS) -> list[Gpu]:
    """Return the GPUs within ``CUDA_VISIBLE_DEVICES``, whose indices are ``nvidia-smi``'s."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = None if mask is None else _mask_entries(mask)
    if entries == []:
        return []
    driver = Question(partial(_insist, _count_cards))
    if not driver.wait(patience):
        raise broken_driver(f"it has not answered in {patience:g} s")
    nvml, count = driver.answer()
    if nvml is None:
        return []
    questions = [
        Question(partial(_insist, partial(_read_card, nvml, index, with_parts=entries is None)))
        for index in range(count)
    ]
    cards = [_card(question, patience) for question in questions]
    if entries is None:
        found = []
        for card in cards:
            found += [card.whole] if card.instances is None else card.instances
    else:
        found = [_look_up([card.whole for card in cards], entry) for entry in entries]
    uuids = [device.uuid for device in found if device.uuid]
    if len(set(uuids)) < len(uuids):
        raise DeviceError(f"CUDA_VISIBLE_DEVICES={mask} names a GPU twice, so CUDA would see none.")
    return [
        Gpu(index, uuid, name, trouble and f"GPU {index} does not answer: {trouble}")
        for index, (uuid, name, trouble) in enumerate(found)
    ]


def _insist(ask: Callable[[], _Answer]) -> _Answer:
    """Ask again after an error. What is found now holds for a whole sweep."""
    for pause in _RETRY_PAUSES:
        with suppress(DeviceError):
            return ask()
        time.sleep(pause)
    return ask()


def _count_cards() -> tuple[Any, int]:
    """Return ``pynvml`` and the number of cards, also of those that are lost or forbidden."""
    nvml = connect()
    if nvml is None:
        return None, 0
    try:
        return nvml, nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        raise broken_driver(error) from error


def _read_card(nvml: Any, index: int, *, with_parts: bool) -> _Board:
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        return _Board(_identify(nvml, card), _instances(nvml, card) if with_parts else None)
    except nvml.NVMLError as error:
        raise DeviceError(str(error).removesuffix(".")) from error


def _card(question: Question[_Board], patience: float) -> _Board:
    try:
        if question.wait(patience):
            return question.answer()
        trouble = f"the driver has been silent for {patience:g} s"
    except DeviceError as error:
        trouble = str(error)
    return _Board(_Device("", "unknown", trouble))


def _mask_entries(mask: str) -> list[str]:
    entries = []
    for entry in map(str.strip, mask.split(",")):
        if entry.lower() in _END_OF_MASK:
            break
        entries.append(entry)
    return entries


def _identify(nvml: Any, handle: Any) -> _Device:
    return _Device(nvml.nvmlDeviceGetUUID(handle), name_of(nvml, handle))


def _instances(nvml: Any, card: Any) -> list[_Device] | None:
    """The card's MIG instances, or ``None`` if it is not partitioned."""
    mode = if_told(nvml, "nvmlDeviceGetMigMode", card)
    if mode is None or mode[0] != nvml.NVML_DEVICE_MIG_ENABLE:
        return None
    instances = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with suppress(nvml.NVMLError_NotFound):
            instances.append(_identify(nvml, nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)))
    return instances


def _look_up(cards: list[_Device], entry: str) -> _Device:
    if entry.startswith("MIG-"):
        # Listing instances can need privileges that using one does not, so take the id as given.
        return _Device(entry, "MIG instance")
    if entry.isdecimal():
        matches = cards[int(entry) : int(entry) + 1]
    else:
        matches = [card for card in cards if card.uuid.startswith(entry)]
        if not matches and entry.startswith("GPU-"):  # A card that is lost cannot tell its UUID.
            matches = [card for card in cards if card.trouble][:1]
    if len(matches) != 1:
        raise DeviceError(
            f"CUDA_VISIBLE_DEVICES holds {entry!r}, which matches {len(matches)} of this "
            f"machine's {len(cards)} GPUs. Correct it, or unset it."
        )
    return matches[0]
