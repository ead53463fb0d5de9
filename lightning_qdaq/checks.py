"""Checks of numeric and enumerated arguments, with one wording for all of them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence

from lightning_qdaq.errors import ArgumentError


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def fraction(name: str, value: object) -> float:
    if not 0 <= (number := _real(value)) <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return number


def seconds(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = _real(value)
    if not (number > 0 or (allow_zero and number == 0)):
        raise ArgumentError(f"{name} must be a positive number of seconds or None, not {value!r}.")
    return number


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ArgumentError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}.")


def _real(value: object) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return float(value) if is_number else math.nan  # type: ignore[arg-type]
