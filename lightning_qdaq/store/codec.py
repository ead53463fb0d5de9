"""The one JSON codec of a sweep's folder: for the journal, a job's feeds, claims and requests.

Anything in the folder may be damaged. So reading checks each value against its field's annotation,
and every kind of damage is a ``ValueError``.
"""

from __future__ import annotations

import dataclasses
import json
import math
from functools import cache
from typing import Any, TypedDict, TypeVar, cast, get_type_hints

import msgspec

# Of lists and objects. Whatever walks a value recursively stays well within Python's limit.
MAX_DEPTH = 150

_FLOAT = "$float"  # JSON has no NaN and no infinity, so they become {"$float": "nan"}.
_NOT_FINITE = ("nan", "inf", "-inf")
_Record = TypeVar("_Record")


def encode(value: Any) -> bytes:
    """Return ``value`` as one line of JSON. A dataclass becomes an object of its fields."""
    try:
        text = _ENCODER.encode(value)
    except ValueError:
        text = _ENCODER.encode(_spell_out_floats(value))
    return text.encode() + b"\n"


def decode(line: bytes) -> Any:
    """Return the plain data in a line of JSON."""
    try:
        value = _parse(line)
    except RecursionError:
        raise ValueError("The line is nested too deeply.") from None
    may_be_deep = len(line) > 2 * MAX_DEPTH and line.count(b"[") + line.count(b"{") > MAX_DEPTH
    if may_be_deep and depth(value) > MAX_DEPTH:
        raise ValueError("The line is nested too deeply.")
    return value


def build(kind: type[_Record], data: Any) -> _Record:
    """Return the dataclass ``kind`` with the fields in ``data``, once their types are checked."""
    try:
        arguments = msgspec.convert(data, _arguments_of(cast(Any, kind)))
        # A damaged key must not pass for a field that was left out.
        if len(arguments) < len(data):
            raise TypeError("it has other fields")
        return kind(**arguments)
    except (msgspec.ValidationError, OverflowError, TypeError) as error:
        raise ValueError(f"This is no {kind.__name__}: {error}") from None


def _parse(line: bytes) -> Any:
    if _FLOAT.encode() not in line:
        try:
            return msgspec.json.decode(line)  # Several times as fast as Python's parser.
        except msgspec.DecodeError:
            pass  # It is also stricter: a file's name may have lone surrogates, and old feeds NaN.
    return json.loads(line.decode(), object_hook=_revive_float)


@cache
def _arguments_of(kind: Any) -> Any:
    """Return the type of a dict that holds arguments of the dataclass's constructor."""
    hints = get_type_hints(kind)
    arguments = {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.init}
    return cast(Any, TypedDict)(kind.__name__, arguments, total=False)


def _as_plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return msgspec.to_builtins(value)


_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_as_plain)


def _spell_out_floats(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = _as_plain(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT: repr(float(value))}
    if isinstance(value, dict):
        return {key: _spell_out_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_out_floats(item) for item in value]
    return value


def _revive_float(value: dict[str, Any]) -> Any:
    if len(value) == 1 and value.get(_FLOAT) in _NOT_FINITE:
        return float(value[_FLOAT])
    return value


def depth(value: Any) -> int:
    """Return how many lists and dicts lie one in the other."""
    levels = 0
    level = [value]
    while level:
        levels += 1
        items: list[Any] = []
        for container in level:
            if isinstance(container, dict):
                items += container.values()
            elif isinstance(container, list):
                items += container
        level = [item for item in items if isinstance(item, dict | list)]
    return levels
