"""Parameter values as JSON, from which a trial's id follows.

Stored sweeps depend on this encoding. It may learn new kinds of value, but never change for one
that it knows.
"""

from __future__ import annotations

import dataclasses
import enum
import hashlib
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path, PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.redaction import REDACTED, redact_value
from lightning_qdaq.store import codec

_MAX_DEPTH = codec.MAX_DEPTH - 10  # The journal's line puts a few levels around a value.


class Text(str):
    """Stands for a class, function, enum or dataclass, whose code a reader does not import."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def encode_params(params: Mapping[str, object]) -> dict[str, Any]:
    encoded = {}
    for name, value in params.items():
        try:
            encoded[name] = encode(value)
        except (TypeError, RecursionError) as error:
            cause = error if isinstance(error, TypeError) else "a container that holds itself"
            raise ArgumentError(
                f"The parameter {name!r} holds {cause}, which has no identity that lasts from one "
                "run to the next. Pass a name, a class or a named function instead, and build the "
                "object in the trial."
            ) from None
        if isinstance(encoded[name], list | dict) and codec.depth(encoded[name]) > _MAX_DEPTH:
            raise ArgumentError(
                f"The parameter {name!r} is nested too deeply to be recorded. Pass a name for it "
                "instead, and build the value in the trial."
            )
    return encoded


def without_secrets(encoded: Mapping[str, Any]) -> dict[str, Any]:
    """Return encoded parameters as they may be stored. Values that differed still do."""
    stored = dict(encoded)
    for name, item in encoded.items():
        shown = _redact(name, item)
        if shown is not item and shown != item:
            text = canonical(shown).replace(REDACTED, REDACTED + _digest(item)[:6])
            stored[name] = json.loads(text)
    return stored


def _redact(name: str, encoded: Any) -> Any:
    match encoded:
        case {"dataclass": [owner, fields]}:
            return {"dataclass": [owner, {key: _redact(key, each) for key, each in fields.items()}]}
        case {"partial": [function, arguments, keywords]}:
            keywords = {key: _redact(key, each) for key, each in keywords.items()}
            return {"partial": [function, arguments, keywords]}
    value = decode(encoded)
    shown = redact_value(name, value)
    return encoded if shown is value or shown == value else encode(shown)


def config_id(encoded: Mapping[str, Any]) -> str:
    return _digest(encoded)


def trial_id(encoded: Mapping[str, Any], seed: int) -> str:
    return _digest([encoded, seed])


def canonical(encoded: object) -> str:
    return json.dumps(encoded, sort_keys=True, separators=(",", ":"))


def _digest(encoded: object) -> str:
    return hashlib.sha256(canonical(encoded).encode()).hexdigest()[:12]


def encode(value: Any) -> Any:
    """JSON's own kinds stay as they are; any other becomes ``{kind: content}``."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return {"enum": [_name(type(value)), value.name or str(value.value)]}
    if _is_numpy_scalar(value):
        return encode(value.item())
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encode(item) for item in value]}
    if isinstance(value, set | frozenset):
        return {"set": sorted(map(encode, value), key=canonical)}
    if isinstance(value, Mapping):
        return {"dict": sorted(([encode(k), encode(v)] for k, v in value.items()), key=canonical)}
    if isinstance(value, type):
        return {"class": _name(value)}
    if dataclasses.is_dataclass(value):
        fields = {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"dataclass": [_name(type(value)), fields]}
    return _encode_other(value)


def _encode_other(value: Any) -> Any:
    for kind in (int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, PurePath):
        return {"path": value.as_posix()}
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, partial):
        keywords = {name: encode(item) for name, item in value.keywords.items()}
        return {"partial": [encode(value.func), encode(list(value.args)), keywords]}
    if type(value).__module__ == "torch" and type(value).__name__ == "dtype":
        return {"dtype": str(value)}
    if isinstance(value, FunctionType):
        if value.__name__ == "<lambda>":
            raise TypeError("a lambda")
        if value.__closure__ and "<locals>" in value.__qualname__:
            raise TypeError(f"the closure {value.__name__}")
        return {"function": _name(value)}
    if isinstance(value, BuiltinFunctionType) and value.__module__:
        return {"function": f"{value.__module__}.{value.__name__}"}
    if type(value).__name__ == "ufunc":
        return {"function": f"numpy.{value.__name__}"}
    raise TypeError(f"a {type(value).__name__} object")


def decode(encoded: Any) -> Any:
    """The value again, or ``Text`` for it where that would need the user's code."""
    if isinstance(encoded, list):
        return [decode(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    match next(iter(encoded.items())):
        case "tuple", items:
            return tuple(decode(items))
        case "set", items:
            return frozenset(decode(items))
        case "dict", pairs:
            return dict(decode(pairs))
        case "path", path:
            return Path(path)
        case "range", bounds:
            return range(*bounds)
        case "complex", parts:
            return complex(*parts)
        case "bytes", digits:
            return bytes.fromhex(digits)
        case "enum", [owner, member]:
            return Text(f"{_short(owner)}.{member}")
        case "dataclass", [owner, fields]:
            return _call(_short(owner), [], fields)
        case "partial", [function, arguments, keywords]:
            return _call("partial", [function, *arguments], keywords)
        case "class" | "function", name:
            return Text(_short(name))
        case _, content:
            return Text(content)
    raise AssertionError


def without_numpy(value: Any) -> Any:
    """``value`` with NumPy scalars as Python's, also inside plain containers."""
    if _is_numpy_scalar(value):
        return value.item()
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(without_numpy, value))
    if type(value) is dict:
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    return value


def _is_numpy_scalar(value: object) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0


def _name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def _short(name: str) -> str:
    return name.rpartition(".")[2]


def _call(name: str, arguments: list[Any], keywords: dict[str, Any]) -> Text:
    shown = [repr(decode(argument)) for argument in arguments]
    shown += [f"{key}={decode(value)!r}" for key, value in keywords.items()]
    return Text(f"{name}({', '.join(shown)})")
