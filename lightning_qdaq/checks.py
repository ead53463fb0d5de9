"""Checks of arguments, with one wording for all of them."""

from __future__ import annotations

import inspect
import math
import numbers
import os
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.text import printable

MAX_NAME_LENGTH = 1000  # Of a metric.


def whole_number(name: str, value: object, least: int, most: int = sys.maxsize) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise ArgumentError(f"{name} is too large: the limit is {most:,}.")
    return int(value)


def fraction(name: str, value: object) -> float:
    number = _real(value)
    if not 0 <= number <= 1:
        raise ArgumentError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return number


def seconds(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = _real(value)
    if not (number > 0 or (allow_zero and number == 0)):
        raise ArgumentError(f"{name} must be a positive number of seconds or None, not {value!r}.")
    return number


def duration(name: str, value: object) -> float:
    """Return the seconds in a number, a ``timedelta``, or text such as ``"1h30m"``."""
    number = _real(value)
    if isinstance(value, timedelta):
        number = value.total_seconds()
    elif isinstance(value, str):
        number = _seconds_in(value)
    if not number > 0:
        raise ArgumentError(
            f"{name} must be a positive number of seconds, a timedelta, or text such as '8h' or "
            f"'1h30m' with the units d, h, m and s, not {value!r}."
        )
    return number


def _seconds_in(text: str) -> float:
    number = r"\s*(\d+(?:\.\d+)?)\s*"
    if re.fullmatch(number, text):
        return float(text)
    parts = re.fullmatch(
        rf"(?:{number}d)?(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s)?\s*", text.lower()
    )
    if parts is None:
        return math.nan
    units = (86_400, 3600, 60, 1)
    return sum(float(part or 0) * unit for part, unit in zip(parts.groups(), units, strict=True))


def at_least(name: str, value: object, least: float) -> float:
    if not least <= _real(value) < math.inf:
        raise ArgumentError(f"{name} must be a number of at least {least:g}, not {value!r}.")
    return _real(value)


def one_of(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices[:-1]))
        raise ArgumentError(f"{name} must be {listed} or {choices[-1]!r}, not {value!r}.")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ArgumentError(f"{name} must be True or False, not {value!r}.")


def metric_name(name: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ArgumentError(f"{name} must be a metric's name, not {value!r}.")
    if len(value) > MAX_NAME_LENGTH:
        raise ArgumentError(f"{name} is longer than the limit of {MAX_NAME_LENGTH:,} characters.")


def parameter_names(name: str, value: object) -> list[str]:
    """Return the names in an option that takes none, one or several."""
    if value is None:
        return []
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        raise ArgumentError(
            f"{name} must be a parameter's name, or a list of names, not {value!r}."
        )
    return list(dict.fromkeys(names))


def known_parameters(name: str, names: Iterable[str], known: Collection[str]) -> None:
    for each in names:
        if each not in known:
            listed = printable(", ".join(known)) or "none"
            raise ArgumentError(
                f"{name} names {each!r}, which is no parameter. They are: {listed}."
            )


def apart(by: Iterable[str], over: Collection[str]) -> None:
    for name in by:
        if name in over:
            raise ArgumentError(
                f"{name!r} is in both by and over. by ranks each of its values apart, and over "
                "takes the mean over them: keep it in one."
            )


def folder(name: str, value: object) -> None:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ArgumentError(f"{name} must be a folder's path, not {value!r}.")
    if "://" in os.fspath(value) or "\0" in os.fspath(value):
        raise ArgumentError(f"{name} must be a folder on a file system, not {value!r}.")
    if os.path.isfile(os.path.expanduser(value)):
        raise ArgumentError(f"{name} must be a folder, but {value} is a file.")


def function_of(name: str, value: object, argument: str) -> None:
    if not callable(value):
        hint = " To run a program, pass Command(...)." if isinstance(value, str) else ""
        raise ArgumentError(f"{name} must be callable, not a {type(value).__name__}.{hint}")
    try:
        inspect.signature(value, follow_wrapped=False).bind(None)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        raise ArgumentError(f"{name} must take one argument, {argument}: {error}.") from None


def _real(value: object) -> float:
    """Return the number as a float, and NaN for what is none, or is beyond all floats."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.nan
