"""Users' values as short text that is safe to show."""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable, Mapping

from lightning_qdaq.redaction import redact_values


def printable(text: str, *, keep: str = "") -> str:
    """Spell out control characters, except those in ``keep``, so that no terminal obeys them."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text
    )


def show_value(value: object) -> str:
    """A parameter as a person would write it: a class by its name, a string without quotes."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str | os.PathLike):
        return str(value)
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    return repr(value)


def show_params(params: Mapping[str, object]) -> str:
    shown = redact_values(params)
    return printable(" ".join(f"{name}={show_value(value)}" for name, value in shown.items()))


def show_slot(slot: Iterable[int | str]) -> str:
    """``GPU 1``, ``GPUs 0,1``, ``cpu`` or ``cpu,cpu``."""
    devices = list(slot)
    listed = ",".join(map(str, devices))
    if not all(isinstance(device, int) for device in devices):
        return listed
    return f"GPU {listed}" if len(devices) == 1 else f"GPUs {listed}"


def show_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60:02} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
