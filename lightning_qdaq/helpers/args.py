"""A run's command-line arguments, kept as JSON."""

from __future__ import annotations

import copy
import dataclasses
import io
import json
import os
from argparse import Namespace
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from lightning_qdaq.errors import ArgumentError
from lightning_qdaq.system.files import replacing

_Args = TypeVar("_Args")


def save_args(args: Namespace | Mapping[str, Any], base_dir: str | os.PathLike[str]) -> None:
    """Write ``args`` to ``base_dir/args.txt`` as JSON.

    Tuples, sets and arrays become lists, and enums their values. Paths, classes and other objects
    become text.

    Example:
        >>> save_args(Namespace(lr=0.1, data=Path("data")), "run")
        >>> load_args("run")
        Namespace(lr=0.1, data='data')
    """
    write_json(Path(base_dir, "args.txt"), plain_args(args))


def load_args(base_dir: str | os.PathLike[str], filename: str = "args.txt") -> Namespace:
    """Return the arguments that ``save_args`` wrote; see its example."""
    path = Path(base_dir, filename)
    try:
        values = json.loads(path.read_bytes())
    except ValueError as error:
        raise ArgumentError(f"{path} is not the JSON that save_args writes: {error}.") from error
    if not isinstance(values, dict):
        raise ArgumentError(f"{path} must hold a JSON object from names to values.")
    return Namespace(**values)


def clone_args(args: _Args) -> _Args:
    """Return a copy that shares nothing with ``args`` but open files.

    Example:
        >>> args = Namespace(widths=[16])
        >>> clone_args(args).widths.append(32)
        >>> args
        Namespace(widths=[16])
    """
    # argparse.FileType gives open files, alone or in a list, and those cannot be copied.
    files = {
        id(item): item
        for value in getattr(args, "__dict__", {}).values()
        for item in (value if isinstance(value, list) else [value])
        if isinstance(item, io.IOBase)
    }
    return copy.deepcopy(args, files)


def plain_args(args: object) -> dict[str, Any]:
    """Return a namespace, mapping or dataclass as a dict of what JSON can hold."""
    values = _plain(args)
    if not isinstance(values, dict):
        raise ArgumentError(
            f"args must be an argparse.Namespace, a dict or a dataclass, not {type(args).__name__}."
        )
    return values


def write_json(path: Path, content: object) -> None:
    """Replace ``path`` in one step, so that a kill or a second writer leaves no torn file."""
    text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    with replacing(path) as draft:
        # Undecodable bytes of a command line arrive as surrogates, and leave as JSON escapes.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return _plain(vars(value))
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    if dataclasses.is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if isinstance(value, io.IOBase):
        return str(getattr(value, "name", value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value)
