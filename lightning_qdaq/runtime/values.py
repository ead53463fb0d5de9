"""What a trial reports, as plain data."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from lightning_qdaq.checks import MAX_NAME_LENGTH
from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.store.history import within_floats

# Every reader of the folder loads every report. Ten characters of text count as one value.
MAX_VALUES = 100_000
MAX_NESTING = 100


def as_number(value: Any) -> int | float | None:
    """Return a Python, NumPy or torch scalar as a Python number, and ``None`` for anything else."""
    if hasattr(value, "tolist") and all(size == 1 for size in getattr(value, "shape", (0,))):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    number: int | float = int(value) if isinstance(value, numbers.Integral) else float(value)
    return cast("int | float", within_floats(number))


def plain_report(metrics: Mapping[str, object]) -> dict[str, Any]:
    """Return ``metrics`` in types that the launcher can load without torch or the user's code."""
    room = MAX_VALUES

    def check(name: str, size: int) -> None:
        if size > room:
            raise ArgumentError(
                f"The metric {name!r} takes the report past its limit of {MAX_VALUES:,} values "
                f"or {10 * MAX_VALUES:,} characters. Save it in trial.dir instead."
            )

    def plain_key(key: object) -> str:
        nonlocal room
        text = "".join(str(key))  # Of the exact type, whatever subclass it was.
        if len(text) > MAX_NAME_LENGTH:
            raise ArgumentError(
                f"The name of the metric {text[:40]!r}... is longer than the limit of "
                f"{MAX_NAME_LENGTH:,} characters."
            )
        room -= len(text) // 50  # A name of the usual length comes with its value.
        return text

    def plain(name: str, value: Any, level: int) -> Any:
        nonlocal room
        size = 1 + (len(value) // 10 if isinstance(value, str) else 0)
        check(name, size)
        room -= size
        if level > MAX_NESTING:
            raise ArgumentError(
                f"The metric {name!r} holds itself, or is nested more than {MAX_NESTING} deep."
            )
        number = as_number(value)
        if number is not None:
            return number
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, str | Path):
            return "".join(str(value))
        if isinstance(value, Mapping):
            return {plain_key(key): plain(name, item, level + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(name, item, level + 1) for item in value]
        if hasattr(value, "tolist"):
            check(name, math.prod(getattr(value, "shape", ())))  # Before the list is made.
            return plain(name, value.tolist(), level + 1)
        raise ArgumentError(
            f"The metric {name!r} is a {type(value).__name__}, which cannot be recorded. Report "
            "numbers, strings and lists of them, and save anything else in trial.dir."
        )

    report = {}
    for key, value in metrics.items():
        name = plain_key(key)
        report[name] = plain(name, value, level=0)
    return report
